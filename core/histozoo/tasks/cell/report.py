"""Stored results of cells: counts, densities, DAB grades and intensities."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import fsum
from pathlib import Path

from histozoo.results.predictions import Findings, read_contours, read_prediction_table
from histozoo.results.spatial_statistics import format_hotspot_column
from histozoo.results.statistics import ClassCount, RegionStatistics, is_main_phenotype
from histozoo.results.summary import SlideSummary
from histozoo.slides.calibration_record import CalibrationRecord
from histozoo.tasks.report import Measure, Ratio, TaskReport

DENSITY_POOLING = "densities are the summed cells over the summed tissue area"
COUNT_POOLING = "counts are the mean of the slides"
DISTANCE_POOLING = "distances, which are negative inside a region, are the mean of all the cells together"
CELL_POOLING = "fractions, scores and intensities are over all the cells together"


class CellReport(TaskReport):
    plural_noun = "cells"
    has_contours = True

    def read_predictions(self, directory: Path, summary: SlideSummary, with_contours: bool) -> Findings:
        predictions, _ = read_prediction_table(directory / "cells.csv", summary)
        if not with_contours:
            return predictions
        return replace(predictions, outlines=read_contours(directory / "objects.geojson.gz", predictions.places))

    def format_count(self, statistics: RegionStatistics) -> str:
        scores = (f"{name} {text}" for name, text in statistics.main_scores.items())
        return ", ".join([f"{statistics.cells:,} cells", *scores])

    def format_legend(self, summary: SlideSummary) -> tuple[list[str], list[list[str]]]:
        if summary.intensity_classes:
            return ["Class", "Cells", "Fraction"], [
                [
                    name,
                    f"{cells.count:,}",
                    "excluded" if name in summary.excluded_classes else f"{cells.count / (summary.cells or 1):.1%}",
                ]
                for name, cells in summary.intensity_classes.items()
            ]
        rows = []
        for name, counts in _get_class_counts(summary).items():
            density = [f"{counts.per_mm2 or 0:,.0f}"] if summary.mpp else []
            ood_fraction = "" if counts.unfamiliar_share is None else f"{counts.unfamiliar_share:.0%}"
            rows.append([name, f"{counts.count:,}", summary.format_fraction(name), *density, ood_fraction])
        density_header = ["Per mm\u00b2"] if summary.mpp else []
        return ["Class", "Cells", "Fraction", *density_header, "Out-of-distribution"], rows

    def format_class_value(self, statistics: RegionStatistics, class_name: str) -> str:
        counts = _get_class_counts(statistics)[class_name]
        if len(statistics.classes) == 1:
            return f"{counts.count:,}"
        return f"{counts.count:,} ({statistics.format_fraction(class_name, 0)})"

    def iter_measures(self, slides: Sequence[RegionStatistics]) -> Iterator[Measure]:
        class_names = slides[0].included_classes
        has_multiple_classes = len(slides[0].classes) > 1
        prefixes = {name: f"{name}, " if has_multiple_classes else "" for name in class_names}
        has_areas = all(slide.area_mm2 is not None for slide in slides)
        if len(class_names) > 1:
            yield Measure("per_mm2", "all cells per mm\u00b2", partial(_compute_density, None), DENSITY_POOLING)
        for name, prefix in prefixes.items():
            label = f"{prefix}cells per mm\u00b2"
            yield Measure(f"per_mm2_{name}", label, partial(_compute_density, name), DENSITY_POOLING, class_name=name)
        for name, prefix in prefixes.items():
            label = f"{prefix}cells per slide"
            ratio = partial(_get_count_per_slide, name)
            yield Measure(f"count_{name}", label, ratio, COUNT_POOLING, is_default=not has_areas, class_name=name)
        if len(class_names) > 1:
            for name in class_names:
                label = f"{name}, % of cells"
                ratio = partial(_get_fraction, name)
                yield Measure(f"share_{name}", label, ratio, CELL_POOLING, is_fraction=True, class_name=name)
        is_mostly_dab = 2 * sum(slide.dab_cells is not None for slide in slides) > len(slides)
        suffix = " (untrained threshold)" if has_multiple_classes else ""
        positive_fraction = partial(_compute_dab_score, (0, 1, 1, 1), is_mostly_dab)
        h_score = partial(_compute_dab_score, (0, 100, 200, 300), is_mostly_dab)
        label = f"DAB-positive{suffix}, % of cells"
        yield Measure("dab_positive_share", label, positive_fraction, CELL_POOLING, is_fraction=True)
        yield Measure("dab_h_score", f"DAB H-score{suffix}", h_score, CELL_POOLING)
        for name in class_names if has_multiple_classes else []:
            class_h_score = partial(_compute_class_h_score, name)
            yield Measure(f"dab_h_score_{name}", f"{name}, DAB H-score", class_h_score, CELL_POOLING, is_default=False)
        for name in dict.fromkeys(name for slide in slides for name in slide.intensities):
            prefix, _, channel = name.partition("mean_")
            location = {"": "in the cells", "ring_": "around the cells"}.get(prefix, f"in the {prefix[:-1]}")
            label = f"{channel}, mean intensity {location}"
            yield Measure(name, label, partial(_get_intensity, name), CELL_POOLING, is_default=not prefix)
        # The DAB-positive fraction is a default measure already.
        has_dab = any(slide.dab_cells is not None for slide in slides)
        for name in dict.fromkeys(name for slide in slides for name in slide.phenotypes):
            fraction, density, count = (
                partial(_get_phenotype_ratio, name, kind) for kind in ("share", "area", "slide")
            )
            label = f"{name} cells, %" if "+ of " in name else f"{name}, % of cells"
            is_default = not has_dab and is_main_phenotype(name)
            yield Measure(f"share_{name}", label, fraction, CELL_POOLING, is_fraction=True, is_default=is_default)
            yield Measure(f"per_mm2_{name}", f"{name}, cells per mm\u00b2", density, DENSITY_POOLING, is_default=False)
            yield Measure(f"count_{name}", f"{name}, cells per slide", count, COUNT_POOLING, is_default=False)
        yield from _iter_spatial_measures(slides)

    def describe_calibration(self, records: Sequence[CalibrationRecord]) -> list[str]:
        sentences = []
        if channels := sorted({record.nuclear_channel for record in records if record.nuclear_channel}):
            sentences.append(
                f"Cells were detected in the channel {' or '.join(channels)}, and intensities are as stored."
            )
        sentences.append(
            "In densities, a cell cut by the image's edge counted as a fraction, so that its parts sum to one."
        )
        return sentences


def _iter_spatial_measures(slides: Sequence[RegionStatistics]) -> Iterator[Measure]:
    """Yield hotspots and distances. They are too many to be tested by default, which would cost every test power."""
    for population, hotspot in {name: hotspot for slide in slides for name, hotspot in slide.hotspots.items()}.items():
        label = f"{population} in the hotspot, % of cells"
        pooling = (
            f"hotspots (the highest fraction in a circular field of {hotspot.cells:,} cells) are the mean of the slides"
        )
        ratio = partial(_get_hotspot_fraction, population)
        yield Measure(format_hotspot_column(population), label, ratio, pooling, is_fraction=True, is_default=False)
    for name, distance in {distance.column_name: distance for slide in slides for distance in slide.distances}.items():
        unit = distance.unit.replace("u", "\u00b5")
        label = f"{distance.population or 'all'} cells, distance to {distance.region} in {unit}"
        yield Measure(name, label, partial(_get_distance, name), DISTANCE_POOLING, is_default=False)


def _get_hotspot_fraction(population: str, statistics: RegionStatistics) -> Ratio:
    hotspot = statistics.hotspots.get(population)
    return (hotspot.share, 1) if hotspot else (0, 0)


def _get_distance(column_name: str, statistics: RegionStatistics) -> Ratio:
    distances = (distance for distance in statistics.distances if distance.column_name == column_name)
    return next(((distance.total, distance.cells) for distance in distances), (0, 0))


def _get_class_counts(statistics: RegionStatistics) -> dict[str, ClassCount]:
    return {name: counts for name, counts in statistics.classes.items() if isinstance(counts, ClassCount)}


def _get_count(class_name: str, statistics: RegionStatistics) -> int:
    counts = _get_class_counts(statistics).get(class_name)
    return counts.count if counts else 0


def _get_count_per_slide(class_name: str, statistics: RegionStatistics) -> Ratio:
    return _get_count(class_name, statistics), 1


def _get_fraction(class_name: str, statistics: RegionStatistics) -> Ratio:
    return _get_count(class_name, statistics), statistics.cells or 0


def _compute_density(class_name: str | None, statistics: RegionStatistics) -> Ratio | None:
    """Return the cells of `class_name`, or with None of all classes, over the tissue area."""
    if statistics.area_mm2 is None:
        return None
    class_names = statistics.included_classes if class_name is None else [class_name]
    class_counts = _get_class_counts(statistics).items()
    cell_count = fsum(counts.weighted_count for name, counts in class_counts if name in class_names)
    return cell_count, statistics.area_mm2


def _compute_dab_score(grade_weights: Sequence[int], is_mostly_dab: bool, statistics: RegionStatistics) -> Ratio | None:
    grade_counts = statistics.dab_cells
    if grade_counts is None:  # (0, 0) omits this slide, whereas None makes the measure unknown
        return (0, 0) if is_mostly_dab else None
    return sum(weight * count for weight, count in zip(grade_weights, grade_counts, strict=True)), sum(grade_counts)


def _compute_class_h_score(class_name: str, statistics: RegionStatistics) -> Ratio | None:
    counts = _get_class_counts(statistics).get(class_name)
    if not (counts and counts.dab_cells):
        return None
    return 100 * sum(grade * count for grade, count in enumerate(counts.dab_cells)), counts.count


def _get_phenotype_ratio(name: str, denominator: str, statistics: RegionStatistics) -> Ratio | None:
    """Return the cells of the phenotype `name` over its parent cells (`share`), the `area`, or one `slide`."""
    cells = statistics.phenotypes.get(name)
    if cells is None:
        return None
    if denominator == "area":
        return None if statistics.area_mm2 is None else (cells.density_count, statistics.area_mm2)
    return cells.count, cells.parent_count if denominator == "share" else 1


def _get_intensity(column_name: str, statistics: RegionStatistics) -> Ratio | None:
    intensity = statistics.intensities.get(column_name)
    return ((intensity.mean or 0) * intensity.cells, intensity.cells) if intensity else None
