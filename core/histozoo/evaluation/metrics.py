"""Metrics with cluster bootstrap confidence intervals. Groups are resampled, since their patches are correlated."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histozoo.evaluation.report.data import Cases

RESAMPLE_COUNT = 1000
VALUES_PER_BLOCK = 4_000_000
Float64Array = NDArray[np.float64]


def draw_resample_counts(group_count: int, seed: int) -> NDArray[np.int32]:
    """Return each group's multiplicity in each resample, with shape `[1 + RESAMPLE_COUNT, group_count]`.

    Row 0 is all ones, and gives the point estimates.
    """
    rng = np.random.default_rng(seed)
    draws = (
        np.bincount(rng.integers(group_count, size=group_count), minlength=group_count) for _ in range(RESAMPLE_COUNT)
    )
    return np.array([np.ones(group_count), *draws], np.int32)


@dataclass(frozen=True)
class ResampledScores:
    """Each metric for each resample. A value is NaN where the metric is undefined for that resample."""

    overall: dict[str, Float64Array]
    per_class: dict[str, Float64Array]
    confusion: Float64Array


def compute_resampled_scores(cases: Cases, resample_counts: NDArray[np.int32]) -> ResampledScores:
    class_count = cases.probabilities.shape[1]
    confusion_by_group = np.zeros((resample_counts.shape[1], class_count, class_count))
    np.add.at(confusion_by_group, (cases.group_ids, cases.labels, cases.predicted_labels), cases.weights)
    scores = compute_confusion_scores(confusion_by_group, resample_counts)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        auc = np.stack([_compute_auc(cases, label, resample_counts) for label in range(class_count)], axis=1)
        scores.per_class["auc"] = auc
        scores.overall["auc"] = np.nanmean(auc, axis=1)
    return scores


def compute_confusion_scores(confusion_by_group: Float64Array, resample_counts: NDArray[np.int32]) -> ResampledScores:
    confusion = np.tensordot(resample_counts, confusion_by_group, 1)
    true_positives = confusion.diagonal(axis1=1, axis2=2)
    actual = confusion.sum(axis=2)
    predicted = confusion.sum(axis=1)
    total = actual.sum(axis=1, keepdims=True)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        per_class = {
            "sensitivity": true_positives / actual,
            "specificity": 1 - (predicted - true_positives) / (total - actual),
            "precision": true_positives / predicted,
            "f1": 2 * true_positives / (actual + predicted),
        }
        overall = {
            "accuracy": true_positives.sum(axis=1) / total[:, 0],
            "balanced_accuracy": np.nanmean(per_class["sensitivity"], axis=1),
        }
    return ResampledScores(overall, per_class, confusion[0])


def _compute_auc(cases: Cases, label: int, resample_counts: NDArray[np.int32]) -> Float64Array:
    """Return the probability that a case of class `label` ranks above a case of another class. Ties count as half."""
    order = np.argsort(cases.probabilities[:, label])
    _, tie_starts = np.unique(cases.probabilities[order, label], return_index=True)
    is_positive = cases.labels[order] == label
    areas = []
    block_count = min(len(resample_counts) * len(order) // VALUES_PER_BLOCK + 1, len(resample_counts))
    for block in np.array_split(resample_counts, block_count):
        weights = block[:, cases.group_ids[order]] * cases.weights[order]
        positive, negative = (
            np.add.reduceat(weights * class_mask, tie_starts, axis=1) for class_mask in (is_positive, ~is_positive)
        )
        concordant_pairs = (positive * (negative.cumsum(axis=1) - negative / 2)).sum(axis=1)
        areas.append(concordant_pairs / (positive.sum(axis=1) * negative.sum(axis=1)))
    return np.concatenate(areas)


def summarise_scores(scores: dict[str, Float64Array]) -> dict[str, Any]:
    """Return each score's point estimate, and under "intervals" its 95% percentile confidence interval."""

    def compute_interval(values: Float64Array) -> list[float] | None:
        defined_values = values[1:][~np.isnan(values[1:])]
        return np.percentile(defined_values, [2.5, 97.5]).round(6).tolist() if len(defined_values) else None

    estimates = {name: None if np.isnan(values[0]) else round(float(values[0]), 6) for name, values in scores.items()}
    return {**estimates, "intervals": {name: compute_interval(values) for name, values in scores.items()}}


def summarise_level(cases: Cases, scores: ResampledScores, class_names: list[str]) -> dict[str, Any]:
    per_class = {
        name: summarise_scores({score: values[:, label] for score, values in scores.per_class.items()})
        for label, name in enumerate(class_names)
    }
    return {
        "cases": round(cases.weights.sum()),
        **summarise_scores(scores.overall),
        "classes": per_class,
        "confusion": scores.confusion.round(3).tolist(),
    }
