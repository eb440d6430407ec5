"""Check the feature maps of a dense graph, and reduce them to one vector for each patch."""

from collections.abc import Sequence

import spox.opset.ai.onnx.v18 as op
from onnx import ModelProto

from histozoo.graph.array import Array, concatenate
from histozoo.graph.building import GraphComposer, feature_shape, trace
from histozoo.graph.pixels import cell_mask
from histozoo.utils.errors import HistozooError


def check_map_shapes(dense_graph: ModelProto, strides: Sequence[int], window: Sequence[int], name: str) -> None:
    """Raise `HistozooError` unless `dense_graph`, of the extractor `name`, has one map for each of `strides`."""
    if list(strides) != sorted(strides) or any(stride < 1 or strides[-1] % stride for stride in strides):
        raise HistozooError(
            f"The extractor {name} declares the strides {tuple(strides)}. They must be in ascending order, and each "
            "must divide the last. Report this to its author."
        )
    _, height, width = window
    shapes = [feature_shape(dense_graph, index) for index in range(len(dense_graph.graph.output))]
    expected_sizes = [(height // stride, width // stride) for stride in strides]
    if [shape[1:] for shape in shapes] != expected_sizes or not all(shape[0] for shape in shapes):
        raise HistozooError(
            f"The extractor {name} declares the strides {tuple(strides)}, so a {width} x {height} px window must give "
            f"maps of the sizes {expected_sizes}. Its graph gives the shapes {shapes}, with the channels first (0 is "
            "a size that is not fixed). Report this to its author."
        )


def build_pooled_graph(dense_graph: ModelProto, strides: Sequence[int], patch: Sequence[int]) -> ModelProto:
    """Return a graph from patches to the mean of each map and, for cell patches, also its mean inside the mask.

    `dense_graph` takes the patch, padded at the bottom and the right to a multiple of the last of `strides`.
    """
    padding = [0, 0, 0, 0, 0, 0, *(-size % strides[-1] for size in patch[1:])]

    def pad_planes(planes: Array, mode: str) -> Array:
        return Array(op.pad(planes.var, op.const(padding), mode=mode)) if any(padding) else planes

    def pool_maps(patches: Array, *maps: Array) -> Array:
        means = [Array(op.global_average_pool(values.var)).flatten() for values in maps]
        if (mask := cell_mask(patches)) is not None:
            mask = pad_planes(mask.reshape(1, *patch[1:]), "constant")
            for values, stride in zip(maps, strides, strict=True):
                weights = Array(op.average_pool(mask.var, kernel_shape=[stride] * 2, strides=[stride] * 2))
                means.append(compute_weighted_mean(values, weights))
        return concatenate(means)

    padding_graph = trace(lambda patches: pad_planes(patches[:, :3], "edge"), patch)
    map_shapes = [
        (feature_shape(dense_graph, index)[0], *(size // stride for size in feature_shape(padding_graph)[1:]))
        for index, stride in enumerate(strides)
    ]
    composer = GraphComposer()
    patches = composer.add_input("patches", padding_graph)
    maps = composer.add_graph(dense_graph, *composer.add_graph(padding_graph, patches))
    return composer.build_model(
        {"features": composer.add_graph(trace(pool_maps, patch, *map_shapes), patches, *maps)[0]}
    )


def compute_weighted_mean(maps: Array, weights: Array) -> Array:
    """Average each channel of feature maps with weights, such as the mask of a cell.

    Parameters
    ----------
    maps : Array
        `[N, C, H, W]`.
    weights : Array
        `[N, 1, H, W]`, not negative.

    Returns
    -------
    Array
        `[N, C]`, which is 0 if all weights are 0.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(graph.compute_weighted_mean, [5, 8, 8], [1, 8, 8]))
    (5,)
    """
    _, channel_count, height, width = maps.shape
    flat_weights = weights.reshape(height * width, 1)
    weighted_sums = (maps.reshape(channel_count, height * width) @ flat_weights).flatten()
    return weighted_sums / flat_weights.flatten().sum(1).clip(1e-3)
