"""Run a cell detector over a slide, one block at a time."""

import hashlib
import threading
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histozoo.cells.blocks import Block, BlockGrid, BlockIndex
from histozoo.cells.contours import Cells, trace_labels
from histozoo.cells.decoding import decode_maps
from histozoo.cells.maps import MapDetector
from histozoo.cells.matching import match_points
from histozoo.cells.staining import compute_ring_width, compute_stain_means, measure_contour_stains
from histozoo.contract.components import CellDetector, convert_diameter_to_px
from histozoo.model.devices import CPU, Target
from histozoo.model.sampling import DETECTOR_SIZE_MULTIPLE_PX, FeatureMaps
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.slides.slide import Pixels
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import MAX_UPSAMPLING_FACTOR
from histozoo.utils.parallel import ordered_map

BLOCK_SIZE_PX = 1024  # in detector pixels
CANDIDATE_MARGIN_PX = 16  # a cell with no pixel this close to a block does not belong to it
MAX_MATCH_DISTANCE = 0.7  # between a point and its cell, in cell diameters
SAMPLE_SIZE_PX = 768
MAX_SAMPLE_COUNT = 6
TISSUE_AREA_PER_SAMPLE = 4  # in multiples of a sample's area
_CELL_CACHE = LRUCache[object, Cells](128)
_CELL_CACHE_LOCK = threading.Lock()


class BlockCells(NamedTuple):
    cells: Cells
    """In raster order. Unreadable parts of the block have none."""
    block: Block
    feature_maps: FeatureMaps | None
    neighbours: Cells | None = None
    """The cells just outside the block."""


class CellSearch:
    """Detects cells block by block. A block is read with a margin, and keeps the cells whose centroid it contains."""

    def __init__(
        self,
        slide: CalibratedSlide,
        detector: CellDetector,
        mpp: float | None,
        block_size_px: int | None = None,
        target: Target = CPU,
    ) -> None:
        self.slide = slide
        self.detector = detector
        self._target = target
        self.diameter = convert_diameter_to_px(detector.diameter, slide.path, mpp)
        self.max_match_distance = MAX_MATCH_DISTANCE * self.diameter
        detector_downsample = self.diameter / detector.pixels_across
        if detector_downsample * MAX_UPSAMPLING_FACTOR < 1:
            raise HistozooError(
                f"Cells of {detector.diameter} are {self.diameter:.1f} px across in {slide.path}, too small to detect. "
                "Check --mpp and --diameter."
            )
        self._downsample = detector_downsample
        self._block_size_px = block_size_px or BLOCK_SIZE_PX

    @cached_property
    def grid(self) -> BlockGrid:
        """Built on first use, since the orientation needs the slide's thumbnail unless a survey has recorded it."""
        margin_px = self.detector.margin + -self.detector.margin % DETECTOR_SIZE_MULTIPLE_PX
        # Other detectors get no origin, so their blocks must start at multiples of 16 px.
        is_centred = isinstance(self.detector, MapDetector)
        view = self.slide.detection_view
        return BlockGrid(self.slide, view, self._downsample, self._block_size_px, margin_px, is_centred)

    def detect_in_block(self, index: BlockIndex) -> BlockCells:
        return self._segment_block(index, self.grid.read_block(index))

    def _detect_in_block_cached(self, index: BlockIndex) -> BlockCells:
        """Like `detect_in_block`, but cached by pixel content, since retraining processes the same blocks."""
        if self.slide.glow or not isinstance(self.detector, MapDetector):
            return self.detect_in_block(index)
        block = self.grid.read_block(index)
        block_parameters = (
            index,
            self.grid.block_size_px,
            self.grid.shape,
            self.grid.scale,
            *self.grid.get_corner(block),
            self.diameter,
            block.pixels.shape,
            self.slide.calibration.stain_vectors,
            self.slide.calibration.orientation,
        )
        key = self.detector, block_parameters, hashlib.sha256(block.pixels.tobytes()).digest()
        with _CELL_CACHE_LOCK:
            cells = _CELL_CACHE.get(key)
        if cells is None:
            cells = self._segment_block(index, block).cells
            with _CELL_CACHE_LOCK:
                _CELL_CACHE[key] = cells
        return BlockCells(cells, block, None)

    def _segment_block(self, index: BlockIndex, block: Block) -> BlockCells:
        feature_maps = None
        if isinstance(self.detector, MapDetector):
            orientation = self.slide.calibration.orientation
            maps, feature_maps = self.detector.compute_outputs(block.pixels, block.origin, orientation, self._target)
            # The border between touching cells depends on the order in which they grow.
            labels = decode_maps(orientation.apply(maps.transpose(1, 2, 0)).transpose(2, 0, 1))
            cells = self._trace_cells(index, block, np.ascontiguousarray(orientation.revert(labels[None])[0]))
        else:
            cells = self._trace_cells(index, block, self.detector.label(block.pixels))
        is_in_block = (self.grid.compute_block_indices(cells.centres) == index).all(axis=1)
        neighbours = cells.take(np.flatnonzero(~is_in_block))
        return BlockCells(cells.take(cells.get_sorted_indices(is_in_block)), block, feature_maps, neighbours)

    def _trace_cells(self, index: BlockIndex, block: Block, labels: NDArray[np.integer]) -> Cells:
        # Most cells in the margin need no contour.
        size_px = self.grid.block_size_px
        block_slices = tuple(
            slice(max(start - CANDIDATE_MARGIN_PX, 0), start + size_px + CANDIDATE_MARGIN_PX)
            for start in np.multiply(index, size_px) - block.origin
        )
        is_candidate = np.zeros(labels.max() + 1, bool)
        is_candidate[labels[block_slices]] = True
        candidate_labels = labels * is_candidate.take(labels)
        cells = trace_labels(candidate_labels, tuple(self.grid.get_corner(block).tolist()), self.grid.scale)
        if not len(cells):
            return cells
        if self.slide.detection_view is not self.slide.measurement_view:
            stains = measure_contour_stains(self.slide, cells, self.diameter)
        else:
            diameter = self.diameter / self.grid.scale
            # Cells up to two ring widths away can limit a candidate's ring.
            window = _find_bounding_slices(candidate_labels, 2 * compute_ring_width(diameter))
            stains = compute_stain_means(
                block.pixels[window], labels[window], diameter, self.slide.calibration.stain_vectors
            )
            stains = stains[np.flatnonzero(is_candidate[1:]) + 1]
        return replace(cells, stains=stains)

    def iter_block_cells(
        self, blocks: Iterable[BlockIndex], workers: int | None, use_cache: bool = False
    ) -> Generator[Cells]:
        """Yield the cells of each of `blocks` in order. Raise `HistozooError` if a block is unreadable."""
        detect_cells = self._detect_in_block_cached if use_cache else self.detect_in_block
        with closing(ordered_map(detect_cells, blocks, workers)) as results:
            for cells, block, *_ in results:
                if block.error_message:
                    raise HistozooError(f"{block.error_message} Copy the file again.")
                yield cells

    def detect_near_points(
        self, points: NDArray[np.float64], region: BaseGeometry | None = None, workers: int | None = 1
    ) -> tuple[Cells, NDArray[np.intp]]:
        """Return the cells of all blocks near the (x, y) `points` or in `region`, and each point's cell index or -1."""
        point_blocks = self.grid.find_blocks_near(points, self.max_match_distance)
        region_blocks = self.grid.find_blocks_in_region(region) if region else []
        blocks = sorted({*point_blocks, *region_blocks})
        cells = Cells.concatenate(list(self.iter_block_cells(blocks, workers, use_cache=True)))
        return cells, match_points(points, cells.centres, self.max_match_distance)


def _find_bounding_slices(labels: NDArray[np.integer], margin: int) -> tuple[slice, ...]:
    """Return the row and column slices of the bounding box of all labels, expanded by `margin`."""
    occupied_indices = (np.flatnonzero(labels.max(axis=axis)) for axis in (1, 0))
    return tuple(slice(max(indices[0] - margin, 0), indices[-1] + margin + 1) for indices in occupied_indices)


def resolve_detector_settings(detector: CellDetector, slide: CalibratedSlide, tissue: TissueMask) -> CellDetector:
    """Return `detector` with its "auto" settings estimated from `slide` alone."""
    sample_count = np.clip(tissue.area / SAMPLE_SIZE_PX**2 / TISSUE_AREA_PER_SAMPLE, 1, MAX_SAMPLE_COUNT)
    samples = read_tissue_samples(slide, tissue, int(sample_count))
    return detector.settled([slide.calibration.orientation.apply(sample).copy() for sample in samples], slide.mpp)


def read_tissue_samples(slide: CalibratedSlide, tissue: TissueMask, count: int) -> list[Pixels]:
    """Read up to `count` full-resolution samples from the areas with the most tissue, or the centre of a photo."""
    y_edges, x_edges = (np.linspace(0, length, max(length // SAMPLE_SIZE_PX, 1) + 1) for length in slide.size)
    areas = tissue.sum_rectangles(y_edges, x_edges)
    candidate_indices = np.argwhere(areas >= 0.9 * areas.max()).tolist()
    rows, columns = np.array(select_evenly_spaced(candidate_indices, count)).T
    centres = np.c_[y_edges[rows] + y_edges[rows + 1], x_edges[columns] + x_edges[columns + 1]] / 2
    return _read_samples(slide, (centres - SAMPLE_SIZE_PX / 2).clip(0).astype(int).tolist())


def read_point_samples(
    slide: CalibratedSlide, points: NDArray[np.float64], count: int = MAX_SAMPLE_COUNT
) -> list[Pixels]:
    """Read up to `count` full-resolution samples that contain (x, y) `points`, to estimate a detector's settings."""
    max_origin = np.subtract(slide.size, SAMPLE_SIZE_PX).clip(0)
    origins = (points[:, ::-1] // SAMPLE_SIZE_PX * SAMPLE_SIZE_PX).clip(0, max_origin)
    return _read_samples(slide, select_evenly_spaced(np.unique(origins.astype(int), axis=0).tolist(), count))


def _read_samples(slide: CalibratedSlide, origins: list[list[int]]) -> list[Pixels]:
    level = slide.detection_view.levels[0]
    return [level.read(top, left, SAMPLE_SIZE_PX, SAMPLE_SIZE_PX, lambda _: None) for top, left in origins]


def select_evenly_spaced[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return up to `count` evenly spaced elements of `items`."""
    if not items:
        return []
    indices = {int((step + 0.5) * len(items) / count) for step in range(count)}
    return [items[index] for index in sorted(indices)]
