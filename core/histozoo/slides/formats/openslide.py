"""MRXS, DICOM, Philips, Ventana, Leica and the other formats that OpenSlide reads."""

import math
import queue
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from histozoo.slides.formats.pixels import to_rgb
from histozoo.slides.formats.validation import raise_unsupported_contents
from histozoo.slides.slide import Level, Magnification, Pixels, Slide, TileDecodeError
from histozoo.utils.errors import HistozooError

if TYPE_CHECKING:
    from openslide import OpenSlide

TILE_SIZE = 512
MAX_SINGLE_TILE_LEVEL_SIZE = 4096
MARGIN_PX = 6  # the distance over which the effect of OpenSlide's blending decays to zero


def detect_vendor(path: Path) -> str | None:
    import openslide

    return openslide.OpenSlide.detect_format(path)


def open_mrxs(path: Path) -> Slide:
    if not detect_vendor(path):
        raise HistozooError(
            f"{path} is only a preview. It needs the extension .mrxs in lower case, and next to it the directory "
            f"{path.stem} with Slidedat.ini and the slide's data."
        )
    return open_with_openslide(path)


def open_with_openslide(path: Path) -> Slide:
    """Open the slide at `path`. As in QuPath, the slide is the scanned area, with the origin at its top left."""
    import openslide

    try:
        first_handle = openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        raise HistozooError(
            f"OpenSlide cannot open {path} ({error}). Check that it is a brightfield scan and that all its files "
            "were copied, or export it as OME-TIFF."
        ) from None
    properties = dict(first_handle.properties)
    vendor = properties["openslide.vendor"]
    if "FLUORESCENCE" in properties.get("mirax.GENERAL.SLIDE_TYPE", ""):
        raise_unsupported_contents(path, "a fluorescence scan")
    bounds = [properties.get(f"openslide.bounds-{name}") for name in ("x", "y", "width", "height")]
    has_bounds = None not in bounds
    if has_bounds:
        left, top, width, height = (int(str(bound)) for bound in bounds)
    else:
        left, top = 0, 0
        width, height = first_handle.dimensions
    # One damaged tile invalidates a handle permanently, so each read takes its own handle from a pool.
    handles: queue.SimpleQueue[OpenSlide] = queue.SimpleQueue()
    handles.put(first_handle)

    def read_region(corner: tuple[int, int], level_index: int, extent: tuple[int, int]) -> np.ndarray:
        try:
            handle = handles.get_nowait()
        except queue.Empty:
            handle = openslide.OpenSlide(path)
        pixels = np.asarray(handle.read_region(corner, level_index, extent))
        handles.put(handle)
        return pixels

    def make_level(level_index: int, downsample: float) -> Level:
        if has_bounds:
            level_width = width / downsample
            level_height = height / downsample
        else:
            level_width, level_height = first_handle.level_dimensions[level_index]
        size = max(round(level_height), 1), max(round(level_width), 1)
        # Only a read from the level's origin is certain to be aligned with its pixels.
        tile_length = max(size) if downsample % 1 and max(size) <= MAX_SINGLE_TILE_LEVEL_SIZE else TILE_SIZE

        def decode(row: int, column: int) -> Pixels:
            tile_top = row * tile_length
            tile_left = column * tile_length
            tile_height = min(tile_length, size[0] - tile_top)
            tile_width = min(tile_length, size[1] - tile_left)
            x_span = _ReadSpan.from_level_pixels(int(left / downsample) + tile_left, tile_width, downsample, vendor)
            y_span = _ReadSpan.from_level_pixels(int(top / downsample) + tile_top, tile_height, downsample, vendor)
            try:
                pixels = read_region((x_span.start, y_span.start), level_index, (x_span.length, y_span.length))
            except openslide.OpenSlideError as error:
                raise TileDecodeError.from_position(path, tile_top, tile_left, error) from None
            if not (x_span.shift or y_span.shift):
                return to_rgb(pixels[y_span.crop, x_span.crop])
            alpha = pixels[..., 3:].astype(np.float32)
            rgba = _undo_blending(np.concatenate([pixels[..., :3] * (alpha / 255), alpha], axis=2), y_span.shift)
            rgba = _undo_blending(rgba[y_span.crop].swapaxes(0, 1), x_span.shift)[x_span.crop].swapaxes(0, 1)
            rgba[..., 3][rgba[..., 3] > 253] = 255
            return to_rgb(rgba.round().clip(0, 255), is_premultiplied=True)

        return Level(size, (min(tile_length, size[0]), min(tile_length, size[1])), decode)

    def close() -> None:
        while not handles.empty():
            handles.get().close()

    mpp_y, mpp_x = (float(properties.get(f"openslide.mpp-{axis}", 0)) for axis in "yx")
    mpp = (mpp_y, mpp_x) if mpp_y and mpp_x else None
    levels = [make_level(index, downsample) for index, downsample in enumerate(first_handle.level_downsamples)]
    related_paths = [path.with_suffix("")] if vendor == "mirax" else []
    profile = first_handle.color_profile.tobytes() if first_handle.color_profile else None
    mpp_source = mpp and f"{vendor.capitalize()} header"
    magnification = Magnification.from_scanner(properties.get("openslide.objective-power"))
    return Slide(path, levels, mpp, mpp_source, close, related_paths, profile, (left, top), magnification)


class _ReadSpan(NamedTuple):
    """The range to request from OpenSlide along one axis, in order to read a range of a level's pixels.

    OpenSlide takes an integer full-resolution coordinate and divides it by the level's downsampling factor. If the
    result has a fractional part, it blends each pixel with its neighbour by that fraction, which blurs texture.
    """

    start: int
    length: int
    shift: float
    crop: slice

    @classmethod
    def from_level_pixels(cls, level_start: int, pixel_count: int, downsample: float, vendor: str) -> Self:
        if vendor == "leica" or not (level_start and downsample % 1):  # Leica's reader drops the fraction
            return cls(math.ceil(level_start * downsample), pixel_count, 0, slice(None))
        leading_margin = min(level_start, MARGIN_PX)
        start = round((level_start - leading_margin) * downsample)
        shift = start / downsample - (level_start - leading_margin)
        if abs(shift) <= 1 / 256:
            shift = 0
        crop = slice(leading_margin, leading_margin + pixel_count)
        return cls(start, leading_margin + pixel_count + MARGIN_PX, shift, crop)


def _undo_blending(blended: np.ndarray, shift: float) -> np.ndarray:
    """Solve blended[i] = (1 - shift) rows[i] + shift rows[i + 1] for the rows. A negative shift is towards i - 1."""
    if shift < 0:
        return _undo_blending(blended[::-1], -shift)[::-1]
    rows = np.ascontiguousarray(blended)
    for index in reversed(range(len(rows) - 1 if shift else 0)):
        rows[index] = (rows[index] - shift * rows[index + 1]) / (1 - shift)
    return rows
