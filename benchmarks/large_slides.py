"""The time and peak memory of `infer` on a slide of 100,000 x 100,000 px, and on a slide with a million cells.

    python benchmarks/large_slides.py [tiles] [cells] [--cell-side 16384] [--cell-model NAME] [-o benchmark-output]

A child process writes the inputs, since the peak memory of a timed command starts from that of its parent.
"""

import argparse
import json
import multiprocessing
import sys
from functools import partial
from pathlib import Path

from timing import time_command

TILE_SIZE_PX = 256
SLIDE_SIZE_PX = 100_000
MPP = 0.5
CELL_SLIDE_SIZE_PX = 16384
CELL_SPACING_PX = 16
CELL_MPP = 0.75


def write_repeating_slide(path: Path, pattern, size_px: int, mpp: float, tissue_fraction: float) -> None:
    """Write a JPEG pyramid whose top `tissue_fraction` repeats the tile `pattern`. The rest is background."""
    import imagecodecs
    import numpy as np
    import tifffile
    from PIL import Image

    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for downsample in (1, 4, 16, 64):
            tiles_per_row = -(-size_px // (downsample * TILE_SIZE_PX))
            resolution = (1e4 / mpp / downsample,) * 2
            tissue = np.tile(Image.fromarray(pattern).reduce(downsample), (downsample, downsample, 1))
            background_tile = imagecodecs.jpeg8_encode(np.full_like(tissue, 240), 85)
            tissue_tile = imagecodecs.jpeg8_encode(tissue, 85)
            row_tiles = [
                tissue_tile if row < tissue_fraction * tiles_per_row else background_tile
                for row in range(tiles_per_row)
            ]
            writer.write(
                (tile for tile in row_tiles for _ in range(tiles_per_row)),
                shape=(size_px // downsample, size_px // downsample, 3),
                dtype=np.uint8,
                tile=(TILE_SIZE_PX, TILE_SIZE_PX),
                compression="jpeg",
                resolution=resolution,
                resolutionunit="CENTIMETER",
                subfiletype=int(downsample > 1),
                metadata=None,
            )


def prepare_tiles(directory: Path, size_px: int) -> None:
    import histozoo
    import skimage.data

    write_repeating_slide(
        directory / "tiles.tif",
        skimage.data.immunohistochemistry()[:TILE_SIZE_PX, :TILE_SIZE_PX],
        size_px,
        MPP,
        0.5,
    )
    network = histozoo.graph.trace(lambda pixels: pixels.mean((2, 3)).flatten() * (10 / 255), (3, 224, 224))
    (directory / "net.onnx").write_bytes(network.SerializeToString())
    histozoo.wrap(
        directory / "net.onnx", directory / "tiles.onnx", classes=["red", "green", "blue"], mpp=MPP, logits=True
    )


def prepare_cells(directory: Path, size_px: int) -> None:
    import histozoo
    import numpy as np
    import shapely
    from histozoo.cli.demos.neurons import write_class_annotations

    rng = np.random.default_rng(0)
    y, x = np.indices((TILE_SIZE_PX, TILE_SIZE_PX))
    is_dark = (y // CELL_SPACING_PX + x // CELL_SPACING_PX) % 2
    is_in_cell = np.hypot(y % CELL_SPACING_PX - 7.5, x % CELL_SPACING_PX - 7.5) < 5 - is_dark
    density = 0.1 + is_in_cell * (0.7 + 0.4 * is_dark) + rng.normal(0, 0.05, is_in_cell.shape)
    pattern = (240 * 10 ** -(density[..., None].clip(0) * [0.65, 0.7, 0.29])).astype(np.uint8)
    write_repeating_slide(directory / "cells.tif", pattern, size_px, CELL_MPP, 1)
    training_directory = directory / "marked"
    training_directory.mkdir(exist_ok=True)
    write_repeating_slide(training_directory / "field.tif", pattern, 2 * TILE_SIZE_PX, CELL_MPP, 1)
    coordinates = np.argwhere(np.ones((16, 16))) * CELL_SPACING_PX + 8
    labels = is_dark[*coordinates.T]
    annotations = {
        name: shapely.MultiPoint(coordinates[labels == label]) for label, name in enumerate(("pale", "dark"))
    }
    write_class_annotations(training_directory / "field.geojson", annotations)
    histozoo.train(training_directory, directory / "cells.onnx", method="gd-glcm", cells=True, stain="haematoxylin")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=["tiles", "cells"])
    parser.add_argument(
        "--cell-side",
        type=int,
        default=CELL_SLIDE_SIZE_PX,
        help="the cell slide's size in px, unless it already exists",
    )
    parser.add_argument(
        "--cell-model", help="a pretrained cell model, instead of gd-glcm trained on the slide's pattern"
    )
    parser.add_argument("--tile-side", type=int, default=SLIDE_SIZE_PX, help="as --cell-side, for the other slide")
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark-output"))
    arguments = parser.parse_args()
    directory = arguments.output.absolute() / "large-slides"
    directory.mkdir(parents=True, exist_ok=True)
    preparers = {
        "tiles": partial(prepare_tiles, size_px=arguments.tile_side),
        "cells": partial(prepare_cells, size_px=arguments.cell_side),
    }
    print("| Slide | Classified | Wall, s | CPU, s | Peak, MB |\n|---|---|---|---|---|")
    for kind in arguments.kinds:
        if not (directory / f"{kind}.onnx").exists():
            child = multiprocessing.Process(target=preparers[kind], args=[directory])
            child.start()
            child.join()
        model = arguments.cell_model if kind == "cells" and arguments.cell_model else directory / f"{kind}.onnx"
        command = [sys.executable, "-m", "histozoo", "infer", model, directory / f"{kind}.tif"]
        if kind == "cells":
            # At low resolution the uniform pattern would be taken for tinted background.
            command += ["--mask", "none"]
        timing = time_command([*command, "--workers", 2, "-o", directory / kind], directory / kind)
        summary = json.loads((directory / kind / kind / "summary.json").read_text())
        count = summary[kind]
        costs = f"{timing.wall_seconds:.0f} | {timing.cpu_seconds:.0f} | {timing.peak_mb:.0f}"
        print(f"| {summary['width']:,} px square | {count:,} {kind} | {costs} |", flush=True)


if __name__ == "__main__":
    main()
