"""Edge correction for densities: a cell cut by the image border is shared with the neighbouring field of view."""

import numpy as np
from numpy.typing import NDArray

from histozoo.cells.contours import Cells
from histozoo.utils.geometry import Size

MIN_TOLERANCE_PX = 0.3
RELATIVE_TOLERANCE = 1 / 16  # in cell diameters: resampling crops up to one detector pixel on each side
MAX_VISIBLE_FRACTION = 0.99  # a weight below 1 identifies an edge cell in the totals


def compute_edge_weights(
    cells: Cells, image_size: Size, diameter: float
) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Return whether each contour touches the image border, and each cell's weight in a density.

    A cut cell counts by the fraction of its diameter that is visible, so the weights of its two parts sum to 1. Equal
    weights would undercount, because detectors miss the small parts.
    """
    bounds = cells.bounds
    # A contour that extends beyond the border is a disc around a point detection, and is not cut.
    tolerance_px = max(RELATIVE_TOLERANCE * diameter, MIN_TOLERANCE_PX)
    is_top_left = np.abs(bounds[:, :2]) <= tolerance_px
    is_bottom_right = np.abs(image_size[::-1] - bounds[:, 2:]) <= tolerance_px
    is_cut = is_top_left | is_bottom_right
    depths = bounds[:, 2:] - bounds[:, :2]
    widths = depths[:, ::-1]
    # The visible fraction of a disc's diameter. In a corner both extents are cut, so `diameter` is used instead.
    visible_fractions = np.where(2 * depths > widths, depths / widths, depths**2 / (depths**2 + widths**2 / 4))
    visible_fractions = np.where(is_cut.all(axis=1, keepdims=True), depths / diameter, visible_fractions)
    weights = np.where(is_cut, visible_fractions.clip(max=MAX_VISIBLE_FRACTION), 1)
    return is_cut.any(axis=1), weights.prod(axis=1)
