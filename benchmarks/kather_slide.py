"""Assemble a pyramidal JPEG slide from Kather tiles: a disc that covers half its area, with one class per sector.

python benchmarks/kather_slide.py KATHER_DIRECTORY slide.svs [--side 12288]
"""

import argparse
from pathlib import Path

import numpy as np
import tifffile
from histozoo.slides.writing import write_slide
from PIL import Image

TILE_SIZE_PX = 150
BACKGROUND_TILE = np.full((TILE_SIZE_PX, TILE_SIZE_PX, 3), 242, np.uint8)


def assemble_slide(tile_directory: Path, path: Path, size_px: int, mpp: float = 0.5) -> None:
    class_directories = sorted(directory for directory in tile_directory.iterdir() if "EMPTY" not in directory.name)
    tiles_by_class = [
        [np.asarray(Image.open(file)) for file in sorted(directory.iterdir())] for directory in class_directories
    ]

    def get_tile(row: int, column: int) -> np.ndarray:
        y = (row + 0.5) * TILE_SIZE_PX / size_px - 0.5
        x = (column + 0.5) * TILE_SIZE_PX / size_px - 0.5
        if np.pi * (x * x + y * y) > 0.5:
            return BACKGROUND_TILE
        sector_tiles = tiles_by_class[int((np.arctan2(y, x) / (2 * np.pi) % 1) * len(tiles_by_class))]
        return sector_tiles[(row * 7919 + column * 104729) % len(sector_tiles)]

    def read_region(top: int, left: int, height: int, width: int) -> np.ndarray:
        rows = range(top // TILE_SIZE_PX, (top + height - 1) // TILE_SIZE_PX + 1)
        columns = range(left // TILE_SIZE_PX, (left + width - 1) // TILE_SIZE_PX + 1)
        block = np.vstack([np.hstack([get_tile(row, column) for column in columns]) for row in rows])
        return block[top % TILE_SIZE_PX :, left % TILE_SIZE_PX :][:height, :width]

    temporary_path = path.with_suffix(".plain")
    write_slide(temporary_path, (size_px, size_px), read_region, mpp)
    copy_as_aperio(temporary_path, path, mpp)
    temporary_path.unlink()


def copy_as_aperio(source: Path, path: Path, mpp: float) -> None:
    """Copy `source` to `path` in Aperio's layout, whose second page is a thumbnail.

    TIAToolbox reads the pixel size only from a scanner's header.
    """
    options = {"description": f"Aperio Image Library\n|AppMag = 20|MPP = {mpp}", "metadata": None, "photometric": "rgb"}
    with tifffile.TiffFile(source) as tiff, tifffile.TiffWriter(path, bigtiff=tiff.is_bigtiff) as writer:
        for page in tiff.pages:
            tiles = (
                data for data, _ in tiff.filehandle.read_segments(page.dataoffsets, page.databytecounts, sort=False)
            )
            writer.write(tiles, shape=page.shape, dtype="u1", tile=page.tile, compression="jpeg", **options)
            if page.index == 0:
                writer.write(tiff.pages[-1].asarray(), **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiles", type=Path)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--side", type=int, default=12288, help="the slide's width and height in px")
    arguments = parser.parse_args()
    assemble_slide(arguments.tiles, arguments.slide, arguments.side)


if __name__ == "__main__":
    main()
