"""Choosing the size of a patch, and which tiles of each image become patches."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.overlaps import clip_to_neighbourhoods
from histozoo.datasets.dataset import Dataset, Sample
from histozoo.options.shared import DataOptions
from histozoo.slides.calibration.image import CalibratedSlide, find_pooled_tiles
from histozoo.slides.grid import TileGrid
from histozoo.slides.slide import Slide
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.geometry import PatchSpec, Size, is_same_scale

DEFAULT_PATCH_PX = 224
DEFAULT_MPP = 0.5
MAX_UNTILED_IMAGE_PX = 1024  # larger images are treated as slides, and tiled
MIN_PATCHES_PER_CLASS = 3
MIN_COVERAGE = 0.9  # the fraction of a tile that a class's regions must cover


@dataclass(frozen=True)
class TilePlan:
    """The tiles to cut from one image, in row-major order."""

    grid_indices: NDArray[np.intp]
    """The row and column of each tile."""
    labels: list[str]
    skipped_count: int
    skipped_indices: NDArray[np.int32]
    """For an image with one label, the tissue tiles that were not sampled, in the fastest order to decode."""
    areas: NDArray[np.float32]
    """The areas of the sampled and then of the skipped tiles, as fractions of a full tile."""


def choose_spec(
    dataset: Dataset, sizes: Sequence[Size], mpps: Sequence[float | None], options: DataOptions
) -> PatchSpec:
    """Choose the patch: by default a training image of the commonest size, or 224 px at 0.5 um/px of a slide."""
    size = options.patch_size
    model_mpp = options.model_mpp
    if options.resize and (dataset.is_annotated or model_mpp):
        raise UsageError(
            "--resize makes one patch of a whole image, so it goes with neither annotations nor --model-mpp."
        )
    image_mpp = compute_median_mpp(dataset, mpps, model_mpp)
    (height, width), _ = Counter(sizes).most_common(1)[0]
    if options.resize or (size and not model_mpp and not dataset.is_annotated and height == width < size):
        size = size or DEFAULT_PATCH_PX
        mpp = image_mpp and image_mpp * height / size
        return PatchSpec(height=size, width=size, mpp=mpp, source_size=(height, width), whole_image=options.resize)
    if dataset.is_annotated or max(height, width) > MAX_UNTILED_IMAGE_PX:
        # A low-magnification scan is not upsampled to 0.5 um/px.
        mpp = model_mpp or (image_mpp and (DEFAULT_MPP if image_mpp < 2 * DEFAULT_MPP else image_mpp))
        return PatchSpec(height=size or DEFAULT_PATCH_PX, width=size or DEFAULT_PATCH_PX, mpp=mpp)
    if size:
        height = width = size
    elif image_mpp and model_mpp and model_mpp > image_mpp and not is_same_scale(model_mpp, image_mpp):
        height, width = (max(round(length * image_mpp / model_mpp), 1) for length in (height, width))
    return PatchSpec(height=height, width=width, mpp=model_mpp or image_mpp)


def compute_median_mpp(dataset: Dataset, mpps: Sequence[float | None], model_mpp: float | None) -> float | None:
    """Return the images' median pixel size. Either all of them have one, or none."""
    if None in mpps and (model_mpp or any(mpps)):
        raise HistozooError(
            f"{dataset.samples[mpps.index(None)].path} states no pixel size, but "
            f"{'--model-mpp is given' if model_mpp else 'other images do'}. Give the images' um/px with --mpp."
        )
    return statistics.median_low(image_mpp or 0 for image_mpp in mpps) or None


def make_grid(sample: Sample, slide: Slide, spec: PatchSpec) -> TileGrid:
    if sample.label:
        return TileGrid.from_image(slide, spec)
    return TileGrid(slide, spec, spec.compute_field_size(slide.path, slide.mpp))


def plan_tiles(sample: Sample, slide: CalibratedSlide, grid: TileGrid, max_count: int) -> TilePlan:
    """Sample up to `max_count` tiles of each class. The sample depends only on the image."""
    if sample.label:
        by_class = {sample.label: np.argwhere(find_pooled_tiles(slide, grid, workers=1))}
    else:
        by_class = {label: find_covered_tiles(grid, region) for label, region in sample.regions.items()}
    rng = np.random.default_rng(0)
    selected_tiles = sorted(
        (row, column, label)
        for label, grid_indices in sorted(by_class.items())
        for row, column in rng.permutation(grid_indices)[:max_count].tolist()
    )
    grid_indices = np.array([tile[:2] for tile in selected_tiles], np.intp).reshape(-1, 2)
    is_skipped = np.zeros(grid.shape, bool)
    if sample.label:
        is_skipped[*by_class[sample.label].T] = True
        is_skipped[*grid_indices.T] = False
    skipped_indices = grid.sort_tile_indices(is_skipped).astype(np.int32)
    areas_px = grid.cell_areas[*np.r_[grid_indices, skipped_indices].T]
    areas = (areas_px / (grid.tile_height * grid.tile_width)).astype(np.float32)
    return TilePlan(
        grid_indices,
        [tile[2] for tile in selected_tiles],
        sum(map(len, by_class.values())) - len(selected_tiles),
        skipped_indices,
        areas,
    )


def find_covered_tiles(grid: TileGrid, region: BaseGeometry) -> NDArray[np.intp]:
    """Return the row and column of each tile of which `region` covers at least `MIN_COVERAGE`."""
    left, top, right, bottom = region.bounds
    is_near_row = (grid.y_edges[1:] > top) & (grid.y_edges[:-1] < bottom)
    is_near_column = (grid.x_edges[1:] > left) & (grid.x_edges[:-1] < right)
    grid_indices = np.argwhere(grid.is_inside & np.outer(is_near_row, is_near_column))
    rows, columns = grid_indices.T
    boxes = shapely.box(grid.x_edges[columns], grid.y_edges[rows], grid.x_edges[columns + 1], grid.y_edges[rows + 1])
    shapely.prepare(region)
    is_covered = shapely.covers(region, boxes)
    border_indices = np.flatnonzero(shapely.intersects(region, boxes) & ~is_covered)
    for index, part in zip(border_indices, clip_to_neighbourhoods(region, boxes[border_indices]), strict=True):
        is_covered[index] = shapely.clip_by_rect(part, *boxes[index].bounds).area >= MIN_COVERAGE * boxes[index].area
    return grid_indices[is_covered]
