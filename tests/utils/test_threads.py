"""CPU limits, and the thread pools of native libraries."""

import os
import subprocess
import sys

import histozoo
import numpy as np
import pytest
from histozoo.utils import threads
from histozoo.utils.threads import PASSIVE_WAIT_VARIABLES, count_available_cores, read_cpu_quota
from PIL import Image
from threadpoolctl import threadpool_info

# Prints the CPU time that other threads use while the main thread sleeps between parallel operations.
TORCH_FIRST_SCRIPT = """
import torch, histozoo
torch.set_num_threads(3)
with histozoo.limit_threads(2):
    print(torch.get_num_threads(), int(torch.ones(2**17).sum()))
print(torch.get_num_threads())
"""


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "800000 100000"}, 2),
        ("2:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": "500", "cpu,cpuacct/cpu.cfs_period_us": "999"}, 1),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        (None, {}, None),
    ],
)
def test_read_cpu_quota(tmp_path, groups, files, expected):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert read_cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(("affinity", "quota", "expected"), [(64, 4, 4), (2, 4, 2), (64, None, 64)])
def test_core_count_is_smallest_limit(monkeypatch, affinity, quota, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: affinity)
    monkeypatch.setattr(threads, "read_cpu_quota", lambda: quota)
    assert count_available_cores() == expected


def test_limit_reaches_pool_threads_and_ends_with_block():
    initial_state = count_available_cores(), threadpool_info()
    with histozoo.limit_threads(7), histozoo.limit_threads():
        assert set(histozoo.ordered_map(lambda _: count_available_cores(), range(4))) == {7}
        assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {1}
    assert (count_available_cores(), threadpool_info()) == initial_state


def test_workers_option_limits_training(tmp_path):
    core_counts = set()

    class RecordingMonitor(histozoo.Monitor):
        def check(self, activity):
            core_counts.add(count_available_cores())

    rng = np.random.default_rng(0)
    for index in range(8):
        directory = tmp_path / "data" / "ab"[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(directory / f"{index}.png")
    histozoo.features(
        tmp_path / "data", tmp_path / "out.csv", extractor="haralick", workers=5, monitor=RecordingMonitor()
    )
    assert core_counts == {5}


@pytest.mark.slow
def test_limit_reaches_torch_imported_first():
    """`benchmarks/under_load.py --torch-first` measures whether its threads then sleep."""
    variables = {name: value for name, value in os.environ.items() if name not in PASSIVE_WAIT_VARIABLES}
    output = subprocess.check_output([sys.executable, "-c", TORCH_FIRST_SCRIPT], env=variables, text=True)
    assert output.split() == ["2", str(2**17), "3"]
