"""Cut a network after one of its early stages, and use that stage's mean activations as features."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper
from pydantic import Field

from histozoo.contract.components import FeatureExtractor
from histozoo.contract.kinds import PatchShape
from histozoo.graph.building import IR_VERSION, OPSET, get_opset, remove_unused_nodes
from histozoo.model.int8.dense_layers import find_dense_layers
from histozoo.model.int8.editor import GraphEditor
from histozoo.model.tensors import infer_map_shapes

MIN_CHANNEL_COUNT = 64  # fewer features lose accuracy on other slides than those that were tested
MIN_MAP_SIZE_PX = 2  # a map of 1 px has been pooled already
MAX_COST_FRACTION = 0.8  # a smaller saving does not justify a new classifier
NORMALISATIONS_PER_BLOCK = 2


@dataclass(frozen=True)
class Cut:
    tensor_name: str
    channel_count: int
    is_channels_last: bool
    is_downscaled: bool
    description: str
    cost_fraction: float
    """The fraction of the whole network's multiplications that are needed."""


class TruncatedNetwork(FeatureExtractor):
    """The mean activations at one or more cuts of a network. Its graph is in the model, so no plugin provides it."""

    name = "truncated"

    description: str
    serialised_graph: bytes = Field(exclude=True, repr=False)

    def graph(self, patch: PatchShape) -> ModelProto:
        return onnx.load_model_from_string(self.serialised_graph)


def list_cuts(content: bytes) -> list[Cut]:
    """Return the useful cuts of the serialised model `content`, the cheapest first."""
    cuts = _list_transformer_cuts(GraphEditor(_parse_model(content, False).graph)) or _list_convolution_cuts(content)
    return sorted((cut for cut in cuts if cut.cost_fraction <= MAX_COST_FRACTION), key=lambda cut: cut.cost_fraction)


def _list_transformer_cuts(editor: GraphEditor) -> list[Cut]:
    """Cut at the normalised input of each block. Every dense layer processes about the same number of tokens."""
    costs = {node.output[0]: math.prod(editor.get_constant_shape(node.input[1])) for node in find_dense_layers(editor)}
    norm_nodes = [node for node in editor.graph.node if node.op_type == "LayerNormalization"] if costs else []
    return [
        Cut(
            node.output[0],
            editor.get_constant_shape(node.input[1])[-1],
            is_channels_last=True,
            is_downscaled=False,
            description=f"up to block {block_count}",
            cost_fraction=_sum_upstream_costs(editor, node.output[0], costs) / sum(costs.values()),
        )
        for block_count, node in enumerate(norm_nodes[::NORMALISATIONS_PER_BLOCK])
        if block_count
    ]


def _list_convolution_cuts(content: bytes) -> list[Cut]:
    """Cut at the last feature map of each size, with the input at full and at half size."""
    cuts = []
    total_cost = 0
    for is_downscaled in (False, True):
        model = _parse_model(content, is_downscaled)
        editor = GraphEditor(model.graph)
        shapes = infer_map_shapes(model)
        costs = {
            node.output[0]: math.prod((*editor.get_constant_shape(node.input[1]), *shapes[node.output[0]][1:]))
            for node in model.graph.node
            if node.op_type == "Conv" and node.output[0] in shapes and editor.has_constant_inputs(node, 1)
        }
        total_cost = total_cost or sum(costs.values())
        last_names = {
            shape[1:]: name
            for name in editor.producers
            if (shape := shapes.get(name)) and shape[0] >= MIN_CHANNEL_COUNT and min(shape[1:]) >= MIN_MAP_SIZE_PX
        }
        for (height, width), name in last_names.items():
            if cost := _sum_upstream_costs(editor, name, costs):
                channel_count = shapes[name][0]
                description = f"up to the {width} x {height} px map of {channel_count} channels"
                description += ", on patches at half size" if is_downscaled else ""
                cuts.append(Cut(name, channel_count, False, is_downscaled, description, cost / total_cost))
    return cuts


def _sum_upstream_costs(editor: GraphEditor, tensor_name: str, costs: Mapping[str, int]) -> int:
    required_names = {tensor_name}
    for node in reversed(editor.graph.node):
        if not required_names.isdisjoint(node.output):
            required_names.update(node.input)
    return sum(cost for name, cost in costs.items() if name in required_names)


def _parse_model(content: bytes, is_downscaled: bool) -> ModelProto:
    """Parse `content` in the opset of our own graphs. If `is_downscaled`, halve the input of the first convolution."""
    model = onnx.load_model_from_string(content)
    model.ClearField("metadata_props")
    if get_opset(model) < OPSET:
        model = onnx.version_converter.convert_version(model, OPSET)
    # Later opsets only add operators, types and attributes, which ONNX Runtime then rejects.
    next(entry for entry in model.opset_import if entry.domain in ("", "ai.onnx")).version = OPSET
    model.ir_version = IR_VERSION
    graph = model.graph
    index = next((index for index, node in enumerate(graph.node) if node.op_type == "Conv"), None)
    if is_downscaled and index is not None:
        graph.ClearField("value_info")
        for output in graph.output:
            output.type.tensor_type.ClearField("shape")
        input_name = graph.node[index].input[0]
        output_name = graph.node[index].input[0] = f"{input_name}/downscaled"
        pooling = helper.make_node("AveragePool", [input_name], [output_name], kernel_shape=[2, 2], strides=[2, 2])
        graph.node.insert(index, pooling)
    return model


def truncate_network(content: bytes, cuts: Sequence[Cut]) -> TruncatedNetwork:
    """Return an extractor of the concatenated features of `cuts`, which must have the same `is_downscaled`."""
    model = _parse_model(content, cuts[0].is_downscaled)
    editor = GraphEditor(model.graph)

    def add_node(op_type: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = f"truncated{len(model.graph.node)}"
        model.graph.node.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def add_mean(cut: Cut) -> str:
        if not cut.is_channels_last:
            return add_node("Flatten", [add_node("GlobalAveragePool", [cut.tensor_name])])
        shape = editor.add_initializer(f"{cut.tensor_name}/token_shape", [0, -1, cut.channel_count], np.int64)
        axes = editor.add_initializer(f"{cut.tensor_name}/token_axis", [1], np.int64)
        return add_node("Flatten", [add_node("ReduceMean", [add_node("Reshape", [cut.tensor_name, shape]), axes])])

    output_name = add_node("Concat", list(map(add_mean, cuts)), axis=1)
    shape: list[str | int] = ["N", sum(cut.channel_count for cut in cuts)]
    del model.graph.output[:]
    model.graph.output.append(helper.make_tensor_value_info(output_name, TensorProto.FLOAT, shape))
    remove_unused_nodes(model.graph)
    model.graph.ClearField("value_info")
    description = "; ".join(cut.description for cut in cuts)
    return TruncatedNetwork(description=description, serialised_graph=model.SerializeToString(deterministic=True))
