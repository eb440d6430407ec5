"""Split annotated images into training and held-out images, and score a detector's maps on the held-out ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import logit

from histozoo.builtin.detectors.unet.labels import Maps, Points, compute_area_ratios, get_values_at, measure_labels
from histozoo.builtin.detectors.unet.thresholds import MIN_RELIABLE_COUNT, shift_logits
from histozoo.cells.decoding import decode_maps, find_peaks
from histozoo.cells.matching import match_points
from histozoo.contract.fitting import MarkedImage

CONTEXT_MARGIN_PX = 64  # around the annotations of an image
MIN_SINGLE_SPLIT_SOURCE_COUNT = 16  # with fewer source images, each is held out once
HELD_OUT_FRACTION = 0.25
MAX_HELD_OUT_COUNT = 16  # of the images in one split
MIN_FOLD_FRACTION = 0.25  # of the annotated cells
CENTRE_SHIFTS = np.linspace(-1.5, 1.5, 21)
SHIFT_PENALTY = 0.002  # on the squared shift, so that a flat objective gives a shift of 0
ERROR_WEIGHT = 0.3  # of the count error and the area error, relative to F1
# The noise in the difference between two detectors' scores, for one cell and for one source image.
CELL_NOISE = 0.3
SOURCE_F1_NOISE = 0.03
SOURCE_ERROR_NOISE = 0.25  # of the count error and the area error, which vary far more between images
MAX_F1_LOSS = 0.005  # in exchange for a lower count error or area error
MIN_F1 = 0.4  # below this, the annotations do not correspond to anything that the detector has learnt


class Split(NamedTuple):
    training: list[MarkedImage]
    held_out: list[MarkedImage]


@dataclass(frozen=True)
class DetectionScore:
    f1: float
    count_error: float
    """The sum of the source images' absolute count errors, as a fraction of `cell_count`."""
    area_error: float
    """The absolute log ratio of detected to annotated area for the median cell, or 0 with too few contours."""
    cell_count: int
    source_count: int

    @property
    def objective(self) -> float:
        return self.f1 - ERROR_WEIGHT * (self.count_error + self.area_error)

    def is_better_than(self, baseline: DetectionScore) -> bool:
        """Return whether F1, the count error or the area error improves beyond noise, at no cost to the others."""
        cell_noise = CELL_NOISE / math.sqrt(max(self.cell_count, 1))
        f1_noise = math.hypot(cell_noise, SOURCE_F1_NOISE / math.sqrt(self.source_count))
        # A fitted threshold can remove the error of any one source, so that source is no evidence.
        error_noise = math.hypot(cell_noise, SOURCE_ERROR_NOISE / math.sqrt(max(self.source_count - 1, 1)))
        error_gain = max(baseline.count_error - self.count_error, baseline.area_error - self.area_error)
        has_gain = self.f1 - baseline.f1 > f1_noise or error_gain > error_noise
        return has_gain and self.f1 >= max(baseline.f1 - MAX_F1_LOSS, MIN_F1) and self.objective > baseline.objective

    def __str__(self) -> str:
        area_text = f", area error {self.area_error:.0%}" if self.area_error else ""
        return f"F1 {self.f1:.3f}, count error {self.count_error:.1%}{area_text}"


def score_maps(images: Sequence[MarkedImage], maps: Sequence[Maps], max_distance_px: float) -> DetectionScore:
    """Score the cells that `maps` decode to, in the fully annotated areas of `images`."""
    label_images = list(map(decode_maps, maps))
    score = _score_points(images, [measure_labels(labels)[0] for labels in label_images], max_distance_px)
    area_ratios = np.concatenate(
        [compute_area_ratios(image.outlines, labels) for image, labels in zip(images, label_images, strict=True)]
    )
    if len(area_ratios) < MIN_RELIABLE_COUNT:
        return score
    return replace(score, area_error=abs(math.log(np.median(area_ratios))))


def fit_centre_shift(images: Sequence[MarkedImage], maps: Sequence[Maps], max_distance_px: float) -> float:
    """Return the shift of the centre logits that maximises the objective, smoothed over neighbouring shifts."""
    peaks = []  # the positions and the logits, in each image
    for image_maps in maps:
        rows, columns = find_peaks(shift_logits(image_maps, CENTRE_SHIFTS[-1])[0])
        peaks.append((np.column_stack([columns, rows]) + 0.5, logit(image_maps[0, rows, columns])))
    objectives = [
        _score_points(images, [points[logits > -shift] for points, logits in peaks], max_distance_px).objective
        for shift in CENTRE_SHIFTS
    ]
    penalised_objectives = gaussian_filter1d(objectives, 1, mode="nearest") - SHIFT_PENALTY * CENTRE_SHIFTS**2
    return round(float(CENTRE_SHIFTS[penalised_objectives.argmax()]), 2)


def _score_points(
    images: Sequence[MarkedImage], detections: Sequence[Points], max_distance_px: float
) -> DetectionScore:
    match_count = 0
    counts = {image.source_id: np.zeros(2, int) for image in images}  # annotated and detected
    for image, image_detections in zip(images, detections, strict=True):
        annotated_points, detected_points = (
            points[get_values_at(image.complete, points)] for points in (image.centres, image_detections)
        )
        match_count += int((match_points(annotated_points, detected_points, max_distance_px) >= 0).sum())
        counts[image.source_id] += len(annotated_points), len(detected_points)
    annotated_counts, detected_counts = np.transpose(list(counts.values()))
    cell_count = int(annotated_counts.sum())
    return DetectionScore(
        f1=2 * match_count / max(cell_count + int(detected_counts.sum()), 1),
        count_error=int(abs(detected_counts - annotated_counts).sum()) / max(cell_count, 1),
        area_error=0,
        cell_count=cell_count,
        source_count=len(counts),
    )


def make_splits(images: Sequence[MarkedImage], seed: int) -> list[Split]:
    """Return one split if `images` have many sources, and otherwise two with complementary held-out images.

    The images of one source stay together, unless that leaves too few cells on one side. Each image is then cut in two.
    """
    rng = np.random.default_rng(seed)
    partly_annotated_images = []
    images_by_source: dict[int, list[MarkedImage]] = {}
    for index, image in enumerate(images):
        source_id = -1 - index if image.source_id is None else image.source_id
        if image.complete.any():
            images_by_source.setdefault(source_id, []).append(_crop_to_annotations(replace(image, source_id=source_id)))
        elif len(image.centres):
            partly_annotated_images.append(_crop_to_annotations(image))
    sources = sorted(images_by_source.values(), key=count_cells, reverse=True)
    folds: tuple[list[MarkedImage], list[MarkedImage]] = [], []
    is_single_split = len(sources) >= MIN_SINGLE_SPLIT_SOURCE_COUNT
    if is_single_split:  # stratified by the cell count
        strata = np.array_split(np.arange(len(sources)), min(int(HELD_OUT_FRACTION * len(sources)), MAX_HELD_OUT_COUNT))
        held_out_indices = {rng.choice(stratum) for stratum in strata}
        for index, source in enumerate(sources):
            folds[index in held_out_indices].extend(source)
    else:
        for source in sources:
            min(folds, key=count_cells).extend(source)
        if min(map(count_cells, folds)) <= MIN_FOLD_FRACTION * sum(map(count_cells, folds)):
            halves = [_cut_in_two(image) for source in sources for image in source]
            folds = [first for first, _ in halves], [second for _, second in halves]
    return [
        Split(
            training + partly_annotated_images,
            [held_out[index] for index in np.sort(rng.permutation(len(held_out))[:MAX_HELD_OUT_COUNT])],
        )
        for training, held_out in ([folds] if is_single_split else [folds, folds[::-1]])
    ]


def count_cells(images: Sequence[MarkedImage]) -> int:
    """Count the annotated cells in the fully annotated areas of `images`."""
    return sum(int(get_values_at(image.complete, image.centres).sum()) for image in images)


def _crop_to_annotations(image: MarkedImage) -> MarkedImage:
    mask = image.complete | (image.outlines > 0)
    points = np.concatenate([image.centres, np.argwhere(mask)[:, ::-1]]).astype(int)
    # A multiple of 16 px keeps the alignment with the network's strides.
    start = (points.min(axis=0) - CONTEXT_MARGIN_PX).clip(0) // 16 * 16
    return _crop_image(image, start, points.max(axis=0) + CONTEXT_MARGIN_PX)


def _cut_in_two(image: MarkedImage) -> tuple[MarkedImage, MarkedImage]:
    """Cut `image` across its longer axis, at the median of its cells."""
    size = np.array(image.complete.shape[::-1])
    axis = int(size.argmax())
    coordinates = image.centres[get_values_at(image.complete, image.centres), axis]
    position = int(np.clip(np.median(coordinates) if len(coordinates) else size[axis] / 2, 1, size[axis] - 1))
    is_cut_axis = np.arange(2) == axis
    first_half = _crop_image(image, np.zeros(2, int), np.where(is_cut_axis, position, size))
    return first_half, _crop_image(image, is_cut_axis * position, size)


def _crop_image(image: MarkedImage, start: np.ndarray, stop: np.ndarray) -> MarkedImage:
    """Crop `image` from the (x, y) pixel `start` to the exclusive `stop`."""
    window = slice(start[1], stop[1]), slice(start[0], stop[0])
    centres = image.centres[((image.centres >= start) & (image.centres < stop)).all(axis=1)] - start
    return MarkedImage(image.pixels[window], centres, image.outlines[window], image.complete[window], image.source_id)
