"""Conversion between annotations and Shapes or Points layers. Each layer holds one class, and has its name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import histozoo
import numpy as np
import shapely
from histozoo import Drawn
from shapely.geometry.base import BaseGeometry

from napari_histozoo.slides import LayerData, transform_to_slide

CLASS_KEY = "histozoo_class"
UNCLASSIFIED = "Unclassified"
POINT_SIZE_PX = 14


def build_class_layer(
    name: str, colour: tuple[int, ...], data: Any, layer_type: str, **extra_options: object
) -> LayerData:
    hex_colour = "#" + bytes(colour).hex()
    if layer_type == "points":
        style = {
            "face_color": hex_colour,
            "border_color": "white",
            "border_width": 0.2,
            "symbol": "diamond",
            "size": POINT_SIZE_PX,
        }
    else:
        style = {
            "face_color": f"{hex_colour}50",
            "edge_color": "#" + bytes(value // 2 for value in colour).hex(),
            "edge_width": 4,
        }
    metadata = {CLASS_KEY: colour} if name != UNCLASSIFIED else {}
    return data, {"name": name, "ndim": 2, "metadata": metadata, **style, **extra_options}, layer_type


def get_class_colour(face_colours: Any, initial_colour: Any) -> Any:
    """Return the current RGB colour of a class layer, which the user may have changed.

    `initial_colour` is None for a layer that is not a class, and is then returned as it is.
    """
    if initial_colour is None or np.ndim(face_colours) != 2 or not len(face_colours):
        return initial_colour
    return tuple(np.rint(255 * np.asarray(face_colours)[0, :3]).astype(int).tolist())


def get_class_name(layer_name: str) -> str:
    """Return `layer_name` without the suffix, such as ` [1]`, that napari adds to a duplicate name."""
    return re.sub(r" \[\d+\]$", "", layer_name).strip()


def build_annotation_layers(annotations: Iterable[Drawn]) -> list[LayerData]:
    """Return a layer for each class and geometry type. Detections become points: napari is slow with many polygons."""
    shapes = defaultdict[str, list[Any]](list)
    points = defaultdict[str, list[Any]](list)
    annotation_colours = {}
    for annotation in annotations:
        label = annotation.label or UNCLASSIFIED
        annotation_colours[label] = annotation.colour
        if annotation.is_detection or "Point" in annotation.geometry.geom_type:
            point_geometry = annotation.geometry.centroid if annotation.geometry.area else annotation.geometry
            points[label].append(shapely.get_coordinates(point_geometry)[:, ::-1])
        else:
            parts = shapely.get_parts(annotation.geometry)
            shapes[label] += [(part, annotation.name or "") for part in parts if part.length]
    labels = sorted(annotation_colours)
    colours = dict(zip(labels, histozoo.assign_class_colours(labels, annotation_colours), strict=True))
    layers = []
    for label, named_parts in shapes.items():
        if not named_parts:
            continue
        vertices = [_to_vertices(part) for part, _ in named_parts]
        options = {
            "shape_type": ["polygon" if part.area else "path" for part, _ in named_parts],
            "features": {"name": [name for _, name in named_parts]},
            "feature_defaults": {"name": ""},
        }
        layers.append(build_class_layer(label, colours[label], vertices, "shapes", **options))
    for label, centres in points.items():
        layers.append(build_class_layer(label, colours[label], np.concatenate(centres), "points"))
    return layers


def iter_layer_annotations(layer: LayerData, to_slide: np.ndarray) -> Iterator[Drawn]:
    """Yield the annotations of `layer`. `to_slide` is the affine matrix from its data to the slide's y and x."""
    data, options, layer_type = layer
    label = get_class_name(options["name"])
    features = options["features"]
    colour = get_class_colour(options["face_color"], options["metadata"].get(CLASS_KEY))
    if options["ndim"] != 2:
        raise histozoo.HistozooError(f"The layer {options['name']} has more than two dimensions.")

    if layer_type == "points":
        point_classes = np.asarray(features["class"] if "class" in features else [label] * len(data), str)
        for name in np.unique(point_classes).tolist():
            yield Drawn(
                shapely.MultiPoint(transform_to_slide(data[point_classes == name], to_slide)),
                _to_label(name),
                colour=colour,
            )
        return
    names = list(features["name"]) if "name" in features else [""] * len(data)
    for vertices, shape_type, name in zip(data, options["shape_type"], names, strict=True):
        yield Drawn(
            _to_geometry(transform_to_slide(vertices, to_slide), shape_type),
            _to_label(label),
            name=name or None,
            colour=colour,
        )


def _to_label(name: str) -> str | None:
    return None if name in (UNCLASSIFIED, "") else name


def _to_vertices(part: BaseGeometry) -> np.ndarray:
    """Return the y and x of the vertices. napari encodes a hole as a ring joined to the exterior by a doubled edge."""
    if not isinstance(part, shapely.Polygon):
        return shapely.get_coordinates(part)[:, ::-1]
    exterior, *holes = (shapely.get_coordinates(ring) for ring in shapely.get_rings(shapely.orient_polygons(part)))
    return np.concatenate([exterior, *(np.r_[hole, exterior[:1]] for hole in holes)])[:-1, ::-1]


def _to_geometry(vertices: np.ndarray, shape_type: str) -> BaseGeometry:
    if shape_type in ("line", "path") or len(vertices) < 3:
        return shapely.LineString(vertices)
    if shape_type == "ellipse":  # napari stores the corners of its bounding box
        angles = np.linspace(0, 2 * np.pi, 96, endpoint=False)
        semi_axes = (vertices[[1, 3]] - vertices[0]) / 2
        vertices = vertices.mean(axis=0) + np.c_[np.cos(angles), np.sin(angles)] @ semi_axes
    return shapely.make_valid(shapely.Polygon(vertices), method="structure", keep_collapsed=False)
