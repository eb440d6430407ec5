"""The time and memory of commands on small and large inputs, to check that their cost grows at most linearly.

python benchmarks/scaling.py DATA [formats] [training] [commands] [-m METHOD]... [-o benchmark-output]
"""

import argparse
import multiprocessing
from collections.abc import Iterator, Sequence
from itertools import cycle, islice, product
from pathlib import Path

from protocols import METHODS
from timing import HISTOZOO_EXECUTABLE, time_command

NETWORK_METHODS = ("cmb-cnn", "tfts-lstm")
EPOCH_COUNT = 4
MODEL = "gd-glcm.kather2016"
SLIDE_SIZE_PX = 6144
GROUP_PATTERN = r"HE-(\d+)"
PATCH_COUNTS = (5000, 50_000)
Command = tuple[str, list[object]]


def prepare_inputs(data_directory: Path, directory: Path) -> None:
    import histozoo
    import numpy as np
    import tifffile
    from histozoo.slides.writing import make_region_reader, write_slide
    from kather_slide import assemble_slide
    from PIL import Image

    assemble_slide(data_directory / "kather2016", directory / "jpeg.svs", SLIDE_SIZE_PX)
    pixels = histozoo.open_slide(directory / "jpeg.svs").levels[0].read(0, 0, SLIDE_SIZE_PX, SLIDE_SIZE_PX)
    resolution_tags = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(directory / "strips.tif", pixels, compression="lzw", rowsperstrip=16, **resolution_tags)
    tifffile.imwrite(
        directory / "jpeg2000.tif",
        pixels,
        compression="jpeg2000",
        compressionargs={"level": 40},
        tile=(256, 256),
        **resolution_tags,
    )
    write_slide(
        directory / "40x.tif",
        (2 * SLIDE_SIZE_PX, 2 * SLIDE_SIZE_PX),
        make_region_reader(pixels.repeat(2, 0).repeat(2, 1)),
        0.25,
    )

    rng = np.random.default_rng(0)
    tiles = sorted(data_directory.glob("kather2016/*/*"))
    # Each patch is cropped at a random offset, so that few are duplicates.
    for patch_count in PATCH_COUNTS:
        for index, tile in enumerate(islice(cycle(rng.permutation(tiles)), patch_count)):
            class_directory = directory / f"{patch_count}-patches" / tile.parent.name
            class_directory.mkdir(parents=True, exist_ok=True)
            y, x = rng.integers(150 - 48, size=2).tolist()
            Image.open(tile).crop((x, y, x + 48, y + 48)).save(class_directory / f"{index}-{tile.stem}.bmp")
    for tile in tiles[::20]:
        class_directory = directory / "few-tiles" / tile.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / tile.name).symlink_to(tile)


def iter_format_commands(directory: Path, _: Sequence[str]) -> Iterator[Command]:
    for name in ("jpeg.svs", "jpeg2000.tif", "strips.tif", "40x.tif"):
        yield f"`infer`, {name}", ["infer", MODEL, directory / name]
    yield "`infer --overlap 0.5`, jpeg.svs", ["infer", MODEL, directory / "jpeg.svs", "--overlap", 0.5]
    yield "`detect`, jpeg.svs", ["detect", directory / "jpeg.svs"]


def iter_training_commands(directory: Path, methods: Sequence[str]) -> Iterator[Command]:
    for method, patch_count in product(methods, PATCH_COUNTS):
        options = [directory / f"{patch_count}-patches", "--method", method, "--group", GROUP_PATTERN]
        if method in NETWORK_METHODS:
            options += ["--set", f"epochs={EPOCH_COUNT}"]
        yield f"`train`, {method}, {patch_count:,} patches", ["train", *options]
        yield f"`evaluate`, {method}, {patch_count:,} patches", ["evaluate", *options, "--folds", 2]


def iter_method_commands(directory: Path, methods: Sequence[str]) -> Iterator[Command]:
    for method in methods:
        yield f"`train`, {method}", ["train", directory / "few-tiles", "--method", method]
        yield f"`predict`, {method}", ["predict", f"{method}.kather2016", directory / "few-tiles"]
        yield f"`infer`, {method}", ["infer", f"{method}.kather2016", directory / "jpeg.svs"]
        yield f"`export`, {method}", ["export", f"{method}.kather2016", "--to", "qupath"]


def main() -> None:
    parts = {"formats": iter_format_commands, "training": iter_training_commands, "commands": iter_method_commands}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("-m", "--method", action="append", help="for training and commands; by default all")
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark-output"))
    arguments = parser.parse_intermixed_args()
    directory = arguments.output.absolute() / "scaling"
    directory.mkdir(parents=True, exist_ok=True)
    if not (directory / "few-tiles").exists():
        child = multiprocessing.Process(target=prepare_inputs, args=[arguments.data.absolute(), directory])
        child.start()
        child.join()
    print("| Command | Wall, s | CPU, s | Peak, MB |\n|---|---|---|---|")
    output_directory = directory / "output"
    output_names = {"train": "model.onnx", "predict": "table.csv", "detect": "cells.geojson"}
    for part in arguments.parts:
        for label, command in parts[part](directory, arguments.method or METHODS):
            output_path = output_directory / output_names.get(str(command[0]), "results")
            variables = {"HISTOZOO_CACHE": output_directory / "cache"} if command[0] in ("train", "evaluate") else {}
            timing = time_command([HISTOZOO_EXECUTABLE, *command, "-o", output_path], output_directory, **variables)
            print(
                f"| {label} | {timing.wall_seconds:.1f} | {timing.cpu_seconds:.1f} | {timing.peak_mb:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
