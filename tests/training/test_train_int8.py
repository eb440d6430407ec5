"""The int8 form that `train` adds to a network."""

import histozoo
import numpy as np
import onnx
import pytest
from helpers.data import KATHER_MPP, SLIDE_PATTERN
from helpers.models import calibrate_on_uniform_grey
from helpers.patches import load_ihc_image
from histozoo.model.saving import copy_with_card
from histozoo.training import int8, int8_trial
from scipy.special import expit

NETWORK_OPTIONS = {"method": "vgg16+lda", "settings": {"blocks": "1,2"}, "model_mpp": 2}
DATA_OPTIONS = {"mpp": KATHER_MPP, "stain_augmentation": "never", "group": SLIDE_PATTERN, "folds": 2}


@pytest.fixture(scope="module")
def models(tiles, tmp_path_factory):
    """The same model as trained with `optimize=False` and by default, with limits that admit a small network."""
    directory = tmp_path_factory.mktemp("int8")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(int8, "MIN_PATCH_COUNT", 0)
        monkeypatch.setattr(int8, "MIN_WEIGHT_COUNT", 100_000)
        histozoo.train(tiles, directory / "float.onnx", optimize=False, **NETWORK_OPTIONS, **DATA_OPTIONS)
        histozoo.train(tiles, directory / "default.onnx", **NETWORK_OPTIONS, **DATA_OPTIONS)
    return directory / "float.onnx", directory / "default.onnx"


@pytest.mark.slow
def test_default_runs_in_int8_and_keeps_float32(models, tiles, tmp_path):
    float_card, card = map(histozoo.info, models)
    assert (float_card.int8_calibration, card.training["int8"]["test_patches"]) == (None, 54)
    assert (card.scores, card.self_test) == (float_card.scores, float_card.self_test)
    assert onnx.load(models[1]).graph == onnx.load(models[0]).graph
    expected, actual, float_actual = (
        histozoo.predict(model, tiles, mpp=KATHER_MPP).probabilities
        for model in (*models, histozoo.load(models[1], precision="float32"))
    )
    assert 0 < np.abs(actual - expected).mean() < 0.02
    np.testing.assert_array_equal(float_actual, expected)
    for target, name in (("qupath", "model.json"), ("bioimageio", "test_probabilities.npy")):
        directories = [tmp_path / target / model.stem for model in models]
        for model, directory in zip(models, directories, strict=True):
            histozoo.export(model, directory, to=target)
        assert (directories[0] / name).read_bytes() == (directories[1] / name).read_bytes()


@pytest.mark.slow
def test_results_record_and_resume_by_precision(models, tmp_path):
    options = {"mpp": 2, "mask": "none", "device": "cpu"}
    image = load_ihc_image()[:128, :128]
    assert histozoo.infer(models[1], image, tmp_path, **options)[0].precision == "int8"
    with pytest.raises(histozoo.HistozooError, match="--overwrite"):
        histozoo.infer(models[1], image, tmp_path, precision="float32", **options)
    with pytest.raises(histozoo.HistozooError, match="no int8 form"):
        histozoo.load(models[0], precision="int8")


@pytest.mark.slow
def test_failed_int8_self_test_falls_back_to_float32(models, tmp_path, caplog):
    card = histozoo.info(models[1])
    calibration = card.int8_calibration.model_copy(update={"statistics": card.int8_calibration.statistics[12:]})
    copy_with_card(models[1], tmp_path / "m.onnx", card.model_copy(update={"int8_calibration": calibration}))
    assert histozoo.load(tmp_path / "m.onnx").target.precision == "float32"
    assert "in float32" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "cause"), [("wrong", "held-out folds"), ("handcrafted", "no convolution")])
def test_rejected_int8_keeps_float32_model(tiles, tmp_path, monkeypatch, caplog, fault, cause):
    options = DATA_OPTIONS | ({"method": "haralick+lda"} if fault == "handcrafted" else NETWORK_OPTIONS)
    calibrate_on_uniform_grey(monkeypatch)
    monkeypatch.setattr(int8_trial, "MAX_OOD_SCORE_SHIFT", np.inf)
    histozoo.train(tiles, tmp_path / "usual.onnx", **options)
    assert "float32" not in caplog.text
    assert "int8" not in histozoo.train(tiles, tmp_path / "asked.onnx", optimize=True, **options).training
    assert (tmp_path / "asked.onnx").read_bytes() == (tmp_path / "usual.onnx").read_bytes()
    assert "saved in float32" in caplog.text
    assert cause in caplog.text


@pytest.mark.parametrize("final_scale", [1, 10])
@pytest.mark.parametrize("error_deviation", [0, 0.3, 1])
def test_estimated_loss_matches_simulated_held_out_loss(error_deviation, final_scale):
    """No test patch is near the decision boundary, and the final model's logits are `final_scale` times the folds'."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 200_000)
    labels = rng.random(len(logits)) < expit(logits)
    errors = rng.normal(0, error_deviation, len(logits))
    expected = np.mean((logits > 0) == labels) - np.mean((logits + errors > 0) == labels)
    test_logits = np.full(500, np.median(np.abs(logits)))
    all_logits = logits[:2000], final_scale * test_logits, final_scale * (test_logits + errors[:500])
    probabilities = (expit(np.c_[-values, values]) for values in all_logits)
    assert int8.estimate_held_out_loss(*probabilities) == pytest.approx(expected, rel=0.3, abs=1e-9)
