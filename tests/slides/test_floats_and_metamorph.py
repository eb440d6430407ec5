"""Floating-point images, and MetaMorph's pixel size."""

import shutil

import histozoo
import numpy as np
import pytest
import tifffile
from helpers.data import get_data_path
from helpers.models import write_mean_colour_model
from helpers.patches import load_ihc_image
from helpers.slides import save_slide
from helpers.vendor_writers import write_zarr
from histozoo import HistozooError, open_slide
from histozoo.slides.discovery import find_images
from histozoo.slides.opening import _open_raw_image
from skimage.measure import label

VALUES = np.random.default_rng(0).normal(0.5, 3, (2, 40, 48)).astype(np.float32)


def read_first_tile(path):
    raw_image = _open_raw_image(path)
    tile = raw_image.read_tile(raw_image.levels[0], 0, 0, [0], range(len(raw_image.channel_names)))
    raw_image.close()
    assert (raw_image.stored_bits, raw_image.significant_bits, tile.dtype) == (32, None, np.float32)
    return raw_image, np.moveaxis(tile, 2, 0)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f4", {"imagej": True, "byteorder": ">"}),
        ("f4", {"ome": True, "tile": (48, 48), "compression": "zlib", "predictor": True}),
        ("f8", {"ome": True}),
    ],
)
def test_float_tiff_preserves_finite_values(tmp_path, dtype, options):
    stored_values = VALUES.astype(dtype)
    expected = VALUES.copy()
    stored_values[1, 0, :3] = np.nan, np.inf, -np.inf
    expected[1, 0, :3] = 0
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, stored_values, metadata={"axes": "CYX"}, **options)
    assert np.array_equal(read_first_tile(path)[1], expected)


def test_float_zarr_and_channel_files(tmp_path):
    write_zarr(tmp_path / "a.ome.zarr", VALUES, labels=["DAPI", "NeuN"])
    for name, plane in zip(("b_DAPI.tif", "b_NeuN.tif"), VALUES, strict=True):
        tifffile.imwrite(tmp_path / name, plane)
    assert np.array_equal([read_first_tile(path)[1] for path in find_images([tmp_path])], [VALUES, VALUES])


def test_unmixed_ome_tiff():
    path = get_data_path("misread/float32.ome.tif")
    raw_image, tile = read_first_tile(path)
    assert (raw_image.channel_names[0], raw_image.mpp) == ("DAPI", (0.5, 0.5))
    assert np.array_equal(tile, tifffile.imread(path)[:, : tile.shape[1]])


def test_float_label_image_rejected(tmp_path):
    """A label image is neither opened as a slide nor merged into a channel set."""
    squares = np.tile(np.pad(np.ones((8, 8)), 4), (3, 3))
    path = tmp_path / "a_stardist.tif"
    tifffile.imwrite(path, label(squares).astype(np.float32), imagej=True)
    noise = np.random.default_rng(0).poisson(1 + 5 * squares)
    image = tmp_path / "a_DAPI.tif"
    tifffile.imwrite(image, noise.astype(np.float32), imagej=True)
    assert find_images([tmp_path]) == [image, path]
    assert np.array_equal(read_first_tile(image)[1][0], noise)
    with pytest.raises(HistozooError, match="is a label image"):
        open_slide(path)


def test_renamed_probability_map_rejected(tmp_path):
    save_slide(tmp_path / "a.tif", load_ihc_image()[:128, :128], 0.5)
    histozoo.infer(write_mean_colour_model(tmp_path), tmp_path / "a.tif", tmp_path / "out")
    assert find_images([tmp_path]) == [tmp_path / "a.tif"]
    for extension in (".ome.tif", ".ome.zarr"):
        path = shutil.move(tmp_path / f"out/a/probabilities{extension}", tmp_path / f"b{extension}")
        with pytest.raises(HistozooError, match="is a probability map"):
            open_slide(path)


def test_metamorph_uic_calibration():
    with open_slide(get_data_path("misread/metamorph.tif")) as slide:
        assert slide.mpp == 0.5


@pytest.mark.parametrize(
    ("state", "pixel_size", "unit", "expected"),
    [
        ("on", "0.65", "um", 0.65),
        ("on", "0,65", "&#181;m", 0.65),
        ("on", "650", "nm", 0.65),
        ("off", "0.65", "um", None),
        ("on", "1", "pixel", None),
        ("on", "", "um", None),
    ],
)
def test_metaseries_calibration(tmp_path, state, pixel_size, unit, expected):
    fields = [
        ("state", "bool", state),
        ("x", "float", pixel_size),
        ("y", "float", pixel_size),
        ("units", "string", unit),
    ]
    properties = "".join('<prop id="spatial-calibration-{}" type="{}" value="{}"/>'.format(*field) for field in fields)
    description = f"<MetaData><PlaneInfo>{properties}</PlaneInfo></MetaData>"
    pixels = np.zeros((32, 32), np.uint16)
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, pixels, description=description, software="MetaSeries", metadata=None)
    with open_slide(path) as slide:
        assert slide.mpp == pytest.approx(expected)
