"""Read external cell detections: objects from QuPath or Fiji, a table of points, or a label image from Cellpose."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from histozoo.annotations import reading
from histozoo.annotations.formats.masks import check_label_image_shape, read_mask_pixels
from histozoo.annotations.formats.registry import MASK, OVERLAY, detect_format
from histozoo.annotations.shapes import find_points_inside
from histozoo.cells.contours import Cells, trace_labels
from histozoo.cells.search import CellSearch
from histozoo.slides.slide import Slide
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import Size
from histozoo.utils.memory_paths import MemoryPath

MAX_CELL_SIZE = 8  # in cell diameters; an annotation with an area above the square of this is a region
MIN_ENCLOSED_FRACTION = 0.98
OBJECTS_PER_BATCH = 10_000
MAX_LABEL_IMAGE_PIXELS = 10**9
NO_POINTS = np.empty((0, 2))


@dataclass(frozen=True)
class ExternalDetections:
    segmented_cells: Cells
    points: np.ndarray
    """The (x, y) coordinates of the cells without a contour."""
    regions: list[BaseGeometry]
    """The region annotations in the same file as the detections."""

    @property
    def centres(self) -> np.ndarray:
        return np.concatenate([self.segmented_cells.centres, self.points])

    def to_cells(self, search: CellSearch, workers: int | None = 1) -> Cells:
        """Return all cells. A point gets the contour that `search` detects there, as in training, or else a disc."""
        detected_cells, matches = search.detect_near_points(self.points, workers=workers)
        is_matched = matches >= 0
        matched_cells = replace(detected_cells.take(matches[is_matched]), centres=self.points[is_matched].round(2))
        unmatched_cells = Cells.from_geometries(make_discs(self.points[~is_matched], search.diameter))
        return Cells.concatenate([self.segmented_cells, matched_cells, unmatched_cells])

    def find_searched_region(self, slide_size: Size) -> BaseGeometry | None:
        """Return the union of the regions that contain a cell, or None unless they contain nearly all cells."""
        centres = self.centres
        indices_by_region = find_points_inside(self.regions, centres)
        occupied_regions = [
            region for region, indices in zip(self.regions, indices_by_region, strict=True) if len(indices)
        ]
        if not occupied_regions:
            return None
        enclosed_count = len(np.unique(np.concatenate(indices_by_region)))
        if enclosed_count < MIN_ENCLOSED_FRACTION * len(centres):
            return None
        return shapely.union_all(occupied_regions).intersection(shapely.box(0, 0, *slide_size[::-1]))


def read_external_detections(path: Path, slide: Slide, diameter: float) -> ExternalDetections:
    if isinstance(path, MemoryPath):
        is_vector_format = not isinstance(path.value, np.ndarray)
    else:
        is_vector_format = not path.name.lower().endswith(MASK.extensions) or detect_format(path) is OVERLAY
    if is_vector_format:
        cells, points, regions = _read_vector_objects(path, slide, diameter)
    else:
        cells = _trace_label_image(path, slide)
        points = NO_POINTS
        regions = []
    centres = np.concatenate([cells.centres, points])
    height, width = slide.size
    is_outside = ((centres < -1) | (centres > (width + 1, height + 1))).any(axis=1)
    if is_outside.any():
        raise HistozooError(
            f"{is_outside.sum():,} of the cells in {path} lie outside {slide.path}, which is {width} x {height} px. "
            "Check that the file belongs to this slide."
        )
    return ExternalDetections(cells, points, regions)


def is_cell_sized(geometry: BaseGeometry, diameter: float) -> bool:
    return 0 < geometry.area <= (MAX_CELL_SIZE * diameter) ** 2


def get_point_coordinates(geometry: BaseGeometry) -> np.ndarray:
    """Return the (x, y) coordinates of a Point or MultiPoint, and an empty array for other geometries."""
    return shapely.get_coordinates(geometry) if geometry.geom_type in ("Point", "MultiPoint") else np.empty((0, 2))


def make_discs(points: np.ndarray, diameter: float) -> list[BaseGeometry]:
    return np.asarray(shapely.buffer(shapely.points(points), diameter / 2, quad_segs=4)).tolist()


def _read_vector_objects(path: Path, slide: Slide, diameter: float) -> tuple[Cells, np.ndarray, list[BaseGeometry]]:
    """Return cells with contours, points and regions. Annotations count as cells only if there are no detections."""
    mpp = slide.mpp if slide.mpp_source in ("user", "sample sheet") else None
    objects = reading.stream_annotations(path, slide.path, mpp)
    object_count = 0
    # These dictionaries are keyed by `is_detection`.
    cell_batches = defaultdict[bool, list[Cells]](list)
    point_arrays = defaultdict[bool, list[np.ndarray]](list)
    regions: list[BaseGeometry] = []
    while batch := list(islice(objects, OBJECTS_PER_BATCH)):
        geometries = defaultdict[bool, list[BaseGeometry]](list)
        for annotation in (part for item in batch if not item.is_tile for part in item.split_parts()):
            geometry = annotation.geometry
            is_cell = geometry.area > 0 if annotation.is_detection else is_cell_sized(geometry, diameter)
            if is_cell:
                geometries[annotation.is_detection].append(geometry)
                continue
            coordinates = get_point_coordinates(geometry)
            if len(coordinates):
                point_arrays[annotation.is_detection].append(coordinates)
            elif geometry.area:
                regions.append(geometry)
        object_count += len(batch)
        for is_detection, polygons in geometries.items():
            cell_batches[is_detection].append(Cells.from_geometries(polygons))
    has_cells = bool(cell_batches or point_arrays)
    if not has_cells and (object_count or reading.read_annotations(path, slide.path, mpp) is None):
        raise HistozooError(
            f"{path} contains no cells. Provide detections, cell annotations, or a table of X and Y coordinates."
        )
    has_detections = True in cell_batches or True in point_arrays
    cells = Cells.concatenate(cell_batches[has_detections])
    points = np.concatenate([NO_POINTS, *point_arrays[has_detections]])
    return cells, points, regions if has_detections else []


def _read_label_image(path: Path, size: Size) -> np.ndarray:
    if isinstance(path, MemoryPath):
        check_label_image_shape(path, path.value.shape, size)
        return np.reshape(path.value, size)
    try:
        return read_mask_pixels(path, MAX_LABEL_IMAGE_PIXELS, size).reshape(size)
    except (OSError, ValueError, SyntaxError, LookupError) as error:
        raise HistozooError(f"Cannot read the label image {path} ({error}). Save it again, as TIFF.") from None


def _trace_label_image(path: Path, slide: Slide) -> Cells:
    labels = _read_label_image(path, slide.size)
    if not (labels.dtype.kind in "bu" or (labels.min() >= 0 and not (labels % 1).any())):
        raise HistozooError(
            f"{path} is not a label image of {slide.path}: it has negative or non-integer {labels.dtype} values. "
            "It must have 0 for the background and a positive integer for each cell."
        )
    from skimage.measure import label

    # A cell is a connected component of one value. This covers instance masks, class masks and binary masks.
    components, component_count = label(
        labels.astype(np.int64) if labels.dtype.kind == "f" else labels, return_num=True
    )
    component_values = np.zeros(component_count + 1, labels.dtype)
    component_values[components] = labels
    return trace_labels(components).take(np.argsort(component_values[1:], kind="stable"))
