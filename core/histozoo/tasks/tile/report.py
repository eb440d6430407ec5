"""Stored results of tiles: areas and mean probabilities."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import fsum
from pathlib import Path

from histozoo.results.predictions import Findings, read_prediction_table
from histozoo.results.statistics import ClassArea, RegionStatistics
from histozoo.results.summary import SlideSummary
from histozoo.tasks.report import Measure, Ratio, TaskReport


class TileReport(TaskReport):
    plural_noun = "tiles"

    def read_predictions(self, directory: Path, summary: SlideSummary, with_contours: bool) -> Findings:
        predictions, sizes = read_prediction_table(directory / "tiles.csv", summary)
        width, height = sizes[0] if len(sizes) else (summary.tile_width or 1, summary.tile_height or 1)
        return replace(predictions, square=(int(height), int(width)))

    def format_count(self, statistics: RegionStatistics) -> str:
        return f"{statistics.tiles:,} tiles"

    def format_legend(self, summary: SlideSummary) -> tuple[list[str], list[list[str]]]:
        rows = []
        for name, class_area in _get_class_areas(summary).items():
            area = f"{class_area.area_mm2 or 0:,.3f}" if summary.mpp else f"{class_area.area_px:,}"
            rows.append([name, area, summary.format_fraction(name)])
        return ["Class", "Area, mm\u00b2" if summary.mpp else "Area, px", "Fraction"], rows

    def format_class_value(self, statistics: RegionStatistics, class_name: str) -> str:
        return statistics.format_fraction(class_name, 0)

    def iter_measures(self, slides: Sequence[RegionStatistics]) -> Iterator[Measure]:
        # Areas in pixels are comparable only where no slide has a pixel size.
        is_in_mm2 = all(
            getattr(statistics, "area_mm2", None) is not None
            for slide in slides
            for statistics in slide.classes.values()
        )

        def get_areas(statistics: RegionStatistics) -> dict[str, float]:
            class_areas = _get_class_areas(statistics).items()
            return {name: (area.area_mm2 or 0) if is_in_mm2 else area.area_px for name, area in class_areas}

        def compute_fraction(name: str, statistics: RegionStatistics) -> Ratio:
            areas = get_areas(statistics)
            return areas.get(name, 0), fsum(areas[class_name] for class_name in statistics.included_classes)

        def get_probability(name: str, statistics: RegionStatistics) -> Ratio:
            return (getattr(statistics.classes[name], "prob", 0), 1) if statistics.pooled_class else (0, 0)

        def get_area(name: str, statistics: RegionStatistics) -> Ratio | None:
            return (get_areas(statistics).get(name, 0), 1) if is_in_mm2 else None

        class_names = slides[0].included_classes
        for name in class_names:
            yield Measure(
                f"share_{name}",
                f"{name}, % of the area",
                partial(compute_fraction, name),
                "fractions are of the summed area",
                is_fraction=True,
                is_default=not slides[0].aggregator,  # tiles that each took their slide's label measure no lesion
                class_name=name,
            )
        for name in class_names:
            label = f"{name}, probability"
            pooling = "probabilities are the mean of the slides"
            yield Measure(f"prob_{name}", label, partial(get_probability, name), pooling, class_name=name)
        for name in slides[0].classes:
            label = f"{name}, mm\u00b2 per slide"
            pooling = "areas are the mean of the slides"
            yield Measure(
                f"area_mm2_{name}", label, partial(get_area, name), pooling, is_default=False, class_name=name
            )


def _get_class_areas(statistics: RegionStatistics) -> dict[str, ClassArea]:
    return {name: area for name, area in statistics.classes.items() if isinstance(area, ClassArea)}
