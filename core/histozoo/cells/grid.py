"""The grid on which cells are detected, and the extraction of a patch around each cell."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from histozoo.cells.contours import SUBPIXELS_PER_PIXEL, Cells
from histozoo.cells.rasterize import rasterize_rings
from histozoo.slides.grid import TileGrid
from histozoo.slides.slide import Pixels, TileDecodeError

CELLS_PER_BATCH = 128
MAX_READ_AREA_RATIO = 4  # one shared read may cover this many times the total area of its patches


class CellGrid(TileGrid):
    """A tile grid that extends to the slide's border, so that no cell is missed."""

    min_inside_fraction = 0
    measures_stain = True
    overview_px_per_tile = 900  # contours are checked visually, so even the smallest field of view is shown large

    def extract_cell_patches(
        self, cells: Cells, on_decode_error: Callable[[int, TileDecodeError], None] | None = None
    ) -> Pixels:
        """Return a uint8 `[cells, H, W, 4]` patch for each cell. Channel 3 is 255 at pixel centres inside the contour.

        `on_decode_error` is called with the index of each unreadable cell and the error. If None, errors are raised.
        """
        field_size = self._window_size * self._downsample
        patch_origins = np.rint((cells.centres[:, ::-1] - field_size / 2) / self._downsample).astype(np.intp)
        patch_origins = np.minimum(patch_origins, np.subtract(self.level.size, 1))
        patches = np.zeros((len(cells), *self.patch.size, 4), np.uint8)
        is_filled = self._fill_from_shared_read(patch_origins, patches)
        for index in np.flatnonzero(~is_filled).tolist():
            try:
                patches[index, ..., :3] = self._extract_patch_at(*patch_origins[index].tolist())
            except TileDecodeError as error:
                if on_decode_error is None:
                    raise
                on_decode_error(index, error)
        vertex_origins = (patch_origins * self._downsample)[cells.vertex_cell_indices, ::-1]
        pixel_size = (field_size / self.patch.size)[::-1]
        vertices = (cells.corners / SUBPIXELS_PER_PIXEL - vertex_origins) / pixel_size - 0.5
        cell_indices, pixel_indices = rasterize_rings(vertices, cells.vertex_cell_indices, self.patch.size)
        patches.reshape(len(cells), self.patch.height * self.patch.width, 4)[cell_indices, pixel_indices, 3] = 255
        if self.patch.surroundings == "white":
            patches[patches[..., 3] == 0, :3] = 255
        return patches

    def iter_cell_patches(self, cells: Cells) -> Iterator[Pixels]:
        """Yield the patches of `extract_cell_patches` one at a time, in bounded memory."""
        for indices in np.split(np.arange(len(cells)), range(CELLS_PER_BATCH, len(cells), CELLS_PER_BATCH)):
            yield from self.extract_cell_patches(cells.take(indices))

    def _fill_from_shared_read(self, origins: NDArray[np.intp], patches: Pixels) -> NDArray[np.bool_]:
        """Fill the `patches` that are unresampled crops of one small region, and return a mask of those filled."""
        is_inside = ((origins >= 0) & (origins + self._window_size <= self.level.size)).all(axis=1)
        if self.is_resampled or not is_inside.any():
            return np.zeros_like(is_inside)
        region_origin = origins[is_inside].min(axis=0)
        region_size = np.ptp(origins[is_inside], axis=0) + self._window_size
        if region_size.prod() > MAX_READ_AREA_RATIO * is_inside.sum() * self._window_size.prod():
            return np.zeros_like(is_inside)
        decode_errors = list[TileDecodeError]()
        region = np.zeros((*region_size, 4), np.uint8)
        top, left = region_origin.tolist()
        height, width = region_size.tolist()
        pixels = self.level.read(top, left, height, width, decode_errors.append)
        for channel in range(3):
            region[..., channel] = pixels[..., channel]
        # Copying each pixel as one uint32 is several times faster than copying four bytes.
        windows = sliding_window_view(region.view(np.uint32)[..., 0], self.patch.size)
        patches.view(np.uint32)[is_inside, ..., 0] = windows[*(origins[is_inside] - region_origin).T]
        return np.zeros_like(is_inside) if decode_errors else is_inside

    @staticmethod
    def _compute_edges(length: int, tile: int, step: int) -> NDArray[np.int64]:
        return np.r_[0:length:step, length]
