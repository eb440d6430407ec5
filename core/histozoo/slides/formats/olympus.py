"""Olympus VSI, read with slideio. The pixels are in ETS files, in a directory such as `_brain_` for `brain.vsi`."""

import struct
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from histozoo.slides.formats.validation import check_dtype, describe_stack, raise_truncated, raise_unsupported_contents
from histozoo.slides.raw_image import RawImage, RawLevel
from histozoo.slides.scenes import get_main_file, select_scene
from histozoo.slides.slide import Magnification, TileDecodeError
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import Size

SUPPORTED_CODECS = ("Uncompressed", "Jpeg", "Jpeg2000")  # slideio returns blank tiles for other codecs

# The axis count of a tile's coordinates, the offset of the layout header, and the offset and length of the index.
ETS_FILE_HEADER = struct.Struct("<12xIQ8xQI")
# Samples per pixel, compression, tile width and height, component order, and whether the last axis is the level.
ETS_LAYOUT_HEADER = struct.Struct("<12xI4xI4xII112xII")
INDEX_ENTRY_BYTES = 20  # without the coordinates
UNCOMPRESSED = 0
BGR_ORDER = 1


class EtsFile:
    """The tile index of an ETS file, and its uncompressed colour tiles, which slideio cannot decode."""

    def __init__(self, path: Path) -> None:
        """Read the headers. Raise HistozooError if the file ends before its index does."""
        self.path = path
        with path.open("rb") as file:
            header = file.read(ETS_FILE_HEADER.size).ljust(ETS_FILE_HEADER.size, b"\xff")
            self._axis_count, layout_offset, self._index_offset, self._tile_count = ETS_FILE_HEADER.unpack(header)
            index_bytes = self._tile_count * (INDEX_ENTRY_BYTES + 4 * self._axis_count)
            if self._index_offset + index_bytes > path.stat().st_size:
                raise_truncated(path)
            file.seek(layout_offset)
            layout = ETS_LAYOUT_HEADER.unpack(file.read(ETS_LAYOUT_HEADER.size))
        sample_count, compression, tile_width, tile_height, component_order, self._has_pyramid = layout
        self.is_uncompressed_colour = compression == UNCOMPRESSED and sample_count == 3
        self._tile_size = tile_height, tile_width
        self._is_bgr = component_order == BGR_ORDER

    @cached_property
    def _tile_offsets(self) -> dict[tuple[int, int, int, int], int]:
        """File offsets by level, row, column and z index. Without channels or time points, only z can exceed 0."""
        entry = struct.Struct(f"<4x{self._axis_count}iq8x")
        with self.path.open("rb") as file:
            file.seek(self._index_offset)
            index = file.read(self._tile_count * entry.size)
        offsets = {}
        for column, row, *other_axes, offset in entry.iter_unpack(index):
            level = other_axes.pop() if self._has_pyramid else 0
            offsets[level, row, column, sum(other_axes)] = offset
        return offsets

    def matches_size(self, size: Size) -> bool:
        """Return whether an image of `size` ends in the last tile. slideio pairs scenes with files by this rule too."""
        last_tile = np.max([key[1:3] for key in self._tile_offsets], axis=0)
        remainder = np.subtract(size, last_tile * self._tile_size)
        return bool(((remainder >= 0) & (remainder <= self._tile_size)).all())

    def read_colour_tile(self, level: int, row: int, column: int, z_index: int, dtype: np.dtype) -> np.ndarray | None:
        """Read `[H, W, 3]` RGB, or None if the tile was not scanned. A truncated tile raises ValueError."""
        if (offset := self._tile_offsets.get((level, row, column, z_index))) is None:
            return None
        height, width = self._tile_size
        tile = np.fromfile(self.path, dtype, height * width * 3, offset=offset).reshape(height, width, 3)
        return np.ascontiguousarray(tile[..., ::-1]) if self._is_bgr else tile


def count_scenes(path: Path) -> int:
    return _open_with_slideio(path).num_scenes


def open_vsi(path: Path) -> RawImage:
    file = _open_with_slideio(get_main_file(path))
    lock = threading.Lock()
    scene = file.get_scene(select_scene(path, range(file.num_scenes)))
    if scene.num_t_frames > 1:
        raise_unsupported_contents(path, describe_stack({"time": scene.num_t_frames}))
    if scene.compression.name not in SUPPORTED_CODECS:
        raise_unsupported_contents(path, "tiles with a compression other than JPEG or JPEG 2000")
    dtype = np.dtype(scene.get_channel_data_type(0))
    check_dtype(path, dtype)
    names = [scene.get_channel_name(channel) for channel in range(scene.num_channels)]
    ets_file = _find_uncompressed_colour_file(get_main_file(path), scene)
    is_colour = len(names) == 3 and (ets_file is not None or len(set(names) - {""}) <= 1)

    def make_level(index: int) -> RawLevel:
        level_info = scene.get_zoom_level_info(index)

        def decode(row: int, column: int, z_index: int, channel: int) -> np.ndarray | None:
            top = row * level_info.tile_size.height
            left = column * level_info.tile_size.width
            box = (left, top, *level.get_tile_extent(row, column)[::-1])
            channels = [] if is_colour else [channel]
            try:
                if ets_file:
                    return ets_file.read_colour_tile(index, row, column, z_index, dtype)
                with lock:
                    tile = scene.read_block_from_level(
                        index, box, channel_indices=channels, slices=(z_index, z_index + 1)
                    )
            except (RuntimeError, ValueError) as error:
                raise TileDecodeError.from_position(path, top, left, error) from None
            # slideio fills unscanned areas with white, which in fluorescence would be the brightest signal.
            return None if dtype == np.uint8 and tile.min() == 255 else np.atleast_3d(tile)

        size = level_info.size.height, level_info.size.width
        tile_size = level_info.tile_size.height, level_info.tile_size.width
        level = RawLevel(size, tile_size, decode)
        return level

    mpp_x, mpp_y = (round(1e6 * metres, 9) for metres in scene.resolution)
    return RawImage(
        path=path,
        levels=[make_level(index) for index in range(scene.num_zoom_levels)],
        stored_bits=8 * dtype.itemsize,
        significant_bits=scene.get_channel_significant_bits(0) or None,
        channel_names=[""] if is_colour else names,
        is_colour=is_colour,
        z_count=scene.num_z_slices,
        mpp=(mpp_y, mpp_x) if mpp_x and mpp_y else None,
        mpp_source="VSI metadata",
        magnification=Magnification.from_microscope(scene.magnification, is_colour),
        close=file.close,
        related_paths=[_get_data_directory(get_main_file(path))],
    )


def _get_data_directory(path: Path) -> Path:
    return path.with_name(f"_{path.stem}_")


def _list_ets_files(path: Path) -> list[EtsFile]:
    return list(map(EtsFile, _get_data_directory(path).glob("stack*/*.ets")))


def _find_uncompressed_colour_file(path: Path, scene: Any) -> EtsFile | None:
    if scene.compression.name != "Uncompressed" or scene.num_channels < 3:
        return None
    size = scene.size[::-1]
    matches = [file for file in _list_ets_files(path) if file.is_uncompressed_colour and file.matches_size(size)]
    if len(matches) > 1:
        raise_unsupported_contents(path, "several scans of about the same size")
    if matches and scene.num_channels > 3:
        raise_unsupported_contents(path, "several channels of uncompressed colour tiles")
    return matches[0] if matches else None


def _open_with_slideio(path: Path) -> Any:
    try:
        import slideio
    except ModuleNotFoundError:
        raise HistozooError(f"{path} needs slideio. In a histozoo checkout: pip install '.[olympus]'") from None

    # slideio omits a scene whose file is truncated, which would shift the numbers of the later scenes.
    if not _list_ets_files(path):
        raise HistozooError(
            f"{path} lacks the directory {_get_data_directory(path).name} with its scans. Copy the two together."
        )
    slide = slideio.open_slide(str(path), "VSI")
    # slideio also distinguishes the scenes' files only by their numbers of tiles.
    if len({_get_grid_shape(slide.get_scene(index)) for index in range(slide.num_scenes)}) < slide.num_scenes:
        raise_unsupported_contents(path, "several scans of about the same size")
    return slide


def _get_grid_shape(scene: Any) -> tuple[int, int]:
    level = scene.get_zoom_level_info(0)
    return -(-level.size.height // level.tile_size.height), -(-level.size.width // level.tile_size.width)
