"""The accuracy of every method on Kather-2016 (random split, and by slide) and on GlaS (by patient)."""

import json
import tempfile
from pathlib import Path

import histozoo
import numpy as np
from protocols import KATHER_OPTIONS, evaluate_glas_by_patient, evaluate_kather_by_slide, parse_arguments

TEST_FRACTION = 0.2
COLUMNS = ("Method", "Kather, random", "Kather, by slide", "GlaS, by patient", "Flagged")


def split_randomly(tile_directory: Path, training_directory: Path) -> list[Path]:
    """Symlink the training tiles into class directories under `training_directory`, and return the test tiles."""
    rng = np.random.default_rng(0)
    test_paths: list[Path] = []
    for class_directory in sorted(path for path in tile_directory.iterdir() if path.is_dir()):
        files = sorted(class_directory.iterdir())
        test_indices = set(rng.choice(len(files), round(TEST_FRACTION * len(files)), replace=False).tolist())
        (training_directory / class_directory.name).mkdir(parents=True)
        for index, file in enumerate(files):
            if index in test_indices:
                test_paths.append(file)
            else:
                (training_directory / class_directory.name / file.name).symlink_to(file.resolve())
    return test_paths


def subsample_classes(training_directory: Path, tiles_per_class: int) -> None:
    rng = np.random.default_rng(0)
    for class_directory in sorted(training_directory.iterdir()):
        links = sorted(class_directory.iterdir())
        for index in rng.permutation(len(links))[tiles_per_class:]:
            links[index].unlink()


def evaluate_kather_random_split(
    data_directory: Path,
    method: str,
    output_directory: Path,
    tiles_per_class: int | None = None,
    stain_augmentation: str = "auto",
) -> dict:
    """Return the test accuracy of `method`. `tiles_per_class` limits the training tiles, but not the test tiles."""
    result_path = (
        output_directory / "kather-at-random" / f"{method}-{tiles_per_class or 'all'}-{stain_augmentation}.json"
    )
    if not result_path.exists():
        with tempfile.TemporaryDirectory() as temporary_directory:
            test_paths = split_randomly(data_directory / "kather2016", Path(temporary_directory))
            model_path = result_path.with_suffix(".onnx")
            if tiles_per_class:
                subsample_classes(Path(temporary_directory), tiles_per_class)
            histozoo.train(
                temporary_directory,
                model_path,
                method=method,
                mpp=KATHER_OPTIONS["mpp"],
                stain_augmentation=stain_augmentation,
            )
        classes = histozoo.predict(model_path, test_paths).classes
        is_correct = [class_name == path.parent.name for class_name, path in zip(classes, test_paths, strict=True)]
        result_path.write_text(json.dumps({"accuracy": np.mean(is_correct)}))
    return json.loads(result_path.read_text())


def format_accuracy(metrics: dict) -> str:
    return "{:.3f} ({:.2f} to {:.2f})".format(metrics["accuracy"], *metrics["intervals"]["accuracy"])


def main() -> None:
    arguments = parse_arguments(__doc__)
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for method in arguments.methods:
        by_slide = evaluate_kather_by_slide(arguments.data, method, arguments.output)
        random_split_metrics = evaluate_kather_random_split(arguments.data, method, arguments.output)
        by_patient = evaluate_glas_by_patient(arguments.data, method, arguments.output)
        scores = f"{random_split_metrics['accuracy']:.3f} | {format_accuracy(by_slide)} | {format_accuracy(by_patient)}"
        print(f"| `{method}` | {scores} | {by_slide['unfamiliar_share']:.0%} |", flush=True)


if __name__ == "__main__":
    main()
