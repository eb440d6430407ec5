"""Opening a slide with the reader for its format."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from histozoo.slides.calibration.image import CalibratedSlide, calibrate_slide
from histozoo.slides.channel_sets.detection import open_channel_set
from histozoo.slides.formats.pixels import convert_array_to_rgb
from histozoo.slides.formats.registry import open_file
from histozoo.slides.raw_image import RawImage
from histozoo.slides.read_options import Channels, Plane, ReadOptions
from histozoo.slides.rendering import render_slide
from histozoo.slides.scenes import parse_channel_set
from histozoo.slides.slide import Level, Pixels, Slide
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import StrPath
from histozoo.utils.geometry import IccPolicy
from histozoo.utils.limits import check_mpp
from histozoo.utils.memory_paths import MemoryPath, to_path

MAX_IMAGE_SIZE_PX = 1_000_000
MAX_TILE_PIXELS = 10**9  # a stored tile can only be decoded as a unit

logger = logging.getLogger(__name__)


def open_slide(
    path: StrPath | ArrayLike,
    mpp: float | None = None,
    *,
    icc_profile: IccPolicy = "srgb",
    channels: Channels | None = None,
    plane: Plane | None = None,
    bits: int | None = None,
    modality: str | None = None,
) -> Slide:
    """Open a slide or a single-resolution image. Its pixels are decoded as they are read.

    Parameters
    ----------
    path : path or array
        The file, one of its scenes as `brain.czi#2`, or `[height, width, 3]` pixels.
    mpp : float
        The pixel size in um/px. It overrides the file's metadata.
    icc_profile : str
        "srgb" converts the colours of a file with an embedded ICC profile, and "ignored" does not. A model's card
        states which it needs.
    channels : str or list
        Up to three fluorescence channels, by name or by number from 1.
    plane : int or str
        The z-plane of a stack, counted from 1, or "max" for the maximum projection.
    bits : int
        The bit depth: how many of a 16-bit file's bits are used.
    modality : str
        "brightfield" or "fluorescence", for a file whose metadata does not state the modality.

    Returns
    -------
    Slide
        With `size`, `mpp` and `levels`. Close it, or use it in a `with` block. For fluorescence, `levels` render each
        channel as a stain, as models receive it, and `glow` has the channels' `names` and stored `values`.

    Examples
    --------
    >>> with histozoo.open_slide("slide.tif") as slide:
    ...     slide.levels[0].read(top=0, left=0, height=100, width=200).shape
    (100, 200, 3)
    """
    options = ReadOptions.parse(channels, plane, bits, modality)
    return open_calibrated_slide(path, mpp, replace(options, icc_profile=icc_profile))


def open_calibrated_slide(path: StrPath | ArrayLike, mpp: float | None, options: ReadOptions) -> CalibratedSlide:
    return calibrate_slide(_open_uncalibrated_slide(path, mpp, options), options)


def _open_uncalibrated_slide(path: StrPath | ArrayLike, mpp: float | None, options: ReadOptions) -> Slide:
    check_mpp(mpp)
    if not isinstance(path, str | os.PathLike):
        return replace(
            render_slide(RawImage.from_slide(Slide.from_pixels(convert_array_to_rgb(path))), options),
            metadata_mpp=(mpp, mpp) if mpp else None,
        )
    raw_image = _open_raw_image(to_path(path))
    try:
        _check_size(raw_image)
        slide = render_slide(raw_image, options)
    except BaseException:
        raw_image.close()
        raise
    if mpp is not None:
        slide.metadata_mpp = (mpp, mpp)
        slide.mpp_source = "user"
        slide.magnification = None
    if slide.icc_profile and options.icc_profile == "srgb":
        _convert_to_srgb(slide, slide.icc_profile)
    return slide


def read_slide_metadata(path: Path) -> Slide:
    """Return a slide with the image's size, pixel size and origin but no pixels, so it needs no plane or channels."""
    raw_image = _open_raw_image(path)
    raw_image.close()
    level = Level(raw_image.levels[0].size, raw_image.levels[0].tile_size, lambda *_: np.empty((0, 0, 3), np.uint8))
    return Slide(
        path,
        [level],
        raw_image.mpp,
        raw_image.mpp_source,
        related_paths=raw_image.related_paths,
        origin=raw_image.origin,
        magnification=raw_image.magnification,
    )


def _open_raw_image(path: Path) -> RawImage:
    if isinstance(path, MemoryPath):
        return RawImage.from_slide(Slide.from_pixels(path.value, path))
    channel_set = parse_channel_set(path)
    return open_channel_set(path, channel_set) if channel_set else open_file(path)


def _convert_to_srgb(slide: Slide, profile: bytes) -> None:
    from histozoo.slides.colour.icc_profiles import make_srgb_converter

    def convert_level(level: Level, convert: Callable[[Pixels], Pixels]) -> Level:
        return Level(level.size, level.tile_size, lambda row, column: convert(level.decode(row, column)))

    try:
        if convert := make_srgb_converter(profile):
            slide.levels = [convert_level(level, convert) for level in slide.levels]
    except ValueError as error:
        logger.warning("%s has a colour profile that cannot be used (%s), and is taken as sRGB.", slide.path, error)


def _check_size(raw_image: RawImage) -> None:
    size_px = max(raw_image.levels[0].size)
    if size_px > MAX_IMAGE_SIZE_PX:
        raise HistozooError(f"{raw_image.path} is {size_px:,} px long, over the limit of {MAX_IMAGE_SIZE_PX:,}.")
    tile_pixels = max(math.prod(level.tile_size) for level in raw_image.levels)
    if tile_pixels > MAX_TILE_PIXELS:
        raise HistozooError(
            f"{raw_image.path} stores {tile_pixels:,} pixels in one tile or strip, over the limit of "
            f"{MAX_TILE_PIXELS:,}. Save it as a tiled TIFF."
        )
