"""The windows of one slide. Each is a chunk, which is masked and summed where it is classified."""

import struct
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.regions import rasterize_region
from histozoo.results.label_image import Labels, encode_labels, get_label_dtype
from histozoo.slides.calibration.morphology import erode_mask
from histozoo.slides.calibration_record import CalibrationRecord
from histozoo.slides.slide import TileDecodeError
from histozoo.tasks.pixel.grid import WindowGrid
from histozoo.tasks.pixel.measurement import MIN_BACKGROUND_LEVEL, MeasurementGrid
from histozoo.tasks.slide_task import ChunkContext, ChunkPlan, ChunkResult, PatchOutputs, SlideTask, Survey

SLIDE_INDEX = -1  # the region index of the sums over the whole slide, or over all its regions
HEADER = struct.Struct("<4i")


class WindowChunk(NamedTuple):
    row: int
    column: int
    coverage: NDArray[np.uint8]
    """The part of the tissue mask under the window."""
    rim: NDArray[np.bool_] | None
    """The pixels of `coverage` that may be partly background, if that is to be removed from them."""
    mask_origin: tuple[int, int]
    """The first row and column of `coverage` in the tissue mask."""
    mask_downsample: tuple[float, float]
    regions: dict[int, BaseGeometry] | None
    """The regions of interest in the window, clipped to it, by their index. None without --roi."""


class WindowResult(NamedTuple):
    row: int
    column: int
    region_indices: list[int]
    sums: NDArray[np.float64]
    """`[regions, sums, classes]`, over the tissue, in full-resolution pixels. The sums are the area of the class, the
    integral of its probability, and the integral of each further output of the model over the class's pixels."""
    labels: bytes
    """A chunk of the label image. Empty if the window could not be read."""

    def to_bytes(self) -> bytes:
        header = HEADER.pack(self.row, self.column, *self.sums.shape[:2])
        return header + np.array(self.region_indices, "<i4").tobytes() + self.sums.astype("<f8").tobytes() + self.labels

    @classmethod
    def from_bytes(cls, content: bytes, class_count: int) -> Self:
        row, column, region_count, sum_count = HEADER.unpack_from(content)
        indices = np.frombuffer(content, "<i4", region_count, HEADER.size)
        sums = np.frombuffer(content, "<f8", region_count * sum_count * class_count, HEADER.size + indices.nbytes)
        labels = content[HEADER.size + indices.nbytes + sums.nbytes :]
        return cls(row, column, indices.tolist(), sums.reshape(region_count, sum_count, class_count), labels)


class PixelSlideTask(SlideTask):
    grid: WindowGrid

    def __init__(self, context: ChunkContext, roi: Path | None, min_region_area_um2: float) -> None:
        super().__init__(context, roi, get_grid_type(context))
        self.min_region_area_um2 = min_region_area_um2
        self.settings["min_region_area_um2"] = float(min_region_area_um2)
        card = context.predictor.training_card
        self._stain = card.measured_stain if card else None
        if self._stain:
            self.settings["stain"] = self._stain.model_dump(mode="json", exclude_none=True)

    def set_survey(self, survey: Survey, has_user_mask: bool) -> None:
        super().set_survey(survey, has_user_mask)
        self._rim_mask = None
        if self._stain and self._stain.kind != "fluorescence" and not has_user_mask:
            self._rim_mask = ~erode_mask(survey.tissue.coverage > 0, 1)

    @property
    def calibration(self) -> CalibrationRecord:
        record = self.survey.calibration
        stain = self._stain
        if stain is None:
            return record
        unused_fields = ["nuclear_channel", "intensity_range", *([] if stain.name == "dab" else ["stain"])]
        values: dict[str, object] = {f"{name}{suffix}": None for name in unused_fields for suffix in ("", "_source")}
        values |= {"stain_vectors": stain.vectors, "stain_vectors_source": stain.vectors and stain.vectors_source}
        return record.model_copy(update=values)

    def plan_chunks(self, workers: int | None) -> ChunkPlan:
        chunks = list(self._iter_chunks())
        self.grid.prepare_cache()
        key = np.array([(chunk.row, chunk.column) for chunk in chunks]).tobytes()
        return ChunkPlan(chunks, [1] * len(chunks), "tile", key)

    @staticmethod
    def process_chunk(context: ChunkContext, chunk: WindowChunk) -> ChunkResult:
        predictor = context.predictor
        grid = context.get_grid(get_grid_type(context))
        row, column = chunk.row, chunk.column
        start_time = time.perf_counter()
        weights, region_masks = _compute_weights(grid, chunk)
        region_indices = [SLIDE_INDEX, *region_masks]
        try:
            window = grid.extract_patch(row, column)
        except TileDecodeError as error:
            content = WindowResult(row, column, region_indices, np.empty((len(region_indices), 0, 0)), b"").to_bytes()
            return ChunkResult(row, row, str(error), predictor.provider, time.perf_counter() - start_time, 0, content)
        read_seconds = time.perf_counter() - start_time
        if chunk.rim is not None and chunk.rim.any():
            is_blank = grid.crop_output(window.transpose(2, 0, 1), row, column).min(axis=0) > MIN_BACKGROUND_LEVEL
            weights *= ~(is_blank & _sample_mask(chunk.rim, grid, chunk))
        probabilities, *values = (
            grid.crop_output(maps[0], row, column) for maps in predictor.predict_maps(window[None])
        )
        labels = find_labels(probabilities) * (weights > 0)
        region_weights = [weights, *(weights * mask for mask in region_masks.values())]
        sums = np.array([_sum_by_class(labels, probabilities, values, part) for part in region_weights])
        sums *= grid.map_downsample[0] * grid.map_downsample[1]
        content = WindowResult(row, column, region_indices, sums, encode_labels(labels, grid.block_size)).to_bytes()
        model_seconds = time.perf_counter() - start_time - read_seconds
        return ChunkResult(row, row, None, predictor.provider, read_seconds, model_seconds, content)

    def decode_chunk(self, content: bytes) -> PatchOutputs:
        raise TypeError("A window has a map instead of a row of outputs. Use WindowResult.from_bytes.")

    def _iter_chunks(self) -> Iterator[WindowChunk]:
        """Yield the windows that have tissue and, with --roi, a part of a region."""
        grid = self.grid
        tissue = self.survey.tissue
        y_edges, x_edges = grid.map_edges
        shapes = np.array(list(self.roi.regions.values()) if self.roi else [], object)

        @cache
        def clip_to_band(top: int, bottom: int) -> tuple[NDArray[np.intp], np.ndarray]:
            clipped_shapes = shapely.clip_by_rect(shapes, 0, y_edges[top], x_edges[-1], y_edges[bottom])
            indices = np.flatnonzero(shapely.area(clipped_shapes))
            return indices, clipped_shapes[indices]

        for row, column in grid.sort_tile_indices(grid.is_inside).tolist():
            rows, columns = grid.get_map_slices(row, column)
            bounds = x_edges[columns.start], y_edges[rows.start], x_edges[columns.stop], y_edges[rows.stop]
            if bounds[0] >= bounds[2] or bounds[1] >= bounds[3]:
                continue
            (top, bottom), (left, right) = tissue.find_pixels(np.reshape(bounds, (2, 2)))
            box = slice(top, bottom + 1), slice(left, right + 1)
            coverage = tissue.coverage[box]
            if not coverage.any():
                continue
            regions = None
            if self.roi:
                indices, band_shapes = clip_to_band(rows.start, rows.stop)
                pairs = zip(indices.tolist(), shapely.clip_by_rect(band_shapes, *bounds), strict=True)
                regions = {index: shape for index, shape in pairs if shape.area}
            if regions != {}:
                rim = None if self._rim_mask is None else self._rim_mask[box]
                yield WindowChunk(row, column, coverage, rim, (int(top), int(left)), tissue.downsample, regions)


def get_grid_type(context: ChunkContext) -> type[WindowGrid]:
    return MeasurementGrid if context.predictor.patch.is_quantitative else WindowGrid


def _sample_mask(values: np.ndarray, grid: WindowGrid, chunk: WindowChunk) -> np.ndarray:
    """Return `values`, which have the shape of `chunk.coverage`, at the centres of the window's map pixels."""
    slices = grid.get_map_slices(chunk.row, chunk.column)
    for axis in (1, 0):
        edges = grid.map_edges[axis][slices[axis].start : slices[axis].stop + 1]
        indices = (edges[:-1] + edges[1:]) / 2 // chunk.mask_downsample[axis] - chunk.mask_origin[axis]
        values = values.take(indices.astype(np.intp), axis, mode="clip")
    return values


def _compute_weights(grid: WindowGrid, chunk: WindowChunk) -> tuple[NDArray[np.float32], dict[int, NDArray[np.bool_]]]:
    """Return the fraction of each of the window's map pixels that is measured, and the mask of each region."""
    slices = grid.get_map_slices(chunk.row, chunk.column)
    weights = _sample_mask(chunk.coverage / np.float32(255), grid, chunk)
    for axis, (edges, map_slice) in enumerate(zip(grid.map_edges, slices, strict=True)):
        # The last row and column of the map may extend beyond the slide.
        weights.swapaxes(0, axis)[-1] *= (edges[map_slice.stop] - edges[map_slice.stop - 1]) / grid.map_downsample[axis]
    if chunk.regions is None:
        return weights, {}
    origin = np.array([slices[1].start, slices[0].start])
    region_masks = {}
    for index, region in chunk.regions.items():
        window_region = shapely.transform(region, lambda points: points / grid.map_downsample[::-1] - origin)
        region_masks[index] = rasterize_region(window_region, (weights.shape[0], weights.shape[1]), 1) > 0
    return weights * np.logical_or.reduce(list(region_masks.values())), region_masks


def find_labels(probabilities: NDArray[np.float32]) -> Labels:
    """Return `probabilities.argmax(axis=0) + 1`, which NumPy computes ten times as slowly on the first axis."""
    labels = np.ones(probabilities.shape[1:], get_label_dtype(len(probabilities)))
    max_probabilities = probabilities[0]
    for label, plane in enumerate(probabilities[1:], 2):
        np.maximum(labels, (plane > max_probabilities) * labels.dtype.type(label), out=labels)
        max_probabilities = np.maximum(max_probabilities, plane)
    return labels


def _sum_by_class(
    labels: Labels, probabilities: NDArray[np.float32], values: list[NDArray[np.float32]], weights: NDArray[np.float32]
) -> NDArray[np.float64]:
    """Return the `[sums, classes]` of `WindowResult.sums`, in map pixels."""
    sums = np.empty((2 + len(values), len(probabilities)))
    for index, plane in enumerate(probabilities):
        class_weights = weights * (labels == index + 1)
        value_sums = (np.vecdot(class_weights, value_map).sum(dtype=float) for value_map in values)
        sums[:, index] = [class_weights.sum(), np.vecdot(weights, plane).sum(dtype=float), *value_sums]
    return sums
