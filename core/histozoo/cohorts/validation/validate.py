"""`validate`: the agreement of automatic with manual counts, and the corrected estimates."""

import logging
from dataclasses import astuple, dataclass, field, fields
from pathlib import Path

from histozoo.cohorts.design import read_finished_results
from histozoo.cohorts.validation import report, report_text
from histozoo.cohorts.validation.counted_sample import VALIDATION_FILE, CountedSample, Counts
from histozoo.cohorts.validation.estimates import ValidationRow, build_validation_rows
from histozoo.cohorts.validation.manual_counts import read_manual_counts
from histozoo.cohorts.validation.record import SAMPLING_FILE, Sampling
from histozoo.cohorts.validation.study_results import read_study_results
from histozoo.options.commands import ValidateOptions
from histozoo.options.declaration import with_options
from histozoo.results.run_records import find_sample_sheet
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import (
    StrPath,
    check_output_file,
    check_overwritable,
    write_all_atomically,
    write_atomically,
    write_table,
)
from histozoo.utils.notebook import DisplayMixin, TableData

VALIDATION_TABLE = "validation.csv"
COUNT_TABLE = "by-frame.csv"
REPORT_FILE = "report.html"
VALIDATION_HEADER = [column.name for column in fields(ValidationRow)]
COUNT_HEADER = ["frame", "name", "animal", "group", "skipped", "saw_detections"]
FILE_SIGNATURES = {
    VALIDATION_TABLE: ",".join(VALIDATION_HEADER[:6]),
    COUNT_TABLE: ",".join(COUNT_HEADER),
    REPORT_FILE: report.HTML_PREFIX,
    VALIDATION_FILE: '{"format_version":',
}
INTERVAL_METHOD = (
    "Confidence intervals are from a stratified jackknife over the frames, with a finite population correction. "
    "Agreement is described by Bland-Altman plots and the intraclass correlation for absolute agreement, ICC(2,1)."
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation(DisplayMixin):
    """The result of `validate`. `to_frame()` returns the rows of `validation.csv`."""

    report: Path
    rows: list[ValidationRow] = field(repr=False)
    sentences: list[str] = field(repr=False)
    """Each of `rows` as a sentence."""
    methods: str = field(repr=False)
    cautions: list[str]

    def _get_table(self) -> TableData:
        return VALIDATION_HEADER, map(astuple, self.rows)

    def _render_plots(self) -> list[bytes]:
        return []


@with_options(ValidateOptions)
def validate(frames: StrPath, output: StrPath, options: ValidateOptions) -> Validation:
    """Compare automatic with manual counts, and correct each count, density and fraction, with a 95% interval.

    Parameters
    ----------
    frames : path
        The directory that `sample_frames` wrote, with the manual counts in `frames.csv` or in files of points.
    output : path
        The output directory. An earlier validation in it is replaced.

    Returns
    -------
    Validation
        The path of the `report`, the `sentences` and `methods` for a paper, and the warnings (`cautions`).
        `to_frame()` returns the rows of `validation.csv`.

    Examples
    --------
    >>> import pandas as pd
    >>> sample = histozoo.sample_frames("results", "counted", count=6, frame_size="100px")
    >>> table = pd.read_csv(sample.table)
    >>> table[["manual_epithelium", "manual_stroma and lumen"]] = [[points, 0] for points in table["points"]]
    >>> table.to_csv(sample.table, index=False)
    >>> list(histozoo.validate("counted", "validation").to_frame().columns[:6])
    ['measure', 'group', 'automatic', 'corrected', 'ci_low', 'ci_high']
    """
    directory = Path(frames)
    output_directory = Path(output)
    for name, signature in FILE_SIGNATURES.items():
        check_output_file(output_directory / name)
        check_overwritable(output_directory / name, signature)
    sampling = Sampling.read(directory / SAMPLING_FILE, "sample-frames")
    results_directory = Path(options.results) if options.results else _find_results(directory, sampling)
    summaries = {summary.name: summary for summary in read_finished_results(results_directory) if summary.run}
    sampling.check_results(summaries, results_directory, sampling.slides)
    units = {name: (slide.group, slide.animal) for name, slide in sampling.slides.items()}
    warnings = []
    if options.samples or options.by:
        study = read_study_results(
            results_directory, options.samples or find_sample_sheet(results_directory), options.by
        )
        units = {name: unit for name, unit in study.units.items() if name in units}
        sampling = sampling.model_copy(update={"unit_noun": study.unit_noun})
        warnings += [f"A slide is excluded. {text}." for text in study.left_out]
    counts = Counts(sampling=sampling, manual=read_manual_counts(directory, sampling))
    sample = CountedSample(counts, summaries, units)
    rows = build_validation_rows(sample)
    warnings += report_text.iter_warnings(sample)
    methods = f"{report_text.describe_validation(sample)} {INTERVAL_METHOD}"
    svgs = {}
    plots: dict[object, bytes] = {}  # a count and its density have the same plot
    with options.monitor.stage("Figures", len(sample.measures), "figure") as advance:
        for entry in sample.measures:
            key = *entry.numerator, bool(entry.denominator)
            plots[key] = svgs[entry.measure.name] = plots.get(key) or report.plot_bland_altman(sample, entry)
            advance(1)
    entries = {entry.measure.name: entry for entry in sample.measures}
    sentences = [report_text.format_estimate(entries[row.measure], row) for row in rows]
    validation = Validation(output_directory / REPORT_FILE, rows, sentences, methods, warnings)
    with write_all_atomically():
        write_table(output_directory / VALIDATION_TABLE, VALIDATION_HEADER, map(astuple, rows))
        write_table(output_directory / COUNT_TABLE, *_build_count_table(sample))
        counts.write(output_directory / VALIDATION_FILE)
        with write_atomically(validation.report) as temporary_path:
            html = report.render_report(sample, rows, warnings, svgs, methods)
            temporary_path.write_bytes(html.encode(errors="backslashreplace"))
    for warning in warnings:
        logger.warning("%s", warning)
    return validation


def _find_results(directory: Path, sampling: Sampling) -> Path:
    for path in sampling.results:
        if (directory / path).is_dir():
            return (directory / path).resolve()
    raise HistozooError(f"The results are no longer in {sampling.results[-1]}. Give their directory with --results.")


def _build_count_table(sample: CountedSample) -> TableData:
    class_names = sample.sampling.class_names
    header = [*COUNT_HEADER, *(f"automatic_{name}" for name in class_names), *sample.sampling.manual_columns]
    automatic = dict(zip((frame.name for frame in sample.frames), sample.automatic.astype(int).tolist(), strict=True))
    rows = []
    for frame in sample.sampling.frames:
        if frame.slide in sample.units:
            group, animal = sample.units[frame.slide]
            count = sample.counts.manual[frame.name]
            values = [*automatic[frame.name], *count.counts] if count.counts else [None] * 2 * len(class_names)
            rows.append([frame.name, frame.slide, animal, group, count.skip_reason, count.saw_detections, *values])
    return header, rows
