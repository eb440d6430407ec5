"""Fit a linear tile score for each class, so that a slide's top-scoring tiles predict its label."""

import numpy as np
from onnx import ModelProto
from scipy.special import softmax

from histozoo import graph
from histozoo.builtin.mil.bags import Bags, Projection, run_adam, train_on_bags
from histozoo.builtin.mil.exemplars import find_discriminative_directions
from histozoo.contract.fitting import FloatArray, TrainingSlides

STEP_COUNT = 100
LEARNING_RATE = 0.02
INITIAL_WEIGHT_SCALE = 0.3
MAX_SCORE = 60  # keeps exp(score) within the range of float32


def fit_tile_scores(slides: TrainingSlides, top_count: int, penalty: float, seed: int) -> ModelProto:
    """Return the graph from features to exp(score), fitted for the mean of each class's `top_count` highest scores."""
    rng = np.random.default_rng(seed)
    class_count = len(slides.class_names)
    projection = Projection.from_slides(slides, rng)
    slide_weights = (slides.weights / slides.weights.sum()).astype(np.float32)
    targets = np.eye(class_count, dtype=np.float32)[slides.labels]
    slide_indices = np.arange(len(slides))[:, None, None]
    weights = np.zeros((projection.matrix.shape[1], class_count), np.float32)
    bias = np.zeros(class_count, np.float32)
    centre = np.zeros(weights.T.shape, np.float32)

    def compute_top_means(bags: Bags) -> FloatArray:
        scores = np.where(bags.counts[:, None] > 0, (bags.tiles @ weights).transpose(0, 2, 1), -np.inf)
        selected_count = min(top_count, scores.shape[2])
        top_indices = np.argpartition(-scores, selected_count - 1, axis=2)[..., :selected_count]
        is_tile = (bags.counts[slide_indices, top_indices] > 0).astype(np.float32)
        return (is_tile[:, :, None] @ bags.tiles[slide_indices, top_indices])[:, :, 0] / is_tile.sum(
            axis=2, keepdims=True
        )

    def train_round(bags: Bags, is_first_round: bool) -> None:
        def compute_gradients() -> list[FloatArray]:
            means = compute_top_means(bags)
            centre[:] = np.tensordot(slide_weights, means, 1)
            means -= centre
            errors = (softmax((means * weights.T).sum(axis=2) + bias, axis=1) - targets) * slide_weights[:, None]
            return [(means * errors[..., None]).sum(axis=0).T + penalty * weights, errors.sum(axis=0)]

        if is_first_round:
            weights[:] = INITIAL_WEIGHT_SCALE * find_discriminative_directions(slides, bags, rng)
        run_adam([weights, bias], compute_gradients, STEP_COUNT, LEARNING_RATE)

    train_on_bags(slides, projection, train_round, lambda tiles: tiles @ weights, rng)
    offsets = bias - (centre * weights.T).sum(axis=1)
    return graph.trace(
        lambda features: (projection(features) @ weights + offsets).clip(-MAX_SCORE, MAX_SCORE).exp(),
        [slides.size],
    )
