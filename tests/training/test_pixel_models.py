"""Training and evaluating pixel models, on synthetic images whose class at each pixel is known."""

import json

import histozoo
import numpy as np
import pytest
import shapely
from helpers.files import read_table
from helpers.models import write_pixel_model
from histozoo import Drawn, HistozooError, UsageError, graph
from histozoo.cli.formatting import format_ranking
from histozoo.datasets.images import DatasetImages
from histozoo.graph.pixel_heads import build_linear_head, build_vector_head
from histozoo.model.runner import Runner
from histozoo.options.commands import TrainOptions
from histozoo.tasks.pixel.features import make_window_grid
from histozoo.tasks.pixel.positions import find_runs, sample_positions
from histozoo.tasks.selection import choose_task
from histozoo.training.calibration import fit_area_offsets
from histozoo.training.pixels import PixelTrainer
from histozoo.zoo.registry import Registry
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter, zoom
from scipy.special import softmax
from sklearn.metrics import confusion_matrix, f1_score

SHAPE = 150, 170
COLOURS = np.array([(0, 0, 0), (215, 130, 170), (120, 80, 160)])
MASK_CLASSES = {1: "stroma", 2: "tumour"}
FAST_OPTIONS = {"pixels": True, "method": "filters+lda", "settings": {"max_scale": 8}, "stain_augmentation": "never"}


def generate_mask(seed):
    """Return smooth regions of the values 1 and 2, of which 1 covers a fifth."""
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=SHAPE), 12)
    return (1 + (noise > np.quantile(noise, 0.2))).astype(np.uint8)


def write_image(path, mask, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).normal(0, 12, (*mask.shape, 3))
    Image.fromarray((COLOURS[mask] + noise).clip(0, 255).astype(np.uint8)).save(path)


def write_mask_dataset(root, seeds, label_seed_offset=0):
    (root / "tissue").mkdir(parents=True)
    for seed in seeds:
        write_image(root / f"images/field{seed}.png", generate_mask(seed), seed)
        Image.fromarray(generate_mask(seed + label_seed_offset)).save(root / f"tissue/field{seed}.png")
    return root


def sample_patches(data, **options):
    options = TrainOptions(**FAST_OPTIONS | options)
    task = choose_task(pixels=True)
    return task.extract_patches(task.read_dataset(data, options), options)


@given(st.lists(st.tuples(st.floats(-9, 49), st.floats(-9, 39), st.floats(1, 12)), min_size=1, max_size=6))
def test_runs_and_positions_match_shapely(discs):
    shapes = [shapely.Point(x + 0.013, y + 0.007).buffer(radius) for x, y, radius in discs]
    region = shapely.symmetric_difference(shapes[0], shapely.union_all(shapes[1:]) if shapes[1:] else shapely.Polygon())
    rows, columns = np.indices((30, 40))
    expected = shapely.contains_xy(region, columns + 0.5, rows + 0.5)
    actual = np.zeros(expected.shape, int)
    for row, start, stop, _ in zip(*find_runs(region, (30, 40)), strict=True):
        actual[row, start:stop] += 1
    assert np.array_equal(actual, expected)
    x, y, _ = sample_positions(region, (30, 40), 50, 0.5, 512, np.random.default_rng(0)).T
    assert expected[y, x].all()
    assert bool(len(x)) == expected.any()


def test_positions_in_a_large_region_need_few_windows():
    size = 60_000, 80_000
    positions = sample_positions(shapely.box(0, 0, *size[::-1]), size, 2000, 1, 1024, np.random.default_rng(0))
    assert len(positions) > 1500
    assert len(np.unique(positions[:, :2] // 1024, axis=0)) < 70
    scribbles = [shapely.box(x, 50_000, x + 2000, 50_004) for x in range(0, 70_000, 7000)]
    region = shapely.MultiPolygon([shapely.box(0, 0, 30_000, 30_000), *scribbles])
    assert len(set(sample_positions(region, size, 2000, 0.5, 1024, np.random.default_rng(0))[:, 2])) == 11


def test_heads_match_bilinear_upsampling_in_scipy():
    rng = np.random.default_rng(0)
    map_shapes = [(3, 8, 8), (5, 2, 2)]
    maps = [rng.normal(size=(2, *shape)) for shape in map_shapes]
    weights = rng.normal(size=(8, 4))
    bias = rng.normal(size=4)
    vectors = np.concatenate([maps[0], zoom(maps[1], (1, 1, 4, 4), order=1, mode="nearest", grid_mode=True)], axis=1)
    expected = softmax(np.einsum("ncyx,ck->nkyx", vectors, weights) + bias[:, None, None], axis=1)
    classifier = graph.trace(lambda values: values @ weights + bias, [8])
    for head in (build_linear_head(weights, bias, map_shapes), build_vector_head(classifier, map_shapes)):
        assert Runner(head.SerializeToString()).run_single_batch(*maps)[0] == pytest.approx(expected, abs=1e-5)


def test_area_offsets_reproduce_the_class_areas_on_new_data():
    rng = np.random.default_rng(0)
    priors = np.array([0.8, 0.15, 0.05])
    balanced_labels = np.repeat(range(3), 5000)
    labels = rng.choice(3, 50_000, p=priors)
    balanced_logits, logits = (np.eye(3)[rows] + rng.normal(size=(len(rows), 3)) for rows in (balanced_labels, labels))
    offsets = fit_area_offsets(balanced_logits, balanced_labels, priors[balanced_labels])
    assert np.bincount((logits + offsets).argmax(axis=1)) / len(labels) == pytest.approx(priors, abs=0.015)


def test_masks_are_found_named_and_sampled_by_area(tmp_path):
    write_mask_dataset(tmp_path, range(3))
    (tmp_path / "labels").mkdir()
    Image.fromarray((np.indices(SHAPE)[0] // 3).astype(np.uint8)).save(tmp_path / "labels/field0.png")
    patches = sample_patches(tmp_path, mask_classes="1=stroma, 2=tumour")
    assert (patches.class_names, patches.is_fully_labelled) == (["stroma", "tumour"], True)
    masks = np.array([generate_mask(seed) for seed in range(3)])
    assert np.array_equal(masks[patches.images, patches.boxes[:, 1], patches.boxes[:, 0]], patches.labels + 1)
    assert np.bincount(patches.labels, patches.row_areas) == pytest.approx(np.bincount(masks.ravel())[1:])

    (tmp_path / "second").mkdir()
    Image.fromarray(generate_mask(0) - 1).save(tmp_path / "second/field0.png")
    with pytest.raises(UsageError, match=r"second and tissue\. Choose one"):
        sample_patches(tmp_path)
    patches = sample_patches(tmp_path, mask_directory="second", mask_classes={0: "stroma", 1: "tumour"})
    assert np.array_equal(masks[0][patches.boxes[:, 1], patches.boxes[:, 0]], patches.labels + 1)


def test_class_directories_label_every_pixel(tmp_path):
    for value, name in MASK_CLASSES.items():
        write_image(tmp_path / name / "tile.png", np.full((40, 40), value), value)
    patches = sample_patches(tmp_path, mpp=0.25)
    assert np.array_equal(patches.labels, patches.images)
    assert (patches.spec.mpp, patches.is_fully_labelled) == (0.25, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_classes": "stroma"}, "invalid or repeated entry"),
        ({"mask_classes": "7=stroma,8=tumour"}, "none of the values in the masks, which are 1, 2"),
        ({"mask_classes": "1=stroma"}, "only one class"),
        ({"mask_directory": "missing"}, "is not a directory"),
        ({"method": "sml+lda", "settings": {}}, "gives no feature maps"),
        ({"optimize": True}, "omit --optimize"),
        ({"cells": True}, "mutually exclusive"),
        ({"fully_marked": True}, "do not apply to a pixel model"),
    ],
)
def test_invalid_options_are_refused(options, message, tmp_path):
    with pytest.raises(HistozooError, match=message):
        histozoo.train(write_mask_dataset(tmp_path, range(1)), tmp_path / "model.onnx", **FAST_OPTIONS | options)


def test_features_refuses_pixels(tmp_path):
    with pytest.raises(UsageError, match="not on pixels"):
        histozoo.features(write_mask_dataset(tmp_path, range(1)), tmp_path / "a.csv", extractor="filters", pixels=True)


@pytest.mark.slow
def test_scribbles_train_a_model_that_measures_the_known_area(tmp_path):
    mask = np.full((300, 400), 2)
    mask[:, :100] = 1
    image_path = tmp_path / "data/slide.png"
    write_image(image_path, mask, 0)
    scribbles = [
        Drawn(shapely.LineString([(20, 20), (90, 140)]), "stroma", colour=(1, 2, 3)),
        Drawn(shapely.MultiPoint([(50, 250), (94, 200)]), "stroma", colour=(1, 2, 3)),
        Drawn(shapely.LineString([(106, 30), (110, 200), (380, 280)]), "tumour"),
    ]
    histozoo.write_annotations(image_path.with_suffix(".geojson"), scribbles)
    card = histozoo.train(image_path.parent, tmp_path / "model.onnx", pixels=True, mpp=0.5, settings={"max_scale": 8})
    assert (card.unit, card.method, card.patch.mpp, card.colours[0]) == ("pixel", "filters", 1, (1, 2, 3))
    assert card.training["class_priors"] == "equal"
    assert card.training["inner_folds_split_by"] == {"stroma": "region", "tumour": "region"}
    histozoo.infer(tmp_path / "model.onnx", image_path, tmp_path / "result", mpp=0.5, mask="none")
    assert float(read_table(tmp_path / "result/summary.csv")[0]["share_stroma"]) == pytest.approx(0.25, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("classifier", ["lda", "shallow"])
def test_the_graph_classifies_the_training_vectors(classifier, tmp_path):
    # Unrelated labels make the decision depend on small differences, so any misalignment shows.
    data = write_mask_dataset(tmp_path, range(2), label_seed_offset=50)
    patches = sample_patches(data, mpp=0.7, patch_size=48, max_patches=300)
    config = Registry().configure_method(f"filters+{classifier}", {"max_scale": 8})
    trainer = PixelTrainer.from_config(config, patches, choose_task(pixels=True), patches.options)
    trained = trainer.train_pixel_model(np.arange(len(patches.labels)))
    operators = {node.op_type for node in trained.build_head().graph.node}
    assert ("Concat" in operators) == (classifier != "lda")  # a linear head never stacks the upsampled features
    runner = Runner(trained.build_graph().SerializeToString())
    images = DatasetImages.from_samples(patches.dataset.samples, patches.options, trainer.features.spec)
    with images.open_image(0) as slide:
        grid = make_window_grid(slide, trainer.features.spec, trainer.features.layout)
        label_map = np.empty(grid.map_shape, int)
        for index in np.ndindex(grid.shape):
            probabilities = runner.run_patches(grid.extract_patch(*index)[None])[0][0]
            label_map[grid.get_map_slices(*index)] = grid.crop_output(probabilities, *index).argmax(axis=0)
    rows = np.flatnonzero(patches.images == 0)
    y, x = ((patches.boxes[rows, 1::-1] + 0.5) // grid.map_downsample).astype(int).T
    assert min(grid.shape) > 1
    assert 0.05 < label_map[y, x].mean() < 0.95
    assert (label_map[y, x] == trained.predict_labels(rows)).mean() > 0.995


@pytest.mark.slow
def test_masks_train_a_model_that_is_scored_only_on_new_images(tmp_path):
    data = write_mask_dataset(tmp_path / "data", range(4))
    model_path = tmp_path / "model.onnx"
    card = histozoo.train(data, model_path, mask_classes=MASK_CLASSES, folds=2, max_patches=300, **FAST_OPTIONS)
    assert min(card.scores.dice.values()) > 0.9
    with pytest.raises(HistozooError, match="was trained on 4 of these images"):
        histozoo.evaluate(data, tmp_path / "leak", model=model_path, mask_classes=MASK_CLASSES)
    new_data = write_mask_dataset(tmp_path / "new", range(4, 7))
    (metrics,) = histozoo.evaluate(new_data, tmp_path / "out", model=model_path, mask_classes=MASK_CLASSES).values()
    assert metrics["classes"]["stroma"]["dice"] > 0.93
    assert metrics["classes"]["stroma"]["area_fraction"]["automatic"] == pytest.approx(0.2, abs=0.01)


@pytest.mark.slow
def test_unrelated_labels_score_at_chance(tmp_path):
    data = write_mask_dataset(tmp_path / "data", range(12), label_seed_offset=50)
    (metrics,) = histozoo.evaluate(data, tmp_path / "out", folds=3, max_patches=150, **FAST_OPTIONS).values()
    assert metrics["balanced_accuracy"] == pytest.approx(0.5, abs=0.06)
    assert [scores["dice"] for scores in metrics["classes"].values()] == pytest.approx([0.2, 0.8], abs=0.1)


@pytest.mark.slow
def test_scores_match_scikit_learn(tmp_path):
    model_path = write_pixel_model(tmp_path / "model.onnx")
    class_names = histozoo.info(model_path).class_names
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (tmp_path / "data" / name).mkdir(parents=True)
    # Blocks of saturated colours, so the model's class at each pixel is known except at their corners.
    predicted = rng.integers(3, size=(3, 1, 9)).repeat(91, axis=1).repeat(12, axis=2)[..., :107]
    masks = rng.integers(4, size=(3, 13, 16)).repeat(7, axis=1).repeat(7, axis=2)[..., :107]
    for index, (labels, mask) in enumerate(zip(predicted, masks, strict=True)):
        Image.fromarray((30 + 200 * np.eye(3)[labels]).astype(np.uint8)).save(tmp_path / f"data/images/a&b{index}.png")
        Image.fromarray(mask.astype(np.uint8)).save(tmp_path / f"data/masks/a&b{index}.png")
    options = {"model": model_path, "mpp": 0.5, "mask_classes": dict(enumerate(class_names, 1))}
    evaluation = histozoo.evaluate(tmp_path / "data", tmp_path / "out", **options)
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())["model.onnx"]
    pairs = masks[masks > 0] - 1, predicted[masks > 0]
    assert metrics["confusion"] == confusion_matrix(*pairs).tolist()
    expected = f1_score(*pairs, average=None)
    assert [scores["dice"] for scores in metrics["classes"].values()] == pytest.approx(expected, abs=1e-6)
    assert f"{expected[0]:.3f} (" in format_ranking(evaluation)
    assert evaluation.to_frame()["mean_dice"][0] == pytest.approx(expected.mean(), abs=1e-6)
    row = read_table(tmp_path / "out/images.csv")[0]
    assert float(row[f"manual_{class_names[0]}"]) == pytest.approx(
        (masks[0] == 1).sum() / (masks[0] > 0).sum(), abs=1e-4
    )
    report = (tmp_path / "out/report.html").read_text()
    assert report.count('alt="Prediction"') == 3
    assert "a&amp;b0.png" in report
