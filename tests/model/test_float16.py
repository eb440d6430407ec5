"""The conversion of backbones to float16, checked in ONNX's reference evaluator and in ONNX Runtime on the CPU."""

from collections import Counter
from functools import partial

import histozoo
import numpy as np
import onnx
import pytest
from helpers.backbones import (
    SIZE_PX,
    WIDTH,
    apply_convolutions,
    build_network,
    compute_cnn_features,
    compute_transformer_features,
)
from helpers.models import run_onnx
from helpers.patches import make_sample_patches, to_nchw
from histozoo import graph
from histozoo.model.devices import Target
from histozoo.model.float16.conversion import convert_to_float16
from histozoo.model.runner import Runner
from onnx.reference import ReferenceEvaluator

FLOAT16 = Target("cpu", "float16")


def count_operators(model):
    """Count the nodes of `model` by their operator and whether they return float16."""
    return Counter((node.op_type, node.output[0].endswith("/float16")) for node in model.graph.node)


@pytest.mark.parametrize(
    ("compute_features", "expected_counts"),
    [
        (compute_cnn_features, {("Conv", True): 6, ("Conv", False): 0}),
        (compute_transformer_features, {("MultiHeadAttention", True): 3, ("MatMul", True): 13, ("Softmax", True): 0}),
    ],
)
def test_backbone_is_converted_and_classifier_is_not(compute_features, expected_counts):
    network = build_network(compute_features)
    patches = make_sample_patches(SIZE_PX, SIZE_PX)
    expected = run_onnx(network, to_nchw(patches))
    runner = Runner(network.SerializeToString(), FLOAT16)
    (actual,) = runner.run_patches(patches)
    assert (runner.target, runner.has_overflowed, actual.dtype) == (FLOAT16, False, np.float32)
    assert 1e-5 < abs(actual - expected).max() / abs(expected).max() < 5e-3
    convert_to_float16(network)
    counts = count_operators(network)
    assert {key: counts[key] for key in expected_counts} == expected_counts
    assert counts["MatMul", False] == 1


@pytest.mark.parametrize("name", ["gd-glcm", "haralick", "filters", "sml", "tfts"])
def test_handcrafted_features_stay_in_float32(name):
    from histozoo.zoo.registry import Registry

    network = Registry().create_extractor({"name": name}).graph(histozoo.PatchShape(3, 48, 48))
    content = network.SerializeToString()
    assert not convert_to_float16(network)
    assert network.SerializeToString() == content


def test_deep_classifier_after_the_features_stays_in_float32():
    classifier = graph.trace(apply_convolutions, (3, SIZE_PX, SIZE_PX))
    features = graph.chain(graph.trace(lambda pixels: pixels.abs(), (3, SIZE_PX, SIZE_PX)), output_names=["extracted"])
    assert not convert_to_float16(graph.chain(features, classifier))
    assert convert_to_float16(classifier)


def test_attention_with_a_bias_is_not_fused():
    network = build_network(compute_transformer_features)
    for node in network.graph.node:
        if node.op_type == "Div" and node.input[0].startswith("MatMul"):
            node.op_type = "Add"
    patches = make_sample_patches(SIZE_PX, SIZE_PX)
    (actual,) = Runner(network.SerializeToString(), FLOAT16).run_patches(patches)
    np.testing.assert_allclose(actual, run_onnx(network, to_nchw(patches)), atol=0.02)
    convert_to_float16(network)
    assert count_operators(network)["Softmax", True] == 3


def test_checksum_marks_only_the_rows_that_overflow():
    """The reference evaluator rounds every tensor to float16, as a GPU does. Activations grow with the brightness."""
    network = build_network(partial(compute_cnn_features, gain=1e5))
    assert convert_to_float16(network) == 1
    onnx.shape_inference.infer_shapes(network, check_type=True, strict_mode=True)
    pixels = np.float32([8, 255])[:, None, None, None] * np.ones((3, SIZE_PX, SIZE_PX), np.float32)
    with np.errstate(all="ignore"):
        logits, checksums = ReferenceEvaluator(network).run(None, {network.graph.input[0].name: pixels})
    assert (logits.shape, np.isfinite(checksums).tolist()) == ((2, WIDTH), [True, False])
