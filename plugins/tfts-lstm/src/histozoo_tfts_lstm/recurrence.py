"""The time-space features: two entropies of each segment's fuzzy recurrence plot (Pham, EPL 116:50008, 2016).

Segments are along the last axis of every array, since they are many and short.
"""

import math
from functools import reduce

import numpy as np
from histozoo import graph
from histozoo.graph import Array

CLUSTER_COUNT = 3
PLOT_LEVEL_COUNT = 256
DISTANCE_EPSILON = 1e-6  # added to squared distances, so that a point on a cluster centre has a finite membership


def compute_recurrence_entropies(
    signal: Array, segment_count: int, iteration_count: int, are_ties_recurrent: bool
) -> tuple[Array, Array]:
    """Return the image entropy and the fuzzy entropy of each segment's recurrence plot, each `[N, segment_count, 1]`.

    If `are_ties_recurrent`, a pair of equal values has recurrence 1. The entropies then depend on contrast, since low
    contrast produces more ties.
    """
    points, is_valid = split_segments(signal, segment_count)
    memberships = _run_fuzzy_c_means(points, is_valid, iteration_count)

    # The plot is symmetric with a diagonal of 1, so only its upper triangle is computed.
    row_indices, column_indices = (indices.tolist() for indices in np.triu_indices(len(is_valid), 1))
    terms = []
    if are_ties_recurrent:
        terms.append(points.take(row_indices, axis=2).equals(points.take(column_indices, axis=2)))
    for cluster in range(CLUSTER_COUNT):
        membership = memberships[:, cluster : cluster + 1]
        terms.append(membership.take(row_indices, axis=2).minimum(membership.take(column_indices, axis=2)))
    is_padding = 1 - is_valid[column_indices]
    plot = reduce(Array.maximum, terms).maximum(is_padding).reshape(len(row_indices), segment_count).transpose(0, 2, 1)

    # Padding pairs are 1, which adds nothing to the fuzzy entropy. `correction` removes them from the histogram and
    # adds the diagonal.
    fuzzy_entropy = (graph.entropy(plot) + graph.entropy(1 - plot)) * 2
    correction = np.zeros((segment_count, PLOT_LEVEL_COUNT))
    correction[:, -1] = is_valid.sum(axis=0) - 2 * is_padding.sum(axis=0)
    counts = graph.histogram((plot * (PLOT_LEVEL_COUNT - 1)).round(), PLOT_LEVEL_COUNT) * 2 + correction
    return graph.entropy(graph.normalise(counts)), fuzzy_entropy


def split_segments(signal: Array, segment_count: int) -> tuple[Array, np.ndarray]:
    """Split `signal` into segments of nearly equal length, `[N, 1, max_length, segment_count]`.

    The longer segments come first, and a shorter one is padded by repeating its last sample. Also return a
    `[max_length, segment_count]` mask that is 0 at the padding and 1 elsewhere.
    """
    max_length = math.ceil(signal.shape[1] / segment_count)
    long_segment_count = signal.shape[1] - (max_length - 1) * segment_count
    parts = [signal[:, : long_segment_count * max_length].reshape(long_segment_count, max_length)]
    if long_segment_count < segment_count:
        short_segment_count = segment_count - long_segment_count
        short_segments = signal[:, long_segment_count * max_length :].reshape(short_segment_count, max_length - 1)
        parts.append(graph.concatenate([short_segments, short_segments[..., -1:]], axis=2))
    is_valid = np.ones((max_length, segment_count))
    is_valid[-1, long_segment_count:] = 0
    return graph.concatenate(parts).transpose(0, 2, 1).reshape(1, max_length, segment_count), is_valid


def _run_fuzzy_c_means(points: Array, is_valid: np.ndarray, iteration_count: int) -> Array:
    """Return the memberships, `[N, clusters, max_length, segments]`, of fuzzy c-means with exponent 2.

    The initial centres are evenly spaced over each segment's range.
    """
    points = points - points.min(2)  # smaller values have smaller rounding errors
    centres = graph.concatenate([points.max(2) * fraction for fraction in np.linspace(0, 1, CLUSTER_COUNT)])
    valid_mask = (points * 0 + 1) * is_valid

    def compute_inverse_distances() -> Array:
        return 1 / ((points - centres).square() + DISTANCE_EPSILON)

    for _ in range(iteration_count):
        inverse_distances = compute_inverse_distances()
        weights = (inverse_distances * (valid_mask / inverse_distances.sum(1))).square()
        centres = (weights * points).sum(2) / weights.sum(2)
    inverse_distances = compute_inverse_distances()
    return inverse_distances / inverse_distances.sum(1)
