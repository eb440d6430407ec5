"""LabelMe's JSON, which holds the shapes of one image."""

import base64
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.annotation_file import AnnotationFile
from histozoo.annotations.formats.masks import check_pixel_count, trace_binary_mask
from histozoo.annotations.formats.source_image import SourceImage
from histozoo.annotations.shapes import IGNORE_CLASS, Drawn, make_box, make_ellipse, make_line, make_polygon, make_valid
from histozoo.utils.errors import HistozooError

IGNORE_LABEL = "__ignore__"  # LabelMe's counterpart of QuPath's Ignore*


def is_labelme(item: Any) -> bool:
    if not (isinstance(item, dict) and isinstance(item.get("shapes"), list)):
        return False
    shapes = item["shapes"]
    return "imagePath" in item or (bool(shapes) and all(_is_shape(shape) for shape in shapes))


def read_shapes(file: AnnotationFile, document: dict[str, Any]) -> Iterator[Drawn]:
    """Return the shapes of `document` as annotations, each with its label as the class."""
    width, height = (float(document.get(key) or 0) for key in ("imageWidth", "imageHeight"))
    source = SourceImage(document.get("imagePath") or "", width, height)
    annotations = (Drawn(_make_geometry(file.path, shape), _get_label(shape)) for shape in document["shapes"])
    return source.scale_annotations(file, annotations)


def _is_shape(shape: Any) -> bool:
    return isinstance(shape, dict) and "label" in shape and "points" in shape


def _get_label(shape: dict[str, Any]) -> str | None:
    label = "" if shape.get("label") is None else str(shape["label"]).strip()
    return IGNORE_CLASS if label == IGNORE_LABEL else label or None


def _make_geometry(path: Path, shape: dict[str, Any]) -> BaseGeometry:
    points = np.array(shape["points"], float).reshape(len(shape["points"]), 2)
    match shape.get("shape_type") or "polygon":
        case "rectangle" if len(points) == 2:
            return make_box(points)
        case "polygon" | "rectangle" | "oriented_rectangle" | "rotation":  # X-AnyLabeling stores four corners
            return make_polygon(points)
        case "circle":
            centre, edge_point = points
            radius = np.hypot(*(edge_point - centre))
            return make_ellipse(np.array([centre - radius, centre + radius]))
        case "point" | "points":
            return make_valid(shapely.Point(points[0]) if len(points) == 1 else shapely.MultiPoint(points))
        case "line" | "linestrip":
            return make_line(points)
        case "mask":
            with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as image:
                check_pixel_count(path, image.width * image.height)
                mask = np.asarray(image.convert("L")) > 0
            return trace_binary_mask(path, mask, round(points[0, 0]), round(points[0, 1]))
        case shape_type:
            raise HistozooError(
                f"{path} has a shape of the type '{shape_type}', which histozoo does not read. Draw it as a polygon."
            )
