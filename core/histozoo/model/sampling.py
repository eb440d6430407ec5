"""The input of a dense cell model: feature maps, sampled at each cell and averaged around it.

This arithmetic is part of the model format, since the classifier was trained on its results.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from histozoo.model.card import Card, MapSampling
from histozoo.model.devices import CPU, Target
from histozoo.model.runner import Runner, get_shared_runner
from histozoo.utils.orientation import STORED_ORIENTATION, Orientation

type FloatArray = NDArray[np.float32]

DETECTOR_SIZE_MULTIPLE_PX = 16
MEASUREMENT_NAMES = (
    *(f"{part}_{colour}_od" for part in ("cell", "ring", "deviation") for colour in ("red", "green", "blue")),
    "log_area",
    "eccentricity",
    *(f"sharpness_{index}" for index in range(4)),
)


class FeatureMaps(NamedTuple):
    maps: Sequence[FloatArray]
    """`[C, H, W]` for each stride."""
    origin: NDArray[np.intp]
    """The (row, column) of their top left corner, in input pixels."""


@dataclass(frozen=True)
class MapSampler:
    """A serialised dense graph, and how its maps are sampled."""

    settings: MapSampling
    graph: bytes = field(repr=False)
    target: Target = CPU

    @classmethod
    def from_card(cls, card: Card, target: Target = CPU) -> Self | None:
        """Return the sampler of a dense cell model, or None for any other model."""
        return cls(card.sampling, card.feature_graph or card.detector_graph or b"", target) if card.sampling else None

    @property
    def runner(self) -> Runner:
        return get_shared_runner(self.graph, self.target, skip_winograd=self.settings.uses_detector)

    def compute_maps(
        self, pixels: NDArray[np.uint8], origin: NDArray[np.intp], start: NDArray[np.intp], orientation: Orientation
    ) -> FeatureMaps:
        """Return the maps of the window at `start`, of which `pixels` at `origin` are the part inside the image."""
        window_size_px = self.settings.window_size_px
        if window_size_px is None:
            window, start = pad_for_detector(pixels, origin)
        else:
            padding = np.c_[origin - start, start + window_size_px - origin - pixels.shape[:2]]
            window = np.pad(pixels, [*padding.tolist(), (0, 0)], "reflect")
        outputs = self.runner.run_image(window, orientation)
        return FeatureMaps(outputs[-len(self.settings.strides) :], start)

    def sample_maps(self, feature_maps: FeatureMaps, points: NDArray[np.float64]) -> FloatArray:
        """Return `[points, features]`: each map at the (x, y) `points`, then its mean around them.

        The channels of each sample are mixed by an orthonormal cosine transform. A ReLU channel can be nearly constant
        in the training cells, and a classifier that standardises it would amplify it a thousandfold in other cells.
        """
        from scipy.fft import dct

        positions = points[:, ::-1] - feature_maps.origin
        strides = self.settings.strides
        pairs = list(zip(feature_maps.maps, strides, strict=True))
        columns = [interpolate_map(values, positions / stride) for values, stride in pairs]
        coarse_maps = np.concatenate([_reduce_map(values, strides[-1] // stride) for values, stride in pairs])
        blurred_maps = _blur_map(coarse_maps, self.settings.neighbourhood_sigma_px / strides[-1])
        channel_ends = np.cumsum([len(values) for values in feature_maps.maps])
        columns += np.hsplit(interpolate_map(blurred_maps, positions / strides[-1]), channel_ends[:-1])
        return np.hstack([dct(values, norm="ortho") for values in columns])

    def sample_test_image(self, pixels: NDArray[np.uint8]) -> FloatArray:
        """Return two rows of features from the 64 px image `pixels`, with measurements of 0."""
        origin = np.zeros(2, np.intp)
        features = self.sample_maps(
            self.compute_maps(pixels, origin, origin, STORED_ORIENTATION), np.array([[20.0, 30], [45, 25]])
        )
        return np.pad(features, [(0, 0), (0, len(MEASUREMENT_NAMES))])


def list_dense_feature_names(extractor_name: str, settings: MapSampling) -> list[str]:
    parts = "at_cell", "around_cell"
    channels = range((settings.feature_count - len(MEASUREMENT_NAMES)) // len(parts))
    return [*(f"{extractor_name}_{channel}_{part}" for part in parts for channel in channels), *MEASUREMENT_NAMES]


def pad_for_detector(pixels: NDArray[np.uint8], origin: NDArray[np.intp]) -> tuple[NDArray[np.uint8], NDArray[np.intp]]:
    """Extend `pixels`, which start at `origin`, to multiples of 16 px. Return them and their new origin."""
    padding = np.c_[origin % DETECTOR_SIZE_MULTIPLE_PX, -(origin + pixels.shape[:2]) % DETECTOR_SIZE_MULTIPLE_PX]
    # Reflection padding would complete cells that the border cuts, and move their centres outside the image.
    return np.pad(pixels, [*padding.tolist(), (0, 0)], "edge"), origin - padding[:, 0]


def interpolate_map(values: FloatArray, positions: NDArray[np.float64]) -> FloatArray:
    """Interpolate `[C, H, W]` `values` bilinearly at (row, column) `positions`, where 0.5 is the first centre."""
    last_indices = np.subtract(values.shape[1:], 1)
    positions = (positions - 0.5).clip(0, last_indices)
    starts = positions.astype(np.intp)
    stops = np.minimum(starts + 1, last_indices)
    row_weights, column_weights = (positions - starts).T.astype(np.float32)

    def interpolate_row(rows: NDArray[np.intp]) -> FloatArray:
        left, right = (values[:, rows, ends[:, 1]] for ends in (starts, stops))
        return left + (right - left) * column_weights

    upper, lower = interpolate_row(starts[:, 0]), interpolate_row(stops[:, 0])
    return (upper + (lower - upper) * row_weights).T


def _reduce_map(values: FloatArray, factor: int) -> FloatArray:
    if factor == 1:
        return values
    # Strided slices need no copy of a rotated map, and adding them is much faster than a reduction over a short axis.
    row_sums = reduce(np.add, (values[:, start::factor] for start in range(factor)))
    sums: FloatArray = reduce(np.add, (row_sums[..., start::factor] for start in range(factor)))
    return sums / factor**2


def _blur_map(values: FloatArray, sigma: float) -> FloatArray:
    """Blur with a Gaussian that is truncated at 2 `sigma`, and normalised over the part inside the map."""

    def build_weights(length: int) -> FloatArray:
        distances = np.subtract.outer(np.arange(length), np.arange(length)) / sigma
        weights = np.exp(-0.5 * distances**2) * (abs(distances) <= 2)
        return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)

    return build_weights(values.shape[1]) @ np.ascontiguousarray(values) @ build_weights(values.shape[2]).T
