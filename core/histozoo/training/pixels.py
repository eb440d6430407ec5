"""Fitting a pixel classifier on the feature vectors of labelled positions."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from onnx import ModelProto

from histozoo import graph
from histozoo.contract.components import FeatureExtractor
from histozoo.contract.fitting import Fitted, FloatArray, Fold, IntArray, TrainingData
from histozoo.datasets.folds import Split
from histozoo.datasets.patches import Patches
from histozoo.graph.building import GraphComposer
from histozoo.graph.pixel_heads import build_interpolation_graph, build_linear_head, build_vector_head
from histozoo.model.card import INPUT_NAME, OUTPUT_NAMES, Scores, format_features_name
from histozoo.model.runner import Runner
from histozoo.tasks.pixel.features import PixelFeatures
from histozoo.tasks.pixel.positions import PixelPatches
from histozoo.training.augmentation import StainAugmenter
from histozoo.training.calibration import fit_area_offsets, fit_temperature
from histozoo.training.trained import build_column_selector
from histozoo.training.trainer import Trainer
from histozoo.utils.progress import Monitor

MAX_PROBED_ROW_COUNT = 512
PROBE_STEP_IN_DEVIATIONS = 100  # a long step reduces rounding errors, and exposes any nonlinearity
MAX_LOGIT_ERROR = 1e-3


@dataclass(frozen=True)
class TrainedPixelModel:
    features: PixelFeatures
    fitted: Fitted
    temperature: float
    offsets: np.ndarray
    """The term that is added to each class's logit, which restores the class priors."""
    inner_split: Split

    @cached_property
    def _logit_graph(self) -> ModelProto:
        """The graph from all features of a position to its calibrated logits."""
        used_features = self.fitted.used_features
        selectors = [] if used_features is None else [build_column_selector(self.features, used_features)]
        calibration = graph.trace(lambda scores: scores * (1 / self.temperature) + self.offsets, self.offsets.shape)
        return graph.chain(*selectors, self.fitted.graph, calibration)

    @cached_property
    def _logit_runner(self) -> Runner:
        return Runner(self._logit_graph.SerializeToString())

    def predict_labels(self, rows: IntArray) -> IntArray:
        return self._logit_runner.run_batched(self.features.read(rows))[0].argmax(axis=1)

    def compute_logits(self, vectors: FloatArray) -> FloatArray:
        return self._logit_runner.run_single_batch(vectors)[0]

    def build_head(self) -> ModelProto:
        """Build the graph from the result of `PixelFeatures.compute_maps` to `[N, classes, H, W]` probabilities."""
        row_count = len(self.features.patches.labels)
        vectors = self.features.read(np.arange(0, row_count, row_count // MAX_PROBED_ROW_COUNT + 1))
        map_shapes = self.features.map_shapes
        coefficients = _find_linear_coefficients(self._logit_runner, vectors)
        head = (
            build_linear_head(*coefficients, map_shapes)
            if coefficients
            else build_vector_head(self._logit_graph, map_shapes)
        )
        factor = self.features.upsampling_factor
        if factor == 1:
            return head
        composer = GraphComposer()
        maps = [composer.add_input(f"map{index}", head, index) for index in range(len(map_shapes))]
        interpolation = build_interpolation_graph((len(self.offsets), *map_shapes[0][1:]), factor)
        return composer.build_model(
            {OUTPUT_NAMES[0]: composer.add_graph(interpolation, *composer.add_graph(head, *maps))[0]}
        )

    def build_graph(self) -> ModelProto:
        """Build the complete model graph, whose input is windows."""
        composer = GraphComposer()
        maps = composer.add_graph(self.features.graph, composer.add_input(INPUT_NAME, self.features.graph))
        aliases = [composer.add_alias(name, format_features_name(index)) for index, name in enumerate(maps)]
        return composer.build_model({OUTPUT_NAMES[0]: composer.add_graph(self.build_head(), *aliases)[0]})


@dataclass
class WindowAugmenter(StainAugmenter):
    """Restains whole windows, so every position has an augmented copy."""

    features: PixelFeatures

    @cached_property
    def _copy_indices(self) -> IntArray:
        return np.arange(len(self.features.patches.labels))

    @cached_property
    def _augmented_features(self) -> PixelFeatures:
        return self.features.compute_restained(self.monitor)


@dataclass
class PixelTrainer(Trainer):
    features: PixelFeatures

    @staticmethod
    def compute_features(extractor: FeatureExtractor, patches: Patches, monitor: Monitor) -> PixelFeatures:
        assert isinstance(patches, PixelPatches)
        return PixelFeatures(extractor, patches, monitor)

    @cached_property
    def _augmenter(self) -> StainAugmenter:
        return WindowAugmenter(self.features, self.features, self.monitor)

    def build_training_data(self, rows: IntArray) -> tuple[TrainingData, Split]:
        data, inner_split = super().build_training_data(rows)
        # Balancing the groups would give a sliver of a class in one image the weight of a whole field in another.
        return replace(data, groups=None) if self.features.patches.is_fully_labelled else data, inner_split

    def train_pixel_model(self, rows: IntArray) -> TrainedPixelModel:
        """Fit the classifier and its calibration on `rows`.

        Classifiers balance the classes, which would enlarge the rare ones. In fully labelled images the labelled areas
        are the class priors, so the calibration restores them. The areas of scribbles are arbitrary.
        """
        patches = self.features.patches
        data, inner_split = self.build_training_data(rows)
        fitted = self.fit(rows, data)
        # The inner fits need not repeat the trial of stain augmentation, which takes as long as a fit.
        inner_trainer = copy.copy(self)
        inner_trainer.stain_augmentation = "always" if fitted.notes["stain_augmentation"] else "never"
        held_out = fitted.held_out or inner_trainer.cross_validate(rows, data.folds)
        labels = data.labels[held_out.rows]
        temperature = fit_temperature(held_out.scores, labels)
        offsets = np.zeros(len(data.class_names))
        if patches.is_fully_labelled:
            offsets = fit_area_offsets(held_out.scores / temperature, labels, patches.row_areas[rows][held_out.rows])
        return TrainedPixelModel(self.features, fitted, temperature, offsets, inner_split)

    def score_folds(self, folds: list[Fold]) -> Scores:
        """Estimate the scores over all labelled pixels from the sampled positions, each weighted by its area."""
        patches = self.features.patches
        confusion = np.zeros((len(patches.class_names),) * 2)
        with self.monitor.stage("Cross-validating", len(folds), "fold") as advance:
            for training_rows, rows in folds:
                predicted = self.train_pixel_model(training_rows).predict_labels(rows)
                np.add.at(confusion, (patches.labels[rows], predicted), patches.row_areas[rows])
                advance(1)
        dice = 2 * confusion.diagonal() / (confusion.sum(axis=0) + confusion.sum(axis=1))
        return Scores(
            protocol=f"{len(folds)}-fold cross-validation on unseen groups, on a sample of the labelled pixels",
            accuracy=round(confusion.trace() / confusion.sum(), 4),
            balanced_accuracy=round((confusion.diagonal() / confusion.sum(axis=1)).mean(), 4),
            dice=dict(zip(patches.class_names, dice.round(4).tolist(), strict=True)),
        )


def _find_linear_coefficients(runner: Runner, vectors: FloatArray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the weights and the bias that reproduce the logits of `vectors`, or None if `runner` is not linear."""
    centre = vectors.mean(axis=0, keepdims=True)
    deviations = vectors.std(axis=0)
    steps = PROBE_STEP_IN_DEVIATIONS * np.where(deviations > 1e-6, deviations, 1)
    centre_logits, stepped_logits, expected = (
        runner.run_batched(inputs)[0].astype(np.float64) for inputs in (centre, centre + np.diag(steps), vectors)
    )
    weights = (stepped_logits - centre_logits) / steps[:, None]
    bias = (centre_logits - centre @ weights)[0]
    is_linear = np.allclose(vectors @ weights + bias, expected, rtol=1e-4, atol=MAX_LOGIT_ERROR)
    return (weights, bias) if is_linear else None
