"""The files that show each tile's weight in the class that an aggregator gave a slide."""

from pathlib import Path

import numpy as np

from histozoo.results.plots.class_map import ClassMap, draw_tissue_contour
from histozoo.results.plots.overview import LegendEntry, write_overview
from histozoo.results.plots.tile_attribution import build_weight_legend, render_weight_map, write_top_tiles
from histozoo.results.statistics import RegionStatistics
from histozoo.slides.slide import Pixels, TileDecodeError
from histozoo.tasks.outputs import ROWS_PER_WRITE, SlideOutputs
from histozoo.tasks.tile.slide import TileSlideTask
from histozoo.utils.files import open_csv_writer

TABLE_FILE_NAME = "deciding-tiles.csv"
MAP_FILE_NAME = "deciding-tiles.png"
GALLERY_FILE_NAME = "top-tiles.png"
ATTRIBUTION_FILE_NAMES = (TABLE_FILE_NAME, MAP_FILE_NAME, GALLERY_FILE_NAME)


def write_tile_attribution(
    directory: Path,
    outputs: SlideOutputs[TileSlideTask],
    class_map: ClassMap,
    statistics: RegionStatistics,
    weights: np.ndarray,
) -> None:
    """Write the attribution files. `weights` has a row for each classified grid cell, in reading order."""
    grid = outputs.grid
    names = outputs.predictor.class_names
    grid_indices = np.argwhere(class_map.labels >= 0)
    corners = np.c_[grid.x_edges[grid_indices[:, 1]], grid.y_edges[grid_indices[:, 0]]]
    with open_csv_writer(
        directory / TABLE_FILE_NAME, ["x", "y", "width", "height", *(f"weight_{name}" for name in names)]
    ) as append:
        for start in range(0, len(grid_indices), ROWS_PER_WRITE):
            rows = slice(start, start + ROWS_PER_WRITE)
            lines = zip(corners[rows].tolist(), weights[rows].round(7).tolist(), strict=True)
            append([*corner, grid.stride_x, grid.stride_y, *values] for corner, values in lines)

    def read_tile(index: int) -> tuple[Pixels, int, int]:
        try:
            pixels = grid.extract_patch(*grid_indices[index].tolist())
        except TileDecodeError:  # with overlap, a grid cell has a class if any tile on it could be read
            pixels = np.zeros((*grid.patch.size, 3), np.uint8)
        x, y = corners[index].tolist()
        return pixels, x, y

    probabilities = {name: getattr(class_area, "prob", 0.0) for name, class_area in statistics.classes.items()}
    title = outputs.format_title(statistics)
    pooled_class = statistics.pooled_class or names[0]
    thumbnail = outputs.slide_task.survey.thumbnail
    panels = {
        "Slide and tissue outline": draw_tissue_contour(thumbnail, outputs.slide_task.survey.tissue),
        f"Tile weights for {pooled_class}": render_weight_map(
            thumbnail, grid, grid_indices, weights[:, names.index(pooled_class)]
        ),
    }
    legend: list[LegendEntry] = (
        build_weight_legend(probabilities) if len(grid_indices) else [(None, "No tissue found", "")]
    )
    write_overview(directory / MAP_FILE_NAME, title, statistics.ood_warning, panels, legend, outputs.slide, outputs.roi)
    write_top_tiles(directory / GALLERY_FILE_NAME, title, probabilities, weights, read_tile)
