"""Stain augmentation, and the inner-fold test that disables it where stain intensity or hue determines the class."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.random import Generator

from histozoo.builtin.classifiers.discriminant import fit_discriminants
from histozoo.contract.fitting import FloatArray, Fold, IntArray, TrainingData
from histozoo.contract.kinds import Kind
from histozoo.datasets.augmentation import replace_colours, transform_patches
from histozoo.extraction.features import Features
from histozoo.slides.colour.stain_augmentation import augment_stains
from histozoo.slides.slide import Pixels
from histozoo.utils.parallel import single_threaded_maths
from histozoo.utils.progress import Monitor

# Up to this many patches, each gets an augmented copy. From twice as many, half are replaced by their copy instead.
MAX_PATCHES_FOR_FULL_COPY = 2000
# A neural network's patches are augmented anew at each step, with this probability.
ONLINE_AUGMENTATION_PROBABILITY = 0.85
MAX_TRIAL_ROWS = 1500
MAX_TRIAL_COLUMNS = 192
TRIAL_SHRINKAGE = 0.1
ROWS_PER_BLOCK = 256
# Augmentation is harmful if the loss of balanced accuracy exceeds all three: an absolute value, a fraction of the
# error rate without augmentation, and a number of standard errors.
MIN_ABSOLUTE_LOSS = 0.01
MIN_RELATIVE_LOSS = 0.25
MIN_LOSS_STANDARD_ERRORS = 1.5


@dataclass
class StainAugmenter:
    """Each patch's augmentation is seeded by its hash, so all folds and runs share the copy's cached features."""

    features: Features
    colour_features: Features
    monitor: Monitor

    def augment_data(self, rows: IntArray, data: TrainingData) -> TrainingData:
        """Return `data`, the training data of `rows`, with augmented patches.

        Copies are appended after the original rows, and each belongs to the fold of its original.
        """
        data = replace(data, stains_vary=True)
        if data.kind is Kind.IMAGE:
            augmented_features = self.features.with_augmentation(
                lambda patch, rng: (
                    self._restain_patch(patch, rng) if rng.random() < ONLINE_AUGMENTATION_PROBABILITY else patch
                )
            )
            return replace(data, read=lambda indices, rng: augmented_features.read(rows[indices], rng))
        # An aggregator is calibrated on the rows' held-out scores, which augmented tiles would bias for every slide.
        can_replace = self.features.patches.whole_slides is None
        is_replaced = (self._uniform_draws[rows] < 1 - self._copy_fraction) & can_replace
        copied_rows = np.flatnonzero((self._uniform_draws[rows] < self._copy_fraction) & ~is_replaced)
        source_rows = np.r_[data.rows, copied_rows]
        is_augmented = np.r_[is_replaced, np.ones(len(copied_rows), bool)]
        return replace(
            data,
            labels=data.labels[source_rows],
            groups=None if data.groups is None else data.groups[source_rows],
            folds=[
                Fold(*(np.flatnonzero(np.isin(source_rows, fold_rows)) for fold_rows in fold)) for fold in data.folds
            ],
            read=self._build_reader(rows[source_rows], is_augmented),
        )

    def is_harmful(self, rows: IntArray, data: TrainingData, seed: int) -> bool:
        """Return whether training with augmented copies reduces the inner folds' accuracy on original patches.

        A linear discriminant is a proxy for the classifier, which would take several times as long to fit.
        """
        has_copy = self._uniform_draws[rows] < self._copy_fraction
        if data.kind is Kind.IMAGE:  # a neural network has no features until it is trained
            original = self.colour_features.read(rows)
            augmented = self.read_augmented_colours(rows)
        else:
            original = _read_trial_vectors(self.features, rows)
            augmented = self._substitute_copies(original, rows, partial(_read_trial_vectors, self._augmented_features))
        is_correct = np.empty((2, len(rows)))
        with single_threaded_maths():
            for fold in data.folds:
                sampled_rows = data.sample_rows(fold.training, MAX_TRIAL_ROWS, seed)
                copied_rows = sampled_rows[has_copy[sampled_rows]]
                without_copies = original[sampled_rows], sampled_rows
                with_copies = np.r_[original[sampled_rows], augmented[copied_rows]], np.r_[sampled_rows, copied_rows]
                trials = without_copies, with_copies
                for is_trial_correct, (vectors, source_rows) in zip(is_correct, trials, strict=True):
                    labels = data.labels[source_rows]
                    weights = data.weights(source_rows)
                    mean, ((slopes, bias),) = fit_discriminants(vectors, labels, weights, [TRIAL_SHRINKAGE])
                    predicted = ((original[fold.validation] - mean) @ slopes + bias).argmax(axis=1)
                    is_trial_correct[fold.validation] = predicted == data.labels[fold.validation]
        weights = 1 / np.bincount(data.labels)[data.labels] / len(data.class_names)
        losses = weights * (is_correct[0] - is_correct[1])
        error_rate = 1 - weights @ is_correct[0]
        standard_error = np.linalg.norm(losses)
        return bool(
            losses.sum()
            > max(MIN_ABSOLUTE_LOSS, MIN_RELATIVE_LOSS * error_rate, MIN_LOSS_STANDARD_ERRORS * standard_error)
        )

    def read_augmented_colours(self, rows: IntArray) -> FloatArray:
        """Return the colour statistics of each row's augmented copy, or of the original if it has no copy."""
        return self._substitute_copies(self.colour_features.read(rows), rows, self._augmented_colour_features.read)

    def _substitute_copies(
        self, original: FloatArray, rows: IntArray, read: Callable[[IntArray], FloatArray]
    ) -> FloatArray:
        has_copy = self._uniform_draws[rows] < self._copy_fraction
        values = original.copy()
        if has_copy.any():
            values[has_copy] = read(self._copy_indices[rows[has_copy]])
        return values

    @property
    def _copy_fraction(self) -> float:
        return min(max(MAX_PATCHES_FOR_FULL_COPY / len(self._uniform_draws), 0.5), 1)

    @cached_property
    def _uniform_draws(self) -> np.ndarray:
        return np.array([int.from_bytes(digest[-4:]) for digest in self.features.patches.digests]) / 2**32

    @cached_property
    def _copy_indices(self) -> IntArray:
        """The row of each patch's copy in `_augmented_features`. It is valid only for patches that have a copy."""
        return np.cumsum(self._uniform_draws < self._copy_fraction) - 1

    @cached_property
    def _augmented_features(self) -> Features:
        return self.features.compute_for_patches(self._augmented_colour_features.patches, self.monitor)

    @cached_property
    def _augmented_colour_features(self) -> Features:
        patches = self.features.patches
        rows = np.flatnonzero(self._uniform_draws < self._copy_fraction)

        def augment_patch(patch: Pixels, index: int) -> Pixels:
            seed = int.from_bytes(patches.digests[rows[index]])
            return patches.get_or_compute(
                ("restained", seed), lambda: self._restain_patch(patch, np.random.default_rng(seed))
            )

        return self.colour_features.compute_for_patches(
            transform_patches(patches, rows, augment_patch, self.monitor), self.monitor
        )

    def _restain_patch(self, patch: Pixels, rng: Generator) -> Pixels:
        return replace_colours(patch, augment_stains(patch[..., :3], rng), self.features.patches.spec)

    def _build_reader(
        self, rows: IntArray, is_augmented: np.ndarray
    ) -> Callable[[IntArray, Generator | None], FloatArray]:
        # Computed eagerly, since a classifier may call the reader from several threads.
        augmented_features = self._augmented_features if is_augmented.any() else None

        def read_features(indices: IntArray, _: Generator | None) -> FloatArray:
            values = self.features.read(rows[indices])
            if augmented_features:
                # Separate statements, since mypy takes minutes on deeply nested indexing.
                is_copy = is_augmented[indices]
                original_rows = rows[indices][is_copy]
                copy_indices = self._copy_indices[original_rows]
                values[is_copy] = augmented_features.read(copy_indices)
            return values

        return read_features


def _read_trial_vectors(features: Features, rows: IntArray) -> FloatArray:
    """Return one vector per row, from at most `MAX_TRIAL_COLUMNS` features, so that the trial is fast."""
    columns = np.random.default_rng(0).permutation(features.shape[-1])[:MAX_TRIAL_COLUMNS]
    blocks = (features.read(block)[..., columns] for block in np.array_split(rows, len(rows) // ROWS_PER_BLOCK + 1))
    return np.concatenate([block if block.ndim == 2 else np.c_[block.mean(1), block.std(1)] for block in blocks])
