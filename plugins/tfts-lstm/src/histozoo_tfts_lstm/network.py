"""The LSTM: trained in torch, and exported as the ONNX LSTM operator, which OpenCV also supports."""

import numpy as np
import spox.opset.ai.onnx.v18 as op
import torch
from histozoo import FitContext, Fitted, TrainingData, UsageError, graph, neural
from torch import nn

from histozoo_tfts_lstm.feature_names import STAIN_STRENGTH_FEATURE
from histozoo_tfts_lstm.paper_training import Rows, fit_without_early_stopping
from histozoo_tfts_lstm.settings import LSTMSettings

MAX_GRADIENT_NORM = 1.0
MIN_CROP_LENGTH = 128
# torch stacks the gates as input, forget, cell, output; ONNX as input, output, forget, cell.
ONNX_GATE_ORDER = [0, 3, 1, 2]


class Network(nn.Module):
    """A bidirectional LSTM and a dense layer. It uses only the first `input_size` features of each time step."""

    def __init__(self, input_size: int, units: int, class_count: int, is_averaged: bool) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_size, units, bidirectional=True)
        self.dense = nn.Linear(2 * units, class_count)
        self.is_averaged = is_averaged

    def forward(self, sequences: torch.Tensor) -> torch.Tensor:
        outputs, (final_state, _) = self.lstm(sequences[..., : self.lstm.input_size].transpose(0, 1))
        return self.dense(outputs.mean(0) if self.is_averaged else final_state.transpose(0, 1).flatten(1))

    def build_graph(self, sequences: graph.Array) -> tuple[graph.Array, graph.Array]:
        """Return the class scores of `forward` and the embedding (the dense layer's input) as graph arrays."""
        units = self.lstm.hidden_size

        def stack_directions(name: str) -> np.ndarray:
            stacked = np.stack(
                [getattr(self.lstm, f"{name}_l0{suffix}").detach().numpy() for suffix in ("", "_reverse")]
            )
            return stacked.reshape(2, 4, units, -1)[:, ONNX_GATE_ORDER].reshape(stacked.shape)

        outputs, final_state, _ = op.lstm(
            sequences[..., : self.lstm.input_size].transpose(1, 0, 2).var,
            graph.constant(stack_directions("weight_ih")),
            graph.constant(stack_directions("weight_hh")),
            graph.constant(np.hstack([stack_directions("bias_ih"), stack_directions("bias_hh")])),
            direction="bidirectional",
            hidden_size=units,
        )
        if self.is_averaged:
            state = graph.Array(outputs).transpose(2, 0, 1, 3).mean(1).flatten()
        else:
            state = graph.Array(final_state).transpose(1, 0, 2).flatten()
        return state @ self.dense.weight.detach().numpy().T + self.dense.bias.detach().numpy(), state


def resample_for_class_modeling(rows: Rows, data: TrainingData, modeled_label: int, seed: int) -> Rows:
    """Return the `rows` of class `modeled_label`, plus equally many copies of one row of each other class."""
    # The fixed seed and fold make every training stage copy the same rows.
    rng = np.random.default_rng(seed)
    training_rows = data.folds[0].training
    other_labels = (label for label in range(len(data.class_names)) if label != modeled_label)
    example_rows = [rng.choice(training_rows[data.labels[training_rows] == label]) for label in other_labels]
    modeled_rows = rows[data.labels[rows] == modeled_label]
    return np.concatenate([modeled_rows, np.repeat(example_rows, len(modeled_rows))])


def fit_lstm(settings: LSTMSettings, data: TrainingData, context: FitContext) -> Fitted:
    """Train the LSTM on `data`, and return it as a graph that includes the input standardisation."""
    modeled_class = settings.modeled_class or (data.class_names[0] if settings.class_modeling else None)
    if modeled_class is not None and modeled_class not in data.class_names:
        raise UsageError(f"modeled_class={modeled_class} is not a class. Choose one of: {', '.join(data.class_names)}.")

    def resample_rows(rows: Rows) -> Rows:
        if modeled_class is None:
            return rows
        return resample_for_class_modeling(rows, data, data.class_names.index(modeled_class), context.seed)

    is_averaged = settings.readout == "mean"
    step_count, feature_count = data.shape
    crop_length = min(max(round(settings.window * step_count), MIN_CROP_LENGTH), step_count)
    crop_shape = (crop_length, feature_count) if is_averaged else None
    epoch_count = settings.epochs or (80 if len(data.class_names) == 2 else 180)
    # Stain augmentation alone does not stop the network from relying on stain strength, so the feature is dropped.
    # Without augmentation it is retained, since stain strength may be what defines the classes.
    is_strength_ignored = data.stains_vary and data.feature_names[-1] == STAIN_STRENGTH_FEATURE
    input_size = feature_count - 1 if is_strength_ignored else feature_count
    train_network = neural.fit_network if settings.stopping == "early" else fit_without_early_stopping
    result = train_network(
        lambda: Network(input_size, settings.units, len(data.class_names), is_averaged),
        lambda parameters: torch.optim.Adam(parameters, settings.learning_rate, weight_decay=settings.l2),
        data,
        context,
        neural.Schedule(epoch_count, settings.patience, settings.batch_size, MAX_GRADIENT_NORM, crop_shape),
        resample_rows,
    )
    network = result.network
    assert isinstance(network, Network)
    model = graph.trace(
        lambda sequences: network.build_graph((sequences - result.mean) * (1 / result.deviation)), data.shape
    )
    return Fitted(model, held_out=result.held_out, notes=result.notes)
