"""Texture features that several methods share."""

from collections.abc import Iterable

import numpy as np

from histozoo.graph.array import Array


def four_angles(distances: Iterable[int]) -> dict[str, tuple[int, int]]:
    """Return the pixel offsets at 0, 45, 90 and 135 degrees, as in MATLAB's `graycomatrix`.

    Parameters
    ----------
    distances : list of int
        The distances in px.

    Returns
    -------
    dict
        A named (row, column) offset for each distance and angle.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.four_angles([2])
    {'d2_0deg': (0, 2), 'd2_45deg': (-2, 2), 'd2_90deg': (-2, 0), 'd2_135deg': (-2, -2)}
    """
    directions = {0: (0, 1), 45: (-1, 1), 90: (-1, 0), 135: (-1, -1)}
    return {
        f"d{distance}_{angle}deg": (distance * row_step, distance * column_step)
        for distance in distances
        for angle, (row_step, column_step) in directions.items()
    }


def normalise(counts: Array) -> Array:
    """Divide counts by their total along the last axis.

    Parameters
    ----------
    counts : Array
        Counts, such as the result of `histogram`.

    Returns
    -------
    Array
        The fractions, in the same shape. A row of zeros remains zero.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(graph.normalise, [16]))
    (16,)
    """
    return counts / counts.sum(-1).clip(1)


def entropy(shares: Array) -> Array:
    """Compute the Shannon entropy along the last axis, with 0 log 0 = 0.

    Parameters
    ----------
    shares : Array
        Fractions that sum to 1, such as the result of `normalise`.

    Returns
    -------
    Array
        The entropy in bits. The last axis has the size 1.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(lambda counts: graph.entropy(graph.normalise(counts)), [16]))
    (1,)
    """
    return (shares * shares.clip(1e-30).log()).sum(-1) * (-1 / np.log(2))


def haralick(counts: Array) -> dict[str, Array]:
    """Compute Haralick's texture features 1 to 13.

    Haralick, Shanmugam and Dinstein, IEEE Trans. SMC 3:610 (1973), in the forms of the Image Biomarker
    Standardisation Initiative: levels count from 1, logarithms have base 2, and both variances are about
    their own mean. A matrix with a single level has the correlation 0.

    Parameters
    ----------
    counts : Array
        Symmetric counts `[N, M, levels, levels]`, such as those from `cooccurrence`.

    Returns
    -------
    dict of Array
        Each feature by its name, as `[N, M, 1]`.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(lambda counts: graph.haralick(counts)["contrast"], [4, 8, 8]))
    (4, 1)
    """
    _, matrix_count, level_count, _ = counts.shape
    joint_distribution = normalise(counts.reshape(matrix_count, level_count * level_count))
    row, column = np.indices((level_count, level_count)).reshape(2, -1) + 1

    def compute_distribution(quantity: np.ndarray) -> tuple[Array, Array, Array]:
        """Return the distribution, mean and variance of `quantity`, which has one value for each matrix entry."""
        values = np.unique(quantity)
        probabilities = joint_distribution @ (quantity[:, None] == values)
        mean = (probabilities * values).sum(-1)
        return probabilities, mean, ((mean - values).square() * probabilities).sum(-1)

    marginal_distribution, _, variance = compute_distribution(row)
    sum_distribution, sum_average, sum_variance = compute_distribution(row + column)
    difference_distribution, _, difference_variance = compute_distribution(np.abs(row - column))
    contrast = (joint_distribution * (row - column) ** 2).sum(-1)
    joint_entropy = entropy(joint_distribution)
    marginal_entropy = entropy(marginal_distribution)
    # In a symmetric matrix, Haralick's HXY1 and HXY2 both equal twice the marginal entropy.
    mutual_information = (marginal_entropy * 2 - joint_entropy).clip(0)
    return {
        "energy": joint_distribution.square().sum(-1),
        "contrast": contrast,
        "correlation": (variance - contrast * 0.5) / variance.clip(1e-9),
        "variance": variance,
        "homogeneity": (joint_distribution * (1 / (1 + (row - column) ** 2))).sum(-1),
        "sum_average": sum_average,
        "sum_variance": sum_variance,
        "sum_entropy": entropy(sum_distribution),
        "entropy": joint_entropy,
        "difference_variance": difference_variance,
        "difference_entropy": entropy(difference_distribution),
        "information_correlation_1": -mutual_information / marginal_entropy.clip(1e-9),
        "information_correlation_2": (1 - (mutual_information * -2).exp()).clip(0).sqrt(),
    }
