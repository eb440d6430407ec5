"""Estimation of a brightfield image's white point, and white balance. QuPath's WhiteBalance.groovy mirrors this."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histozoo.slides.calibration.morphology import Mask, compute_ramp, resize_mask
from histozoo.slides.slide import Pixels
from histozoo.utils.geometry import RGB

MAX_SAMPLE_SIZE = 512
MIN_REDUCTION = 2  # averaging keeps noise from counting as the brightest background
SEED_QUANTILES = 0.995, 0.999
PLATEAU_WIDTH = 0.05
MEAN_SHIFT_STEPS = 2
CLIPPED_LEVEL = 253
MIN_UNPADDED_FRACTION = 0.1
MAX_UNPADDED_TINT = 0.035
# Each pair is the value at which the confidence in an estimate is 0, and the value at which it is 1.
PLATEAU_FRACTIONS = 0.001, 0.004
GREEN_RATIOS = 0.85, 0.91  # haematoxylin and eosin absorb green, unlike a change in the lamp's colour temperature
CHANNEL_RATIOS = 0.53, 0.58  # of the weakest channel to the strongest
BRIGHTNESSES = 25, 50
GAIN_TOLERANCES = 0.015, 0.03
# Small gaps in tissue are darker and pinker than the background. These ramps measure how well that explains a plateau.
GAP_FRACTIONS = (0.06, 0.03)
MIN_GAP_TRANSMISSIONS = (0.86, 0.9)
MAX_GAP_TRANSMISSIONS = (1.05, 1.03)


class WhitePointEstimate(NamedTuple):
    colour: NDArray[np.float64]
    confidence: float
    """From 0, if no background is visible, to 1."""
    fraction: float
    """The fraction of the pixels that have about this colour."""

    def blend_with_fallback(self, fallback: RGB) -> RGB:
        colour = self.confidence * self.colour + (1 - self.confidence) * np.array(fallback)
        red, green, blue = colour.round(1).tolist()
        return red, green, blue

    def discount_tissue_gaps(self, expected_white_point: RGB) -> WhitePointEstimate:
        """Lower the confidence as far as the colour may be that of small gaps in tissue under the expected light."""
        transmissions = self.colour / expected_white_point
        size_weight = compute_ramp(self.fraction, *GAP_FRACTIONS)
        colour_weight = compute_ramp(transmissions.min(), *MIN_GAP_TRANSMISSIONS)
        colour_weight *= compute_ramp(transmissions.max(), *MAX_GAP_TRANSMISSIONS)
        return self._replace(confidence=self.confidence * (1 - size_weight * colour_weight))


def sample_colours(image: Image.Image, is_valid: Mask | None = None) -> NDArray[np.float32]:
    """Return the `[pixels, 3]` colours of a downsampled copy of `image`, restricted to `is_valid`."""
    reduced_image = image.reduce(max(math.ceil(max(image.size) / MAX_SAMPLE_SIZE), MIN_REDUCTION))
    colours = np.asarray(reduced_image).reshape(-1, 3)
    if is_valid is not None and not is_valid.all():
        colours = colours.compress(resize_mask(is_valid, reduced_image.size).ravel(), axis=0)
    return colours.astype(np.float32)


def estimate_white_point(colours: NDArray[np.float32]) -> WhitePointEstimate:
    """Find the brightest plateau among `[pixels, 3]` `colours`. Scaling a channel scales its estimate equally."""
    channels = np.ascontiguousarray(colours.T)
    white_point, fraction = _find_plateau(channels)
    is_clipped = channels.min(axis=0) >= CLIPPED_LEVEL
    if white_point.min() >= CLIPPED_LEVEL - 1 and not is_clipped.all():
        # Scanners pad a grey background with pure white.
        grey, grey_fraction = _find_plateau(channels.compress(~is_clipped, axis=1))
        if grey_fraction >= MIN_UNPADDED_FRACTION and np.ptp(grey) <= MAX_UNPADDED_TINT * grey.max():
            white_point = grey
    red, green, blue = white_point.tolist()
    confidence = (
        compute_ramp(fraction, *PLATEAU_FRACTIONS)
        * compute_ramp(green / (red**0.6 * blue**0.4), *GREEN_RATIOS)
        * compute_ramp(white_point.min() / white_point.max(), *CHANNEL_RATIOS)
        * compute_ramp(white_point.max(), *BRIGHTNESSES)
    )
    return WhitePointEstimate(white_point, confidence, fraction)


def _find_plateau(channels: NDArray[np.float32]) -> tuple[NDArray[np.float64], float]:
    """Run mean shift from the brightest colours. Return the mode, and the fraction of the pixels near it."""
    brightness = channels[0] * channels[1] * channels[2]
    ranks = [int(quantile * (len(brightness) - 1)) for quantile in SEED_QUANTILES]
    low, high = np.sort(brightness)[ranks]
    white_point = (
        channels.compress((brightness >= low) & (brightness <= high), axis=1).mean(axis=1, dtype=float).clip(1)
    )
    fraction = 0.0
    candidates = channels.compress(brightness >= low * (1 - PLATEAU_WIDTH) ** (3 * MEAN_SHIFT_STEPS), axis=1)
    for _ in range(MEAN_SHIFT_STEPS):
        distances = np.abs(candidates / white_point[:, None].astype(np.float32) - 1).max(axis=0)
        weights = np.maximum(1 - (distances / PLATEAU_WIDTH) ** 2, 0)
        if total := weights.sum(dtype=float):
            white_point = (candidates * weights).sum(axis=1, dtype=float) / total
            fraction = total / len(brightness)
    return white_point, fraction


def compute_gains(white_point: RGB, target: RGB) -> NDArray[np.float64]:
    """Return the factor for each channel that maps `white_point` to `target`."""
    return np.divide(target, white_point)


def compute_model_gains(white_point: RGB, model_white_point: RGB) -> NDArray[np.float64]:
    """Return the gains for a model. They fade to 1 within the estimate's error, so its own scanner is unchanged."""
    gains = compute_gains(white_point, model_white_point)
    return 1 + (gains - 1) * compute_ramp(np.abs(gains - 1).max(), *GAIN_TOLERANCES)


def apply_gains(pixels: Pixels, gains: NDArray[np.float64]) -> Pixels:
    if (gains == 1).all():
        return pixels
    # Multiplying entire rows is many times faster than broadcasting over three channels.
    rows = pixels.reshape(len(pixels), pixels.shape[1] * 3) * np.tile(gains.astype(np.float32), pixels.shape[1])
    rows += 0.5
    return np.minimum(rows, 255, out=rows).astype(np.uint8).reshape(pixels.shape)
