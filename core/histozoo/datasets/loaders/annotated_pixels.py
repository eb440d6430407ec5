"""Labels for a pixel classifier: scribbles, regions, and directories of class masks."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from histozoo.annotations.formats.masks import MAX_CLASS_COUNT, read_mask_values
from histozoo.annotations.formats.registry import MASK
from histozoo.annotations.matching import AnnotationIndex
from histozoo.annotations.reading import report_read_errors
from histozoo.annotations.shapes import Drawn
from histozoo.datasets.dataset import Dataset
from histozoo.datasets.loaders.annotated_regions import AnnotationSet, build_region_dataset, list_annotation_files
from histozoo.datasets.loaders.annotation_reading import read_annotation_files
from histozoo.datasets.loaders.class_directories import check_is_not_split, find_slides
from histozoo.datasets.loaders.dispatch import DataSource, read_dataset
from histozoo.options.shared import DataOptions
from histozoo.slides.discovery import find_files_below, is_hidden
from histozoo.utils.errors import HistozooError, UsageError, format_bullets
from histozoo.utils.memory_paths import MemoryPath

SCRIBBLE_RADIUS_PX = 2
IMAGE_DIRECTORY_NAMES = ("images", "image", "imgs", "img")
MAX_PROBED_MASK_COUNT = 3


def read_pixel_dataset(data: DataSource, options: DataOptions) -> Dataset:
    if isinstance(data, Path) and not isinstance(data, MemoryPath) and data.is_dir():
        data = _read_mask_directory(data, options) or data
    elif options.mask_directory:
        raise UsageError("--mask-directory needs a directory of images as the data.")
    return read_dataset(data, options, build_scribble_dataset, for_training=True)


def build_scribble_dataset(annotation_set: AnnotationSet) -> Dataset:
    """Build a dataset of regions, in which each point and line is a region of the radius `SCRIBBLE_RADIUS_PX`."""
    by_image = {image: list(map(_buffer_scribble, shapes)) for image, shapes in annotation_set.by_image.items()}
    return build_region_dataset(replace(annotation_set, by_image=by_image))


def _buffer_scribble(annotation: Drawn) -> Drawn:
    if annotation.geometry.area:
        return annotation
    return replace(annotation, geometry=annotation.geometry.buffer(SCRIBBLE_RADIUS_PX, quad_segs=2))


def _read_mask_directory(root: Path, options: DataOptions) -> AnnotationSet | None:
    """Read the masks in `options.mask_directory`, or else in the one directory of class masks beside `root/images`."""
    directories = sorted(path for path in root.iterdir() if path.is_dir() and not is_hidden(path.name))
    image_directory = next((path for path in directories if path.name.lower() in IMAGE_DIRECTORY_NAMES), None)
    if options.mask_directory:
        candidates = [root / options.mask_directory, Path(options.mask_directory)]
        candidates = [path for path in candidates if path.is_dir()][:1]
        if not candidates:
            raise UsageError(f"--mask-directory {options.mask_directory} is not a directory. Check the path.")
    elif image_directory and not list_annotation_files(root):
        candidates = [path for path in directories if path != image_directory and _has_class_masks(path)]
        if len(candidates) > 1:
            raise UsageError(
                f"{root} has masks in {' and '.join(path.name for path in candidates)}. Choose one directory with "
                "--mask-directory."
            )
    else:
        candidates = []
    if not candidates:
        return None
    (mask_directory,) = candidates
    mask_files = find_files_below(mask_directory, MASK.extensions)
    resolved_masks = {file.resolve() for file in mask_files}
    images = [image for image in find_slides(image_directory or root) if image.resolve() not in resolved_masks]
    check_is_not_split(root, images)
    index = AnnotationIndex(images)
    files = defaultdict[Path, list[Path]](list)
    unmatched_names = []
    for file in mask_files:
        matches = index.match_name(file)
        if len(matches) > 1:
            matches = [image for image in matches if image.parent.name == file.parent.name] or matches
        if len(matches) > 1:
            raise HistozooError(f"{file} could belong to {matches[0]} or {matches[1]}. Give them different names.")
        if matches:
            files[matches[0]].append(file)
        else:
            unmatched_names.append(file.name)
    if not files:
        raise HistozooError(f"No mask in {mask_directory} has the name of an image in {root}. Rename the masks.")
    warnings = [f"These masks match no image's name and are not used:{format_bullets(unmatched_names, 5)}"]
    annotation_set = AnnotationSet.from_mapping(read_annotation_files(files, options))
    return replace(annotation_set, images=images, root=root, warnings=warnings if unmatched_names else [])


def _has_class_masks(directory: Path) -> bool:
    """Return whether the first files in `directory` have few values, unlike photographs and instance label images."""
    files = find_files_below(directory, MASK.extensions)[:MAX_PROBED_MASK_COUNT]
    try:
        for file in files:
            with report_read_errors(file):
                if len(np.unique(read_mask_values(file)[0])) > MAX_CLASS_COUNT + 1:
                    return False
    except HistozooError:
        return False
    return bool(files)
