"""A slide as a list of lazy arrays, the form that viewers accept."""

import math
from collections.abc import Callable
from functools import cache
from types import EllipsisType
from typing import Any

import numpy as np

from histozoo.slides.slide import Level, Pixels, Slide
from histozoo.slides.thumbnail import make_thumbnail
from histozoo.utils.geometry import Size

# A viewer reads all of the smallest level, and only the visible region of the other levels.
MAX_OVERVIEW_SIZE = 2048
MAX_LEVEL_RATIO = 4

Index = int | slice | EllipsisType


class LazyPixels:
    """A lazy array, by default uint8 `[H, W, 3]`. Indexing reads only the indexed region."""

    def __init__(
        self,
        size: Size,
        read_region: Callable[[int, int, int, int], np.ndarray],
        channel_shape: tuple[int, ...] = (3,),
        dtype: Any = np.uint8,
    ) -> None:
        self.shape = (*size, *channel_shape)
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        self.dtype = np.dtype(dtype)
        self._read_region = read_region

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Pixels:
        indices = key if isinstance(key, tuple) else (key,)
        full_slices = [slice(None)] * (self.ndim + 1 - len(indices))
        expanded_indices: list[Any] = []
        for index in indices:
            expanded_indices += full_slices if index is ... else [index]
        y_index, x_index, *channel_indices = [*expanded_indices, *full_slices][: self.ndim]
        spans = []
        region_indices: list[int | slice] = []
        for axis_index, length in zip((y_index, x_index), self.shape, strict=False):
            selection: Any = range(length)[axis_index]
            if isinstance(selection, int):
                endpoints = [selection]
                region_indices.append(0)
            else:
                endpoints = [*selection[:1], *selection[-1:]]
                region_indices.append(slice(None, None, selection.step))
            start = min(endpoints, default=0)
            spans.append((start, max(endpoints, default=-1) - start + 1))
        (top, height), (left, width) = spans
        return self._read_region(top, left, height, width)[*region_indices, *channel_indices]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Pixels:
        return np.asarray(self[:], dtype)


def pyramid(slide: Slide) -> list[LazyPixels]:
    """Return a slide as lazy arrays, the form that viewers such as napari accept.

    Parameters
    ----------
    slide : Slide
        From `open_slide`. Keep it open while the arrays are in use.

    Returns
    -------
    list of arrays
        From full resolution down to an overview. Levels that the file lacks are computed from the next finer level.
        Fluorescence is rendered bright on black.

    Examples
    --------
    >>> with histozoo.open_slide("slide.tif") as slide:
    ...     histozoo.pyramid(slide)[0][:10, :20].shape
    (10, 20, 3)
    """
    arrays = []
    slide = slide.glow.display_view if slide.glow else slide
    for level, next_level in zip(slide.levels, [*slide.levels[1:], None], strict=True):
        arrays.append(_make_lazy_level(level, 1))
        max_size = MAX_LEVEL_RATIO * max(next_level.size) * 1.1 if next_level else MAX_OVERVIEW_SIZE
        factor = 1
        while max(level.size) / factor > max_size:
            factor *= MAX_LEVEL_RATIO
            is_overview = next_level is None and max(level.size) / factor <= max_size
            arrays.append(_make_lazy_overview(slide, level, factor) if is_overview else _make_lazy_level(level, factor))
    return arrays


def _make_lazy_level(level: Level, factor: int) -> LazyPixels:
    def read_region(top: int, left: int, height: int, width: int) -> Pixels:
        # Read in bands, so that a wide view of a fine level is never in memory at once.
        band_height = max(level.tile_size[0] // factor, 1) if factor > 1 else max(height, 1)
        bands = []
        for band_top in range(top, top + height, band_height):
            row_count = min(band_height, top + height - band_top)
            box = band_top * factor, left * factor, row_count * factor, width * factor
            bands.append(level.read(*box, lambda _: None)[::factor, ::factor].copy())
        return np.concatenate(bands or [np.empty((0, width, 3), np.uint8)])

    return LazyPixels((-(-level.size[0] // factor), -(-level.size[1] // factor)), read_region)


def _make_lazy_overview(slide: Slide, level: Level, factor: int) -> LazyPixels:
    get_pixels = cache(lambda: np.asarray(make_thumbnail(slide, (factor + 0.5) * slide.downsample(level)[1]).image))
    size = -(-level.size[0] // factor), -(-level.size[1] // factor)
    return LazyPixels(size, lambda top, left, height, width: get_pixels()[top : top + height, left : left + width])
