"""A plugin in which each component but the base extractor has one fault, for the conformance checks to detect."""

import histozoo
import numpy as np
import spox.opset.ai.onnx.v18 as op
from histozoo import Classifier, DenseExtractor, DenseLayout, FeatureExtractor, graph, hookimpl
from pydantic import Field


class ValidExtractor(FeatureExtractor):
    name = "sound"

    def graph(self, patch):
        return graph.trace(self.compute_features, patch)

    def compute_features(self, patches):
        return patches[:, :3].mean((2, 3)).flatten()


def make_faulty_extractor(name, transform):
    """Return an extractor class whose features are `transform(patches, valid_features)`."""

    def compute_features(self, patches):
        return transform(patches, ValidExtractor.compute_features(self, patches))

    return type(name, (ValidExtractor,), {"name": name, "compute_features": compute_features})


def make_faulty_dense_extractor(name, compute_maps, stride=1):
    """Return a dense extractor class that declares `stride` and a margin of 2 px."""
    members = {
        "name": name,
        "get_layout": lambda _: DenseLayout((stride,), margin=2),
        "build_dense_graph": lambda _, window: graph.trace(compute_maps, window),
    }
    return type(name, (DenseExtractor,), members)


class DuplicateNameExtractor(ValidExtractor):
    name = "misnamed"

    def feature_names(self, patch):
        return ["red", "red", "blue"]


class ExcludedSettingExtractor(ValidExtractor):
    name = "forgetful"
    gain: float = Field(1, exclude=True)


class UnseededClassifier(Classifier):
    name = "unseeded"

    def fit(self, data, context):
        weights = np.random.default_rng().normal(size=(3, 2))
        return histozoo.Fitted(graph.trace(lambda values: (values - values.mean(1)) @ weights, data.shape))


class NonFiniteClassifier(Classifier):
    name = "overflowing"

    def fit(self, data, context):
        return histozoo.Fitted(graph.trace(lambda values: values[:, :2].log() * [1, 0], data.shape))


@hookimpl
def histozoo_extractors():
    return [
        ValidExtractor,
        DuplicateNameExtractor,
        ExcludedSettingExtractor,
        make_faulty_extractor("batch-mean", lambda _, mean: mean - mean.mean(0)),
        make_faulty_extractor("running-sum", lambda _, mean: graph.Array(op.cumsum(mean.var, op.const(np.int64(0))))),
        make_faulty_extractor("unguarded", lambda _, mean: mean / mean.sum(1)),
        make_faulty_extractor("three-channels", lambda patches, _: patches.mean((2, 3)).flatten() @ np.eye(3)),
        make_faulty_extractor("sorting", lambda _, mean: graph.Array(op.top_k(mean.var, op.const(np.array([3])))[0])),
        make_faulty_dense_extractor("wrong-stride", lambda images: images * 2, stride=2),
        make_faulty_dense_extractor("unseeded-maps", lambda images: images + np.random.default_rng().normal(0, 1e6)),
        make_faulty_dense_extractor("batch-mean-maps", lambda images: images - images.mean(0)),
        make_faulty_dense_extractor("unguarded-maps", lambda images: images / images.sum(1)),
        make_faulty_dense_extractor("short-margin", lambda images: graph.blurred(images[:, :1], 2)),
    ]


@hookimpl
def histozoo_classifiers():
    return [UnseededClassifier, NonFiniteClassifier]
