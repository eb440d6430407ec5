"""Predictions per patch, and pooled per image and per patient as in `predict` and `infer`."""

from dataclasses import replace

import numpy as np

from histozoo.datasets.patches import Patches
from histozoo.evaluation.cross_validation import HeldOutPredictions
from histozoo.evaluation.report.data import Cases
from histozoo.results.patients import compute_group_means


def build_levels(patches: Patches, labels: np.ndarray, predictions: HeldOutPredictions) -> dict[str, Cases]:
    """Return the cases at each level for which labels are defined. `labels` are column indices of the probabilities."""

    def build_cases(rows: np.ndarray, folds: np.ndarray, case_ids: np.ndarray, probabilities: np.ndarray) -> Cases:
        # A case that was tested in several folds has a total weight of 1.
        weights = 1 / np.bincount(case_ids[rows])[case_ids[rows]]
        return Cases(rows, folds, labels[rows], probabilities, weights, patches.group_ids[rows])

    def pool_cases(finer_cases: Cases, case_ids: np.ndarray, weights: np.ndarray) -> Cases:
        _, first_indices, pooled_indices = np.unique(
            np.c_[finer_cases.folds, case_ids[finer_cases.rows]], axis=0, return_index=True, return_inverse=True
        )
        return build_cases(
            finer_cases.rows[first_indices],
            finer_cases.folds[first_indices],
            case_ids,
            compute_group_means(pooled_indices, finer_cases.probabilities, weights),
        )

    def has_one_label_per_case(case_ids: np.ndarray) -> bool:
        return len(np.unique(np.c_[case_ids, labels], axis=0)) == len(np.unique(case_ids))

    levels = {
        "patch": build_cases(predictions.rows, predictions.folds, np.arange(len(labels)), predictions.probabilities)
    }
    if patches.dataset.is_annotated:
        return levels
    patch_cases = replace(levels["patch"], probabilities=predictions.image_probabilities)
    image_cases = pool_cases(patch_cases, patches.images, patches.areas[predictions.rows])
    if patches.whole_slides or len(image_cases.rows) < len(predictions.rows):
        levels["image"] = image_cases
    if patches.groups is not None and has_one_label_per_case(patches.groups):
        levels["patient"] = pool_cases(image_cases, patches.groups, np.ones(len(image_cases.rows)))
    return levels
