"""Segment stained pixels into a label image, at a scale where a typical cell has the diameter DIAMETER_PX.

Every step has a bounded receptive field, so a block with a margin gives the same cells as the whole slide.
Centres come from a sliding band filter (Quelhas et al., IEEE Trans. Med. Imaging 29:1463, 2010), which detects
touching nuclei and nuclei with a pale interior, where a threshold alone fails.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.segmentation import watershed

from histozoo.builtin.detectors.watershed import Watershed
from histozoo.builtin.detectors.watershed.stains import StainProfile

Floats = NDArray[np.float32]

DIAMETER_PX = Watershed.pixels_across
RADII_PX = np.array([0.55, 0.75, 1, 1.3]) * DIAMETER_PX / 2
BAND_RADIUS_FACTORS = (0.8, 1, 1.2)  # edges are sampled at these multiples of a radius
DIRECTION_COUNT = 12
NOISE_SIGMA_PX = 0.3
SCORE_SIGMA_PX = 0.65
COARSE_STRIDE_PX = 4
COARSE_WINDOW_SIZE = 11
# Normalised stain concentrations: 0 is the local background, and 1 the level of nearby cells.
EDGE_RANGE = (-0.1, 0.8)
FILL_RANGE = (-0.1, 0.4)
GRADIENT_FLOOR = 0.085
FOREGROUND_THRESHOLD = 0.4
FILL_WEIGHT = 0.4
SIZE_WEIGHT = 0.2
# Distances in cell radii.
MIN_CENTRE_DISTANCE = 0.6
CORE_RADIUS = 0.65
MAX_RADIUS = 1.7
MAX_MERGE_DISTANCE = 1.3
NECK_PROBE_OFFSET = 0.3  # relative to the distance between two centres
MIN_MERGE_STAIN = 0.8  # relative to the stain concentration at those centres
CANDIDATE_DIAMETERS_PX = np.geomspace(12, 68, 11)
CONFIDENT_SCORE = 0.7


def label_cells(pixels: NDArray[np.uint8], stain: StainProfile, sensitivity: float) -> NDArray[np.int32]:
    concentration = _normalise_local_contrast(stain.compute_concentration(pixels), stain)
    centres, radii = _merge_centres(concentration, *_find_centres(concentration, stain.min_score / sensitivity))
    markers = np.zeros(concentration.shape, np.int32)
    if not len(centres):
        return markers
    markers[*centres.T] = np.arange(1, len(centres) + 1)
    distance, nearest_indices = ndimage.distance_transform_edt(markers == 0, return_indices=True)
    relative_distance = distance / np.r_[1, radii][markers[*nearest_indices]]
    foreground_mask = (relative_distance < CORE_RADIUS) | (
        (relative_distance < MAX_RADIUS) & (concentration > FOREGROUND_THRESHOLD)
    )
    return watershed(relative_distance - 0.1 * concentration, markers, mask=foreground_mask)


def estimate_diameter_px(samples: Sequence[NDArray[np.uint8]], stain: StainProfile) -> int:
    """Return the candidate diameter at which confident detections have the highest total score."""

    def score_diameter(diameter: float) -> float:
        total_score = 0.0
        for sample in samples:
            width, height = (max(round(size * DIAMETER_PX / diameter), 2) for size in sample.shape[1::-1])
            resized_sample = np.asarray(Image.fromarray(sample).resize((width, height), Image.Resampling.BILINEAR))
            scores = _find_centres(
                _normalise_local_contrast(stain.compute_concentration(resized_sample), stain), CONFIDENT_SCORE
            )[2]
            total_score += float((scores - CONFIDENT_SCORE).sum()) * diameter
        return total_score

    return round(max(CANDIDATE_DIAMETERS_PX.tolist(), key=score_diameter))


def _normalise_local_contrast(concentration: Floats, stain: StainProfile) -> Floats:
    """Rescale `concentration` so that the local mean of the paler pixels is 0 and the local maximum is 1."""
    concentration = ndimage.gaussian_filter(concentration, NOISE_SIGMA_PX, truncate=3)
    coarse_concentration = concentration[::COARSE_STRIDE_PX, ::COARSE_STRIDE_PX]

    def smooth_locally(values: Floats) -> Floats:
        return ndimage.gaussian_filter(values, COARSE_WINDOW_SIZE / 3, truncate=2)

    def upsample(values: Floats) -> Floats:
        return values.repeat(COARSE_STRIDE_PX, 0).repeat(COARSE_STRIDE_PX, 1)[
            : concentration.shape[0], : concentration.shape[1]
        ]

    # The small constant prevents a division by zero in flat areas.
    background_weights = (coarse_concentration <= smooth_locally(coarse_concentration)).astype(np.float32) + 1e-4
    background = smooth_locally(coarse_concentration * background_weights) / smooth_locally(background_weights)
    contrast = (smooth_locally(ndimage.maximum_filter(coarse_concentration, COARSE_WINDOW_SIZE)) - background).clip(
        *stain.contrast_range
    )
    return (concentration - upsample(background)) / upsample(contrast)


def _find_centres(concentration: Floats, min_score: float) -> tuple[NDArray[np.intp], NDArray[np.float64], Floats]:
    """Return the (row, column) centre, the radius and the score of each cell."""
    scores = _compute_band_scores(concentration)
    fill_concentration = concentration.clip(*FILL_RANGE)
    for score_map, radius in zip(scores, RADII_PX.tolist(), strict=True):
        score_map += FILL_WEIGHT * ndimage.gaussian_filter(fill_concentration, 0.6 * radius, truncate=2)
        # Small circles fit noise more easily.
        score_map += np.float32(SIZE_WEIGHT * np.log(2 * radius / DIAMETER_PX))
        ndimage.gaussian_filter(score_map, SCORE_SIGMA_PX, truncate=2, output=score_map)
    max_scores = scores.max(axis=0)
    centres = np.argwhere((max_scores > min_score) & (max_scores == ndimage.maximum_filter(max_scores, 3)))
    radii = RADII_PX[scores[:, *centres.T].argmax(axis=0)]
    centre_scores = max_scores[*centres.T]
    # Non-maximum suppression.
    first, second = KDTree(centres).query_pairs(2 * MIN_CENTRE_DISTANCE * RADII_PX[-1], output_type="ndarray").T
    is_too_close = np.hypot(*(centres[first] - centres[second]).T) < MIN_CENTRE_DISTANCE * (
        radii[first] + radii[second]
    )
    keep_mask = np.ones(len(centres), bool)
    keep_mask[np.where(centre_scores[first] < centre_scores[second], first, second)[is_too_close]] = False
    return centres[keep_mask], radii[keep_mask], centre_scores[keep_mask]


def _merge_centres(
    concentration: Floats, centres: NDArray[np.intp], radii: NDArray[np.float64], centre_scores: Floats
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Merge the multiple centres of a large, solid cell: those without a pale gap or a constriction between them."""
    pairs = KDTree(centres).query_pairs(2 * MAX_MERGE_DISTANCE * RADII_PX[-1], output_type="ndarray")
    strong_indices, weak_indices = np.where(
        centre_scores[pairs[:, :1]] < centre_scores[pairs[:, 1:]], pairs[:, ::-1], pairs
    ).T
    vector = centres[weak_indices] - centres[strong_indices]
    length = np.hypot(*vector.T)
    lateral_offset = vector[:, ::-1] * [1, -1] * NECK_PROBE_OFFSET
    probes = (
        np.rint(
            [vector / 4, vector / 2, vector * 0.75, vector / 2 + lateral_offset, vector / 2 - lateral_offset]
        ).astype(np.intp)
        + centres[strong_indices]
    )
    min_concentration = concentration[*probes.clip(0, np.subtract(concentration.shape, 1)).T].min(axis=1)
    centre_concentration = np.maximum(
        concentration[*centres[strong_indices].T], concentration[*centres[weak_indices].T]
    ).clip(MIN_MERGE_STAIN)
    is_same_cell = (length < MAX_MERGE_DISTANCE * (radii[strong_indices] + radii[weak_indices])) & (
        min_concentration > MIN_MERGE_STAIN * centre_concentration
    )
    coordinate_sums = centres.copy()
    member_counts = 1 + np.bincount(strong_indices[is_same_cell], minlength=len(centres))
    np.add.at(coordinate_sums, strong_indices[is_same_cell], centres[weak_indices[is_same_cell]])
    keep_mask = np.bincount(weak_indices[is_same_cell], minlength=len(centres)) == 0
    return (coordinate_sums // member_counts[:, None])[keep_mask], (radii * np.sqrt(member_counts.clip(max=3)))[
        keep_mask
    ]


def _compute_band_scores(concentration: Floats) -> Floats:
    """Return `[radii, H, W]` scores from 0 to 1 for how well the gradients on a circle point at its centre."""
    height, width = concentration.shape
    padding = int(RADII_PX[-1] * BAND_RADIUS_FACTORS[-1]) + 2
    gradient_y, gradient_x = map(np.asarray, np.gradient(np.pad(concentration.clip(*EDGE_RANGE), padding, mode="edge")))
    magnitude = np.sqrt(gradient_y * gradient_y + gradient_x * gradient_x) + np.float32(GRADIENT_FLOOR)
    gradient_y = gradient_y / magnitude
    gradient_x = gradient_x / magnitude
    scores = np.zeros((len(RADII_PX), height, width), np.float32)
    for angle in np.arange(DIRECTION_COUNT) * 2 * np.pi / DIRECTION_COUNT:
        direction = np.array([np.sin(angle), np.cos(angle)], np.float32)
        inward_gradient = np.maximum(gradient_y * -direction[0] + gradient_x * -direction[1], 0)
        for score_map, radius in zip(scores, RADII_PX, strict=True):
            offsets = {
                tuple(np.rint(padding + direction * radius * factor).astype(int)) for factor in BAND_RADIUS_FACTORS
            }
            band = [inward_gradient[top : top + height, left : left + width] for top, left in offsets]
            score_map += reduce(np.maximum, band)
    scores /= DIRECTION_COUNT
    return scores
