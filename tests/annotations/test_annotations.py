"""Annotation files of QuPath, ASAP and ImageScope, and the patches that are extracted from their regions."""

import gzip
import json

import histozoo
import numpy as np
import pytest
import shapely
from helpers.data import get_data_path, load_patches, read_dataset
from helpers.models import COLOURS
from helpers.slides import save_slide
from histozoo import DataOptions, HistozooError
from histozoo.annotations.reading import read_annotations
from histozoo.annotations.shapes import Drawn, compute_class_regions


def read_class_areas(path):
    return compute_class_regions(read_annotations(path))


def make_feature(geometry, name=None):
    properties = {"objectType": "annotation", **({"classification": {"name": name}} if name else {})}
    return {"type": "Feature", "geometry": shapely.geometry.mapping(geometry), "properties": properties}


def test_real_files_have_all_annotations():
    paths = [*get_data_path("annotations").glob("*/*"), next(get_data_path("monuseg").glob("*.xml"))]
    assert len(paths) > 20
    for path in paths:
        text = path.read_text()
        annotations = read_annotations(path)
        expected_count = text.count("<Region ") or text.count("<Annotation ") or text.count('"Feature"')
        assert len(annotations) == expected_count, path
        regions = compute_class_regions(annotations)
        assert all(region.is_valid for region in regions.by_class.values())
        assert regions.by_class or sum(regions.excluded_counts.values()) == len(annotations)


def test_real_file_classes_and_exclusion_reasons():
    directory = get_data_path("annotations")
    asap = read_class_areas(directory / "asap/CMU-1_classification.xml")
    assert (set(asap.by_class), asap.excluded_counts) == ({"benign", "malignant"}, {"points or lines": 1})
    assert "S1HL" in read_class_areas(next(directory.glob("qupath/SLD*"))).by_class
    assert read_class_areas(directory / "qupath/qupath-brush.json").excluded_counts == {"unclassified": 1}
    assert "detections" in read_class_areas(directory / "qupath/test_object_classification.geojson").excluded_counts


@pytest.mark.parametrize(
    ("properties", "name"),
    [
        ({"classification": {"name": "Tumor", "colorRGB": -1}, "object_type": "annotation"}, "Tumor"),
        ({"classification": {"names": ["Tumor", "Positive"], "color": [1, 2, 3]}}, "Tumor: Positive"),
        ({"classification": "Tumor"}, "Tumor"),
    ],
)
def test_geojson_classification_and_document_variants(tmp_path, properties, name):
    geojson_feature = make_feature(shapely.box(0, 0, 10, 10)) | {"properties": properties}
    for document in (geojson_feature, [geojson_feature], {"type": "FeatureCollection", "features": [geojson_feature]}):
        (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(json.dumps(document).encode("utf-8-sig")))
        regions = read_class_areas(tmp_path / "a.geojson.gz").by_class
        assert {label: region.area for label, region in regions.items()} == {name: 100}


@pytest.mark.parametrize(
    ("colour", "expected"), [([1, 2, 3], (1, 2, 3)), ([1.0, 2.0, 3.0], (1, 2, 3)), ([1, 2, 300], None)]
)
def test_class_colour_read_if_valid(tmp_path, colour, expected):
    properties = {"classification": {"name": "a", "color": colour}}
    geojson_feature = make_feature(shapely.box(0, 0, 10, 10)) | {"properties": properties}
    (tmp_path / "a.geojson").write_text(json.dumps(geojson_feature))
    assert [annotation.colour for annotation in histozoo.stream_annotations(tmp_path / "a.geojson")] == [expected]


@pytest.mark.parametrize(("encoding", "measurement"), [("utf-8", 1.5), ("utf-8", np.nan), ("utf-8-sig", 1.5)])
def test_large_geojson_with_nested_detections(tmp_path, encoding, measurement):
    """The file is over 16 MB, and its cells are children of their annotation."""
    boxes = [shapely.box(x, 0, x + 9, 9) for x in range(0, 400, 10)]
    properties = {"objectType": "cell", "measurements": {"area": measurement}, "metadata": {"note": "x" * 110_000}}
    parent = make_feature(shapely.box(0, 0, 400, 10), "N\u00e9crose")
    parent["properties"]["childObjects"] = [make_feature(box) | {"properties": properties} for box in boxes]
    document = {"type": "FeatureCollection", "features": [parent] * 4}
    path = tmp_path / "a.geojson"
    path.write_text(json.dumps(document, ensure_ascii=False), encoding)
    assert path.stat().st_size > 2**24
    annotations = list(histozoo.stream_annotations(path))
    assert [annotation.geometry for annotation in annotations if annotation.is_detection] == boxes * 4
    assert [annotation.label for annotation in annotations if not annotation.is_detection] == ["N\u00e9crose"] * 4


def test_imagescope_holes_ellipses_and_rulers(tmp_path):
    def format_region(region_type, points, negative=0):
        vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
        return f'<Region Type="{region_type}" NegativeROA="{negative}"><Vertices>{vertices}</Vertices></Region>'

    square = format_region(1, [(0, 0), (100, 0), (100, 100), (0, 100)])
    square += format_region(0, [(10, 10), ("30,0", 10), (30, 30), (10, 30)], negative=1)
    other_regions = format_region(2, [(200, 0), (400, 100)]) + format_region(4, [(0, 0), (9, 9)])
    layers = "".join(
        f'<Annotation Name="{name}"><Regions>{regions}</Regions></Annotation>'
        for name, regions in [("a", square), ("b", other_regions)]
    )
    (tmp_path / "s.xml").write_text(f"<Annotations>{layers}</Annotations>")
    actual = read_class_areas(tmp_path / "s.xml")
    assert [region.area for region in actual.by_class.values()] == pytest.approx([9600, np.pi * 100 * 50], rel=0.01)
    assert actual.excluded_counts == {"points or lines": 1}
    assert read_annotations(tmp_path / "s.xml")[-1].geometry == shapely.LineString([(0, 0), (9, 9)])


def test_nested_and_overlapping_classes():
    """A nested annotation takes precedence, and a partial overlap belongs to neither class."""
    boxes = [
        ("stroma", 0, 100),
        ("tumour", 10, 20),
        ("fat", 90, 150),
        ("Ignore*", 140, 145),
        ("Region*", 50, 500),
        ("fat", 100, 160),
    ]
    actual = compute_class_regions([Drawn(shapely.box(left, 0, right, 1), label) for label, left, right in boxes])
    assert {label: region.area for label, region in actual.by_class.items()} == {"stroma": 80, "tumour": 10, "fat": 55}


@pytest.mark.parametrize(
    "content", ['{"type": "Feature", "geo', '{"type": "Polygon", "coordinates": [[1]]}', "[" * 100_000]
)
def test_corrupt_geojson_error_names_file(tmp_path, content):
    (tmp_path / "a.geojson").write_text(content)
    with pytest.raises(HistozooError, match=r"a\.geojson is .* Export it again"):
        read_annotations(tmp_path / "a.geojson")


@pytest.fixture
def slide_directory(tmp_path):
    """Write two slides with a red region that has an unannotated blue hole, and a green region in two parts."""
    pixels = np.full((1400, 2300, 3), COLOURS["blue"], np.uint8)
    pixels[:1344, :1344] = COLOURS["red"]
    pixels[448:896, 448:896] = COLOURS["blue"]
    pixels[:448, 1792:] = pixels[896:, 1792:] = COLOURS["green"]
    red = shapely.box(0, 0, 1344, 1344) - shapely.box(448, 448, 896, 896)
    green = shapely.box(1792, 0, 2300, 448) | shapely.box(1792, 896, 2300, 1400)
    files = [("s1.tif", "s1.geojson", "green"), ("s10.ome.tif", "s10.ome.tif - Image0_annotations.json", "GREEN")]
    for index, (slide_name, annotation_name, green_label) in enumerate(files):
        save_slide(tmp_path / slide_name, pixels + 20 * index, 0.25)
        features = [make_feature(red, "red"), make_feature(green, green_label), make_feature(shapely.box(0, 0, 9, 9))]
        (tmp_path / annotation_name).write_text(json.dumps(features))
    return tmp_path


def test_patches_extracted_inside_regions(slide_directory):
    patches = load_patches(slide_directory)
    assert (patches.spec.size, patches.spec.mpp, patches.class_names) == ((224, 224), 0.5, ["GREEN", "red"])
    assert np.bincount(patches.labels).tolist() == [4, 16]
    assert patches.group_names == ["s1.tif", "s10.ome.tif"]
    assert "2 unclassified" in patches.warnings[0]
    for pixels, label, image_index in zip(patches.pixels, patches.labels, patches.images, strict=True):
        class_colour = COLOURS[patches.class_names[label].lower()]
        assert np.abs(pixels.mean(axis=(0, 1)) - 20 * image_index - class_colour).max() < 3


def test_slides_grouped_by_sample_sheet_patient(slide_directory):
    (slide_directory / "sheet.csv").write_text("slide,patient\ns10,P7\n")
    samples = read_dataset(slide_directory, DataOptions(samples=slide_directory / "sheet.csv")).samples
    assert [sample.group for sample in samples] == ["s1.tif", "P7"]


def test_region_smaller_than_patch_error(slide_directory):
    with pytest.raises(HistozooError, match=r"No region of GREEN.*--patch-size"):
        load_patches(slide_directory, patch_size=300)


def write_band_slide(directory, band, size=960):
    """Write a slide whose lower half is annotated as Dermis, and `band` as Epidermis."""
    save_slide(directory / "skin.tif", np.full((size, size, 3), COLOURS["red"], np.uint8), 0.5)
    features = [make_feature(shapely.box(0, size / 2 - 32, size, size), "Dermis"), make_feature(band, "Epidermis")]
    (directory / "skin.geojson").write_text(json.dumps(features))


@pytest.mark.parametrize(
    ("band_size", "image_size", "expected_size", "expected_count"),
    [
        ((672, 224), 960, 224, 3),  # the default size gives enough tiles to train on
        ((448, 224), 960, 64, 21),  # 224 px gives 2 tiles, 128 px gives 3, and 96 px gives 8
        ((960, 100), 960, 96, 10),
        ((128, 32), 960, 32, 4),
        ((128, 32), 128, 32, 4),  # the image is less than half of a default patch
    ],
)
def test_patch_size_fits_regions(tmp_path, band_size, image_size, expected_size, expected_count):
    write_band_slide(tmp_path, shapely.box(0, 0, *band_size), image_size)
    patches = load_patches(tmp_path)
    assert (patches.spec.size, patches.spec.mpp) == ((expected_size, expected_size), 0.5)
    assert np.bincount(patches.labels)[patches.class_names.index("Epidermis")] == expected_count
    assert any(f"have {expected_size} px" in warning for warning in patches.warnings) == (expected_size != 224)


@pytest.mark.parametrize("band", [shapely.box(0, 0, 960, 20), shapely.LineString([(0, 9), (960, 9)])])
def test_thin_annotations_advise_pixels(tmp_path, band):
    write_band_slide(tmp_path, band)
    with pytest.raises(HistozooError, match="--pixels"):
        load_patches(tmp_path)


def test_train_and_infer_from_annotations(slide_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("out")
    card = histozoo.train(
        slide_directory, output_directory / "m.onnx", method="haralick+logistic", patch_size=56, max_patches=20
    )
    assert card.training["patches"] == {"GREEN": 40, "red": 40}
    (summary,) = histozoo.infer(output_directory / "m.onnx", slide_directory / "s1.tif", output_directory)
    assert summary.classes["red"].tiles >= 128
    assert summary.classes["GREEN"].tiles >= 32


@pytest.mark.parametrize(("subdirectory", "sample_count"), [("annotations", 2), ("another patient", 1)])
def test_annotation_subdirectory_matched_by_name(slide_directory, subdirectory, sample_count):
    """Annotations in another directory are used only if that directory is named for annotations."""
    (slide_directory / subdirectory).mkdir()
    (slide_directory / "s1.geojson").rename(slide_directory / subdirectory / "s1.geojson")
    assert len(read_dataset(slide_directory, DataOptions()).samples) == sample_count
