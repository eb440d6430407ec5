"""PNG, JPEG and other single-resolution images, read with Pillow.

EXIF rotation is not applied, since QuPath, Fiji, napari and Cellpose also store annotations in unrotated coordinates.
"""

import re
import threading
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from histozoo.slides.formats.jpeg import decode_strictly
from histozoo.slides.formats.pixels import convert_resolution_to_mpp, to_rgb
from histozoo.slides.raw_image import RawImage, RawLevel
from histozoo.utils.errors import HistozooError

PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "JPEG2000")
SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|BM|RIFF....WEBP|....jP  |\xffO\xffQ", re.DOTALL)
_LIMIT_LOCK = threading.Lock()


def _read_header(file: BinaryIO) -> Image.Image:
    """Open `file` without Pillow's process-wide size limit, which stitched photos exceed. histozoo has its own."""
    with _LIMIT_LOCK:
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            return Image.open(file, formats=PILLOW_FORMATS)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def open_photo(path: Path) -> RawImage:
    with path.open("rb") as file:
        image = _read_header(file)
        size = (image.height, image.width)
        is_16_bit = image.mode.startswith("I;16")
        is_rgb = image.mode == "RGB"
        profile = image.info.get("icc_profile")
        is_jpeg = image.format in ("JPEG", "MPO")
        dpi_x, dpi_y = image.info.get("dpi", (0, 0))
        mpp = convert_resolution_to_mpp(float(dpi_x), float(dpi_y), unit_um=25400)

    def decode(*_: int) -> np.ndarray:
        try:
            if is_jpeg:
                pixels = decode_strictly(path.read_bytes(), should_return_pixels=is_rgb)
                if pixels is not None:
                    return pixels
            with path.open("rb") as file:
                image = _read_header(file)
                if is_16_bit:
                    return np.asarray(image)[..., None]
                mode = "RGBA" if image.has_transparency_data else "RGB"
                return to_rgb(np.asarray(image if image.mode == mode else image.convert(mode)))
        except (OSError, SyntaxError, ValueError) as error:
            raise HistozooError(f"{path} is truncated or damaged ({error}). Copy the file again.") from None

    return RawImage(
        path=path,
        levels=[RawLevel(size, size, decode)],
        stored_bits=16 if is_16_bit else 8,
        is_colour=not is_16_bit,
        mpp=mpp,
        mpp_source="resolution tag",
        icc_profile=profile,
    )
