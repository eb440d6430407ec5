"""`infer`: coordinates in every output, the tile grid, the tissue mask, and the results directory."""

import gzip
import json
import subprocess
import sys
from collections import Counter

import histozoo
import numpy as np
import pytest
import shapely
import tifffile
import yaozarrs
import zarr
from helpers.commands import run_cli
from helpers.compatibility import assert_qupath_imports
from helpers.data import get_data_path, read_tiles
from helpers.files import parse_probabilities, read_table
from helpers.models import COLOURS, write_mean_colour_model
from helpers.patches import load_ihc_image, make_mosaic
from helpers.slides import save_slide
from histozoo.results.directories import choose_result_names
from histozoo.results.plots.class_map import MAP_OPACITY
from histozoo.results.plots.overview import LINE_HEIGHT, MARGIN, MAX_PANEL_SIZE_PX
from histozoo.slides.formats import tiff
from histozoo.utils.colours import generate_class_colours
from PIL import Image

BACKGROUND_VALUE = 240


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_mean_colour_model(tmp_path_factory.mktemp("model"))


def make_background(height, width):
    return np.full((height, width, 3), BACKGROUND_VALUE, np.uint8)


def read_regions(directory):
    document = json.loads(gzip.decompress((directory / "objects.geojson.gz").read_bytes()))
    assert_qupath_imports(document)
    features = document["features"]
    return {
        feature["properties"]["classification"]["name"]: shapely.geometry.shape(feature["geometry"])
        for feature in features
    }


@pytest.mark.parametrize(
    ("mpp", "tile_size", "level"), [(0.25, 128, 0), (0.5, 64, 0), (0.346, 92, 0), (0.124, 256, 1), (0.09, 356, 1)]
)
def test_coordinates_in_every_output(model, tmp_path, mpp, tile_size, level):
    row_count, column_count = (37, 45) if tile_size < 200 else (12, 14)
    # The last row and column extend beyond the slide by a quarter of a tile.
    height = row_count * tile_size - tile_size // 4 - 1
    width = column_count * tile_size - tile_size // 4 - 1
    blocks = {"red": (0, 0), "green": (5, 7), "blue": (row_count - 2, column_count - 3)}
    pixels = make_background(height, width)
    for name, (row, column) in blocks.items():
        pixels[row * tile_size : (row + 2) * tile_size, column * tile_size : (column + 3) * tile_size] = COLOURS[name]
    (summary,) = histozoo.infer(model, save_slide(tmp_path / "slide.ome.tif", pixels, mpp), tmp_path / "out")
    directory = tmp_path / "out/slide"
    expected = {
        (row + y, column + x): name for name, (row, column) in blocks.items() for y in (0, 1) for x in (0, 1, 2)
    }

    table = read_table(directory / "tiles.csv")
    assert list(table[0]) == ["x", "y", "width", "height", "class", "prob_red", "prob_green", "prob_blue"]
    assert {(int(row["y"]) / tile_size, int(row["x"]) / tile_size): row["class"] for row in table} == expected
    assert {(row["width"], row["height"]) for row in table} == {(str(tile_size), str(tile_size))}

    boxes = {
        name: shapely.box(
            x * tile_size, y * tile_size, min((x + 3) * tile_size, width), min((y + 2) * tile_size, height)
        )
        for name, (y, x) in blocks.items()
    }
    matches = {name: region.equals(boxes[name]) for name, region in read_regions(directory).items()}
    assert matches == dict.fromkeys(blocks, True)

    group = zarr.open_group(directory / "probabilities.ome.zarr", mode="r")
    yaozarrs.validate_zarr_store(directory / "probabilities.ome.zarr")
    assert yaozarrs.v04.Image.model_validate(group.attrs.asdict()).omero.channels[2].label == "blue"
    (multiscale,) = group.attrs["multiscales"]
    assert multiscale["version"] == "0.4"
    assert [axis["name"] for axis in multiscale["axes"]] == list("tczyx")
    scale, translation = (
        np.array(step[step["type"]][3:]) for step in multiscale["datasets"][0]["coordinateTransformations"]
    )
    values = group["0"][0, :, 0]
    grid_indices = np.argwhere(np.isfinite(values[0]))
    centres = [[int(row["y"]) + (tile_size - 1) / 2, int(row["x"]) + (tile_size - 1) / 2] for row in table]
    np.testing.assert_allclose((grid_indices * scale + translation) / mpp, centres, atol=0.01)
    np.testing.assert_allclose(values[:, *grid_indices.T].T, parse_probabilities(table), atol=1e-6)

    overview = Image.open(directory / "overview.png")
    for (name, box), colour in zip(boxes.items(), generate_class_colours(3), strict=True):
        x, y = np.array(box.centroid.coords[0]) * MAX_PANEL_SIZE_PX / width + [MARGIN, MARGIN + 2 * LINE_HEIGHT + 6]
        np.testing.assert_allclose(overview.getpixel((x, y)), COLOURS[name], atol=8)
        np.testing.assert_allclose(
            overview.getpixel((x + MAX_PANEL_SIZE_PX + MARGIN, y)), colour, atol=255 - MAP_OPACITY
        )

    stored_summary = json.loads((directory / "summary.json").read_text())
    (summary_row,) = read_table(tmp_path / "out/summary.csv")
    assert (stored_summary["status"], stored_summary["level"], stored_summary["mpp_source"]) == (
        "done",
        level,
        "resolution tag",
    )
    assert stored_summary["run"]["model_sha256"] == histozoo.load(model).sha256
    for name, box in boxes.items():
        assert stored_summary["classes"][name]["area_px"] == summary.classes[name].area_px == box.area
        assert float(summary_row[f"area_mm2_{name}"]) == pytest.approx(box.area * mpp**2 / 1e6)


def test_infer_matches_predict_on_resampled_edge_tiles(tiles, tmp_path):
    model = tmp_path / "model.onnx"
    histozoo.train(tiles, model, method="gd-glcm", mpp=0.5)
    pixels = make_mosaic(read_tiles(tiles)[1][:24], 6)[:, :820]
    histozoo.infer(model, save_slide(tmp_path / "slide.tif", pixels, 0.346, "zlib"), tmp_path / "out", mask="none")
    table = read_table(tmp_path / "out/slide/tiles.csv")
    paths = [tmp_path / f"{index}.png" for index in range(len(table))]
    for row, path in zip(table, paths, strict=True):
        Image.fromarray(pixels[int(row["y"]) :, int(row["x"]) :][:217, :217]).save(path)
    assert len(table) == 12
    np.testing.assert_allclose(
        histozoo.predict(model, paths, mpp=0.346).probabilities, parse_probabilities(table), atol=1e-5
    )


def test_edge_tile_requires_half_coverage(model, tmp_path):
    for name, size, expected in [("half", (64, 96), 2), ("less", (64, 95), 1), ("corner", (104, 104), 3)]:
        Image.fromarray(load_ihc_image()[: size[0], : size[1]]).save(tmp_path / f"{name}.png")
        (summary,) = histozoo.infer(model, tmp_path / f"{name}.png", tmp_path / "out", mpp=0.5, mask="none")
        assert summary.tiles == expected


def test_tiff_tiles_decoded_once_and_background_skipped(tmp_path, monkeypatch):
    pixels = make_background(4096, 8192)
    pixels[:3072] = np.tile(load_ihc_image(), (6, 16, 1))
    slide = save_slide(tmp_path / "slide.tif", pixels, 0.5)
    decode_calls = []
    original_level_class = tiff.RawLevel

    def make_recording_level(size, tile_size, decode):
        def record_decode(*tile_index):
            decode_calls.append((size, *tile_index))
            return decode(*tile_index)

        return original_level_class(size, tile_size, record_decode)

    monkeypatch.setattr(tiff, "RawLevel", make_recording_level)
    histozoo.infer(write_mean_colour_model(tmp_path, 224), slide, tmp_path / "out", workers=4)
    assert max(Counter(decode_calls).values()) == 1
    assert max(row for size, row, *_ in decode_calls if size == (4096, 8192)) == 12


def test_results_independent_of_worker_count(model, tmp_path):
    slide = save_slide(tmp_path / "slide.tif", np.tile(load_ihc_image(), (17, 1, 1)), 0.5)
    for workers in (1, 5):
        histozoo.infer(model, slide, tmp_path / str(workers), workers=workers, mask="none")
    for name in ("tiles.csv", "objects.geojson.gz", "overview.png"):
        assert (tmp_path / "1/slide" / name).read_bytes() == (tmp_path / "5/slide" / name).read_bytes()
    # 136 rows of tiles span more than one chunk of the probability map.
    values = zarr.open_group(tmp_path / "5/slide/probabilities.ome.zarr", mode="r")["0"][:].reshape(3, -1).T
    np.testing.assert_allclose(values, parse_probabilities(read_table(tmp_path / "1/slide/tiles.csv")), atol=1e-6)


@pytest.mark.parametrize("background", [BACKGROUND_VALUE, 200, 255, (232, 225, 210), 0])
def test_tissue_mask_finds_pale_and_adipose_tissue(tiles, tmp_path, background):
    pixels = np.random.default_rng(0).normal(background, 1.5, (1800, 2400, 3)).clip(0, 255).astype(np.uint8)
    min_illumination = 0 if np.any(background) else 255  # a black background is padding, not the illumination
    illumination = np.maximum(np.broadcast_to(background, 3), min_illumination) / 255
    tissue = np.vstack([make_mosaic(read_tiles(tiles)[1][-24:], 6)[:, :512], load_ihc_image() // 3 + 170])
    pixels[320:1432, 640:1152] = (tissue * illumination / np.percentile(tissue, 99) * 255).clip(0, 255)
    histozoo.infer(
        write_mean_colour_model(tmp_path, 160), save_slide(tmp_path / "s.tif", pixels, 0.5), tmp_path / "out"
    )
    actual = {(int(row["y"]) // 160, int(row["x"]) // 160) for row in read_table(tmp_path / "out/s/tiles.csv")}
    interior_tiles = {(row, column) for row in range(2, 9) for column in range(4, 7)}
    assert interior_tiles <= actual <= interior_tiles | {(row, 7) for row in range(2, 9)}


def test_blank_slide_gives_empty_result(model, tmp_path):
    process = run_cli(
        "infer", model, save_slide(tmp_path / "blank.tif", make_background(700, 900), 0.5), "-o", tmp_path / "out"
    )
    assert process.returncode == 0
    assert read_table(tmp_path / "out/summary.csv")[0]["status"] == "empty"
    assert read_table(tmp_path / "out/blank/tiles.csv") == []
    assert read_regions(tmp_path / "out/blank") == {}


def test_infer_on_real_aperio_slide(model, tmp_path):
    (summary,) = histozoo.infer(model, get_data_path("slides/cmu-1-small-region.svs"), tmp_path)
    assert (summary.name, summary.mpp, summary.mpp_source, summary.resampled) == (
        "cmu-1-small-region",
        0.499,
        "Aperio header",
        False,
    )
    assert 0.3 < summary.tiles * 64**2 / (2220 * 2967) < 0.5


def test_corrupt_tile_counted_as_unread(model, tmp_path):
    slide = save_slide(tmp_path / "slide.tif", np.tile(load_ihc_image(), (2, 2, 1)), 0.5)
    with tifffile.TiffFile(slide) as file:
        offset = file.pages[0].dataoffsets[5]
    with slide.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(800))
    process = run_cli("infer", model, slide, "-o", tmp_path / "out")
    assert process.returncode == 1
    assert "x=256, y=256" in process.stderr
    unread_coordinates = [
        (int(row["x"]), int(row["y"])) for row in read_table(tmp_path / "out/slide/tiles.csv") if not row["class"]
    ]
    assert sorted(unread_coordinates) == [(x, y) for x in range(256, 512, 64) for y in range(256, 512, 64)]
    (summary_row,) = read_table(tmp_path / "out/summary.csv")
    assert (summary_row["status"], summary_row["unread_tiles"]) == ("incomplete", "16")


def test_result_key_covers_model_slide_and_settings(model, tmp_path):
    slide = save_slide(tmp_path / "slide.tif", load_ihc_image(), 0.5)
    output_directory = tmp_path / "out"
    first_summaries = histozoo.infer(model, slide, output_directory)
    (output_directory / "slide/notes.txt").write_text("mine")
    # The timings are equal too, so nothing was recomputed.
    assert histozoo.infer(model, slide, output_directory) == first_summaries
    other_model = write_mean_colour_model(tmp_path, 32)
    with pytest.raises(histozoo.HistozooError, match=r"another model.*--overwrite"):
        histozoo.infer(other_model, slide, output_directory)
    with pytest.raises(histozoo.HistozooError, match="other settings"):
        histozoo.infer(model, slide, output_directory, mask="none")
    with pytest.raises(histozoo.HistozooError, match="another slide"):
        histozoo.infer(model, save_slide(slide, load_ihc_image()[::-1], 0.5), output_directory)
    assert histozoo.infer(other_model, slide, output_directory, overwrite=True)[0].tile_width == 32
    assert read_table(output_directory / "slide/tiles.csv")[0]["width"] == "32"
    assert (output_directory / "slide/notes.txt").read_text() == "mine"
    assert sorted(path.name for path in output_directory.iterdir()) == [
        ".work",
        "contact-sheet.html",
        "slide",
        "summary.csv",
    ]


@pytest.mark.parametrize("name", ["summary.csv", "contact-sheet.html", "slide/tiles.csv"])
def test_infer_preserves_user_files(model, tmp_path, name):
    (tmp_path / "slide").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(histozoo.HistozooError, match="another output"):
        histozoo.infer(model, save_slide(tmp_path / "slide.tif", load_ihc_image(), 0.5), tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_cohort_continues_after_failed_slide(model, tmp_path):
    for directory in ("a", "b"):
        (tmp_path / directory).mkdir()
        save_slide(tmp_path / directory / "slide.TIF", load_ihc_image(), 0.5)
    (tmp_path / "a/bad.svs").write_text("no slide")
    for _ in range(2):  # the second run must not mistake the first one's outputs for slides
        assert run_cli("infer", model, tmp_path, "-o", tmp_path / "out").returncode == 1
        statuses = [row["status"] for row in read_table(tmp_path / "out/summary.csv")]
        assert statuses == ["failed", "done", "done"]


def test_result_names_strip_only_image_extensions(tmp_path):
    names = ["a.ome.tif", "TCGA-01.9F2A.svs", "b.OME.TIFF", "1.5 mm.png"]
    assert choose_result_names([tmp_path / name for name in names], tmp_path) == ["a", "TCGA-01.9F2A", "b", "1.5 mm"]


def test_cancelled_run_writes_no_result(model, tmp_path):
    monitor = histozoo.Monitor()
    monitor.cancel()
    with pytest.raises(histozoo.Cancelled):
        histozoo.infer(
            model, save_slide(tmp_path / "slide.tif", load_ihc_image(), 0.5), tmp_path / "out", monitor=monitor
        )
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".work"]


def test_csv_escapes_formula_like_names(tmp_path):
    model = write_mean_colour_model(tmp_path, classes=['=HYPERLINK("x")', "+ve, strong", "Nekrose ü"])
    histozoo.infer(model, save_slide(tmp_path / "@slide.tif", load_ihc_image(), 0.5), tmp_path / "out")
    assert '\'=HYPERLINK("x")' in {row["class"] for row in read_table(tmp_path / "out/@slide/tiles.csv")}
    assert read_table(tmp_path / "out/summary.csv")[0]["name"] == "'@slide"
    assert '=HYPERLINK("x")' in read_regions(tmp_path / "out/@slide")


def test_infer_imports_no_plugin_or_training_library(model, tmp_path):
    script = "import sys, histozoo; histozoo.infer(*sys.argv[1:]); print(*sys.modules)"
    slide = save_slide(tmp_path / "slide.tif", load_ihc_image(), 0.5)
    modules = subprocess.check_output([sys.executable, "-c", script, model, slide, tmp_path / "out"], text=True).split()
    assert "onnxruntime" in modules
    assert not [
        name for name in modules if name in ("torch", "onnx", "sklearn", "scipy") or name.startswith("histozoo_")
    ]


def test_incremental_cohort_counts_each_slide_once(model, tmp_path):
    slide_directory = tmp_path / "slides"
    output_directory = tmp_path / "out"
    sample_sheet = tmp_path / "sheet.csv"
    sample_sheet.write_text("slide,patient\nA/HE.tif,A\nB/HE.tif,B\nA/more,A\n")
    for name, input_path in [
        ("A/HE.tif", slide_directory),
        ("B/HE.tif", slide_directory),
        ("A/more.tif", slide_directory / "A/more.tif"),
    ]:
        (slide_directory / name).parent.mkdir(parents=True, exist_ok=True)
        save_slide(slide_directory / name, load_ihc_image(), 0.5)
        histozoo.infer(model, input_path, output_directory, samples=sample_sheet)
    assert len(read_table(output_directory / "summary.csv")) == 3
    patients = read_table(output_directory / "patients.csv")
    assert [(row["patient"], row["images"]) for row in patients] == [("A", "2"), ("B", "1")]
    summaries = histozoo.infer(
        write_mean_colour_model(tmp_path, 32), slide_directory, output_directory, samples=sample_sheet
    )
    assert {summary.status for summary in summaries} == {"failed"}
    assert read_table(output_directory / "patients.csv") == patients


def test_unsupported_slides_reported_as_failed(model, tmp_path):
    (tmp_path / "s1").mkdir()
    (tmp_path / "store.ome.zarr").mkdir()
    save_slide(tmp_path / "s1/s1.tif", load_ihc_image(), 0.5)
    Image.fromarray(load_ihc_image()).save(tmp_path / "preview.mrxs", "JPEG")
    for _ in range(2):  # the first run writes its result beside the slide
        statuses = {summary.name: summary.status for summary in histozoo.infer(model, tmp_path, tmp_path, mpp=0.5)}
        assert statuses == {"preview": "failed", "s1": "done", "store": "failed"}


def test_tissue_mask_ignores_padding_edge(model, tmp_path):
    """The edge between a grey background and white padding is not tissue."""
    pixels = np.full((2048, 2048, 3), 255, np.uint8)
    pixels[300:1200, 300:1200] = 232
    pixels[512:1024, 512:1024] = COLOURS["red"]
    assert histozoo.infer(model, save_slide(tmp_path / "slide.tif", pixels, 0.5), tmp_path / "out")[0].tiles == 64
