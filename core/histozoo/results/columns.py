"""The prediction columns of a tile, cell or image, which all tables share."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from histozoo.model.card import is_out_of_distribution


def predict_labels(probabilities: NDArray[np.floating]) -> NDArray[np.intp]:
    """Return the index of each row's most probable class, or -1 for a row of NaN (an unread patch)."""
    return np.where(np.isnan(probabilities[:, 0]), -1, probabilities.argmax(axis=1))


def apply_corrections(probabilities: NDArray[np.floating], labels: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Set to one-hot, in place, each row whose label (-1 for none) is not its prediction. Return those as a mask."""
    predicted_labels = predict_labels(probabilities)
    is_changed = (labels >= 0) & (labels != predicted_labels) & (predicted_labels >= 0)
    probabilities[is_changed] = np.eye(probabilities.shape[1])[labels[is_changed]]
    return is_changed


def count_classes(class_names: Sequence[str], probabilities: NDArray[np.floating]) -> dict[str, int]:
    labels = predict_labels(probabilities)
    return {name: int((labels == label).sum()) for label, name in enumerate(class_names)}


def format_prediction_header(class_names: Sequence[str], threshold: float | None = None) -> list[str]:
    """Return the column names. An out-of-distribution `threshold` adds two, for the score and the flag."""
    ood_columns = ["unfamiliarity", "unfamiliar"] if threshold else []
    return ["class", *(f"prob_{name}" for name in class_names), *ood_columns]


def format_prediction_rows(
    class_names: Sequence[str],
    probabilities: NDArray[np.floating],
    ood_scores: NDArray[np.floating] | None = None,
    threshold: float | None = None,
) -> list[list[object]]:
    """Return a table row for each row of `probabilities`. A row of NaN (an unread patch) gives an empty one."""
    rounded_probabilities = probabilities.astype(float).round(7).tolist()
    rows = [
        [class_names[label], *values]
        for label, values in zip(probabilities.argmax(1).tolist(), rounded_probabilities, strict=True)
    ]
    if threshold and ood_scores is not None:
        ood_flags = is_out_of_distribution(ood_scores, threshold).tolist()
        for row, ood_score, is_ood in zip(rows, ood_scores.tolist(), ood_flags, strict=True):
            row += [round(ood_score, 4), is_ood]
    unread_flags = np.isnan(probabilities[:, 0]).tolist()
    return [[None] * len(row) if is_unread else row for row, is_unread in zip(rows, unread_flags, strict=True)]
