"""Named regions of interest, and the user's own tissue masks."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from shapely.geometry.base import BaseGeometry

from histozoo.annotations import reading
from histozoo.annotations.formats.masks import compute_mask_scale
from histozoo.annotations.formats.registry import EXTENSIONS, MASK, OVERLAY, TABLE, detect_format
from histozoo.annotations.overlaps import clip_to_neighbourhoods, union_areas
from histozoo.annotations.shapes import find_points_inside
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.slides.grid import TileGrid
from histozoo.slides.slide import Slide
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import Size
from histozoo.utils.memory_paths import MemoryPath
from histozoo.utils.names import canonicalize_names

REGION_EXTENSIONS = tuple(extension for extension in EXTENSIONS if extension not in TABLE.extensions)
MASK_EXTENSIONS = (*REGION_EXTENSIONS, *MASK.extensions, ".jpg", ".jpeg")
MAX_MASK_SIZE = 4096
TIE_BREAK_OFFSET_PX = np.array([1e-3, 2e-3])  # assigns a point on the border of two regions to exactly one of them


@dataclass(frozen=True)
class Roi:
    regions: dict[str, BaseGeometry]
    """By name, in descending order of area, clipped to the slide. They may overlap. Margin bands come first."""
    covers_tissue: bool = False
    """Whether the regions are the classes of a result. They then partition the tissue, and some may be empty."""
    is_ood: bool = False
    """Whether that result is mostly out of distribution."""
    margin_names: tuple[str, ...] = ()
    """The `regions` that are margin bands of the others."""

    @cached_property
    def union(self) -> BaseGeometry:
        # The bands of a result's classes lie within those classes.
        skipped_names = self.margin_names if self.covers_tissue else ()
        return shapely.union_all([region for name, region in self.regions.items() if name not in skipped_names])

    def find_members(self, points: NDArray[np.float64]) -> dict[str, NDArray[np.intp]]:
        """Return the indices of the x, y `points` in each region, by region name."""
        members = find_points_inside(self.regions.values(), points + TIE_BREAK_OFFSET_PX)
        return dict(zip(self.regions, members, strict=True))

    def contains(self, points: NDArray[np.float64]) -> NDArray[np.bool_]:
        is_inside = np.zeros(len(points), bool)
        for members in self.find_members(points).values():
            is_inside[members] = True
        return is_inside

    def compute_grid_mask(self, grid: TileGrid) -> NDArray[np.bool_]:
        """Return a mask of the grid cells whose centre lies in a region."""
        is_inside = np.zeros(grid.shape, bool)
        is_inside.flat[np.concatenate(find_grid_cells(self.regions.values(), grid))] = True
        return is_inside


def find_grid_cells(regions: Iterable[BaseGeometry], grid: TileGrid) -> list[NDArray[np.intp]]:
    """Return for each of `regions` the flat indices of the grid cells whose centre lies in it."""
    centres = grid.compute_centres(*np.indices(grid.shape).reshape(2, -1))
    return find_points_inside(regions, centres + TIE_BREAK_OFFSET_PX)


def list_smallest_regions(members: dict[str, NDArray[np.intp]], point_count: int) -> list[str]:
    """Return for each point the name of the smallest region that contains it, or an empty string."""
    names = np.full(point_count, "", object)
    for name, indices in members.items():
        names[indices] = name
    return names.tolist()


def read_roi(path: Path, slide: Path, size: Size) -> Roi:
    """Read the regions in `path`, each under its name or else its class. Those of the same name are merged."""
    annotations = reading.read_annotations(path, slide)
    if annotations is None:
        raise HistozooError(f"{path} is empty. Give regions from QuPath, Fiji or another viewer, or a mask.")
    areas = [annotation for annotation in annotations if annotation.geometry.area and not annotation.is_detection]
    ignored_area = union_areas([annotation.geometry for annotation in areas if annotation.is_ignored])
    parts = defaultdict(list)
    unnamed_count = 0
    canonical_names = canonicalize_names(annotation.name or annotation.label or "" for annotation in areas)
    for annotation in (annotation for annotation in areas if not annotation.is_ignored):
        name = canonical_names[annotation.name or annotation.label or ""]
        if not name:
            unnamed_count += 1
        parts[name or f"Region {unnamed_count}"].append(annotation.geometry)
    if not parts:
        raise HistozooError(f"{path} holds no annotation with an area. Points, lines and detections are not regions.")
    valid_area = shapely.box(0, 0, size[1], size[0]).difference(ignored_area)
    unions = np.array([union_areas(shapes) for shapes in parts.values()])
    regions = dict(zip(parts, shapely.intersection(unions, clip_to_neighbourhoods(valid_area, unions)), strict=True))
    if empty_names := [name for name, region in regions.items() if not region.area]:
        raise HistozooError(
            f"The region '{empty_names[0]}' of {path} has no area inside {slide}, which is {size[1]} x {size[0]} px. "
            "Check that the file belongs to this slide."
        )
    return Roi(dict(sorted(regions.items(), key=lambda entry: (-entry[1].area, entry[0]))))


def read_tissue_mask(path: Path, slide: Slide) -> TissueMask:
    """Read a user's tissue mask, which is an image of the whole slide or a file of annotated regions."""
    is_raster = path.suffix.lower() in Image.registered_extensions() and detect_format(path) is not OVERLAY
    if not (is_raster or isinstance(path, MemoryPath)):
        downsample = math.ceil(max(slide.size) / MAX_MASK_SIZE)
        coverage = rasterize_region(read_roi(path, slide.path, slide.size).union, slide.size, downsample)
        return TissueMask(coverage, (downsample, downsample), slide.size)
    coverage = _read_mask(path)
    y_scale, x_scale = compute_mask_scale(path, coverage.shape, slide.path, slide.size)
    factor = math.ceil(max(coverage.shape) / MAX_MASK_SIZE)
    if factor > 1:
        coverage = np.uint8(255) * (np.asarray(Image.fromarray(coverage).reduce(factor)) > 127)
    return TissueMask(coverage, (y_scale * factor, x_scale * factor), slide.size)


def rasterize_region(region: BaseGeometry, size: Size, downsample: int) -> NDArray[np.uint8]:
    """Return 255 where a pixel's centre is inside `region`, by counting boundary crossings along each row."""
    height, width = (math.ceil(length / downsample) for length in size)
    rows, columns, _ = find_row_crossings(region, size, downsample)
    crossings = np.zeros((height, width + 1), np.uint8)
    np.bitwise_xor.at(crossings, (rows, columns), 255)
    return np.bitwise_xor.accumulate(crossings, axis=1)[:, :-1]


def find_row_crossings(
    region: BaseGeometry, size: Size, downsample: int
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp]]:
    """Return the row, the next column and the index of the part, wherever a boundary crosses a row of pixel centres."""
    height, width = (math.ceil(length / downsample) for length in size)
    boundaries, part_indices = shapely.get_rings(shapely.get_parts(region), return_index=True)
    points, rings = shapely.get_coordinates(boundaries, return_index=True)
    points = points / downsample - 0.5
    is_edge = rings[:-1] == rings[1:]
    starts = points[:-1][is_edge]
    ends = points[1:][is_edge]
    edge_rings = rings[1:][is_edge]
    first_rows, end_rows = np.sort(np.ceil([starts[:, 1], ends[:, 1]]).clip(0, height).astype(np.intp), axis=0)
    counts = end_rows - first_rows
    edge_indices = np.repeat(np.arange(len(starts)), counts)
    rows = np.arange(len(edge_indices)) - np.repeat(np.cumsum(counts) - counts - first_rows, counts)
    x, y = starts[edge_indices].T
    dx, dy = (ends - starts)[edge_indices].T
    columns = np.ceil(x + (rows - y) * dx / dy).clip(0, width).astype(np.intp)
    return rows, columns, part_indices[edge_rings[edge_indices]]


def _read_mask(path: Path) -> NDArray[np.uint8]:
    """Return 255 for each pixel that is neither 0 nor transparent, and 0 for the others."""
    if isinstance(path, MemoryPath):
        values = np.atleast_3d(path.value)
        return _threshold_mask(values, threshold=0, has_alpha=values.shape[2] == 4)
    try:
        with path.open("rb") as file, Image.open(file) as image:
            if image.format == "TIFF":  # Pillow applies the orientation tag as it loads, and slides are never rotated
                orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
                image.load()
                image.getexif()[ExifTags.Base.Orientation] = {6: 8, 8: 6}.get(orientation, orientation)
                ImageOps.exif_transpose(image, in_place=True)
            values = np.atleast_3d(np.asarray(image))
            # JPEG leaves faint values around an edge.
            threshold = values.max() / 2 if image.format == "JPEG" else 0
            has_alpha = "A" in image.getbands()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise HistozooError(f"Cannot read the mask {path} ({error}). Give a PNG or TIFF at a lower scale.") from None
    return _threshold_mask(values, threshold, has_alpha)


def _threshold_mask(values: np.ndarray, threshold: float, has_alpha: bool) -> NDArray[np.uint8]:
    colour_values = values[..., :-1] if has_alpha else values
    is_inside = (colour_values > threshold).any(axis=2)
    if has_alpha:
        is_inside &= values[..., -1] > 0
    return np.where(is_inside, np.uint8(255), np.uint8(0))
