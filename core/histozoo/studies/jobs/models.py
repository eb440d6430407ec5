"""The jobs that train and run a model of cells, pixels or tiles."""

from abc import abstractmethod
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from histozoo.model.card import DEFAULT_CELL_CLASS
from histozoo.options.commands import DEFAULT_PIXEL_METHOD
from histozoo.results.statistics import RegionStatistics
from histozoo.studies.calls import Call
from histozoo.studies.jobs.base import Job, ModelClasses, describe_areas, describe_counts, get_read_options
from histozoo.studies.previews.base import Preview, PreviewRequest
from histozoo.studies.previews.pixels import PixelPreview
from histozoo.studies.settings import StudySettings
from histozoo.utils.errors import HistozooError
from histozoo.zoo.methods import methods
from histozoo.zoo.models import list_plugin_entries
from histozoo.zoo.registry import DEFAULT_CELL_METHOD

# A class whose annotations have a median area between these is accepted both as cells and as tissue.
MIN_REGION_AREA_PX = 50**2
MAX_CELL_AREA_PX = 100**2


class ModelJob(Job):
    unit: ClassVar[str]
    setting_names: ClassVar[tuple[str, ...]] = ("method", "learns_at_once")
    preview_type: ClassVar[type[Preview]] = Preview
    automatic_method: ClassVar[str | None] = None
    """A method that is quick enough to be fitted before the user asks for it."""

    @abstractmethod
    def build_training_options(
        self, settings: StudySettings, detector_model: Path | None, has_confirmed_regions: bool
    ) -> dict[str, Any]:
        """Return the job's own options of `train`. `detector_model` is a model whose cell detector to reuse."""

    def accepts_annotations(self, median_area_px: float) -> bool:
        """Return whether a class is of the job's kind. A point has an area of 0, and a scribble an infinite one."""
        return median_area_px >= MIN_REGION_AREA_PX

    def build_call(self, settings: StudySettings, images: Path, model: Path | None) -> Call:
        if model is None:
            raise HistozooError(
                "There is no model yet. Annotate some examples of each class and train, or choose a pretrained model."
            )
        return Call("infer", [model, images], get_read_options(settings))

    def compute_preview(self, request: PreviewRequest) -> Preview:
        from histozoo.studies.previews.engine import get_preview_engine

        return get_preview_engine().compute_preview(request, self.preview_type)

    def describe_result(self, settings: StudySettings, classes: ModelClasses | None) -> RegionStatistics:
        return describe_areas(classes or ModelClasses(list(settings.classes)))


class CellJob(ModelJob):
    """Until it has a model, it counts with the pretrained detector."""

    name = "cells"
    title = "Count cells"
    unit = "cell"
    setting_names = (*ModelJob.setting_names, "stain", "diameter", "teaching_steps", "corrected_images")

    def find_default_method(self) -> str:
        return DEFAULT_CELL_METHOD

    def build_training_options(
        self, settings: StudySettings, detector_model: Path | None, has_confirmed_regions: bool
    ) -> dict[str, Any]:
        if detector_model:
            return {"cells": True, "detector": str(detector_model)}
        detector_settings = {"steps": settings.teaching_steps} if has_confirmed_regions else {}
        return {"cells": True, **get_detector_options(settings), "detector_settings": detector_settings}

    def accepts_annotations(self, median_area_px: float) -> bool:
        return median_area_px <= MAX_CELL_AREA_PX

    def build_call(self, settings: StudySettings, images: Path, model: Path | None) -> Call:
        if model:
            return super().build_call(settings, images, model)
        return build_detection_call(settings, images).add_options(intensity_classes="never")

    def describe_result(self, settings: StudySettings, classes: ModelClasses | None) -> RegionStatistics:
        return describe_counts(classes or ModelClasses([DEFAULT_CELL_CLASS]))


class PixelJob(ModelJob):
    name = "pixels"
    title = "Measure areas of tissue"
    unit = "pixel"
    provides_regions = True
    preview_type = PixelPreview
    automatic_method = DEFAULT_PIXEL_METHOD

    def find_default_method(self) -> str:
        return DEFAULT_PIXEL_METHOD

    def build_training_options(
        self, settings: StudySettings, detector_model: Path | None, has_confirmed_regions: bool
    ) -> dict[str, Any]:
        return {"pixels": True}


class TileJob(ModelJob):
    name = "tiles"
    title = "Classify tiles of tissue"
    unit = "tile"
    provides_regions = True
    setting_names = (*ModelJob.setting_names, "patch_size", "corrected_images")

    def find_default_method(self) -> str | None:
        return _find_best_tile_method()

    def build_training_options(
        self, settings: StudySettings, detector_model: Path | None, has_confirmed_regions: bool
    ) -> dict[str, Any]:
        return {"patch_size": settings.patch_size}


def get_detector_options(settings: StudySettings) -> dict[str, Any]:
    return {"stain": settings.stain, "diameter": settings.diameter}


def build_detection_call(settings: StudySettings, images: Path) -> Call:
    return Call("detect", [images], {**get_read_options(settings), **get_detector_options(settings)})


@cache
def _find_best_tile_method() -> str | None:
    """Return the installed method with the most accurate pretrained tile model, or None if none is installed."""
    tile_models = [model for model in list_plugin_entries() if model["unit"] == "tile"]
    accuracies = {model["method"]: (model["scores"] or {}).get("accuracy", 0) for model in tile_models}
    return max((method["name"] for method in methods()), key=lambda name: accuracies.get(name, 0), default=None)
