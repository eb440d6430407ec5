"""`wrap` with bioimage.io packages, against `bioimageio.core`."""

import shutil

import histozoo
import numpy as np
import pytest
import yaml
from helpers.networks import write_network_from_text, write_segmentation_network
from helpers.patches import load_ihc_image
from histozoo import HistozooError

core = pytest.importorskip("bioimageio.core")

PIXELS = load_ihc_image()[:64, :64]
OTHER_PIXELS = load_ihc_image()[100:164, 200:264]
RGB_AXIS = {"type": "channel", "channel_names": ["r", "g", "b"]}
CLASS_AXES = [{"type": "batch"}, {"type": "channel", "channel_names": ["no", "yes"]}]
SOFTMAX = {"id": "softmax"}
SCALE_TO_ONE = {"id": "scale_linear", "kwargs": {"gain": 1 / 255}}
METADATA = {
    "type": "model",
    "name": "Gland finder",
    "description": "Finds\nglands.",
    "authors": [{"name": "Doe, Jane"}],
    "cite": [{"text": "Doe 2026.", "doi": "10.1000/182"}],
    "license": "CC-BY-4.0",
    "documentation": "README.md",
    "weights": {"onnx": {"source": "weights.onnx", "opset_version": 13}},
}


def make_input_axes(letters, channel_axis=RGB_AXIS, size=64):
    space_axis = {"type": "space", "size": size, "unit": "nanometer", "scale": 500}
    return [{"type": "batch"}, *(channel_axis if letter == "c" else space_axis | {"id": letter} for letter in letters)]


def write_classifier(directory, letters="cyx", score_count=2):
    """Write a network whose scores depend on every pixel and on its position."""
    shape = ",".join("3" if letter == "c" else "64" for letter in letters)
    weights = np.random.default_rng(0).normal(0, 0.01, (3 * 64 * 64, score_count))
    body = "f = Flatten(x) y = MatMul(f, w)"
    write_network_from_text(directory / "weights.onnx", body, f"float[N,{shape}] x", "float[N,?] y", w=weights)


def write_description(directory, input_fields=(), output_fields=(), **fields):
    description = METADATA | {
        "format_version": "0.5.9",
        "inputs": [{"id": "raw", "axes": make_input_axes("cyx"), **dict(input_fields)}],
        "outputs": [{"id": "scores", "axes": CLASS_AXES, "postprocessing": [SOFTMAX], **dict(output_fields)}],
    }
    (directory / "README.md").write_text("# Validation")
    (directory / "rdf.yaml").write_text(yaml.safe_dump(description | fields))
    return directory / "rdf.yaml"


def predict_with_core(description_path, values):
    description = core.load_model_description(description_path, perform_io_checks=False)
    sample = core.digest_spec.create_sample_for_model(description, inputs={"raw": values.astype(np.float32)})
    pipeline = core.create_prediction_pipeline(description, devices=["CPUExecutionProvider"])
    pipeline.load()  # a `with` block would end in a slow garbage collection
    prediction = pipeline.predict_without_blocking(sample, skip_input_padding=True, skip_output_cropping=True)
    return prediction.members["scores"].data.to_numpy()


def run_model(path, pixels):
    return histozoo.load(path).runner.run_patches(pixels[None])[0]


@pytest.mark.parametrize(
    ("letters", "preprocessing"),
    [
        (
            "cyx",
            [
                {
                    "id": "fixed_zero_mean_unit_variance",
                    "kwargs": {"axis": "channel", "mean": [180, 150, 120], "std": [40, 50, 60]},
                }
            ],
        ),
        (
            "yxc",
            [
                {"id": "clip", "kwargs": {"min": 90, "max": 200}},
                {"id": "scale_linear", "kwargs": {"axis": "channel", "gain": [0.01, 0.02, 0.005], "offset": -1}},
            ],
        ),
        ("cxy", [{"id": "zero_mean_unit_variance", "kwargs": {"axes": ["x", "y"]}}]),
        (
            "cyx",
            [
                {
                    "id": "scale_range",
                    "kwargs": {"axes": ["y", "x", "channel"], "min_percentile": 1, "max_percentile": 99.8},
                }
            ],
        ),
    ],
)
def test_classifier_equals_bioimageio_core(tmp_path, letters, preprocessing):
    write_classifier(tmp_path, letters)
    axes = make_input_axes(letters, {"type": "channel", "channel_names": ["blue", "green", "red"]})
    path = write_description(tmp_path, {"axes": axes, "preprocessing": preprocessing})
    card = histozoo.wrap(path, tmp_path / "model.onnx")
    assert (card.class_names, card.patch.mpp) == (["no", "yes"], 0.5)
    expected = predict_with_core(path, PIXELS[..., ::-1].transpose(["yxc".index(letter) for letter in letters])[None])
    assert expected.min() > 0.01
    np.testing.assert_allclose(run_model(tmp_path / "model.onnx", PIXELS), expected, atol=1e-5)


def test_segmentation_zip_with_test_tensors_and_metadata(tmp_path):
    directory = tmp_path / "package"
    directory.mkdir()
    write_segmentation_network(directory / "weights.onnx", class_count=1)
    map_axes = [
        {
            "type": "space",
            "id": name,
            "size": {"tensor_id": "raw", "axis_id": name},
            "halo": 20,
            "unit": "nanometer",
            "scale": 500,
        }
        for name in "yx"
    ]
    input_fields = {"axes": make_input_axes("cyx", size={"min": 64, "step": 16}), "preprocessing": [SCALE_TO_ONE]}
    output_fields = {
        "axes": [{"type": "batch"}, {"type": "channel", "channel_names": ["gland"]}, *map_axes],
        "postprocessing": [{"id": "sigmoid"}],
    }
    path = write_description(directory, input_fields, output_fields)
    test_input = PIXELS.transpose(2, 0, 1)[None]
    test_output = predict_with_core(path, test_input)
    window = load_ihc_image()[:128, :128]
    expected = predict_with_core(path, window.transpose(2, 0, 1)[None])
    np.save(directory / "in.npy", test_input)
    np.save(directory / "out.npy", test_output)
    write_description(
        directory,
        input_fields | {"test_tensor": {"source": "in.npy"}},
        output_fields | {"test_tensor": {"source": "out.npy"}},
    )

    card = histozoo.wrap(
        shutil.make_archive(tmp_path / "package", "zip", tmp_path, "package"),
        tmp_path / "m.onnx",
        organ="colon",
        patch_size=128,
    )
    assert (card.unit, card.class_names, card.pixel_layout.margin) == ("pixel", ["not gland", "gland"], 32)
    assert (card.description, card.authors, card.organ) == ("Gland finder: Finds glands.", ["Doe, Jane"], "colon")
    assert (card.licence, card.citation) == ("CC-BY-4.0", "Doe 2026. doi:10.1000/182")
    np.testing.assert_allclose(run_model(tmp_path / "m.onnx", window)[:, 1:], expected, atol=1e-5)

    np.save(directory / "out.npy", test_output + 0.01)
    with pytest.raises(HistozooError, match=r"test output .* by up to 0\.01"):
        histozoo.wrap(directory, tmp_path / "other.onnx")


@pytest.mark.filterwarnings("ignore:'lazy' computation")
def test_format_0_4_equals_bioimageio_core(tmp_path):
    write_classifier(tmp_path, score_count=1)
    standardise = {"mode": "fixed", "axes": "xy", "mean": [180, 150, 120], "std": [40, 50, 60]}
    path = write_description(
        tmp_path,
        format_version="0.4.10",
        timestamp="2026-01-01T00:00:00",
        test_inputs=["in.npy"],
        test_outputs=["out.npy"],
        inputs=[
            {
                "name": "raw",
                "axes": "bcyx",
                "data_type": "float32",
                "shape": [1, 3, 64, 64],
                "preprocessing": [{"name": "zero_mean_unit_variance", "kwargs": standardise}],
            }
        ],
        outputs=[
            {
                "name": "scores",
                "axes": "bc",
                "data_type": "float32",
                "shape": [1, 1],
                "postprocessing": [{"name": "sigmoid"}],
            }
        ],
    )
    np.save(tmp_path / "in.npy", PIXELS.transpose(2, 0, 1)[None])
    np.save(tmp_path / "out.npy", np.zeros((1, 1), np.float32))
    np.save(tmp_path / "out.npy", predict_with_core(path, PIXELS.transpose(2, 0, 1)[None]))
    histozoo.wrap(tmp_path, tmp_path / "model.onnx", classes=["no", "yes"], mpp=0.5)
    expected = predict_with_core(path, OTHER_PIXELS.transpose(2, 0, 1)[None])
    np.testing.assert_allclose(run_model(tmp_path / "model.onnx", OTHER_PIXELS)[:, 1:], expected, atol=1e-5)


def test_exported_package_is_imported_with_its_white_balance(tmp_path):
    original = histozoo.load("gd-glcm.kather2016")
    histozoo.export(original, tmp_path / "package", to="bioimageio")
    card = histozoo.wrap(tmp_path / "package", tmp_path / "model.onnx")
    assert (card.patch, card.class_names) == (original.card.patch, original.card.class_names)
    np.testing.assert_allclose(card.self_test.probabilities, original.card.self_test.probabilities, atol=1e-5)


PER_IMAGE_STEP = {"id": "scale_range", "kwargs": {"axes": ["y", "x"]}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"input_fields": {"preprocessing": [{"id": "zero_mean_unit_variance"}]}},
            "zero_mean_unit_variance .* data set",
        ),
        (
            {"input_fields": {"preprocessing": [PER_IMAGE_STEP]}, "output_fields": {"axes": make_input_axes("cyx")}},
            "scale_range .* seams",
        ),
        (
            {"input_fields": {"preprocessing": [{"id": "clip", "kwargs": {"max_percentile": 99}}]}},
            "clip .* percentiles",
        ),
        ({"input_fields": {"preprocessing": [SCALE_TO_ONE | {"kwargs": {"power": 2}}]}}, "power is unknown"),
        ({"input_fields": {"preprocessing": [SCALE_TO_ONE], "data": {"type": "uint8"}}}, "rounds the values to uint8"),
        ({"input_fields": {"data": {"range": [0, 1]}}}, "range 0 to 1"),
        ({"input_fields": {"axes": make_input_axes("czyx")}}, "axes batch, channel, z, y, x"),
        (
            {"input_fields": {"axes": make_input_axes("cyx", {"type": "channel", "channel_names": ["dapi"]})}},
            "1-channel",
        ),
        ({"output_fields": {"postprocessing": [{"id": "stardist_postprocessing"}]}}, "step stardist_postprocessing"),
        ({"weights": {"torchscript": {"source": "weights.pt"}}}, "no ONNX weights, only torchscript"),
        ({"weights": {"onnx": {"source": "../weights.onnx"}}}, "outside the package"),
        ({"weights": {"onnx": {"source": "weights.onnx", "sha256": "0" * 64}}}, "sha256"),
        ({"format_version": "0.3.6"}, "format_version 0.3.6"),
        ({"inputs": "raw"}, "not a valid bioimage.io model"),
    ],
)
def test_unsupported_package_is_refused_by_name(tmp_path, arguments, message):
    write_classifier(tmp_path)
    with pytest.raises(HistozooError, match=message):
        histozoo.wrap(write_description(tmp_path, **arguments), tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


def test_std_replaces_the_preprocessing(tmp_path):
    write_classifier(tmp_path)
    path = write_description(tmp_path, {"preprocessing": [SCALE_TO_ONE]})
    expected = predict_with_core(path, PIXELS.transpose(2, 0, 1)[None])
    write_description(tmp_path, {"preprocessing": [{"id": "scale_range"}]})
    histozoo.wrap(path, tmp_path / "model.onnx", std=[1])
    np.testing.assert_allclose(run_model(tmp_path / "model.onnx", PIXELS), expected, atol=1e-5)
    with pytest.raises(HistozooError, match="also an input"):
        histozoo.wrap(path, tmp_path / "weights.onnx", std=[1])
