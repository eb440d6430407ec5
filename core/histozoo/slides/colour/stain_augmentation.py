"""Stain augmentation, which simulates other labs and scanners, after Tellez et al. (Med. Image Anal. 58, 2019)."""

import io

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from histozoo.slides.slide import Pixels

# Optical densities in red, green and blue. The third row is the residual, such as the yellow in DAB.
HAEMATOXYLIN, EOSIN = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
STAIN_MATRIX = np.array([HAEMATOXYLIN, EOSIN, np.cross(HAEMATOXYLIN, EOSIN)])
UNMIXING_MATRIX = np.linalg.inv(STAIN_MATRIX)
DENSITY_BY_LEVEL = -np.log((np.arange(256, dtype=np.float32) + 4) / 259)

# Stains fade further than they darken.
STRENGTH_RANGE = (0.35, 1.4)
BLUR_RADIUS_RANGE = (0.3, 1.1)
JPEG_QUALITY_RANGE = (30, 90)


def augment_stains(pixels: Pixels, generator: Generator) -> Pixels:
    """Randomly vary each stain's strength and hue and the contrast, and sometimes add blur or JPEG compression."""
    density_by_level = DENSITY_BY_LEVEL ** np.float32(generator.uniform(0.8, 1.15))
    mixing_matrix = sample_mixing_matrix(generator, 0.6) * generator.uniform(*STRENGTH_RANGE)
    intensities = np.exp(density_by_level[pixels] @ -mixing_matrix.astype(np.float32)) * 259 - 4
    image = Image.fromarray((intensities + 0.5).clip(0, 255).astype(np.uint8))
    if generator.random() < 0.35:
        image = image.filter(ImageFilter.GaussianBlur(generator.uniform(*BLUR_RADIUS_RANGE)))
    if generator.random() < 0.35:
        image = compress_image(image, "JPEG", quality=int(generator.uniform(*JPEG_QUALITY_RANGE)))
    return np.asarray(image)


def sample_mixing_matrix(generator: Generator, amount: float) -> NDArray[np.float32]:
    """Return a random matrix for optical densities that changes each stain's hue and strength by about `amount`."""
    stains = STAIN_MATRIX + generator.normal(0, 0.06 * amount, (3, 3))
    strengths = np.exp(generator.uniform(-0.35 * amount, 0.35 * amount, (3, 1)))
    return (UNMIXING_MATRIX @ (stains * strengths)).astype(np.float32)


def compress_image(image: Image.Image, file_format: str, **settings: object) -> Image.Image:
    """Return `image` after encoding it in `file_format` and decoding it again."""
    file = io.BytesIO()
    image.save(file, file_format, **settings)
    return Image.open(file)
