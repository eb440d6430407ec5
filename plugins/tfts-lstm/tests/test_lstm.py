"""Tests of the LSTM's graph against torch, of class modeling, and of trained models."""

import math
from dataclasses import replace

import histozoo
import numpy as np
import pytest
import torch
from helpers.compatibility import assert_runtimes_agree
from helpers.data import KATHER_MPP, link_kather_tiles, read_tiles
from helpers.models import build_method_component, make_training_data, run_onnx
from histozoo import FitContext, Fold, Kind, PatchShape, graph
from histozoo_tfts_lstm import BidirectionalLSTM, TimeFrequencyTimeSpace
from histozoo_tfts_lstm.network import Network

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_averaged", [True, False])
def test_graph_matches_torch(is_averaged):
    torch.manual_seed(0)
    network = Network(4, 100, 3, is_averaged)
    sequences = torch.randn(5, 60, 4)
    actual = run_onnx(graph.trace(network.build_graph, (60, 4)), sequences.numpy())
    np.testing.assert_allclose(actual, network(sequences).detach().numpy(), atol=1e-5)


def test_class_modeling_resamples_only_training():
    rng = np.random.default_rng(0)
    reads = []
    data = make_training_data(rng.normal(size=(60, 6, 2)), np.arange(60) % 3, Kind.SEQUENCE, read_log=reads)
    settings = BidirectionalLSTM(units=4, epochs=2, batch_size=100, modeled_class="class1")
    fitted = settings.fit(data, FitContext())
    training, validation = data.folds[0]
    search_rows, final_rows = (rows for rows, is_training in reads if is_training)
    assert set(search_rows) <= set(training)
    assert set(search_rows) <= set(final_rows)  # both stages copy the same patches
    for rows, available_rows in ((search_rows, training), (final_rows, data.rows)):
        modeled_count = np.sum(data.labels[available_rows] == 1)
        assert np.bincount(data.labels[rows]).tolist() == [modeled_count] * 3
        assert np.bincount(data.labels[np.unique(rows)]).tolist() == [1, modeled_count, 1]
    assert np.array_equal(fitted.held_out.rows, validation)


def test_unknown_modeled_class_rejected():
    data = make_training_data(np.zeros((20, 6, 2)), np.arange(20) % 2, Kind.SEQUENCE)
    with pytest.raises(histozoo.UsageError, match="class0, class1"):
        BidirectionalLSTM(modeled_class="tumour").fit(data, FitContext())


@pytest.mark.parametrize("readout", ["mean", "final"])
def test_model_runtime_agreement(tiles, tmp_path, readout):
    settings = {"epochs": 3, "readout": readout}
    histozoo.train(tiles, tmp_path / "model.onnx", method="tfts-lstm", mpp=KATHER_MPP, settings=settings)
    assert_runtimes_agree(tmp_path / "model.onnx", tiles, tmp_path)


@pytest.mark.parametrize("stains_vary", [True, False])
def test_stain_augmentation_drops_strength_feature(stains_vary):
    names = TimeFrequencyTimeSpace().feature_names(PatchShape(3, 32, 32))
    labels = np.arange(40) % 2
    features = np.random.default_rng(0).normal(size=(40, 6, len(names)))
    data = replace(make_training_data(features, labels, Kind.SEQUENCE), feature_names=names, stains_vary=stains_vary)
    model = BidirectionalLSTM(units=4, epochs=2).fit(data, FitContext()).graph
    darker_features = features + (np.array(names) == "optical_density")
    assert np.array_equal(run_onnx(model, features), run_onnx(model, darker_features)) == stains_vary


def test_pretrained_model_on_faded_tiles(tmp_path):
    classes = ("01_TUMOR", "04_LYMPHO", "06_MUCOSA")
    pixels = read_tiles(link_kather_tiles(tmp_path, classes, tiles_per_slide=2))[1] / 255
    model = histozoo.load("tfts-lstm.kather2016")

    def predict_classes(intensities):
        return model.classify(np.rint(255 * intensities).astype(np.uint8))[0].argmax(axis=1)

    expected = predict_classes(pixels)
    assert len(set(expected)) >= len(classes)
    for faded_pixels in (0.3 + 0.7 * pixels, pixels**0.5):  # 30% white, and half the optical density
        assert np.mean(predict_classes(faded_pixels) == expected) >= 0.75


def test_paper_extractor_has_four_sequences():
    assert (
        graph.feature_shape(
            build_method_component(TimeFrequencyTimeSpace, "tfts-lstm-paper").graph(PatchShape(3, 8, 8))
        )[-1]
        == 4
    )


@pytest.mark.parametrize(("class_count", "epoch_count"), [(2, 80), (8, 180)])
def test_paper_training_schedule(class_count, epoch_count, monkeypatch):
    steps = []
    original_step = torch.optim.Adam.step

    def record_step(optimiser):
        steps.append(dict(optimiser.param_groups[0]))
        return original_step(optimiser)

    monkeypatch.setattr(torch.optim.Adam, "step", record_step)
    reads = []
    labels = np.arange(30 * class_count) % class_count
    features = np.random.default_rng(0).normal(0, 0.1, (len(labels), 2, 4)) + labels[:, None, None]
    data = make_training_data(features, labels, Kind.SEQUENCE, reads)
    data = replace(data, folds=[Fold(data.rows[: 25 * class_count], data.rows[25 * class_count :])])
    fitted = build_method_component(BidirectionalLSTM, "tfts-lstm-paper").fit(data, FitContext())
    assert len(steps) == epoch_count * math.ceil(25 * class_count / 150)
    assert {step_settings["lr"] for step_settings in steps} == {0.01}
    assert sum(weights.numel() for weights in steps[0]["params"]) == 2 * 4 * 100 * (4 + 100 + 2) + 201 * class_count
    training_rows = np.unique(np.concatenate([rows for rows, _ in reads[-1 - len(steps) : -1]]))
    assert np.bincount(labels[training_rows]).tolist() == [25] + [1] * (class_count - 1)
    scores = run_onnx(fitted.graph, features[fitted.held_out.rows])
    np.testing.assert_allclose(scores, fitted.held_out.scores, atol=1e-3)
    assert np.array_equal(scores.argmax(axis=1), labels[25 * class_count :])
