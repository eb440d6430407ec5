"""Vectorised rasterisation of many polygons."""

import numpy as np
from numpy.typing import NDArray

from histozoo.utils.geometry import Size

VERTEX_TOLERANCE_PX = 1e-12


def rasterize_rings(
    vertices: NDArray[np.float64], ring_indices: NDArray[np.intp], size: Size
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the ring index and the flat pixel index, in an image of `size`, of each pixel in or on a closed ring.

    `vertices` are (x, y), with integers at pixel centres, and `ring_indices` gives each vertex's ring. Pixels may be
    repeated. This is scikit-image's `polygon` (O'Rourke's crossing test), vectorised over rings and scanlines.
    """
    height, width = size
    x, y = np.ascontiguousarray(vertices.T)
    edges = np.flatnonzero(ring_indices[:-1] == ring_indices[1:])
    min_y = np.minimum(y[edges], y[edges + 1])
    max_y = np.maximum(y[edges], y[edges + 1])
    start_rows = np.ceil(min_y).clip(0, height).astype(np.intp)
    stop_rows = np.floor(max_y).clip(-1, height - 1).astype(np.intp) + 1
    # One entry for each crossing of a row by a non-horizontal edge.
    edge_indices, rows = _expand_ranges(start_rows, stop_rows)
    is_slanted = min_y[edge_indices] < max_y[edge_indices]
    edge_indices = edge_indices[is_slanted]
    rows = rows[is_slanted]
    start_vertices = edges[edge_indices]
    end_vertices = start_vertices + 1

    def compute_crossing_offsets(columns: NDArray[np.float64] | int) -> NDArray[np.float64]:
        """Return the x coordinate of each crossing, relative to `columns`."""
        y_start = y[start_vertices] - rows
        y_end = y[end_vertices] - rows
        return ((x[end_vertices] - columns) * y_start - (x[start_vertices] - columns) * y_end) / (y_start - y_end)

    nearest_columns = np.rint(compute_crossing_offsets(0))
    offsets = compute_crossing_offsets(nearest_columns)
    scanline_keys = (ring_indices[start_vertices] * height + rows) * (width + 1)
    is_integer = np.abs(vertices - np.rint(vertices)) < VERTEX_TOLERANCE_PX
    is_on_pixel = is_integer & (vertices > -0.5) & (vertices + 0.5 < size[::-1])
    pixel_vertices = np.flatnonzero(is_on_pixel.all(axis=1))
    vertex_columns, vertex_rows = np.rint(vertices[pixel_vertices]).astype(np.intp).T
    flat_indices = [(ring_indices[pixel_vertices] * height + vertex_rows) * width + vertex_columns]
    # Rays cast to the right and to the left find the same pixels, except for those on the ring.
    right_ray_test = (rows < max_y[edge_indices], offsets > 0)
    left_ray_test = (rows > min_y[edge_indices], offsets >= 0)
    for is_crossing, is_past_pixel in (right_ray_test, left_ray_test):
        crossing_keys = scanline_keys + (nearest_columns + is_past_pixel).clip(0, width).astype(np.intp)
        scanlines, span_bounds = np.divmod(np.sort(crossing_keys[is_crossing]), width + 1)
        span_bounds += scanlines * width
        flat_indices.append(_expand_ranges(span_bounds[::2], span_bounds[1::2])[1])
    return np.divmod(np.concatenate(flat_indices), height * width)


def _expand_ranges(starts: NDArray[np.intp], stops: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Concatenate `range(start, stop)` for all pairs, and return each value's range index and the values."""
    lengths = (stops - starts).clip(0)
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    return range_indices, np.arange(len(range_indices)) + (starts - np.cumsum(lengths) + lengths)[range_indices]
