"""Detecting the layout of the training data, and assigning its groups."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from histozoo.datasets.dataset import Dataset, Sample
from histozoo.datasets.grouping import (
    PatientCandidates,
    apply_group_option,
    assign_groups,
    check_patient_leakage,
    infer_patients,
)
from histozoo.datasets.loaders.annotated_regions import AnnotationSet, find_annotations
from histozoo.datasets.loaders.class_directories import (
    check_class_names,
    check_is_not_split,
    find_slides,
    has_class_directories,
    read_class_directories,
)
from histozoo.datasets.loaders.label_table import read_label_table
from histozoo.options.shared import DataOptions
from histozoo.slides.discovery import scenes_in
from histozoo.slides.formats.registry import IMAGE_EXTENSIONS
from histozoo.slides.scenes import get_main_file
from histozoo.tables import table
from histozoo.tables.sidecars import exclude_sidecars
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.memory_paths import MemoryPath

PER_IMAGE_GROUPINGS = ("slide", "image")  # the groupings of annotated images

DataSource = Path | AnnotationSet


def read_dataset(
    data: DataSource, options: DataOptions, from_annotations: Callable[[AnnotationSet], Dataset], for_training: bool
) -> Dataset:
    """Read a table, a directory of annotated slides, or a directory of class directories.

    Unless `for_training`, `data` may be one image or have one class. Unlabelled images get their directory's name.
    """
    group = None if options.is_ungrouped else options.group
    sample_sheet = options.samples.with_patient_column(group) if options.samples else None
    is_group_column = False
    candidates = PatientCandidates()
    if isinstance(data, AnnotationSet):
        dataset = from_annotations(data)
    elif isinstance(data, MemoryPath) and isinstance(data.value, list):
        if for_training:
            raise HistozooError("Image arrays have no labels. Give a DataFrame with the columns image and label.")
        dataset = Dataset([Sample(image, data.name) for image in data.value])
    elif not for_training and _is_image_file(get_main_file(data)):
        dataset = Dataset([Sample(scene, data.resolve().parent.name) for scene in scenes_in(data)])
    elif data.is_dir():
        images = find_slides(data)
        images = exclude_sidecars(images, options.detections) if options.detections else images
        if for_training:
            check_is_not_split(data, images)
        # Images in class directories are labelled by those, whatever masks and overlays come with them.
        has_labels = has_class_directories(data, images) and not (options.fully_marked or options.pixels)
        include_raster_files = not has_labels and (for_training or not options.detections)
        annotation_set = find_annotations(data, images, options, include_raster_files)
        if annotation_set.by_image:
            dataset = from_annotations(annotation_set)
        elif images and not for_training and all(image.parent == data for image in images):
            dataset = Dataset([Sample(image, data.resolve().name) for image in images])
        elif for_training and annotation_set.unsupported_messages and not has_class_directories(data, images):
            raise HistozooError(
                f"{data} holds no annotations that can be read:{format_bullets(annotation_set.unsupported_messages, 1)}"
            )
        else:
            dataset = read_class_directories(data, images, find_patients=options.group is None and not sample_sheet)
            if for_training:
                check_class_names(data, dataset)
    elif data.suffix.lower() in table.EXTENSIONS:
        dataset, is_group_column, candidates = read_label_table(data, group, sample_sheet, options, from_annotations)
    else:
        cause = "is not a table" if data.exists() else "does not exist"
        raise HistozooError(
            f"{data} {cause}. Give a directory of class directories, a directory of annotated slides, or a table."
        )

    if options.is_ungrouped:
        return replace(dataset, samples=[replace(sample, group=None) for sample in dataset.samples], grouping=None)
    if sample_sheet and not is_group_column:
        assignments = sample_sheet.assign_images(sample.path for sample in dataset.samples)
        samples_with_mpp = [
            replace(sample, mpp=sample.mpp or assignments.mpps.get(sample.path)) for sample in dataset.samples
        ]
        return assign_groups(replace(dataset, samples=samples_with_mpp), assignments.patients, "the sample sheet")
    if group and not is_group_column:
        dataset, new_candidates = apply_group_option(dataset, group)
        candidates = candidates | new_candidates if group.lower() != "file" else {}
    elif dataset.grouping in (None, *PER_IMAGE_GROUPINGS):
        dataset, new_candidates = infer_patients(dataset)
        candidates |= new_candidates
    if for_training:
        check_patient_leakage(dataset, candidates)
    return dataset


def require_multiple_classes(dataset: Dataset, data: DataSource) -> Dataset:
    classes = sorted({label for sample in dataset.samples for label in sample.labels})
    if len(classes) < 2:
        subject = f"{data} holds" if isinstance(data, Path) else "The annotations hold"
        message = f"{subject} only one class, '{classes[0]}'. Training needs two or more."
        raise HistozooError("\n".join([message, *dataset.warnings]))
    return dataset


def _is_image_file(path: Path) -> bool:
    return path.exists() and path.name.lower().endswith(IMAGE_EXTENSIONS)
