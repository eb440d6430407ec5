"""The interface of a job."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from histozoo.results.statistics import ClassArea, ClassCount, RegionStatistics
from histozoo.studies.calls import Call
from histozoo.studies.previews.base import Preview, PreviewRequest
from histozoo.studies.settings import StudySettings


class ModelClasses(NamedTuple):
    names: Sequence[str]
    excluded_names: Sequence[str] = ()


class Job(ABC):
    name: ClassVar[str]
    """The value of `StudySettings.job`, and the name of the job's directory."""
    title: ClassVar[str]
    setting_names: ClassVar[tuple[str, ...]] = ()
    """The fields of `StudySettings` that apply to this job, apart from those of all jobs and of `list_choices`."""
    unit: ClassVar[str | None] = None
    """What the job's model classifies, as in `Card.unit`. None if the job has no model."""
    provides_regions: ClassVar[bool] = False
    """Whether other jobs can use its classes as regions."""

    @abstractmethod
    def build_call(self, settings: StudySettings, images: Path, model: Path | None) -> Call:
        """Return the call that writes the results, without the sample sheet, the regions and the corrections."""

    @abstractmethod
    def compute_preview(self, request: PreviewRequest) -> Preview:
        """Compute in a part of one image what that call would."""

    @abstractmethod
    def describe_result(self, settings: StudySettings, classes: ModelClasses | None) -> RegionStatistics:
        """Return empty statistics with the fields that a result will have, which determine its measures."""

    def find_default_method(self) -> str | None:
        """Return the method to train unless the user chooses one. None if there is no model, or none is installed."""
        return None

    def list_choices(self, setting_name: str, channel_names: Sequence[str]) -> list[str]:
        """List the values of a setting that is chosen beside the thresholds. It is empty if the job lacks it."""
        return []

    def list_preferred_measures(self, class_names: Sequence[str]) -> list[str]:
        """List the candidates for the default measure, best first. A positive class precedes the other classes."""
        return [f"share_{name}" for name in sorted(class_names, key=lambda name: "pos" not in name.casefold())]


def get_read_options(settings: StudySettings) -> Mapping[str, Any]:
    return {"channels": settings.channels, "plane": settings.plane}


def describe_counts(classes: ModelClasses) -> RegionStatistics:
    counts = {name: ClassCount(count=0, share=None, per_mm2=None) for name in classes.names}
    return RegionStatistics(cells=0, classes=dict(counts), excluded_classes=list(classes.excluded_names))


def describe_areas(classes: ModelClasses) -> RegionStatistics:
    areas = {name: ClassArea(tiles=0, area_px=0, area_mm2=0, share=None, prob=0) for name in classes.names}
    return RegionStatistics(classes=dict(areas), excluded_classes=list(classes.excluded_names))
