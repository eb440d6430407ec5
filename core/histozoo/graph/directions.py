"""Bin gradient directions with exact comparisons, so that all inference engines agree at the bin edges."""

import math
from fractions import Fraction

from histozoo.graph.array import Array

# Gradient components are at most 1020, so their products with a numerator or denominator up to this are below 2^24.
MAX_DENOMINATOR = 16_000


def direction_levels(rightwards: Array, downwards: Array, levels: int) -> Array:
    """Bin the direction of gradients, atan2(-downwards, rightwards).

    The components must be integers with a magnitude of at most 1020, and `levels` a multiple of 4. +180 degrees
    counts as -180, and a zero gradient as 0 degrees.

    Parameters
    ----------
    rightwards : Array
        The horizontal component of the gradients.
    downwards : Array
        The vertical component, in the same shape.
    levels : int
        The number of equal bins, the first of which starts at -180 degrees.

    Returns
    -------
    Array
        Each gradient's bin, from 0 to `levels - 1`.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(lambda x, y: graph.direction_levels(x, y, 8), [16, 16], [16, 16]))
    (16, 16)
    """
    if levels == 8:
        return _compute_octants(rightwards, downwards)
    # Rotate each gradient by multiples of 90 degrees into [0, 90). One component is scaled by more than the other's
    # maximum, so that the other affects the comparison only where the scaled one is 0.
    is_lower_half = (rightwards - downwards * 2048) < 0
    sign = 1 - is_lower_half * 2
    x = rightwards * sign
    y = downwards * -sign
    is_second_quadrant = (x * 2048 - y) < 0
    absolute_x = x.abs()
    swap_delta = (y - absolute_x) * is_second_quadrant
    x = (absolute_x + swap_delta).clip(1)  # the clip affects only zero gradients
    y = y - swap_delta
    level = (sign + 1) * (levels / 4) + is_second_quadrant * (levels / 4)
    for edge_index in range(1, levels // 4):
        rise, run = _approximate_tangent(edge_index / levels)
        is_past_edge = y >= x if rise == run else y * run >= x * rise
        level = level + is_past_edge
    return level


def _compute_octants(gradient_x: Array, gradient_y: Array) -> Array:
    """Compute 8 bins with half the operations: within 180 degrees, the edges are at the cotangents 1, 0 and -1."""
    # This rotation moves gradients off the bin edges by far more than the rounding error, but preserves their order.
    x = gradient_x + (gradient_y + 0.5) * 2**-12
    y = gradient_y - x * 2**-12
    return (x / y).clip(-2, 1).floor() + (y * -(2**30)).clip(2, 6)


def _approximate_tangent(angle_turns: float) -> tuple[int, int]:
    """Return the tangent as (numerator, denominator), so accurately that no gradient's slope lies within the error."""
    if angle_turns > 1 / 8:
        return _approximate_tangent(1 / 4 - angle_turns)[::-1]
    return Fraction(math.tan(2 * math.pi * angle_turns)).limit_denominator(MAX_DENOMINATOR).as_integer_ratio()
