"""Batched rasterisation and patch extraction match per-cell results and scikit-image."""

import numpy as np
import pytest
import shapely
from histozoo.cells.contours import Cells
from histozoo.cells.grid import CellGrid
from histozoo.cells.rasterize import rasterize_rings
from histozoo.slides.slide import Level, Slide, TileDecodeError
from histozoo.utils.geometry import PatchSpec
from skimage.draw import polygon

PIXELS = np.random.default_rng(0).integers(0, 256, (128, 192, 3), np.uint8)
CELLS = Cells.from_geometries(
    shapely.buffer(shapely.points(np.random.default_rng(1).uniform(0, (192, 128), (100, 2))), 5)
)


@pytest.mark.parametrize("step", [1, 0.5, 0.1, 1 / 3, 0.01])
def test_rasterized_pixels_match_scikit_image(step):
    """Rounding vertices to `step` puts pixel centres on edges and corners."""
    rng = np.random.default_rng(0)
    size = (9, 13)
    rings = [np.rint(rng.uniform(-4, 16, (rng.integers(3, 12), 2)) / step) * step for _ in range(400)]
    rings = [np.r_[ring, ring[:1]] for ring in rings]
    actual, expected = np.zeros((2, len(rings), *size), bool)
    vertex_ring_indices = np.arange(400).repeat(list(map(len, rings)))
    ring_indices, pixel_indices = rasterize_rings(np.concatenate(rings), vertex_ring_indices, size)
    actual.reshape(400, -1)[ring_indices, pixel_indices] = True
    for mask, ring in zip(expected, rings, strict=True):
        mask[polygon(ring[:, 1], ring[:, 0], size)] = True
    assert np.array_equal(actual, expected)


def test_batched_patches_centred_and_reflected():
    grid = CellGrid(Slide.from_pixels(PIXELS), PatchSpec(channels=4, height=16, width=24), (16, 24))
    padded_pixels = np.pad(PIXELS, ((8, 8), (12, 12), (0, 0)), "reflect")
    is_inside = ((CELLS.centres > 4) & (CELLS.centres < (188, 124))).all(axis=1)
    centres = np.rint(CELLS.centres[is_inside]).astype(int)
    for patch, (x, y) in zip(grid.extract_cell_patches(CELLS)[is_inside], centres, strict=True):
        assert np.array_equal(patch[..., :3], padded_pixels[y : y + 16, x : x + 24])
    assert not list(grid.iter_cell_patches(Cells.from_geometries([])))


def test_corrupt_tile_affects_only_its_cells():
    def decode_tile(row, column):
        if (row, column) == (0, 1):
            raise TileDecodeError("damaged")
        return PIXELS[64 * row :, 64 * column :][:64, :64]

    spec = PatchSpec(channels=4, height=16, width=16)
    decode_errors = {}
    intact_slide = Slide.from_pixels(PIXELS)
    grid = CellGrid(Slide(intact_slide.path, [Level((128, 192), (64, 64), decode_tile)], None, None), spec, (16, 16))
    patches = grid.extract_cell_patches(CELLS, decode_errors.__setitem__)
    x, y = np.rint(CELLS.centres).T
    is_unreadable = (x > 56) & (x < 136) & (y < 72)
    assert list(decode_errors) == np.flatnonzero(is_unreadable).tolist()
    expected = CellGrid(intact_slide, spec, (16, 16)).extract_cell_patches(CELLS)
    assert np.array_equal(patches[~is_unreadable], expected[~is_unreadable])
    with pytest.raises(TileDecodeError):
        grid.extract_cell_patches(CELLS)
