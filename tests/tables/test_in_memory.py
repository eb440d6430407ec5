"""Arrays and DataFrames give the same results as the equivalent files, and results convert to DataFrames."""

import pickle
import tempfile
from pathlib import Path

import histozoo
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from helpers.patches import load_ihc_image
from histozoo import Drawn, HistozooError
from histozoo.cells.external import read_external_detections
from histozoo.cli.demos.neurons import MPP, simulate_section
from histozoo.tables.in_memory import to_detections_path, to_image_paths, to_table_path
from histozoo.tables.sidecars import SidecarIndex
from histozoo.tables.table import read_table
from histozoo.testing import sample_patches
from PIL import Image
from skimage.draw import disk

METHOD = "haralick+lda"


@pytest.fixture(scope="module")
def patch_frame():
    patches, labels = sample_patches()
    names = np.array(["epithelium", "<b>stroma"])[labels]
    return pd.DataFrame({"image": list(patches), "label": names, "Patient No.": np.arange(len(labels)) % 4})


@pytest.fixture(scope="module")
def model(patch_frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiles.onnx"
    histozoo.train(patch_frame, path, method=METHOD, mpp=0.5, folds=2)
    return path


def test_dataframe_paths_relative_to_working_directory(patch_frame, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [f"image-{number}" for number in range(1, len(patch_frame) + 1)]
    for name, patch in zip(names, patch_frame["image"], strict=True):
        Image.fromarray(patch).save(f"{name}.png")
    card = histozoo.train(patch_frame.assign(image=names), "files.onnx", method=METHOD, mpp=0.5, folds=2)
    assert (card.training["groups"], card.scores) == (4, histozoo.info(model).scores)
    assert "&lt;b&gt;stroma" in card._repr_html_()


@pytest.mark.parametrize(
    "convert_pixels", [np.asarray, lambda rgb: rgb / 255, lambda rgb: rgb.astype(int), Image.fromarray]
)
def test_array_matches_image_file(model, tmp_path, convert_pixels):
    pixels = load_ihc_image()[:128, :160]
    Image.fromarray(pixels).save(tmp_path / "field.png")
    histozoo.infer(model, tmp_path / "field.png", tmp_path, mpp=0.5)
    (summary,) = histozoo.infer(model, convert_pixels(pixels), tmp_path, mpp=0.5)
    assert (summary.name, summary.tiles) == ("image", 20)
    assert (tmp_path / "image/tiles.csv").read_bytes() == (tmp_path / "field/tiles.csv").read_bytes()
    assert not list(Path(tempfile.gettempdir()).glob(Path(summary.slide).parents[1].name))


@pytest.mark.parametrize(
    "invalid_array", [np.full((64, 64, 3), 200.0), np.zeros((3, 64, 64), np.uint8), np.full((64, 64), 999)]
)
def test_non_image_array_rejected(model, invalid_array):
    with pytest.raises(HistozooError, match="is not an image"):
        histozoo.predict(model, invalid_array, mpp=0.5)


def test_in_memory_mask_roi_and_sample_sheet(model, tmp_path):
    images = [load_ihc_image()[:128, :128], load_ihc_image()[256:384, 128:256]]
    mask = np.tile([True, False], (2, 1))
    sample_sheet = pd.DataFrame({"Rat": ["r1", "r2"]}, index=pd.Index(["image-1", "image-2"], name="slide"))
    regions = [Drawn(shapely.box(0, 0, 128, 32), None, name="top")]
    results = histozoo.infer(model, images, tmp_path, mpp=0.5, mask=mask, roi=regions, samples=sample_sheet)
    assert results.to_frame()["tiles"].tolist() == [2, 2]
    assert list(results.to_frame()) == list(pd.read_csv(tmp_path / "summary.csv"))
    assert pd.read_csv(tmp_path / "patients.csv")["patient"].tolist() == ["r1", "r2"]
    assert set(results[0].to_frame()["region"]) == {"", "top"}
    assert results._repr_html_().count("<img") == 2
    _, predictions = histozoo.read_result(tmp_path / "image-1")
    assert predictions.to_frame()["class"].tolist() == pd.read_csv(tmp_path / "image-1/tiles.csv")["class"].tolist()


def test_predict_features_and_evaluate_dataframes(patch_frame, model, tmp_path):
    patches = np.stack(patch_frame["image"])
    predictions = histozoo.predict(model, patches, mpp=0.5)
    frame = predictions.to_frame()
    expected = histozoo.load(model).classify(patches)[0]
    np.testing.assert_allclose(frame.filter(like="prob_"), expected, atol=1e-5)
    assert frame["path"][1] == "image-2.tif"
    histozoo.features(patches, tmp_path / "features.csv", extractor="haralick")
    assert len(pd.read_csv(tmp_path / "features.csv")) == len(patches)
    scores = histozoo.evaluate(patch_frame, tmp_path / "report", method=METHOD, folds=2)
    assert scores.to_frame()["balanced_accuracy"].tolist() == [scores[METHOD]["balanced_accuracy"]]
    assert all("<img" in result._repr_html_() and "<table" in result._repr_html_() for result in (scores, predictions))


def test_detections_from_labels_points_and_dataframe(tmp_path):
    pixels, cells = simulate_section(np.random.default_rng(0), 0.4)
    slide = tmp_path / "section.tif"
    tifffile.imwrite(slide, pixels)
    annotations = [Drawn(shapely.Point(xy), name) for name in ("healthy", "dying") for xy in cells[name][:12]]
    model = tmp_path / "cells.onnx"
    histozoo.train({slide: annotations}, model, method=METHOD, cells=True, mpp=MPP, folds=0)
    points = cells["healthy"][:7]
    labels = np.zeros(pixels.shape[:2], np.uint16)
    for label, (x, y) in enumerate(points, start=1):
        labels[disk((y, x), 8, shape=labels.shape)] = label
    frames = (
        pd.DataFrame(points, columns=["X", "Y"]),
        pd.DataFrame({"geometry": shapely.buffer(shapely.points(points), 8)}),
    )
    for index, detections in enumerate([labels, points, *frames, frames[0].assign(slide="image")]):
        assert histozoo.infer(model, pixels, tmp_path / str(index), mpp=MPP, detections=detections)[0].cells == 7
    assert len(histozoo.detect(pixels, mpp=MPP).to_frame()) == len(histozoo.detect(slide, mpp=MPP).centres) > 20


def test_arguments_create_no_temporary_files(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    images = [load_ihc_image()[:128, :128], load_ihc_image()[256:384, 128:256]]
    masks = [np.ones((2, 2)), np.tile([1, 0], (2, 1))]
    sample_sheet = pd.DataFrame({"slide": ["image-1", "image-2"], "animal": [1.0, 2.0], "mpp": 0.5})
    regions = [Drawn(shapely.box(0, 0, 128, 64), "top")]
    results = histozoo.infer(model, images, tmp_path / "out", mask=masks, roi=regions, samples=sample_sheet)
    assert [summary.tiles for summary in results] == [8, 4]
    assert pd.read_csv(tmp_path / "out/patients.csv", dtype=str)["patient"].tolist() == ["1", "2"]


def test_result_key_depends_on_content(model, tmp_path):
    pixels = load_ihc_image()[:128, :128]
    options = {"mpp": 0.5, "mask": np.ones((2, 2)), "roi": [Drawn(shapely.box(0, 0, 128, 64), "top")]}
    (first_summary,) = histozoo.infer(model, pixels, tmp_path, **options)
    (repeated_summary,) = histozoo.infer(model, pixels.copy(), tmp_path, **options)
    assert (repeated_summary.name, repeated_summary.seconds) == (first_summary.name, first_summary.seconds)
    (flipped_summary,) = histozoo.infer(model, pixels[::-1], tmp_path, **options)
    assert flipped_summary.name != first_summary.name
    for changed_options in ({"mask": np.eye(2)}, {"roi": [Drawn(shapely.box(0, 0, 128, 64), "cortex")]}):
        with pytest.raises(HistozooError, match="other settings"):
            histozoo.infer(model, pixels, tmp_path, **options | changed_options)


def test_array_on_dask_cluster(model, tmp_path):
    distributed = pytest.importorskip("distributed")
    pixels = load_ihc_image()[:128, :160]
    histozoo.infer(model, pixels, tmp_path / "local", mpp=0.5)
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None) as cluster:
        histozoo.infer(model, pixels, tmp_path / "dask", mpp=0.5, scheduler=cluster.scheduler_address)
    assert (tmp_path / "dask/image/tiles.csv").read_bytes() == (tmp_path / "local/image/tiles.csv").read_bytes()


def test_label_image_of_wrong_shape():
    slide = histozoo.open_slide(load_ihc_image()[:64, :64])
    with pytest.raises(HistozooError, match=r"shape \(32, 128\)"):
        read_external_detections(to_detections_path(np.ones((32, 128), int)), slide, 10)


@pytest.mark.parametrize(
    "detections",
    [
        [np.array([[3.0, 4.0]]), np.diag([1, 2] * 32)[::-1] * (np.arange(64) < 2)],
        pd.DataFrame({"Slide": ["image-1", "image-2.tif", "image-2.tif"], "x": [1, 2, 30], "y": [3, 4, 30]}),
    ],
)
def test_detections_per_image(detections):
    images = to_image_paths([load_ihc_image()[:64, :64], load_ihc_image()[64:128, :64]])
    sidecars = SidecarIndex.from_detections(to_detections_path(detections), images)
    cells = [read_external_detections(sidecars.find_file(image), histozoo.open_slide(image), 8) for image in images]
    assert [len(image_cells.centres) for image_cells in cells] == [1, 2]


def test_dataframe_values_match_csv(tmp_path):
    frame = pd.DataFrame(
        {
            "slide": ["a", " b "],
            "mpp": np.float32([0.6, np.nan]),
            "group": pd.Categorical(["-/-", None]),
            "animal": pd.array([1, None]),
            "dose": [None, 3.0],
            "date": pd.to_datetime(["2020-01-02", None]),
        }
    )
    frame.to_csv(tmp_path / "sheet.csv", index=False)
    expected = read_table(tmp_path / "sheet.csv", [{"image": None}])
    actual = read_table(to_table_path(frame, "samples"), [{"image": None}])
    assert (actual.header, dict(actual.rows)) == (expected.header, dict(expected.rows))


@pytest.mark.parametrize("slide_name", ["a", "a.tif", "a.tif - Image0", "a_cells"])
def test_detections_slide_name_with_export_suffix(slide_name):
    slides = [Path("a.tif"), Path("b.tif")]
    detections = to_detections_path(pd.DataFrame({"Image": [slide_name, "b"], "x": [1, 3], "y": [2, 4]}))
    (cell,) = SidecarIndex.from_detections(detections, slides).find_file(slides[0]).value
    assert cell.geometry == shapely.Point(1, 2)


def test_messages_omit_virtual_directory():
    with pytest.raises(HistozooError, match=r"^samples\.csv needs the columns"):
        read_table(to_table_path(pd.DataFrame({"notes": ["torn"]}), "samples"), [{"image": None}])
    (image,) = to_image_paths(np.zeros((8, 8, 3), np.uint8))
    assert f"{image}" == "image.tif"
    assert pickle.loads(pickle.dumps(image)) == image
