"""QuPath's objects: reading its annotations, and converting a result to objects that a later run recognises."""

import gzip
import json
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import histozoo
import numpy as np
import shapely
from histozoo import Drawn
from shapely.geometry import mapping as to_geojson_geometry
from shapely.geometry import shape as from_geojson_geometry
from shapely.geometry.base import BaseGeometry

from histozoo_qupath.menu.images import ImageMapping

# The metadata of a generated object. `HistozooSession.groovy` reads the first key.
TASK_KEY = "histozoo task"
MODEL_KEY = "histozoo model"
CLASS_KEY = "histozoo class"
AREA_KEY = "histozoo area px"
PRECISION_PX = 0.01  # QuPath's grid
OBJECTS_PER_BATCH = 1024

type Properties = dict[str, Any]
type Feature = tuple[BaseGeometry, Properties]


@dataclass(frozen=True)
class Annotation:
    id: str
    z: int
    drawn: Drawn
    properties: Properties

    @property
    def is_generated(self) -> bool:
        """Whether it is a pixel model's region that the user has not unlocked, reclassified or reshaped."""
        metadata = self.properties.get("metadata", {})
        if not (self.properties.get("isLocked") and AREA_KEY in metadata):
            return False
        geometry = self.drawn.geometry
        has_same_area = abs(geometry.area - float(metadata[AREA_KEY])) <= PRECISION_PX * geometry.length
        return has_same_area and _split_class(self.drawn.label or "") == _split_class(metadata.get(CLASS_KEY, ""))


def _split_class(name: str) -> list[str]:
    """QuPath reads colons as separators of derived classes, and normalises the spaces around them."""
    return [part.strip() for part in name.split(":")]


def read_annotations(path: Path) -> list[Annotation]:
    features = json.loads(path.read_bytes())["features"]
    drawn_annotations = histozoo.stream_annotations(path) if features else []
    return [
        Annotation(feature["id"], feature["geometry"].get("plane", {}).get("z", 0), drawn, feature["properties"])
        for feature, drawn in zip(features, drawn_annotations, strict=True)
    ]


def parse_z_index(options: dict[str, Any]) -> int | None:
    """Return QuPath's index of the plane that the option `plane` selects, or None if it selects no single plane."""
    plane = str(options.get("plane", ""))
    return int(plane) - 1 if plane.isdecimal() else None


def write_slide_annotations(path: Path, annotations: Iterable[Drawn], mapping: ImageMapping) -> None:
    """Write `annotations` in the slide's coordinates, without their parts outside QuPath's image."""
    visible_annotations = (
        replace(drawn, geometry=mapping.transform_to_slide(drawn.geometry.intersection(mapping.bounds)))
        for drawn in annotations
    )
    histozoo.write_annotations(path, visible_annotations)


def iter_tiles(result_directory: Path, mapping: ImageMapping) -> Iterator[Feature]:
    summary, predictions = histozoo.read_result(result_directory)
    assert predictions.square
    names = [f"Probability: {name}" for name in predictions.class_names]
    labels = predictions.labels
    # Unreadable tiles have no class. The summary's warning reports them.
    for indices in map(list, batched(np.flatnonzero(labels >= 0), OBJECTS_PER_BATCH, strict=False)):
        corners = predictions.places[indices]
        boxes = shapely.box(*corners.T, *(corners + predictions.square[::-1]).T)
        boxes = shapely.intersection(mapping.transform_to_qupath(boxes), mapping.bounds)
        for index, box in zip(indices, boxes, strict=True):
            label = labels[index]
            measurements = dict(zip(names, predictions.probabilities[index].tolist(), strict=True))
            if summary.mostly_unfamiliar is not None:
                measurements["Unfamiliar"] = int(predictions.unfamiliar[index])
            classification = {"name": predictions.class_names[label], "color": predictions.colours[label]}
            yield box, {"objectType": "tile", "classification": classification, "measurements": measurements}


def iter_result_objects(result_directory: Path, mapping: ImageMapping) -> Iterator[Feature]:
    """Yield the cells or class regions in `objects.geojson.gz`, which has a line for each."""
    with gzip.open(result_directory / "objects.geojson.gz") as file:
        feature_lines = (line.rstrip(b",\n") for line in file if line.startswith(b'{"type":"Feature",'))
        for lines in batched(feature_lines, OBJECTS_PER_BATCH, strict=False):
            features = list(map(json.loads, lines))
            geometries = mapping.transform_to_qupath([from_geojson_geometry(item["geometry"]) for item in features])
            yield from zip(geometries, (feature["properties"] for feature in features), strict=True)


def add_metadata(features: Iterable[Feature], task: str, model_name: str) -> Iterator[Feature]:
    for geometry, properties in features:
        yield geometry, properties | {"metadata": {TASK_KEY: task, MODEL_KEY: model_name}}


def clip_regions(regions: Iterable[Feature], area: BaseGeometry) -> Iterator[Feature]:
    """Yield the part of each of `regions` inside `area`, with what `Annotation.is_generated` compares."""
    for geometry, properties in regions:
        parts = shapely.get_parts(shapely.intersection(geometry, area, grid_size=PRECISION_PX))
        region = shapely.MultiPolygon([part for part in parts if part.area])
        if not region.is_empty:
            classification = properties["classification"]
            class_name = classification.get("name") or ": ".join(classification["names"])
            metadata = properties["metadata"] | {CLASS_KEY: class_name, AREA_KEY: f"{region.area:.2f}"}
            yield region, properties | {"isLocked": True, "metadata": metadata}


def format_feature(geometry: BaseGeometry, properties: Properties, z: int) -> str:
    """Return one line of GeoJSON. A detection's id depends only on its type and position, so a rerun repeats it."""
    object_type = properties["objectType"]
    position = f"{object_type} {z} {geometry.bounds}"
    feature = {
        "type": "Feature",
        "id": str(uuid.uuid4() if object_type == "annotation" else uuid.uuid5(uuid.NAMESPACE_OID, position)),
        "geometry": {**to_geojson_geometry(geometry), "plane": {"c": -1, "z": z, "t": 0}},
        "properties": properties,
    }
    return json.dumps(feature, separators=(",", ":")) + "\n"
