"""The paths of an image directory's study, and of each image's annotation file in it."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from histozoo.slides.discovery import STUDY_DIRECTORY_NAME

ANNOTATION_DIRECTORY = "marks"


def find_study_directory(image_directory: Path) -> Path:
    """Return the study directory inside `image_directory`, unless a fallback directory exists for it."""
    fallback_directory = get_fallback_study_directory(image_directory)
    return fallback_directory if fallback_directory.exists() else image_directory / STUDY_DIRECTORY_NAME


def get_fallback_study_directory(image_directory: Path) -> Path:
    """Return the study directory for a read-only `image_directory`."""
    resolved_path = image_directory.resolve()
    digest = hashlib.sha256(os.fsencode(resolved_path)).hexdigest()[:8]
    return get_user_study_root() / f"{resolved_path.name}-{digest}"


def get_user_study_root() -> Path:
    return platformdirs.user_data_path("histozoo") / "studies"


def find_job_directory(study_directory: Path, job_name: str) -> Path:
    """Return the directory of a job's files. The study's first job has no subdirectory."""
    return study_directory / job_name if (study_directory / job_name).is_dir() else study_directory


def get_annotation_path(job_directory: Path, relative_image_path: Path) -> Path:
    """Return the annotation file of an image, whose path is relative to the image directory."""
    return job_directory / ANNOTATION_DIRECTORY / f"{relative_image_path}.geojson"


def find_study_annotations(root: Path, images: Sequence[Path], job_name: str) -> dict[Path, Path]:
    """Return the annotation file of each image that has one in a study of `root`, or else of a directory below it."""
    ancestors = {image: [root / parent for parent in reversed(image.relative_to(root).parents)] for image in images}
    studies = {directory: find_study_directory(directory) for directory in set().union(*ancestors.values())}
    studies = {directory: find_job_directory(study, job_name) for directory, study in studies.items() if study.exists()}
    annotation_files = {}
    for image, directories in ancestors.items():
        candidates = (
            get_annotation_path(studies[directory], image.relative_to(directory))
            for directory in directories
            if directory in studies
        )
        if file := next(filter(Path.exists, candidates), None):
            annotation_files[image] = file
    return annotation_files
