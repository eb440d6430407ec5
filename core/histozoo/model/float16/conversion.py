"""Insert the casts that make a backbone compute in float16, and outputs that reveal an overflow."""

from collections.abc import Set

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from histozoo.graph.building import get_opset, remove_unused_nodes
from histozoo.model.float16.attention import FUSED_OPERATOR, fuse_attention
from histozoo.model.float16.backbone import find_backbone_tensors
from histozoo.model.tensors import has_subgraphs, infer_tensor_types

# Any other operator stays in float32, such as the Pow and ReduceMean of a normalisation, which overflow easily.
FLOAT16_OPERATORS = {
    *("Conv", "ConvTranspose", "MatMul", "Gemm", "BatchNormalization", "LayerNormalization", FUSED_OPERATOR),
    *("Add", "Sub", "Mul", "Div", "Softmax", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize"),
    *("Relu", "LeakyRelu", "Clip", "Gelu", "Erf", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
    *("Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Expand", "Pad"),
    *("Concat", "Split", "Slice", "Gather"),
}
CHECKSUM_AXES = "float16/checksum_axes"


def convert_to_float16(model: ModelProto) -> int:
    """Convert the learned backbone of `model`, and return the number of appended outputs, or 0 if it has no backbone.

    Each of those has a checksum for each row, which is not finite after an overflow. Inputs and outputs stay in
    float32. ONNX Runtime folds the casts of the weights when it loads the graph.
    """
    graph = model.graph
    if has_subgraphs(graph):
        return 0
    types = infer_tensor_types(model)
    backbone_tensors = find_backbone_tensors(graph, types)
    if not backbone_tensors:
        return 0
    attention_tensors = fuse_attention(model, types, backbone_tensors)
    remove_unused_nodes(graph)
    float_tensors = {name for name, tensor_type in types.items() if tensor_type.elem_type == TensorProto.FLOAT}
    converter = _Converter(float_tensors | attention_tensors, backbone_tensors | attention_tensors)
    for node in graph.node:
        converter.convert_node(node)
    for output in graph.output:
        converter.cast_to_float32(output.name)
    checksum_names = converter.add_checksums(get_opset(model))
    graph.node.extend(converter.nodes)
    del graph.node[: -len(converter.nodes)]
    del graph.value_info[:]
    graph.initializer.append(numpy_helper.from_array(np.array([1], np.int64), CHECKSUM_AXES))
    graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in checksum_names)
    return len(checksum_names)


class _Converter:
    """A tensor keeps its name in float32, and has another in float16. Each cast is added on first use."""

    def __init__(self, float_tensors: Set[str], backbone_tensors: Set[str]) -> None:
        self.nodes: list[NodeProto] = []
        self._float_tensors = float_tensors
        self._backbone_tensors = backbone_tensors
        self._float16_names: dict[str, str] = {}
        self._tensors_without_float32 = set[str]()
        self._boundary_tensors: list[str] = []

    def convert_node(self, node: NodeProto) -> None:
        float_outputs = [name for name in node.output if name in self._float_tensors]
        if node.op_type in FLOAT16_OPERATORS and not self._backbone_tensors.isdisjoint(float_outputs):
            # The scales of Resize are always float32.
            for index, name in enumerate(node.input[:1] if node.op_type == "Resize" else node.input):
                if name in self._float_tensors:
                    node.input[index] = self._cast_to_float16(name)
            self._float16_names |= {name: f"{name}/float16" for name in float_outputs}
            self._tensors_without_float32.update(float_outputs)
            node.output[:] = [self._float16_names.get(name, name) for name in node.output]
            if node.op_type == "Relu":  # which on a GPU turns NaN into 0, and so would hide an overflow
                node.op_type = "LeakyRelu"
                node.attribute.append(helper.make_attribute("alpha", 0.0))
        elif node.op_type == "Shape":
            node.input[0] = self._float16_names.get(node.input[0], node.input[0])
        else:
            for name in node.input:
                self.cast_to_float32(name)
        self.nodes.append(node)

    def cast_to_float32(self, name: str) -> None:
        if name in self._tensors_without_float32:
            self._tensors_without_float32.remove(name)
            self._boundary_tensors.append(name)
            self.nodes.append(helper.make_node("Cast", [self._float16_names[name]], [name], to=TensorProto.FLOAT))

    def add_checksums(self, opset: int) -> list[str]:
        """Sum each row of each tensor that is cast back to float32, and return the names of the sums."""
        for name in self._boundary_tensors:
            rows, checksum = f"{name}/rows", f"{name}/checksum"
            self.nodes.append(helper.make_node("Flatten", [name], [rows]))
            if opset >= 13:
                self.nodes.append(helper.make_node("ReduceSum", [rows, CHECKSUM_AXES], [checksum], keepdims=0))
            else:
                self.nodes.append(helper.make_node("ReduceSum", [rows], [checksum], axes=[1], keepdims=0))
        return [f"{name}/checksum" for name in self._boundary_tensors]

    def _cast_to_float16(self, name: str) -> str:
        if name not in self._float16_names:
            self._float16_names[name] = f"{name}/float16"
            self.nodes.append(helper.make_node("Cast", [name], [f"{name}/float16"], to=TensorProto.FLOAT16))
        return self._float16_names[name]
