"""Reading the annotations of all images of a dataset.

Masks are read together, since one mask alone does not show whether its values are classes or object IDs.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import shapely
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.annotation_file import AnnotationFile, FormatMismatchError, UnsupportedFormatError
from histozoo.annotations.formats.masks import has_class_values, remove_classes, trace_mask_parts
from histozoo.annotations.formats.registry import MASK, detect_format
from histozoo.annotations.reading import read_annotations, report_read_errors
from histozoo.annotations.shapes import Drawn
from histozoo.options.shared import DataOptions
from histozoo.utils.errors import HistozooError, UsageError

FOREGROUND_CLASS = "Foreground"
BACKGROUND_CLASS = "Background"

logger = logging.getLogger(__name__)


def read_annotation_files(
    files: Mapping[Path, Sequence[Path]], options: DataOptions, skipped: dict[Path, str] | None = None
) -> dict[Path, list[Drawn]]:
    """Return the annotations in each image's `files`, for the images that have any.

    Each file in an unsupported format is added to `skipped`, with the message that explains it.
    """
    annotations = dict[Path, list[Drawn]]()
    masks = dict[Path, tuple[AnnotationFile, list[Drawn]]]()
    for image, paths in files.items():
        annotations_by_file = []
        for path in paths:
            if detect_format(path) is not MASK:
                try:
                    annotations_by_file.append(read_annotations(path, image, options.mpp) or [])
                except UnsupportedFormatError as error:
                    if skipped is None:
                        raise
                    skipped[path] = str(error)
                continue
            with suppress(FormatMismatchError), report_read_errors(path):
                file = AnnotationFile(path, image)
                parts = trace_mask_parts(file)
                if image in masks:
                    raise HistozooError(f"{image} has two masks, {masks[image][0].path} and {path}. Keep one.")
                masks[image] = file, parts
        # Of two annotations on one cell the later counts, and that should be the one with a class.
        annotations_by_file.sort(key=lambda file_annotations: any(annotation.label for annotation in file_annotations))
        annotations[image] = [annotation for file_annotations in annotations_by_file for annotation in file_annotations]
    has_classes = has_class_values([parts for _, parts in masks.values()], options.cells)
    if options.mask_classes and masks:
        _check_mask_values(
            {_get_mask_value(part) for _, parts in masks.values() for part in parts}, options.mask_classes
        )
    for image, (file, parts) in masks.items():
        if options.mask_classes:
            annotations[image] += _name_mask_classes(file, parts, options.mask_classes)
        elif has_classes:
            annotations[image] += parts
        elif options.cells:
            annotations[image] += remove_classes(parts)
        else:
            annotations[image] += _label_binary_mask(file, parts)
    return {image: image_annotations for image, image_annotations in annotations.items() if image_annotations}


def _label_binary_mask(file: AnnotationFile, parts: list[Drawn]) -> list[Drawn]:
    """Label the `parts` of a mask as foreground, and the rest of its image as background."""
    return [
        *(replace(part, label=FOREGROUND_CLASS, colour=None) for part in parts),
        Drawn(_find_background(file, parts), BACKGROUND_CLASS),
    ]


def _find_background(file: AnnotationFile, parts: list[Drawn]) -> BaseGeometry:
    height, width = file.require_image_metadata().size
    return shapely.box(0, 0, width, height).difference(shapely.union_all([part.geometry for part in parts]))


def _get_mask_value(part: Drawn) -> str:
    return str(part.label).rpartition(" ")[2]


def _check_mask_values(values: set[str], class_names: Mapping[str, str]) -> None:
    unnamed_values = ", ".join(sorted(values - class_names.keys(), key=lambda value: (len(value), value))[:20])
    if values and values.isdisjoint(class_names):
        raise UsageError(f"--mask-classes names none of the values in the masks, which are {unnamed_values}.")
    if unnamed_values:
        logger.warning("--mask-classes does not name these mask values, so they are unlabelled: %s.", unnamed_values)


def _name_mask_classes(file: AnnotationFile, parts: list[Drawn], class_names: Mapping[str, str]) -> list[Drawn]:
    """Return the `parts` whose value is in `class_names`, and the rest of the image if that names 0 or black."""
    named_parts = [replace(part, label=class_names.get(_get_mask_value(part))) for part in parts]
    if background_class := class_names.get("0") or class_names.get("#000000"):
        named_parts.append(Drawn(_find_background(file, parts), background_class))
    return [part for part in named_parts if part.label and not part.geometry.is_empty]
