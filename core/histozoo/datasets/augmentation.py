"""Recoloured patches, for stain augmentation in training and for robustness tests."""

import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from histozoo.contract.fitting import IntArray
from histozoo.datasets.patches import Patches, release_pages
from histozoo.slides.slide import Pixels
from histozoo.utils.files import get_cache_directory
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.parallel import ordered_map
from histozoo.utils.progress import Monitor

ROWS_PER_BLOCK = 32


def transform_patches(
    patches: Patches, rows: IntArray, transform: Callable[[Pixels, int], Pixels], monitor: Monitor
) -> Patches:
    """Return the patches of `rows`, which is not empty, after `transform(patch, index)`. `index` is into `rows`."""
    with tempfile.TemporaryFile(dir=get_cache_directory("scratch")) as file:
        pixels = np.memmap(file, np.uint8, "w+", shape=(len(rows), *patches.pixels.shape[1:]))

    def store_block(start: int) -> list[bytes]:
        block = pixels[start : start + ROWS_PER_BLOCK]
        for index, patch in enumerate(block, start):
            source_pixels = patches.pixels[int(rows[index])]
            transformed_pixels = transform(np.asarray(source_pixels), index)
            patch[:] = transformed_pixels
        return [hashlib.sha256(patch.tobytes()).digest() for patch in block]

    digests: list[bytes] = []
    with monitor.stage("Varying patches", len(rows), "patch") as advance:
        for block_digests in ordered_map(store_block, range(0, len(rows), ROWS_PER_BLOCK)):
            digests += block_digests
            advance(len(block_digests))
            release_pages(pixels)
            release_pages(patches.pixels)
    return replace(
        patches,
        pixels=pixels,
        digests=digests,
        boxes=patches.boxes[rows],
        labels=patches.labels[rows],
        images=patches.images[rows],
        groups=None if patches.groups is None else patches.groups[rows],
        image_group_ids=patches.image_group_ids[rows],
        patient_group_ids=None if patches.patient_group_ids is None else patches.patient_group_ids[rows],
        fine_tune=None,
        cell_source=None,
    )


def replace_colours(patch: Pixels, colours: Pixels, spec: PatchSpec) -> Pixels:
    """Return `patch` with the RGB values `colours`. A cell patch keeps its mask channel and its white background."""
    if spec.channels == 3:
        return colours
    recoloured_patch = np.dstack([colours, patch[..., 3]])
    if spec.surroundings == "white":
        recoloured_patch[patch[..., 3] == 0, :3] = 255
    return recoloured_patch
