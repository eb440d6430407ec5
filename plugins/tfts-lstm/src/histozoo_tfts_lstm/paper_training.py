"""The paper's training loop. Core's loop always restores the best weights and decays the learning rate."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from histozoo import FitContext, HeldOut, HistozooError, TrainingData, limit_threads, neural
from numpy.typing import NDArray
from torch import nn

Rows = NDArray[np.intp]


def fit_without_early_stopping(
    build: Callable[[], nn.Module],
    optimise: Callable[[Iterator[nn.Parameter]], torch.optim.Optimizer],
    data: TrainingData,
    context: FitContext,
    schedule: neural.Schedule,
    resample: Callable[[Rows], Rows],
) -> neural.TrainedNetwork:
    """Train on the CPU at a constant learning rate, and return the network with its last weights.

    The parameters are those of `neural.fit_network`. The first inner fold is held out only for calibration.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(context.seed)
        network = build()
    optimiser = optimise(network.parameters())
    rng = np.random.default_rng(context.seed)
    mean, deviation = data.moments()
    training_rows, validation_rows = data.folds[0]
    training_rows = resample(training_rows)
    batch_size = schedule.batch_size

    def split_batches(rows: Rows) -> list[Rows]:
        return np.split(rows, range(batch_size, len(rows), batch_size))

    def compute_scores(rows: Rows) -> torch.Tensor:
        # With class modeling, most rows are duplicates.
        unique_rows, inverse_indices = np.unique(rows, return_inverse=True)
        inputs = (data.read(unique_rows, None) - mean) / deviation
        return network(torch.from_numpy(inputs))[inverse_indices]

    torch.set_flush_denormal(True)  # vanishing gradients become denormal numbers, which are very slow on many CPUs
    try:
        with limit_threads(), context.monitor.stage("Training", schedule.epochs, "epoch") as advance:
            for _ in range(schedule.epochs):
                for batch in split_batches(rng.permutation(training_rows)):
                    loss = nn.functional.cross_entropy(compute_scores(batch), torch.from_numpy(data.labels[batch]))
                    if not loss.isfinite():
                        raise HistozooError("Training diverged: the loss is not finite. Set a lower learning_rate.")
                    optimiser.zero_grad()
                    loss.backward()
                    nn.utils.clip_grad_norm_(network.parameters(), schedule.gradient_limit)
                    optimiser.step()
                advance(1)
    finally:
        torch.set_flush_denormal(False)
    with torch.no_grad():
        scores = torch.cat([compute_scores(batch) for batch in split_batches(validation_rows)])
        held_out = HeldOut(validation_rows, scores.numpy())
    return neural.TrainedNetwork(network.eval(), mean, deviation, held_out, {"epochs": schedule.epochs})
