"""Fuse `softmax(scale * Q @ K) @ V` into ONNX Runtime's MultiHeadAttention, which uses FlashAttention on a GPU."""

import math
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TypeProto, helper, numpy_helper

from histozoo.model.tensors import get_constants, get_shape

FUSED_OPERATOR = "MultiHeadAttention"
FUSED_DOMAIN = "com.microsoft"
SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


def fuse_attention(model: ModelProto, types: Mapping[str, TypeProto.Tensor], tensor_names: Set[str]) -> set[str]:
    """Fuse each attention without a mask or bias whose output is in `tensor_names`. Return the new float tensors.

    The nodes that this leaves unused stay in `model`.
    """
    fuser = _AttentionFuser(model, types)
    for index in reversed(range(len(model.graph.node))):
        node = model.graph.node[index]
        if node.output[0] in tensor_names and (fused_nodes := fuser.build_fused_nodes(node)):
            del model.graph.node[index]
            for fused_node in reversed(fused_nodes):
                model.graph.node.insert(index, fused_node)
    if fuser.new_tensors and all(opset.domain != FUSED_DOMAIN for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(FUSED_DOMAIN, 1))
    return fuser.new_tensors


class _AttentionFuser:
    def __init__(self, model: ModelProto, types: Mapping[str, TypeProto.Tensor]) -> None:
        self.new_tensors = set[str]()
        self._graph = model.graph
        self._types = types
        self._constants = get_constants(model.graph)
        self._producers = {name: node for node in model.graph.node for name in node.output}

    def build_fused_nodes(self, node: NodeProto) -> list[NodeProto]:
        """Return the nodes that replace `node` if it is the product of attention weights and values, or else none."""
        softmax = self._find_producer(node.input[0], "Softmax") if node.op_type == "MatMul" else None
        if not softmax or [attribute.i for attribute in softmax.attribute] not in ([-1], [3]):
            return []
        logits, logit_scale = self._remove_scale(softmax.input[0])
        product = self._find_producer(logits, "MatMul")
        if not product:
            return []
        (query, query_scale), (key, key_scale) = map(self._remove_scale, product.input)
        value = node.input[1]
        # The axes are [N, heads, tokens, channels], with the last two swapped for the key.
        shapes = [get_shape(self._types.get(name))[1:] for name in (query, key, value)]
        if {len(shape) for shape in shapes} != {3} or shapes[0][0] * shapes[0][2] == 0:
            return []
        head_count, _, head_size = shapes[0]
        if not shapes[1][:2] == shapes[2][::2] == (head_count, head_size):
            return []
        nodes = list[NodeProto]()
        prefix = f"{node.output[0]}/attention"

        def add_node(operator: str, *inputs: str, **attributes: Any) -> str:
            nodes.append(helper.make_node(operator, inputs, [f"{prefix}/{len(nodes)}"], **attributes))
            self.new_tensors.update(nodes[-1].output)
            return nodes[-1].output[0]

        # ONNX Runtime cancels these transposes against those of the network.
        permutations = SWAP_HEADS_AND_TOKENS, [0, 3, 1, 2], SWAP_HEADS_AND_TOKENS
        inputs = [
            add_node("Reshape", add_node("Transpose", name, perm=permutation), f"{prefix}/merged")
            for name, permutation in zip((query, key, value), permutations, strict=True)
        ]
        scale = logit_scale * query_scale * key_scale
        tokens = add_node(FUSED_OPERATOR, *inputs, domain=FUSED_DOMAIN, num_heads=head_count, scale=scale)
        heads = add_node("Reshape", tokens, f"{prefix}/split")
        for name, shape in (("merged", [head_count * head_size]), ("split", [head_count, head_size])):
            self._graph.initializer.append(numpy_helper.from_array(np.array([0, 0, *shape]), f"{prefix}/{name}"))
        return [*nodes, helper.make_node("Transpose", [heads], node.output, perm=SWAP_HEADS_AND_TOKENS)]

    def _find_producer(self, name: str, *operators: str) -> NodeProto | None:
        node = self._producers.get(name)
        return node if node and node.op_type in operators else None

    def _remove_scale(self, name: str) -> tuple[str, float]:
        """Return the tensor of which `name` is a scalar multiple, and the factor."""
        node = self._find_producer(name, "Mul", "Div")
        constant = self._constants.get(node.input[1]) if node else None
        if not (node and constant) or math.prod(constant.dims) != 1 or constant.external_data:
            return name, 1.0
        factor = float(numpy_helper.to_array(constant).item())
        return node.input[0], factor if node.op_type == "Mul" else 1 / factor
