"""The tables and the contact sheet that cover all the slides in a results directory."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from histozoo.results import animals, directories
from histozoo.results.animals import ANIMAL_TABLE, TREATMENT_PLOT
from histozoo.results.patients import PATIENT_COLUMNS, PATIENT_TABLE
from histozoo.results.plots import contact_sheet
from histozoo.results.run_records import save_sample_sheet
from histozoo.results.statistics import RegionStatistics, build_statistics_table
from histozoo.results.summary import RESULT_FORMAT_VERSION, SLIDE_COLUMNS, SlideSummary, build_slide_table
from histozoo.tables.sample_sheet import SampleSheet
from histozoo.tasks.base import Task
from histozoo.utils.errors import FileInUseError
from histozoo.utils.files import (
    check_overwritable,
    is_histozoo_file,
    remove_file,
    remove_temporary_files,
    write_atomically,
    write_table,
)
from histozoo.utils.names import canonicalize_names

SUMMARY_TABLE = "summary.csv"
REGION_TABLE = "regions.csv"
CONTACT_SHEET = "contact-sheet.html"
COHORT_FILE_NAMES = (SUMMARY_TABLE, REGION_TABLE, PATIENT_TABLE, CONTACT_SHEET, ANIMAL_TABLE, TREATMENT_PLOT)
REGION_COLUMNS = ("name", "slide", "region")

logger = logging.getLogger(__name__)


@dataclass
class WriteOutcome:
    excluded_summaries: list[SlideSummary] = field(default_factory=list)
    """Slides in the sample sheet, other than this run's, that are excluded from their patient's totals."""
    file_in_use_messages: list[str] = field(default_factory=list)
    """The error message for each file that could not be replaced."""

    @contextmanager
    def collect_file_in_use_errors(self) -> Iterator[None]:
        try:
            yield
        except FileInUseError as error:
            self.file_in_use_messages.append(str(error))


def check_cohort_file_ownership(output_directory: Path, has_regions: bool) -> None:
    """Raise an error if a cohort file would overwrite a file that histozoo did not write."""
    check_overwritable(output_directory / SUMMARY_TABLE, ",".join(SLIDE_COLUMNS[:3]))
    check_overwritable(output_directory / CONTACT_SHEET, contact_sheet.HTML_SIGNATURE)
    if has_regions:
        check_overwritable(output_directory / REGION_TABLE, ",".join(REGION_COLUMNS))


def write_cohort_tables(
    output_directory: Path,
    run_summaries: Collection[SlideSummary],
    model_digest: str,
    task: Task,
    sample_sheet: SampleSheet | None,
) -> WriteOutcome:
    """Write the cohort files for every result in `output_directory`, including those of earlier runs.

    Slides in `run_summaries` that have no stored result are listed too.
    """
    outcome = WriteOutcome()
    with directories.create_lock(output_directory, SUMMARY_TABLE):
        remove_temporary_files(output_directory, COHORT_FILE_NAMES)
        summaries = _collect_summaries(output_directory, run_summaries)
        patient_summaries = list[tuple[str, SlideSummary]]()
        if sample_sheet:
            patient_summaries, outcome.excluded_summaries = _assign_patients(
                summaries, run_summaries, model_digest, sample_sheet
            )
            known_slides = {summary.slide for summary in summaries}
            summaries += [summary for summary in outcome.excluded_summaries if summary.slide not in known_slides]
        can_pool = any(summary.run for _, summary in patient_summaries)
        region_rows = [
            ([summary.name, summary.slide, region], statistics)
            for summary in summaries
            for region, statistics in summary.regions.items()
        ]
        with outcome.collect_file_in_use_errors():
            previous_content = _read_bytes_if_exists(output_directory / SUMMARY_TABLE)
            write_table(output_directory / SUMMARY_TABLE, *build_slide_table(summaries))
            if not can_pool and _read_bytes_if_exists(output_directory / SUMMARY_TABLE) != previous_content:
                remove_pooled_files(output_directory, should_warn=True)
        with outcome.collect_file_in_use_errors():
            _write_region_table(output_directory / REGION_TABLE, region_rows)
        with outcome.collect_file_in_use_errors():
            contact_sheet.write_contact_sheet(output_directory / CONTACT_SHEET, summaries)
        if sample_sheet and can_pool:
            save_sample_sheet(output_directory, sample_sheet)
            with outcome.collect_file_in_use_errors():
                remove_pooled_files(output_directory, should_warn=False)
                task.write_pooled_table(output_directory, patient_summaries, sample_sheet)
                _plot_treatments(output_directory, patient_summaries, sample_sheet)
    return outcome


def remove_pooled_files(output_directory: Path, should_warn: bool) -> None:
    """Delete the per-patient and per-animal files, which are stale once a slide's result has changed."""
    stale_names = []
    if is_histozoo_file(output_directory / PATIENT_TABLE, ",".join(PATIENT_COLUMNS)):
        stale_names.append(PATIENT_TABLE)
    if is_histozoo_file(output_directory / ANIMAL_TABLE, ",".join(animals.COLUMNS)):
        stale_names += [TREATMENT_PLOT, ANIMAL_TABLE]
    for name in stale_names:
        remove_file(output_directory / name)
    if stale_names and should_warn:
        logger.warning(
            "%s was removed because the results have changed. Use --samples to write it again.",
            output_directory / stale_names[-1],
        )


def _plot_treatments(
    output_directory: Path, patient_summaries: Sequence[tuple[str, SlideSummary]], sample_sheet: SampleSheet
) -> None:
    """Write the treatment plot, if there is an animal table and `sample_sheet` has a treatment column."""
    if not is_histozoo_file(output_directory / ANIMAL_TABLE, ",".join(animals.COLUMNS)):
        return
    column_name = sample_sheet.treatment_column_name
    if not column_name:
        return
    from histozoo.cohorts.design import read_design
    from histozoo.cohorts.plots import plot_overview  # importing it takes longer than running a small slide

    # The placeholder for a missing slide has its name as its path.
    summaries = [summary for _, summary in patient_summaries if summary.slide != summary.name]
    design = read_design(summaries, sample_sheet, column_name)
    if design.included_slides:
        with write_atomically(output_directory / TREATMENT_PLOT) as temporary_path:
            temporary_path.write_bytes(plot_overview(design))


def _read_bytes_if_exists(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _collect_summaries(output_directory: Path, run_summaries: Collection[SlideSummary]) -> list[SlideSummary]:
    """Merge the stored summaries with `run_summaries`, and give each region one spelling across slides."""
    by_slide = {(summary.name, summary.slide): summary for summary in directories.read_all_summaries(output_directory)}
    fingerprints = {(summary.name, summary.run.slide_fingerprint) for summary in by_slide.values() if summary.run}
    for summary in run_summaries:
        stored_summary = by_slide.get((summary.name, summary.slide))
        is_listed = summary.run and (summary.name, summary.run.slide_fingerprint) in fingerprints
        if not (is_listed or (stored_summary and stored_summary.run)):
            by_slide[summary.name, summary.slide] = summary
    canonical_names = canonicalize_names(name for summary in by_slide.values() for name in summary.regions)
    summaries = []
    for key in sorted(by_slide):
        regions = {canonical_names[name]: statistics for name, statistics in by_slide[key].regions.items()}
        summaries.append(by_slide[key].model_copy(update={"regions": regions}))
    return summaries


def _write_region_table(path: Path, rows: Sequence[tuple[Sequence[object], RegionStatistics]]) -> None:
    if rows:
        check_overwritable(path, ",".join(REGION_COLUMNS))
        write_table(path, *build_statistics_table(REGION_COLUMNS, rows))
    elif is_histozoo_file(path, ",".join(REGION_COLUMNS)):
        remove_file(path)  # the results that it listed have been overwritten


def _assign_patients(
    summaries: Sequence[SlideSummary],
    run_summaries: Collection[SlideSummary],
    model_digest: str,
    sample_sheet: SampleSheet,
) -> tuple[list[tuple[str, SlideSummary]], list[SlideSummary]]:
    """Return a (patient, summary) pair for each slide in `sample_sheet`, and the summaries of excluded slides.

    A slide is excluded if it is missing, or if its result has another model, other options or another format.
    """
    by_name = {summary.name: summary for summary in sorted(summaries, key=lambda summary: bool(summary.run))}
    by_name |= {summary.name: summary for summary in run_summaries if summary.status == "failed"}
    by_path = {Path(summary.slide): summary for summary in by_name.values()}
    assignments = sample_sheet.assign_images(by_path)
    runs = (summary.run for summary in (*run_summaries, *summaries))
    expected_settings = next((run.shared_settings for run in runs if run and run.model_sha256 == model_digest), None)
    patient_summaries = []
    excluded_summaries = []
    for path, patient in assignments.patients.items():
        summary = by_path[path]
        is_current_format = summary.format_version == RESULT_FORMAT_VERSION
        if summary.run and not (is_current_format and summary.run.shared_settings == expected_settings):
            message = (
                f"{path.name} is excluded from the totals of {patient}: its result comes from another model, other "
                "options or an earlier histozoo version. Run it again with --overwrite."
            )
            summary = SlideSummary(status="failed", message=message, name=summary.name, slide=summary.slide)
            excluded_summaries.append(summary)
        patient_summaries.append((patient, summary))
    run_paths = [Path(summary.slide) for summary in run_summaries]
    missing_messages = sample_sheet.find_missing_images(assignments.unmatched_patients, run_paths)
    for name, patient in assignments.unmatched_patients.items():
        summary = SlideSummary(status="failed", message=missing_messages.get(name, ""), name=name, slide=name)
        patient_summaries.append((patient, summary))
        if name in missing_messages:
            excluded_summaries.append(summary)
    return patient_summaries, excluded_summaries
