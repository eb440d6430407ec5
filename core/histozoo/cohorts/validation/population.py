"""All the counting frames of one slide: a grid over the analysed tissue, with the predictions in each frame."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.regions import Roi, rasterize_region
from histozoo.annotations.tracing import trace_labels
from histozoo.cohorts.validation.record import Detection, Frame
from histozoo.model.card import Box
from histozoo.results.analysed_area import AnalysedArea
from histozoo.results.predictions import Findings, read_prediction_table
from histozoo.results.scoring import GRADE_NAMES
from histozoo.results.statistics import RegionStatistics
from histozoo.results.summary import SlideSummary
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.tasks.selection import choose_report
from histozoo.utils.errors import HistozooError
from histozoo.utils.names import get_name_key

MAX_RASTER_SIZE = 2048
MAX_IMAGE_SIZE = 2048
MAX_FRAMES_PER_SLIDE = 20_000_000
POINTS_PER_AXIS = 5
RELATIVE_MARGIN = 0.25


def find_region_statistics(summary: SlideSummary, region: str) -> RegionStatistics | None:
    """Return the statistics of `region`, or of the whole slide if it is empty. None if the slide lacks it."""
    by_key = {get_name_key(name): statistics for name, statistics in summary.regions.items()}
    return by_key.get(get_name_key(region)) if region else summary


class FramePopulation(ABC):
    """The frames partition the slide, so that each cell or pixel is in exactly one. Indices are row-major."""

    def __init__(self, summary: SlideSummary, region: str, phenotype: str, frame_size_px: float) -> None:
        assert summary.folder
        assert summary.run
        self.summary = summary
        self.size = summary.height or 1, summary.width or 1
        self._directory = summary.folder
        self._phenotype = phenotype
        self._frame_size = frame_size_px
        self._statistics = find_region_statistics(summary, region) or RegionStatistics()
        self._has_user_mask = summary.run.settings.get("mask") not in ("auto", "none")
        area = AnalysedArea.read(summary.folder, self.size)
        self._tissue = area.tissue
        regions = [
            shape for name, shape in area.regions.items() if not region or get_name_key(name) == get_name_key(region)
        ]
        limits = [*([shapely.union_all(regions)] if regions else []), *filter(None, [area.searched_area])]
        self._region: BaseGeometry | None = shapely.intersection_all(limits) if limits else None
        self._shape = tuple(max(round(length / frame_size_px), 1) for length in self.size)
        if math.prod(self._shape) > MAX_FRAMES_PER_SLIDE:
            raise HistozooError(f"{summary.name} has over {MAX_FRAMES_PER_SLIDE:,} such frames. Increase --frame-size.")
        self._y_edges, self._x_edges = (
            np.linspace(0, length, count + 1).round().astype(int)
            for length, count in zip(self.size, self._shape, strict=True)
        )

    @property
    @abstractmethod
    def cell_diameter(self) -> float: ...

    @abstractmethod
    def compute_totals(self, area_scale: float) -> list[float]:
        """Return the automatic total of each class that people count."""

    @abstractmethod
    def _list_detections(self, frame: Frame, rng: np.random.Generator) -> NDArray[np.float64]:
        """Return a row with the fields of `Detection` for each of the frame's cells or test points."""

    def _find_occupied_frames(self) -> NDArray[np.intp]:
        """Return the frames that have predictions, which are sampled even if they are outside the tissue mask."""
        return np.empty(0, np.intp)

    @cached_property
    def tissue_areas(self) -> NDArray[np.float64]:
        """The area of tissue inside the region, for each frame of the grid and in units of a full frame."""
        tissue = self._tissue
        if self._region is not None:
            downsample = math.ceil(max(self.size) / MAX_RASTER_SIZE)
            is_inside = rasterize_region(self._region, self.size, downsample) > 0
            y, x = ((np.arange(length) + 0.5) * downsample for length in is_inside.shape)
            tissue = TissueMask(tissue.sample_grid(y, x) * is_inside, (downsample, downsample), self.size)
        return (tissue.sum_rectangles(self._y_edges, self._x_edges).ravel() / self._frame_size**2).round(6)

    @cached_property
    def indices(self) -> NDArray[np.intp]:
        """The frames with tissue, along a meander, on which a constant interval does not select one column."""
        is_included = self.tissue_areas > 0
        is_included[self._find_occupied_frames()] = True
        meander = np.arange(is_included.size).reshape(self._shape)
        meander[1::2] = meander[1::2, ::-1]
        return meander[is_included[meander]]

    def exclude_boxes(self, boxes: Sequence[Box]) -> NDArray[np.intp]:
        """Return the `indices` of the frames that overlap none of `boxes`."""
        is_overlapped = np.zeros(self._shape, bool)
        for left, top, right, bottom in boxes:
            rows = (self._y_edges[1:] > top) & (self._y_edges[:-1] < bottom)
            columns = (self._x_edges[1:] > left) & (self._x_edges[:-1] < right)
            is_overlapped[np.ix_(rows, columns)] = True
        return self.indices[~is_overlapped.ravel()[self.indices]]

    def build_frame(self, index: int, rng: np.random.Generator) -> Frame:
        row, column = divmod(index, self._shape[1])
        top, bottom = self._y_edges[row : row + 2].tolist()
        left, right = self._x_edges[column : column + 2].tolist()
        downsample = math.ceil(self._frame_size * (1 + 2 * RELATIVE_MARGIN) / MAX_IMAGE_SIZE)
        margin = downsample * math.ceil(RELATIVE_MARGIN * self._frame_size / downsample)
        image_box = shapely.box(left - margin, top - margin, right + margin, bottom + margin)
        counted_area = self._clip_to_counted_area(image_box)
        frame = Frame(
            slide=self.summary.name,
            index=index,
            x=left,
            y=top,
            width=right - left,
            height=bottom - top,
            margin=margin,
            downsample=downsample,
            tissue_area=float(self.tissue_areas[index]),
            counted_area=None if counted_area.equals(image_box) else shapely.to_wkt(counted_area, 2),
            detections=[],
        )
        rows = self._list_detections(frame, rng).tolist()
        frame.detections = [Detection(x, y, width, height, int(label)) for x, y, width, height, label in rows]
        return frame

    def _clip_to_counted_area(self, box: BaseGeometry) -> BaseGeometry:
        """The automatic tissue mask does not limit the count, since it is a part of what is validated."""
        shape = box if self._region is None else box.intersection(self._region)
        if not self._has_user_mask:
            return shape
        coverage, y_edges, x_edges = self._tissue.crop_to_bounds(box.bounds)
        mask = trace_labels((coverage > 0).astype(np.int32) - 1, y_edges, x_edges).get(0, shapely.Polygon())
        return shape.intersection(mask)

    def _is_in_region(self, points: NDArray[np.float64]) -> NDArray[np.bool_]:
        return np.ones(len(points), bool) if self._region is None else Roi({"": self._region}).contains(points)


class CellPopulation(FramePopulation):
    """People count the cells in each frame."""

    @property
    def cell_diameter(self) -> float:
        return (self.summary.calibration and self.summary.calibration.cell_diameter_px) or 1

    @cached_property
    def _cells(self) -> NDArray[np.float64]:
        findings, sizes = read_prediction_table(self._directory / "cells.csv", self.summary)
        labels = self._label_phenotype(findings) if self._phenotype else findings.labels
        cells: np.ndarray = np.c_[findings.places, sizes, labels]
        return cells[(labels >= 0) & self._is_in_region(findings.places)]

    def compute_totals(self, area_scale: float) -> list[float]:
        class_count = 2 if self._phenotype else len(self.summary.classes)
        return np.bincount(self._cells[:, 4].astype(int), minlength=class_count).astype(float).tolist()

    def _find_occupied_frames(self) -> NDArray[np.intp]:
        points = np.r_[self._cells[:, :2], compute_corner_points(self._cells, self.size)]
        rows = self._y_edges[1:-1].searchsorted(points[:, 1], "right")
        return rows * self._shape[1] + self._x_edges[1:-1].searchsorted(points[:, 0], "right")

    def _list_detections(self, frame: Frame, rng: np.random.Generator) -> NDArray[np.float64]:
        return self._cells[frame.contains(self._cells[:, :2], -max(frame.margin, 2 * self.cell_diameter))]

    def _label_phenotype(self, findings: Findings) -> NDArray[np.intp]:
        """Return 0 for each cell of the phenotype, 1 for another cell, and -1 for a cell that is not in the totals."""
        intensity = findings.intensity_classes
        if intensity is None:
            raise HistozooError(
                f"{self.summary.name} has no intensity classes, which --phenotype needs. Run it again with "
                "--intensity-classes always and --overwrite."
            )
        markers = set(_split_markers(self._phenotype))
        is_match = [
            suffix in GRADE_NAMES[1:] or markers <= set(_split_markers(suffix))
            for suffix in (name.rpartition(": ")[2] for name in intensity.class_names)
        ]
        is_included = np.isin(findings.class_names, self.summary.included_classes)[findings.labels]
        return np.where(is_included & (intensity.labels >= 0), 1 - np.array([*is_match, 0])[intensity.labels], -1)


class PointPopulation(FramePopulation):
    """People classify the tissue under a regular grid of test points in each frame."""

    @property
    def cell_diameter(self) -> float:
        return self._frame_size / POINTS_PER_AXIS

    def compute_totals(self, area_scale: float) -> list[float]:
        return [getattr(area, "area_px", 0) * area_scale for area in self._statistics.classes.values()]

    @cached_property
    def _findings(self) -> Findings:
        return choose_report(self.summary).read_predictions(self._directory, self.summary, False)

    def _list_detections(self, frame: Frame, rng: np.random.Generator) -> NDArray[np.float64]:
        spacing = np.divide([frame.width, frame.height], POINTS_PER_AXIS)
        steps = np.argwhere(np.ones((POINTS_PER_AXIS, POINTS_PER_AXIS)))[:, ::-1]
        points = np.floor([frame.x, frame.y] + (steps + rng.random(2)) * spacing) + 0.5
        labels = self._find_labels(points)
        rows: np.ndarray = np.c_[points, np.broadcast_to(spacing, points.shape), labels]
        return rows[(labels >= 0) & self._is_in_region(points)]

    def _find_labels(self, points: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return the predicted class at each of `points`, or -1 where nothing was classified."""
        findings = self._findings
        if label_image := findings.label_image:
            return np.array([int(label_image.sample_grid(y, x)[0, 0]) - 1 for x, y in points[:, :, None]], np.intp)
        assert findings.square
        tile_size = findings.square[::-1]
        is_near = ((findings.places > points.min(axis=0) - tile_size) & (findings.places <= points.max(axis=0))).all(1)
        offsets = points[:, None] - findings.places[is_near]
        point_indices, tile_indices = np.nonzero(((offsets >= 0) & (offsets < tile_size)).all(axis=2))
        labels = np.full(len(points), -1)
        labels[point_indices] = findings.labels[is_near][tile_indices]
        return np.where(self._tissue.coverage[self._tissue.find_pixels(points)] > 127, labels, -1)


def compute_corner_points(cells: NDArray[np.float64], size: tuple[int, int]) -> NDArray[np.float64]:
    """Return the bottom left corner of each cell's box. The unbiased frame that contains it counts the cell."""
    return (cells[:, :2] + cells[:, 2:4] * [-0.5, 0.5]).clip(0, np.subtract(size[::-1], 0.5))


def _split_markers(name: str) -> list[str]:
    return re.split(r"(?<=[+-]) ", name)
