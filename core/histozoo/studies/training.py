"""A job's model: training it, scoring it or importing it, and whether it is stale."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from histozoo.model.card import select_excluded_classes
from histozoo.model.metadata import read_card
from histozoo.studies.calls import Call
from histozoo.studies.jobs.base import ModelClasses, get_read_options
from histozoo.studies.jobs.models import ModelJob
from histozoo.studies.signatures import get_file_digest, hash_values
from histozoo.studies.state import StudyState, write_text
from histozoo.utils.errors import HistozooError, report_full_disk
from histozoo.utils.files import StrPath
from histozoo.utils.progress import Monitor

MODEL_FILE = "model.onnx"
COMMANDS_FILE = "commands.txt"
EVALUATION_DIRECTORY = "evaluation"


class TrainableStudy(StudyState):
    def __init__(self, image_directory: Path, job_name: str | None) -> None:
        super().__init__(image_directory, job_name)
        self.model = self.directory / MODEL_FILE
        self.report = self.directory / EVALUATION_DIRECTORY / "report.html"
        with suppress(HistozooError):  # a run reports a damaged model
            self.add_model_classes()

    @property
    def method(self) -> str | None:
        """The method that `train` uses, or None if the job has no model."""
        return self.settings.method or self._model_job.find_default_method() if self.job.unit else None

    @property
    def has_model(self) -> bool:
        """Whether there is a model file, other than one that format 2 trained for another job."""
        record = self.made("model")
        unit = self.job.unit
        return bool(unit) and self.model.exists() and (not record or record["cells"] == (unit == "cell"))

    @property
    def is_model_from_study(self) -> bool:
        """Whether the model file is the one that `train` last wrote."""
        return self.has_model and self.made("model").get("sha256") == self._model_digest

    @property
    def is_model_behind(self) -> bool:
        """Whether annotations or settings have changed since training. A model trained elsewhere is never stale."""
        return self.is_model_from_study and self.made("model")["stamp"] != self._training_hash

    @property
    def is_score_behind(self) -> bool:
        """Whether `score` has not run since the annotations or settings last changed."""
        return not self.job.unit or self.made("score").get("stamp") != self._training_hash

    @property
    def can_score(self) -> bool:
        """Whether two or more animals or patients have annotations, so that one can be held out."""
        return len({row.animal for image, row in self.sheet.rows.items() if self.annotations.count_labels(image)}) > 1

    @property
    def is_auto_refit_active(self) -> bool:
        """Whether the classifier is refitted after each correction, which requires a method that is quick to fit."""
        if not (self.job.unit and self.settings.learns_at_once):
            return False
        if not self.has_model:
            automatic_method = self._model_job.automatic_method
            return automatic_method is not None and self.method == automatic_method
        return self.is_model_from_study and not self.made("model")["is_costly"]

    def made(self, step: str) -> dict[str, Any]:
        """Return the record of the last `step` ("model", "score" or "run"), or the run's "keys". It may be empty."""
        with suppress(OSError, ValueError):
            return json.loads((self.directory / f".{step}.json").read_bytes())
        return {}

    def commands(self) -> list[str]:
        """List the shell commands that reproduce what all jobs have done so far, oldest first."""
        path = self.home / COMMANDS_FILE
        return path.read_text("utf-8").splitlines() if path.exists() else []

    def train(self, monitor: Monitor | None = None, teach: bool = True) -> None:
        """Train a model on all the annotated images.

        With `teach=False`, the current model's cell detector is reused instead of being fine-tuned again. That has no
        effect until there is a model.
        """
        from histozoo.training.train import train
        from histozoo.zoo.registry import Registry

        call = self._build_training_call("train", should_fine_tune=teach or not self.has_model)
        if not self.count_annotations():
            raise HistozooError("There are no annotations yet. Choose a class, and annotate some examples of it.")
        training_hash = self._training_hash
        card = self._call_and_log(train, call, self.model, monitor)
        is_costly = (
            card.method == self.method
            and Registry().configure_method(card.method, self.settings.settings).classifier.costly
        )
        record = {
            "stamp": training_hash,
            "sha256": self._model_digest,
            "cells": card.unit == "cell",
            "is_costly": is_costly,
            "learnt": card.training["patches"],
            "images": card.training["images"],
            "fine_tuning": card.fine_tuning_report,
        }
        self._write_record("model", record)

    def score(self, monitor: Monitor | None = None) -> None:
        """Cross-validate the method on held-out animals or patients with `evaluate`, and write its report."""
        from histozoo.evaluation.evaluate import evaluate

        training_hash = self._training_hash
        call = self._build_training_call("evaluate", should_fine_tune=True).add_options(overwrite=self.is_score_behind)
        (metrics,) = self._call_and_log(evaluate, call, self.report.parent, monitor).values()
        self._write_record("score", {"stamp": training_hash, "metrics": metrics})

    def import_model(self, model: StrPath) -> None:
        """Use a model file or a pretrained model, unchanged, until `train` replaces it."""
        from histozoo.zoo.fetch import fetch
        from histozoo.zoo.info import info

        unit = info(model).unit
        if unit != self._model_job.unit:
            raise HistozooError(
                f"{model} classifies {unit}s, and '{self.job.title}' needs a model of {self.job.unit}s."
            )
        fetch(model, self.model)
        for step in ("model", "score"):
            self._write_record(step, {})
        shutil.rmtree(self.report.parent, ignore_errors=True)
        self.add_model_classes()

    def add_model_classes(self) -> None:
        """Add the classes of a model that was trained elsewhere, so that previews show them."""
        if self.has_model and not self.is_model_from_study:
            classes, colours = _read_model_classes(self.model, self._model_digest)
            self._add_classes(classes.names, colours)

    @property
    def _model_job(self) -> ModelJob:
        job = self.job
        if not isinstance(job, ModelJob):
            raise HistozooError(f"'{job.title}' applies thresholds, and has no model.")
        return job

    @property
    def _model_digest(self) -> str:
        return get_file_digest(self.model) if self.has_model else ""

    @property
    def _needs_refit(self) -> bool:
        return self.is_auto_refit_active and (self.is_model_behind or not self.has_model)

    def _get_run_classes(self) -> ModelClasses | None:
        """Return the classes of the model that a run would use, or None if there is no such model."""
        if self._needs_refit:
            annotation_counts = self.count_annotations()
            names = sorted(name for name in self.classes if annotation_counts[name])
            return ModelClasses(names, select_excluded_classes(names, None))
        with suppress(HistozooError):
            return _read_model_classes(self.model, self._model_digest)[0] if self.has_model else None
        return None

    @property
    def _training_hash(self) -> str:
        annotated_images = [
            (self.annotations.get_digest(image), row.animal, row.mpp)
            for image, row in self.sheet.rows.items()
            if self.annotations.count_labels(image)
        ]
        call = self._build_training_call("train", should_fine_tune=True).add_options(samples=None)
        return hash_values(annotated_images, call.options)

    def _build_training_call(self, command: str, should_fine_tune: bool) -> Call:
        settings = self.settings
        has_confirmed_regions = any(map(self.annotations.has_fully_annotated_region, self.images))
        detector_model = None if should_fine_tune else self.model
        options = {
            "method": self.method,
            "settings": settings.settings,
            "samples": self.sheet.path,
            **get_read_options(settings),
            **self._model_job.build_training_options(settings, detector_model, has_confirmed_regions),
        }
        return Call(command, [self.image_directory], options)

    def _call_and_log(
        self, function: Callable[..., Any], call: Call, output: Path, monitor: Monitor | None, **logged_options: bool
    ) -> Any:
        """Call `function`, and append the equivalent command, with `logged_options` added, to `commands.txt`."""
        with report_full_disk():
            result = function(*call.inputs, output, **call.keywords, monitor=monitor)
            with (self.home / COMMANDS_FILE).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(call.add_options(**logged_options).format_command(output) + "\n")
        return result

    def _write_record(self, step: str, record: dict[str, Any]) -> None:
        """Write the `record` of `step`. Each step has a separate file, since steps may run concurrently."""
        write_text(self.directory / f".{step}.json", json.dumps(record))


@lru_cache(8)
def _read_model_classes(path: Path, digest: str) -> tuple[ModelClasses, dict[str, Any]]:
    """Return a model's classes and their colours. `digest` is only a cache key."""
    card = read_card(path)
    return ModelClasses(card.class_names, card.excluded_classes), dict(zip(card.class_names, card.colours, strict=True))
