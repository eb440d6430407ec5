"""Segmentation of tissue from background in a white-balanced brightfield image with any stain."""

from functools import reduce

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter

from histozoo.slides.calibration.background import BackgroundModel, estimate_background
from histozoo.slides.calibration.morphology import Mask, close_gaps, dilate_mask, erode_mask, remove_thin_parts
from histozoo.slides.calibration.unstained import estimate_unstained_coverage
from histozoo.utils.geometry import PatchSpec

MIN_BACKGROUND_FRACTION = 0.01  # the fraction of the image that is needed to estimate the background colour
# Closing gaps keeps adipose tissue, whose cells are empty.
GAP_RADIUS_UM = 30
MIN_GAP_RADIUS_PX = 3
MAX_VACUOLE_AREA_UM2 = 50_000  # a diameter of 250 um, above that of any adipocyte
HALO_RADIUS = 2
FRINGE_UM = 8
NOISE_MARGIN = 3

# In 8-bit levels.
MIN_BACKGROUND_LEVEL = 160
MAX_GREY_TINT = 8
MAX_BACKGROUND_TINT = 25
MAX_BACKGROUND_ROUGHNESS = 1
MIN_STAIN_CONTRAST = 10
TYPICAL_BACKGROUND_LEVEL = 240
JPEG_ERROR = 4
MAX_UNSCANNED_LEVEL = 6
MIN_PADDING_LEVEL = 253


def find_tissue(
    image: Image.Image, detailed_image: Image.Image, is_valid: Mask, mpp: float, patch: PatchSpec | None
) -> NDArray[np.uint8]:
    """Return the tissue coverage of each pixel of `image`, from 0 to 255, for a model with the input `patch`.

    `image` has `mpp` micrometres per pixel. `detailed_image` is the same image before downsampling.
    """
    is_scanned = reduce(np.maximum, map(np.asarray, image.split())) > MAX_UNSCANNED_LEVEL
    is_stained = _find_stain(image, detailed_image) & is_scanned
    if not is_valid.all():
        # Ink has a blurred fringe, which counts as tissue only where it adjoins other tissue.
        fringe_width = round(FRINGE_UM / mpp) + 2
        is_clear = is_stained & erode_mask(is_valid, fringe_width)
        is_stained &= dilate_mask(is_clear, fringe_width + 2) & dilate_mask(is_valid, 1)
    if patch and patch.measures_vacuoles:
        return np.uint8(255) * _fill_vacuoles(is_stained, mpp)
    gap_radius = max(round(GAP_RADIUS_UM / mpp), MIN_GAP_RADIUS_PX)
    # Without padding, a narrow gap between the tissue and the image's border is closed too.
    padding = gap_radius if patch and patch.is_quantitative else 0
    closed_mask = close_gaps(np.pad(is_stained, padding, "edge"), gap_radius)[padding:, padding:]
    # Closing also creates thin lines between specks of dust.
    is_tissue = is_stained | remove_thin_parts(closed_mask[: image.height, : image.width], 1)
    coverage = np.uint8(255) * is_tissue
    is_valid = is_valid & (is_scanned | is_tissue)
    if is_stained.any() and (is_valid & ~is_tissue).any():
        coverage = np.maximum(coverage, estimate_unstained_coverage(image, is_stained, is_valid, mpp, gap_radius))
    return coverage


def _fill_vacuoles(is_stained: Mask, mpp: float) -> Mask:
    """Fill the holes that may be vacuoles. Unlike closing, this adds none of the background around a section."""
    from scipy import ndimage

    holes, hole_count = ndimage.label(~is_stained)
    areas_um2 = np.bincount(holes.ravel(), minlength=hole_count + 1) * mpp**2
    # A small hole at an edge or a corner of the image may be a vacuole that is cut off.
    edge_counts = np.zeros(hole_count + 1, int)
    for edge in (holes[0], holes[-1], holes[:, 0], holes[:, -1]):
        edge_counts[np.unique(edge)] += 1
    is_tissue = (edge_counts <= 2) & (areas_um2 * 4**edge_counts <= MAX_VACUOLE_AREA_UM2)
    is_tissue[0] = True
    return is_tissue[holes]


def _find_stain(image: Image.Image, detailed_image: Image.Image) -> Mask:
    """Return the mask of the pixels of `image` that are darker than the background in any colour channel."""
    channels = [np.asarray(channel) for channel in image.split()]
    red, green, blue = channels
    min_channel = np.minimum(np.minimum(red, green), blue)
    max_channel = np.maximum(np.maximum(red, green), blue)
    grey = image.convert("L")
    roughness = ImageChops.difference(grey, grey.filter(ImageFilter.BoxBlur(1))).filter(ImageFilter.BoxBlur(1))
    is_blank = (np.asarray(roughness) <= MAX_BACKGROUND_ROUGHNESS) & (min_channel >= MIN_BACKGROUND_LEVEL)
    tint = max_channel - min_channel

    # Prefer grey background to the white that scanners pad with. A photo that is all tissue is compared with white.
    candidates = (
        is_blank & (tint <= MAX_GREY_TINT) & (min_channel < MIN_PADDING_LEVEL),
        is_blank & (tint <= MAX_BACKGROUND_TINT),
    )
    background_mask = next((mask for mask in candidates if mask.mean() > MIN_BACKGROUND_FRACTION), None)
    medians = [255 if background_mask is None else np.median(channel[background_mask]) for channel in channels]
    median_colour = np.array(medians, np.uint8)
    background = estimate_background(detailed_image, median_colour)
    background_levels = list(median_colour) if background is None else background.render_channels(image.size)
    stain_contrast = reduce(
        np.maximum,
        (level - np.minimum(channel, level) for channel, level in zip(channels, background_levels, strict=True)),
    )
    # Next to dark tissue, JPEG compression and downsampling leave a faint halo on the background.
    halo = np.asarray(Image.fromarray(stain_contrast).filter(ImageFilter.BoxBlur(HALO_RADIUS))) // 2
    threshold = (
        MIN_STAIN_CONTRAST
        if background is None
        else _compute_stain_threshold(background, background_levels, stain_contrast)
    )
    is_stained = stain_contrast > np.maximum(halo, threshold)
    # Uniform grey is background at any level: a slide can have both a grey background and white padding.
    return is_stained & ~(is_blank & (tint <= MAX_GREY_TINT))


def _compute_stain_threshold(
    background: BackgroundModel, background_levels: list[NDArray[np.uint8]], stain_contrast: NDArray[np.uint8]
) -> NDArray[np.uint8]:
    """Return each pixel's threshold: proportional to the illumination, as absorption is, but above the noise."""
    noise = NOISE_MARGIN * np.percentile(background.sample_background(stain_contrast), 90)
    contrast_by_level = np.arange(256) * MIN_STAIN_CONTRAST / TYPICAL_BACKGROUND_LEVEL
    thresholds = contrast_by_level.clip(max(noise, JPEG_ERROR), 255).astype(np.uint8)
    return thresholds[reduce(np.maximum, background_levels)]
