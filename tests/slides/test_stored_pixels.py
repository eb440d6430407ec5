"""ICC profiles and EXIF orientation, from reading the file to the result."""

import shutil

import histozoo
import imagecodecs
import numpy as np
import pytest
import shapely
from helpers.data import ROOT
from helpers.files import read_table
from helpers.models import COLOURS, write_mean_colour_model
from helpers.patches import load_ihc_image
from histozoo import Drawn
from PIL import ExifTags, Image

LINEAR_PROFILE = imagecodecs.cms_profile(
    "rgb", whitepoint=[0.3127, 0.329, 1], primaries=[0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1], gamma=1.0
)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(ROOT / "tests/data/format-1.tar.xz", directory)
    shutil.copy(ROOT / "tests/data/format-1.onnx", directory / "early.onnx")
    return directory


def compute_probabilities(model, directory, name, pixels, **options):
    """Save `pixels` as a PNG, and return the probabilities from `infer` stacked on those from `predict`."""
    path = directory / f"{name}.png"
    Image.fromarray(pixels).save(path, **options)
    histozoo.infer(model, path, directory / "out", mpp=0.5, mask="none")
    tile_probabilities = histozoo.read_result(directory / "out" / name)[1].probabilities
    return np.vstack([tile_probabilities, histozoo.predict(model, path, mpp=0.5).probabilities])


def test_new_model_applies_icc_profile(tmp_path):
    model = write_mean_colour_model(tmp_path)
    pixels = load_ihc_image()[:128, :128]
    linear_intensities = np.where(pixels <= 10, pixels / 255 / 12.92, ((pixels / 255 + 0.055) / 1.055) ** 2.4)
    linear_pixels = (255 * linear_intensities).round().astype(np.uint8)
    expected = compute_probabilities(model, tmp_path, "srgb", pixels)
    assert histozoo.info(model).patch.icc_profile == "srgb"
    actual = compute_probabilities(model, tmp_path, "tagged", linear_pixels, icc_profile=LINEAR_PROFILE)
    np.testing.assert_allclose(actual, expected, atol=0.005)
    assert np.abs(compute_probabilities(model, tmp_path, "untagged", linear_pixels) - expected).max() > 0.03


@pytest.mark.parametrize("name", ["tiles", "wrapped", "early"])
def test_format_1_model_ignores_icc_profile(model_directory, tmp_path, name):
    """These models were trained on pixels without colour conversion."""
    model = histozoo.load(model_directory / f"{name}.onnx")
    pixels = load_ihc_image()[:256, :256]
    assert model.card.patch.icc_profile == "ignored"
    np.testing.assert_array_equal(
        compute_probabilities(model, tmp_path, "tagged", pixels, icc_profile=LINEAR_PROFILE),
        compute_probabilities(model, tmp_path, "plain", pixels),
    )


def save_with_orientation(path, pixels, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(path, exif=exif, compression="tiff_lzw" if orientation == 8 else None)
    return path


@pytest.mark.parametrize(
    ("extension", "orientation"), [("jpg", 6), ("png", 6), *(("tif", code) for code in (3, 5, 6, 8))]
)
def test_exif_orientation_ignored(tmp_path, extension, orientation):
    """A photo, its annotations and its mask all use the coordinates of the stored pixels."""
    pixels = np.full((128, 192, 3), COLOURS["green"], np.uint8)
    mask = np.zeros((128, 192), np.uint8)
    pixels[:64, :64] = COLOURS["red"]
    mask[:64, :64] = 255
    model = write_mean_colour_model(tmp_path)
    photo = save_with_orientation(tmp_path / f"photo.{extension}", pixels, orientation)
    roi = tmp_path / "marks.geojson"
    histozoo.write_annotations(roi, [Drawn(shapely.box(0, 0, 64, 64), "corner")])
    for options in ({"mask": save_with_orientation(tmp_path / f"mask.{extension}", mask, orientation)}, {"roi": roi}):
        (summary,) = histozoo.infer(model, photo, tmp_path / "out", mpp=0.5, overwrite=True, **options)
        assert (summary.width, summary.height) == (192, 128)
        rows = read_table(tmp_path / "out/photo/tiles.csv")
        assert [(row["x"], row["y"], row["class"]) for row in rows] == [("0", "0", "red")]


@pytest.mark.parametrize("extension", ["png", "tif"])
def test_label_image_exif_orientation_ignored(model_directory, tmp_path, extension):
    labels = np.zeros((128, 192), np.uint8)
    labels[10:30, 40:60] = 1
    photo = save_with_orientation(tmp_path / "photo.jpg", load_ihc_image()[:128, :192], 6)
    labels_path = save_with_orientation(tmp_path / f"labels.{extension}", labels, 6)
    histozoo.infer(model_directory / "cells.onnx", photo, tmp_path / "out", mpp=0.5, detections=labels_path)
    assert histozoo.read_result(tmp_path / "out/photo")[1].places.tolist() == [[50, 20]]
