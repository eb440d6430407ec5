"""An annotation file, with the metadata of its image that a reader may need."""

import struct
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from shapely.errors import ShapelyError

from histozoo.slides.opening import read_slide_metadata
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import Size

MAX_FILE_BYTES = 2**30
BLANK_BYTES = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"  # whitespace and byte order marks, in UTF-8 and UTF-16
# What the readers' libraries raise for a truncated or corrupt file.
DECODE_ERRORS = (
    *(OSError, EOFError, zlib.error, zipfile.BadZipFile, struct.error, SyntaxError, ValueError, LookupError),
    *(TypeError, AttributeError, ArithmeticError, RuntimeError, ShapelyError),
)
SUPPORTED_FORMATS = (
    "QuPath's GeoJSON (also as .gz or .zip), Fiji's .roi, RoiSet.zip, TIFF overlay or Cell Counter XML, "
    "HALO's .annotations, ImageScope or ASAP XML, NDPA, LabelMe or COCO JSON, Pascal VOC XML, "
    "a CSV or TSV table with the columns X and Y, or a label image or class mask as PNG, TIFF or BMP"
)


class FormatMismatchError(Exception):
    """The file is intact, but not in the format that the reader parses."""


class UnsupportedFormatError(HistozooError):
    """The file is intact, but not in an annotation format that histozoo reads."""


class ImageMetadata(NamedTuple):
    path: Path
    size: Size
    mpp: float | None
    """The pixel size in the image file, in um/px."""


@dataclass(frozen=True)
class AnnotationFile:
    path: Path
    image: Path | None = None
    mpp: float | None = None
    """The image's um/px, if the user gave it."""
    is_streamed: bool = False
    """Whether the caller discards each annotation after use, so that an incremental reader needs no size limit."""

    @cached_property
    def image_metadata(self) -> ImageMetadata | None:
        """Read on demand, since most formats are in pixels and never open the image."""
        if self.image is None:
            return None
        with read_slide_metadata(self.image) as slide:
            try:
                return ImageMetadata(self.image, slide.size, slide.mpp)
            except HistozooError:  # the pixel size in the metadata is implausible
                return ImageMetadata(self.image, slide.size, None)

    def require_image_metadata(self) -> ImageMetadata:
        if self.image_metadata is None:
            raise HistozooError(
                f"The annotations in {self.path} cannot be positioned without their image. Put the file beside the "
                "image, under its name, or in Python give image=."
            )
        return self.image_metadata

    def describe_unknown_format(self) -> str:
        return f"{self.path} is not in an annotation format that histozoo reads. Give {SUPPORTED_FORMATS}."

    def describe_unsupported_encoding(self) -> str:
        return f"{self.path} is not encoded as UTF-8. Save it as UTF-8."

    def check_size(self, size_bytes: int) -> None:
        if size_bytes > MAX_FILE_BYTES:
            raise HistozooError(
                f"{self.path} is over the limit of 1 GB for annotations. Export them without detections."
            )
