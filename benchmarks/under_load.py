"""The wall time of `train` with fine-tuning: alone, beside a busy loop, and beside a second training.

    python benchmarks/under_load.py DATA [--torch-first]

Run it on an otherwise idle machine. On two cores, fair scheduling gives ratios of 1.5 and 2.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

IMAGE_COUNT = 3
STEP_COUNT = 20


def run_training(directory: Path, should_import_torch_first: bool) -> None:
    """Train on the images in `directory`, and print the seconds per fine-tuning step."""
    if should_import_torch_first:
        import torch  # noqa: F401
    import histozoo

    class StepTimer(histozoo.Monitor):
        @contextmanager
        def display(self, name: str, total: int, unit: str) -> Iterator:
            times = []
            yield lambda _: times.append(time.perf_counter())
            if name.startswith("Fine-tuning"):
                print((times[-1] - times[0]) / (len(times) - 1))

    options = {"cells": True, "fully_marked": True, "mpp": 0.25, "detector_settings": {"steps": STEP_COUNT}}
    histozoo.train(directory, directory.with_name(f"{os.getpid()}.onnx"), monitor=StepTimer(), **options)


def time_trainings(command: list[str], training_count: int, has_busy_loop: bool) -> tuple[float, float]:
    """Return the wall time of `training_count` concurrent runs of `command`, and the slowest time per step."""
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    busy_loop = subprocess.Popen([sys.executable, "-c", f"while {has_busy_loop}: pass"])
    try:
        start_time = time.perf_counter()
        processes = [subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) for _ in range(training_count)]
        step_seconds = max(float(process.communicate()[0]) for process in processes)
        return time.perf_counter() - start_time, step_seconds
    finally:
        busy_loop.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--torch-first", action="store_true", help="import torch before histozoo, as a script may")
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        return run_training(arguments.data, arguments.torch_first)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "images")
        directory.mkdir()
        for annotation_path in sorted((arguments.data / "ki67").glob("*.geojson"))[:IMAGE_COUNT]:
            for path in annotation_path.parent.glob(f"{annotation_path.stem}.*"):
                shutil.copy(path, directory)
        command = [sys.executable, __file__, str(directory), "--train", *["--torch-first"] * arguments.torch_first]
        print("| Load | `train`, s | Ratio | Fine-tuning step, s | Ratio |\n|---|---|---|---|---|")
        idle_times = None
        for load, *parameters in (("None", 1, False), ("A busy loop", 1, True), ("A second training", 2, False)):
            times = time_trainings(command, *parameters)
            idle_times = idle_times or times
            columns = (f"{value:.3g} | {value / idle:.1f}" for value, idle in zip(times, idle_times, strict=True))
            print(f"| {load} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
