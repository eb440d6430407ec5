"""The experimental design: each slide's animal and group, and whether its result is included."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from histozoo.results.animals import WHOLE_SLIDE_REGION
from histozoo.results.directories import SUMMARY_FILE_NAME, read_all_summaries
from histozoo.results.statistics import RegionStatistics
from histozoo.results.summary import SlideSummary
from histozoo.slides.discovery import make_image_key
from histozoo.tables.sample_sheet import SampleSheet, unify_spelling
from histozoo.tables.table import BRACKETS_PATTERN, Table, separate_words
from histozoo.utils.errors import HistozooError
from histozoo.utils.names import canonicalize_names, get_name_key

PATIENT_COLUMN_PATTERN = re.compile(r"patient|subject|participant|donor|individual|case|\b(pat|pt)\b")
CONTROL_GROUP_PATTERN = re.compile(
    r"control|ctrl|sham|vehicle|veh|placebo|saline|pbs|dmso|untreated|none|na[i\u00ef]ve|normal|healthy|benign|low"
    r"|wt|wild[- ]?type|\+/\+|baseline|before|pre|contra(lateral)?"
)
STATUS_EXCLUSION_REASONS = {"empty": "no tissue was found", "incomplete": "parts of it could not be read"}


@dataclass(frozen=True)
class SlideRecord:
    """A slide that the sample sheet lists."""

    name: str
    animal: str
    group: str
    row: list[str]
    """Its values in the sample sheet."""
    summary: SlideSummary | None
    exclusion_reason: str
    """Why the slide is excluded from the analysis. Empty if it is included."""


@dataclass(frozen=True)
class ExperimentDesign:
    header: list[str]
    animal_column: int
    group_column: int
    unit_noun: str
    """The noun for the experimental unit, such as "animal" or "patient"."""
    slides: list[SlideRecord]
    unlisted_names: list[str]
    """The names of results that the sample sheet does not list."""

    @property
    def group_column_name(self) -> str:
        return self.header[self.group_column]

    @cached_property
    def included_slides(self) -> list[tuple[SlideRecord, SlideSummary]]:
        return [(slide, slide.summary) for slide in self.slides if slide.summary and not slide.exclusion_reason]

    @cached_property
    def groups(self) -> list[str]:
        """The group names in natural order, with typical control names first. Row order has no effect."""
        names = {slide.group for slide in self.slides if slide.group}
        return sorted(
            names,
            key=lambda name: (not CONTROL_GROUP_PATTERN.fullmatch(get_name_key(name)), get_natural_sort_key(name)),
        )

    @cached_property
    def regions(self) -> dict[str, list[tuple[SlideRecord, RegionStatistics]]]:
        """The slides that have each region, with their statistics in it, by canonical region name."""
        canonical_names = canonicalize_names(name for _, summary in self.included_slides for name in summary.regions)
        slides_by_region: dict[str, list[tuple[SlideRecord, RegionStatistics]]] = defaultdict(list)
        for slide, summary in self.included_slides:
            slides_by_region[WHOLE_SLIDE_REGION].append((slide, summary))
            for name, statistics in summary.regions.items():
                slides_by_region[canonical_names[name]].append((slide, statistics))
        return {name: slides_by_region[name] for name in sorted(slides_by_region, key=get_natural_sort_key)}

    def format_region_name(self, region: str) -> str:
        """Return the display name of `region`. The whole slide has one only if some slide has regions."""
        if region:
            return region
        return "all regions" if any(summary.regions for _, summary in self.included_slides) else ""


def get_natural_sort_key(name: str) -> tuple[list[str | float], str]:
    """Return a sort key that compares the numbers in `name` by value, so that 2 mg precedes 10 mg."""
    parts = re.split(r"([0-9]+(?:[.,][0-9]+)?)", get_name_key(name))
    return [float(part.replace(",", ".")) if index % 2 else part for index, part in enumerate(parts)], name


def read_finished_results(directory: Path) -> list[SlideSummary]:
    """Return every result and failure in `directory`. Raise an error if no result is finished."""
    summaries = read_all_summaries(directory)
    if not any(summary.run for summary in summaries):
        is_slide_result = (directory / SUMMARY_FILE_NAME).exists()
        hint = "its parent directory" if is_slide_result else "the directory that infer or detect wrote"
        raise HistozooError(f"{directory} contains no finished slide results. Use {hint}.")
    # Result directories that were collected from several runs may have been renamed.
    return [
        summary.model_copy(update={"name": summary.folder.name}) if summary.run and summary.folder else summary
        for summary in summaries
    ]


def read_design(
    summaries: Iterable[SlideSummary], sample_sheet: SampleSheet, group_column_name: str
) -> ExperimentDesign:
    """Join `summaries` with the rows of `sample_sheet`, whose column `group_column_name` holds the groups."""
    results = _index_by_slide_path(summaries)
    sample_sheet.assign_images(results)  # raises if rows conflict, or if no row names a result
    table = sample_sheet.table
    animal_column = sample_sheet.patient_column
    assert animal_column is not None
    group_column = _find_group_column(table, group_column_name)
    animals = sample_sheet.patients_by_line
    groups = _fill_missing_groups(animals, unify_spelling(sample_sheet.get_values(group_column)))
    slides_by_key = dict[Path | str, SlideRecord]()
    for line, listed_name, images, _, _ in sample_sheet.match_rows(results):
        row = table.rows[line].copy()
        row[animal_column] = animals[line]
        row[group_column] = groups[line]
        if not images and not row[animal_column]:
            continue  # a comment row, such as a total
        empty_column = next((table.header[column] for column in (animal_column, group_column) if not row[column]), None)
        paths: Sequence[Path | None] = images
        for path in paths or [None]:
            summary = results[path] if path else None
            if empty_column:
                reason = f"its '{empty_column}' column is empty in the sample sheet"
            else:
                reason = get_exclusion_reason(summary)
            name = summary.name if summary else listed_name
            slide = SlideRecord(name, row[animal_column], row[group_column], row, summary, reason)
            first_slide = slides_by_key.setdefault(path or f"{make_image_key(listed_name)} {slide.animal}", slide)
            if first_slide.group != slide.group:
                raise HistozooError(
                    f"{table.path}, line {line} assigns {listed_name} to the group '{slide.group}', but an earlier "
                    f"line assigns it to '{first_slide.group}'. List each slide only once."
                )
    slides = sorted(
        slides_by_key.values(), key=lambda slide: (get_natural_sort_key(slide.animal), get_natural_sort_key(slide.name))
    )
    unlisted_names = sorted(summary.name for path, summary in results.items() if path not in slides_by_key)
    unit_noun = _choose_unit_noun(sample_sheet, animal_column)
    return ExperimentDesign(table.header, animal_column, group_column, unit_noun, slides, unlisted_names)


def _index_by_slide_path(summaries: Iterable[SlideSummary]) -> dict[Path, SlideSummary]:
    """Return one summary for each slide path. A finished result takes precedence over an unfinished one."""
    results: dict[Path, SlideSummary] = {}
    for summary in sorted(summaries, key=lambda summary: (bool(summary.run), summary.name)):
        duplicate = results.get(Path(summary.slide))
        if duplicate and duplicate.run and duplicate.run != summary.run:
            raise HistozooError(
                f"{duplicate.name} and {summary.name} are different results of {summary.slide}. Move one of them "
                "out of the results directory."
            )
        results[Path(summary.slide)] = summary
    return results


def _choose_unit_noun(sample_sheet: SampleSheet, animal_column: int) -> str:
    """Return "patient", "animal", or the column name if the user chose another unit, such as a litter."""
    column_name = sample_sheet.table.header[animal_column]
    if PATIENT_COLUMN_PATTERN.search(separate_words(column_name)):
        return "patient"
    if sample_sheet.patient_column_name and not _is_standard_patient_column(sample_sheet.table, animal_column):
        return column_name
    return "animal"


def _is_standard_patient_column(table: Table, column: int) -> bool:
    return Table(table.path, [table.header[column]], {}).find_column("patient") is not None


def _find_group_column(table: Table, column_name: str) -> int:
    """Return the index of `column_name`. Bracketed text is optional, so `dose` also matches `Dose (mg/kg)`."""
    table_without_brackets = replace(table, header=[re.sub(BRACKETS_PATTERN, "", name) for name in table.header])
    if column_name.strip():
        for candidate in (table, table_without_brackets):
            column = candidate.find_column("group", column_name)
            if column is not None:
                return column
    column_names = ", ".join(filter(None, table.header))
    raise HistozooError(f"{table.path} has no column '{column_name}'. Set --by to one of: {column_names}.")


def _fill_missing_groups(animals: dict[int, str], groups: dict[int, str]) -> dict[int, str]:
    """Fill in each empty group from the animal's other rows, since users often state it only once.

    Both dictionaries are by line number. Nothing is filled in if any animal is in two groups.
    """
    assignments = {(animals[line], group) for line, group in groups.items() if group and animals[line]}
    group_by_animal = dict(assignments)
    if len(group_by_animal) < len(assignments):
        return groups
    return {line: group or group_by_animal.get(animals[line], "") for line, group in groups.items()}


def get_exclusion_reason(summary: SlideSummary | None) -> str:
    if summary is None:
        return "it has no result"
    if summary.was_trained_on:
        return "the model was trained on its label (`evaluate` scores such slides)"
    if summary.status == "done":
        return ""
    return STATUS_EXCLUSION_REASONS.get(summary.status) or f"it has no result ({summary.message or summary.status})"
