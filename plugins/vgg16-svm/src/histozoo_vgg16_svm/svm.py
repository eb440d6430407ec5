"""Hyperparameter tuning, fitting and class scores of the support vector machine."""

import math
from collections.abc import Sequence
from itertools import groupby, product

import numpy as np
from histozoo import FitContext, Fitted, Fold, TrainingData, graph, single_threaded_maths
from scipy.special import logsumexp

from histozoo_vgg16_svm.machine import OneVsOneSVM, apply_kernel, compute_similarities
from histozoo_vgg16_svm.reduced import fit_reduced_svm

COSTS = {"rbf": (1.0, 10.0, 100.0), "linear": (0.001, 0.01, 0.1, 1.0)}
GAMMAS = (0.1, 0.3, 1.0, 3.0)
# Tuning keeps the full kernel matrix in memory, so it trains on a sample of at most this size.
MAX_TUNING_ROWS = 4000
# An exact fit is quadratic in the row count, and every row may become a support vector. More rows use a reduced SVM.
MAX_SUPPORT_VECTORS = 6000
MIN_VECTORS_PER_CLASS = 20
# The number of pairs is quadratic in the class count, so with more classes tuning uses only one fold.
MAX_CLASSES_FOR_FULL_TUNING = 12
LOG_ODDS_SCALE = 4  # a decision value times this approximates the log odds of its pair of classes
VALUES_PER_BLOCK = 2**22

type Candidate = tuple[float | None, float]  # gamma and cost


def fit_svm(
    data: TrainingData, context: FitContext, *, kernel_name: str, fixed_cost: float | None, fixed_gamma: float | None
) -> Fitted:
    """Tune the cost and gamma unless they are fixed, fit on all of `data`, and return a graph of class scores."""
    mean, deviation = data.moments()
    features, labels = data.arrays()
    features = features - mean
    features /= deviation
    feature_count = features.shape[1]
    class_count = len(data.class_names)
    is_rbf = kernel_name == "rbf"
    gammas: Sequence[float | None] = [None]
    if is_rbf:
        gammas = [fixed_gamma] if fixed_gamma else GAMMAS
    costs = [fixed_cost] if fixed_cost else COSTS[kernel_name]
    candidates = list(product(gammas, costs))

    def scale_gamma(gamma: float | None) -> float | None:
        return None if gamma is None else gamma / feature_count

    def score_fold(fold: Fold, candidates: Sequence[Candidate]) -> np.ndarray:
        """Return the class scores of the validation rows of `fold`, `[rows, candidates, classes]`."""
        rows = data.sample_rows(fold.training, MAX_TUNING_ROWS, context.seed)
        vectors = features[rows]
        weights = data.weights(rows)
        similarities = compute_similarities(vectors, vectors, is_rbf)
        machines_by_gamma = {}
        for gamma, gamma_candidates in groupby(candidates, key=lambda candidate: candidate[0]):
            gram_matrix = apply_kernel(similarities, scale_gamma(gamma)).astype(np.float64)
            machines_by_gamma[gamma] = [
                OneVsOneSVM.fit(gram_matrix, labels[rows], weights, cost) for _, cost in gamma_candidates
            ]

        def score_block(block: np.ndarray) -> np.ndarray:
            similarities = compute_similarities(features[block], vectors, is_rbf)
            scores = []
            for gamma, machines in machines_by_gamma.items():
                kernels = apply_kernel(similarities, scale_gamma(gamma))
                scores += [
                    -logsumexp(-LOG_ODDS_SCALE * machine.compute_decisions(kernels), axis=2) for machine in machines
                ]
            return np.stack(scores, axis=1)

        block_count = len(fold.validation) * max(len(rows), class_count**2) // VALUES_PER_BLOCK + 1
        return np.concatenate(list(map(score_block, np.array_split(fold.validation, block_count))))

    if class_count <= MAX_CLASSES_FOR_FULL_TUNING:
        scores = data.out_of_fold(lambda fold: score_fold(fold, candidates), context, "Tuning the SVM")
        best_index = select_lowest_cost(candidates, scores.argmax(axis=2), labels)
        held_out_scores = scores[:, best_index]
    else:
        tuning_fold = max(data.folds, key=lambda fold: (len(np.unique(labels[fold.validation])), len(fold.validation)))
        with single_threaded_maths():
            predictions = score_fold(tuning_fold, candidates).argmax(axis=2)
        best_index = select_lowest_cost(candidates, predictions, labels[tuning_fold.validation])
        scores = data.out_of_fold(lambda fold: score_fold(fold, [candidates[best_index]]), context, "Tuning the SVM")
        held_out_scores = scores[:, 0]
    gamma, cost = candidates[best_index]
    machine = _fit_on_all_rows(features, data, cost, scale_gamma(gamma), context)

    def compute_scores(values: graph.Array) -> graph.Array:
        decisions = machine.build_decision_graph((values - mean) * (1 / deviation), features, scale_gamma(gamma))
        # Pairwise coupling (Price et al., 1994): 1 / p is the sum of the odds of every class against this class.
        # A regression on the decision values would overfit the training slides, and score lower on unseen ones.
        log_odds = decisions * -LOG_ODDS_SCALE
        max_log_odds = log_odds.max(2)
        return -((log_odds - max_log_odds).exp().sum(2).log() + max_log_odds).flatten()

    return Fitted(
        graph.trace(compute_scores, data.shape),
        held_out=data.held_out(held_out_scores),
        notes={"cost": cost, "gamma": gamma, "support_vectors": sum(map(len, machine.support_rows))},
    )


def select_lowest_cost(candidates: Sequence[Candidate], predictions: np.ndarray, labels: np.ndarray) -> int:
    """Return the index of the candidate with the lowest cost, then gamma, within one standard error of the best.

    `predictions` is `[rows, candidates]`, and is scored by balanced accuracy. The inner folds barely distinguish
    costs, but on an unseen slide a high cost can misclassify an entire class.
    """
    weights = 1 / np.bincount(labels)[labels] / len(np.unique(labels))
    is_correct = predictions == labels[:, None]
    accuracies = weights @ is_correct
    standard_error = np.linalg.norm(weights * (is_correct[:, accuracies.argmax()] - accuracies.max()))
    eligible_indices = np.flatnonzero(accuracies >= accuracies.max() - standard_error).tolist()
    return min(eligible_indices, key=lambda index: candidates[index][::-1])


def _fit_on_all_rows(
    features: np.ndarray, data: TrainingData, cost: float, gamma: float | None, context: FitContext
) -> OneVsOneSVM:
    labels = data.labels
    weights = data.weights(data.rows)
    class_count = len(data.class_names)
    with (
        single_threaded_maths(),
        context.monitor.stage("Fitting the SVM", math.comb(class_count, 2), "pair") as advance,
    ):
        if len(data) <= MAX_SUPPORT_VECTORS:
            gram_matrix = apply_kernel(compute_similarities(features, features, bool(gamma)), gamma)
            machine = OneVsOneSVM.fit(gram_matrix, labels, weights, cost)
            advance(math.comb(class_count, 2))
            return machine
        rng = np.random.default_rng(context.seed)
        vectors_per_class = max(MAX_SUPPORT_VECTORS // class_count, MIN_VECTORS_PER_CLASS)
        support_rows = [
            rng.permutation(np.flatnonzero(labels == label))[:vectors_per_class] for label in range(class_count)
        ]
        return fit_reduced_svm(features, labels, cost * weights, support_rows, gamma, advance)
