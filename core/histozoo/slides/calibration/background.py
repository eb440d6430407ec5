"""Estimation of the background (empty glass) across a photo whose illumination is dim, tinted or uneven."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

type Floats = NDArray[np.float64]

LUMA_WEIGHTS = np.array([0.3, 0.59, 0.11])
BLOCKS_PER_SIDE = 56
BLOCK_SIZE = 3
MIN_DOWNSAMPLE = 3  # averaging this many pixels along each axis keeps camera noise from counting as texture
OPEN_AREA_RADIUS = 3  # in blocks
MAX_BRIGHTER_RATIO = 0.35  # blocks that are brighter than the background, per background block
MAX_SLOPE_RATIO = 0.05  # blocks that are just below a brightness plateau, per block on the plateau
POLYNOMIAL_DEGREE = 4
REGULARISATION_WEIGHT = 1e-5
MAX_FIT_ITERATIONS = 4

# Fractions of the image's area.
MIN_SMOOTH_FRACTION = 0.03
SUFFICIENT_SMOOTH_FRACTION = 0.25
MIN_OPEN_AREA_FRACTION = 0.005
MIN_PLATEAU_FRACTION = 0.1

# Fractions of the illumination.
MAX_ROUGHNESS = 0.02
BASE_ROUGHNESS_THRESHOLD = 0.003
MAX_RESIDUAL = 0.0055
MAX_PINK_RESIDUAL = 0.0035
HUE_TOLERANCE = 0.08
FIT_TOLERANCE = 0.02
BRIGHTER_TOLERANCE = 0.06
MIN_RELATIVE_BRIGHTNESS = 0.2
MIN_CHANNEL_RATIO = 0.35
MIN_GREEN_RATIO = 0.8

# In 8-bit levels.
MIN_ILLUMINATION_LEVEL = 40
CLIPPED_LEVEL = 253
JPEG_ERROR = 0.5
ROUNDING_ERROR = 1.5
UNIFORMITY_TOLERANCE = 5
MAX_GREY_TINT = 8


@dataclass(frozen=True)
class BackgroundModel:
    illumination: Floats
    """The colour that the background would have in each block of the image, as `[rows, columns, 3]`."""
    background_mask: NDArray[np.bool_]
    """The blocks in which the background is visible."""

    def render_channels(self, size: tuple[int, int]) -> list[NDArray[np.uint8]]:
        """Return the background's red, green and blue planes for an image of `size` (width, height)."""
        planes = np.moveaxis(self.illumination.round().astype(np.uint8), 2, 0)
        return [np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR)) for plane in planes]

    def sample_background(self, values: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return one of `values`, an image plane of any size, from each background block."""
        centres = (np.argwhere(self.background_mask) + 0.5) * values.shape / self.background_mask.shape
        rows, columns = centres.astype(np.intp).T
        return values[rows, columns]


def estimate_background(image: Image.Image, expected_colour: NDArray[np.uint8]) -> BackgroundModel | None:
    """Fit the illumination to the smooth, bright parts of `image`.

    Return None if those parts are not background, or if they all have `expected_colour`.
    """
    downsample = max(max(image.size) // (BLOCKS_PER_SIDE * BLOCK_SIZE), MIN_DOWNSAMPLE)
    if min(image.size) < 4 * downsample * BLOCK_SIZE:
        return None
    reduced_image = image.reduce(downsample)
    colours = np.asarray(reduced_image.reduce(BLOCK_SIZE), np.float64)
    is_smooth = _find_smooth_blocks(reduced_image)
    is_unclipped = is_smooth & (colours < CLIPPED_LEVEL).any(axis=2)
    if (
        is_unclipped.mean() < MIN_SMOOTH_FRACTION
        or np.abs(colours[is_unclipped] - expected_colour).max() <= UNIFORMITY_TOLERANCE
    ):
        return None

    smooth_colours = colours[is_unclipped]
    brightest_indices = np.argsort(smooth_colours.sum(axis=1))[-len(smooth_colours) // 20 :]
    light_colour = smooth_colours[brightest_indices].mean(axis=0)
    if not (_is_plausible_light_colour(light_colour) and _has_open_area(is_smooth)):
        return None
    background = _fit_illumination(colours, is_unclipped, light_colour)
    if (
        background is None
        or _has_large_residuals(background, colours, light_colour)
        or _has_brighter_regions(background, colours, light_colour)
    ):
        return None
    return background


def _has_large_residuals(background: BackgroundModel, colours: Floats, light_colour: Floats) -> bool:
    """Detect muscle and other uniform tissue, which deviates more from the fitted illumination than background does."""
    observed_luma = colours[background.background_mask] @ LUMA_WEIGHTS
    fitted_luma = background.illumination[background.background_mask] @ LUMA_WEIGHTS
    residual = np.median(np.abs(observed_luma - fitted_luma)) / (fitted_luma.mean() + MIN_ILLUMINATION_LEVEL)
    red, green, blue = light_colour.tolist()
    could_be_eosin = green < max(0.95 * min(red, blue), 0.7 * red)
    return bool(residual > (MAX_PINK_RESIDUAL if could_be_eosin else MAX_RESIDUAL))


def _has_brighter_regions(background: BackgroundModel, colours: Floats, light_colour: Floats) -> bool:
    """Detect smooth tissue by the regions that are brighter than it, since stain can only absorb light."""
    max_colour = background.illumination.max(axis=(0, 1)) * (1 + BRIGHTER_TOLERANCE) + ROUNDING_ERROR
    is_brighter = (colours > max_colour).any(axis=2)
    is_white = (colours >= CLIPPED_LEVEL).all(axis=2)
    # Next to grey, pure white is a scanner's padding. Next to a colour, it is the background.
    if np.ptp(light_colour) > MAX_GREY_TINT and (is_brighter & is_white).mean() > MIN_SMOOTH_FRACTION:
        return True
    return bool((is_brighter & ~is_white).sum() > MAX_BRIGHTER_RATIO * background.background_mask.sum())


def _find_smooth_blocks(reduced_image: Image.Image) -> NDArray[np.bool_]:
    """Return the mask of the blocks without texture. A gradual change of illumination does not count as texture."""
    grey = reduced_image.convert("L").convert("F")
    brightness = np.asarray(grey.reduce(BLOCK_SIZE))
    fine_roughness = np.asarray(Image.fromarray(_compute_roughness(np.asarray(grey))).reduce(BLOCK_SIZE))
    roughness = (fine_roughness + _compute_roughness(brightness)) / (brightness + MIN_ILLUMINATION_LEVEL)
    is_lit = brightness > MIN_ILLUMINATION_LEVEL / 2
    # Pale tissue is nearly smooth too, so the smoothest blocks set the threshold.
    sorted_roughness = np.sort(np.where(is_lit & (brightness < CLIPPED_LEVEL), roughness, 1), axis=None)
    base_roughness = sorted_roughness[int(MIN_SMOOTH_FRACTION * brightness.size)]
    threshold = BASE_ROUGHNESS_THRESHOLD + 2 * base_roughness + JPEG_ERROR / (brightness + MIN_ILLUMINATION_LEVEL)
    is_smooth: NDArray[np.bool_] = is_lit & (roughness <= np.minimum(threshold, MAX_ROUGHNESS))
    # Tissue has smooth blocks by chance, but they are isolated.
    return _erode_cross(is_smooth)


def _has_open_area(is_smooth: NDArray[np.bool_]) -> bool:
    """Distinguish a wide area of background from the small gaps in an image that is all tissue."""
    interior = is_smooth
    for _ in range(OPEN_AREA_RADIUS):
        interior = _erode_cross(interior)
    return bool(interior.mean() >= MIN_OPEN_AREA_FRACTION or is_smooth.mean() >= SUFFICIENT_SMOOTH_FRACTION)


def _erode_cross(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    padded_mask = np.pad(mask, 1, mode="edge")
    return mask & padded_mask[:-2, 1:-1] & padded_mask[2:, 1:-1] & padded_mask[1:-1, :-2] & padded_mask[1:-1, 2:]


def _compute_roughness(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the absolute difference between each of `values` and the mean of its four neighbours."""
    deviations = np.zeros_like(values)
    deviations[1:-1] = values[1:-1] - (values[:-2] + values[2:]) / 2
    deviations[:, 1:-1] += values[:, 1:-1] - (values[:, :-2] + values[:, 2:]) / 2
    return np.abs(deviations) / 2


def _is_plausible_light_colour(colour: Floats) -> bool:
    """Distinguish a colour cast from a dense stain, and from eosin and haematoxylin, which absorb green."""
    red, green, blue = colour.tolist()
    is_pale = colour.min() >= MIN_CHANNEL_RATIO * colour.max() and green >= MIN_GREEN_RATIO * min(red, blue)
    return bool(is_pale and colour.max() >= MIN_ILLUMINATION_LEVEL)


def _fit_illumination(colours: Floats, is_smooth: NDArray[np.bool_], light_colour: Floats) -> BackgroundModel | None:
    """Fit a regularised polynomial surface to the smooth blocks, iteratively excluding those darker than the fit."""
    smooth_colours = colours[is_smooth]
    relative_brightness = smooth_colours.sum(axis=1, keepdims=True) / light_colour.sum()
    hue_errors = np.abs(smooth_colours - relative_brightness * light_colour)
    has_same_hue = (hue_errors <= HUE_TOLERANCE * smooth_colours + ROUNDING_ERROR).all(axis=1)
    is_background = has_same_hue & (relative_brightness[:, 0] >= MIN_RELATIVE_BRIGHTNESS)
    # Illumination falls off gradually. Blocks a distinct step below a uniform plateau are unstained tissue.
    luma_deficit = (light_colour - smooth_colours) @ LUMA_WEIGHTS
    is_plateau = luma_deficit <= UNIFORMITY_TOLERANCE / 2
    is_slope = (luma_deficit > UNIFORMITY_TOLERANCE / 2) & (luma_deficit <= UNIFORMITY_TOLERANCE)
    if (
        is_plateau.sum() >= MIN_PLATEAU_FRACTION * is_smooth.size
        and is_slope.sum() < MAX_SLOPE_RATIO * is_plateau.sum()
    ):
        is_background = is_plateau
    y_basis, x_basis = (
        np.vander(np.linspace(-1, 1, length), POLYNOMIAL_DEGREE + 1, increasing=True) for length in is_smooth.shape
    )
    y_power, x_power = np.nonzero(
        np.add.outer(range(POLYNOMIAL_DEGREE + 1), range(POLYNOMIAL_DEGREE + 1)) <= POLYNOMIAL_DEGREE
    )
    terms = y_basis[:, None, y_power] * x_basis[None, :, x_power]
    smooth_terms = terms[is_smooth]
    # Without a penalty on the higher orders, the surface oscillates where no background constrains it.
    penalty = np.diag(REGULARISATION_WEIGHT * len(smooth_colours) * (y_power + x_power) ** 2.0)
    for _ in range(MAX_FIT_ITERATIONS):
        if is_background.sum() < MIN_SMOOTH_FRACTION * is_smooth.size:
            return None
        background_terms = smooth_terms[is_background]
        normal_matrix = background_terms.T @ background_terms + penalty
        weights = np.linalg.solve(normal_matrix, background_terms.T @ smooth_colours[is_background])
        fitted_colours = smooth_terms @ weights
        previous_mask = is_background
        is_background = (smooth_colours >= fitted_colours * (1 - FIT_TOLERANCE) - ROUNDING_ERROR).all(axis=1)
        # Far from the background the surface is extrapolated, so being brighter than it is not sufficient.
        max_colours = fitted_colours * (1 + FIT_TOLERANCE) + ROUNDING_ERROR
        is_background &= has_same_hue | (smooth_colours <= max_colours).all(axis=1)
        if np.array_equal(is_background, previous_mask):
            break
    if is_background.sum() < MIN_SMOOTH_FRACTION * is_smooth.size:
        return None
    background_mask = np.zeros_like(is_smooth)
    background_mask[is_smooth] = is_background
    min_colour = 0.85 * smooth_colours[is_background].min(axis=0)
    return BackgroundModel((terms @ weights).clip(min_colour, 255), background_mask)
