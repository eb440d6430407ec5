"""The time and memory of reading annotations at 1 and 10 times a typical size: nested polygons, large files, and
files that must be rejected.

python benchmarks/annotation_files.py [nesting] [files] [refusals]
"""

import argparse
import gzip
import json
import multiprocessing
import resource
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import openpyxl
import shapely
import skimage.measure
import tifffile
from histozoo import Drawn, HistozooError, open_slide
from histozoo.annotations.reading import read_annotations
from histozoo.annotations.shapes import compute_class_regions
from histozoo.cells.external import read_external_detections
from histozoo.tables.table import read_table
from PIL import Image

type Operation = Callable[[], object]  # the timed call, which each `prepare_*` function returns


def build_ring(x: float, y: float, radius: float, vertex_count: int) -> list[list[float]]:
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    points = (np.c_[np.cos(angles), np.sin(angles)] * radius + (x, y)).round(2).tolist()
    return [*points, points[0]]


def iter_gland_rings(count: int) -> Iterator[list[list[float]]]:
    column_count = int(count**0.5) + 1
    return (build_ring(100 * (index % column_count), 100 * (index // column_count), 40, 32) for index in range(count))


def prepare_glands_in_polygon(count: int, _: Path) -> Operation:
    radius = 50 * count**0.5
    stroma = Drawn(shapely.Polygon(build_ring(radius, radius, radius, 10 * count)), "stroma")
    annotations = [stroma, *(Drawn(shapely.Polygon(gland), "gland") for gland in iter_gland_rings(count))]
    return lambda: compute_class_regions(annotations)


def prepare_glands_in_holes(count: int, _: Path) -> Operation:
    gland_polygons = [shapely.Polygon(gland) for gland in iter_gland_rings(count)]
    stroma = shapely.Polygon(shapely.box(-99, -99, 1e5, 1e5).exterior, [gland.exterior for gland in gland_polygons])
    annotations = [Drawn(stroma, "stroma"), *(Drawn(gland, "gland") for gland in gland_polygons)]
    return lambda: compute_class_regions(annotations)


def prepare_concentric_polygons(count: int, _: Path) -> Operation:
    annotations = [
        Drawn(shapely.Polygon(build_ring(0, 0, 10 * 1.03**index, 32)), "ab"[index % 2]) for index in range(count)
    ]
    return lambda: compute_class_regions(annotations)


def prepare_label_image(count: int, directory: Path) -> Operation:
    column_count = int(count**0.5)
    labels = np.kron(
        np.arange(column_count**2).reshape(column_count, column_count) + 1, np.pad(np.ones((3, 3), int), 1)
    )
    tifffile.imwrite(directory / "labels.tif", labels.astype(np.uint32))
    skimage.measure.label(labels[:9, :9])  # keeps its lazy import out of the timing
    return lambda: read_annotations(directory / "labels.tif")


def prepare_text_file(path: Path, prefix: str, item: str, separator: str, suffix: str, megabytes: int) -> Operation:
    with path.open("w") as file:
        file.write(prefix + item)
        file.writelines(separator + item for _ in range(megabytes * 10**6 // len(separator + item)))
        file.write(suffix)
    return lambda: read_annotations(path)


def format_cell_feature() -> str:
    geometry = {"type": "Polygon", "coordinates": [build_ring(20_000, 20_000, 10, 32)]}
    properties = {"objectType": "detection", "measurements": {f"Measure {index}": index / 7 for index in range(10)}}
    return json.dumps({"type": "Feature", "geometry": geometry, "properties": properties})


def prepare_cell_geojson(megabytes: int, directory: Path) -> Operation:
    return prepare_text_file(directory / "a.geojson", "[", format_cell_feature(), ",", "]", megabytes)


def prepare_nested_cell_geojson(megabytes: int, directory: Path) -> Operation:
    prefix = '{"type": "Feature", "properties": {"childObjects": ['
    return prepare_text_file(directory / "a.geojson", prefix, format_cell_feature(), ",", "]}}", megabytes)


def prepare_single_polygon_geojson(megabytes: int, directory: Path) -> Operation:
    path = directory / "a.geojson"
    with path.open("w") as file:
        file.write('{"type": "Polygon", "coordinates": [[[0,0]')
        file.writelines(f",[{x},{9000 + x % 7}]" for x in range(megabytes * 10**6 // 15))
        file.write(",[99999999,0],[0,0]]]}")
    return lambda: read_annotations(path)


def prepare_imagescope_xml(megabytes: int, directory: Path) -> Operation:
    vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>\n' for x, y in build_ring(20_000, 20_000, 500, 200))
    region = f"<Region><Vertices>{vertices}</Vertices></Region>"
    prefix = "<Annotations><Annotation><Regions>"
    suffix = "</Regions></Annotation></Annotations>"
    return prepare_text_file(directory / "a.xml", prefix, region, "\n", suffix, megabytes)


def prepare_measurement_table(megabytes: int, directory: Path) -> Operation:
    header = "\t".join(["Class", "Centroid X px", "Centroid Y px", *(f"Measure {index}" for index in range(40))])
    row = "\t".join(["Tumor", *(f"{index * 1.37:.4f}" for index in range(42))])
    return prepare_text_file(directory / "a.tsv", header + "\n", row, "\n", "\n", megabytes)


def prepare_mismatched_label_image(megapixels: int, directory: Path) -> Operation:
    tile = np.zeros((1024, 1024), np.uint16)
    shape = (1024 * megapixels // 10, 10_240)
    tiles = (tile for _ in range(megapixels))
    tifffile.imwrite(directory / "a.tif", tiles, shape=shape, dtype=tile.dtype, tile=tile.shape, compression="zstd")
    Image.new("RGB", (500, 500)).save(directory / "slide.png")
    return lambda: read_external_detections(directory / "a.tif", open_slide(directory / "slide.png"), 10)


def prepare_gzipped_file(path: Path, prefix: str, item: str, megabytes: int) -> Operation:
    block = (item * (10**6 // len(item))).encode()
    with gzip.open(path, "wb", compresslevel=1) as file:
        file.write(prefix.encode())
        file.writelines(block for _ in range(megabytes))
    return lambda: read_annotations(path)


def prepare_gzipped_cell_geojson(megabytes: int, directory: Path) -> Operation:
    return prepare_gzipped_file(directory / "a.geojson.gz", "[", f"{format_cell_feature()},", megabytes)


def prepare_gzipped_string_geojson(megabytes: int, directory: Path) -> Operation:
    return prepare_gzipped_file(directory / "a.geojson.gz", '{"type": "Feature", "id": "', "a", megabytes)


def prepare_sparse_workbook(million_cells: int, directory: Path) -> Operation:
    workbook = openpyxl.Workbook()
    workbook.active.append(["slide"])
    workbook.active.cell(10**6, million_cells, "note")
    workbook.save(directory / "a.xlsx")
    return lambda: read_table(directory / "a.xlsx", [{"image": None}])


def prepare_highly_compressed_workbook(megabytes: int, directory: Path) -> Operation:
    openpyxl.Workbook().save(directory / "a.xlsx")
    with (
        zipfile.ZipFile(directory / "a.xlsx", "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/sharedStrings.xml", "w", force_zip64=True) as strings,
    ):
        strings.write(b"<sst>")
        strings.writelines(b"<si><t>" + b"a" * 10**6 + b"</t></si>" for _ in range(megabytes))
        strings.write(b"</sst>")
    return lambda: read_table(directory / "a.xlsx", [{"image": None}])


# Each case's label, its `prepare_*` function, and its typical size in that function's unit.
CASES_BY_PART = {
    "nesting": [
        ("Glands inside one polygon", prepare_glands_in_polygon, 1000),
        ("Glands that fill its holes", prepare_glands_in_holes, 1000),
        ("Concentric polygons", prepare_concentric_polygons, 100),
        ("Label image", prepare_label_image, 5000),
    ],
    "files": [
        ("GeoJSON of cells", prepare_cell_geojson, 5),
        ("GeoJSON of cells in one parent object", prepare_nested_cell_geojson, 5),
        ("GeoJSON of one polygon", prepare_single_polygon_geojson, 5),
        ("ImageScope XML", prepare_imagescope_xml, 5),
        ("Table of measurements", prepare_measurement_table, 5),
    ],
    "refusals": [
        ("Label image of the wrong size", prepare_mismatched_label_image, 200),
        ("Workbook with one distant cell", prepare_sparse_workbook, 30),
        ("Highly compressed workbook", prepare_highly_compressed_workbook, 250),
        ("Gzipped GeoJSON of cells", prepare_gzipped_cell_geojson, 1500),
        ("Gzipped GeoJSON of one string", prepare_gzipped_string_geojson, 1500),
    ],
}


def measure_case(prepare_case: Callable[[int, Path], Operation], size: int) -> str:
    with tempfile.TemporaryDirectory() as directory:
        operation = prepare_case(size, Path(directory))
        outcome = ""
        initial_peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        start_seconds = time.process_time()
        try:
            operation()
        except HistozooError:
            outcome = ", rejected"
        peak_increase_mb = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak_kb) / 1024
        return f"{size:,}: {time.process_time() - start_seconds:.2f} s, {peak_increase_mb:.0f} MB{outcome}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(CASES_BY_PART))
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="multiples of the typical size")
    arguments = parser.parse_args()
    for part in arguments.parts:
        for label, prepare_case, size in CASES_BY_PART[part]:
            results = []
            for factor in arguments.times:
                # A process's peak memory cannot be reset, so each measurement gets a new process.
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                    results.append(pool.submit(measure_case, prepare_case, size * factor).result())
            print(f"| {label} | {' | '.join(results)} |", flush=True)


if __name__ == "__main__":
    main()
