"""The tissue mask of an image, which is independent of the command and the grid, and the areas derived from it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from histozoo.slides.grid import TileGrid
from histozoo.utils.geometry import Size

COLUMNS_PER_BLOCK = 256
NEIGHBOUR_OFFSETS = (0, -1), (0, 1), (-1, 0), (1, 0), (-1, -1), (-1, 1), (1, -1), (1, 1)


@dataclass(frozen=True)
class TissueMask:
    coverage: NDArray[np.uint8]
    """The tissue coverage of each pixel, from 0 to 255."""
    downsample: tuple[float, float]
    """Full-resolution pixels per mask pixel, as (y, x)."""
    size: Size
    """The slide's height and width at full resolution."""

    @classmethod
    def from_slide_size(cls, size: Size) -> Self:
        return cls(np.full((1, 1), 255, np.uint8), size, size)

    @property
    def edges(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The y and x of the mask pixels' edges, at full resolution. The last of each is the slide's edge."""
        y_edges, x_edges = (
            np.r_[np.minimum(np.arange(count) * step, length), length]
            for count, step, length in zip(self.coverage.shape, self.downsample, self.size, strict=True)
        )
        return y_edges, x_edges

    @property
    def area(self) -> float:
        """The tissue area in full-resolution pixels."""
        return float(self.sum_rectangles(np.array([0, self.size[0]]), np.array([0, self.size[1]]))[0, 0])

    def find_pixels(self, points: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the rows and columns of the mask pixels at `points`, which are `[N, 2]` x and y."""
        indices = (points[:, ::-1] // self.downsample).astype(np.intp)
        rows, columns = indices.clip(0, np.subtract(self.coverage.shape, 1)).T
        return rows, columns

    def crop_to_bounds(
        self, bounds: tuple[float, float, float, float]
    ) -> tuple[NDArray[np.uint8], NDArray[np.float64], NDArray[np.float64]]:
        """Return the coverage of the pixels that Shapely's `bounds` touch, with their y and x edges."""
        (top, bottom), (left, right) = self.find_pixels(np.reshape(bounds, (2, 2)))
        y_edges, x_edges = self.edges
        return self.coverage[top : bottom + 1, left : right + 1], y_edges[top : bottom + 2], x_edges[left : right + 2]

    def contains_points(self, points: NDArray[np.float64]) -> NDArray[np.bool_]:
        return self.coverage[self.find_pixels(points)] > 0

    def sample_grid(self, y: np.ndarray, x: np.ndarray) -> NDArray[np.uint8]:
        """Return the `[len(y), len(x)]` coverage at the full-resolution coordinates `y` and `x`."""
        rows = (y // self.downsample[0]).astype(np.intp)
        columns = (x // self.downsample[1]).astype(np.intp)
        return self.coverage.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")

    def select_tiles(self, grid: TileGrid, min_fraction: float | None = None) -> NDArray[np.bool_]:
        """Return the mask of the tiles with at least `min_fraction` tissue, by default `grid.min_tissue_fraction`."""
        tissue_areas = grid.sum_over_grid_cells(self.sum_rectangles(grid.y_edges, grid.x_edges))
        if min_fraction is None:
            min_fraction = grid.min_tissue_fraction
        min_areas = min_fraction * grid.sum_over_grid_cells(grid.cell_areas)
        return grid.is_inside & (tissue_areas > 0) & (tissue_areas >= 0.999 * min_areas)

    def measure_grid_cells(self, grid: TileGrid, is_classified: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Return the tissue area of each grid cell. Unclassified grid cells pass theirs to a classified neighbour."""
        y_edges = np.r_[grid.y_edges[:-1], self.size[0]]
        x_edges = np.r_[grid.x_edges[:-1], self.size[1]]
        areas = self.sum_rectangles(y_edges, x_edges)
        full_areas = np.outer(np.diff(y_edges), np.diff(x_edges))
        # A tissue boundary within one mask pixel of a grid cell's edge is snapped to that edge.
        tolerance = min(max(self.downsample) / min(grid.stride_y, grid.stride_x), 0.1)
        areas[areas <= tolerance * full_areas] = 0
        areas = np.where(areas >= (1 - tolerance) * full_areas, full_areas, areas)

        # Pass the area of unclassified grid cells to a neighbour, one ring at a time, up to the extent of a tile.
        rows, columns = np.nonzero(~is_classified & (areas > 0))
        leftover_areas = areas[rows, columns]
        max_distance = grid.extra_row_count + 1
        padded_mask = np.pad(is_classified, max_distance)
        areas[rows, columns] = 0
        for distance in range(1, max_distance + 1):
            for row_offset, column_offset in np.multiply(NEIGHBOUR_OFFSETS, distance).tolist():
                has_neighbour = padded_mask[rows + row_offset + max_distance, columns + column_offset + max_distance]
                neighbour_rows = rows[has_neighbour] + row_offset
                neighbour_columns = columns[has_neighbour] + column_offset
                areas[neighbour_rows, neighbour_columns] += leftover_areas[has_neighbour]
                rows = rows[~has_neighbour]
                columns = columns[~has_neighbour]
                leftover_areas = leftover_areas[~has_neighbour]
        return np.rint(areas).astype(np.int64)

    def sum_rectangles(self, y_edges: np.ndarray, x_edges: np.ndarray) -> NDArray[np.float64]:
        """Return the tissue area of each rectangle between consecutive `y_edges` and `x_edges`."""
        mask_y_edges, mask_x_edges = self.edges
        blocks = np.split(self.coverage, range(COLUMNS_PER_BLOCK, self.coverage.shape[1], COLUMNS_PER_BLOCK), axis=1)
        heights = np.hstack([_integrate_rows(block, mask_y_edges, y_edges) for block in blocks])
        return _integrate_rows(heights.T, mask_x_edges, x_edges).T / 255


def _integrate_rows(values: np.ndarray, edges: NDArray[np.float64], new_edges: np.ndarray) -> NDArray[np.float64]:
    """Integrate the rows of `values`, which are bounded by `edges`, over the intervals between `new_edges`."""
    # A cumulative sum is several times faster along contiguous memory.
    totals = np.multiply(values, np.diff(edges)[:, None], order="F").cumsum(axis=0)
    rows = (np.searchsorted(edges, new_edges, "right") - 1).clip(0, len(values) - 1)
    return np.diff(totals[rows] - values[rows] * (edges[rows + 1] - new_edges)[:, None], axis=0)
