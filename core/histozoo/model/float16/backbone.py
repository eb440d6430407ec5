"""Find the learned backbone of a graph from its structure, since a wrapped network has no other description."""

import re
from collections.abc import Mapping, Sequence

from onnx import GraphProto, NodeProto, TypeProto

from histozoo.model.card import FEATURES_NAME
from histozoo.model.tensors import get_shape

MIN_LAYER_WIDTH = 16
# Handcrafted features have wide filters and resampling matrices too, but in parallel rather than in sequence.
MIN_LAYER_DEPTH = 6


def find_backbone_tensors(graph: GraphProto, types: Mapping[str, TypeProto.Tensor]) -> set[str]:
    """Return the outputs of the nodes from the first to the last layer of each deep sequence of wide layers.

    A layer is a convolution, or a matrix product of tokens with weights. The classifier is never included.
    """
    depths = {graph.input[0].name: 0}  # of each tensor that depends on the pixels, but not on the extracted features
    classifier_tensors = set[str]()
    required_tensors = set[str]()
    for node in graph.node:
        is_features = re.fullmatch(rf"(.*/)?{FEATURES_NAME}\d*", node.output[0])
        if is_features or not classifier_tensors.isdisjoint(node.input):
            classifier_tensors.update(node.output)
        elif input_depths := [depths[name] for name in node.input if name in depths]:
            is_layer = len(input_depths) == 1 and _is_wide_layer(node, [get_shape(types.get(n)) for n in node.input])
            depth = max(input_depths) + is_layer
            depths |= dict.fromkeys(node.output, depth)
            if is_layer and depth >= MIN_LAYER_DEPTH:
                required_tensors.update(node.output)
    for node in reversed(graph.node):
        if not required_tensors.isdisjoint(node.output):
            required_tensors.update(node.input)
    return {name for name in required_tensors if depths.get(name)}


def _is_wide_layer(node: NodeProto, input_shapes: Sequence[tuple[int, ...]]) -> bool:
    match node.op_type, input_shapes:
        case ("Conv", [_, (width, *_), *_]) | ("MatMul", [(_, _, _, *_), (_, width)]):
            return width >= MIN_LAYER_WIDTH
    return False
