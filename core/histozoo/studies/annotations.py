"""The annotations of a study's images, which are saved at every change, with undo and redo."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import shapely
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.reading import read_annotations
from histozoo.annotations.shapes import Drawn
from histozoo.annotations.study_paths import ANNOTATION_DIRECTORY, get_annotation_path
from histozoo.annotations.writing import write_annotations
from histozoo.cells.external import get_point_coordinates
from histozoo.datasets.corrections import hash_annotations
from histozoo.model.card import DEFAULT_CELL_CLASS
from histozoo.utils.names import get_name_key

type AnnotationsByImage = dict[Path, list[Drawn]]


class AnnotationRecord(NamedTuple):
    """One image's annotations. They are kept pickled, so that a study is quick to send to another process."""

    file_status: tuple[int, int] | None
    pickled_annotations: bytes
    digest: str
    label_counts: Counter[str | None]
    has_fully_annotated_region: bool


class StudyAnnotations:
    """An image uses its original annotations until they are edited. After that the study has a separate file for it."""

    def __init__(
        self,
        image_directory: Path,
        job_directory: Path,
        annotations_by_image: Mapping[Path, Sequence[Drawn]],
        is_cell_study: bool,
    ) -> None:
        self._image_directory = image_directory
        self._job_directory = job_directory
        self._redo_stack: list[bytes] = []
        self._undo_stack: list[bytes] = []
        self.load_annotations(annotations_by_image, is_cell_study)

    def load_annotations(self, annotations_by_image: Mapping[Path, Sequence[Drawn]], is_cell_study: bool) -> None:
        """Replace the cached annotations with `annotations_by_image`, which are those that `train` would read."""
        self._records = {
            image: self._build_record(image, annotations) for image, annotations in annotations_by_image.items()
        }
        # As in `train`, if no annotation in the study has a label, all cells form one class.
        self._unlabelled_images = {image for image, record in self._records.items() if record.label_counts}
        has_labels = any(label for record in self._records.values() for label in record.label_counts)
        if has_labels or not is_cell_study:
            self._unlabelled_images.clear()

    def list_orphaned_files(self, images: Sequence[Path]) -> list[Path]:
        """List the study's annotation files that belong to none of `images`."""
        return sorted(
            set((self._job_directory / ANNOTATION_DIRECTORY).rglob("*.geojson"))
            - set(map(self._get_annotation_path, images))
        )

    def get_annotations(self, image: Path) -> list[Drawn]:
        """Return the annotations of `image`, with multipoints split into single points."""
        annotations = pickle.loads(self._get_current_record(image).pickled_annotations)
        if image in self._unlabelled_images:
            return [
                replace(annotation, label=DEFAULT_CELL_CLASS) if is_class_annotation(annotation) else annotation
                for annotation in annotations
            ]
        return annotations

    def count_labels(self, image: Path) -> Counter[str | None]:
        counts = self._get_current_record(image).label_counts
        return Counter({DEFAULT_CELL_CLASS: counts.total()}) if image in self._unlabelled_images else counts

    def has_fully_annotated_region(self, image: Path) -> bool:
        return self._get_current_record(image).has_fully_annotated_region

    def get_digest(self, image: Path) -> str:
        return self._get_current_record(image).digest

    def apply_change(self, annotations_by_image: AnnotationsByImage) -> None:
        """Replace and save the annotations of the given images, as one undo step."""
        snapshot = pickle.dumps({image: self.get_annotations(image) for image in annotations_by_image})
        self._save_annotations(
            {image: self.get_annotations(image) for image in self._unlabelled_images} | annotations_by_image
        )
        self._undo_stack.append(snapshot)
        self._redo_stack.clear()

    def undo(self) -> list[Path]:
        """Undo the last change, and return the images that it affected."""
        return self._restore_snapshot(self._undo_stack, self._redo_stack)

    def redo(self) -> list[Path]:
        return self._restore_snapshot(self._redo_stack, self._undo_stack)

    def _restore_snapshot(self, source_stack: list[bytes], target_stack: list[bytes]) -> list[Path]:
        """Restore the last snapshot of `source_stack`, and push the state that it replaces onto `target_stack`."""
        if not source_stack:
            return []
        annotations_by_image = pickle.loads(source_stack[-1])
        snapshot = pickle.dumps({image: self.get_annotations(image) for image in annotations_by_image})
        self._save_annotations(annotations_by_image)
        source_stack.pop()
        target_stack.append(snapshot)
        return list(annotations_by_image)

    def _save_annotations(self, annotations_by_image: AnnotationsByImage) -> None:
        for image, annotations in annotations_by_image.items():
            write_annotations(self._get_annotation_path(image), _merge_points(annotations))
            self._records.pop(image, None)
            self._unlabelled_images.discard(image)

    def _get_current_record(self, image: Path) -> AnnotationRecord:
        """Return the record of `image`, and reload it if this or another program has changed its file."""
        if image not in self._records or self._records[image].file_status != self._read_annotation_file_status(image):
            path = self._get_annotation_path(image)
            annotations = read_annotations(path) if path.exists() else None
            self._records[image] = self._build_record(image, annotations or [])
        return self._records[image]

    def _build_record(self, image: Path, source_annotations: Sequence[Drawn]) -> AnnotationRecord:
        annotations = []
        for annotation in source_annotations:
            if annotation.is_tile or (annotation.is_detection and not annotation.label):
                continue
            points = list[BaseGeometry](map(shapely.Point, get_point_coordinates(annotation.geometry)))
            geometries = points or [part.geometry for part in annotation.split_parts()]
            annotations += [replace(annotation, geometry=geometry) for geometry in geometries]
        label_counts = Counter(annotation.label for annotation in annotations if is_class_annotation(annotation))
        has_fully_annotated_region = any(annotation.is_fully_annotated for annotation in annotations)
        digest = hash_annotations(source_annotations)
        return AnnotationRecord(
            self._read_annotation_file_status(image),
            pickle.dumps(annotations),
            digest,
            label_counts,
            has_fully_annotated_region,
        )

    def _get_annotation_path(self, image: Path) -> Path:
        return get_annotation_path(self._job_directory, image.relative_to(self._image_directory))

    def _read_annotation_file_status(self, image: Path) -> tuple[int, int] | None:
        return read_file_status(self._get_annotation_path(image))


def read_file_status(path: Path) -> tuple[int, int] | None:
    """Return the modification time in ns and the size in bytes of `path`, or None if it is inaccessible."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def is_class_annotation(annotation: Drawn) -> bool:
    """Return whether `annotation` is a cell or region, labelled or not, rather than one with a reserved label."""
    return not (annotation.is_fully_annotated or (annotation.label or "").endswith("*"))


def rename_label(annotations: Sequence[Drawn], old_label: str, new_label: str) -> list[Drawn]:
    old_key = get_name_key(old_label)
    return [
        replace(annotation, label=new_label) if get_name_key(annotation.label or "") == old_key else annotation
        for annotation in annotations
    ]


def _merge_points(annotations: Sequence[Drawn]) -> list[Drawn]:
    """Merge points with equal properties into multipoints, since QuPath is slow with one annotation per point."""
    points_by_properties = defaultdict[Drawn, list[shapely.Point]](list)
    for annotation in annotations:
        if isinstance(annotation.geometry, shapely.Point):
            points_by_properties[replace(annotation, geometry=shapely.Point())].append(annotation.geometry)
    multipoints = [
        replace(properties, geometry=shapely.MultiPoint(points)) for properties, points in points_by_properties.items()
    ]
    other_annotations = [annotation for annotation in annotations if not isinstance(annotation.geometry, shapely.Point)]
    return other_annotations + multipoints
