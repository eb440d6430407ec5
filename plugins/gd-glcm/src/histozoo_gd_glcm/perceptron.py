"""The perceptron: sigmoid layers trained on the squared error, with early stopping."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, repeat

import numpy as np
from histozoo import FitContext, Fitted, HeldOut, TrainingData, graph, ordered_map, single_threaded_maths
from numpy.typing import NDArray

from histozoo_gd_glcm.scg import Vector, iter_scg_steps

FloatArray = NDArray[np.float32]
Block = tuple[FloatArray, FloatArray]  # inputs and targets
SAMPLES_PER_BLOCK = 2048
# The early stopping search dominates the cost and grows with the row count, so it trains on a sample of this size.
MAX_EARLY_STOPPING_ROWS = 20_000


class Network:
    """Dense layers of `widths`, whose weights are one flat vector. Without a hidden layer the network is linear."""

    def __init__(self, widths: Sequence[int]) -> None:
        self.shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(widths)]  # the last row is the bias
        self.is_linear = len(self.shapes) == 1

    def initialise_weights(self, rng: np.random.Generator) -> Vector:
        layers = [rng.normal(0, shape[0] ** -0.5, shape) for shape in self.shapes]
        if not self.is_linear:
            # This bias starts each output at 1 / class count. From 1/2, the first steps would saturate all outputs.
            layers[-1][-1] = -np.log(self.shapes[-1][1] - 1) - layers[-1][:-1].sum(axis=0) / 2
        return np.concatenate([layer.ravel() for layer in layers])

    def split_layers(self, weights: Vector) -> list[FloatArray]:
        parts = np.split(weights.astype(np.float32), np.cumsum(np.prod(self.shapes, axis=1))[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def compute_activations(self, layers: list[FloatArray], inputs: FloatArray) -> list[FloatArray]:
        activations = [inputs]
        for layer in layers:
            weighted_sums = activations[-1] @ layer[:-1] + layer[-1]
            activations.append(weighted_sums if self.is_linear else 0.5 + 0.5 * np.tanh(0.5 * weighted_sums))
        return activations

    def compute_loss_and_gradient(self, weights: Vector, blocks: Sequence[Block]) -> tuple[float, Vector]:
        """Return the mean squared error per sample over `blocks`, and its gradient with respect to `weights`."""
        layers = self.split_layers(weights)
        loss = 0.0
        gradients = [np.zeros(shape) for shape in self.shapes]
        for inputs, targets in blocks:
            activations = self.compute_activations(layers, inputs)
            delta = activations[-1] - targets
            loss += np.square(delta).sum(dtype=np.float64)
            for index in reversed(range(len(layers))):
                if not self.is_linear:
                    delta *= activations[index + 1] * (1 - activations[index + 1])
                gradients[index][:-1] += activations[index].T @ delta
                gradients[index][-1] += delta.sum(axis=0)
                if index:
                    delta = delta @ layers[index][:-1].T
        sample_count = sum(len(targets) for _, targets in blocks)
        return loss / sample_count, np.concatenate([part.ravel() for part in gradients]) * (2 / sample_count)

    def iter_training_steps(self, weights: Vector, blocks: Sequence[Block]) -> Iterator[list[FloatArray]]:
        """Yield the layers after each optimiser step, indefinitely: after convergence, repeat the last layers."""
        layers = self.split_layers(weights)
        steps = iter_scg_steps(lambda trial_weights: self.compute_loss_and_gradient(trial_weights, blocks), weights)
        for step_weights in steps:
            layers = self.split_layers(step_weights)
            yield layers
        yield from repeat(layers)


def fit_perceptron(
    data: TrainingData,
    context: FitContext,
    widths: Sequence[int],
    *,
    is_pooled: bool,
    patience: int,
    max_iterations: int,
) -> Fitted:
    """Choose the iteration count by early stopping on the inner folds, and return the fitted perceptron.

    If `is_pooled`, validate on all inner folds and refit on all of `data`. Otherwise validate on the first fold and
    keep its best weights. `widths` includes the input and output layers.
    """
    network = Network(widths)
    initial_weights = network.initialise_weights(np.random.default_rng(context.seed))
    samples_per_patch = int(np.prod(data.shape[:-1]))
    class_count = widths[-1]
    mean, deviation = data.moments()
    one_hot = np.eye(class_count, dtype=np.float32)

    def read_blocks(rows: NDArray[np.intp]) -> list[Block]:
        # Each member of a feature set is a separate sample, with its patch's label.
        return [
            (((features - mean) / deviation).reshape(-1, widths[0]), one_hot[labels].repeat(samples_per_patch, axis=0))
            for features, labels in data.batches(rows, SAMPLES_PER_BLOCK // samples_per_patch + 1)
        ]

    sampled_rows = data.sample_rows(data.rows, MAX_EARLY_STOPPING_ROWS, context.seed) if is_pooled else data.rows
    is_sampled = np.isin(data.rows, sampled_rows)
    # Each fold's rows, split into those that the search trains on and those that it only validates on.
    fold_splits = [(rows[is_sampled[rows]], rows[~is_sampled[rows]]) for _, rows in data.folds]
    sampled_folds = [read_blocks(rows) for rows, _ in fold_splits]
    full_folds = [
        sampled_blocks + read_blocks(unsampled_rows)
        for sampled_blocks, (_, unsampled_rows) in zip(sampled_folds, fold_splits, strict=True)
    ]
    blocks = [block for fold in full_folds for block in fold]
    validation_folds = full_folds if is_pooled else full_folds[:1]
    run_count = len(validation_folds)
    targets = np.concatenate([block_targets for fold in validation_folds for _, block_targets in fold])

    # One slide's score is too noisy to stop on, so the folds train in lockstep and their predictions are pooled.
    runs = []
    for held_out_fold in sampled_folds[:run_count]:
        training_blocks = [block for fold in sampled_folds if fold is not held_out_fold for block in fold]
        runs.append(network.iter_training_steps(initial_weights, training_blocks))
    validation_rows = np.concatenate([rows for split in fold_splits[:run_count] for rows in split])
    row_order = np.argsort(validation_rows)
    best_metrics = (-1.0, 0.0)
    best_step = 0
    stage_name = "Choosing the iteration count"
    with single_threaded_maths(), context.monitor.stage(stage_name, max_iterations, "step") as advance:
        for step in range(1, max_iterations + 1):
            layers_by_run = list(ordered_map(next, runs))
            outputs = np.concatenate(
                [
                    network.compute_activations(run_layers, inputs)[-1]
                    for run_layers, fold in zip(layers_by_run, validation_folds, strict=True)
                    for inputs, _ in fold
                ]
            )
            scores = outputs.reshape(-1, samples_per_patch, class_count).mean(axis=1)[row_order]
            # Accuracy ranks first: on unseen slides it still improves while overconfidence raises the squared error.
            accuracy = data.balanced_accuracy(scores) if is_pooled else 0.0
            squared_error = float(np.square(outputs - targets).mean())
            metrics = (accuracy, -squared_error)
            if metrics > best_metrics:
                best_metrics = metrics
                best_step = step
                best_scores = scores
                layers = layers_by_run[0]
            elif step - best_step >= patience:
                break
            advance(1)

    if is_pooled:
        final_run = network.iter_training_steps(initial_weights, blocks)
        with single_threaded_maths(), context.monitor.stage("Fitting", best_step, "step") as advance:
            for _ in range(best_step):
                layers = next(final_run)
                advance(1)

    def compute_scores(features: graph.Array) -> graph.Array:
        values = (features - mean) * (1 / deviation)
        for layer in layers:
            values = values @ layer[:-1] + layer[-1]
            values = values if network.is_linear else values.sigmoid()
        return values.mean(1).flatten() if samples_per_patch > 1 else values.flatten()

    return Fitted(
        graph.trace(compute_scores, data.shape),
        held_out=HeldOut(validation_rows[row_order], best_scores),
        notes={"layer_widths": list(widths), "iterations": best_step},
    )
