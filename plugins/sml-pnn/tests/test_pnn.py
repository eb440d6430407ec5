"""Tests of the PNN, its feature selection and trained models."""

from collections import Counter
from itertools import combinations

import histozoo
import numpy as np
import onnx
import pytest
from helpers.compatibility import assert_runtimes_agree
from helpers.data import KATHER_MPP, SLIDE_PATTERN
from helpers.models import build_method_component, make_training_data, run_extractor, run_onnx
from helpers.patches import make_sample_patches
from histozoo import FitContext, PatchShape, graph
from histozoo_sml_pnn import ProbabilisticNeuralNetwork, TextureAndColour
from histozoo_sml_pnn.features import FEATURE_NAMES
from histozoo_sml_pnn.pnn import compute_discriminant_axes, compute_log_probabilities
from histozoo_sml_pnn.selection import PROBABILITY_FLOOR, compute_search_sigma, score_subset_extensions
from scipy.spatial.distance import cdist, pdist
from scipy.special import logsumexp, softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis


def compute_reference_probabilities(values, points, labels, sigma):
    exponents = -cdist(values, points, "sqeuclidean") / (2 * sigma**2)
    means = [logsumexp(exponents[:, labels == label], axis=1) - np.log(np.sum(labels == label)) for label in range(3)]
    return softmax(np.transpose(means), axis=1)


def test_graph_matches_reference_including_outliers():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(60, 4)).astype("f")
    labels = rng.choice(3, 60, p=[0.6, 0.3, 0.1])
    values = np.vstack([rng.normal(size=(20, 4)), rng.normal(0, 300, (5, 4))])
    actual = run_onnx(graph.trace(lambda x: compute_log_probabilities(x, points, labels, 0.4), [4]), values)
    np.testing.assert_allclose(np.exp(actual), compute_reference_probabilities(values, points, labels, 0.4), atol=1e-4)


def test_subset_scores_match_reference():
    rng = np.random.default_rng(1)
    features = rng.normal(0, 0.5, (90, 5)).astype("f")
    labels = np.arange(90) % 3
    folds = rng.integers(4, size=90)
    base_subsets = np.array(list(combinations(range(5), 2)))
    scores = score_subset_extensions(features, labels, folds, base_subsets)
    for base_index, added_feature in [(0, 4), (5, 0), (9, 2)]:
        subset_features = features[:, [*base_subsets[base_index], added_feature]]
        expected = 0
        for fold in range(4):
            is_held_out = folds == fold
            probabilities = compute_reference_probabilities(
                subset_features[is_held_out],
                subset_features[~is_held_out],
                labels[~is_held_out],
                compute_search_sigma(30, 3),
            )
            expected += (
                np.log(probabilities[np.arange(is_held_out.sum()), labels[is_held_out]] + PROBABILITY_FLOOR).sum() / 30
            )
        assert scores[base_index, added_feature] == pytest.approx(expected, rel=1e-3)


def test_exhaustive_search_finds_feature_interaction():
    rng = np.random.default_rng(2)
    features = rng.normal(size=(400, 12))
    labels = (features[:, [2, 7, 9]].prod(axis=1) > 0).astype(int)
    fitted = ProbabilisticNeuralNetwork(max_features=4).fit(make_training_data(features, labels), FitContext())
    assert sorted(fitted.used_features) == [2, 7, 9]


def test_discriminants_match_scikit_learn():
    rng = np.random.default_rng(3)
    labels = np.arange(3000) % 4
    # The variance is large enough to make the shrinkage negligible.
    features = 100 * (rng.normal(size=(3000, 6)) + rng.normal(size=(4, 6))[labels]) @ rng.normal(size=(6, 6))
    actual = features[:50] @ compute_discriminant_axes(features, labels, np.ones(3000))
    expected = LinearDiscriminantAnalysis().fit(features, labels).transform(features[:50])
    np.testing.assert_allclose(pdist(actual), pdist(expected), rtol=0.01)


def test_default_handles_correlated_noise():
    rng = np.random.default_rng(4)
    labels = np.arange(400) % 2
    features = rng.normal(0, 0.35, (400, 8)) @ rng.normal(size=(8, 40)) + rng.normal(0, 0.2, (400, 40))
    features += np.outer(labels, [0.2, -0.2] * 20)

    def compute_accuracy(method_name):
        data = make_training_data(features[:200], labels[:200])
        fitted = build_method_component(ProbabilisticNeuralNetwork, method_name).fit(data, FitContext())
        return np.mean(run_onnx(fitted.graph, features[200:]).argmax(axis=1) == labels[200:])

    assert compute_accuracy("sml-pnn") > 0.95
    assert compute_accuracy("sml-pnn-paper") < 0.85


@pytest.mark.slow
def test_model_computes_only_selected_features(tiles, tmp_path):
    subset_model = tmp_path / "subset.onnx"
    full_model = tmp_path / "full.onnx"
    options = {"method": "sml-pnn", "mpp": KATHER_MPP, "group": SLIDE_PATTERN}
    card = histozoo.train(tiles, subset_model, settings={"max_features": 2}, **options)
    assert card.scores.accuracy > 0.7
    assert 1 <= len(card.training["features"]) <= 2
    assert set(card.training["features"]) <= set(FEATURE_NAMES)
    assert_runtimes_agree(subset_model, tiles, tmp_path)
    assert "features" not in histozoo.train(tiles, full_model, **options).training
    assert len(onnx.load(subset_model).graph.node) < len(onnx.load(full_model).graph.node) / 4


def test_paper_feature_subset():
    extractor = build_method_component(TextureAndColour, "sml-pnn-paper")
    patches = make_sample_patches(20, 20)
    names = extractor.feature_names(PatchShape(3, 20, 20))
    families = Counter(name.partition("_")[0] for name in names)
    assert families == {"histogram": 1, "cooccurrence": 4, "haar2": 1, "tamura": 1, "lab": 1}
    expected = run_extractor(TextureAndColour(), patches)[:, [FEATURE_NAMES.index(name) for name in names]]
    np.testing.assert_allclose(run_extractor(extractor, patches), expected, rtol=1e-5)
    data = make_training_data(np.random.default_rng(0).normal(size=(40, 8)), np.arange(40) % 2)
    assert (
        build_method_component(ProbabilisticNeuralNetwork, "sml-pnn-paper").fit(data, FitContext()).used_features
        is None
    )
