"""Conversion of stored pixel values: to 8-bit RGB, and floating-point images to finite float32."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from histozoo.slides.raw_image import RawImage, RawLevel
from histozoo.slides.slide import Pixels, TileDecodeError
from histozoo.utils.errors import HistozooError

# Printer resolutions, up to 2400 dpi, imply coarser pixels than this. Microscopes have finer ones.
MAX_RESOLUTION_TAG_MPP = 10.0

MAX_LABEL_SEARCH_PIXELS = 2**24
# Of the non-zero pixels in a label image, at least this fraction equal their left neighbour. Noise has far fewer.
MIN_CONSTANT_FRACTION = 0.6
MAX_LABEL_RANGE_RATIO = 4  # the largest label over the label count; filtering objects leaves gaps in the numbering


def to_rgb(samples: np.ndarray, white_level: float = 255, is_premultiplied: bool = False) -> Pixels:
    """Convert `[H, W, samples]` grey or RGB integers to 8-bit RGB. Transparent pixels become white."""
    if white_level != 255 or samples.itemsize == 2:
        samples = (samples * np.float32(255 / white_level)).round().clip(0, 255)
    if samples.shape[2] in (2, 4) and samples[..., -1].min() == 255:
        samples = samples[..., :-1]
    elif samples.shape[2] in (2, 4):
        colour = samples[..., :-1]
        alpha = samples[..., -1:] / np.float32(255)
        samples = ((colour if is_premultiplied else colour * alpha) + 255 * (1 - alpha)).round().clip(0, 255)
    if samples.shape[2] == 1:
        samples = samples.repeat(3, axis=2)
    return samples.astype(np.uint8, copy=False)


def convert_resolution_to_mpp(x_resolution: float, y_resolution: float, unit_um: float) -> tuple[float, float] | None:
    """Convert a resolution in pixels per unit to um/px as (y, x). Return None for a printer's resolution."""
    if min(x_resolution, y_resolution) * MAX_RESOLUTION_TAG_MPP > unit_um:
        return unit_um / y_resolution, unit_um / x_resolution
    return None


def convert_array_to_rgb(image: ArrayLike) -> Pixels:
    """Convert an in-memory `image` to uint8 RGB. As in scikit-image, floats range from 0 to 1."""
    values = np.atleast_3d(image)
    is_image = np.ndim(image) in (2, 3) and values.shape[2] in (1, 3, 4) and values.size and values.dtype.kind in "uif"
    max_value = 1 if values.dtype.kind == "f" else 255
    if not (is_image and values.min() >= 0 and values.max() <= max_value):
        raise HistozooError(
            f"An array of {values.dtype} with the shape {np.shape(image)} is not an image. Give [height, width, 3] "
            "RGB, as integers from 0 to 255 or as floats from 0 to 1."
        )
    return to_rgb((values if max_value == 255 else np.rint(values * 255)).astype(np.uint8, copy=False))


def normalize_float_image(raw_image: RawImage) -> RawImage:
    """Return `raw_image` with float32 tiles in which NaN and infinities are 0. Reject a label image."""
    raw_image = replace(
        raw_image, levels=list(map(_make_finite, raw_image.levels)), stored_bits=32, significant_bits=None
    )
    if _is_label_image(raw_image):
        raw_image.close()
        raise HistozooError(
            f"{raw_image.path} is a label image, not a slide. Give the image that it was made from. To use it as a "
            "mask, add _mask to that image's name."
        )
    return raw_image


def _make_finite(level: RawLevel) -> RawLevel:
    def decode(row: int, column: int, z_index: int, channel: int) -> np.ndarray | None:
        if (tile := level.decode(row, column, z_index, channel)) is None:
            return None
        with np.errstate(over="ignore"):
            return np.nan_to_num(tile.astype(np.float32), copy=False, nan=0, posinf=0, neginf=0)

    return replace(level, decode=decode)


def _is_label_image(raw_image: RawImage) -> bool:
    """Detect Fiji's 32-bit label images: constant regions numbered from 1, on a background of 0."""
    level = raw_image.levels[0]
    if (
        raw_image.is_colour
        or len(raw_image.channel_names) > 1
        or raw_image.z_count > 1
        or math.prod(level.size) > MAX_LABEL_SEARCH_PIXELS
    ):
        return False
    labels = set[float]()
    foreground_count = 0
    constant_count = 0
    for row, column in np.ndindex(level.grid_shape):
        try:
            tile = raw_image.read_tile(level, row, column, [0], [0])
        except TileDecodeError:  # reported later, when the run reads the tile
            return False
        if tile is None:
            continue
        if tile.min() < 0 or (tile % 1).any():
            return False
        labels.update(np.unique(tile).tolist())
        is_foreground = tile[:, 1:] > 0
        foreground_count += int(is_foreground.sum())
        constant_count += int((is_foreground & (tile[:, 1:] == tile[:, :-1])).sum())
    is_numbered = 0 in labels and max(labels) <= MAX_LABEL_RANGE_RATIO * len(labels)
    return is_numbered and constant_count > MIN_CONSTANT_FRACTION * foreground_count
