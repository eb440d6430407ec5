"""The time of `infer` compared with WSInfer, TIAToolbox and LazySlide, on the same slide with the same weights.

python benchmarks/slide_speed.py DATA [near-free] [resnet18] [vit-s] [profile] [vgg16-svm] [start-up] [stain]
    [--once] [--against PEER...] [--area FRACTION]

On a busy machine, prefix it with `taskset -c 0`, so that threads that spin while they wait add no CPU time.
"""

import argparse
import csv
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from timing import CORE_COUNT, HISTOZOO_EXECUTABLE, Timing, build_if_missing, summarise_timings, time_command

BENCHMARK_DIRECTORY = Path(__file__).parent.absolute()
SLIDE_SIZE_PX = 12288
PATCH_SIZE_PX = 224
MPP = 0.5
ROUND_COUNT = 3
PEERS = ("lazyslide", "wsinfer", "tiatoolbox")
VIT_SETTINGS = {"backbone": "timm/vit_small_patch16_224.dino", "blocks": 1, "patch_tokens": "false"}
WARM_UP_AREA_FRACTION = 0.02
PEER_SETTINGS = ((0, 8), (2, 32))  # workers and batch size
# Prints the maximum difference from a tool's probabilities. LazySlide's grid starts at the tissue, so the model is
# run again on each tool's tile coordinates.
MAX_DIFFERENCE_SCRIPT = """
import json, sys, histozoo, numpy
corners, probabilities = zip(*json.load(sys.stdin))
level = histozoo.open_slide(sys.argv[2]).levels[0]
patches = numpy.stack([level.read(int(y), int(x), 224, 224) for x, y in corners])
print(abs(histozoo.load(sys.argv[1]).classify(patches)[0] - probabilities).max())
"""


class SpeedBenchmark:
    def __init__(
        self,
        tile_directory: Path,
        directory: Path,
        peer_directory: Path,
        peer_names: Sequence[str],
        area_fraction: float,
        is_single_round: bool,
    ) -> None:
        self.tile_directory = tile_directory
        self.directory = directory
        self.peer_directory = peer_directory
        self.peer_names = peer_names
        self.area_fraction = area_fraction
        self.round_count = 1 if is_single_round else ROUND_COUNT
        self.peer_settings = PEER_SETTINGS[:1] if is_single_round else PEER_SETTINGS
        # Without a registry file, WSInfer tries to download one.
        (directory / ".wsinfer-zoo").mkdir(parents=True, exist_ok=True)
        (directory / ".wsinfer-zoo/wsinfer-zoo-registry.json").write_text('{"models": {}}')

    def prepare_slide(self, area_fraction: float = 1) -> Path:
        path = self.directory / f"area-{area_fraction}" / "slide.svs"
        size_px = round(SLIDE_SIZE_PX * area_fraction**0.5)
        return build_if_missing(
            path, sys.executable, BENCHMARK_DIRECTORY / "kather_slide.py", self.tile_directory, path, "--side", size_px
        )

    def prepare_model(self, network_name: str) -> Path:
        path = self.directory / f"{network_name}.onnx"
        return build_if_missing(path, sys.executable, BENCHMARK_DIRECTORY / "networks.py", self.tile_directory, path)

    def prepare_int8_model(self, model: Path, area_fraction: float = 0.1) -> Path:
        path = self.directory / f"{model.stem}-int8.onnx"
        return build_if_missing(
            path,
            HISTOZOO_EXECUTABLE,
            "optimize",
            model,
            "--data",
            self.prepare_slide(area_fraction),
            "--mpp",
            MPP,
            "-o",
            path,
        )

    def time_histozoo(self, model: Path, area_fraction: float = 1) -> Timing:
        output = self.directory / model.stem
        return time_command(
            [HISTOZOO_EXECUTABLE, "infer", model, self.prepare_slide(area_fraction), "-o", output], output
        )

    def time_peer(
        self, name: str, network_name: str, area_fraction: float, worker_count: int, batch_size: int
    ) -> Timing:
        output = self.directory / name
        bin_directory = self.peer_directory / name / "bin"
        slide = self.prepare_slide(area_fraction)
        weights = self.prepare_model(network_name).with_suffix(".pth")
        torchscript_path = self.directory / f"{network_name}.pt"
        if name != "lazyslide":
            build_if_missing(
                torchscript_path,
                self.peer_directory / "wsinfer/bin/python",
                BENCHMARK_DIRECTORY / "peers/nets.py",
                weights,
                torchscript_path,
            )
        if name != "wsinfer":
            script = BENCHMARK_DIRECTORY / f"peers/run_{name}.py"
            return time_command(
                [bin_directory / "python", script, weights, slide, output, worker_count, batch_size], output
            )
        class_count = len(next(iter(self.read_probabilities(network_name).values())))
        classes = [f"class{index}" for index in range(class_count)]
        config = {
            "spec_version": "1.0",
            "architecture": network_name,
            "num_classes": class_count,
            "class_names": classes,
            "patch_size_pixels": PATCH_SIZE_PX,
            "spacing_um_px": MPP,
            "transform": [{"name": "ToTensor"}],
        }
        config_path = self.directory / "config.json"
        config_path.write_text(json.dumps(config))
        command = [bin_directory / "wsinfer", "run", "-i", slide.parent, "-b", batch_size]
        command += ["-n", max(worker_count, 1), "--speedup"]  # WSInfer fails with 0 workers
        command += ["--model-path", torchscript_path, "--config", config_path, "-o", output]
        return time_command(command, output, HOME=self.directory)

    def read_probabilities(self, name: str) -> dict[tuple[float, ...], list[float]]:
        """Return the probabilities that the tool `name` wrote, by the coordinates of each tile's corner."""
        (path,) = (self.directory / name).glob("model-outputs-csv/*.csv" if name == "wsinfer" else "**/tiles.csv")
        with path.open() as file:
            rows = list(csv.reader(file))
        columns = [index for index, column_name in enumerate(rows[0]) if column_name.startswith("prob_")]
        if columns:
            rows = rows[1:]
        else:  # the peers' scripts write no header
            columns = list(range(2, len(rows[0])))
        return {(float(row[0]), float(row[1])): [float(row[index]) for index in columns] for row in rows}

    def warm_up_peer(self, name: str) -> None:
        """Run the peer `name` once, untimed, since its first run compiles its modules."""
        marker_path = self.directory / f"{name}.warm"
        if not marker_path.exists():
            self.time_histozoo(self.prepare_model("near-free"), WARM_UP_AREA_FRACTION)
            self.time_peer(name, "near-free", WARM_UP_AREA_FRACTION, *PEER_SETTINGS[0])
            marker_path.touch()

    def compare_with_peers(self, network_name: str, peer_names: Sequence[str] = ()) -> None:
        peer_names = peer_names or self.peer_names
        area_fraction = self.area_fraction
        model = self.prepare_model(network_name)
        models = [model] if network_name == "near-free" else [model, self.prepare_int8_model(model)]
        if network_name != "near-free":
            models.append(self.prepare_model(f"{network_name}-pruned"))
        for name in peer_names:
            self.warm_up_peer(name)
        runs: dict[str, Callable[[], Timing]] = {
            path.stem: partial(self.time_histozoo, path, area_fraction) for path in models
        }
        timings = {name: [run()] for name, run in runs.items()}
        print(timings, flush=True)
        for name in peer_names:
            trials = {
                setting: self.time_peer(name, network_name, area_fraction, *setting) for setting in self.peer_settings
            }
            best_setting = min(trials, key=lambda setting: trials[setting].wall_seconds)
            runs[name] = partial(self.time_peer, name, network_name, area_fraction, *best_setting)
            timings[name] = [trials[best_setting]]
            print(name, "by workers and batch size:", trials, flush=True)
        for _ in range(self.round_count - 1):
            for name, run in runs.items():
                timings[name].append(run())
        columns = "Tiles | Wall, s | CPU, s | CPU ms per tile | Peak, MB | Maximum difference"
        print(f"\n| {network_name} | {columns} |\n{'|---' * 7}|")
        for name, tool_timings in timings.items():
            tiles = self.read_probabilities(name)
            timing = summarise_timings(tool_timings)
            complete_tiles = [
                tile for tile in tiles.items() if max(tile[0]) + PATCH_SIZE_PX <= SLIDE_SIZE_PX * area_fraction**0.5
            ]
            command = [sys.executable, "-c", MAX_DIFFERENCE_SCRIPT, model, self.prepare_slide(area_fraction)]
            sample = complete_tiles[:: len(complete_tiles) // 20]
            max_difference = float(subprocess.check_output(command, input=json.dumps(sample), text=True))
            print(f"| {name} | {_format_costs(timing, len(tiles))} | {max_difference:.1g} |", flush=True)

    def compare_vit(self) -> None:
        """Compare LazySlide with both `infer` and `embed`, since its run is a call of its feature extraction."""
        self.compare_with_peers("vit-s", ["lazyslide"])
        model = self.prepare_model("vit-s")
        output = self.directory / "embed"
        tile_count = len(self.read_probabilities("vit-s"))
        extractor = ["--extractor", "timm", *(f"--set={key}={value}" for key, value in VIT_SETTINGS.items())]
        sources = {"embed --extractor": extractor, "embed --model, int8": ["--model", self.prepare_int8_model(model)]}
        cache = self.directory / "cache"
        shutil.rmtree(cache, ignore_errors=True)
        run = partial(time_command, output=output, HISTOZOO_CACHE=cache)
        first_timing = run(
            [HISTOZOO_EXECUTABLE, "embed", self.prepare_slide(self.area_fraction), "-o", output, *extractor]
        )
        print(f"| embed --extractor, the first time | {_format_costs(first_timing, tile_count)} | |", flush=True)
        for name, source in sources.items():
            command = [HISTOZOO_EXECUTABLE, "embed", self.prepare_slide(self.area_fraction), "-o", output, *source]
            timing = summarise_timings([run(command) for _ in range(self.round_count)])
            print(f"| {name} | {_format_costs(timing, tile_count)} | |", flush=True)

    def profile_models(self) -> None:
        models = []
        for network_name in ("resnet18", "vit-s"):
            model = self.prepare_model(network_name)
            models += [model, self.prepare_int8_model(model)]
        subprocess.run([sys.executable, BENCHMARK_DIRECTORY / "operators.py", *models], check=True)

    def compare_vgg16_svm(self) -> None:
        """Compare with torch and scikit-learn. Both fit on a tenth of the tiles, and run on a quarter-area slide."""
        subset_directory = self.directory / "some-tiles"
        model = self.directory / "vgg16-svm.onnx"
        script = BENCHMARK_DIRECTORY / "peers/run_torch_svm.py"
        if not subset_directory.exists():
            for tile in sorted(self.tile_directory.glob("*/*"))[::10]:
                (subset_directory / tile.parent.name).mkdir(parents=True, exist_ok=True)
                (subset_directory / tile.parent.name / tile.name).symlink_to(tile)
        train_options = ["--method", "vgg16-svm", "--no-optimize", "--mpp", MPP, "-o", model]
        build_if_missing(model, HISTOZOO_EXECUTABLE, "train", subset_directory, *train_options)
        svm = self.directory / "svm.pickle"
        build_if_missing(svm, sys.executable, script, "fit", subset_directory, svm)
        timings = {path.stem: self.time_histozoo(path, 0.25) for path in (model, self.prepare_int8_model(model, 0.25))}
        table = self.directory / "vgg16-svm-int8/slide/tiles.csv"
        output = self.directory / "torch"
        timings["torch"] = time_command([sys.executable, script, svm, self.prepare_slide(0.25), table, output], output)
        with table.open() as file:
            pairs = list(zip(csv.DictReader(file), (output / "classes.txt").read_text().split(), strict=True))
        agreement = sum(row["class"] == name for row, name in pairs) / len(pairs)
        print(f"\n{len(pairs)} tiles, {agreement:.1%} with the same class", *timings.items(), sep="\n")

    def time_measure_stain(self) -> None:
        """Compare `measure-stain` with the near-free tile model, both at 1 um/px."""
        network = self.prepare_model("near-free").with_stem("near-free-bare")
        model = self.directory / "near-free-1um.onnx"
        wrap_options = ["--classes", "a,b,c", "--logits", "--mpp", 1, "-o", model]
        build_if_missing(model, HISTOZOO_EXECUTABLE, "wrap", network, *wrap_options)
        output = self.directory / "stain"
        commands = {"near-free": ["infer", model], "measure-stain": ["measure-stain", "--stain", "dab"]}
        print("| Command | Slide, um/px | CPU, s | Peak, MB |")
        for mpp in (MPP, 1):
            arguments = [self.prepare_slide(self.area_fraction), "--mpp", mpp, "-o", output]
            rounds = [
                [time_command([HISTOZOO_EXECUTABLE, *command, *arguments], output) for command in commands.values()]
                for _ in range(self.round_count)
            ]
            for name, timings in zip(commands, zip(*rounds, strict=True), strict=True):
                timing = summarise_timings(timings)
                print(f"| {name} | {mpp} | {timing.cpu_seconds:.1f} | {timing.peak_mb:.0f} |", flush=True)

    def time_start_up(self) -> None:
        for argument in ("--help", "methods", "models"):
            timings = [time_command([HISTOZOO_EXECUTABLE, argument], self.directory / "none") for _ in range(5)]
            print(argument, summarise_timings(timings))


def _format_costs(timing: Timing, tile_count: int) -> str:
    cpu_ms_per_tile = 1000 * timing.cpu_seconds / tile_count
    return (
        f"{tile_count} | {timing.wall_seconds:.1f} | {timing.cpu_seconds:.1f} "
        f"| {cpu_ms_per_tile:.1f} | {timing.peak_mb:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "parts", nargs="*", default=["near-free", "resnet18", "vit-s", "profile", "vgg16-svm", "start-up"]
    )
    parser.add_argument("--once", action="store_true", help="run one round, with one setting for each peer")
    parser.add_argument("--against", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument(
        "--area", type=float, default=1, help=f"the slide's area, as a fraction of {SLIDE_SIZE_PX} x {SLIDE_SIZE_PX} px"
    )
    parser.add_argument(
        "--peers",
        type=Path,
        default=BENCHMARK_DIRECTORY.parent / ".peers",
        help="the directory of the peers' environments",
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark-output"))
    arguments = parser.parse_intermixed_args()
    tile_directory = arguments.data.absolute() / "kather2016"
    directory = arguments.output.absolute() / "speed"
    benchmark = SpeedBenchmark(
        tile_directory, directory, arguments.peers.absolute(), arguments.against, arguments.area, arguments.once
    )
    print(f"{CORE_COUNT} cores")
    special_parts = {
        "vit-s": benchmark.compare_vit,
        "profile": benchmark.profile_models,
        "vgg16-svm": benchmark.compare_vgg16_svm,
        "start-up": benchmark.time_start_up,
        "stain": benchmark.time_measure_stain,
    }
    for part in arguments.parts:
        if part in special_parts:
            special_parts[part]()
        else:
            benchmark.compare_with_peers(part)


if __name__ == "__main__":
    main()
