"""Reading an annotation file of any format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from histozoo.annotations.annotation_file import (
    BLANK_BYTES,
    DECODE_ERRORS,
    AnnotationFile,
    FormatMismatchError,
    UnsupportedFormatError,
)
from histozoo.annotations.formats.qupath import MAX_DEPTH
from histozoo.annotations.formats.registry import FORMATS, JSON, MASK, detect_format
from histozoo.annotations.matching import find_sibling_image
from histozoo.annotations.shapes import Drawn
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import StrPath
from histozoo.utils.limits import check_mpp
from histozoo.utils.memory_paths import MemoryPath, to_path


def read_annotations(path: Path, image: Path | None = None, mpp: float | None = None) -> list[Drawn] | None:
    """Return the annotations in `path`, or None if it is blank. An unknown format raises `UnsupportedFormatError`."""
    if isinstance(path, MemoryPath):
        return list(path.value)
    annotations = list(_iter_annotations(AnnotationFile(path, image, mpp)))
    return None if is_blank(path) else annotations


def stream_annotations(path: StrPath, image: StrPath | None = None, mpp: float | None = None) -> Iterator[Drawn]:
    """Read an annotation file one object at a time. GeoJSON is parsed incrementally, and has no size limit.

    Parameters
    ----------
    path : path
        GeoJSON from QuPath; a .roi file, RoiSet.zip, TIFF overlay or Cell Counter XML from Fiji; a table of points;
        a file from HALO, ASAP, ImageScope, NDP.view or LabelMe; COCO; Pascal VOC; or a label image or class mask.
    image : path
        The annotated image, which is needed for coordinates that are not in pixels, and for a file of several images.
        By default it is searched for beside the file.
    mpp : float
        The image's um/px, for a table in microns, if the image states none.

    Returns
    -------
    iterator of Drawn
        Each with its Shapely `geometry` in full-resolution pixels, its class as `label`, and its `name`.

    Raises
    ------
    UnsupportedFormatError
        If the file is intact, and in none of these formats.

    Examples
    --------
    >>> [annotation.label for annotation in histozoo.stream_annotations("results/slide/objects.geojson.gz")]
    ['epithelium', 'stroma and lumen']
    """
    check_mpp(mpp)
    if isinstance(path, MemoryPath):
        yield from path.value
        return
    path = Path(path)
    with report_read_errors(path):
        if not image:
            file_format = detect_format(path)
            if file_format and file_format.needs_image:
                image = find_sibling_image(path)
    yield from _iter_annotations(AnnotationFile(path, to_path(image) if image else None, mpp, is_streamed=True))


def is_blank(path: Path) -> bool:
    """Return whether `path` holds only whitespace. Viewers leave such files beside the slides that they open."""
    return path.stat().st_size < 100 and not path.read_bytes().strip(BLANK_BYTES)


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    if not path.exists():
        raise HistozooError(f"{path} does not exist. Check the path.")
    try:
        yield
    except PermissionError:
        raise HistozooError(
            f"{path} cannot be opened. Check its permissions, and close it in other programs."
        ) from None
    except RecursionError:
        raise HistozooError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels. Export it again.") from None
    except DECODE_ERRORS as error:
        raise HistozooError(f"{path} is cut off or damaged ({error}). Export it again.") from None


def _iter_annotations(file: AnnotationFile) -> Iterator[Drawn]:
    with report_read_errors(file.path):
        file_format = detect_format(file.path)
        has_known_extension = any(file.path.name.lower().endswith(other.extensions) for other in FORMATS)
        is_image_itself = file_format is MASK and file.image and file.image.resolve() == file.path.resolve()
        if is_blank(file.path) or is_image_itself:
            return
        try:
            if has_known_extension and not file_format:
                raise FormatMismatchError
            yield from (file_format or JSON).read(file)
        except FormatMismatchError:
            raise UnsupportedFormatError(file.describe_unknown_format()) from None
