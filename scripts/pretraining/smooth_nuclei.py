"""Synthetic nuclei without texture, as in a saturated stain, a smoothed scan or a rendered fluorescence image."""

import numpy as np
from histozoo.builtin.detectors.unet.fine_tuning.targets import apply_gaussian_blur
from histozoo.builtin.detectors.unet.labels import Labels
from histozoo.slides.colour.stain_augmentation import EOSIN, HAEMATOXYLIN
from histozoo.slides.slide import Pixels
from numpy.random import Generator
from scipy import ndimage

from pretraining.artefacts import sample_discs
from pretraining.stains import PALE_BLUE, render_density
from pretraining.strong_augmentation import BLUE, DAB, VIOLET, sample_stain_vector
from pretraining.textures import generate_noise

YELLOW_BROWN = np.array([0.24, 0.55, 0.82])  # optical densities in red, green and blue


def simulate_smooth_nuclei(size_px: int, rng: Generator) -> tuple[Pixels, Labels]:
    """Return the pixels and the label image of uniformly blue or brown discs on a plain background."""
    disc_count = int(np.exp(rng.uniform(0, 4)))
    radii_px = (rng.uniform(4.5, 12) * rng.lognormal(0, 0.2, disc_count)).clip(3.5, 17)
    mask, _ = sample_discs(np.zeros((size_px, size_px), np.uint16), radii_px, max(rng.uniform(-0.1, 0.2), 0), rng)
    labels, cell_count = ndimage.label(mask, output=np.uint16)
    counterstain = sample_stain_vector(rng, HAEMATOXYLIN, (BLUE, VIOLET, PALE_BLUE)[rng.integers(3)])
    dab = sample_stain_vector(rng, DAB, YELLOW_BROWN)
    is_positive = rng.random(cell_count + 1) < rng.uniform(-0.2, 1.4)
    stain_weights = np.c_[~is_positive | (rng.random(cell_count + 1) < 0.3), is_positive]
    concentrations = stain_weights * np.exp(rng.uniform(np.log(0.3), np.log(3.5), stain_weights.shape))
    concentrations[0] = 0
    density = (concentrations @ np.array([counterstain, dab]).clip(0))[labels]
    if rng.random() < 0.4:
        density *= 1 + rng.uniform(0, 0.12) * generate_noise(labels, rng.uniform(2, 8), rng)[..., None]
    sigma_px = rng.uniform(0.3, 1.2)
    transmittance = np.dstack([apply_gaussian_blur(np.exp(-density[..., channel]), sigma_px) for channel in range(3)])
    background_density = (EOSIN, counterstain, dab)[rng.integers(3)] * max(rng.uniform(-0.3, 0.3), 0)
    return render_density(background_density - np.log(transmittance), rng), labels
