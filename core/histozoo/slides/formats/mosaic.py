"""A level that is assembled from overlapping fields of view."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from histozoo.slides.raw_image import RawLevel
from histozoo.slides.slide import TileDecodeError
from histozoo.utils.geometry import Size

TILE_SIZE = 1024

type Boxes = NDArray[np.int64]
"""The top, left, bottom and right of each field."""


def make_mosaic_level(
    path: Path,
    size: Size,
    get_boxes: Callable[[int, int], Boxes],
    read_field: Callable[[int, int, int, slice, slice], tuple[np.ndarray, NDArray[np.bool_] | None]],
    scanned_boxes: Boxes,
) -> RawLevel:
    """Return a level in which later fields cover earlier ones.

    `get_boxes` takes a z index and a channel. `read_field` takes those, a field's index, and slices of its rows and
    columns. It returns their samples and a mask of the valid pixels, or None if all are valid.
    """
    tile_size = (
        size
        if len(scanned_boxes) == 1 and max(size) <= 4 * TILE_SIZE
        else (min(size[0], TILE_SIZE), min(size[1], TILE_SIZE))
    )

    def find_overlaps(field_boxes: Boxes, row: int, column: int) -> list[tuple[int, list[slice], list[slice]]]:
        corner = np.multiply((row, column), tile_size)
        starts = np.maximum(field_boxes[:, :2], corner)
        stops = np.minimum(field_boxes[:, 2:], corner + level.get_tile_extent(row, column))

        def get_slices(index: int, origin: np.ndarray) -> list[slice]:
            return list(map(slice, starts[index] - origin, stops[index] - origin, strict=True))

        field_indices = np.flatnonzero((starts < stops).all(axis=1)).tolist()
        return [
            (index, get_slices(index, corner), get_slices(index, field_boxes[index, :2])) for index in field_indices
        ]

    def decode(row: int, column: int, z_index: int, channel: int) -> np.ndarray | None:
        tile = None
        for index, tile_slices, field_slices in find_overlaps(get_boxes(z_index, channel), row, column):
            try:
                samples, valid_mask = read_field(z_index, channel, index, *field_slices)
                if tile is None:
                    tile = np.zeros((*level.get_tile_extent(row, column), samples.shape[2]), samples.dtype)
                np.copyto(tile[*tile_slices], samples, where=True if valid_mask is None else valid_mask[..., None])
            except Exception as error:  # each codec has its own exception types
                raise TileDecodeError.from_position(path, row * tile_size[0], column * tile_size[1], error) from None
        return tile

    def compute_scanned_mask(row: int, column: int) -> NDArray[np.bool_]:
        mask = np.zeros(level.get_tile_extent(row, column), bool)
        for _, tile_slices, _ in find_overlaps(scanned_boxes, row, column):
            mask[*tile_slices] = True
        return mask

    level = RawLevel(size, tile_size, decode, compute_scanned_mask if len(scanned_boxes) > 1 else None)
    return level
