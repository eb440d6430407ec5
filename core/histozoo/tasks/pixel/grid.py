"""The windows of a pixel model over a slide, for training and for inference."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histozoo.model.card import PixelLayout
from histozoo.slides.grid import TileGrid
from histozoo.slides.slide import Pixels, Slide
from histozoo.utils.geometry import PatchSpec

LANCZOS_RADIUS = 3


class WindowGrid(TileGrid):
    """A grid whose tiles are the windows without their margins. They cover the entire slide and do not overlap.

    Every window is a crop of one resampled image, which is reflected at the slide's edges, so overlapping windows have
    the same pixels. The outputs without their margins form the slide's *map*, whose origin is the slide's.
    """

    min_inside_fraction = 0
    min_tissue_fraction = 0
    overview_px_per_tile = 900

    def __init__(self, slide: Slide, patch: PatchSpec, field_size: tuple[float, float], layout: PixelLayout) -> None:
        """`field_size` is the size of a window in full-resolution pixels, from `patch.compute_field_size`."""
        inner_size = patch.height - 2 * layout.margin
        inner_patch = patch.model_copy(update={"height": inner_size, "width": inner_size})
        inner_field_size = field_size[0] * inner_size / patch.height
        super().__init__(slide, inner_patch, (inner_field_size, inner_field_size))
        # Unless the level's pixels are used as they are, this is the number of them per window pixel, as (y, x).
        self._scale = np.array([self.tile_height, self.tile_width]) / inner_size / self._downsample
        if not super().is_resampled:
            self._scale = np.ones(2)
        self._inner_size = inner_size
        self._window_size = np.ceil(patch.height * self._scale + 2 * LANCZOS_RADIUS * self._scale).astype(int)
        self.level.reserve_cache(int(self._window_size[0]))
        self._source_level = self.level
        self.patch = patch
        self.layout = layout
        self.block_size = inner_size // layout.stride
        """The height and width of the block of map pixels that one window gives."""
        self.map_downsample: tuple[float, float] = tuple((self._scale * self._downsample * layout.stride).tolist())
        """Full-resolution pixels per map pixel, as (y, x). It need not be an integer."""
        height, width = (
            min(math.ceil(length / downsample - 1e-6), count * self.block_size)
            for length, downsample, count in zip(slide.size, self.map_downsample, self.shape, strict=True)
        )
        self.map_shape = height, width
        """The height and width of the map. Its last row and column may extend beyond the slide."""
        self.map_edges = [
            np.r_[np.arange(count) * downsample, min(count * downsample, length)]
            for count, downsample, length in zip(self.map_shape, self.map_downsample, slide.size, strict=True)
        ]
        """The y and x of the map pixels' edges inside the slide, at full resolution."""

    @property
    def is_resampled(self) -> bool:
        return bool((self._scale != 1).any())

    def extract_patch(self, row: int, column: int) -> Pixels:
        """Return the window of the tile at `row` and `column`, with its margin."""
        margin = self.layout.margin
        return self.extract_window(row * self._inner_size - margin, column * self._inner_size - margin)

    def extract_window(self, top: int, left: int) -> Pixels:
        """Return the window at `top` and `left`, which are in the model's input pixels and may be outside the slide."""
        size = self.patch.height
        if not self.is_resampled:
            return self._read_reflected(top, left, top + size, left + size)
        start = np.array([top, left]) * self._scale
        stop = start + size * self._scale
        radius = LANCZOS_RADIUS * np.maximum(self._scale, 1)
        origin = np.floor(start - radius).astype(int)
        pixels = self._read_reflected(*origin.tolist(), *np.ceil(stop + radius).astype(int).tolist())
        box_top, box_left = (start - origin).tolist()
        box_bottom, box_right = (stop - origin).tolist()
        return self._resample(pixels, (box_left, box_top, box_right, box_bottom))

    def get_map_slices(self, row: int, column: int) -> tuple[slice, slice]:
        """Return the rows and columns of the map that the window at `row` and `column` gives."""
        size = self.block_size
        height, width = self.map_shape
        rows = slice(min(row * size, height), min((row + 1) * size, height))
        return rows, slice(min(column * size, width), min((column + 1) * size, width))

    def crop_output[Value: np.generic](self, output: NDArray[Value], row: int, column: int) -> NDArray[Value]:
        """Crop a window's `[..., H / stride, W / stride]` `output` to `get_map_slices(row, column)`."""
        rows, columns = self.get_map_slices(row, column)
        start = self.layout.margin // self.layout.stride
        return output[..., start : start + rows.stop - rows.start, start : start + columns.stop - columns.start]

    def _resample(self, pixels: Pixels, box: tuple[float, float, float, float]) -> Pixels:
        return np.asarray(Image.fromarray(pixels).resize(self.patch.size, Image.Resampling.LANCZOS, box))

    def _read_reflected(self, top: int, left: int, bottom: int, right: int) -> Pixels:
        height, width = self.level.size
        if top >= 0 and left >= 0 and bottom <= height and right <= width:
            return self._source_level.read(top, left, bottom - top, right - left)
        rows = _reflect_indices(top, bottom, height)
        columns = _reflect_indices(left, right, width)
        first_row = int(rows.min())
        first_column = int(columns.min())
        pixels = self._source_level.read(first_row, first_column, int(np.ptp(rows)) + 1, int(np.ptp(columns)) + 1)
        return pixels.take(rows - first_row, axis=0).take(columns - first_column, axis=1)

    @staticmethod
    def _compute_edges(length: int, tile_length: int, stride: int) -> NDArray[np.int64]:
        return np.r_[0:length:stride, length]


def _reflect_indices(start: int, stop: int, length: int) -> NDArray[np.intp]:
    """Return the indices from `start` up to `stop`, reflected into `range(length)` as by `np.pad`."""
    period = max(2 * length - 2, 1)
    indices = np.arange(start, stop) % period
    return np.minimum(indices, period - indices)
