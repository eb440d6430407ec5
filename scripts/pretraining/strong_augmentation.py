"""Data augmentation that converts H&E to other stains."""

import numpy as np
from histozoo.builtin.detectors.unet.fine_tuning.augmentation import render_density
from histozoo.builtin.detectors.unet.fine_tuning.targets import apply_gaussian_blur
from histozoo.builtin.detectors.unet.labels import Labels, Maps
from histozoo.slides.colour.stain_augmentation import (
    DENSITY_BY_LEVEL,
    EOSIN,
    HAEMATOXYLIN,
    UNMIXING_MATRIX,
    sample_mixing_matrix,
)
from histozoo.slides.slide import Pixels
from numpy.random import Generator
from numpy.typing import NDArray

from pretraining.textures import add_chromatin, generate_cytoplasm_stain, generate_debris

# Optical densities in red, green and blue.
DAB = np.array([0.37, 0.57, 0.73])
BLUE, VIOLET, GREY, RED = np.array([[0.74, 0.60, 0.30], [0.52, 0.80, 0.28], [0.58, 0.58, 0.58], [0.1, 0.85, 0.5]])


def augment_strongly(pixels: Pixels, labels: Labels, rng: Generator) -> Pixels:
    """Return an augmented copy of the H&E `pixels`, whose cells are given by the label image `labels`."""
    density = DENSITY_BY_LEVEL[pixels]
    stain_draw = rng.random()
    if stain_draw < 0.42 or rng.random() < 0.75:
        density = _stretch_contrast(density, rng)
    if rng.random() < 0.5:
        density = add_chromatin(density, labels, rng)
    if stain_draw < 0.3:
        density = _simulate_dab(density, labels, rng)
    elif stain_draw < 0.42:
        density = _simulate_nissl(density, rng)
    else:
        density = density @ sample_mixing_matrix(rng, 1.0)
        if rng.random() < 0.4:
            density += (
                separate_stains(density)[1][..., None] * sample_stain_vector(rng, EOSIN, RED) * rng.uniform(-0.6, 1.5)
            )
    if rng.random() < 0.25:
        density += generate_debris(labels, rng)[..., None] * sample_stain_vector(rng, GREY, DAB)
    return render_density(density, rng, 1.0)


def _stretch_contrast(density: Maps, rng: Generator) -> Maps:
    """Stretch the contrast: most training images are dim, but scans have a white background and dark nuclei."""
    sorted_densities = np.sort(density[::3, ::3].reshape(-1, 3), axis=0)
    min_density = sorted_densities[len(sorted_densities) // 100]
    max_density = sorted_densities[-1 - len(sorted_densities) // 100]
    background_density = (min_density.min() + rng.random() * (min_density - min_density.min())) * rng.uniform(0.7, 1)
    gain = np.clip(rng.uniform(0.7, 1.6) / max(float((max_density - background_density).mean()), 0.01), 0.7, 2.2)
    return (density - background_density) * np.float32(gain)


def _simulate_dab(density: Maps, labels: Labels, rng: Generator) -> Maps:
    """Simulate DAB staining of some nuclei, or of the cytoplasm around them, on a weak counterstain."""
    haematoxylin, eosin = separate_stains(density)
    label_count = int(labels.max()) + 1
    strengths = (rng.random(label_count) < rng.random()) * rng.uniform(0.3, rng.uniform(1.5, 4), label_count)
    strengths[0] = 0
    nuclear_dab = apply_gaussian_blur(strengths[labels], rng.uniform(0.8, 1.5))
    cytoplasmic_dab = generate_cytoplasm_stain(labels, rng) * (eosin + haematoxylin + 0.1) if rng.random() < 0.3 else 0
    if np.any(cytoplasmic_dab) and rng.random() < 0.7:
        nuclear_dab[:] = 0
    background_vector = sample_stain_vector(rng, GREY, DAB if rng.random() < 0.5 else BLUE) * rng.uniform(0, 0.4)
    concentrations = np.stack(
        [
            haematoxylin * (1 - 0.5 * nuclear_dab.clip(0, 1)),
            eosin,
            nuclear_dab * (haematoxylin + 0.1) + cytoplasmic_dab,
        ],
        axis=-1,
    )
    counterstain_vector = sample_stain_vector(rng, BLUE, HAEMATOXYLIN) * rng.uniform(0.15, 1)
    return concentrations @ np.array(
        [counterstain_vector, background_vector, sample_stain_vector(rng, DAB, DAB**1.5 * 1.25)], np.float32
    )


def _simulate_nissl(density: Maps, rng: Generator) -> Maps:
    """Simulate a single dye for all structures, so that hue carries no information."""
    haematoxylin, eosin = separate_stains(density)
    stain_vector = (
        sample_stain_vector(rng, BLUE, VIOLET) if rng.random() < 0.8 else sample_stain_vector(rng, GREY, VIOLET)
    )
    return (haematoxylin + rng.uniform(0, 0.5) * eosin)[..., None] * stain_vector.astype(np.float32)


def separate_stains(density: Maps) -> tuple[Maps, Maps]:
    """Return the haematoxylin and eosin concentrations by colour deconvolution."""
    concentrations = np.maximum(density @ UNMIXING_MATRIX.astype(np.float32), 0)
    return concentrations[..., 0], concentrations[..., 1]


def sample_stain_vector(rng: Generator, start: NDArray[np.float64], end: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a random interpolation between the stain vectors `start` and `end`, plus noise."""
    return start + rng.random() * (end - start) + rng.normal(0, 0.03, 3)
