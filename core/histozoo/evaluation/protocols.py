"""Validation protocols: the folds on which all methods are scored."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from histozoo.contract.fitting import Fold
from histozoo.datasets.duplicates import match_training_images
from histozoo.datasets.folds import make_folds
from histozoo.datasets.patches import Patches
from histozoo.model.loading import Model
from histozoo.options.commands import EvaluateOptions
from histozoo.utils.errors import HistozooError, format_bullets

DEFAULT_FOLD_COUNT = 5
MAX_REDRAWS = 1000


@dataclass(frozen=True)
class Protocol:
    description: str
    folds: list[Fold]
    """A fold's validation rows are its test set. In a bootstrap, training rows are repeated."""


def build_protocol(patches: Patches, options: EvaluateOptions) -> Protocol:
    """Build folds in which no group (or, without groups, no image) is in both the training and the test set."""
    repeats = options.repeats
    bootstrap = options.bootstrap
    seed = options.seed
    level = "image" if patches.patient_group_ids is None else "group"
    group_ids = patches.group_ids
    rows = np.arange(len(group_ids))
    distinct_ids = np.unique(group_ids)
    untestable_classes = [
        name for label, name in enumerate(patches.class_names) if not np.ptp(group_ids[patches.labels == label])
    ]
    if untestable_classes:
        raise HistozooError(
            f"{', '.join(untestable_classes)} occurs in one {level} only, so it cannot be tested on a held-out "
            f"{level}. Add data from another {level}, or remove the class."
        )
    caveat = "" if level == "group" else ", with no patient groups"
    if bootstrap:
        return Protocol(
            f"{bootstrap} bootstrap rounds over {level}s{caveat}",
            _draw_bootstrap_folds(patches, group_ids, bootstrap, seed),
        )
    fold_count = options.folds or DEFAULT_FOLD_COUNT
    if options.leave_one_out or fold_count >= len(distinct_ids):
        folds = [Fold(rows[group_ids != group_id], rows[group_ids == group_id]) for group_id in distinct_ids]
        return Protocol(f"leaving out each of {len(distinct_ids)} {level}s in turn{caveat}", folds)
    splits = [make_folds(patches, rows, fold_count, seed + repeat, shuffled=repeat > 0) for repeat in range(repeats)]
    if any(split_level != level for repeat in splits for split_level in repeat.grouping_levels.values()):
        raise HistozooError(
            f"The {level}s cannot be divided into {fold_count} folds that keep every class in each training set. "
            "Try --leave-one-out."
        )
    repeat_note = f", repeated {repeats} times" if repeats > 1 else ""
    return Protocol(
        f"{fold_count}-fold cross-validation over {level}s{repeat_note}{caveat}",
        [fold for repeat in splits for fold in repeat.folds],
    )


def build_model_protocol(model: Model, patches: Patches) -> Protocol:
    """Build one fold that tests all patches. Raise an error if `model` was trained on any of their images."""
    card = model.card
    fingerprints = patches.list_fingerprints() if card.slide_fingerprints else [None] * len(patches.image_hashes)
    matches = match_training_images(card, patches.image_hashes, fingerprints)
    training_paths = [str(sample.path) for sample in compress(patches.dataset.samples, matches)]
    if training_paths:
        raise HistozooError(
            f"{model.path} was trained on {len(training_paths)} of these images or on copies of them, so its score "
            "would be biased. Use data from other patients, or cross-validate methods with --method:"
            f"{format_bullets(training_paths, 5)}"
        )
    rows = np.arange(len(patches.labels))
    has_hashes = card.image_hashes or card.slide_fingerprints
    unchecked_images = "compressed copies of its training images" if has_hashes else "its training images"
    caveat = "" if card.image_sketches else f", which cannot be checked against {unchecked_images}"
    return Protocol(f"testing a finished model on these data{caveat}", [Fold(rows[:0], rows)])


def _draw_bootstrap_folds(patches: Patches, group_ids: np.ndarray, round_count: int, seed: int) -> list[Fold]:
    """Draw groups with replacement, stratified by their majority class. The out-of-bag groups are the test set."""
    rng = np.random.default_rng(seed)
    rows = np.arange(len(group_ids))
    class_counts = np.zeros((group_ids.max() + 1, len(patches.class_names)), int)
    np.add.at(class_counts, (group_ids, patches.labels), 1)
    distinct_ids = np.unique(group_ids)
    strata = [
        distinct_ids[class_counts[distinct_ids].argmax(axis=1) == label] for label in range(class_counts.shape[1])
    ]
    folds: list[Fold] = []
    for _ in range(round_count + MAX_REDRAWS):
        drawn_ids = np.concatenate([rng.choice(stratum, len(stratum)) for stratum in strata])
        draw_counts = np.bincount(drawn_ids, minlength=len(class_counts))
        if not draw_counts[distinct_ids].all() and class_counts[draw_counts > 0].sum(axis=0).min() >= 2:
            folds.append(Fold(rows.repeat(draw_counts[group_ids]), rows[draw_counts[group_ids] == 0]))
        if len(folds) == round_count:
            return folds
    raise HistozooError("There are too few groups for a bootstrap to hold any out for testing. Try --leave-one-out.")
