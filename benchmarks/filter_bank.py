"""The method `filters` against scikit-image's filters with a random forest, on puma's tissue masks.

Both are trained on the training split at the same pixel size, and scored on every labelled pixel of another split.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import histozoo
import numpy as np
from histozoo.model.runner import Runner
from histozoo.slides.opening import open_calibrated_slide
from histozoo.slides.read_options import ReadOptions
from histozoo.tasks.pixel.features import make_window_grid
from PIL import Image
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier
from training_sets import MPP, list_images

MODEL_MPP = 1.0
CLASS_NAMES = {1: "stroma", 2: "vessel", 3: "tumour", 4: "epidermis", 5: "necrosis", 6: "background"}
PIXELS_PER_IMAGE = 2000
TIMED_SIZE_PX = 512
ROUND_COUNT = 3


def read_mask(image_path: Path) -> np.ndarray:
    return np.asarray(Image.open(image_path.parents[1] / "tissue" / f"{image_path.stem}.png"))


def read_resampled_image(path: Path) -> np.ndarray:
    image = Image.open(path).convert("RGB")
    size = round(image.width * MPP["puma"] / MODEL_MPP)
    return np.asarray(image.resize((size, size), Image.Resampling.LANCZOS))


def resize_labels(labels: np.ndarray, size: int) -> np.ndarray:
    return np.asarray(Image.fromarray(labels.astype(np.uint8)).resize((size, size), Image.Resampling.NEAREST))


def compute_skimage_features(pixels: np.ndarray) -> np.ndarray:
    features = multiscale_basic_features(pixels, channel_axis=-1, workers=1)
    return features.reshape(-1, features.shape[-1])


def train_forest(paths: list[Path]) -> RandomForestClassifier:
    """Fit the forest of scikit-image's example "Trainable segmentation using local features and random forests"."""
    rng = np.random.default_rng(0)
    features = []
    labels = []
    for path in paths:
        pixels = read_resampled_image(path)
        image_labels = resize_labels(read_mask(path), len(pixels)).ravel()
        rows = rng.permutation(np.flatnonzero(image_labels))[:PIXELS_PER_IMAGE]
        features.append(compute_skimage_features(pixels)[rows])
        labels.append(image_labels[rows])
    forest = RandomForestClassifier(50, max_depth=10, max_samples=0.05, random_state=0)
    return forest.fit(np.concatenate(features), np.concatenate(labels))


def predict_with_forest(forest: RandomForestClassifier, pixels: np.ndarray) -> np.ndarray:
    return forest.predict(compute_skimage_features(pixels)).reshape(pixels.shape[:2])


def train_filters(paths: list[Path]) -> tuple[histozoo.Card, Runner]:
    with tempfile.TemporaryDirectory() as directory:
        for name in ("images", "tissue"):
            Path(directory, name).mkdir()
        for path in paths:
            Path(directory, "images", path.name).write_bytes(path.read_bytes())
            Image.fromarray(read_mask(path)).save(Path(directory, "tissue", f"{path.stem}.png"))
        model_path = Path(directory, "model.onnx")
        card = histozoo.train(
            directory,
            model_path,
            method="filters",
            pixels=True,
            mask_classes=",".join(f"{value}={name}" for value, name in CLASS_NAMES.items()),
            mpp=MPP["puma"],
            model_mpp=MODEL_MPP,
            patch_size=TIMED_SIZE_PX,
            folds=0,
        )
        return card, Runner(model_path.read_bytes())


def predict_with_filters(card: histozoo.Card, runner: Runner, path: Path) -> np.ndarray:
    """Return the mask value of each pixel of an image that fits in one window."""
    assert card.pixel_layout
    values_by_name = {name: value for value, name in CLASS_NAMES.items()}
    mask_values = np.array([values_by_name[name] for name in card.class_names])
    with open_calibrated_slide(path, MPP["puma"], ReadOptions().apply_patch_spec(card.patch)) as slide:
        grid = make_window_grid(slide, card.patch, card.pixel_layout)
        probabilities = runner.run_patches(grid.extract_patch(0, 0)[None])[0][0]
        return mask_values[grid.crop_output(probabilities, 0, 0).argmax(axis=0)]


def compute_dice(paths: list[Path], predict_labels: Callable[[Path], np.ndarray]) -> dict[str, float]:
    confusion = np.zeros((len(CLASS_NAMES) + 1,) * 2)
    for path in paths:
        mask = read_mask(path)
        np.add.at(confusion, (mask, resize_labels(predict_labels(path), len(mask))), 1)
    confusion[0] = 0  # unlabelled pixels
    dice = 2 * confusion.diagonal() / (confusion.sum(axis=0) + confusion.sum(axis=1)).clip(1)
    return {name: dice[value] for value, name in CLASS_NAMES.items() if confusion[value].any()}


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the shortest of several runs."""
    durations = []
    for _ in range(ROUND_COUNT):
        start_seconds = time.process_time()
        function()
        durations.append(time.process_time() - start_seconds)
    return min(durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    arguments = parser.parse_args()
    training_paths = list_images(arguments.data_directory / "puma", "training")
    test_paths = list_images(arguments.data_directory / "puma", arguments.split)
    fields = [read_resampled_image(path) for path in training_paths[:25]]
    mosaic = np.vstack([np.hstack(fields[start : start + 5]) for start in range(0, 25, 5)])

    def print_row(name: str, seconds: float, dice: dict[str, float]) -> None:
        area_mm2 = (TIMED_SIZE_PX * MODEL_MPP / 1000) ** 2
        scores = ", ".join(f"{label} {score:.3f}" for label, score in dice.items())
        print(f"{name}: {seconds / area_mm2:.2f} CPU s per mm2. Dice on {len(test_paths)} fields: {scores}", flush=True)

    # The forest is timed without a margin, and the filter bank with its margin.
    forest = train_forest(training_paths)
    forest_seconds = measure_cpu_seconds(lambda: predict_with_forest(forest, mosaic[:TIMED_SIZE_PX, :TIMED_SIZE_PX]))
    dice = compute_dice(test_paths, lambda path: predict_with_forest(forest, read_resampled_image(path)))
    print_row("scikit-image and a random forest", forest_seconds, dice)

    card, runner = train_filters(training_paths)
    seconds = measure_cpu_seconds(lambda: runner.run_patches(mosaic[None, : card.patch.height, : card.patch.width]))
    dice = compute_dice(test_paths, lambda path: predict_with_filters(card, runner, path))
    print_row(f"filters ({forest_seconds / seconds:.1f} times as fast)", seconds, dice)


if __name__ == "__main__":
    main()
