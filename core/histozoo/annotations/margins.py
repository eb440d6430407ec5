"""Bands on both sides of the border between a region and the other tissue, such as a tumour's invasive margin."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.regions import Roi
from histozoo.annotations.tracing import trace_labels
from histozoo.slides.calibration.tissue_mask import TissueMask

WIDTH_TOLERANCE = 0.002  # of the width
QUADRANT_SEGMENTS = 8  # an arc is then within 0.5% of the width
SEGMENTS_PER_BUFFER = 32


def format_margin_names(region_name: str) -> tuple[str, str]:
    return f"{region_name} inner margin", f"{region_name} outer margin"


def add_margins(roi: Roi, region_names: Sequence[str], width_px: float, tissue: TissueMask) -> Roi:
    """Return `roi` with two bands for each of `region_names`. The edge of the section or the image has no band."""
    tissue_area = shapely.Polygon() if roi.covers_tissue else _trace_tissue(tissue)
    buffer_contours = cache(partial(_buffer_contours, distance=width_px))
    bands = {}
    for name in region_names:
        region = roi.regions[name]
        if region.is_empty:
            neighbours = []
        elif roi.covers_tissue:
            neighbours = [other for other_name, other in roi.regions.items() if other_name != name]
        else:
            neighbours = [tissue_area.difference(region)]
        inner_name, outer_name = format_margin_names(name)
        bands[inner_name] = _union_polygons([region.intersection(buffer_contours(other)) for other in neighbours])
        bands[outer_name] = _union_polygons([other.intersection(buffer_contours(region)) for other in neighbours])
    return replace(roi, regions=bands | roi.regions, margin_names=tuple(bands))


def _trace_tissue(tissue: TissueMask) -> BaseGeometry:
    labels = (tissue.coverage > 0).astype(np.int32) - 1
    return trace_labels(labels, *tissue.edges).get(0, shapely.Polygon())


def _union_polygons(shapes: Sequence[BaseGeometry]) -> BaseGeometry:
    """Return the union of `shapes`, without the lines and points that an intersection leaves."""
    parts = shapely.get_parts(shapely.union_all(shapes))
    return shapely.MultiPolygon(parts[shapely.area(parts) > 0].tolist())


def _buffer_contours(region: BaseGeometry, distance: float) -> BaseGeometry:
    """Return the area within `distance` of the contours of `region`."""
    # GEOS buffers a long, convoluted contour in quadratic time, so short sections are buffered and then merged.
    sections = []
    for ring in shapely.get_rings(shapely.get_parts(region)):
        points = shapely.get_coordinates(ring.simplify(WIDTH_TOLERANCE * distance))
        starts = range(0, len(points) - 1, SEGMENTS_PER_BUFFER)
        sections += [shapely.LineString(points[start : start + SEGMENTS_PER_BUFFER + 1]) for start in starts]
    return shapely.union_all(shapely.buffer(sections, distance, quad_segs=QUADRANT_SEGMENTS))
