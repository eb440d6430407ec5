"""Detection of scale bars that camera software has burnt into an image, with their labels and boxes."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

from histozoo.slides.calibration.morphology import Mask, find_runs
from histozoo.slides.slide import Box, Pixels, Slide

MAX_IMAGE_PIXELS = 60_000_000
MIN_IMAGE_SIZE = 200
BAND_FRACTION = 0.25  # the fraction of the height that is searched, at the top and at the bottom
MIN_BAR_LENGTH = 24
BAR_LENGTH_FRACTIONS = (0.02, 0.6)
MIN_BAR_ASPECT = 4
MIN_BAR_FILL = 0.9
# In 8-bit levels.
MIN_EDGE_CONTRAST = 45
MAX_COLOUR_ERROR = 40
MAX_BOX_ERROR = 12
# In an overlay, each of red, green and blue is either off or fully on.
MAX_OFF_LEVEL = 60
MIN_ON_LEVEL = 225
MIN_BOX_FILL = 0.95
MARGIN_PX = 3


def find_overlays(slide: Slide) -> list[Box]:
    """Return the bounding boxes of the scale bars in an RGB `slide`. A pyramidal scan has none."""
    height, width = slide.size
    if len(slide.levels) > 1 or height * width > MAX_IMAGE_PIXELS or min(height, width) < MIN_IMAGE_SIZE:
        return []
    band_height = math.ceil(BAND_FRACTION * height)
    boxes = []
    min_length = max(MIN_BAR_LENGTH, round(BAR_LENGTH_FRACTIONS[0] * width))
    for band_top in (0, height - band_height):
        band = slide.levels[0].read(band_top, 0, band_height, width, lambda _: None)
        filled_boxes = {bar: _find_filled_box(band, bar) for bar in _find_bars(band, min_length)}
        for bar, filled_box in filled_boxes.items():
            # The strip of a box next to its bar looks like a bar too.
            if not filled_box and any(_has_overlap(bar, other) for other in filled_boxes.values() if other):
                continue
            top, left, bottom, right = filled_box or _add_label(band, bar)
            top = max(band_top + top - MARGIN_PX, 0)
            left = max(left - MARGIN_PX, 0)
            boxes.append((top, left, min(band_top + bottom + MARGIN_PX, height), min(right + MARGIN_PX, width)))
    return list(dict.fromkeys(boxes))


def rasterize_overlays(boxes: list[Box], shape: tuple[int, int], downsample: tuple[float, float]) -> Mask:
    """Return the mask of the pixels that `boxes` overlap, in an image of `shape` reduced by `downsample`."""
    downsample_y, downsample_x = downsample
    mask = np.zeros(shape, bool)
    for top, left, bottom, right in boxes:
        rows = slice(int(top / downsample_y), math.ceil(bottom / downsample_y))
        columns = slice(int(left / downsample_x), math.ceil(right / downsample_x))
        mask[rows, columns] = True
    return mask


def _find_bars(band: Pixels, min_length: int) -> Iterator[Box]:
    """Yield the solid rectangles of a saturated colour whose long edges are exactly horizontal and sharp."""
    grey = np.asarray(Image.fromarray(band).convert("L"), np.int16)
    gradients = grey[2:] - grey[:-2]
    edges = [find_runs(sign * gradients >= MIN_EDGE_CONTRAST, min_length) for sign in (1, -1)]
    if not all(edge.any() for edge in edges):
        return
    rows, columns = np.nonzero(edges[0] | edges[1])
    edge_codes = _encode_colours(band[np.r_[rows, rows + 2], np.tile(columns + min_length // 2, 2)])
    codes = sorted(set(edge_codes.tolist()) - {-1})
    colour_codes = _encode_colours(band) if codes else None
    for code in codes:
        from scipy import ndimage

        # Only long runs are kept, which removes end ticks and adjacent cells.
        labels, _ = ndimage.label(find_runs(colour_codes == code, min_length))
        for label, (row_slice, column_slice) in enumerate(ndimage.find_objects(labels), start=1):
            top = row_slice.start
            left = column_slice.start
            bottom = row_slice.stop
            right = column_slice.stop + min_length - 1
            is_inside = top >= 3 and bottom <= len(band) - 3 and left > 0 and right < band.shape[1]
            has_bar_length = MIN_BAR_ASPECT * (bottom - top) <= right - left <= BAR_LENGTH_FRACTIONS[1] * band.shape[1]
            if not (is_inside and has_bar_length):
                continue
            row_lengths = (labels[row_slice, column_slice] == label).sum(axis=1) + min_length - 1
            contrasts = np.abs(grey[[top - 3, bottom + 2], left:right] - grey[(top + bottom) // 2, left:right])
            is_sharp = (contrasts >= MIN_EDGE_CONTRAST).mean(axis=1).min() >= 0.7
            if is_sharp and row_lengths.mean() >= MIN_BAR_FILL * (right - left):
                yield top, left, bottom, right


def _encode_colours(pixels: Pixels) -> np.ndarray:
    """Return a bit for each channel that is fully on, or -1 where any channel is neither off nor fully on."""
    codes = np.zeros(pixels.shape[:-1], np.int8)
    for bit, channel in enumerate(np.ascontiguousarray(np.moveaxis(pixels, -1, 0))):
        is_on = channel >= MIN_ON_LEVEL
        codes |= is_on.view(np.int8) << bit
        codes |= -(~is_on & (channel > MAX_OFF_LEVEL)).view(np.int8)
    return codes


def _add_label(band: Pixels, bar: Box) -> Box:
    """Return the box of `bar`, extended over the nearby text and ticks of the same colour."""
    from scipy import ndimage

    top, left, bottom, right = bar
    colour = np.median(band[top:bottom, left:right], axis=(0, 1))
    distance = max((right - left) // 2, 2 * MIN_BAR_LENGTH)
    first_row = max(top - distance, 0)
    first_column = max(left - distance, 0)
    window = band[first_row : bottom + distance, first_column : right + distance]
    labels, _ = ndimage.label(np.abs(window - colour).max(axis=2) <= MAX_COLOUR_ERROR, np.ones((3, 3)))
    for row_slice, column_slice in ndimage.find_objects(labels):
        is_inside = (
            row_slice.start
            and column_slice.start
            and row_slice.stop < len(labels)
            and column_slice.stop < labels.shape[1]
        )
        if is_inside and row_slice.stop - row_slice.start >= 5:
            top = min(top, first_row + row_slice.start)
            bottom = max(bottom, first_row + row_slice.stop)
            left = min(left, first_column + column_slice.start)
            right = max(right, first_column + column_slice.stop)
    return top, left, bottom, right


def _has_overlap(first: Box, second: Box) -> bool:
    return first[0] < second[2] and second[0] < first[2] and first[1] < second[3] and second[1] < first[3]


def _find_filled_box(band: Pixels, bar: Box) -> Box | None:
    """Return the filled rectangle that `bar` is drawn on, or None."""
    from scipy import ndimage

    top, left, bottom, right = bar
    colour = np.median(band[[top - 3, bottom + 2], left:right], axis=(0, 1))
    labels, _ = ndimage.label(ndimage.binary_fill_holes(np.abs(band - colour).max(axis=2) <= MAX_BOX_ERROR))
    label = labels[top, (left + right) // 2]
    if not label:
        return None
    # The opening removes gaps in the tissue that touch the box.
    box_mask = ndimage.binary_opening(labels == label, np.ones((1, right - left)))
    rows, columns = (np.flatnonzero(box_mask.any(axis=axis)) for axis in (1, 0))
    if not len(rows) or len(columns) > BAR_LENGTH_FRACTIONS[1] * band.shape[1]:
        return None
    is_rectangle = box_mask.sum() >= MIN_BOX_FILL * len(rows) * len(columns)
    return (int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1) if is_rectangle else None
