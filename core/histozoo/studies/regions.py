"""The regions of interest that a study's setting `roi` names: a file, a directory of files, or results."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from histozoo.annotations.regions import MASK_EXTENSIONS, REGION_EXTENSIONS, read_roi
from histozoo.inference.region_results import is_results_directory
from histozoo.results.directories import read_all_summaries
from histozoo.slides.opening import read_slide_metadata
from histozoo.studies.signatures import get_file_digest, hash_values
from histozoo.tables.sidecars import SidecarIndex
from histozoo.utils.errors import HistozooError

MAX_INSPECTED_FILE_COUNT = 5  # the panel waits for the names, and a run finds any others


def hash_regions(roi: Path, images: Sequence[Path]) -> dict[Path, str]:
    """Return a hash of the regions of each of `images` that has some."""
    if is_results_directory(roi, images):
        keys = sorted(summary.run.model_dump_json() for summary in read_all_summaries(roi) if summary.run)
        return dict.fromkeys(images, hash_values(keys))
    return {image: get_file_digest(file) for image, file in find_region_files(roi, images).items()}


def list_region_names(roi: Path, images: Sequence[Path]) -> list[str]:
    if is_results_directory(roi, images):
        return [name for summary in read_all_summaries(roi) for name in summary.included_classes]
    files = list(find_region_files(roi, images).items())[:MAX_INSPECTED_FILE_COUNT]
    return [name for image, file in files for name in _read_region_names(file, image, get_file_digest(file))]


def find_region_files(roi: Path, images: Sequence[Path]) -> dict[Path, Path]:
    files = {}
    with suppress(HistozooError, OSError):  # a run reports missing files
        index = SidecarIndex("--roi", roi, REGION_EXTENSIONS, images, MASK_EXTENSIONS)
        for image in images:
            with suppress(HistozooError):
                files[image] = index.find_file(image)
    return files


@lru_cache(32)
def _read_region_names(file: Path, image: Path, digest: str) -> list[str]:
    """`digest` is only a cache key."""
    with suppress(HistozooError):
        return list(read_roi(file, image, read_slide_metadata(image).size).regions)
    return []
