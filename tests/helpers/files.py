"""Reading result tables, and simulating file system faults."""

import csv
import json
from contextlib import contextmanager

import numpy as np


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_outputs(directory):
    """Return the content of every non-hidden file in `directory` by relative path, with the timings set to 0."""
    files = {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.glob("[!.]*/**/*") if path.is_file()
    }
    summaries = {
        name: json.loads(text) | {"seconds": 0} for name, text in files.items() if name.endswith("summary.json")
    }
    return files | summaries | {path.name: path.read_bytes() for path in directory.glob("*.*") if path.is_file()}


def parse_probabilities(rows):
    return np.array([[float(value) for key, value in row.items() if key.startswith("prob_")] for row in rows])


@contextmanager
def limit_file_size(byte_count):
    """Make writes beyond `byte_count` fail in the kernel, as on a full disk."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def swap_files(first_path, second_path):
    temporary_path = first_path.rename(first_path.with_name("swap"))
    second_path.rename(first_path)
    temporary_path.rename(second_path)
