"""Multiple-instance learning: one label per slide, with a lesion that covers only a few tiles."""

import histozoo
import numpy as np
import pandas as pd
import pytest
from helpers.compatibility import OPENCV_VERSIONS, run_in_opencv
from helpers.files import read_table
from helpers.patches import to_nchw
from helpers.slides import draw_lesion_slide
from histozoo import HistozooError, UsageError, testing
from histozoo.builtin.aggregators import Attention, Maximum, Mean, TopK
from histozoo.builtin.mil.gated_attention import AttentionNetwork
from histozoo.extraction.slide_features import SlideFeatures
from histozoo.model.pooling import TilePool
from histozoo.model.runner import Runner
from histozoo.training import augmentation
from histozoo.training.calibration import fit_slide_calibration
from histozoo.training.trainer import Trainer
from histozoo.zoo.registry import Registry
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.optimize import approx_fprime
from scipy.special import expit, log_softmax, softmax
from scipy.stats import gmean
from sklearn.metrics import roc_auc_score

GRID_SIZE = 6
TILE_SIZE = 16
OPTIONS = {"method": "haralick+lda", "mpp": 0.5, "patch_size": TILE_SIZE}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slides")
    rng = np.random.default_rng(0)
    for seed in range(24):
        draw_lesion_slide(directory / f"{seed}.png", seed, rng.choice(GRID_SIZE**2, 2 * (seed % 2), replace=False))
    rows = [(f"{seed}.png", "tumour" if seed % 2 else "healthy", f"p{seed // 2}") for seed in range(24)]
    pd.DataFrame(rows, columns=["image", "label", "patient"]).to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def model(table):
    # The classifier trains on four tiles per slide, so most lesions are outside that sample.
    path = table.with_name("model.onnx")
    histozoo.train(table, path, aggregator="max", max_patches=4, folds=2, **OPTIONS)
    return path


def pool_evidence(aggregator, evidence, areas):
    return (
        TilePool(Runner(aggregator.graph(3).SerializeToString()), 3).add_tiles(evidence, areas).compute_probabilities()
    )


@pytest.mark.parametrize("name", ["max", "top-k", "attention"])
def test_learned_aggregators_pass_contract_checks(name):
    for check in testing.aggregator_checks(name)[1:]:
        check()


@given(st.integers(1, 30), st.integers(0, 99))
def test_aggregators_match_formulas(count, seed):
    rng = np.random.default_rng(seed)
    values = rng.uniform(0.01, 1, (count, 4))
    areas = rng.uniform(0.5, 1, count)
    unit_areas = np.ones(count)
    for aggregator, evidence, sizes, expected in [
        (Mean(), values[:, 1:], areas, np.average(values[:, 1:], axis=0, weights=areas)),
        (Maximum(), values[:, 1:], areas, values[:, 1:].max(axis=0)),
        (TopK(top_tiles=5), values[:, 1:], unit_areas, gmean(np.sort(values[:, 1:], axis=0)[-5:])),
        (Attention(), values, areas, softmax(softmax(values[:, 0] + np.log(areas)) @ values[:, 1:])),
    ]:
        np.testing.assert_allclose(pool_evidence(aggregator, evidence, sizes), expected / expected.sum(), atol=1e-5)
        subdivided_probabilities = pool_evidence(aggregator, evidence.repeat(4, axis=0), sizes.repeat(4) / 4)
        np.testing.assert_allclose(subdivided_probabilities, expected / expected.sum(), atol=1e-5)


@pytest.mark.parametrize("aggregator", [Maximum(), TopK()])
def test_extreme_tile_preserves_other_lesion_weights(aggregator):
    scores = np.r_[18, 14, 13, np.linspace(6, 0, 40)][:, None]
    weights = (
        TilePool(Runner(aggregator.graph(1).SerializeToString()), 1)
        .add_tiles(np.exp(scores), np.ones(43))
        .compute_tile_weights()[:, 0]
    )
    assert (np.diff(weights) < 0).all()
    assert weights[2] > 0.25 > 0.02 > weights[3]


def test_attention_gradients_and_graph_match_formula():
    rng = np.random.default_rng(0)
    network = AttentionNetwork(*(rng.normal(size=part.shape) for part in AttentionNetwork.create_random(4, 3, 2, rng)))
    tiles = rng.normal(size=(2, 5, 4))
    counts = rng.integers(1, 4, (2, 5))
    targets = np.eye(2)

    def compute_logits(net):
        return (
            np.tanh(tiles @ net.content_weights + net.content_bias) * expit(tiles @ net.gate_weights + net.gate_bias)
        ) @ net.attention_weights

    def compute_loss(values, name):
        net = network._replace(**{name: values.reshape(getattr(network, name).shape)})
        slides = (softmax(compute_logits(net) + np.log(counts)[..., None], axis=1) * tiles).sum(axis=1)
        return -(targets * log_softmax(slides @ net.class_weights + net.class_bias, axis=1)).sum() / 2

    for name, actual in zip(network._fields, network.compute_gradients(tiles, counts, targets, 0), strict=True):
        expected = approx_fprime(getattr(network, name).ravel(), compute_loss, 1e-7, name)
        np.testing.assert_allclose(actual.ravel(), expected, atol=1e-5)
    runner = Runner(histozoo.graph.trace(network.compute_evidence, [4]).SerializeToString())
    np.testing.assert_allclose(runner.run_batched(tiles[0])[0][:, :1], compute_logits(network)[0], atol=1e-5)


@pytest.mark.parametrize("aggregator", [TopK(), Attention()], ids=lambda aggregator: aggregator.name)
def test_sparse_lesion_learned_beyond_bag_size(aggregator):
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 2
    slides = rng.normal(size=(60, 1000, 8)) + rng.normal(0, 0.3, (60, 1, 8))
    slides[1::2, -10:, :2] += 4
    slides = slides.astype(np.float32)
    data = histozoo.TrainingSlides(
        "ab", 8, labels[:40], np.full(40, 1000), np.ones(40), lambda slide: np.split(slides[slide], 4)
    )
    evidence = Runner(aggregator.fit(data, histozoo.FitContext()).SerializeToString())
    pooling = Runner(aggregator.graph(2).SerializeToString())
    probabilities = [
        TilePool(pooling, 2).add_tiles(evidence.run_batched(tiles)[0], np.ones(1000)).compute_probabilities()[1]
        for tiles in slides[40:]
    ]
    assert roc_auc_score(labels[40:], probabilities) > 0.95


def test_slide_calibration_recovers_probabilities():
    rng = np.random.default_rng(0)
    odds = rng.normal(0, 2, 4000)
    labels = (rng.random(4000) < expit(odds)).astype(int)
    scores = np.c_[odds * 0, odds / 20 + 3]
    slope, offsets, _ = fit_slide_calibration(scores, labels, np.ones(4000))
    np.testing.assert_allclose(softmax(scores * slope + offsets, axis=1)[:, 1], expit(odds), atol=0.04)


def test_infer_slide_class_and_tile_attribution(model, tmp_path):
    card = histozoo.info(model)
    assert (card.scores.accuracy, card.training["patches"]) == (1, {"healthy": 48, "tumour": 48})
    assert "pooled over images" in card.scores.protocol
    slides = [
        draw_lesion_slide(tmp_path / f"{name}.png", 100, lesion)
        for name, lesion in {"a": [], "b": [9], "c": [35]}.items()
    ]
    samples = pd.DataFrame({"slide": ["a", "b", "c"], "patient": ["x", "y", "y"]})
    results = tmp_path / "results"
    summaries = histozoo.infer(model, slides, results, mpp=0.5, samples=samples)
    assert [summary.pooled_class for summary in summaries] == ["healthy", "tumour", "tumour"]
    actual = np.array([summary.classes["tumour"].prob for summary in summaries])
    np.testing.assert_allclose(histozoo.predict(model, slides, mpp=0.5).probabilities[:, 1], actual, atol=1e-5)
    patients = [float(row["prob_tumour"]) for row in read_table(results / "patients.csv")]
    np.testing.assert_allclose(patients, [actual[0], actual[1:].mean()], atol=1e-5)

    top_tile = max(read_table(results / "b/deciding-tiles.csv"), key=lambda row: float(row["weight_tumour"]))
    assert (top_tile["x"], top_tile["y"]) == ("48", "16")
    heatmap = np.asarray(Image.open(results / "b/deciding-tiles.png")).astype(int)
    assert 0.5 < (heatmap[..., 0] - heatmap[..., 2] > 150).sum() / 64**2 < 1.5
    montage = Image.open(results / "b/top-tiles.png")
    lesion = Image.open(slides[1]).crop((48, 16, 64, 32))
    np.testing.assert_array_equal(montage.crop((20, 88, 196, 264)), lesion.resize((176, 176)))
    assert summaries[1].slide_prediction_text in (results / "contact-sheet.html").read_text()
    # The images in `results` must not be discovered as slides.
    assert len(histozoo.infer(model, tmp_path, results, mpp=0.5, samples=samples)) == 3
    (overlapping,) = histozoo.infer(model, slides[1], tmp_path / "overlap", mpp=0.5, overlap=0.5)
    assert overlapping.pooled_class == "tumour"


def test_background_only_slide_has_no_class(model, tmp_path):
    (summary,) = histozoo.infer(model, np.full((96, 96, 3), 240, np.uint8), tmp_path, mpp=0.5)
    assert (summary.status, summary.pooled_class, summary.slide_prediction_text) == ("empty", None, "")


def test_model_evaluation_pools_all_tiles(model, tmp_path):
    slides = [draw_lesion_slide(tmp_path / f"{seed}.png", 200 + seed, [seed] if seed % 2 else []) for seed in range(4)]
    data = pd.DataFrame({"image": slides, "label": ["healthy", "tumour"] * 2})
    assert histozoo.evaluate(data, tmp_path / "report", model=model, mpp=0.5, max_patches=1)["model.onnx"]["auc"] == 1
    actual = [float(row["prob_tumour"]) for row in read_table(tmp_path / "report/images.csv")]
    np.testing.assert_allclose(actual, histozoo.predict(model, slides, mpp=0.5).probabilities[:, 1], atol=1e-5)


def test_evidence_output_in_opencv_export_and_optimize(model, table, tmp_path):
    patches = testing.sample_patches(TILE_SIZE)[0][:4]
    loaded_model = histozoo.load(model)
    actual = run_in_opencv(model, to_nchw(patches), OPENCV_VERSIONS[-1], "probabilities")
    np.testing.assert_allclose(actual, loaded_model.classify(patches)[0], atol=1e-3)
    histozoo.export(model, tmp_path / "package", to="bioimageio")
    assert np.load(tmp_path / "package/test_evidence.npy").shape == (1, 2)
    with pytest.raises(HistozooError, match="a few of its tiles"):
        histozoo.optimize(model, table, tmp_path / "small.onnx", mpp=0.5)


def test_aggregator_selection_excludes_test_patients(table, tmp_path, monkeypatch):
    active_fits = []
    patients_per_fit = []
    original_train_model = Trainer.train_model
    original_read = SlideFeatures.read

    def spy_train_model(self, *arguments):
        active_fits.append(set())
        trained = original_train_model(self, *arguments)
        patients_per_fit.append(active_fits.pop())
        return trained

    def spy_read(self, image):
        for patients in active_fits:
            patients.add(self.features.patches.dataset.samples[image].group)
        return original_read(self, image)

    monkeypatch.setattr(Trainer, "train_model", spy_train_model)
    monkeypatch.setattr(SlideFeatures, "read", spy_read)
    (scores,) = histozoo.evaluate(table, tmp_path, folds=2, max_patches=4, **OPTIONS).values()
    assert scores["auc"] > 0.95
    assert "mean" not in scores["aggregators"]
    for fold, patients in enumerate(patients_per_fit):
        test_patients = {row["group"] for row in read_table(tmp_path / "images.csv") if row["fold"] == str(fold)}
        assert (len(patients), len(test_patients), patients & test_patients) == (6, 6, set())


def test_aggregator_fallback_with_few_slides(table, tmp_path):
    data = pd.read_csv(table)
    output = tmp_path / "model.onnx"
    data["image"] = [table.with_name(name) for name in data["image"]]
    assert histozoo.train(data[:6], output, folds=0, **OPTIONS).aggregator_name == "mean"
    assert histozoo.train(data[:3], output, folds=0, **OPTIONS).aggregator_name is None
    with pytest.raises(HistozooError, match="two or more slides of each class"):
        histozoo.train(data[:3], output, folds=0, aggregator="max", **OPTIONS)
    with pytest.raises(UsageError, match="larger than a patch"):
        histozoo.train(data, output, method="haralick+lda", aggregator="max")


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("haralick+pnn", {"max_features": 2}),
        ("gd-glcm", {"form": "per-matrix"}),
        pytest.param("cmb-cnn", {"epochs": 2}, marks=pytest.mark.slow),
    ],
)
def test_saved_model_pooling_matches_fit(table, tmp_path, monkeypatch, method, settings):
    fits = []
    original_train_model = Trainer.train_model
    monkeypatch.setattr(
        Trainer, "train_model", lambda *arguments: fits.append(original_train_model(*arguments)) or fits[-1]
    )
    options = {**OPTIONS, "method": method, "settings": settings, "patch_size": 32, "stain_augmentation": "never"}
    data = pd.read_csv(table)[:4]
    data["image"] = [table.with_name(name) for name in data["image"]]
    card = histozoo.train(data, tmp_path / "m.onnx", aggregator="top-k", folds=0, max_patches=4, **options)
    assert card.evidence_size == (0 if method == "cmb-cnn" else 2)
    actual = histozoo.predict(tmp_path / "m.onnx", list(data["image"]), mpp=0.5).probabilities
    np.testing.assert_allclose(actual, fits[0].predict_slides(range(4)), atol=1e-4)


def test_bootstrap_weights_follow_draw_counts(table, tmp_path, monkeypatch):
    training_slides = []
    monkeypatch.setattr(Maximum, "fit", lambda _, slides, context: training_slides.append(slides))
    histozoo.evaluate(table, tmp_path, aggregator="max", bootstrap=1, stain_augmentation="never", **OPTIONS)
    draw_counts = [int(row["times"]) for row in read_table(tmp_path / "folds.csv") if row["role"] == "training"]
    assert max(draw_counts) > 1
    np.testing.assert_array_equal(np.sign(np.diff(training_slides[-1].weights.round(9))), np.sign(np.diff(draw_counts)))


def test_compare_excludes_training_slides(model, table, tmp_path):
    slides = [table.with_name(f"{seed}.png") for seed in (0, 1)]
    slides += [draw_lesion_slide(tmp_path / f"new{seed}.png", seed, range(seed % 2)) for seed in (50, 51)]
    histozoo.infer(model, slides, tmp_path / "results", mpp=0.5)
    sample_sheet = pd.DataFrame({"slide": [path.name for path in slides], "patient": list("pqrs"), "arm": list("abab")})
    comparison = histozoo.compare(tmp_path / "results", tmp_path / "out", samples=sample_sheet, by="arm")
    assert [message.partition(" (`")[0] for message in comparison.left_out] == [
        f"{name}: the model was trained on its label" for name in ("0 (a)", "1 (b)")
    ]
    rows = comparison.to_frame()[["measure", "n_a", "n_b"]].values.tolist()
    assert rows == [["prob_healthy", 1, 1], ["prob_tumour", 1, 1]]


@pytest.mark.parametrize("step", [1, 2])
def test_slide_calibration_uses_all_original_patches(table, tmp_path, monkeypatch, step):
    """The stub's held-out scores cover every `step`th row, and equal the features that it received."""
    monkeypatch.setattr(augmentation, "MAX_PATCHES_FOR_FULL_COPY", 10)  # as in a dataset of thousands of patches
    calls = []
    monkeypatch.setattr(Trainer, "_fit_aggregator", lambda *args: calls.append(args))
    classifier_class = type(Registry().configure_method(OPTIONS["method"]).classifier)

    def fit_stub(_, data, context):
        scores = histozoo.HeldOut(data.rows[::step], data.arrays()[0][::step, :2])
        return histozoo.Fitted(histozoo.graph.trace(lambda values: values[:, :2], data.shape), held_out=scores)

    monkeypatch.setattr(classifier_class, "fit", fit_stub)
    histozoo.train(table, tmp_path / "model.onnx", folds=0, max_patches=4, stain_augmentation="always", **OPTIONS)
    ((trainer, rows, _, held_out, _),) = calls
    assert sorted(held_out.rows) == rows.tolist()
    np.testing.assert_allclose(held_out.scores, trainer.features.read(held_out.rows)[:, :2])
