"""Slides with annotation files beside them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

from histozoo.annotations.annotation_file import UnsupportedFormatError
from histozoo.annotations.formats.json_files import distinguishes_images
from histozoo.annotations.formats.registry import EXTENSIONS, JSON, MASK, OVERLAY, UNSUPPORTED_FORMATS, detect_format
from histozoo.annotations.matching import AnnotationIndex
from histozoo.annotations.reading import read_annotations
from histozoo.annotations.shapes import Drawn, compute_class_regions, make_valid
from histozoo.annotations.study_paths import find_study_annotations
from histozoo.annotations.writing import is_generated
from histozoo.datasets.dataset import Dataset, Sample
from histozoo.datasets.loaders.annotation_reading import read_annotation_files
from histozoo.options.shared import DataOptions
from histozoo.slides.discovery import find_files_below, list_aliases, make_slide_key
from histozoo.slides.scenes import get_main_file
from histozoo.utils.colours import Colour
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.names import canonicalize_names


@dataclass(frozen=True)
class AnnotationSet:
    by_image: dict[Path, list[Drawn]]
    """The annotations of each image that has any, with one spelling of each class."""
    images: list[Path]
    root: Path | None
    """The directory that was searched."""
    warnings: list[str]
    files: Sequence[Path] = ()
    """The files that were read, apart from the images and a study's annotation files."""
    unsupported_messages: Sequence[str] = ()
    """A message for each file in an unsupported format whose image has no other annotations."""

    @classmethod
    def from_mapping(cls, by_image: Mapping[Path, Sequence[Drawn]]) -> Self:
        canonical_names = canonicalize_names(
            annotation.label for annotations in by_image.values() for annotation in annotations if annotation.label
        )
        normalized = {
            path: [
                replace(
                    annotation,
                    geometry=make_valid(annotation.geometry),
                    label=canonical_names.get(annotation.label or ""),
                )
                for annotation in by_image[path]
            ]
            for path in sorted(by_image)
        }
        return cls(normalized, list(normalized), None, [])

    @property
    def title(self) -> str:
        return f"The annotations in {self.root}" if self.root else "The annotations"

    @property
    def colours(self) -> dict[str, Colour]:
        """The most frequent colour of each class."""
        colour_counts = Counter(
            (annotation.label, annotation.colour)
            for annotations in self.by_image.values()
            for annotation in annotations
        )
        return {label: colour for (label, colour), _ in reversed(colour_counts.most_common()) if label and colour}

    def get_group(self, image: Path) -> str:
        image = get_main_file(image)  # the scenes of a file are seldom from different animals
        return str(image.relative_to(self.root) if self.root else image)


def find_annotations(root: Path, images: list[Path], options: DataOptions, include_raster_files: bool) -> AnnotationSet:
    """Read the annotations of `images`. `include_raster_files` adds overlays, and masks if there is nothing else."""
    index = AnnotationIndex(images, root)
    matches = {file: index.find_images(file) for file in list_annotation_files(root)}
    images_by_file = {file: slides for file, slides in matches.items() if slides}
    unmatched_files = [file for file in matches if file not in images_by_file]
    files = defaultdict[Path, list[Path]](list)
    for file, slides in images_by_file.items():
        for slide in _validate_matches(file, slides):
            files[slide].append(file)
    detections_path = options.detections.resolve() if options.detections else None
    if detections_path and not root.resolve().is_relative_to(detections_path):
        # Files of detections count as annotations only for a slide that has no other file.
        for slide, slide_files in files.items():
            manual_files = [file for file in slide_files if not file.resolve().is_relative_to(detections_path)]
            files[slide] = manual_files or slide_files
    skipped = dict[Path, str]()
    by_image = read_annotation_files(files, options, skipped)
    if not by_image:  # such as a QuPath project, whose files are all called data.qpdata
        read_annotation_files(
            {root: [file for file in unmatched_files if detect_format(file) in UNSUPPORTED_FORMATS]}, options, skipped
        )
    if include_raster_files and not by_image:
        files.clear()
        for file in _list_mask_files(root, images):
            if slides := index.match_name(file):
                files[_validate_matches(file, slides)[0]].append(file)
        by_image = read_annotation_files(files, options)
    if include_raster_files:
        overlays = read_annotation_files(
            _find_overlay_files([image for image in images if image not in by_image]), options
        )
        # A selection that was left on an image has no class, and so is of no use to a tissue model.
        for image, annotations in overlays.items():
            if options.cells or any(annotation.label for annotation in annotations):
                by_image[image] = annotations
    unmatched_names = [file.name for file in unmatched_files if detect_format(file) not in UNSUPPORTED_FORMATS]
    warnings = []
    if unmatched_names:
        warnings.append(f"These files match no slide's name and are not used:{format_bullets(unmatched_names, 5)}")
    # A study's file began as a copy of the image's other annotations, and replaces them, so that deletions persist.
    job_name = "cells" if options.cells else "pixels" if options.pixels else "tiles"
    study_files = find_study_annotations(root, images, job_name)
    by_image |= {image: read_annotations(file) or [] for image, file in study_files.items()}
    files = defaultdict(
        list, {image: [file for file in paths if file not in skipped] for image, paths in files.items()}
    )
    for image, file in study_files.items():
        if newer_names := [path.name for path in files.get(image, []) if path.stat().st_mtime > file.stat().st_mtime]:
            warnings.append(f"{newer_names[0]} has changed, but {file} is used instead. Edit that one, or delete it.")
    nonempty = {image: annotations for image, annotations in by_image.items() if annotations}
    read_files = [file for paths in files.values() for file in paths]
    unsupported_messages = [
        message
        for file, message in skipped.items()
        if not any(image in by_image for image in images_by_file.get(file, by_image))
    ]
    if unsupported_messages:
        warnings.append(f"These files are not used:{format_bullets(unsupported_messages, 1)}")
    annotation_set = AnnotationSet.from_mapping(nonempty)
    return replace(
        annotation_set,
        images=images,
        root=root,
        warnings=warnings,
        files=read_files,
        unsupported_messages=unsupported_messages,
    )


def list_annotation_files(root: Path) -> list[Path]:
    """List the annotation files below `root`, except those that histozoo wrote as results."""
    return [
        file
        for file in find_files_below(root, EXTENSIONS)
        if detect_format(file) and not is_generated(file) and not _is_in_result_directory(file)
    ]


def _is_in_result_directory(file: Path) -> bool:
    return all(file.with_name(name).exists() for name in ("summary.json", "overview.png"))


def _list_mask_files(root: Path, images: Sequence[Path]) -> list[Path]:
    image_files = {alias for image in images for alias in list_aliases(image)}
    return [file for file in find_files_below(root, MASK.extensions) if file not in image_files]


def _find_overlay_files(images: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return the files of each image that have an overlay from Fiji."""
    files = {image: [file for file in list_aliases(image) if detect_format(file) is OVERLAY] for image in images}
    return {image: overlay_files for image, overlay_files in files.items() if overlay_files}


def _validate_matches(file: Path, slides: list[Path]) -> list[Path]:
    """Return `slides`, unless `file` is ambiguous between two of the same name. COCO separates them by directory."""
    slides_by_key = defaultdict[str, list[Path]](list)
    for slide in slides:
        slides_by_key[make_slide_key(slide)].append(slide)
    for first, second in (pair for same_name_slides in slides_by_key.values() for pair in pairwise(same_name_slides)):
        if _is_ambiguous(file, first, second):
            raise HistozooError(f"{file} could belong to {first} or {second}. Give them different names.")
    return slides


def _is_ambiguous(file: Path, first: Path, second: Path) -> bool:
    file_format = detect_format(file)
    if file_format is MASK:
        return True
    with suppress(UnsupportedFormatError):
        if not read_annotations(file, first) and not read_annotations(file, second):
            return False
        return not (file_format is JSON and distinguishes_images(file, first, second))
    return False


def build_region_dataset(annotation_set: AnnotationSet) -> Dataset:
    """Build a dataset of annotated regions, in which each slide is a separate group."""
    class_regions = {path: compute_class_regions(annotations) for path, annotations in annotation_set.by_image.items()}
    excluded_counts = sum((regions.excluded_counts for regions in class_regions.values()), Counter[str]())
    excluded_text = ", ".join(f"{count} {reason}" for reason, count in excluded_counts.items())
    samples = [
        Sample(path, regions=regions.by_class, group=annotation_set.get_group(path))
        for path, regions in class_regions.items()
        if regions.by_class
    ]
    if not samples:
        raise HistozooError(
            f"{annotation_set.title} hold no classified region, but: {excluded_text or 'nothing'}. Give regions a "
            "class, or use --pixels for scribbles, or --cells for annotated cells."
        )
    advice = " To train on lines, use --pixels." if excluded_counts["points or lines"] else ""
    warnings = [f"Annotation objects that are not used: {excluded_text}.{advice}"] if excluded_text else []
    if empty_names := [
        image.name for image in annotation_set.images if image not in class_regions or not class_regions[image].by_class
    ]:
        warnings.append(f"Slides with no classified region are left out:{format_bullets(empty_names, 5)}")
    return Dataset(samples, "slide", warnings + annotation_set.warnings, annotation_set.colours)
