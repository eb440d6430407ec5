"""`wrap` with ONNX networks of other layouts, and with segmentation networks."""

import histozoo
import numpy as np
import onnxruntime
import pytest
from helpers.networks import MEAN_POOLING_BODY, write_network_from_text, write_segmentation_network
from helpers.patches import load_ihc_image, make_sample_patches
from histozoo import HistozooError, UsageError
from histozoo.cli.commands import cli
from scipy.special import expit, softmax

PATCHES = make_sample_patches(8, 8)
MEANS = PATCHES.mean(axis=(1, 2))
WEIGHTS = np.array([[1, -2], [3, 1], [-2, 1]]) / 100
LOGITS_BODY = "p = GlobalAveragePool(x) f = Flatten(p) s = MatMul(f, w)"


def wrap_and_classify(network_path, **options):
    histozoo.wrap(network_path, network_path.with_name("model.onnx"), **{"classes": ["a", "b"]} | options)
    return histozoo.load(network_path.with_name("model.onnx")).classify(PATCHES)[0]


@pytest.mark.parametrize(("element_type", "options"), [("float", {"std": [0.5, 0.25, 1]}), ("uint8", {})])
def test_channels_last_input(tmp_path, element_type, options):
    body = "c = Cast<to = 1>(x) m = ReduceMean<axes = [1, 2], keepdims = 0>(c) s = MatMul(m, w) y = Softmax(s)"
    path = write_network_from_text(tmp_path / "n.onnx", body, f"{element_type}[N,8,8,3] x", "float[N,2] y", w=WEIGHTS)
    inputs = MEANS / 255 / options["std"] if options else MEANS
    np.testing.assert_allclose(wrap_and_classify(path, **options), softmax(inputs @ WEIGHTS, axis=1), atol=1e-5)


@pytest.mark.parametrize(
    ("tail", "outputs", "logits"),
    [
        ("y = Sigmoid(s)", "float[N,1] y", False),
        ("q = Squeeze(s) y = Sigmoid(q)", "float[N] y", False),
        ("y = Cast<to = 11>(s)", "double[N,1] y", True),
    ],
)
def test_single_score_gives_two_classes(tmp_path, tail, outputs, logits):
    path = write_network_from_text(tmp_path / "n.onnx", f"{LOGITS_BODY} {tail}", outputs=outputs, w=WEIGHTS[:, :1])
    positive = expit(MEANS @ WEIGHTS[:, 0])
    np.testing.assert_allclose(wrap_and_classify(path, logits=logits), np.c_[1 - positive, positive], atol=1e-5)


def test_single_logit_is_not_taken_for_a_probability(tmp_path):
    """It is between 0 and 1 for both self-test patches."""
    body = f"{LOGITS_BODY} y = Identity(s)"
    path = write_network_from_text(tmp_path / "n.onnx", body, outputs="float[N,1] y", w=WEIGHTS[:, :1] / 10)
    with pytest.raises(HistozooError, match=r"between 0 and 1.*--logits"):
        wrap_and_classify(path)


@pytest.mark.parametrize(
    ("tail", "outputs"),
    [
        ("label = ArgMax<axis = 1, keepdims = 0>(s) y = Softmax(s)", "int64[N] label, float[N,2] y"),
        ("i = ArgMax<axis = 1>(s) label = Cast<to = 1>(i) y = Softmax(s)", "float[N,1] label, float[N,2] y"),
        (
            "label = ArgMax<axis = 1>(s) q = Softmax(s) y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(q)",
            "int64[N,1] label, seq(map(int64, float)) y",
        ),
    ],
)
def test_label_output_before_scores(tmp_path, tail, outputs):
    path = write_network_from_text(tmp_path / "n.onnx", f"{LOGITS_BODY} {tail}", outputs=outputs, w=WEIGHTS)
    np.testing.assert_allclose(wrap_and_classify(path), softmax(MEANS @ WEIGHTS, axis=1), atol=1e-5)


def test_weights_inside_a_branch(tmp_path):
    body = """p = GlobalAveragePool(x) f = Flatten(p) c = Constant<value = bool {1}>() y = If(c) <
        then_branch = first () => (float[N,2] a) { a = MatMul(f, w) },
        else_branch = second () => (float[N,2] b) { b = MatMul(f, w) }>"""
    path = write_network_from_text(tmp_path / "n.onnx", body, outputs="float[N,2] y", w=WEIGHTS)
    np.testing.assert_allclose(wrap_and_classify(path, logits=True), softmax(MEANS @ WEIGHTS, axis=1), atol=1e-5)


def test_network_output_selects_scores(tmp_path):
    body = f"{LOGITS_BODY} y = Neg(s)"
    path = write_network_from_text(tmp_path / "n.onnx", body, outputs="float[N,2] s, float[N,2] y", w=WEIGHTS)
    actual = wrap_and_classify(path, logits=True, network_output="y")
    np.testing.assert_allclose(actual, softmax(-MEANS @ WEIGHTS, axis=1), atol=1e-5)
    with pytest.raises(UsageError, match="Choose from: s, y"):
        wrap_and_classify(path, network_output="z")


@pytest.mark.parametrize(
    ("body", "outputs", "options", "message"),
    [
        ("y = ArgMax<axis = 1>(x)", "int64[N,1,8,8] y", {}, "ArgMax"),
        (MEAN_POOLING_BODY, "float[N,3] y", {"classes": None}, "--classes needs"),
        (MEAN_POOLING_BODY, "float[N,3] y", {"margin": 2}, "--margin is for segmentation"),
        ("y = Identity(x)", "float[N,3,8,8] y", {"margin": 4}, "--margin must be"),
        ("y = MaxPool<kernel_shape = [2, 2]>(x)", "float[N,3,7,7] y", {}, "8 px to 7 px"),
    ],
)
def test_unusable_network_is_refused(tmp_path, body, outputs, options, message):
    path = write_network_from_text(tmp_path / "n.onnx", body, outputs=outputs)
    with pytest.raises(HistozooError, match=message):
        wrap_and_classify(path, **{"classes": list("abc"), "logits": True} | options)
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize(
    ("network_options", "patch_size", "stride", "crop"),
    [
        ({"opset": 11}, 64, 1, 0),
        ({"upsample": False, "tail": "y = Transpose<perm = [0, 2, 3, 1]>(s)"}, 96, 4, 0),
        ({"padding": 0, "class_count": 1}, 84, 1, 10),
    ],
    ids=["padded", "strided and channels last", "unpadded with one logit"],
)
def test_segmentation_equals_one_run_on_the_whole_image(tmp_path, caplog, network_options, patch_size, stride, crop):
    network_path = write_segmentation_network(tmp_path / "n.onnx", **network_options)
    classes = "ab" if network_options.get("class_count") == 1 else "abc"
    flags = f"--classes {','.join(classes)} --std 1 --logits --mpp 0.5 --patch-size {patch_size}"
    cli.main(["wrap", str(network_path), "-o", str(tmp_path / "m.onnx"), *flags.split()], standalone_mode=False)
    layout = histozoo.info(tmp_path / "m.onnx").pixel_layout
    assert layout.stride == stride
    assert 10 <= layout.margin <= 20
    assert not caplog.records

    pixels = load_ihc_image()[:120, :200]
    (summary,) = histozoo.infer(tmp_path / "m.onnx", pixels, tmp_path / "out", mpp=0.5, mask="none")
    padded_pixels = np.pad(pixels, [(layout.margin,) * 2] * 2 + [(0, 0)], "reflect")
    session = onnxruntime.InferenceSession(network_path, providers=["CPUExecutionProvider"])
    logits = session.run(None, {"x": padded_pixels.transpose(2, 0, 1)[None] / np.float32(255)})[0][0]
    logits = logits.transpose(2, 0, 1) if "tail" in network_options else logits
    start = (layout.margin - crop) // stride
    logits = logits[:, start : start + 120 // stride, start : start + 200 // stride]
    expected = logits[0] > 0 if len(logits) == 1 else logits.argmax(axis=0)
    assert len(np.unique(expected)) > 1
    np.testing.assert_array_equal(histozoo.read_result(summary.folder)[1].label_image.levels[0], expected + 1)


def test_segmentation_with_global_context_warns_of_seams(tmp_path, caplog, monkeypatch):
    network_path = write_segmentation_network(tmp_path / "n.onnx", tail="g = GlobalAveragePool(s) y = Sub(s, g)")
    monkeypatch.setattr("histozoo.conversion.wrap.DEFAULT_WINDOW_SIZE_PX", 64)
    card = histozoo.wrap(network_path, tmp_path / "m.onnx", classes=list("abc"), logits=True, std=[1])
    assert (card.patch.height, card.pixel_layout.margin) == (64, 16)
    assert card.settings["seam_difference"] > 0
    assert "may leave seams" in caplog.text
