"""Slide-level labels with HDF5 feature files, as CLAM, TRIDENT and `embed` write them."""

import shutil

import h5py
import histozoo
import numpy as np
import pandas as pd
import pytest
import shapely
from helpers.data import load_patches
from helpers.files import read_table
from helpers.slides import draw_lesion_slide
from histozoo import HistozooError, UsageError

METHOD = "stored+lda"


def write_feature_file(path, features, **attributes):
    """Write `features` as CLAM does: one HDF5 chunk per row, and no attributes other than `attributes`."""
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=features, chunks=(1, *features.shape[1:]) if features.size else None)
        file["coords"] = 256 * np.c_[np.divmod(np.arange(len(features)), 8)]
        file["coords"].attrs.update(attributes)


def write_cohort(directory, slide_count, lesion_effect):
    """Write two feature files per patient, and return the label table's path.

    Each patient has a random feature offset. The labels are independent of the features if `lesion_effect` is 0.
    """
    rng = np.random.default_rng(0)
    rows = []
    for patient in range(slide_count // 2):
        patient_offset = rng.normal(0, 0.2 if lesion_effect else 2, 12)
        for name in (f"{patient}a", f"{patient}b"):
            features = patient_offset + rng.normal(size=(rng.integers(30, 60), 12))
            features[:2, :3] += lesion_effect * (patient % 2)
            write_feature_file(directory / "h5_files" / f"{name}.h5", features.astype(np.float16))
            rows.append((name, f"p{patient}", ["normal", "tumour"][patient % 2]))
    pd.DataFrame(rows, columns=["slide_id", "patient", "label"]).to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


def test_third_party_features_evaluate_only(tmp_path):
    """Without a known extractor, no model can be built from the features."""
    table = write_cohort(tmp_path, 32, lesion_effect=5)
    scores = histozoo.evaluate(table, tmp_path / "report", method=METHOD, folds=2, max_patches=5)[METHOD]
    assert scores["levels"]["patient"]["auc"] > 0.95
    assert len(read_table(tmp_path / "report/images.csv")) == 32
    for method in (METHOD, "haralick+lda"):
        with pytest.raises(UsageError, match=r"evaluate --method stored\+lda"):
            histozoo.train(table, tmp_path / "model.onnx", method=method)
    with pytest.raises(UsageError, match="do not name an extractor"):
        histozoo.evaluate(table, tmp_path / "other", method="haralick+lda")


@pytest.mark.slow
def test_uninformative_labels_score_at_chance(tmp_path):
    scores = histozoo.evaluate(
        write_cohort(tmp_path, 80, lesion_effect=0), tmp_path / "report", method=METHOD, folds=2
    )[METHOD]
    assert scores["intervals"]["auc"][0] < 0.5
    assert scores["auc"] < 0.65
    probabilities = [float(row["prob_tumour"]) for row in read_table(tmp_path / "report/images.csv")]
    assert np.abs(np.subtract(probabilities, 0.5)).mean() < 0.2


def test_training_on_embeddings_matches_slides(tmp_path):
    options = {"method": "haralick+lda", "aggregator": "top-k", "folds": 0, "stain_augmentation": "never"}
    for label, lesion_tiles in {"healthy": [], "tumour": [3, 4, 20]}.items():
        slide_directory = tmp_path / "slides" / label
        slide_directory.mkdir(parents=True)
        for seed in range(4):
            draw_lesion_slide(slide_directory / f"{seed}.png", seed + 10 * len(lesion_tiles), lesion_tiles)
        histozoo.embed(slide_directory, tmp_path / "features" / label, extractor="haralick", patch_size=16, mpp=0.5)
    histozoo.train(tmp_path / "features", tmp_path / "a.onnx", **options)
    histozoo.train(tmp_path / "slides", tmp_path / "b.onnx", patch_size=16, mpp=0.5, **options)
    held_out_slides = [draw_lesion_slide(tmp_path / f"{count}.png", 99, range(count)) for count in (0, 3)]
    actual, expected = (histozoo.predict(tmp_path / name, held_out_slides, mpp=0.5) for name in ("a.onnx", "b.onnx"))
    assert actual.classes == ["healthy", "tumour"]
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-3)
    with pytest.raises(UsageError, match=r"--method haralick\+lda"):
        histozoo.train(tmp_path / "features", tmp_path / "c.onnx", method="sml+lda")
    with pytest.raises(UsageError, match="hold no pixels"):
        histozoo.evaluate(tmp_path / "features", tmp_path / "report", model=tmp_path / "a.onnx")
    with pytest.raises(HistozooError, match="trained on 8 of these"):
        histozoo.evaluate(tmp_path / "slides", tmp_path / "report", model=tmp_path / "a.onnx", mpp=0.5)
    with pytest.raises(UsageError, match="Leave out --cells"):
        histozoo.train(tmp_path / "features", tmp_path / "c.onnx", method="haralick+lda", cells=True)

    # A ROI that is applied to only one class would leak the label.
    roi = tmp_path / "roi.geojson"
    histozoo.write_annotations(roi, [histozoo.Drawn(shapely.box(0, 0, 48, 96), "lesion")])
    embed_options = {"extractor": "haralick", "patch_size": 16, "mpp": 0.5, "overwrite": True}
    histozoo.embed(slide_directory / "0.png", tmp_path / "features/tumour", roi=roi, **embed_options)
    with pytest.raises(HistozooError, match="differ in their roi: none and from a file"):
        histozoo.train(tmp_path / "features", tmp_path / "c.onnx", **options)


def test_label_leakage_from_embedding_model_rejected(tmp_path):
    """The embedding model selected its features with the labels of these slides."""
    for seed in range(4):
        directory = tmp_path / "slides" / "ab"[seed % 2]
        directory.mkdir(parents=True, exist_ok=True)
        draw_lesion_slide(directory / f"{seed}.png", seed, range(seed % 2 * 30))
    options = {"settings": {"max_features": 2}, "patch_size": 16, "mpp": 0.5, "stain_augmentation": "never"}
    model = tmp_path / "model.onnx"
    histozoo.train(tmp_path / "slides", model, method="haralick+pnn", **options)
    for label in "ab":
        histozoo.embed(tmp_path / "slides" / label, tmp_path / "features" / label, model=model, mpp=0.5)
    with pytest.raises(HistozooError, match=r"model\.onnx has learnt from this slide's label"):
        histozoo.evaluate(tmp_path / "features", tmp_path / "report", method=METHOD, group="file")


def test_rows_used_once_and_duplicates_grouped(tmp_path):
    table = write_cohort(tmp_path, 8, lesion_effect=0)
    shutil.copy(tmp_path / "h5_files/0a.h5", tmp_path / "h5_files/2b.h5")
    patches = load_patches(table, max_patches=7)
    assert len(set(patches.patient_group_ids)) == 3
    actual = np.concatenate([patches.whole_slides.patch_features[:7], *patches.whole_slides.iter_skipped_tiles(0, 10)])
    with h5py.File(tmp_path / "h5_files/0a.h5") as file:
        assert sorted(actual.tolist()) == sorted(file["features"][:].tolist())


def write_external_links(path):
    with h5py.File(path, "w") as file:
        for name in ("features", "coords"):
            file[name] = h5py.ExternalLink(str(path.with_name("0a.h5")), name)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "is damaged"),
        (lambda path: h5py.File(path, "w").close(), "holds no 'features'"),
        (write_external_links, "holds no 'features'"),
        (lambda path: write_feature_file(path, np.ones((0, 12))), "holds no tile"),
        (lambda path: write_feature_file(path, np.ones(12)), r"the shape \[12\]"),
        (lambda path: write_feature_file(path, np.full((3, 12), np.nan)), "NaN"),
        (lambda path: write_feature_file(path, np.ones((3, 11))), "number of features: 12 and 11"),
        (
            lambda path: write_feature_file(path, np.ones((3, 12)), target_magnification=40),
            "magnification: unknown and 40",
        ),
    ],
)
def test_invalid_feature_file_error_names_file(tmp_path, corrupt_file, message):
    table = write_cohort(tmp_path, 8, lesion_effect=0)
    corrupt_file(tmp_path / "h5_files/3b.h5")
    with pytest.raises(HistozooError, match=rf"3b\.h5.*{message}"):
        histozoo.evaluate(table, tmp_path / "report", method=METHOD)
    assert not (tmp_path / "report").exists()
