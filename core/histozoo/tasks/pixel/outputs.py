"""The label image, regions and overview of a slide's classified pixels."""

from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from histozoo.annotations.tracing import trace_labels
from histozoo.results.class_regions import write_class_annotations
from histozoo.results.label_image import LABEL_IMAGE_NAME, LabelImage, decode_labels, get_label_dtype
from histozoo.results.plots.class_map import SKIPPED, UNREAD, ClassMap
from histozoo.results.predictions import Findings
from histozoo.results.statistics import PixelAccumulator, RegionStatistics
from histozoo.slides.calibration.image import ASSUMED_MPP
from histozoo.tasks.outputs import SlideOutputs
from histozoo.tasks.pixel.grid import WindowGrid
from histozoo.tasks.pixel.regions import RegionGrid, smooth_class_map
from histozoo.tasks.pixel.report import sample_predictions
from histozoo.tasks.pixel.slide import SLIDE_INDEX, PixelSlideTask, WindowResult
from histozoo.tasks.slide_task import ChunkStore
from histozoo.utils.parallel import ordered_map


class PixelOutputs(SlideOutputs[PixelSlideTask]):
    """The areas are those of the label image. Only the regions are smoothed."""

    grid: WindowGrid

    @property
    def file_names(self) -> tuple[str, ...]:
        return LABEL_IMAGE_NAME, "objects.geojson.gz", "overview.png"

    def is_empty(self, statistics: RegionStatistics) -> bool:
        return not statistics.tiles

    def format_title(self, statistics: RegionStatistics) -> str:
        if statistics.stain_text:
            return f"{self.slide.path.name}: {statistics.stain_text}"
        return super().format_title(statistics)

    def decode_predictions(self, content: bytes) -> Findings:
        window = WindowResult.from_bytes(content, len(self.class_colours))
        rows, columns = self.grid.get_map_slices(window.row, window.column)
        labels = np.maximum(self._decode_class_indices(window), SKIPPED) + 1
        origin = rows.start, columns.start
        return sample_predictions(labels, origin, self.grid.map_downsample, self.slide.size, self.class_colours)

    def write(
        self, directory: Path, chunks: ChunkStore, run_id: str
    ) -> tuple[RegionStatistics, dict[str, RegionStatistics]]:
        assert self.predictor.model
        grid = self.grid
        classes = self.class_colours
        mpp = self.slide.mpp
        label_image = LabelImage(
            directory / LABEL_IMAGE_NAME, grid.map_shape, grid.map_downsample, grid.block_size, self._label_dtype
        )
        label_image.write_metadata(classes, mpp)
        region_grid = RegionGrid(grid)
        class_indices = np.full(region_grid.shape, SKIPPED, self._index_dtype)
        region_names = list(self.roi.regions) if self.roi else []
        create_accumulator = partial(PixelAccumulator, self.predictor.model, mpp)
        accumulators = {index: create_accumulator() for index in (SLIDE_INDEX, *range(len(region_names)))}

        def store_window(content: bytes) -> WindowResult:
            window = WindowResult.from_bytes(content, len(classes))
            if window.labels:
                label_image.write_chunk(0, window.row, window.column, window.labels)
            region_grid.paste_block(class_indices, self._decode_class_indices(window), window.row, window.column)
            return window

        with closing(ordered_map(store_window, chunks.read_contents(0, grid.shape[0]))) as windows:
            for window in windows:
                for index, sums in zip(window.region_indices, window.sums, strict=True):
                    accumulators[index].add_window(sums)
        label_image.write_pyramid()

        statistics = accumulators[SLIDE_INDEX].compute_statistics()
        class_map = ClassMap(region_grid, classes, class_indices, np.zeros((1, 1), bool))
        survey = self.slide_task.survey
        panels = class_map.render_panels(survey.thumbnail, survey.tissue)
        self.write_overview(directory, statistics, panels, class_map.build_legend(statistics))
        min_area_px = self.slide_task.min_region_area_um2 / (mpp or ASSUMED_MPP) ** 2
        smoothed_indices = smooth_class_map(class_map, min_area_px / region_grid.pixel_area)
        regions = trace_labels(smoothed_indices, region_grid.y_edges, region_grid.x_edges, should_smooth=True)
        areas_px = [getattr(class_area, "area_px", 0) for class_area in statistics.classes.values()]
        area_name = "Classified area \u00b5m^2" if mpp else "Classified area px^2"
        measurements = {index: {area_name: round(areas_px[index] * (mpp or 1) ** 2, 1)} for index in regions}
        write_class_annotations(directory / "objects.geojson.gz", regions, classes, measurements, run_id)
        region_statistics = {name: accumulators[index].compute_statistics() for index, name in enumerate(region_names)}
        return statistics, dict(sorted(region_statistics.items()))

    @property
    def _label_dtype(self) -> np.dtype:
        return get_label_dtype(len(self.class_colours))

    @property
    def _index_dtype(self) -> np.dtype:
        return np.min_scalar_type(-len(self.class_colours) - 1)

    def _decode_class_indices(self, window: WindowResult) -> np.ndarray:
        """Return the class index of each of the window's map pixels, or SKIPPED, or UNREAD."""
        rows, columns = self.grid.get_map_slices(window.row, window.column)
        shape = rows.stop - rows.start, columns.stop - columns.start
        if not window.labels:
            return np.full(shape, UNREAD, self._index_dtype)
        labels = decode_labels(window.labels, self.grid.block_size, self._label_dtype)
        return labels[: shape[0], : shape[1]].astype(self._index_dtype) - 1
