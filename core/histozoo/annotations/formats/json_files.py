"""JSON files, plain or compressed. The content tells GeoJSON, LabelMe and COCO apart."""

import io
import json
import re
import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from histozoo.annotations.annotation_file import AnnotationFile, FormatMismatchError
from histozoo.annotations.formats import json_stream, labelme, qupath
from histozoo.annotations.formats.archives import check_unpacked_size, open_unpacked
from histozoo.annotations.formats.coco import CocoDataset, is_coco
from histozoo.annotations.formats.source_image import get_image_key
from histozoo.annotations.shapes import Drawn
from histozoo.utils.errors import HistozooError

HEAD_BYTES = 2**16
JSON_START = re.compile(r'\s*(\{\s*(["}]|$)|\[\s*([-\d\]\[{"]|$)|$)')
GEOJSON_KEY = re.compile(r'"(features|geometry|coordinates)"\s*:|"type"\s*:\s*"Feature')
# The top-level keys of LabelMe and COCO files.
DOCUMENT_KEY = re.compile(r'"(shapes|images|annotations|categories)"\s*:')

# One COCO file serves thousands of images, and is parsed once for all of them.
_coco_cache = LRUCache[tuple[object, ...], CocoDataset](1)
_coco_lock = threading.Lock()


def read_json(file: AnnotationFile) -> Iterator[Drawn]:
    for index, item in enumerate(_read_items(file)):
        if isinstance(item, CocoDataset):
            yield from item.read(file)
        elif qupath.is_geojson(item):
            yield from qupath.iter_annotations(item)
        elif labelme.is_labelme(item):
            yield from labelme.read_shapes(file, item)
        elif index == 0:
            raise FormatMismatchError
        else:
            raise ValueError(f"object {index + 1} is not GeoJSON")


def read_image_keys(path: Path) -> set[str]:
    """Return the keys of the images that a LabelMe or COCO file names. GeoJSON names none."""
    head = _read_head(path)[0]
    if GEOJSON_KEY.search(head) and not DOCUMENT_KEY.search(head):
        return set()
    item = _read_first_item(path)
    if isinstance(item, CocoDataset):
        return item.image_keys
    return {get_image_key(item.get("imagePath") or "")} - {""} if labelme.is_labelme(item) else set()


def distinguishes_images(path: Path, first: Path, second: Path) -> bool:
    """Return whether `path` is a COCO file with separate entries for two images of the same name."""
    item = _read_first_item(path)
    if not isinstance(item, CocoDataset):
        return False
    return item.select_image(AnnotationFile(path, first)) is not item.select_image(AnnotationFile(path, second))


def _read_first_item(path: Path) -> Any:
    with closing(_read_items(AnnotationFile(path))) as items:
        return next(items, None)


def _read_head(path: Path) -> tuple[str, str]:
    """Return the start of the unpacked text, and its encoding."""
    with open_unpacked(path) as content:
        head = content.read(HEAD_BYTES)
    encoding = json.detect_encoding(head[:4])
    return head.decode(encoding, "replace"), encoding


def _read_items(file: AnnotationFile) -> Generator[Any]:
    file_stat = file.path.stat()
    cache_key = (
        file.path.absolute(),
        file_stat.st_ino,
        file_stat.st_size,
        file_stat.st_mtime_ns,
        file_stat.st_ctime_ns,
    )
    with _coco_lock:
        dataset = _coco_cache.get(cache_key)
    if dataset:
        yield dataset
        return
    for item in _parse_items(file):
        if is_coco(item):
            item = CocoDataset(item)
            with _coco_lock:
                _coco_cache[cache_key] = item
        yield item


def _parse_items(file: AnnotationFile) -> Iterator[Any]:
    head, encoding = _read_head(file.path)
    if not JSON_START.match(head):
        raise HistozooError(file.describe_unknown_format())
    is_geojson = bool(GEOJSON_KEY.search(head))
    if not (file.is_streamed and is_geojson):
        check_unpacked_size(file)
    try:
        with open_unpacked(file.path) as content, io.TextIOWrapper(content, encoding) as text:
            yield from json_stream.JsonStream(text.read).iter_items()
    except json_stream.ValueTooLongError as error:
        if head.strip("[{ \t\r\n") and not (is_geojson or DOCUMENT_KEY.search(head)):
            raise FormatMismatchError from None
        raise HistozooError(f"{file.path} has {error}. Export it again.") from None
    except UnicodeDecodeError as error:
        if error.end == len(error.object):  # the file ends inside a character
            raise
        raise HistozooError(file.describe_unsupported_encoding()) from None
