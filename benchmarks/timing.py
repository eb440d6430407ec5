"""Timing of commands. Callers must import no large module: a child's peak memory starts from its parent's."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HISTOZOO_EXECUTABLE = Path(sys.executable).with_name("histozoo")
CORE_COUNT = len(os.sched_getaffinity(0))


@dataclass
class Timing:
    wall_seconds: float
    cpu_seconds: float
    peak_mb: float
    """The peak memory of the largest process."""


def time_command(command: Sequence[object], output: Path, **variables: object) -> Timing:
    """Delete `output`, the command's output directory, then time `command` with the environment `variables`."""
    shutil.rmtree(output, ignore_errors=True)
    environment = os.environ | {
        name: str(value) for name, value in {"OMP_NUM_THREADS": CORE_COUNT, **variables}.items()
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    log_path = output.with_name("log.txt")
    with log_path.open("w") as log:
        start_seconds = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log_path.read_text())
    return Timing(time.perf_counter() - start_seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def summarise_timings(timings: Sequence[Timing]) -> Timing:
    """Return the median times and the maximum peak memory of `timings`."""
    return Timing(
        statistics.median(timing.wall_seconds for timing in timings),
        statistics.median(timing.cpu_seconds for timing in timings),
        max(timing.peak_mb for timing in timings),
    )


def build_if_missing(path: Path, *command: object) -> Path:
    """Run `command`, which writes `path`, unless `path` exists. Return `path`."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return path
