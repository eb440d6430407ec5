"""Annotations from HALO, LabelMe, COCO and Pascal VOC, compressed GeoJSON, and errors for unsupported formats."""

import base64
import gzip
import io
import json
import pickle
import zipfile
from itertools import groupby

import histozoo
import numpy as np
import pytest
import shapely
import yaml
from helpers.data import ROOT, get_data_path, read_dataset
from helpers.models import write_mean_colour_model
from helpers.patches import load_ihc_image
from histozoo import DataOptions, HistozooError, UnsupportedFormatError
from histozoo.annotations import annotation_file
from histozoo.annotations.formats import json_stream, qupath
from histozoo.annotations.formats.registry import EXTENSIONS
from histozoo.annotations.reading import read_annotations
from histozoo.annotations.regions import REGION_EXTENSIONS, read_roi
from histozoo.cells.external import read_external_detections
from histozoo.datasets.corrections import read_corrections
from histozoo.tables.sidecars import SidecarIndex
from PIL import Image
from skimage.draw import disk

HEIGHT, WIDTH = SIZE = (64, 96)
# The run-length encoding of `make_reference_mask()` by pycocotools 2.0.11.
REFERENCE_COUNTS = (
    "hZ1=a14L4M2M4M2N2O0O2N2O0O2O0O2OYO^O0b0O@0`0OB0>0B0>0B0>0B0>0B0>0B0>0B0>1@0`01^O0b0g01N101N101N2N101N2N3L3N3L4L"
    "lX16PgN00000>B00000000P<"
)
FEATURE = json.dumps({"type": "Feature", "geometry": shapely.box(0, 0, 10, 10).__geo_interface__})


def make_reference_mask():
    """Return a mask with a ring, and a run that continues from the bottom of one column to the top of the next."""
    mask = np.zeros(SIZE, bool)
    mask[disk((30, 40), 20)] = True
    mask[disk((30, 40), 6)] = False
    mask[50:, 80:84] = True
    mask[:5, 81:90] = True
    return mask


def rasterize_geometry(geometry):
    y, x = np.indices(SIZE) + 0.5
    return shapely.contains_xy(geometry, x, y)


def save_image(path, size=SIZE):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(load_ihc_image()[: size[0], : size[1]]).save(path)
    return path


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def write_zip(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return path


def write_compressed(path, text):
    if path.suffix == ".zip":
        return write_zip(path, {"a.geojson": text})
    path.write_bytes(gzip.compress(text.encode(), 1))
    return path


def make_coco(records_by_name):
    images = [
        {"id": index, "file_name": name, "width": WIDTH, "height": HEIGHT} for index, name in enumerate(records_by_name)
    ]
    annotations = [
        {"image_id": index, "category_id": 7, **record}
        for index, records in enumerate(records_by_name.values())
        for record in records
    ]
    return {"images": images, "annotations": annotations, "categories": [{"id": 7, "name": "neuron"}]}


def make_labelme(shapes, name="a.png"):
    return {"shapes": shapes, "imagePath": name, "imageData": None, "imageHeight": HEIGHT, "imageWidth": WIDTH}


def make_halo_layer(name, *regions):
    return f'<Annotation Name="{name}" LineColor="255"><Regions>{"".join(regions)}</Regions></Annotation>'


def make_halo_region(region_type, points, negative=0, endcaps=0):
    vertices = "".join(f'<V X="{x}" Y="{y}" />' for x, y in points)
    attributes = f'Type="{region_type}" HasEndcaps="{endcaps}" NegativeROA="{negative}"'
    return f"<Region {attributes}><Vertices>{vertices}</Vertices></Region>"


@pytest.mark.parametrize("name", ["halo.annotations", "labelme.json", "coco.json", "voc.xml", "field.geojson.zip"])
def test_formats_match_reference_geojson(tmp_path, name):
    directory = get_data_path("misread/marks")
    reference = directory / "same_regions.geojson"
    path = write_zip(tmp_path / name, {"field.geojson": reference.read_text()}) if "zip" in name else directory / name
    actual, expected = (read_roi(file, directory / "field.tif", (256, 256)).regions for file in (path, reference))
    assert list(actual) == ["cortex", "striatum"]
    assert all(actual[label].equals(region) for label, region in expected.items())


@pytest.mark.parametrize("extension", [".annotations", ".xml"])
def test_halo_shapes_and_exclusions(tmp_path, extension):
    tumour = make_halo_layer(
        "tumour",
        make_halo_region("Ellipse", [(10, 10), (30, 20)], negative=1),
        make_halo_region("Rectangle", [(40, 40), (0, 0)]),
    )
    stroma = make_halo_layer("stroma", make_halo_region("Polygon", [(0, 0), (90, 0), (90, 60), (0, 60), (0, 0)]))
    exclusion = make_halo_layer("fold", make_halo_region("Rectangle", [(80, 0), (90, 10)], negative=1))
    markers = make_halo_layer(
        "markers",
        make_halo_region("Pin", [(5, 6)]),
        make_halo_region("Ruler", [(0, 0), (3, 4)]),
        make_halo_region("Polygon", [(0, 0), (9, 0), (9, 9)], endcaps=1),
    )
    path = tmp_path / f"a{extension}"
    path.write_text(f"<Annotations>{tumour}{stroma}{exclusion}{markers}</Annotations>")
    regions = read_roi(path, save_image(tmp_path / "a.png"), SIZE).regions
    areas = {name: region.area for name, region in regions.items()}
    assert areas == pytest.approx({"stroma": 5400 - 100, "tumour": 1600 - 50 * np.pi}, abs=0.1)
    *_, pin, ruler, line = read_annotations(path)
    assert pin.geometry.equals(shapely.Point(5, 6))
    assert (ruler.geometry.length, line.geometry.length, line.colour) == (5, 18, (255, 0, 0))


def test_labelme_shapes_with_long_embedded_image(tmp_path, monkeypatch):
    png = io.BytesIO()
    Image.fromarray(np.uint8(make_reference_mask()[:, 10:])).save(png, "png")
    shapes = [
        {"shape_type": "rectangle", "points": [[30, 20], [10, 10]]},
        {"shape_type": "circle", "points": [[20, 20], [26, 28]]},
        {"points": [[0, 0], [10, 0], [0, 10]], "label": "__ignore__"},
        {"shape_type": "linestrip", "points": [[0, 0], [10, 0], [0, 10]]},
        {"shape_type": "point", "points": [[3, 4]]},
        {"shape_type": "mask", "points": [[10, 0], [95, 63]], "mask": base64.b64encode(png.getvalue()).decode()},
    ]
    document = make_labelme([{"label": "glia", **shape} for shape in shapes]) | {"imageData": "A" * 50_000}
    monkeypatch.setattr(json_stream, "CHUNK_LENGTH", 100)
    monkeypatch.setattr(json_stream, "MAX_VALUE_LENGTH", 5000)
    *annotations, point, mask = read_annotations(write_json(tmp_path / "a.json", document))
    assert [annotation.geometry.area for annotation in annotations] == pytest.approx([200, 100 * np.pi, 50, 0], abs=0.2)
    assert [annotation.label for annotation in annotations] == ["glia", "glia", "Ignore*", "glia"]
    assert point.geometry == shapely.Point(3, 4)
    np.testing.assert_array_equal(rasterize_geometry(mask.geometry), make_reference_mask())


def test_coco_prefers_segmentations_to_boxes(tmp_path):
    ring = make_reference_mask() & (np.arange(WIDTH) < 70)
    run_lengths = [len(list(run)) for _, run in groupby(ring.T.ravel())]
    records = [
        {"segmentation": {"size": SIZE, "counts": REFERENCE_COUNTS}, "bbox": [0, 0, 1, 1]},
        {"segmentation": {"size": SIZE, "counts": run_lengths}, "iscrowd": 1},
        {"segmentation": [[0, 0, 10, 0, 0, 10], [20, 0, 30, 0, 30, 10]], "bbox": [0, 0, 30, 10]},
        {"segmentation": [], "bbox": [5, 6, 10, 20]},
        {"keypoints": [3, 4, 2, 0, 0, 0]},
    ]
    annotations = read_annotations(write_json(tmp_path / "a.json", make_coco({"a.png": records})))
    compressed, uncompressed, polygons, box, point = (annotation.geometry for annotation in annotations)
    np.testing.assert_array_equal(rasterize_geometry(compressed), make_reference_mask())
    np.testing.assert_array_equal(rasterize_geometry(uncompressed), ring)
    assert (polygons.area, box.bounds, point.bounds) == (100, (5, 6, 15, 26), (3, 4, 3, 4))
    assert {annotation.label for annotation in annotations} == {"neuron"}


def test_voc_boxes_and_polygons_without_parts(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>11</xmax><ymax>22.5</ymax></bndbox>"
    polygon = "<polygon><x1>0</x1><y1>0</y1><x2>10</x2><y2>0</y2><x3>0</x3><y3>8</y3></polygon>"
    part = f"<part><name>nucleus</name>{box.replace('11', '3')}</part>"
    path = tmp_path / "a.xml"
    path.write_text(
        f"<annotation><object>{part}<name>a</name>{box}</object><object><name>b</name>{box}{polygon}</object></annotation>"
    )
    assert {annotation.label: annotation.geometry.area for annotation in read_annotations(path)} == {"a": 205, "b": 40}


def test_annotations_scaled_only_for_resized_copy(tmp_path):
    """Annotations that were drawn on a different image are rejected."""
    shapes = [{"label": "a", "shape_type": "rectangle", "points": [[10, 10], [30, 20]]}]
    path = write_json(tmp_path / "a.json", make_labelme(shapes, r"..\thumbnails\a.jpg"))
    (annotation,) = read_annotations(path, save_image(tmp_path / "a.png", (128, 192)))
    assert annotation.geometry.bounds == (20, 20, 60, 40)
    for image in (save_image(tmp_path / "a.tif", (128, 128)), save_image(tmp_path / "b.png", (128, 192))):
        with pytest.raises(HistozooError, match=r"was drawn on .* of 96 x 64 px"):
            read_annotations(path, image)


@pytest.mark.parametrize("names", [("a.png", "b.png"), ("p1/a.png", "p2/a.png")])
@pytest.mark.parametrize("location", ["coco.json", "annotations/instances_default.json"])
def test_shared_coco_file_for_training_and_corrections(tmp_path, names, location):
    images = [save_image(tmp_path / "images" / name) for name in names]
    document = make_coco({name: [{"bbox": [0, 0, 10 * number, 10]}] for number, name in enumerate(names, 1)})
    write_json(tmp_path / location, document)
    corrections = read_corrections(tmp_path, images, is_cell_model=False, mpp=None)
    assert [corrections[image][0].geometry.area for image in images] == [100, 200]
    document["categories"].append({"id": 8, "name": "glia"})
    document["annotations"][1]["category_id"] = 8
    write_json(tmp_path / location, document)
    samples = read_dataset(tmp_path, DataOptions()).samples
    assert [(sample.path, list(sample.regions)) for sample in samples] == [
        (images[0], ["neuron"]),
        (images[1], ["glia"]),
    ]


@pytest.mark.parametrize("is_directory", [False, True])
def test_shared_coco_file_for_detections(tmp_path, is_directory):
    images = [save_image(tmp_path / name) for name in ("a.png", "b.png", "c.png")]
    boxes = [{"bbox": [20 * index, 0, 8, 8]} for index in range(3)]
    path = write_json(tmp_path / "coco/all.json", make_coco({"a.png": boxes, "b.png": boxes[:1], "c.png": []}))
    sidecar_index = SidecarIndex.from_detections(path.parent if is_directory else path, images)
    cells = [
        read_external_detections(sidecar_index.find_file(image), histozoo.open_slide(image), 8) for image in images
    ]
    assert [len(image_cells.segmented_cells) for image_cells in cells] == [3, 1, 0]
    with pytest.raises(HistozooError, match=r"annotations of 3 images.* none is .*d\.png"):
        read_annotations(path, save_image(tmp_path / "d.png"))


@pytest.mark.parametrize("option", ["roi", "mask"])
def test_shared_coco_file_for_roi_and_mask(tmp_path, option):
    images = [save_image(tmp_path / name) for name in ("a.png", "b.png")]
    document = make_coco({"a.png": [{"bbox": [0, 0, 32, 32]}], "b.png": [{"bbox": [0, 0, 96, 32]}]})
    options = {"mask": "none", option: write_json(tmp_path / "coco.json", document)}
    summaries = histozoo.infer(write_mean_colour_model(tmp_path, 32), images, tmp_path / "out", mpp=0.5, **options)
    assert [sum(statistics.tiles for statistics in summary.classes.values()) for summary in summaries] == [1, 3]


class ExecutingPickle:
    """Creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    ("name", "remedy"), [("a.qpdata", "QuPath.*Export objects as GeoJSON"), ("a_seg.npy", "Cellpose.*masks as PNG")]
)
def test_serialised_file_never_loaded(tmp_path, name, remedy):
    """The error names the program and how to export from it, and an exported mask takes precedence."""
    image = save_image(tmp_path / "a.png")
    with (tmp_path / name).open("wb") as file:
        np.save(file, {"masks": ExecutingPickle(tmp_path / "executed")})
    path = SidecarIndex("--roi", tmp_path, REGION_EXTENSIONS, [image]).find_file(image)
    for read_file in (
        lambda: read_roi(path, image, SIZE),
        lambda: read_external_detections(path, histozoo.open_slide(image), 8),
        lambda: histozoo.train(tmp_path, tmp_path / "model.onnx", cells=True, method="haralick+logistic"),
    ):
        with pytest.raises(HistozooError, match=remedy):
            read_file()
    assert not (tmp_path / "executed").exists()

    labels = np.zeros(SIZE, np.uint8)
    labels[:8, :8] = 1
    labels[20:28, :8] = 2
    mask = tmp_path / "a_cp_masks.png"
    Image.fromarray(labels).save(mask)
    assert SidecarIndex.from_detections(tmp_path, [image]).find_file(image) == mask
    assert len(read_corrections(tmp_path, [image], is_cell_model=True, mpp=None)[image]) == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", b'{"mag": 40, "nuc": {"1": {"centroid": [1, 2]}}}'),
        ("a.json", b'{"features": [], "model": "x"}'),
        ("a.json", b'{"a": 1}\n{"a": 2}\n'),
        ("a.json", b"[]\n[1, 2]"),
        ("a.xml", b"<session><overlays/></session>"),
        ("a.xml", b"<Annotations><Shape x='1'/></Annotations>"),
        ("a.xml", b"<annotation><text>x</text></annotation>"),
        ("a.annotations", b"SQLite format 3\0"),
        ("a.roi", b"; ENVI Output of ROIs"),
        ("a.ini", b"[section]\nkey = 1\n"),
        ("a.pkl", pickle.dumps([1, 2])),
        ("a.xml.gz", gzip.compress(b"<session/>")),
        ("a.csv", b"slide,animal\na,1\n"),
        ("a.zip", {"notes.txt": "x"}),
        ("a.zip", {"settings.json": '{"a": 1}'}),
        ("a.docx", {"word/document.xml": "<document/>"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unknown_format_error_lists_formats(tmp_path, name, content):
    path = tmp_path / name
    if isinstance(content, dict):
        write_zip(path, content)
    else:
        path.write_bytes(content)
    with pytest.raises(HistozooError, match=r"is not in an annotation format .*HALO.*COCO"):
        read_roi(path, tmp_path / "a.png", SIZE)


def test_unreadable_intact_file_error_gives_cause(tmp_path):
    with pytest.raises(UnsupportedFormatError, match=r"holds 2 JSON files.*Unpack it"):
        read_annotations(write_zip(tmp_path / "a.zip", {"a.geojson": FEATURE, "b.geojson": FEATURE}))
    content = bytearray(write_zip(tmp_path / "a.zip", {"a.geojson": FEATURE}).read_bytes())
    content[content.index(b"PK\1\2") + 8] |= 1  # the flag for encryption in the central directory
    (tmp_path / "a.zip").write_bytes(content)
    with pytest.raises(UnsupportedFormatError, match="has a password"):
        read_annotations(tmp_path / "a.zip")
    (tmp_path / "a.json").write_text(json.dumps(make_labelme([], "gr\u00fcn.png"), ensure_ascii=False), "cp1252")
    with pytest.raises(HistozooError, match="not encoded as UTF-8"):
        read_annotations(tmp_path / "a.json")
    (tmp_path / "a.xml").write_text('<?xml version="1.0" encoding="Shift_JIS"?><annotation><size/></annotation>')
    with pytest.raises(HistozooError, match="not encoded as UTF-8"):
        read_annotations(tmp_path / "a.xml")


@pytest.mark.parametrize("name", ["a.geojson.gz", "a.geojson.zip"])
def test_decompressed_size_limit(tmp_path, monkeypatch, name):
    """The limit applies before any feature is parsed, and does not apply to streaming."""
    path = write_compressed(tmp_path / name, f"[{','.join([FEATURE] * 200)}]")
    monkeypatch.setattr(annotation_file, "MAX_FILE_BYTES", 10_000)
    monkeypatch.setattr(json_stream, "CHUNK_LENGTH", 1000)
    assert len(list(histozoo.stream_annotations(path))) == 200
    monkeypatch.setattr(qupath, "make_valid", lambda _: pytest.fail("A feature was parsed."))
    with pytest.raises(HistozooError, match="over the limit of 1 GB"):
        read_annotations(path)


@pytest.mark.parametrize("name", ["a.geojson.gz", "a.geojson.zip"])
@pytest.mark.parametrize(
    ("start", "filler", "end"), [('"', "A", '"'), ("0.", "1", ""), ("", " ", "1"), ("[", "0,", "0]")]
)
def test_value_length_limit_while_streaming(tmp_path, monkeypatch, name, start, filler, end):
    monkeypatch.setattr(json_stream, "CHUNK_LENGTH", 100)
    monkeypatch.setattr(json_stream, "MAX_VALUE_LENGTH", 2000)
    template = f'[{FEATURE[:-1]}, "extra": {start}%s{end}}}]'
    assert len(list(histozoo.stream_annotations(write_compressed(tmp_path / name, template % (filler * 900))))) == 1
    with pytest.raises(HistozooError, match="over the limit of 2,000 characters"):
        list(histozoo.stream_annotations(write_compressed(tmp_path / name, template % (filler * 3000))))


def test_size_limit_sums_gzip_members(tmp_path, monkeypatch):
    path = tmp_path / "a.geojson.gz"
    path.write_bytes(gzip.compress(f"{FEATURE}\n".encode()) * 200)
    assert len(read_annotations(path)) == 200
    monkeypatch.setattr(annotation_file, "MAX_FILE_BYTES", 10_000)
    with pytest.raises(HistozooError, match="over the limit of 1 GB"):
        read_annotations(path)


def test_vertex_limit_while_streaming(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "CHUNK_LENGTH", 100)
    monkeypatch.setattr(json_stream, "MAX_VERTEX_COUNT", 500)
    path = write_json(tmp_path / "a.geojson", {"type": "Polygon", "coordinates": [[[0, 0]] * 1000]})
    with pytest.raises(HistozooError, match="over the limit of 500 vertices"):
        list(histozoo.stream_annotations(path))


@pytest.mark.parametrize("name", ["a.geojson.gz", "a.geojson.zip", "coco.json"])
def test_truncated_file_rejected(tmp_path, name):
    path = tmp_path / name
    if name == "coco.json":
        write_json(path, make_coco({"a.png": []}))
    else:
        write_compressed(path, FEATURE)
    content = path.read_bytes()
    for length in range(2, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(HistozooError, match="cut off or damaged"):
            read_annotations(path)


def test_napari_manifest_lists_annotation_extensions():
    manifest = yaml.safe_load((ROOT / "plugins/napari/src/napari_histozoo/napari.yaml").read_text())
    (reader,) = (entry for entry in manifest["contributions"]["readers"] if "marks" in entry["command"])
    suffixes = tuple(pattern.removeprefix("*") for pattern in reader["filename_patterns"])
    # napari's own reader has these, so claiming them would make it ask for a reader.
    unclaimed_extensions = [".csv", ".txt", "_seg.npy"]
    assert [extension for extension in EXTENSIONS if not extension.endswith(suffixes)] == unclaimed_extensions
