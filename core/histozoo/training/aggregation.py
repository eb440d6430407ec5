"""Select, fit and calibrate the aggregator, which maps a slide's tiles to its class, on inner folds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from histozoo import graph
from histozoo.contract.components import Aggregator, describe_component
from histozoo.contract.fitting import (
    FitContext,
    FloatArray,
    Fold,
    IntArray,
    TrainingSlides,
    compute_balanced_accuracy,
    compute_sample_weights,
)
from histozoo.contract.kinds import Kind
from histozoo.extraction.slide_features import SlideFeatures
from histozoo.graph.building import GraphComposer
from histozoo.model.pooling import TilePool
from histozoo.model.runner import Runner
from histozoo.training.calibration import fit_slide_calibration
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.parallel import ordered_map, single_threaded_maths

MIN_SLIDES_FOR_SELECTION = 5  # per class; with fewer slides, differences between aggregators are due to chance
EPSILON = 1e-30


@dataclass(frozen=True)
class FittedAggregator:
    """The graphs and settings of the aggregator that `AggregatorSearch` selected."""

    evidence_graph: ModelProto | None
    """Maps the extractor's features to the values that are pooled. None if those are the classifier's probabilities."""
    pooling_graph: bytes
    """Maps all tiles of a slide to its calibrated probabilities and the tile weights."""
    settings: dict[str, Any]
    losses: dict[str, float]
    """The log loss on held-out slides of each aggregator that was tried."""


def compute_slide_probabilities(
    slide_features: SlideFeatures, images: Iterable[int], evidence: ModelProto, pooling: bytes | None, class_count: int
) -> NDArray[np.float64]:
    """Pool all tiles of each slide in `images`. The input of `evidence` is the extractor's features."""
    runner = Runner(evidence.SerializeToString())
    pooling_runner = Runner(pooling) if pooling else None

    def pool_slide(image: int) -> NDArray[np.float64]:
        values = np.concatenate([runner.run_batched(block)[0] for block in slide_features.read(image)])
        areas = slide_features.slides.get_areas(image)
        return TilePool(pooling_runner, class_count).add_tiles(values, areas).compute_probabilities()

    return np.array(list(ordered_map(pool_slide, images)))


@dataclass
class AggregatorSearch:
    """Selects an aggregator from the slides of `rows` only. Each slide is scored by fits that exclude its patient."""

    slide_features: SlideFeatures
    rows: IntArray
    folds: Sequence[Fold]
    """The inner folds, as indices into `rows`."""
    held_out_probabilities: NDArray[np.floating]
    """The classifier's out-of-fold probabilities for every patch of the dataset, or NaN where there are none."""
    refit: Callable[[IntArray], ModelProto]
    """Fits the classifier on the given rows, and returns its graph from the extractor's features to probabilities."""
    context: FitContext
    _graphs: dict[str, ModelProto] = field(default_factory=dict)

    def select_best(self, candidates: Sequence[Aggregator]) -> FittedAggregator:
        """Fit the best of `candidates`, which are ordered from the simplest.

        A later candidate must reduce the log loss by more than the standard error of that reduction across patients.
        """
        patches = self.slide_features.features.patches
        first_rows = np.searchsorted(patches.images, np.concatenate([images for _, images in self._scored_folds]))
        labels = patches.labels[first_rows]
        group_ids = patches.group_ids[first_rows]
        weights = compute_sample_weights(labels, group_ids)
        trials = []
        if np.bincount(labels, minlength=len(patches.class_names)).min() < MIN_SLIDES_FOR_SELECTION:
            candidates = candidates[:1]
        stage = self.context.monitor.stage("Trying aggregators", len(candidates) * len(self._scored_folds), "fold")
        with single_threaded_maths(), stage as advance:
            for candidate in candidates:
                scores = []
                for training_rows, images in self._scored_folds:
                    scores.append(self._predict_held_out_slides(candidate, training_rows, images))
                    advance(1)
                trials.append(
                    _AggregatorTrial.from_scores(candidate, np.log(np.concatenate(scores) + EPSILON), labels, weights)
                )
                if trials[-1].accuracy == 1:
                    break
            best = trials[0]
            for trial in trials[1:]:
                if _is_significant_gain(best.losses - trial.losses, weights, group_ids):
                    best = trial
            return FittedAggregator(
                self._fit_evidence_graph(best.aggregator, self.rows),
                best.build_calibrated_graph().SerializeToString(),
                describe_component(best.aggregator),
                {trial.aggregator.name: round(float(np.average(trial.losses, weights=weights)), 4) for trial in trials},
            )

    @cached_property
    def _scored_folds(self) -> list[tuple[IntArray, list[int]]]:
        """Each fold's training rows and test slides. A neural network has out-of-fold scores for only some folds."""
        patch_images = self.slide_features.features.patches.images
        is_scored = ~np.isnan(self.held_out_probabilities[:, 0])
        scored_folds = []
        for fold in self.folds:
            test_rows = self.rows[fold.validation]
            if is_scored[test_rows].all():
                scored_folds.append((self.rows[fold.training], np.unique(patch_images[test_rows]).tolist()))
        return scored_folds

    def _get_pooling_graph(self, aggregator: Aggregator) -> ModelProto:
        if aggregator.name not in self._graphs:
            self._graphs[aggregator.name] = aggregator.graph(self.held_out_probabilities.shape[1])
        return self._graphs[aggregator.name]

    def _predict_held_out_slides(
        self, aggregator: Aggregator, training_rows: IntArray, images: list[int]
    ) -> np.ndarray:
        slide_features = self.slide_features
        class_count = self.held_out_probabilities.shape[1]
        pooling = self._get_pooling_graph(aggregator).SerializeToString()
        evidence = self._fit_evidence_graph(aggregator, training_rows)
        if evidence or (aggregator.needs_every_tile and slide_features.unsampled_tile_counts[images].any()):
            return compute_slide_probabilities(
                slide_features, images, evidence or self.refit(training_rows), pooling, class_count
            )
        runner = Runner(pooling)
        patch_images = slide_features.features.patches.images
        probabilities = []
        for image in images:
            start, stop = np.searchsorted(patch_images, [image, image + 1])
            areas = slide_features.slides.get_areas(image)[: stop - start]
            pool = TilePool(runner, class_count).add_tiles(self.held_out_probabilities[start:stop], areas)
            probabilities.append(pool.compute_probabilities())
        return np.array(probabilities)

    def _fit_evidence_graph(self, aggregator: Aggregator, rows: IntArray) -> ModelProto | None:
        features = self.slide_features.features
        class_count = self.held_out_probabilities.shape[1]
        evidence = None
        if features.kind is not Kind.IMAGE:
            evidence = aggregator.fit(self._build_training_slides(rows), self.context)
        actual_shape = graph.feature_shape(evidence) if evidence else (class_count,)
        expected_size = self._get_pooling_graph(aggregator).graph.input[0].type.tensor_type.shape.dim[1].dim_value
        if actual_shape != (expected_size,):
            if features.kind is Kind.IMAGE:
                raise UsageError(
                    f"The aggregator {aggregator.name} learns from features, but the extractor "
                    f"{features.extractor.name} outputs images. Choose another method or aggregator."
                )
            raise HistozooError(
                f"The aggregator {aggregator.name} pools {expected_size} numbers for each tile, but its input has the "
                f"shape {actual_shape}. Report this to the plugin's author."
            )
        if evidence is None or features.kind is Kind.VECTOR:
            return evidence
        return graph.chain(graph.trace(lambda members: members.mean(1).flatten(), features.shape), evidence)

    def _build_training_slides(self, rows: IntArray) -> TrainingSlides:
        features = self.slide_features.features
        patches = features.patches
        images, first_indices, row_counts = np.unique(patches.images[rows], return_index=True, return_counts=True)
        # A bootstrap draws some slides more than once.
        drawn_slides = np.repeat(np.arange(len(images)), row_counts // np.bincount(patches.images)[images])
        labels = patches.labels[rows[first_indices]]
        group_ids = patches.group_ids[rows[first_indices]]

        def read_slide(slide: int) -> Iterable[FloatArray]:
            self.context.monitor.check("Fitting an aggregator")
            blocks = self.slide_features.read(int(images[slide]))
            return blocks if features.kind is Kind.VECTOR else (block.mean(axis=1) for block in blocks)

        tile_counts = np.array([len(self.slide_features.slides.get_areas(image)) for image in images.tolist()])
        weights = np.bincount(drawn_slides, compute_sample_weights(labels[drawn_slides], group_ids[drawn_slides]))
        return TrainingSlides(
            patches.class_names, features.shape[-1], labels, tile_counts, weights / weights.mean(), read_slide
        )


@dataclass(frozen=True)
class _AggregatorTrial:
    """An aggregator's calibration and performance on held-out slides."""

    aggregator: Aggregator
    slope: float
    offsets: np.ndarray
    losses: np.ndarray
    accuracy: float

    @classmethod
    def from_scores(
        cls, aggregator: Aggregator, scores: np.ndarray, labels: IntArray, weights: np.ndarray
    ) -> _AggregatorTrial:
        slope, offsets, losses = fit_slide_calibration(scores, labels, weights)
        accuracy = compute_balanced_accuracy(labels, (scores * slope + offsets).argmax(axis=1))
        return cls(aggregator, slope, offsets, losses, accuracy)

    def build_calibrated_graph(self) -> ModelProto:
        def calibrate_scores(scores: graph.Array) -> graph.Array:
            return ((scores / scores.sum(1) + EPSILON).log() * self.slope + self.offsets).softmax()

        builder = GraphComposer()
        pooling = self.aggregator.graph(len(self.offsets))
        scores, weights = builder.add_graph(
            pooling, builder.add_input("evidence", pooling), builder.add_input("areas", pooling, 1)
        )
        (probabilities,) = builder.add_graph(graph.trace(calibrate_scores, self.offsets.shape), scores)
        model = builder.build_model({"probabilities": probabilities, "weights": weights})
        model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
        return model


def _is_significant_gain(gains: np.ndarray, weights: np.ndarray, group_ids: IntArray) -> bool:
    """Return whether the weighted mean of `gains` exceeds its standard error.

    The standard error is clustered by `group_ids`, since the errors on one patient's slides are correlated.
    """
    mean_gain = np.average(gains, weights=weights)
    patients, patient_indices = np.unique(group_ids, return_inverse=True)
    deviations = np.bincount(patient_indices, weights * (gains - mean_gain)) / weights.sum()
    variance = np.square(deviations).sum() * len(patients) / max(len(patients) - 1, 1)
    return bool(mean_gain > np.sqrt(variance))
