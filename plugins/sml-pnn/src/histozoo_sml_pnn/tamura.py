"""Coarseness and directionality (Tamura, Mori and Yamawaki, IEEE Trans. SMC 8:460, 1978)."""

import numpy as np
from histozoo import graph
from histozoo.graph import Array

WINDOW_SIZES_PX = (2, 4, 8, 16, 32)
DIRECTION_COUNT = 16
EDGE_THRESHOLD = 12


def compute_coarseness(grey: Array) -> dict[str, Array]:
    """Return the mean best window size of `grey`, and the fractions of pixels where it is 2 to 8, 16 and 32 px.

    A pixel's best size maximises the difference between the means of two horizontally or vertically adjacent windows.
    A tie selects the smaller size.
    """
    _, height, width = grey.shape
    margin = WINDOW_SIZES_PX[-1]
    sums = grey.pad_edges(margin)
    contrasts = []
    for size in WINDOW_SIZES_PX:
        half_size = size // 2
        sums = sums[:, :-half_size] + sums[:, half_size:]
        sums = sums[..., :-half_size] + sums[..., half_size:]
        corners = [(-half_size, 0), (-half_size, -size), (0, -half_size), (-size, -half_size)]
        right, left, below, above = (
            sums[:, margin + y : margin + y + height, margin + x : margin + x + width] for y, x in corners
        )
        contrasts.append((right - left).abs().maximum((below - above).abs()).flatten() * (1 / size**2))

    max_contrast = contrasts[0]
    best_size = contrasts[0] * 0 + WINDOW_SIZES_PX[0]
    for size, contrast in zip(WINDOW_SIZES_PX[1:], contrasts[1:], strict=True):
        best_size = best_size.maximum((contrast > max_contrast) * size)
        max_contrast = max_contrast.maximum(contrast)
    fraction_from_16 = (best_size >= 16).mean(1)
    fraction_at_32 = (best_size >= 32).mean(1)
    return {
        "coarseness": best_size.mean(1),
        "coarseness_bin1": 1 - fraction_from_16,
        "coarseness_bin2": fraction_from_16 - fraction_at_32,
        "coarseness_bin3": fraction_at_32,
    }


def compute_directionality(grey: Array) -> Array:
    """Return 1 minus the dispersion of the edge directions around their mode: 1 for stripes, 0 without edges."""
    vertical_sums = grey[:, :-2] + grey[:, 1:-1] + grey[:, 2:]
    horizontal_sums = grey[..., :-2] + grey[..., 1:-1] + grey[..., 2:]
    gradient_x = (vertical_sums[..., 2:] - vertical_sums[..., :-2]).flatten()
    gradient_y = (horizontal_sums[:, 2:] - horizontal_sums[:, :-2]).flatten()
    is_edge = gradient_x.abs() + gradient_y.abs() >= 2 * EDGE_THRESHOLD
    full_circle_counts = graph.histogram(
        graph.direction_levels(gradient_x, gradient_y, 2 * DIRECTION_COUNT), 2 * DIRECTION_COUNT, is_edge
    )
    counts = full_circle_counts[:, :DIRECTION_COUNT] + full_circle_counts[:, DIRECTION_COUNT:]

    bins = np.arange(DIRECTION_COUNT)
    ranks = counts.equals(counts.max(1)) * (DIRECTION_COUNT - bins)  # the first of equal peaks ranks highest
    bin_distances = np.abs(bins[:, None] - bins)
    similarity = 1 - (np.minimum(bin_distances, DIRECTION_COUNT - bin_distances) / (DIRECTION_COUNT / 2)) ** 2
    return ((graph.normalise(counts) @ similarity) * ranks.equals(ranks.max(1))).sum(1)
