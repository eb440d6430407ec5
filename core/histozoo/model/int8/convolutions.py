"""Quantise the convolutions of a graph to int8, with the additions and the pooling between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, helper

from histozoo.model.int8.editor import MAX_QUANTISED_WEIGHT, GraphEditor, choose_quantisation
from histozoo.model.int8.first_layers import convert_to_blocks
from histozoo.model.tensors import read_attributes

# Operators between convolutions. In float32, each would need a conversion before and after it.
CONNECTING_OPERATORS = ("Add", "MaxPool")
MIN_TOKEN_SIZE_PX = 8


@dataclass(frozen=True)
class Layer:
    """A node, with the batch normalisation and the ReLU after it that its int8 form includes."""

    node: NodeProto
    inputs: list[str]
    output: str
    normalisation: NodeProto | None


class _QuantisedTensor(NamedTuple):
    name: str
    step_name: str
    zero_point_name: str


def find_convolution_layers(editor: GraphEditor) -> list[Layer]:
    """Return the 2-D convolutions and the layers between them. A cheap patch embedding remains float32."""
    layers = []
    outputs = set[str]()
    for node in editor.graph.node:
        is_convolution = _is_quantisable_convolution(editor, node)
        inputs = [editor.resolve_identity(name) for name in node.input[: 1 if is_convolution else None]]
        is_connection = node.op_type in CONNECTING_OPERATORS and len(node.output) == 1 and outputs.issuperset(inputs)
        if not (is_convolution or is_connection):
            continue
        output = node.output[0]
        normalisation = editor.find_exclusive_neighbour(output, editor.consumers, "BatchNormalization")
        normalisation = normalisation if is_convolution else None
        output = (normalisation or node).output[0]
        # Saturation at the zero point performs the ReLU. MaxPool keeps the zero point of its input.
        if node.op_type != "MaxPool" and (relu := editor.find_exclusive_neighbour(output, editor.consumers, "Relu")):
            output = relu.output[0]
        layers.append(Layer(node, inputs, output, normalisation))
        outputs.add(output)
    return layers


def _is_quantisable_convolution(editor: GraphEditor, node: NodeProto) -> bool:
    if node.op_type != "Conv" or node.domain or not editor.has_constant_inputs(node, 1):
        return False
    kernel_size = list(editor.get_constant_shape(node.input[1])[2:])
    strides = read_attributes(node).get("strides", [1])
    is_patch_embedding = min(strides) >= MIN_TOKEN_SIZE_PX and strides == kernel_size
    return len(kernel_size) == 2 and not is_patch_embedding


def round_kernels(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return convolution `weights` as int8, and each filter's step. Errors cancel within each kernel and each filter.

    Neighbouring inputs are correlated, so the sum of the errors matters most (Guo et al., SQuant, ICLR 2022).
    """
    magnitudes = np.abs(weights).max(axis=(1, 2, 3))
    # With a tiny step, the bias of an unused filter would overflow.
    steps = magnitudes.clip(max(1e-4 * magnitudes.max(), 1e-12)) / MAX_QUANTISED_WEIGHT
    scaled_weights = weights.reshape(*weights.shape[:2], -1) / steps[:, None, None]
    kernel_sums = scaled_weights.sum(axis=2)
    integer_sums = _round_to_totals(kernel_sums, kernel_sums.sum(axis=1).round())
    integer_weights = _round_to_totals(scaled_weights, integer_sums).clip(-MAX_QUANTISED_WEIGHT, MAX_QUANTISED_WEIGHT)
    return integer_weights.astype(np.int8).reshape(weights.shape), steps


def _round_to_totals(values: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Round `values` to integers that sum to `totals` along the last axis, by the largest remainder method."""
    floors = np.floor(values)
    remainders = values - floors
    rounded_down_counts = (values.shape[-1] - totals + floors.sum(axis=-1)).astype(np.intp)[..., None]
    # A threshold, unlike `argsort`, treats equal remainders in the same way on every CPU.
    thresholds = np.take_along_axis(np.sort(remainders), (rounded_down_counts - 1).clip(0), axis=-1)
    return floors + ((remainders > thresholds) | (rounded_down_counts <= 0))


class ConvolutionQuantiser:
    """Builds the int8 nodes of each layer. Layers must be passed in graph order, since they share uint8 tensors."""

    def __init__(
        self, editor: GraphEditor, statistics: Mapping[str, np.ndarray], map_shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._editor = editor
        self._statistics = statistics
        self._map_shapes = map_shapes
        self._tensors: dict[str, _QuantisedTensor] = {}
        self._nodes: list[NodeProto] = []

    def build_nodes(self, layer: Layer) -> list[NodeProto]:
        """Return the nodes that compute `layer.output`, as uint8 for the next layer and as float32 for other nodes."""
        self._nodes = []
        inputs = list(map(self._quantise_input, layer.inputs))
        if layer.node.op_type == "MaxPool":
            output = self._tensors[layer.output] = inputs[0]._replace(name=f"{layer.output}/uint8")
        else:
            output = self._declare_tensor(layer.output)
        if layer.node.op_type == "Conv":
            self._add_convolution(layer, inputs[0], output)
        else:
            # ONNX Runtime fuses this pattern into one integer kernel.
            float_inputs = [
                self._add_node("DequantizeLinear", tensor, f"{output.name}/input{index}")
                for index, tensor in enumerate(inputs)
            ]
            result = self._add_node(
                layer.node.op_type, float_inputs, f"{output.name}/float", **read_attributes(layer.node)
            )
            self._add_node("QuantizeLinear", output._replace(name=result), output.name)
        self._add_node("DequantizeLinear", output, layer.output)
        return self._nodes

    def _quantise_input(self, name: str) -> _QuantisedTensor:
        if name not in self._tensors:
            tensor = self._declare_tensor(name)
            self._add_node("QuantizeLinear", tensor._replace(name=name), tensor.name)
        return self._tensors[name]

    def _declare_tensor(self, name: str) -> _QuantisedTensor:
        minima, maxima, _ = self._statistics[name].T
        step, zero_point = choose_quantisation(float(minima.min()), float(maxima.max()))
        self._tensors[name] = _QuantisedTensor(
            f"{name}/uint8",
            self._editor.add_initializer(f"{name}/step", step),
            self._editor.add_initializer(f"{name}/zero_point", zero_point, np.uint8),
        )
        return self._tensors[name]

    def _add_convolution(self, layer: Layer, source: _QuantisedTensor, output: _QuantisedTensor) -> None:
        editor = self._editor
        weights, bias = _fold_normalisation(editor, layer)
        kernel, steps = round_kernels(weights)
        attributes = read_attributes(layer.node)
        if blocks := convert_to_blocks(kernel, attributes, self._map_shapes.get(layer.inputs[0], ())[1:]):
            kernel, pads = blocks
            attributes = {"pads": pads}
            source = source._replace(
                name=self._add_node("SpaceToDepth", layer.inputs, f"{output.name}/blocks", blocksize=2)
            )
            source = source._replace(name=self._add_node("QuantizeLinear", source, f"{source.name}/uint8"))
        integer_bias = np.rint(bias.astype(np.float64) / steps / editor.evaluate_constant(source.step_name))
        inputs = (
            *source,
            editor.add_initializer(f"{output.name}/kernel", kernel, np.int8),
            editor.add_initializer(f"{output.name}/kernel_steps", steps),
            editor.add_initializer(f"{output.name}/kernel_zeros", steps * 0, np.int8),
            output.step_name,
            output.zero_point_name,
            editor.add_initializer(f"{output.name}/bias", integer_bias.clip(-(2**30), 2**30), np.int32),
        )
        self._add_node("QLinearConv", inputs, output.name, **attributes)

    def _add_node(self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output


def _fold_normalisation(editor: GraphEditor, layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and the bias of the convolution `layer`, including its batch normalisation."""
    weights, *biases = map(editor.evaluate_constant, filter(None, layer.node.input[1:]))
    bias = biases[0] if biases else np.zeros(len(weights), np.float32)
    if not layer.normalisation:
        return weights, bias
    gain, offset, mean, variance = map(editor.evaluate_constant, layer.normalisation.input[1:])
    scale = gain / np.sqrt(variance + read_attributes(layer.normalisation).get("epsilon", 1e-5))
    return weights * scale[:, None, None, None], (bias - mean) * scale + offset
