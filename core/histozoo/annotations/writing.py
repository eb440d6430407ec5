"""Annotations as GeoJSON that QuPath 0.4 to 0.7 imports."""

import gzip
import json
import struct
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from histozoo.annotations.roi_sets import is_generated_set, write_roi_set
from histozoo.annotations.shapes import Drawn, make_valid
from histozoo.utils.colours import assign_class_colours
from histozoo.utils.files import StrPath, check_extension, check_output_file, write_atomically

PRECISION_PX = 0.01  # QuPath snaps to this grid, and rejects the whole file if a polygon then intersects itself
FEATURES_PER_WRITE = 1000
GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # RFC 1952: deflate, with no file name and no time


# GeoJSON allows foreign members such as "generator". QuPath drops it on export.
GENERATED_HEADER = b'{"type":"FeatureCollection","generator":"histozoo","features":['
DEFAULT_HEADER = b'{"type":"FeatureCollection","features":['

FeatureAppender = Callable[[Any, Iterable[Mapping[str, object]]], None]


def write_annotations(path: StrPath, objects: Iterable[Drawn]) -> None:
    """Write annotations as GeoJSON for QuPath, or as a RoiSet.zip for Fiji. `train` reads both. Polygons are repaired.

    Parameters
    ----------
    path : path
        The .geojson, .geojson.gz or .zip file to write.
    objects : list of Drawn
        Each with a Shapely geometry in full-resolution pixels, and its class.

    Examples
    --------
    >>> import shapely
    >>> histozoo.write_annotations("regions.geojson", [histozoo.Drawn(shapely.box(0, 0, 200, 100), "tumour")])
    """
    check_extension(Path(path), ".geojson", ".geojson.gz", ".json", ".json.gz", ".zip")
    check_output_file(Path(path))
    objects = list(objects)
    labels = sorted({annotation.label for annotation in objects if annotation.label})
    annotation_colours = {annotation.label or "": annotation.colour for annotation in objects if annotation.colour}
    colours = dict(zip(labels, assign_class_colours(labels, annotation_colours), strict=True))
    if Path(path).suffix.lower() == ".zip":
        coloured_annotations = (
            replace(annotation, colour=annotation.colour or colours.get(annotation.label or ""))
            for annotation in objects
        )
        write_roi_set(Path(path), coloured_annotations, comment=b"")
        return
    geometries = []
    all_properties = []
    for annotation in normalize_geometries(objects):
        properties: dict[str, object] = {"objectType": "detection" if annotation.is_detection else "annotation"}
        if annotation.label:
            properties["classification"] = {
                "name": annotation.label,
                "color": annotation.colour or colours[annotation.label],
            }
        if annotation.name:
            properties["name"] = annotation.name
        geometries.append(annotation.geometry)
        all_properties.append(properties)
    with open_feature_file(Path(path), "".join(part.wkb_hex for part in geometries), DEFAULT_HEADER) as append_features:
        append_features(geometries, all_properties)


def normalize_geometries(annotations: Iterable[Drawn]) -> Iterator[Drawn]:
    """Yield the annotations as GeoJSON stores them: valid, rounded to `PRECISION_PX`, and with collections split."""
    for annotation in annotations:
        shape = shapely.set_precision(make_valid(annotation.geometry), PRECISION_PX)
        parts = shapely.get_parts(shape) if shape.geom_type == "GeometryCollection" else [shape]
        yield from (replace(annotation, geometry=part) for part in parts if not part.is_empty)


class EncodedFeatures(NamedTuple):
    text: bytes
    stored_bytes: bytes
    """`text`, or in a gzip file its deflate blocks."""


class FeatureEncoder:
    """Encodes batches of the features of the file `path` independently. The same `seed` gives the same ids."""

    def __init__(self, path: Path, seed: str) -> None:
        self.path = path
        self._is_zipped = path.suffix.lower() == ".gz"
        self._id_prefix = str(uuid.uuid5(uuid.NAMESPACE_OID, seed))[:-8]

    def encode_features(
        self, first_index: int, geometries: Any, all_properties: Iterable[Mapping[str, object]]
    ) -> EncodedFeatures:
        """Encode `geometries`, each with its properties. `first_index` is the number of features before them."""
        encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
        # The geometry stays text: as lists it would take many times the memory.
        texts = shapely.to_geojson(shapely.orient_polygons(np.array(geometries, object)))
        features = (
            f'{"," if number else ""}\n{{"type":"Feature","id":"{self._id_prefix}{number:08x}",'
            f'"geometry":{geometry},"properties":{encode_json(properties)}}}'
            for number, (geometry, properties) in enumerate(zip(texts, all_properties, strict=True), first_index)
        )
        return self._encode_text("".join(features).encode())

    @contextmanager
    def open_file(self, header: bytes = GENERATED_HEADER) -> Iterator[Callable[[EncodedFeatures], None]]:
        """Yield a function that appends a batch. As with pigz, the batches form a single gzip member."""
        checksum = 0
        size = 0

        def append_batch(batch: EncodedFeatures) -> None:
            nonlocal checksum, size
            checksum = zlib.crc32(batch.text, checksum)
            size += len(batch.text)
            file.write(batch.stored_bytes)

        with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
            if self._is_zipped:
                file.write(GZIP_HEADER)
            append_batch(self._encode_text(header))
            yield append_batch
            append_batch(self._encode_text(b"\n]}\n", zlib.Z_FINISH))
            if self._is_zipped:
                file.write(struct.pack("<2I", checksum, size % 2**32))

    def _encode_text(self, text: bytes, flush_mode: int = zlib.Z_SYNC_FLUSH) -> EncodedFeatures:
        if not self._is_zipped:
            return EncodedFeatures(text, text)
        compressor = zlib.compressobj(2, wbits=-zlib.MAX_WBITS)
        return EncodedFeatures(text, compressor.compress(text) + compressor.flush(flush_mode))


@contextmanager
def open_feature_file(path: Path, seed: str, header: bytes = GENERATED_HEADER) -> Iterator[FeatureAppender]:
    """Yield a function that appends geometries, each with its properties. The same `seed` gives the same ids."""
    encoder = FeatureEncoder(path, seed)
    feature_count = 0

    def append_features(geometries: Any, all_properties: Iterable[Mapping[str, object]]) -> None:
        nonlocal feature_count
        for batch in batched(zip(geometries, all_properties, strict=True), FEATURES_PER_WRITE, strict=False):
            append_batch(encoder.encode_features(feature_count, *zip(*batch, strict=True)))
            feature_count += len(batch)

    with encoder.open_file(header) as append_batch:
        yield append_features


def is_generated(path: Path) -> bool:
    """Return whether histozoo wrote `path` as a result, as opposed to manual annotations."""
    if path.suffix.lower() == ".zip":
        return is_generated_set(path)
    is_zipped = path.suffix.lower() == ".gz"
    with suppress(OSError, EOFError), gzip.open(path) if is_zipped else path.open("rb") as file:
        return file.read(len(GENERATED_HEADER)) == GENERATED_HEADER
    return False
