"""The U-Net detector: pretrained, fine-tuned, and in a model that only counts cells."""

import io
import subprocess
import sys
import zlib

import histozoo
import numpy as np
import onnx
import pytest
import shapely
from helpers.commands import run_cli
from helpers.data import get_data_path
from helpers.files import read_table
from histozoo import Drawn, HistozooError, UsageError, testing
from histozoo.builtin.detectors import unet
from histozoo.cells.matching import match_points
from PIL import Image
from skimage.data import immunohistochemistry

pytestmark = pytest.mark.slow

KI67_OPTIONS = {"cells": True, "mpp": 0.25}


def read_points(image):
    annotations = histozoo.stream_annotations(image.with_suffix(".geojson"))
    return shapely.get_coordinates([annotation.geometry for annotation in annotations])


def make_annotations(images, step=1):
    return {image: [Drawn(shapely.MultiPoint(read_points(image)[::step]), None)] for image in images}


def compute_f1(images, **options):
    detected_points = [histozoo.detect(image, mpp=0.25, **options).centres for image in images]
    annotated_points = list(map(read_points, images))
    match_count = sum(
        (match_points(*point_sets, 12) >= 0).sum() for point_sets in zip(annotated_points, detected_points, strict=True)
    )
    return 2 * match_count / sum(map(len, detected_points + annotated_points))


def find_changed_weights(card):
    pretrained_weights = {tensor.name: tensor.raw_data for tensor in onnx.load(unet.WEIGHTS_PATH).graph.initializer}
    model_tensors = onnx.load_from_string(card.detector_graph).graph.initializer
    return {tensor.name for tensor in model_tensors if tensor.raw_data != pretrained_weights[tensor.name]}


@pytest.fixture(scope="module")
def image_paths():
    return sorted(get_data_path("ki67").glob("*.jpg"))


@pytest.fixture(scope="module")
def fine_tuned_model(image_paths, tmp_path_factory):
    path = tmp_path_factory.mktemp("taught") / "count.onnx"
    histozoo.train(
        make_annotations(image_paths[::2]), path, fully_marked=True, detector_settings={"steps": 120}, **KI67_OPTIONS
    )
    return path


@pytest.mark.parametrize("check", testing.detector_checks("unet", {"steps": 2}), ids=str)
def test_detector_contract(check):
    check()


def test_fine_tuned_model(image_paths, fine_tuned_model, tmp_path):
    """Fine-tuning improves F1 on held-out images, and the model file runs without torch."""
    assert compute_f1(image_paths[1::2], detector=str(fine_tuned_model)) > max(
        compute_f1(image_paths[1::2]) + 0.02, 0.8
    )
    card = histozoo.info(fine_tuned_model)
    point_count = sum(len(read_points(image)) for image in image_paths[::2])
    assert (card.class_names, card.scores) == (["cell"], None)
    assert card.training["patches"]["cell"] == pytest.approx(point_count, abs=3)
    assert card.detector["taught"]
    assert card.fine_tuning_report.startswith("The fine-tuned weights are used")
    assert card.fine_tuning_report in " ".join(run_cli("info", fine_tuned_model).stdout.split()).replace("- ", "-")
    assert "NuInsSeg" in card.citation
    assert unet.WEIGHTS_PATH.stat().st_size < 3e6
    code = "import histozoo, sys; print(histozoo.infer(*sys.argv[1:], mpp=0.25)[0].cells, 'torch' in sys.modules)"
    stdout = subprocess.check_output(
        [sys.executable, "-c", code, fine_tuned_model, image_paths[1], tmp_path], text=True
    )
    cell_count = len(histozoo.detect(image_paths[1], mpp=0.25, detector=str(fine_tuned_model)).centres)
    assert stdout.split() == [str(cell_count), "False"]
    with pytest.raises(UsageError, match="has its own settings"):
        histozoo.detect(image_paths[1], detector=str(fine_tuned_model), diameter="9um")


def test_fine_tuned_detector_on_cluster(image_paths, fine_tuned_model, tmp_path):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
    ) as cluster:
        histozoo.infer(
            fine_tuned_model, image_paths[1], tmp_path / "cluster", mpp=0.25, scheduler=cluster.scheduler_address
        )
    histozoo.infer(fine_tuned_model, image_paths[1], tmp_path / "here", mpp=0.25)
    actual, expected = (tmp_path / name / image_paths[1].stem / "cells.csv" for name in ("cluster", "here"))
    assert actual.read_bytes() == expected.read_bytes()


def test_sparse_annotations_change_only_head_bias(image_paths, tmp_path):
    """Unannotated cells must not be learnt as background."""
    model = tmp_path / "m.onnx"
    card = histozoo.train(make_annotations(image_paths[:3], step=8), model, diameter="8um", **KI67_OPTIONS)
    assert find_changed_weights(card) <= {"convolutions.head.bias"}
    counts = [len(histozoo.detect(image_paths[0], mpp=0.25, detector=name).centres) for name in ("unet", str(model))]
    assert counts[1] >= counts[0]


def test_fine_tuning_without_torch_fits_thresholds(image_paths, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(unet, "find_spec", lambda name: None)
    card = histozoo.train(make_annotations(image_paths[:2]), tmp_path / "m.onnx", fully_marked=True, **KI67_OPTIONS)
    assert find_changed_weights(card) <= {"convolutions.head.bias"}
    assert bool(find_changed_weights(card)) == card.detector.get("taught", False)
    assert "fitted thresholds: F1" in card.fine_tuning_report
    assert "[teach]" in caplog.text


def test_single_class_evaluation_reports_only_counts(image_paths, tmp_path):
    for image, annotations in make_annotations(image_paths[:4]).items():
        (tmp_path / image.name).symlink_to(image.resolve())
        histozoo.write_annotations(tmp_path / f"{image.stem}.geojson", annotations)
    with pytest.raises(HistozooError, match="--fully-marked"):
        histozoo.evaluate(tmp_path, tmp_path / "report", **KI67_OPTIONS)
    options = ["--cells", "--fully-marked", "--mpp", 0.25, "--folds", 2, "--detector-set", "steps=0"]
    process = run_cli("evaluate", tmp_path, *options, "-o", tmp_path / "report")
    assert (process.returncode, "Detection F1" in process.stdout, "accuracy" in process.stdout) == (0, True, False)
    rows = read_table(tmp_path / "report/counts.csv")
    assert [int(row["manual_cell"]) for row in rows] == pytest.approx(
        [len(read_points(image)) for image in image_paths[:4]], abs=1
    )
    report = (tmp_path / "report/report.html").read_text()
    assert all(title in report for title in ("Bland-Altman", "Missed cells", "Spurious cells"))
    assert "Confusion" not in report
    assert f"{np.mean([float(row['automatic_cell']) - int(row['manual_cell']) for row in rows]):+.1f} cells" in report


def test_count_robust_to_jpeg_and_pale_stain():
    counts = np.zeros(3)
    for image in get_data_path("monuseg").glob("*.jpg"):
        pixels = Image.open(image)
        file = io.BytesIO()
        pixels.save(file, "JPEG", quality=80)
        versions = pixels, Image.open(file), (255.5 - 0.8 * (255 - np.asarray(pixels))).astype(np.uint8)
        counts += [len(histozoo.detect(version, mpp=0.25).centres) for version in versions]
    assert counts[1:] / counts[0] == pytest.approx([1, 1], abs=0.03)


def test_estimated_diameter_scales_with_magnification():
    image = Image.open(next(get_data_path("monuseg").glob("*.jpg")))
    diameters = [histozoo.detect(image.resize((size, size))).detector.diameter for size in (500, 1500)]
    assert float(diameters[1][:-2]) / float(diameters[0][:-2]) == pytest.approx(3, rel=0.25)


def test_blue_nuclei_detected_in_brown_cytoplasm():
    pixels = immunohistochemistry()[:200, :200]  # This crop contains only glands.
    columns, rows = histozoo.detect(pixels, mpp=0.5).centres.astype(int).T
    blueness = pixels[..., 2].astype(int) - pixels[..., 0]
    assert len(rows) > 15
    assert np.median(blueness[rows, columns]) > np.percentile(blueness, 75)


def test_fat_vacuoles_not_detected():
    path = get_data_path("misread") / "sirius_red.png"
    columns, rows = histozoo.detect(path, mpp=1.0124).centres.astype(int).T
    is_on_white = np.asarray(Image.open(path).convert("RGB"))[rows, columns].min(axis=1) > 200
    assert len(rows) > 60
    assert is_on_white.mean() < 0.02


def test_count_robust_to_rotation_and_flip():
    paths = sorted(get_data_path("puma").glob("images/*.jpg"))
    held_out_paths = [path for path in paths if zlib.crc32(path.stem.encode()) % 6 == 0]
    for path in held_out_paths[::2]:
        pixels = np.asarray(Image.open(path))
        expected_count = len(histozoo.detect(pixels, mpp=0.453).centres)
        if expected_count >= 100:
            counts = [len(histozoo.detect(view, mpp=0.453).centres) for view in (np.rot90(pixels), np.fliplr(pixels))]
            assert counts == pytest.approx([expected_count] * 2, rel=0.03), path.name
