"""Writing pyramidal TIFF slides for the demo, the tests and the benchmarks."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from histozoo.slides.slide import Pixels
from histozoo.utils.geometry import Size

TILE_SIZE = 256
LEVEL_RATIO = 4
MIN_LEVEL_SIZE = 512


def write_slide(
    path: Path,
    size: Size,
    read_region: Callable[[int, int, int, int], Pixels],
    mpp: float | None,
    compression: str = "jpeg",
) -> None:
    """Write a tiled TIFF pyramid, one tile at a time, with the pixels of `read_region(top, left, height, width)`."""
    with tifffile.TiffWriter(path, bigtiff=size[0] * size[1] > 2**30, ome=False) as writer:
        downsample = 1
        while True:
            next_level = np.empty((-(-size[0] // LEVEL_RATIO), -(-size[1] // LEVEL_RATIO), 3), np.uint8)
            pixels_per_cm = 1e4 / (mpp * downsample) if mpp else 1
            writer.write(
                _iter_tiles(size, read_region, next_level),
                shape=(*size, 3),
                dtype=np.uint8,
                tile=(TILE_SIZE, TILE_SIZE),
                photometric="rgb",
                compression=compression,
                compressionargs={"level": 90} if compression == "jpeg" else None,
                resolution=(pixels_per_cm, pixels_per_cm),
                resolutionunit="CENTIMETER" if mpp else "NONE",
                subfiletype=int(downsample > 1),
                metadata=None,
            )
            size = next_level.shape[:2]
            read_region = make_region_reader(next_level)
            downsample *= LEVEL_RATIO
            if max(size) < MIN_LEVEL_SIZE:
                break


def make_region_reader(pixels: Pixels) -> Callable[[int, int, int, int], Pixels]:
    return lambda top, left, height, width: pixels[top : top + height, left : left + width]


def _iter_tiles(
    size: Size, read_region: Callable[[int, int, int, int], Pixels], next_level: Pixels
) -> Iterator[Pixels]:
    """Yield the tiles of a level, and write their downsampled pixels into `next_level`."""
    for top in range(0, size[0], TILE_SIZE):
        for left in range(0, size[1], TILE_SIZE):
            tile = read_region(top, left, min(TILE_SIZE, size[0] - top), min(TILE_SIZE, size[1] - left))
            reduced_tile = np.asarray(Image.fromarray(tile).reduce(LEVEL_RATIO))
            region = make_region_reader(next_level)(top // LEVEL_RATIO, left // LEVEL_RATIO, *reduced_tile.shape[:2])
            region[:] = reduced_tile
            yield np.pad(tile, ((0, TILE_SIZE - tile.shape[0]), (0, TILE_SIZE - tile.shape[1]), (0, 0)), mode="edge")
