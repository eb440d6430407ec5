"""The int8 form of a graph."""

import numpy as np
import pytest
import spox.opset.ai.onnx.v18 as op
from histozoo import graph
from histozoo.model.int8.convolutions import round_kernels
from histozoo.model.int8.first_layers import convert_to_blocks
from histozoo.model.int8.quantisation import Quantiser
from histozoo.model.runner import Runner
from onnx import load_model_from_string, numpy_helper


def compare_with_float32(model, images):
    """Return the int8 graph, calibrated on half of the NCHW `images`, and its relative error on the rest."""
    calibration_images, test_images = np.split(images, 2)
    content = model.SerializeToString()
    statistics = Quantiser(content).calibrate(calibration_images.transpose(0, 2, 3, 1))
    int8_content = Quantiser(content).build_graph(statistics)
    (expected,) = Runner(content).run_batched(test_images)
    runner = Runner(int8_content)
    (actual,) = runner.run_batched(test_images)
    np.testing.assert_allclose(runner.run_batched(test_images[:1])[0], actual[:1], atol=1e-4)
    int8_graph = load_model_from_string(int8_content).graph
    # Without VNNI, x86 adds two products of a uint8 and an int8 in a saturating int16.
    for tensor in int8_graph.initializer:
        if tensor.data_type == tensor.INT8:
            assert 2 * 255 * np.abs(numpy_helper.to_array(tensor).astype(int)).max() < 2**15
    return int8_graph, np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(axis=0))


@pytest.mark.parametrize("shape", [(8, 30, 3, 3), (4, 64, 1, 1), (5, 1, 7, 7)])
def test_weight_rounding_errors_cancel(shape):
    weights = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    integer_weights, steps = round_kernels(weights)
    np.testing.assert_array_equal(np.abs(integer_weights).max(axis=(1, 2, 3)), 64)
    errors = integer_weights - weights / steps[:, None, None, None]
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(axis=(2, 3))).max() < 1
    assert np.abs(errors.sum(axis=(1, 2, 3))).max() < 0.501
    assert not round_kernels(weights * 0)[0].any()


def test_int8_residual_network_matches_float32():
    rng = np.random.default_rng(0)

    def convolve(values, input_count, stride=1):
        kernel = rng.normal(size=(16, input_count, 3, 3)) / (9 * input_count) ** 0.5
        kernel[0] *= 1e-12  # an unused filter, whose output is only its bias
        values = op.conv(values, graph.constant(kernel), pads=[1] * 4, strides=[stride] * 2)
        parameters = (graph.constant(rng.uniform(0.5, 1.5, 16)) for _ in range(4))
        return op.batch_normalization(values, *parameters, training_mode=1)[0]

    def forward(images):
        stem = op.max_pool(op.relu(convolve(images.var, 3, stride=2)), kernel_shape=[2, 2], strides=[2, 2])[0]
        residual = convolve(op.relu(convolve(stem, 16)), 16)
        return graph.concatenate([graph.Array(op.relu(op.add(stem, residual))), graph.Array(residual)]).flatten()

    images = rng.normal(size=(200, 3, 16, 16)).astype(np.float32)
    model = graph.trace(forward, [3, 16, 16])
    for node in model.graph.node:
        if node.op_type == "BatchNormalization":  # spox builds only the training form
            del node.output[1:], node.attribute[:]
    int8_graph, error = compare_with_float32(model, images)
    assert 0 < error < 0.08
    operators = [node.op_type for node in int8_graph.node]
    assert (operators.count("QLinearConv"), operators.count("SpaceToDepth")) == (3, 1)
    assert {"Conv", "BatchNormalization", "Relu"}.isdisjoint(operators)


@pytest.mark.parametrize("has_convolution", [False, True])
def test_int8_dense_layers_tolerate_outlier_channels(has_convolution):
    """Small channels keep their precision next to very large ones, and the classifier stays in floating point."""
    rng = np.random.default_rng(0)
    gain = np.where(np.arange(32) < 2, 50, 1)
    offset = np.where(np.arange(32) == 5, 80, 0)

    def apply_layer_norm(values, gain=gain**0, offset=offset * 0):
        parameters = (op.const(np.float32(array)) for array in (gain, offset))
        return graph.Array(op.layer_normalization(values.var, *parameters)[0])

    def forward(images):
        if has_convolution:
            images = graph.Array(op.conv(images.var, graph.constant(rng.normal(size=(3, 3, 1, 1)))))
        tokens = apply_layer_norm(images.reshape(12, 32), gain, offset)
        hidden = (tokens @ (rng.normal(size=(32, 64)) / (gain + offset)[:, None]) + rng.normal(size=64)).relu()
        return apply_layer_norm(hidden @ rng.normal(size=(64, 32))).flatten() @ rng.normal(size=(12 * 32, 5))

    model = graph.trace(forward, [3, 8, 16])
    int8_graph, error = compare_with_float32(model, rng.normal(size=(200, 3, 8, 16)).astype(np.float32))
    assert 0 < error < 0.08
    int8_shapes = {tuple(tensor.dims) for tensor in int8_graph.initializer if tensor.data_type == tensor.INT8}
    assert {(32, 64), (64, 32)} <= int8_shapes
    assert ((3, 3, 1, 1) in int8_shapes, (12 * 32, 5) in int8_shapes) == (has_convolution, False)


@pytest.mark.parametrize("seed", range(30))
def test_first_layer_space_to_depth_preserves_output(seed):
    rng = np.random.default_rng(seed)
    kernel = rng.normal(size=(5, 3, *rng.integers(1, 8, 2))).astype("f")
    attributes = {"pads": rng.integers(0, 4, 4).tolist(), "strides": [2, 2]}
    shape = (3, 12, 11 if seed % 5 == 0 else 10)
    blocks = convert_to_blocks(kernel, attributes, shape[1:])
    assert (blocks is not None) == (shape[2] == 10)
    if blocks:
        layers = graph.trace(
            lambda x: (
                graph.Array(op.conv(x.var, op.const(kernel), **attributes)),
                graph.Array(op.conv(op.space_to_depth(x.var, blocksize=2), op.const(blocks[0]), pads=blocks[1])),
            ),
            shape,
        )
        expected, actual = Runner(layers.SerializeToString()).run_batched(rng.normal(size=(2, *shape)))
        np.testing.assert_allclose(actual, expected, atol=1e-4)
