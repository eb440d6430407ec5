"""The table that shows one row of a study's results for each image."""

from histozoo.cells.compartments import DAB
from histozoo.results.statistics import RegionStatistics
from histozoo.results.summary import SlideSummary
from histozoo.tasks.report import Measure
from histozoo.tasks.selection import choose_report
from histozoo.utils.names import get_name_key

MEASURE_COLUMN = "Measure"


def format_result_row(summary: SlideSummary, region: str | None, measure: Measure | None) -> dict[str, str]:
    """Return the values in `region` by column name: `measure`, the classes or intensity classes, and corrections."""
    regions = {get_name_key(name): statistics for name, statistics in summary.regions.items()}
    statistics: RegionStatistics | None = regions.get(get_name_key(region)) if region else summary
    if statistics is None:
        return {}
    row = {}
    if measure:
        numerator, denominator = measure.compute_ratio(statistics) or (0, 0)
        row[MEASURE_COLUMN] = _format_value(numerator / denominator, measure) if denominator else ""
    if summary.intensity_classes:
        for name in summary.intensity_classes:
            # A region has phenotypes instead of intensity classes.
            phenotypes = statistics.phenotypes
            cells = statistics.intensity_classes.get(name) or phenotypes.get(f"{DAB} {name}") or phenotypes.get(name)
            row[name] = f"{cells.count:,}" if cells else ""
        if statistics.dab_h_score is not None:
            row["H-score"] = f"{statistics.dab_h_score:.0f}"
    else:
        report = choose_report(summary)
        row |= {name: report.format_class_value(statistics, name) for name in statistics.classes}
    if statistics.corrections:
        row["Corrected"] = f"{sum(statistics.corrections.values()):,}"
    return row


def _format_value(value: float, measure: Measure) -> str:
    if measure.is_fraction:
        return f"{value:.1%}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
