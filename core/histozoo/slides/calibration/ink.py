"""Detection of pen ink and of an eyepiece's black rim in a brightfield image."""

from collections.abc import Iterator
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter

from histozoo.slides.calibration.morphology import Mask, close_gaps, dilate_mask, erode_mask, remove_thin_parts
from histozoo.slides.slide import Pixels

# In 8-bit levels of a white-balanced image.
MAX_BLACK_LEVEL = 85
MAX_BLACK_TINT = 22
MIN_INK_TINT = 35
MIN_RED_TINT = 90
MAX_INK_ROUGHNESS = 2
MAX_BACKGROUND_STAIN = 25
MIN_HALF_WIDTH_UM = 5
MIN_HALF_WIDTH_PX = 3
MIN_LENGTH_UM = 100
MIN_DOT_RADIUS_UM = 120
MIN_ELONGATION = 12  # area over the squared half-width; a disc has 3 and a square 4
MIN_SMOOTH_FRACTION = 0.3  # the texture of tissue shows through ink, so only part of a stroke is smooth
MAX_BROWN_FRINGE = 0.3  # how much the log ratio of red to blue may rise towards a black shape
MIN_TISSUE_FRACTION = 0.0005
MAX_TISSUE_RATIO = 3  # the largest ratio between two colour channels of stained tissue
MAX_TEXTURE_MPP = 4
MIN_BACKGROUND_FRACTION = 0.4
MAX_DOT_FILL = 0.9  # as a fraction of the bounding box
MIN_RIM_CORNER_COUNT = 3
MARGIN_PX = 2
FINE_RING_DISTANCE_PX = 10  # beyond the blurred edge of ink


def find_ink(pixels: Pixels, white_level: float, mpp: float, has_pen_colours: bool = False) -> Mask:
    """Return the mask of wide, textureless shapes in black or a pen colour.

    `pixels` are balanced to `white_level` and have `mpp` micrometres per pixel. `has_pen_colours` is whether the tissue
    may have a pen's colour, as collagen does in Sirius red and trichrome.
    """
    radius = max(round(MIN_HALF_WIDTH_UM / mpp), MIN_HALF_WIDTH_PX)
    ink_mask = np.zeros(pixels.shape[:2], bool)
    is_smooth = None
    # Most images have no region of these colours, which a subsample is enough to show.
    if not any(erode_mask(mask, 1).any() for mask in _match_ink_colours(pixels[::radius, ::radius])):
        return ink_mask
    is_black, is_green_or_blue, is_red = _match_ink_colours(pixels)
    min_channel = reduce(np.minimum, np.moveaxis(pixels, 2, 0))
    ink_colours = []
    for is_coloured in (is_black, is_green_or_blue, is_red):
        interiors = erode_mask(is_coloured, radius)
        if not interiors.any():
            continue
        if is_smooth is None:
            is_smooth = _compute_roughness(min_channel) <= MAX_INK_ROUGHNESS
        if not erode_mask(interiors & is_smooth, 1).any():
            continue
        for box, shape_mask in _find_strokes(dilate_mask(interiors, radius), is_smooth, mpp):
            if is_coloured is is_black and _has_brown_fringe(pixels[box], shape_mask):
                continue
            # At a resolution too coarse to show cells, blood and collagen are smooth too, but tissue surrounds them.
            if is_coloured is not is_black and (has_pen_colours or mpp > MAX_TEXTURE_MPP):
                distance = MARGIN_PX if mpp > MAX_TEXTURE_MPP else FINE_RING_DISTANCE_PX
                ring_mask = dilate_mask(shape_mask, distance + 2 * MARGIN_PX) & ~dilate_mask(shape_mask, distance)
                is_background = min_channel[box][ring_mask] >= white_level - MAX_BACKGROUND_STAIN
                if is_background.sum() < MIN_BACKGROUND_FRACTION * len(is_background):
                    continue
            # Erosion removed the shape's corners and tips, and its edge is blurred.
            ink_mask[box] |= dilate_mask(
                shape_mask | (is_coloured[box] & dilate_mask(shape_mask, 2 * radius)), MARGIN_PX
            )
            if is_coloured is not is_black:
                ink_colours.append(np.median(pixels[box][shape_mask & is_smooth[box]], axis=0))
    if is_smooth is None or not ink_mask.any():
        return ink_mask
    for colour in np.unique(np.round(np.reshape(ink_colours, (-1, 3)), -1), axis=0):
        ink_mask |= _extend_ink_over_tissue(pixels, ink_mask, colour, radius)
    # If the image has no other tissue, the uniformly coloured regions are the specimen.
    is_tissue = (min_channel < white_level - MAX_BACKGROUND_STAIN) & ~is_smooth
    is_tissue &= ~dilate_mask(
        ink_mask | remove_thin_parts(is_black | is_green_or_blue | is_red, radius), radius + MARGIN_PX
    )
    if is_tissue.mean() < MIN_TISSUE_FRACTION:
        return np.zeros_like(ink_mask)
    return ink_mask


def _match_ink_colours(pixels: Pixels) -> tuple[Mask, Mask, Mask]:
    """Return three masks: the black pixels, the green or blue pixels, and the red pixels."""
    red, green, blue = (pixels[..., channel].astype(np.int16) for channel in range(3))
    min_channel = reduce(np.minimum, (red, green, blue))
    max_channel = reduce(np.maximum, (red, green, blue))
    is_black = (max_channel <= MAX_BLACK_LEVEL) & (max_channel - min_channel <= MAX_BLACK_TINT)
    # Green and blue ink absorb red most. Red ink, unlike eosin, absorbs blue as much as green.
    is_green_or_blue = (
        (max_channel - red >= MIN_INK_TINT) & (red <= green + MIN_INK_TINT // 2) & (4 * red < 3 * max_channel)
    )
    is_red = (red - np.maximum(green, blue) >= MIN_RED_TINT) & (np.abs(green - blue) <= MIN_INK_TINT)
    return is_black, is_green_or_blue, is_red


def _extend_ink_over_tissue(pixels: Pixels, ink_mask: Mask, colour: NDArray[np.float64], radius: int) -> Mask:
    """Return the mask of where strokes of `colour` continue over tissue, which darkens them and shifts their hue."""
    from scipy import ndimage

    min_ratio = max(colour.max() / max(colour.min(), 1) / MAX_TISSUE_RATIO, 1)
    is_covered = (pixels <= colour + MAX_BACKGROUND_STAIN).all(axis=2)
    is_covered &= pixels[..., colour.argmax()] >= min_ratio * pixels[..., colour.argmin()]
    is_covered = remove_thin_parts(close_gaps(is_covered, 1), radius)
    labels, _ = ndimage.label(is_covered | ink_mask)
    return dilate_mask(is_covered & np.isin(labels, labels[ink_mask]), MARGIN_PX)


def _compute_roughness(values: Pixels) -> Pixels:
    image = Image.fromarray(values)
    return np.asarray(ImageChops.difference(image, image.filter(ImageFilter.BoxBlur(3))).filter(ImageFilter.BoxBlur(1)))


def _find_strokes(candidates: Mask, is_smooth: Mask, mpp: float) -> Iterator[tuple[tuple[slice, ...], Mask]]:
    """Yield the padded bounding box and the mask of each shape that is too long or too large to be a cell."""
    from scipy import ndimage

    labels, _ = ndimage.label(candidates)
    corner_labels = labels[np.ix_([0, -1], [0, -1])]
    for label, tight_box in enumerate(ndimage.find_objects(labels), start=1):
        box = tuple(slice(max(part.start - 16, 0), part.stop + 16) for part in tight_box)
        shape_mask = labels[box] == label
        # A rim may show only in the corners, where it is neither long nor thin.
        is_rim = label in corner_labels and np.count_nonzero(corner_labels) >= MIN_RIM_CORNER_COUNT
        lengths = np.array([part.stop - part.start for part in tight_box])
        is_long = lengths.max() * mpp >= MIN_LENGTH_UM or (lengths == labels.shape).any()
        if not (is_rim or is_long) or is_smooth[box][shape_mask].mean() < MIN_SMOOTH_FRACTION:
            continue
        half_width = ndimage.distance_transform_edt(np.pad(shape_mask, 1)).max()
        is_dot = half_width * mpp >= MIN_DOT_RADIUS_UM and shape_mask.sum() <= MAX_DOT_FILL * lengths.prod()
        if is_rim or is_dot or shape_mask.sum() >= MIN_ELONGATION * half_width**2:
            yield box, shape_mask


def _has_brown_fringe(pixels: Pixels, shape_mask: Mask) -> bool:
    """Detect dense DAB and melanin, which are black but turn brown at their edges. Ink and shadows only darken."""
    dilated_mask = dilate_mask(shape_mask, MARGIN_PX + 1)
    fringe = dilated_mask & ~shape_mask
    surroundings = dilate_mask(dilated_mask, 8) & ~dilate_mask(dilated_mask, 4)
    if not (fringe.any() and surroundings.any()):
        return False
    return _compute_brownness(pixels[fringe]) - _compute_brownness(pixels[surroundings]) > MAX_BROWN_FRINGE


def _compute_brownness(colours: NDArray[np.uint8]) -> float:
    return float(np.median(np.log((colours[:, 0] + 16.0) / (colours[:, 2] + 16.0))))
