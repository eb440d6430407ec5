"""The probabilistic neural network (Specht, Neural Networks 3:109, 1990), with equal priors."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from histozoo import FitContext, Fitted, Fold, TrainingData, graph, single_threaded_maths
from numpy.typing import NDArray

from histozoo_sml_pnn.selection import MIN_EXPONENT, find_best_subsets

SIGMAS = (2.0, 1.4, 1.0, 0.7, 0.5, 0.35, 0.25, 0.17, 0.1)  # descending, so that a tie selects the widest kernel
MAX_TUNING_ROWS = 4000
ROWS_PER_BLOCK = 256
MIN_PROBABILITY = 1e-6
SHRINKAGE = 0.1  # added to the within-class variances, since many features are nearly collinear


def fit_pnn(
    data: TrainingData,
    context: FitContext,
    *,
    max_features: int,
    max_exhaustive_size: int,
    use_discriminants: bool,
    fixed_sigma: float | None,
) -> Fitted:
    """Choose the feature subset and sigma on the inner folds of `data`, and return the fitted PNN."""
    mean, deviation = data.moments()
    features, labels = data.arrays()
    features = (features - mean) / deviation
    sigmas = [fixed_sigma] if fixed_sigma else SIGMAS
    if max_features:
        subsets = find_best_subsets(features, data, context, max_features, max_exhaustive_size)
    else:
        subsets = [list(range(features.shape[1]))]

    def fit_projection(rows: NDArray[np.intp], subset: list[int]) -> NDArray[np.float32] | None:
        if not use_discriminants:
            return None
        return compute_discriminant_axes(features[rows][:, subset], labels[rows], data.weights(rows))

    def score_fold(fold: Fold) -> np.ndarray:
        training_rows = data.sample_rows(fold.training, MAX_TUNING_ROWS, context.seed)
        weights = _build_class_weights(labels[training_rows])
        scores = []
        for subset in subsets:
            training_points = features[training_rows][:, subset]
            values = features[fold.validation][:, subset]
            axes = fit_projection(training_rows, subset)
            if axes is not None:
                training_points = training_points @ axes
                values = values @ axes
            blocks = np.array_split(values, len(values) // ROWS_PER_BLOCK + 1)
            scores.append(np.concatenate([_score_sigmas(block, training_points, weights, sigmas) for block in blocks]))
        return np.concatenate(scores, axis=1)

    scores = data.out_of_fold(score_fold, context, "Tuning sigma")
    best_index = max(range(scores.shape[1]), key=lambda index: data.balanced_accuracy(scores[:, index]))
    subset, sigma = list(product(subsets, sigmas))[best_index]

    def compute_scores(values: graph.Array) -> graph.Array:
        training_points = features[:, subset]
        values = (values - mean[:, subset]) * (1 / deviation[:, subset])
        axes = fit_projection(data.rows, subset)
        if axes is not None:
            training_points = training_points @ axes
            values = values @ axes
        return compute_log_probabilities(values, training_points, labels, sigma)

    with single_threaded_maths():
        classifier = graph.trace(compute_scores, [len(subset)])
    return Fitted(
        classifier,
        used_features=subset if max_features else None,
        held_out=data.held_out(scores[:, best_index]),
        notes={"sigma": sigma},
    )


def compute_discriminant_axes(
    features: NDArray[np.float32], labels: NDArray[np.intp], weights: NDArray[np.float64]
) -> NDArray[np.float32]:
    """Return Fisher's discriminants, `[features, classes - 1]`, scaled to unit within-class deviation.

    The projection suppresses within-class variation, such as the stain intensity of augmented copies.
    """
    memberships = np.eye(labels.max() + 1)[labels] * weights[:, None]
    class_means = (memberships / memberships.sum(axis=0)).T @ features
    residuals = features - class_means[labels]
    variances, directions = np.linalg.eigh((residuals.T * weights) @ residuals / weights.sum())
    whitening = directions / np.sqrt(variances + SHRINKAGE)
    between_class_axes = np.linalg.svd((class_means - class_means.mean(axis=0)) @ whitening, full_matrices=False).Vh
    return (whitening @ between_class_axes[: len(class_means) - 1].T).astype(np.float32)


def compute_log_probabilities(
    values: graph.Array, training_points: NDArray[np.float32], labels: NDArray[np.intp], sigma: float
) -> graph.Array:
    """Return the log class probabilities, `[N, classes]`, of `values`.

    One softmax over all `training_points` keeps the kernels finite far from the data, and cancels `|values|^2`.
    """
    exponents = values @ (training_points.T / sigma**2) - np.square(training_points).sum(axis=1) / (2 * sigma**2)
    densities = exponents.softmax() @ _build_class_weights(labels)
    return (densities / densities.sum(1) + MIN_PROBABILITY).log()


def _build_class_weights(labels: NDArray[np.intp]) -> NDArray[np.float32]:
    """Return the `[points, classes]` matrix that averages the kernel values of each class."""
    return (np.eye(labels.max() + 1)[labels] / np.bincount(labels)).astype(np.float32)


def _score_sigmas(
    values: NDArray[np.float32],
    training_points: NDArray[np.float32],
    weights: NDArray[np.float32],
    sigmas: Sequence[float],
) -> NDArray[np.float32]:
    """Return the log probabilities, `[values, sigmas, classes]`, computing the distances once for all `sigmas`."""
    exponents = values @ training_points.T - np.square(training_points).sum(axis=1) / 2
    exponents -= exponents.max(axis=1, keepdims=True)
    densities = np.stack([np.exp(np.maximum(exponents / sigma**2, MIN_EXPONENT)) @ weights for sigma in sigmas], axis=1)
    return np.log(densities / densities.sum(axis=2, keepdims=True) + MIN_PROBABILITY)
