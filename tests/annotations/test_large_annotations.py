"""Class areas of many, nested or large polygons, and size limits that apply before a file is parsed."""

import json
import zipfile

import histozoo
import numpy as np
import openpyxl
import pytest
import shapely
import tifffile
from helpers.data import get_data_path
from histozoo import HistozooError
from histozoo.annotations.formats import json_stream
from histozoo.annotations.overlaps import clip_to_neighbourhoods, subtract_area
from histozoo.annotations.reading import read_annotations
from histozoo.annotations.shapes import Drawn, compute_class_regions
from histozoo.annotations.tracing import trace_labels
from histozoo.cells import external
from histozoo.tables.table import read_table
from histozoo.utils import raw_tables
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image


def compute_reference_areas(annotations):
    """Return each class's area by the manual's overlap rule, comparing every pair of `annotations`."""
    areas = {annotation.label: shapely.Polygon() for annotation in annotations}
    for annotation in annotations:
        remainder = annotation.geometry
        for other_geometry in (other.geometry for other in annotations if other.label != annotation.label):
            overlap_area = (annotation.geometry & other_geometry).area
            is_nested = 0.95 * annotation.geometry.area <= overlap_area < 0.95 * other_geometry.area
            if not is_nested:
                remainder -= other_geometry
        areas[annotation.label] |= remainder
    return areas


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1))
def test_nested_areas_match_pairwise_reference(seed):
    rng = np.random.default_rng(seed)
    radii = 100 * np.cumprod(rng.uniform(0.8, 1, 12))
    nested_discs = [
        shapely.Point(rng.normal(0, 1.5, 2)).buffer(radius, quad_segs=rng.choice([2, 60])) for radius in radii
    ]
    small_discs = shapely.buffer(shapely.points(rng.uniform(-100, 100, (15, 2))), rng.uniform(2, 20, 15), quad_segs=2)
    shapes = [*nested_discs[1:], nested_discs[0] - small_discs[0], *small_discs, small_discs[1]]
    annotations = [Drawn(shape, rng.choice(["a", "b", "c"]).item()) for shape in shapes]
    actual = compute_class_regions(annotations).by_class
    for label, expected in compute_reference_areas(annotations).items():
        assert (actual[label] ^ expected).area < 1e-6


def test_deeply_nested_rings_keep_their_classes():
    sizes = 1.1 ** np.arange(100)
    annotations = [Drawn(shapely.box(0, 0, size, size), "ab"[index % 2]) for index, size in enumerate(sizes)]
    actual = compute_class_regions(annotations).by_class
    ring_areas = np.diff(sizes**2, prepend=0)
    for start, label in enumerate("ab"):
        part_areas = shapely.area(shapely.get_parts(actual[label]))
        np.testing.assert_allclose(np.sort(part_areas), np.sort(ring_areas[start::2]))


def test_clipped_parts_preserve_intersections():
    """The part of an area near a shape has few vertices, and the same intersection with that shape."""
    disc = shapely.Point(0, 0).buffer(1000, quad_segs=1000)
    angles = np.linspace(0, 6, 200)
    shapes = shapely.buffer(shapely.points(1000 * np.c_[np.cos(angles), np.sin(angles)]), 10)
    parts = clip_to_neighbourhoods(disc, shapes)
    assert shapely.get_num_coordinates(parts).max() < 0.1 * shapely.get_num_coordinates(disc)
    np.testing.assert_allclose(*(shapely.area(shapely.intersection(shapes, area)) for area in (parts, disc)))


def scatter_diamonds(rng, count, radius):
    """Return `count` diamonds at integer coordinates, so that some touch at a point and some overlap."""
    return shapely.buffer(
        shapely.points(rng.integers(0, 40, (count, 2))), rng.integers(1, radius + 1, count), quad_segs=1
    )


@pytest.mark.parametrize("seed", range(40))
def test_difference_matches_shapely(seed):
    rng = np.random.default_rng(seed)
    area = shapely.Point(20, 20).buffer(22, quad_segs=60).difference(shapely.union_all(scatter_diamonds(rng, seed, 2)))
    shapes = scatter_diamonds(rng, 10 + 2 * seed, 3)
    subtrahend = shapely.union_all(shapes)
    actual = subtract_area(area, subtrahend)
    assert actual.is_valid
    assert actual.symmetric_difference(area.difference(subtrahend)).area < 1e-6
    intersection_areas = (
        shapely.area(shapely.intersection(shapes, geometry))
        for geometry in (clip_to_neighbourhoods(area, shapes), area)
    )
    np.testing.assert_allclose(*intersection_areas, atol=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_traced_regions_equal_grid_cell_union(seed):
    rng = np.random.default_rng(seed)
    labels = np.where(rng.random((14, 17)) < seed / 50, 0, rng.integers(-1, seed % 3 + 1, (14, 17))).astype(np.int32)
    y, x = (np.cumsum(rng.integers(1, 5, size + 1)) for size in labels.shape)
    grid_cells = shapely.box(x[:-1], y[:-1, None], x[1:], y[1:, None])
    regions = trace_labels(labels, y, x)
    assert list(regions) == np.unique(labels[labels >= 0]).tolist()
    for label, region in regions.items():
        assert region.is_valid
        assert region.equals(shapely.union_all(grid_cells[labels == label]))


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("chunk_size", [7, 90, 700])
def test_features_longer_than_read_chunk(tmp_path, monkeypatch, chunk_size, indent):
    ring = shapely.Point(5, 5).buffer(90) - shapely.Point(0, 0).buffer(9)
    shapes = [ring, ring | shapely.box(200, 0, 210, 9), ring.exterior, shapely.MultiPoint(ring.exterior.coords)]
    shapes += [shapely.Point(-1.5, 2e-7), shapely.force_3d(ring), shapely.Polygon()]
    properties = {"classification": {"name": "a [1, 2]", "color": [1, 2, 3]}, "measurements": {"area": np.nan}}
    features = [{"type": "Feature", "geometry": shape.__geo_interface__, "properties": properties} for shape in shapes]
    parent = features[0] | {"properties": properties | {"childObjects": features[1:]}}
    path = tmp_path / "a.geojson"
    path.write_text(json.dumps(parent, indent=indent))
    monkeypatch.setattr(json_stream, "CHUNK_LENGTH", chunk_size)
    assert read_annotations(path) == [Drawn(shape, "a [1, 2]", colour=(1, 2, 3)) for shape in shapes]
    path.write_text(path.read_text()[:2000])
    with pytest.raises(HistozooError, match="cut off"):
        read_annotations(path)


def test_real_files_with_small_read_chunks(monkeypatch):
    paths = sorted(get_data_path("annotations").glob("qupath/*"))
    expected = list(map(read_annotations, paths))
    monkeypatch.setattr(json_stream, "CHUNK_LENGTH", 300)
    assert list(map(read_annotations, paths)) == expected


def test_asap_vertices_sorted_by_order_attribute(tmp_path):
    polygon = shapely.Point(0, 0).buffer(500, quad_segs=300)
    vertices = [
        f'<Coordinate Order="{index}" X="{x}" Y="{y}"/>' for index, (x, y) in enumerate(polygon.exterior.coords)
    ]
    annotation_xml = f'<Annotation Type="Polygon"><Coordinates>{"".join(sorted(vertices))}</Coordinates></Annotation>'
    path = tmp_path / "a.xml"
    path.write_text(f"<ASAP_Annotations><Annotations>{annotation_xml}</Annotations></ASAP_Annotations>")
    assert [annotation.geometry for annotation in read_annotations(path)] == [polygon]


@pytest.mark.parametrize("name", ["labels.tif", "labels.png"])
@pytest.mark.parametrize(("size", "message"), [(90, r"shape \(90, 90\), and needs \(60, 60\)"), (60, "limit of 3,000")])
def test_label_image_rejected_by_header(tmp_path, monkeypatch, name, size, message):
    Image.new("RGB", (60, 60)).save(tmp_path / "slide.png")
    labels = np.random.default_rng(0).integers(255, size=(size, size), dtype=np.uint8)
    path = tmp_path / name
    path.touch()
    if name.endswith("tif"):
        tifffile.imwrite(path, labels)
    else:
        Image.fromarray(labels).save(path)
    path.write_bytes(path.read_bytes()[:1000])  # Truncated, so decoding would raise a different error.
    monkeypatch.setattr(external, "MAX_LABEL_IMAGE_PIXELS", 3000)
    with pytest.raises(HistozooError, match=message):
        external.read_external_detections(path, histozoo.open_slide(tmp_path / "slide.png"), 10)


def read_slide_rows(path):
    return list(read_table(path, [{"image": None}]).rows.values())


def test_workbook_extent_limit_ignores_formatting(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "slide"
    workbook.active["A2"] = 4.0
    workbook.active["XFD1048576"].number_format = "0.00"
    path = tmp_path / "a.xlsx"
    workbook.save(path)
    assert read_slide_rows(path) == [["4"]]
    workbook.active["AB1000000"] = "note"
    workbook.save(path)
    with pytest.raises(HistozooError, match="row 1,000,000 and column 28"):
        read_slide_rows(path)


def test_workbook_uncompressed_size_limit(tmp_path, monkeypatch):
    workbook = openpyxl.Workbook()
    workbook.active.append(["slide", *(f"{index}" * 10_000 for index in range(50))])
    path = tmp_path / "a.xlsx"
    workbook.save(path)
    monkeypatch.setattr(raw_tables, "MAX_TABLE_BYTES", 10 * path.stat().st_size)
    with pytest.raises(HistozooError, match="unpacks to over the limit"):
        read_slide_rows(path)


@pytest.mark.parametrize("is_filled", [False, True])
def test_ods_extent_limit_counts_repeated_values(tmp_path, is_filled):
    def format_row(text, row_count=1, column_count=1):
        value = f' office:value-type="string"><text:p>{text}</text:p' if text else "><text:p/"
        cell = f'<table:table-cell table:number-columns-repeated="{column_count}"{value}></table:table-cell>'
        return f'<table:table-row table:number-rows-repeated="{row_count}">{cell}</table:table-row>'

    rows = format_row("slide") + format_row("s1") + format_row("x" if is_filled else "", 30_000, 1024)
    path = tmp_path / "a.ods"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<office:body><table:table table:name="a">{rows}</table:table></office:body>')
    if is_filled:
        with pytest.raises(HistozooError, match="row 30,002 and column 1,024"):
            read_slide_rows(path)
    else:
        assert read_slide_rows(path) == [["s1"]]
