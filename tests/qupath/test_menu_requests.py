"""The process behind QuPath's menu. The oracle is the image that QuPath would show, made with NumPy."""

import contextlib
import functools
import io
import json
import uuid

import histozoo
import numpy as np
import pytest
import shapely
from helpers import microscope_writers, vendor_writers
from helpers.compatibility import assert_qupath_imports
from helpers.files import parse_probabilities, read_table
from helpers.models import write_mean_colour_model, write_pixel_model
from helpers.qupath import CLASS_NAMES, make_block_image, make_reader_builder
from helpers.sections import make_section
from helpers.slides import save_slide
from histozoo_qupath.menu.dispatch import handle_request
from histozoo_qupath.menu.protocol import EVENT_PREFIX
from PIL import Image
from shapely.geometry import mapping, shape

PIXELS = make_block_image(0)


@pytest.fixture(scope="module")
def tile_model(tmp_path_factory):
    return write_mean_colour_model(tmp_path_factory.mktemp("model"), size=32, classes=CLASS_NAMES)


@pytest.fixture
def slide(tmp_path):
    return save_slide(tmp_path / "-a 'b' $c.tif", PIXELS, 0.5, "zlib")


def make_feature(geometry, label=None, z=0):
    properties = {"objectType": "annotation"} | ({"classification": {"name": label}} if label else {})
    geojson = {**mapping(geometry), "plane": {"c": -1, "z": z, "t": 0}}
    return {"type": "Feature", "id": str(uuid.uuid4()), "geometry": geojson, "properties": properties}


def transform_image(pixels, builder, *steps):
    """Apply crops, as x, y, width and height, and clockwise angles. Return QuPath's pixels and builder."""
    for step in steps:
        builder = builder | {"metadata": {"width": pixels.shape[1], "height": len(pixels)}}
        if isinstance(step, int):
            pixels = np.rot90(pixels, -step // 90)
            builder = {"builderType": "rotated", "builder": builder, "rotation": f"ROTATE_{step}"}
        else:
            x, y, width, height = step
            pixels = pixels[y : y + height, x : x + width]
            builder = {"builderType": "cropped", "builder": builder, "region": {"x": x, "y": y}}
    return pixels, builder


def describe_image(path, pixels=PIXELS, builder=None, annotations=(), selection=None, **fields):
    prefix = path.parent / uuid.uuid4().hex
    prefix.with_suffix(".json").write_text(json.dumps({"type": "FeatureCollection", "features": list(annotations)}))
    thumbnail = np.atleast_3d(pixels)[1::3, 1::3]
    thumbnail.transpose(2, 0, 1).astype(">f4").tofile(prefix)
    return {
        "name": path.name,
        "path": str(path),
        "builder": json.dumps(builder or make_reader_builder()),
        "width": pixels.shape[1],
        "height": len(pixels),
        "pixel_size": [0.5, 0.5],
        "annotation_path": str(prefix.with_suffix(".json")),
        "selected_ids": None if selection is None else [feature["id"] for feature in selection],
        "thumbnail_path": str(prefix),
        "thumbnail_size": thumbnail.shape[:2],
    } | fields


def send_request(directory, images, model="", options="--mask none", action="run", **fields):
    """Return the exit status, the text of all messages, and the other events, with any objects under `features`."""
    request = {"action": action, "model": str(model), "options": options, **fields}
    request |= {"work_directory": str(directory), "project_directory": str(directory)}
    request["images"] = [image | {"index": index} for index, image in enumerate(images)]
    (directory / "request.json").write_text(json.dumps(request))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = handle_request(directory / "request.json")
    events = [json.loads(line.removeprefix(EVENT_PREFIX)) for line in output.getvalue().splitlines() if line]
    results = [event for event in events if event["type"] in ("objects", "choices")]
    for event in results:
        if "object_path" in event:
            event["features"] = list(map(json.loads, (directory / event["object_path"]).read_text().splitlines()))
            assert_qupath_imports({"type": "FeatureCollection", "features": event["features"]})
    return status, "\n".join(event["text"] for event in events if event["type"] == "message"), results


def assert_tiles_match(features, pixels, expected_area):
    """Assert that the tiles cover `expected_area`, and that each has the class of its strongest channel in `pixels`."""
    boxes = [shape(feature["geometry"]) for feature in features]
    assert shapely.union_all(boxes).equals(expected_area)
    assert sum(box.area for box in boxes) == expected_area.area
    for box, feature in zip(boxes, features, strict=True):
        left, top, right, bottom = map(int, box.bounds)
        (channel,) = np.unique(pixels[top:bottom, left:right].argmax(axis=2))
        assert feature["properties"]["classification"]["name"] == CLASS_NAMES[channel]


def test_tile_probabilities_match_infer(tile_model, slide, tmp_path):
    status, text, [event] = send_request(tmp_path, [describe_image(slide)], tile_model)
    assert (status, event["task"]) == (0, "tile")
    assert text.startswith(f"{slide.name}: 24 tiles.")
    [summary] = histozoo.infer(tile_model, slide, tmp_path / "expected", mask="none")
    actual = [list(feature["properties"]["measurements"].values()) for feature in event["features"]]
    np.testing.assert_allclose(actual, parse_probabilities(read_table(summary.folder / "tiles.csv")), atol=1e-6)


@pytest.mark.parametrize(
    "steps",
    [(90,), (180,), (270,), ((32, 64, 128, 64),), (90, (32, 64, 96, 128)), ((64, 0, 96, 128), 270, (32, 0, 96, 96))],
    ids=str,
)
def test_transformed_image_with_ignored_area(tile_model, slide, tmp_path, steps):
    pixels, builder = transform_image(PIXELS, make_reader_builder(), *steps)
    ignored_area = shapely.box(32, 0, 96, 32)
    builder = {"builderType": "pyramidize", "builder": builder}
    image = describe_image(slide, pixels, builder, [make_feature(ignored_area, "Ignore*")])
    _, _, [event] = send_request(tmp_path, [image], tile_model)
    assert_tiles_match(event["features"], pixels, shapely.box(0, 0, *pixels.shape[1::-1]).difference(ignored_area))


def test_only_selected_annotations_are_processed(tile_model, slide, tmp_path):
    pixels, builder = transform_image(PIXELS, make_reader_builder(), 90)
    selection = [make_feature(shapely.box(0, 32, 64, 96), "Tumor"), make_feature(shapely.Point(100, 100))]
    annotations = [*selection, make_feature(shapely.box(64, 0, 128, 64), "Tumor")]
    _, _, [event] = send_request(tmp_path, [describe_image(slide, pixels, builder, annotations, selection)], tile_model)
    assert_tiles_match(event["features"], pixels, shapely.box(0, 32, 64, 96))


def test_uncropped_canvas_is_offset(tile_model, tmp_path):
    pixels = np.pad(PIXELS, ((0, 128), (0, 64), (0, 0)), "wrap")
    vendor_writers.write_leica(tmp_path, pixels, 0.5)
    canvas = vendor_writers.pad_to_canvas(pixels)
    builder = make_reader_builder("--no-crop", provider="openslide.OpenslideServerBuilder")
    _, _, [event] = send_request(tmp_path, [describe_image(tmp_path / "leica.scn", canvas, builder)], tile_model)
    left, top = vendor_writers.OFFSET
    assert_tiles_match(event["features"], canvas, shapely.box(left, top, left + 256, top + 256))


def test_pixel_size_comes_from_qupath(tile_model, slide, tmp_path):
    _, _, [event] = send_request(tmp_path, [describe_image(slide, pixel_size=[0.25, 0.25])], tile_model)
    assert {shape(feature["geometry"]).area for feature in event["features"]} == {64 * 64}


def test_scenes_are_identified_by_pixels_and_pooled(tile_model, tmp_path):
    scenes = [make_block_image(seed) for seed in range(3)]
    path = microscope_writers.write_czi(tmp_path / "brain.czi", list(map(microscope_writers.make_scene, scenes)))
    # The series indices are offset, as by an overview image. The last view repeats a scene.
    views = [
        transform_image(scenes[index], make_reader_builder("--series", str(index + 1)), *steps)
        for index, steps in [(1, ()), (2, (270,)), (1, ((0, 0, 128, 128),))]
    ]
    status, _, events = send_request(tmp_path, [describe_image(path, *view) for view in views], tile_model)
    assert status == 0
    for event, (pixels, _) in zip(events, views, strict=True):
        assert_tiles_match(event["features"], pixels, shapely.box(0, 0, *pixels.shape[1::-1]))
    [table] = tmp_path.glob("histozoo/results/001-*/summary.csv")
    assert [(row["name"], row["tiles"]) for row in read_table(table)] == [("brain-2", "24"), ("brain-3", "24")]


def test_cells_in_selected_plane_of_fluorescence_scene(tmp_path):
    centres = np.random.default_rng(0).integers(-4, 5, (2, 2, 12, 2)) + np.argwhere(np.ones((4, 3))) * 40 + 24
    x, y = np.indices((128, 176))[::-1]
    squared_distances = (x - centres[..., :1, None]) ** 2 + (y - centres[..., 1:, None]) ** 2
    stacks = (100 + 3000 * (squared_distances < 64).any(axis=2)).astype(np.uint16)
    scenes = [stack[:, None, :, :, None] for stack in stacks]
    path = microscope_writers.write_czi(tmp_path / "stack.czi", scenes, names=["DAPI"], is_fluorescence=True)
    selection = [make_feature(shapely.box(0, 0, 176, 128), z=1)]
    annotations = [*selection, make_feature(shapely.box(0, 0, 90, 128), "Ignore*", z=0)]
    image = describe_image(path, stacks[1, 1], None, annotations, selection, z_count=2)
    _, text, events = send_request(tmp_path, [image], options="--detector watershed --diameter 16px")
    features = events[0]["features"]
    assert {feature["geometry"]["plane"]["z"] for feature in features} == {1}, text
    actual = shapely.get_coordinates([shape(feature["geometry"]).centroid for feature in features])
    assert len(actual) == 12
    assert np.abs(actual[:, None] - centres[1, 1] - 0.5).max(axis=2).min(axis=0).max() < 0.5


def test_rotated_cells_keep_contours_and_measurements(tmp_path):
    section, _ = make_section(0, size=(160, 224))
    slide = save_slide(tmp_path / "section.tif", section, 0.5, "zlib")
    image = describe_image(slide, *transform_image(section, make_reader_builder(), 90))
    _, _, [event] = send_request(tmp_path, [image], options="--detector watershed --diameter 12um")
    histozoo.detect(slide, tmp_path / "expected.geojson", detector="watershed", diameter="12um")
    expected = json.loads((tmp_path / "expected.geojson").read_text())["features"]
    assert len(expected) > 3
    for actual, cell in zip(event["features"], expected, strict=True):
        x, y = np.transpose(cell["geometry"]["coordinates"][0])
        np.testing.assert_allclose(actual["geometry"]["coordinates"][0], np.c_[160 - y, x], atol=0.011)
        assert cell["properties"]["measurements"].items() <= actual["properties"]["measurements"].items()


def test_pixel_regions_replace_only_unedited_regions_in_selection(slide, tmp_path):
    model = write_pixel_model(tmp_path / "pixels.onnx")
    pixels, builder = transform_image(PIXELS, make_reader_builder(), 270)
    options = "--mask none --min-region-area 0"
    _, _, [event] = send_request(tmp_path, [describe_image(slide, pixels, builder)], model, options)
    regions = event["features"]
    rows, columns = np.mgrid[16:192:32, 16:128:32]
    for channel, region in enumerate(regions):
        is_inside = shapely.contains_xy(shape(region["geometry"]), columns, rows)
        np.testing.assert_array_equal(is_inside, pixels[rows, columns].argmax(axis=2) == channel)

    unedited, unlocked, reshaped = regions
    unlocked["properties"]["isLocked"] = False
    reshaped["geometry"] = mapping(shape(reshaped["geometry"]).buffer(1))
    area = shapely.box(0, 0, 128, 100)
    selection = [make_feature(area)]
    image = describe_image(slide, pixels, builder, regions + selection, selection)
    _, _, [event] = send_request(tmp_path, [image], model, options)
    assert event["replaced_ids"] == [unedited["id"]]
    *new_regions, remainder = (shape(feature["geometry"]) for feature in event["features"])
    assert shapely.union_all(new_regions).symmetric_difference(area).area < 0.02 * area.area
    assert remainder.symmetric_difference(shape(unedited["geometry"]).difference(area)).area < 1
    assert not event["features"][-1]["properties"]["measurements"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"path": None}, "not one local file"),
        ({"width": 100}, "no scan of that size"),
        ({"builder": '{"builderType": "affine"}'}, "unsupported transform 'affine'"),
        ({"pixel_size": [0.5, 0.6]}, "not square"),
        ({"selected_ids": []}, "No annotation with an area is selected"),
    ],
)
def test_unusable_image_fails_alone(tile_model, slide, tmp_path, fields, message):
    images = [describe_image(slide, name="bad") | fields, describe_image(slide)]
    status, text, events = send_request(tmp_path, images, tile_model)
    assert (status, [event["index"] for event in events]) == (1, [1])
    assert text.startswith("Error: bad: ")
    assert message in text


def test_identical_scenes_are_refused(tile_model, tmp_path):
    path = microscope_writers.write_czi(tmp_path / "twins.czi", [microscope_writers.make_scene(PIXELS)] * 2)
    status, text, events = send_request(tmp_path, [describe_image(path)], tile_model)
    assert (status, events, "cannot be distinguished" in text) == (1, [], True)


@pytest.mark.parametrize(
    ("options", "message"),
    [("--maks none", "--mask"), ("--mask 'none", "quotation mark"), ("--roi a.geojson", "The dialog sets --roi")],
)
def test_invalid_options_are_reported(tile_model, slide, tmp_path, options, message):
    status, text, events = send_request(tmp_path, [describe_image(slide)], tile_model, options)
    assert (status, events, message in text) == (1, [], True)


def test_models_that_cannot_be_exported_name_the_menu(tmp_path):
    for model in ("unet.brca-m2c", write_pixel_model(tmp_path / "pixels.onnx")):
        with pytest.raises(histozoo.UsageError, match="histozoo setup-qupath"):
            histozoo.export(model, tmp_path / "exported", to="qupath")


def test_options_are_not_expanded():
    text = r'--mask "C:\new masks\$HOME #1" --channels \\server --set a=1'
    expected = {"mask": r"C:\new masks\$HOME #1", "channels": r"\\server", "settings": {"a": "1"}}
    assert histozoo.parse_options(histozoo.detect, text) == expected


@pytest.mark.slow
def test_training_uses_transformed_annotations_and_patients(tmp_path):
    images = []
    for seed in range(3):
        Image.fromarray(make_block_image(seed)).save(tmp_path / f"{seed}.png")
        pixels, builder = transform_image(make_block_image(seed), make_reader_builder(), 90, (32, 0, 96, 192))
        annotations = [
            make_feature(shapely.box(x, y, x + 32, y + 32), CLASS_NAMES[pixels[y, x].argmax()])
            for y, x in 32 * np.argwhere(np.ones((6, 3)))
        ]
        generated = make_feature(shapely.box(0, 0, 32, 32), "generated")
        metadata = {"histozoo class": "generated", "histozoo area px": "1024"}
        generated["properties"] |= {"isLocked": True, "metadata": metadata}
        patient = {"Patient": f"={seed // 2}, 'a'"}
        images.append(
            describe_image(tmp_path / f"{seed}.png", pixels, builder, [*annotations, generated], metadata=patient)
        )
    request = {"model": "-my $model", "options": "--method haralick+lda --patch-size 32", "action": "train"}
    status, text, _ = send_request(tmp_path, images, task="tile", **request)
    assert status == 0, text
    model = tmp_path / "histozoo/models/-my $model.onnx"
    card = histozoo.info(model)
    assert (sorted(card.class_names), sum(card.training["patches"].values())) == (sorted(CLASS_NAMES), 54)
    assert card.scores.protocol.startswith("2-fold")  # one fold for each patient
    assert card.scores.accuracy == 1

    _, _, [event] = send_request(tmp_path, [], action="list")
    names = [choice["model"] for choice in event["choices"]]
    assert names == ["", str(model), *(entry["name"] for entry in histozoo.models())]
    assert "already exists" in send_request(tmp_path, images, task="tile", **request)[1]
    assert "name without" in send_request(tmp_path, images, task="tile", **request | {"model": "../a"})[1]


@pytest.mark.parametrize(("task", "expected_method"), [("cell", "unet"), ("pixel", "filters"), ("tile", "timm")])
def test_training_has_default_method(tmp_path, monkeypatch, task, expected_method):
    @functools.wraps(histozoo.train)
    def report_method(*_, method, **__):
        raise histozoo.HistozooError(f"The method is {method}.")

    monkeypatch.setattr(histozoo, "train", report_method)
    pixels = make_block_image(0)
    Image.fromarray(pixels).save(tmp_path / "0.png")
    annotations = [make_feature(shapely.box(0, 0, 32, 32), "red")]
    images = [describe_image(tmp_path / "0.png", pixels, make_reader_builder(), annotations)]
    _, text, _ = send_request(tmp_path, images, task=task, model="model", options="", action="train")
    assert f"The method is {expected_method}." in text
