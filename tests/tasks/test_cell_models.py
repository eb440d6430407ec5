"""Training, evaluation and counting with cell models, on simulated sections with ground-truth cells."""

import gzip
import json
from collections import Counter
from dataclasses import replace

import histozoo
import numpy as np
import pytest
import shapely
import tifffile
from helpers.commands import run_cli
from helpers.compatibility import assert_qupath_agrees, assert_qupath_imports
from helpers.data import get_data_path, load_patches
from helpers.files import parse_probabilities, read_table
from helpers.models import run_onnx
from helpers.patches import to_nchw
from helpers.sections import CLASSES, OPTIONS, make_section, parse_centres, write_annotated_sections
from helpers.slides import save_slide
from histozoo import Drawn, HistozooError, UsageError
from histozoo.cells import search
from histozoo.cells.contours import Cells
from histozoo.cells.grid import CellGrid
from histozoo.cli.demos.neurons import write_class_annotations
from histozoo.utils.geometry import PatchSpec
from PIL import Image
from scipy.spatial.distance import cdist

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def annotated_directory(tmp_path_factory):
    return write_annotated_sections(tmp_path_factory.mktemp("marked"), 4, 0.3)


@pytest.fixture(scope="module")
def model(annotated_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.onnx"
    histozoo.train(annotated_directory, path, method="gd-glcm", folds=0, **OPTIONS)
    return path


@pytest.fixture(scope="module")
def nuclei_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nuclei")
    for annotation_path in sorted(get_data_path("nuclei").glob("*.geojson"))[:2]:
        for path in annotation_path.parent.glob(f"{annotation_path.stem}.*"):
            (directory / path.name).symlink_to(path.resolve())
    return directory


def load_cell_patches(data, **options):
    return load_patches(data, **{**OPTIONS, **options})


def get_class_counts(summary):
    return [summary.classes[name].count for name in CLASSES]


@pytest.mark.parametrize("centre", [(50.3, 40.8), (2.0, 97.5)])
def test_cell_patch_centring_reflection_and_mask(tmp_path, centre):
    pixels = make_section(0)[0][:100, :120]
    slide = histozoo.open_slide(save_slide(tmp_path / "s.tif", pixels, 0.5, "zlib"))
    contour = shapely.Point(centre).buffer(9.2, quad_segs=3)
    grid = CellGrid(slide, PatchSpec(channels=4, height=32, width=32), (32, 32))
    contour = shapely.set_precision(contour, 0.01)
    (patch,) = grid.extract_cell_patches(Cells.from_geometries([contour]))
    left, top = (round(coordinate - 16) for coordinate in centre)
    assert np.array_equal(
        patch[..., :3], np.pad(pixels, ((32, 32), (32, 32), (0, 0)), "reflect")[top + 32 :, left + 32 :][:32, :32]
    )
    y, x = np.mgrid[top : top + 32, left : left + 32] + 0.5
    assert np.array_equal(patch[..., 3], 255 * shapely.contains_xy(contour, x, y))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("gd-glcm", {}),
        ("sml-pnn", {"max_features": 0}),
        ("cmb-cnn", {"epochs": 4, "batch_size": 8}),
        ("tfts-lstm", {"epochs": 4, "batch_size": 8}),
        ("vgg16-svm", {"blocks": "1,2"}),
        ("timm", {"backbone": "resnet18"}),
    ],
)
def test_cell_model_of_every_method_across_runtimes(annotated_directory, nuclei_directory, tmp_path, method, settings):
    options = {"model_mpp": 1.0, "patch_size": 32}
    path = tmp_path / "m.onnx"
    card = histozoo.train(annotated_directory, path, method=method, settings=settings, folds=0, **OPTIONS, **options)
    assert (card.unit, card.patch.channels, card.detector["diameter"]) == ("cell", 4, "12um")
    patches = load_cell_patches(annotated_directory, **options)
    inputs = to_nchw(np.asarray(patches.pixels[patches.images == 0]))
    expected = run_onnx(path, inputs)
    assert np.mean(expected.argmax(1) == patches.labels[patches.images == 0]) > 0.9
    histozoo.infer(path, annotated_directory / "0.tif", tmp_path, precision="float32")
    assert_qupath_imports(json.loads(gzip.decompress((tmp_path / "0/objects.geojson.gz").read_bytes())))
    rows = read_table(tmp_path / "0/cells.csv")
    nearest_indices = cdist(patches.boxes[patches.images == 0, :2], parse_centres(rows)).argmin(1)
    np.testing.assert_allclose(parse_probabilities(rows)[nearest_indices], expected, atol=1e-5)
    real_patches = load_cell_patches(nuclei_directory, stain="haematoxylin", diameter="7um", mpp=0.5, **options)
    real_inputs = to_nchw(np.asarray(real_patches.pixels[:100]))
    inputs[0, 3] = 0  # the mask of a contour that is too small to contain a pixel
    assert_qupath_agrees(path, np.concatenate([inputs[:20], real_inputs]), tmp_path)


def test_counts_per_slide_roi_and_animal(model, tmp_path):
    slide_directory = tmp_path / "slides"
    slide_directory.mkdir()
    true_cells = {}
    for name, seed, dying_fraction in (("a1", 10, 0.1), ("a2", 11, 0.1), ("b1", 12, 0.7)):
        pixels, true_cells[name] = make_section(seed, dying_fraction, (768, 1024))
        save_slide(slide_directory / f"{name}.tif", pixels, 0.5, "zlib")
    (slide_directory / "b2.tif").write_text("damaged")
    roi = tmp_path / "roi.geojson"
    write_class_annotations(roi, {"CA1": shapely.box(0, 0, 480, 768), "$x^$": shapely.box(480, 0, 1024, 768)})
    sample_sheet = tmp_path / "sheet.csv"
    sample_sheet.write_text("Slide;Animal ID;Treatment\na1;A;sham\na2;a;Sham\nb1;B;$\\bad$\nb2;B;\n")
    output_directory = tmp_path / "out"
    assert (
        run_cli(
            "infer", model, slide_directory, "-o", output_directory, "--roi", roi, "--samples", sample_sheet
        ).returncode
        == 1
    )

    rows = read_table(output_directory / "b1/cells.csv")
    assert list(rows[0])[:7] == ["x", "y", "width", "height", "class", "prob_dying", "prob_healthy"]
    assert all((row["region"] == "CA1") == (float(row["x"]) < 480) for row in rows)
    assert all(float(row["area_um2"]) == pytest.approx(float(row["area"]) / 4, abs=0.01) for row in rows)
    matched_rows = {
        kind: [rows[index] for index in cdist(centres, parse_centres(rows)).argmin(1)]
        for kind, centres in true_cells["b1"].items()
    }
    for kind in CLASSES:
        assert np.mean([(row["class"], row["unfamiliar"]) == (kind, "False") for row in matched_rows[kind]]) >= 0.85
    assert {row["unfamiliar"] for row in matched_rows["debris"]} == {"True"}
    class_counts = Counter(row["class"] for row in rows)
    ood_count = sum(row["unfamiliar"] == "True" for row in rows)
    assert set(class_counts) == set(CLASSES)
    features = json.loads(gzip.decompress((output_directory / "b1/objects.geojson.gz").read_bytes()))["features"]
    assert Counter(feature["properties"]["classification"]["name"] for feature in features) == class_counts

    table = {row["name"]: row for row in read_table(output_directory / "summary.csv")}
    assert [int(table["b1"][key]) for key in ("count_dying", "unfamiliar_cells")] == [class_counts["dying"], ood_count]
    assert float(table["b1"]["per_mm2_dying"]) == pytest.approx(class_counts["dying"] / (0.384 * 0.512))
    assert float(table["b1"]["share_dying"]) == pytest.approx(
        class_counts["dying"] / (class_counts["dying"] + class_counts["healthy"])
    )
    regions = [
        row for row in read_table(output_directory / "regions.csv") if row["region"] == "CA1" and row["name"][0] == "a"
    ]
    animals = {(row["animal"], row["region"]): row for row in read_table(output_directory / "animals.csv")}
    healthy_count = sum(int(row["count_healthy"]) for row in regions)
    assert (animals["A", "CA1"]["treatment"], animals["A", "CA1"]["count_healthy"]) == ("Sham", str(healthy_count))
    assert float(animals["A", "CA1"]["per_mm2_healthy"]) == pytest.approx(healthy_count / (2 * 0.24 * 0.384))
    assert (animals["B", ""]["slides"], animals["B", ""]["slides_left_out"]) == ("1", "1")
    assert Image.open(output_directory / "treatments.png").height > 900


def test_cells_independent_of_blocks_workers_and_resume(model, tmp_path, monkeypatch):
    slide = save_slide(tmp_path / "s.tif", make_section(20, size=(768, 1024))[0], 0.5)
    histozoo.infer(model, slide, tmp_path / "whole", workers=1)
    monkeypatch.setattr(search, "BLOCK_SIZE_PX", 144)
    monitor = histozoo.Monitor()
    original_search = search.CellSearch.detect_in_block
    searched_blocks = []

    def record_block(self, block):
        searched_blocks.append(block)
        if len(searched_blocks) == 5:
            monitor.cancel()
        return original_search(self, block)

    monkeypatch.setattr(search.CellSearch, "detect_in_block", record_block)
    with pytest.raises(histozoo.Cancelled):
        histozoo.infer(model, slide, tmp_path / "parts", workers=1, monitor=monitor)
    histozoo.infer(model, slide, tmp_path / "parts", workers=3)
    # Only the block that was in progress at the cancellation may be searched twice.
    assert (len(set(searched_blocks)), [searched_blocks.count(block) for block in searched_blocks[:4]]) == (20, [1] * 4)
    expected, actual = (read_table(tmp_path / name / "s/cells.csv") for name in ("whole", "parts"))
    assert [list(row.values())[:5] for row in expected] == [list(row.values())[:5] for row in actual]
    np.testing.assert_allclose(parse_probabilities(expected), parse_probabilities(actual), atol=1e-5)


def test_resume_discards_journal_of_other_block_size(model, tmp_path, monkeypatch):
    slide = save_slide(tmp_path / "s.tif", make_section(20)[0], 0.5)
    monitor = histozoo.Monitor()
    monitor.on_findings = lambda _: monitor.cancel()
    with monkeypatch.context() as scoped_monkeypatch:
        scoped_monkeypatch.setattr(search, "BLOCK_SIZE_PX", 144)
        with pytest.raises(histozoo.Cancelled):
            histozoo.infer(model, slide, tmp_path / "resumed", workers=1, monitor=monitor)
    for name in ("resumed", "whole"):
        histozoo.infer(model, slide, tmp_path / name)
    assert read_table(tmp_path / "resumed/s/cells.csv") == read_table(tmp_path / "whole/s/cells.csv")


def test_cell_counts_independent_of_magnification(model, tmp_path):
    pixels = make_section(21)[0]
    upsampled_pixels = np.asarray(Image.fromarray(pixels).resize((960, 768), Image.Resampling.LANCZOS))
    slides = (
        save_slide(tmp_path / "a.tif", pixels, 0.5, "zlib"),
        save_slide(tmp_path / "b.tif", upsampled_pixels, 0.25, "zlib"),
    )
    original_summary, upsampled_summary = histozoo.infer(model, slides, tmp_path / "out")
    np.testing.assert_allclose(get_class_counts(original_summary), get_class_counts(upsampled_summary), atol=4)
    assert original_summary.area_mm2 == pytest.approx(upsampled_summary.area_mm2)


@pytest.mark.parametrize("background", [240, (225, 205, 190)])
def test_blank_image_gives_zero_counts(model, tmp_path, background):
    slide = save_slide(tmp_path / "s.tif", np.full((300, 30, 3), background, np.uint8), 0.5)
    (summary,) = histozoo.infer(model, slide, tmp_path / "out")
    assert (summary.cells, summary.unfamiliar_cells, get_class_counts(summary)) == (0, 0, [0, 0])
    assert read_table(tmp_path / "out/s/cells.csv") == []


def test_external_detections_replace_detector(model, tmp_path):
    pixels, cells = make_section(22)
    slide = save_slide(tmp_path / "s.tif", pixels, 0.5)
    centres = cells["healthy"][:7]
    labels = np.zeros(pixels.shape[:2], np.uint16)
    y, x = np.indices(pixels.shape[:2]) + 0.5
    for label, centre in enumerate(centres, start=1):
        labels[np.hypot(x - centre[0], y - centre[1]) < 13] = label
    tifffile.imwrite(tmp_path / "s_cp_masks.tif", labels)
    write_class_annotations(tmp_path / "points.geojson", {"cell": shapely.MultiPoint(centres)})
    for name, input_path, detections in (
        ("labels", tmp_path, tmp_path),
        ("points", slide, tmp_path / "points.geojson"),
    ):
        output_directory = tmp_path / f".{name}"
        histozoo.infer(model, input_path, output_directory, detections=detections)
        rows = read_table(output_directory / "s/cells.csv")
        np.testing.assert_allclose(sorted(parse_centres(rows).tolist()), sorted(centres.tolist()), atol=0.02)
        assert (parse_probabilities(rows)[:, 1] > 0.5).all()
    with pytest.raises(HistozooError, match="other settings"):
        histozoo.infer(model, slide, output_directory)
    with pytest.raises(UsageError, match="--overlap does not apply"):
        histozoo.infer(model, slide, output_directory, overlap=0.5)


def test_polygon_annotations_and_unmatched_points(tmp_path, caplog):
    """A polygon annotation is used as a cell's contour, and a point without a detected cell is reported."""
    pixels, cells = make_section(23)
    save_slide(tmp_path / "s.tif", pixels, 0.5)
    annotations = {
        "dying": shapely.MultiPoint([*cells["dying"][:5], (48, 48)]),
        "healthy": shapely.box(*(cells["healthy"][0] - 10), *(cells["healthy"][0] + 10)),
        "cortex": shapely.box(0, 0, 400, 300),
    }
    write_class_annotations(tmp_path / "s.geojson", annotations)
    assert np.bincount(load_cell_patches(tmp_path).labels).tolist() == [6, 1]
    patches = load_cell_patches(tmp_path, detector="watershed")
    assert np.bincount(patches.labels).tolist() == [5, 1]
    assert np.count_nonzero(patches.pixels[patches.labels == 1][0, ..., 3]) in range(19**2, 21**2 + 1)
    assert "At 1 of 7 annotations no cell was found" in caplog.text
    assert "s.tif at x=48, y=48" in caplog.text
    assert "1 classified outlines are too large" in caplog.text


@pytest.mark.parametrize("is_masked", [False, True])
def test_model_from_padded_crops_counts_sections(tmp_path, is_masked):
    rng = np.random.default_rng(0)
    pixels, cells = make_section(24, size=(768, 1024))
    for name in CLASSES:
        (tmp_path / "crops" / name).mkdir(parents=True)
        for index, (x, y) in enumerate(cells[name].astype(int)):
            shrinkage = 4 if name == "dying" else 0
            half_height, half_width = rng.integers(17, 20, 2) - shrinkage
            crop = pixels[y - half_height : y + half_height, x - half_width : x + half_width].copy()
            if is_masked:
                crop[crop[..., 2] > 130] = 0
            Image.fromarray(crop).save(tmp_path / "crops" / name / f"{index}.png")
    model = tmp_path / "m.onnx"
    card = histozoo.train(tmp_path / "crops", model, method="sml+logistic", cells=True, mpp=0.5, stain="dab")
    assert (card.patch.size, card.patch.mpp, card.patch.surroundings) == ((48, 48), 0.5, "white")
    classes = histozoo.predict(model, tmp_path / "crops/dying", mpp=0.5).classes
    assert classes.count("dying") > 0.95 * len(classes)
    pixels, cells = make_section(25)
    slide = save_slide(tmp_path / "s.tif", pixels, 0.5, "zlib")
    histozoo.infer(model, slide, tmp_path)
    rows = read_table(tmp_path / "s/cells.csv")
    for label, name in enumerate(CLASSES):
        assert (
            np.mean(parse_probabilities(rows)[cdist(cells[name], parse_centres(rows)).argmin(1)].argmax(1) == label)
            > 0.9
        )
    with pytest.raises(HistozooError, match="histozoo infer"):
        histozoo.predict(model, slide)


def test_evaluate_counting_on_fully_annotated_images(annotated_directory, model, tmp_path):
    options = {**OPTIONS, "detector": "watershed", "fully_marked": True}
    metrics = histozoo.evaluate(annotated_directory, tmp_path / "all", method="gd-glcm", folds=2, **options)
    counting = metrics["gd-glcm"]["counting"]
    # Debris is not annotated, so its detections lower the precision.
    assert counting["detection"]["recall"] > 0.98 > counting["detection"]["precision"] > 0.9
    assert counting["classes"]["dying"]["share_error"] < 0.05
    manual_counts = [int(row["manual_dying"]) for row in read_table(tmp_path / "all/counts.csv")]
    assert manual_counts == [len(make_section(seed, 0.3 + seed / 10)[1]["dying"]) for seed in range(4)]
    assert "Automatic against manual counts" in (tmp_path / "all/report.html").read_text()

    test_directory = tmp_path / "new"
    test_directory.mkdir()
    pixels, cells = make_section(30)
    slide = save_slide(test_directory / "s.tif", pixels, 0.5)
    region = shapely.box(0, 0, 240, 384)
    annotations = {name: shapely.MultiPoint(cells[name]) for name in CLASSES}
    write_class_annotations(test_directory / "s.geojson", annotations)
    assert "counting" not in histozoo.evaluate(test_directory, tmp_path / "sparse", model=model)["m.onnx"]
    write_class_annotations(test_directory / "s.geojson", annotations | {"Fully marked": region})
    (image,) = histozoo.evaluate(test_directory, tmp_path / "region", model=model)["m.onnx"]["counting"]["images"]
    write_class_annotations(tmp_path / "roi.geojson", {"left": region})
    (summary,) = histozoo.infer(model, slide, tmp_path / "out", roi=tmp_path / "roi.geojson")
    assert image["automatic"] == get_class_counts(summary)
    assert image["manual"] == [int((cells[name][:, 0] < 240).sum()) for name in CLASSES]


def test_real_images_without_mpp_use_defaults(tmp_path):
    for path in get_data_path("ki67").glob("[0-3].*"):
        (tmp_path / path.name).symlink_to(path)
    card = histozoo.train(tmp_path, tmp_path / "m.onnx", method="sml+logistic", cells=True, folds=2)
    assert (card.detector["diameter"][-2:], card.patch.mpp) == ("px", None)
    assert card.scores.balanced_accuracy > 0.9
    (summary,) = histozoo.infer(tmp_path / "m.onnx", get_data_path("ki67/5.jpg"), tmp_path / "out")
    assert summary.cells > 20
    assert summary.classes["positive"].per_mm2 is None


def test_ood_tolerates_dilated_contours_and_points(model, tmp_path):
    pixels, cells = make_section(23)
    slide = save_slide(tmp_path / "s.tif", pixels, 0.5, "zlib")
    points = np.r_[cells["healthy"], cells["dying"]]
    histozoo.detect(slide, tmp_path / "found.geojson", stain="dab", diameter="12um")
    dilated_cells = [
        Drawn(annotation.geometry.buffer(2), None)
        for annotation in histozoo.stream_annotations(tmp_path / "found.geojson")
    ]
    true_labels = np.repeat([1, 0], [len(cells["healthy"]), len(cells["dying"])])
    for name, annotations, expected_count, min_accuracy in (
        ("looser", dilated_cells, len(dilated_cells), 0.85),
        ("points", [Drawn(shapely.MultiPoint(points), None)], len(points), 0.95),
    ):
        detections_path = tmp_path / f"{name}.geojson"
        histozoo.write_annotations(detections_path, annotations)
        (summary,) = histozoo.infer(model, slide, tmp_path / name, detections=detections_path)
        predictions = histozoo.read_result(tmp_path / name / "s")[1]
        neuron_indices = cdist(points, predictions.places).argmin(1)
        assert sum(get_class_counts(summary)) == expected_count
        assert np.mean(predictions.unfamiliar[neuron_indices]) < 0.15
        assert np.mean(predictions.labels[neuron_indices] == true_labels) >= min_accuracy


def test_density_uses_searched_area(model, tmp_path):
    pixels, cells = make_section(23)
    slide = save_slide(tmp_path / "s.tif", pixels, 0.5)
    left_half = shapely.box(0, 0, 240, 384)
    detections = [Drawn(shapely.Point(xy).buffer(12), None, True) for xy in cells["healthy"] if xy[0] < 240]
    for name, annotations in {
        "given": [Drawn(left_half, None), *detections, Drawn(shapely.box(300, 0, 400, 300), None)],
        "left": [Drawn(left_half, None)],
        "top": [Drawn(shapely.box(0, 0, 480, 192), None)],
    }.items():
        histozoo.write_annotations(tmp_path / f"{name}.geojson", annotations)
    detections_path, mask, roi = (tmp_path / f"{name}.geojson" for name in ("given", "left", "top"))
    for options, area_fraction in (
        ({"detections": detections_path}, 1),
        ({"detections": detections_path, "roi": roi}, 0.5),
        ({"mask": mask, "roi": roi}, 0.5),
    ):
        (summary,) = histozoo.infer(model, slide, tmp_path / "out", overwrite=True, **options)
        assert summary.area_px == pytest.approx(area_fraction * left_half.area, rel=0.05)


def test_animal_table_pools_only_compatible_results(model, tmp_path):
    slide_directory = tmp_path / "first"
    slide_directory.mkdir()
    slides = [save_slide(slide_directory / f"{name}.tif", make_section(24, size=(200, 200))[0], 0.5) for name in "abc"]
    sample_sheet = tmp_path / "sheet.csv"
    sample_sheet.write_text("slide,animal,treatment\na,r1,x\nb,r2,y\nc,r1,x\n")
    roi = tmp_path / "roi.geojson"
    histozoo.write_annotations(roi, [Drawn(shapely.box(0, 0, 99, 99), "CA1")])

    def infer_and_count_slides(inputs, **options):
        histozoo.infer(model, inputs, tmp_path / "out", samples=sample_sheet, **options)
        rows = read_table(tmp_path / "out/animals.csv")
        return [(row["slides"], row["slides_left_out"]) for row in rows if not row["region"]]

    assert infer_and_count_slides(slides[:2]) == [("1", "1"), ("1", "0")]
    assert (
        infer_and_count_slides(slides[2], roi=roi)
        == infer_and_count_slides(slides, roi=roi)
        == [("1", "1"), ("0", "1")]
    )
    moved_directory = slide_directory.rename(tmp_path / "moved")
    assert infer_and_count_slides(moved_directory, overwrite=True) == [("2", "0"), ("1", "0")]
    histozoo.infer(model, moved_directory, tmp_path / "out", overwrite=True)
    assert not [*tmp_path.glob("out/animals.csv"), *tmp_path.glob("out/treatments.png")]


def test_cell_training_excludes_regions_and_tiles(annotated_directory, model, tmp_path):
    options = {"method": "gd-glcm+lda", "cells": True}
    slide = save_slide(tmp_path / "s.tif", make_section(25)[0], 0.5)
    regions = [Drawn(shapely.box(x, 0, x + 150, 300), name) for x, name in ((0, "cortex"), (200, "striatum"))]
    histozoo.write_annotations(tmp_path / "s.geojson", regions)
    with pytest.raises(HistozooError, match="too large for single cells"):
        histozoo.train({slide: regions}, tmp_path / "m.onnx", **options)
    with pytest.raises(UsageError, match="cells of one slide"):
        histozoo.train(annotated_directory, tmp_path / "m.onnx", detections=tmp_path / "s.geojson", **options)
    histozoo.infer(model, slide, tmp_path / "out")
    annotations = list(histozoo.stream_annotations(tmp_path / "out/s/objects.geojson.gz"))
    assert {annotation.label for annotation in annotations} == set(CLASSES)
    tiles = [Drawn(shapely.box(x, 0, x + 20, 20), "tumour", True, is_tile=True) for x in range(0, 200, 20)]
    # Results in format 1 give out-of-distribution cells this label.
    annotations[:5] = [replace(annotation, label="Unlike any class") for annotation in annotations[:5]]
    card = histozoo.train({slide: annotations + tiles}, tmp_path / "m.onnx", **options)
    assert tuple(card.class_names) == CLASSES
    assert "Wightman" not in card.citation


@pytest.mark.parametrize("cell_count", [66, 27])
@pytest.mark.parametrize("tissue_colour", [(236, 230, 222), (238, 236, 234)])
def test_area_includes_unstained_tissue_between_cells(model, tmp_path, cell_count, tissue_colour):
    rng = np.random.default_rng(cell_count)
    rows, columns = np.indices((768, 2048))
    pixels = np.where(columns[..., None] < 1024, tissue_colour, 240) + rng.normal(0, 1, (*rows.shape, 3))
    for x, y in rng.uniform(15, (1009, 753), (cell_count, 2)):
        pixels[np.hypot(columns - x, rows - y) < 12] = 120, 80, 50
    for name, image in {"field": pixels[:, :1024], "beside glass": pixels}.items():
        slide = save_slide(tmp_path / f"{name}.tif", image.round().astype(np.uint8), 0.5, "zlib")
        assert histozoo.infer(model, slide, tmp_path / "out")[0].area_px == pytest.approx(768 * 1024, rel=0.15)
