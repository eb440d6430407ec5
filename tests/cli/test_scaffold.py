"""The component templates of `new-plugin`: conformance, training, and inference without the plugin."""

import importlib.metadata
import runpy
import sys

import histozoo
import numpy as np
import pandas as pd
import pytest
import shapely
from helpers.commands import install_plugin
from helpers.patches import load_ihc_image
from helpers.slides import save_slide
from histozoo import Drawn, UsageError, testing
from histozoo.cli.demos.neurons import MPP, simulate_section
from histozoo.testing import sample_patches

METHOD = "haralick+lda"


@pytest.fixture
def install_template(tmp_path, monkeypatch):
    def install(kind, edit_source=str):
        histozoo.new_plugin("mine", tmp_path / "package", kind=kind)
        site_directory = tmp_path / "site"
        site_directory.mkdir()
        source = (tmp_path / "package/src/histozoo_mine/__init__.py").read_text()
        install_plugin(site_directory, "histozoo_mine", edit_source(source))
        monkeypatch.syspath_prepend(site_directory)
        return importlib.import_module("histozoo_mine")

    yield install
    sys.modules.pop("histozoo_mine", None)


def find_failed_checks(checks):
    failed_names = set()
    for check in checks:
        if check.name == "light_import":
            continue
        try:
            check()
        except AssertionError:
            failed_names.add(check.name)
    return failed_names


@pytest.mark.parametrize("check", [*testing.detector_checks("watershed"), *testing.aggregator_checks("mean")], ids=str)
def test_builtin_components_pass_conformance(check):
    check()


@pytest.mark.parametrize(
    ("kind", "old_code", "new_code", "expected_failures"),
    [
        ("detector", "", "", set()),
        ("detector", "- self.darkness)", "- darkness.mean((2, 3)) - 0.1)", {"margin"}),
        ("detector", "float(threshold)", "0.99", {"learning"}),
        ("aggregator", "", "", set()),
        ("aggregator", "= probabilities * weights", "= (1 - probabilities) * weights", {"plain_images"}),
        ("aggregator", ".sum(0), weights", ".sum(0), weights.sum(0)", {"shapes"}),
    ],
)
def test_conformance_detects_template_faults(install_template, kind, old_code, new_code, expected_failures):
    install_template(kind, lambda source: source.replace(old_code, new_code))
    assert find_failed_checks(getattr(testing, f"{kind}_checks")("mine")) == expected_failures


@pytest.mark.slow
def test_dense_template_passes_its_tests(install_template, tmp_path):
    install_template("dense")
    assert not find_failed_checks(testing.checks("mine"))
    runpy.run_path(tmp_path / "package/tests/test_histozoo_mine.py")["test_uniform_patch_gives_its_colour"]()


@pytest.mark.slow
def test_aggregator_embedded_in_model_file(install_template, tmp_path, monkeypatch):
    install_template("aggregator")
    patches, labels = sample_patches(64)
    table = pd.DataFrame({"image": list(patches), "label": labels, "patient": np.arange(len(labels)) % 4})
    options = {"method": METHOD, "mpp": 0.5, "patch_size": 32, "folds": 2}
    aggregator_options = {"aggregator": "mine", "settings": {"sharpness": 9}}
    model = tmp_path / "model.onnx"
    histozoo.train(table, model, **options, **aggregator_options)
    scores = histozoo.evaluate(table, tmp_path / "report", **options, **aggregator_options)[METHOD]
    assert scores["settings"]["aggregator"] == {"name": "mine", "sharpness": 9}
    monkeypatch.undo()
    with pytest.raises(UsageError, match="No aggregator is called 'mine'"):
        histozoo.train(table, tmp_path / "other.onnx", **options, **aggregator_options)

    image = load_ihc_image()[160:352, 96:288]
    (summary,) = histozoo.infer(model, image, tmp_path / "results", mpp=0.5)
    tile_probabilities = histozoo.read_result(summary.folder)[1].probabilities
    expected = np.average(tile_probabilities, axis=0, weights=np.exp(9 * tile_probabilities.max(axis=1)))
    assert abs(expected - tile_probabilities.mean(axis=0)).max() > 0.005
    actual = np.array([class_summary.prob for class_summary in summary.classes.values()])
    # For a slide with one tile, the aggregator applies only its calibration.
    aggregator = histozoo.load(model).aggregator
    np.testing.assert_allclose(aggregator.run_single_batch(expected[None], np.ones((1, 1)))[0][0], actual, atol=1e-4)
    np.testing.assert_allclose(histozoo.predict(model, image, mpp=0.5).probabilities[0], actual, atol=1e-4)


@pytest.mark.slow
def test_detector_fine_tuned_per_fold_and_embedded(install_template, tmp_path, monkeypatch):
    detector = install_template("detector").MineDetector
    training_image_counts = []
    original_fit = detector.fit

    def record_fit(*arguments):
        training_image_counts.append(len(arguments[1]))
        return original_fit(*arguments)

    monkeypatch.setattr(detector, "fit", record_fit)
    data_directory = tmp_path / "marked"
    data_directory.mkdir()
    for seed in range(3):
        pixels, cells = simulate_section(np.random.default_rng(seed), 0.4)
        save_slide(data_directory / f"{seed}.tif", pixels, MPP)
        annotations = [Drawn(shapely.Point(xy), name) for name in ("healthy", "dying") for xy in cells[name]]
        histozoo.write_annotations(data_directory / f"{seed}.geojson", annotations)
    options = {"method": METHOD, "cells": True, "fully_marked": True, "detector": "mine", "diameter": "12um"}
    options["detector_settings"] = {"darkness": 0.99}
    counting = histozoo.evaluate(data_directory, tmp_path / "report", **options)[METHOD]["counting"]
    card = histozoo.train(data_directory, tmp_path / "model.onnx", folds=0, **options)
    assert training_image_counts == [2, 2, 2, 3]
    assert counting["detection"]["recall"] > 0.7
    monkeypatch.undo()
    assert (card.detector["name"], card.detector["taught"]) == ("mine", True)
    (summary,) = histozoo.infer(tmp_path / "model.onnx", data_directory / "2.tif", tmp_path / "results")
    assert summary.cells == pytest.approx(len(annotations), rel=0.35)
