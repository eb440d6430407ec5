"""The fractions of a slide's processing that are serial or hold the GIL, and the speed-up that they allow on 16 cores.

    python benchmarks/parallel_shares.py COMMAND ARGUMENTS...

COMMAND is `infer`, `detect` or `measure-stain`, without `-o`. It runs with one worker, and its start-up and imports are
excluded. A CPU timer samples the serial fraction, and py-spy, which must be installed, samples the GIL.
"""

import multiprocessing
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from traceback import walk_stack

SAMPLES_PER_SECOND = 30
PROJECTED_CORE_COUNT = 16
# The functions that are mapped over the workers.
PARALLEL_PATTERN = re.compile(
    r"\b(process_chunk|reduce_block|format_records|_search_group|store_window|_write_reduced_chunk) "
)


def classify_stack(stack: str) -> str:
    if "_run_slide " not in stack or "importlib" in stack:
        return "start-up"
    return "parallel" if PARALLEL_PATTERN.search(stack) else "serial"


def run_command(arguments: list[str], connection: Connection) -> None:
    """Run the command, and send its CPU seconds by kind. Unlike py-spy's wall clock, they do not depend on the load."""
    from histozoo import cli

    seconds = Counter()

    def record_sample(_, frame) -> None:
        stack = ";".join(f"{entry.f_code.co_name} {entry.f_code.co_filename}" for entry, _ in walk_stack(frame))
        seconds[classify_stack(stack)] += time.process_time() - seconds.total()

    signal.signal(signal.SIGPROF, record_sample)
    signal.setitimer(signal.ITIMER_PROF, 0.01, 0.01)
    sys.argv[1:] = arguments
    connection.send(None)
    try:
        cli.main()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send(seconds)


def count_parallel_samples(path: Path) -> int:
    samples = (line.rsplit(" ", 1) for line in path.read_text().splitlines())
    return sum(int(count) for stack, count in samples if classify_stack(stack) == "parallel")


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as directory:
        receiver, sender = multiprocessing.Pipe()
        arguments = [*sys.argv[1:], "--workers", "1", "-o", f"{directory}/output"]
        process = multiprocessing.Process(target=run_command, args=(arguments, sender))
        process.start()
        receiver.recv()
        command = f"py-spy record --nonblocking -f raw -r {SAMPLES_PER_SECOND} -p {process.pid}".split()
        profilers = [
            subprocess.Popen([*command, "-o", f"{directory}/{name}", *flags], stdout=subprocess.DEVNULL)
            for name, flags in (("all", []), ("gil", ["--gil"]))
        ]
        seconds = receiver.recv()
        process.join()
        for profiler in profilers:
            profiler.wait()
        gil_fraction = count_parallel_samples(Path(directory, "gil")) / count_parallel_samples(Path(directory, "all"))
    slide_seconds = seconds["serial"] + seconds["parallel"]
    serial_fraction = seconds["serial"] / slide_seconds
    gil_fraction *= 1 - serial_fraction
    speed_up = 1 / (serial_fraction + (1 - serial_fraction) / PROJECTED_CORE_COUNT)
    print(f"| CPU, s | Serial | Parallel, holding the GIL | Projection for {PROJECTED_CORE_COUNT} processes |")
    print(f"| {slide_seconds:.1f} | {serial_fraction:.1%} | {gil_fraction:.1%} | {speed_up:.1f} |")


if __name__ == "__main__":
    main()
