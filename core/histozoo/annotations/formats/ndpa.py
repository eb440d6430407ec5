"""The annotations of Hamamatsu's NDP.view, which are in nanometres from the centre of the glass slide."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np
import shapely
import tifffile
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.annotation_file import AnnotationFile
from histozoo.annotations.formats.xml import parse_hex_colour
from histozoo.annotations.formats.xml_tree import XmlTree
from histozoo.annotations.shapes import Drawn, make_polygon, make_valid
from histozoo.slides.discovery import list_aliases
from histozoo.utils.errors import HistozooError

OFFSET_TAGS = (65422, 65423)  # x and y of the scan's centre, from the centre of the glass slide


def read_ndpa(file: AnnotationFile) -> Iterator[Drawn]:
    """Read each annotation, with its title as both its class and its name."""
    tree = XmlTree(file, {"annotations": (("point",), lambda point: [*_read_point(point), 0])})
    annotations = [
        (view, annotation) for view in tree.root.iter("ndpviewstate") for annotation in view.iterfind("annotation")
    ]
    if not annotations:
        return
    metadata = file.require_image_metadata()
    offset = _read_scan_offset(file) if metadata.path.suffix.lower() in (".ndpi", ".ndpis") else None
    if offset is None or metadata.mpp is None:
        raise HistozooError(
            f"{file.path} needs the NDPI file that it was drawn on: {metadata.path} does not store the scan's position."
        )
    pixel_size_nm = 1000 * metadata.mpp
    image_centre = np.divide(metadata.size[::-1], 2)
    for view, annotation in annotations:
        unit = view.findtext("coordformat", "nanometers").strip()
        if unit != "nanometers":
            raise HistozooError(f"{file.path} is in '{unit}', and not in nanometers. Save it again from NDP.view2.")
        shape = shapely.transform(
            _make_geometry(annotation, tree.get_points(annotation)),
            lambda xy: (xy - offset) / pixel_size_nm + image_centre,
        )
        title = view.findtext("title", "").strip() or None
        yield Drawn(make_valid(shape), title, name=title, colour=parse_hex_colour(annotation.get("color", "")))


def _read_scan_offset(file: AnnotationFile) -> np.ndarray | None:
    with tifffile.TiffFile(list_aliases(file.require_image_metadata().path)[-1]) as tiff:
        values = [tiff.pages.first.tags.valueof(code) for code in OFFSET_TAGS]
    # Signed 32-bit integers, whichever type the tags declare.
    return None if None in values else np.array([(int(value) + 2**31) % 2**32 - 2**31 for value in values])


def _read_point(element: Element, suffix: str = "") -> list[float]:
    return [float(element.findtext(axis + suffix, "")) for axis in "xy"]


def _make_geometry(annotation: Element, points: np.ndarray) -> BaseGeometry:
    if len(points):
        is_open = annotation.findtext("closed", "1").strip() == "0" and len(points) > 1
        return shapely.LineString(points) if is_open else make_polygon(points)
    if annotation.find("x1") is not None:  # a ruler or an arrow
        return shapely.LineString([_read_point(annotation, "1"), _read_point(annotation, "2")])
    if annotation.find("x") is None:
        return shapely.Polygon()
    centre = make_valid(shapely.Point(_read_point(annotation)))
    radius = float(annotation.findtext("radius", "0"))
    return centre.buffer(radius) if radius else centre
