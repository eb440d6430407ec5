"""The grid of tiles over a slide, and the extraction of a patch from each tile."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histozoo.slides.slide import Pixels, Slide
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import MPP_TOLERANCE, PatchSpec, is_same_scale

MAX_TILE_COUNT = 25_000_000


class TileGrid:
    """A grid of tiles with an integer size in full-resolution pixels, starting at the slide's top left corner.

    A tile that extends beyond the slide's edge belongs to the grid if at least half of it is inside. The tiles' corners
    divide the slide into grid cells, which equal the tiles unless the tiles overlap.
    """

    min_inside_fraction = 0.5
    """The fraction of a tile that must be inside the slide."""
    min_tissue_fraction = 0.2
    """The fraction of a tile that must be tissue."""
    measures_stain = False
    overview_px_per_tile = 40
    """The length in pixels that an overview image needs for each row or column of tiles."""

    def __init__(self, slide: Slide, patch: PatchSpec, field_size: tuple[float, float], overlap: float = 0) -> None:
        """Create the grid. `field_size` is the height and width of a patch in full-resolution pixels."""
        self.slide = slide
        self.patch = patch
        scale_factors = np.divide(field_size, patch.size)
        is_bilinear = patch.kernel == "bilinear"
        self._filter = Image.Resampling.BILINEAR if is_bilinear else Image.Resampling.LANCZOS
        self.level = slide.levels[0] if is_bilinear else slide.coarsest_level(scale_factors.min() * (1 + MPP_TOLERANCE))
        self._downsample = np.array(slide.downsample(self.level))
        if self.level is not slide.levels[0] and all(map(is_same_scale, self._downsample, scale_factors, strict=True)):
            self._window_size = np.array(patch.size)
            field_size = tuple((self._window_size * self._downsample).tolist())
        else:
            self._window_size = np.maximum(np.rint(field_size / self._downsample), 1).astype(int)
        self.tile_height, self.tile_width = (max(round(size), 1) for size in field_size)
        self.level.reserve_cache(int(self._window_size[0]))

        tile_size = self.tile_height, self.tile_width
        strides = [max(round(size * (1 - overlap)), 1) for size in tile_size]
        self.stride_y, self.stride_x = strides
        self.y_edges, self.x_edges = map(self._compute_edges, slide.size, tile_size, strides, strict=True)
        if math.prod(self.shape) > MAX_TILE_COUNT:
            raise HistozooError(
                f"{slide.path} would have {math.prod(self.shape):,} tiles, over the limit of {MAX_TILE_COUNT:,}. "
                "Check its pixel size, or use less overlap."
            )
        self.cell_areas: NDArray[np.int64] = np.outer(np.diff(self.y_edges), np.diff(self.x_edges))
        """The area of each grid cell inside the slide, in full-resolution pixels."""
        heights = np.minimum(slide.size[0] - self.y_edges[:-1], self.tile_height)
        widths = np.minimum(slide.size[1] - self.x_edges[:-1], self.tile_width)
        self.is_inside: NDArray[np.bool_] = np.outer(heights, widths) >= self.min_inside_fraction * math.prod(tile_size)
        """Whether the tile that starts at each grid cell belongs to the grid."""
        # For each axis, the fraction that a tile covers of each grid cell that it spans.
        self._cover_fractions = [
            np.diff(np.r_[0:size:stride, size]) / stride for size, stride in zip(tile_size, strides, strict=True)
        ]
        if not self.is_inside.any():
            raise HistozooError(
                f"{slide.path} is {slide.size[1]} x {slide.size[0]} px, less than half of one "
                f"{self.tile_width} x {self.tile_height} px patch. Check its pixel size, or use a larger image."
            )

    @classmethod
    def from_image(cls, slide: Slide, patch: PatchSpec, native: bool = False) -> TileGrid:
        """Create the grid of an image that gets a single class, as in training and `predict`."""
        is_untagged_patch = slide.metadata_mpp is None and slide.size in (patch.size, patch.native_size)
        if patch.whole_image or is_untagged_patch:
            return cls(slide, patch, slide.size)
        return cls(slide, patch, patch.compute_field_size(slide.path, None if native else slide.mpp, native))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.y_edges) - 1, len(self.x_edges) - 1

    @property
    def is_resampled(self) -> bool:
        return tuple(self._window_size) != self.patch.size

    @property
    def extra_row_count(self) -> int:
        """The number of rows of grid cells that a tile covers below its first row."""
        return len(self._cover_fractions[0]) - 1

    def sum_over_tiles(self, values: np.ndarray) -> NDArray[np.float32]:
        """Sum for each grid cell the `values` of the tiles that cover it, weighted by the covered fraction."""
        total = values.astype(np.float32)
        for fractions in self._cover_fractions:
            unshifted_total = total
            total = total.copy()
            for shift, fraction in enumerate(fractions[1:].tolist(), start=1):
                total[shift:] += fraction * unshifted_total[:-shift]
            total = total.swapaxes(0, 1)
        return total

    def sum_over_grid_cells(self, values: np.ndarray) -> NDArray[np.float32]:
        """Sum for each tile the `values` of the grid cells that it covers, weighted by the covered fraction."""
        return self.sum_over_tiles(values[::-1, ::-1])[::-1, ::-1]

    def compute_centres(self, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> NDArray[np.float64]:
        """Return the x and y of the centres of the grid cells at `rows` and `columns`, as `[N, 2]`."""
        return np.c_[self.x_edges[columns] + self.x_edges[columns + 1], self.y_edges[rows] + self.y_edges[rows + 1]] / 2

    def sort_tile_indices(self, tile_mask: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Return the `[N, 2]` rows and columns of the tiles in `tile_mask`, in the order that minimises decoding."""
        grid_indices = np.argwhere(tile_mask)
        stripe_indices = grid_indices[:, 1] * self.stride_x // round(self.level.stripe_width * self._downsample[1])
        return grid_indices[np.argsort(stripe_indices, kind="stable")]

    def prepare_cache(self) -> None:
        """Shrink the caches of decoded tiles to what one pass over the grid needs."""
        for level in self.slide.levels:
            if level is not self.level:
                level.clear_cache()
        self.level.reserve_cache(int(self._window_size[0]), is_exclusive=True)

    def extract_patch(self, row: int, column: int) -> Pixels:
        """Return the patch of the tile at `row` and `column`. It depends only on the pixels of that tile."""
        return self._extract_patch_at(*self._to_level_coordinates(row * self.stride_y, column * self.stride_x))

    def _to_level_coordinates(self, y: float, x: float) -> tuple[int, int]:
        downsample_y, downsample_x = self._downsample.tolist()
        height, width = self.level.size
        return min(round(y / downsample_y), height - 1), min(round(x / downsample_x), width - 1)

    def _extract_patch_at(self, top: int, left: int) -> Pixels:
        height, width = self._window_size.tolist()
        top_padding = max(-top, 0)
        left_padding = max(-left, 0)
        pixels = self.level.read(top + top_padding, left + left_padding, height - top_padding, width - left_padding)
        if pixels.shape[:2] != (height, width):
            bottom_padding = height - top_padding - pixels.shape[0]
            right_padding = width - left_padding - pixels.shape[1]
            padding = (top_padding, bottom_padding), (left_padding, right_padding), (0, 0)
            pixels = np.pad(pixels, padding, mode="reflect")
        if self.is_resampled:
            size = self.patch.width, self.patch.height
            pixels = np.asarray(Image.fromarray(pixels).resize(size, self._filter))
        return pixels

    @staticmethod
    def _compute_edges(length: int, tile_length: int, stride: int) -> NDArray[np.int64]:
        tile_count = (length - (tile_length - tile_length // 2)) // stride + 1
        grid_cell_count = (
            min(tile_count - 1 + math.ceil(tile_length / stride), math.ceil(length / stride)) if tile_count > 0 else 0
        )
        return np.minimum(np.arange(grid_cell_count + 1) * stride, length)
