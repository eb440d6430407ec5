"""Tests of VGG16 against timm, of the SVM against scikit-learn, and of trained models."""

import histozoo
import numpy as np
import pytest
import safetensors.numpy
import timm
import torch
from helpers.commands import make_offline_environment, run_cli
from helpers.compatibility import OPENCV_VERSIONS, assert_runtimes_agree, run_in_opencv
from helpers.data import KATHER_MPP, SLIDE_PATTERN
from helpers.models import build_method_component, compute_feature_maps, make_training_data, run_extractor, run_onnx
from helpers.patches import make_sample_patches, to_nchw
from histozoo import FitContext, HistozooError, PatchShape, graph
from histozoo.training.calibration import fit_temperature
from histozoo_vgg16_svm import VGG16, SupportVectorMachine
from histozoo_vgg16_svm import svm as svm_module
from histozoo_vgg16_svm.backbone import read_weights
from histozoo_vgg16_svm.machine import OneVsOneSVM
from histozoo_vgg16_svm.reduced import fit_reduced_svm
from scipy.special import softmax
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.svm import SVC, LinearSVC

pytestmark = pytest.mark.slow


def test_features_match_timm():
    patches = make_sample_patches(40, 52)
    network = timm.create_model("vgg16.tv_in1k", pretrained=True, features_only=True).eval()
    mean, deviation = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    with torch.no_grad():
        blocks = [
            block.mean((2, 3)).numpy() for block in network((torch.tensor(to_nchw(patches)) / 255 - mean) / deviation)
        ]
    np.testing.assert_allclose(run_extractor(VGG16(), patches), np.hstack(blocks[:5]), atol=2e-4, rtol=1e-4)
    np.testing.assert_allclose(
        run_extractor(VGG16(blocks="3,1"), patches), np.hstack(blocks[0:3:2]), atol=2e-4, rtol=1e-4
    )


def test_cell_features_include_masked_means():
    patches = make_sample_patches(32, 32)
    mask = np.zeros((7, 32, 32, 1), np.uint8)
    mask[:, 8:20, 4:16] = 255
    network = timm.create_model("vgg16.tv_in1k", pretrained=True, features_only=True).eval()
    mean, deviation = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    block = network((torch.tensor(to_nchw(patches)) / 255 - mean) / deviation)[2].detach().numpy()
    expected = np.hstack([block.mean((2, 3)), block[:, :, 2:5, 1:4].mean((2, 3))])
    actual = run_extractor(VGG16(blocks=3), np.concatenate([patches, mask], axis=3))
    np.testing.assert_allclose(actual, expected, atol=2e-4, rtol=1e-4)


def test_feature_maps_match_timm():
    windows = make_sample_patches(32, 48)[:2]
    network = timm.create_model("vgg16.tv_in1k", pretrained=True, features_only=True).eval()
    mean, deviation = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    with torch.no_grad():
        blocks = network((torch.tensor(to_nchw(windows)) / 255 - mean) / deviation)
    expected = [torch.cat([torch.nn.functional.avg_pool2d(blocks[1], 4), blocks[3]], dim=1), blocks[4]]
    for actual, maps in zip(compute_feature_maps(VGG16(blocks="2,4,5"), windows), expected, strict=True):
        np.testing.assert_allclose(actual, maps, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(("blocks", "receptive_field_px"), [(4, 92), (5, 196)])
def test_margin_covers_published_receptive_field(blocks, receptive_field_px):
    (stride,), margin, _ = VGG16(blocks=blocks).get_layout()
    assert 0 <= margin - stride - (receptive_field_px - stride) / 2 < stride


def test_local_weights_match_hub_weights(tmp_path):
    weights = read_weights("timm/vgg16.tv_in1k")
    patches = make_sample_patches(16, 16)
    safetensors.numpy.save_file(weights, tmp_path / "vgg.safetensors")
    torch.save({name: torch.tensor(values) for name, values in weights.items()}, tmp_path / "vgg.pth")
    for name in ("vgg.safetensors", "vgg.pth"):
        local_extractor = VGG16(blocks=2, weights=str(tmp_path / name))
        assert np.array_equal(run_extractor(local_extractor, patches), run_extractor(VGG16(blocks=2), patches))


@pytest.mark.parametrize("name", ["missing.safetensors", "truncated.safetensors", "other.safetensors"])
def test_invalid_weights_rejected(tmp_path, name):
    (tmp_path / "truncated.safetensors").write_bytes(b"\x10\0\0")
    safetensors.numpy.save_file({"features.0.weight": np.zeros(3)}, tmp_path / "other.safetensors")
    with pytest.raises(HistozooError, match=f"Cannot read VGG16 weights from .*{name}"):
        VGG16(weights=str(tmp_path / name)).graph(PatchShape(3, 32, 32))


def test_offline_error_explains_manual_download(tiles, tmp_path):
    command = ["train", tiles, "--method", "vgg16-svm", "--set", "blocks=1", "-o", tmp_path / "model.onnx"]
    process = run_cli(*command, env=make_offline_environment(tmp_path))
    weights_directory = tmp_path / "cache/weights/timm/vgg16.tv_in1k"
    assert process.returncode == 1
    assert "https://huggingface.co/timm/vgg16.tv_in1k" in process.stderr
    assert str(weights_directory) in process.stderr
    assert not (tmp_path / "model.onnx").exists()
    weights_directory.mkdir(parents=True)
    (weights_directory / "model.safetensors").symlink_to(
        histozoo.fetch_weights("timm/vgg16.tv_in1k", "model.safetensors")
    )
    assert run_cli(*command, env=make_offline_environment(tmp_path)).returncode == 0


def generate_blobs(class_count, row_count, seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % class_count
    return (rng.normal(size=(row_count, 5)) + 2 * np.eye(5)[labels]).astype("f"), labels


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("class_count", [2, 4])
def test_decisions_match_scikit_learn(kernel, class_count):
    features, labels = generate_blobs(class_count, 120, 0)
    reference = SVC(kernel=kernel, gamma=0.3, decision_function_shape="ovo").fit(features, labels)
    gamma = 0.3 if kernel == "rbf" else None
    gram_matrix, kernels = (
        pairwise_kernels(x, features, kernel, filter_params=True, gamma=0.3) for x in (features, features * 1.5)
    )
    machine = OneVsOneSVM.fit(gram_matrix, labels, np.ones(120), 1)
    expected = reference.decision_function(features * 1.5).reshape(120, -1) * (-1 if class_count == 2 else 1)
    graph_decisions = run_onnx(
        graph.trace(lambda values: machine.build_decision_graph(values, features, gamma), [5]), features * 1.5
    )
    for decisions in (graph_decisions, machine.compute_decisions(kernels)):
        # libsvm's stopping tolerance limits the agreement.
        np.testing.assert_allclose(decisions[:, *np.triu_indices(class_count, 1)], expected, atol=5e-3)


def test_decision_precision_with_large_weights():
    features, labels = generate_blobs(2, 1000, 0)
    gram_matrix = pairwise_kernels(features.astype(float), metric="rbf", gamma=0.001)
    machine = OneVsOneSVM.fit(gram_matrix, labels, np.ones(1000), 10)
    assert machine.weights[0].sum() > 1000
    actual = run_onnx(graph.trace(lambda values: machine.build_decision_graph(values, features, 0.001), [5]), features)
    np.testing.assert_allclose(actual, machine.compute_decisions(gram_matrix), atol=5e-5)


@pytest.mark.parametrize(
    ("error_counts", "expected_index"), [((90, 80, 85), 2), ((85, 80, 85), 0), ((100, 80, 100), 1)]
)
def test_lowest_cost_within_standard_error(error_counts, expected_index):
    labels = np.arange(400) % 2  # 80 errors have a standard error of 8
    predictions = labels[:, None] ^ (np.arange(400)[:, None] < error_counts)
    assert svm_module.select_lowest_cost([(0.1, 1), (0.1, 100), (0.3, 1)], predictions, labels) == expected_index


def test_reduced_svm_matches_liblinear():
    features, labels = generate_blobs(3, 300, 0)
    support_rows = [np.flatnonzero(labels == label)[:9] for label in range(3)]
    costs = np.linspace(0.1, 1, 300)
    actual = fit_reduced_svm(features, labels, costs, support_rows, None, int).compute_decisions(features @ features.T)
    for i, j in [(0, 1), (0, 2), (1, 2)]:
        rows = np.isin(labels, (i, j))
        reference = LinearSVC(C=0.5, intercept_scaling=100, tol=1e-8).fit(
            features[rows], labels[rows] == i, costs[rows]
        )
        np.testing.assert_allclose(actual[:, i, j], reference.decision_function(features), atol=0.02)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_reduced_svm_matches_exact_accuracy(kernel, monkeypatch):
    def generate_chequerboard(row_count, seed):
        """Return points and labels in a pattern that is too fine to learn from a small sample of the rows."""
        points = np.random.default_rng(seed).uniform(0, 6, (row_count, 2))
        return points, points.astype(int).sum(axis=1) % 3

    generate_data = (
        generate_chequerboard if kernel == "rbf" else lambda row_count, seed: generate_blobs(4, row_count, seed)
    )
    data = make_training_data(*generate_data(1200, 1))
    test_features, test_labels = generate_data(4000, 2)
    settings = SupportVectorMachine(kernel=kernel, cost=10 if kernel == "rbf" else 1, gamma=6)
    exact_predictions = run_onnx(settings.fit(data, FitContext()).graph, test_features).argmax(axis=1)
    monkeypatch.setattr(svm_module, "MAX_SUPPORT_VECTORS", 240)
    fitted = settings.fit(data, FitContext())
    assert fitted.notes["support_vectors"] == 240
    accuracy = np.mean(run_onnx(fitted.graph, test_features).argmax(axis=1) == test_labels)
    assert accuracy > np.mean(exact_predictions == test_labels) - 0.01 > 0.75


@pytest.mark.parametrize("version", OPENCV_VERSIONS)
@pytest.mark.parametrize(("kernel", "class_count"), [("rbf", 20), ("linear", 20), ("rbf", 2), ("linear", 8)])
def test_class_counts_in_both_runtimes(kernel, class_count, version):
    rng = np.random.default_rng(0)
    labels = np.arange(2000) % class_count
    features = (rng.normal(size=(class_count, 8))[labels] + rng.normal(0, 0.7, (2000, 8))).astype("f")
    fitted = SupportVectorMachine(kernel=kernel).fit(make_training_data(features[:400], labels[:400]), FitContext())
    scores = run_onnx(fitted.graph, features[400:])
    accuracy = SVC().fit(features[:400], labels[:400]).score(features[400:], labels[400:])
    assert np.mean(scores.argmax(axis=1) == labels[400:]) > accuracy - 0.02
    assert np.mean(fitted.held_out.scores.argmax(axis=1) == labels[:400]) == pytest.approx(accuracy, abs=0.06)
    model = graph.chain(graph.trace(graph.Array.flatten, [8, 1, 1]), fitted.graph)
    np.testing.assert_allclose(run_in_opencv(model, features[400:420, :, None, None], version), scores[:20], atol=1e-3)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("class_count", [2, 4])
def test_confidence_matches_accuracy_on_new_data(kernel, class_count):
    data = make_training_data(*generate_blobs(class_count, 600, 1))
    fitted = SupportVectorMachine(kernel=kernel).fit(data, FitContext())
    temperature = fit_temperature(fitted.held_out.scores, data.labels)
    features, labels = generate_blobs(class_count, 4000, 2)
    probabilities = softmax(run_onnx(fitted.graph, features) / temperature, axis=1)
    accuracy = np.mean(probabilities.argmax(axis=1) == labels)
    assert accuracy > 0.78
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.04)


def test_model_accuracy_and_runtime_agreement(tiles, tmp_path):
    card = histozoo.train(tiles, tmp_path / "model.onnx", method="vgg16-svm", mpp=KATHER_MPP, group=SLIDE_PATTERN)
    assert card.scores.accuracy > 0.8
    assert card.training["pretrained_weights"] == "timm/vgg16.tv_in1k"
    assert_runtimes_agree(tmp_path / "model.onnx", tiles, tmp_path)


def test_paper_extractor_uses_last_block():
    patches = make_sample_patches(16, 16)[:2]
    actual = run_extractor(build_method_component(VGG16, "vgg16-svm-paper"), patches)
    np.testing.assert_allclose(actual, run_extractor(VGG16(), patches)[:, -512:], atol=1e-5)
