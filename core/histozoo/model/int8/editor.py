"""Queries and edits of the graph that is being quantised."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from histozoo.graph.building import remove_unused_nodes
from histozoo.model.tensors import get_constants, read_attributes

# The magnitude limit of 7-bit weights. No sum saturates, so CPUs with and without VNNI give identical results.
MAX_QUANTISED_WEIGHT = 64
CONSTANT_OPERATORS = ("Cast", "Identity", "Mul", "Transpose")


def choose_quantisation(minimum: float, maximum: float) -> tuple[float, int]:
    """Return the step and the zero point that map the range from `minimum` to `maximum`, including 0, to uint8."""
    minimum = min(minimum, 0)
    step = max(max(maximum, 0) - minimum, 1e-12) / 255
    return step, round(-minimum / step)


class GraphEditor:
    """Wraps a graph with indexes from tensor names to constants, producer nodes and consumer nodes."""

    def __init__(self, graph: GraphProto) -> None:
        self.graph = graph
        self.constants = get_constants(graph)
        self.producers = {name: node for node in graph.node for name in node.output}
        self.consumers = {name: node for node in graph.node for name in node.input}
        self.use_counts = Counter(name for node in graph.node for name in node.input)
        self.use_counts.update(value.name for value in graph.output)

    def is_constant(self, name: str) -> bool:
        if name in self.constants:
            return self.constants[name].data_location != TensorProto.EXTERNAL  # external files are never read
        node = self.producers.get(name)
        return node is not None and node.op_type in CONSTANT_OPERATORS and self.has_constant_inputs(node, 0)

    def has_constant_inputs(self, node: NodeProto, start_index: int) -> bool:
        return all(map(self.is_constant, filter(None, node.input[start_index:])))

    def find_exclusive_neighbour(self, name: str, neighbours: dict[str, NodeProto], op_type: str) -> NodeProto | None:
        """Return the producer or consumer of the tensor `name` from `neighbours`, if it can be edited safely.

        The node must have the type `op_type` and constant weights, and the tensor must have a single use.
        """
        node = neighbours.get(name)
        if node and node.op_type == op_type and self.use_counts[name] == 1 and self.has_constant_inputs(node, 1):
            return node
        return None

    def resolve_identity(self, name: str) -> str:
        """Return the tensor that `name` is an alias of through Identity nodes, or else `name`."""
        node = self.producers.get(name)
        return self.resolve_identity(node.input[0]) if node and node.op_type == "Identity" else name

    def get_constant_shape(self, name: str) -> tuple[int, ...]:
        if name in self.constants:
            return tuple(self.constants[name].dims)
        node = self.producers[name]
        if node.op_type in ("Cast", "Identity"):
            return self.get_constant_shape(node.input[0])
        return self.evaluate_constant(name).shape

    def evaluate_constant(self, name: str) -> np.ndarray:
        if name in self.constants:
            return numpy_helper.to_array(self.constants[name])
        node = self.producers[name]
        value, *factors = map(self.evaluate_constant, node.input)
        attributes = read_attributes(node)
        match node.op_type:
            case "Cast":
                return value.astype(helper.tensor_dtype_to_np_dtype(attributes["to"]))
            case "Mul":
                return np.asarray(value * factors[0])
            case "Transpose":
                return value.transpose(attributes.get("perm"))
        return value

    def add_initializer(self, name: str, values: object, dtype: type = np.float32) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        self.constants[name] = self.graph.initializer[-1]
        return name

    def replace_nodes(self, replacements: Mapping[str, list[NodeProto]]) -> None:
        """Replace each node whose first output is a key of `replacements`. The editor is invalid afterwards."""
        nodes = [new_node for node in self.graph.node for new_node in replacements.get(node.output[0], [node])]
        del self.graph.node[:]
        self.graph.node.extend(nodes)
        remove_unused_nodes(self.graph)
