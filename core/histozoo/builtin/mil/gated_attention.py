"""Gated attention pooling (Ilse et al., ICML 2018, equation 9), followed by a linear classifier."""

from typing import NamedTuple, Self

import numpy as np
from onnx import ModelProto
from scipy.special import softmax

from histozoo import graph
from histozoo.builtin.mil.bags import Bags, Projection, run_adam, train_on_bags
from histozoo.builtin.mil.exemplars import find_discriminative_directions
from histozoo.contract.fitting import FloatArray, TrainingSlides

SLIDES_PER_STEP = 8
MIN_STEP_COUNT = 300
EPOCH_COUNT = 15
LEARNING_RATE = 0.02
INITIAL_WEIGHT_SCALE = 0.3
INITIAL_ATTENTION_WEIGHT = 4


class AttentionNetwork(NamedTuple):
    content_weights: FloatArray
    content_bias: FloatArray
    gate_weights: FloatArray
    gate_bias: FloatArray
    attention_weights: FloatArray
    class_weights: FloatArray
    class_bias: FloatArray

    @classmethod
    def create_random(cls, input_size: int, unit_count: int, class_count: int, rng: np.random.Generator) -> Self:
        content_weights, gate_weights = rng.normal(0, 0.3 / np.sqrt(input_size), (2, input_size, unit_count))
        attention_weights = rng.normal(0, 0.5, (unit_count, 1))
        parameters = (
            content_weights,
            np.zeros(unit_count),
            gate_weights,
            np.zeros(unit_count),
            attention_weights,
            np.zeros((input_size, class_count)),
            np.zeros(class_count),
        )
        return cls(*(np.float32(parameter) for parameter in parameters))

    def compute_hidden(self, tiles: FloatArray) -> tuple[FloatArray, FloatArray]:
        # NumPy's tanh is several times as fast as SciPy's sigmoid.
        gate = 0.5 + 0.5 * np.tanh(0.5 * (tiles @ self.gate_weights + self.gate_bias))
        return np.tanh(tiles @ self.content_weights + self.content_bias), gate

    def compute_gradients(
        self, tiles: FloatArray, counts: FloatArray, targets: FloatArray, penalty: float
    ) -> list[FloatArray]:
        """Return the gradient of the L2-penalised mean cross-entropy of a batch of slides for each parameter."""
        content, gate = self.compute_hidden(tiles)
        gated_content = content * gate
        with np.errstate(divide="ignore"):
            tile_weights = softmax((gated_content @ self.attention_weights)[..., 0] + np.log(counts), axis=1)
        slide_features = (tile_weights[:, None] @ tiles)[:, 0]
        errors = (softmax(slide_features @ self.class_weights + self.class_bias, axis=1) - targets) / len(tiles)
        weight_gradient = (tiles @ (errors @ self.class_weights.T)[..., None])[..., 0]
        expected_gradient = (tile_weights * weight_gradient).sum(axis=1, keepdims=True)
        logit_gradient = (tile_weights * (weight_gradient - expected_gradient)).reshape(-1, 1)
        content, gate, gated_content, tiles = (
            array.reshape(len(logit_gradient), -1) for array in (content, gate, gated_content, tiles)
        )
        gated_gradient = logit_gradient * self.attention_weights.T
        content_gradient = gated_gradient * (gate - gated_content * content)
        gate_gradient = gated_gradient * gated_content * (1 - gate)
        return [
            tiles.T @ content_gradient + penalty * self.content_weights,
            content_gradient.sum(axis=0),
            tiles.T @ gate_gradient + penalty * self.gate_weights,
            gate_gradient.sum(axis=0),
            gated_content.T @ logit_gradient + penalty / 10 * self.attention_weights,
            slide_features.T @ errors + penalty * self.class_weights,
            errors.sum(axis=0),
        ]

    def compute_evidence(self, tiles: graph.Array) -> graph.Array:
        """Return each tile's attention logit and class scores. The classifier is linear, so scores can be pooled."""
        content = ((tiles @ self.content_weights + self.content_bias) * 2).sigmoid() * 2 - 1
        logits = (content * (tiles @ self.gate_weights + self.gate_bias).sigmoid()) @ self.attention_weights
        return graph.concatenate([logits, tiles @ self.class_weights + self.class_bias])


def fit_attention(slides: TrainingSlides, unit_count: int, penalty: float, seed: int) -> ModelProto:
    """Return the graph from a tile's features to its attention logit, followed by its class scores."""
    rng = np.random.default_rng(seed)
    class_count = len(slides.class_names)
    projection = Projection.from_slides(slides, rng)
    targets = np.eye(class_count, dtype=np.float32)[slides.labels]
    network = AttentionNetwork.create_random(projection.matrix.shape[1], unit_count, class_count, rng)
    step_count = max(MIN_STEP_COUNT, EPOCH_COUNT * len(slides) // SLIDES_PER_STEP)
    sampling_probabilities = slides.weights / slides.weights.sum()

    def train_round(bags: Bags, is_first_round: bool) -> None:
        def compute_batch_gradients() -> list[FloatArray]:
            batch = rng.choice(len(slides), SLIDES_PER_STEP, p=sampling_probabilities)
            return network.compute_gradients(bags.tiles[batch], bags.counts[batch], targets[batch], penalty)

        if is_first_round:
            # The first units are initialised to attend to the discriminative tiles of each class.
            directions = INITIAL_WEIGHT_SCALE * find_discriminative_directions(slides, bags, rng)
            network.content_weights[:, :class_count] = directions[:, :unit_count]
            network.content_bias[:class_count] = -1
            network.attention_weights[:class_count] = INITIAL_ATTENTION_WEIGHT
            network.class_weights[:] = directions
        run_adam(
            list(network), compute_batch_gradients, step_count if is_first_round else step_count // 2, LEARNING_RATE
        )

    def score_tiles(tiles: FloatArray) -> FloatArray:
        content, gate = network.compute_hidden(tiles)
        return (content * gate) @ network.attention_weights

    train_on_bags(slides, projection, train_round, score_tiles, rng)
    return graph.trace(lambda features: network.compute_evidence(projection(features)), [slides.size])
