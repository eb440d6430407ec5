"""The output of a format's reader: pixel values as they are stored, and the file's metadata."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from histozoo.slides.slide import Level, Magnification, Slide
from histozoo.utils.geometry import Size


@dataclass(frozen=True)
class RawLevel:
    size: Size
    tile_size: Size
    decode: Callable[[int, int, int, int], np.ndarray | None]
    """Maps a tile's row, column, z index and channel to its `[H, W, samples]`, or to None if it was not scanned."""
    get_scanned_mask: Callable[[int, int], NDArray[np.bool_]] | None = None
    """Maps a tile's row and column to the mask of its pixels that are not in a gap of a mosaic."""

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The number of rows and columns of tiles."""
        return -(-self.size[0] // self.tile_size[0]), -(-self.size[1] // self.tile_size[1])

    def get_tile_extent(self, row: int, column: int) -> Size:
        """Return the size of the part of a tile that is inside the level."""
        height, width = self.tile_size
        return min(height, self.size[0] - row * height), min(width, self.size[1] - column * width)


@dataclass(kw_only=True)
class RawImage:
    path: Path
    levels: list[RawLevel]
    stored_bits: int = 8
    """8 or 16 for unsigned integers, and 32 for finite float32 values."""
    significant_bits: int | None = None
    """How many of `stored_bits` are used, if the metadata states it."""
    channel_names: Sequence[str] = ("",)
    """A name for each channel. Names may be empty."""
    is_colour: bool = False
    """Whether a channel has RGB samples instead of one grey sample. An alpha sample may follow either."""
    is_premultiplied: bool = False
    is_interleaved: bool = False
    """Whether `decode` returns all channels at once, as the samples of channel 0."""
    z_count: int = 1
    is_fluorescence: bool = False
    """Whether the metadata states that the image is fluorescence."""
    mpp: tuple[float, float] | None = None
    mpp_source: str | None = None
    magnification: Magnification | None = None
    close: Callable[[], None] = lambda: None
    related_paths: list[Path] = field(default_factory=list)
    icc_profile: bytes | None = None
    origin: tuple[int, int] = (0, 0)

    @classmethod
    def from_slide(cls, slide: Slide) -> Self:
        """Wrap a `slide` whose pixels are already 8-bit RGB."""

        def wrap_level(level: Level) -> RawLevel:
            return RawLevel(level.size, level.tile_size, lambda row, column, *_: level.decode(row, column))

        return cls(
            path=slide.path,
            levels=list(map(wrap_level, slide.levels)),
            is_colour=True,
            mpp=slide.metadata_mpp,
            mpp_source=slide.mpp_source,
            magnification=slide.magnification,
            close=slide.close,
            related_paths=slide.related_paths,
            icc_profile=slide.icc_profile,
            origin=slide.origin,
        )

    def read_tile(
        self, level: RawLevel, row: int, column: int, z_indices: Sequence[int], channels: Sequence[int]
    ) -> np.ndarray | None:
        """Read `[H, W, samples]` of `channels` in one tile, as the maximum projection over `z_indices`."""
        projection = None
        height, width = level.get_tile_extent(row, column)
        for z_index in z_indices:
            tiles = [
                level.decode(row, column, z_index, channel) for channel in ([0] if self.is_interleaved else channels)
            ]
            parts = [tile[:height, :width] for tile in tiles if tile is not None]
            if len(parts) < len(tiles):
                continue
            if self.is_interleaved:
                parts = [parts[0].take(channels, axis=2)]
            elif self.is_colour and len(self.channel_names) > 1:  # a colour camera behind each filter
                parts = [part[..., :3].max(axis=2, keepdims=True) for part in parts]
            samples = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)
            projection = samples if projection is None else np.maximum(projection, samples)
        return projection
