"""Results depend only on the tissue, the model and the options."""

import itertools

import histozoo
import numpy as np
import pytest
import shapely
import tifffile
from helpers.data import KATHER_MPP, get_data_path, link_kather_tiles, read_tiles
from helpers.files import read_table
from helpers.models import write_mean_colour_model
from helpers.patches import make_mosaic
from histozoo import Drawn
from PIL import Image

ILLUMINATION_GAINS = {"warm": (1, 0.95, 0.8), "dim": (0.7, 0.7, 0.7)}
KI67_MPP = 0.25
CELL_MODEL_OPTIONS = {"cells": True, "method": "haralick+lda", "folds": 0, "detector_settings": {"steps": 0}}


@pytest.fixture
def run_inference(tmp_path):
    """Return a function that saves arrays to a new directory and runs a model on them, or `detect` if it is None."""
    run_counter = itertools.count()

    def run_on_images(model, images, **options):
        directory = tmp_path / str(next(run_counter))
        directory.mkdir()
        for index, image in enumerate(images):
            layout = {"imagej": True, "metadata": {"axes": "CYX"}} if image.ndim == 3 and len(image) == 2 else {}
            tifffile.imwrite(directory / f"image{index:02}.tif", image, **layout)
        if model is None:
            return histozoo.detect(directory, directory / "out", **options)
        return histozoo.infer(model, directory, directory / "out", **options)

    return run_on_images


def read_image(name):
    return np.asarray(Image.open(get_data_path(name)))


def apply_illumination(pixels, gains):
    return (pixels * np.array(gains)).round().astype(np.uint8)


def split_into_fields(pixels):
    return [field for band in np.split(pixels, 4) for field in np.split(band, 4, axis=1)]


def compute_density(summaries):
    cell_count = sum(
        statistics.per_mm2 * summary.area_mm2 for summary in summaries for statistics in summary.classes.values()
    )
    return cell_count / sum(summary.area_mm2 for summary in summaries)


@pytest.fixture(scope="module")
def cell_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ki67")
    for name in itertools.product(("4", "5", "9"), (".jpg", ".geojson")):
        (directory / "".join(name)).symlink_to(get_data_path(f"ki67/{''.join(name)}"))
    histozoo.train(directory, directory / "model.onnx", mpp=KI67_MPP, **CELL_MODEL_OPTIONS)
    return directory / "model.onnx"


@pytest.fixture(scope="module")
def tile_model(tmp_path_factory):
    """Train a tile model that has no background class."""
    directory = tmp_path_factory.mktemp("kather")
    tiles = link_kather_tiles(directory / "tiles", ("01_TUMOR", "02_STROMA", "04_LYMPHO"), tiles_per_slide=8)
    histozoo.train(tiles, directory / "model.onnx", method="sml+lda", mpp=KATHER_MPP, folds=0)
    return directory / "model.onnx"


@pytest.mark.parametrize(("name", "mpp"), [("ki67/1.jpg", KI67_MPP), ("ki67/8.jpg", KI67_MPP), ("ki67/0.jpg", None)])
def test_detect_invariant_to_illumination(run_inference, name, mpp):
    pixels = read_image(name)
    expected, *variants = run_inference(
        None, [pixels, *(apply_illumination(pixels, gains) for gains in ILLUMINATION_GAINS.values())], mpp=mpp
    )
    for actual, gains in zip(variants, ILLUMINATION_GAINS.values(), strict=True):
        assert actual.cells == pytest.approx(expected.cells, rel=0.03)
        assert actual.dab_positive_share == pytest.approx(expected.dab_positive_share, abs=0.03)
        assert actual.area_px == pytest.approx(expected.area_px, rel=0.02)
        assert actual.calibration.white_point == pytest.approx(
            np.multiply(expected.calibration.white_point, gains), 0.01
        )


@pytest.mark.slow
def test_cell_model_invariant_to_illumination(run_inference, cell_model):
    pixels = read_image("ki67/1.jpg")
    expected, *variants = run_inference(
        cell_model,
        [pixels, *(apply_illumination(pixels, gains) for gains in ILLUMINATION_GAINS.values())],
        mpp=KI67_MPP,
    )
    assert 0.05 < expected.classes["positive"].share < 0.5
    for actual in variants:
        assert actual.cells == pytest.approx(expected.cells, rel=0.03)
        assert actual.classes["positive"].share == pytest.approx(expected.classes["positive"].share, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("pretrained_model", [None, "sml-pnn.kather2016"])
def test_tile_model_invariant_to_illumination(run_inference, tile_model, pretrained_model):
    with histozoo.open_slide(get_data_path("slides/cmu-1-small-region.svs")) as slide:
        pixels = slide.levels[0].read(600, 0, 1800, 2100)
    images = [pixels, *(apply_illumination(pixels, gains) for gains in ILLUMINATION_GAINS.values())]
    expected, *variants = run_inference(pretrained_model or tile_model, images, mpp=KATHER_MPP)
    for actual in variants:
        assert actual.area_mm2 == pytest.approx(expected.area_mm2, rel=0.02)
        for name, statistics in expected.classes.items():
            assert actual.classes[name].share == pytest.approx(statistics.share, abs=0.03)


def test_slide_tiles_match_predict_under_any_illumination(run_inference, tile_model):
    paths, tiles = read_tiles(tile_model.parent / "tiles")
    slide = np.pad(make_mosaic(tiles[:96:4], 6), ((0, 300), (0, 0), (0, 0)), constant_values=242)
    expected = histozoo.predict(tile_model, paths[:96:4], mpp=KATHER_MPP).classes
    for summary in run_inference(
        tile_model, [slide, apply_illumination(slide, ILLUMINATION_GAINS["warm"])], mpp=KATHER_MPP
    ):
        actual = [row["class"] for row in read_table(summary.folder / "tiles.csv")]
        assert np.mean(np.equal(actual, expected)) > 0.95


def test_result_independent_of_other_files(run_inference):
    fluorescence = read_nuclei()[0]
    images = [read_image("ki67/3.jpg"), read_image("ki67/0.jpg")[:320, :320], fluorescence]
    summaries = run_inference(None, images)
    assert [summary.calibration.modality for summary in summaries] == ["brightfield"] * 2 + ["fluorescence"]
    for image, actual in zip(images, summaries, strict=True):
        (expected,) = run_inference(None, [image])
        assert (actual.calibration, actual.classes) == (expected.calibration, expected.classes)
        assert (actual.folder / "cells.csv").read_bytes() == (expected.folder / "cells.csv").read_bytes()


def test_study_preview_matches_detect(tmp_path):
    for name in ("3.jpg", "0.jpg"):
        (tmp_path / name).symlink_to(get_data_path(f"ki67/{name}"))
    study = histozoo.Study(tmp_path)
    expected = histozoo.detect(tmp_path / "3.jpg").centres
    actual = study.preview(tmp_path / "3.jpg", (320, 320)).predictions.places
    np.testing.assert_allclose(actual, expected, atol=0.02)


def read_nuclei():
    path = next(get_data_path("dsb2018/images").glob("*bd2ab34b.jpg"))
    labels = np.asarray(Image.open(get_data_path(f"dsb2018/labels/{path.stem}.png")))
    return np.asarray(Image.open(path).convert("L")), labels


@pytest.mark.parametrize("mpp", [None, 0.3])
def test_detect_invariant_to_exposure_and_bit_depth(run_inference, mpp):
    pixels = read_nuclei()[0]
    scales = [1, 1 / 8, 1 / 16, 16, 0.01]
    dtypes = [np.uint8, np.uint8, np.uint8, np.uint16, np.float32]
    rounding_offsets = [0.5, 0.5, 0.5, 0.5, 0]
    images = [
        (pixels * float(scale) + offset).astype(dtype)
        for scale, offset, dtype in zip(scales, rounding_offsets, dtypes, strict=True)
    ]
    summaries = run_inference(None, images, mpp=mpp)
    assert [summary.cells for summary in summaries] == pytest.approx([summaries[0].cells] * 5, rel=0.05)
    means = [summary.intensities["mean_1"].mean / scale for summary, scale in zip(summaries, scales, strict=True)]
    assert means == pytest.approx([means[0]] * 5, rel=0.1)


@pytest.mark.slow
def test_fluorescence_models_invariant_to_exposure(run_inference, tmp_path):
    pixels, labels = read_nuclei()
    marker = np.where(labels % 3 == 1, pixels, np.median(pixels[labels == 0]))
    image = (16 * np.stack([pixels, marker])).astype(np.uint16)
    directory = tmp_path / "training"
    directory.mkdir()
    tifffile.imwrite(directory / "field.tif", image, imagej=True, metadata={"axes": "CYX"})
    points = {label: shapely.Point(np.argwhere(labels == label).mean(axis=0)[::-1]) for label in np.unique(labels)[1:]}
    annotations = [Drawn(point, "marked" if label % 3 == 1 else "plain") for label, point in points.items()]
    histozoo.write_annotations(directory / "field.geojson", annotations)
    cell_model_path = tmp_path / "cells.onnx"
    histozoo.train(directory, cell_model_path, mpp=0.3, channels="1,2", **CELL_MODEL_OPTIONS)
    half_width = image.shape[2] // 2
    regions = [shapely.box(0, 0, half_width, image.shape[1]), shapely.box(half_width, 0, *image.shape[:0:-1])]
    histozoo.write_annotations(directory / "field.geojson", list(map(Drawn, regions, ["left", "right"], strict=True)))
    tile_model_path = tmp_path / "tiles.onnx"
    histozoo.train(directory, tile_model_path, method="haralick+lda", patch_size=48, folds=0)

    without_marker = np.stack([image[0], np.full_like(image[0], marker.min() * 16)])
    expected, *variants, negative_control = run_inference(
        cell_model_path, [image, image // 8, image // 16, without_marker], mpp=0.3
    )
    assert expected.classes["marked"].share == pytest.approx(1 / 3, abs=0.1)
    assert negative_control.classes["marked"].share < 0.1
    for actual in variants:
        assert actual.cells == pytest.approx(expected.cells, rel=0.05)
        assert actual.classes["marked"].count == pytest.approx(expected.classes["marked"].count, rel=0.05)
    expected, actual = run_inference(tile_model_path, [image, image // 8])
    assert actual.classes["left"].share == pytest.approx(expected.classes["left"].share, abs=0.05)


def draw_sparse_section(cell_count, speck_radius=0):
    """Return 1 mm2 at 1 um/px with `cell_count` copies of a real DAB-positive nucleus, at random without overlap."""
    rng = np.random.default_rng(cell_count)
    pixels = rng.normal((232, 226, 216), 1.5, (1000, 1000, 3))
    nucleus = np.asarray(Image.open(get_data_path("ki67/9.jpg")).crop((232, 360, 296, 424)).reduce(4)) / 215
    rows, columns = np.indices((16, 16)) - 7.5
    transmission = np.where((np.hypot(rows, columns) < 6)[..., None], nucleus.clip(max=1), 1)
    for index in rng.choice(25 * 25, cell_count, replace=False):
        top, left = np.multiply(divmod(index, 25), 40) + rng.integers(2, 22, 2)
        pixels[top : top + 16, left : left + 16] *= transmission
    pixels[np.hypot(*(np.indices((1000, 1000)) - 500)) < speck_radius] = 70, 60, 55
    return pixels.round().astype(np.uint8)


@pytest.mark.slow
def test_area_independent_of_cell_count(run_inference, cell_model, tile_model):
    counts = [400, 100, 10, 100, 100]
    images = list(map(draw_sparse_section, counts, [0, 0, 0, 15, 45], strict=True))
    for summary, count in zip(run_inference(None, images, mpp=1), counts, strict=True):
        assert summary.area_mm2 == pytest.approx(1, rel=0.02)
        assert summary.classes["cell"].per_mm2 == pytest.approx(count, rel=0.05)
    for model in (cell_model, tile_model):
        assert run_inference(model, images[2:3], mpp=1)[0].area_mm2 == pytest.approx(1, rel=0.02)


@pytest.mark.slow
def test_area_continuous_in_speck_size(tmp_path):
    model = write_mean_colour_model(tmp_path, 250, 1)
    areas = []
    for radius in range(60, 200, 10):
        areas.append(histozoo.infer(model, draw_sparse_section(10, radius), tmp_path / str(radius), mpp=1)[0].area_mm2)
    assert np.abs(np.diff(areas)).max() < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("is_trained", [False, True])
def test_density_independent_of_field_size(run_inference, cell_model, is_trained):
    images = [read_image(f"ki67/{path.name}") for path in sorted(get_data_path("ki67").glob("*.jpg"))]
    model = cell_model if is_trained else None
    image_summaries = run_inference(model, images, mpp=KI67_MPP)
    field_summaries = run_inference(
        model, [field for image in images for field in split_into_fields(image)], mpp=KI67_MPP
    )
    assert sum(summary.cells for summary in field_summaries) > 1.1 * sum(summary.cells for summary in image_summaries)
    assert compute_density(field_summaries) == pytest.approx(compute_density(image_summaries), rel=0.03)
    rows = read_table(field_summaries[0].folder / "cells.csv")
    assert len(rows) == field_summaries[0].cells
    assert sum(row["on_edge"] == "True" for row in rows) == field_summaries[0].edge_cells > 0


def test_external_detection_density_in_small_fields(tmp_path, cell_model):
    rng = np.random.default_rng(0)
    labels = np.zeros((640, 640), np.uint16)
    for number, corner in enumerate(np.argwhere(np.ones((14, 14))) * 44 + 12 + rng.integers(0, 12, (196, 2)), 1):
        labels[np.hypot(*(np.indices(labels.shape) - (corner + 16)[:, None, None])) < 14] = number
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    fields = zip(split_into_fields(read_image("ki67/0.jpg")), split_into_fields(labels), strict=True)
    for index, (field, field_labels) in enumerate(fields):
        tifffile.imwrite(tmp_path / f"images/field{index:02}.tif", field)
        tifffile.imwrite(tmp_path / f"labels/field{index:02}.tif", field_labels)
    options = {"mpp": KI67_MPP, "detections": tmp_path / "labels", "mask": "none"}
    summaries = histozoo.infer(cell_model, tmp_path / "images", tmp_path / "out", **options)
    assert sum(summary.cells for summary in summaries) > 1.15 * 196
    assert compute_density(summaries) == pytest.approx(196 / 0.16**2, rel=0.02)


def test_tissue_area_independent_of_grid_and_command(tmp_path):
    slide_path = get_data_path("slides/cmu-1-small-region.svs")
    expected = histozoo.detect(slide_path, tmp_path / "detect", diameter="30um")[0].area_mm2
    with histozoo.open_slide(slide_path) as slide:
        thresholded_area = (slide.levels[0].read(0, 0, *slide.size).min(axis=2) < 230).sum() * slide.mpp**2 / 1e6
    assert thresholded_area < expected < 1.25 * thresholded_area  # The tissue area includes gaps inside the tissue.
    for size, overlap in [(32, 0), (64, 0.5), (150, 0), (224, 0), (224, 0.75), (400, 0)]:
        model = write_mean_colour_model(tmp_path, size)
        output_directory = tmp_path / f"{size}-{overlap}"
        (summary,) = histozoo.infer(model, slide_path, output_directory, overlap=overlap)
        assert summary.area_mm2 == pytest.approx(expected)
        assert sum(statistics.area_mm2 for statistics in summary.classes.values()) == pytest.approx(expected, rel=0.02)
