"""The model file and its card, `wrap` and `predict`."""

import json

import histozoo
import numpy as np
import onnx
import pytest
from helpers.commands import run_cli
from helpers.files import read_table
from helpers.models import COLOURS, run_onnx, write_mean_colour_model, write_mean_colour_network
from helpers.networks import MEAN_POOLING_BODY, write_network_from_text
from helpers.patches import load_ihc_image, make_sample_patches, to_nchw
from histozoo import HistozooError, UsageError
from PIL import Image
from scipy.special import softmax


def test_model_file_format(tmp_path):
    model = onnx.load(write_mean_colour_model(tmp_path))
    onnx.checker.check_model(model, full_check=True)
    assert [onnx.helper.printable_value_info(value) for value in [*model.graph.input, *model.graph.output]] == [
        "%patches[FLOAT, Nx3x64x64]",
        "%probabilities[FLOAT, Nx3]",
    ]
    assert model.ir_version == 10
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    card = json.loads(model.metadata_props[0].value)
    assert card["format_version"] == 3
    assert card["class_names"] == list(COLOURS)
    assert card["patch"]["field_um"] == [32, 32]


@pytest.mark.slow
@pytest.mark.parametrize("opset", [9, 13, 21])
@pytest.mark.parametrize("scale", [1, 255])
def test_wrap_adds_normalisation_and_softmax(tmp_path, opset, scale):
    mean = np.array([0.485, 0.456, 0.406])
    std = np.array([0.229, 0.224, 0.225])
    flags = ["--mean", ",".join(map(str, mean * scale)), "--std", ",".join(map(str, std * scale)), "--logits"]
    network = write_network_from_text(tmp_path / "net.onnx", MEAN_POOLING_BODY, opset=opset)
    assert (
        run_cli("wrap", network, "--classes", "a, b,c", "--mpp", 0.5, "-o", tmp_path / "m.onnx", *flags).returncode == 0
    )
    patches = make_sample_patches(8, 8)
    expected = softmax(((patches / 255 - mean) / std).mean(axis=(1, 2)), axis=1)
    np.testing.assert_allclose(run_onnx(tmp_path / "m.onnx", to_nchw(patches)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "inputs", "outputs", "batch_size"),
    [
        (MEAN_POOLING_BODY, "float[1,3,8,8] x", "float[1,3] y", "N"),
        ("y = GlobalAveragePool(x)", "float[N,3,H,W] x", "float[N,3,1,1] y", "N"),
        (
            "p = GlobalAveragePool(x) s = Constant<value = int64[2] {1, 3}>() y = Reshape(p, s)",
            "float[1,3,8,8] x",
            "float[1,3] y",
            1,
        ),
        (
            "p = GlobalAveragePool(x) s = Constant<value = int64[2] {4, 3}>() y = Reshape(p, s)",
            "float[4,3,8,8] x",
            "float[4,3] y",
            4,
        ),
    ],
)
def test_wrap_fixed_batch_and_dynamic_size(tmp_path, body, inputs, outputs, batch_size):
    network = write_network_from_text(tmp_path / "net.onnx", body, inputs, outputs)
    histozoo.wrap(network, tmp_path / "m.onnx", classes=list("abc"), logits=True, patch_size=8)
    model = histozoo.load(tmp_path / "m.onnx")
    patches = make_sample_patches(8, 8)
    assert model.runner.input.shape == [batch_size, 3, 8, 8]
    np.testing.assert_allclose(model.classify(patches)[0], softmax(patches.mean(axis=(1, 2)), axis=1), atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("float[N,3,8,8] x", {"classes": list("abc")}, "--logits"),
        ("float[N,3,8,8] x", {"classes": list("ab"), "logits": True}, "3 values .* names 2"),
        ("float[N,3,8,8] x", {"classes": list("aab"), "logits": True}, "different names"),
        ("float[N,8,8,4] x", {"classes": list("abc")}, r"\[N, 3, height, width\]"),
        ("float[N,3,H,W] x", {"classes": list("abc")}, "--patch-size"),
    ],
)
def test_wrap_rejects_invalid_network_or_options(tmp_path, inputs, options, message):
    with pytest.raises(HistozooError, match=message):
        histozoo.wrap(
            write_network_from_text(tmp_path / "net.onnx", MEAN_POOLING_BODY, inputs), tmp_path / "m.onnx", **options
        )
    assert not (tmp_path / "m.onnx").exists()


def save_with_external_data(model, path):
    options = {"location": "weights.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **options)


def make_network_with_weights(path):
    network = onnx.load(write_network_from_text(path, "p = GlobalAveragePool(x) f = Flatten(p) y = MatMul(f, w)"))
    network.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(3, dtype="f") / 50, "w"))
    return network


def test_wrap_embeds_external_weights(tmp_path):
    save_with_external_data(make_network_with_weights(tmp_path / "net.onnx"), tmp_path / "net.onnx")
    histozoo.wrap(tmp_path / "net.onnx", tmp_path / "m.onnx", classes=list("abc"), logits=True)
    (tmp_path / "weights.bin").unlink()
    assert histozoo.info(tmp_path / "m.onnx").class_names == list("abc")


@pytest.mark.parametrize("location", ["weights.bin", "{folder}/weights.bin", "../..{folder}/weights.bin"])
def test_load_rejects_external_data(tmp_path, monkeypatch, location):
    """A model file must not cause any other file to be read."""
    onnx.save(make_network_with_weights(tmp_path / "net.onnx"), tmp_path / "net.onnx")
    histozoo.wrap(tmp_path / "net.onnx", tmp_path / "m.onnx", classes=list("abc"), logits=True)
    save_with_external_data(onnx.load(tmp_path / "m.onnx"), tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(HistozooError, match="cannot load"):
        histozoo.load("m.onnx")


def test_modified_weights_fail_self_test(tmp_path):
    path = write_mean_colour_model(tmp_path)
    path.write_bytes(path.read_bytes().replace(np.float32(0.05).tobytes(), np.float32(0.07).tobytes()))
    with pytest.raises(HistozooError, match="self-test"):
        histozoo.load(path)


def test_wrap_rejects_input_as_output(tmp_path):
    network = write_mean_colour_network(tmp_path / "net.onnx", 8)
    with pytest.raises(HistozooError, match="also an input"):
        histozoo.wrap(network, network, classes=list("abc"), logits=True)
    with pytest.raises(UsageError, match="--mpp"):
        histozoo.wrap(network, tmp_path / "m.onnx", classes=list("abc"), mpp=0)


def test_predict_continues_after_unreadable_image(tmp_path):
    image_directory = tmp_path / "images/deep"
    image_directory.mkdir(parents=True)
    for name, colour in COLOURS.items():
        Image.new("RGB", (64, 64), colour).save(image_directory / f"{name}.PNG", dpi=(300, 300))
    (image_directory / "cut.png").write_bytes((image_directory / "red.PNG").read_bytes()[:90])
    for system_file in ("Thumbs.db", ".DS_Store", "._red.png"):
        (image_directory / system_file).write_text("x")
    process = run_cli("predict", write_mean_colour_model(tmp_path), tmp_path / "images", "-o", tmp_path / "table.csv")
    assert process.returncode == 1
    assert "cut.png is truncated" in process.stderr
    table = read_table(tmp_path / "table.csv")
    assert list(table[0]) == ["path", "class", "prob_red", "prob_green", "prob_blue"]
    assert [row["class"] for row in table] == ["blue", "", "green", "red"]


def test_predict_averages_tiles_by_area(tmp_path):
    model = write_mean_colour_model(tmp_path)
    pixels = load_ihc_image()[:64, :96].copy()
    pixels[:, 64:] = COLOURS["blue"]
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    with pytest.raises(HistozooError, match="no pixel size"):
        histozoo.predict(model, tmp_path / "wide.png")
    tile_probabilities = softmax(0.05 * np.array([pixels[:, :64].mean(axis=(0, 1)), COLOURS["blue"]]), axis=1)
    actual = histozoo.predict(model, tmp_path / "wide.png", native=True).probabilities[0]
    np.testing.assert_allclose(actual, np.average(tile_probabilities, axis=0, weights=[2, 1]), atol=1e-5)
