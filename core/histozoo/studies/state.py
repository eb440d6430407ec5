"""The user's input to one job of a study: the images, sample sheet, classes, annotations and settings."""

import hashlib
import logging
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from histozoo.annotations.shapes import FULLY_ANNOTATED, Drawn
from histozoo.annotations.study_paths import (
    find_job_directory,
    find_study_directory,
    get_annotation_path,
    get_fallback_study_directory,
)
from histozoo.annotations.writing import write_annotations
from histozoo.cohorts.design import get_natural_sort_key
from histozoo.datasets.loaders.annotated_regions import find_annotations
from histozoo.model.card import DEFAULT_CELL_CLASS
from histozoo.options.shared import DataOptions
from histozoo.slides.discovery import find_images
from histozoo.slides.opening import read_slide_metadata
from histozoo.slides.scenes import get_main_file
from histozoo.studies.annotations import StudyAnnotations, is_class_annotation, read_file_status, rename_label
from histozoo.studies.jobs.base import Job
from histozoo.studies.jobs.models import CellJob, ModelJob, PixelJob, TileJob
from histozoo.studies.jobs.registry import get_job
from histozoo.studies.sample_sheet import StudySampleSheet
from histozoo.studies.settings import INHERITED_SETTINGS, StudySettings, read_settings
from histozoo.utils.colours import assign_class_colours
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.files import write_atomically
from histozoo.utils.names import get_name_key, normalize_name

SETTINGS_FILE = "study.json"
SAMPLE_SHEET_FILE = "samples.csv"

logger = logging.getLogger(__name__)


class StudyState:
    settings: StudySettings
    annotations: StudyAnnotations

    def __init__(self, image_directory: Path, job_name: str | None) -> None:
        self.image_directory = image_directory.resolve()
        self.images = sorted(find_images([self.image_directory]), key=lambda image: get_natural_sort_key(str(image)))
        self.home = _prepare_study_directory(self.image_directory)
        self.sheet = StudySampleSheet(self.home / SAMPLE_SHEET_FILE, self.image_directory, self.images)
        self._open_sample_sheet()
        annotations_by_image = self._open_job(job_name)
        self.sheet.select_group_column(self.settings.group_column)
        if orphaned_files := self.annotations.list_orphaned_files(self.images):
            logger.warning(
                "These annotation files have no image. If you renamed an image, rename its annotation file too:%s",
                format_bullets(list(map(str, orphaned_files)), 5),
            )
        colours = {
            annotation.label: annotation.colour
            for annotations in annotations_by_image.values()
            for annotation in annotations
            if annotation.label
        }
        self._add_classes(
            [label for image in self.images for label in self.annotations.count_labels(image) if label], colours
        )
        self.save()

    @property
    def job(self) -> Job:
        return get_job(self.settings.job)

    def save(self) -> None:
        """Save the settings. The annotations and the sample sheet are saved at every change."""
        _write_settings(self.directory, self.settings)

    def update_settings(self, **values: Any) -> None:
        """Change and save the fields of `settings` that are named in `values`."""
        self.settings = StudySettings.model_validate(dict(self.settings) | values, extra="forbid")
        self.sheet.select_group_column(self.settings.group_column)
        self.save()

    def save_window_state(self, **values: Any) -> None:
        """Update `window_state`, which the study's jobs share."""
        self.window_state |= values
        first_settings = self.settings if self.directory == self.home else self._read_settings(self.home)
        first_settings.window = self.window_state
        _write_settings(self.home, first_settings)

    def get_image_name(self, image: Path) -> str:
        return image.relative_to(self.image_directory).as_posix()

    @property
    def classes(self) -> list[str]:
        """The class names. A cell study has one default class until a class is added."""
        if self.job.unit == "cell" and not self.settings.classes:
            return [DEFAULT_CELL_CLASS]
        return list(self.settings.classes)

    def count_annotations(self) -> Counter[str]:
        """Count the annotations of each class over all images."""
        canonical_names = {get_name_key(name): name for name in self.classes}
        counts = Counter[str]()
        for image in self.images:
            for label, count in self.annotations.count_labels(image).items():
                counts[canonical_names.get(get_name_key(label or ""), label or "")] += count
        return counts

    def get_annotations(self, image: Path) -> list[Drawn]:
        """Return the annotations of `image`, and register any class that another program has added to them."""
        self._reload_changed_annotations()
        self._add_classes([label for label in self.annotations.count_labels(image) if label], {})
        return self.annotations.get_annotations(image)

    def set_annotations(self, annotations_by_image: dict[Path, list[Drawn]]) -> None:
        """Save `annotations_by_image` in their class colours, as one undo step."""
        labels = [
            annotation.label
            for annotations in annotations_by_image.values()
            for annotation in annotations
            if annotation.label and is_class_annotation(annotation)
        ]
        self._add_classes(labels, {})
        colours = self.settings.classes
        coloured_annotations = {
            image: [
                replace(annotation, colour=colours.get(annotation.label or "", annotation.colour))
                for annotation in annotations
            ]
            for image, annotations in annotations_by_image.items()
        }
        self.annotations.apply_change(coloured_annotations)

    def add_class(self, name: str) -> None:
        self._add_classes([_parse_class_name(name)], {})

    def rename_class(self, old_name: str, new_name: str) -> None:
        """Rename a class in all annotations, or merge it into another. An empty `new_name` deletes an unused class."""
        if not normalize_name(new_name) and self.count_annotations()[old_name]:
            raise HistozooError(f"'{old_name}' still has annotations. Rename it to another class to merge the two.")
        other_classes = {get_name_key(name): name for name in self.classes if name != old_name}
        if get_name_key(new_name) in other_classes:
            new_name = other_classes[get_name_key(new_name)]
        else:
            new_name = _parse_class_name(new_name) if normalize_name(new_name) else ""
        is_renamed = bool(new_name) and new_name not in other_classes.values()  # neither deleted nor merged
        colours = self.settings.classes or {old_name: assign_class_colours([old_name])[0]}
        self.settings.classes = {
            new_name if name == old_name else name: colour
            for name, colour in colours.items()
            if name != old_name or is_renamed
        }
        old_key = get_name_key(old_name)
        affected_images = [
            image
            for image in self.images
            if any(get_name_key(label or "") == old_key for label in self.annotations.count_labels(image))
        ]
        if affected_images:
            self.set_annotations(
                {
                    image: rename_label(self.annotations.get_annotations(image), old_name, new_name)
                    for image in affected_images
                }
            )
        self.save()

    def declare_fully_annotated(self) -> None:
        """Declare each annotated image fully annotated, unless it already has a fully annotated region."""
        images = [
            image
            for image in self.images
            if self.annotations.count_labels(image) and not self.annotations.has_fully_annotated_region(image)
        ]
        regions = {
            image: Drawn(shapely.box(0, 0, *read_slide_metadata(image).size[::-1]), FULLY_ANNOTATED) for image in images
        }
        self.set_annotations(
            {image: [*self.annotations.get_annotations(image), region] for image, region in regions.items()}
        )

    def _open_sample_sheet(self) -> None:
        if not self.sheet.path.exists():
            self.sheet.save()
            return
        previous_content = self.sheet.path.read_bytes()
        if missing_names := self.sheet.load(self.sheet.path):
            backup_path = self.home / f"samples-{hashlib.sha256(previous_content).hexdigest()[:6]}.csv"
            backup_path.write_bytes(previous_content)
            logger.warning(
                "These images are no longer in the study. Their rows are saved in %s:%s",
                backup_path,
                format_bullets(missing_names, 5),
            )

    def _open_job(self, job_name: str | None) -> dict[Path, list[Drawn]]:
        """Set the job's directory, settings and annotations, and return those. By default the job is the last one."""
        is_new_study = not (self.home / SETTINGS_FILE).exists()
        first_settings = StudySettings(job=job_name or CellJob.name) if is_new_study else self._read_settings(self.home)
        self.window_state = first_settings.window
        job = get_job(job_name or self.window_state.get("job") or first_settings.job)
        self.directory = find_job_directory(self.home, job.name)
        """The directory of the job's files."""
        self.settings = first_settings
        if job.name != first_settings.job:
            if not (self.home / job.name / SETTINGS_FILE).exists():
                self._create_further_job(job)
            self.settings = self._read_settings(self.directory)
        annotations_by_image = self._read_annotations()
        if is_new_study and not job_name:
            self.settings.job = _guess_job(annotations_by_image)
            if self.job is not job:
                annotations_by_image = self._read_annotations()
        self.annotations = StudyAnnotations(
            self.image_directory, self.directory, annotations_by_image, self.job.unit == "cell"
        )
        return annotations_by_image

    def _create_further_job(self, job: Job) -> None:
        """Create the directory of `job`, with those of the first job's settings and annotations that apply to it."""
        self.settings = StudySettings(job=job.name, **self.settings.model_dump(include=INHERITED_SETTINGS))
        expected_annotations = _select_annotations(job, self._read_annotations())
        self.directory = self.home / job.name
        self.directory.mkdir(exist_ok=True)
        user_annotations = self._read_annotations()  # from now on without those of the first job
        for image in self.images:
            annotations = expected_annotations.get(image, [])
            if annotations != user_annotations.get(image, []):
                write_annotations(get_annotation_path(self.directory, Path(self.get_image_name(image))), annotations)
        self.save()

    def _read_settings(self, job_directory: Path) -> StudySettings:
        return read_settings(job_directory / SETTINGS_FILE, list(map(self.get_image_name, self.images)))

    def _read_annotations(self) -> dict[Path, list[Drawn]]:
        self._watched_file_statuses: dict[Path, tuple[int, int] | None] = {}
        unit = self.job.unit
        if unit is None:
            return {}
        options = DataOptions(cells=unit == "cell", pixels=unit == "pixel")
        search_result = find_annotations(self.image_directory, self.images, options, include_raster_files=True)
        for warning in search_result.warnings:
            logger.warning(warning)
        directories = {
            self.image_directory,
            *(get_main_file(path).parent for path in (*self.images, *search_result.files)),
        }
        self._watched_file_statuses = {path: read_file_status(path) for path in (*directories, *search_result.files)}
        return search_result.by_image

    def _reload_changed_annotations(self) -> None:
        """Reload annotation files that another program has changed, which the study's copy would otherwise shadow."""
        if any(read_file_status(path) != status for path, status in self._watched_file_statuses.items()):
            self.annotations.load_annotations(self._read_annotations(), self.job.unit == "cell")

    def _add_classes(self, names: Sequence[str], colours: dict[str, Any]) -> None:
        current_colours = self.settings.classes
        current_keys = set(map(get_name_key, current_colours))
        new_names = {get_name_key(name): name for name in sorted(set(names)) if get_name_key(name) not in current_keys}
        if not new_names:
            return
        class_names = [*current_colours, *new_names.values()]
        # A class without annotations may get a new colour, so that a positive class is brown whenever it is added.
        counts = self.count_annotations()
        fixed_colours = colours | {name: colour for name, colour in current_colours.items() if counts[name]}
        self.settings.classes = dict(zip(class_names, assign_class_colours(class_names, fixed_colours), strict=True))
        self.save()


def _parse_class_name(text: str) -> str:
    name = normalize_name(text)
    if not name or not is_class_annotation(Drawn(shapely.Point(), name)):
        raise HistozooError(f"Type a name for the class. It cannot be '{FULLY_ANNOTATED}', or end in an asterisk.")
    return name


def _prepare_study_directory(image_directory: Path) -> Path:
    """Return a writable study directory. If the default one is read-only, copy it to the user's data directory."""
    try:
        study_directory = find_study_directory(image_directory)
        write_text(study_directory / ".writable", "")
        (study_directory / ".writable").unlink()
    except OSError, HistozooError:
        previous_directory = find_study_directory(image_directory)
        study_directory = get_fallback_study_directory(image_directory)
        study_directory.mkdir(parents=True, exist_ok=True)
        if previous_directory != study_directory:
            # Copy file by file, since copies of read-only directories would be read-only too.
            for path in previous_directory.rglob("*"):
                if path.is_file():
                    with write_atomically(study_directory / path.relative_to(previous_directory)) as temporary_path:
                        shutil.copyfile(path, temporary_path)
    return study_directory


def _compute_median_area(annotations: Iterable[Drawn]) -> float:
    """Return the median area in px of the parts of the class annotations. That of a scribble is infinite."""
    parts = [part for annotation in filter(is_class_annotation, annotations) for part in annotation.split_parts()]
    areas = sorted(part.geometry.area or (np.inf if part.geometry.length else 0) for part in parts)
    return areas[len(areas) // 2] if areas else 0


def _guess_job(annotations_by_image: Mapping[Path, Sequence[Drawn]]) -> str:
    annotations = [annotation for annotations in annotations_by_image.values() for annotation in annotations]
    if CellJob().accepts_annotations(_compute_median_area(annotations)):
        return CellJob.name
    has_scribbles = any(annotation.geometry.length and not annotation.geometry.area for annotation in annotations)
    return PixelJob.name if has_scribbles else TileJob.name  # tiles cannot learn from scribbles


def _select_annotations(job: Job, annotations_by_image: Mapping[Path, Sequence[Drawn]]) -> dict[Path, list[Drawn]]:
    """Return the annotations of the classes that `job` accepts."""
    annotations_by_label = defaultdict[str | None, list[Drawn]](list)
    for annotations in annotations_by_image.values():
        for annotation in filter(is_class_annotation, annotations):
            annotations_by_label[annotation.label].append(annotation)
    labels = {
        label
        for label, annotations in annotations_by_label.items()
        if isinstance(job, ModelJob) and job.accepts_annotations(_compute_median_area(annotations))
    }

    def is_selected(annotation: Drawn) -> bool:
        if is_class_annotation(annotation):
            return annotation.label in labels
        return annotation.is_ignored or job.unit == "cell"  # the other reserved labels are about cells

    return {image: list(filter(is_selected, annotations)) for image, annotations in annotations_by_image.items()}


def _write_settings(job_directory: Path, settings: StudySettings) -> None:
    write_text(job_directory / SETTINGS_FILE, settings.model_dump_json(indent=2))


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
