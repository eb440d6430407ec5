"""The output files of an evaluation, except the HTML report."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from histozoo.datasets.patches import Patches
from histozoo.evaluation.cross_validation import HeldOutPredictions
from histozoo.evaluation.protocols import Protocol
from histozoo.evaluation.report.data import MethodResult, PixelResult
from histozoo.results.columns import format_prediction_header, format_prediction_rows
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import open_csv_writer, write_atomically
from histozoo.utils.memory_paths import format_path

METRICS_FILE = "metrics.json"
PREDICTIONS_FILE = "predictions.csv"
FOLDS_FILE = "folds.csv"
REPORT_FILE = "report.html"
FOLD_CACHE_DIRECTORY = "fold-results"
COUNTS_FILE = "counts.csv"
IMAGES_FILE = "images.csv"


def prepare_output_directory(
    output_directory: Path, digest: str, patches: Patches, protocol: Protocol, overwrite: bool
) -> None:
    """Write `digest` and the folds. Outputs of other data, folds or programs are replaced only with `overwrite`."""
    digest_path = output_directory / FOLD_CACHE_DIRECTORY / "data.sha256"
    existing_names = [
        name
        for name in (REPORT_FILE, METRICS_FILE, PREDICTIONS_FILE, FOLDS_FILE, COUNTS_FILE, IMAGES_FILE)
        if (output_directory / name).exists()
    ]
    if existing_names and not (digest_path.exists() and digest_path.read_text() == digest):
        if not overwrite:
            raise HistozooError(
                f"{output_directory} contains a {existing_names[0]} that was not computed from these data and folds. "
                "Choose another output directory, or replace it with --overwrite."
            )
        # Otherwise an interrupted run would leave the old report next to the new folds.
        for name in existing_names:
            (output_directory / name).unlink()
    if overwrite:
        for cache_path in (output_directory / FOLD_CACHE_DIRECTORY).glob("*.npz"):
            cache_path.unlink()
    with write_atomically(digest_path) as temporary_path:
        temporary_path.write_text(digest)
    samples = patches.dataset.samples
    patch_counts = np.bincount(patches.images, minlength=len(samples))
    with open_csv_writer(output_directory / FOLDS_FILE, ["fold", "role", "path", "group", "times"]) as write_rows:
        for fold_index, fold in enumerate(protocol.folds):
            for role, rows in zip(("training", "test"), fold, strict=True):
                images, counts = np.unique(patches.images[rows], return_counts=True)
                repeat_counts = (counts // patch_counts[images]).tolist()
                write_rows(
                    [fold_index, role, format_path(samples[image].path), samples[image].group, repeat_count]
                    for image, repeat_count in zip(images, repeat_counts, strict=True)
                )


def write_predictions(
    output_directory: Path,
    patches: Patches,
    class_names: list[str],
    predictions_by_method: Mapping[str, HeldOutPredictions],
) -> None:
    threshold = next(iter(predictions_by_method.values())).ood_threshold
    header = ["method", "fold", "path", "group", "x", "y", "label", *format_prediction_header(class_names, threshold)]
    with open_csv_writer(output_directory / PREDICTIONS_FILE, header) as write_rows:
        for name, predictions in predictions_by_method.items():
            prediction_rows = format_prediction_rows(
                class_names, predictions.probabilities, predictions.ood_scores, threshold
            )
            for row, fold, values in zip(
                predictions.rows.tolist(), predictions.folds.tolist(), prediction_rows, strict=True
            ):
                sample = patches.dataset.samples[patches.images[row]]
                label = patches.class_names[patches.labels[row]]
                x, y = patches.boxes[row, :2].tolist()
                write_rows([[name, fold, format_path(sample.path), sample.group, x, y, label, *values]])


def write_image_predictions(
    output_directory: Path, patches: Patches, class_names: list[str], method_results: Sequence[MethodResult]
) -> None:
    """Write the predicted class of each test image, if the images were tiled."""
    if "image" not in method_results[0].levels:
        return
    header = ["method", "fold", "path", "group", "label", *format_prediction_header(class_names)]
    with open_csv_writer(output_directory / IMAGES_FILE, header) as write_rows:
        for result in method_results:
            cases = result.levels["image"]
            samples = [patches.dataset.samples[image] for image in patches.images[cases.rows]]
            records = zip(
                cases.folds.tolist(), samples, format_prediction_rows(class_names, cases.probabilities), strict=True
            )
            write_rows(
                [result.name, fold, format_path(sample.path), sample.group, sample.label, *values]
                for fold, sample, values in records
            )


def write_image_areas(
    output_directory: Path, patches: Patches, class_names: list[str], results: Sequence[PixelResult]
) -> None:
    """Write each test image's labelled and predicted class fractions within its labelled area, and its Dice."""
    columns = [f"{measure}_{name}" for measure in ("manual", "automatic", "dice") for name in class_names]
    header = ["method", "path", "group", "labelled_pixels", *columns]
    with open_csv_writer(output_directory / IMAGES_FILE, header) as write_rows:
        for result in results:
            for sample, confusion in zip(patches.dataset.samples, result.confusions, strict=True):
                if total := confusion.sum():
                    areas = np.array([confusion.sum(axis=1), confusion.sum(axis=0)])
                    pairs = zip(confusion.diagonal().tolist(), areas.mean(axis=0).tolist(), strict=True)
                    dice = [round(overlap / area, 4) if area else None for overlap, area in pairs]
                    fractions = (areas / total).round(4).ravel().tolist()
                    write_rows([[result.name, format_path(sample.path), sample.group, round(total), *fractions, *dice]])


def write_counts(output_directory: Path, class_names: list[str], metrics: Mapping[str, Mapping[str, Any]]) -> None:
    """Write the manual and automatic counts of each fully annotated image."""
    if "counting" in next(iter(metrics.values())):
        columns = [f"{source}_{name}" for source in ("manual", "automatic") for name in class_names]
        header = ["method", "image", *columns, "unfamiliar_cells"]
        with open_csv_writer(output_directory / COUNTS_FILE, header) as write_rows:
            for method, scores in metrics.items():
                images = scores["counting"]["images"]
                write_rows(
                    [method, image["image"], *image["manual"], *image["automatic"], image["unfamiliar"]]
                    for image in images
                )


def write_metrics(output_directory: Path, metrics: Mapping[str, object]) -> None:
    with write_atomically(output_directory / METRICS_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(metrics, indent=2, allow_nan=False), encoding="utf-8")
