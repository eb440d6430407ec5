"""The cells of one slide: detected or read from a file, split into chunks, and run."""

import io
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from histozoo.cells.compartments import Expansion, measure_compartments
from histozoo.cells.contours import Cells
from histozoo.cells.cropping import get_effective_mpp
from histozoo.cells.external import ExternalDetections, read_external_detections
from histozoo.cells.grid import CELLS_PER_BATCH, CellGrid
from histozoo.cells.sampling import CellSampler
from histozoo.cells.search import CellSearch
from histozoo.cells.staining import measure_contour_stains
from histozoo.contract.components import CellDetector, convert_diameter_to_px
from histozoo.model.card import Card
from histozoo.options.shared import DEFAULT_HOTSPOT_CELLS, StainGradingOptions
from histozoo.results.scoring import CellScorer
from histozoo.slides.calibration_record import CalibrationRecord
from histozoo.slides.slide import TileDecodeError
from histozoo.tables.sidecars import compute_file_digest
from histozoo.tasks.slide_task import ChunkContext, ChunkPlan, ChunkResult, ChunkStore, PatchOutputs, SlideTask, Survey
from histozoo.utils.parallel import count_workers_per_task, ordered_map
from histozoo.utils.provenance import compute_plugin_digest

EXTERNAL_BLOCK_SIZE_PX = 2048


class CellSource(Protocol):
    """External contours need no detector, and its plugin may be missing, so both members are read on demand."""

    @property
    def card(self) -> Card: ...

    @property
    def detector(self) -> CellDetector: ...


class CellChunk(NamedTuple):
    """A block to search with a detector, or the user's cells in it."""

    grid_index: tuple[int, int]
    source: CellDetector | Cells
    mpp: float | None
    diameter: float
    workers: int
    expansion: Expansion


class CellSlideTask(SlideTask):
    def __init__(
        self,
        context: ChunkContext,
        roi: Path | None,
        detections: Path | None,
        task: CellSource,
        options: StainGradingOptions,
    ) -> None:
        super().__init__(context, roi, CellGrid)
        self.task = task
        self.scorer = CellScorer(self.slide, options)
        self._external_cells: ExternalDetections | None = None
        self._ignores_tissue_mask = False
        self.settings |= self.scorer.settings
        self.hotspot_cells = int(options.hotspot_cells)
        if self.hotspot_cells != DEFAULT_HOTSPOT_CELLS:
            self.settings["hotspot_cells"] = self.hotspot_cells
        if detections:
            self._external_cells = read_external_detections(detections, self.slide, self.diameter)
            self.searched_area = self._external_cells.find_searched_region(self.slide.size)
            self.settings["detections"] = compute_file_digest(detections)
            return
        if code_digest := compute_plugin_digest(task.detector):
            self.settings["detector_code"] = code_digest
        if task.detector.diameter != "auto":
            CellSearch(self.slide, task.detector, self.mpp)  # raises if the diameter is invalid for the slide

    def set_survey(self, survey: Survey, has_user_mask: bool) -> None:
        super().set_survey(survey, has_user_mask)
        self._ignores_tissue_mask = "detections" in self.settings and not has_user_mask

    @property
    def mpp(self) -> float | None:
        """The pixel size at which the detector takes the slide."""
        return get_effective_mpp(self.slide, self.context.predictor.patch, self.context.native)

    @cached_property
    def search(self) -> CellSearch:
        return CellSearch(self.slide, self.task.detector, self.mpp)

    @property
    def diameter(self) -> float:
        """The typical cell diameter in full-resolution pixels."""
        return convert_diameter_to_px(
            str(self.task.card.contour_detector_settings["diameter"]), self.slide.path, self.mpp
        )

    @property
    def diameter_source(self) -> str:
        return "model"

    @property
    def calibration(self) -> CalibrationRecord:
        return self.survey.calibration.replace_diameter(self.diameter, self.slide.mpp, self.diameter_source)

    @property
    def allows_processes(self) -> bool:
        """A plugin's detector may load any amount of weights, or use a GPU."""
        return super().allows_processes and "detector_code" not in self.settings

    def plan_chunks(self, workers: int | None) -> ChunkPlan:
        # From here on only the chunks refer to the external cells, which saves memory.
        external = self._external_cells
        self._external_cells = None
        sources: Mapping[tuple[int, int], CellDetector | Cells]
        if external:
            cells = external.to_cells(self.search, workers) if len(external.points) else external.segmented_cells
            sources = self._group_by_block(cells)
            block_size = float(EXTERNAL_BLOCK_SIZE_PX)
        else:
            grid_indices = self.search.grid.find_tissue_blocks(self.survey.tissue)
            if self.roi:
                grid_indices = sorted(
                    set(grid_indices).intersection(self.search.grid.find_blocks_in_region(self.roi.union))
                )
            sources = dict.fromkeys(grid_indices, self.search.detector)
            block_size = self.search.grid.block_size
        # A photo is a single chunk, whose cells the threads then share.
        settings = self.mpp, self.diameter, count_workers_per_task(len(sources), workers), self.scorer.expansion
        chunks = [CellChunk(grid_index, source, *settings) for grid_index, source in sources.items()]
        return ChunkPlan(chunks, [1] * len(chunks), "block", repr([block_size, *sources]).encode())

    @staticmethod
    def process_chunk(context: ChunkContext, chunk: CellChunk) -> ChunkResult:
        start_time = time.perf_counter()
        predictor = context.predictor
        grid = context.get_grid(CellGrid)
        error_messages = list[str]()
        detection = None
        if isinstance(chunk.source, Cells):
            cells = chunk.source.take(chunk.source.get_raster_order())
            cells = replace(cells, stains=measure_contour_stains(context.slide, cells, chunk.diameter))
        else:
            search = CellSearch(context.slide, chunk.source, chunk.mpp, target=predictor.target)
            detection = search.detect_in_block(chunk.grid_index)
            cells = detection.cells
            if detection.block.error_message:
                error_messages.append(detection.block.error_message)
        neighbours = detection.neighbours if detection else None
        cells = measure_compartments(
            context.slide,
            cells,
            chunk.diameter,
            chunk.expansion,
            neighbours,
            lambda error: error_messages.append(str(error)),
        )
        read_seconds = time.perf_counter() - start_time
        outputs = np.full((len(cells), predictor.output_size), np.nan, np.float32)

        def predict_batch(start: int) -> None:
            indices = np.arange(start, min(start + CELLS_PER_BATCH, len(cells)))
            decode_errors = dict[int, TileDecodeError]()
            patches = grid.extract_cell_patches(cells.take(indices), decode_errors.__setitem__)
            if decode_errors:
                error_messages.extend(map(str, decode_errors.values()))
                indices = np.delete(indices, list(decode_errors))
                patches = np.delete(patches, list(decode_errors), axis=0)
            if len(indices):
                outputs[indices] = predictor.predict(patches)

        if predictor.constant_output is not None:
            outputs[:] = predictor.constant_output
        elif not predictor.sampler:
            list(ordered_map(predict_batch, range(0, len(cells), CELLS_PER_BATCH), chunk.workers))
        elif len(cells):
            sampler = CellSampler(context.slide, predictor.sampler, chunk.diameter)
            if detection and detection.feature_maps and predictor.sampler.settings.uses_detector:
                features = sampler.sample_block(cells, detection.block, detection.feature_maps)
            else:
                features = sampler.sample_cells(cells, error_messages.append, chunk.workers)
            outputs[:] = predictor.predict(features)
        content = io.BytesIO()
        np.savez(content, outputs=outputs, **{field.name: getattr(cells, field.name) for field in fields(Cells)})
        model_seconds = time.perf_counter() - start_time - read_seconds
        row = chunk.grid_index[0]
        error_message = min(error_messages, default=None)
        return ChunkResult(row, row, error_message, predictor.provider, read_seconds, model_seconds, content.getvalue())

    def decode_chunk(self, content: bytes) -> PatchOutputs:
        cells, outputs = _decode_cells([content])
        is_counted = self._is_counted(cells)
        centres = cells.centres[is_counted]
        return PatchOutputs(centres, centres, centres, outputs[is_counted])

    def iter_cells(self, chunks: ChunkStore, batch_size: int) -> Iterator[tuple[Cells, NDArray[np.float32]]]:
        """Yield the counted cells in reading order, at most `batch_size` at a time, with the predictor's outputs."""
        for row in chunks.list_top_rows():
            cells, outputs = _decode_cells(chunks.read_contents(row, row + 1))
            order = cells.get_sorted_indices(self._is_counted(cells))
            for start in range(0, len(order), batch_size):
                indices = order[start : start + batch_size]
                yield cells.take(indices), outputs[indices]

    def _group_by_block(self, cells: Cells) -> dict[tuple[int, int], Cells]:
        indices = np.flatnonzero(self._is_counted(cells))
        blocks = cells.centres[indices, ::-1].clip(0) // EXTERNAL_BLOCK_SIZE_PX
        grid_indices, block_ids = np.unique(blocks, axis=0, return_inverse=True)
        groups = np.split(indices[np.argsort(block_ids, kind="stable")], np.cumsum(np.bincount(block_ids))[:-1])
        return {
            (int(row), int(column)): cells.take(group)
            for (row, column), group in zip(grid_indices, groups, strict=False)
        }

    def _is_counted(self, cells: Cells) -> NDArray[np.bool_]:
        is_counted = self.survey.tissue.contains_points(cells.centres) | self._ignores_tissue_mask
        return is_counted & self.roi.contains(cells.centres) if self.roi else is_counted


def _decode_cells(contents: Iterable[bytes]) -> tuple[Cells, NDArray[np.float32]]:
    """Return the cells in the `contents` of chunks, and the predictor's outputs, which are NaN for an unread cell."""
    chunks = [dict(np.load(io.BytesIO(content))) for content in contents]
    cells = Cells.concatenate([Cells(*(chunk[field.name] for field in fields(Cells))) for chunk in chunks])
    return cells, np.concatenate([chunk["outputs"] for chunk in chunks])
