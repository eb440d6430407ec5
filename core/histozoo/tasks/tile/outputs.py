"""The tables, maps and overview of a slide's classified tiles."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from histozoo.annotations.regions import list_smallest_regions
from histozoo.model.card import is_out_of_distribution
from histozoo.model.loading import Model
from histozoo.results.class_regions import write_regions
from histozoo.results.columns import apply_corrections, format_prediction_header, format_prediction_rows
from histozoo.results.plots.class_map import SKIPPED, UNREAD, ClassMap
from histozoo.results.probability_map import CHUNK_ROWS, ProbabilityMap
from histozoo.results.statistics import RegionStatistics, TileAccumulator
from histozoo.tasks.outputs import ROWS_PER_WRITE, SlideOutputs
from histozoo.tasks.slide_task import ChunkStore
from histozoo.tasks.tile.attribution import ATTRIBUTION_FILE_NAMES, write_tile_attribution
from histozoo.tasks.tile.slide import TileSlideTask, decode_tiles
from histozoo.utils.files import open_csv_writer

FILE_NAMES = ("tiles.csv", "probabilities.ome.zarr", "probabilities.ome.tif", "objects.geojson.gz", "overview.png")


class TileOutputs(SlideOutputs[TileSlideTask]):
    """The outputs describe the grid cells. Each gets the mean of the tiles on it."""

    @property
    def _model(self) -> Model:
        assert self.predictor.model
        return self.predictor.model

    @property
    def file_names(self) -> tuple[str, ...]:
        return FILE_NAMES + ATTRIBUTION_FILE_NAMES if self._model.card.aggregator_graph else FILE_NAMES

    @property
    def tile_stride(self) -> tuple[int, int]:
        return self.grid.stride_y, self.grid.stride_x

    def is_empty(self, statistics: RegionStatistics) -> bool:
        return not statistics.tiles

    def write(
        self, directory: Path, chunks: ChunkStore, run_id: str
    ) -> tuple[RegionStatistics, dict[str, RegionStatistics]]:
        grid = self.grid
        classes = self.class_colours
        mpp = self.slide.mpp
        class_map = ClassMap(grid, classes, np.full(grid.shape, SKIPPED, np.int32), np.zeros(grid.shape, bool))
        probability_map = ProbabilityMap(directory / "probabilities.ome.zarr", grid, classes, mpp)
        slide_accumulator, regions = self._write_table(directory / "tiles.csv", chunks, class_map, probability_map)
        statistics = slide_accumulator.compute_statistics(None if self.roi else self.slide_task.survey.tissue.area)
        if self._model.card.aggregator_graph:
            write_tile_attribution(
                directory, self, class_map, statistics, slide_accumulator.pool.compute_tile_weights()
            )
        write_regions(directory / "objects.geojson.gz", class_map, run_id)
        probability_map.flush()
        probability_map.copy_to_tiff(directory / "probabilities.ome.tif", run_id)
        panels = class_map.render_panels(self.slide_task.survey.thumbnail, self.slide_task.survey.tissue)
        self.write_overview(directory, statistics, panels, class_map.build_legend(statistics))
        return statistics, regions

    def _write_table(
        self, path: Path, chunks: ChunkStore, class_map: ClassMap, probability_map: ProbabilityMap
    ) -> tuple[TileAccumulator, dict[str, RegionStatistics]]:
        """Write `tiles.csv` and fill the two maps, in one pass over `chunks`."""
        grid = self.grid
        names = self.predictor.class_names
        threshold = self.predictor.ood_threshold
        create_accumulator = partial(TileAccumulator, self._model, self.slide.mpp, grid.tile_height * grid.tile_width)
        slide_accumulator = create_accumulator()
        region_accumulators = {name: create_accumulator() for name in (self.roi.regions if self.roi else ())}
        header = ["x", "y", "width", "height", *format_prediction_header(names, threshold)]
        if self.roi:
            header.append("region")
        if self.corrections is not None:
            header.append("correction")
        tissue_areas = self.slide_task.survey.tissue.measure_grid_cells(grid, self.slide_task.classified_mask)
        with open_csv_writer(path, header) as append:
            for rows, columns, probabilities, ood_scores, model_evidence in self._iter_grid_cells(
                self.slide_task.reported_mask, chunks
            ):
                is_unread = np.isnan(probabilities[:, 0])
                is_changed = self._apply_corrections(grid.compute_centres(rows, columns), probabilities)
                evidence = model_evidence if self._model.card.evidence_size else probabilities
                class_map.labels[rows, columns] = np.where(is_unread, UNREAD, probabilities.argmax(axis=1))
                class_map.is_ood[rows, columns] = is_out_of_distribution(ood_scores, threshold)
                probability_map.add(rows, columns, probabilities)
                values = (
                    tissue_areas[rows, columns],
                    grid.cell_areas[rows, columns],
                    probabilities,
                    ood_scores,
                    evidence,
                )
                slide_accumulator.add(*values)
                table_rows = format_prediction_rows(names, probabilities, ood_scores, threshold)
                members = self.roi.find_members(grid.compute_centres(rows, columns)) if self.roi else {}
                if self.roi:
                    for name, indices in members.items():
                        region_accumulators[name].add(*(column[indices] for column in values))
                    table_rows = [
                        [*row, name]
                        for row, name in zip(table_rows, list_smallest_regions(members, len(rows)), strict=True)
                    ]
                if is_changed is not None:
                    slide_accumulator.corrections.update(tiles_reclassified=int(is_changed.sum()))
                    for name, indices in members.items():
                        region_accumulators[name].corrections.update(tiles_reclassified=int(is_changed[indices].sum()))
                    changes = np.where(is_changed, "reclassified", "").tolist()
                    table_rows = [[*row, change] for row, change in zip(table_rows, changes, strict=True)]
                lines = zip(grid.x_edges[columns].tolist(), grid.y_edges[rows].tolist(), table_rows, strict=True)
                append([x, y, grid.stride_x, grid.stride_y, *row] for x, y, row in lines)
        return slide_accumulator, {
            name: region_accumulators[name].compute_statistics() for name in sorted(region_accumulators)
        }

    def _apply_corrections(self, centres: np.ndarray, probabilities: np.ndarray) -> NDArray[np.bool_] | None:
        """Correct `probabilities` in place. Return a mask of the changed rows, or None without corrections."""
        if self.corrections is None:
            return None
        from histozoo.datasets.corrections import match_tile_corrections

        return apply_corrections(
            probabilities, match_tile_corrections(self.corrections, self.predictor.class_names, centres)
        )

    def _iter_grid_cells(
        self, reported_mask: NDArray[np.bool_], chunks: ChunkStore
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield rows, columns, probabilities, OOD scores and evidence, in reading order and a band at a time."""
        grid = self.grid
        for top in range(0, grid.shape[0], CHUNK_ROWS):
            first_row = max(top - grid.extra_row_count, 0)
            bottom = min(top + CHUNK_ROWS, grid.shape[0])
            tiles = decode_tiles(b"".join(chunks.read_contents(first_row, bottom)), self.predictor)
            tiles = tiles[(tiles["row"] >= first_row) & (tiles["row"] < bottom) & ~np.isnan(tiles["outputs"][:, 0])]
            scores = np.c_[tiles["outputs"], np.ones(len(tiles))]
            values = np.zeros((bottom - first_row, grid.shape[1], scores.shape[1]), np.float32)
            values[tiles["row"] - first_row, tiles["column"]] = scores
            rows, columns = np.nonzero(reported_mask[top:bottom])
            sums = grid.sum_over_tiles(values)[rows + top - first_row, columns]
            with np.errstate(invalid="ignore"):  # no tile on the grid cell could be read
                means = sums[:, :-1] / sums[:, -1:]
            for start in range(0, len(rows), ROWS_PER_WRITE):
                batch = slice(start, start + ROWS_PER_WRITE)
                yield rows[batch] + top, columns[batch], *self.predictor.split_outputs(means[batch])
