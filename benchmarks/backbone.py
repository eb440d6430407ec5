"""The default backbone of `timm`: its speed, its losses under shifts and lower precision, and its transfer to GlaS.

To run only some parts, name them: speed, shifts, bits, transfer.
"""

import csv
import time
from collections.abc import Iterator
from pathlib import Path

import histozoo
import numpy as np
from histozoo.builtin.classifiers.discriminant import fit_discriminants
from histozoo.extraction.features import Features
from histozoo.model.int8.quantisation import Quantiser
from histozoo.model.runner import Runner
from histozoo.tasks.selection import choose_task
from histozoo.training.trainer import Trainer
from histozoo.zoo.registry import Registry
from histozoo_timm import TimmBackbone
from onnx import ModelProto
from PIL import Image
from protocols import GLAS_OPTIONS, KATHER_OPTIONS, evaluate_kather_by_slide, parse_arguments
from sklearn.metrics import roc_auc_score

TILE_SHAPE = histozoo.PatchShape(3, 150, 150)
FULL_BACKBONE = TimmBackbone(backbone="timm/vit_small_patch16_224.dino", turns=2)
CALIBRATION_TILE_COUNT = 64
TEST_TILE_COUNT = 300
ROUND_COUNT = 10
SHRINKAGE = 0.3


def build_int8_runner(graph: ModelProto, tiles: np.ndarray) -> Runner:
    quantiser = Quantiser(graph.SerializeToString())
    return Runner(quantiser.build_graph(quantiser.calibrate(tiles)))


def measure_speed(data_directory: Path, _: Path) -> Iterator[str]:
    """Time the backbones in alternation, so that other load on the machine affects all equally."""
    tiles = np.stack(
        [np.asarray(Image.open(file)) for file in sorted(data_directory.glob("kather2016/*/*.jpg"))[::500][:8]]
    )
    default_graph = TimmBackbone().graph(TILE_SHAPE)
    runners = {
        "All 12 blocks, two rotations": Runner(FULL_BACKBONE.graph(TILE_SHAPE).SerializeToString()),
        "The default": Runner(default_graph.SerializeToString()),
        "The default in int8": build_int8_runner(default_graph, tiles),
    }
    seconds = np.empty((ROUND_COUNT, len(runners)))
    for round_index in range(ROUND_COUNT):
        for runner_index, runner in enumerate(runners.values()):
            start_seconds = time.thread_time()
            runner.run_patches(tiles)
            seconds[round_index, runner_index] = (time.thread_time() - start_seconds) / len(tiles)
    median_seconds = np.median(seconds, axis=0)
    for name, tile_seconds in zip(runners, median_seconds, strict=True):
        speedup = median_seconds[0] / tile_seconds
        yield f"{name}: {1000 * tile_seconds:.1f} CPU ms per tile, {speedup:.1f} times as fast"


def measure_shift_losses(data_directory: Path, output_directory: Path) -> Iterator[str]:
    metrics = evaluate_kather_by_slide(data_directory, "timm", output_directory)
    yield "By slide: {:.3f} ({:.2f} to {:.2f})".format(metrics["accuracy"], *metrics["intervals"]["accuracy"])
    _, *shift_results = metrics["shifts"].items()
    for name, result in shift_results:
        yield f"{name}: {100 * result['loss']:.1f} points lost, {result['unfamiliar_share']:.0%} flagged"
    yield f"Mean loss: {100 * np.mean([result['loss'] for _, result in shift_results]):.1f} points"


def measure_precision_losses(data_directory: Path, _: Path) -> Iterator[str]:
    """Classify each test tile, at each precision, with a classifier fitted on the other slides' float32 features."""
    options = histozoo.DataOptions(**KATHER_OPTIONS)
    monitor = histozoo.Monitor()
    method_config = Registry().configure_method("timm")
    patches = choose_task().extract_patches(choose_task().read_dataset(data_directory / "kather2016", options), options)
    features = Features(method_config.extractor, patches, monitor)
    rows = np.arange(len(patches.labels))
    training_data = Trainer(features, method_config.classifier, 0, monitor).build_training_data(rows)[0]
    float32_features = features.read(rows)
    calibration_rows, test_rows, _ = np.split(
        np.random.default_rng(0).permutation(rows), [CALIBRATION_TILE_COUNT, CALIBRATION_TILE_COUNT + TEST_TILE_COUNT]
    )
    runners = {
        f"{bit_count} bits": Runner(TimmBackbone(bits=bit_count).graph(TILE_SHAPE).SerializeToString())
        for bit_count in (16, 8)
    }
    runners["int8"] = build_int8_runner(features.graph, patches.pixels[calibration_rows])
    low_precision_features = [runner.run_patches(patches.pixels[test_rows])[0] for runner in runners.values()]
    feature_sets = np.stack([float32_features[test_rows], *low_precision_features])
    classes = np.empty(feature_sets.shape[:2], int)
    for slide in np.unique(patches.groups):
        training_rows = rows[patches.groups != slide]
        is_held_out = patches.groups[test_rows] == slide
        mean, ((slopes, bias),) = fit_discriminants(
            float32_features[training_rows],
            training_data.labels[training_rows],
            training_data.weights(training_rows),
            [SHRINKAGE],
        )
        classes[:, is_held_out] = ((feature_sets[:, is_held_out] - mean) @ slopes + bias).argmax(axis=2)
    reference = feature_sets[0]
    for name, values, predictions in zip(["32 bits", *runners], feature_sets, classes, strict=True):
        error = np.linalg.norm(values - reference) / np.linalg.norm(reference - reference.mean(axis=0))
        agreement = np.mean(predictions == classes[0])
        accuracy = np.mean(predictions == training_data.labels[test_rows])
        yield f"{name}: feature error {error:.2%} of the deviation, agreement {agreement:.1%}, accuracy {accuracy:.3f}"


def measure_transfer(data_directory: Path, output_directory: Path) -> Iterator[str]:
    with (data_directory / "glas/Grade.csv").open() as file:
        is_malignant = {row["name"]: "malignant" in row["grade"] for row in csv.DictReader(file)}
    histozoo.infer("timm.kather2016", data_directory / "glas", output_directory / "transfer", mpp=GLAS_OPTIONS["mpp"])
    tumour_fractions = []
    for name in is_malignant:
        with (output_directory / "transfer" / name / "tiles.csv").open() as file:
            tumour_fractions.append(np.mean([row["class"] == "01_TUMOR" for row in csv.DictReader(file)]))
    auc = roc_auc_score(list(is_malignant.values()), tumour_fractions)
    yield f"GlaS, {len(tumour_fractions)} fields: AUC {auc:.3f}"


def main() -> None:
    parts = {
        "speed": measure_speed,
        "shifts": measure_shift_losses,
        "bits": measure_precision_losses,
        "transfer": measure_transfer,
    }
    arguments = parse_arguments(__doc__, tuple(parts))
    for name in arguments.methods:
        for line in parts[name](arguments.data, arguments.output):
            print(line, flush=True)


if __name__ == "__main__":
    main()
