"""Graphs that apply a classifier of vectors to every position of a dense extractor's feature maps."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np
import spox.opset.ai.onnx.v18 as op
from onnx import ModelProto

from histozoo.graph.array import Array, concatenate, constant
from histozoo.graph.building import GraphComposer, feature_shape, trace

type MapShapes = Sequence[Sequence[int]]  # the channels, height and width of each map, the finest first


def build_vector_head(classifier: ModelProto, map_shapes: MapShapes) -> ModelProto:
    """Return a graph from the maps to `[N, classes, H, W]` probabilities. `classifier` maps vectors to logits."""
    _, height, width = map_shapes[0]
    channel_count = sum(shape[0] for shape in map_shapes)
    (class_count,) = feature_shape(classifier)
    to_vectors = trace(lambda *maps: _stack_maps(maps).transpose(0, 2, 3, 1).reshape(channel_count), *map_shapes)
    to_map = trace(
        lambda logits: logits.softmax().reshape(height, width, class_count).transpose(0, 3, 1, 2), [class_count]
    )
    composer = GraphComposer()
    maps = [composer.add_input(f"map{index}", to_vectors, index) for index in range(len(map_shapes))]
    logits = composer.add_graph(classifier, *composer.add_graph(to_vectors, *maps))[0]
    return composer.build_model({"probabilities": composer.add_graph(to_map, logits)[0]})


def build_linear_head(weights: np.ndarray, bias: np.ndarray, map_shapes: MapShapes) -> ModelProto:
    """Return the equivalent of `build_vector_head` for the logits `vectors @ weights + bias`.

    Upsampling is linear too, so it is applied to each map's logits, which are far fewer than its features.
    """
    kernels = np.split(weights.T[..., None, None], np.cumsum([shape[0] for shape in map_shapes])[:-1], axis=1)

    def classify_maps(*maps: Array) -> Array:
        terms = [
            _upsample(Array(op.conv(values.var, constant(kernel), kernel_shape=[1, 1])), maps[0].shape[2])
            for values, kernel in zip(maps, kernels, strict=True)
        ]
        logits = reduce(add, terms) + bias[:, None, None]
        return Array(op.softmax(logits.var, axis=1))

    return trace(classify_maps, *map_shapes)


def build_interpolation_graph(shape: Sequence[int], factor: int) -> ModelProto:
    """Return a graph that enlarges `[N, *shape]` maps bilinearly by `factor`."""
    return trace(lambda values: _upsample(values, shape[1] * factor), shape)


def _stack_maps(maps: Sequence[Array]) -> Array:
    return concatenate([_upsample(values, maps[0].shape[2]) for values in maps])


def _upsample(values: Array, height: int) -> Array:
    factor = height // values.shape[2]
    if factor == 1:
        return values
    return Array(op.resize(values.var, scales=constant([1, 1, factor, factor]), mode="linear"))
