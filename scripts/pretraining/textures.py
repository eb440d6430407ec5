"""Synthetic textures in and around cells, which real sections have and the training images lack."""

import numpy as np
from histozoo.builtin.detectors.unet.fine_tuning.targets import apply_gaussian_blur
from histozoo.builtin.detectors.unet.labels import Labels, Maps
from numpy.random import Generator
from PIL import Image
from scipy import ndimage


def add_chromatin(density: Maps, labels: Labels, rng: Generator) -> Maps:
    """Give nuclei a dark rim and a pale interior with chromatin grains and nucleoli, as in a sharp scan."""
    interior = (labels > 0) & (ndimage.maximum_filter(labels, 3) == ndimage.minimum_filter(labels, 3))
    interior_weight = (2 * apply_gaussian_blur(interior, rng.uniform(0.7, 1.5)) - 1).clip(0)
    pallor = (rng.uniform(-0.3, 1) + rng.normal(0, 0.3, int(labels.max()) + 1)).clip(0, 1).astype(np.float32)
    grains = generate_noise(labels, rng.uniform(1.5, 4), rng) * rng.uniform(0.05, 0.3)
    nucleoli = (generate_noise(labels, rng.uniform(3, 7), rng) - 1.2).clip(0, 0.5) * rng.uniform(0, 2)
    fibres = generate_noise(labels, rng.uniform(1.5, 3), rng) * rng.uniform(0, 0.07)
    background_density = np.median(density[::4, ::4], axis=(0, 1)) * rng.uniform(0.4, 1)
    bleaching = interior_weight * pallor[labels] * rng.uniform(0.4, 1) * (1 - 2 * nucleoli).clip(0)
    bleached_density = density - bleaching[..., None] * (density - background_density).clip(0)
    return bleached_density * (1 + interior_weight * (grains + pallor[labels] * nucleoli) + fibres).clip(0.1)[..., None]


def generate_cytoplasm_stain(labels: Labels, rng: Generator) -> Maps:
    """Return the concentration of a stain that covers random regions of tissue except the nuclei."""
    stained_regions = (generate_noise(labels, rng.uniform(25, 80), rng) + rng.uniform(-0.3, 1.5)).clip(0, 1)
    mottle = (1 + rng.uniform(0.1, 0.5) * generate_noise(labels, rng.uniform(2, 10), rng)).clip(0)
    return (
        stained_regions
        * mottle
        * (1 - apply_gaussian_blur(labels > 0, 1) * rng.uniform(0.8, 1))
        * rng.uniform(0.4, 2.5)
    )


def generate_debris(labels: Labels, rng: Generator) -> Maps:
    """Return the optical density of pigment, ink or precipitate between the cells, as specks that form clusters."""
    clusters = generate_noise(labels, rng.uniform(15, 50), rng) * rng.uniform(0.3, 1.2)
    specks = generate_noise(labels, rng.uniform(2, 4), rng) + clusters - rng.uniform(1.5, 3)
    return specks.clip(0, 1) * (1 - apply_gaussian_blur(labels > 0, 1)) * rng.uniform(0.5, 4)


def generate_noise(template: Labels, grain_size_px: float, rng: Generator) -> Maps:
    """Return smooth noise in the shape of `template`, with a standard deviation of about 1."""
    coarse_noise = rng.standard_normal([int(size / grain_size_px) + 2 for size in template.shape], np.float32)
    return np.asarray(Image.fromarray(coarse_noise).resize(template.shape[::-1], Image.Resampling.BICUBIC))
