"""Images with cell annotations beside them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import shapely
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.shapes import Drawn, format_counter_class
from histozoo.cells.external import get_point_coordinates
from histozoo.datasets.dataset import Dataset, Sample
from histozoo.datasets.loaders.annotated_regions import AnnotationSet
from histozoo.model.card import DEFAULT_CELL_CLASS
from histozoo.slides.opening import MAX_IMAGE_SIZE_PX
from histozoo.utils.errors import HistozooError, format_bullets

LEGACY_OOD_CLASS = "Unlike any class"  # the class of out-of-distribution cells in results of format 1


def build_cell_dataset(annotation_set: AnnotationSet, is_fully_annotated: bool) -> Dataset:
    """Build a dataset of annotated cells, in which each image is a separate group."""
    samples = [
        build_cell_sample(path, annotation_set.get_group(path), annotations, is_fully_annotated)
        for path, annotations in annotation_set.by_image.items()
    ]
    warnings = list(annotation_set.warnings)
    if not any(sample.cell_annotations for sample in samples):
        raise HistozooError(f"{annotation_set.title} hold no annotated cell. Annotate cells with points or outlines.")
    if not any(sample.labels for sample in samples):
        samples = [
            replace(
                sample, cell_annotations=[replace(cell, label=DEFAULT_CELL_CLASS) for cell in sample.cell_annotations]
            )
            for sample in samples
        ]
    elif any(
        format_counter_class(1) in sample.labels or format_counter_class(2) in sample.labels for sample in samples
    ):
        samples = [
            replace(sample, cell_annotations=list(map(_assign_first_counter, sample.cell_annotations)))
            for sample in samples
        ]
    if unclassified_count := sum(not cell.label for sample in samples for cell in sample.cell_annotations):
        warnings.append(f"{unclassified_count:,} annotations have no class and are not trained on.")
    labelled_samples = [sample for sample in samples if sample.labels]
    if unlabelled_images := sorted(set(annotation_set.images) - {sample.path for sample in labelled_samples}):
        image_names = [path.name for path in unlabelled_images]
        warnings.append(f"Images with no classified cell are left out:{format_bullets(image_names, 5)}")
    return Dataset(labelled_samples, "image", warnings, annotation_set.colours)


def _assign_first_counter(cell: Drawn) -> Drawn:
    """Label an unclassified point as counter 0. Fiji stores no counters for an image on which only that was used."""
    return cell if cell.label or cell.geometry.area else replace(cell, label=format_counter_class(0))


def build_cell_sample(path: Path, group: str, annotations: Sequence[Drawn], is_fully_annotated: bool) -> Sample:
    cells: list[Drawn] = []
    fully_annotated_areas: list[BaseGeometry] = []
    if is_fully_annotated:
        fully_annotated_areas.append(shapely.box(0, 0, MAX_IMAGE_SIZE_PX, MAX_IMAGE_SIZE_PX))
    for annotation in (annotation for annotation in annotations if not annotation.is_tile):
        if annotation.is_fully_annotated:
            fully_annotated_areas.append(annotation.geometry)
        # A detection counts as an annotation only if it has a class.
        elif not ((annotation.label or "").endswith("*") or (annotation.is_detection and not annotation.label)):
            polygons = [part.geometry for part in annotation.split_parts() if part.geometry.area]
            shapes = polygons or map(shapely.Point, get_point_coordinates(annotation.geometry))
            cells += [
                Drawn(shape, None if annotation.label == LEGACY_OOD_CLASS else annotation.label) for shape in shapes
            ]
    ignored_area = shapely.union_all([annotation.geometry for annotation in annotations if annotation.is_ignored])
    region = shapely.union_all(fully_annotated_areas).difference(ignored_area)
    return Sample(path, group=group, cell_annotations=cells, fully_annotated_region=region if region.area else None)
