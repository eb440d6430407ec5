"""Manual corrections of a model's result. Both the tables and napari's display use these."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.spatial import KDTree

from histozoo.annotations.reading import read_annotations
from histozoo.annotations.shapes import NOT_A_CELL, Drawn, compute_class_regions, find_points_inside
from histozoo.cells.contours import Cells
from histozoo.cells.external import make_discs
from histozoo.datasets.cell_planning import SAME_CELL_DIAMETERS, compute_centroids, list_cell_annotations
from histozoo.datasets.loaders.annotated_cells import build_cell_sample
from histozoo.datasets.loaders.annotated_regions import find_annotations
from histozoo.model.card import DEFAULT_CELL_CLASS
from histozoo.options.shared import DataOptions
from histozoo.slides.discovery import find_images_below
from histozoo.utils.errors import HistozooError
from histozoo.utils.names import get_name_key

KEEP = -1
REMOVE = -2
MAX_CELL_RADIUS_DIAMETERS = 3  # how far a cell may extend from its centroid, in median diameters

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corrections:
    """The corrected classes of the detected cells, and the cells that the detector missed."""

    detection_labels: NDArray[np.int16]
    """For each detected cell the index of its annotated class, or KEEP or REMOVE."""
    added_cells: Cells
    added_labels: NDArray[np.int16]


def read_corrections(
    root: Path, slides: Sequence[Path], is_cell_model: bool, mpp: float | None
) -> dict[Path, list[Drawn]]:
    """Return the annotations of each of `slides`, which are those that `train` finds in `root`.

    If `root` has no images, they are in files such as `slide.tif.geojson`.
    """
    images = find_images_below(root) if root.is_dir() else []
    files = {} if images else {slide: _find_correction_file(root, slide) for slide in slides}
    if any(files.values()):
        return {slide: (file and read_annotations(file)) or [] for slide, file in files.items()}
    if {image.resolve() for image in images}.isdisjoint(slide.resolve() for slide in slides):
        raise HistozooError(f"{root}, given with --corrections, holds none of the slides. Give the image directory.")
    annotation_set = find_annotations(
        root, images, DataOptions(cells=is_cell_model, mpp=mpp), include_raster_files=True
    )
    for warning in annotation_set.warnings:
        logger.warning(warning)
    annotations = {image.resolve(): image_annotations for image, image_annotations in annotation_set.by_image.items()}
    return {slide: annotations.get(slide.resolve(), []) for slide in slides}


def _find_correction_file(root: Path, slide: Path) -> Path | None:
    """Return the file of `slide` whose path below `root` has the most of the slide's parent directories."""
    *directory_names, name = slide.absolute().parts[1:]
    files = (root.joinpath(*directory_names[start:], f"{name}.geojson") for start in range(len(directory_names) + 1))
    return next(filter(Path.exists, files), None)


def hash_annotations(annotations: Sequence[Drawn]) -> str:
    shapes = shapely.to_wkb(np.array([annotation.geometry for annotation in annotations], object))
    names = [
        (get_name_key(annotation.label or ""), annotation.name, annotation.is_detection) for annotation in annotations
    ]
    return hashlib.sha256(b"".join(shapes) + repr(names).encode()).hexdigest()


def match_tile_corrections(
    annotations: Sequence[Drawn], class_names: Sequence[str], centres: NDArray[np.float64]
) -> NDArray[np.int16]:
    """Return the class index of the region that each of the tile `centres` lies in, or KEEP."""
    regions = compute_class_regions(annotations).by_class
    labels = np.full(len(centres), KEEP, np.int16)
    for label, tile_indices in zip(
        _get_class_indices(regions, class_names), find_points_inside(regions.values(), centres), strict=True
    ):
        labels[tile_indices] = label
    return labels


def match_cell_corrections(
    annotations: Sequence[Drawn], class_names: Sequence[str], detections: Iterable[Cells], diameter: float
) -> Corrections:
    """Match `annotations` to `detections`. Each relabels or removes the cell that it lies on, or else adds a cell.

    In a fully annotated region, detections with no annotation are removed.
    """
    sample = build_cell_sample(Path(), "", annotations, is_fully_annotated=False)
    cell_annotations = list_cell_annotations(sample, diameter)
    removed_geometries = [
        annotation.geometry
        for annotation in annotations
        if get_name_key(annotation.label or "") == get_name_key(NOT_A_CELL)
    ]
    coordinates = np.r_[compute_centroids(cell_annotations), shapely.get_coordinates(removed_geometries)]
    class_indices = _get_class_indices([annotation.label for annotation in cell_annotations], class_names)
    labels = np.int16(class_indices + [REMOVE] * (len(coordinates) - len(cell_annotations)))

    # Only cells near an annotation are retained, so that a slide's millions need not be in memory together.
    tree = KDTree(coordinates)
    batch_labels = [np.empty(0, np.int16)]
    nearby_cells = []
    nearby_indices = [np.empty(0, np.intp)]
    for batch in detections:
        rows = np.flatnonzero(
            tree.query(batch.centres, distance_upper_bound=MAX_CELL_RADIUS_DIAMETERS * diameter)[0] < np.inf
        )
        nearby_cells.append(batch.take(rows))
        nearby_indices.append(rows + sum(map(len, batch_labels)))
        batch_labels.append(np.full(len(batch), KEEP, np.int16))
        if sample.fully_annotated_region:
            batch_labels[-1][find_points_inside([sample.fully_annotated_region], batch.centres)[0]] = REMOVE
    cell_indices = match_points_to_cells(coordinates, Cells.concatenate(nearby_cells), diameter)
    detection_labels = np.concatenate(batch_labels)
    detection_labels[np.concatenate(nearby_indices)[cell_indices[cell_indices >= 0]]] = labels[cell_indices >= 0]

    missed_indices = np.flatnonzero((cell_indices < 0) & (labels != REMOVE))
    shape_pairs = zip(
        (cell_annotations[index].geometry for index in missed_indices),
        make_discs(coordinates[missed_indices], diameter),
        strict=True,
    )
    return Corrections(
        detection_labels,
        Cells.from_geometries([geometry if geometry.area else disc for geometry, disc in shape_pairs]),
        labels[missed_indices],
    )


def match_points_to_cells(coordinates: NDArray[np.float64], cells: Cells, diameter: float) -> NDArray[np.intp]:
    """Return the cell that each x, y point lies on, or -1. Of two points on a cell, the nearer to its centre matches.

    Training uses a larger radius. Here that would assign the annotation of a missed cell to its neighbour.
    """
    points = shapely.points(coordinates)
    cell_indices = np.full(len(coordinates), -1)
    matched_cells = set[int]()
    nearby_pairs = shapely.STRtree(np.asarray(shapely.points(cells.centres))).query(
        points, "dwithin", SAME_CELL_DIAMETERS * diameter
    )
    pairs = np.c_[shapely.STRtree(cells.polygons()).query(points, "intersects"), nearby_pairs].T
    distances = np.linalg.norm(coordinates[pairs[:, 0]] - cells.centres[pairs[:, 1]], axis=1)
    for point, cell in pairs[np.argsort(distances, kind="stable")].tolist():
        if cell_indices[point] < 0 and cell not in matched_cells:
            cell_indices[point] = cell
            matched_cells.add(cell)
    return cell_indices


def _get_class_indices(labels: Iterable[str | None], class_names: Sequence[str]) -> list[int]:
    """Return the index in `class_names` of each of `labels`. An empty label only confirms that there is a cell."""
    index_by_key = {get_name_key(name): index for index, name in enumerate(class_names)}
    index_by_key[""] = KEEP if len(class_names) > 1 else 0
    keys = [get_name_key(label or "") for label in labels]
    if list(class_names) == [DEFAULT_CELL_CLASS] and len(set(keys) - {""}) == 1:
        return [0] * len(keys)
    if unknown_classes := sorted(set(keys) - index_by_key.keys()):
        raise HistozooError(
            f"The annotations have the class {', '.join(unknown_classes)}, and the model knows only "
            f"{', '.join(class_names)}. Train it again, or leave out --corrections."
        )
    return [index_by_key[key] for key in keys]
