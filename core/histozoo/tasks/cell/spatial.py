"""The measurements that depend on the positions of a slide's cells: distances to regions, and hotspots."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from histozoo.annotations.distances import RegionDistances
from histozoo.annotations.regions import Roi
from histozoo.annotations.writing import open_feature_file
from histozoo.model.predictors import ClassPredictor
from histozoo.results.animals import WHOLE_SLIDE_REGION
from histozoo.results.measurements import Measurement
from histozoo.results.scoring import CellScorer
from histozoo.results.spatial_statistics import Hotspot, MeanDistance
from histozoo.results.statistics import RegionStatistics
from histozoo.tasks.cell.hotspots import find_hotspots

HOTSPOT_FILE_NAME = "hotspots.geojson"


class SpatialAccumulator:
    """The populations are the classes, if there are several, and the positive cells of each scored marker."""

    def __init__(self, roi: Roi | None, scorer: CellScorer, predictor: ClassPredictor, field_size: int) -> None:
        """`field_size` is the number of cells in a hotspot, or 0 to find none."""
        class_names = [name for name in predictor.class_names if name not in predictor.excluded_classes]
        class_populations = class_names if len(class_names) > 1 else []
        marker_populations = [f"{marker.name}+" for marker in scorer.markers] if scorer.is_scored else []
        populations = class_populations + [
            f"{name} (threshold)" if name in class_populations else name for name in marker_populations
        ]
        self._class_labels = np.array([predictor.class_names.index(name) for name in class_populations], np.intp)
        self._marker_count = len(marker_populations)
        mpp = scorer.slide.mpp
        self._distances = RegionDistances(roi) if roi else None
        self._region_names = self._distances.region_names if self._distances else []
        self._mpp = mpp
        self._unit = "um" if mpp else "px"
        self._populations = populations
        self._field_size = field_size if populations else 0
        # By region: the sums and the counts, each with a row for every target region and a column for every population.
        self._distance_sums = defaultdict[str, NDArray[np.float64]](
            lambda: np.zeros((2, len(self._region_names), 1 + len(populations)))
        )
        self._batches = defaultdict[str, list[tuple[NDArray[np.float64], NDArray[np.bool_]]]](list)

    @property
    def column_names(self) -> list[str]:
        return [f"distance_{self._unit}_{name}" for name in self._region_names]

    def add_cells(
        self,
        centres: NDArray[np.float64],
        members: dict[str, NDArray[np.intp]],
        is_included: NDArray[np.bool_],
        labels: NDArray[np.intp],
        grades: NDArray[np.intp],
    ) -> dict[str, Measurement]:
        """Add the cells where `is_included`, and return the distances of all cells by column name."""
        distances_px = self._distances.measure_points(centres, members) if self._distances else {}
        distances = np.reshape(list(distances_px.values()), (len(distances_px), len(centres))) * (self._mpp or 1)
        flags = np.column_stack(
            [is_included, labels[:, None] == self._class_labels, grades[:, : self._marker_count] > 0]
        )
        for region, all_rows in {WHOLE_SLIDE_REGION: np.arange(len(centres)), **members}.items():
            rows = all_rows[is_included[all_rows]]
            weights = flags[rows].astype(float)
            self._distance_sums[region][0] += np.nan_to_num(distances[:, rows]) @ weights
            self._distance_sums[region][1] += np.isfinite(distances[:, rows]) @ weights
            if self._field_size and len(rows):
                self._batches[region].append((centres[rows], flags[rows, 1:]))
        unit = "\u00b5m" if self._mpp else "px"
        return {
            column: Measurement(f"Signed distance to {name} {unit}", row)
            for column, name, row in zip(self.column_names, self._region_names, distances.round(2), strict=True)
        }

    def update_statistics(self, statistics_by_region: Mapping[str, RegionStatistics]) -> None:
        """Set the mean distances and the hotspots in the statistics of each region."""
        for region, statistics in statistics_by_region.items():
            statistics.distances = self._compute_mean_distances(region)
            statistics.hotspots = self._find_hotspots(region)

    def _compute_mean_distances(self, region: str) -> list[MeanDistance]:
        sums, counts = self._distance_sums[region].tolist()
        return [
            MeanDistance(
                region=name,
                population=population,
                unit=self._unit,
                cells=count,
                mean=round(total / count, 6) if count else None,
            )
            for name, region_sums, region_counts in zip(self._region_names, sums, counts, strict=True)
            for population, total, count in zip(["", *self._populations], region_sums, region_counts, strict=True)
        ]

    def _find_hotspots(self, region: str) -> dict[str, Hotspot]:
        batches = self._batches.pop(region, [])
        if not batches or sum(len(centres) for centres, _ in batches) < self._field_size:
            return {}
        centres, flags = map(np.concatenate, zip(*batches, strict=True))
        return dict(zip(self._populations, find_hotspots(centres, flags, self._field_size), strict=True))


def write_hotspots(directory: Path, statistics: Mapping[str, RegionStatistics], run_id: str) -> None:
    """Write a circle for each hotspot in `statistics`, which is by region, unless there is none."""
    hotspots: dict[str, Hotspot] = {
        f"{population} hotspot{f' in {region}' if region else ''}": hotspot
        for region, region_statistics in statistics.items()
        for population, hotspot in region_statistics.hotspots.items()
        if hotspot.share
    }
    if not hotspots:
        return
    circles = [shapely.Point(hotspot.x, hotspot.y).buffer(hotspot.radius, 32) for hotspot in hotspots.values()]
    properties = (
        {"objectType": "annotation", "name": name, "measurements": {"Cells": hotspot.cells, "Fraction": hotspot.share}}
        for name, hotspot in hotspots.items()
    )
    with open_feature_file(directory / HOTSPOT_FILE_NAME, f"{run_id} hotspots") as append:
        append(circles, properties)
