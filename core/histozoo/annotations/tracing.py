"""Vectorized tracing of a label image into polygons, in a time that grows only with the length of their contours."""

from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

type Indices = NDArray[np.intp]

# For a pixel's left, top, right and bottom edge: x and y of its outward normal, and of the corner at which it starts.
EDGE_NORMALS = np.array([(-1, 0), (0, -1), (1, 0), (0, 1)])
EDGE_STARTS = np.array([(0, 1), (0, 0), (1, 0), (1, 1)])
# In pixels. Below 2, a cut corner contains no other pixel corner, so polygons stay valid and disjoint.
MAX_CORNER_CUT = 1.5
COORDINATE_DECIMALS = 2


class PixelEdges:
    """The pixel edges at which a label above 0 ends, in row-major order. They form clockwise rings."""

    def __init__(self, labels: NDArray[np.integer]) -> None:
        self._padded_labels = np.pad(labels, 1).ravel()
        self._width = labels.shape[1] + 2
        key_arrays = []
        for direction, step in ((2, 1), (3, self._width)):
            pixels = np.flatnonzero(self._padded_labels[:-step] != self._padded_labels[step:])
            key_arrays += [4 * pixels + direction, 4 * (pixels + step) + direction - 2]
        keys = np.concatenate(key_arrays)
        self._keys = np.sort(keys.compress(self._padded_labels.take(keys >> 2) > 0), kind="stable")
        self.labels = self._padded_labels.take(self._keys >> 2)
        self.directions = (self._keys & 3).astype(np.int8)

    def get_pixels(self, edges: Indices) -> Indices:
        """Return x and y of the pixels of `edges`, `[N, 2]`."""
        return np.column_stack(np.divmod(self._keys[edges] >> 2, self._width)[::-1]) - 1

    def find_junctions(self) -> NDArray[np.bool_]:
        """Return which edges start at a pixel corner where more than two boundary segments meet."""
        start_offsets = EDGE_STARTS @ (1, self._width)
        pixels = (self._keys >> 2) + start_offsets.take(self.directions)
        around = [self._padded_labels.take(pixels - offset) for offset in (0, 1, self._width + 1, self._width)]
        change_counts = sum((around[index] != around[index - 1]).view(np.uint8) for index in range(4))
        return np.asarray(change_counts) > 2

    def find_predecessors(self, join_corners: bool = False) -> Indices:
        """Return each edge's predecessor in its ring. Diagonal neighbours are connected only with `join_corners`."""
        pixels = self._keys >> 2
        steps = EDGE_NORMALS @ (1, self._width)
        previous_pixels = pixels + steps.take(self.directions - 1)
        diagonal_pixels = previous_pixels + steps.take(self.directions)
        is_straight = self._padded_labels.take(previous_pixels) == self.labels
        is_concave = (self._padded_labels.take(diagonal_pixels) == self.labels) & (is_straight | join_corners)
        keys = np.where(is_straight, 4 * previous_pixels + self.directions, 4 * pixels + (self.directions - 1) % 4)
        return self._keys.searchsorted(np.where(is_concave, 4 * diagonal_pixels + (self.directions + 1) % 4, keys))


def rank_ring_edges(predecessors: Indices) -> tuple[Indices, Indices]:
    """Return the first edge of each edge's ring, and the distance from it, by pointer jumping."""
    bit_count = len(predecessors).bit_length()
    keys = np.arange(len(predecessors)) << bit_count
    distance = 1
    while True:
        candidate_keys = keys.take(predecessors) + distance
        if not (candidate_keys < keys).any():
            break
        keys = np.minimum(keys, candidate_keys)
        predecessors = predecessors.take(predecessors)
        distance = 2 * distance
    return keys >> bit_count, keys & (2**bit_count - 1)


def trace_labels(
    labels: NDArray[np.signedinteger], y_edges: np.ndarray, x_edges: np.ndarray, should_smooth: bool = False
) -> dict[int, shapely.MultiPolygon]:
    """Return a valid MultiPolygon for each of `labels` from 0 up, on the grid of `y_edges` and `x_edges`.

    With `should_smooth`, corners are cut, so that steps become slopes. Neighbouring labels still share their boundary.
    """
    edges = PixelEdges(labels + 1)
    if not len(edges.labels):
        return {}
    separate_predecessors = edges.find_predecessors()
    connected_predecessors = edges.find_predecessors(join_corners=True)
    shells = _find_shells(edges, rank_ring_edges(separate_predecessors)[0])
    # No ring may touch itself. Where a face meets itself at a corner, that makes two rings of it.
    predecessors = np.where(shells[connected_predecessors] == shells, connected_predecessors, separate_predecessors)
    rings, ranks = rank_ring_edges(predecessors)
    is_junction = edges.find_junctions() if should_smooth else np.False_
    corners = np.flatnonzero((edges.directions != edges.directions[predecessors]) | is_junction)
    corners = corners[np.lexsort([key[corners] for key in (ranks, rings, shells, edges.labels)])]
    directions = edges.directions[corners]
    offsets = EDGE_STARTS[directions]
    points = edges.get_pixels(corners) + offsets
    members = corners
    if isinstance(is_junction, np.ndarray):
        is_fixed = is_junction[corners] | (points % labels.shape[::-1] == 0).all(axis=1)  # or a corner of the image
        cut_points, corner_indices = _cut_corners(points, rings[corners], is_fixed)
        members = corners[corner_indices]
        x = np.interp(cut_points[:, 0], np.arange(len(x_edges)), x_edges)
        y = np.interp(cut_points[:, 1], np.arange(len(y_edges)), y_edges)
        shapes = np.c_[x, y].round(COORDINATE_DECIMALS)
    else:
        shapes = np.c_[x_edges[points[:, 0]], y_edges[points[:, 1]]]
    levels: dict[Any, Any] = {shapely.linearrings: rings, shapely.polygons: shells, shapely.multipolygons: edges.labels}
    for constructor, parent_indices in levels.items():
        is_first = np.diff(parent_indices[members], prepend=-1) != 0
        shapes = constructor(shapes, indices=np.cumsum(is_first) - 1)
        members = members[is_first]
    return dict(zip((edges.labels[members] - 1).tolist(), shapes.tolist(), strict=True))


def _cut_corners(points: Indices, rings: Indices, is_fixed: NDArray[np.bool_]) -> tuple[NDArray[np.float64], Indices]:
    """Replace each of `points` that is not fixed by one on each of its sides. Also return the index of its source."""
    starts = np.flatnonzero(np.diff(rings, prepend=-1))
    ends = np.r_[starts[1:], len(points)] - 1
    next_indices = np.arange(1, len(points) + 1)
    next_indices[ends] = starts
    next_points = points[next_indices]
    cuts = ((next_points - points) / 2).clip(-MAX_CORNER_CUT, MAX_CORNER_CUT)
    # For each side: its first corner if that is fixed, then the end of that corner's cut, and the start of the next's.
    candidates = np.stack([points, points + cuts, next_points - cuts], axis=1)
    is_long = (candidates[:, 1] != candidates[:, 2]).any(axis=1)
    is_next_fixed = is_fixed[next_indices]
    keep_mask = np.c_[is_fixed, ~is_fixed, ~is_next_fixed & (is_long | is_fixed)]
    return candidates[keep_mask], np.nonzero(keep_mask)[0]


def _find_shells(edges: PixelEdges, rings: Indices) -> Indices:
    """Return the outer ring of each edge's face. To the left of a hole's top lies a ring that starts higher."""
    left_edges = np.flatnonzero(edges.directions == 0)
    shells = rings[left_edges[left_edges.searchsorted(rings, "right") - 1]]
    parent_shells = shells[shells]
    while (parent_shells != shells).any():
        shells = parent_shells
        parent_shells = shells[shells]
    return shells
