"""GeoJSON as QuPath 0.2 to 0.7 exports it."""

from collections.abc import Iterator
from typing import Any

import shapely.geometry

from histozoo.annotations.shapes import Drawn, make_valid

GEOMETRY_TYPES = (
    "Polygon",
    "MultiPolygon",
    "Point",
    "MultiPoint",
    "LineString",
    "MultiLineString",
    "GeometryCollection",
)
TILE_TYPES = ("tile", "PathTileObject")
DETECTION_TYPES = ("detection", "cell", "PathDetectionObject", "PathCellObject", *TILE_TYPES)
MAX_DEPTH = 100  # levels of objects within objects


def is_geojson(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in ("FeatureCollection", "Feature", *GEOMETRY_TYPES)


def iter_annotations(item: dict[str, Any], depth: int = 1) -> Iterator[Drawn]:
    if depth > MAX_DEPTH:
        raise RecursionError
    properties = item.get("properties") or {}
    geometry = item if item["type"] in GEOMETRY_TYPES else item.get("geometry")
    if geometry:
        # 0.2 has the type as the id, 0.3 as object_type, later versions as objectType.
        object_type = properties.get("objectType") or properties.get("object_type") or item.get("id")
        name = str(properties.get("name") or "").strip() or None
        # A QuPath cell is its nucleus, expanded by an estimated cytoplasm.
        shape = make_valid(shapely.geometry.shape(item.get("nucleusGeometry") or geometry))
        yield Drawn(
            shape,
            _get_class_name(properties),
            is_detection=object_type in DETECTION_TYPES,
            name=name,
            colour=_get_colour(properties),
            is_tile=object_type in TILE_TYPES,
        )
    for child in item.get("features") or properties.get("childObjects") or []:
        yield from iter_annotations(child, depth + 1)


def _get_class_name(properties: dict[str, Any]) -> str | None:
    classification = properties.get("classification") or {}
    if isinstance(classification, str):
        return classification.strip()
    return str(classification.get("name") or ": ".join(classification.get("names", []))).strip() or None


def _get_colour(properties: dict[str, Any]) -> tuple[int, int, int] | None:
    match properties.get("classification"):
        case {"color": [red, green, blue, *_]} if all(channel in range(256) for channel in (red, green, blue)):
            return int(red), int(green), int(blue)
        case {"colorRGB": int(packed)}:
            return packed >> 16 & 255, packed >> 8 & 255, packed & 255
    return None
