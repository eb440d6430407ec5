"""Binary morphology with square kernels. Importing SciPy for it would add 0.3 s to a small slide that takes 0.7 s."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

type Mask = NDArray[np.bool_]


def erode_mask(mask: Mask, radius: int) -> Mask:
    """Erode `mask`, repeating its edge values beyond its borders."""
    columns = find_runs(np.pad(mask, radius, "edge").T, 2 * radius + 1)
    return find_runs(columns.T, 2 * radius + 1)


def dilate_mask(mask: Mask, radius: int) -> Mask:
    return ~erode_mask(~mask, radius)


def close_gaps(mask: Mask, radius: int) -> Mask:
    return erode_mask(dilate_mask(mask, radius), radius)


def remove_thin_parts(mask: Mask, radius: int) -> Mask:
    return dilate_mask(erode_mask(mask, radius), radius)


def find_runs(mask: Mask, length: int) -> Mask:
    """Return the mask of where a horizontal run of `length` pixels starts. It has `length - 1` fewer columns."""
    run_length = 1
    while run_length < length:
        step = min(run_length, length - run_length)
        mask = mask[:, :-step] & mask[:, step:]
        run_length += step
    return mask


def resize_mask(mask: Mask, size: tuple[int, int]) -> Mask:
    """Resize `mask` to `size` (width, height)."""
    return np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))


def compute_ramp(value: float, zero_at: float, one_at: float) -> float:
    """Map `value` linearly to a weight from 0 to 1, so that an estimate changes continuously, without a threshold."""
    return min(max((value - zero_at) / (one_at - zero_at), 0.0), 1.0)
