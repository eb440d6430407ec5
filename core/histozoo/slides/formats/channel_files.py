"""Images with a file for each channel: a channel set, or the files that a Hamamatsu NDPIS file lists."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path, PureWindowsPath

import numpy as np

from histozoo.slides.formats.tiff import open_tiff
from histozoo.slides.raw_image import RawImage, RawLevel
from histozoo.slides.slide import Level, Slide
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import Size
from histozoo.utils.text_encoding import decode_text

NDPIS_ENTRY_PATTERN = re.compile(r"^Image\d+=(.+?)\s*$", re.MULTILINE)
MAX_NDPIS_BYTES = 2**16
DTYPE_BY_BITS = {8: np.uint8, 16: np.uint16, 32: np.float32}


def list_ndpis_files(path: Path) -> list[Path]:
    """List the NDPI files that an NDPIS file names, which are in the same directory."""
    with path.open("rb") as file:
        text = decode_text(file.read(MAX_NDPIS_BYTES))
    return [path.with_name(PureWindowsPath(name).name) for name in NDPIS_ENTRY_PATTERN.findall(text)]


def open_ndpis(path: Path) -> RawImage:
    files = list_ndpis_files(path)
    if not files:
        raise HistozooError(f"{path} lists no NDPI files. Copy it again, or give the NDPI files themselves.")
    if missing_names := [file.name for file in files if not file.exists()]:
        raise HistozooError(f"{path} lists {missing_names[0]}, which is not in the same directory. Copy them together.")
    with ExitStack() as stack:
        raw_images = open_raw_images(files, open_tiff, stack)
        file_names = [file.stem.removeprefix(path.stem).strip("-_ ") for file in files]
        names = [raw_image.channel_names[0] or name for raw_image, name in zip(raw_images, file_names, strict=True)]
        return replace(combine_channels(path, raw_images, names), related_paths=files, close=stack.pop_all().close)


def open_raw_images(
    files: Sequence[Path], open_file: Callable[[Path], RawImage | Slide], stack: ExitStack
) -> list[RawImage]:
    """Open `files` with `open_file`, and register each with `stack` to be closed."""
    raw_images = []
    for file in files:
        image = open_file(file)
        stack.callback(image.close)
        raw_images.append(RawImage.from_slide(image) if isinstance(image, Slide) else image)
    return raw_images


def get_geometry(raw_image: RawImage) -> tuple[Size, int, str]:
    """Return what the channels of one image must share: the size, the z-plane count and the um/px to three digits."""
    return (
        raw_image.levels[0].size,
        raw_image.z_count,
        f"{raw_image.mpp[0]:.3g} x {raw_image.mpp[1]:.3g}" if raw_image.mpp else "",
    )


def combine_channels(path: Path, raw_images: Sequence[RawImage], names: Sequence[str]) -> RawImage:
    """Return a raw image with a channel for each of `raw_images`, which the caller must close."""
    first_image = raw_images[0]
    for raw_image in raw_images:
        if len(raw_image.channel_names) > 1:
            raise HistozooError(
                f"{raw_image.path} has several channels, so it cannot be one channel of {path}. Give it separately."
            )
        if get_geometry(raw_image) != get_geometry(first_image):
            raise HistozooError(
                f"{first_image.path} and {raw_image.path} differ in size, number of z-planes or um/px, so they are not "
                "channels of one image. Give each separately."
            )
    stored_bits = max(raw_image.stored_bits for raw_image in raw_images)
    has_equal_bits = all(raw_image.significant_bits == first_image.significant_bits for raw_image in raw_images)
    levels_by_size = [{level.size: level for level in raw_image.levels} for raw_image in raw_images]
    sizes = [level.size for level in first_image.levels if all(level.size in levels for levels in levels_by_size)]
    return replace(
        first_image,
        path=path,
        levels=[
            _combine_levels(raw_images, [levels[size] for levels in levels_by_size], stored_bits) for size in sizes
        ],
        stored_bits=stored_bits,
        significant_bits=first_image.significant_bits if has_equal_bits else None,
        channel_names=list(names),
        is_colour=False,
        is_premultiplied=False,
        is_interleaved=False,
        is_fluorescence=True,
        icc_profile=None,
    )


def _combine_levels(raw_images: Sequence[RawImage], levels: Sequence[RawLevel], stored_bits: int) -> RawLevel:
    size = levels[0].size
    tile_size = levels[0].tile_size
    dtype = DTYPE_BY_BITS[stored_bits]

    def read_plane(channel: int, z_index: int, row: int, column: int) -> np.ndarray:
        raw_image = raw_images[channel]
        level = levels[channel]
        tile = raw_image.read_tile(level, row, column, [z_index], [0])
        if tile is None:
            return np.zeros((*level.get_tile_extent(row, column), 1), dtype)
        # A pseudo-colour export has the values in its brightest component.
        components = np.moveaxis(tile[..., : 3 if raw_image.is_colour else 1], 2, 0)
        return reduce(np.maximum, components)[..., None].astype(dtype, copy=False)

    retiled_levels = {
        (channel, z_index): Level(size, level.tile_size, partial(read_plane, channel, z_index), 1, dtype)
        for channel, level in enumerate(levels)
        for z_index in range(raw_images[0].z_count)
        if level.tile_size != tile_size
    }

    def decode(row: int, column: int, z_index: int, channel: int) -> np.ndarray:
        if retiled_level := retiled_levels.get((channel, z_index)):
            return retiled_level.read(row * tile_size[0], column * tile_size[1], *tile_size)
        return read_plane(channel, z_index, row, column)

    return RawLevel(size, tile_size, decode)
