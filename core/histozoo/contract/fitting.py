"""The inputs and outputs of each component's `fit`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from histozoo.contract.kinds import Kind
from histozoo.utils.parallel import ordered_map, single_threaded_maths
from histozoo.utils.progress import Monitor

if TYPE_CHECKING:
    from onnx import ModelProto

IntArray = NDArray[np.intp]
FloatArray = NDArray[np.float32]

MIN_SAMPLED_ROWS_PER_CLASS = 20
INTRAGROUP_CORRELATION = 0.2


def compute_balanced_accuracy(labels: IntArray, predicted_labels: IntArray) -> float:
    """Compute the mean recall over the classes that occur in `labels`."""
    counts = np.bincount(labels)
    return float((np.bincount(labels, predicted_labels == labels)[counts > 0] / counts[counts > 0]).mean())


def compute_sample_weights(labels: IntArray, groups: IntArray | None) -> NDArray[np.float64]:
    """Compute sample weights with mean 1 that give every class the same total weight.

    Within a class, the n members of a group are correlated, so together they weigh n / (1 + (n - 1) * correlation),
    which is Kish's effective sample size.
    """
    strata = np.zeros_like(labels) if groups is None else groups * (labels.max() + 1) + labels
    weights = 1 / (1 + (np.bincount(strata)[strata] - 1) * INTRAGROUP_CORRELATION)
    weights /= np.bincount(labels, weights)[labels]
    return weights / weights.mean()


class Fold(NamedTuple):
    """The row indices of one cross-validation fold. The training rows contain every class."""

    training: IntArray
    validation: IntArray


@dataclass(frozen=True)
class TrainingData:
    """A lazy, re-iterable source of features and labels."""

    kind: Kind
    shape: tuple[int, ...]
    """The shape of one patch's features."""
    feature_names: Sequence[str]
    class_names: Sequence[str]
    labels: IntArray
    folds: Sequence[Fold]
    """Inner cross-validation folds, for tuning and early stopping. Each row is in exactly one validation set."""
    read: Callable[[IntArray, np.random.Generator | None], FloatArray]
    """Returns the features of the given rows. With a random generator, image features come from randomly rotated,
    flipped and stain-augmented patches. For other kinds, augmented copies are extra rows in their originals' folds."""
    groups: IntArray | None = None
    """The patient or slide index of each row, or None if it is unknown."""
    stains_vary: bool = False
    """True if patches are stain-augmented, in which case stain intensity does not discriminate between classes."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def rows(self) -> IntArray:
        return np.arange(len(self))

    @property
    def fold_indices(self) -> IntArray:
        """For each row, the index of the inner fold whose validation set contains it."""
        indices = np.empty(len(self), np.intp)
        for index, fold in enumerate(self.folds):
            indices[fold.validation] = index
        return indices

    def sample_rows(self, rows: IntArray, count: int, seed: int) -> IntArray:
        """Draw a stratified sample of about `count` of `rows` that contains every class, or all if there are fewer."""
        rng = np.random.default_rng(seed)
        rows_by_class = [rng.permutation(rows[self.labels[rows] == label]) for label in range(len(self.class_names))]
        samples = []
        for class_rows in rows_by_class:
            sample_size = max(len(class_rows) * count // len(rows), MIN_SAMPLED_ROWS_PER_CLASS)
            samples.append(class_rows[:sample_size])
        return np.sort(np.concatenate(samples))

    def weights(self, rows: IntArray) -> NDArray[np.float64]:
        """Return sample weights with mean 1 that balance the classes, and approximately the groups within each."""
        return compute_sample_weights(self.labels[rows], None if self.groups is None else self.groups[rows])

    def arrays(self) -> tuple[FloatArray, IntArray]:
        """Load all features and labels into memory."""
        return self.read(self.rows, None), self.labels

    def batches(
        self, rows: IntArray, size: int, augment: np.random.Generator | None = None
    ) -> Iterator[tuple[FloatArray, IntArray]]:
        """Yield the features and labels of `rows` in order, in batches of `size`."""
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            yield self.read(batch, augment), self.labels[batch]

    def through(self, graph: ModelProto) -> Self:
        """Return the data transformed by `graph`, which must keep the feature shape. Add `graph` to the model too."""
        from histozoo.model.runner import Runner

        runner = Runner(graph.SerializeToString())
        return replace(self, read=lambda rows, augment: runner.run_batched(self.read(rows, augment))[0])

    def out_of_fold(self, validate: Callable[[Fold], np.ndarray], context: FitContext, stage: str) -> np.ndarray:
        """Run `validate` on each inner fold in threads, and return its results in row order.

        `validate` must return one entry for each validation row of its fold.
        """
        results = []
        with single_threaded_maths(), context.monitor.stage(stage, len(self.folds), "fold") as advance:
            for result in ordered_map(validate, self.folds):
                results.append(result)
                advance(1)
        validation_rows = np.concatenate([fold.validation for fold in self.folds])
        return np.concatenate(results)[np.argsort(validation_rows)]

    def balanced_accuracy(self, scores: NDArray[np.floating]) -> float:
        """Compute the mean recall over classes from out-of-fold `scores` of shape `[rows, classes]`."""
        return compute_balanced_accuracy(self.labels, scores.argmax(axis=1))

    def held_out(self, scores: NDArray[np.floating]) -> HeldOut:
        """Wrap the out-of-fold `scores` of all rows for `Fitted.held_out`."""
        return HeldOut(self.rows, scores)

    def moments(self, rows: IntArray | None = None) -> tuple[FloatArray, FloatArray]:
        """Compute the mean and standard deviation of each named feature, shaped to broadcast over a batch.

        A constant feature gets a standard deviation of 1, so that dividing by it is always safe.
        """
        feature_axis = 1 if self.kind is Kind.IMAGE else len(self.shape)
        reduced_axes = tuple(axis for axis in range(len(self.shape) + 1) if axis != feature_axis)
        value_count = 0
        sums = np.zeros(1)
        squared_sums = np.zeros(1)
        for features, _ in self.batches(self.rows if rows is None else rows, 64):
            values = features.astype(np.float64)
            value_count += values.size // len(self.feature_names)
            sums = sums + values.sum(reduced_axes, keepdims=True)
            squared_sums = squared_sums + np.square(values).sum(reduced_axes, keepdims=True)
        mean = sums / value_count
        deviation = np.sqrt(np.maximum(squared_sums / value_count - mean**2, 0))
        deviation[deviation <= 1e-6 * np.maximum(np.abs(mean), 1)] = 1
        return mean.astype(np.float32), deviation.astype(np.float32)


@dataclass(frozen=True)
class MarkedImage:
    """An annotated training image for a cell detector: up to about 1,000 px wide, at the detector's scale."""

    pixels: NDArray[np.uint8]
    centres: NDArray[np.float64]
    """The x and y of each annotated cell. The centre of the top left pixel is at 0.5."""
    outlines: NDArray[np.int32]
    """A label image of the cells that are annotated with a contour. Cells annotated with a point are not in it."""
    complete: NDArray[np.bool_]
    """A mask of the fully annotated area. Outside it, there may be cells without an annotation."""
    source_id: int | None = None
    """Equal for the blocks of one source image, which must be held out together. None means a source of its own."""

    def __iter__(self) -> Iterator[np.ndarray]:
        """Unpack to the four arrays."""
        return iter((self.pixels, self.centres, self.outlines, self.complete))


@dataclass(frozen=True)
class TrainingSlides:
    """The training data of an aggregator. Each array has one row per slide."""

    class_names: Sequence[str]
    size: int
    """The number of features per tile. Set and sequence features are averaged over their members."""
    labels: IntArray
    counts: IntArray
    """The number of tiles in each slide."""
    weights: NDArray[np.float64]
    """Sample weights with mean 1 that balance the classes, and approximately the patients within each."""
    read: Callable[[int], Iterable[FloatArray]]
    """Yields the features of one slide's tiles in blocks of `[tiles, size]`, since they may not all fit in memory."""

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class FitContext:
    """The inputs of a fit other than its data."""

    seed: int = 0
    monitor: Monitor = field(default_factory=Monitor)
    """Report progress through `monitor.stage`, which is also where cancellation takes effect."""
    checkpoint: Path | None = None
    """A checkpoint file specific to this fit. It exists if the fit was interrupted; core deletes it at the end."""


class HeldOut(NamedTuple):
    """The class scores of `rows`, from a fit that was not trained on them."""

    rows: IntArray
    scores: NDArray[np.floating]


@dataclass(frozen=True)
class Fitted:
    """A trained classifier."""

    graph: ModelProto
    """Maps features to `[N, classes]` scores on any scale, higher for more probable classes; core calibrates them
    into probabilities. An optional second output, `[N, size]`, is the embedding from which core computes
    out-of-distribution scores; without it, core uses the features."""
    used_features: Sequence[int] | None = None
    """The indices of the feature columns that `graph` takes, in its order. The saved model computes only these."""
    held_out: HeldOut | None = None
    """Held-out scores from tuning. Without them, core refits on the inner folds for calibration."""
    notes: Mapping[str, JsonValue] = field(default_factory=dict)
    """The hyperparameters that tuning selected, for the model card."""
