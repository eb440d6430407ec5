"""Overlapping polygons, at a cost that does not multiply the number of small ones by the size of a large one."""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

type Shapes = NDArray[np.object_]

# A polygon is nested in another if this fraction of its area is, which tolerates imprecise drawing.
MIN_NESTED_FRACTION = 0.95
MAX_DIRECT_VERTEX_COUNT = 200
MAX_DIRECT_SHAPE_COUNT = 4
CLIP_MARGIN_PX = 0.618  # an irregular value, so that a clip boundary seldom runs along an annotation's edge


def union_areas(shapes: Sequence[BaseGeometry] | Shapes) -> BaseGeometry:
    """Return the union of the areas in `shapes`. Most are disjoint, and those are collected without an overlay."""
    parts = shapely.get_parts(shapes)
    parts = parts[shapely.area(parts) > 0]
    if len(parts) < 2:
        return parts[0] if len(parts) else shapely.Polygon()
    is_disjoint = _is_disjoint(parts) & (shapely.get_type_id(parts) == shapely.GeometryType.POLYGON)
    merged_parts = shapely.get_parts(shapely.disjoint_subset_union_all(parts[~is_disjoint]))
    return _collect_polygons(np.r_[parts[is_disjoint], merged_parts])


def subtract_area(area: BaseGeometry, cut: BaseGeometry) -> BaseGeometry:
    """Return `area` minus `cut`. Parts of `cut` that lie strictly inside are added as holes, without an overlay."""
    if shapely.get_num_geometries(cut) <= MAX_DIRECT_SHAPE_COUNT:
        return area if cut.is_empty else area.difference(cut)
    cuts = shapely.get_parts(cut)
    simple_indices = np.flatnonzero(_is_disjoint(cuts) & (shapely.get_num_interior_rings(cuts) == 0))
    inner_indices = simple_indices[shapely.STRtree(cuts[simple_indices]).query(area, "contains_properly")]
    remainder = area.difference(_collect_polygons(np.delete(cuts, inner_indices)))
    if not len(inner_indices):
        return remainder
    faces = shapely.get_parts(remainder)
    face_indices, hole_indices = shapely.STRtree(cuts[inner_indices]).query(faces, "intersects")
    rings, polygon_indices = shapely.get_rings(np.r_[faces, cuts[inner_indices[hole_indices]]], return_index=True)
    face_indices = np.r_[np.arange(len(faces)), face_indices][polygon_indices]
    order = np.argsort(face_indices, kind="stable")
    return _collect_polygons(np.asarray(shapely.polygons(rings[order], indices=face_indices[order])))


def _collect_polygons(polygons: Shapes) -> BaseGeometry:
    return polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons.tolist())


def _is_disjoint(shapes: Shapes) -> NDArray[np.bool_]:
    """Return which `shapes` intersect no other. Shapely's validity test would traverse a shell for each hole."""
    order = np.argsort(shapely.get_num_coordinates(shapes))
    pairs = shapely.STRtree(shapes[order]).query(shapes[order])
    pairs = order[pairs[:, pairs[0] > pairs[1]]]
    larger_indices, smaller_indices = pairs
    shapely.prepare(shapes[larger_indices])
    touching_pairs = pairs[:, shapely.intersects(shapes[larger_indices], shapes[smaller_indices])]
    shapely.destroy_prepared(shapes)
    return np.bincount(touching_pairs.ravel(), minlength=len(shapes)) == 0


def clip_to_neighbourhoods(area: BaseGeometry, shapes: Shapes) -> Shapes:
    """Return for each of `shapes` a simpler area that has the same intersection with it as `area`, by bisection."""
    parts = np.full(len(shapes), area, object)
    if len(shapes) <= MAX_DIRECT_SHAPE_COUNT or shapely.get_num_coordinates(area) <= MAX_DIRECT_VERTEX_COUNT:
        return parts
    rings = shapely.get_rings(area)  # none, unless it is one polygon
    is_small = (shapely.get_num_coordinates(rings) <= MAX_DIRECT_VERTEX_COUNT) & (np.arange(len(rings)) > 0)
    if is_small.sum() > MAX_DIRECT_SHAPE_COUNT:
        # Small holes are handled separately, since each would be cut out again at every bisection.
        holes = np.asarray(shapely.polygons(rings[is_small]))
        shell, *large_holes = rings[~is_small]
        parts = clip_to_neighbourhoods(shapely.Polygon(shell, large_holes), shapes)
        shape_indices, hole_indices = shapely.STRtree(holes).query(shapes)
        indices_with_holes, indices = np.unique(shape_indices, return_inverse=True)
        if len(indices_with_holes):
            parts[indices_with_holes] = shapely.difference(
                parts[indices_with_holes], shapely.multipolygons(holes[hole_indices], indices=indices)
            )
        return parts
    bounds = shapely.bounds(shapes)
    centres = bounds[:, :2] + bounds[:, 2:]  # doubled, which does not affect their order
    for half in np.array_split(np.argsort(centres[:, np.ptp(centres, axis=0).argmax()]), 2):
        left, top = bounds[half, :2].min(axis=0) - CLIP_MARGIN_PX
        right, bottom = bounds[half, 2:].max(axis=0) + CLIP_MARGIN_PX
        parts[half] = clip_to_neighbourhoods(area.intersection(shapely.box(left, top, right, bottom)), shapes[half])
    return parts


def remove_overlaps(geometries: Sequence[BaseGeometry], labels: Sequence[str]) -> list[BaseGeometry]:
    """Subtract from each of `geometries` its overlap with those of other `labels`, unless it is nested in them."""
    order = np.argsort(shapely.area(np.array(geometries, object)))
    shapes = np.array(geometries, object)[order]
    classes = np.unique(labels, return_inverse=True)[1][order]
    areas = shapely.area(shapes)
    points = shapely.point_on_surface(shapes)
    tree = shapely.STRtree(shapes)
    cuts: list[list[BaseGeometry]] = [[] for _ in shapes]
    # For each shape, the largest one so far that contains it, and the number of class changes between the two.
    outermost_indices = np.arange(len(shapes))
    class_change_counts = np.zeros(len(shapes), int)
    for shape_index, shape in enumerate(shapes):
        neighbours = tree.query(shape)
        neighbours = neighbours[neighbours < shape_index]
        if not len(neighbours):
            continue
        root_indices, root_inverse = np.unique(outermost_indices[neighbours], return_inverse=True)
        shapely.prepare(shape)
        # The point test rules out shapes that fill a hole. The full test would traverse the whole boundary for each.
        is_covered = shapely.intersects(shape, points[root_indices])
        is_covered[is_covered] = shapely.covers(shape, shapes[root_indices[is_covered]])
        is_inside = is_covered[root_inverse]
        shapely.destroy_prepared(shape)
        # After two class changes, the shapes between these two have already resolved their overlap.
        is_resolved = is_inside & (class_change_counts[neighbours] >= 2)
        is_conflicting = (classes[neighbours] != classes[shape_index]) & ~is_resolved
        inner_indices = neighbours[is_inside]
        conflict_indices = neighbours[is_conflicting]
        is_crossing = ~is_inside[is_conflicting]
        class_change_counts[inner_indices] += classes[outermost_indices[inner_indices]] != classes[shape_index]
        outermost_indices[inner_indices] = shape_index

        parts = shapes[conflict_indices]
        overlap_areas = areas[conflict_indices]
        parts[is_crossing] = clip_to_neighbourhoods(shape, parts[is_crossing])
        overlap_areas[is_crossing] = shapely.area(
            shapely.intersection(parts[is_crossing], shapes[conflict_indices[is_crossing]])
        )
        cuts[shape_index] += shapes[conflict_indices[overlap_areas > 0]].tolist()
        is_mostly_inside = overlap_areas >= MIN_NESTED_FRACTION * areas[conflict_indices]
        is_nested = is_mostly_inside & (overlap_areas < MIN_NESTED_FRACTION * areas[shape_index])
        for index in np.flatnonzero((overlap_areas > 0) & ~is_nested):
            cuts[conflict_indices[index]].append(parts[index])
    return [
        subtract_area(shapes[index], union_areas(cuts[index])) if cuts[index] else shapes[index]
        for index in np.argsort(order)
    ]
