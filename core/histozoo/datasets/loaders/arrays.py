"""Patches that are in memory already."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from histozoo.contract.fitting import IntArray
from histozoo.datasets.dataset import Dataset, Sample
from histozoo.datasets.duplicates import compute_image_hash
from histozoo.datasets.patches import Patches
from histozoo.slides.opening import open_slide
from histozoo.slides.slide import Pixels, Slide
from histozoo.utils.files import StrPath
from histozoo.utils.geometry import PatchSpec

ImagesLike = ArrayLike | Sequence[StrPath]


def to_pixels(images: ImagesLike) -> Pixels:
    """Return uint8 `[N, H, W, 3]` from such an array, or from the paths of images of one size."""
    values = np.asarray(images)
    if values.ndim == 1 and values.dtype.kind in "UO":
        arrays = [_read_image(path) for path in values]
        if mismatched_paths := [
            path for path, image in zip(values, arrays, strict=True) if image.shape != arrays[0].shape
        ]:
            raise ValueError(f"The images must have one size, and {mismatched_paths[0]} differs from {values[0]}.")
        values = np.asarray(arrays)
    if values.ndim != 4 or values.shape[3] != 3 or not values.size:
        raise ValueError(f"Give image paths, or RGB patches of the shape [N, H, W, 3], not {list(values.shape)}.")
    if values.dtype != np.uint8 and (values.dtype.kind not in "iu" or values.min() < 0 or values.max() > 255):
        raise ValueError(f"Give pixels as whole numbers from 0 to 255, not {values.dtype} up to {values.max():g}.")
    return values.astype(np.uint8, copy=False)


def build_array_patches(
    pixels: Pixels, labels: IntArray, class_names: list[str], groups: ArrayLike | None = None, mpp: float | None = None
) -> Patches:
    patch_count, height, width, _ = pixels.shape
    if len(labels) != patch_count or (groups is not None and np.shape(groups) != (patch_count,)):
        raise ValueError(f"There are {patch_count} patches. Give a label, and optionally a group, for each.")
    group_names, group_indices = np.unique([] if groups is None else groups, return_inverse=True)
    digests = [hashlib.sha256(patch.tobytes()).digest() for patch in pixels]
    samples = [Sample(Path(str(index)), class_names[label]) for index, label in enumerate(labels)]
    return Patches(
        dataset=Dataset(samples, None if groups is None else "the groups given"),
        spec=PatchSpec(height=height, width=width, mpp=mpp),
        class_names=class_names,
        pixels=pixels,
        digests=digests,
        boxes=np.tile([0, 0, width, height], (patch_count, 1)),
        labels=labels,
        images=np.arange(patch_count),
        groups=None if groups is None else group_indices,
        group_names=list(map(str, group_names)),
        image_group_ids=np.unique([digest.hex() for digest in digests], return_inverse=True)[1],
        patient_group_ids=None if groups is None else group_indices,
        image_hashes=[compute_image_hash(Slide.from_pixels(patch)) for patch in pixels],
        warnings=[],
    )


def _read_image(path: StrPath) -> Pixels:
    with open_slide(path) as slide:
        return slide.levels[0].read(0, 0, *slide.size)
