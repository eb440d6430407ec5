"""The signed distances from points to regions of interest."""

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.spatial import KDTree
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.regions import Roi

MAX_DRAWN_REGIONS = 32  # an atlas or a tissue array has hundreds, and each would add a column for every cell
SEGMENT_LENGTH_RANGE_PX = 8, 128
MAX_CANDIDATES_PER_QUERY = 2**18


class BorderIndex:
    """Finds the exact distance to a region's contours, from the segments at the nearest vertices."""

    def __init__(self, region: BaseGeometry) -> None:
        mean_length = region.length / shapely.get_num_coordinates(region)
        self._max_length = float(np.clip(2 * mean_length, *SEGMENT_LENGTH_RANGE_PX))
        rings = shapely.segmentize(shapely.get_rings(shapely.get_parts(region)), self._max_length)
        points, ring_indices = shapely.get_coordinates(rings, return_index=True)
        is_segment = ring_indices[:-1] == ring_indices[1:]
        self._starts = points[:-1][is_segment]
        self._vectors = points[1:][is_segment] - self._starts
        # The segment that ends at each vertex precedes the one that starts there, except at a ring's first vertex.
        first_indices = np.flatnonzero(np.diff(ring_indices[:-1][is_segment], prepend=-1))
        self._previous_indices = np.arange(len(self._starts)) - 1
        self._previous_indices[first_indices] = np.r_[first_indices[1:], len(self._starts)] - 1
        self._tree = KDTree(self._starts)

    def measure_distances(self, points: NDArray[np.float64], vertex_count: int = 3) -> NDArray[np.float64]:
        """Return the distance of each x, y of `points`, trying the nearest `vertex_count` vertices first."""
        vertex_count = min(vertex_count, len(self._starts))
        distances = np.empty(len(points))
        batch_size = max(MAX_CANDIDATES_PER_QUERY // vertex_count, 1)
        for start in range(0, len(points), batch_size):
            batch = points[start : start + batch_size]
            vertex_distances, indices = self._tree.query(batch, vertex_count)
            batch_distances = self._measure_segments(batch, np.hstack([indices, self._previous_indices[indices]]))
            # If the nearest point is inside a segment, one of its ends is at most half its length to the side.
            is_uncertain = vertex_distances[:, -1] < np.hypot(batch_distances, self._max_length / 2)
            if vertex_count < len(self._starts) and is_uncertain.any():
                batch_distances[is_uncertain] = self.measure_distances(batch[is_uncertain], 4 * vertex_count)
            distances[start : start + batch_size] = batch_distances
        return distances

    def _measure_segments(self, points: NDArray[np.float64], indices: NDArray[np.intp]) -> NDArray[np.float64]:
        """Return the distance of each of `points` to the nearest of the segments in its row of `indices`."""
        x = points[:, :1] - self._starts[indices, 0]
        y = points[:, 1:] - self._starts[indices, 1]
        dx = self._vectors[indices, 0]
        dy = self._vectors[indices, 1]
        squared_lengths = np.maximum(dx * dx + dy * dy, 1e-30)
        fractions = np.clip((x * dx + y * dy) / squared_lengths, 0, 1)
        x -= fractions * dx
        y -= fractions * dy
        squared_distances = x * x + y * y
        return np.sqrt(squared_distances.min(axis=1))


class RegionDistances:
    """Distances are negative inside a region, and NaN for a region that the slide lacks."""

    def __init__(self, roi: Roi) -> None:
        names = sorted(roi.regions.keys() - roi.margin_names)
        self.region_names = names if roi.covers_tissue or len(names) <= MAX_DRAWN_REGIONS else []
        self._covers_tissue = roi.covers_tissue
        self._borders = {name: BorderIndex(roi.regions[name]) for name in self.region_names if roi.regions[name].area}

    def measure_points(
        self, points: NDArray[np.float64], members: dict[str, NDArray[np.intp]]
    ) -> dict[str, NDArray[np.float64]]:
        """Return the distances in px by region name. `members` is from `Roi.find_members(points)`."""
        distances = {name: np.full(len(points), np.nan) for name in self.region_names}
        for name, border in self._borders.items():
            is_measured = np.ones(len(points), bool)
            is_measured[members[name]] = not self._covers_tissue
            distances[name][is_measured] = border.measure_distances(points[is_measured])
        # Inside a tissue class, the distance is to the nearest other class, as the edge of a section is no border.
        nearest_class_distances = np.fmin.reduce([np.full(len(points), np.nan), *distances.values()])
        for name in self._borders:
            inner_distances = nearest_class_distances if self._covers_tissue else distances[name]
            distances[name][members[name]] = -inner_distances[members[name]]
        return distances
