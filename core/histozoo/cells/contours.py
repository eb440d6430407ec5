"""Cell contours stored in flat arrays, which need a fraction of the memory of shapely polygons."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.tracing import EDGE_NORMALS, PixelEdges, rank_ring_edges

SUBPIXELS_PER_PIXEL = 100  # QuPath stores coordinates with a precision of 0.01 px


@dataclass(frozen=True)
class Cells:
    """Cells in full-resolution pixel coordinates. Each contour is one valid, closed ring.

    The field names are the keys of stored chunk results.
    """

    centres: NDArray[np.float64]
    """`[cells, 2]`: the (x, y) centroids."""
    corners: NDArray[np.int32]
    """`[vertices, 2]`: the (x, y) vertices of all contours, concatenated, in units of 0.01 px."""
    vertex_counts: NDArray[np.int64]
    """`[cells]`: the number of vertices of each contour."""
    stains: NDArray[np.float32]
    """`[cells, 6]`: the mean optical density of haematoxylin, eosin and DAB in the cell, then in a ring around it.

    For fluorescence, these are the mean raw intensities of three channels. Unmeasured values are NaN.
    """
    intensities: NDArray[np.float32]
    """`[cells, columns]`: further channels and compartments. It has no columns before `measure_compartments`."""

    def __len__(self) -> int:
        return len(self.vertex_counts)

    @classmethod
    def from_geometries(cls, geometries: Sequence[BaseGeometry] | NDArray[np.object_]) -> Self:
        """Use the exterior ring of each geometry's largest part. Every geometry must have a non-zero area."""
        shapes = np.array(geometries, object)
        for index in np.flatnonzero(shapely.get_type_id(shapes) != shapely.GeometryType.POLYGON):
            shapes[index] = max(shapely.get_parts(shapes[index]), key=lambda part: part.area)
        polygons = np.asarray(shapely.polygons(shapely.get_exterior_ring(shapes)))
        polygons = shapely.transform(polygons, lambda xy: xy.round(2))
        # QuPath rejects a whole file if one ring is self-intersecting, which rounding can cause.
        is_invalid = ~shapely.is_valid(polygons)
        hulls = shapely.convex_hull(shapely.buffer(shapely.convex_hull(polygons[is_invalid]), 0.02, quad_segs=1))
        polygons[is_invalid] = shapely.convex_hull(shapely.transform(hulls, lambda xy: xy.round(2)))
        return cls.from_rounded_polygons(polygons)

    @classmethod
    def from_rounded_polygons(cls, polygons: NDArray[np.object_]) -> Self:
        """Use `polygons` unchanged. They must be valid, without holes, and rounded to 0.01 px."""
        vertices = np.rint(shapely.get_coordinates(polygons) * SUBPIXELS_PER_PIXEL).astype(np.int32)
        centres = shapely.get_coordinates(shapely.centroid(polygons)).round(2)
        return cls(
            centres,
            vertices,
            np.asarray(shapely.get_num_coordinates(polygons), np.int64),
            np.full((len(centres), 6), np.nan, np.float32),
            np.empty((len(centres), 0), np.float32),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Cells]) -> Self:
        parts = parts or [cls.from_geometries([])]
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def take(self, indices: NDArray[np.intp]) -> Cells:
        vertex_counts = self.vertex_counts[indices]
        shifts = self._vertex_offsets[indices] - (np.cumsum(vertex_counts) - vertex_counts)
        return Cells(
            self.centres[indices],
            self.corners[np.repeat(shifts, vertex_counts) + np.arange(vertex_counts.sum())],
            vertex_counts,
            self.stains[indices],
            self.intensities[indices],
        )

    def rings(self) -> list[NDArray[np.float64]]:
        return np.split(self.corners / SUBPIXELS_PER_PIXEL, self._vertex_offsets[1:]) if len(self) else []

    def polygons(self) -> NDArray[np.object_]:
        offsets = np.r_[self._vertex_offsets, len(self.corners)], np.arange(len(self) + 1)
        return np.asarray(
            shapely.from_ragged_array(shapely.GeometryType.POLYGON, self.corners / SUBPIXELS_PER_PIXEL, offsets)
        )

    @property
    def vertex_cell_indices(self) -> NDArray[np.intp]:
        """The index of the cell that each vertex belongs to."""
        return np.repeat(np.arange(len(self)), self.vertex_counts)

    @cached_property
    def bounds(self) -> NDArray[np.float64]:
        """`[cells, 4]`: the minimum x and y of each contour, then the maximum."""
        extremes = [function.reduceat(self.corners, self._vertex_offsets) for function in (np.minimum, np.maximum)]
        return np.hstack(extremes) / SUBPIXELS_PER_PIXEL

    def compute_covariances(self) -> NDArray[np.float64]:
        """Return the `[cells, 2, 2]` covariances of x and y over each cell's area, summed over a fan of triangles."""
        cell_indices = self.vertex_cell_indices
        x, y = (self.corners / SUBPIXELS_PER_PIXEL - self.centres[cell_indices]).T
        x0, x1 = x[:-1], x[1:]
        y0, y1 = y[:-1], y[1:]
        areas = (x0 * y1 - x1 * y0) * (cell_indices[:-1] == cell_indices[1:])
        moments = x0**2 + x0 * x1 + x1**2, y0**2 + y0 * y1 + y1**2, x0 * y0 + x1 * y1 + (x0 * y1 + x1 * y0) / 2
        xx, yy, xy, area = (np.bincount(cell_indices[:-1], areas * moment, len(self)) for moment in (*moments, 6))
        return np.column_stack([xx, xy, xy, yy]).reshape(-1, 2, 2) / area[:, None, None]

    def get_raster_order(self) -> NDArray[np.intp]:
        """Return the indices that sort the cells by the y and then the x of their centroids."""
        return np.lexsort(self.centres.T)

    def get_sorted_indices(self, keep_mask: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Return the indices of the cells selected by `keep_mask`, in raster order."""
        order = self.get_raster_order()
        return order[keep_mask[order]]

    @cached_property
    def _vertex_offsets(self) -> NDArray[np.int64]:
        return np.cumsum(self.vertex_counts) - self.vertex_counts


def trace_labels(labels: NDArray[np.integer], origin: tuple[float, float] = (0, 0), scale: float = 1) -> Cells:
    """Trace the contours of a label image whose first pixel is at `origin` (row, column), and scale them by `scale`.

    A contour is its label's longest marching-squares ring, which passes through the midpoints of the boundary edges.
    """
    if not labels.any():
        return Cells.from_geometries([])
    edges = PixelEdges(labels)
    predecessors = edges.find_predecessors()
    ring_ids, ranks = rank_ring_edges(predecessors)
    first_edges = np.flatnonzero(ranks == 0)
    ring_lengths = np.bincount(ring_ids)[first_edges]
    ring_labels = edges.labels[first_edges]
    order = np.lexsort((-ring_lengths, ring_labels))
    longest_rings = order[np.unique(ring_labels[order], return_index=True)[1]]
    # The index at which each ring starts in the concatenated edges of all cells, in label order.
    ring_starts = np.full(len(ring_ids), -1)
    offsets = np.cumsum(ring_lengths[longest_rings]) - ring_lengths[longest_rings]
    ring_starts[first_edges[longest_rings]] = offsets
    # Only collinear vertices are removed, so the result does not depend on the origin of the label image.
    is_straight = edges.directions == edges.directions.take(predecessors).take(predecessors)
    vertex_edges = predecessors.compress(~is_straight & (ring_starts.take(ring_ids) >= 0))
    vertex_edges = vertex_edges[np.argsort(ring_starts[ring_ids[vertex_edges]] + ranks[vertex_edges])]
    vertices = edges.get_pixels(vertex_edges) + origin[::-1] + (1 + EDGE_NORMALS[edges.directions[vertex_edges]]) / 2
    contours = shapely.linearrings(
        (vertices * scale).round(2), indices=offsets.searchsorted(ring_starts[ring_ids[vertex_edges]])
    )
    return Cells.from_rounded_polygons(np.asarray(shapely.polygons(contours)))
