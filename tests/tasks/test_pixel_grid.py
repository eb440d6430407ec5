"""The file format of a pixel model, and the windows that it reads."""

import histozoo
import numpy as np
import pytest
from helpers.models import write_pixel_model
from histozoo.model.card import PixelLayout
from histozoo.slides.slide import Slide
from histozoo.tasks.pixel.grid import WindowGrid
from histozoo.tasks.pixel.task import PixelTask
from histozoo.tasks.selection import choose_task
from histozoo.utils.geometry import PatchSpec
from PIL import Image

PATCH = PatchSpec(height=48, width=48)
LAYOUT = PixelLayout(stride=1, margin=8)


def test_pixel_model_round_trip(tmp_path):
    card = histozoo.load(write_pixel_model(tmp_path / "model.onnx")).card
    assert (card.unit, card.pixel_layout) == ("pixel", PixelLayout(stride=2, margin=4))
    assert isinstance(choose_task(card), PixelTask)
    with pytest.raises(histozoo.HistozooError, match="classifies pixels, so --cells"):
        choose_task(card, cells=True)
    with pytest.raises(ValueError, match="multiples of the stride"):
        write_pixel_model(tmp_path / "invalid.onnx", margin=3)


@pytest.mark.parametrize("size", [(1, 1), (5, 70), (64, 64), (65, 97)])
def test_windows_are_crops_of_reflected_image(size):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    grid = WindowGrid(Slide.from_pixels(pixels), PATCH, (48, 48), LAYOUT)
    padded = np.pad(pixels, ((8, 48), (8, 48), (0, 0)), "reflect")
    assert grid.map_shape == size
    for row, column in np.ndindex(grid.shape):
        np.testing.assert_array_equal(grid.extract_patch(row, column), padded[row * 32 :, column * 32 :][:48, :48])


@pytest.mark.parametrize("downsample", [0.5, 1.25, 2.5])
def test_resampled_windows_match_resampled_image(downsample):
    pixels = np.random.default_rng(0).integers(0, 256, (100, 170, 3), np.uint8)
    grid = WindowGrid(Slide.from_pixels(pixels), PATCH, (48 * downsample, 48 * downsample), LAYOUT)
    actual = np.zeros((3, *grid.map_shape), int)
    for row, column in np.ndindex(grid.shape):
        window = grid.extract_patch(row, column).transpose(2, 0, 1)
        actual[:, *grid.get_map_slices(row, column)] = grid.crop_output(window, row, column)
    padded = Image.fromarray(np.pad(pixels, ((10, 10), (10, 10), (0, 0)), "reflect"))
    size = round(170 / downsample), round(100 / downsample)
    expected = padded.resize(size, Image.Resampling.LANCZOS, (10, 10, 180, 110))
    np.testing.assert_allclose(actual.transpose(1, 2, 0), expected, atol=1)
