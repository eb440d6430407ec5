"""The time to detect, segment and measure cells, compared with only the networks of InstanSeg and Cellpose.

python benchmarks/detection_speed.py DATA
"""

import argparse
import json
import math
import os
import subprocess
import tempfile
import time
from pathlib import Path

import histozoo
import numpy as np
from histozoo.slides.writing import write_slide
from PIL import Image

BENCHMARK_DIRECTORY = Path(__file__).parent.absolute()
MPP = 0.25
FIELDS_PER_ROW = 8


def time_detection(image_path: Path, output_path: Path, run_count: int) -> tuple[float, int]:
    """Return the minimum CPU seconds from reading the image to writing the polygons, and the cell count."""
    seconds = []
    for _ in range(run_count):
        start_seconds = time.process_time()
        detections = histozoo.detect(image_path, output_path, mpp=MPP, workers=1, monitor=histozoo.Monitor(quiet=True))
        seconds.append(time.process_time() - start_seconds)
    return min(seconds), len(detections.centres)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--peers",
        type=Path,
        default=BENCHMARK_DIRECTORY.parent / ".peers",
        help="the directory of the peers' environments",
    )
    arguments = parser.parse_args()
    images = sorted(path for path in arguments.data.glob("monuseg/*") if path.suffix in (".jpg", ".png", ".tif"))
    fields = [np.asarray(Image.open(path).convert("RGB")) for path in images]
    block = np.vstack([np.hstack(fields[:2]), np.hstack(fields[2:])])
    mosaic = np.tile(block, (FIELDS_PER_ROW // 2, FIELDS_PER_ROW // 2, 1))
    with tempfile.TemporaryDirectory() as directory:
        slide = Path(directory, "slide.tif")
        output = Path(directory, "cells.geojson")
        write_slide(slide, mosaic.shape[:2], lambda y, x, height, width: mosaic[y : y + height, x : x + width], MPP)
        field_seconds, field_cell_count = time_detection(images[0], output, 5)
        slide_seconds, slide_cell_count = time_detection(slide, output, 1)
    command = [
        arguments.peers / "cell-networks/bin/python",
        BENCHMARK_DIRECTORY / "peers/run_cell_networks.py",
        images[0],
    ]
    peer_output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
    field_megapixels, slide_megapixels = (math.prod(pixels.shape[:2]) / 1e6 for pixels in (fields[0], mosaic))
    print(f"| A field of {field_cell_count} cells | CPU s per megapixel | Relative to histozoo |\n|---|---|---|")
    for name, seconds in {"histozoo": field_seconds, **json.loads(peer_output.splitlines()[-1])}.items():
        print(f"| {name} | {seconds / field_megapixels:.3f} | {seconds / field_seconds:.1f} |")
    print(
        f"{slide_megapixels:.0f} megapixels with {slide_cell_count:,} cells: "
        f"{slide_seconds / slide_megapixels:.3f} CPU s per megapixel"
    )


if __name__ == "__main__":
    main()
