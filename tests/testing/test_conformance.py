"""Conformance checks: the bundled methods pass them, and each check detects its corresponding fault."""

import sys
from pathlib import Path

import pytest
from helpers.commands import install_plugin
from helpers.compatibility import OPENCV_VERSIONS
from helpers.data import ROOT
from histozoo import testing

FAST_SETTINGS = {
    "filters": {"max_scale": 8},
    "gd-glcm": {},
    "cmb-cnn": {"epochs": 2},
    "tfts-lstm": {"epochs": 2, "clustering_iterations": 3},
    "vgg16-svm": {"blocks": "1,2"},
    "sml-pnn": {"max_features": 3},
    "timm": {"backbone": "resnet18", "turns": 1},
}
OPENCV_DIRECTORIES = [path for version in OPENCV_VERSIONS if (path := Path(sys.prefix, "opencv", version)).exists()]
# For each check: a method that fails it, the method's settings, and the expected message.
FAULT_BY_CHECK = {
    "light_import": ("heavy", {}, "imports .*sklearn.*inside the function"),
    "shapes_and_names": ("misnamed+lda", {}, "2 different names for 3 features"),
    "determinism": ("sound+unseeded", {}, "context.seed"),
    "batch_invariance": ("batch-mean+lda", {}, "different features alone than in a batch"),
    "order_invariance": ("running-sum+lda", {}, "position in the batch"),
    "flat_input": ("unguarded+lda", {}, "flat black patch gives NaN"),
    "masks": ("three-channels+lda", {}, "fourth channel"),
    "probabilities": ("sound+overflowing", {}, "do not sum to one"),
    "save_and_load": ("forgetful+lda", {"gain": 2}, "must survive JSON"),
    "runs_in_qupath": ("sorting+lda", {}, "the operator TopK"),
    "dense_shapes": ("wrong-stride+lda", {}, r"strides \(2,\).*gives the shapes"),
    "dense_determinism": ("unseeded-maps+lda", {}, "Seed all randomness"),
    "dense_batch_invariance": ("batch-mean-maps+lda", {}, "different maps alone than in a batch"),
    "dense_flat_input": ("unguarded-maps+lda", {}, "flat black window gives NaN"),
    "dense_margin": ("short-margin+lda", {}, "more than 2 px away"),
}
HEAVY_IMPORT_PLUGIN = """
import sklearn, histozoo
@histozoo.hookimpl
def histozoo_methods(): return [histozoo.Method("heavy", "", "", "gd-glcm", "lda")]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [
        check
        for name, settings in FAST_SETTINGS.items()
        for check in testing.checks(name, settings, opencv=OPENCV_DIRECTORIES)
    ],
    ids=str,
)
def test_bundled_methods_pass_conformance(check):
    check()


@pytest.mark.parametrize("name", [check.name for check in testing.checks("any")])
def test_conformance_check_reports_fault_and_remedy(name, tmp_path, monkeypatch):
    install_plugin(tmp_path, "faults", (ROOT / "tests/helpers/broken_plugin.py").read_text())
    install_plugin(tmp_path, "heavy", HEAVY_IMPORT_PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    method, settings, message = FAULT_BY_CHECK[name]
    (check,) = (check for check in testing.checks(method, settings) if check.name == name)
    with pytest.raises(AssertionError, match=f"(?s)fails the check {name}: .*{message}"):
        check()
