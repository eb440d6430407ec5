"""`compare` and `evaluate --model` recognise the same copies of a model's training slides."""

import hashlib
import shutil
from pathlib import Path

import histozoo
import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers.data import ROOT
from helpers.patches import load_ihc_image
from PIL import Image

OPTIONS = {"method": "haralick+lda", "folds": 0, "stain_augmentation": "never"}
# Each copy's file name and size in px. The originals are 96 px wide.
COPIES = {"0.png": 96, "1.jpg": 96, "2.jpg": 64, "3.png": 144}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The stored files of format 2, with copies of four training slides and four unseen slides."""
    directory = tmp_path_factory.mktemp("copies")
    shutil.unpack_archive(ROOT / "tests/data/format-2.tar.xz", directory)
    (directory / "copies").mkdir()
    rows = []
    for index, (name, size) in enumerate(COPIES.items()):
        original = Image.fromarray(tifffile.imread(directory / f"labelled/slide{index}.tif"))
        original.resize((size, size)).save(directory / f"copies/copy{name}", quality=75)
        Image.fromarray(load_ihc_image()[index * 100 :][:96, 410:506]).save(directory / f"copies/new{index}.png")
        rows += [(f"copy{name}", "ab"[index % 2], 48 / size), (f"new{index}.png", "ab"[index % 2], 0.5)]
    sheet = pd.DataFrame(rows, columns=["image", "label", "mpp"])
    sheet.assign(patient=sheet.index).to_csv(directory / "copies/sheet.csv", index=False)
    return directory


def find_training_slides(model, output_directory):
    summaries = histozoo.infer(model, "copies", output_directory, samples="copies/sheet.csv")
    return [summary.name for summary in summaries if summary.was_trained_on]


@pytest.fixture(autouse=True)
def _change_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)


def test_compare_and_evaluate_exclude_training_copies(tmp_path):
    histozoo.infer("slide-labels.onnx", "copies", tmp_path / "results", samples="copies/sheet.csv")
    options = {"samples": "copies/sheet.csv", "by": "label", "measures": "prob_a"}
    comparison = histozoo.compare(tmp_path / "results", tmp_path / "comparison", **options)
    assert [line.split()[0] for line in comparison.left_out] == ["copy0", "copy1", "copy2", "copy3"]
    with pytest.raises(histozoo.HistozooError, match="trained on 4 of these images"):
        histozoo.evaluate("copies/sheet.csv", tmp_path / "report", model="slide-labels.onnx")


def test_model_from_feature_files_recognises_copies(tmp_path):
    histozoo.embed("labelled", tmp_path, extractor="haralick", patch_size=32)
    (tmp_path / "labels.csv").write_text(Path("labelled/labels.csv").read_text().replace(".tif", ".h5"))
    histozoo.train(tmp_path / "labels.csv", tmp_path / "model.onnx", method="haralick+lda", folds=0)
    assert find_training_slides(tmp_path / "model.onnx", tmp_path / "results") == ["copy0", "copy1", "copy2", "copy3"]


def test_single_patch_model_recognises_copies(tmp_path):
    histozoo.train("labelled/labels.csv", tmp_path / "model.onnx", resize=True, patch_size=32, **OPTIONS)
    assert find_training_slides(tmp_path / "model.onnx", tmp_path / "results") == ["copy0", "copy1", "copy2", "copy3"]


def test_image_hashes_ignore_white_point(tmp_path):
    expected = []
    for index in range(4):
        pixels = np.pad(load_ihc_image()[index * 100 :][:96, :96], ((32, 32), (32, 32), (0, 0)), constant_values=240)
        image = Image.fromarray((pixels * (1, 0.95, 0.8)).astype(np.uint8))
        class_directory = tmp_path / "slides" / "ab"[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        image.save(class_directory / f"{index}.png")
        expected.append(hashlib.sha256(np.array(image.histogram(), "<i8").tobytes()).hexdigest()[:16])
    card = histozoo.train(tmp_path / "slides", tmp_path / "model.onnx", patch_size=32, mpp=0.5, **OPTIONS)
    assert card.image_hashes == sorted(expected)
    image.save(tmp_path / "copy.jpg")
    (summary,) = histozoo.infer(tmp_path / "model.onnx", tmp_path / "copy.jpg", tmp_path / "results", mpp=0.5)
    assert summary.was_trained_on
