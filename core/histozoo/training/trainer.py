"""Fitting, calibrating and cross-validating a classifier on subsets of the patches."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from onnx import ModelProto
from scipy.special import softmax

from histozoo import graph
from histozoo.builtin.aggregators import list_candidate_aggregators
from histozoo.contract.components import Aggregator, Classifier, FeatureExtractor, describe_component
from histozoo.contract.fitting import FitContext, Fitted, FloatArray, Fold, HeldOut, IntArray, TrainingData
from histozoo.datasets.folds import Split, make_folds
from histozoo.datasets.patches import Patches
from histozoo.extraction.dense_features import DenseFeatures
from histozoo.extraction.features import Features
from histozoo.extraction.slide_features import SlideFeatures
from histozoo.extraction.stored_features import compute_or_load_features, make_placeholder_colour_features
from histozoo.options.shared import FitOptions
from histozoo.tasks.base import Task
from histozoo.tasks.selection import choose_task
from histozoo.training.aggregation import AggregatorSearch, FittedAggregator
from histozoo.training.augmentation import StainAugmenter
from histozoo.training.calibration import fit_temperature, restore_class_priors
from histozoo.training.ood import ColourStatistics, build_ood_graph
from histozoo.training.trained import TrainedModel, build_embedding_graph, build_probability_graph, run_in_blocks
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.files import get_cache_directory
from histozoo.utils.progress import Monitor
from histozoo.utils.provenance import compute_core_digest, compute_plugin_digest, format_library_versions
from histozoo.zoo.registry import MethodConfig

INNER_FOLD_COUNT = 5


@dataclass
class Trainer:
    """Trains on a subset of rows. Scaling, tuning and early stopping all use only that subset."""

    features: Features
    classifier: Classifier
    seed: int
    monitor: Monitor
    task: Task = field(default_factory=choose_task)
    aggregator: Aggregator | None = None
    stain_augmentation: str = "auto"
    _checkpoints: list[Path] = field(default_factory=list)

    @classmethod
    def from_config(cls, method_config: MethodConfig, patches: Patches, task: Task, options: FitOptions) -> Self:
        if method_config.aggregator and not patches.whole_slides:
            raise UsageError(
                "--aggregator needs images that have one label each and are larger than a patch. These are single "
                "patches, cells or annotations, so omit it."
            )
        features = cls.compute_features(method_config.extractor, patches, options.monitor)
        # Fluorescence has no absorbing stains, and its intensity is a measurement.
        is_suitable = (
            method_config.stain_augmentation and not patches.spec.fluorescence and len(patches.class_names) > 1
        )
        mode = options.stain_augmentation
        if features.sampler and mode == "always":
            raise UsageError(
                "Stain augmentation alters patches, which a dense method does not use. Omit --stain-augmentation, "
                "or add --set dense=false."
            )
        if features.sampler or not patches.has_pixels or (mode == "auto" and not is_suitable):
            mode = "never"
        return cls(
            features, method_config.classifier, options.seed, options.monitor, task, method_config.aggregator, mode
        )

    @staticmethod
    def compute_features(extractor: FeatureExtractor, patches: Patches, monitor: Monitor) -> Features:
        return compute_or_load_features(extractor, patches, monitor)

    def copy_for_patches(self, patches: Patches) -> Trainer:
        """Return a trainer with the same settings for `patches`, which must have the same shape."""
        if patches is self.features.patches:
            return self
        return replace(self, features=self.features.compute_for_patches(patches, self.monitor))

    @cached_property
    def colour_features(self) -> Features:
        if isinstance(self.features, DenseFeatures):
            return self.features.select_measurements()
        patches = self.features.patches
        build_features = Features if patches.has_pixels else make_placeholder_colour_features
        return build_features(ColourStatistics(), patches, self.monitor)

    @cached_property
    def slide_features(self) -> SlideFeatures | None:
        slides = self.features.patches.whole_slides
        return SlideFeatures(self.features, slides, self.monitor) if slides else None

    @cached_property
    def _jittered_trainer(self) -> Trainer:
        if self.features.sampler:
            return self
        return self.copy_for_patches(self.task.jitter_contours(self.features.patches))

    @cached_property
    def _augmenter(self) -> StainAugmenter:
        return StainAugmenter(self._jittered_trainer.features, self._jittered_trainer.colour_features, self.monitor)

    @property
    def fit_key(self) -> str:
        """A cache key for everything that determines a fit, except the data."""
        components = [
            (compute_plugin_digest(component), describe_component(component))
            for component in (self.classifier, self.aggregator)
            if component
        ]
        code_version = f"{compute_core_digest()} {format_library_versions()}"
        return f"{code_version} {self.features.digest} {components} {self.seed} {self.stain_augmentation}"

    def build_training_data(self, rows: IntArray) -> tuple[TrainingData, Split]:
        """Return the training data for `rows`, and the split that defines its inner folds."""
        # Training on jittered contours makes a cell's class robust to a tighter or looser segmentation.
        features = self._jittered_trainer.features
        patches = self.features.patches
        inner_split = make_folds(patches, rows, INNER_FOLD_COUNT, self.seed)
        data = TrainingData(
            features.kind,
            features.shape,
            features.names,
            patches.class_names,
            patches.labels[rows],
            inner_split.folds,
            lambda indices, augment: features.read(rows[indices], augment),
            None if patches.patient_group_ids is None else patches.patient_group_ids[rows],
        )
        return data, inner_split

    def fit(self, rows: IntArray, data: TrainingData) -> Fitted:
        is_augmented = self.stain_augmentation == "always" or (
            self.stain_augmentation == "auto" and not self._augmenter.is_harmful(rows, data, self.seed)
        )
        context = FitContext(self.seed, self.monitor, self._create_checkpoint_path(rows, data))
        fitted = self.classifier.fit(self._augmenter.augment_data(rows, data) if is_augmented else data, context)
        if graph.feature_shape(fitted.graph) != (len(data.class_names),):
            raise HistozooError(
                f"The classifier {self.classifier.name} returns scores of the shape "
                f"{graph.feature_shape(fitted.graph)} for {len(data.class_names)} classes. "
                "Report this to the plugin's author."
            )
        if held_out := fitted.held_out:
            is_original = held_out.rows < len(rows)
            held_out = HeldOut(held_out.rows[is_original], held_out.scores[is_original])
        fitted = replace(fitted, held_out=held_out, notes={**fitted.notes, "stain_augmentation": is_augmented})
        return restore_class_priors(fitted, data.labels) if self.features.patches.has_class_priors else fitted

    def train_model(self, rows: IntArray, held_out: HeldOut | None = None) -> TrainedModel:
        """Fit the classifier, its calibration, the out-of-distribution score and the aggregator on `rows`.

        `held_out` holds out-of-fold scores of `rows`, if they have already been computed.
        """
        data, inner_split = self.build_training_data(rows)
        fitted = self.fit(rows, data)
        held_out = held_out or fitted.held_out
        # A slide's score needs all its patches, but a classifier may have scored only a sample.
        if not held_out or (
            self.slide_features and not any(np.isin(fold.validation, held_out.rows).all() for fold in data.folds)
        ):
            held_out = self.cross_validate(rows, data.folds)
        temperature = fit_temperature(held_out.scores, data.labels[held_out.rows])
        features = self._jittered_trainer.features
        colour_features = self._jittered_trainer.colour_features
        embeddings = _run_on_used_features(build_embedding_graph(fitted, features), features, fitted, rows)[-1]
        augmented_colours = self._augmenter.read_augmented_colours(rows) if fitted.notes["stain_augmentation"] else None
        ood_graph = build_ood_graph(embeddings, colour_features.read(rows), augmented_colours, data, self.seed)
        aggregation = self._fit_aggregator(rows, inner_split, held_out, temperature)
        return TrainedModel(
            self.features,
            self.colour_features,
            fitted,
            temperature,
            softmax(held_out.scores / temperature, axis=1),
            ood_graph,
            inner_split,
            self.slide_features,
            aggregation,
        )

    def _fit_aggregator(
        self, rows: IntArray, inner_split: Split, held_out: HeldOut, temperature: float
    ) -> FittedAggregator | None:
        """Return the fitted aggregator, or None if the tiles' probabilities are to be averaged."""
        if not self.slide_features:
            return None
        grouping_levels = inner_split.grouping_levels
        single_slide_classes = [name for name, level in grouping_levels.items() if level not in ("group", "image")]
        if single_slide_classes:
            if self.aggregator:
                raise HistozooError(
                    "--aggregator needs two or more slides of each class for training, but "
                    f"'{single_slide_classes[0]}' has one. Add slides, or omit --aggregator."
                )
            return None

        def refit_classifier(training_rows: IntArray) -> ModelProto:
            return build_probability_graph(
                self.fit(training_rows, self.build_training_data(training_rows)[0]), self.features, temperature
            )

        probabilities = np.full((len(self.features.patches.labels), held_out.scores.shape[1]), np.nan)
        probabilities[rows[held_out.rows]] = softmax(held_out.scores / temperature, axis=1)
        search = AggregatorSearch(
            self.slide_features,
            rows,
            inner_split.folds,
            probabilities,
            refit_classifier,
            FitContext(self.seed, self.monitor),
        )
        return search.select_best(
            [self.aggregator] if self.aggregator else list_candidate_aggregators(self.features.kind)
        )

    def cross_validate(self, rows: IntArray, folds: Sequence[Fold]) -> HeldOut:
        """Return the scores of each fold's validation rows, from a fit on its training rows."""
        scores = []
        with self.monitor.stage("Cross-validating", len(folds), "fold") as advance:
            for fold in folds:
                fitted = self.fit(rows[fold.training], self.build_training_data(rows[fold.training])[0])
                scores.append(_run_on_used_features(fitted.graph, self.features, fitted, rows[fold.validation])[0])
                advance(1)
        return HeldOut(np.concatenate([fold.validation for fold in folds]), np.concatenate(scores))

    def remove_checkpoints(self) -> None:
        for path in self._checkpoints:
            path.unlink(missing_ok=True)

    def _create_checkpoint_path(self, rows: IntArray, data: TrainingData) -> Path:
        """Return a checkpoint path keyed by the data, folds, features, settings and seed, and record it for removal."""
        digest = hashlib.sha256(self.fit_key.encode() + data.labels.tobytes() + data.weights(data.rows).tobytes())
        digest.update(b"".join(self.features.patches.digests[row] for row in rows))
        digest.update(b"|".join(fold.validation.tobytes() for fold in data.folds))
        self._checkpoints.append(get_cache_directory("checkpoints") / digest.hexdigest())
        return self._checkpoints[-1]


def _run_on_used_features(model: ModelProto, features: Features, fitted: Fitted, rows: IntArray) -> list[FloatArray]:
    return run_in_blocks(model, rows, lambda block: [features.read_selected(fitted, block)])
