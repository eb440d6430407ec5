"""The XML of ASAP, Aperio ImageScope, HALO and Fiji's Cell Counter. Pascal VOC is delegated to `voc`."""

import re
from collections.abc import Iterator
from itertools import compress, islice
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.annotation_file import AnnotationFile, FormatMismatchError
from histozoo.annotations.formats.source_image import get_image_key
from histozoo.annotations.formats.voc import read_voc
from histozoo.annotations.formats.xml_tree import XmlTree
from histozoo.annotations.overlaps import union_areas
from histozoo.annotations.shapes import (
    IGNORE_CLASS,
    Drawn,
    make_box,
    make_ellipse,
    make_line,
    make_polygon,
    make_valid,
    sample_closed_spline,
)
from histozoo.utils.colours import Colour

ASAP_AREA_TYPES = ("polygon", "rectangle", "spline")
ASAP = "ASAP_Annotations"
IMAGESCOPE = "Annotations"
CELL_COUNTER = "CellCounter_Marker_File"
VOC = "annotation"
# HALO has ImageScope's layout. It names the types of regions, which ImageScope numbers.
RECTANGLE_TYPES = ("1", "Rectangle")
ELLIPSE_TYPES = ("2", "Ellipse")
LINE_TYPES = ("3", "4", "Ruler")
HALO_PIN = "Pin"
IMAGE_NAME_TAGS = ("Image_Filename", "filename")
HEADER_ELEMENT_COUNT = 12


def read_xml(file: AnnotationFile) -> Iterator[Drawn]:
    vertices = {
        ASAP: (("Coordinate",), _read_vertex),
        IMAGESCOPE: (("Vertex", "V"), _read_vertex),
        CELL_COUNTER: None,
        VOC: None,
    }
    tree = XmlTree(file, vertices)
    if tree.root.tag == VOC:
        return read_voc(file, tree.root)
    readers = {ASAP: _read_asap, IMAGESCOPE: _read_imagescope, CELL_COUNTER: _read_cell_counter}
    return readers[tree.root.tag](tree)


def read_image_keys(path: Path) -> set[str]:
    """Return the key of the image that a Cell Counter or Pascal VOC file names at its start."""
    with path.open("rb") as file:
        for _, element in islice(ElementTree.iterparse(file), HEADER_ELEMENT_COUNT):
            if element.tag in IMAGE_NAME_TAGS and element.text:
                return {get_image_key(element.text.removeprefix("Counter Window - ").strip())}
    return set()


def parse_hex_colour(text: str) -> Colour | None:
    return _unpack_colour(int(text[1:], 16), "big") if re.fullmatch(r"#[0-9a-fA-F]{6}", text) else None


def _read_cell_counter(tree: XmlTree) -> Iterator[Drawn]:
    """Yield the markers, each with its type's name as the class. Older versions only number the types."""
    for marker_type in tree.root.iter("Marker_Type"):
        label = marker_type.findtext("Name", "").strip() or f"Type {marker_type.findtext('Type', '').strip()}"
        for marker in marker_type.iter("Marker"):
            coordinates = [float(marker.findtext(f"Marker{axis}", "")) for axis in "XY"]
            yield Drawn(make_valid(shapely.Point(coordinates)), label)


def _read_vertex(vertex: Element) -> list[float]:
    # ASAP and ImageScope write the decimal separator of the computer's locale.
    return [*(float(vertex.attrib[axis].replace(",", ".")) for axis in "XY"), int(vertex.get("Order", 0))]


def _unpack_colour(packed: int, byte_order: Literal["big", "little"]) -> Colour:
    red, green, blue = (packed & 0xFFFFFF).to_bytes(3, byte_order)
    return red, green, blue


def _read_asap(tree: XmlTree) -> Iterator[Drawn]:
    """Yield the annotations, each with its group as the class."""
    colours = {group.get("Name", "").strip(): group.get("Color", "") for group in tree.root.iter("Group")}
    for annotation in tree.root.iterfind("Annotations/Annotation"):
        points = tree.get_points(annotation)
        annotation_type = annotation.get("Type", "").lower()
        group = annotation.get("PartOfGroup", "None").strip()
        if annotation_type == "spline" and len(points) > 2:
            points = sample_closed_spline(points)
        name = annotation.get("Name", "").strip()
        colour = colours.get(group, "")
        yield Drawn(
            make_polygon(points) if annotation_type in ASAP_AREA_TYPES else shapely.MultiPoint(points),
            None if group == "None" else group,
            name=None if re.fullmatch(r"(Annotation \d+|_\d+)?", name) else name,  # ASAP's own numbering
            colour=parse_hex_colour(colour),
        )


def _read_imagescope(tree: XmlTree) -> Iterator[Drawn]:
    """Yield the regions. The class is the layer's name or description, or else the region's. Negative ones are holes.

    A HALO layer of negative regions alone has nothing to cut, and is excluded from the other layers.
    """
    if len(tree.root) and all(tree.root.find(f"Annotation[{part}]") is None for part in ("Regions", "@LineColor")):
        raise FormatMismatchError  # another program's file with the same root tag
    for layer in tree.root.iterfind("Annotation"):
        regions = layer.findall("Regions/Region")
        shapes = np.array([_make_geometry(region, tree.get_points(region)) for region in regions], object)
        is_hole = np.array([region.get("NegativeROA") == "1" for region in regions], bool)
        if is_hole.all() and all(region.get("Type", "").isalpha() for region in regions):
            yield from (Drawn(shape, IGNORE_CLASS) for shape in shapes)
            continue
        areas = _subtract_holes(shapes[~is_hole], shapes[is_hole])
        line_colour = layer.get("LineColor", "")
        colour = _unpack_colour(int(line_colour), "little") if line_colour.isdecimal() else None
        name = layer.get("Name", "").strip()
        label = (_read_description(layer) if re.fullmatch(r"(Layer \d+)?", name) else None) or name
        for region, area in zip(compress(regions, ~is_hole), areas, strict=True):
            text = region.get("Text", "").strip() or None
            yield Drawn(area, label or text or _read_description(region), name=text, colour=colour)


def _subtract_holes(shapes: np.ndarray, holes: np.ndarray) -> Iterator[BaseGeometry]:
    """Subtract `holes` from each of `shapes`. A shape that lies entirely inside a hole is not cut by it."""
    shapely.prepare(holes)
    tree = shapely.STRtree(holes)
    for shape in shapes:
        nearby_holes = holes[tree.query(shape)]
        yield shape.difference(union_areas(nearby_holes[~shapely.covers(nearby_holes, shape)]))


def _read_description(element: Element) -> str | None:
    """Read the attribute Description, which some people rename instead of filling it in."""
    for attribute in element.iterfind("Attributes/Attribute"):
        name = attribute.get("Name", "").strip()
        value = attribute.get("Value", "").strip()
        if value and (name.casefold() == "description" or (element.tag == "Region" and name == "1")):
            return value
        if element.tag == "Annotation" and attribute.get("Id") == "0" and not value and name != "Description":
            return name or None
    return None


def _make_geometry(region: Element, points: np.ndarray) -> BaseGeometry:
    region_type = region.get("Type", "")
    if region_type in ELLIPSE_TYPES and len(points) == 2:
        return make_ellipse(points)
    if region_type in RECTANGLE_TYPES and len(points) == 2:
        return make_box(points)
    if region_type == HALO_PIN:
        return make_valid(shapely.MultiPoint(points))
    is_open = region.get("HasEndcaps") == "1" and not np.array_equal(points[:1], points[-1:])
    return make_line(points) if is_open or region_type in LINE_TYPES else make_polygon(points)
