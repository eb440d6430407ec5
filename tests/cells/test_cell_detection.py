"""Cell detection, and reading external detections."""

import gzip
import json
import uuid

import histozoo
import numpy as np
import pytest
import shapely
import tifffile
from helpers.commands import run_cli
from helpers.data import get_data_path
from helpers.slides import save_slide
from histozoo import HistozooError, UsageError
from histozoo.annotations import reading
from histozoo.annotations.formats import json_stream
from histozoo.builtin.detectors.watershed import Watershed
from histozoo.cells import external, search
from histozoo.cells.contours import Cells, trace_labels
from histozoo.cells.matching import match_points
from histozoo.cli.demos.neurons import simulate_section
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from skimage.measure import find_contours

DETECTORS = ["unet", "watershed"]


def read_external_cells(path, slide, diameter):
    detector = Watershed(stain="dab", diameter=f"{diameter}px")
    return external.read_external_detections(path, slide, diameter).to_cells(search.CellSearch(slide, detector, None))


def count_optimal_matches(annotated_points, centres, max_distance):
    """Return the maximum number of one-to-one matches, by a dense assignment that is independent of `match_points`."""
    is_near = cdist(annotated_points, centres) <= max_distance
    return is_near[linear_sum_assignment(is_near, maximize=True)].sum()


@pytest.mark.parametrize("detector", DETECTORS)
def test_monuseg_f1(detector):
    match_count = 0
    point_count = 0
    for image in sorted(get_data_path("monuseg").glob("*.jpg")):
        polygons = [annotation.geometry for annotation in reading.read_annotations(image.with_suffix(".xml"))]
        annotated_points = shapely.get_coordinates([polygon.centroid for polygon in polygons if polygon.area])
        centres = histozoo.detect(image, mpp=0.25, detector=detector).centres
        match_count += count_optimal_matches(annotated_points, centres, 12)
        point_count += len(annotated_points) + len(centres)
    assert 2 * match_count / point_count >= {"watershed": 0.85, "unet": 0.83}[detector]


@pytest.mark.parametrize(
    ("pattern", "stain"), [("nuclei/img1?.jpg", "haematoxylin"), ("ki67/?.jpg", "both"), ("nissl/images/*", "nissl")]
)
def test_stain_estimated_from_colours(pattern, stain):
    images = sorted(get_data_path(".").glob(pattern))[:3]
    assert {histozoo.detect(image, mpp=0.3, detector="watershed").detector.stain for image in images} == {stain}


@pytest.mark.parametrize("detector", DETECTORS)
def test_stain_option_selects_cells(tmp_path, detector):
    density = np.zeros((200, 400, 3))
    y, x = np.mgrid[:200, :400]
    for centre, colour in ((100, (0.65, 0.7, 0.29)), (200, (0.27, 0.57, 0.78))):
        density[np.hypot(x + 0.5 - centre, y + 0.5 - 100) < 15] = np.multiply(colour, 0.8)
    Image.fromarray((250 * 10**-density).astype(np.uint8)).save(tmp_path / "a.png")
    for stain, expected in (("Hematoxylin", [100]), ("DAB", [200]), ("both", [100, 200])):
        actual = histozoo.detect(tmp_path / "a.png", stain=stain, diameter="30 px", detector=detector).centres
        np.testing.assert_allclose(sorted(actual.tolist()), [[centre_x, 100] for centre_x in expected], atol=1)


@pytest.mark.parametrize(("width", "offsets", "expected"), [(32, [0], [200]), (15, [-14, 14], [186, 214])])
def test_elongated_cell_and_touching_cells(tmp_path, width, offsets, expected):
    """An elongated cell is not split, and two touching cells are not merged."""
    y, x = np.mgrid[:200, :400] + 0.5
    cell_mask = np.any([np.hypot((x - 200 - offset) / width, (y - 100) / 15) < 1 for offset in offsets], axis=0)
    Image.fromarray(np.where(cell_mask[..., None], (60, 30, 20), 245).astype(np.uint8)).save(tmp_path / "a.png")
    actual = histozoo.detect(tmp_path / "a.png", stain="both", diameter="30px", detector="watershed").centres
    np.testing.assert_allclose(sorted(actual[:, 0]), expected, atol=5)


@pytest.mark.slow
@pytest.mark.parametrize(("image", "mpp"), [("nuclei/img18.jpg", 0.5), ("monuseg/TCGA-CH-5767-01Z-00-DX1.jpg", 0.27)])
@pytest.mark.parametrize("detector", DETECTORS)
def test_detection_independent_of_block_size_and_workers(tmp_path, monkeypatch, image, mpp, detector):
    for block_size, worker_count in ((1024, 1), (128, 3), (80, 2)):
        monkeypatch.setattr(search, "BLOCK_SIZE_PX", block_size)
        detections = histozoo.detect(
            get_data_path(image), tmp_path / f"{block_size}.geojson", mpp=mpp, workers=worker_count, detector=detector
        )
        assert (tmp_path / f"{block_size}.geojson").read_bytes() == (tmp_path / "1024.geojson").read_bytes()
    assert len(detections.centres) > 100


@pytest.mark.parametrize("zoom", [1, 3])
def test_cell_coordinates_from_any_pyramid_level(tmp_path, zoom):
    pixels, cells = simulate_section(np.random.default_rng(1), 0.4)
    slide = save_slide(tmp_path / "s.tif", pixels.repeat(zoom, 0).repeat(zoom, 1), 0.5 / zoom)
    process = run_cli("detect", slide, "-o", tmp_path / "cells.geojson.gz", "--stain", "dab", "--diameter", "12um")
    assert process.returncode == 0
    features = json.loads(gzip.decompress((tmp_path / "cells.geojson.gz").read_bytes()))["features"]
    shapes = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    assert shapely.is_valid(shapes).all()
    assert len({uuid.UUID(feature["id"]) for feature in features}) == len(features)
    expected_centres = np.concatenate(list(cells.values())) * zoom
    centres = shapely.get_coordinates(shapely.centroid(shapes))
    assert (
        2 * count_optimal_matches(expected_centres, centres, 6 * zoom) / (len(expected_centres) + len(centres)) > 0.97
    )
    assert np.abs((centres[cdist(expected_centres, centres).argmin(1)] - expected_centres).mean(0)).max() < 0.3 * zoom


@pytest.mark.parametrize("level", [0, 128, 240, 255])
def test_blank_image_has_no_cells(tmp_path, level):
    pixels = np.random.default_rng(0).normal(level, 2, (300, 200, 3)).clip(0, 255).astype("u1")
    Image.fromarray(pixels).save(tmp_path / "a.png")
    histozoo.detect(tmp_path / "a.png", tmp_path / "cells.geojson", mpp=0.5)
    assert json.loads((tmp_path / "cells.geojson").read_text())["features"] == []


def test_invalid_options_and_overwrite_protection(tmp_path):
    """A user's annotation file is not overwritten, but an earlier output of `detect` is."""
    image = get_data_path("ki67/0.jpg")
    for options in ({"diameter": "8"}, {"diameter": "0um"}, {"stain": "eosin"}, {"detector": "stardist"}):
        with pytest.raises(UsageError):
            histozoo.detect(image, **options)
    with pytest.raises(HistozooError, match=r"--mpp.*20px"):
        histozoo.detect(image, diameter="8um")
    (tmp_path / "0.geojson").write_text("my marks")
    with pytest.raises(HistozooError, match="--overwrite"):
        histozoo.detect(image, tmp_path / "0.geojson")
    for _ in range(2):
        assert 25 <= float(histozoo.detect(image, tmp_path / "own.geojson").detector.diameter[:-2]) <= 50


@given(st.integers(0, 2**32 - 1))
def test_point_matching_is_maximal(seed):
    rng = np.random.default_rng(seed)
    annotated_points, centres = (rng.integers(0, 30, (rng.integers(25), 2)).astype(float) for _ in range(2))
    match_indices = match_points(annotated_points, centres, 5)
    is_matched = match_indices >= 0
    assert (
        len(set(match_indices[is_matched])) == is_matched.sum() == count_optimal_matches(annotated_points, centres, 5)
    )
    assert (np.linalg.norm(annotated_points[is_matched] - centres[match_indices[is_matched]], axis=1) <= 5).all()


@given(st.integers(0, 2**32 - 1))
def test_contours_are_valid_and_contain_their_pixels(seed):
    labels, count = ndimage.label(np.random.default_rng(seed).random((12, 15)) < 0.55)
    polygons = trace_labels(labels).polygons()
    y, x = np.indices(labels.shape) + 0.5
    assert len(polygons) == count
    for label, polygon in enumerate(polygons, start=1):
        assert polygon.is_valid
        assert shapely.contains_xy(polygon, x, y)[labels == label].all()


@given(st.integers(0, 2**32 - 1), st.integers(1, 6))
def test_contours_match_longest_scikit_image_contour(seed, count):
    labels = np.random.default_rng(seed).integers(count + 1, size=(9, 12))
    polygons = trace_labels(labels, origin=(32, 16), scale=2).polygons()
    for label, polygon in zip(np.unique(labels[labels > 0]), polygons, strict=True):
        rings = find_contours(np.pad(labels == label, 1), 0.5)
        longest_rings = (ring for ring in rings if len(ring) == max(map(len, rings)))
        assert any(polygon.equals(shapely.Polygon(2 * (ring[:, ::-1] - 0.5 + (16, 32)))) for ring in longest_rings)


def test_sliver_polygon_valid_after_rounding():
    sliver = shapely.Polygon([(0, 0), (10, 0.001), (10, 0.004), (5, 0.003)])
    assert shapely.is_valid(Cells.from_geometries([sliver]).polygons()).all()


@pytest.mark.parametrize("file_name", ["u2.png", "huge numbers.tif", "float.tif"])
def test_real_label_image_centres(tmp_path, file_name):
    image = min(get_data_path("nissl/images").iterdir())
    labels = tifffile.imread(get_data_path("nissl/labels") / image.name).astype(np.uint32)
    if file_name.endswith("png"):
        Image.fromarray(labels.astype(np.uint16)).save(tmp_path / file_name)
    else:
        tifffile.imwrite(tmp_path / file_name, labels.astype("f4") if "float" in file_name else labels * 100_000)
    expected = np.array(ndimage.center_of_mass(labels > 0, labels, np.unique(labels)[1:]))[:, ::-1] + 0.5
    with histozoo.open_slide(image) as slide:
        actual = read_external_cells(tmp_path / file_name, slide, 25).centres
    assert np.median(np.abs(actual - expected)) < 0.05


def test_qupath_detections_with_small_read_chunks(tmp_path, monkeypatch):
    path = get_data_path("annotations/qupath/test_cell_detections.geojson")
    slide = histozoo.open_slide(save_slide(tmp_path / "s.tif", np.zeros((256, 256, 3), np.uint8), 0.5))
    with pytest.raises(HistozooError, match="belongs to this slide"):
        read_external_cells(path, slide, 16)
    slide.levels[0].size = 10**6, 10**6
    expected = read_external_cells(path, slide, 16)
    monkeypatch.setattr(json_stream, "CHUNK_LENGTH", 100)
    assert np.array_equal(read_external_cells(path, slide, 16).corners, expected.corners)
    assert len(expected) == sum(annotation.is_detection for annotation in reading.read_annotations(path)) > 0
    (tmp_path / "cut.geojson").write_bytes(path.read_bytes()[:-50])
    with pytest.raises(HistozooError, match="cut off"):
        read_external_cells(tmp_path / "cut.geojson", slide, 16)
