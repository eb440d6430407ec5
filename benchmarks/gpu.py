"""`infer` and `detect` on a GPU, beside the usual recipe: OpenSlide in a torch DataLoader, under float16 autocast.

    python benchmarks/gpu.py [resnet18] [vit-s] [vit-l] [detector] [--size 49152] [-o benchmark-output]

The networks have random weights, and both sides load and warm up theirs before the timing starts. histozoo's time
includes the tissue mask and every output file. The recipe gets its coordinates from histozoo, and writes nothing.
"""

import argparse
import csv
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import histozoo
import numpy as np
import openslide
import skimage.data
import torch
from histozoo.builtin.detectors.unet import WEIGHTS_PATH, Unet
from histozoo.builtin.detectors.unet.fine_tuning.network import from_onnx
from histozoo.cells.decoding import decode_maps
from histozoo.cells.search import BLOCK_SIZE_PX
from histozoo.model.devices import find_gpu_error
from histozoo_timm.layers import replace_layers
from large_slides import MPP, TILE_SIZE_PX, write_repeating_slide
from peers.nets import CLASS_COUNT, build_network
from timing import CORE_COUNT

PATCH_SIZE_PX = 224
BATCH_SIZE = 128
CELL_DIAMETER = f"{Unet.pixels_across * MPP:g}um"  # at which the detector needs no resampling
MONITOR = histozoo.Monitor(quiet=True)
UTILISATION_COMMAND = "nvidia-smi --id=0 --query-gpu=utilization.gpu --format=csv,noheader,nounits --loop-ms=100"


class SlideRegions(torch.utils.data.Dataset):
    """Square uint8 regions of a slide. Each worker process opens the slide itself."""

    def __init__(self, path: Path, corners: list[tuple[int, int]], size_px: int) -> None:
        self._path = path
        self._corners = corners
        self._size_px = size_px
        self._slide = None

    def __len__(self) -> int:
        return len(self._corners)

    def __getitem__(self, index: int) -> torch.Tensor:
        self._slide = self._slide or openslide.OpenSlide(self._path)
        region = self._slide.read_region(self._corners[index], 0, (self._size_px, self._size_px))
        return torch.from_numpy(np.array(region.convert("RGB")))


def iter_recipe_outputs(network: Callable, regions: SlideRegions, batch_size: int) -> Iterator[np.ndarray]:
    loader = torch.utils.data.DataLoader(
        regions, batch_size, num_workers=CORE_COUNT, pin_memory=True, multiprocessing_context="fork"
    )
    for batch in loader:
        with torch.inference_mode(), torch.autocast("cuda", torch.float16):
            outputs = network(batch.cuda(non_blocking=True).permute(0, 3, 1, 2).float())
        yield outputs.float().cpu().numpy()


def measure_run[Result](run: Callable[[], Result]) -> tuple[Result, str, float]:
    """Return the result of `run`, the mean utilisation of the GPU as text, and the wall time in seconds."""
    with subprocess.Popen(UTILISATION_COMMAND.split(), stdout=subprocess.PIPE, text=True) as sampler:
        start_seconds = time.perf_counter()
        try:
            result = run()
        finally:
            sampler.terminate()
        seconds = time.perf_counter() - start_seconds
        return result, f"{np.mean(list(map(int, sampler.stdout.read().split()))):.0f}%", seconds


def compare_runs(name: str, run_histozoo: Callable, run_recipe: Callable[[], int], unit: str) -> None:
    """Print a table row. `run_recipe` returns the number of tiles or blocks."""
    (summary,), utilisation, seconds = measure_run(run_histozoo)
    assert (summary.device, summary.precision) == ("cuda", "float16"), summary
    count, recipe_utilisation, recipe_seconds = measure_run(run_recipe)
    overhead_seconds = seconds - summary.seconds["tiles"]
    print(
        f"| {name} | {count:,} {unit} | {seconds:.1f} s, {utilisation} | {overhead_seconds:.1f} s "
        f"| {recipe_seconds:.1f} s, {recipe_utilisation} | {recipe_seconds / seconds:.1f}x |",
        flush=True,
    )


def write_model(name: str, model_path: Path) -> None:
    """Export the network `name` with the layers that the timm plugin uses."""
    network = build_seeded_network(name)
    replace_layers(network, 32)
    network_path = model_path.with_stem(f"{name}-bare")
    network_path.write_bytes(histozoo.graph.from_torch(network, (3, PATCH_SIZE_PX, PATCH_SIZE_PX)).SerializeToString())
    classes = [f"class{index}" for index in range(CLASS_COUNT)]
    histozoo.wrap(network_path, model_path, classes=classes, mpp=MPP, std=[1], logits=True)
    network_path.unlink()


def build_seeded_network(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    return build_network(name)


def benchmark_tiles(name: str, slide: Path, directory: Path) -> None:
    model_path = directory / f"{name}.onnx"
    if not model_path.exists():
        write_model(name, model_path)
    model = histozoo.load(model_path, device="cuda")
    model.classify(np.zeros((BATCH_SIZE, PATCH_SIZE_PX, PATCH_SIZE_PX, 3), np.uint8))
    network = build_seeded_network(name).cuda()

    def classify(images: torch.Tensor) -> torch.Tensor:
        return network(images / 255).softmax(1)

    def run_recipe() -> int:
        with (directory / "results" / slide.stem / "tiles.csv").open() as file:
            corners = [(int(row["x"]), int(row["y"])) for row in csv.DictReader(file)]
        return sum(map(len, iter_recipe_outputs(classify, SlideRegions(slide, corners, PATCH_SIZE_PX), BATCH_SIZE)))

    list(iter_recipe_outputs(classify, SlideRegions(slide, [(0, 0)] * BATCH_SIZE, PATCH_SIZE_PX), BATCH_SIZE))
    compare_runs(
        name, partial(histozoo.infer, model, slide, directory / "results", monitor=MONITOR), run_recipe, "tiles"
    )


def benchmark_detector(slide: Path, directory: Path) -> None:
    """The recipe stops at label images, which it decodes in threads. `detect` also traces and measures the cells."""
    network = from_onnx(WEIGHTS_PATH.read_bytes()).cuda()
    starts = range(-Unet.margin, openslide.OpenSlide(slide).dimensions[0] - Unet.margin, BLOCK_SIZE_PX)
    corners = [(x, y) for y in starts for x in starts]

    def run_recipe(corners: list[tuple[int, int]]) -> int:
        regions = SlideRegions(slide, corners, BLOCK_SIZE_PX + 2 * Unet.margin)
        all_maps = iter_recipe_outputs(lambda images: network(images).sigmoid(), regions, 1)
        return sum(1 for _ in histozoo.ordered_map(lambda maps: decode_maps(maps[0]), all_maps))

    detect = partial(histozoo.detect, diameter=CELL_DIAMETER, mask="none", device="cuda", monitor=MONITOR)
    cpu_seconds = measure_run(partial(detect, slide, directory / "results-cpu", device="cpu", overwrite=True))[2]
    print(f"| detector on the CPU alone | | {cpu_seconds:.1f} s | | | |")
    detect(skimage.data.immunohistochemistry(), mpp=MPP)
    run_recipe(corners[:1])
    compare_runs("detector", partial(detect, slide, directory / "results"), partial(run_recipe, corners), "blocks")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["resnet18", "vit-s", "vit-l", "detector"])
    parser.add_argument("--size", type=int, default=49152, help="the slide's size in px; a quarter for the detector")
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark-output"))
    arguments = parser.parse_args()
    if cause := find_gpu_error(0):
        parser.exit(1, f"This benchmark needs a GPU, but {cause}.\n")
    directory = arguments.output / "gpu"
    directory.mkdir(parents=True, exist_ok=True)
    pattern = skimage.data.immunohistochemistry()[:TILE_SIZE_PX, :TILE_SIZE_PX]
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, {CORE_COUNT} cores. Wall time and mean GPU utilisation.\n")
    print("| Network | Input | histozoo | Of which mask and outputs | Recipe | Speed-up |\n|---|---|---|---|---|---|")
    for name in arguments.names:
        shutil.rmtree(directory / "results", ignore_errors=True)
        slide = directory / "slide.tif"
        if name == "detector":
            write_repeating_slide(slide, pattern, arguments.size // 4, MPP, 1)
            benchmark_detector(slide, directory)
        else:
            write_repeating_slide(slide, pattern, arguments.size, MPP, 0.9)
            benchmark_tiles(name, slide, directory)


if __name__ == "__main__":
    main()
