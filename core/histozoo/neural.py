"""The torch training loop for neural network classifiers. torch is imported on first use."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import JsonValue

from histozoo.contract.fitting import FitContext, FloatArray, HeldOut, IntArray, TrainingData, compute_balanced_accuracy
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import write_atomically
from histozoo.utils.threads import limit_threads

if TYPE_CHECKING:
    import torch

ANNEALING_FRACTION = 0.25


@dataclass(frozen=True)
class Schedule:
    """Up to 75% of `epochs` run at the full learning rate with early stopping, and the last 25% anneal it to zero."""

    epochs: int
    patience: int
    batch_size: int
    gradient_limit: float
    window: tuple[int, ...] | None = None
    """The shape of random crops of the features to train on. Validation uses the uncropped features."""

    @property
    def annealing_epoch_count(self) -> int:
        return max(int(self.epochs * ANNEALING_FRACTION), 1)

    @property
    def search_epoch_count(self) -> int:
        return max(self.epochs - self.annealing_epoch_count, 1)


@dataclass(frozen=True)
class TrainedNetwork:
    network: torch.nn.Module
    """On the CPU, in evaluation mode. It takes standardised features: `(features - mean) / deviation`."""
    mean: FloatArray
    deviation: FloatArray
    held_out: HeldOut
    notes: dict[str, JsonValue]


def fit_network(
    build: Callable[[], torch.nn.Module],
    optimise: Callable[[Iterator[torch.nn.Parameter]], torch.optim.Optimizer],
    data: TrainingData,
    context: FitContext,
    schedule: Schedule,
    resample: Callable[[IntArray], IntArray] = lambda rows: rows,
) -> TrainedNetwork:
    """Train a network from features to logits with class-balanced cross-entropy, on a GPU if one is available.

    The first inner fold is held out for early stopping on its balanced accuracy. Training then continues from the
    best weights on all the data, while the learning rate decays to zero. Batches are streamed, image features are
    augmented, and an interrupted fit resumes from its last epoch. `resample` applies only to training rows, never to
    validation rows. The network may return a tuple of its logits and an embedding.

    Parameters
    ----------
    build : callable
        Returns the untrained network. Its weight initialisation is seeded with `context.seed`.
    optimise : callable
        Returns the optimiser for the network's parameters. Its learning rate is the peak learning rate.
    data : TrainingData
        The `data` argument of the classifier's `fit`.
    context : FitContext
        The `context` argument of the classifier's `fit`.
    schedule : Schedule
        The number of epochs, the early-stopping patience, the batch size and the gradient clipping norm.
    resample : callable
        Maps the available training rows to the rows to train on. By default all are used.

    Returns
    -------
    TrainedNetwork
        The `network`, the `mean` and `deviation` that standardise its input, `held_out` scores, and `notes`.

    Examples
    --------
    >>> from histozoo import neural
    >>> import torch
    >>> def train(data, context):
    ...     schedule = neural.Schedule(epochs=20, patience=5, batch_size=64, gradient_limit=1.0)
    ...     sizes = data.shape[0], len(data.class_names)
    ...     return neural.fit_network(lambda: torch.nn.Linear(*sizes), torch.optim.Adam, data, context, schedule)
    """
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(context.seed)
        network = build().to(choose_device())
    loop = _TrainingLoop(network, optimise(network.parameters()), data, context, schedule)
    training_rows, validation_rows = data.folds[0]
    with _flush_denormals(), limit_threads():
        loop.train_with_early_stopping(resample(training_rows), validation_rows)
        loop.train_with_annealing(resample(data.rows))
    progress = loop.progress
    notes: dict[str, JsonValue] = {
        "device": loop.device.type,
        "searched_epochs": progress["searched"],
        "best_epoch": progress["best_epoch"],
        "finishing_epochs": progress["finished"],
    }
    held_out = HeldOut(validation_rows, progress["best_scores"].numpy())
    return TrainedNetwork(network.cpu().eval(), loop.mean, loop.deviation, held_out, notes)


class _TrainingLoop:
    def __init__(
        self,
        network: torch.nn.Module,
        optimiser: torch.optim.Optimizer,
        data: TrainingData,
        context: FitContext,
        schedule: Schedule,
    ) -> None:
        import torch

        self.network = network
        self.optimiser = optimiser
        self.data = data
        self.context = context
        self.schedule = schedule
        self.device = next(network.parameters()).device
        self.peak_learning_rate = optimiser.param_groups[0]["lr"]
        self.mean, self.deviation = data.moments()
        # These keys are stored in checkpoints. "searched" and "finished" count the epochs of the two phases.
        self.progress: dict[str, Any] = {
            "searched": 0,
            "finished": 0,
            "best_epoch": 0,
            "best_merit": (-1.0, 0.0),
        }
        if context.checkpoint and context.checkpoint.exists():
            state = torch.load(context.checkpoint, map_location="cpu", weights_only=True)
            network.load_state_dict(state["network"])
            optimiser.load_state_dict(state["optimiser"])
            self.progress = state["progress"]

    def train_with_early_stopping(self, training_rows: IntArray, validation_rows: IntArray) -> None:
        import torch

        progress = self.progress
        schedule = self.schedule
        labels = self.data.labels[validation_rows]
        with self.context.monitor.stage("Training", schedule.search_epoch_count, "epoch") as advance:
            advance(progress["searched"])
            while progress["searched"] < min(schedule.search_epoch_count, progress["best_epoch"] + schedule.patience):
                # The first epoch warms the learning rate up from zero, which keeps the first steps from diverging.
                start_factor = 1.0 if progress["searched"] else 0.0
                self._train_epoch(training_rows, start_factor, 1)
                progress["searched"] += 1
                self.network.eval()
                with torch.no_grad():
                    batches = self.data.batches(validation_rows, schedule.batch_size)
                    scores = torch.cat([self._compute_logits(features).cpu() for features, _ in batches])
                loss = torch.nn.functional.cross_entropy(scores, torch.from_numpy(labels)).item()
                validation_score = (compute_balanced_accuracy(labels, scores.numpy().argmax(1)), -loss)
                if validation_score > progress["best_merit"]:
                    weights = copy.deepcopy(self.network.state_dict())
                    progress.update(
                        best_merit=validation_score, best_epoch=progress["searched"], best_scores=scores, best=weights
                    )
                self._save_checkpoint()
                advance(1)

    def train_with_annealing(self, rows: IntArray) -> None:
        progress = self.progress
        epoch_count = self.schedule.annealing_epoch_count
        if not progress["finished"]:
            self.network.load_state_dict(progress["best"])
        with self.context.monitor.stage("Training on all the data", epoch_count, "epoch") as advance:
            advance(progress["finished"])
            for epoch in range(progress["finished"], epoch_count):
                self._train_epoch(rows, 1 - epoch / epoch_count, 1 - (epoch + 1) / epoch_count)
                progress["finished"] += 1
                self._save_checkpoint()
                advance(1)

    def _train_epoch(self, rows: IntArray, start_factor: float, end_factor: float) -> None:
        """Train one epoch on `rows`, scaling the learning rate linearly from `start_factor` to `end_factor`."""
        import torch

        # A separate generator for each epoch makes a resumed fit identical to an uninterrupted one.
        rng = np.random.default_rng([self.context.seed, self.progress["searched"], self.progress["finished"]])
        class_counts = np.bincount(self.data.labels[rows])
        class_weights = torch.tensor(class_counts.mean() / class_counts, dtype=torch.float32, device=self.device)
        step_count = math.ceil(len(rows) / self.schedule.batch_size)
        self.network.train()
        with self.context.monitor.stage("Epoch", step_count, "batch") as advance:
            for step, batch_rows in enumerate(np.array_split(rng.permutation(rows), step_count)):
                factor = start_factor + (end_factor - start_factor) * (step + 0.5) / step_count
                for group in self.optimiser.param_groups:
                    group["lr"] = self.peak_learning_rate * factor
                targets = torch.from_numpy(self.data.labels[batch_rows]).to(self.device)
                features = self.data.read(batch_rows, rng)
                scores = self._compute_logits(_crop_randomly(features, self.schedule.window or self.data.shape, rng))
                loss = torch.nn.functional.cross_entropy(scores, targets, class_weights)
                if not loss.isfinite():
                    raise HistozooError("Training diverged: the loss is not finite. Set a lower learning_rate.")
                self.optimiser.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.schedule.gradient_limit)
                self.optimiser.step()
                advance(1)

    def _compute_logits(self, features: FloatArray) -> torch.Tensor:
        import torch

        inputs = torch.from_numpy((features - self.mean) / self.deviation).to(self.device)
        outputs = self.network(inputs.contiguous(memory_format=torch.channels_last) if inputs.ndim == 4 else inputs)
        return outputs[0] if isinstance(outputs, tuple) else outputs

    def _save_checkpoint(self) -> None:
        import torch

        if self.context.checkpoint:
            state = {"network": self.network.state_dict(), "optimiser": self.optimiser.state_dict()}
            with write_atomically(self.context.checkpoint) as temporary_path, temporary_path.open("wb") as file:
                torch.save({**state, "progress": self.progress}, file)


def choose_device() -> str:
    """Choose the device on which torch trains. An empty `CUDA_VISIBLE_DEVICES` selects the CPU.

    Returns
    -------
    str
        "cuda" if torch finds a GPU, or else "cpu".

    Examples
    --------
    >>> from histozoo import neural
    >>> neural.choose_device() in ("cpu", "cuda")
    True
    """
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _crop_randomly(features: FloatArray, crop_shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
    starts = rng.integers(np.subtract(features.shape[1:], crop_shape) + 1, size=(len(features), len(crop_shape)))
    return np.stack(
        [
            image[tuple(map(slice, start, start + crop_shape, strict=True))]
            for image, start in zip(features, starts, strict=True)
        ]
    )


@contextmanager
def _flush_denormals() -> Iterator[None]:
    """Flush denormal floats to zero. Vanishing gradients produce them, and many CPUs process them very slowly."""
    import torch

    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
