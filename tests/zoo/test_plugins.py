"""Discovery of third-party plugins by entry point, and methods that combine components of different plugins."""

import json

import histozoo
import numpy as np
import pytest
from helpers.commands import install_plugin, run_cli
from helpers.data import KATHER_MPP
from helpers.models import run_onnx
from histozoo.training import train
from histozoo.zoo.registry import Registry
from scipy.special import softmax


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", "not_installed"),
        ("raise SystemExit('no licence')", "no licence"),
        ("HISTOZOO_CONTRACT = 2", "version 2 of the plugin contract"),
        ("from histozoo import hookimpl\n@hookimpl\ndef histozoo_extractors(): return [int]", "not a subclass"),
        (
            "from histozoo import Classifier, hookimpl\nclass Own(Classifier):\n name = 'mlp'\n def fit(): ...\n"
            "@hookimpl\ndef histozoo_classifiers(): return [Own]",
            "provides that name",
        ),
        ("from histozoo import hookimpl\n@hookimpl\ndef histozoo_method(): return []", "histozoo_method"),
        (
            "from histozoo import Method, hookimpl\n"
            "@hookimpl\ndef histozoo_methods(): return [Method('gd-glcm', '', '', 'a', 'b')]",
            "provides that name",
        ),
    ],
)
def test_registry_reports_and_skips_broken_plugin(tmp_path, source, cause):
    process = run_cli("methods", "--json", env=install_plugin(tmp_path, "a_shaky", source))
    assert process.returncode == 0
    assert "shaky" in process.stderr
    assert cause in process.stderr
    (method_info,) = (method for method in json.loads(process.stdout) if method["name"] == "gd-glcm")
    assert method_info["provider"] == "histozoo-gd-glcm"
    assert "hidden_layers" in method_info["settings"]


def test_registry_rejects_incompatible_components():
    with pytest.raises(
        histozoo.UsageError, match=r"kind 'sequence', and svm takes 'vector'.*that are compatible: lstm"
    ):
        Registry().configure_method("tfts+svm")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("sml+svm", {}),
        ("sml-pnn", {"max_features": 4}),
        ("vgg16+pnn", {"blocks": "1,2", "max_features": 4}),
        ("vgg16-svm", {"blocks": "1,2"}),
        ("gd-glcm+svm", {"kernel": "linear"}),
        ("gm-glcm+pnn", {"max_features": 3}),
        ("sml+mlp", {}),
        ("tfts-lstm", {"epochs": 2}),
        ("cmb-cnn", {"epochs": 2}),
        ("timm", {"backbone": "resnet18", "turns": 1}),
    ],
)
def test_saved_method_matches_training_and_is_reproducible(tiles, tmp_path, monkeypatch, method, settings):
    fits = []
    original_fit = train.Trainer.fit

    def record_fit(trainer, *arguments):
        fitted_classifier = original_fit(trainer, *arguments)
        fits.append((trainer, fitted_classifier))
        return fitted_classifier

    monkeypatch.setattr(train.Trainer, "fit", record_fit)
    options = {"method": method, "settings": settings, "mpp": KATHER_MPP, "model_mpp": 1.5, "seed": 3}
    card = histozoo.train(tiles, tmp_path / "first.onnx", **options)
    trainer, fitted_classifier = fits[0]
    features = trainer.features.read_selected(fitted_classifier, np.arange(72))
    scores = run_onnx(fitted_classifier.graph, features).astype(float) / card.training["temperature"]
    actual = histozoo.predict(tmp_path / "first.onnx", tiles, mpp=KATHER_MPP).probabilities
    np.testing.assert_allclose(actual, softmax(scores, axis=1), atol=1e-4)
    monkeypatch.setenv("HISTOZOO_CACHE", str(tmp_path / "fresh"))
    histozoo.train(tiles, tmp_path / "second.onnx", **options)
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()


def test_registry_finds_plugin_installed_after_first_use(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert "late_plugin" not in Registry().plugin_modules
    install_plugin(tmp_path, "late_plugin", "")
    assert Registry().plugin_modules["late_plugin"] == "late_plugin"
