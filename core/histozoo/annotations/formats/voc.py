"""Pascal VOC's XML, which holds the boxes of one image, and the polygons that some tools add to it."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.annotation_file import AnnotationFile, FormatMismatchError
from histozoo.annotations.formats.source_image import SourceImage
from histozoo.annotations.shapes import Drawn, make_box, make_polygon
from histozoo.utils.errors import HistozooError


def read_voc(file: AnnotationFile, root: Element) -> Iterator[Drawn]:
    """Return the objects below `root` as annotations, each with its name as the class."""
    if all(root.find(tag) is None for tag in ("filename", "size", "object")):
        raise FormatMismatchError
    width, height = (float(root.findtext(f"size/{tag}", "").strip() or 0) for tag in ("width", "height"))
    source = SourceImage(root.findtext("filename", "").strip(), width, height)
    annotations = (
        Drawn(_make_geometry(file.path, element), element.findtext("name", "").strip() or None)
        for element in root.iterfind("object")
        if element.findtext("deleted", "").strip() != "1"  # the LabelMe website keeps deleted objects
    )
    return source.scale_annotations(file, annotations)


def _make_geometry(path: Path, element: Element) -> BaseGeometry:
    # A vertex is <pt><x/><y/></pt> on the LabelMe website, and <x1/><y1/> in Roboflow's export.
    vertices = [child for child in element.iterfind("polygon//*") if child.tag.rstrip("0123456789") in ("x", "y")]
    if vertices:
        x, y = ([float(child.text or "") for child in vertices if child.tag.startswith(axis)] for axis in "xy")
        return make_polygon(np.column_stack([x, y]))
    box = element.find("bndbox")
    if box is None:
        raise HistozooError(f"{path} has an object with no <bndbox> or <polygon>. Export it as COCO JSON instead.")
    return make_box(np.array([[float(box.findtext(axis + end, "")) for axis in "xy"] for end in ("min", "max")]))
