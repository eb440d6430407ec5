"""Stratified, grouped cross-validation folds, each of which has every class in its training rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from histozoo.contract.fitting import Fold, IntArray
from histozoo.datasets.patches import Patches
from histozoo.utils.errors import HistozooError

MAX_ATTEMPTS = 20


@dataclass(frozen=True)
class Split:
    folds: list[Fold]
    """The folds, as indices into the `rows` of `make_folds`."""
    grouping_levels: Mapping[str, str]
    """For each class, the level that its folds keep together: "group", "image", "region" or "patch"."""


def make_folds(patches: Patches, rows: IntArray, fold_count: int, seed: int, shuffled: bool = False) -> Split:
    """Make up to `fold_count` folds of `rows`. A class found in only one group is split by image, region or patch.

    Large groups are assigned first, which balances the folds. With `shuffled` the order is random, for variety.
    """
    labels = patches.labels[rows]
    ids_by_level = {
        "group": patches.patient_group_ids,
        "image": patches.image_group_ids,
        "region": patches.region_group_ids,
    }
    grouping_levels = {level: ids[rows] for level, ids in ids_by_level.items() if ids is not None} | {"patch": rows}
    rng = np.random.default_rng(seed)
    while grouping_levels:
        class_levels = {}
        group_ids = np.empty(len(rows), np.intp)
        for label, name in enumerate(patches.class_names):
            in_class = labels == label
            level = next((level for level, ids in grouping_levels.items() if np.ptp(ids[in_class]) > 0), "patch")
            class_levels[name] = level
            level_index = list(grouping_levels).index(level)
            group_ids[in_class] = grouping_levels[level][in_class] * len(grouping_levels) + level_index
        for attempt in range(MAX_ATTEMPTS):
            if folds := _assign_folds(labels, group_ids, fold_count, rng, largest_first=attempt == 0 and not shuffled):
                return Split(folds, class_levels)
        del grouping_levels[next(iter(grouping_levels))]
    rarest_class = patches.class_names[np.bincount(labels).argmin()]
    raise HistozooError(
        f"'{rarest_class}' has too few patches to train on some and validate on others. Add images of it."
    )


def _assign_folds(
    labels: IntArray, group_ids: IntArray, fold_count: int, rng: np.random.Generator, largest_first: bool
) -> list[Fold]:
    """Assign each group to the fold that has the least of its classes. Return no folds if one holds a whole class."""
    # StratifiedGroupKFold takes 0.9 s for 5,000 images, where this takes 0.02 s, and one training makes many splits.
    _, group_indices = np.unique(group_ids, return_inverse=True)
    class_fractions = np.zeros((group_indices.max() + 1, labels.max() + 1))
    np.add.at(class_fractions, (group_indices, labels), 1 / np.bincount(labels)[labels])
    order = rng.permutation(len(class_fractions))
    if largest_first:
        order = order[np.argsort(-class_fractions[order].sum(axis=1), kind="stable")]
    fold_fractions = np.zeros((fold_count, class_fractions.shape[1]))
    group_folds = np.empty(len(class_fractions), np.intp)
    for group in order:
        # The small term breaks ties in favour of the emptiest fold.
        group_folds[group] = np.argmin(fold_fractions @ (class_fractions[group] + 1e-6))
        fold_fractions[group_folds[group]] += class_fractions[group]
    if fold_fractions.max() > 1 - 1e-9:
        return []
    # Early stopping uses the first fold, so it should have the most representative class distribution.
    fold_order = np.argsort(
        -np.sqrt(fold_fractions).sum(axis=1) / np.sqrt(fold_fractions.sum(axis=1) + 1e-12), kind="stable"
    )
    validation_masks = [group_folds[group_indices] == fold for fold in fold_order]
    return [Fold(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in validation_masks if mask.any()]
