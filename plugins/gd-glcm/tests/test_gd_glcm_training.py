"""Tests of the optimiser, the perceptron and trained models."""

from itertools import islice

import histozoo
import numpy as np
import pytest
from helpers.compatibility import assert_runtimes_agree
from helpers.data import KATHER_MPP, SLIDE_PATTERN
from helpers.models import build_method_component, make_training_data, run_onnx
from histozoo import FitContext, Kind, PatchShape, graph
from histozoo_gd_glcm import GradientDirection, Perceptron, perceptron
from histozoo_gd_glcm.perceptron import Network
from histozoo_gd_glcm.scg import iter_scg_steps
from scipy import optimize


def test_scg_minimises_rosenbrock_function():
    steps = list(
        islice(
            iter_scg_steps(lambda point: (optimize.rosen(point), optimize.rosen_der(point)), np.array([-1.2, 1.0])), 500
        )
    )
    np.testing.assert_allclose(steps[-1], 1, atol=1e-4)
    assert np.all(np.diff([optimize.rosen(weights) for weights in steps]) <= 0)


def test_single_layer_matches_least_squares():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(200, 5)).astype("f")
    targets = rng.normal(size=(200, 2)).astype("f")
    network = Network([5, 2])
    (layer,) = next(islice(network.iter_training_steps(network.initialise_weights(rng), [(inputs, targets)]), 40, None))
    np.testing.assert_allclose(layer, np.linalg.lstsq(np.c_[inputs, np.ones(200)], targets)[0], atol=1e-3)


@pytest.mark.parametrize("widths", [[4, 3], [4, 5, 3], [4, 5, 2, 3]])
def test_gradient_matches_finite_differences(widths):
    rng = np.random.default_rng(1)
    network = Network(widths)
    blocks = [(rng.normal(size=(size, 4)), np.eye(3)[rng.integers(3, size=size)]) for size in (7, 4)]
    weights = network.initialise_weights(rng)
    expected = optimize.approx_fprime(
        weights, lambda trial_weights: network.compute_loss_and_gradient(trial_weights, blocks)[0], 1e-3
    )
    np.testing.assert_allclose(network.compute_loss_and_gradient(weights, blocks)[1], expected, atol=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings", "widths"),
    [
        ("gd-glcm", {}, [1024, 64, 3]),
        ("gd-glcm", {"form": "per-matrix", "hidden_layers": "2"}, [64, 32, 16, 3]),
        ("gm-glcm", {"hidden_layers": 0, "levels": "16", "form": "per-matrix"}, [256, 3]),
        ("haralick-mlp", {"matrices": 32}, [320, 64, 32, 3]),
    ],
)
def test_model_accuracy_and_runtime_agreement(tiles, tmp_path, method, settings, widths):
    model = tmp_path / "model.onnx"
    card = histozoo.train(tiles, model, method=method, mpp=KATHER_MPP, group=SLIDE_PATTERN, settings=settings)
    assert card.training["layer_widths"] == widths
    assert 0 < card.training["iterations"] < 1000
    assert card.scores.accuracy > 0.55  # chance is 1/3
    assert_runtimes_agree(model, tiles, tmp_path)


@pytest.mark.slow
def test_seed_determines_model(tiles, tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        histozoo.train(tiles, tmp_path / name, method="gd-glcm", seed=seed)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != (tmp_path / "c").read_bytes()


def test_paper_layers_and_early_stopping(monkeypatch):
    assert graph.feature_shape(
        build_method_component(GradientDirection, "gd-glcm-paper").graph(PatchShape(3, 20, 20))
    ) == (16, 64)
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    features = rng.normal(size=(40, 16, 64)) + 0.2 * labels[:, None, None]
    data = make_training_data(features, labels, Kind.SET)
    runs = []
    original_training = Network.iter_training_steps

    def record_training(network, weights, blocks):
        steps = []
        runs.append(steps)
        assert sum(len(inputs) for inputs, _ in blocks) == 16 * len(data.folds[0].training)
        for layers in original_training(network, weights, blocks):
            steps.append(layers)
            yield layers

    monkeypatch.setattr(Network, "iter_training_steps", record_training)
    fitted = build_method_component(Perceptron, "gd-glcm-paper").fit(data, FitContext())
    assert fitted.notes["layer_widths"] == [64, 32, 2]
    (steps,) = runs
    validation = data.folds[0].validation
    mean, deviation = data.moments()
    outputs = [
        Network([64, 32, 2]).compute_activations(layers, (features[validation] - mean) / deviation)[-1]
        for layers in steps
    ]
    best_index = np.argmin([np.square(output - np.eye(2)[labels[validation], None]).mean() for output in outputs])
    assert len(steps) == best_index + 1 + 5
    np.testing.assert_allclose(
        run_onnx(fitted.graph, features[validation]), outputs[best_index].mean(axis=1), atol=1e-5
    )
    np.testing.assert_allclose(fitted.held_out.scores, outputs[best_index].mean(axis=1), atol=1e-5)


def test_early_stopping_samples_large_data(monkeypatch):
    rng = np.random.default_rng(0)
    labels = np.arange(3000) % 3
    features = rng.normal(size=(3000, 8)) + 2 * np.eye(8)[labels]
    data = make_training_data(features[:1000], labels[:1000])
    sample_counts = []
    original_training = Network.iter_training_steps

    def compute_accuracy(fitted):
        return np.mean(run_onnx(fitted.graph, features[1000:]).argmax(axis=1) == labels[1000:])

    def record_training(network, weights, blocks):
        sample_counts.append(sum(len(inputs) for inputs, _ in blocks))
        return original_training(network, weights, blocks)

    unsampled_fit = Perceptron().fit(data, FitContext())
    monkeypatch.setattr(Network, "iter_training_steps", record_training)
    monkeypatch.setattr(perceptron, "MAX_EARLY_STOPPING_ROWS", 400)
    fitted = Perceptron().fit(data, FitContext())
    assert sample_counts == [*[pytest.approx(300, abs=30)] * 4, 1000]
    assert compute_accuracy(fitted) > compute_accuracy(unsampled_fit) - 0.01
    assert fitted.held_out.rows.tolist() == list(range(1000))
    assert data.balanced_accuracy(fitted.held_out.scores) == pytest.approx(compute_accuracy(unsampled_fit), abs=0.04)
