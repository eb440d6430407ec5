"""Build the manual's figures from the demos: python scripts/build_demo_figures.py"""

import tempfile
from contextlib import chdir
from pathlib import Path

import histozoo
from PIL import Image

FIGURE_DIRECTORY = Path(__file__).absolute().parents[1] / "docs/pictures"
MAX_SIZE_PX = 1400
FRAME_SIZE_PX = 384
# Each figure's source, relative to the demo directory.
SOURCE_PATHS = {
    "cells": "counts/animal6/overview.png",
    "tissue": "measured/slide/overview.png",
    "deciding-tiles": "diagnoses/slide21/deciding-tiles.png",
    "top-tiles": "diagnoses/slide21/top-tiles.png",
    "ihc": "ihc/preview/tumour1/overview.png",
    "intensities": "ihc/preview/tumour1/intensities.png",
}


def save_frame_figure(cell_results: str, tissue_results: str) -> None:
    """Save a counting frame of cells beside a frame of test points."""
    figure = Image.new("RGB", (2 * FRAME_SIZE_PX + 20, FRAME_SIZE_PX), "white")
    for index, results in enumerate([cell_results, tissue_results]):
        sample = histozoo.sample_frames(results, f"frames-{index}", count=10, frame_size="256px")
        images = (Image.open(path).crop((0, 0, FRAME_SIZE_PX, FRAME_SIZE_PX)) for path in sample.images)
        least_grey_image = min(images, key=lambda image: image.histogram()[128])
        figure.paste(least_grey_image, (index * (FRAME_SIZE_PX + 20), 0))
    figure.save(FIGURE_DIRECTORY / "frames.jpg", quality=90, subsampling=0)


def main() -> None:
    with tempfile.TemporaryDirectory() as demo_directory, chdir(demo_directory):
        for options in ({}, {"cells": True}, {"slides": True}):
            histozoo.demo(".", **options)
        histozoo.demo("ihc", ihc=True)
        histozoo.train("drawn", "tissue.onnx", pixels=True)
        histozoo.infer("tissue.onnx", "slide.tif", "measured")
        for name, path in SOURCE_PATHS.items():
            image = Image.open(path).convert("RGB")
            image.thumbnail((MAX_SIZE_PX, MAX_SIZE_PX))
            image.save(FIGURE_DIRECTORY / f"{name}.jpg", quality=85)
        histozoo.detect("sections", "detected", diameter="12um")
        histozoo.measure_stain("slide.tif", "stained", stain="dab")
        save_frame_figure("detected", "stained")


if __name__ == "__main__":
    main()
