"""The constants, types and shapes of a graph's tensors, for the rewrites that are applied when it is loaded."""

from typing import Any

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper


def get_constants(graph: GraphProto) -> dict[str, TensorProto]:
    nodes = (node for node in graph.node if node.op_type == "Constant" and node.attribute[0].HasField("t"))
    node_constants = {node.output[0]: node.attribute[0].t for node in nodes}
    return node_constants | {tensor.name: tensor for tensor in graph.initializer}


def read_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def has_subgraphs(graph: GraphProto) -> bool:
    """Return whether a node has a subgraph, which can use any tensor without declaring it as an input."""
    return any(attribute.HasField("g") for node in graph.node for attribute in node.attribute)


def infer_tensor_types(model: ModelProto) -> dict[str, TypeProto.Tensor]:
    """Return the element type and shape of each tensor of `model` for which ONNX can infer them."""
    graph = model.graph
    constants = get_constants(graph)
    values = {
        name: helper.make_tensor_value_info(name, tensor.data_type, tensor.dims) for name, tensor in constants.items()
    }
    # Shape inference copies the graph, so the weights are removed first.
    weight_names = {name for name, tensor in constants.items() if len(tensor.dims) > 1}
    weightless_graph = helper.make_graph(
        [node for node in graph.node if node.output[0] not in weight_names],
        graph.name,
        [*graph.input, *(values[name] for name in weight_names)],
        graph.output,
        [tensor for tensor in graph.initializer if tensor.name not in weight_names],
    )
    weightless_model = helper.make_model(weightless_graph, opset_imports=model.opset_import)
    inferred_graph = onnx.shape_inference.infer_shapes(weightless_model, data_prop=True).graph
    all_values = [*values.values(), *inferred_graph.input, *inferred_graph.value_info, *inferred_graph.output]
    return {value.name: value.type.tensor_type for value in all_values}


def infer_map_shapes(model: ModelProto) -> dict[str, tuple[int, ...]]:
    """Return (channels, height, width) of each fixed-size feature map."""
    shapes = {name: get_shape(tensor_type)[1:] for name, tensor_type in infer_tensor_types(model).items()}
    return {name: shape for name, shape in shapes.items() if len(shape) == 3 and min(shape) > 0}


def set_output(network: ModelProto, tensor_name: str) -> None:
    del network.graph.output[:]
    network.graph.output.append(helper.make_tensor_value_info(tensor_name, TensorProto.FLOAT, None))


def get_shape(tensor_type: TypeProto.Tensor | None) -> tuple[int, ...]:
    """Return the size of each axis, or 0 for a dynamic one. The result is empty if the rank is unknown."""
    return tuple(size.dim_value for size in tensor_type.shape.dim) if tensor_type else ()
