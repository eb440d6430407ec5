"""Synthetic Nissl sections. The annotated datasets have only nuclei, and no large or angular cell bodies."""

import numpy as np
from histozoo.builtin.detectors.unet.fine_tuning.targets import apply_gaussian_blur
from histozoo.builtin.detectors.unet.labels import Labels
from histozoo.slides.slide import Pixels
from numpy.random import Generator

from pretraining.stains import render_density, sample_nissl_vector
from pretraining.textures import generate_noise

MAX_OVERLAP = 0.2  # the fraction of a new cell that may cover other cells


def simulate_neurons(size_px: int, rng: Generator) -> tuple[Pixels, Labels]:
    """Return the pixels and the label image of a square field of neurons and glia."""
    labels = np.zeros((size_px, size_px), np.uint16)
    concentration = np.zeros(labels.shape, np.float32)
    typical_radius_px = np.exp(rng.uniform(np.log(7), np.log(19)))
    orientation = rng.uniform(0, 2 * np.pi)
    cell_count = int(rng.uniform(0.2, 1) * size_px**2 / (np.pi * typical_radius_px**2)) + 2
    for label in range(1, cell_count):
        is_glia = rng.random() < 0.2
        radius_px = rng.uniform(4, 7) if is_glia else np.clip(typical_radius_px * rng.lognormal(0, 0.25), 5, 25)
        centre = rng.uniform(-4, size_px + 4, 2)
        window = tuple(slice(max(int(c - 3 * radius_px), 0), min(int(c + 3 * radius_px), size_px)) for c in centre)
        rows, columns = np.ogrid[window]
        rotation = np.exp(1j * (orientation + rng.normal(0, 0.5)))
        positions = ((columns - centre[1] + 1j * (rows - centre[0])) * rotation / radius_px).astype(np.complex64)
        cell_mask, cell_concentration = _draw_cell(positions, radius_px, is_glia, rng)
        if not cell_mask.any() or (labels[window][cell_mask] > 0).mean() > MAX_OVERLAP:
            continue
        if rng.random() < 0.12:  # a faint fragment of a cell in another section
            concentration[window] += cell_concentration * rng.uniform(0.08, 0.2)
            continue
        labels[window][cell_mask & (labels[window] == 0)] = label
        cell_concentration *= rng.uniform(0.5, 1.3)
        overlap = np.minimum(concentration[window], cell_concentration)
        concentration[window] += cell_concentration - 0.5 * overlap
    concentration *= 1 + rng.uniform(0.05, 0.25) * generate_noise(labels, rng.uniform(1.5, 4), rng)
    concentration *= 1 + rng.uniform(0.03, 0.2) * generate_noise(labels, rng.uniform(5, 10), rng)
    neuropil = (
        1 + 0.3 * generate_noise(labels, rng.uniform(2, 5), rng) + 0.3 * generate_noise(labels, rng.uniform(8, 30), rng)
    )
    concentration = apply_gaussian_blur(concentration + neuropil * rng.uniform(0.03, 0.3), rng.uniform(0.4, 1)).clip(0)
    return render_density(concentration[..., None] * sample_nissl_vector(rng) * rng.uniform(0.35, 1.6), rng), labels


def _draw_cell(positions: np.ndarray, radius_px: float, is_glia: bool, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a cell's mask and stain concentration at the complex `positions`, which are in units of its radius."""
    elongation = rng.uniform(1, 1.3)
    positions = positions.real / elongation + 1j * positions.imag * elongation
    angles = np.angle(positions)
    contour_radii = 1 + rng.uniform(0, 0.04 if is_glia else 0.16) * np.cos(3 * angles)
    for frequency in (2, 4, 5, 7):
        contour_radii += rng.normal(0, 0.15 / frequency) * np.cos(frequency * angles + rng.uniform(0, 7))
    depth_px = (contour_radii - abs(positions)) * radius_px
    concentration = (0.5 + depth_px / rng.uniform(1, 4)).clip(0, 1)
    if is_glia:
        return depth_px > 0, concentration * rng.uniform(1, 1.6)
    dendrite_width = 0.45 * np.exp(-0.7 * (positions.real - 1).clip(0))
    dendrite = (1 - abs(positions.imag) / dendrite_width).clip(0) * (1 - positions.real / 2.6).clip(0)
    concentration = np.maximum(concentration, dendrite * (positions.real > 0) * rng.uniform(0, 1.3))
    nucleus_distances = abs(positions - complex(*rng.normal(0, 0.13, 2)))
    nucleus = ((rng.uniform(0.45, 0.8) - nucleus_distances) * radius_px / 2).clip(0, 1)
    concentration *= 1 - nucleus * rng.uniform(-0.1, 0.6)
    concentration *= (1 + rng.normal(0, 0.15) * positions.real + rng.normal(0, 0.15) * positions.imag).clip(0.3)
    nucleolus = np.exp(-((nucleus_distances * radius_px / rng.uniform(1.3, 3)) ** 2))
    return depth_px > 0, concentration + nucleolus * max(rng.uniform(-0.4, 0.9), 0)
