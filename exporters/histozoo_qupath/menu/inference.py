"""The requests of `Run a model`."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import histozoo
import shapely
from histozoo import Drawn, HistozooError, SlideSummary
from shapely.geometry.base import BaseGeometry

from histozoo_qupath.menu import objects
from histozoo_qupath.menu.images import ImageMapping, map_image
from histozoo_qupath.menu.objects import Annotation
from histozoo_qupath.menu.protocol import EventMonitor, ImageEntry, Request, logger, send_event

DETECTOR_NAME = "detector"
WHOLE_IMAGE_REGION = "Image"
# histozoo and QuPath can disagree on whether a centroid this close to a border is inside.
BORDER_TOLERANCE_PX = 0.25


def list_models(request: Request) -> None:
    description = "Segments and measures cells with the pretrained detector, and scores DAB if the image has it."
    choices = [{"model": "", "label": "Detect cells", "description": description}]
    for path in sorted(request.get_output_directory("models").glob("*.onnx")):
        choices.append({"model": str(path), "label": path.name, "description": "Trained in this project."})
    for entry in histozoo.models():
        purpose = ", ".join(filter(None, (entry[key] for key in ("task", "stain", "organ"))))
        choice = {"model": entry["name"], "label": f"{entry['name']} ({purpose})", "description": entry["description"]}
        if not entry["installed"]:
            choice["label"] += ", not installed"
            choice["description"] += f" To install it: {entry['install_command']}"
        choices.append(choice)
    send_event("choices", choices=choices)


def run_model(request: Request) -> None:
    options = request.parse_options(histozoo.infer if request.model else histozoo.detect, "roi")
    command: Callable[..., Any] = histozoo.detect
    task = "cell"
    model_name = DETECTOR_NAME
    if request.model:
        model = histozoo.load(request.model, device=options.get("device", "auto"))
        command = partial(histozoo.infer, model)
        task = model.card.unit
        model_name = Path(request.model).name.removesuffix(".onnx")
    output_directory = _choose_output_directory(request.get_output_directory("results"), model_name)
    run = Run(command, options, task, model_name, output_directory, request.work_directory)
    jobs = []
    for entry in request.images:
        try:
            jobs.append(run.plan_job(entry))
        except HistozooError as error:
            logger.error("%s: %s", entry.name, error)
    # Results are pooled in summary.csv only if either all or none of them have regions.
    has_regions = any(job.needs_regions for job in jobs)
    for number, job in enumerate(jobs, 1):
        try:
            run.process_job(job, has_regions, EventMonitor(f"Image {number} of {len(jobs)}: {job.entry.name}"))
        except Exception as error:  # a reader may raise anything on a damaged file
            logger.error("%s: %s", job.entry.name, error)
    if request.project_directory and output_directory.exists():
        send_event("message", text=f"The tables and overviews are in {output_directory}")


def _choose_output_directory(parent_directory: Path, model_name: str) -> Path:
    """Number the runs, so that no table mixes the results of two."""
    numbers = [int(match[0]) for path in parent_directory.glob("*") if (match := re.match("[0-9]+", path.name))]
    return parent_directory / f"{max(numbers, default=0) + 1:03}-{model_name}"


@dataclass(frozen=True)
class ImageJob:
    """The work on one image. Geometries are in QuPath's coordinates."""

    entry: ImageEntry
    mapping: ImageMapping
    options: dict[str, Any]
    z: int
    regions: list[Drawn]
    ignored_areas: list[Drawn]

    @property
    def needs_regions(self) -> bool:
        return bool(self.entry.selected_ids or self.ignored_areas or self.mapping.is_cropped)


@dataclass(frozen=True)
class Run:
    command: Callable[..., Any]
    options: dict[str, Any]
    task: str
    model_name: str
    output_directory: Path
    work_directory: Path
    _slide_counts: Counter[Path] = field(default_factory=Counter)

    def plan_job(self, entry: ImageEntry) -> ImageJob:
        mapping = map_image(entry, self.options)
        options = self.options | {"mpp": mapping.mpp}
        annotations = objects.read_annotations(entry.annotation_path)
        areas = [annotation for annotation in annotations if annotation.drawn.geometry.area]
        regions = [Drawn(mapping.bounds, None, name=WHOLE_IMAGE_REGION)]
        z = objects.parse_z_index(options)
        if entry.selected_ids is not None:
            selection = [area for area in areas if area.id in entry.selected_ids and not area.drawn.is_ignored]
            regions = [area.drawn for area in selection]
            selected_z = _get_selected_plane(selection, z)
            if entry.z_count > 1:
                options.setdefault("plane", selected_z + 1)
            z = selected_z
        # A projection has no plane, so the ignored areas of all planes apply to it.
        ignored_areas = [
            area.drawn for area in areas if area.drawn.is_ignored and objects.parse_z_index(options) in (None, area.z)
        ]
        return ImageJob(entry, mapping, options, z or 0, regions, ignored_areas)

    def process_job(self, job: ImageJob, has_regions: bool, monitor: EventMonitor) -> None:
        slide_path = job.mapping.slide_path
        roi_path = None
        if has_regions:
            roi_path = self.work_directory / f"regions{job.entry.index}.geojson"
            objects.write_slide_annotations(roi_path, job.regions + job.ignored_areas, job.mapping)
        # A directory holds one result for each slide, and a project may have several crops of one.
        self._slide_counts[slide_path] += 1
        copy_number = self._slide_counts[slide_path]
        output_directory = self.output_directory / (f"copy {copy_number}" if copy_number > 1 else "")
        # `detect` would interpret the extension of a directory that does not exist as a file format.
        output_directory.mkdir(parents=True, exist_ok=True)
        summary = self.command(slide_path, output_directory, roi=roi_path, monitor=monitor, **job.options)[0]
        if summary.status == "failed":
            raise HistozooError(summary.message)
        self._send_objects(job, summary)
        count_text = histozoo.choose_report(summary).format_count(summary)
        text = " ".join([f"{count_text}.", *summary.warnings])
        if summary.status == "incomplete":
            raise HistozooError(text)
        send_event("message", text=f"{job.entry.name}: {text}")

    def _send_objects(self, job: ImageJob, summary: SlideSummary) -> None:
        """Send the new objects, the area whose generated detections they replace, and the ids of replaced regions."""
        assert summary.folder
        area = shapely.union_all([region.geometry for region in job.regions])
        iter_features = objects.iter_tiles if self.task == "tile" else objects.iter_result_objects
        features = objects.add_metadata(iter_features(summary.folder, job.mapping), self.task, self.model_name)
        replaced_regions = self._find_replaced_regions(job, area) if self.task == "pixel" else []
        if self.task == "pixel":
            ignored_area = shapely.union_all([ignored.geometry for ignored in job.ignored_areas])
            # The measurements of a replaced region do not apply to its remainder.
            remainders: list[tuple[BaseGeometry, dict[str, Any]]] = [
                (old.drawn.geometry, old.properties | {"measurements": {}}) for old in replaced_regions
            ]
            features = chain(
                objects.clip_regions(features, area.intersection(job.mapping.bounds).difference(ignored_area)),
                objects.clip_regions(remainders, job.mapping.bounds.difference(area)),
            )
        object_path = self.work_directory / f"objects{job.entry.index}.jsonl"
        with object_path.open("w", encoding="ascii") as file:
            file.writelines(objects.format_feature(*feature, job.z) for feature in features)
        tolerance = -BORDER_TOLERANCE_PX if job.entry.selected_ids else BORDER_TOLERANCE_PX
        replaced_area = shapely.set_precision(area.buffer(tolerance) or area, objects.PRECISION_PX)
        send_event(
            "objects",
            index=job.entry.index,
            task=self.task,
            object_path=object_path,
            area=objects.format_feature(replaced_area, {"objectType": "annotation"}, job.z),
            replaced_ids=[region.id for region in replaced_regions],
        )

    @staticmethod
    def _find_replaced_regions(job: ImageJob, area: BaseGeometry) -> list[Annotation]:
        return [
            annotation
            for annotation in objects.read_annotations(job.entry.annotation_path)
            if annotation.is_generated and annotation.z == job.z and annotation.drawn.geometry.intersection(area).area
        ]


def _get_selected_plane(selection: list[Annotation], option_z: int | None) -> int:
    if not selection:
        raise HistozooError("No annotation with an area is selected. Select one whose class is not Ignore*.")
    if any(annotation.z != (selection[0].z if option_z is None else option_z) for annotation in selection):
        raise HistozooError("Select annotations of only one z-plane, which must agree with any --plane.")
    return selection[0].z
