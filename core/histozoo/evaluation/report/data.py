"""The data that the report presents."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Cases:
    """Test patches, images or patients, with one row for each time that a case was tested."""

    rows: NDArray[np.intp]
    """The index of each case's first patch."""
    folds: NDArray[np.intp]
    labels: NDArray[np.intp]
    probabilities: NDArray[np.floating]
    weights: NDArray[np.float64]
    group_ids: NDArray[np.intp]
    """The bootstrap's resampling unit for each case: its group or, without groups, its image."""

    @property
    def predicted_labels(self) -> NDArray[np.intp]:
        return self.probabilities.argmax(axis=1)


@dataclass(frozen=True)
class FeatureSeparation:
    feature_name: str
    explained_variance: float
    """The between-class fraction of the feature's variance."""
    class_means: list[float]
    """The z-score of each class's mean: its distance from the overall mean in standard deviations."""


@dataclass(frozen=True)
class MethodResult:
    """The results of one method or model."""

    name: str
    metrics: dict[str, Any]
    levels: dict[str, Cases]
    feature_separations: list[FeatureSeparation]
    detection_errors: list[tuple[list[int], NDArray[np.uint8]]]
    """Pairs of a row of `FullyAnnotatedCells.error_examples` and its patch."""

    @property
    def primary_cases(self) -> Cases:
        return self.levels[self.metrics["level"]]


@dataclass(frozen=True)
class PixelResult:
    name: str
    metrics: dict[str, Any]
    confusions: np.ndarray
    """The pixel counts of each image, as `[images, labelled class, predicted class]`. Zero for an untested image."""
    overlays: dict[int, list[str]]
    """For some images, one window, its labels and its prediction, as data URIs."""
