"""Detection of haematoxylin and DAB (H-DAB) staining in a brightfield image."""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from histozoo.slides.calibration_record import Hue
from histozoo.slides.colour.stain_vectors import DEFAULT_STAIN_VECTORS

# Pixels with an optical density outside this range have no reliable colour.
MIN_DENSITY = 0.08
MAX_DENSITY = 0.7
MIN_POSITIVE_DAB = 0.2
MIN_POSITIVE_FRACTION = 0.002
HIGH_POSITIVE_FRACTION = 0.05
# Stain components of a pixel's optical density, normalised to unit length.
MAX_EOSIN = 0.12
MAX_EOSIN_WITH_DAB = 0.3
MIN_BROWN_DAB = 0.6
MIN_BROWN_HAEMATOXYLIN = -0.12  # yellow, as in Sirius red's picric acid, lies beyond DAB
# Fractions of the stained pixels. Real H&E that passes `is_h_dab` was under 2% brown, and H-DAB under 11% pink.
MIN_BROWN_FRACTION = 0.04
MAX_PINK_FRACTION_WITH_BROWN = 0.2
MIN_PINK_FRACTION = 0.5
MIN_STAINED_PIXELS = 200


def find_hue(colours: NDArray[np.float32], white_level: float) -> Hue | None:
    """Return "brown" if `colours` are clearly H-DAB, "pink" if clearly pink or purple like H&E, or else None.

    `is_h_dab` alone would give false warnings, since it also accepts some H&E with almost no eosin.
    """
    brown_fraction, pink_fraction = _measure_hues(colours, white_level)
    has_brown = brown_fraction > MIN_BROWN_FRACTION
    if _matches_h_dab(colours, white_level, brown_fraction, pink_fraction):
        return "brown" if has_brown and pink_fraction < MAX_PINK_FRACTION_WITH_BROWN else None
    return "pink" if pink_fraction > MIN_PINK_FRACTION and not has_brown else None


def _measure_hues(colours: NDArray[np.float32], white_level: float) -> tuple[float, float]:
    """Return the brown and the pink fraction of the stained pixels. Both are 0 if too few are stained."""
    densities = _compute_stained_densities(colours, white_level, max_density=1)
    if len(densities) < MIN_STAINED_PIXELS:
        return 0, 0
    red, green, blue = densities.T
    is_brown = (blue > green) & (green > red) & (blue > 1.3 * red) & (blue > 0.25)
    return float(is_brown.mean()), float(np.mean(green > 1.15 * np.maximum(red, blue)))


def _compute_stained_densities(colours: NDArray[np.float32], white_level: float, max_density: float) -> np.ndarray:
    densities: np.ndarray = -np.log10(colours[:: len(colours) // 30_000 + 1].clip(1) / white_level)
    mean_densities = reduce(np.add, densities.T) / 3  # many times faster than a mean over the short axis
    return densities.compress((mean_densities > MIN_DENSITY) & (mean_densities < max_density), axis=0)


def is_h_dab(colours: NDArray[np.float32], white_level: float) -> bool:
    """Return whether `[pixels, 3]` `colours`, balanced to `white_level`, are H-DAB. Haematoxylin alone counts too."""
    return _matches_h_dab(colours, white_level, *_measure_hues(colours, white_level))


def _matches_h_dab(
    colours: NDArray[np.float32], white_level: float, brown_hue_fraction: float, pink_fraction: float
) -> bool:
    densities = _compute_stained_densities(colours, white_level, MAX_DENSITY)
    if not len(densities):
        return True
    if pink_fraction > MIN_PINK_FRACTION and brown_hue_fraction < MIN_BROWN_FRACTION:  # H&E with pale eosin
        return False
    concentrations = densities @ np.linalg.inv(DEFAULT_STAIN_VECTORS)
    haematoxylin, eosin, dab = (concentrations / np.linalg.norm(densities, axis=1, keepdims=True)).T
    is_dab_dominant = dab > MIN_BROWN_DAB
    if is_dab_dominant.mean() > 0.5 and np.median(haematoxylin[is_dab_dominant]) < MIN_BROWN_HAEMATOXYLIN:
        return False
    is_positive = concentrations[:, 2] > MIN_POSITIVE_DAB
    # DAB absorbs more blue than green. Dense eosin and haematoxylin, which also unmix as DAB, do not.
    brown_fraction = (is_positive & (densities[:, 2] > densities[:, 1])).sum() / max(is_positive.sum(), 1)
    if is_positive.mean() > HIGH_POSITIVE_FRACTION and brown_fraction < 0.25:
        return False
    # With some scanners, haematoxylin unmixes with a small eosin component.
    has_brown = is_positive.mean() > MIN_POSITIVE_FRACTION and brown_fraction > 0.5
    return bool(np.percentile(eosin, 75) <= (MAX_EOSIN_WITH_DAB if has_brown else MAX_EOSIN))
