"""Time hotspots, distances and margins in CPU seconds, on a simulated map of three convoluted tissue classes.

python benchmarks/spatial.py [--cells 1000000]
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import shapely
from histozoo.annotations.distances import RegionDistances
from histozoo.annotations.margins import add_margins
from histozoo.annotations.regions import Roi
from histozoo.annotations.tracing import trace_labels
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.tasks.cell.hotspots import find_hotspots
from scipy.ndimage import gaussian_filter

MAP_SIZE = 1000
SLIDE_SIZE_PX = 32_000
MPP = 0.5


def time_call[Result](name: str, function: Callable[[], Result]) -> Result:
    start_time = time.process_time()
    result = function()
    print(f"{name}: {time.process_time() - start_time:.1f} s", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1_000_000)
    cell_count = parser.parse_args().cells
    rng = np.random.default_rng(0)
    coarse_noise, fine_noise = rng.normal(size=(2, 3, MAP_SIZE, MAP_SIZE))
    scores = 20 * gaussian_filter(coarse_noise, (0, 30, 30)) + gaussian_filter(fine_noise, (0, 3, 3))
    edges = np.linspace(0, SLIDE_SIZE_PX, MAP_SIZE + 1)
    shapes = trace_labels(scores.argmax(axis=0).astype(np.int32), edges, edges)
    roi = Roi(dict(zip("abc", shapes.values(), strict=True)), covers_tissue=True)
    print(f"{shapely.get_num_coordinates(list(shapes.values())).sum():,} vertices, {cell_count:,} cells")
    centres = rng.uniform(0, SLIDE_SIZE_PX, (cell_count, 2))
    centres = centres[np.lexsort((centres[:, 0], centres[:, 1] // 2048))]  # as a slide's chunks give them
    members = time_call("Assigning cells to regions", lambda: roi.find_members(centres))
    time_call("Distances", lambda: RegionDistances(roi).measure_points(centres, members))
    # Evenly mixed cells are the slowest case, since no part of the slide can be skipped.
    time_call("Hotspot", lambda: find_hotspots(centres, rng.random((cell_count, 1)) < 0.3, 500))
    tissue = TissueMask.from_slide_size((SLIDE_SIZE_PX, SLIDE_SIZE_PX))
    time_call("Margins of 500 um for one class", lambda: add_margins(roi, ["a"], 500 / MPP, tissue))


if __name__ == "__main__":
    main()
