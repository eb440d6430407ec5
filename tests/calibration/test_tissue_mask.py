"""Tissue detection in photos with dim, tinted or uneven illumination."""

import numpy as np
import pytest
from helpers.data import get_data_path
from helpers.patches import load_ihc_image
from histozoo.slides.grid import TileGrid
from histozoo.slides.opening import open_calibrated_slide
from histozoo.slides.read_options import ReadOptions
from histozoo.utils.geometry import PatchSpec
from PIL import Image

TILE_SIZE = 64
# The RGB gains, the fraction of light lost in the farthest corner, and the standard deviation of the noise.
ILLUMINATIONS = {
    "dim": ((0.45, 0.45, 0.45), 0, 2),
    "yellow": ((0.92, 0.85, 0.6), 0, 2),
    "blue and noisy": ((0.55, 0.65, 0.75), 0, 5),
    "vignetted": ((1, 1, 1), 0.55, 2),
    "overexposed in the middle": ((1.1, 1.1, 1.1), 0.4, 1),
    "dim, orange and vignetted": ((0.7, 0.58, 0.42), 0.4, 3),
}
parametrize_illumination = pytest.mark.parametrize("illumination", ILLUMINATIONS)


def simulate_photo(output_directory, pixels, illumination):
    gains, falloff, noise_std = ILLUMINATIONS[illumination]
    rng = np.random.default_rng(list(ILLUMINATIONS).index(illumination))
    rows, columns = np.indices(pixels.shape[:2])
    centre = rng.uniform(0.3, 0.7, 2) * rows.shape
    distance = np.hypot(rows - centre[0], columns - centre[1])[..., None]
    intensities = pixels * np.array(gains) * (1 - falloff * (distance / distance.max()) ** 2)
    path = output_directory / "photo.jpg"
    Image.fromarray(rng.normal(intensities, noise_std).clip(0, 255).astype(np.uint8)).save(path, quality=80)
    return path


def compute_tile_mask(path, tile_size=TILE_SIZE):
    with open_calibrated_slide(path, None, ReadOptions()) as slide:
        grid = TileGrid(slide, PatchSpec(height=tile_size, width=tile_size), (tile_size, tile_size))
        return slide.calibration.tissue.select_tiles(grid)


def append_background(tissue):
    return np.hstack([tissue, np.full_like(tissue, 244)])


def assert_left_half_is_tissue(tile_mask):
    row_count, column_count = tile_mask.shape
    expected_row = [column < column_count // 2 for column in range(column_count)]
    assert tile_mask.tolist() == [expected_row] * row_count


def read_real_field(pattern):
    return np.asarray(Image.open(min(get_data_path(".").glob(pattern))).convert("RGB"))[:512, :512]


@parametrize_illumination
@pytest.mark.parametrize("strength", [1, 0.35])
def test_strong_and_pale_ihc_are_tissue(tmp_path, illumination, strength):
    tissue = 244 * (1 - strength * (1 - load_ihc_image()[:320, :320] / 255))
    assert_left_half_is_tissue(compute_tile_mask(simulate_photo(tmp_path, append_background(tissue), illumination)))


@parametrize_illumination
def test_fat_is_tissue(tmp_path, illumination):
    fat = np.full((320, 320, 3), 244)
    membrane_indices = np.r_[0:320:39, 1:320:39, 2:320:39, 317:320]
    fat[membrane_indices] = (200, 140, 190)
    fat[:, membrane_indices] = (200, 140, 190)
    assert_left_half_is_tissue(compute_tile_mask(simulate_photo(tmp_path, append_background(fat), illumination)))


@parametrize_illumination
def test_background_only_has_no_tissue(tmp_path, illumination):
    assert not compute_tile_mask(simulate_photo(tmp_path, np.full((384, 512, 3), 244), illumination)).any()


@parametrize_illumination
@pytest.mark.parametrize("pattern", ["nissl/images/*", "ki67/0.jpg", "nuinsseg/images/mouse_heart*"])
def test_tissue_only_has_no_background(tmp_path, illumination, pattern):
    assert compute_tile_mask(simulate_photo(tmp_path, read_real_field(pattern), illumination), 128).all()


@pytest.mark.parametrize("illumination", ["dim", "yellow"])
def test_faint_uniform_tissue_is_not_vignetting(tmp_path, illumination):
    tissue = np.full((320, 320, 3), (236, 230, 220))
    assert_left_half_is_tissue(compute_tile_mask(simulate_photo(tmp_path, append_background(tissue), illumination)))


@pytest.mark.parametrize("padding", [0, 255])
def test_dim_background_next_to_padding(tmp_path, padding):
    pixels = np.full((320, 640, 3), padding, np.uint8)
    pixels[:, :320] = load_ihc_image()[:320, :320] // 2
    pixels[:, 320:512] = 122
    Image.fromarray(pixels).save(tmp_path / "padded.png")
    assert_left_half_is_tissue(compute_tile_mask(tmp_path / "padded.png"))


@pytest.mark.parametrize(
    ("colour", "background_level"), [((200, 120, 180), None), ((200, 170, 130), 255), ((200, 170, 130), 240)]
)
def test_uniform_stain_is_not_tinted_background(tmp_path, colour, background_level):
    pixels = np.full((320, 640, 3), colour, np.uint8)
    pixels[:, 512:] = background_level or colour
    Image.fromarray(pixels).save(tmp_path / "even.png")
    assert compute_tile_mask(tmp_path / "even.png").sum() == (40 if background_level else 50)


@pytest.mark.parametrize("name", ["white", "vignetted", "dim", "yellow"])
def test_sample_photos_are_half_tissue(name):
    assert_left_half_is_tissue(compute_tile_mask(get_data_path(f"bench/made/glass_{name}.jpg"), 150))
