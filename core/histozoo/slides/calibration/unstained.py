"""Detection of tissue in which only single cells are stained, as with NeuN. Between them it looks like empty glass."""

import math
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histozoo.slides.calibration.morphology import (
    Mask,
    close_gaps,
    compute_ramp,
    dilate_mask,
    erode_mask,
    remove_thin_parts,
)

MAX_CELL_UM = 70
SOLID_RADIUS_UM = 20
# Each pair is the value at which a piece of evidence has weight 0, and the value at which it has weight 1.
# Solid stained areas show that tissue takes up stain, so that the rest of the image is background.
SOLID_FRACTIONS = (0.03, 0.08)
SOLID_AREAS_MM2 = (0.08, 0.2)
POPULATION_DENSITIES = (50, 80)
POPULATION_COUNTS = (20, 40)
POPULATION_EVENNESS = (0.8, 0.9)
MIN_CELLS_PER_MM2 = 1.5  # sparser objects are dust
# Most dust is faint and grey.
MAX_CELL_LEVEL = 205
MIN_CELL_TINT = 12
MIN_GREY_CELL_COUNT = 5
NEIGHBOURHOOD_UM = 200
MIN_SECTION_CONTRAST = 2
MIN_EXPECTED_CELL_COUNT = 3
MAX_OUTSIDE_FRACTION = 0.15


def estimate_unstained_coverage(
    image: Image.Image, is_stained: Mask, is_valid: Mask, mpp: float, gap_radius: int
) -> NDArray[np.uint8]:
    """Return 255 where the unstained area is tissue, 0 where it is background, and a level between if uncertain.

    The cells only decide between the two. The boundary is never drawn around them, since a loss of cells would then
    shrink the area and leave the density unchanged.
    """
    pixel_mm2 = (mpp / 1000) ** 2
    no_coverage = np.zeros(is_stained.shape, np.uint8)

    def compute_solid_weight(solid_mask: Mask) -> float:
        area = np.count_nonzero(solid_mask)
        return max(
            compute_ramp(area / np.count_nonzero(is_valid), *SOLID_FRACTIONS),
            compute_ramp(area * pixel_mm2, *SOLID_AREAS_MM2),
        )

    pixels = np.asarray(image)
    min_channel = reduce(np.minimum, np.moveaxis(pixels, 2, 0))
    # Most slides have distinct tissue and empty background, which can be shown without importing SciPy.
    solid_mask = remove_thin_parts(is_stained, max(round(SOLID_RADIUS_UM / mpp), 2))
    if compute_solid_weight(solid_mask) == 1:
        background_mask = is_valid & ~dilate_mask(close_gaps(solid_mask, gap_radius), gap_radius)
        speck_mask = is_stained & background_mask & (min_channel <= MAX_CELL_LEVEL)
        if np.count_nonzero(speck_mask) < POPULATION_COUNTS[0]:
            return no_coverage
        is_near_specks = dilate_mask(speck_mask, round(NEIGHBOURHOOD_UM / mpp))
        near_pixel_count = np.count_nonzero(is_near_specks & background_mask)
        if near_pixel_count <= POPULATION_EVENNESS[0] * np.count_nonzero(background_mask):
            return no_coverage

    structure_mask, cell_indices = _split_by_size(is_stained, min_channel, max(MAX_CELL_UM / mpp, 4))
    solid_mask = close_gaps(structure_mask, gap_radius)
    candidate_mask = is_valid & ~solid_mask
    cell_indices = cell_indices[candidate_mask[*cell_indices.T]]
    has_colour = (np.ptp(pixels[*cell_indices.T], axis=1) >= MIN_CELL_TINT).any()
    if not (has_colour or len(cell_indices) >= MIN_GREY_CELL_COUNT):
        return no_coverage
    section_mask = _find_faint_section(min_channel, is_stained, candidate_mask, cell_indices, gap_radius)
    density = len(cell_indices) / (np.count_nonzero(section_mask) * pixel_mm2)
    if density < MIN_CELLS_PER_MM2:
        return no_coverage
    population_weight = (
        compute_ramp(density, *POPULATION_DENSITIES)
        * compute_ramp(len(cell_indices), *POPULATION_COUNTS)
        * compute_ramp(_measure_evenness(cell_indices, section_mask), *POPULATION_EVENNESS)
    )
    return section_mask * np.uint8(round(255 * max(1 - compute_solid_weight(solid_mask), population_weight)))


def _split_by_size(
    is_stained: Mask, min_channel: NDArray[np.uint8], max_cell_size: float
) -> tuple[Mask, NDArray[np.intp]]:
    """Return the mask of the objects too long for a cell, and the row and column of each smaller, dark object."""
    from scipy import ndimage

    labels, _ = ndimage.label(is_stained, np.ones((3, 3)))
    boxes = np.array([[(part.start, part.stop) for part in box] for box in ndimage.find_objects(labels)])
    is_small = (boxes[..., 1] - boxes[..., 0]).max(axis=1) <= max_cell_size
    is_dark = np.bincount(labels[min_channel <= MAX_CELL_LEVEL], minlength=len(boxes) + 1)[1:] > 0
    return np.r_[False, ~is_small][labels], (boxes[is_small & is_dark].sum(axis=2) - 1) // 2


def _measure_evenness(cell_indices: NDArray[np.intp], candidate_mask: Mask) -> float:
    """Return the fraction of `candidate_mask` within one mean spacing of a cell. Random positions give 0.98."""
    is_cell = np.zeros_like(candidate_mask)
    is_cell[*cell_indices.T] = True
    spacing = math.sqrt(np.count_nonzero(candidate_mask) / max(len(cell_indices), 1))
    return float(dilate_mask(is_cell, math.ceil(spacing))[candidate_mask].mean())


def _find_faint_section(
    min_channel: NDArray[np.uint8],
    is_stained: Mask,
    candidate_mask: Mask,
    cell_indices: NDArray[np.intp],
    gap_radius: int,
) -> Mask:
    """Return `candidate_mask` without a part that is distinctly brighter and has no cells, which is background."""
    from scipy import ndimage
    from skimage.filters import threshold_otsu

    is_clear = candidate_mask & erode_mask(~is_stained, 1)
    if not is_clear.any():
        return candidate_mask
    weights = ndimage.uniform_filter(is_clear.astype(np.float32), 5)
    levels = ndimage.uniform_filter(min_channel * is_clear.astype(np.float32), 5) / weights.clip(1e-3)
    if np.ptp(levels[is_clear]) < MIN_SECTION_CONTRAST:
        return candidate_mask
    is_bright = is_clear & (levels > threshold_otsu(levels[is_clear]))
    is_dim = is_clear & ~is_bright
    if not is_bright.any() or levels[is_bright].mean() - levels[is_dim].mean() < MIN_SECTION_CONTRAST:
        return candidate_mask
    section_mask = candidate_mask & close_gaps(remove_thin_parts(~is_bright, 2) & dilate_mask(is_dim, 1), gap_radius)
    inside_count = section_mask[*cell_indices.T].sum()
    expected_outside_count = (
        inside_count * np.count_nonzero(candidate_mask & ~section_mask) / max(np.count_nonzero(section_mask), 1)
    )
    has_background = (
        expected_outside_count >= MIN_EXPECTED_CELL_COUNT
        and len(cell_indices) - inside_count <= MAX_OUTSIDE_FRACTION * expected_outside_count
    )
    return section_mask if has_background else candidate_mask
