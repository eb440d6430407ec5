"""Writing synthetic slides."""

import numpy as np
from histozoo.slides.writing import make_region_reader, write_slide
from PIL import Image

from helpers.patches import make_mosaic


def save_slide(path, pixels, mpp, compression="jpeg"):
    write_slide(path, pixels.shape[:2], make_region_reader(pixels), mpp, compression)
    return path


def draw_lesion_slide(path, seed, lesion_indices=()):
    """Write 6 x 6 noise tiles of 16 px, with an amplitude that depends on `seed`, and stripe the lesion's tiles."""
    rng = np.random.default_rng(seed)
    tiles = rng.normal(0, rng.uniform(14, 24), (36, 16, 16, 1))
    tiles[list(lesion_indices)] += 30 * (np.arange(16)[:, None] % 4 - 1.5)
    Image.fromarray((make_mosaic(tiles, 6) + np.array([170, 110, 160])).clip(0, 255).astype(np.uint8)).save(path)
    return path
