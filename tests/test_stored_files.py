"""Compatibility with files that released versions wrote. Never regenerate them: add an archive for each new format.

format-1.tar.xz is from commit 6e04fb8, on the demos' data, with the slides' paths made relative. Its `expected.npz`
holds patches, and each model's outputs for them at that commit.

format-2.tar.xz is from commit cdc08d4, on simulated sections and scikit-image's IHC image, also with relative paths.
Its `expected.npz` holds each model's output for the files in `images/` with `mask="none"`. A "tinted" image is
multiplied by (1, 0.95, 0.8), and a "dim" one has half the exposure. PNG files are downsampled to save space.
"""

import gzip
import json
import shutil
from pathlib import Path

import histozoo
import numpy as np
import onnx
import pytest
from helpers.data import ROOT, get_data_path
from helpers.files import parse_probabilities, read_table
from helpers.patches import load_ihc_image
from histozoo.results.embeddings import read_embedding
from histozoo.results.feature_writers.registry import HDF5

STUDY_DIRECTORY = "study/histozoo-study"
FINE_TUNED_MODEL = f"{STUDY_DIRECTORY}/model.onnx"


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/data/format-1.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def format_2_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-2")
    shutil.unpack_archive(ROOT / "tests/data/format-2.tar.xz", directory)
    return directory


@pytest.fixture
def format_2(format_2_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(format_2_directory, tmp_path / "files"))


# In the int8 model, a value that another CPU rounds in the other direction changes by a full quantisation step.
@pytest.mark.parametrize(
    ("name", "tolerance"), [("tiles", 1e-4), ("cells", 1e-4), ("wrapped", 1e-4), ("optimized", 0.05)]
)
def test_format_1_model_outputs_unchanged(format_1, name, tolerance):
    expected = np.load("expected.npz")
    probabilities, ood_scores = histozoo.load(f"{name}.onnx").classify(expected[f"{name}_patches"])
    np.testing.assert_allclose(probabilities, expected[f"{name}_probabilities"], atol=tolerance)
    np.testing.assert_allclose(ood_scores, expected[f"{name}_unfamiliarity"], rtol=1e-3)


def test_format_1_early_card_loads():
    model = histozoo.load(ROOT / "tests/data/format-1.onnx")
    probabilities, ood_scores = model.classify(
        np.stack([load_ihc_image()[30:78, 40:88], load_ihc_image()[360:408, 180:228]])
    )
    assert (model.card.class_names, model.card.patch.mpp) == (["epithelium", "stroma"], 0.5)
    assert probabilities.argmax(axis=1).tolist() == [0, 1]
    assert ood_scores[0] < model.card.unfamiliarity_threshold


def assert_result_loads_completely(directory):
    summary, predictions = histozoo.read_result(directory)
    stored_summary = json.loads((directory / "summary.json").read_text())
    assert summary.model_dump(mode="json", exclude_unset=True) == stored_summary
    rows = read_table(next(directory.glob("*.csv")))
    np.testing.assert_allclose(predictions.probabilities, parse_probabilities(rows), atol=1e-7)
    assert predictions.places.tolist() == [[float(row["x"]), float(row["y"])] for row in rows]
    assert predictions.unfamiliar.tolist() == [row.get("unfamiliar") == "True" for row in rows]
    features = json.loads(gzip.decompress((directory / "objects.geojson.gz").read_bytes()))["features"]
    assert len(list(histozoo.stream_annotations(directory / "objects.geojson.gz"))) == len(features) > 0


@pytest.mark.parametrize("name", ["tile-result/a", "cell-result/a"])
def test_format_1_result_loads(format_1, name):
    assert_result_loads_completely(Path(name))


@pytest.mark.parametrize("directory", ["released", "released/format-2"])
@pytest.mark.parametrize(("model", "result"), [("tiles", "tile-results/glass_white"), ("cells", "cell-results/s1")])
def test_real_image_models_and_results_load(directory, model, result):
    data_directory = get_data_path(directory)
    assert_result_loads_completely(data_directory / result)
    model_sha256 = histozoo.load(data_directory / f"{model}.onnx").sha256
    assert model_sha256 == histozoo.read_result(data_directory / result)[0].run.model_sha256


@pytest.mark.parametrize(("task", "slide"), [("tile", "tissue/a.tif"), ("cell", "sections/a.tif")])
def test_format_1_slide_predictions_unchanged(format_1, task, slide):
    histozoo.infer(f"{task}s.onnx", slide, "again")
    actual, expected = (histozoo.read_result(directory)[1] for directory in ("again/a", f"{task}-result/a"))
    np.testing.assert_array_equal(actual.places, expected.places)
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-4)


def test_format_1_interrupted_run_resumes(format_1):
    (summary,) = histozoo.infer("tiles.onnx", "tissue/b.tif", "interrupted", overlap=0.5, mask="none")
    actual = read_table(Path("interrupted/b/tiles.csv"))
    expected = read_table(Path("uninterrupted-tiles.csv"))
    assert summary.status == "done"
    assert [(row["x"], row["y"], row["class"]) for row in actual] == [
        (row["x"], row["y"], row["class"]) for row in expected
    ]
    np.testing.assert_allclose(parse_probabilities(actual), parse_probabilities(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "key", "image_names"),
    [
        ("tiles.onnx", "tiles", ["tissue", "tissue-tinted"]),
        ("slide-labels.onnx", "slide-labels", ["tissue", "tissue-tinted"]),
        (FINE_TUNED_MODEL, "fine-tuned-cells", ["cells", "cells-tinted"]),
        ("fluorescence-cells.onnx", "fluorescence-cells", ["fluorescence", "fluorescence-dim"]),
    ],
)
def test_format_2_model_preprocessing_unchanged(format_2, model, key, image_names):
    expected = np.load("expected.npz")
    paths = [next(Path("images").glob(f"{name}.*")) for name in image_names]
    for name, summary in zip(image_names, histozoo.infer(model, paths, "again", mask="none"), strict=True):
        actual = histozoo.read_result(summary.folder)[1]
        np.testing.assert_allclose(actual.places, expected[f"{key} {name} coordinates"], atol=0.05, err_msg=name)
        np.testing.assert_allclose(actual.probabilities, expected[f"{key} {name} probabilities"], atol=1e-3)


def test_format_2_cards_load_without_loss(format_2):
    for path in Path().rglob("*.onnx"):
        expected = json.loads({entry.key: entry.value for entry in onnx.load(path).metadata_props}["histozoo"])
        actual = histozoo.info(path).model_dump(mode="json", exclude_unset=True)
        assert (actual, actual["format_version"]) == (expected, 2)
    assert histozoo.info(FINE_TUNED_MODEL).detector["taught"]


@pytest.mark.parametrize(
    ("results_directory", "measure"),
    [
        ("tile-results", "share_stroma"),
        ("detect-results", "per_mm2_cell"),
        (f"{STUDY_DIRECTORY}/results", "share_dying"),
    ],
)
def test_format_2_results_load_and_compare(format_2, results_directory, measure):
    names = [f"rat{index}" for index in range(4)]
    for name in names:
        assert_result_loads_completely(Path(results_directory, name))
    comparison = histozoo.compare(
        results_directory, "again", samples=f"{STUDY_DIRECTORY}/samples.csv", by="group", measures=measure
    )
    expected = [float(row[measure]) for row in read_table(Path(results_directory, "summary.csv"))]
    assert comparison.left_out == []
    assert [float(row["mean"]) for row in read_table(Path("again/groups.csv"))] == pytest.approx(
        [np.mean(expected[:2]), np.mean(expected[2:])], rel=1e-3
    )


def test_format_2_embedding_loads_and_trains(format_2):
    record = read_embedding(HDF5, Path("embedding/slide0.h5"))
    assert record.model_dump(mode="json", exclude_unset=True) == json.loads(HDF5.read_record(record.file))
    Path("embedding/labels.csv").write_text(Path("labelled/labels.csv").read_text().replace(".tif", ".h5"))
    card = histozoo.train("embedding/labels.csv", "again.onnx", method="haralick+lda", folds=0)
    assert card.slide_fingerprints == histozoo.info("slide-labels.onnx").slide_fingerprints


def assert_study_opens_and_runs(directory):
    stored_rows = read_table(directory / "histozoo-study/results/summary.csv")
    stored_settings = json.loads((directory / "histozoo-study/study.json").read_text())
    study = histozoo.Study(directory)
    assert (stored_settings.pop("cells"), stored_settings.pop("keeps_corrections")) == (True, True)
    stored_classes = stored_settings.pop("classes")
    assert study.settings.model_dump(mode="json", include=set(stored_settings)) == stored_settings
    assert stored_classes.items() <= study.settings.model_dump(mode="json")["classes"].items()
    assert (study.job.name, all(map(study.is_corrected, study.images)), study.get_measure()) == ("cells", True, None)
    assert histozoo.Study(directory).settings == study.settings
    for (values, _), row in zip(study.format_results().values(), stored_rows, strict=True):
        assert [values[name].split()[0] for name in study.classes] == [row[f"count_{name}"] for name in study.classes]
    assert [summary.cells for summary, _ in study.results().values()] == [int(row["cells"]) for row in stored_rows]
    model_content = study.model.read_bytes()
    study.sheet.edit(study.images, group="")  # the comparison's plots would take most of this test's time
    study.run()
    actual_rows = read_table(study.export(directory.parent) / "results/summary.csv")
    assert study.model.read_bytes() == model_content
    assert [(row["name"], row["status"]) for row in actual_rows] == [(row["name"], "done") for row in stored_rows]
    expected_counts = [int(row["cells"]) for row in stored_rows]
    assert [int(row["cells"]) for row in actual_rows] == pytest.approx(expected_counts, rel=0.03)


def test_format_2_study_opens_and_runs(format_2):
    assert_study_opens_and_runs(Path("study"))


def test_format_2_real_study_and_detections_load(tmp_path):
    data_directory = get_data_path("released/format-2")
    assert_result_loads_completely(data_directory / "detect-results/s1")
    assert_study_opens_and_runs(shutil.copytree(data_directory / "study", tmp_path / "study"))
