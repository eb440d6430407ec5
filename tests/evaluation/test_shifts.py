"""The robustness table: scores under simulated distribution shifts."""

from types import SimpleNamespace

import histozoo
import numpy as np
import pytest
from helpers.data import SLIDE_PATTERN, read_tiles
from helpers.patches import load_ihc_image
from histozoo.contract.fitting import Fold
from histozoo.evaluation.robustness import select_rows_to_shift
from histozoo.evaluation.shifts import SHIFTS, apply_shift
from histozoo.utils.geometry import PatchSpec
from PIL import Image
from skimage.color import rgb2hsv
from skimage.draw import disk
from sklearn.metrics import balanced_accuracy_score


def test_paler_shift_matches_direct_classification(tiles, tmp_path):
    paths, pixels = read_tiles(tiles)
    for index, path in enumerate(paths):
        directory = tmp_path / ("training" if index % 3 else "test") / path.parent.name
        directory.mkdir(parents=True, exist_ok=True)
        (directory / path.name).symlink_to(path.resolve())
    histozoo.train(tmp_path / "training", tmp_path / "m.onnx", method="haralick+lda", stain_augmentation="never")
    (result,) = histozoo.evaluate(tmp_path / "test", tmp_path / "out", model=tmp_path / "m.onnx").values()
    white = Image.new("RGB", (150, 150), "white")
    labels = np.arange(3).repeat(8)
    pale_pixels = np.rint(0.7 * pixels[::3] + 0.3 * np.asarray(white) + 1e-9).astype(np.uint8)
    probabilities, ood_scores = histozoo.load(tmp_path / "m.onnx").classify(pale_pixels)
    predicted = probabilities.argmax(axis=1)
    is_ood = ood_scores > 1
    row = result["shifts"]["paler"]
    assert row["patches"] == 24
    assert row["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, predicted), abs=1e-5)
    assert row["loss"] == pytest.approx(result["balanced_accuracy"] - row["balanced_accuracy"], abs=1e-5)
    assert row["loss"] > 0
    assert row["unfamiliar_share"] == pytest.approx(is_ood.mean(), abs=1e-5)
    assert row["error_if_unfamiliar"] == pytest.approx((predicted != labels)[is_ood].mean(), abs=1e-5)
    assert "30% paler" in (tmp_path / "out/report.html").read_text()


def test_shift_scores_survive_resume(tiles, tmp_path):
    options = {"method": "haralick+lda", "group": SLIDE_PATTERN, "folds": 2}
    first_result, resumed_result = (histozoo.evaluate(tiles, tmp_path, **options)["haralick+lda"] for _ in range(2))
    assert list(first_result["shifts"]) == list(SHIFTS)
    assert first_result["shifts"] == resumed_result["shifts"]
    assert len(first_result["stain_augmentation"]) == 2


@pytest.mark.parametrize(("count", "expected"), [(10, 10), (100, 24), (1200, 200), (20_000, 600)])
def test_shift_sample_bounded_balanced_and_held_out(count, expected):
    rng = np.random.default_rng(0)
    rows = np.arange(count)
    labels = (rows % 5 == 0).astype(int)
    patches = SimpleNamespace(labels=labels, class_names="ab", digests=[rng.bytes(32) for _ in rows], has_pixels=True)
    folds = [Fold(rows[rows % 3 != fold % 3], rows[rows % 3 == fold % 3]) for fold in range(6)]
    rows_by_fold = select_rows_to_shift(patches, folds)
    assert all(set(fold_rows) <= set(fold.validation) for fold_rows, fold in zip(rows_by_fold, folds, strict=True))
    selected_rows = np.concatenate(rows_by_fold)
    assert len(selected_rows) == len(set(selected_rows)) == expected
    assert labels[selected_rows].sum() == min(expected // 2, labels.sum())


@pytest.mark.parametrize("direction", [1, -1])
def test_hue_and_scale_directions(direction):
    patch = np.full((64, 64, 4), [255, 255, 255, 0], np.uint8)
    spec = PatchSpec(channels=4, height=64, width=64)
    patch[disk((31.5, 31.5), 20)] = [160, 90, 140, 255]
    scaled_patch, hue_shifted_patch = (apply_shift(patch, name, direction, spec) for name in ("scale", "hue"))
    for mask in (scaled_patch[..., 3] > 0, scaled_patch[..., 1] < 172):
        assert mask.sum() / (patch[..., 3] > 0).sum() == pytest.approx(1.1 ** (-2 * direction), rel=0.03)
    original_hue, shifted_hue = rgb2hsv(np.array([patch[32, 32, :3], hue_shifted_patch[32, 32, :3]]))[:, 0]
    assert 360 * (shifted_hue - original_hue) == pytest.approx(-12 * direction, abs=2)
    assert np.array_equal(hue_shifted_patch[..., 3], patch[..., 3])


@pytest.mark.parametrize("size", [(1, 1), (3, 40), (48, 48)])
def test_shifts_preserve_shape_and_white_background(size):
    patch = np.dstack([load_ihc_image()[: size[0], : size[1]], np.full(size, 255, np.uint8)])
    patch[:, 20:] = [255, 255, 255, 0]
    for name in SHIFTS:
        actual = apply_shift(patch, name, 1, PatchSpec(channels=4, height=size[0], width=size[1], surroundings="white"))
        assert (actual.shape, actual.dtype) == (patch.shape, np.uint8)
        assert (actual[actual[..., 3] == 0, :3] == 255).all()
