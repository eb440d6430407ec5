"""The class F1 scores and the cost of cell methods, on the test fields of BRCA-M2C and PUMA.

The detector was pretrained on the classes of the other fields, so cross-validation on these datasets would be too high.
"""

import shutil
import time
from pathlib import Path

import histozoo
import numpy as np
import shapely
from PIL import Image
from protocols import parse_arguments
from training_sets import MPP, Split, list_images, read_cell_types

# The class of each entry of `CELL_TYPES`. As in the PUMA challenge, plasma cells count as lymphocytes.
CLASS_NAMES = {
    "brca-m2c": ("tumour", "lymphocyte", "stromal"),
    "puma": ("tumour", "lymphocyte", "other", "other", "other", "other"),
}
GROUP_PATTERNS = {"brca-m2c": "^(.{12})", "puma": "(.+)"}  # the patient, or the field
MOSAIC_SIZE = 6  # in fields
MOSAIC_FIELD_PX = 448


def write_split(data_directory: Path, name: str, output_directory: Path, *splits: Split) -> Path:
    """Copy the images of `splits` into a directory, each with its cells as points, and return that directory."""
    directory = output_directory / "-".join([name, *splits])
    directory.mkdir(parents=True, exist_ok=True)
    for image in list_images(data_directory / name, *splits):
        points = [
            histozoo.Drawn(shapely.Point(x + 0.5, y + 0.5), CLASS_NAMES[name][type_index])
            for x, y, type_index in read_cell_types(data_directory / name, image)
        ]
        shutil.copyfile(image, directory / image.name)
        histozoo.write_annotations(directory / f"{image.stem}.geojson", points)
    return directory


def train_and_score(
    data_directory: Path, name: str, method: str, output_directory: Path, **options: object
) -> tuple[Path, dict]:
    """Train `method` with the pretrained detector, and return the model's path and its metrics on the test fields."""
    data_options = {"mpp": MPP[name], "group": GROUP_PATTERNS[name], "cells": True, "fully_marked": True}
    training_directory = write_split(data_directory, name, output_directory, "training", "validation")
    model_path = output_directory / f"{method}.{name}.onnx"
    start_seconds = time.process_time()
    histozoo.train(
        training_directory,
        model_path,
        method=method,
        folds=0,
        detector_settings={"steps": 0},
        **data_options,
        **options,
    )
    seconds = time.process_time() - start_seconds
    test_directory = write_split(data_directory, name, output_directory, "test")
    report_directory = output_directory / model_path.stem
    (metrics,) = histozoo.evaluate(
        test_directory, report_directory, model=model_path, overwrite=True, **data_options
    ).values()
    counting = metrics["counting"]
    print(
        f"{model_path.stem}: trained in {seconds:.0f} CPU s; mean class F1 {counting['mean_class_f1']:.3f}, detection "
        f"F1 {counting['detection']['f1']:.3f}, out-of-distribution {metrics['unfamiliar_share']:.1%}"
    )
    for class_name, counts in counting["classes"].items():
        print(
            f"  {class_name}: F1 {counts['f1']:.3f}, {counts['automatic']:.0f} cells for {counts['manual']}", flush=True
        )
    return model_path, metrics


def measure_classification_cost(data_directory: Path, model_path: Path, output_directory: Path) -> float:
    """Return the CPU time that `infer` takes beyond `detect`, as a fraction of that, on a mosaic of test fields."""
    paths = list_images(data_directory / "brca-m2c", "test")
    fields = [np.asarray(Image.open(path).crop((0, 0, MOSAIC_FIELD_PX, MOSAIC_FIELD_PX))) for path in paths]
    grid = np.resize(fields, (MOSAIC_SIZE, MOSAIC_SIZE, *fields[0].shape))
    mosaic = np.hstack(np.hstack(grid))
    options = {"mpp": 0.5, "workers": 1, "overwrite": True}
    commands = (
        lambda: histozoo.detect(mosaic, output_directory / "detected", detector=str(model_path), **options),
        lambda: histozoo.infer(model_path, mosaic, output_directory / "classified", **options),
    )
    seconds = np.empty((3, len(commands)))
    for repeat, index in np.ndindex(seconds.shape):
        start_seconds = time.process_time()
        commands[index]()
        seconds[repeat, index] = time.process_time() - start_seconds
    detection_seconds, inference_seconds = seconds.min(axis=0)
    return inference_seconds / detection_seconds - 1


def main() -> None:
    arguments = parse_arguments(__doc__, ("unet", "timm-dense", "vgg16-svm-dense", "timm"))
    for method in arguments.methods:
        model_path, _ = train_and_score(arguments.data, "brca-m2c", method, arguments.output)
        print(f"  classifying adds {measure_classification_cost(arguments.data, model_path, arguments.output):.0%}")


if __name__ == "__main__":
    main()
