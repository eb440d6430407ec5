"""The class regions of a pixel model's map: downsampled to a bounded size, smoothed, and without small parts."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from histozoo.annotations.tracing import MAX_CORNER_CUT
from histozoo.results.plots.class_map import SKIPPED, ClassMap
from histozoo.tasks.pixel.grid import WindowGrid

MAX_REGION_MAP_PIXELS = 2**23  # bounds the memory of tracing, and the number of vertices that QuPath has to draw

type ClassIndices = NDArray[np.signedinteger]


class RegionGrid:
    """The grid of every `step`-th row and column of a slide's map."""

    def __init__(self, window_grid: WindowGrid) -> None:
        self.slide = window_grid.slide
        self._window_grid = window_grid
        self.step = math.ceil(math.sqrt(math.prod(window_grid.map_shape) / MAX_REGION_MAP_PIXELS))
        self.y_edges, self.x_edges = (np.r_[edges[: -1 : self.step], edges[-1]] for edges in window_grid.map_edges)
        self.shape = len(self.y_edges) - 1, len(self.x_edges) - 1
        self._sample_indices = [
            np.minimum(np.arange(0, length, self.step) + self.step // 2, length - 1) for length in window_grid.map_shape
        ]

    @property
    def pixel_area(self) -> float:
        """The area of a grid cell, in full-resolution pixels."""
        return math.prod(self._window_grid.map_downsample) * self.step**2

    def paste_block(self, target: ClassIndices, block: ClassIndices, row: int, column: int) -> None:
        """Sample the `block` of the window at `row` and `column` into `target`, which has this grid's shape."""
        target_slices = []
        for axis, map_slice in enumerate(self._window_grid.get_map_slices(row, column)):
            indices = self._sample_indices[axis]
            target_slices.append(slice(*indices.searchsorted([map_slice.start, map_slice.stop])))
            block = block.take(indices[target_slices[-1]] - map_slice.start, axis)
        target[*target_slices] = block


def smooth_class_map(class_map: ClassMap, min_pixel_count: float) -> ClassIndices:
    """Return the labels after a 3 x 3 majority filter, with no connected component under `min_pixel_count`."""
    labels = class_map.labels
    class_indices = [index for index in range(len(class_map.classes)) if (labels == index).any()]
    labels = _apply_majority_filter(labels, class_indices)
    if not min_pixel_count:
        return labels
    # Tracing then cuts a triangle from each of a rectangle's four corners.
    return _merge_small_components(labels, class_indices, min_pixel_count + 2 * MAX_CORNER_CUT**2)


def _apply_majority_filter(labels: ClassIndices, class_indices: Sequence[int]) -> ClassIndices:
    """Give each classified pixel the most frequent class around it. In a tie it keeps its own."""
    majority = np.full_like(labels, SKIPPED)
    max_votes = np.zeros(labels.shape, np.uint8)
    is_classified = labels >= 0
    for index in class_indices:
        is_class = labels == index
        padded_mask = np.pad(is_class.view(np.uint8), 1)
        column_sums = padded_mask[:-2] + padded_mask[1:-1] + padded_mask[2:]
        votes = 2 * (column_sums[:, :-2] + column_sums[:, 1:-1] + column_sums[:, 2:]) + is_class
        np.putmask(majority, (votes > max_votes) & is_classified, index)
        np.maximum(max_votes, votes, out=max_votes)
    return majority


def _merge_small_components(labels: ClassIndices, class_indices: Sequence[int], min_pixel_count: float) -> ClassIndices:
    """Grow the large components into the small ones. A small component that borders on no large one is removed."""
    from scipy import ndimage

    padded_labels = np.pad(labels, 1, constant_values=SKIPPED)
    flat_labels = padded_labels.ravel()
    is_small = np.zeros(padded_labels.shape, bool)
    for index in class_indices:
        components, component_count = ndimage.label(padded_labels == index)
        # In bands, since NumPy converts indices to 64 bits.
        sizes = np.zeros(component_count + 1, np.intp)
        bands = np.array_split(np.arange(len(components)), 16)
        for band in bands:
            sizes += np.bincount(components[band].ravel(), minlength=len(sizes))
        is_small_component = sizes < min_pixel_count
        is_small_component[0] = False
        for band in bands:
            is_small[band] |= is_small_component.take(components[band])
    pending = np.flatnonzero(is_small)
    flat_labels[pending] = SKIPPED
    width = padded_labels.shape[1]
    pending_count = 0
    while len(pending) != pending_count:
        pending_count = len(pending)
        for offset in (-1, 1, -width, width):
            flat_labels[pending] = flat_labels[pending + offset]
            pending = pending[flat_labels[pending] < 0]
    return padded_labels[1:-1, 1:-1]
