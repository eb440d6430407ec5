"""Merged class regions as GeoJSON that QuPath 0.4 to 0.7 imports, and as the regions of interest of another run."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.overlaps import union_areas
from histozoo.annotations.reading import stream_annotations
from histozoo.annotations.regions import Roi, read_roi
from histozoo.annotations.tracing import trace_labels
from histozoo.annotations.writing import open_feature_file
from histozoo.results.directories import read_summary
from histozoo.results.plots.class_map import ClassMap
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.slides.slide import Slide
from histozoo.utils.colours import Colour
from histozoo.utils.memory_paths import MemoryPath

REGION_FILE_NAME = "objects.geojson.gz"


def read_slide_regions(path: Path, slide: Slide) -> Roi:
    """Read `path`, which is an annotation file or the result directory of `slide`."""
    summary = None if isinstance(path, MemoryPath) else read_summary(path)
    if summary is None:
        return read_roi(path, slide.path, slide.size)
    parts = defaultdict(list)
    for annotation in stream_annotations(path / REGION_FILE_NAME):
        parts[annotation.label].append(annotation.geometry)
    # A class that is absent from the slide is an empty region, so that every slide has the same regions.
    regions = {name: union_areas(parts[name.strip()]) for name in summary.included_classes}
    return Roi(
        dict(sorted(regions.items(), key=lambda entry: (-entry[1].area, entry[0]))),
        covers_tissue=True,
        is_ood=bool(summary.mostly_unfamiliar),
    )


def measure_tissue_area(region: BaseGeometry, tissue: TissueMask) -> float:
    """Return the tissue area inside `region`, in full-resolution pixels."""
    if region.is_empty:
        return 0
    coverage, y_edges, x_edges = tissue.crop_to_bounds(region.bounds)
    regions_by_coverage = trace_labels(coverage.astype(np.int32) - 1, y_edges, x_edges)
    return sum(region.intersection(shape).area * (label + 1) / 255 for label, shape in regions_by_coverage.items())


def write_regions(path: Path, class_map: ClassMap, run_id: str) -> None:
    """Write the merged tiles of each class."""
    regions = trace_labels(class_map.labels, class_map.grid.y_edges, class_map.grid.x_edges)
    measurements = {label: {"Tiles": int((class_map.labels == label).sum())} for label in regions}
    write_class_annotations(path, regions, class_map.classes, measurements, run_id)


def write_class_annotations(
    path: Path,
    regions: Mapping[int, BaseGeometry],
    classes: Mapping[str, Colour],
    measurements: Mapping[int, Mapping[str, float]],
    run_id: str,
) -> None:
    """Write an annotation for each class index in `regions`. The same run gives the same ids."""
    classifications = [{"name": name, "color": colour} for name, colour in classes.items()]
    properties = (
        {"objectType": "annotation", "classification": classifications[label], "measurements": measurements[label]}
        for label in regions
    )
    with open_feature_file(path, run_id) as append:
        append(list(regions.values()), properties)
