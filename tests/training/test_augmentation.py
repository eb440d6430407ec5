"""Stain augmentation: its effect on patches, the data that the classifier receives, and when it is disabled."""

import histozoo
import numpy as np
import pytest
import tifffile
from helpers.data import SLIDE_PATTERN, get_data_path, link_kather_tiles, load_patches, read_tiles
from helpers.patches import load_ihc_image
from histozoo.options.shared import FitOptions
from histozoo.slides.colour.stain_augmentation import augment_stains
from histozoo.tasks.selection import choose_task
from histozoo.training import augmentation
from histozoo.training.trainer import Trainer
from histozoo.zoo.registry import Registry
from PIL import Image, ImageFilter
from skimage.color import rgb2hed


def capture_training_data(patches, method, monkeypatch, **options):
    method_config = Registry().configure_method(method)
    captured_data = []

    def capture_fit(self, data, context):
        captured_data.append(data)
        raise StopIteration

    monkeypatch.setattr(type(method_config.classifier), "fit", capture_fit)
    trainer = Trainer.from_config(method_config, patches, choose_task(), FitOptions(**options))
    rows = np.arange(len(patches.labels))
    original_data = trainer.build_training_data(rows)[0]
    with pytest.raises(StopIteration):
        trainer.fit(rows, original_data)
    return original_data, captured_data[0]


def test_stains_vary_independently_on_white_background(tiles):
    tile = read_tiles(tiles)[1][0].copy()
    tile[:16] = 255
    copies = np.stack([augment_stains(tile, np.random.default_rng(seed)) for seed in range(60)])
    haematoxylin, eosin, _ = (rgb2hed(copies).mean(axis=(1, 2)) / rgb2hed(tile).mean(axis=(0, 1))).T
    assert haematoxylin.min() < 0.6 < 1.3 < haematoxylin.max()
    assert np.std(np.log(haematoxylin / eosin)) > 0.15
    assert copies[:, :4].min() > 250


def test_copy_inherits_label_group_and_fold(tiles, monkeypatch):
    patches = load_patches(tiles, group=SLIDE_PATTERN)
    original_data, data = capture_training_data(patches, "haralick+lda", monkeypatch, stain_augmentation="always")
    for name in ("labels", "groups", "fold_indices"):
        assert np.array_equal(getattr(data, name), np.tile(getattr(original_data, name), 2))
    assert all(sorted([*fold.training, *fold.validation]) == data.rows.tolist() for fold in data.folds)
    originals, copies = np.split(data.arrays()[0], 2)
    assert np.array_equal(originals, original_data.arrays()[0])
    assert (originals != copies).any(axis=1).all()
    assert np.array_equal(data.read(data.rows[::-1], None)[::-1], data.arrays()[0])


def test_large_dataset_keeps_row_count(tiles, monkeypatch):
    monkeypatch.setattr(augmentation, "MAX_PATCHES_FOR_FULL_COPY", 30)
    original_data, data = capture_training_data(
        load_patches(tiles), "haralick+lda", monkeypatch, stain_augmentation="always"
    )
    assert len(data) == len(original_data)
    assert 0.3 < (data.arrays()[0] != original_data.arrays()[0]).any(axis=1).mean() < 0.7


@pytest.mark.parametrize(("method", "is_augmented"), [("cmb-cnn", True), ("cmb-cnn-paper", False)])
def test_online_augmentation_only_in_training(tiles, monkeypatch, method, is_augmented):
    monkeypatch.setattr(augmentation.StainAugmenter, "is_harmful", lambda *_: False)
    original_data, data = capture_training_data(load_patches(tiles), method, monkeypatch)
    rows = np.zeros(12, int)
    assert np.array_equal(data.read(rows, None), original_data.read(rows, None))
    assert (data.read(rows, np.random.default_rng(0)).mean(axis=(1, 2, 3)).std() > 0.01) == is_augmented


def test_only_paper_methods_disable_augmentation():
    methods = Registry().methods.components
    assert all(method.stain_augmentation != name.endswith("-paper") for name, method in methods.items())


def test_augmentation_disabled_when_intensity_is_class():
    rng = np.random.default_rng(0)
    strengths = rng.uniform(0.7, 1.3, 300)
    corners = rng.integers(6, size=(300, 2))
    crops = np.stack([load_ihc_image()[y : y + 32, x : x + 32] for y, x in corners]) / 255
    patches = (255 * crops ** strengths[:, None, None, None]).astype(np.uint8)
    classifier = histozoo.MethodClassifier("sml+lda").fit(patches[:200], strengths[:200] > 1)
    assert classifier.card_.training["stain_augmentation"] is False
    assert classifier.score(patches[200:], strengths[200:] > 1) > 0.9


def test_fluorescence_unaugmented_with_exposure_shifts(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(24):
        is_bright = index % 2 == 1
        directory = tmp_path / "data" / ("bright" if is_bright else "dim")
        directory.mkdir(parents=True, exist_ok=True)
        intensities = rng.gamma(2, 400 if is_bright else 300, (32, 32)).astype(np.uint16)
        tifffile.imwrite(directory / f"{index}.tif", intensities)
    options = {"method": "sml+lda", "group": "none", "folds": 2, "channels": "1"}
    (result,) = histozoo.evaluate(tmp_path / "data", tmp_path / "out", **options).values()
    assert result["stain_augmentation"] == [False, False]
    assert list(result["shifts"]) == ["unshifted", "dimmer", "brighter", "blurred", "scale"]
    assert result["accuracy"] > 0.9
    assert result["shifts"]["dimmer"]["loss"] > 0.3


@pytest.mark.slow
def test_pale_tiles_classified_and_blurred_tiles_flagged(tmp_path):
    classes = [path.name for path in get_data_path("kather2016").iterdir()]
    data = link_kather_tiles(tmp_path / "data", classes, slide_count=4, tiles_per_slide=12)
    paths, tiles = (part[::3] for part in read_tiles(data))
    for path in paths:
        path.unlink()
    white = Image.new("RGB", (150, 150), "white")
    pale_tiles = np.stack([Image.blend(Image.fromarray(tile), white, 0.3) for tile in tiles])
    blurred_tiles = np.stack([Image.fromarray(tile).filter(ImageFilter.GaussianBlur(2)) for tile in tiles])
    accuracies = {}
    for mode in ("never", "auto"):
        histozoo.train(
            data, tmp_path / "m.onnx", method="sml+lda", group=SLIDE_PATTERN, folds=0, stain_augmentation=mode
        )
        model = histozoo.load(tmp_path / "m.onnx")
        predicted = np.array(model.card.class_names)[model.classify(pale_tiles)[0].argmax(axis=1)]
        accuracies[mode] = np.mean(predicted == [path.parent.name for path in paths])
    assert accuracies["auto"] > accuracies["never"] + 0.15
    assert np.mean(model.classify(tiles)[1] > 1) < 0.1 < 0.6 < np.mean(model.classify(blurred_tiles)[1] > 1)


def test_invalid_augmentation_mode_rejected(tiles, tmp_path):
    with pytest.raises(histozoo.HistozooError, match="auto, always or never"):
        histozoo.train(tiles, tmp_path / "m.onnx", method="haralick+lda", stain_augmentation="no")
