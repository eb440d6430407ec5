"""Feature selection for the PNN: exhaustive search for small subsets, then forward selection."""

from itertools import combinations

import numpy as np
from histozoo import FitContext, TrainingData, ordered_map, single_threaded_maths
from numpy.typing import NDArray

# The search is quadratic in the row count, and its exhaustive phase cubic in the feature count, so both are capped.
MAX_CANDIDATE_FEATURES = 80
MAX_EXHAUSTIVE_ROWS = 800
MAX_FORWARD_ROWS = 2500
MIN_EXPONENT = -40  # keeps the product of two kernel values from being denormal
PROBABILITY_FLOOR = 0.02  # keeps a few outlier patches from dominating the log-likelihood


def find_best_subsets(
    features: NDArray[np.float32], data: TrainingData, context: FitContext, max_size: int, max_exhaustive_size: int
) -> list[list[int]]:
    """Return the best subset of the standardised `features`, as column indices, for each size up to `max_size`."""
    ranking = np.argsort(-_compute_class_separation(features, data.labels), kind="stable")
    candidates = np.sort(ranking[: max(MAX_CANDIDATE_FEATURES, max_size)])
    max_size = min(max_size, len(candidates))
    subsets: list[list[int]] = []
    with context.monitor.stage("Selecting features", max_size, "feature") as advance:
        for size in range(1, max_size + 1):
            if size <= max_exhaustive_size:
                base_subsets = list(combinations(range(len(candidates)), size - 1))
                row_count = MAX_EXHAUSTIVE_ROWS
            else:
                base_subsets = [tuple(subsets[-1])]
                row_count = MAX_FORWARD_ROWS
            rows = data.sample_rows(data.rows, row_count, context.seed)
            scores = score_subset_extensions(
                features[np.ix_(rows, candidates)],
                data.labels[rows],
                data.fold_indices[rows],
                np.array(base_subsets, np.intp),
            )
            base_index, added_feature = np.unravel_index(scores.argmax(), scores.shape)
            subsets.append([*base_subsets[base_index], int(added_feature)])
            advance(1)
    return [candidates[subset].tolist() for subset in subsets]


def compute_search_sigma(rows_per_class: float, feature_count: int) -> float:
    """Return half the bandwidth of Scott's rule, which assumes one normal density and oversmooths a class."""
    return 0.5 * rows_per_class ** (-1 / (feature_count + 4))


def score_subset_extensions(
    features: NDArray[np.float32],
    labels: NDArray[np.intp],
    fold_indices: NDArray[np.intp],
    base_subsets: NDArray[np.intp],
) -> NDArray[np.float64]:
    """Return the out-of-fold, class-balanced log-likelihood of each of `base_subsets` with each feature added.

    The result is `[base subsets, features]`. A subset's kernel is the product of its features' kernels, so all
    extensions of all base subsets take one matrix product per patch.
    """
    class_sizes = np.bincount(labels)
    sigma = compute_search_sigma(class_sizes.mean(), base_subsets.shape[1] + 1)
    scaled_features = features.T / np.float32(np.sqrt(2) * sigma)
    membership = np.zeros((len(base_subsets), len(scaled_features)), np.float32)
    np.put_along_axis(membership, base_subsets, 1, axis=1)

    def score_fold(fold: int) -> NDArray[np.float64]:
        scores = np.zeros(membership.shape)
        training_rows = np.flatnonzero(fold_indices != fold)
        training_rows = training_rows[np.argsort(labels[training_rows], kind="stable")]
        training_points = np.ascontiguousarray(scaled_features[:, training_rows])
        class_counts = np.bincount(labels[training_rows], minlength=len(class_sizes))
        weights = (1 / class_counts[labels[training_rows]]).astype(np.float32)
        class_ends = np.cumsum(class_counts)
        for row in np.flatnonzero(fold_indices == fold):
            exponents = -np.square(training_points - scaled_features[:, row, None])
            base_kernels = _compute_kernels(membership @ exponents)
            added_kernels = (_compute_kernels(exponents) * weights).T
            same_class = slice(class_ends[labels[row]] - class_counts[labels[row]], class_ends[labels[row]])
            probability = (base_kernels[:, same_class] @ added_kernels[same_class]) / (base_kernels @ added_kernels)
            scores += np.log(probability + PROBABILITY_FLOOR) / class_sizes[labels[row]]
        return scores

    with single_threaded_maths():
        return np.where(membership > 0, -np.inf, sum(ordered_map(score_fold, np.unique(fold_indices).tolist())))


def _compute_kernels(exponents: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return `exp(exponents)`, up to a factor per row that cancels in a probability."""
    shifted_exponents = exponents - exponents.max(axis=1, keepdims=True)
    return np.exp(np.maximum(shifted_exponents, MIN_EXPONENT, out=shifted_exponents), out=shifted_exponents)


def _compute_class_separation(features: NDArray[np.float32], labels: NDArray[np.intp]) -> NDArray[np.floating]:
    """Return the variance of the class means of each standardised feature."""
    return np.var([features[labels == label].mean(axis=0) for label in np.unique(labels)], axis=0)
