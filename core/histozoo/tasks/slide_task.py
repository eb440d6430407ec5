"""The work on one slide: where its patches are, how they are split into chunks, and what a chunk gives."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.margins import add_margins, format_margin_names
from histozoo.model.devices import CPU_PROVIDER
from histozoo.model.predictors import Predictor, UnsharedFileError
from histozoo.model.runner import MIN_LARGE_GRAPH_BYTES
from histozoo.results.class_regions import read_slide_regions
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.slides.calibration_record import CalibrationRecord
from histozoo.slides.fingerprint import compute_fingerprint
from histozoo.slides.grid import TileGrid
from histozoo.slides.opening import open_calibrated_slide
from histozoo.slides.read_options import ReadOptions
from histozoo.slides.scenes import get_main_file
from histozoo.slides.slide import Pixels
from histozoo.utils.errors import HistozooError
from histozoo.utils.memory_paths import MemoryPath
from histozoo.utils.names import select_names

MAX_COPIED_TILE_PIXELS = 4096**2  # an untiled image is one tile, which each process would decode


@dataclass(frozen=True)
class ChunkContext:
    """What every chunk of a slide needs. A worker of a cluster gets the slide's path, and opens the same file."""

    predictor: Predictor
    slide: CalibratedSlide
    fingerprint: str
    native: bool
    overlap: float
    read_options: ReadOptions
    _grids: dict[type, Any] = field(default_factory=dict)

    def get_grid[Grid: TileGrid](self, grid_type: type[Grid]) -> Grid:
        if grid_type not in self._grids:
            patch = self.predictor.patch
            size = patch.compute_field_size(self.slide.path, self.slide.mpp, self.native)
            # The windows of a pixel model overlap by their margins instead.
            create_grid: Callable[..., Grid] = grid_type
            self._grids[grid_type] = create_grid(self.slide, patch, size, self.predictor.pixel_layout or self.overlap)
        return self._grids[grid_type]

    def __reduce__(self) -> tuple[Any, ...]:
        slide = self.slide
        path = slide.path.absolute()
        read_options = replace(self.read_options, cached_calibration=slide.calibration.cached_record)
        return _open_on_worker, (
            self.predictor,
            path,
            self.fingerprint,
            slide.mpp,
            self.native,
            self.overlap,
            read_options,
        )


class Survey(NamedTuple):
    calibration: CalibrationRecord
    tissue: TissueMask
    thumbnail: Pixels
    """For the overview. Empty if none is written."""


class ChunkPlan(NamedTuple):
    chunks: Sequence[Any]
    sizes: Sequence[int]
    """The size of each chunk in `progress_unit`."""
    progress_unit: str
    key: bytes
    """Equal for plans that have the same chunks."""


@dataclass(frozen=True)
class ChunkResult:
    top: int
    bottom: int
    """The first and last grid row that the chunk has results for."""
    error_message: str | None
    """Why a part of the chunk could not be read."""
    provider: str
    read_seconds: float
    model_seconds: float
    content: bytes


class ChunkStore(Protocol):
    """The finished chunks of a slide."""

    def read_contents(self, top: int, bottom: int) -> Iterator[bytes]:
        """Yield the content of each chunk that overlaps the grid rows from `top` up to `bottom`, in plan order."""

    def list_top_rows(self) -> list[int]:
        """Return the distinct values of `top`, in ascending order."""


class PatchOutputs(NamedTuple):
    """The predictor's outputs in one chunk, with a row for each patch. Coordinates are x, y in full-resolution px."""

    coordinates: NDArray[np.float64]
    """As tables give them: a tile's top left corner, or a cell's centroid."""
    centres: NDArray[np.float64]
    region_points: NDArray[np.float64]
    """The points that decide which region each patch is in."""
    values: NDArray[np.float32]
    """NaN for a patch that could not be read."""


class SlideTask(ABC):
    """The constructor raises any error about the pixel size, the regions or the cells, before anything is written."""

    survey: Survey
    searched_area: BaseGeometry | None = None
    """Where another program searched for external cells, if its file says so."""

    def __init__(self, context: ChunkContext, roi: Path | None, grid_type: type[TileGrid]) -> None:
        self.context = context
        self.slide = context.slide
        self.grid = context.get_grid(grid_type)
        self.roi = read_slide_regions(roi, self.slide) if roi else None
        self._margin_regions: list[str] = []
        self._margin_width_px = 0.0
        self.settings: dict[str, JsonValue] = {}
        """What a result depends on, beside the predictor, the slide and the options of every task."""

    def request_margins(self, width_um: float, region_names: str | Sequence[str] | None) -> None:
        """Make `set_survey` add bands to the regions in `region_names`, or with None to all."""
        assert self.roi
        if not self.slide.mpp:
            raise HistozooError(f"--margin is in um, but {self.slide.path} has no pixel size. Give it with --mpp.")
        all_names = sorted(self.roi.regions)
        selected_names = sorted(select_names("--margin-regions", region_names, all_names))
        self._margin_regions = selected_names or all_names
        self._margin_width_px = width_um / self.slide.mpp
        band_names = {band_name for name in self._margin_regions for band_name in format_margin_names(name)}
        if duplicate_names := band_names.intersection(all_names):
            raise HistozooError(f"--margin would replace the region '{min(duplicate_names)}'. Rename that region.")
        self.settings["margin_um"] = float(width_um)
        if selected_names:
            self.settings["margin_regions"] = list(selected_names)

    def set_survey(self, survey: Survey, has_user_mask: bool) -> None:
        """Store `survey`, which all the members below need."""
        self.survey = survey
        self.slide.calibration.cached_record = survey.calibration
        if self.roi and self._margin_regions:
            self.roi = add_margins(self.roi, self._margin_regions, self._margin_width_px, survey.tissue)

    @property
    def calibration(self) -> CalibrationRecord:
        return self.survey.calibration

    @property
    def allows_processes(self) -> bool:
        """Whether each worker may have its own copy of the model and the slide. A large network needs none to scale."""
        predictor = self.context.predictor
        is_large = bool(predictor.runner and predictor.runner.is_large)
        is_large |= bool(predictor.sampler and len(predictor.sampler.graph) >= MIN_LARGE_GRAPH_BYTES)
        is_large |= math.prod(self.grid.level.tile_size) > MAX_COPIED_TILE_PIXELS
        return predictor.provider == CPU_PROVIDER and not (is_large or isinstance(self.slide.path, MemoryPath))

    @abstractmethod
    def plan_chunks(self, workers: int | None) -> ChunkPlan:
        """Split the tissue into chunks."""

    @staticmethod
    @abstractmethod
    def process_chunk(context: ChunkContext, chunk: Any) -> ChunkResult:
        """Run the predictor on the patches of `chunk`, in a thread or on a worker of a cluster."""

    @abstractmethod
    def decode_chunk(self, content: bytes) -> PatchOutputs:
        """Return the outputs in the `content` of a `ChunkResult`."""


def _open_on_worker(
    predictor: Predictor,
    path: Path,
    expected_fingerprint: str,
    mpp: float | None,
    native: bool,
    overlap: float,
    read_options: ReadOptions,
) -> ChunkContext:
    if not isinstance(path, MemoryPath):  # which is pickled with its pixels
        _check_slide(path, expected_fingerprint, read_options)
    slide = open_calibrated_slide(path, mpp, read_options)
    context = ChunkContext(predictor, slide, expected_fingerprint, native, overlap, read_options)
    weakref.finalize(context, slide.close)
    return context


@lru_cache(32)
def _check_slide(path: Path, expected_fingerprint: str, read_options: ReadOptions) -> None:
    if not get_main_file(path).exists():
        raise UnsharedFileError.from_path(path)
    with open_calibrated_slide(path, None, read_options) as slide:
        if compute_fingerprint(slide) != expected_fingerprint:
            raise UnsharedFileError.from_path(path)
