"""Robustness: accuracy and out-of-distribution rate for a sample of test patches under each distribution shift."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histozoo.contract.fitting import FloatArray, Fold, IntArray
from histozoo.datasets.augmentation import transform_patches
from histozoo.datasets.patches import Patches
from histozoo.evaluation.metrics import summarise_scores
from histozoo.evaluation.shifts import UNSHIFTED, apply_shift, get_shifts
from histozoo.model.card import is_out_of_distribution
from histozoo.slides.slide import Pixels
from histozoo.utils.progress import Monitor

# Between these bounds, classifying the sample under all shifts costs about as much as classifying the data once.
MIN_SAMPLE_SIZE = 24
MAX_SAMPLE_SIZE = 600
SAMPLING_RATIO = 6
PREDICTION_DTYPE = np.dtype([("row", np.int64), ("predicted_label", np.int64), ("ood_score", np.float32)])


def select_rows_to_shift(patches: Patches, folds: Sequence[Fold], is_dense: bool = False) -> list[IntArray]:
    """Sample an equal number of test rows per class, by hash, and assign each to the first fold that tests it.

    A dense method gets none, since shifts alter patches, which it does not use.
    """
    test_rows = np.unique(np.concatenate([fold.validation for fold in folds]))
    test_rows = np.array(sorted(test_rows, key=lambda row: patches.digests[row][8:16]))
    class_count = len(patches.class_names)
    sample_size = np.clip(len(test_rows) // SAMPLING_RATIO, MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE)
    rows_per_class = math.ceil(sample_size / class_count) if patches.has_pixels and not is_dense else 0
    remaining_rows = np.concatenate(
        [test_rows[patches.labels[test_rows] == label][:rows_per_class] for label in range(class_count)]
    )
    rows_by_fold = []
    for fold in folds:
        rows_by_fold.append(np.intersect1d(remaining_rows, fold.validation))
        remaining_rows = np.setdiff1d(remaining_rows, fold.validation)
    return rows_by_fold


def predict_under_shifts(
    patches: Patches,
    rows: IntArray,
    classify: Callable[[Patches, IntArray], tuple[FloatArray, FloatArray]],
    monitor: Monitor,
) -> NDArray[np.void]:
    """Return the predictions for `rows` under each shift, as `PREDICTION_DTYPE` with shape `[rows, shifts]`."""
    shift_names = list(get_shifts(patches.spec))
    predictions = np.empty(len(rows) * len(shift_names), PREDICTION_DTYPE)
    repeated_rows = rows.repeat(len(shift_names))

    def shift_patch(patch: Pixels, index: int) -> Pixels:
        direction = patches.digests[repeated_rows[index]][1] % 2 * 2 - 1
        return apply_shift(patch, shift_names[index % len(shift_names)], direction, patches.spec)

    if len(rows):
        shifted_patches = transform_patches(patches, repeated_rows, shift_patch, monitor)
        probabilities, ood_scores = classify(shifted_patches, np.arange(len(repeated_rows)))
        predictions["row"] = repeated_rows
        predictions["predicted_label"] = probabilities.argmax(axis=1)
        predictions["ood_score"] = ood_scores
    return predictions.reshape(len(rows), len(shift_names))


def compute_shift_scores(
    patches: Patches,
    labels: IntArray,
    predictions: NDArray[np.void],
    threshold: float | None,
    resample_counts: NDArray[np.int32],
) -> dict[str, dict[str, Any]]:
    """Return each shift's metrics, with confidence intervals from `resample_counts`.

    The loss is the decrease in balanced accuracy from the same patches without a shift.
    """
    rows = predictions["row"][:, 0]
    one_hot_labels = np.eye(labels.max() + 1)[labels[rows]]
    weights = resample_counts[:, patches.group_ids[rows]]
    is_correct = predictions["predicted_label"] == labels[rows, None]
    class_totals = weights @ one_hot_labels
    with np.errstate(invalid="ignore"):
        scores = {
            name: ((weights * is_shift_correct) @ one_hot_labels / class_totals.clip(1)).sum(axis=1)
            / (class_totals > 0).sum(axis=1)
            for name, is_shift_correct in zip(get_shifts(patches.spec), is_correct.T, strict=True)
        }
    return {
        name: {
            "patches": len(rows),
            **summarise_scores({"balanced_accuracy": score, "loss": scores[UNSHIFTED] - score}),
            **compute_ood_metrics(is_shift_correct, ood_scores, threshold),
        }
        for (name, score), is_shift_correct, ood_scores in zip(
            scores.items(), is_correct.T, predictions["ood_score"].T, strict=True
        )
        if len(rows)
    }


def compute_ood_metrics(
    is_correct: NDArray[np.bool_], ood_scores: FloatArray, threshold: float | None
) -> dict[str, Any]:
    """Return the fraction of out-of-distribution patches, and the error rates among those and among the others."""
    is_ood = np.asarray(is_out_of_distribution(ood_scores, threshold) if threshold else np.zeros_like(is_correct))
    indicators = {
        "unfamiliar_share": is_ood,
        "error_if_unfamiliar": ~is_correct[is_ood],
        "error_if_familiar": ~is_correct[~is_ood],
    }
    return {
        name: round(float(values.mean()), 6) if threshold and len(values) else None
        for name, values in indicators.items()
    }
