"""Quantise the dense layers of a transformer to int8.

A few input channels have a far larger range than the rest, which would lose almost all resolution. Each channel is
therefore rescaled, and the weights compensate (Xiao et al., SmoothQuant, ICML 2023). Layer outputs remain floats.
"""

import numpy as np
from onnx import NodeProto, helper

from histozoo.model.int8.editor import MAX_QUANTISED_WEIGHT, GraphEditor, choose_quantisation


def find_dense_layers(editor: GraphEditor) -> list[NodeProto]:
    """Return the MatMul nodes with a constant weight matrix between two layer normalisations, unlike a classifier."""
    tensors_after_norm = set[str]()
    tensors_before_norm = set[str]()
    layers = []
    for node in editor.graph.node:
        if node.op_type == "LayerNormalization" or not tensors_after_norm.isdisjoint(node.input):
            tensors_after_norm.update(node.output)
    for node in reversed(editor.graph.node):
        if node.op_type == "LayerNormalization" or not tensors_before_norm.isdisjoint(node.output):
            tensors_before_norm.update(node.input)
            is_dense = (
                node.op_type == "MatMul" and node.input[0] in tensors_after_norm and editor.has_constant_inputs(node, 1)
            )
            if is_dense and len(editor.get_constant_shape(node.input[1])) == 2:
                layers.append(node)
    return layers[::-1]


def build_dense_nodes(editor: GraphEditor, layer: NodeProto, statistics: np.ndarray) -> list[NodeProto]:
    """Return the nodes that replace `layer`. ONNX Runtime fuses the product and its conversions into one kernel.

    `statistics` has the minimum, maximum and mean of each input channel, as `[channels, 3]`.
    """
    minimum, maximum, mean = statistics.T
    input_name, weights_name = layer.input
    prefix = f"{layer.output[0]}/int8"
    nodes = list[NodeProto]()

    def add_node(op_type: str, *inputs: str, axis: int | None = None) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"{prefix}{len(nodes)}"], axis=axis))
        return nodes[-1].output[0]

    def add_constant(suffix: str, values: object, dtype: type = np.float32) -> str:
        return editor.add_initializer(f"{prefix}/{suffix}", values, dtype)

    # A normalisation that feeds only this layer can shift and scale the channels at no cost.
    weights = editor.evaluate_constant(weights_name)
    norm_node = editor.find_exclusive_neighbour(input_name, editor.producers, "LayerNormalization")
    centre = (minimum + maximum) / 2 if norm_node else np.zeros_like(minimum)
    input_magnitudes = np.maximum(maximum - centre, centre - minimum)
    smoothing_scale = np.sqrt(
        _clip_small_magnitudes(input_magnitudes) / _clip_small_magnitudes(np.abs(weights).max(axis=1))
    )
    if norm_node:
        gain = editor.evaluate_constant(norm_node.input[1])
        offset = editor.evaluate_constant(norm_node.input[2]) if len(norm_node.input) > 2 else 0
        norm_node.input[1:] = (
            add_constant("gain", gain / smoothing_scale),
            add_constant("offset", (offset - centre) / smoothing_scale),
        )
    else:
        input_name = add_node("Mul", input_name, add_constant("scale", 1 / smoothing_scale))
    input_step, zero_point = choose_quantisation(
        float(((minimum - centre) / smoothing_scale).min()), float(((maximum - centre) / smoothing_scale).max())
    )

    smoothed_weights = weights * smoothing_scale[:, None]
    weight_steps = _clip_small_magnitudes(np.abs(smoothed_weights).max(axis=0)) / MAX_QUANTISED_WEIGHT
    integer_weights = np.rint(smoothed_weights / weight_steps)
    # Bias correction: the layer remains exact for the mean input.
    bias = mean @ weights - (mean - centre) / smoothing_scale @ integer_weights * weight_steps
    bias_node = editor.find_exclusive_neighbour(layer.output[0], editor.consumers, "Add")
    if bias_node:
        original_bias = editor.evaluate_constant(bias_node.input[1])
        if original_bias.shape == bias.shape:
            bias = bias + original_bias
            bias_node.op_type = "Identity"
            del bias_node.input[1]

    rows = add_node("Reshape", input_name, add_constant("rows", [-1, len(weights)], np.int64))
    input_quantisation = (
        add_constant("step", input_step),
        add_constant("zero", zero_point, np.uint8),
    )
    quantised_weights = (
        add_constant("weights", integer_weights, np.int8),
        add_constant("steps", weight_steps),
        add_constant("zeros", weight_steps * 0, np.int8),
    )
    quantised_bias = (
        add_constant("bias", np.rint(bias / weight_steps / input_step), np.int32),
        add_constant("bias_steps", weight_steps * input_step),
    )
    products = add_node(
        "Gemm",
        add_node("DequantizeLinear", add_node("QuantizeLinear", rows, *input_quantisation), *input_quantisation),
        add_node("DequantizeLinear", *quantised_weights, axis=1),
        add_node("DequantizeLinear", *quantised_bias, axis=0),
    )
    leading_shape = add_node(
        "Slice",
        add_node("Shape", input_name),
        add_constant("first", [0], np.int64),
        add_constant("last", [-1], np.int64),
    )
    output_shape = add_node("Concat", leading_shape, add_constant("width", [len(weight_steps)], np.int64), axis=0)
    add_node("Reshape", products, output_shape)
    nodes[-1].output[0] = layer.output[0]
    return nodes


def _clip_small_magnitudes(magnitudes: np.ndarray) -> np.ndarray:
    """Raise `magnitudes` to at least 1% of their median, so that nearly unused channels are not amplified."""
    return np.maximum(magnitudes, max(1e-2 * np.median(magnitudes), 1e-12))
