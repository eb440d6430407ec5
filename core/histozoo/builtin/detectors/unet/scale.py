"""Estimate the typical cell diameter in an image."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histozoo.builtin.detectors.unet.labels import Maps, measure_labels
from histozoo.cells.decoding import decode_maps, find_peaks
from histozoo.cells.maps import MapDetector
from histozoo.model.sampling import DETECTOR_SIZE_MULTIPLE_PX
from histozoo.slides.calibration.morphology import compute_ramp
from histozoo.slides.slide import Pixels

type Measurements = NDArray[np.float64]

DOWNSAMPLES = 2 ** np.arange(-1.5, 3.1, 0.5)  # for cells of 6 to 128 px
CROP_SIZE_PX = 256  # of the central crop of each sample, in network pixels
# At some scales, noise yields many low-confidence cells, so some confident cells are required.
MIN_CONFIDENT_CELL_COUNT = 5
CONFIDENCE_THRESHOLD = 0.7
# A scale with this many cells gets half weight: at too coarse a scale, a few glands are detected as cells.
HALF_WEIGHT_CELL_COUNT = 30
DEFAULT_DIAMETER_UM = 8
PROBE_DIAMETERS_UM = (16, 8, 32)
# At the default diameter the network handles cells of 5 to 13 um, and an estimate can be off by 25%. The estimate's
# weight therefore ramps from 0 to 1 over these ranges of the diameter and of the number of confident cells.
LARGE_DIAMETER_RAMP_UM = (13, 18)
SMALL_DIAMETER_RAMP_UM = (4, 3)
CONFIDENT_COUNT_RAMP = (2, 5)
DEFAULT_DIAMETER_RANGE_UM = 5.5, 10.5
STEPS_PER_OCTAVE = 4


def estimate_diameter_px(predict_maps: Callable[[Pixels], Maps], samples: Sequence[Pixels]) -> float | None:
    """Estimate the diameter from the detections at all scales. Return None if there are too few confident cells."""
    measurements_by_scale = [_measure_cells(predict_maps, samples, downsample) for downsample in DOWNSAMPLES]
    if (
        max((measurements[2] > CONFIDENCE_THRESHOLD).sum() for measurements in measurements_by_scale)
        < MIN_CONFIDENT_CELL_COUNT
    ):
        return None
    return _round_to_step(
        max(_compute_mean_diameter(measurements_by_scale), MapDetector.pixels_across * float(DOWNSAMPLES[0]))
    )


def estimate_diameter_um(predict_maps: Callable[[Pixels], Maps], samples: Sequence[Pixels], mpp: float) -> float:
    """Return the default diameter, unless the cells in `samples` clearly have a different size."""
    measurements_by_scale = []
    for probe_diameter_um in PROBE_DIAMETERS_UM:
        downsample = probe_diameter_um / mpp / MapDetector.pixels_across
        if downsample >= DOWNSAMPLES[0]:
            measurements = _measure_cells(predict_maps, samples, downsample)
            if measurements.size:
                measurements_by_scale.append(measurements)
        # The first scale is sufficient for most images.
        if probe_diameter_um == PROBE_DIAMETERS_UM[0] and measurements_by_scale:
            first_estimate_um = _compute_mean_diameter(measurements_by_scale) * mpp
            if DEFAULT_DIAMETER_RANGE_UM[0] < first_estimate_um < DEFAULT_DIAMETER_RANGE_UM[1]:
                return DEFAULT_DIAMETER_UM
    if not measurements_by_scale:
        return DEFAULT_DIAMETER_UM
    diameter_um = _compute_mean_diameter(measurements_by_scale) * mpp
    confident_count = sum((measurements[2] > CONFIDENCE_THRESHOLD).sum() for measurements in measurements_by_scale)
    weight = max(
        compute_ramp(diameter_um, *LARGE_DIAMETER_RAMP_UM), compute_ramp(diameter_um, *SMALL_DIAMETER_RAMP_UM)
    ) * compute_ramp(confident_count, *CONFIDENT_COUNT_RAMP)
    return _round_to_step(DEFAULT_DIAMETER_UM * (diameter_um / DEFAULT_DIAMETER_UM) ** weight)


def _round_to_step(diameter: float) -> float:
    """Round `diameter` on a log scale. A new scale changes borderline detections, so noise should rarely alter it."""
    return float(2 ** (np.round(STEPS_PER_OCTAVE * np.log2(diameter)) / STEPS_PER_OCTAVE))


def _compute_mean_diameter(measurements_by_scale: Sequence[Measurements]) -> float:
    """Return the weighted interquartile mean, which unlike a median changes continuously with the image.

    At too fine a scale the network detects specks inside cells, and at too coarse a scale it detects clumps. These
    have a small area or a low confidence, and so a low weight.
    """
    counts = np.array([measurements.shape[1] for measurements in measurements_by_scale])
    diameters, area_fractions, confidences = np.hstack(measurements_by_scale)
    weights = area_fractions * (confidences - 0.5) ** 2 * (counts / (counts + HALF_WEIGHT_CELL_COUNT)).repeat(counts)
    order = np.argsort(diameters)
    quantiles = np.r_[0, np.cumsum(weights[order])] / weights.sum()
    return float(np.exp(np.average(np.log(diameters[order]), weights=np.diff(quantiles.clip(0.25, 0.75)))))


def _measure_cells(
    predict_maps: Callable[[Pixels], Maps], samples: Sequence[Pixels], downsample: float
) -> Measurements:
    """Return `[3, cells]`: each cell's diameter in px, the fraction of the crop that it covers, and its confidence."""
    columns = []
    for sample in samples:
        maps = _predict_central_crop(predict_maps, sample, downsample)
        areas = measure_labels(decode_maps(maps))[1]
        diameters = 2 * downsample * np.sqrt(areas / np.pi)
        columns.append(np.stack([diameters, areas / maps[0].size, maps[0][find_peaks(maps[0])]]))
    return np.hstack(columns)


def _predict_central_crop(predict_maps: Callable[[Pixels], Maps], sample: Pixels, downsample: float) -> Maps:
    """Crop, resample and pad `sample` symmetrically about its centre, so that its orientation has no effect."""
    sample_size = np.array(sample.shape[1::-1])
    crop_size = (2 * (sample_size // (2 * downsample))).clip(2, CROP_SIZE_PX).astype(int)
    start = ((sample_size - crop_size * downsample) / 2).clip(0)
    box = (*start.tolist(), *(sample_size - start).tolist())
    crop = np.asarray(Image.fromarray(sample).resize(crop_size.tolist(), Image.Resampling.BILINEAR, box))
    left, top = (-crop_size % DETECTOR_SIZE_MULTIPLE_PX // 2).tolist()
    maps = predict_maps(np.pad(crop, [(top, top), (left, left), (0, 0)], "edge"))
    return maps[:, top : top + crop.shape[0], left : left + crop.shape[1]]
