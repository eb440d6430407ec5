"""Conversion from an embedded ICC profile to sRGB."""

import io
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from histozoo.slides.slide import Pixels

PROBE_LEVELS = np.arange(0, 256, 51, dtype=np.uint8)


@lru_cache(8)
def make_srgb_converter(profile: bytes) -> Callable[[Pixels], Pixels] | None:
    """Return a function that converts pixels from `profile` to sRGB, or None if it is sRGB up to rounding.

    Raise ValueError if `profile` is not a valid RGB or greyscale profile.
    """
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = "L" if source.profile.xcolor_space == "GRAY" else "RGB"
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError) as error:
        raise ValueError(error) from None

    def convert_pixels(pixels: Pixels) -> Pixels:
        image = Image.fromarray(pixels[..., 0] if mode == "L" else pixels)
        return np.asarray(transform.apply(image))

    probes = np.stack(np.meshgrid(*[PROBE_LEVELS] * 3) if mode == "RGB" else [PROBE_LEVELS] * 3, -1).reshape(1, -1, 3)
    return convert_pixels if np.abs(convert_pixels(probes).astype(int) - probes).max() > 1 else None
