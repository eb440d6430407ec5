"""Calibration of a training set, which a model records in order to correct other images to match it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from histozoo.slides.calibration.image import REFERENCE_WHITE
from histozoo.slides.calibration.intensity import pool_ranges
from histozoo.slides.calibration.white_point import compute_model_gains, estimate_white_point, sample_colours
from histozoo.slides.opening import open_calibrated_slide
from histozoo.slides.read_options import MAX_TILE_SIZE, ReadOptions
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import RGB

MAX_SAMPLED_IMAGE_COUNT = 16
MAX_SAMPLED_TILE_COUNT = 256


def describe_training_images(paths: Iterable[Path], options: ReadOptions) -> dict[str, Any]:
    """Return the calibration fields of a `PatchSpec` for the majority modality, estimated from a sample of `paths`."""
    image_paths = list(paths)
    ranges = []
    white_points = []
    tile_colours = []
    image_count = 0
    for index in np.random.default_rng(0).permutation(len(image_paths))[:MAX_SAMPLED_TILE_COUNT].tolist():
        # An unreadable image is reported later, when the run opens it.
        with (
            suppress(HistozooError),
            open_calibrated_slide(image_paths[index], None, options.with_modality_detection()) as slide,
        ):
            is_tile = max(slide.size) <= MAX_TILE_SIZE
            if not is_tile:
                image_count += 1
            if slide.glow:
                ranges.append(slide.glow.intensity_ranges)
            elif is_tile:
                tile_colours.append(sample_colours(slide.calibration.thumbnail.image)[::3])
            else:
                white_points.append(_estimate_training_white_point(sample_colours(slide.calibration.thumbnail.image)))
        if image_count == MAX_SAMPLED_IMAGE_COUNT:
            break
    if len(ranges) > len(white_points) + len(tile_colours):
        return {"fluorescence": pool_ranges(ranges)}
    if not (white_points or tile_colours):
        return {}
    if tile_colours:
        # Few tiles show any background, so their colours are pooled.
        white_points += [_estimate_training_white_point(np.concatenate(tile_colours))] * len(tile_colours)
    red, green, blue = np.median(white_points, axis=0).round(1).tolist()
    white_point = options.white_point or (red, green, blue)
    is_near_reference = (compute_model_gains(white_point, REFERENCE_WHITE) == 1).all()
    return {"white_point": REFERENCE_WHITE if is_near_reference else white_point}


def _estimate_training_white_point(colours: np.ndarray) -> RGB:
    return estimate_white_point(colours).discount_tissue_gaps(REFERENCE_WHITE).blend_with_fallback(REFERENCE_WHITE)
