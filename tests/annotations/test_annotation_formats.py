"""Annotations from Fiji, tables, NDP.view and masks: reading, writing, corrupt files and size limits."""

import zipfile
from collections import Counter
from contextlib import suppress

import histozoo
import numpy as np
import pytest
import roifile
import shapely
import tifffile
from helpers.data import get_data_path
from helpers.patches import load_ihc_image
from helpers.vendor_writers import write_ndpi
from histozoo import Drawn, HistozooError
from histozoo.annotations import annotation_file
from histozoo.annotations.reading import read_annotations
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from roifile import ROI_SUBTYPE, ROI_TYPE, ImagejRoi

SQUARE = [[10, 10], [30, 10], [30, 30], [10, 30]]
POINTS = [(80, 6), (20, 50)]
FIJI_RESULTS = " ,Area,Mean,X,Y,Counter,Count\n1,0,120,20,1.5,1,1\n2,0,120,5,12.5,0,1\n"
CELL_COUNTER = """<CellCounter_Marker_File><Image_Properties><Image_Filename>a.tif</Image_Filename></Image_Properties>
<Marker_Data><Marker_Type><Type>1</Type><Name>neuron</Name><Marker><MarkerX>80</MarkerX><MarkerY>6</MarkerY></Marker>
</Marker_Type><Marker_Type><Type>2</Type><Marker><MarkerX>20</MarkerX><MarkerY>50</MarkerY></Marker></Marker_Type>
<Marker_Type><Type>3</Type></Marker_Type></Marker_Data></CellCounter_Marker_File>"""
NDPA = """<annotations><ndpviewstate><title>tumour</title><coordformat>nanometers</coordformat><x>1</x><y>1</y>
<annotation type="freehand" color="#010203"><closed>1</closed><pointlist><point><x>-7000</x><y>9000</y></point>
<point><x>3000</x><y>9000</y></point><point><x>3000</x><y>14000</y></point></pointlist></annotation></ndpviewstate>
<ndpviewstate><title/><annotation type="circle"><x>-7000</x><y>9000</y><radius>5000</radius></annotation></ndpviewstate>
<ndpviewstate><title>cell</title><annotation type="pin"><x>-6500</x><y>8000</y></annotation></ndpviewstate>
<ndpviewstate><annotation type="linearmeasure"><x1>0</x1><y1>0</y1><x2>500</x2><y2>0</y2></annotation></ndpviewstate>
</annotations>"""


def list_annotations(path, **options):
    return list(histozoo.stream_annotations(path, **options))


def get_approx_coordinates(annotations):
    return [pytest.approx((annotation.geometry.x, annotation.geometry.y), abs=0.01) for annotation in annotations]


def make_roi(points=SQUARE, name="0020-0020", **fields):
    imagej_roi = ImagejRoi.frompoints(points, name=name)
    for key, value in fields.items():
        setattr(imagej_roi, key, value)
    return imagej_roi


def make_counter_roi():
    return make_roi(POINTS, roitype=ROI_TYPE.POINT, counters=np.array([1, 0], np.uint8))


def save_image(path, pixels_per_unit=4, unit="um", **extra_metadata):
    metadata = {"unit": unit, **extra_metadata} if unit else extra_metadata
    tifffile.imwrite(
        path, load_ihc_image()[:64, :96], imagej=True, resolution=(pixels_per_unit, pixels_per_unit), metadata=metadata
    )
    return path


def write_text_file(path, text):
    path.write_text(text, "utf-8")
    return path


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("marks")
    save_image(directory / "a.tif")
    write_ndpi(directory, load_ihc_image()[:256], 0.5, offset=[-7000, 9000])
    return directory


def test_real_fiji_rois():
    directory = get_data_path("bench/real")
    shapes = list_annotations(directory / "measure_shapes_rois.zip")
    (border,) = list_annotations(directory / "border.roi")
    assert (len(shapes), shapes[0].geometry.exterior.coords[0]) == (3, (78.375, 39.875))
    assert (len(border.geometry.exterior.coords) - 1, border.geometry.exterior.coords[0]) == (6, (483, 867))
    fibres = list_annotations(directory / "fibers_RoiSet.zip")
    assert len(fibres) == 56
    assert all(annotation.geometry.area and annotation.label is None for annotation in (*shapes, border, *fibres))


@pytest.mark.parametrize(
    ("name", "class_counts"),
    [
        *((name, [15, 30]) for name in ("CellCounter_field.xml", "qupath_points.tsv")),
        *((name, [15, 30]) for name in ("fiji_results.csv", "qupath_measurements.tsv")),
        *((name, [45]) for name in ("napari_points.csv", "field_RoiSet.zip", "overlay.tif")),
    ],
)
def test_point_formats_agree(name, class_counts):
    """Each program's file annotates the same nuclei."""
    directory = get_data_path("bench/made")
    annotations = list_annotations(directory / name, image=directory / "field.tif")
    assert sorted(Counter(annotation.label for annotation in annotations).values()) == class_counts
    max_distance = 2 if annotations[0].geometry.area else 0
    distances = [annotation.geometry.centroid.distance(shapely.Point(81, 6)) for annotation in annotations]
    assert min(distances) <= max_distance


@pytest.mark.parametrize("name", ["a.roi", "RoiSet.zip", "overlay.tif", "selection.tif"])
def test_point_counters_become_classes(tmp_path, name):
    if name.endswith(".tif"):
        metadata_key = "Overlays" if "overlay" in name else "ROI"
        save_image(tmp_path / name, **{metadata_key: make_counter_roi().tobytes()})
    else:
        make_counter_roi().tofile(tmp_path / name)
    annotations = list_annotations(tmp_path / name)
    assert get_approx_coordinates(annotations) == POINTS
    assert [annotation.label for annotation in annotations] == ["Counter 1", "Counter 0"]


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["0020-0020", "0001-0020-0020-1", "7"], [None] * 3),
        (["neuron", "neuron-1", "glia_1", "glia_2"], ["neuron", "neuron", "glia", "glia"]),
        (["CA1", "CA3", "Ki-67", "Layer 2", "Layer 5"], ["CA1", "CA3", "Ki-67", "Layer 2", "Layer 5"]),
    ],
)
def test_class_from_roi_name_strips_numbering(tmp_path, names, classes):
    roifile.roiwrite(tmp_path / "a.zip", [make_roi(name=name) for name in names])
    assert [annotation.label for annotation in list_annotations(tmp_path / "a.zip")] == classes


def test_roi_shapes_read_and_captions_skipped(tmp_path):
    box = {"left": 10, "top": 10, "right": 30, "bottom": 50}
    arch = np.array([0, 0, 0, 2, 15, 30, 30, 0, 4], np.float32)
    rois = [
        ImagejRoi(roitype=ROI_TYPE.RECT, group=2, **box),
        ImagejRoi(roitype=ROI_TYPE.OVAL, **box),
        ImagejRoi(roitype=ROI_TYPE.RECT, multi_coordinates=arch, shape_roi_size=len(arch)),
        make_roi(roitype=ROI_TYPE.POLYLINE),
        ImagejRoi(roitype=ROI_TYPE.RECT, subtype=ROI_SUBTYPE.TEXT, text="50 um", **box),
        make_roi(name="|SB|"),
    ]
    annotations = list_annotations(
        save_image(tmp_path / "a.tif", Overlays=[imagej_roi.tobytes() for imagej_roi in rois])
    )
    areas = [annotation.geometry.area for annotation in annotations]
    assert areas == pytest.approx([800, 200 * np.pi, 300, 0], rel=0.02)
    assert annotations[0].label == "Group 2"


def test_roi_set_round_trip(tmp_path):
    """Holes, classes, colours and coordinates beyond 16 bits are preserved."""
    ring = shapely.box(0, 0, 50, 50) - shapely.box(10, 10, 40, 40) | shapely.box(20, 20, 30, 30)
    annotations = [Drawn(ring, "Ki-67/3", colour=(1, 2, 3)), Drawn(shapely.box(90_000.5, 5, 90_020, 25), "1")]
    histozoo.write_annotations(tmp_path / "a.zip", [*annotations, Drawn(shapely.Point(3, 4), None)])
    *actual, point = list_annotations(tmp_path / "a.zip")
    for original, restored in zip(annotations, actual, strict=True):
        assert original.geometry.equals(restored.geometry)
    assert [annotation.label for annotation in actual] == ["Ki-67/3", "1"]
    assert actual[0].colour == (1, 2, 3)
    assert get_approx_coordinates([point]) == [(3, 4)]


@pytest.mark.parametrize(
    ("name", "text", "classes"),
    [
        ("CellCounter_a.xml", CELL_COUNTER, ["neuron", "Type 2"]),
        ("a.csv", FIJI_RESULTS, ["Counter 1", "Counter 0"]),
        ("Results.csv", " ,Label,XM,YM\n1,a.tif:1,20,1.5\n2,a.tif:2,5,12.5\n3,Mean,12.5,7\n", [None, None]),
        ("a-points.tsv", "x\ty\tclass\tname\tcolor\n80\t6\tglia\t\t-1\n20\t50\t\t\t-1\n", ["glia", None]),
        ("a.csv", "index,axis-0,axis-1,axis-2\n0,3,6,80\n1,3,50,20\nTotal,6,56,100\n", [None, None]),
        ("a.csv", "Counts\n\nX (µm);Y (µm);Cell type\n20;1,5;a\n5;12,5;b\n", ["a", "b"]),
        ("a.csv", " ,Type,Slice,X,Y,Value\n1,1,1,80,6,9\n2,2,1,20,50,9\n", ["Type 1", "Type 2"]),
        ("a.csv", "x,y,class\n80,6,a\n20,50,b\n", ["a", "b"]),
        (
            "a.tsv",
            "Image\tObject type\tClassification\tCentroid X µm\tCentroid Y µm\na.tif\tAnnotation\tCA1\t9\t9\n"
            "a.tif\tCell\tglia\t20\t1.5\nb.tif\tCell\tglia\t1\t1\na.tif - Series 0\tCell\t\t5\t12.5\n",
            ["glia", None],
        ),
    ],
)
def test_point_tables_converted_to_pixels(image_directory, name, text, classes):
    annotations = list_annotations(write_text_file(image_directory / name, text))
    assert (get_approx_coordinates(annotations), [annotation.label for annotation in annotations]) == (POINTS, classes)


@pytest.mark.parametrize(("pixels_per_unit", "unit", "row"), [(0.004, "nm", "20000,1500"), (1, None, "80,6")])
def test_fiji_results_use_calibration_unit(tmp_path, pixels_per_unit, unit, row):
    save_image(tmp_path / "a.tif", pixels_per_unit, unit)
    assert (
        get_approx_coordinates(list_annotations(write_text_file(tmp_path / "a.csv", f" ,X,Y\n1,{row}\n"))) == POINTS[:1]
    )


@pytest.mark.parametrize(
    ("text", "unit", "mpp", "message"),
    [
        ("x,y\n20,1.5\n", "um", None, "pixels or in microns, and both fit"),
        (FIJI_RESULTS, None, 0.25, "pixels or in microns, and both fit"),
        (" ,X,Y\n1,80,6\n", "um", None, "lie outside"),
        ("X um,Y um\n20,1.5\n", None, None, "states no pixel size"),
        ("X um,Y um\n20,1.5\n", "um", 0.5, "0.25 um/px .* or the 0.5"),
        ("X px;Y px\n1,234;2,345\n", "um", None, "line 2: the comma"),
        ("X px,Y px\n1,2\n3\n", "um", None, "line 3: '' is not a coordinate"),
        ("index,shape-type,vertex-index,axis-0,axis-1\n0,polygon,0,1,1\n", "um", None, "napari's shapes"),
    ],
)
def test_ambiguous_point_table_rejected(tmp_path, text, unit, mpp, message):
    save_image(tmp_path / "a.tif", 4 if unit else 1, unit)
    with pytest.raises(HistozooError, match=message):
        list_annotations(write_text_file(tmp_path / "a.csv", text), mpp=mpp)


def test_unknown_unit_requires_image(tmp_path):
    with pytest.raises(HistozooError, match="without their image"):
        list_annotations(write_text_file(tmp_path / "a.csv", FIJI_RESULTS))


def test_ndpa_positioned_by_slide_offset(image_directory, tmp_path):
    region, circle, pin, ruler = list_annotations(write_text_file(image_directory / "hamamatsu.ndpi.ndpa", NDPA))
    assert (region.label, region.colour, circle.label) == ("tumour", (1, 2, 3), None)
    assert region.geometry.bounds == pytest.approx((256, 128, 276, 138))
    assert circle.geometry.bounds == pytest.approx((246, 118, 266, 138))
    assert (get_approx_coordinates([pin]), ruler.geometry.length) == ([(257, 126)], pytest.approx(1))
    with pytest.raises(HistozooError, match="needs the NDPI file"):
        list_annotations(write_text_file(tmp_path / "a.ndpa", NDPA), image=image_directory / "a.tif")


@pytest.mark.parametrize(
    ("name", "attribute", "label"),
    [
        ("", 'Name="Description" Value="tumour"', "tumour"),
        ("", 'Name="tumour" Value=""', "tumour"),
        ("stroma", 'Name="Description" Value="by Ann"', "stroma"),
        ("", 'Name="Description" Value=""', None),
    ],
)
def test_imagescope_class_from_layer_attribute(tmp_path, name, attribute, label):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in SQUARE)
    layer = f'<Attributes><Attribute Id="0" {attribute}/></Attributes><Regions><Region>{vertices}</Region></Regions>'
    path = write_text_file(
        tmp_path / "a.xml", f'<Annotations><Annotation Name="{name}">{layer}</Annotation></Annotations>'
    )
    assert [annotation.label for annotation in list_annotations(path)] == [label]


def test_small_colour_mask_upscaled_with_holes(image_directory):
    mask = np.zeros((32, 48, 3), np.uint8)
    mask[:20, :20] = (255, 0, 0)
    mask[5:10, 5:10] = (0, 0, 255)
    Image.fromarray(mask).save(image_directory / "a_mask.png")
    areas = {
        annotation.label: annotation.geometry.area for annotation in list_annotations(image_directory / "a_mask.png")
    }
    assert areas == {"#ff0000": 1500, "#0000ff": 100}


@pytest.mark.parametrize("name", ["a.roi", "a.zip"])
def test_truncated_roi_rejected(tmp_path, name):
    path = tmp_path / name
    make_counter_roi().tofile(path)
    content = path.read_bytes()
    for length in range(1, len(content), 5):
        path.write_bytes(content[:length])
        with pytest.raises(HistozooError, match="cut off or damaged"):
            list_annotations(path)


def test_oversized_file_rejected_before_parsing(tmp_path, monkeypatch):
    with write_text_file(tmp_path / "a.csv", FIJI_RESULTS + "3,0,120,5,12.5,0,1\n" * 4000).open("r+b") as file:
        file.truncate(201 * 2**20)
    with pytest.raises(HistozooError, match="limit of 200 MB"):
        list_annotations(tmp_path / "a.csv")
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.roi", bytes(2**20))
    monkeypatch.setattr(annotation_file, "MAX_FILE_BYTES", 2**19)
    with pytest.raises(HistozooError, match="over the limit"):
        list_annotations(tmp_path / "a.zip")


COMPOSITE_PATH = np.array([0, 0, 0, 1, 9, 0, 3, 9, 5, 5, 9, 0, 9, 4, 0, 2, 2, 1, 4, 2, 1, 2, 4, 4], np.float32)
INTACT_FILES = {
    "counter.xml": CELL_COUNTER.encode(),
    "view.ndpa": NDPA.encode(),
    "results.csv": FIJI_RESULTS.encode(),
    "points.roi": make_counter_roi().tobytes(),
    "outline.roi": make_roi(np.array(SQUARE) + 0.5).tobytes(),
    "composite.roi": ImagejRoi(roitype=ROI_TYPE.RECT, multi_coordinates=COMPOSITE_PATH, shape_roi_size=24).tobytes(),
}
BYTE_FRAGMENTS = st.binary(max_size=3) | st.sampled_from(
    [b"nan", b"e999", b"-", b",", b'"', b"\n", b"\x7f\xff", b"9" * 30]
)


@pytest.mark.parametrize("name", INTACT_FILES)
@settings(max_examples=100)
@given(edits=st.lists(st.tuples(st.integers(0, 999), st.booleans(), BYTE_FRAGMENTS), min_size=1, max_size=3))
def test_fuzzed_file_is_valid_or_rejected(image_directory, name, edits):
    content = bytearray(INTACT_FILES[name])
    for offset, is_insertion, fragment in edits:
        offset %= len(content)
        end = offset if is_insertion else offset + len(fragment)
        content[offset:end] = fragment
    (image_directory / name).write_bytes(content)
    image = image_directory / ("hamamatsu.ndpi" if "ndpa" in name else "a.tif")
    with suppress(HistozooError):
        for annotation in read_annotations(image_directory / name, image) or []:
            assert annotation.geometry.is_valid
            assert np.isfinite(shapely.get_coordinates(annotation.geometry)).all()
