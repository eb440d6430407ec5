"""Tests of the CNN, its training loop and trained models."""

from contextlib import contextmanager
from dataclasses import replace

import histozoo
import numpy as np
import pytest
import torch
from helpers.compatibility import assert_runtimes_agree
from helpers.data import KATHER_MPP, SLIDE_PATTERN, read_tiles
from helpers.models import build_method_component, make_training_data, run_onnx
from helpers.patches import to_nchw
from histozoo import FitContext, Kind, PatchShape, graph, neural
from histozoo_cmb_cnn import ConvolutionalNetwork, Pixels
from histozoo_cmb_cnn.network import Network
from PIL import Image
from scipy import stats

pytestmark = pytest.mark.slow


def test_network_layer_counts():
    layer_types = [type(layer).__name__ for layer in Network((3, 256, 256), 5, is_averaged=False).modules()]
    assert [layer_types.count(name) for name in ("Conv2d", "MaxPool2d", "Linear", "PReLU")] == [5, 5, 4, 8]


@pytest.mark.parametrize(("shape", "is_averaged"), [((3, 150, 150), False), ((3, 70, 150), True), ((3, 12, 40), True)])
def test_graph_matches_torch(shape, is_averaged):
    torch.manual_seed(0)
    network = Network(shape, 4, is_averaged)
    images = torch.randn(3, *shape)
    np.testing.assert_allclose(
        run_onnx(graph.from_torch(network, shape), images.numpy()), network(images)[0].detach(), atol=1e-4
    )


def fit_on_noise(reads=None, **schedule_options):
    data = make_training_data(np.random.default_rng(0).normal(size=(64, 3, 8, 8)), np.arange(64) % 2, Kind.IMAGE, reads)
    schedule = neural.Schedule(batch_size=8, gradient_limit=2, **schedule_options)
    optimise = lambda weights: torch.optim.SGD(weights, 0.01, 0.9)  # noqa: E731
    return data, neural.fit_network(lambda: Network(data.shape, 2, True), optimise, data, FitContext(), schedule)


def test_early_stopping_without_improvement():
    _, result = fit_on_noise(epochs=40, patience=2)
    assert result.notes["searched_epochs"] == result.notes["best_epoch"] + 2 < 30


def test_streaming_leaves_validation_fold_unaugmented():
    reads = []
    data, _ = fit_on_noise(reads, epochs=4, patience=9)
    training, validation = data.folds[0]
    augmented_rows = np.concatenate([rows for rows, is_augmented in reads if is_augmented])
    search_rows, final_rows = np.split(augmented_rows, [3 * len(training)])
    assert set(search_rows) == set(training)
    assert sorted(final_rows) == list(range(64))
    unaugmented_rows = np.concatenate([rows for rows, is_augmented in reads if not is_augmented])
    # One read for the standardisation, and one per epoch.
    assert np.bincount(unaugmented_rows)[validation].tolist() == [4] * len(validation)
    assert max(len(rows) for rows, is_augmented in reads if is_augmented) <= 8


def test_only_training_uses_crops():
    observed_inputs = set()

    def build_network():
        network = Network((3, 5, 6), 2, is_averaged=True)
        network.register_forward_pre_hook(
            lambda module, inputs: observed_inputs.add((module.training, inputs[0].shape[1:]))
        )
        return network

    data = make_training_data(np.random.default_rng(0).normal(size=(32, 3, 8, 8)), np.arange(32) % 2, Kind.IMAGE)
    schedule_options = neural.Schedule(2, 2, 8, 2, window=(3, 5, 6))
    neural.fit_network(
        build_network, lambda weights: torch.optim.SGD(weights, 0.01), data, FitContext(), schedule_options
    )
    assert observed_inputs == {(True, (3, 5, 6)), (False, (3, 8, 8))}


class CancellingMonitor(histozoo.Monitor):
    def __init__(self, cancel_epoch=None):
        super().__init__()
        self.epoch_count = 0
        self.cancel_epoch = cancel_epoch

    @contextmanager
    def display(self, name, total, unit):
        if name == "Epoch":
            self.epoch_count += 1
        if self.epoch_count == self.cancel_epoch:
            self.cancel()
        yield lambda steps: None


def test_resumed_training_gives_identical_model(tiles, tmp_path):
    options = {"method": "cmb-cnn", "mpp": KATHER_MPP, "model_mpp": 2.0, "settings": {"epochs": 8}}
    histozoo.train(tiles, tmp_path / "uninterrupted.onnx", **options)
    for cancel_epoch in (4, 5):  # once during the early stopping search, once during the final epochs
        with pytest.raises(histozoo.Cancelled):
            histozoo.train(tiles, tmp_path / "resumed.onnx", monitor=CancellingMonitor(cancel_epoch), **options)
    assert not (tmp_path / "resumed.onnx").exists()
    monitor = CancellingMonitor()
    histozoo.train(tiles, tmp_path / "resumed.onnx", monitor=monitor, **options)
    assert monitor.epoch_count == 1
    assert (tmp_path / "resumed.onnx").read_bytes() == (tmp_path / "uninterrupted.onnx").read_bytes()


def test_model_accuracy_and_runtime_agreement(tiles, tmp_path):
    model = tmp_path / "model.onnx"
    settings = {"epochs": 8, "batch_size": 8}
    card = histozoo.train(tiles, model, method="cmb-cnn", mpp=KATHER_MPP, group=SLIDE_PATTERN, settings=settings)
    assert card.patch.size == (150, 150)
    assert card.scores is None
    paths, _ = read_tiles(tiles)
    classes = histozoo.predict(model, paths).classes
    assert np.mean([class_name == path.parent.name for class_name, path in zip(classes, paths, strict=True)]) > 0.8
    assert_runtimes_agree(model, tiles, tmp_path)


def test_contrast_invariance_needs_stain_augmentation(monkeypatch):
    monkeypatch.setattr(graph, "from_torch", lambda _, shape: graph.trace(graph.Array.flatten, shape))
    tiles = np.random.default_rng(0).random((16, 3, 8, 8), np.float32)
    unaugmented_data = replace(
        make_training_data(tiles, np.arange(16) % 2, Kind.IMAGE), feature_names=["red", "green", "blue"]
    )
    augmented_data = replace(unaugmented_data, stains_vary=True)
    default_classifier = ConvolutionalNetwork(epochs=2)
    paper_classifier = build_method_component(ConvolutionalNetwork, "cmb-cnn-paper").model_copy(update={"epochs": 2})
    for classifier, data, is_ignored in (
        (default_classifier, augmented_data, True),
        (default_classifier, unaugmented_data, False),
        (paper_classifier, augmented_data, False),
    ):
        model = classifier.fit(data, FitContext()).graph  # with from_torch patched, it returns the network's input
        assert np.allclose(run_onnx(model, tiles), run_onnx(model, 0.7 * tiles + 0.3), atol=0.02) == is_ignored
        assert (run_onnx(model, tiles).mean(), run_onnx(model, tiles).std()) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.parametrize("size", [(150, 150), (300, 400)])
def test_paper_resizing_matches_pillow(size):
    patches = np.random.default_rng(0).integers(256, size=(2, *size, 3), dtype=np.uint8)
    expected = [Image.fromarray(patch).resize((256, 256), Image.Resampling.BILINEAR) for patch in patches]
    actual = run_onnx(build_method_component(Pixels, "cmb-cnn-paper").graph(PatchShape(3, *size)), to_nchw(patches))
    np.testing.assert_allclose(255 * actual, to_nchw(np.stack(expected)), atol=1.01)  # Pillow rounds after each pass


def test_paper_dense_layers_and_initialisation(monkeypatch):
    captured = []
    data = make_training_data(np.zeros((5, 3, 256, 256)), np.arange(5), Kind.IMAGE)

    def capture_network(build, optimise, data, context, schedule_options):
        captured.extend([build(), schedule_options])
        raise histozoo.Cancelled

    monkeypatch.setattr(neural, "fit_network", capture_network)
    torch.manual_seed(0)
    with pytest.raises(histozoo.Cancelled):
        build_method_component(ConvolutionalNetwork, "cmb-cnn-paper").fit(data, FitContext())
    network, schedule_options = captured
    assert schedule_options.window is None
    weights = [layer.weight.detach() for layer in network.dense[::2]]
    assert [matrix.shape for matrix in weights] == [(256, 128 * 8 * 8), (128, 256), (64, 128), (5, 64)]
    assert all(stats.shapiro(matrix.ravel()[:320]).pvalue > 0.001 for matrix in weights)
