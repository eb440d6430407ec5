"""Simulated distribution shifts between laboratories.

None is implemented as in stain augmentation, since testing on the training transforms would inflate the scores.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter

from histozoo.datasets.augmentation import replace_colours
from histozoo.slides.colour.false_colour import BACKGROUND_DENSITY
from histozoo.slides.colour.stain_augmentation import compress_image
from histozoo.slides.slide import Pixels
from histozoo.utils.geometry import PatchSpec

type Shift = Callable[[Pixels, int], Pixels]
"""Transforms a patch. The second argument, 1 or -1, is the direction of the shifts that have two."""

INTENSITY_SHIFT = 0.3
HUE_SHIFT_DEGREES = 12
WEBP_QUALITY = 50
SCALE_FACTOR = 1.1
PIXEL_VALUES = np.arange(256)


def _round_to_uint8(values: np.ndarray) -> Pixels:
    return np.rint(values).clip(0, 255).astype(np.uint8)


def _fade_stain(pixels: Pixels, _: int) -> Pixels:
    """Blend with white."""
    return _round_to_uint8(PIXEL_VALUES + INTENSITY_SHIFT * (255 - PIXEL_VALUES))[pixels]


def _darken_stain(pixels: Pixels, _: int) -> Pixels:
    """Blend with the transmission of a section that has twice the optical density."""
    return _round_to_uint8(PIXEL_VALUES + INTENSITY_SHIFT * (PIXEL_VALUES**2 / 255 - PIXEL_VALUES))[pixels]


def _rotate_hue(pixels: Pixels, direction: int) -> Pixels:
    """Rotate the colours about the grey axis of RGB space."""
    angle = direction * np.radians(HUE_SHIFT_DEGREES)
    rotation = np.cos(angle) * np.eye(3) + (1 - np.cos(angle)) / 3 + np.sin(angle) * np.cross(np.eye(3), [3**-0.5] * 3)
    return _round_to_uint8(pixels @ rotation.astype(np.float32))


def _blur_patch(pixels: Pixels, _: int) -> Pixels:
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.BoxBlur(1)))


def _compress_patch(pixels: Pixels, _: int) -> Pixels:
    return np.asarray(compress_image(Image.fromarray(pixels), "WEBP", quality=WEBP_QUALITY, method=0))


def _rescale_patch(pixels: Pixels, direction: int) -> Pixels:
    size = np.array(pixels.shape[1::-1])
    margin = int(size.max() * (SCALE_FACTOR - 1)) + 4
    padded = Image.fromarray(np.pad(pixels, ((margin, margin), (margin, margin), (0, 0)), "reflect"))
    centre = margin + size / 2
    half_size = size / 2 * SCALE_FACTOR**direction
    return np.asarray(
        padded.resize(size.tolist(), Image.Resampling.LANCZOS, (*(centre - half_size), *(centre + half_size)))
    )


def _build_exposure_shift(factor: float) -> Shift:
    """Return a shift that multiplies the fluorescence signal of a rendered patch by `factor`."""
    background = 255 * np.exp(-BACKGROUND_DENSITY)
    return lambda pixels, _: _round_to_uint8(background * (pixels / background) ** factor)


UNSHIFTED = "unshifted"
SHIFTS: dict[str, Shift] = {
    UNSHIFTED: lambda pixels, _: pixels,
    "paler": _fade_stain,
    "darker": _darken_stain,
    "hue": _rotate_hue,
    "blurred": _blur_patch,
    "compressed": _compress_patch,
    "scale": _rescale_patch,
}
FLUORESCENCE_SHIFTS: dict[str, Shift] = {
    UNSHIFTED: SHIFTS[UNSHIFTED],
    "dimmer": _build_exposure_shift(1 - INTENSITY_SHIFT),
    "brighter": _build_exposure_shift(1 + INTENSITY_SHIFT),
    "blurred": _blur_patch,
    "scale": _rescale_patch,
}


def get_shifts(spec: PatchSpec) -> dict[str, Shift]:
    return FLUORESCENCE_SHIFTS if spec.fluorescence else SHIFTS


def apply_shift(patch: Pixels, name: str, direction: int, spec: PatchSpec) -> Pixels:
    """Apply the shift `name` to `patch`. Only rescaling changes a cell's mask channel."""
    shift = get_shifts(spec)[name]
    colours = shift(patch[..., :3], direction)
    if spec.channels == 4 and shift is _rescale_patch:
        is_inside = shift(patch[..., [3] * 3], direction)[..., 0] > 127
        patch = np.dstack([colours, is_inside * np.uint8(255)])
    return replace_colours(patch, colours, spec)
