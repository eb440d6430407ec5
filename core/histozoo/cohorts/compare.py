"""`compare`: statistics, figures and report text for a paper, from slide results and a sample sheet."""

import csv
import logging
import re
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from histozoo.cohorts import report, report_text
from histozoo.cohorts.analysis import Analysis, plan_analysis
from histozoo.cohorts.design import read_design, read_finished_results
from histozoo.cohorts.plots import plot_panels
from histozoo.cohorts.tidy_tables import GROUP_TABLE, HEADERS, STATISTICS_TABLE, build_tables
from histozoo.cohorts.warnings import collect_warnings
from histozoo.options.commands import CompareOptions
from histozoo.options.declaration import with_options
from histozoo.utils.files import (
    StrPath,
    check_output_file,
    check_overwritable,
    write_all_atomically,
    write_atomically,
    write_table,
)
from histozoo.utils.notebook import DisplayMixin, TableData

REPORT_FILE = "report.html"
FIGURE_DIRECTORY = "figures"
FIGURE_FORMATS = ("png", "svg", "pdf")
PANELS_PER_ROW = 3
FIGURE_DPI = 300
MAX_NOTEBOOK_FIGURES = 4

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroupComparison(DisplayMixin):
    """The result of `compare`. `to_frame()` returns the rows of `statistics.csv`."""

    report: Path
    figures: dict[str, Path]
    """The PNG file of each measure. Its SVG and PDF files are in the same directory."""
    labels: dict[str, str] = field(repr=False)
    """The display label of each measure."""
    sentences: list[str] = field(repr=False)
    """Each row of `statistics.csv` as a sentence."""
    methods: str = field(repr=False)
    cautions: list[str]
    left_out: list[str]
    """Each slide in the sample sheet that was excluded, with its group and the reason."""
    statistics: TableData = field(repr=False)

    def _get_table(self) -> TableData:
        return self.statistics

    def _render_plots(self) -> list[bytes]:
        return [path.read_bytes() for path in list(self.figures.values())[:MAX_NOTEBOOK_FIGURES]]


@with_options(CompareOptions)
def compare(results: StrPath, output: StrPath, options: CompareOptions) -> GroupComparison:
    """Compare groups of animals or patients, and write statistics, figures and a report.

    Each animal contributes one value, pooled over its slides. Groups are compared with Welch's t-test, or with the
    paired t-test if the same animals are in both. Holm's correction covers all the rows of `statistics.csv`.

    Parameters
    ----------
    results : path
        The results directory that `infer` or `detect` wrote.
    output : path
        The output directory. An earlier comparison in it is replaced.

    Returns
    -------
    GroupComparison
        The paths of the `report` and the `figures`, the `sentences` and `methods` for a paper, the warnings
        (`cautions`), and the excluded slides (`left_out`). `to_frame()` returns the rows of `statistics.csv`.

    Examples
    --------
    >>> import numpy as np, pandas as pd, tifffile
    >>> strips = np.split(tifffile.imread("slide.tif"), 8)
    >>> summaries = histozoo.infer("model.onnx", strips, "strips", mpp=0.5)
    >>> names = [summary.name for summary in summaries]
    >>> sheet = pd.DataFrame({"slide": names, "animal": range(8), "diet": list("aaaabbbb")})
    >>> comparison = histozoo.compare("strips", "by-diet", samples=sheet, by="diet", measures="share_epithelium")
    >>> comparison.to_frame()[["group_a", "group_b", "n_a", "n_b"]].values.tolist()
    [['a', 'b', 4, 4]]
    """
    output_directory = Path(output)
    sample_sheet = options.samples.with_patient_column(options.unit)
    analysis = plan_analysis(read_design(read_finished_results(Path(results)), sample_sheet, str(options.by)), options)
    if options.validation:
        from histozoo.cohorts.validation.correction import read_correction  # which imports the annotation readers

        analysis = replace(analysis, correction=read_correction(Path(options.validation), analysis, Path(results)))
    previous_paths = _list_previous_files(output_directory, analysis, sample_sheet.path)
    warnings = collect_warnings(analysis)
    tables = build_tables(analysis)
    files = dict[Path, bytes]()
    with options.monitor.stage("Figures", len(analysis.measures), "figure") as advance:
        for measure in analysis.measures:
            contents = _render_figure(analysis, measure.name)
            files |= {
                _get_figure_path(output_directory, measure.name, file_format): content
                for file_format, content in contents.items()
            }
            advance(1)
    svgs = {
        measure.name: files[_get_figure_path(output_directory, measure.name, "svg")] for measure in analysis.measures
    }
    html = report.render_report(analysis, warnings, svgs)
    files[output_directory / REPORT_FILE] = html.encode(errors="backslashreplace")

    # Old and new files are never mixed, even if one of them is open in Excel.
    with write_all_atomically(previous_paths):
        for name, table in tables.items():
            write_table(output_directory / name, *table)
        for path, content in files.items():
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
    for warning in warnings:
        logger.warning("%s", warning)
    return GroupComparison(
        report=output_directory / REPORT_FILE,
        figures={
            measure.name: _get_figure_path(output_directory, measure.name, "png") for measure in analysis.measures
        },
        labels={measure.name: measure.label for measure in analysis.measures},
        sentences=[report_text.format_result(analysis, *key) for key in analysis.differences],
        methods=report_text.format_methods(analysis),
        cautions=warnings,
        left_out=[
            f"{slide.name} ({slide.group or 'no group'}): {slide.exclusion_reason}"
            for slide in analysis.design.slides
            if slide.exclusion_reason
        ],
        statistics=tables[STATISTICS_TABLE],
    )


def _render_figure(analysis: Analysis, measure_name: str) -> dict[str, bytes]:
    """Return the file content of the figure of `measure_name`, by format."""
    is_adjusted = analysis.family_size > 1
    p_label = "adj. p" if is_adjusted else "p"
    panels = []
    brackets = []
    for region in analysis.regions:
        for variant, results in analysis.list_variants(measure_name, region):
            panels.append(replace(results.panels[measure_name, region], variant=variant))
            p_values = {(a, b): results.differences[measure_name, region, a, b].p_adjusted for a, b in analysis.pairs}
            brackets.append(
                [(a, b, report_text.format_p_value(p, p_label)) for (a, b), p in p_values.items() if p is not None]
            )
    note = ""
    if is_adjusted and any(brackets):
        note += f"P-values are Holm-adjusted over {analysis.family_size} tests. "
    if analysis.is_partly_paired(measure_name):
        note += f"Pairing is partial, so a test may include fewer {analysis.design.unit_noun}s."
    return plot_panels(analysis.design, panels, PANELS_PER_ROW, FIGURE_FORMATS, FIGURE_DPI, brackets, note)


def _get_figure_path(output_directory: Path, measure_name: str, file_format: str) -> Path:
    """Return a safe path for any class name. A checksum separates names such as CD8* and CD8/ after sanitising."""
    stem = re.sub(r"[^\w+ -]", "_", measure_name)[:60]
    suffix = f"-{zlib.crc32(measure_name.encode()):08x}" if stem != measure_name else ""
    return output_directory / FIGURE_DIRECTORY / f"{stem}{suffix}.{file_format}"


def _list_previous_files(output_directory: Path, analysis: Analysis, sheet_path: Path) -> list[Path]:
    """List the files of the previous comparison. Raise an error if any other file would be overwritten."""
    prefixes = {output_directory / name: ",".join(header) for name, header in HEADERS.items()}
    prefixes[output_directory / REPORT_FILE] = report.HTML_PREFIX
    for path, prefix in prefixes.items():
        check_output_file(path, [sheet_path])
        check_overwritable(path, prefix)
    previous_measures: set[str] = set()
    if (output_directory / GROUP_TABLE).exists():
        with (output_directory / GROUP_TABLE).open(encoding="utf-8", errors="replace", newline="") as file:
            previous_measures = {row["measure"] for row in csv.DictReader(file)}
    for measure in analysis.measures:
        for file_format in FIGURE_FORMATS:
            check_output_file(_get_figure_path(output_directory, measure.name, file_format))
    for name in {measure.name for measure in analysis.measures} - previous_measures:
        for file_format in FIGURE_FORMATS:
            check_overwritable(_get_figure_path(output_directory, name, file_format), None)
    figure_paths = [
        _get_figure_path(output_directory, name, file_format)
        for name in sorted(previous_measures)
        for file_format in FIGURE_FORMATS
    ]
    # The group table is deleted last, since it records which figures histozoo wrote.
    return [*(path for path in prefixes if path.name != GROUP_TABLE), *figure_paths, output_directory / GROUP_TABLE]
