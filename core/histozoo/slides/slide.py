"""A slide as a lazy pyramid of stored tiles. A plain photo is a slide with one level and one tile."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import cachetools
import numpy as np
from numpy.typing import NDArray

from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import Fluorescence, Size, is_same_scale
from histozoo.utils.limits import MPP_RANGE
from histozoo.utils.threads import count_available_cores

Pixels = NDArray[np.uint8]
Box = tuple[int, int, int, int]  # top, left, bottom, right in full-resolution pixels

# Enough to cache all of a small slide, so that its thumbnail and its patches share one decoding.
MIN_CACHE_BYTES = 64 * 2**20
EXTRA_CACHE_BYTES_PER_CORE = 6 * 2**20  # threads read tiles slightly out of order
# Dark enough to count as tissue, so that the finer level is read there, and is reported if it is damaged too.
UNREADABLE_GREY = 128
STRIPE_ROW_PIXELS = 2**23  # the pixel count of one row of stored tiles in a stripe


class TileDecodeError(HistozooError):
    """A stored tile is damaged."""

    @classmethod
    def from_position(cls, path: Path, top: int, left: int, cause: object) -> Self:
        return cls(f"{path} has a tile that cannot be decoded, at x={left}, y={top} ({cause}).")


class Level:
    """One resolution level of a slide. It is thread-safe, and threads share the decoding of each tile."""

    def __init__(
        self,
        size: Size,
        tile_size: Size,
        decode: Callable[[int, int], Pixels],
        sample_count: int = 3,
        dtype: Any = np.uint8,
    ) -> None:
        """Create a level. Only raw fluorescence values have a `sample_count` and `dtype` other than 8-bit RGB."""
        self._sample_count = sample_count
        self._dtype = np.dtype(dtype)
        self.size = size
        self.tile_size = tile_size
        self.decode = decode
        self._cache_bytes = 0
        self.reserve_cache(1)

    @property
    def stripe_width(self) -> int:
        """The width of the vertical stripes in which a slide is read, so that memory does not grow with its width."""
        tile_height, tile_width = self.tile_size
        return tile_width * max(STRIPE_ROW_PIXELS // (max(tile_height, 256) * tile_width), 4)

    def reserve_cache(self, row_count: int, is_exclusive: bool = False) -> None:
        """Size the cache for the tiles under `row_count` pixel rows of a stripe, so that each is decoded only once.

        With `is_exclusive` the cache also shrinks to that size, unless the entire level fits in the minimum cache.
        """
        tile_height, tile_width = self.tile_size
        tile_column_count = min(-(-self.size[1] // tile_width), self.stripe_width // tile_width + 2)
        tile_row_count = -(-(row_count - 1) // tile_height) + 1
        tile_bytes = tile_height * tile_width * self._sample_count * self._dtype.itemsize
        cache_bytes = (
            tile_row_count * tile_column_count * tile_bytes + EXTRA_CACHE_BYTES_PER_CORE * count_available_cores()
        )
        if not (is_exclusive and math.prod(self.size) * 3 > MIN_CACHE_BYTES):
            cache_bytes = max(cache_bytes, MIN_CACHE_BYTES, self._cache_bytes)
        if cache_bytes != self._cache_bytes:
            self._cache_bytes = cache_bytes
            self.clear_cache()

    def clear_cache(self) -> None:
        """Discard the decoded tiles."""
        cache = cachetools.LRUCache[object, Pixels](self._cache_bytes, getsizeof=lambda tile: tile.nbytes)
        self._get_tile = cachetools.cached(cache, condition=threading.Condition())(self.decode)

    def read(
        self,
        top: int,
        left: int,
        height: int,
        width: int,
        on_decode_error: Callable[[TileDecodeError], None] | None = None,
    ) -> Pixels:
        """Read a region's RGB pixels, clipped to the level's bounds.

        With `on_decode_error`, a damaged tile is passed to that callback as an error and is filled with grey.
        """
        tile_height, tile_width = self.tile_size
        bottom = min(top + height, self.size[0])
        right = min(left + width, self.size[1])
        region = np.empty((bottom - top, right - left, self._sample_count), self._dtype)
        for tile_top in range(top - top % tile_height, bottom, tile_height):
            for tile_left in range(left - left % tile_width, right, tile_width):
                try:
                    tile = self._get_tile(tile_top // tile_height, tile_left // tile_width)
                except TileDecodeError as error:
                    if on_decode_error is None:
                        raise
                    on_decode_error(error)
                    tile = np.full((*self.tile_size, self._sample_count), UNREADABLE_GREY, self._dtype)
                y = max(top, tile_top)
                x = max(left, tile_left)
                part = tile[y - tile_top : bottom - tile_top, x - tile_left : right - tile_left]
                region[y - top : y - top + part.shape[0], x - left : x - left + part.shape[1]] = part
        return region


class MappedLevel(Level):
    """A level that applies `function` to the pixels read from `source`. The two share their tile cache."""

    def __init__(self, source: Level, function: Callable[[Pixels], Pixels]) -> None:
        self._source = source
        self._function = function
        self.size = source.size
        self.tile_size = source.tile_size
        self.decode = lambda row, column: function(source.decode(row, column))

    def reserve_cache(self, row_count: int, is_exclusive: bool = False) -> None:
        self._source.reserve_cache(row_count, is_exclusive)

    def clear_cache(self) -> None:
        self._source.clear_cache()

    def read(
        self,
        top: int,
        left: int,
        height: int,
        width: int,
        on_decode_error: Callable[[TileDecodeError], None] | None = None,
    ) -> Pixels:
        return self._function(self._source.read(top, left, height, width, on_decode_error))


class Magnification(NamedTuple):
    """An objective's magnification, and the plausible range of `power` times the pixel size in um/px."""

    power: float
    min_product: float
    max_product: float

    @classmethod
    def from_scanner(cls, power: str | float | None) -> Self | None:
        """Parse `power`, allowing a factor of three around the typical 0.5 um/px at 20x."""
        return cls._parse_power(power, 10 / 3, 30)

    @classmethod
    def from_microscope(cls, power: str | float | None, is_colour: bool) -> Self | None:
        """Parse `power`, allowing for camera adapters and binning, and unless `is_colour` for confocal zoom."""
        if is_colour:
            return cls._parse_power(power, 1, 60)
        return cls._parse_power(power, 0.2, 150)

    @classmethod
    def _parse_power(cls, power: str | float | None, min_product: float, max_product: float) -> Self | None:
        try:
            return cls(float(power), min_product, max_product) if power and float(power) > 0 else None
        except ValueError:
            return None


class FluorescenceData(NamedTuple):
    """The extra data of a fluorescence slide, whose levels render each channel as a stain on a light background."""

    names: list[str]
    """The names of the selected channels."""
    intensity_ranges: Fluorescence
    """The intensity ranges of this image."""
    values: list[Level]
    """The stored values of the selected channels, for each level."""
    first_channel_view: Slide
    display_view: Slide
    """The conventional rendering: bright on black."""
    channel_source: str
    """The source of the choice of the first channel."""
    range_source: str
    """The source of the intensity ranges."""
    overlays: list[Box]
    other_names: list[str]
    """The names of the channels that are not selected, which are only measured."""
    other_values: Level | None
    """Their stored values at full resolution."""


@dataclass
class Slide:
    """An open slide. Close it, or use it in a `with` block.

    Examples
    --------
    >>> with histozoo.open_slide("slide.tif") as slide:
    ...     level = slide.coarsest_level(downsample=4)
    ...     level.read(top=0, left=0, height=100, width=200).shape
    (100, 200, 3)
    """

    path: Path
    levels: list[Level]
    """The resolution levels, starting with full resolution."""
    metadata_mpp: tuple[float, float] | None
    """The pixel size that the file states, in micrometres, as (y, x)."""
    mpp_source: str | None
    close: Callable[[], None] = field(default=lambda: None, repr=False)
    related_paths: list[Path] = field(default_factory=list)
    """The files and directories other than `path` that contain the slide's pixels."""
    icc_profile: bytes | None = field(default=None, repr=False)
    """The ICC profile embedded in the file."""
    origin: tuple[int, int] = (0, 0)
    """x and y of the scanned area on the scanner's larger canvas."""
    magnification: Magnification | None = None
    """The magnification that the file states, which must be consistent with the pixel size."""
    glow: FluorescenceData | None = field(default=None, repr=False)
    """The fluorescence channels, or None for brightfield."""
    modality_source: str = "default"

    @classmethod
    def from_pixels(cls, pixels: Pixels, path: Path = Path()) -> Self:
        """Wrap in-memory `pixels` as a slide with no pixel size."""
        return cls(path, [Level(pixels.shape[:2], pixels.shape[:2], lambda *_: pixels)], None, None)

    @property
    def size(self) -> Size:
        return self.levels[0].size

    @property
    def channels(self) -> list[str]:
        """The names of the selected fluorescence channels. The list is empty for brightfield."""
        return self.glow.names if self.glow else []

    @property
    def mpp(self) -> float | None:
        """Micrometres per pixel at full resolution, if known."""
        if self.metadata_mpp is None:
            return None
        mpp_y, mpp_x = self.metadata_mpp
        if not (MPP_RANGE[0] <= mpp_x <= MPP_RANGE[1] and mpp_y > 0 and is_same_scale(mpp_y, mpp_x)):
            raise HistozooError(
                f"{self.path} states pixels of {mpp_x:.4g} x {mpp_y:.4g} um, which is implausible or not square. "
                "Give the true um/px with --mpp."
            )
        magnification = self.magnification
        if magnification and not magnification.min_product <= mpp_x * magnification.power <= magnification.max_product:
            raise HistozooError(
                f"{self.path} states {mpp_x:.4g} um/px and a magnification of {magnification.power:g}x, which "
                "contradict each other. Give the true um/px with --mpp."
            )
        return (mpp_y + mpp_x) / 2

    def downsample(self, level: Level) -> tuple[float, float]:
        """Return the number of full-resolution pixels per pixel of `level`, as (y, x)."""
        factor = round(max(self.size) / max(level.size))
        # Scanners downsample by an integer factor and round the size, so the ratio of the sizes is slightly off.
        if all(abs(full_size / factor - size) <= 1 for full_size, size in zip(self.size, level.size, strict=True)):
            return factor, factor
        return self.size[0] / level.size[0], self.size[1] / level.size[1]

    def coarsest_level(self, downsample: float) -> Level:
        """Return the smallest level whose downsampling factor is at most `downsample`."""
        candidates = [level for level in self.levels if max(self.downsample(level)) <= downsample]
        return candidates[-1] if candidates else self.levels[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
