"""Calibrate shifts of the network's two logits on annotations, so that the optimal threshold is 0.5."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit

from histozoo.builtin.detectors.unet.labels import Maps, compute_area_ratios, measure_labels
from histozoo.cells.decoding import decode_maps
from histozoo.cells.matching import match_points
from histozoo.contract.fitting import MarkedImage

MAX_MATCH_DISTANCE_PX = 6  # 3 um
INSIDE_SHIFTS = np.linspace(-1, 1.5, 11)
MAX_SPARSE_SHIFT = 0.8
MIN_SPARSE_RECALL = 0.9
MIN_RELIABLE_COUNT = 20  # of matched cells, for an estimate of their area


def fit_inside_shift(images: Sequence[MarkedImage], maps: Sequence[Maps], centre_shift: float) -> float:
    """Return the inside shift that reproduces the annotated cell areas, or 0 if there are too few contours."""
    pairs = zip(images, maps, strict=True)
    contour_pairs = [(image.outlines, image_maps) for image, image_maps in pairs if image.outlines.any()]
    area_errors = []
    for inside_shift in INSIDE_SHIFTS:
        ratios_by_image = (
            compute_area_ratios(labels, decode_maps(shift_logits(image_maps, centre_shift, inside_shift)))
            for labels, image_maps in contour_pairs
        )
        ratios = np.concatenate([[], *ratios_by_image])
        area_errors.append(abs(np.log(np.median(ratios))) if len(ratios) >= MIN_RELIABLE_COUNT else np.inf)
    return 0.0 if min(area_errors) == np.inf else float(INSIDE_SHIFTS[np.argmin(area_errors)])


def fit_sparse_centre_shift(images: Sequence[MarkedImage], maps: Sequence[Maps]) -> float:
    """Return the smallest centre shift that detects most of the detectable annotations in partly annotated images.

    The shift is never negative, because annotators select the clearest cells, and the fainter ones are cells too.
    """
    shifts = np.linspace(0, MAX_SPARSE_SHIFT, 9)
    match_counts = np.zeros(len(shifts))
    for image, image_maps in zip(images, maps, strict=True):
        for index, shift in enumerate(shifts):
            centroids, _ = measure_labels(decode_maps(shift_logits(image_maps, shift)))
            match_counts[index] += (match_points(image.centres, centroids, MAX_MATCH_DISTANCE_PX) >= 0).sum()
    return float(shifts[np.argmax(match_counts >= MIN_SPARSE_RECALL * match_counts.max())])


def shift_logits(maps: Maps, centre_shift: float, inside_shift: float = 0) -> Maps:
    return expit(logit(maps) + np.array([centre_shift, inside_shift], np.float32)[:, None, None])
