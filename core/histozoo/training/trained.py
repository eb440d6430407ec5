"""A trained model before it is saved, and the construction of its graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto

from histozoo import graph
from histozoo.contract.fitting import Fitted, FloatArray, IntArray
from histozoo.contract.kinds import Kind
from histozoo.datasets.folds import Split
from histozoo.extraction.features import Features
from histozoo.extraction.slide_features import SlideFeatures
from histozoo.graph.building import GraphComposer
from histozoo.model.card import EVIDENCE_NAME, FEATURES_NAME, INPUT_NAME, OUTPUT_NAMES
from histozoo.model.runner import Runner
from histozoo.training.aggregation import FittedAggregator, compute_slide_probabilities
from histozoo.utils.parallel import ordered_map

ROWS_PER_BLOCK = 64


@dataclass(frozen=True)
class TrainedModel:
    features: Features
    colour_features: Features
    fitted: Fitted
    temperature: float
    held_out_probabilities: FloatArray
    """Calibrated out-of-fold probabilities of training patches."""
    ood_graph: ModelProto
    inner_split: Split
    slide_features: SlideFeatures | None = None
    aggregation: FittedAggregator | None = None

    def build_head(self) -> ModelProto:
        """Build the graph from the selected features and the colour statistics to the probabilities and OOD score."""
        builder = GraphComposer()
        classifier = self.fitted.graph
        values = builder.add_input("features", classifier)
        scores, *embeddings = builder.add_graph(classifier, values)
        embedding = (embeddings or builder.add_graph(build_embedding_graph(self.fitted, self.features), values))[-1]
        calibration = graph.trace(
            lambda raw_scores: (raw_scores * (1 / self.temperature)).softmax(), graph.feature_shape(classifier)
        )
        outputs = builder.add_graph(calibration, scores)
        outputs += builder.add_graph(self.ood_graph, embedding, builder.add_input("colours", self.ood_graph, 1))
        return builder.build_model(dict(zip(OUTPUT_NAMES, outputs, strict=True)))

    def build_graph(self) -> ModelProto:
        """Build the complete model graph, whose input is patches."""
        used_features = self.fitted.used_features
        extractor = self.features.graph
        builder = GraphComposer()
        patches = builder.add_input(INPUT_NAME, extractor)
        evidence = self.aggregation and self.aggregation.evidence_graph
        if used_features is not None and evidence:
            (all_features,) = builder.add_graph(extractor, patches)
            features = builder.add_alias(
                builder.add_graph(build_column_selector(self.features, used_features), all_features)[0], FEATURES_NAME
            )
        else:
            extractor = extractor if used_features is None else graph.select_columns(extractor, used_features)
            all_features = features = builder.add_alias(builder.add_graph(extractor, patches)[0], FEATURES_NAME)
        outputs = builder.add_graph(
            self.build_head(), features, *builder.add_graph(self.colour_features.graph, patches)
        )
        if evidence:
            outputs += builder.add_graph(evidence, all_features)
        return builder.build_model(dict(zip((*OUTPUT_NAMES, EVIDENCE_NAME), outputs, strict=False)))

    def predict_slides(self, images: Sequence[int]) -> np.ndarray:
        """Return the probabilities of the slides `images`, pooled over all their tiles."""
        assert self.slide_features
        evidence = self.aggregation.evidence_graph if self.aggregation else None
        pooling = self.aggregation.pooling_graph if self.aggregation else None
        evidence = evidence or build_probability_graph(self.fitted, self.features, self.temperature)
        return compute_slide_probabilities(
            self.slide_features, images, evidence, pooling, len(self.features.patches.class_names)
        )

    def predict(self, rows: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the probabilities and OOD scores of the patches `rows`, from their cached features."""
        probabilities, ood_scores = run_in_blocks(
            self.build_head(),
            rows,
            lambda block: [self.features.read_selected(self.fitted, block), self.colour_features.read(block)],
        )
        return probabilities, ood_scores[:, 0]


def build_probability_graph(fitted: Fitted, features: Features, temperature: float) -> ModelProto:
    """Build the graph from all of the extractor's features to the probabilities."""
    calibration = graph.trace(
        lambda raw_scores: (raw_scores * (1 / temperature)).softmax(), graph.feature_shape(fitted.graph)
    )
    selectors = [] if fitted.used_features is None else [build_column_selector(features, fitted.used_features)]
    return graph.chain(*selectors, fitted.graph, calibration)


def build_column_selector(features: Features, used_features: Sequence[int]) -> ModelProto:
    return graph.trace(
        lambda values: graph.concatenate([values[:, column : column + 1] for column in used_features]), features.shape
    )


def build_embedding_graph(fitted: Fitted, features: Features) -> ModelProto:
    """Build a graph whose last output is the classifier's embedding or, if it has none, the mean feature vector."""
    if len(fitted.graph.graph.output) > 1:
        return fitted.graph
    axes = {Kind.SET: (1,), Kind.SEQUENCE: (1,), Kind.IMAGE: (2, 3)}.get(features.kind)
    shape = features.shape if fitted.used_features is None else (len(fitted.used_features),)
    return graph.trace(lambda values: values.mean(axes).flatten() if axes else values, shape)


def run_in_blocks(
    model: ModelProto, rows: IntArray, read_inputs: Callable[[IntArray], list[FloatArray]]
) -> list[FloatArray]:
    """Return the outputs of `model` for `rows`, calling `read_inputs` on one block of rows at a time."""
    runner = Runner(model.SerializeToString())
    blocks = (rows[start : start + ROWS_PER_BLOCK] for start in range(0, len(rows), ROWS_PER_BLOCK))
    results = ordered_map(lambda block: runner.run_batched(*read_inputs(block)), blocks)
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]
