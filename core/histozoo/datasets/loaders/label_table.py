"""A table of images, or of patients, and their labels or annotation files."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import shapely

from histozoo.annotations.formats.registry import MASK, detect_format
from histozoo.annotations.reading import read_annotations
from histozoo.annotations.shapes import Drawn
from histozoo.datasets.dataset import Dataset, Sample
from histozoo.datasets.grouping import PatientCandidates, find_directory_candidates, is_patient_column
from histozoo.datasets.loaders.annotated_regions import AnnotationSet
from histozoo.datasets.loaders.annotation_reading import read_annotation_files
from histozoo.datasets.loaders.class_directories import find_slides
from histozoo.options.shared import DataOptions
from histozoo.slides.channel_sets.detection import find_channel_sets
from histozoo.slides.opening import read_slide_metadata
from histozoo.slides.scenes import get_main_file
from histozoo.tables.image_index import ImageIndex
from histozoo.tables.sample_sheet import SampleSheet, unify_spelling
from histozoo.tables.table import MISSING_IDENTIFIERS, MISSING_VALUES, Table, read_table
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.names import get_name_key

TRUE_VALUES = ("true", "yes", "1")
FALSE_VALUES = ("false", "no", "0", "")


def read_label_table(
    path: Path,
    group: str | None,
    sample_sheet: SampleSheet | None,
    options: DataOptions,
    from_annotations: Callable[[AnnotationSet], Dataset],
) -> tuple[Dataset, bool, PatientCandidates]:
    """Return the dataset, whether `group` names a column of the table, and the unused columns that look like patients.

    Images are searched for below the table's directory.
    """
    image_column_name = options.image_column
    label_column_name = options.label_column
    column_sets = [
        {"image": image_column_name, "label": label_column_name},
        {"patient": group, "label": label_column_name},
    ]
    if not label_column_name:
        column_sets.append({"image": image_column_name, "annotations": None})
    table = read_table(path, column_sets)
    label_column = table.find_column("label", label_column_name)
    image_column = table.find_column("image", image_column_name)
    group_column = table.find_column("patient", group) if group else None
    patient_column = group_column if group else table.find_column("patient")
    patients = {} if patient_column is None else unify_spelling(table.get_required_values(patient_column))
    mpps = table.parse_mpps()

    if image_column is not None:
        names = table.get_required_values(image_column)
        image_paths = {line: table.directory / name for line, name in names.items()}
        images = {line: [image] for line, image in image_paths.items() if get_main_file(image).is_file()}
        # As in a directory, one file represents all the channels of its image.
        directories = {paths[0].parent for paths in images.values()}
        channel_sets = find_channel_sets(file for directory in directories for file in directory.glob("[!.]*"))
        images = {line: [channel_sets.get(paths[0], paths[0])] for line, paths in images.items()}
        images |= {line: [table.array_images[name]] for line, name in names.items() if name in table.array_images}
        if len(images) < len(names):
            index = ImageIndex(find_slides(table.directory, names.values()))
            images = {line: images.get(line) or index.find(name) for line, name in names.items()}
        error_messages = []
        for line, matches in images.items():
            if len(matches) != 1:
                cause = f"matches {matches[0]} and {matches[1]}" if matches else "was not found"
                error_messages.append(f"line {line}: '{table.rows[line][image_column]}' {cause}")
        if error_messages:
            raise HistozooError(
                f"{path} must name one image below {table.directory} in each row:{format_bullets(error_messages)}"
            )
    elif sample_sheet is None:
        raise HistozooError(f"{path} labels patients and names no images. Give each slide's patient with --samples.")
    else:
        images_by_patient = defaultdict(list)
        for image, patient in sample_sheet.assign_images(find_slides(table.directory)).patients.items():
            images_by_patient[get_name_key(patient)].append(image)
        images = {line: images_by_patient[get_name_key(patient)] for line, patient in patients.items()}
        if missing_patients := [patients[line] for line, paths in images.items() if not paths]:
            raise HistozooError(
                f"{sample_sheet.path} names no slide below {table.directory} for these patients:"
                f"{format_bullets(missing_patients)}"
            )

    grouping = None if patient_column is None else f"the column '{table.header[patient_column].casefold()}'"
    patient_like_columns = [index for index, column_name in enumerate(table.header) if is_patient_column(column_name)]
    # A column of cases does not identify the patients: one patient may have several cases.
    has_patient_ids = patient_column in patient_like_columns and "case" not in table.header[patient_column].casefold()
    candidates: PatientCandidates = {
        f"the column '{table.header[index]}' of {path}": {
            image: table.rows[line][index]
            for line, paths in images.items()
            for image in paths
            if table.rows[line][index].casefold() not in MISSING_IDENTIFIERS
        }
        for index in patient_like_columns
        if not has_patient_ids and index not in (patient_column, label_column, image_column)
    }
    if patient_column is not None and not has_patient_ids:
        candidates |= find_directory_candidates([image for paths in images.values() for image in paths])
    if label_column is None:
        dataset = from_annotations(_read_listed_annotations(table, images, options))
        line_by_image = {paths[0]: line for line, paths in images.items()}
        dataset_samples = [
            replace(
                sample,
                group=patients.get(line_by_image[sample.path], sample.group),
                mpp=mpps.get(line_by_image[sample.path]),
            )
            for sample in dataset.samples
        ]
        return (
            replace(dataset, samples=dataset_samples, grouping=grouping or dataset.grouping),
            group_column is not None,
            candidates,
        )
    # Neither the order of the rows nor a duplicate row may change the model.
    labels = unify_spelling(table.get_required_values(label_column, MISSING_VALUES))
    rows = {(image, labels[line], patients.get(line), mpps.get(line)) for line in images for image in images[line]}
    dataset_samples = [
        Sample(image, label, group=patient, mpp=mpp) for image, label, patient, mpp in sorted(rows, key=str)
    ]
    return Dataset(dataset_samples, grouping), group_column is not None, candidates


def _read_listed_annotations(table: Table, images: dict[int, list[Path]], options: DataOptions) -> AnnotationSet:
    column = table.find_column("annotations")
    by_image = defaultdict[Path, list[Drawn]](list)
    assert column is not None
    line_by_pair = {
        (images[line][0], table.directory / name): line for line, name in table.get_required_values(column).items()
    }
    no_crop_column = table.find_column("frame", "no_crop")

    def is_uncropped(line: int) -> bool:
        value = "" if no_crop_column is None else table.rows[line][no_crop_column]
        if value.casefold() not in (*TRUE_VALUES, *FALSE_VALUES):
            raise HistozooError(f"{table.path}, line {line}: under no_crop, write true or false, and not '{value}'.")
        return value.casefold() in TRUE_VALUES

    masks = defaultdict[Path, list[Path]](list)
    mpps = table.parse_mpps()
    for (image, file), line in sorted(line_by_pair.items()):
        if file.is_file() and detect_format(file) is MASK:
            masks[image].append(file)
            continue
        annotations = read_annotations(file, image, options.mpp or mpps.get(line)) if file.is_file() else None
        if annotations is None:
            raise HistozooError(f"{table.path}, line {line}: {file} does not exist, or holds no annotations.")
        by_image[image] += _subtract_origin(annotations, image) if is_uncropped(line) else annotations
    mask_annotations = read_annotation_files(masks, options)
    for image in masks:
        by_image[image] += mask_annotations.get(image, [])
    return AnnotationSet.from_mapping(by_image)


def _subtract_origin(annotations: list[Drawn], image: Path) -> list[Drawn]:
    """Convert `annotations` to image coordinates. With --no-crop, QuPath's origin is that of the scanner's canvas."""
    with read_slide_metadata(image) as slide:
        return [
            replace(annotation, geometry=shapely.transform(annotation.geometry, lambda xy: xy - slide.origin))
            for annotation in annotations
        ]
