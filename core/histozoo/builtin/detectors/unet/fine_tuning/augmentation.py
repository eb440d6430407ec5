"""Data augmentation that simulates variation in staining, scanners and image compression."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from histozoo.builtin.detectors.unet.labels import Maps
from histozoo.slides.colour.stain_augmentation import DENSITY_BY_LEVEL, compress_image, sample_mixing_matrix
from histozoo.slides.slide import Pixels

MILD_STRENGTH = 0.4


def sample_zoom(rng: Generator) -> NDArray[np.float64]:
    """Return random x and y zoom factors. Fine-tuning uses the full range too, since new images have larger cells."""
    log_zoom = np.clip(rng.normal(0.0, 0.35), -0.6, 0.95)
    return np.exp(log_zoom + rng.uniform(-0.15, 0.15, 2))


def augment_pixels(pixels: Pixels, rng: Generator) -> Pixels:
    """Return an augmented copy of `pixels` that stays close to the input, whatever its stain."""
    return render_density(DENSITY_BY_LEVEL[pixels] @ sample_mixing_matrix(rng, MILD_STRENGTH), rng, MILD_STRENGTH)


def render_density(density: Maps, rng: Generator, strength: float) -> Pixels:
    """Convert the optical `density` to pixels, with a random stain intensity, white point and scanner."""
    density *= np.exp(rng.uniform(-0.35 * strength, 0.35 * strength))
    intensity = np.exp(-density) * (259 * (1 + strength * (rng.uniform(-0.12, 0.05) + rng.normal(0, 0.02, 3)))) - 4
    if rng.random() < 0.4:
        intensity += (255 - intensity) * rng.uniform(-0.1, 0.35)  # fading
    return simulate_scanner(intensity, rng, strength)


def simulate_scanner(intensity: NDArray[np.floating], rng: Generator, strength: float) -> Pixels:
    """Randomly add noise, blur or sharpening, and JPEG artefacts."""
    if rng.random() < 0.25:
        intensity = intensity + rng.uniform(0, 5 * strength) * rng.standard_normal(
            (*intensity.shape[:2], 1), np.float32
        )
    image = Image.fromarray((intensity + 0.5).clip(0, 255).astype(np.uint8))
    filter_draw = rng.random()
    if filter_draw < 0.2:
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 0.5 + strength)))
    elif filter_draw < 0.55:
        image = image.filter(ImageFilter.UnsharpMask(1, int(rng.uniform(30, 200) * strength), 0))
    if rng.random() < 0.35:
        image = compress_image(image, "JPEG", quality=int(rng.uniform(80 - 40 * strength, 95)))
    return np.asarray(image)
