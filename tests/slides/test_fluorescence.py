"""Fluorescence images, from reading the file to cell counts."""

import pickle

import histozoo
import numpy as np
import pytest
import shapely
import tifffile
from helpers.data import read_dataset
from helpers.files import read_table
from helpers.microscope_writers import write_czi
from helpers.models import write_mean_colour_model
from helpers.patches import load_ihc_image
from histozoo import Drawn, HistozooError, UsageError, open_slide
from histozoo.model.predictors import ClassPredictor
from histozoo.slides.fingerprint import compute_fingerprint
from histozoo.slides.opening import open_calibrated_slide
from histozoo.slides.read_options import ReadOptions
from histozoo.tasks.slide_task import ChunkContext
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage.draw import disk

CENTRES = [(x, y) for y in range(24, 190, 36) for x in range(24, 190, 36)]
BACKGROUND_LEVEL = 100
NUCLEUS_INTENSITY = 1500
NEURON_INTENSITY = 2400
DETECTOR_OPTIONS = {"detector": "watershed", "diameter": "8um"}


def make_field(brightness=1.0, seed=0):
    """Return NeuN and DAPI planes of shape `[2, H, W]`. Every second nucleus is NeuN-positive."""
    planes = np.zeros((2, 192, 192))
    for index, (x, y) in enumerate(CENTRES):
        planes[:, *disk((y, x), 8)] = [[NEURON_INTENSITY * (index % 2)], [NUCLEUS_INTENSITY]]
    return (planes * brightness + np.random.default_rng(seed).normal(BACKGROUND_LEVEL, 10, planes.shape)).astype(
        np.uint16
    )


def save_scenes(path, *scenes):
    stacks = [scene[None, ..., None] for scene in scenes]
    return write_czi(path, stacks, names=("NeuN", "DAPI"), bits=12, is_fluorescence=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("marked")
    save_scenes(directory / "rat.czi", make_field(), make_field(seed=1))
    annotations = [Drawn(shapely.Point(centre), ("glia", "neuron")[index % 2]) for index, centre in enumerate(CENTRES)]
    for scene in (1, 2):
        histozoo.write_annotations(directory / f"rat-{scene}.geojson", annotations)
    histozoo.train(directory, directory / "model.onnx", cells=True, method="haralick+lda", folds=0, **DETECTOR_OPTIONS)
    return directory / "model.onnx"


def test_detect_measures_channels_in_stored_units(tmp_path):
    paths = [save_scenes(tmp_path / "bright.czi", make_field()), save_scenes(tmp_path / "dim.czi", make_field(0.6))]
    summaries = histozoo.detect(paths, tmp_path / "out", **DETECTOR_OPTIONS)
    actual = [(summary.cells, summary.area_px, summary.dab_positive_share) for summary in summaries]
    assert actual == [(25, 192**2, None)] * 2
    for name, brightness in (("bright", 1), ("dim", 0.6)):
        rows = read_table(tmp_path / "out" / name / "cells.csv")
        assert "dab_od" not in rows[0]
        assert np.mean([float(row["mean_DAPI"]) for row in rows]) == pytest.approx(
            BACKGROUND_LEVEL + NUCLEUS_INTENSITY * brightness, 0.15
        )
        assert sum(float(row["mean_NeuN"]) > 2 * BACKGROUND_LEVEL for row in rows) == 12
    assert len(histozoo.detect(paths[0], channels="NeuN", **DETECTOR_OPTIONS).centres) == 12


def test_mean_intensity_by_region_and_animal(tmp_path):
    paths = [
        save_scenes(tmp_path / f"{name}.czi", make_field(scale)) for name, scale in {"a": 1, "b": 0.8, "c": 0.6}.items()
    ]
    sample_sheet = tmp_path / "sheet.csv"
    sample_sheet.write_text("slide,animal,treatment\na,R1,sham\nb,R1,sham\nc,R2,drug\n")
    boxes = {"outer": shapely.box(0, 0, 192, 192), "inner": shapely.box(0, 0, 80, 40)}
    roi = tmp_path / "roi.geojson"
    histozoo.write_annotations(roi, [Drawn(box, name) for name, box in boxes.items()])
    output_directory = tmp_path / "out"
    histozoo.detect(paths, output_directory, samples=sample_sheet, roi=roi, **DETECTOR_OPTIONS)
    comparison = histozoo.compare(output_directory, tmp_path / "compared", samples=sample_sheet, by="treatment")
    assert list(comparison.figures) == ["per_mm2_cell", "mean_DAPI", "mean_NeuN"]
    cells = [*read_table(output_directory / "a/cells.csv"), *read_table(output_directory / "b/cells.csv")]
    for table in (output_directory / "animals.csv", tmp_path / "compared/by-animal.csv"):
        means = {row["region"]: float(row["mean_NeuN"]) for row in read_table(table) if row["animal"] == "R1"}
        inner_intensities = [float(cell["mean_NeuN"]) for cell in cells if cell["region"] == "inner"]
        overall_mean = np.mean([float(cell["mean_NeuN"]) for cell in cells])
        expected = {"": overall_mean, "outer": overall_mean, "inner": np.mean(inner_intensities)}
        assert means == pytest.approx(expected, abs=0.01)


def test_model_stores_channels_and_counts_classes(model, tmp_path):
    fluorescence = histozoo.info(model).patch.fluorescence
    assert (fluorescence.names, fluorescence.bits) == (["DAPI", "NeuN"], 12)
    metadata = {"axes": "CYX", "Labels": ["DAPI", "NeuN"]}
    tifffile.imwrite(tmp_path / "a.tif", make_field(seed=2)[::-1], imagej=True, metadata=metadata)
    (summary,) = histozoo.infer(model, tmp_path / "a.tif", tmp_path / "out", mpp=0.5)
    classes = [row["class"] for row in read_table(tmp_path / "out/a/cells.csv")]
    assert (classes.count("glia"), classes.count("neuron")) == (13, 12)
    assert {"channels", "plane", "bits"}.isdisjoint(summary.run.settings)
    with pytest.raises(HistozooError, match="other settings"):
        histozoo.infer(model, tmp_path / "a.tif", tmp_path / "out", mpp=0.5, channels="2,1")
    for program in ("qupath", "bioimageio"):
        with pytest.raises(HistozooError, match="is a fluorescence model"):
            histozoo.export(model, tmp_path / program, to=program)


def test_exposure_normalised_after_pickling(model, tmp_path):
    """Network input is independent of exposure, and is the same after the slide is sent to a worker."""
    loaded_model = histozoo.load(model)
    stain_intensities = []
    read_options = ReadOptions(("2", "1")).apply_patch_spec(loaded_model.card.patch)
    for scene in histozoo.scenes_in(save_scenes(tmp_path / "a.czi", make_field(0.3), make_field(), make_field(1.5))):
        with open_calibrated_slide(scene, None, read_options) as slide:
            slide.calibration.cached_record = slide.calibration.to_record(with_stain=False, with_valid_area=False)
            context = ChunkContext(
                ClassPredictor.from_model(loaded_model), slide, compute_fingerprint(slide), False, 0, read_options
            )
            worker_context = pickle.loads(pickle.dumps(context))
            pixels = slide.levels[0].read(0, 0, *slide.size)
            assert np.array_equal(worker_context.slide.levels[0].read(0, 0, *slide.size), pixels)
            stain_intensities.append(255 - pixels[20:28, 20:28].mean())
    assert stain_intensities == pytest.approx([stain_intensities[1]] * 3, rel=0.1)


def test_model_rejects_other_modality(model, tmp_path):
    Image.fromarray(load_ihc_image()).save(tmp_path / "ihc.png")
    with pytest.raises(HistozooError, match="treated as brightfield"):
        histozoo.infer(model, tmp_path / "ihc.png", tmp_path / "out", mpp=0.5)
    tifffile.imwrite(tmp_path / "deep.tif", make_field()[1])
    Image.fromarray((make_field()[1] // 8).astype(np.uint8)).save(tmp_path / "grey.png")
    for path in (save_scenes(tmp_path / "a.czi", make_field()), tmp_path / "deep.tif", tmp_path / "grey.png"):
        with pytest.raises(HistozooError, match="treated as fluorescence"):
            histozoo.predict(write_mean_colour_model(tmp_path), path, mpp=0.5)


@pytest.mark.parametrize(("colour", "column"), [((1, 1, 1), "mean_1"), ((0, 0, 1), "mean_blue")])
def test_exported_png_needs_no_option(tmp_path, colour, column):
    Image.fromarray((make_field()[1, ..., None] // 8 * colour).astype(np.uint8)).save(tmp_path / "a.png")
    assert histozoo.detect(tmp_path / "a.png", tmp_path / "out", mpp=0.5, **DETECTOR_OPTIONS)[0].cells == 25
    assert float(read_table(tmp_path / "out/a/cells.csv")[0][column]) == pytest.approx(200, 0.15)


def test_unnamed_model_channel_is_not_guessed(tmp_path):
    """A model with an unnamed channel needs --channels for an image with several named channels."""
    image = tmp_path / "a.tif"
    tifffile.imwrite(image, make_field()[1])
    annotations = [Drawn(shapely.Point(centre), None) for centre in CENTRES]
    model = tmp_path / "model.onnx"
    histozoo.train({image: annotations}, model, cells=True, mpp=0.5, **DETECTOR_OPTIONS)
    summaries = histozoo.infer(model, [image, save_scenes(tmp_path / "c.czi", make_field())], tmp_path / "out", mpp=0.5)
    assert [summary.status for summary in summaries] == ["done", "failed"]
    assert "--channels" in summaries[1].message


def test_stained_cell_on_black_is_brightfield(tmp_path):
    crop = np.zeros((64, 64, 3), np.uint8)
    crop[20:40, 20:40] = load_ihc_image()[:20, :20]
    Image.fromarray(crop).save(tmp_path / "a.png")
    with open_calibrated_slide(tmp_path / "a.png", None, ReadOptions().with_modality_detection()) as slide:
        assert slide.channels == []


def test_dense_stain_is_brightfield(tmp_path):
    Image.fromarray((255 * (load_ihc_image()[:128, :128] / 255) ** 2.2).astype(np.uint8)).save(tmp_path / "a.png")
    with open_calibrated_slide(tmp_path / "a.png", None, ReadOptions().with_modality_detection()) as slide:
        assert slide.channels == []


def test_tile_model_separates_dim_from_bright(tmp_path):
    for label, brightness in (("dim", 0.4), ("bright", 1)):
        directory = tmp_path / "tiles" / label
        directory.mkdir(parents=True)
        for seed in range(6):
            tifffile.imwrite(directory / f"{seed}.tif", make_field(brightness, seed)[1, seed : seed + 48, :48])
    histozoo.train(tmp_path / "tiles", tmp_path / "model.onnx", method="haralick+lda", folds=0)
    assert histozoo.predict(tmp_path / "model.onnx", tmp_path / "tiles").classes == ["bright"] * 6 + ["dim"] * 6


def test_four_channels_require_selection(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", np.concatenate([make_field(), make_field(0.5)]), imagej=True, metadata={"axes": "CYX"}
    )
    with pytest.raises(HistozooError, match=r"4 fluorescence channels.*--channels"):
        open_slide(tmp_path / "a.tif")
    with open_slide(tmp_path / "a.tif", channels="4,1") as slide:
        assert np.array_equal(
            slide.glow.values[0].read(0, 0, 192, 192), np.dstack([make_field(0.5)[1], make_field()[0]])
        )
        assert np.median(histozoo.pyramid(slide)[0][:]) < 20


@pytest.mark.parametrize("options", [{"channels": "1,2,3,4"}, {"plane": 0}, {"plane": "top"}, {"bits": 20}])
def test_invalid_read_options_rejected(options):
    with pytest.raises(UsageError, match=f"--{next(iter(options))}"):
        histozoo.detect("a.tif", **options)


def test_group_by_file_includes_all_scenes(tmp_path):
    for label in "ab":
        (tmp_path / label).mkdir()
        save_scenes(tmp_path / label / "brain.czi", make_field(), make_field(seed=1))
    samples = read_dataset(tmp_path, histozoo.DataOptions(group="file")).samples
    assert [sample.group for sample in samples] == ["a/brain.czi"] * 2 + ["b/brain.czi"] * 2


@pytest.mark.parametrize("size_options", [{}, {"diameter": "12px"}])
@pytest.mark.parametrize(("name", "noise_std", "blur_sigma"), [("a.jpg", 1, 0), ("a.jpg", 3, 0.7), ("a.tif", 20, 1.2)])
def test_noise_ignored_and_faint_cells_detected(tmp_path, name, noise_std, blur_sigma, size_options):
    noise = gaussian_filter(np.random.default_rng(0).normal(0, 1, (192, 192)), blur_sigma)
    cells = np.zeros((192, 192))
    for x, y in CENTRES:
        cells[disk((y, x), 7)] = 8
    for signal, expected_count in ((0, 0), (cells, len(CENTRES))):
        values = noise_std * (6 + noise / noise.std() + signal)
        Image.fromarray(values.astype(np.uint16 if name == "a.tif" else np.uint8)).save(tmp_path / name)
        centres = histozoo.detect(tmp_path / name, channels="1", **size_options).centres
        assert len(centres) == pytest.approx(expected_count, abs=1)
