"""Colour deconvolution, after Ruifrok and Johnston (Anal. Quant. Cytol. Histol. 23:291, 2001)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# The optical density of each 8-bit level, capped at 1: darker pixels have no reliable colour.
OPTICAL_DENSITIES = np.minimum(-np.log10(np.arange(256).clip(1) / 255), 1).astype(np.float32)
MIN_STAINED_DENSITY = 0.15


@dataclass(frozen=True)
class StainProfile:
    weights: tuple[float, float, float]
    """The weights of the red, green and blue optical densities, chosen to cancel the other stain of the pair."""
    contrast_range: tuple[float, float]
    """The minimum and maximum expected contrast of cells against the background, in weighted optical density."""
    min_score: float
    diameter_um: float

    def compute_concentration(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        channel_terms = [
            (OPTICAL_DENSITIES * np.float32(weight)).take(pixels[..., channel])
            for channel, weight in enumerate(self.weights)
            if weight
        ]
        return sum(channel_terms[1:], channel_terms[0])


STAIN_PROFILES = {
    "haematoxylin": StainProfile((1, 0, -0.35), (0.25, 1), 0.615, 7),
    "dab": StainProfile((-0.45, 0, 1), (0.2, 1), 0.5, 8),
    # The low maximum contrast keeps dark DAB from suppressing adjacent pale nuclei.
    "both": StainProfile((1, 0, -0.2), (0.1, 0.15), 0.5, 8.5),
    "nissl": StainProfile((1, 0, -0.3), (0.15, 1), 0.48, 9.5),
}


def detect_stain(samples: Sequence[NDArray[np.uint8]]) -> str:
    """Return the key in STAIN_PROFILES that best matches the colours of `samples`.

    Eosin absorbs far more green than red, DAB more blue than red, and a Nissl dye almost no blue.
    """
    densities = [OPTICAL_DENSITIES[sample[::4, ::4]].reshape(-1, 3) for sample in samples]
    pooled_densities = np.concatenate([density - np.quantile(density, 0.02, axis=0) for density in densities])
    red, green, blue = pooled_densities[np.maximum.reduce(list(pooled_densities.T)) > MIN_STAINED_DENSITY].clip(0.01).T
    is_brown = (blue > 1.15 * red) & (blue > green)
    if not len(red):
        return "haematoxylin"
    if is_brown.mean() > 0.5:
        return "both"
    green_ratio, blue_ratio = (np.median((channel / red)[~is_brown]) for channel in (green, blue))
    if is_brown.mean() > 0.01 and green_ratio < 1.2:
        return "both"
    if blue_ratio < 0.35:
        return "nissl"
    return "both" if green_ratio < 1 else "haematoxylin"
