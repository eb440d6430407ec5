"""Compute a dense model's input for each cell: samples of feature maps, then stain and shape measurements."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from histozoo.cells.blocks import Block, BlockGrid
from histozoo.cells.contours import Cells
from histozoo.cells.maps import MapDetector
from histozoo.cells.staining import OPTICAL_DENSITIES
from histozoo.model.sampling import FeatureMaps, FloatArray, MapSampler
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.slides.slide import Pixels
from histozoo.utils.errors import HistozooError
from histozoo.utils.parallel import ordered_map

# Stains are measured at fixed points of the ellipse with the cell's second moments. Unlike `Cells.stains`, they then
# depend neither on which neighbours were annotated nor on --stain-vectors. Each ring has (radius, point count).
CELL_RINGS = ((0.25, 4), (0.55, 12), (0.8, 16))
SURROUNDING_RINGS = ((1.35, 16), (1.7, 16))
SHARPNESS_LAGS_PX = (1, 3)


class CellSampler:
    """Samples the cells of `slide`, whose typical `diameter` in full-resolution pixels sets the scale of the maps."""

    def __init__(self, slide: CalibratedSlide, sampler: MapSampler, diameter: float) -> None:
        self._sampler = sampler
        self._orientation = slide.calibration.orientation
        settings = sampler.settings
        arguments = diameter / MapDetector.pixels_across, settings.block_size_px, settings.margin_px
        # In fluorescence, the detector's view has only the nuclear channel.
        self._colour_grid = BlockGrid(slide, slide if slide.glow else slide.detection_view, *arguments)
        has_own_view = slide.glow and settings.uses_detector
        self._grid = BlockGrid(slide, slide.detection_view, *arguments) if has_own_view else self._colour_grid

    def sample_cells(
        self, cells: Cells, on_error: Callable[[str], None] | None = None, workers: int | None = 1
    ) -> FloatArray:
        """Return `[cells, features]`. A block's read error is passed to `on_error`, or raised if that is None."""
        features = np.empty((len(cells), self._sampler.settings.feature_count), np.float32)
        indices, block_ids = np.unique(self._grid.compute_block_indices(cells.centres), axis=0, return_inverse=True)

        def fill_rows(block_id: int) -> None:
            row, column = indices[block_id].tolist()
            block = self._grid.read_block((row, column))
            if block.error_message:
                if on_error is None:
                    raise HistozooError(f"{block.error_message} Copy the file again.")
                on_error(block.error_message)
            start = indices[block_id] * self._grid.block_size_px - self._grid.margin_px
            maps = self._sampler.compute_maps(block.pixels, block.origin, start, self._orientation)
            rows = np.flatnonzero(block_ids == block_id)
            features[rows] = self.sample_block(cells.take(rows), block, maps)

        list(ordered_map(fill_rows, range(len(indices)), workers))
        return features

    def sample_block(self, cells: Cells, block: Block, maps: FeatureMaps) -> FloatArray:
        """Return the features of `cells`, from the `maps` that were computed on `block`."""
        centres = self._grid.to_grid(cells.centres)
        if self._grid is not self._colour_grid:
            block = self._colour_grid.read_region(block.origin, block.origin + block.pixels.shape[:2])
        covariances = cells.compute_covariances() / self._grid.scale**2
        measurements = _measure_cells(block.pixels, centres - block.origin[::-1], covariances)
        return np.hstack([self._sampler.sample_maps(maps, centres), measurements], dtype=np.float32)


def _measure_cells(pixels: Pixels, centres: NDArray[np.float64], covariances: NDArray[np.float64]) -> FloatArray:
    """Return the columns of `MEASUREMENT_NAMES` for the ellipses with (x, y) `centres` and `covariances`."""
    variances, axes = np.linalg.eigh(covariances)
    radii = 2 * np.sqrt(variances.clip(0.25))
    transforms = (axes * radii[:, None]) @ axes.transpose(0, 2, 1)
    height, width = pixels.shape[:2]
    flat_pixels = pixels.reshape(-1, 3)

    def locate_points(rings: tuple[tuple[float, int], ...]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        points = np.concatenate([radius * np.exp(2j * np.pi * np.arange(count) / count) for radius, count in rings])
        x, y = (transforms @ np.array([points.real, points.imag]) + centres[..., None]).transpose(1, 0, 2)
        return y.astype(np.intp), x.astype(np.intp)

    def read_points(rows: NDArray[np.intp], columns: NDArray[np.intp]) -> Pixels:
        return flat_pixels.take(rows.clip(0, height - 1) * width + columns.clip(0, width - 1), axis=0)

    rows, columns = locate_points(CELL_RINGS)
    cell_pixels = read_points(rows, columns)
    densities = OPTICAL_DENSITIES.take(cell_pixels.transpose(0, 2, 1))
    ring_densities = OPTICAL_DENSITIES.take(read_points(*locate_points(SURROUNDING_RINGS)).transpose(0, 2, 1))
    green = cell_pixels[..., 1].astype(np.float32)
    sharpness = []
    for lag in SHARPNESS_LAGS_PX:
        steps = (0, lag), (0, -lag), (lag, 0), (-lag, 0)
        differences = np.hstack([read_points(rows + y, columns + x)[..., 1] - green for y, x in steps])
        sharpness += [np.log(np.square(differences).mean(axis=1) + 0.5), np.log(abs(differences) + 0.5).mean(axis=1)]
    log_areas = np.log(np.pi * radii.prod(axis=1))
    eccentricities = np.sqrt(1 - np.square(radii[:, 0] / radii[:, 1]))
    stains = densities.mean(axis=2), ring_densities.mean(axis=2), densities.std(axis=2)
    return np.column_stack([*stains, log_areas, eccentricities, *sharpness]).astype(np.float32)
