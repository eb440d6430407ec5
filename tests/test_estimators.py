"""The scikit-learn adapters, the `features` table, and the built-in linear discriminant (LDA)."""

import pickle
import re

import histozoo
import numpy as np
import pytest
from helpers.commands import run_cli
from helpers.data import KATHER_MPP, SLIDE_PATTERN, read_tiles
from helpers.files import read_table
from helpers.models import run_extractor
from histozoo.builtin.classifiers.discriminant import fit_discriminants
from histozoo.zoo.registry import Registry
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


@pytest.fixture(scope="module")
def dataset(tiles):
    paths, pixels = read_tiles(tiles)
    groups = [re.search(SLIDE_PATTERN, path.name)[1] for path in paths]
    return paths, pixels[:, :64, :64], np.array([path.parent.name for path in paths]), groups


def test_sklearn_transformer_in_pipeline(dataset):
    paths, pixels, labels, groups = dataset
    pipeline = make_pipeline(histozoo.ExtractorTransformer("haralick"), StandardScaler(), LogisticRegression())
    assert cross_val_score(pipeline, pixels, labels, groups=groups, cv=GroupKFold(2)).mean() > 0.6
    transformer = histozoo.ExtractorTransformer("gd-glcm", {"form": "per-matrix"}).set_output(transform="pandas")
    frame = pickle.loads(pickle.dumps(transformer.fit(paths[:2]))).transform(paths[:3])
    expected = run_extractor(
        Registry().create_extractor({"name": "gd-glcm", "form": "per-matrix"}), read_tiles(paths[0].parents[1])[1][:3]
    )
    np.testing.assert_allclose(frame, expected.reshape(3, -1), atol=1e-6)
    assert frame.columns.is_unique
    with pytest.raises(ValueError, match="fitted on patches of"):
        transformer.transform(pixels)
    with pytest.raises(ValueError, match="whole numbers from 0 to 255"):
        transformer.fit(pixels / 255)


def test_sklearn_classifier_grid_search_and_save(dataset, tmp_path):
    _, pixels, labels, groups = dataset
    # 5, 10 and 15 have a different order when sorted as strings.
    numeric_labels = np.unique(labels, return_inverse=True)[1] * 5 + 5
    grid = {"settings": [{"shrinkage": 0.1}, {"shrinkage": 1e6}]}
    search = GridSearchCV(histozoo.MethodClassifier("haralick+lda", mpp=0.5), grid, cv=GroupKFold(2))
    best_estimator = search.fit(pixels, numeric_labels, groups=groups).best_estimator_
    assert best_estimator.score(pixels, numeric_labels) > 0.8
    best_estimator.save(tmp_path / "m.onnx")
    assert histozoo.info(tmp_path / "m.onnx").class_names == ["5", "10", "15"]
    np.testing.assert_allclose(
        histozoo.load(tmp_path / "m.onnx").classify(pixels)[0], best_estimator.predict_proba(pixels), atol=1e-6
    )
    assert clone(best_estimator).fit(pixels, numeric_labels, groups).card_.training["groups"] == len(set(groups))


def test_features_table_with_and_without_labels(tiles, tmp_path):
    options = ["--extractor", "haralick", "--mpp", KATHER_MPP, "--group", SLIDE_PATTERN]
    assert run_cli("features", tiles, *options, "-o", tmp_path / "all.csv").returncode == 0
    rows = read_table(tmp_path / "all.csv")
    paths, pixels = read_tiles(tiles)
    assert [(row["path"], row["label"]) for row in rows] == [(str(path), path.parent.name) for path in paths]
    feature_names = histozoo.features(tiles / "02_STROMA", tmp_path / "one.csv", extractor="haralick")
    assert list(rows[0]) == ["path", "label", "group", "x", "y", "width", "height", *feature_names]
    expected = run_extractor(Registry().create_extractor({"name": "haralick"}), pixels)
    for table in (rows, read_table(tmp_path / "one.csv")):
        actual = [[float(row[name]) for name in feature_names] for row in table]
        np.testing.assert_allclose(actual, expected[: len(table)], rtol=1e-5)
    with pytest.raises(histozoo.UsageError, match="do not fit in a table"):
        histozoo.features(tiles, tmp_path / "x.csv", extractor="pixels")


@given(st.integers(0, 2**32 - 1), st.sampled_from([4, 50]))
def test_lda_matches_sklearn(seed, feature_count):
    """With 50 features, there are more features than samples."""
    rng = np.random.default_rng(seed)
    labels = np.arange(30) % 3
    noise = rng.normal(size=(30, feature_count))
    class_means = rng.normal(size=(3, feature_count))
    scales = rng.uniform(1, 9, feature_count)
    features = ((noise + class_means[labels]) * scales).astype(np.float32)
    mean, ((weights, bias),) = fit_discriminants(features, labels, np.ones(30), [0.5])

    class ShrinkageCovariance:
        def fit(self, samples):
            self.covariance_ = np.cov(samples.T, bias=True) + 0.5 * np.eye(feature_count)

    standardised = StandardScaler().fit_transform(features)
    oracle = LinearDiscriminantAnalysis("lsqr", covariance_estimator=ShrinkageCovariance()).fit(standardised, labels)
    np.testing.assert_allclose(
        (features - mean) @ weights + bias + np.log(1 / 3), oracle.decision_function(standardised), atol=2e-3
    )
