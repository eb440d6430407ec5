"""The readers, the writer and the sample data, in a real viewer."""

import json

import histozoo
import napari
import numpy as np
import pytest
import roifile
import shapely
import tifffile
from helpers.compatibility import assert_qupath_imports
from helpers.data import get_data_path
from helpers.files import read_table
from helpers.microscope_writers import write_nd2
from helpers.models import COLOURS, write_mean_colour_model, write_pixel_model
from helpers.patches import load_ihc_image
from helpers.slides import save_slide
from histozoo import Drawn
from histozoo.cli.demos.ihc import simulate_field
from histozoo.slides.slide import Level, Slide
from hypothesis import given
from hypothesis import strategies as st
from napari_histozoo.legend import Legend
from napari_histozoo.overlays import MAX_ZOOM
from napari_histozoo.readers import get_annotation_reader, open_path
from napari_histozoo.slides import PATH_KEY
from PIL import Image
from qtpy.QtWidgets import QFileDialog

PLUGIN = "napari-histozoo"
indices = st.integers(-40, 39) | st.slices(40)


@given(st.tuples(indices, indices) | indices | st.just((..., 1)) | st.tuples(indices, st.just(...), st.just(slice(2))))
def test_lazy_level_indexing_matches_numpy(key):
    pixels = load_ihc_image()[:40, :50]
    np.testing.assert_array_equal(histozoo.pyramid(Slide.from_pixels(pixels))[0][key], pixels[key])


def test_huge_slide_decodes_only_visible_tiles(viewer, monkeypatch, tmp_path):
    decoded_tiles = []

    def decode_tile(*grid_indices):
        decoded_tiles.append(grid_indices)
        return load_ihc_image()[:256, :256]

    def build_level(size):
        return Level((size, size), (256, 256), decode_tile)

    levels = [build_level(100_000 // factor) for factor in (1, 4, 64)]
    monkeypatch.setattr(histozoo, "open_slide", lambda path, **_: Slide(path, levels, None, None))
    (tmp_path / "huge.svs").touch()
    (layer,) = viewer.open(tmp_path / "huge.svs", plugin=PLUGIN)
    assert [shape[0] for shape in layer.data.shapes] == [100_000, 25_000, 6250, 1562]
    viewer.scene.camera.zoom = 1
    viewer.scene.camera.center = (0, 90_000, 90_000)
    viewer.screenshot(flash=False)
    assert layer.data_level == 0
    assert len(decoded_tiles) < 120


def test_brightfield_and_fluorescence_slide_pixels(viewer):
    path = get_data_path("slides/cmu-1-small-region.svs")
    (layer,) = viewer.open(path, plugin=PLUGIN)
    with histozoo.open_slide(path) as slide:
        np.testing.assert_array_equal(layer.data[0][900:1000, 800:1100], slide.levels[0].read(900, 800, 100, 300))
    assert layer.data[1][:].shape == layer.data[1].shape
    (layer,) = viewer.open(next(get_data_path("slides").glob("*.ndpi")), plugin=PLUGIN)
    assert np.median(layer.data[-1][:]) < 64


def test_plain_files_are_left_to_napari_and_open_from_menu(viewer, monkeypatch, tmp_path):
    pixels = load_ihc_image()[:64, :64]
    for name in ("a.png", "a.tif", "a.tiff", "a.bmp"):
        Image.fromarray(pixels).save(tmp_path / name)
    np.save(tmp_path / "a_seg.npy", pixels)
    (tmp_path / "a.csv").write_text("index,axis-0,axis-1\n0,1,2\n")
    for path in sorted(tmp_path.iterdir()):
        (layer,) = viewer.open(path, plugin=None)  # raises if several plugins claim the name
        assert layer.source.reader_plugin == "napari"
    (submenu,) = (action.menu() for action in viewer.window.file_menu.actions() if action.text() == "IO Utilities")
    (action,) = (action for action in submenu.actions() if "Open with histozoo" in action.text())
    for name in ("a.png", "a.tif"):
        monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_, name=name: (str(tmp_path / name), ""))
        action.trigger()
        assert viewer.layers[-1].metadata[PATH_KEY] == tmp_path / name
        np.testing.assert_array_equal(viewer.layers[-1].data, pixels)


def test_scenes_open_as_layers(viewer, tmp_path):
    stack = np.random.default_rng(0).integers(255, size=(2, 4, 30, 40, 1), dtype=np.uint8)
    layers = viewer.open(write_nd2(tmp_path / "a.nd2", [stack, stack], names="ABCD"), plugin=PLUGIN)
    assert [(layer.name, layer.visible) for layer in layers] == [("a.nd2#2", False), ("a.nd2#1", True)]


def test_tile_result_aligns_with_slide(viewer, tmp_path):
    pattern = np.random.default_rng(0).integers(3, size=(6, 9))
    pixels = np.array(list(COLOURS.values()), np.uint8)[pattern].repeat(64, 0).repeat(64, 1)
    slide = save_slide(tmp_path / "s.tif", pixels, 0.5, "zlib")
    histozoo.infer(write_mean_colour_model(tmp_path), slide, tmp_path / "out", mask="none")
    image, red, *_, classes = viewer.open(tmp_path / "out", plugin=PLUGIN)
    for row, column in np.ndindex(pattern.shape):
        for offset in (0.1, 63.9):
            position = row * 64 + offset, column * 64 + offset
            assert classes.get_value(position, world=True) == pattern[row, column] + 1
            assert image.get_value(position, world=True).argmax() == pattern[row, column]
    np.testing.assert_array_equal(red.data > 0.5, pattern == 0)


def test_dab_result_shows_intensity_classes(viewer, qtbot, tmp_path):
    slide = save_slide(tmp_path / "s.tif", simulate_field(np.random.default_rng(0), 0.5, False)[0], 0.5, "zlib")
    (summary,) = histozoo.detect(slide, tmp_path / "out", detector="watershed", diameter="8um")
    _, layer = viewer.open(tmp_path / "out", plugin=PLUGIN)
    qtbot.waitUntil(lambda: layer.data[0].overlay.predictions.outlines is not None, timeout=60_000)
    cells = read_table(tmp_path / "out/s/cells.csv")
    values = [layer.data[0][int(MAX_ZOOM * float(cell["y"])), int(MAX_ZOOM * float(cell["x"]))] for cell in cells]
    assert list(layer.features["class"][values]) == [cell["intensity_class"] for cell in cells]
    assert max(layer.get_color(value)[3] for value in values) < 0.1
    legend = Legend()
    qtbot.addWidget(legend)
    legend.show_summary(summary)
    assert [legend.item(row, 0).text() for row in range(legend.rowCount())] == ["Negative", "1+", "2+", "3+"]


@pytest.mark.parametrize("column_count", [3, 36], ids=["one level", "pyramid"])
def test_pixel_result_aligns_with_slide(viewer, tmp_path, column_count):
    pattern = np.random.default_rng(0).integers(3, size=(2, column_count))
    pixels = np.array(list(COLOURS.values()), np.uint8)[pattern].repeat(64, 0).repeat(64, 1)
    slide = save_slide(tmp_path / "s.tif", pixels, 0.5, "zlib")
    histozoo.infer(write_pixel_model(tmp_path / "model.onnx", size=136), slide, tmp_path / "out", mask="none")
    _, classes = viewer.open(tmp_path / "out", plugin=PLUGIN)
    assert classes.features["class"].tolist() == ["", *COLOURS]
    assert classes.multiscale == (column_count > 3)
    for row, column in np.ndindex(pattern.shape):
        value = classes.get_value((row * 64 + 32, column * 64 + 32), world=True)
        assert (value[1] if classes.multiscale else value) == pattern[row, column] + 1


def test_geojson_round_trip(viewer, tmp_path):
    ring = shapely.box(10, 10, 200, 150) - shapely.box(30, 30, 60, 60) - shapely.Point(120, 90).buffer(20)
    points = shapely.MultiPoint([(5.5, 7.25), (300, 20)])
    annotations = [Drawn(ring, "<b>Tumor", name="first", colour=(1, 2, 3)), Drawn(points, "<b>Tumor", colour=(1, 2, 3))]
    histozoo.write_annotations(tmp_path / "in.geojson", [*annotations, Drawn(shapely.box(0, 0, 5, 5), None)])
    napari.save_layers(
        str(tmp_path / "out.geojson"), viewer.open(tmp_path / "in.geojson", plugin=PLUGIN), plugin=PLUGIN
    )
    assert_qupath_imports(json.loads((tmp_path / "out.geojson").read_text()))
    region, unlabelled, point_annotation = histozoo.stream_annotations(tmp_path / "out.geojson")
    assert (region.label, region.name, region.colour) == ("<b>Tumor", "first", (1, 2, 3))
    assert (unlabelled.label, point_annotation.label) == (None, "<b>Tumor")
    assert region.geometry.symmetric_difference(ring).area < 1
    assert point_annotation.geometry.equals(points)


def test_writer_applies_transforms_and_repairs_polygons(viewer, tmp_path):
    viewer.add_image(load_ihc_image(), scale=(0.25, 0.25), translate=(100, 0))
    layer = viewer.add_shapes(name="Stroma", ndim=2, scale=(2, 2))
    layer.add_ellipses(np.array([[55, 10], [55, 30], [65, 30], [65, 10]]))
    layer.add_polygons(np.array([[50, 0], [60, 10], [60, 0], [50, 10]]))
    layer.save(str(tmp_path / "out.geojson"), plugin=PLUGIN)
    assert_qupath_imports(json.loads((tmp_path / "out.geojson").read_text()))
    ellipse, bow_tie = (annotation.geometry for annotation in histozoo.stream_annotations(tmp_path / "out.geojson"))
    np.testing.assert_allclose(ellipse.bounds, (80.5, 40.5, 240.5, 120.5), atol=0.02)
    assert bow_tie.area == pytest.approx(80 * 80 / 2)


def test_qupath_files_open(viewer):
    for path in get_data_path("annotations").rglob("*json"):
        if path.suffix == ".geojson":
            assert sum(len(layer.data) for layer in viewer.open(path, plugin=PLUGIN))
    assert len(viewer.layers) > 1


def test_fiji_annotations_open_on_source_image(viewer, tmp_path):
    overlay = [roifile.ImagejRoi.frompoints([[5, 5], [30, 5], [30, 20]], name="CA1").tobytes()]
    metadata = {"unit": "um", "Overlays": overlay}
    tifffile.imwrite(tmp_path / "a.tif", load_ihc_image()[:64, :64], imagej=True, resolution=(4, 4), metadata=metadata)
    _, shapes = open_path(viewer, tmp_path / "a.tif")
    assert (shapes.name, len(shapes.data)) == ("CA1", 1)
    open_path(viewer, save_slide(tmp_path / "b.tif", load_ihc_image(), 1.0))
    (tmp_path / "a_results.csv").write_text(" ,Mean,X,Y,Counter\n1,9,10,2.5,1\n")
    (points,) = open_path(viewer, tmp_path / "a_results.csv")
    assert points.name == "Counter 1"
    np.testing.assert_allclose(points.data, [[10, 40]], atol=0.5)
    (tmp_path / "sheet.csv").write_text("slide,animal\na,1\n")
    assert get_annotation_reader(str(tmp_path / "sheet.csv")) is None


def test_third_party_formats_open_and_other_json_declined(viewer, tmp_path):
    directory = get_data_path("misread/marks")
    for name in ("halo.annotations", "labelme.json", "coco.json", "voc.xml"):
        layers = viewer.open(directory / name, plugin=PLUGIN)
        assert [(layer.name, len(layer.data)) for layer in layers] == [("cortex", 1), ("striatum", 1)]
        viewer.layers.clear()
    (tmp_path / "settings.json").write_text('{"zoom": 2}')
    assert get_annotation_reader(str(tmp_path / "settings.json")) is None
    path = str(directory / "field_seg.npy")
    with pytest.raises(histozoo.HistozooError, match="In Cellpose, save the masks"):
        get_annotation_reader(path)(path)


def test_masks_open_as_annotations(viewer, tmp_path):
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    save_slide(tmp_path / "images/a.tif", load_ihc_image()[:128, :128], 0.5)
    label_image = np.kron(np.arange(1, 17).reshape(4, 4), np.pad(np.ones((8, 8)), 12)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "labels/a.tif", label_image)
    image, annotation_layer = open_path(viewer, tmp_path / "labels/a.tif")
    assert (image.rgb, annotation_layer.name, len(annotation_layer.data)) == (True, "cell", 16)

    Image.fromarray(np.uint8([[1, 2]]).repeat(64, 0).repeat(32, 1)).save(tmp_path / "images/a_mask.png")
    left, right = open_path(viewer, tmp_path / "images/a_mask.png")
    assert (left.name, right.name) == ("Class 1", "Class 2")
    assert shapely.Polygon(right.data[0]).bounds == (0, 64, 128, 128)
