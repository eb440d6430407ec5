"""The request of `Train a model`."""

import csv
import re
from pathlib import Path
from typing import Any

import histozoo
from histozoo import HistozooError, UsageError

from histozoo_qupath.menu import objects
from histozoo_qupath.menu.images import map_image
from histozoo_qupath.menu.protocol import EventMonitor, ImageEntry, Request, logger, send_event

PATIENT_KEYS = ("patient", "animal")


def train_model(request: Request) -> None:
    options = request.parse_options(histozoo.train, "cells", "pixels")
    name = request.model.strip().removesuffix(".onnx")
    if not re.fullmatch(r'[^\x00-\x1f<>:"/\\|?*]+', name):
        raise UsageError('Give the model a name without any of the characters < > : " / \\ | ? *')
    model_path = request.get_output_directory("models") / f"{name}.onnx"
    if model_path.exists():
        raise UsageError(f"{model_path} already exists. Choose another name, or delete that file.")
    rows: list[dict[str, object]] = []
    for entry in request.images:
        try:
            rows += _build_rows(entry, options, request.work_directory)
        except HistozooError as error:
            logger.error("%s is excluded: %s", entry.name, error)
    if not rows:
        raise HistozooError("The project has no usable annotations. Draw some, and give each a class.")
    table_path = request.work_directory / "project.csv"
    _write_table(table_path, rows)
    task_options = {"cells": request.task == "cell", "pixels": request.task == "pixel"}
    if "method" not in options:
        options["method"] = histozoo.Study.JOBS[f"{request.task}s"].find_default_method()
    card = histozoo.train(table_path, model_path, monitor=EventMonitor(), **task_options, **options)
    send_event("message", text=f"Saved {model_path}, with the classes {', '.join(card.class_names)}.")
    score = card.scores.text if card.scores else f"none, because {card.training.get('no_score')}"
    send_event("message", text=f"Score: {score}.")


def _build_rows(entry: ImageEntry, options: dict[str, Any], work_directory: Path) -> list[dict[str, object]]:
    """Write the user's annotations of `entry`, and return its row of the table, or no row if it has none."""
    z = objects.parse_z_index(options)
    annotations = [
        annotation.drawn
        for annotation in objects.read_annotations(entry.annotation_path)
        if not annotation.is_generated and z in (None, annotation.z)
    ]
    if not annotations:
        return []
    mapping = map_image(entry, options)
    if mapping.is_cropped and options.get("fully_marked"):
        raise HistozooError(
            f"--fully-marked would also apply outside its crop. Draw a region of the class {histozoo.FULLY_ANNOTATED}."
        )
    annotation_path = work_directory / f"training{entry.index}.geojson"
    objects.write_slide_annotations(annotation_path, annotations, mapping)
    metadata = {key.strip().casefold(): value.strip() for key, value in entry.metadata.items()}
    patient = next(filter(None, map(metadata.get, PATIENT_KEYS)), "")
    return [{"image": mapping.slide_path, "annotations": annotation_path, "mpp": mapping.mpp, "patient": patient}]


def _write_table(path: Path, rows: list[dict[str, object]]) -> None:
    images_without_patient = [row["image"] for row in rows if not row["patient"]]
    if 0 < len(images_without_patient) < len(rows):
        raise HistozooError(
            f"{images_without_patient[0]} has no metadata value for patient or animal, although other images have. "
            "Add it in the Project tab."
        )
    column_names = [name for name in rows[0] if name != "patient" or not images_without_patient]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, column_names, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
