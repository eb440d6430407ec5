"""The tiles of one slide: selected on the tissue, split into chunks, and run."""

import time
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from histozoo.model.predictors import Predictor
from histozoo.slides.grid import TileGrid
from histozoo.slides.slide import TileDecodeError
from histozoo.tasks.slide_task import ChunkContext, ChunkPlan, ChunkResult, PatchOutputs, SlideTask, Survey

PIXELS_PER_CHUNK = 1_600_000
MIN_CHUNK_COUNT = 64
MIN_USER_MASK_COVERAGE = 0.5


def split_into_chunks(predictor: Predictor, grid: TileGrid, tile_mask: NDArray[np.bool_]) -> list[NDArray[np.intp]]:
    """Return the grid indices of each chunk: enough to hide its overhead, and few enough to keep every thread busy.

    Chunks do not depend on the number of cores, so neither do the batches, nor the last digits of the results. For a
    GPU, a chunk is one large batch.
    """
    assert predictor.runner
    grid_indices = grid.sort_tile_indices(tile_mask)
    batch_size = predictor.runner.device_batch_size
    max_size = min(PIXELS_PER_CHUNK // (grid.patch.height * grid.patch.width), len(grid_indices) // MIN_CHUNK_COUNT)
    chunk_size = batch_size * max(max_size // batch_size, 1)
    return [grid_indices[start : start + chunk_size] for start in range(0, len(grid_indices), chunk_size)]


def process_tiles(predictor: Predictor, grid: TileGrid, grid_indices: NDArray[np.intp]) -> ChunkResult:
    """Run `predictor` on the tiles at `grid_indices`. A tile that cannot be read gets NaN."""
    assert predictor.runner
    start_time = time.perf_counter()
    model_seconds = 0.0
    error_message = None
    tiles = np.empty(len(grid_indices), _get_tile_dtype(predictor))
    tiles["row"], tiles["column"] = grid_indices.T
    tiles["outputs"] = np.nan
    # Each batch is run as soon as it is cut, while its pixels are still in the core's cache.
    for batch in batched(enumerate(grid_indices.tolist()), predictor.runner.device_batch_size, strict=False):
        patches = {}
        for index, (row, column) in batch:
            try:
                patches[index] = grid.extract_patch(row, column)
            except TileDecodeError as error:
                error_message = str(error)
        if patches:
            batch_start_time = time.perf_counter()
            tiles["outputs"][list(patches)] = predictor.predict(np.array([*patches.values()]))
            model_seconds += time.perf_counter() - batch_start_time
    top = int(grid_indices[:, 0].min())
    bottom = int(grid_indices[:, 0].max())
    read_seconds = time.perf_counter() - start_time - model_seconds
    return ChunkResult(top, bottom, error_message, predictor.provider, read_seconds, model_seconds, tiles.tobytes())


def decode_tiles(content: bytes, predictor: Predictor) -> np.ndarray:
    """Return a record with `row`, `column` and `outputs` for each tile in `content`."""
    return np.frombuffer(content, _get_tile_dtype(predictor))


def _get_tile_dtype(predictor: Predictor) -> np.dtype:
    return np.dtype([("row", "<i4"), ("column", "<i4"), ("outputs", "<f4", (predictor.output_size,))])


class TileSlideTask(SlideTask):
    def set_survey(self, survey: Survey, has_user_mask: bool) -> None:
        super().set_survey(survey, has_user_mask)
        grid = self.grid
        self._tissue_tiles = survey.tissue.select_tiles(grid, MIN_USER_MASK_COVERAGE if has_user_mask else None)
        tissue_coverage = grid.sum_over_tiles(self._tissue_tiles)
        self.classified_mask = (tissue_coverage > 0) & (2 * tissue_coverage >= grid.sum_over_tiles(grid.is_inside))
        """The grid cells that lie at least as much under tissue tiles as under other tiles."""
        self.reported_mask = (
            self.classified_mask & self.roi.compute_grid_mask(grid) if self.roi else self.classified_mask
        )

    def plan_chunks(self, workers: int | None) -> ChunkPlan:
        tile_mask = self._tissue_tiles & (self.grid.sum_over_grid_cells(self.reported_mask) > 0)
        chunks = split_into_chunks(self.context.predictor, self.grid, tile_mask)
        self.grid.prepare_cache()
        return ChunkPlan(chunks, list(map(len, chunks)), "tile", b"|".join(chunk.tobytes() for chunk in chunks))

    @staticmethod
    def process_chunk(context: ChunkContext, chunk: NDArray[np.intp]) -> ChunkResult:
        return process_tiles(context.predictor, context.get_grid(TileGrid), chunk)

    def decode_chunk(self, content: bytes) -> PatchOutputs:
        grid = self.grid
        tiles = decode_tiles(content, self.context.predictor)
        columns = tiles["column"]
        rows = tiles["row"]
        x = grid.x_edges[columns]
        y = grid.y_edges[rows]
        corners = np.c_[x, y].astype(float)
        size = np.array([grid.tile_width, grid.tile_height])
        # A tile at the edge is in the region that holds the centre of its part on the slide.
        region_points = (corners + np.minimum(corners + size, self.slide.size[::-1])) / 2
        return PatchOutputs(corners, corners + size / 2, region_points, tiles["outputs"])
