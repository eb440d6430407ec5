"""Histograms, co-occurrence matrices and medians, in forms that run in both ONNX Runtime and OpenCV."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import spox.opset.ai.onnx.v18 as op

from histozoo.graph.array import Array, concatenate

Offset = tuple[int, int]


# OpenCV splits a 2-D scatter among its threads in stripes of this many indices and adds without locks, so counts
# are lost when two stripes write to the same bin. Each stripe therefore gets a separate row of bins.
STRIPE_LENGTH = 512


def histogram(values: Array, bins: int, weights: Array | None = None) -> Array:
    """Count the occurrences of each integer along the last axis.

    Parameters
    ----------
    values : Array
        Integers from 0 to `bins - 1`.
    bins : int
        The number of bins.
    weights : Array
        The weight of each value, in the shape of `values`. By default 1.

    Returns
    -------
    Array
        The counts. The last axis has the size `bins`.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(lambda x: graph.histogram(graph.grey(x).flatten(), 256), [3, 8, 8]))
    (256,)
    """
    *leading_shape, length = values.shape[1:]
    padding = (0, -length % STRIPE_LENGTH)
    if weights is None:
        weights = values * 0 + 1
    weights = weights.pad(padding).reshape(STRIPE_LENGTH)
    counts = _count_by_scatter(values.pad(padding), bins, _make_scatter_target(weights, bins), weights)
    return counts.reshape(*leading_shape, bins)


def _make_scatter_target(template: Array, bin_count: int) -> Array:
    # OpenCV requires the target to be at least as wide as the indices.
    return (template * 0).pad((0, max(bin_count - STRIPE_LENGTH, 0)))


def _count_by_scatter(values: Array, bin_count: int, zeros: Array, weights: Array) -> Array:
    """Return the histogram of each row of `values`. The row length must be a multiple of STRIPE_LENGTH."""
    indices = op.cast(values.reshape(STRIPE_LENGTH).var, to=np.int32)
    stripe_counts = Array(op.scatter_elements(zeros.var, indices, weights.var, axis=1, reduction="add"))
    return stripe_counts.reshape(values.shape[-1] // STRIPE_LENGTH, zeros.shape[1]).sum(1).flatten()[:, :bin_count]


def cooccurrence(image: Array, levels: int, offsets: Sequence[Offset], mask: Array | None = None) -> Array:
    """Count how often each pair of levels occurs at each offset.

    An offset is (rows, columns). Each pair of pixels at that offset, both inside the image and the mask,
    is counted once in each direction (Haralick, Shanmugam and Dinstein, 1973).

    Parameters
    ----------
    image : Array
        `[N, H, W]` integers from 0 to `levels - 1`.
    levels : int
        The number of levels.
    offsets : list of (int, int)
        The offsets, such as the values of `four_angles`.
    mask : Array
        `[N, H, W]`, 1 for pixels to include and 0 for pixels to exclude.

    Returns
    -------
    Array
        Symmetric counts, `[N, offsets, levels, levels]`.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(lambda image: graph.cooccurrence(image, 8, [(0, 1)]), [32, 32]))
    (1, 8, 8)
    """
    _, height, width = image.shape
    base = levels + 1  # the extra level encodes pixels outside the image or the mask
    if mask is not None:
        image = (image - levels) * mask + levels
    # With a margin as wide as the largest offset, each offset is one slice of the flattened image.
    max_row_offset, max_column_offset = np.abs(offsets).max(axis=0).tolist()
    row_stride = width + max_column_offset
    flat_offsets = [abs(row_offset * row_stride + column_offset) for row_offset, column_offset in offsets]
    # The scatter is the slowest step. With few levels, one joint histogram of three pixels covers three offsets.
    triples = _find_offset_triples(flat_offsets) if base**3 <= 2 * STRIPE_LENGTH else []
    leading_padding = max((second_offset for second_offset, _ in triples), default=0)
    length = STRIPE_LENGTH * math.ceil((leading_padding + height * row_stride) / STRIPE_LENGTH)
    padding_row_count = math.ceil(length / row_stride) - height + max_row_offset + 1
    padded_image = image.pad((0, padding_row_count), (0, max_column_offset), fill=levels)
    flat_image = padded_image.flatten().pad((leading_padding, 0), fill=levels)

    # The levels of two or three pixels are the digits of one bin index in base `base`.
    shifted_levels = flat_image * base
    pair_prefix = shifted_levels[:, :length]
    ones = pair_prefix.reshape(STRIPE_LENGTH) * 0 + 1
    zeros = _make_scatter_target(ones, base ** (3 if triples else 2))
    matrices = dict[int, Array]()

    def count_codes(codes: Array, bin_count: int) -> Array:
        if mask is not None:
            # Consecutive additions to one bin take twice as long, and most of a cell's patch is outside the mask.
            # The last `base` bins are discarded, so the masked pixels are distributed over them.
            codes = codes.minimum(bin_count - 1 - np.arange(length) % base)
        return _count_by_scatter(codes, bin_count, zeros, ones)

    triple_prefix = pair_prefix * base
    # Over such short axes, a matrix product is several times faster than a sum.
    second_marginaliser = np.eye(base).repeat(base, axis=0)
    third_marginaliser = np.tile(np.eye(base), (base, 1))
    for second_offset, third_offset in triples:
        codes = triple_prefix + shifted_levels[:, second_offset : second_offset + length]
        codes = codes + flat_image[:, third_offset : third_offset + length]
        joint_counts = count_codes(codes, base**3).reshape(base, base**2)
        matrices[second_offset] = joint_counts @ second_marginaliser
        matrices[third_offset] = joint_counts @ third_marginaliser
        matrices[third_offset - second_offset] = joint_counts.sum(1)
    for offset in sorted(set(flat_offsets) - matrices.keys()):
        matrices[offset] = count_codes(pair_prefix + flat_image[:, offset : offset + length], base**2)
    counts = concatenate([matrices[offset].reshape(1, base, base) for offset in flat_offsets])[..., :levels, :levels]
    return counts + counts.transpose(0, 1, 3, 2)


def _find_offset_triples(flat_offsets: Sequence[int]) -> list[tuple[int, int]]:
    """Return pairs of `flat_offsets` whose difference is a third offset.

    Each offset is used at most once, and small offsets are paired with large ones first.
    """
    remaining_offsets = set(flat_offsets)
    triples = []
    candidate_pairs = sorted(combinations(sorted(remaining_offsets), 2), key=lambda pair: (pair[0], -pair[1]))
    for second_offset, third_offset in candidate_pairs:
        covered_offsets = {second_offset, third_offset, third_offset - second_offset} & remaining_offsets
        if len(covered_offsets) == 3:
            triples.append((second_offset, third_offset))
            remaining_offsets -= covered_offsets
    return triples


def median(values: Array, steps: int, mask: Array | None = None) -> Array:
    """Find the median along the last axis by bisecting the range of the values.

    OpenCV cannot sort. The result is snapped to the data, so it is exact unless two different values
    near the middle are closer than the range divided by `2 ** steps`.

    Parameters
    ----------
    values : Array
        The input values.
    steps : int
        The number of bisection steps.
    mask : Array
        1 for values to include and 0 for values to exclude.

    Returns
    -------
    Array
        The medians. The last axis has the size 1.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(lambda values: graph.median(values, steps=8), [3, 100]))
    (3, 1)
    """
    minimum = values.min(-1)
    maximum = values.max(-1)
    value_range = maximum - minimum
    # Shifting a value by more than the range excludes it from min or max, and leaves the other values exact.
    exclusion_shift = value_range + 1
    half_count: Array | float = values.shape[-1] / 2
    if mask is not None:
        values = values + (1 - mask) * exclusion_shift
        half_count = mask.sum(-1) * 0.5
    upper_bound = maximum
    for step in range(1, steps + 1):
        step_size = value_range * 0.5**step
        upper_bound = upper_bound - step_size * ((values <= upper_bound - step_size).sum(-1) >= half_count)
    is_below = values <= upper_bound
    # Masked values have been shifted up once already.
    downward_shift = exclusion_shift if mask is None else exclusion_shift * 2
    lower_median = (values - (1 - is_below) * downward_shift).max(-1)
    upper_median = (values + is_below * exclusion_shift).min(-1)
    return lower_median + (upper_median - lower_median) * 0.5 * (is_below.sum(-1) <= half_count)
