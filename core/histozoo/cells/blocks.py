"""Read a slide in overlapping blocks, resampled so that its cells have the size that a network expects."""

import math
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image
from shapely.geometry.base import BaseGeometry

from histozoo.model.sampling import DETECTOR_SIZE_MULTIPLE_PX
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.slides.slide import Pixels, Slide, TileDecodeError
from histozoo.utils.orientation import STORED_ORIENTATION

ROWS_PER_BAND = 64  # of level pixels, so that Pillow's copy of a band fits in the CPU cache

type BlockIndex = tuple[int, int]  # row, column


class Block(NamedTuple):
    pixels: Pixels
    origin: NDArray[np.intp]
    """The (row, column) of the first pixel, in grid pixels."""
    error_message: str | None
    """Why a part of the block could not be read."""


class BlockGrid:
    """A grid of square blocks over `view`, reduced by about `downsample`. Sizes with `_px` are in grid pixels.

    If `is_centred`, the resampled image lies in the middle of its multiple of 16 px. In its canonical orientation, a
    rotated or flipped copy has the same position relative to a network's strides, and so gives the same cells.
    """

    def __init__(
        self,
        slide: CalibratedSlide,
        view: Slide,
        downsample: float,
        block_size_px: int,
        margin_px: int,
        is_centred: bool = True,
    ) -> None:
        is_centred &= slide.is_calibrated  # models of earlier formats keep their grid
        self._level = view.coarsest_level(downsample)
        self._size = view.size
        self.block_size_px = block_size_px
        self.margin_px = margin_px
        level_downsample = view.downsample(self._level)[1]
        # A multiple of 1/16 is exact in floating point, so that resampling is identical in every block.
        self._level_scale = (
            max(round(DETECTOR_SIZE_MULTIPLE_PX * downsample / level_downsample), 1) / DETECTOR_SIZE_MULTIPLE_PX
        )
        self.scale = self._level_scale * level_downsample
        """Full-resolution pixels per grid pixel."""
        level_size = np.array(self._level.size)
        size_px = np.maximum(level_size // self._level_scale, 1).astype(np.intp)
        if is_centred and self._level_scale != 1:
            size_px = np.maximum(size_px - size_px % 2, 1)
        orientation = slide.calibration.orientation if is_centred else STORED_ORIENTATION
        # The order of the axes changes the rounding, and Pillow would choose it from each block's shape.
        self._resize_box = _resize_y_first if orientation.transposes else _resize_x_first
        padding_px = -size_px % DETECTOR_SIZE_MULTIPLE_PX
        self._start_px = (padding_px + np.array([orientation.flips_rows, orientation.flips_columns])) // 2 * is_centred
        self._stop_px = self._start_px + size_px
        cropped_level_px = (level_size - size_px * self._level_scale).clip(0) / 2 * is_centred
        self._level_offset = self._start_px * self._level_scale - cropped_level_px
        # The position of the slide's corner. It is rounded, so that adding it is exact and equal in every block.
        self._offset_px = np.round(self._level_offset / self._level_scale * 256) / 256
        self.block_size = block_size_px * self.scale
        """In full-resolution pixels."""
        self.shape = tuple(math.ceil(stop / block_size_px) for stop in self._stop_px)
        if self._level.tile_size[1] == self._level.size[1]:
            self._level.reserve_cache(math.ceil((block_size_px + 2 * margin_px + 4) * self._level_scale))

    def to_grid(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Convert (x, y) `points` from full-resolution pixels to grid pixels."""
        return points / self.scale + self._offset_px[::-1]

    def get_corner(self, block: Block) -> NDArray[np.float64]:
        """Return the (row, column) of the corner of `block` relative to the slide's corner, in grid pixels."""
        return block.origin - self._offset_px

    def compute_block_indices(self, points: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return the (row, column) of the block that contains each (x, y) point, or of the nearest block."""
        indices = (self.to_grid(points)[:, ::-1] // self.block_size_px).astype(np.intp)
        return indices.clip(0, np.subtract(self.shape, 1))

    def find_blocks_near(self, points: NDArray[np.float64], max_distance: float = 0) -> list[BlockIndex]:
        """Return the blocks within `max_distance` of any (x, y) point, in raster order."""
        block_mask = np.zeros(self.shape, bool)
        for shift in {(x, y) for x in (-max_distance, max_distance) for y in (-max_distance, max_distance)}:
            block_mask[*self.compute_block_indices(points + shift).T] = True
        return _list_blocks(block_mask)

    def find_tissue_blocks(self, tissue: TissueMask) -> list[BlockIndex]:
        return _list_blocks(tissue.sum_rectangles(*self.compute_edges()) > 0.5)

    def find_blocks_in_region(self, region: BaseGeometry) -> list[BlockIndex]:
        y_edges, x_edges = self.compute_edges()
        boxes = shapely.box(x_edges[:-1], y_edges[:-1, None], x_edges[1:], y_edges[1:, None])
        return _list_blocks(shapely.intersects(region, boxes))

    def compute_edges(self) -> list[NDArray[np.float64]]:
        """Return the y and the x coordinates of the blocks' edges, in full-resolution pixels."""
        return [
            np.r_[0, np.arange(1, count) * self.block_size - offset_px * self.scale, length]
            for count, offset_px, length in zip(self.shape, self._offset_px, self._size, strict=True)
        ]

    def read_block(self, index: BlockIndex, has_margin: bool = True) -> Block:
        """Return the part of a block and its margin that lies inside the slide."""
        margin_px = self.margin_px if has_margin else 0
        start_px = np.maximum(np.multiply(index, self.block_size_px) - margin_px, self._start_px)
        stop_px = np.minimum(np.add(index, 1) * self.block_size_px + margin_px, self._stop_px)
        return self.read_region(start_px, stop_px)

    def read_region(self, start_px: NDArray[np.intp], stop_px: NDArray[np.intp]) -> Block:
        """Return the pixels from the (row, column) `start_px` up to `stop_px`, which must lie inside the slide."""
        box = np.minimum(np.array([start_px, stop_px]) * self._level_scale - self._level_offset, self._level.size)
        support = 0 if self._level_scale == 1 else math.ceil(self._level_scale)  # of the resampling kernel
        level_start = np.maximum(np.floor(box[0]).astype(np.intp) - support, 0)
        level_stop = np.minimum(np.ceil(box[1]).astype(np.intp) + support, self._level.size)
        top, left = level_start.tolist()
        height, width = (level_stop - level_start).tolist()
        decode_errors = list[TileDecodeError]()
        pixels = self._level.read(top, left, height, width, decode_errors.append)
        if support:
            pixels = self._resize_box(pixels, box - level_start, stop_px - start_px)
        return Block(pixels, start_px, str(decode_errors[0]) if decode_errors else None)


def _list_blocks(block_mask: NDArray[np.bool_]) -> list[BlockIndex]:
    return [(row, column) for row, column in np.argwhere(block_mask).tolist()]


def _resize_y_first(pixels: Pixels, box: NDArray[np.float64], size: NDArray[np.intp]) -> Pixels:
    (top, left), (bottom, right) = box.tolist()
    height, width = size.tolist()
    image = Image.fromarray(pixels)
    image = image.resize((image.width, height), Image.Resampling.BILINEAR, (0, top, image.width, bottom))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, (left, 0, right, height)))


def _resize_x_first(pixels: Pixels, box: NDArray[np.float64], size: NDArray[np.intp]) -> Pixels:
    (top, left), (bottom, right) = box.tolist()
    height, width = size.tolist()
    resized_rows = Image.new("RGB", (width, len(pixels)), None)
    for band_top in range(0, len(pixels), ROWS_PER_BAND):
        band = Image.fromarray(pixels[band_top : band_top + ROWS_PER_BAND])
        resized_band = band.resize((width, band.height), Image.Resampling.BILINEAR, (left, 0, right, band.height))
        resized_rows.paste(resized_band, (0, band_top))
    return np.asarray(resized_rows.resize((width, height), Image.Resampling.BILINEAR, (0, top, width, bottom)))
