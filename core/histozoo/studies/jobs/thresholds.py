"""The jobs that apply thresholds and need no training: IHC scoring and stain measurement."""

from collections.abc import Sequence
from pathlib import Path

from histozoo.model.card import DEFAULT_CELL_CLASS
from histozoo.model.stains import ANY_CHANNEL, STAIN_CLASSES, STAIN_PRESETS, StainSpec, find_stain_preset
from histozoo.options.commands import DetectOptions, MeasureStainOptions
from histozoo.options.shared import COMPARTMENTS
from histozoo.results.scoring import iter_phenotypes
from histozoo.results.statistics import PhenotypeCount, RegionStatistics, StainMeasurement
from histozoo.studies.calls import Call
from histozoo.studies.jobs.base import Job, ModelClasses, describe_areas, describe_counts
from histozoo.studies.jobs.models import build_detection_call
from histozoo.studies.previews.base import Preview, PreviewRequest
from histozoo.studies.previews.thresholds import get_channel_thresholds, get_dab_thresholds
from histozoo.studies.settings import StudySettings


class IhcJob(Job):
    name = "ihc"
    title = "Score IHC"
    setting_names = ("stain", "diameter")

    def list_choices(self, setting_name: str, channel_names: Sequence[str]) -> list[str]:
        return list(COMPARTMENTS) if setting_name == "compartment" else []

    def build_call(self, settings: StudySettings, images: Path, model: Path | None) -> Call:
        call = build_detection_call(settings, images).add_options(compartment=settings.compartment)
        if channel_thresholds := get_channel_thresholds(settings.thresholds):
            return call.add_options(channel_thresholds=channel_thresholds)
        return call.add_options(dab_thresholds=get_dab_thresholds(settings.thresholds), intensity_classes="always")

    def compute_preview(self, request: PreviewRequest) -> Preview:
        from histozoo.studies.previews.measurements import measure_cell_intensities

        call = build_detection_call(request.settings, request.image)
        return measure_cell_intensities(
            request, DetectOptions(**call.keywords, compartment=request.settings.compartment)
        )

    def describe_result(self, settings: StudySettings, classes: ModelClasses | None) -> RegionStatistics:
        statistics = describe_counts(ModelClasses([DEFAULT_CELL_CLASS]))
        channel_names = list(get_channel_thresholds(settings.thresholds))
        statistics.phenotypes = {name: PhenotypeCount() for name, _ in iter_phenotypes(channel_names or None)}
        statistics.dab_cells = None if channel_names else [0, 0, 0, 0]
        return statistics

    def list_preferred_measures(self, class_names: Sequence[str]) -> list[str]:
        return ["dab_positive_share", "share_*"]


class StainJob(Job):
    name = "stain"
    title = "Measure a stain"

    def list_choices(self, setting_name: str, channel_names: Sequence[str]) -> list[str]:
        stain_names = list(channel_names) or [*(preset.name for preset in STAIN_PRESETS), ANY_CHANNEL]
        return stain_names if setting_name == "measured_stain" else []

    def build_call(self, settings: StudySettings, images: Path, model: Path | None) -> Call:
        name = _describe_stain(settings).name
        options = {"stain": name, "threshold": settings.thresholds.get(name), "plane": settings.plane}
        return Call("measure_stain", [images], options)

    def compute_preview(self, request: PreviewRequest) -> Preview:
        from histozoo.studies.previews.measurements import measure_stain_values

        stain = _describe_stain(request.settings)
        options = MeasureStainOptions(stain=stain.name, threshold=stain.threshold, plane=request.settings.plane)
        return measure_stain_values(request, options)

    def describe_result(self, settings: StudySettings, classes: ModelClasses | None) -> RegionStatistics:
        statistics = describe_areas(ModelClasses(STAIN_CLASSES))
        statistics.has_label_image = True
        statistics.stain_measurement = StainMeasurement(stain=_describe_stain(settings), mean=None, positive_mean=None)
        return statistics


def _describe_stain(settings: StudySettings) -> StainSpec:
    """Return the preset, or else a fluorescence channel, whose threshold of 0 stands for none."""
    name = settings.measured_stain
    return find_stain_preset(name) or StainSpec(name=name, kind="fluorescence", threshold=0)
