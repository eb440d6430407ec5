"""The pretrained models, and packing a model for a plugin."""

import json
import os
import subprocess
import sys

import histozoo
import numpy as np
import pytest
from helpers.commands import make_offline_environment, run_cli
from helpers.compatibility import assert_qupath_agrees
from helpers.data import KATHER_MPP, get_data_path, read_tiles
from helpers.models import run_onnx
from helpers.patches import to_nchw
from histozoo import HistozooError, UsageError
from histozoo.zoo import loading
from histozoo.zoo.registry import Registry
from PIL import Image

pytestmark = pytest.mark.slow

MODEL_NAMES = [f"{method}.kather2016" for method in ("cmb-cnn", "gd-glcm", "sml-pnn", "tfts-lstm", "timm", "vgg16-svm")]


def test_models_lists_metadata_without_heavy_imports():
    models = json.loads(run_cli("models", "--json").stdout)
    assert [model["name"] for model in models if model["unit"] == "cell"] == ["unet.brca-m2c", "unet.puma-cells"]
    assert [model["name"] for model in models if model["unit"] == "pixel"] == ["timm.puma-tissue"]
    models = [model for model in models if model["unit"] == "tile"]
    assert [model["name"] for model in models] == MODEL_NAMES
    for model in models:
        assert model["class_names"] == sorted(
            path.name for path in get_data_path("kather2016").iterdir() if path.is_dir()
        )
        is_network = model["name"].startswith(("cmb-cnn", "tfts-lstm"))
        assert ("two folds of four slides" if is_network else "one slide out") in model["scores"]["protocol"]
        assert "CC BY 4.0" in model["licence"]
        assert Registry().models[model["name"]].path.stat().st_size < 15e6
    script = "import sys, histozoo; histozoo.models(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "onnx", "onnxruntime", "torch", "sklearn", "huggingface_hub"} & set(modules)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_pretrained_accuracy_ood_and_qupath_export(name, tiles, tmp_path):
    model = histozoo.load(name)
    paths = read_tiles(tiles)[0][::6]
    classes = histozoo.predict(model, paths).classes
    assert np.mean([class_name == path.parent.name for class_name, path in zip(classes, paths, strict=True)]) >= 0.75
    for pattern in ("ki67/?.jpg", "nissl/images/*"):
        crops = np.stack(
            [Image.open(path).crop((150, 150, 300, 300)) for path in sorted(get_data_path(".").glob(pattern))[:3]]
        )
        assert (model.classify(crops)[1] > model.card.unfamiliarity_threshold).sum() >= 2
    patch_count = 8 if name.startswith(("vgg", "timm")) else 36
    assert_qupath_agrees(model, to_nchw(read_tiles(tiles)[1][:: 72 // patch_count]), tmp_path)
    histozoo.fetch(name, tmp_path / "whole.onnx")
    expected = run_onnx(tmp_path / "whole.onnx", to_nchw(crops))
    np.testing.assert_allclose(histozoo.load(model, precision="float32").classify(crops)[0], expected, atol=1e-5)
    assert model.target.is_int8 == name.startswith(("vgg", "timm"))
    np.testing.assert_allclose(model.classify(crops)[0], expected, atol=0.1)


def test_offline_fails_only_for_missing_backbone(tiles, tmp_path):
    options = {"env": make_offline_environment(tmp_path)}
    assert "Kather" in run_cli("info", "vgg16-svm.kather2016", **options).stdout
    assert run_cli("predict", "sml-pnn.kather2016", tiles, "-o", tmp_path / "a.csv", **options).returncode == 0
    process = run_cli("predict", "vgg16-svm.kather2016", tiles, "-o", tmp_path / "b.csv", **options)
    assert process.returncode == 1
    assert "huggingface.co/timm/vgg16.tv_in1k" in process.stderr


def test_pretrained_rejects_misspelt_name_and_training_tiles(tiles, tmp_path):
    with pytest.raises(UsageError, match=r"Did you mean 'gd-glcm\.kather2016'"):
        histozoo.load("gd-glcm.kather")
    with pytest.raises(HistozooError, match="was trained on 72 of these images"):
        histozoo.evaluate(tiles, tmp_path, model="gd-glcm.kather2016")


def test_evaluate_rejects_jpeg_copies_of_training_tiles(tiles, tmp_path):
    for path in sorted(tiles.glob("0[24]*/*"))[::4]:
        class_directory = tmp_path / "copies" / path.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(class_directory / f"{path.stem}.jpg")
    with pytest.raises(HistozooError, match="was trained on 12 of these images or on copies"):
        histozoo.evaluate(tmp_path / "copies", tmp_path / "out", model="gd-glcm.kather2016")
    assert len({tuple(histozoo.info(name).image_sketches) for name in MODEL_NAMES}) == 1


@pytest.mark.parametrize("classifier", ["svm", "pnn"])
def test_packed_model_requires_original_backbone(tiles, tmp_path, monkeypatch, classifier):
    settings = {"blocks": "1,2"}
    if classifier == "pnn":
        settings |= {"max_features": 2, "exhaustive": 1}
    full_path = tmp_path / "whole.onnx"
    packed_path = tmp_path / "packed.onnx"
    histozoo.train(tiles, full_path, method=f"vgg16+{classifier}", settings=settings, mpp=KATHER_MPP, model_mpp=2)
    histozoo.pack(full_path, packed_path)
    assert packed_path.stat().st_size < full_path.stat().st_size / 3
    monkeypatch.setattr(loading, "find_pretrained", lambda name: histozoo.Pretrained(name, "", packed_path))
    with monkeypatch.context() as scoped_monkeypatch:
        scoped_monkeypatch.setattr("histozoo_vgg16_svm.backbone.IMAGENET_MEAN", (0.1, 0.9, 0.1))
        with pytest.raises(HistozooError, match="self-test"):
            histozoo.load("mine.data")
    actual, expected = (histozoo.predict(model, tiles, mpp=KATHER_MPP) for model in ("mine.data", full_path))
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-6)
    np.testing.assert_allclose(actual.unfamiliarity, expected.unfamiliarity, atol=1e-4)


def test_download_with_huge_hub_timeout(tmp_path):
    environment = os.environ | {"HF_HUB_ETAG_TIMEOUT": str(10**9), "HF_HUB_CACHE": str(tmp_path)}
    code = "import histozoo; print(histozoo.fetch_weights('timm/resnet18.a1_in1k', 'config.json').read_text())"
    assert "resnet18" in subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)


def test_pretrained_pixel_model_segments_a_held_out_field(tmp_path):
    for directory, name in (("images", "primary_roi_001.jpg"), ("tissue", "primary_roi_001.png")):
        (tmp_path / "data" / directory).mkdir(parents=True)
        (tmp_path / "data" / directory / name).write_bytes(get_data_path(f"puma/{directory}/{name}").read_bytes())
    options = {"model": "timm.puma-tissue", "mpp": 0.453, "mask_classes": "1=stroma,3=tumour"}
    (metrics,) = histozoo.evaluate(tmp_path / "data", tmp_path / "out", **options).values()
    assert min(metrics["classes"][name]["dice"] for name in ("stroma", "tumour")) > 0.7
    assert all(text in histozoo.info("timm.puma-tissue").licence for text in ("Schuiveling", "CC0", "Apache-2.0"))
