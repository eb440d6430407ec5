"""Previews that hold measured values, so that a threshold is applied without reading the image again."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from histozoo.cells.compartments import DAB
from histozoo.model.card import DEFAULT_CELL_CLASS
from histozoo.model.stains import STAIN_CLASSES, StainSpec
from histozoo.options.shared import DEFAULT_DAB_THRESHOLDS
from histozoo.results.predictions import Findings, IntensityLabels
from histozoo.results.scoring import GRADE_NAMES, IntensityClassifier, Marker, count_reached_thresholds
from histozoo.results.statistics import compute_dab_scores
from histozoo.studies.previews.base import Preview
from histozoo.studies.previews.pixels import MemoryLabelImage

type Thresholds = Mapping[str, float]

DAB_GRADES = GRADE_NAMES[1:]
DENSITY_STEP = 0.01
MAX_SLIDER_DENSITY = 1.5
STAIN_COLOUR = (0, 230, 0)  # no brightfield stain is green


class Threshold(NamedTuple):
    name: str
    """Its key in `StudySettings.thresholds`."""
    label: str
    value: float
    """0 for a fluorescence channel that has no threshold."""
    limits: tuple[float, float]
    """The range of valid values."""
    slider_maximum: float


class ThresholdedPreview(NamedTuple):
    predictions: Findings
    totals: dict[str, str]
    """The formatted count or area of each class, and then any scores."""


class ThresholdPreview(Preview, ABC):
    @abstractmethod
    def describe_thresholds(self) -> str:
        """Return a sentence on what the thresholds apply to."""

    @abstractmethod
    def list_thresholds(self, thresholds: Thresholds) -> list[Threshold]:
        """List the thresholds that apply to the image, with their values in `thresholds` or else their defaults."""

    @abstractmethod
    def apply_thresholds(self, thresholds: Thresholds) -> ThresholdedPreview: ...


@dataclass(frozen=True, kw_only=True)
class IntensityPreview(ThresholdPreview):
    intensities: Mapping[str, NDArray[np.float32]]
    """Each cell's value of DAB, or of each fluorescence channel."""
    is_fluorescence: bool

    def describe_thresholds(self) -> str:
        if self.is_fluorescence:
            return "The mean intensity from which a cell is positive in each channel:"
        return "The DAB optical density from which a cell has each grade:"

    def list_thresholds(self, thresholds: Thresholds) -> list[Threshold]:
        if self.is_fluorescence:
            return [_describe_channel(name, thresholds, values) for name, values in self.intensities.items()]
        # Each threshold is limited by its neighbours, since the three must increase.
        values = [0, *get_dab_thresholds(thresholds), 2 * MAX_SLIDER_DENSITY]
        return [
            Threshold(name, name, value, (lower + DENSITY_STEP, upper - DENSITY_STEP), MAX_SLIDER_DENSITY)
            for name, lower, value, upper in zip(DAB_GRADES, values, values[1:], values[2:], strict=False)
        ]

    def apply_thresholds(self, thresholds: Thresholds) -> ThresholdedPreview:
        cell_count = len(self.predictions.places)
        if self.is_fluorescence:
            channel_thresholds = get_channel_thresholds(thresholds).items()
            markers = [Marker(name, "", (value,)) for name, value in channel_thresholds if name in self.intensities]
        else:
            markers = [Marker(DAB, "", tuple(get_dab_thresholds(thresholds)))]
        if not (markers and cell_count):
            return ThresholdedPreview(self.predictions, {"Cells": f"{cell_count:,}"})
        grades = [count_reached_thresholds(self.intensities[marker.name], marker.thresholds) for marker in markers]
        classifier = IntensityClassifier(markers, {DEFAULT_CELL_CLASS: (0, 0, 0)}, ())
        cell_classes = classifier.classify(np.zeros(cell_count, np.intp), np.stack(grades, axis=1))
        classes = classifier.classes
        labels = IntensityLabels.from_classes(classes, [entry[0] for entry in cell_classes if entry])
        totals = {name: f"{cells.count:,} ({cells.count / cell_count:.0%})" for name, cells in classes.items()}
        if not self.is_fluorescence:
            scores = compute_dab_scores([cells.count for cells in classes.values()])
            totals |= {"DAB-positive": f"{scores['dab_positive_share']:.1%}", "H-score": f"{scores['dab_h_score']:.0f}"}
        return ThresholdedPreview(replace(self.predictions, intensity_classes=labels), totals)


@dataclass(frozen=True, kw_only=True)
class StainPreview(ThresholdPreview):
    stain: StainSpec
    """Its threshold is the default."""
    values: Mapping[tuple[int, int], NDArray[np.float32]]
    """The measured values of each chunk of the label image, which are NaN outside the tissue."""

    def describe_thresholds(self) -> str:
        return f"The {self.stain.quantity} of positive pixels:"

    def list_thresholds(self, thresholds: Thresholds) -> list[Threshold]:
        name = self.stain.name
        if self.stain.kind == "fluorescence":
            return [_describe_channel(name, thresholds, np.array(list(self.values.values())))]
        label = "Below" if self.stain.kind == "unstained" else "Above"
        limits = DENSITY_STEP, 2 * MAX_SLIDER_DENSITY - DENSITY_STEP
        return [Threshold(name, label, thresholds.get(name, self.stain.threshold), limits, MAX_SLIDER_DENSITY)]

    def apply_thresholds(self, thresholds: Thresholds) -> ThresholdedPreview:
        """Colour the positive pixels only, so that the other tissue stays visible."""
        label_image = self.predictions.label_image
        assert isinstance(label_image, MemoryLabelImage)
        threshold = thresholds.get(self.stain.name) or self.stain.threshold or np.inf
        compare = np.less if self.stain.kind == "unstained" else np.greater
        chunks = {index: compare(values, threshold).astype(np.uint8) for index, values in self.values.items()}
        tissue_area = sum(np.count_nonzero(~np.isnan(values)) for values in self.values.values())
        fraction = sum(map(np.count_nonzero, chunks.values())) / max(tissue_area, 1)
        predictions = replace(self.predictions, colours=[STAIN_COLOUR], label_image=replace(label_image, chunks=chunks))
        return ThresholdedPreview(predictions, {STAIN_CLASSES[0]: f"{fraction:.1%} of the tissue"})


def get_dab_thresholds(thresholds: Thresholds) -> list[float]:
    return [thresholds.get(name, default) for name, default in zip(DAB_GRADES, DEFAULT_DAB_THRESHOLDS, strict=True)]


def get_channel_thresholds(thresholds: Thresholds) -> dict[str, float]:
    return {name: value for name, value in thresholds.items() if value and name not in DAB_GRADES}


def _describe_channel(name: str, thresholds: Thresholds, values: np.ndarray) -> Threshold:
    value = thresholds.get(name, 0)
    return Threshold(name, name, value, (0, np.inf), float(np.nanmax(values, initial=value)) or 1)
