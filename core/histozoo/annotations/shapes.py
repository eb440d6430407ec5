"""Annotations, their geometry, and the area that belongs to each class."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.overlaps import remove_overlaps, subtract_area, union_areas
from histozoo.utils.raw_tables import normalize_column_name

SPLINE_STEPS = 8
QUADRANT_SEGMENTS = 32  # an ellipse then lacks 0.04% of its area
FULLY_ANNOTATED = "Fully marked"
IGNORE_CLASS = "Ignore*"
NOT_A_CELL = "Not a cell*"  # with the asterisk, neither QuPath nor `train` treats it as a class


@dataclass(frozen=True)
class Drawn:
    """One annotation or detection, in full-resolution pixels.

    Examples
    --------
    >>> import shapely
    >>> annotation = histozoo.Drawn(shapely.box(0, 0, 200, 100), "Tumor")
    >>> annotation.label, annotation.geometry.area
    ('Tumor', 20000.0)
    """

    geometry: BaseGeometry
    label: str | None
    """The class name."""
    is_detection: bool = False
    name: str | None = None
    colour: tuple[int, int, int] | None = None
    is_tile: bool = False
    """Whether it is a detection of a tile, and not of a cell."""

    @property
    def is_ignored(self) -> bool:
        """Whether it has QuPath's class for excluded areas."""
        return (self.label or "").casefold() == IGNORE_CLASS.casefold()

    @property
    def is_fully_annotated(self) -> bool:
        """Whether it is a region in which every cell is annotated."""
        names = [normalize_column_name(name or "") for name in (self.label, self.name)]
        return normalize_column_name(FULLY_ANNOTATED) in names

    def split_parts(self) -> list[Drawn]:
        """Split a merged annotation into its connected components. A detection is never split."""
        if self.is_detection or self.geometry.geom_type != "MultiPolygon":
            return [self]
        components = shapely.get_parts(self.geometry.buffer(0.01, join_style="mitre"))
        return [replace(self, geometry=component) for component in components]


@dataclass(frozen=True)
class ClassRegions:
    by_class: dict[str, BaseGeometry]
    """The area of each class. They do not overlap."""
    excluded_counts: Counter[str]
    """The number of unused annotations, by reason."""


def make_polygon(points: Sequence[Sequence[float]] | np.ndarray) -> BaseGeometry:
    """Return the area inside a contour that may cross itself. Fewer than three `points` give a MultiPoint."""
    check_is_finite(np.asarray(points))
    return make_valid(shapely.Polygon(points)) if len(points) > 2 else shapely.MultiPoint(points)


def make_box(corners: np.ndarray) -> BaseGeometry:
    """Return the axis-aligned rectangle between two opposite `corners`, in either order."""
    (left, top), (right, bottom) = corners
    return make_polygon([(left, top), (right, top), (right, bottom), (left, bottom)])


def make_rounded_box(corners: np.ndarray, diameter: float) -> BaseGeometry:
    """Return the rectangle between two opposite `corners`, with arcs of at most its own width and height."""
    check_is_finite(corners)
    size = np.ptp(corners, axis=0)
    radii = np.minimum(diameter, size) / 2
    angles = np.pi / 2 * (np.arange(4)[:, None] + np.linspace(0, 1, QUADRANT_SEGMENTS + 1))
    arcs = radii * np.stack([np.cos(angles), np.sin(angles)], axis=2).round(12)
    centres = corners.mean(axis=0) + (size / 2 - radii) * [(1, 1), (-1, 1), (-1, -1), (1, -1)]
    return make_polygon((centres[:, None] + arcs).reshape(-1, 2))


def make_ellipse(corners: np.ndarray) -> BaseGeometry:
    """Return the ellipse inscribed in the rectangle between two opposite `corners`."""
    return make_rounded_box(corners, np.inf)


def make_line(points: np.ndarray) -> BaseGeometry:
    """Return the open path through `points`, which is empty if there are fewer than two."""
    check_is_finite(points)
    return make_valid(shapely.LineString(points if len(points) > 1 else None))


def sample_closed_spline(points: np.ndarray) -> np.ndarray:
    """Sample the closed Catmull-Rom spline through `points`."""
    basis = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]]) / 2
    weights = np.vander(np.arange(SPLINE_STEPS) / SPLINE_STEPS, 4, increasing=True) @ basis
    return (weights @ np.stack([np.roll(points, 1 - shift, axis=0) for shift in range(4)], axis=1)).reshape(-1, 2)


def format_counter_class(number: int) -> str:
    """Name the class of one counter of Fiji's multi-point tool."""
    return f"Counter {number}"


def make_valid(geometry: BaseGeometry) -> BaseGeometry:
    check_is_finite(shapely.get_coordinates(geometry))
    return geometry if geometry.is_valid else shapely.make_valid(geometry, method="structure", keep_collapsed=False)


def check_is_finite(coordinates: np.ndarray) -> None:
    if not np.isfinite(coordinates).all():
        raise ValueError("a coordinate is not a finite number")


def find_points_inside(regions: Iterable[BaseGeometry], points: NDArray[np.float64]) -> list[NDArray[np.intp]]:
    """Return for each of `regions` the indices of the x, y `points` in it or on its border."""
    order = np.argsort(points[:, 0])
    x, y = points[order].T.copy()
    region_indices = []
    for region in regions:
        left, top, right, bottom = region.bounds
        start = x.searchsorted(left)
        stop = x.searchsorted(right, "right")
        candidates = start + np.flatnonzero((y[start:stop] >= top) & (y[start:stop] <= bottom))
        shapely.prepare(region)
        region_indices.append(np.sort(order[candidates[shapely.intersects_xy(region, x[candidates], y[candidates])]]))
    return region_indices


def compute_class_regions(annotations: Sequence[Drawn]) -> ClassRegions:
    """Return the area of each class. A nested annotation keeps its area; a partial overlap belongs to neither class.

    As in QuPath, a class that ends in * is not trained on. `Ignore*` is subtracted from the other classes.
    """
    excluded_counts: Counter[str] = Counter()
    shapes = []
    labels = []
    ignored_areas = []
    for annotation in annotations:
        if annotation.is_detection:
            excluded_counts["detections"] += 1
        elif not annotation.label:
            excluded_counts["unclassified"] += 1
        elif not annotation.geometry.area:
            excluded_counts["points or lines"] += 1
        elif annotation.label.endswith("*"):
            excluded_counts[f"of the class {annotation.label}"] += 1
            if annotation.is_ignored:
                ignored_areas.append(annotation.geometry)
        else:
            shapes.append(annotation.geometry)
            labels.append(annotation.label)

    holes = union_areas(ignored_areas)
    parts = defaultdict(list)
    for shape, label in zip(remove_overlaps(shapes, labels), labels, strict=True):
        parts[label].append(shape)
    by_class = {label: subtract_area(union_areas(areas), holes) for label, areas in parts.items()}
    return ClassRegions(by_class, excluded_counts)
