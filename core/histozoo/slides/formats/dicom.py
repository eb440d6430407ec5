"""DICOM slides: a series of files in one directory, with one file for each level and others for the label."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from histozoo.slides.formats.openslide import open_with_openslide
from histozoo.slides.formats.validation import raise_unsupported_contents
from histozoo.slides.slide import Slide

if TYPE_CHECKING:
    from pydicom import Dataset

TAGS = ["SeriesInstanceUID", "TotalPixelMatrixColumns", "TotalPixelMatrixFocalPlanes", "OpticalPathSequence"]


def is_dicom(_: Path, header_bytes: bytes) -> bool:
    return header_bytes[128:132] == b"DICM"


def open_dicom(path: Path) -> Slide:
    header = _read_header(path)
    optical_paths = header.get("OpticalPathSequence", [])
    illumination_types = [
        str(code.get("CodeMeaning"))
        for optical_path in optical_paths
        for code in optical_path.get("IlluminationTypeCodeSequence", [])
    ]
    if any("fluorescence" in illumination.lower() for illumination in illumination_types):
        raise_unsupported_contents(path, "a fluorescence scan")
    z_count = header.get("TotalPixelMatrixFocalPlanes") or 1
    if z_count > 1:
        raise_unsupported_contents(path, f"a stack (depth: {z_count})")
    return open_with_openslide(path)


def find_secondary_files(paths: Iterable[Path]) -> set[Path]:
    """Return all of `paths` except each series' full-resolution file, which represents the slide."""
    files_by_series = defaultdict(list)
    for path in paths:
        header = _read_header(path)
        width = header.get("TotalPixelMatrixColumns") or 0
        files_by_series[path.parent, header.get("SeriesInstanceUID") or path].append((-width, path))
    return {path for files in files_by_series.values() for _, path in sorted(files)[1:]}


def _read_header(path: Path) -> Dataset:
    import pydicom

    try:
        with warnings.catch_warnings(action="ignore"):
            return pydicom.dcmread(path, stop_before_pixels=True, specific_tags=TAGS)
    except Exception:  # OpenSlide reports the error when the file is opened
        return pydicom.Dataset()
