"""Training behaviour common to all classifiers: patches, folds, the feature cache, calibration and scores."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import histozoo
import numpy as np
import pytest
from helpers.data import KATHER_MPP, load_patches, read_tiles
from helpers.patches import load_ihc_image
from histozoo.datasets.folds import make_folds
from histozoo.extraction import feature_cache
from histozoo.extraction.features import Features, _apply_random_symmetry
from histozoo.model.runner import Runner
from histozoo.training.calibration import fit_temperature
from histozoo_gd_glcm.components import Haralick
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax

FAST_OPTIONS = {"method": "haralick+logistic", "settings": {"cost": 1}}


@given(st.integers(0, 2**32 - 1), st.integers(1, 9), st.integers(2, 5), st.integers(2, 6))
def test_folds_separate_groups_and_keep_classes(seed, group_count, class_count, fold_count):
    rng = np.random.default_rng(seed)
    image_labels = np.concatenate([np.arange(class_count), rng.integers(class_count, size=rng.integers(25))])
    images = np.repeat(np.arange(len(image_labels)), rng.integers(2, 5, len(image_labels)))
    names = [str(label) for label in range(class_count)]
    patches = SimpleNamespace(
        labels=image_labels[images],
        image_group_ids=images,
        region_group_ids=None,
        patient_group_ids=rng.integers(group_count, size=len(image_labels))[images],
        class_names=names,
    )
    rows = np.arange(len(images))
    actual = make_folds(patches, rows, fold_count, seed)
    assert sorted(np.concatenate([fold.validation for fold in actual.folds])) == rows.tolist()
    for training, validation in actual.folds:
        assert sorted([*training, *validation]) == rows.tolist()
        assert set(patches.labels[training]) == set(range(class_count))
        for level, group_ids in (("group", patches.patient_group_ids), ("image", images)):
            is_split_at_level = np.array([actual.grouping_levels[name] == level for name in names])[patches.labels]
            assert not set(group_ids[training][is_split_at_level[training]]) & set(
                group_ids[validation][is_split_at_level[validation]]
            )


def test_no_score_without_groups(tiles, tmp_path):
    card = histozoo.train(tiles, tmp_path / "m.onnx", **FAST_OPTIONS)
    assert card.scores is None
    assert set(card.training["inner_folds_split_by"].values()) == {"image"}


def test_patient_directories_group_without_names_in_card(tiles, tmp_path):
    for index, path in enumerate(read_tiles(tiles)[0]):
        patient = "Smith" if path.parent.name == "07_ADIPOSE" else ["Smith", "Jones", "Okafor"][index % 3]
        directory = tmp_path / "data" / path.parent.name / patient
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
    card = histozoo.train(tmp_path / "data", tmp_path / "m.onnx", **FAST_OPTIONS)
    assert card.training["groups"] == 3
    assert card.training["inner_folds_split_by"] == {
        "02_STROMA": "group",
        "04_LYMPHO": "group",
        "07_ADIPOSE": "image",
    }
    assert card.scores is None
    assert "07_ADIPOSE" in card.training["no_score"]
    assert b"Smith" not in (tmp_path / "m.onnx").read_bytes()
    shutil.copy(path, tmp_path / "data/02_STROMA")
    with pytest.raises(histozoo.HistozooError, match="patient directories"):
        load_patches(tmp_path / "data")


@pytest.mark.parametrize(
    ("options", "size", "mpp", "patches_per_image"),
    [
        ({}, 150, None, 1),
        ({"mpp": 0.5, "model_mpp": 0.51}, 150, 0.51, 1),
        ({"mpp": 0.5, "patch_size": 50}, 50, 0.5, 9),
        ({"mpp": 0.5, "patch_size": 300}, 300, 0.25, 1),
        ({"patch_size": 224}, 224, None, 1),
        ({"mpp": 0.5, "model_mpp": 1.0}, 75, 1.0, 1),
        ({"mpp": 0.5, "model_mpp": 0.25}, 150, 0.25, 4),
    ],
)
def test_patch_size_and_mpp_defaults(tiles, options, size, mpp, patches_per_image):
    patches = load_patches(tiles, **options)
    assert (patches.pixels.shape[1:], patches.spec.mpp) == ((size, size, 3), mpp)
    stroma, lymphocytes, fat = np.bincount(patches.labels) / (24 * patches_per_image)
    assert stroma == lymphocytes == 1
    assert fat > 0.8  # the tissue mask treats the inside of a large fat cell as background


@pytest.mark.parametrize("mpp", [None, KATHER_MPP])
def test_predict_matches_training_on_enlarged_tile(tiles, tmp_path, mpp):
    histozoo.train(tiles, tmp_path / "m.onnx", patch_size=224, mpp=mpp, **FAST_OPTIONS)
    model = histozoo.load(tmp_path / "m.onnx")
    paths = read_tiles(tiles)[0][:4]
    expected = model.classify(load_patches(tiles, patch_size=224, mpp=mpp).pixels[:4])[0]
    for metadata_mpp in {None, mpp, mpp and 0.5}:
        np.testing.assert_allclose(histozoo.predict(model, paths, mpp=metadata_mpp).probabilities, expected, atol=1e-6)


def test_feature_cache_keyed_by_content_and_extractor(tiles, tmp_path, monkeypatch):
    monkeypatch.setenv("HISTOZOO_CACHE", str(tmp_path / "cache"))
    batch_sizes = []
    run_patches = Runner.run_patches
    monkeypatch.setattr(
        Runner, "run_patches", lambda self, batch: batch_sizes.append(len(batch)) or run_patches(self, batch)
    )

    def read_features(directory, **settings):
        batch_sizes.clear()
        patches = load_patches(directory)
        return Features(Haralick(**settings), patches, histozoo.Monitor()).read(np.arange(len(patches.labels)))

    expected = read_features(tiles)
    assert sum(batch_sizes) == 72
    copy = shutil.copytree(tiles, tmp_path / "copy")
    Image.fromarray(load_ihc_image()[:150, :150]).save(copy / "07_ADIPOSE/zz-new.png")
    assert np.array_equal(read_features(copy)[:72], expected)
    assert sum(batch_sizes) == 1
    read_features(tiles, levels=16)
    assert sum(batch_sizes) == 72
    for shard in (tmp_path / "cache").glob("features/*/*.npy"):
        os.truncate(shard, 200)
    assert np.array_equal(read_features(tiles), expected)
    monkeypatch.setattr(feature_cache, "MAX_CACHE_BYTES", 1000)
    read_features(tiles)
    assert sum(path.stat().st_size for path in Path(tmp_path, "cache").rglob("*.npy")) <= 1000


def test_augmentation_covers_shape_preserving_symmetries():
    rng = np.random.default_rng(0)
    for patch, expected_count in ((load_ihc_image()[:5, :5], 8), (load_ihc_image()[:5, :7], 4)):
        symmetries = [np.rot90(variant, turns) for variant in (patch, patch[::-1]) for turns in range(4)]
        expected = {image.tobytes() for image in symmetries if image.shape == patch.shape}
        assert {_apply_random_symmetry(patch, rng).tobytes() for _ in range(100)} == expected
        assert len(expected) == expected_count


def test_calibration_recovers_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (20_000, 4))
    labels = (softmax(logits, axis=1).cumsum(axis=1) > rng.random((20_000, 1))).argmax(axis=1)
    assert fit_temperature(logits * 7, labels) == pytest.approx(7, rel=0.05)


def test_calibration_limits_confidence_on_small_sample():
    scores = np.eye(2)[[0, 1] * 4]
    assert softmax(scores[0] / fit_temperature(scores, np.array([0, 1] * 4)))[0] == pytest.approx(0.95, abs=0.01)
