"""The CLI: listings, the demo, exit statuses and error messages."""

import json
import shutil
import subprocess
import sys

import histozoo
import numpy as np
import onnx
import pytest
import tifffile
from helpers.commands import run_cli
from helpers.data import get_data_path
from helpers.files import read_table
from helpers.models import write_mean_colour_model
from helpers.patches import load_ihc_image
from helpers.slides import save_slide
from PIL import Image
from scipy.ndimage import gaussian_filter


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory, tiles):
    directory = tmp_path_factory.mktemp("files")
    write_mean_colour_model(directory).rename(directory / "model.onnx")
    (directory / "cut.onnx").write_bytes((directory / "model.onnx").read_bytes()[:500])
    (directory / "empty.onnx").touch()
    (directory / "cut.tif").write_bytes(
        save_slide(directory / "slide.tif", load_ihc_image(), 0.5).read_bytes()[:50_000]
    )
    Image.fromarray(load_ihc_image()).save(directory / "photo.jpg", dpi=(300, 300))
    newer_model = onnx.load(directory / "model.onnx")
    onnx.helper.set_model_props(newer_model, {"histozoo": '{"format_version": 99}'})
    onnx.save(newer_model, directory / "newer.onnx")
    newer_model.opset_import[0].version = 99
    onnx.save(newer_model, directory / "much-newer.onnx")
    shutil.copytree(tiles / "02_STROMA", directory / "one-class/stroma")
    shutil.copytree(tiles, directory / "tiles")
    shutil.copytree(tiles, directory / "damaged")
    (directory / "damaged/02_STROMA/cut.jpg").write_bytes((directory / "photo.jpg").read_bytes()[:3000])
    return directory


@pytest.mark.parametrize(
    ("command", "exit_status", "message"),
    [
        ("infer model.onnx missing.svs", 1, "missing.svs does not exist"),
        ("infer missing.onnx slide.tif", 1, "missing.onnx does not exist"),
        ("infer model.onnx cut.tif", 1, "cut.tif is truncated"),
        ("infer cut.onnx slide.tif", 1, "not an ONNX model, or it is truncated"),
        ("infer empty.onnx slide.tif", 1, "not an ONNX model"),
        ("infer slide.tif model.onnx", 1, "slide.tif is not an ONNX model"),
        ("infer net.onnx slide.tif", 1, "histozoo wrap"),
        ("infer newer.onnx slide.tif", 1, "Upgrade histozoo"),
        ("infer much-newer.onnx slide.tif", 1, "Upgrade histozoo"),
        ("infer model.onnx photo.jpg", 1, "with --mpp. In predict, infer and embed, --native"),
        ("infer model.onnx slide.tif --mpp 250", 2, "micrometres per pixel"),
        ("predict model.onnx missing.png", 1, "missing.png does not exist"),
        ("predict model.onnx photo.jpg", 1, "states no pixel size"),
        ("train missing --method gd-glcm", 1, "missing does not exist"),
        ("train one-class --method gd-glcm", 1, "only one class, 'stroma'"),
        ("train damaged --method gd-glcm", 1, "cut.jpg is truncated"),
        ("train tiles --method gd-glcm --model-mpp 0.5", 1, "states no pixel size"),
        ("train tiles --method gd-glcm --group P(\\d+)", 1, "must match every file name"),
        ("train tiles --method gdglcm", 2, "Did you mean 'gd-glcm'?"),
        ("train tiles --method gd-glcm --set level=8", 2, "no setting 'level'"),
        ("train tiles --method gd-glcm --set levels=9", 2, "8, 16, 32 or 64"),
        ("train tiles --method gd-glcm+logistic --set form=per-matrix", 2, "kind 'set'"),
    ],
)
def test_invalid_input_reports_one_error_without_output(input_directory, tmp_path, command, exit_status, message):
    process = run_cli(*command.split(), "-o", tmp_path / "out", cwd=input_directory)
    assert process.returncode == exit_status
    assert process.stderr.startswith("Error: ")
    assert message in process.stderr
    assert process.stderr.count("Error") == 1
    assert list(tmp_path.iterdir()) == []


def test_infer_without_mpp_metadata_requires_flag(input_directory, tmp_path):
    command = [
        "infer",
        input_directory / "model.onnx",
        get_data_path("slides/tcga-cr-7395-01a-01-ts1.svs"),
        "-o",
        tmp_path,
    ]
    assert run_cli(*command).returncode == 1
    assert run_cli(*command, "--mpp", 0.25).returncode == 0
    assert read_table(tmp_path / "summary.csv")[0]["mpp_source"] == "user"


def test_methods_lists_documented_settings():
    methods_by_name = {method["name"]: method for method in json.loads(run_cli("methods", "--json").stdout)}
    assert methods_by_name["gd-glcm"]["provider"] == "histozoo-gd-glcm"
    assert methods_by_name["haralick-mlp"]["settings"]["hidden_layers"]["default"] == 2
    assert all(
        setting["description"]
        for component in histozoo.methods(pieces=True)
        for setting in component["settings"].values()
    )
    assert "levels=8: " in run_cli("methods", "gd-glcm").stdout
    assert "logistic  (classifier" in run_cli("methods", "logistic").stdout


def test_methods_avoids_heavy_imports():
    script = "import sys, histozoo; histozoo.methods(); histozoo.methods(pieces=True); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "histozoo_gd_glcm" in modules
    assert not modules & {"numpy", "onnx", "onnxruntime", "sklearn", "torch"}


def test_info_prints_model_card(input_directory):
    card = json.loads(run_cli("info", input_directory / "model.onnx", "--json").stdout)
    assert card["class_names"] == ["red", "green", "blue"]
    assert "64 x 64 px patches at 0.5 um/px" in run_cli("info", input_directory / "model.onnx").stdout


@pytest.mark.slow
def test_demo_reruns_and_prints_overview_path(tmp_path):
    for _ in range(2):
        process = run_cli("demo", "-o", tmp_path)
        assert process.returncode == 0
    assert "workflow, not accuracy" in process.stdout
    assert np.asarray(Image.open(process.stdout.split("Open ")[1].strip())).std() > 20
    summary, predictions = histozoo.read_result(tmp_path / "results/slide")
    assert summary.unfamiliar_share < 0.03
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "slide.tif"), load_ihc_image())
    # Only the epithelium is stained with DAB, and the model's greyscale features do not encode colour.
    is_brown = gaussian_filter(load_ihc_image()[..., 0].astype(float) - load_ihc_image()[..., 2], 5) > 15
    x, y = predictions.places.astype(int).T
    assert np.mean((predictions.labels == 0) == is_brown[y, x]) > 0.93


def test_demo_preserves_existing_model(tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    assert run_cli("demo", "-o", tmp_path).returncode == 1
    assert (tmp_path / "model.onnx").read_text() == "mine"
