"""The agreement of automatic with manual counts: frame by frame, cell by cell, and between groups."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from histozoo.cells.matching import match_points
from histozoo.cohorts.statistics import compute_anova, compute_difference
from histozoo.cohorts.validation.counted_sample import CountedMeasure, CountedSample
from histozoo.cohorts.validation.estimation import Floats, compute_values

# In cell diameters. Cells near the lines are not matched, because the edge rule may omit either partner.
MATCH_DISTANCE = 0.6
EDGE_DISTANCE = 0.75


class BiasTest(NamedTuple):
    p: float | None
    description: str


def compute_frame_values(sample: CountedSample, entry: CountedMeasure) -> Floats:
    """Return `[2, frames]`, automatic then manual: each frame's count, or its fraction, which may be NaN."""
    counts = np.array([sample.automatic, sample.manual])
    numerators = counts[..., entry.numerator].sum(axis=2)
    if not entry.denominator:
        return numerators
    denominators = counts[..., entry.denominator].sum(axis=2)
    return numerators / np.where(denominators.all(axis=0), denominators, np.nan)


def compute_icc(values: Floats) -> float | None:
    """Return ICC(2,1) of Shrout and Fleiss (Psychol. Bull. 86:420, 1979), for absolute agreement of two raters."""
    automatic, manual = values[:, ~np.isnan(values[0])]
    if len(manual) < 2:
        return None
    differences = automatic - manual
    between_frames = np.var(automatic + manual, ddof=1) / 2
    between_raters = len(manual) * differences.mean() ** 2 / 2
    residual = differences.var(ddof=1) / 2
    denominator = between_frames + residual + 2 * (between_raters - residual) / len(manual)
    return float((between_frames - residual) / denominator) if denominator > 0 else None


def tabulate_matches(sample: CountedSample) -> NDArray[np.intp]:
    """Return `[frames, 2, classes + 1, classes + 1]`: the automatic then the manual objects of each frame.

    Each is tabulated by its own class and by that of its match. The last class stands for no match.
    """
    class_count = len(sample.sampling.class_names)
    table = np.zeros((len(sample.frames), 2, class_count + 1, class_count + 1), np.intp)
    for index, frame in enumerate(sample.frames):
        points = sample.counts.manual[frame.name].points
        if points is None:
            continue
        diameter = sample.sampling.slides[frame.slide].cell_diameter
        inset = 0 if sample.sampling.is_point_counting else EDGE_DISTANCE * diameter
        automatic = frame.detection_array[:, [0, 1, 4]]
        manual = np.array(points, float).reshape(-1, 3)
        matches = match_points(manual[:, :2], automatic[:, :2], MATCH_DISTANCE * diameter if inset else 1)
        inverse_matches = np.full(len(automatic), -1)
        inverse_matches[matches[matches >= 0]] = np.flatnonzero(matches >= 0)
        for side, (objects, others, partners) in enumerate(
            [(automatic, manual, inverse_matches), (manual, automatic, matches)]
        ):
            is_inside = frame.contains(objects[:, :2], inset)
            partner_labels = np.r_[others[:, 2], class_count][partners[is_inside]]
            np.add.at(table[index, side], (objects[is_inside, 2].astype(int), partner_labels.astype(int)), 1)
    return table


def compute_precision_and_recall(matches: NDArray[np.intp], class_indices: list[int]) -> list[float | None]:
    """Return the two for the objects of `class_indices`, in rows of the table from `tabulate_matches`."""
    sides = matches.sum(axis=0)[:, class_indices]
    return [float(side[:, class_indices].sum() / side.sum()) if side.any() else None for side in sides]


def compare_biases(sample: CountedSample, index: int) -> BiasTest:
    """Test whether the bias of the measure `index` differs between groups, with one value for each animal.

    The bias of a fraction is a difference. That of any other measure is relative, so that it is equal in groups whose
    detector misses the same percentage of different numbers of cells.
    """
    entry = sample.measures[index]
    biases = []
    for group, estimator in sample.estimators.items():
        animals, animal_ids = np.unique(
            [sample.units[name][1] for name in sample.list_slides(group)], return_inverse=True
        )
        sums = np.zeros((len(animals), 2, 2))
        np.add.at(
            sums, animal_ids, np.stack([estimator.measures.automatic, estimator.slide_values], axis=1)[:, :, index]
        )
        values = compute_values(sums, np.array(False))
        has_value = ~np.isnan(values).any(axis=1)
        automatic, corrected = values[has_value].T
        if entry.denominator:
            bias = automatic - corrected
        elif corrected.sum() > 0:  # linearised, since one animal's count may be close to 0
            ratio = automatic.sum() / corrected.sum()
            bias = ratio - 1 + (automatic - ratio * corrected) / corrected.mean()
        else:
            return BiasTest(None, f"No p-value: none was counted in {group}.")
        biases.append(dict(zip(animals[has_value].tolist(), bias.round(9).tolist(), strict=True)))
    noun = sample.sampling.unit_noun
    test = compute_difference(biases[0], biases[1], noun) if len(biases) == 2 else compute_anova(biases, noun)
    return BiasTest(test.p, f"{test.test} {test.note}".strip())
