"""Winograd convolutions, compared with ONNX Runtime's convolutions on the unmodified graph."""

import histozoo
import numpy as np
import onnx
import pytest
from helpers.patches import load_ihc_image
from histozoo.model import runner
from histozoo.model.runner import Runner
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper


@pytest.fixture(autouse=True, scope="module")
def _disable_min_network_size():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(runner, "MIN_LARGE_GRAPH_BYTES", 0)
        yield


def build_network(height, width, batch_size="N", opset=18, **second_conv_attributes):
    """Return a residual block whose input, intermediate value and result each have another consumer."""
    rng = np.random.default_rng(0)
    shapes = {"stem": (64, 3, 1, 1), "first": (80, 64, 3, 3), "second": (64, 80, 3, 3), "bias": (80,)}
    weights = {name: rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("f4") for name, shape in shapes.items()}
    nodes = [
        helper.make_node("Conv", ["patches", "stem"], ["start"]),
        helper.make_node("Conv", ["start", "first", "bias"], ["raw"], pads=[1] * 4),
        helper.make_node("Relu", ["raw"], ["inner"]),
        helper.make_node("Constant", [], ["second"], value=numpy_helper.from_array(weights.pop("second"))),
        helper.make_node("Conv", ["inner", "second"], ["change"], **(second_conv_attributes or {"pads": [1] * 4})),
        helper.make_node("GlobalAveragePool", ["inner"], ["pooled"]),
        helper.make_node("Add", ["inner", "pooled"], ["broadcast"]),
        helper.make_node("Add", ["change", "change" if second_conv_attributes else "start"], ["result"]),
    ]
    graph = helper.make_graph(
        nodes,
        "block",
        [helper.make_tensor_value_info("patches", onnx.TensorProto.FLOAT, [batch_size, 3, height, width])],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ("result", "broadcast")],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def count_rewritten_layers(model, height, width, patch_count=3):
    """Assert that rewriting `model` preserves its outputs, and return the number of rewritten convolutions."""
    patches = np.stack([load_ihc_image()[9 * index :, :][:height, :width] for index in range(patch_count)])
    content = model.SerializeToString()
    winograd_runner = Runner(content)
    reference_runner = Runner(content, skip_winograd=True)
    actual_outputs = winograd_runner.run_patches(patches)
    expected_outputs = reference_runner.run_patches(patches)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    assert [value.name for value in winograd_runner.inputs] == ["patches"]
    return len(winograd_runner.session.get_inputs()) - 1


@given(st.integers(3, 30), st.integers(3, 30), st.sampled_from(["N", 1, 2]), st.sampled_from([7, 13, 18]))
def test_winograd_for_any_size_batch_and_opset(height, width, batch_size, opset):
    if batch_size == "N" and height * width > 600:
        batch_size = 4  # With a dynamic batch size, convolutions on a larger feature map are not rewritten.
    assert count_rewritten_layers(build_network(height, width, batch_size, opset), height, width) == 2


@pytest.mark.parametrize(
    "attributes",
    [
        {"pads": [1] * 4, "strides": [2, 2]},
        {"pads": [2] * 4, "dilations": [2, 2]},
        {"pads": [0, 0, 2, 2]},
        {"auto_pad": "VALID"},
        {"kernel_shape": [3, 3]},
    ],
)
def test_unsupported_convolutions_not_rewritten(attributes):
    assert count_rewritten_layers(build_network(12, 12, **attributes), 12, 12) == 1


def test_rewrite_rejects_external_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(build_network(8, 8), "m.onnx", save_as_external_data=True, location="weights", size_threshold=10_000)
    with pytest.raises(Exception, match=r"(?i)external|weights"):
        Runner((tmp_path / "m.onnx").read_bytes())
    with pytest.raises(histozoo.HistozooError):
        histozoo.load("m.onnx")
