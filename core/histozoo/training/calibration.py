"""Calibration of class scores to probabilities, by temperature scaling (Guo et al., ICML 2017)."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

from histozoo.contract.fitting import Fitted, HeldOut, IntArray
from histozoo.graph.building import GraphComposer, trace

OFFSET_ITERATION_COUNT = 10


def fit_temperature(scores: NDArray[np.floating], labels: IntArray) -> float:
    """Return the divisor of held-out `scores` that minimises the log loss. It never changes the predicted class."""
    scores = scores.astype(np.float64) - scores.max(axis=1, keepdims=True)
    scale = float(np.abs(scores).mean()) or 1.0
    # Label smoothing as in Platt scaling: a few patches that are all classified correctly do not imply certainty.
    smoothing = 1 / (len(labels) + 2)
    targets = np.eye(scores.shape[1])[labels] * (1 - smoothing) + smoothing / scores.shape[1]

    def compute_loss(log_temperature: float) -> float:
        return -(targets * log_softmax(scores / (scale * np.exp(log_temperature)), axis=1)).sum()

    return scale * float(np.exp(minimize_scalar(compute_loss, bounds=(-6, 3), method="bounded").x))


def fit_area_offsets(logits: NDArray[np.floating], labels: IntArray, areas: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the class offsets with which held-out `logits` predict the labelled area of each class.

    The log priors alone would shrink a rare class, which seldom has the highest posterior probability.
    """
    class_areas = np.bincount(labels, areas, logits.shape[1])
    offsets = np.log(class_areas.clip(areas.min()) / areas.sum())
    for label in [*range(len(offsets))] * OFFSET_ITERATION_COUNT:
        # A row is predicted as the class if the offset exceeds its threshold.
        thresholds = np.delete(logits + offsets, label, axis=1).max(axis=1) - logits[:, label]
        order = np.argsort(thresholds)
        cumulative_areas = np.cumsum(areas[order]) - areas[order] / 2
        offsets[label] = np.interp(class_areas[label], cumulative_areas, thresholds[order])
    return offsets - offsets.max()


def restore_class_priors(fitted: Fitted, labels: IntArray) -> Fitted:
    """Offset the scores so that the held-out predictions have the class frequencies of `labels`.

    Classifiers weight all classes equally, and would otherwise overcount the rare ones.
    """
    if not fitted.held_out:
        return fitted
    rows, scores = fitted.held_out
    weights = np.bincount(labels)[labels[rows]] / np.bincount(labels[rows])[labels[rows]]  # `rows` may be a sample
    offsets = fit_area_offsets(scores, labels[rows], weights).astype(np.float32)
    composer = GraphComposer()
    outputs = composer.add_graph(fitted.graph, composer.add_input("features", fitted.graph))
    outputs[:1] = composer.add_graph(trace(lambda values: values + offsets, offsets.shape), outputs[0])
    return replace(
        fitted,
        graph=composer.build_model({f"output{index}": name for index, name in enumerate(outputs)}),
        held_out=HeldOut(rows, scores + offsets),
        notes={**fitted.notes, "class_priors": "annotated counts"},
    )


def fit_slide_calibration(
    scores: NDArray[np.floating], labels: IntArray, weights: NDArray[np.float64]
) -> tuple[float, NDArray[np.float64], NDArray[np.float64]]:
    """Return the slope and class offsets that calibrate held-out slide `scores`, and each slide's resulting log loss.

    Offsets move the decision boundary, so they are used only if they lower Akaike's information criterion.
    """
    slide_count, class_count = scores.shape
    smoothing = 1 / (slide_count + 2)
    targets = np.eye(class_count)[labels] * (1 - smoothing) + smoothing / class_count
    scores = scores - scores.mean(axis=1, keepdims=True)

    def fit_line(offset_count: int) -> tuple[float, NDArray[np.float64], NDArray[np.float64]]:
        centre = np.average(scores, axis=0, weights=weights) if offset_count else np.zeros(class_count)
        scale = float(np.abs(scores - centre).mean()) or 1.0

        def unpack_parameters(parameters: np.ndarray) -> tuple[float, NDArray[np.float64]]:
            slope = float(parameters[0] / scale)
            return slope, np.pad(parameters[1:], (class_count - offset_count, 0)) - slope * centre

        def compute_losses(parameters: np.ndarray) -> NDArray[np.float64]:
            slope, offsets = unpack_parameters(parameters)
            return -(targets * log_softmax(scores * slope + offsets, axis=1)).sum(axis=1)

        # A positive slope preserves the ranking of the slides, even if the held-out scores are uninformative.
        bounds = [(0.01, 100)] + [(-100, 100)] * offset_count
        optimum = minimize(
            lambda parameters: weights @ compute_losses(parameters), [1] + [0] * offset_count, bounds=bounds
        ).x
        return *unpack_parameters(optimum), compute_losses(optimum)

    without_offsets = fit_line(0)
    with_offsets = fit_line(class_count - 1)
    loss_reduction = weights @ (without_offsets[2] - with_offsets[2])
    has_lower_aic = len(np.unique(labels)) == class_count and loss_reduction > class_count - 1
    return with_offsets if has_lower_aic else without_offsets
