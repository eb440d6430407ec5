"""Assertions that models and GeoJSON files work in other runtimes: ONNX Runtime, OpenCV and QuPath."""

import sys
import uuid
from pathlib import Path

import histozoo
import numpy as np
import onnx
import shapely

from helpers.data import KATHER_MPP, read_tiles, require_path
from helpers.files import parse_probabilities, read_table
from helpers.models import run_onnx
from helpers.patches import make_mosaic, make_sample_patches, to_nchw
from helpers.slides import save_slide

OPENCV_VERSIONS = ["4.10.0.84", "4.11.0.86"]


def get_opencv_directory(version):
    return require_path(Path(sys.prefix) / "opencv" / version, f"OpenCV {version} (`make test` installs it)")


def run_in_opencv(model, inputs, version, output_name="output0"):
    """Return the output `output_name` of `model` in OpenCV `version`, which a QuPath release bundles."""
    model = onnx.load(model) if isinstance(model, Path) else model
    return histozoo.testing.run_in_opencv(model, inputs, output_name, get_opencv_directory(version))


def assert_runtimes_agree(model, tile_directory, temporary_directory, check_opencv=True):
    """Assert that `predict`, `infer`, OpenCV, and ONNX Runtime at any batch size and order give the same outputs."""
    paths, pixels = read_tiles(tile_directory)
    paths = paths[::6]
    pixels = pixels[::6]
    predictions = histozoo.predict(model, paths)
    expected = predictions.probabilities
    slide = save_slide(temporary_directory / "mosaic.tif", make_mosaic(pixels, 4), KATHER_MPP, compression="zlib")
    histozoo.infer(model, slide, temporary_directory / "results", mask="none")
    np.testing.assert_allclose(
        parse_probabilities(read_table(temporary_directory / "results/mosaic/tiles.csv")), expected, atol=1e-5
    )

    inputs = to_nchw(np.concatenate([pixels, make_sample_patches(*pixels.shape[1:3])[3:6]]))
    batch_probabilities = run_onnx(model, inputs)
    np.testing.assert_allclose(batch_probabilities[: len(pixels)], expected, atol=1e-5)
    np.testing.assert_allclose(batch_probabilities.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(run_onnx(model, inputs[::-1][:5]), batch_probabilities[::-1][:5], atol=1e-5)
    np.testing.assert_allclose(run_onnx(model, inputs[3:4]), batch_probabilities[3:4], atol=1e-5)
    if check_opencv:
        for version in OPENCV_VERSIONS:
            actual = run_in_opencv(model, inputs, version, "probabilities")
            np.testing.assert_allclose(actual, batch_probabilities, atol=1e-3)
        ood_scores = run_in_opencv(model, inputs[: len(pixels)], OPENCV_VERSIONS[-1], "unfamiliarity")
        np.testing.assert_allclose(ood_scores[:, 0], predictions.unfamiliarity, rtol=1e-2, atol=1e-2)


def assert_qupath_imports(document):
    """Assert the rules of QuPath's GeoJSON importer, taken from its source. One violation fails the entire import."""
    assert document["type"] == "FeatureCollection"
    assert len({uuid.UUID(feature["id"]) for feature in document["features"]}) == len(document["features"])
    for feature in document["features"]:
        properties = feature["properties"]
        geometry = feature["geometry"]
        assert None not in [*feature.values(), *properties.values()]
        assert properties["objectType"] in ("annotation", "detection", "tile", "cell")
        if "classification" in properties:
            assert properties["classification"]["name"]
            assert [0 <= value <= 255 for value in properties["classification"]["color"]] == [True] * 3
        for value in properties.get("measurements", {}).values():
            assert type(value) in (int, float)
            assert np.isfinite(value)
        polygons_by_type = {"Polygon": [geometry["coordinates"]], "MultiPolygon": geometry["coordinates"]}
        for rings in polygons_by_type.get(geometry["type"], []):
            assert all(ring[0] == ring[-1] and len(ring) > 3 for ring in rings)
        rounded_geometry = shapely.transform(shapely.geometry.shape(geometry), lambda xy: xy.round(2))
        assert rounded_geometry.is_valid, shapely.is_valid_reason(rounded_geometry)
        assert not rounded_geometry.is_empty


def assert_qupath_agrees(model, inputs, temporary_directory):
    """Assert that the exported model, in each QuPath release's OpenCV, matches `model` in ONNX Runtime."""
    histozoo.export(model, temporary_directory / "qupath", to="qupath")
    expected = histozoo.load(model, precision="float32").runner.run_batched(inputs)[0]
    for version in OPENCV_VERSIONS:
        actual = run_in_opencv(temporary_directory / "qupath/model.onnx", inputs, version, "probabilities")
        assert np.mean(actual.argmax(axis=1) == expected.argmax(axis=1)) >= 0.99
        assert np.median(np.abs(actual - expected).max(axis=1)) < 1e-3
