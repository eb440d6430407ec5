"""The names and computation of the 69 sML features."""

import numpy as np
from histozoo import graph
from histozoo.graph import Array

from histozoo_sml_pnn import runs, tamura
from histozoo_sml_pnn.moments import compute_moments

GREY_LEVEL_COUNT = 16
HAAR_MEDIAN_STEPS = 13  # enough bisection steps to resolve the coefficients, which are multiples of 1/4
LAB_MEDIAN_STEPS = 20
# The paper's matrix, which is NTSC's. The row sums are its white point.
RGB_TO_XYZ = np.array([[0.607, 0.174, 0.200], [0.299, 0.587, 0.114], [0.000, 0.066, 1.116]])

FEATURE_FAMILIES = {
    "histogram": ["mean", "deviation", "skewness", "kurtosis"],
    "cooccurrence": [
        *("energy", "contrast", "correlation", "variance", "homogeneity", "sum_average", "sum_variance"),
        *("sum_entropy", "entropy", "difference_variance", "difference_entropy"),
        *("information_correlation_1", "information_correlation_2"),
    ],
    "run": [
        *("short_emphasis", "long_emphasis", "grey_nonuniformity", "length_nonuniformity", "percentage"),
        *("low_grey_emphasis", "high_grey_emphasis"),
    ],
    **{
        f"haar{level}_{band}": ["median", "mean_absolute", "deviation", "kurtosis"]
        for level in (1, 2)
        for band in "hvd"
    },
    "tamura": [
        "coarseness",
        "coarseness_bin1",
        "coarseness_bin2",
        "coarseness_bin3",
        "directionality",
        "contrast",
    ],
    **{f"lab_{channel}": ["mean", "median", "deviation", "skewness", "kurtosis"] for channel in "lab"},
}
FEATURE_NAMES = [f"{family}_{name}" for family, names in FEATURE_FAMILIES.items() for name in names]
PAPER_FEATURE_NAMES = [
    *("histogram_kurtosis", "cooccurrence_sum_average", "cooccurrence_difference_variance"),
    *("cooccurrence_difference_entropy", "cooccurrence_information_correlation_1"),
    *("haar2_h_median", "tamura_coarseness_bin3", "lab_a_median"),
]


def compute_all_features(patches: Array) -> dict[str, Array]:
    """Return one value per patch for each of `FEATURE_NAMES`, plus a few unused statistics, by name.

    For a cell, the histogram, co-occurrence and colour features use only the pixels inside its mask. The other
    features use the entire patch.
    """
    mask = graph.cell_mask(patches)
    # An empty mask has no mean, so it is replaced by a full one.
    flat_mask = None if mask is None else mask.flatten().maximum(mask.flatten().max(1) < 1)
    grey = graph.grey(patches)
    levels = graph.quantise(grey, GREY_LEVEL_COUNT)
    offsets = list(graph.four_angles([1]).values())
    counts = graph.cooccurrence(levels, GREY_LEVEL_COUNT, offsets)
    masked_counts = counts if mask is None else graph.cooccurrence(levels, GREY_LEVEL_COUNT, offsets, mask)
    histogram = compute_moments(grey.flatten(), flat_mask)
    families = {
        "histogram": histogram,
        "cooccurrence": {name: values.mean(1) for name, values in graph.haralick(masked_counts).items()},
        "run": {
            name: values.mean(1) for name, values in runs.compute_run_length_features(levels, offsets, counts).items()
        },
        "tamura": {
            **tamura.compute_coarseness(grey),
            "directionality": tamura.compute_directionality(grey),
            "contrast": histogram["deviation"] / histogram["kurtosis"].clip(1).sqrt().sqrt(),
        },
    }
    approximation = grey
    for level in (1, 2):
        approximation, bands = _compute_haar_level(approximation)
        for band, values in bands.items():
            band_statistics = {
                "median": graph.median(values, HAAR_MEDIAN_STEPS),
                "mean_absolute": values.abs().mean(1),
            }
            families[f"haar{level}_{band}"] = compute_moments(values) | band_statistics
    for channel, values in _convert_to_lab(patches).items():
        families[f"lab_{channel}"] = compute_moments(values, flat_mask) | {
            "median": graph.median(values, LAB_MEDIAN_STEPS, flat_mask)
        }
    return {f"{family}_{name}": value for family, values in families.items() for name, value in values.items()}


def _compute_haar_level(image: Array) -> tuple[Array, dict[str, Array]]:
    """Return the approximation and the flattened detail bands of one level of the Haar transform of `image`.

    As in PyWavelets, an odd height or width is padded by repeating the last row or column.
    """
    if image.shape[1] % 2:
        image = graph.concatenate([image, image[:, -1:]], axis=1)
    if image.shape[2] % 2:
        image = graph.concatenate([image, image[..., -1:]], axis=2)
    even_rows = image[:, ::2]
    odd_rows = image[:, 1::2]
    sums = (even_rows + odd_rows) * 0.5
    differences = (even_rows - odd_rows) * 0.5
    bands = {
        "h": differences[..., ::2] + differences[..., 1::2],
        "v": sums[..., ::2] - sums[..., 1::2],
        "d": differences[..., ::2] - differences[..., 1::2],
    }
    return sums[..., ::2] + sums[..., 1::2], {band: values.flatten() for band, values in bands.items()}


def _convert_to_lab(patches: Array) -> dict[str, Array]:
    """Return the CIE L*a*b* channels, each `[N, pixels]`, of RGB / 255 without gamma decoding."""
    colour = graph.rgb(patches)
    red, green, blue = (colour[:, channel : channel + 1].flatten() for channel in range(3))
    threshold = 6 / 29

    def compute_lab_component(matrix_row: np.ndarray) -> Array:
        weights = matrix_row / matrix_row.sum() / 255
        tristimulus = red * weights[0] + green * weights[1] + blue * weights[2]
        # Below the threshold, the cube root is extended linearly along its tangent.
        clipped = tristimulus.clip(threshold**3)
        return (clipped.log() * (1 / 3)).exp() + (tristimulus - clipped) * (1 / (3 * threshold**2))

    x, y, z = map(compute_lab_component, RGB_TO_XYZ)
    return {"l": y * 116 - 16, "a": (x - y) * 500, "b": (y - z) * 200}
