"""The CSV tables of a comparison, in tidy format: a row for each observation and a column for each variable."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, fields
from typing import Any

from histozoo.cohorts.analysis import Analysis
from histozoo.cohorts.design import ExperimentDesign, SlideRecord
from histozoo.cohorts.statistics import Anova, Difference, Estimate
from histozoo.utils.notebook import TableData

STATISTICS_TABLE = "statistics.csv"
GROUP_TABLE = "groups.csv"
ANOVA_TABLE = "anova.csv"
BY_ANIMAL_TABLE = "by-animal.csv"
BY_SLIDE_TABLE = "by-slide.csv"
HEADERS = {
    STATISTICS_TABLE: ("measure", "region", "group_a", "group_b", *(field.name for field in fields(Difference))),
    ANOVA_TABLE: ("measure", "region", *(field.name for field in fields(Anova))),
    BY_ANIMAL_TABLE: ("animal", "group", "region", "slides", "slides_left_out", "slides_mostly_unfamiliar"),
    BY_SLIDE_TABLE: ("name", "animal", "group", "region", "left_out", "mostly_unfamiliar"),
    GROUP_TABLE: ("measure", "region", "group", *(field.name for field in fields(Estimate))),
}


def build_tables(analysis: Analysis) -> dict[str, TableData]:
    """Return the tables by file name. A table of statistics that has no rows is omitted."""
    corrected_results = _list_results(analysis.corrected) if analysis.correction else {}
    tables: dict[str, TableData] = {}
    for name, results in _list_results(analysis).items():
        header = [*HEADERS[name]]
        rows = [[*key, *astuple(result)] for key, result in results.items()]
        if analysis.correction and results:
            columns = header[len(next(iter(results))) :]
            header += [f"corrected_{column}" for column in columns]
            for row, (key, result) in zip(rows, corrected_results[name].items(), strict=True):
                row += astuple(result) if key[:2] in analysis.correction.panels else [None] * len(columns)
        if rows:
            tables[name] = header, rows
    return tables | {BY_ANIMAL_TABLE: _build_animal_table(analysis), BY_SLIDE_TABLE: _build_slide_table(analysis)}


def _list_results(analysis: Analysis) -> dict[str, Mapping[Any, Difference | Estimate | Anova]]:
    """Return each table's results by their leading columns, of which the first two are the measure and the region."""
    estimates = {
        (*key, group): estimate for key, by_group in analysis.estimates.items() for group, estimate in by_group.items()
    }
    return {STATISTICS_TABLE: analysis.differences, GROUP_TABLE: estimates, ANOVA_TABLE: analysis.anovas}


def _build_animal_table(analysis: Analysis) -> TableData:
    """Return a table with a row for each animal and region. A measure is empty where the animal has no value."""
    design = analysis.design
    measure_names = [measure.name for measure in analysis.measures]
    corrected_panels = analysis.correction.panels if analysis.correction else {}
    value_columns = [*measure_names, *(f"corrected_{name}" for name, _ in corrected_panels)]
    sheet_columns = _name_sheet_columns(design, [*HEADERS[BY_ANIMAL_TABLE], *value_columns])
    slides_by_animal: dict[tuple[str, str], list[SlideRecord]] = defaultdict(list)
    for slide in design.slides:
        if slide.animal and slide.group:
            slides_by_animal[slide.animal, slide.group].append(slide)
    rows = []
    for region in analysis.regions:
        names_with_region = {slide.name for slide, _ in design.regions[region]}
        for (animal, group), slides in slides_by_animal.items():
            included_slides = [
                slide for slide in slides if slide.name in names_with_region and not slide.exclusion_reason
            ]
            excluded_count = sum(bool(slide.exclusion_reason) for slide in slides)
            ood_count = sum(bool(slide.summary and slide.summary.mostly_unfamiliar) for slide in included_slides)
            sheet_values = [
                "; ".join(dict.fromkeys(slide.row[column] for slide in slides if slide.row[column]))
                for column in sheet_columns
            ]
            points = [analysis.panels[name, region].points[group].get(animal) for name in measure_names]
            points += [
                panel.points[group].get(animal) if panel.region == region else None
                for panel in corrected_panels.values()
            ]
            values = [point.value if point else None for point in points]
            rows.append(
                [animal, group, region, len(included_slides), excluded_count, ood_count, *sheet_values, *values]
            )
    return [*HEADERS[BY_ANIMAL_TABLE], *sheet_columns.values(), *value_columns], rows


def _build_slide_table(analysis: Analysis) -> TableData:
    """Return a table with a row for each included slide and region, and one row for each excluded slide."""
    design = analysis.design
    measure_names = [measure.name for measure in analysis.measures]
    sheet_columns = _name_sheet_columns(design, [*HEADERS[BY_SLIDE_TABLE], *measure_names])
    statistics_by_region = {
        region: {slide.name: statistics for slide, statistics in design.regions[region]} for region in analysis.regions
    }

    def build_row(slide: SlideRecord, region: str) -> list[object]:
        is_mostly_ood = slide.summary and slide.summary.mostly_unfamiliar
        statistics = None if slide.exclusion_reason else statistics_by_region[region][slide.name]
        ratios = [statistics and measure.compute_ratio(statistics) for measure in analysis.measures]
        values = [ratio[0] / ratio[1] if ratio and ratio[1] else None for ratio in ratios]
        sheet_values = [slide.row[column] for column in sheet_columns]
        return [
            slide.name,
            slide.animal,
            slide.group,
            region,
            slide.exclusion_reason,
            is_mostly_ood,
            *sheet_values,
            *values,
        ]

    rows = [build_row(slide, region) for region in analysis.regions for slide, _ in design.regions[region]]
    rows += [build_row(slide, "") for slide in design.slides if slide.exclusion_reason]
    return [*HEADERS[BY_SLIDE_TABLE], *sheet_columns.values(), *measure_names], rows


def _name_sheet_columns(design: ExperimentDesign, reserved_names: Sequence[str]) -> dict[int, str]:
    """Return a unique output name for each sample sheet column to copy, by column index.

    The names avoid `reserved_names`. Columns that only repeat the output's `animal` or `group` are omitted.
    """
    duplicate_columns = {(design.animal_column, "animal"), (design.group_column, "group")}
    used_names = set(reserved_names)
    output_names = {}
    for column, name in enumerate(design.header):
        is_empty = not name and not any(slide.row[column] for slide in design.slides)
        if is_empty or (column, name) in duplicate_columns:
            continue
        output_name = name or f"column_{column + 1}"
        while output_name in used_names:
            output_name += "_in_sheet"
        used_names.add(output_name)
        output_names[column] = output_name
    return output_names
