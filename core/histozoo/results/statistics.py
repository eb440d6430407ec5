"""The statistics of a slide or a region. A new one needs a field, an entry in the columns, and an accumulator."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from histozoo.model.card import is_out_of_distribution
from histozoo.model.loading import Model
from histozoo.model.pooling import TilePool
from histozoo.model.stains import STAIN_CLASSES, StainSpec
from histozoo.results.columns import predict_labels
from histozoo.results.spatial_statistics import Hotspot, MeanDistance, format_hotspot_column
from histozoo.utils.colours import Colour
from histozoo.utils.notebook import TableData

OOD_LABEL = "Out-of-distribution"
DAB_METHOD = "untrained threshold on optical density"
MAX_DISPLAYED_SCORES = 8


class ClassArea(BaseModel):
    """The statistics of one class of tiles."""

    TOTALS: ClassVar = (
        *("tiles", "unread_tiles", "pooled_class", "unfamiliar_share", "mostly_unfamiliar"),
        *("area_mm2", "area_px"),
    )
    COLUMNS: ClassVar = ("prob", "share", "area_mm2", "area_px")

    tiles: int
    area_px: int
    area_mm2: float | None
    share: float | None
    """None for an excluded class, and if there is no area to divide by."""
    prob: float
    """The mean probability of the class over the classified area, or that which the model's aggregator gives."""


class ClassCount(BaseModel):
    """The statistics of one class of cells."""

    TOTALS: ClassVar = (
        *("area_mm2", "area_px", "drawn_area_mm2", "drawn_area_px"),
        *("cells", "unfamiliar_cells", "unread_cells", "unfamiliar_share", "mostly_unfamiliar"),
        *("dab_positive_share", "dab_h_score", "dab_method", "edge_cells"),
    )
    COLUMNS: ClassVar = ("count", "share", "per_mm2", "unfamiliar_share")

    count: int
    share: float | None
    per_mm2: float | None
    density_count: float | None = None
    """The numerator of `per_mm2`: `count`, with an edge cell as a fraction. Formats 1 and 2 lack it."""
    unfamiliar_cells: int | None = None
    """The number of the `count` cells that are out of distribution."""
    unfamiliar_share: float | None = None
    dab_cells: list[int] | None = Field(None, exclude_if=lambda counts: counts is None)
    """As in `RegionStatistics`, if the model has several classes."""

    @property
    def weighted_count(self) -> float:
        return self.count if self.density_count is None else self.density_count


class Intensity(BaseModel):
    """The mean of one fluorescence channel over the cells that have a value."""

    mean: float | None
    cells: int


class PhenotypeCount(BaseModel):
    """The cells that meet intensity thresholds, such as NeuN+ c-Fos+."""

    count: int = 0
    parent_count: int = 0
    """The denominator of the fraction: all cells, or for `c-Fos+ of NeuN+` the NeuN+ cells."""
    density_count: float = 0
    """`count`, with an edge cell as a fraction."""

    @property
    def share(self) -> float | None:
        return self.count / self.parent_count if self.parent_count else None


class IntensityClass(BaseModel):
    """A class that cells are shown by, such as 1+. Unlike phenotypes, these classes do not overlap."""

    count: int
    colour: Colour


class StainMeasurement(BaseModel):
    """The mean optical density or intensity of a stain. A mean is None if there is no area to average over."""

    stain: StainSpec
    mean: float | None
    positive_mean: float | None
    """The mean over the positive area."""

    def to_columns(self) -> dict[str, object]:
        stain = self.stain
        means = {stain.mean_column: self.mean, f"{stain.mean_column}_positive": self.positive_mean}
        return {**means, "measured_stain": stain.name, "threshold": stain.threshold}


class RegionStatistics(BaseModel):
    """The statistics of a slide, or of one region of it."""

    tiles: int = 0
    unread_tiles: int = 0
    pooled_class: str | None = None
    """The class of the whole slide or region: the one with the highest `prob`."""
    aggregator: str | None = Field(None, exclude_if=lambda name: name is None)
    """The aggregator that gave `pooled_class`, in a model that was trained on slide-level labels."""
    unfamiliar_share: float | None = None
    mostly_unfamiliar: bool | None = None
    classes: dict[str, ClassArea | ClassCount] = {}
    excluded_classes: list[str] = Field([], exclude_if=lambda names: not names)
    """These classes have their own area or count, but are in no total and no denominator."""
    area_px: int | None = None
    area_mm2: float | None = None
    """The tissue area."""
    has_label_image: bool = Field(False, exclude_if=lambda value: not value)
    """True for a pixel model. Its `tiles` are its windows, and a class has those in which it occurs."""
    stain_measurement: StainMeasurement | None = Field(None, exclude_if=lambda value: value is None)
    cells: int | None = None
    """This and the following fields are for cell models."""
    edge_cells: int | None = None
    unfamiliar_cells: int | None = None
    unread_cells: int | None = None
    drawn_area_px: int | None = None
    drawn_area_mm2: float | None = None
    """The area of the regions of interest, including their background."""
    dab_thresholds: list[float] | None = None
    dab_cells: list[int] | None = None
    """The numbers of negative, weak, moderate and strong cells. None if the stain is not H-DAB."""
    dab_positive_share: float | None = None
    dab_h_score: float | None = None
    """From 0 to 300: the percentage of weak cells, twice that of moderate ones, and three times that of strong ones."""
    intensities: dict[str, Intensity] = {}
    """Keyed by their columns in `cells.csv`."""
    phenotypes: dict[str, PhenotypeCount] = {}
    intensity_classes: dict[str, IntensityClass] = {}
    """The values of the column `intensity_class` in `cells.csv`. Regions have none."""
    scoring: str | None = None
    """The thresholds and their compartments, in words."""
    distances: list[MeanDistance] = Field([], exclude_if=lambda distances: not distances)
    hotspots: dict[str, Hotspot] = Field({}, exclude_if=lambda hotspots: not hotspots)
    """By population. Empty if there are fewer cells than a field holds."""
    corrections: dict[str, int] = {}
    """With --corrections, the number of predictions that annotations changed, by column name."""

    @property
    def included_classes(self) -> list[str]:
        return [name for name in self.classes if name not in self.excluded_classes]

    @property
    def optional_columns(self) -> dict[str, object]:
        """The columns that only some results have, by name."""
        columns = {"excluded_classes": ", ".join(self.excluded_classes)} if self.excluded_classes else {}
        stain_columns = self.stain_measurement.to_columns() if self.stain_measurement else {}
        hotspots = {format_hotspot_column(name): hotspot.share for name, hotspot in self.hotspots.items()}
        distances = {distance.column_name: distance.mean for distance in self.distances}
        return {**stain_columns, **columns, **self.score_columns, **hotspots, **distances}

    def format_fraction(self, class_name: str, decimals: int = 1) -> str:
        if class_name in self.excluded_classes:
            return "excluded"
        return f"{self.classes[class_name].share or 0:.{decimals}%}"

    @property
    def stain_text(self) -> str:
        """The result of `measure-stain` with its threshold, or else empty."""
        measurement = self.stain_measurement
        if measurement is None or measurement.mean is None:
            return ""
        stain = measurement.stain
        return (
            f"{self.format_fraction(STAIN_CLASSES[0])} positive for {stain.label} ({stain.criterion}), "
            f"mean {stain.quantity} {measurement.mean:.{1 if measurement.mean >= 10 else 3}f}"
        )

    @property
    def dab_method(self) -> str | None:
        """How the DAB statistics were obtained, which distinguishes them from a trained model's classes."""
        return None if self.dab_cells is None else DAB_METHOD

    @property
    def score_columns(self) -> dict[str, float | None]:
        """The table columns of the phenotypes, and the H-score of each class."""
        phenotypes = self.phenotypes.items()
        columns: dict[str, float | None] = {f"count_{name}": cells.count for name, cells in phenotypes}
        columns |= {f"share_{name}": cells.share for name, cells in phenotypes}
        for name, cells in phenotypes:
            columns[f"per_mm2_{name}"] = cells.density_count / self.area_mm2 if self.area_mm2 else None
        for name, counts in self.classes.items():
            if isinstance(counts, ClassCount) and counts.dab_cells and name not in self.excluded_classes:
                columns[f"dab_h_score_{name}"] = compute_dab_scores(counts.dab_cells).get("dab_h_score")
        return columns

    @property
    def main_scores(self) -> dict[str, str]:
        """The formatted scores to display, if cells are shown by their intensity classes."""
        if not (self.intensity_classes and self.cells):
            return {}
        if self.dab_positive_share is not None:
            return {"DAB-positive": f"{self.dab_positive_share:.1%}", "H-score": f"{self.dab_h_score:.0f}"}
        shares = {name: cells.share or 0 for name, cells in self.phenotypes.items() if is_main_phenotype(name)}
        return {name: f"{share:.1%}" for name, share in list(shares.items())[:MAX_DISPLAYED_SCORES]}

    @property
    def slide_prediction_text(self) -> str:
        """The pooled class and its probability. Empty unless the model was trained on slide-level labels."""
        pooled_statistics = self.classes.get(self.pooled_class or "")
        return (
            f"{self.pooled_class} ({pooled_statistics.prob:.1%})"
            if self.aggregator and isinstance(pooled_statistics, ClassArea)
            else ""
        )

    @property
    def ood_warning(self) -> str:
        """A warning if most of the slide or region is out of distribution, or else empty."""
        if not self.mostly_unfamiliar:
            return ""
        return (
            f"{self.unfamiliar_share:.0%} of it is out-of-distribution (unlike the training data). "
            "Do not trust its classes."
        )


def is_main_phenotype(name: str) -> bool:
    """Return whether the phenotype `name` has only positive markers, and is relative to all cells."""
    return not any(part in f"{name} " for part in ("- ", "+ of "))


def build_statistics_table(
    columns: Sequence[str], rows: Sequence[tuple[Sequence[object], RegionStatistics]]
) -> TableData:
    """Return a table of each row's leading values, then its totals, then each statistic of each class."""
    class_names = list(dict.fromkeys(name for _, statistics in rows for name in statistics.classes))
    present_types = {
        type(class_statistics) for _, statistics in rows for class_statistics in statistics.classes.values()
    } or {ClassArea}
    class_types = [class_type for class_type in (ClassArea, ClassCount) if class_type in present_types]
    total_columns = list(dict.fromkeys(column for class_type in class_types for column in class_type.TOTALS))
    class_columns = list(
        dict.fromkeys((key, name) for class_type in class_types for key in class_type.COLUMNS for name in class_names)
    )
    channels = list(dict.fromkeys(name for _, statistics in rows for name in statistics.intensities))
    correction_columns = list(dict.fromkeys(name for _, statistics in rows for name in statistics.corrections))
    optional_columns = list(dict.fromkeys(name for _, statistics in rows for name in statistics.optional_columns))
    return [
        *columns,
        *total_columns,
        *(f"{column}_{name}" for column, name in class_columns),
        *channels,
        *correction_columns,
        *optional_columns,
    ], (
        [
            *leading_values,
            *(getattr(statistics, column) for column in total_columns),
            *(getattr(statistics.classes.get(name), column, None) for column, name in class_columns),
            *(getattr(statistics.intensities.get(name), "mean", None) for name in channels),
            *map(statistics.corrections.get, correction_columns),
            *map(statistics.optional_columns.get, optional_columns),
        ]
        for leading_values, statistics in rows
    )


class TileAccumulator:
    def __init__(self, model: Model, mpp: float | None, tile_area: int) -> None:
        self._class_names = model.card.class_names
        self._excluded_classes = model.card.excluded_classes
        self._is_included = np.isin(self._class_names, self._excluded_classes, invert=True)
        self._ood_threshold = model.card.unfamiliarity_threshold
        self._mpp = mpp
        self._counts, self._areas = np.zeros((2, len(self._class_names)))
        self.pool = TilePool(model.aggregator, len(self._class_names), tile_area)
        self._unread_count = 0
        self._ood_area = 0.0
        self._aggregator = model.card.aggregator_name
        self.corrections = Counter[str]()

    def add(
        self,
        areas: NDArray[np.int64],
        grid_cell_areas: NDArray[np.int64],
        probabilities: np.ndarray,
        ood_scores: np.ndarray,
        evidence: np.ndarray,
    ) -> None:
        """Add grid cells with the tissue `areas`. Probabilities are pooled by `grid_cell_areas`, as in training."""
        is_read = ~np.isnan(probabilities[:, 0])
        areas = areas[is_read]
        labels = probabilities[is_read].argmax(axis=1)
        self._unread_count += int((~is_read).sum())
        self._counts += np.bincount(labels, minlength=len(self._class_names))
        self._areas += np.bincount(labels, areas, len(self._class_names))
        self.pool.add_tiles(evidence[is_read], grid_cell_areas[is_read])
        is_ood = is_out_of_distribution(ood_scores[is_read], self._ood_threshold)
        self._ood_area += areas[is_ood & self._is_included[labels]].sum()

    def compute_statistics(self, tissue_area: float | None = None) -> RegionStatistics:
        """Return the statistics so far. `tissue_area` defaults to the tissue in the classified grid cells."""
        total_area = float(self._areas[self._is_included].sum())
        pooled_probabilities = self.pool.compute_probabilities()
        tissue_area = float(self._areas.sum()) if tissue_area is None else tissue_area
        if self._excluded_classes:
            pooled_probabilities = pooled_probabilities * self._is_included
            pooled_probabilities /= pooled_probabilities.sum() or 1
            tissue_area = max(tissue_area - float(self._areas[~self._is_included].sum()), 0)
        has_class = self._counts[self._is_included].any() or (self._aggregator and self._counts.any())
        columns = self._counts.astype(int).tolist(), self._areas.astype(int).tolist(), pooled_probabilities.tolist()
        return RegionStatistics(
            tiles=int(self._counts.sum()),
            unread_tiles=self._unread_count,
            area_px=round(tissue_area),
            area_mm2=self._mpp and tissue_area * self._mpp**2 / 1e6,
            corrections=self.corrections,
            pooled_class=self._class_names[int(pooled_probabilities.argmax())] if has_class else None,
            excluded_classes=self._excluded_classes,
            aggregator=self._aggregator,
            **(_compute_ood_fields(self._ood_area, total_area) if self._ood_threshold else {}),
            classes={
                name: ClassArea(
                    tiles=tiles,
                    area_px=area,
                    area_mm2=self._mpp and area * self._mpp**2 / 1e6,
                    share=area / total_area if total_area and name not in self._excluded_classes else None,
                    prob=round(probability, 7),
                )
                for name, tiles, area, probability in zip(self._class_names, *columns, strict=True)
            },
        )


class PixelAccumulator(TileAccumulator):
    """Sums the windows of a pixel model, each of which may contain several classes."""

    def __init__(self, model: Model, mpp: float | None) -> None:
        super().__init__(model, mpp, tile_area=1)
        self._window_count = 0
        self._stain = model.card.measured_stain
        self._stain_sums = np.zeros((2, len(self._class_names)))
        """For each class, its unrounded area and the integral of the measured value."""

    def add_window(self, sums: NDArray[np.float64]) -> None:
        """Add one region's `WindowResult.sums`, which are empty for a window that could not be read."""
        if not len(sums):
            self._unread_count += 1
        elif total_area := sums[0].sum():
            self._window_count += 1
            self._counts += sums[0] > 0
            self._areas += sums[0].round()
            self.pool.add_tiles(sums[1:2] / total_area, np.array([total_area]))
            if self._stain:
                self._stain_sums += sums[::2]

    def compute_statistics(self, tissue_area: float | None = None) -> RegionStatistics:
        statistics = super().compute_statistics(tissue_area)
        statistics.tiles = self._window_count
        statistics.has_label_image = True
        if self._stain:
            mean, positive_mean = (
                float(f"{integral / area:.6g}") if area else None
                for area, integral in (self._stain_sums.sum(axis=1), self._stain_sums[:, 0])
            )
            statistics.stain_measurement = StainMeasurement(stain=self._stain, mean=mean, positive_mean=positive_mean)
        return statistics


class CellAccumulator:
    """Counts every cell under its most probable class."""

    def __init__(
        self,
        class_names: Sequence[str],
        has_ood_scores: bool,
        has_dab: bool = True,
        excluded_classes: Sequence[str] = (),
    ) -> None:
        """`has_ood_scores` is whether the model detects out-of-distribution cells."""
        self._excluded_classes = list(excluded_classes)
        self._is_included = np.array([name not in excluded_classes for name in class_names], bool)
        self._has_dab = has_dab
        self.edge_cells = 0
        self.outside_fractions = np.zeros(len(class_names))
        """For each class, the summed fractions of its edge cells that belong to neighbouring fields."""
        self._class_names = class_names
        self._has_ood_scores = has_ood_scores
        self.unread_count = 0
        self.cell_counts, self.ood_counts = np.zeros((2, len(class_names)), int)
        self.grade_counts = np.zeros(4, int)
        self.class_grade_counts = np.zeros((len(class_names), 4), int)
        self._phenotypes: dict[str, PhenotypeCount] = {}
        self.corrections = Counter[str]()
        self._intensities: dict[str, tuple[float, int]] = {}

    def is_included(self, labels: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Return which of `labels` count in the totals: neither unread nor of an excluded class."""
        return (labels >= 0) & self._is_included[labels]

    def add_phenotypes(self, phenotypes: Mapping[str, PhenotypeCount]) -> None:
        for name, cells in phenotypes.items():
            total = self._phenotypes.setdefault(name, PhenotypeCount())
            total.count += cells.count
            total.parent_count += cells.parent_count
            total.density_count += cells.density_count

    def add_intensities(self, sums: Mapping[str, tuple[float, int]]) -> None:
        """Add `sums`, which has the sum and the cell count of each intensity column."""
        for name, (total, cell_count) in sums.items():
            previous_total, previous_count = self._intensities.get(name, (0, 0))
            self._intensities[name] = previous_total + total, previous_count + cell_count

    def add(
        self,
        probabilities: np.ndarray,
        is_ood: NDArray[np.bool_],
        dab_grades: NDArray[np.intp],
        density_weights: NDArray[np.float64],
    ) -> None:
        labels = predict_labels(probabilities)
        self.outside_fractions += np.bincount(
            labels[labels >= 0], 1 - density_weights[labels >= 0], len(self._class_names)
        )
        self.edge_cells += int((density_weights[self.is_included(labels)] < 1).sum())
        self.grade_counts += np.bincount(dab_grades[self.is_included(labels)], minlength=4)
        np.add.at(self.class_grade_counts, (labels[labels >= 0], dab_grades[labels >= 0]), 1)
        self.unread_count += int((labels < 0).sum())
        self.cell_counts += np.bincount(labels[labels >= 0], minlength=len(self._class_names))
        self.ood_counts += np.bincount(labels[is_ood], minlength=len(self._class_names))

    def compute_statistics(self, area_mm2: float | None, drawn_area_mm2: float | None) -> RegionStatistics:
        total = int(self.cell_counts[self._is_included].sum())
        ood_count = int(self.ood_counts[self._is_included].sum())
        return RegionStatistics(
            cells=total,
            excluded_classes=self._excluded_classes,
            edge_cells=self.edge_cells,
            unfamiliar_cells=ood_count if self._has_ood_scores else None,
            unread_cells=self.unread_count,
            corrections=self.corrections,
            **self._compute_dab_fields(),
            phenotypes=self._phenotypes,
            intensities={
                name: Intensity(mean=intensity_sum / cell_count if cell_count else None, cells=cell_count)
                for name, (intensity_sum, cell_count) in self._intensities.items()
            },
            area_mm2=area_mm2,
            drawn_area_mm2=drawn_area_mm2,
            **(_compute_ood_fields(ood_count, total) if self._has_ood_scores else {}),
            classes={
                name: ClassCount(
                    count=count,
                    share=count / total if total and name not in self._excluded_classes else None,
                    per_mm2=weighted_count / area_mm2 if area_mm2 else None,
                    density_count=round(weighted_count, 6),
                    unfamiliar_cells=class_ood_count if self._has_ood_scores else None,
                    unfamiliar_share=class_ood_count / count if count and self._has_ood_scores else None,
                    dab_cells=grade_counts if self._has_dab and len(self._class_names) > 1 else None,
                )
                for name, count, weighted_count, class_ood_count, grade_counts in zip(
                    self._class_names,
                    self.cell_counts.tolist(),
                    (self.cell_counts - self.outside_fractions).tolist(),
                    self.ood_counts.tolist(),
                    self.class_grade_counts.tolist(),
                    strict=True,
                )
            },
        )

    def _compute_dab_fields(self) -> dict[str, Any]:
        if not self._has_dab:  # dark nuclei of H&E would be mistaken for DAB
            return {}
        return {"dab_cells": self.grade_counts.tolist(), **compute_dab_scores(self.grade_counts.tolist())}


def compute_dab_scores(grade_counts: Sequence[int]) -> dict[str, float]:
    if not any(grade_counts):
        return {}
    fractions = np.divide(grade_counts, sum(grade_counts))
    return {"dab_positive_share": fractions[1:].sum(), "dab_h_score": 100 * fractions @ np.arange(4)}


def _compute_ood_fields(ood_amount: float, total: float) -> dict[str, Any]:
    fraction = float(ood_amount / total) if total else 0.0
    return {"unfamiliar_share": fraction, "mostly_unfamiliar": fraction > 0.5}
