"""The cost and accuracy of one classifier fit on one core, at 1 and 10 times a typical size.

python benchmarks/classifiers.py DATA [mlp] [svm-rows] [svm-classes] [--whole]
"""

import argparse
import re
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import histozoo
import numpy as np
from histozoo.model.runner import Runner
from histozoo.zoo.registry import Registry
from histozoo_gd_glcm import Perceptron, perceptron
from histozoo_vgg16_svm import SupportVectorMachine, svm
from PIL import Image
from protocols import KATHER_OPTIONS
from sklearn.model_selection import StratifiedGroupKFold

CROP_SIZE_PX = 48
TEST_CROP_COUNT = 5000
UNSEEN_SLIDES = (3, 8)
type Dataset = tuple[np.ndarray, np.ndarray, np.ndarray]  # features, labels and groups
type Case = tuple[str, histozoo.Classifier, Dataset, list[Dataset]]  # label, classifier, training set and test sets


@cache
def read_kather(data_directory: Path) -> Dataset:
    paths = sorted(data_directory.glob("kather2016/*/*"))
    slides = [int(re.findall(KATHER_OPTIONS["group"], path.name)[0]) for path in paths]
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    return np.stack([np.asarray(Image.open(path)) for path in paths]), labels, np.array(slides)


def sample_crop_features(
    data_directory: Path, extractor: histozoo.FeatureExtractor, count: int
) -> tuple[Dataset, list[Dataset]]:
    """Return a training set of `count` crops, and two test sets: other tiles of its slides, and `UNSEEN_SLIDES`."""
    tiles, labels, slides = read_kather(data_directory)
    rng = np.random.default_rng(0)
    runner = Runner(extractor.graph(histozoo.PatchShape(3, CROP_SIZE_PX, CROP_SIZE_PX)).SerializeToString())
    is_unseen = np.isin(slides, UNSEEN_SLIDES)
    is_test_tile = np.arange(len(tiles)) % 5 == 0

    def sample_crops(is_eligible: np.ndarray, count: int) -> Dataset:
        tile_indices = rng.choice(np.flatnonzero(is_eligible), count)
        corners = rng.integers(150 - CROP_SIZE_PX, size=(count, 2))
        patches = np.stack(
            [
                tiles[index, y : y + CROP_SIZE_PX, x : x + CROP_SIZE_PX]
                for index, (y, x) in zip(tile_indices, corners, strict=True)
            ]
        )
        return runner.run_patches(patches)[0], labels[tile_indices], slides[tile_indices]

    test_sets = [sample_crops(~is_unseen & is_test_tile, TEST_CROP_COUNT), sample_crops(is_unseen, TEST_CROP_COUNT)]
    return sample_crops(~is_unseen & ~is_test_tile, count), test_sets


def iter_mlp_cases(data_directory: Path) -> Iterator[Case]:
    for count in (5000, 50_000):
        yield (
            f"`mlp`, {count:,} crops",
            Perceptron(),
            *sample_crop_features(data_directory, Registry().configure_method("gd-glcm").extractor, count),
        )


def iter_svm_row_cases(data_directory: Path) -> Iterator[Case]:
    extractor = Registry().configure_method("haralick-mlp").extractor
    for count in (1200, 12_000):
        yield (
            f"`svm`, {count:,} crops",
            SupportVectorMachine(cost=10, gamma=1),
            *sample_crop_features(data_directory, extractor, count),
        )


def iter_svm_class_cases(_: Path) -> Iterator[Case]:
    for class_count in (8, 80):
        rng = np.random.default_rng(0)
        centres = rng.normal(0, 0.4, (class_count, 64))
        labels = np.arange(100 * class_count) % class_count
        features = (centres[labels] + rng.normal(size=(len(labels), 64))).astype(np.float32)
        training_set, test_set = zip(
            *(np.split(array, 2) for array in (features, labels, np.arange(len(labels)))), strict=True
        )
        yield f"`svm`, {class_count} synthetic classes of 50", SupportVectorMachine(), training_set, [test_set]


def measure_fit(label: str, classifier: histozoo.Classifier, training_set: Dataset, test_sets: list[Dataset]) -> None:
    features, labels, groups = training_set
    folds = [histozoo.Fold(*fold) for fold in StratifiedGroupKFold(5).split(features, labels, groups)]
    names = [list(map(str, range(count))) for count in (features.shape[1], labels.max() + 1)]
    data = histozoo.TrainingData(
        histozoo.Kind.VECTOR, features.shape[1:], *names, labels, folds, lambda rows, _: features[rows], groups
    )
    start_seconds = time.process_time()
    fitted = classifier.fit(data, histozoo.FitContext())
    seconds = time.process_time() - start_seconds
    runner = Runner(fitted.graph.SerializeToString())
    scores = ", ".join(
        f"{np.mean(runner.run_batched(test_features)[0].argmax(axis=1) == test_labels):.3f}"
        for test_features, test_labels, _ in test_sets
    )
    print(f"| {label} | {seconds:.1f} | {scores} | {fitted.graph.ByteSize() / 1e6:.1f} | {fitted.notes} |", flush=True)


def main() -> None:
    parts = {"mlp": iter_mlp_cases, "svm-rows": iter_svm_row_cases, "svm-classes": iter_svm_class_cases}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--whole", action="store_true", help="remove the row limits of each fit, for comparison")
    arguments = parser.parse_intermixed_args()
    if arguments.whole:
        perceptron.MAX_EARLY_STOPPING_ROWS = 10**6
        svm.MAX_SUPPORT_VECTORS = 10**6
        svm.MAX_CLASSES_FOR_FULL_TUNING = 0  # tune on one fold
    print("| Fit | CPU, s | Accuracy: same slides, new slides | Graph, MB | Notes |\n|---|---|---|---|---|")
    with histozoo.single_threaded_maths():
        for part in arguments.parts:
            for case in parts[part](arguments.data):
                measure_fit(*case)


if __name__ == "__main__":
    main()
