"""Simulate stains that the annotated datasets lack."""

import numpy as np
from histozoo.builtin.detectors.unet.fine_tuning.augmentation import simulate_scanner
from histozoo.builtin.detectors.unet.fine_tuning.targets import apply_gaussian_blur
from histozoo.builtin.detectors.unet.labels import Labels, Maps
from histozoo.slides.colour.stain_augmentation import DENSITY_BY_LEVEL, HAEMATOXYLIN
from histozoo.slides.slide import Pixels
from numpy.random import Generator

from pretraining.strong_augmentation import BLUE, DAB, GREY, VIOLET, sample_stain_vector, separate_stains
from pretraining.textures import generate_noise

# Optical densities in red, green and blue.
PALE_BLUE = np.array([0.85, 0.5, 0.15])
RED_BROWN = np.array([0.3, 0.6, 0.85])
CRESYL_VIOLET = np.array([0.65, 0.72, 0.05])
PICRIC_YELLOW = np.array([0.12, 0.3, 0.95])
SIRIUS_RED = np.array([0.1, 0.75, 0.65])
HAEMATOXYLIN_DAB = np.array([BLUE, DAB, np.cross(BLUE, DAB)])


def render_density(density: Maps, rng: Generator) -> Pixels:
    """Convert `[H, W, 3]` optical densities to pixels, with a random white point and scanner artefacts."""
    white_point = rng.uniform(228, 256) + rng.normal(0, 2.5, 3)
    return simulate_scanner(np.exp(-density.astype(np.float32)) * white_point.astype(np.float32), rng, 0.8)


def simulate_pale_counterstain(pixels: Pixels, labels: Labels, rng: Generator) -> Pixels:
    """Convert H&E to nuclear DAB, from faint and granular to black, beside very pale blue nuclei."""
    nuclei, tissue = _separate_nuclei(pixels, labels, rng)
    label_count = int(labels.max()) + 1
    is_positive = rng.random(label_count) < rng.uniform(0, 0.9)
    strengths = is_positive * np.exp(rng.normal(rng.uniform(-0.3, 1.3), 0.9, label_count)).clip(0.2, 7)
    strengths[0] = 0
    granularity = rng.uniform(0.1, 0.7, label_count)[labels]
    texture = np.exp(granularity * generate_noise(labels, rng.uniform(2, 6), rng)) * (0.4 + 0.6 * nuclei.clip(0, 1.5))
    # Blurring the transmittance keeps black nuclei from growing.
    dab = -np.log(apply_gaussian_blur(np.exp(-0.5 * strengths[labels] * texture), rng.uniform(0.5, 1.1)) + 1e-4) * 2
    counterstain_strength = np.exp(rng.uniform(np.log(0.13), np.log(0.8)))
    density = (counterstain_strength * nuclei)[..., None] * sample_stain_vector(rng, PALE_BLUE, BLUE)
    density += dab[..., None] * sample_stain_vector(rng, DAB, RED_BROWN)
    tissue_vector = sample_stain_vector(rng, GREY, DAB if rng.random() < 0.6 else BLUE)
    density += tissue[..., None] * tissue_vector * rng.uniform(0.03, 0.25) * np.sqrt(counterstain_strength)
    return render_density(density, rng)


def simulate_special_stain(pixels: Pixels, labels: Labels, rng: Generator) -> Pixels:
    """Convert H&E to grey or blue nuclei in tissue of any colour, as in Sirius red, trichrome or PAS."""
    nuclei, tissue = _separate_nuclei(pixels, labels, rng)
    tissue_vector = sample_stain_vector(rng, PICRIC_YELLOW, SIRIUS_RED if rng.random() < 0.3 else PICRIC_YELLOW)
    if rng.random() < 0.5:
        tissue_vector = rng.dirichlet(np.ones(3)) * 1.5
    density = tissue[..., None] * tissue_vector * rng.uniform(0.3, 1.2)
    density += nuclei[..., None] * sample_stain_vector(rng, GREY, HAEMATOXYLIN) * rng.uniform(0.4, 1.3)
    fibre_vector = SIRIUS_RED if rng.random() < 0.6 else PALE_BLUE
    density += (tissue - rng.uniform(0.7, 1.2)).clip(0)[..., None] * fibre_vector * rng.uniform(0, 2)
    return render_density(density, rng)


def rebalance_dab(pixels: Pixels, rng: Generator) -> Pixels:
    """Weaken the counterstain of a real DAB image, and vary the strength of its DAB."""
    stain_vectors = np.array(
        [sample_stain_vector(rng, PALE_BLUE, BLUE), sample_stain_vector(rng, DAB, RED_BROWN), HAEMATOXYLIN_DAB[2]]
    )
    density = DENSITY_BY_LEVEL[pixels]
    density = (density - np.percentile(density[::4, ::4], 2)).clip(0)
    gains = np.array([rng.uniform(0.35, 1.1), rng.uniform(0.7, 1.6), 0.5])
    density = density @ np.linalg.inv(HAEMATOXYLIN_DAB) * gains @ stain_vectors
    return render_density(density.clip(0) ** rng.uniform(1, 1.3), rng)


def sample_nissl_vector(rng: Generator) -> Maps:
    return sample_stain_vector(rng, CRESYL_VIOLET, (BLUE, VIOLET, PALE_BLUE)[rng.integers(3)])


def _separate_nuclei(pixels: Pixels, labels: Labels, rng: Generator) -> tuple[Maps, Maps]:
    """Return the concentrations of the nuclear stain and of the tissue, each scaled to a typical value of 1."""
    density = DENSITY_BY_LEVEL[pixels]
    haematoxylin, _ = separate_stains(density)
    nuclear_mask = labels > 0
    baseline = np.percentile(haematoxylin[::3, ::3], rng.uniform(3, 40))
    nuclear_level = haematoxylin[nuclear_mask].mean() if nuclear_mask.any() else haematoxylin.max()
    nuclei = ((haematoxylin - baseline) / max(nuclear_level - baseline, 0.15)).clip(0, 2.5)
    # Haematoxylin stains the cytoplasm less in these protocols than in H&E.
    soft_mask = apply_gaussian_blur(nuclear_mask, 1)
    nuclei *= 1 - rng.uniform(0, 0.6) * (1 - soft_mask)
    tissue = (density[..., 1] - np.percentile(density[::3, ::3, 1], 0.5) * rng.random()).clip(0)
    tissue /= max(np.percentile(tissue[::3, ::3], 70), 0.2)
    return nuclei, tissue * (1 - rng.uniform(0.2, 0.7) * soft_mask)
