"""Every command obtains cells as `train` does: from the detector, or from external detections."""

import shutil

import histozoo
import numpy as np
import pytest
import shapely
from helpers.data import get_data_path
from helpers.files import read_table
from helpers.slides import save_slide
from histozoo import HistozooError, UsageError
from histozoo.cli.demos.neurons import simulate_section, write_class_annotations
from histozoo.conversion import optimize
from PIL import Image
from scipy.spatial.distance import cdist

CELL_OPTIONS = {"cells": True, "stain": "dab", "diameter": "12um"}
FAST_OPTIONS = {"method": "haralick+lda", "settings": {"shrinkage": 1}, "folds": 0}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A directory and its cell count. It holds one section with annotations, without them, and as a class mask."""
    directory = tmp_path_factory.mktemp("cells")
    pixels, cells = simulate_section(np.random.default_rng(0), 0.5)
    cells = {name: cells[name][(cells[name] < (576, 480)).all(axis=1)] for name in ("dying", "healthy")}
    for name in ("bare", "masks"):
        (directory / name).mkdir()
    save_slide(directory / "bare/s.tif", pixels[:480, :576], 0.5, "zlib")
    shutil.copytree(directory / "bare", directory / "marked")
    write_class_annotations(
        directory / "marked/s.geojson", {name: shapely.MultiPoint(centres) for name, centres in cells.items()}
    )
    mask = np.zeros((480, 576), np.uint8)
    for class_id, centres in enumerate(cells.values(), start=1):
        for x, y in centres.astype(int):
            mask[y - 9 : y + 10, x - 9 : x + 10] = class_id
    Image.fromarray(mask).save(directory / "masks/s_mask.png")
    return directory, sum(map(len, cells.values()))


def read_centres(table_path):
    return np.array([[float(row["x"]), float(row["y"])] for row in read_table(table_path)])


def test_features_of_detected_cells_match_annotated_cells(dataset, tmp_path):
    directory, cell_count = dataset
    tables = {}
    for name in ("marked", "bare"):
        histozoo.features(directory / name, tmp_path / f"{name}.csv", extractor="haralick", **CELL_OPTIONS)
        tables[name] = {tuple(row.values())[3:] for row in read_table(tmp_path / f"{name}.csv")}
    assert len(tables["marked"]) == cell_count
    assert tables["marked"] <= tables["bare"]


def test_optimize_uses_same_cells_as_infer(dataset, tmp_path, monkeypatch):
    directory, _ = dataset
    split_inputs = []
    original_trial = optimize.Int8Trial
    model = tmp_path / "m.onnx"
    histozoo.train(directory / "marked", model, **CELL_OPTIONS, **FAST_OPTIONS)
    histozoo.infer(model, directory / "bare", tmp_path)

    def record_trial(path, card, patches, *arguments):
        split_inputs.append(patches)
        return original_trial(path, card, patches, *arguments)

    monkeypatch.setattr(optimize, "Int8Trial", record_trial)
    with pytest.raises(HistozooError, match="no convolution"):
        histozoo.optimize(model, directory / "bare", tmp_path / "small.onnx")
    centres = read_centres(tmp_path / "s/cells.csv")
    assert len(split_inputs[0].boxes) == len(centres)
    assert cdist(centres, split_inputs[0].boxes[:, :2]).min(axis=1).max() < 1


def test_model_trained_on_detections_requires_them(dataset, tmp_path):
    directory, cell_count = dataset
    model = tmp_path / "m.onnx"
    card = histozoo.train(directory / "marked", model, detections=directory / "masks", **CELL_OPTIONS, **FAST_OPTIONS)
    assert (card.detector["name"], sum(card.training["patches"].values())) == ("detections", cell_count)
    with pytest.raises(UsageError, match="same program, with --detections"):
        histozoo.infer(model, directory / "bare", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(UsageError, match="same program, with --detections"):
        histozoo.optimize(model, directory / "bare", tmp_path / "small.onnx")
    histozoo.infer(model, directory / "bare", tmp_path / "out", detections=directory / "masks")
    assert len(read_centres(tmp_path / "out/s/cells.csv")) == cell_count


def test_class_mask_connected_components_are_cells(tmp_path):
    options = {"cells": True, "mpp": 0.25, "detections": get_data_path("awkward/class_mask.png")}
    histozoo.features(get_data_path("awkward/field.tif"), tmp_path / "x.csv", extractor="haralick", **options)
    assert len(read_table(tmp_path / "x.csv")) == 45
