"""Preprocessing and postprocessing of `[N, C]` or `[N, C, H, W]` values, in operators that old opsets also have."""

import math

import numpy as np
import spox.opset.ai.onnx.v18 as op
from numpy.typing import ArrayLike

from histozoo.graph import Array
from histozoo.utils.errors import HistozooError


def broadcast_channel_values(constants: ArrayLike, values: Array) -> np.ndarray:
    """Reshape `constants`, which are one number or one for each channel, for arithmetic with `values`."""
    if np.size(constants) not in (1, values.shape[1]):
        raise HistozooError(f"A processing step has {np.size(constants)} values for {values.shape[1]} channels.")
    return np.reshape(constants, (-1, *[1] * (len(values.shape) - 2)))


def standardise(values: Array, mean: ArrayLike, std: ArrayLike) -> Array:
    return (values - broadcast_channel_values(mean, values)) / broadcast_channel_values(std, values)


def standardise_patches(pixels: Array, is_per_channel: bool, eps: float) -> Array:
    """Standardise each patch by its own mean and standard deviation."""
    groups = _group_pixels(pixels, is_per_channel)
    deviations = groups - Array(op.global_average_pool(groups.var))
    std = Array(op.global_average_pool(deviations.square().var)).sqrt()
    return (deviations / (std + eps)).reshape(*pixels.shape[1:])


def scale_by_percentiles(pixels: Array, is_per_channel: bool, percentiles: tuple[float, float], eps: float) -> Array:
    """Map two `percentiles` of each patch to 0 and 1. This needs opset 11."""
    groups = _group_pixels(pixels, is_per_channel)
    count = groups.shape[3]
    sorted_values = Array(op.top_k(groups.var, op.const(np.array([count], np.int64)), axis=3, largest=0)[0])

    def interpolate_percentile(percentile: float) -> Array:
        position = percentile / 100 * (count - 1)
        below = sorted_values.take([math.floor(position)], axis=3)
        above = sorted_values.take([math.ceil(position)], axis=3)
        return below + (above - below) * (position % 1)

    low, high = map(interpolate_percentile, percentiles)
    return ((groups - low) / (high - low + eps)).reshape(*pixels.shape[1:])


def apply_channel_softmax(scores: Array) -> Array:
    # Before opset 13, Softmax normalises over all axes from the given one onwards.
    return scores.softmax() if len(scores.shape) == 2 else scores.transpose(0, 2, 3, 1).softmax().transpose(0, 3, 1, 2)


def _group_pixels(pixels: Array, is_per_channel: bool) -> Array:
    """Reshape `pixels` to `[N, groups, 1, values]`, where each group has its own statistics."""
    group_count = pixels.shape[1] if is_per_channel else 1
    return pixels.reshape(group_count, 1, math.prod(pixels.shape[1:]) // group_count)
