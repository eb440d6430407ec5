"""Sample patches, and conversions of their arrays."""

from functools import cache

import numpy as np
import skimage.data


@cache
def load_ihc_image():
    return skimage.data.immunohistochemistry()


def make_sample_patches(height, width):
    """Return seven patches: three of real tissue, then uniform pink, black, white, and noise."""
    tissue_patches = [
        load_ihc_image()[top : top + height, left : left + width] for top, left in [(30, 40), (270, 140), (200, 300)]
    ]
    uniform_patches = [np.full((height, width, 3), colour) for colour in [(200, 120, 180), 0, 255]]
    noise_patch = np.random.default_rng(0).integers(0, 256, (height, width, 3))
    return np.stack([*tissue_patches, *uniform_patches, noise_patch]).astype(np.uint8)


def make_edge_case_patches(seed, height, width):
    """Return patches likely to cause a division by zero: one outlier pixel, two-colour patterns, uniform, a ramp."""
    rng = np.random.default_rng(seed)
    colours = rng.choice([0, 1, 127, 254, 255], (2, 3))
    rows, columns = np.indices((height, width))
    single_pixel_mask = (rows == rng.integers(height)) & (columns == rng.integers(width))
    masks = [single_pixel_mask, rows % 2, (rows + columns) % 2, rng.random((height, width)) < rng.random(), rows * 0]
    ramp = np.repeat((columns * rng.integers(1, 4) % 256)[..., None], 3, axis=2)
    return np.stack([*(colours[mask.astype(int)] for mask in masks), ramp]).astype(np.uint8)


def parse_digit_images(text):
    """Parse images with one digit per pixel, in which slashes separate rows and spaces separate images."""
    return np.array([[list(map(int, row)) for row in plane.split("/")] for plane in text.split()])


def make_ibsi_phantom():
    """Return the Image Biomarker Standardisation Initiative's phantom (Zwanenburg et al., CC BY 4.0).

    Voxels outside its mask are 0.
    """
    return parse_digit_images(
        "14411/14611/41641/44641 14411/11611/01311/44611 14400/11111/11011/11611 14400/11111/11111/11611"
    )


def to_grey(patch):
    return (patch[..., :3].astype(int) @ [299, 587, 114] + 500) // 1000


def to_nchw(patches):
    return np.ascontiguousarray(patches.transpose(0, 3, 1, 2), np.float32)


def make_mosaic(patches, column_count):
    return np.vstack(
        [np.hstack(patches[start : start + column_count]) for start in range(0, len(patches), column_count)]
    )
