"""Augmenting cell masks, as another detector or annotator might have segmented them."""

import hashlib
import math
import tempfile
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.ndimage import distance_transform_edt

from histozoo.datasets.patches import Patches
from histozoo.utils.files import get_cache_directory

RADIUS_FRACTIONS = (-0.3, -0.15, 0, 0, 0.15, 0.3)  # the offsets of a contour, as fractions of the cell's radius


def jitter_contours(patches: Patches) -> Patches:
    """Return `patches` with each mask eroded, unchanged or dilated, as determined by the patch's digest."""
    with tempfile.TemporaryFile(dir=get_cache_directory("scratch")) as file:
        pixels = np.memmap(file, np.uint8, "w+", shape=patches.pixels.shape)
    pixels[:] = patches.pixels
    is_white = patches.spec.surroundings == "white"
    for patch, digest in zip(np.asarray(pixels), patches.digests, strict=True):
        is_inside = patches.get_or_compute(("outline", digest), partial(_jitter_mask, patch[..., 3], digest, is_white))
        patch[..., 3] = 255 * is_inside
        if is_white:
            patch[~is_inside, :3] = 255
    return replace(patches, pixels=pixels, digests=[hashlib.sha256(patch.tobytes()).digest() for patch in pixels])


def _jitter_mask(mask: np.ndarray, digest: bytes, is_white: bool) -> np.ndarray:
    is_inside = mask > 0
    offset_px = RADIUS_FRACTIONS[digest[0] % len(RADIUS_FRACTIONS)] * math.sqrt(is_inside.sum() / math.pi)
    if offset_px > 0 and not is_white:  # pixels that were replaced by white cannot be restored
        return distance_transform_edt(~is_inside) <= offset_px
    if offset_px < 0:
        eroded_mask = distance_transform_edt(is_inside) > -offset_px
        if eroded_mask.any():
            return eroded_mask
    return is_inside
