"""The descriptive fields of a card, and their editing."""

import hashlib
import json
import shutil
from pathlib import Path

import histozoo
import numpy as np
import onnx
import pytest
from histozoo import HistozooError, UsageError
from histozoo.model.card import format_licence, parse_card
from histozoo.model.stains import STAIN_PRESETS
from histozoo.options.commands import TrainOptions
from PIL import Image

FORMAT_1_MODEL = Path(__file__).parents[1] / "data/format-1.onnx"


@pytest.fixture
def model_path(tmp_path):
    return Path(shutil.copy(FORMAT_1_MODEL, tmp_path / "model.onnx"))


def test_describe_changes_only_given_fields(model_path):
    original = histozoo.load(model_path)
    assert (original.card.stain, original.card.authors) == ("", [])
    histozoo.describe(model_path, stain="Ki-67", organ="breast", authors="Rossi, A.; Chen, B.", species="rat")
    histozoo.describe(model_path, organ=" Gebärmutter\n", species="")
    expected_fields = {"stain": "Ki-67", "organ": "Gebärmutter", "authors": ["Rossi, A.", "Chen, B."]}
    edited = histozoo.load(model_path)
    assert edited.card.model_dump() == original.card.model_dump() | expected_fields
    assert onnx.load(model_path).graph == onnx.load(FORMAT_1_MODEL).graph
    assert b"breast" not in model_path.read_bytes()
    assert edited.sha256 == hashlib.sha256(FORMAT_1_MODEL.read_bytes()).hexdigest()
    onnx.checker.check_model(model_path)


def test_results_are_reused_after_describe(model_path, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(60, 200, (300, 300, 3), np.uint8)).save(tmp_path / "a.png")
    histozoo.infer(model_path, tmp_path / "a.png", tmp_path / "results", native=True, mask="none")
    table_path = tmp_path / "results/a/tiles.csv"
    modification_time = table_path.stat().st_mtime_ns
    histozoo.describe(model_path, description="Edited.")
    (summary,) = histozoo.infer(model_path, tmp_path / "a.png", tmp_path / "results", native=True, mask="none")
    assert (summary.status, table_path.stat().st_mtime_ns) == ("done", modification_time)


def test_other_edits_change_digest(model_path):
    histozoo.describe(model_path, organ="colon")
    model = onnx.load(model_path)
    card_fields = json.loads(model.metadata_props[0].value)
    model.metadata_props[0].value = json.dumps(card_fields | {"class_names": card_fields["class_names"][::-1]})
    onnx.save(model, model_path)
    assert histozoo.load(model_path).sha256 == hashlib.sha256(model_path.read_bytes()).hexdigest()


def test_describe_keeps_licence_of_weights(model_path):
    histozoo.describe(model_path, licence=format_licence("", "non-commercial"))
    assert histozoo.describe(model_path, licence="MIT").licence == "MIT. Pretrained weights: non-commercial."


def test_describe_rejects_other_files(tmp_path):
    with pytest.raises(UsageError, match="histozoo fetch"):
        histozoo.describe("unet.brca-m2c", organ="colon")
    (tmp_path / "cut.onnx").write_bytes(FORMAT_1_MODEL.read_bytes()[:5000])
    with pytest.raises(HistozooError, match="truncated"):
        histozoo.describe(tmp_path / "cut.onnx", organ="colon")


def test_card_with_measured_stain_under_former_key_opens():
    fields = histozoo.info(FORMAT_1_MODEL).model_dump(mode="json") | {"stain": STAIN_PRESETS[0].model_dump(mode="json")}
    assert parse_card(json.dumps(fields), "model").measured_stain == STAIN_PRESETS[0]


@pytest.mark.slow
def test_train_records_description(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(24):
        path = tmp_path / "tiles" / "ab"[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(60, 120 + 100 * (index % 2), (32, 32, 3), np.uint8)).save(path)
    fields = {
        "stain": "Ki-67",
        "task": "grading",
        "authors": ["Rossi, A."],
        "held_out_score": "F1 0.8",
        "licence": "MIT",
    }
    histozoo.train(tmp_path / "tiles", tmp_path / "a.onnx", method="haralick+lda", mpp=0.5, **fields)
    card = histozoo.info(tmp_path / "a.onnx")
    assert card.model_dump(include={*fields, "description"}) == fields | {"description": ""}


@pytest.mark.parametrize(
    ("stain", "cells", "expected"),
    [("dab", True, ("dab", "DAB")), ("H-DAB", True, (None, "H-DAB")), ("dab", False, (None, "dab"))],
)
def test_stain_option_configures_detector_only_with_its_values(stain, cells, expected):
    options = TrainOptions(method="haralick+lda", stain=stain, cells=cells)
    assert (options.stain, options.card_fields["stain"]) == expected


def test_misspelt_detector_stain_is_rejected():
    with pytest.raises(UsageError, match="--stain haematoxylin"):
        TrainOptions(cells=True, stain="hematoxylin")
