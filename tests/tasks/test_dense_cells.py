"""Cell models that sample feature maps, and the pretrained cell models."""

import csv
import shutil
import zlib

import histozoo
import numpy as np
import pytest
import shapely
import tifffile
from helpers.data import get_data_path
from helpers.files import parse_probabilities, read_table
from helpers.sections import CLASSES, OPTIONS, make_section, parse_centres, write_annotated_sections
from helpers.slides import save_slide
from histozoo import Drawn, HistozooError, UsageError
from histozoo.cells import search
from histozoo.cells.blocks import BlockGrid
from histozoo.cells.contours import Cells
from histozoo.contract.fitting import Fitted, HeldOut
from histozoo.model.card import MapSampling
from histozoo.model.runner import Runner
from histozoo.model.sampling import FeatureMaps, MapSampler
from histozoo.slides.calibration.image import calibrate_slide
from histozoo.slides.read_options import ReadOptions
from histozoo.slides.slide import Slide
from histozoo.training.calibration import restore_class_priors
from histozoo.zoo.backbone import attach_backbone
from PIL import Image
from pyarrow import parquet
from scipy import ndimage
from scipy.fft import dct
from scipy.spatial.distance import cdist
from skimage.data import immunohistochemistry
from skimage.draw import polygon2mask


@pytest.fixture(scope="module")
def annotated_directory(tmp_path_factory):
    return write_annotated_sections(tmp_path_factory.mktemp("annotated"), 3, 0.4)


@pytest.fixture(scope="module")
def model(annotated_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.onnx"
    histozoo.train(annotated_directory, path, folds=0, **OPTIONS)
    return path


@pytest.fixture(scope="module")
def slide_path(tmp_path_factory):
    return save_slide(tmp_path_factory.mktemp("slide") / "s.tif", make_section(7, 0.3)[0], 0.5, "zlib")


def infer_cells(model, image, output_directory, **options):
    histozoo.infer(model, image, output_directory, **options)
    return read_table(next(output_directory.glob("*/cells.csv")))


def assert_classes_match_simulation(rows):
    cells = make_section(7, 0.3)[1]
    for name in CLASSES:
        distances = cdist(cells[name], parse_centres(rows))
        predicted = np.array([row["class"] for row in rows])[distances.argmin(axis=1)]
        assert np.mean((predicted == name) & (distances.min(axis=1) < 8)) > 0.85


def test_sampled_maps_match_scipy():
    rng = np.random.default_rng(0)
    maps = [rng.normal(size=(3, 40, 48)).astype(np.float32), rng.normal(size=(2, 10, 12)).astype(np.float32)]
    settings = MapSampling(
        strides=(4, 16),
        block_size_px=128,
        margin_px=0,
        window_size_px=None,
        neighbourhood_sigma_px=32,
        feature_count=25,
    )
    points = rng.uniform(0, 1, (50, 2)) * (192, 160) + (32, 16)
    actual = MapSampler(settings, b"").sample_maps(FeatureMaps(maps, np.array([16, 32])), points)

    def interpolate(planes, stride):
        coordinates = ((points - (32, 16)) / stride - 0.5).T[::-1]
        return [ndimage.map_coordinates(plane, coordinates, order=1, mode="nearest") for plane in planes]

    def blur(plane):
        return ndimage.gaussian_filter(plane, 2, mode="constant", truncate=2)

    coarse_planes = [*maps[0].reshape(3, 10, 4, 12, 4).mean(axis=(2, 4)), *maps[1]]
    blurred_planes = [blur(plane) / blur(np.ones_like(plane)) for plane in coarse_planes]
    samples = (maps[0], 4), (maps[1], 16), (blurred_planes[:3], 16), (blurred_planes[3:], 16)
    expected = np.vstack([dct(interpolate(*sample), axis=0, norm="ortho") for sample in samples])
    np.testing.assert_allclose(actual, expected.T, atol=1e-5)


def test_covariances_match_rasterised_polygon():
    vertices = np.array([[50, 80], [400, 30], [520, 300], [260, 200], [90, 330]])
    rows, columns = np.nonzero(polygon2mask((400, 600), vertices[:, ::-1]))
    for ordered_vertices in (vertices, vertices[::-1]):
        (actual,) = Cells.from_geometries([shapely.Polygon(ordered_vertices)]).compute_covariances()
        np.testing.assert_allclose(actual, np.cov(columns, rows), rtol=0.01, atol=10)


@pytest.mark.parametrize("seed", range(12))
def test_block_grid_is_seamless_and_symmetric(seed):
    rng = np.random.default_rng(seed)
    downsample = rng.choice([0.6, 1, 1.1, 2, 2.7])
    height, width = rng.integers(40, 300, 2)
    pixels = ndimage.zoom(rng.integers(256, size=(8, 8, 3), dtype=np.uint8), (height / 8, width / 8, 1), order=1)

    def make_grid(image, block_size_px):
        slide = calibrate_slide(Slide.from_pixels(image, "s"), ReadOptions())
        return BlockGrid(slide, slide, downsample, block_size_px, 0)

    whole = make_grid(pixels, 1024).read_block((0, 0))
    grid = make_grid(pixels, 48)
    rows = [[grid.read_block((row, column)).pixels for column in range(grid.shape[1])] for row in range(grid.shape[0])]
    assert np.array_equal(np.vstack(list(map(np.hstack, rows))), whole.pixels)
    flipped = make_grid(np.ascontiguousarray(pixels[::-1, ::-1]), 1024).read_block((0, 0))
    assert np.array_equal(-(whole.origin + whole.pixels.shape[:2]) % 16, flipped.origin)
    np.testing.assert_allclose(flipped.pixels[::-1, ::-1].astype(int), whole.pixels, atol=1)
    centre = whole.origin + np.divide(whole.pixels.shape[:2], 2)
    np.testing.assert_allclose(grid.to_grid(np.array([[width / 2, height / 2]]))[0, ::-1], centre, atol=0.01)


@pytest.mark.parametrize("mpp", [0.5, 0.37])
def test_rotated_image_gives_same_cells(mpp):
    pixels = immunohistochemistry()[:301, :346]
    expected = histozoo.detect(pixels, mpp=mpp).centres
    rotated = histozoo.detect(np.rot90(pixels), mpp=mpp).centres
    flipped = histozoo.detect(pixels[::-1], mpp=mpp).centres
    assert len(expected) > 50
    for actual in (np.c_[346 - rotated[:, 1], rotated[:, 0]], np.c_[flipped[:, 0], 301 - flipped[:, 1]]):
        assert len(actual) == pytest.approx(len(expected), abs=1)
        assert np.mean(cdist(expected, actual).min(axis=1) < 1) > 0.97


def test_class_priors_remove_overcount_of_rare_class():
    rng = np.random.default_rng(0)
    labels = (rng.random(4000) < 0.1).astype(np.intp)
    scores = (np.eye(2)[labels] * 2 + rng.normal(size=(4000, 2))).astype(np.float32)
    identity = histozoo.graph.trace(lambda values: values * 1, [2])
    fitted = restore_class_priors(Fitted(identity, held_out=HeldOut(np.arange(2000), scores[:2000])), labels[:2000])
    predicted = Runner(fitted.graph.SerializeToString()).run_batched(scores[2000:])[0].argmax(axis=1)
    assert scores[2000:].argmax(axis=1).sum() > 1.4 * labels[2000:].sum()
    assert predicted.sum() == pytest.approx(labels[2000:].sum(), rel=0.15)


@pytest.mark.slow
def test_default_method_shares_detector_pass(model, slide_path, tmp_path, monkeypatch):
    loaded_model = histozoo.load(model)
    assert (loaded_model.card.method, loaded_model.card.feature_graph) == ("unet", None)
    shapes = []
    run_image = Runner.run_image
    monkeypatch.setattr(
        Runner, "run_image", lambda self, *arguments: shapes.append(arguments[0].shape) or run_image(self, *arguments)
    )
    assert_classes_match_simulation(infer_cells(loaded_model, slide_path, tmp_path))
    assert len(shapes) == 1


@pytest.mark.slow
def test_dense_result_independent_of_blocks_and_cell_source(model, slide_path, tmp_path, monkeypatch):
    expected = infer_cells(model, slide_path, tmp_path / "whole")
    imported = infer_cells(model, slide_path, tmp_path / "imported", detections=tmp_path / "whole/s/objects.geojson.gz")
    np.testing.assert_allclose(parse_probabilities(imported), parse_probabilities(expected), atol=1e-3)
    monkeypatch.setattr(search, "BLOCK_SIZE_PX", 112)
    actual = infer_cells(model, slide_path, tmp_path / "blocks", workers=2)
    assert np.array_equal(parse_centres(actual), parse_centres(expected))
    np.testing.assert_allclose(parse_probabilities(actual), parse_probabilities(expected), atol=0.01)


@pytest.mark.slow
def test_training_and_inference_features_agree(annotated_directory, tmp_path):
    options = OPTIONS | {"detector": "watershed"}
    names = histozoo.features(annotated_directory, tmp_path / "trained.csv", extractor="unet", **options)
    histozoo.train(annotated_directory, tmp_path / "m.onnx", folds=0, **options)
    histozoo.embed(annotated_directory / "0.tif", tmp_path / "embedded", model=tmp_path / "m.onnx", format="parquet")
    trained = [row for row in read_table(tmp_path / "trained.csv") if row["path"].endswith("0.tif")]
    embedded = parquet.read_table(next((tmp_path / "embedded").rglob("0*.parquet"))).to_pylist()
    nearest_indices = cdist(parse_centres(trained), parse_centres(embedded)).argmin(axis=1)
    expected, actual = (
        np.array([[float(row[name]) for name in names] for row in rows]) for rows in (trained, embedded)
    )
    np.testing.assert_allclose(actual[nearest_indices], expected, rtol=1e-3, atol=1e-3)
    assert {"cell_red_od", "ring_blue_od", "log_area", "eccentricity"} < set(names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings"), [("timm-dense", {"backbone": "resnet18"}), ("vgg16-svm-dense", {"blocks": "1"})]
)
def test_backbone_maps_classify_and_pack(annotated_directory, slide_path, tmp_path, method, settings):
    card = histozoo.train(
        annotated_directory, tmp_path / "m.onnx", method=method, settings=settings, folds=0, **OPTIONS
    )
    assert card.sampling.window_size_px
    assert_classes_match_simulation(infer_cells(tmp_path / "m.onnx", slide_path, tmp_path / "results"))
    packed_card = histozoo.pack(tmp_path / "m.onnx", tmp_path / "packed.onnx")
    assert packed_card.feature_graph is None
    if method == "vgg16-svm-dense":  # exporting from torch again would double this test's time
        (tmp_path / "whole.onnx").write_bytes(attach_backbone(tmp_path / "packed.onnx", packed_card))
        assert histozoo.load(tmp_path / "whole.onnx").card.feature_graph == card.feature_graph


@pytest.mark.slow
def test_evaluate_dense_beside_patch_method(annotated_directory, tmp_path):
    options = OPTIONS | {"fully_marked": True, "folds": 2, "detector": "watershed", "stain_augmentation": "never"}
    metrics = histozoo.evaluate(annotated_directory, tmp_path, method="unet,gd-glcm", **options)
    assert metrics["unet"]["balanced_accuracy"] > 0.95
    counting = metrics["unet"]["counting"]
    assert 0.85 < counting["mean_class_f1"] <= counting["detection"]["f1"] + 0.01
    assert not metrics["unet"]["shifts"]
    assert metrics["gd-glcm"]["shifts"]
    assert "<h2>Robustness" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_dense_model_predicts_crops_and_refuses_patches(model, annotated_directory, tmp_path):
    pixels, cells = make_section(7)
    for name in CLASSES:
        x, y = cells[name][(cells[name] > 40).all(axis=1)][0].astype(int)
        Image.fromarray(pixels[y - 20 : y + 20, x - 20 : x + 20]).save(tmp_path / f"{name}.png")
    assert histozoo.predict(model, [tmp_path / f"{name}.png" for name in CLASSES], mpp=0.5).classes == list(CLASSES)
    for call in (
        lambda: histozoo.export(model, tmp_path / "exported", to="qupath"),
        lambda: histozoo.optimize(model, annotated_directory, tmp_path / "int8.onnx"),
        lambda: histozoo.load(model).classify(np.zeros((1, 80, 80, 4), np.uint8)),
    ):
        with pytest.raises(HistozooError, match="takes no patches"):
            call()
    with pytest.raises(UsageError, match="dense=false"):
        histozoo.train(annotated_directory, tmp_path / "m.onnx", stain_augmentation="always", **OPTIONS)


@pytest.mark.slow
def test_dense_model_reads_fluorescence_marker(tmp_path):
    """The detector sees only DAPI, so the class must come from the measurements, at any bit depth."""

    def write_field(path, seed, bits):
        rng = np.random.default_rng(seed)
        centres = np.argwhere(np.ones((6, 6))) * 40 + 28 + rng.integers(-4, 5, (36, 2))
        is_positive = rng.random(36) < 0.5
        discs = cdist(centres, np.argwhere(np.ones((256, 256)))[:, ::-1]).reshape(36, 256, 256) < 8
        channels = ndimage.gaussian_filter(np.float64([discs.any(0), discs[is_positive].any(0)]), (0, 1, 1))
        values = (0.05 + 0.7 * channels + rng.normal(0, 0.01, channels.shape)) * (2**bits - 1)
        metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "NeuN"]}, "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
        tifffile.imwrite(path, values.clip(0).astype(f"uint{bits}"), ome=True, metadata=metadata)
        return centres, np.where(is_positive, "positive", "negative")

    centres, labels = write_field(tmp_path / "a.ome.tif", 0, 16)
    annotations = [Drawn(shapely.Point(centre), str(label)) for centre, label in zip(centres, labels, strict=True)]
    histozoo.train(
        {tmp_path / "a.ome.tif": annotations}, tmp_path / "m.onnx", cells=True, channels="DAPI,NeuN", folds=0
    )
    centres, labels = write_field(tmp_path / "b.ome.tif", 1, 8)
    rows = infer_cells(tmp_path / "m.onnx", tmp_path / "b.ome.tif", tmp_path / "results")
    assert [rows[index]["class"] for index in cdist(centres, parse_centres(rows)).argmin(axis=1)] == labels.tolist()


@pytest.mark.slow
def test_pretrained_cell_models_on_held_out_fields(tmp_path):
    images = sorted(get_data_path("brca-m2c").glob("*.jpg"))
    (tmp_path / "fields").mkdir()
    manual_counts = []
    for image in [image for image in images if zlib.crc32(image.stem[:12].encode()) % 6 == 0][:8]:
        for path in (image, image.with_suffix(".csv")):
            shutil.copy(path, tmp_path / "fields")
        with image.with_suffix(".csv").open() as file:
            manual_counts.append(sum(row["class"] == "lymphocyte" for row in csv.DictReader(file)))
    options = {"mpp": 0.5, "fully_marked": True}
    (metrics,) = histozoo.evaluate(tmp_path / "fields", tmp_path / "report", model="unet.brca-m2c", **options).values()
    assert metrics["counting"]["mean_class_f1"] > 0.62
    summaries = histozoo.infer("unet.puma-cells", tmp_path / "fields", tmp_path / "results", mpp=0.5)
    assert np.corrcoef([summary.classes["lymphocyte"].count for summary in summaries], manual_counts)[0, 1] > 0.9
    assert "Abousamra" in histozoo.info("unet.brca-m2c").licence
    assert "Schuiveling" in histozoo.info("unet.puma-cells").licence
