"""Run-length features (Galloway, 1975; Chu, Sehgal and Greenleaf, 1990)."""

from collections.abc import Sequence

import numpy as np
from histozoo import graph
from histozoo.graph import Array


def compute_run_length_features(
    image: Array, offsets: Sequence[tuple[int, int]], cooccurrence: Array
) -> dict[str, Array]:
    """Return seven features, each `[N, offsets, 1]`, of the quantised `image` and its `cooccurrence` counts.

    A negative level denotes a pixel outside the image. The grey-level emphases number the levels from 1.
    """
    level_count = cooccurrence.shape[-1]
    is_inside = image.flatten() >= 0
    pixels_by_level = graph.histogram(image.flatten().clip(0), level_count, is_inside).reshape(1, level_count)
    # A run of n pixels holds n - 1 equal pairs, which the symmetric matrix counts twice.
    runs_by_level = (
        pixels_by_level - (cooccurrence * np.eye(level_count)).sum(3).reshape(len(offsets), level_count) * 0.5
    )
    run_count = runs_by_level.sum(2)
    runs_by_length = _count_runs_by_length(image, offsets, run_count)
    lengths = np.arange(1.0, runs_by_length.shape[2] + 1)
    grey_levels = np.arange(1.0, level_count + 1)
    return {
        "short_emphasis": (runs_by_length * lengths**-2).sum(2) / run_count,
        "long_emphasis": (runs_by_length * lengths**2).sum(2) / run_count,
        "grey_nonuniformity": runs_by_level.square().sum(2) / run_count,
        "length_nonuniformity": runs_by_length.square().sum(2) / run_count,
        "percentage": run_count / pixels_by_level.sum(2),
        "low_grey_emphasis": (runs_by_level * grey_levels**-2).sum(2) / run_count,
        "high_grey_emphasis": (runs_by_level * grey_levels**2).sum(2) / run_count,
    }


def _count_runs_by_length(image: Array, offsets: Sequence[tuple[int, int]], run_count: Array) -> Array:
    """Return the number of runs of each length from 1, `[N, offsets, max(height, width)]`."""
    _, height, width = image.shape
    max_length = max(height, width)
    flat_size = height * (width + 1)
    # A column of -1 terminates runs at the image's edges. Each direction is then a fixed step in the flat image.
    flat_image = image.pad((0, 0), (0, 1), fill=-1).flatten()
    # The padding gets other values here, so that it never equals its neighbour.
    neighbours = flat_image.clip(-0.5).pad((0, width + 2), fill=-2)
    histograms = []
    for row_offset, column_offset in offsets:
        step = abs(row_offset * (width + 1) + column_offset)
        # The number of equal pixels that follow each pixel, up to `lookahead`, which each iteration doubles.
        follower_count = flat_image.equals(neighbours[:, step : step + flat_size])
        lookahead = 1
        while lookahead < max_length - 1 and lookahead * step < flat_size:
            shifted_count = follower_count[:, lookahead * step :].pad((0, lookahead * step))
            follower_count = follower_count + (follower_count - (lookahead - 1)).relu() * shifted_count
            lookahead *= 2
        histograms.append(graph.histogram(follower_count, max_length + 1).reshape(1, max_length + 1))
    # Each run longer than n has exactly one pixel with n followers.
    runs_longer_than = graph.concatenate([run_count, graph.concatenate(histograms)[..., 1:]], axis=2)
    return runs_longer_than[..., :-1] - runs_longer_than[..., 1:]
