"""COCO's JSON, which holds the annotations of many images as polygons, run-length masks, boxes or keypoints."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.annotation_file import AnnotationFile
from histozoo.annotations.formats.masks import check_pixel_count, trace_binary_mask
from histozoo.annotations.formats.source_image import SourceImage, get_image_key
from histozoo.annotations.overlaps import union_areas
from histozoo.annotations.shapes import Drawn, make_box, make_polygon, make_valid
from histozoo.slides.discovery import get_display_path, list_aliases
from histozoo.utils.errors import HistozooError
from histozoo.utils.names import get_name_key

type Record = dict[str, Any]

# Each character of a compressed count holds five bits, a flag that another follows, and in the last one the sign.
CHARACTER_OFFSET = 48
CONTINUATION_BIT = 32
SIGN_BIT = 16
VALUE_BITS = 5


def is_coco(item: Any) -> bool:
    if not (isinstance(item, dict) and all(isinstance(item.get(key), list) for key in ("images", "annotations"))):
        return False
    has_images = all(isinstance(image, dict) and {"id", "file_name"} <= image.keys() for image in item["images"])
    return has_images and all(isinstance(record, dict) and "image_id" in record for record in item["annotations"])


class CocoDataset:
    def __init__(self, document: Record) -> None:
        # Ids are compared as text, since converters mix "1" and 1.
        categories = document.get("categories") or []
        self._labels = {str(category["id"]): str(category["name"]).strip() for category in categories}
        self._images: list[Record] = document["images"]
        self._images_by_key = defaultdict[str, list[Record]](list)
        self._records_by_image = defaultdict[str, list[Record]](list)
        for image in self._images:
            self._images_by_key[get_image_key(image["file_name"])].append(image)
        for record in document["annotations"]:
            self._records_by_image[str(record["image_id"])].append(record)
        self.image_keys = set(self._images_by_key)

    def read(self, file: AnnotationFile) -> Iterator[Drawn]:
        """Return the annotations of `file.image`, each with its category as the class."""
        if not self._images:
            return iter(())
        image = self.select_image(file)
        source = SourceImage(image["file_name"], float(image.get("width") or 0), float(image.get("height") or 0))
        records = self._records_by_image.get(str(image["id"]), [])
        annotations = (Drawn(_make_geometry(file.path, record), self._get_label(record)) for record in records)
        return source.scale_annotations(file, annotations)

    def _get_label(self, record: Record) -> str | None:
        category_id = record.get("category_id")
        return None if category_id is None else self._labels.get(str(category_id)) or f"Class {category_id}"

    def select_image(self, file: AnnotationFile) -> Record:
        """Return the entry of `file.image`. A file with only one entry applies to any image, as other formats do."""
        if len(self._images) == 1:
            return self._images[0]
        keys = [get_image_key(alias.name) for alias in list_aliases(file.image)] if file.image else []
        candidates = next(filter(None, map(self._images_by_key.get, keys)), [])
        if not (file.image and candidates):
            if file.image:
                remedy = f"none is {file.image}. Export that image too"
            else:
                remedy = "open one of them first, or in Python give image="
            raise HistozooError(
                f"{file.path} has the annotations of {len(self._images):,} images, such as "
                f"'{self._images[0]['file_name']}'; {remedy}."
            )
        scores = [_score_path(image["file_name"], get_display_path(file.image)) for image in candidates]
        if scores.count(max(scores)) > 1:
            raise HistozooError(
                f"{file.path} lists several images that could be {file.image}. Give them different names."
            )
        return candidates[scores.index(max(scores))]


def _score_path(file_name: str, image: Path) -> tuple[int, bool]:
    """Rank images of the same name by how many parent directories match those of `image`, then by the extension."""
    coco_path = PureWindowsPath(file_name)
    pairs = zip(reversed(coco_path.parent.parts), reversed(image.absolute().parent.parts), strict=False)
    matching_pairs = list(takewhile(lambda pair: get_name_key(pair[0]) == get_name_key(pair[1]), pairs))
    return len(matching_pairs), get_name_key(coco_path.name) == get_name_key(image.name)


def _make_geometry(path: Path, record: Record) -> BaseGeometry:
    """Prefer the segmentation to the box, and the box to the keypoints."""
    segmentation = record.get("segmentation") or []
    if isinstance(segmentation, dict):
        return _trace_runs(path, segmentation)
    rings = segmentation if all(isinstance(ring, list) for ring in segmentation) else [segmentation]
    areas = [make_polygon(np.array(ring, float).reshape(-1, 2)) for ring in rings]
    area = union_areas(areas)
    if not area.is_empty:
        return area
    keypoints = np.array(record.get("keypoints") or [], float).reshape(-1, 3)
    keypoints = keypoints[keypoints[:, 2] > 0, :2]  # a visibility of 0 means that the point is not labelled
    if record.get("bbox"):
        corner, size = np.array(record["bbox"], float).reshape(2, 2)
        if size.all():
            return make_box(np.array([corner, corner + size]))
        if not len(keypoints):
            return make_valid(shapely.Point(corner + size / 2))
    return make_valid(shapely.MultiPoint(keypoints))


def _trace_runs(path: Path, encoding: Record) -> BaseGeometry:
    """Trace a mask of alternating background and foreground runs, in column-major order. Only its box is decoded."""
    height, width = map(int, encoding["size"])
    counts = encoding["counts"]
    counts = _decode_counts(counts) if isinstance(counts, str) else np.array(counts, np.int64)
    if (counts < 0).any() or counts.sum() > height * width:
        raise ValueError(f"a run-length mask does not fit its size of {width} x {height} px")
    is_run = counts[1::2] > 0
    lengths = counts[1::2][is_run]
    if not len(lengths):
        return shapely.Polygon()
    starts = np.cumsum(counts)[1::2][is_run] - lengths
    columns, rows = np.divmod(starts, height)
    top = int(rows.min())
    bottom = int((rows + lengths).max())
    if bottom > height:  # a run continues in the next column
        top = 0
        bottom = height
    left = int(columns[0])
    right = int(starts[-1] + lengths[-1] - 1) // height + 1
    pixel_count = (right - left) * (bottom - top)
    check_pixel_count(path, pixel_count)
    starts = (columns - left) * (bottom - top) + rows - top
    boundaries = np.r_[0, np.c_[starts, starts + lengths].ravel(), pixel_count]
    mask = np.repeat(np.arange(len(boundaries) - 1) % 2 == 1, np.diff(boundaries))
    return trace_binary_mask(path, mask.reshape(right - left, bottom - top).T, left, top)


def _decode_counts(text: str) -> NDArray[np.int64]:
    """Decode the string of pycocotools, in which counts[i] is stored as counts[i] - counts[i - 2] for i > 2."""
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - CHARACTER_OFFSET
    if not len(codes):
        return codes
    if codes[-1] & CONTINUATION_BIT or codes.min() < 0 or codes.max() >= 2 * CONTINUATION_BIT:
        raise ValueError("the counts of a run-length mask are invalid")
    ends = np.flatnonzero(codes & CONTINUATION_BIT == 0)
    starts = np.r_[0, ends[:-1] + 1]
    shifts = VALUE_BITS * (np.arange(len(codes)) - np.repeat(starts, ends - starts + 1))
    counts = np.add.reduceat((codes % CONTINUATION_BIT) << shifts, starts)
    counts -= (codes[ends] & SIGN_BIT) << (shifts[ends] + 1)
    counts[1::2] = np.cumsum(counts[1::2])
    counts[2::2] = np.cumsum(counts[2::2])
    return counts
