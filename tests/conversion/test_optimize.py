"""`optimize`. The benchmarks measure speed, so these tests disable the minimum speedup."""

import shutil

import anndata
import histozoo
import numpy as np
import onnx
import pytest
from helpers.data import KATHER_MPP, ROOT, get_data_path, link_kather_tiles
from helpers.models import calibrate_on_uniform_grey
from helpers.patches import load_ihc_image
from helpers.slides import draw_lesion_slide
from histozoo import HistozooError
from histozoo.conversion import optimize
from histozoo.training import int8_trial

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tiles, tmp_path_factory):
    path = tmp_path_factory.mktemp("float") / "m.onnx"
    histozoo.train(tiles, path, method="vgg16+lda", settings={"blocks": "1,2"}, mpp=KATHER_MPP, model_mpp=2)
    return path


@pytest.fixture(autouse=True)
def _disable_min_speedup(monkeypatch):
    monkeypatch.setattr(optimize, "MIN_SPEEDUP", 0)


def test_int8_card_records_held_out_agreement(model, tiles, tmp_path, monkeypatch):
    split_indices = []
    original_split = int8_trial.split_calibration_and_test

    def record_split(*arguments):
        split_indices.extend(original_split(*arguments))
        return split_indices

    monkeypatch.setattr(int8_trial, "split_calibration_and_test", record_split)
    int8_model = tmp_path / "small.onnx"
    record = histozoo.optimize(model, tiles, int8_model, mpp=KATHER_MPP).training["int8"]
    calibration_indices, test_indices = split_indices
    assert not set(calibration_indices) & set(test_indices)
    assert onnx.load(int8_model).graph == onnx.load(model).graph
    expected, actual = (histozoo.predict(path, tiles, mpp=KATHER_MPP) for path in (model, int8_model))
    agreement = np.equal(expected.classes, actual.classes)[test_indices].mean()
    assert record["agreement"] == pytest.approx(agreement, abs=1e-4)
    assert (record["test_patches"], record["accuracy_loss_is"]) == (len(test_indices), "measured on labels")
    assert 0 < np.abs(expected.probabilities - actual.probabilities).mean() < 0.02
    embedding_paths = (
        histozoo.embed(load_ihc_image(), tmp_path / path.stem, model=path, mpp=2, format="h5ad")[0].file
        for path in (model, int8_model)
    )
    float_features, int8_features = (anndata.read_h5ad(path).X for path in embedding_paths)
    assert 0 < np.linalg.norm(float_features - int8_features) < 0.1 * np.linalg.norm(float_features)
    shutil.unpack_archive(ROOT / "tests/data/format-1.tar.xz", tmp_path)
    with pytest.raises(HistozooError, match="int8 copy already"):
        histozoo.optimize(tmp_path / "optimized.onnx", tiles, tmp_path / "again.onnx")


def test_optimize_accepts_unlabelled_slide(model, tmp_path, monkeypatch):
    monkeypatch.setattr(optimize, "MAX_ACCURACY_LOSS", 0.1)
    card = histozoo.optimize(model, get_data_path("slides/cmu-1-small-region.svs"), tmp_path / "small.onnx")
    assert card.training["int8"]["accuracy_loss_is"].startswith("expected")


@pytest.mark.parametrize("fault", ["slower", "wrong", "ood", "few", "handcrafted"])
def test_optimize_rejection_writes_no_model(model, tiles, tmp_path, monkeypatch, fault):
    if fault == "slower":
        monkeypatch.setattr(optimize, "MIN_SPEEDUP", 100)
    elif fault == "wrong":
        calibrate_on_uniform_grey(monkeypatch)
        monkeypatch.setattr(int8_trial, "MAX_OOD_SCORE_SHIFT", np.inf)
    elif fault == "ood":
        calibrate_on_uniform_grey(monkeypatch)
    elif fault == "few":
        tiles = link_kather_tiles(tmp_path / "few", slide_count=1)
    else:
        model = "gd-glcm.kather2016"
    expected_messages = {
        "slower": "not faster",
        "wrong": "loses .* points",
        "ood": "out-of-distribution scores",
        "few": "too few",
        "handcrafted": "no convolution",
    }
    with pytest.raises(HistozooError, match=expected_messages[fault]):
        histozoo.optimize(model, tiles, tmp_path / "small.onnx", mpp=KATHER_MPP)
    assert not (tmp_path / "small.onnx").exists()


def test_optimize_rejects_image_level_probability_shift(tmp_path, monkeypatch):
    """The check applies even if the tile-level accuracy loss is within its limit."""
    monkeypatch.setattr(optimize, "MAX_ACCURACY_LOSS", 1)
    for seed in range(12):
        class_directory = tmp_path / "slides" / "ab"[seed % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        draw_lesion_slide(class_directory / f"{seed}.png", seed, range(seed % 2 * 6))
    options = {"settings": {"blocks": "1,2"}, "patch_size": 16, "aggregator": "mean", "stain_augmentation": "never"}
    slide_directory = tmp_path / "slides"
    model = tmp_path / "m.onnx"
    histozoo.train(slide_directory, model, method="vgg16+lda", mpp=0.5, **options)
    with monkeypatch.context() as scoped_monkeypatch:
        scoped_monkeypatch.setattr(int8_trial, "MAX_PROBABILITY_SHIFT", 1)
        int8_model = tmp_path / "small.onnx"
        histozoo.optimize(model, slide_directory, int8_model, mpp=0.5)
    expected, actual = (histozoo.predict(path, slide_directory, mpp=0.5).probabilities for path in (model, int8_model))
    monkeypatch.setattr(int8_trial, "MAX_PROBABILITY_SHIFT", np.abs(expected - actual).mean() / 2)
    with pytest.raises(HistozooError, match="changes the image-level probabilities"):
        histozoo.optimize(model, slide_directory, tmp_path / "refused.onnx", mpp=0.5)
