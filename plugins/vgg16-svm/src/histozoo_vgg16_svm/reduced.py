"""A reduced support vector machine, whose number of support vectors is fixed for any number of training rows.

It minimises the squared hinge loss by Newton's method, after Keerthi, Chapelle and DeCoste (JMLR 7:1493, 2006).
"""

from collections.abc import Callable
from itertools import combinations

import numpy as np
import scipy.linalg
from histozoo import ordered_map
from scipy.optimize import minimize_scalar

from histozoo_vgg16_svm.machine import OneVsOneSVM, apply_kernel, compute_similarities

ROWS_PER_BLOCK = 2048
MAX_CONCURRENT_PAIRS = 2  # the memory of each pair is quadratic in its number of support vectors
MAX_NEWTON_STEPS = 30
MIN_RELATIVE_IMPROVEMENT = 1e-3
RIDGE = 1e-5


def fit_reduced_svm(
    features: np.ndarray,
    labels: np.ndarray,
    costs: np.ndarray,
    support_rows: list[np.ndarray],
    gamma: float | None,
    advance: Callable[[int], object],
) -> OneVsOneSVM:
    """Fit each pair of classes on all its rows, with each class's `support_rows` as the support vectors.

    `costs` has the penalty of each row. `advance` is called with 1 after each pair.
    """
    class_count = len(support_rows)
    rows_by_class = [np.flatnonzero(labels == label) for label in range(class_count)]
    weights = [np.zeros((len(rows), class_count), np.float32) for rows in support_rows]
    bias = np.zeros((class_count, class_count), np.float32)
    pairs = list(combinations(range(class_count), 2))

    def fit_class_pair(pair: tuple[int, int]) -> np.ndarray:
        rows = np.concatenate([rows_by_class[label] for label in pair])
        vector_rows = np.concatenate([support_rows[label] for label in pair])
        signs = np.where(labels[rows] == pair[0], 1, -1)
        return _fit_pair(features[rows], signs, costs[rows], features[vector_rows], gamma)

    for (i, j), solution in zip(pairs, ordered_map(fit_class_pair, pairs, MAX_CONCURRENT_PAIRS), strict=True):
        first_count = len(support_rows[i])
        weights[i][:, j] = solution[:first_count]
        weights[j][:, i] = -solution[first_count:-1]
        bias[i, j] = solution[-1]
        bias[j, i] = -solution[-1]
        advance(1)
    return OneVsOneSVM(support_rows, weights, bias)


def _fit_pair(
    values: np.ndarray, signs: np.ndarray, costs: np.ndarray, vectors: np.ndarray, gamma: float | None
) -> np.ndarray:
    """Fit a binary machine to `signs` (1 or -1). Return the weight of each of `vectors`, followed by the bias."""

    def compute_design_matrix(rows: np.ndarray) -> np.ndarray:
        return np.c_[apply_kernel(compute_similarities(values[rows], vectors, bool(gamma)), gamma), np.ones(len(rows))]

    def split_rows(is_selected: np.ndarray) -> list[np.ndarray]:
        return np.array_split(np.flatnonzero(is_selected), is_selected.sum() // ROWS_PER_BLOCK + 1)

    vectors_float64 = vectors.astype(np.float64)
    penalty = np.pad(apply_kernel(compute_similarities(vectors_float64, vectors_float64, bool(gamma)), gamma), (0, 1))
    penalty.flat[:: len(penalty) + 1] += RIDGE * penalty.diagonal().mean()
    # The system sums over the rows inside the margin. It is updated incrementally, since few change after step one.
    hessian = penalty.copy()
    right_hand_side = np.zeros(len(penalty))
    was_inside = np.zeros(len(values), bool)
    solution = np.zeros(len(penalty))
    outputs = np.zeros(len(values))
    loss = np.inf
    for _ in range(MAX_NEWTON_STEPS):
        is_inside = signs * outputs < 1
        for update, has_changed in ((np.add, is_inside & ~was_inside), (np.subtract, was_inside & ~is_inside)):
            for rows in split_rows(has_changed):
                weighted_design = compute_design_matrix(rows) * np.sqrt(costs[rows, None])
                update(hessian, weighted_design.T @ weighted_design, out=hessian)
                update(right_hand_side, (signs[rows] * np.sqrt(costs[rows])) @ weighted_design, out=right_hand_side)
        was_inside = is_inside
        step = _solve_newton_system(hessian, right_hand_side) - solution
        output_step = np.concatenate(
            [compute_design_matrix(rows) @ step for rows in split_rows(np.ones(len(values), bool))]
        )
        step_and_solution = np.stack([step, solution])
        step_length, new_loss = _search_step_length(
            step_and_solution @ penalty @ step_and_solution.T, 1 - signs * outputs, signs * output_step, costs
        )
        solution = solution + step_length * step
        outputs = outputs + step_length * output_step
        if new_loss > (1 - MIN_RELATIVE_IMPROVEMENT) * loss:
            break
        loss = new_loss
    return solution


def _solve_newton_system(hessian: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    try:
        return scipy.linalg.cho_solve(scipy.linalg.cho_factor(hessian, check_finite=False), right_hand_side)
    except np.linalg.LinAlgError:  # the incremental updates' rounding errors can make the Hessian indefinite
        return np.linalg.solve(hessian, right_hand_side)


def _search_step_length(
    penalty: np.ndarray, slack: np.ndarray, margin_step: np.ndarray, costs: np.ndarray
) -> tuple[float, float]:
    """Return the step length that minimises the loss, and that loss."""

    def compute_loss(step_length: float) -> float:
        coefficients = np.array([step_length, 1])
        return float(coefficients @ penalty @ coefficients + costs @ (slack - step_length * margin_step).clip(0) ** 2)

    result = minimize_scalar(compute_loss, bounds=(0, 4))
    return result.x, result.fun
