"""The cell task with no model: the detector is configured on each slide, and its cells are counted."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

from histozoo.annotations.shapes import Drawn
from histozoo.cells.detectors import build_card_fields
from histozoo.cells.search import CellSearch, resolve_detector_settings
from histozoo.contract.components import CellDetector
from histozoo.model.card import DEFAULT_CELL_CLASS
from histozoo.model.devices import CPU, Target, start_on_target
from histozoo.model.predictors import ClassPredictor
from histozoo.model.selftest import start_detector
from histozoo.options.commands import InferOptions
from histozoo.results.summary import ModelMetadata
from histozoo.tasks.cell.outputs import CellOutputs
from histozoo.tasks.cell.slide import CellSlideTask
from histozoo.tasks.cell.task import CellTask
from histozoo.tasks.slide_task import ChunkContext, SlideTask
from histozoo.utils.colours import assign_class_colours
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.provenance import get_histozoo_version

PATCH_SIZE = 48  # no patch is cut, so this only sizes the overview


class DetectionTask(CellTask):
    def __init__(self, detector: CellDetector, is_calibrated: bool, target: Target = CPU) -> None:
        """`is_calibrated` is whether `detector` takes pixels that are corrected for illumination or exposure."""
        super().__init__(None)
        self.detector = detector
        self._card_fields = build_card_fields(detector)
        graph = self._card_fields["detector_graph"]
        patch = PatchSpec(channels=4, height=PATCH_SIZE, width=PATCH_SIZE, calibrated=is_calibrated, is_untrained=True)
        identity = json.dumps([get_histozoo_version(), self._card_fields["detector"], is_calibrated]).encode()
        self.predictor = ClassPredictor(
            name=f"{detector.name}.onnx",  # the `model` column of stored results
            digest=hashlib.sha256(identity + (graph or b"")).hexdigest(),
            patch=patch,
            output_size=2,
            runner=None,
            training_card=None,
            target=start_on_target(target, partial(_start_detector, graph)),
            class_names=[DEFAULT_CELL_CLASS],
            colours=assign_class_colours([DEFAULT_CELL_CLASS], {}),
        )

    @property
    def class_names(self) -> list[str]:
        return self.predictor.class_names

    def check_inference(self, output: Path, options: InferOptions) -> None:
        self.check_pooled_outputs(output, options)

    def start_slide(self, context: ChunkContext, files: Mapping[str, Path], options: InferOptions) -> CellSlideTask:
        return _DetectionSlideTask(context, files.get("roi"), None, self, options)

    def create_outputs(
        self, slide_task: SlideTask, predictor: ClassPredictor, corrections: Sequence[Drawn] | None
    ) -> CellOutputs:
        assert isinstance(slide_task, CellSlideTask)
        return _DetectionOutputs(slide_task, predictor, self._card_fields["citation"])


def _start_detector(graph: bytes | None, target: Target) -> Target:
    """Return the target on which the detector runs. One without a graph, such as `watershed`, uses the CPU."""
    return start_detector(graph, target).target if graph and target != CPU else CPU


class _DetectionSlideTask(CellSlideTask):
    @property
    def mpp(self) -> float | None:
        return self.slide.mpp

    @cached_property
    def search(self) -> CellSearch:
        detector = resolve_detector_settings(self.task.detector, self.slide, self.survey.tissue)
        return CellSearch(self.slide, detector, self.mpp)

    @property
    def diameter(self) -> float:
        return self.search.diameter

    @property
    def diameter_source(self) -> str:
        return "estimated" if self.task.detector.diameter == "auto" else "option"


class _DetectionOutputs(CellOutputs):
    def __init__(self, slide_task: CellSlideTask, predictor: ClassPredictor, citation: str) -> None:
        super().__init__(slide_task, predictor, None)
        self._citation = citation

    def describe_model(self) -> ModelMetadata:
        detector = self.slide_task.search.detector.description
        return ModelMetadata(method="count", mpp=None, detector=detector, scores=None, citation=self._citation)
