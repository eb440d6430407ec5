"""The annotation formats. To add one, write a module in this package and list it here. Readers return pixels."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from histozoo.annotations.annotation_file import (
    DECODE_ERRORS,
    AnnotationFile,
    FormatMismatchError,
    UnsupportedFormatError,
)
from histozoo.annotations.formats import archives, imagej, json_files, masks, ndpa, points, xml
from histozoo.annotations.shapes import Drawn
from histozoo.utils.errors import HistozooError


@dataclass(frozen=True)
class AnnotationFormat:
    extensions: tuple[str, ...]
    read: Callable[[AnnotationFile], Iterable[Drawn]]
    """Raises `FormatMismatchError` for a file in another format."""
    is_match: Callable[[Path], bool] = lambda _: True
    """A quick check of the content, for an extension that other formats use too."""
    read_image_keys: Callable[[Path], set[str]] = lambda _: set()
    """Returns the keys of the images that the file's content names."""
    needs_image: bool = False
    """Whether its coordinates may be in another unit or scale than the image's pixels."""


def _make_unsupported_format(extension: str, explanation: str) -> AnnotationFormat:
    """Describe a format of serialised objects, which is never opened, since loading it could run code."""

    def refuse_file(file: AnnotationFile) -> NoReturn:
        raise UnsupportedFormatError(f"{file.path} {explanation}")

    return AnnotationFormat((extension,), refuse_file)


JSON = AnnotationFormat(
    (".geojson.gz", ".json.gz", ".geojson.zip", ".json.zip", ".geojson", ".json"),
    json_files.read_json,
    read_image_keys=json_files.read_image_keys,
    needs_image=True,
)
UNSUPPORTED_FORMATS = (
    _make_unsupported_format(
        ".qpdata",
        "is QuPath's own data file, which only QuPath reads. Open the image in QuPath, choose "
        "File > Export objects as GeoJSON, and use that file.",
    ),
    _make_unsupported_format(
        "_seg.npy",
        "is Cellpose's pickled session, which is unsafe to load. In Cellpose, save the masks as PNG or TIFF "
        "(File > Save masks as PNG/tif, or --save_png), and use those files.",
    ),
)
UNSUPPORTED_EXTENSIONS = tuple(extension for file_format in UNSUPPORTED_FORMATS for extension in file_format.extensions)
TABLE = AnnotationFormat(
    (".csv", ".tsv", ".txt"), points.read_points, points.is_point_table, points.read_image_keys, needs_image=True
)
VECTOR_FORMATS = (
    JSON,
    AnnotationFormat((".xml", ".annotations"), xml.read_xml, read_image_keys=xml.read_image_keys, needs_image=True),
    AnnotationFormat((".ndpa",), ndpa.read_ndpa, needs_image=True),
    AnnotationFormat((".roi",), imagej.read_roi),
    AnnotationFormat((".zip",), imagej.read_roi_set, imagej.is_roi_set),
    replace(JSON, extensions=(".zip",), is_match=archives.is_zipped_json),
    TABLE,
    *UNSUPPORTED_FORMATS,
)
OVERLAY = AnnotationFormat((".tif", ".tiff"), imagej.read_overlay, imagej.has_overlay)
MASK = AnnotationFormat((".png", ".tif", ".tiff", ".bmp"), masks.read_mask, needs_image=True)
# The first format that matches a file reads it: a TIFF with no overlay is a mask.
FORMATS = (*VECTOR_FORMATS, OVERLAY, MASK)
EXTENSIONS = tuple(dict.fromkeys(extension for file_format in VECTOR_FORMATS for extension in file_format.extensions))
"""The extensions of the formats that are not images."""


def detect_format(path: Path) -> AnnotationFormat | None:
    name = path.name.lower()
    candidates = (file_format for file_format in FORMATS if name.endswith(file_format.extensions))
    return next((file_format for file_format in candidates if file_format.is_match(path)), None)


def read_image_keys(path: Path) -> set[str]:
    """Return the keys of the images that the content of `path` names. `read_annotations` reports an unreadable file."""
    file_format = detect_format(path)
    errors = () if file_format is TABLE else (FormatMismatchError, HistozooError, *DECODE_ERRORS)
    with suppress(*errors):
        return file_format.read_image_keys(path) if file_format else set()
    return set()
