"""Fault tolerance of `infer`: SIGKILL, a full disk, concurrent runs, and the loss of a Dask worker."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import distributed
import histozoo
import numpy as np
import pytest
from helpers.commands import run_cli
from helpers.files import read_outputs, read_table
from helpers.models import write_mean_colour_model
from helpers.patches import load_ihc_image
from helpers.slides import save_slide
from histozoo import HistozooError
from histozoo.results import directories
from histozoo.tasks.tile import slide
from PIL import Image

# Each line on stdin holds an output directory and a delay in seconds. A forked child runs `infer` and is killed after
# the delay, unless that is 0. The script then prints the child's exit code and the elapsed seconds.
KILL_SCRIPT = """
import os, signal, sys, time, histozoo, histozoo.inference.infer
histozoo.inference.journal.COMMIT_INTERVAL_SECONDS = 0.01
for line in sys.stdin:
    output, delay = line.split()
    started = time.perf_counter()
    if not (child := os.fork()):
        histozoo.infer(*sys.argv[1:], output)
        os._exit(0)
    if float(delay):
        time.sleep(float(delay))
        os.kill(child, signal.SIGKILL)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), time.perf_counter() - started, flush=True)
"""


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """A model, a directory of two slides, and the outputs of an uninterrupted run on them."""
    directory = tmp_path_factory.mktemp("cohort")
    (directory / "slides").mkdir()
    save_slide(directory / "slides/a.tif", np.tile(load_ihc_image(), (5, 6, 1)), 0.5)
    save_slide(directory / "slides/b.tif", np.tile(load_ihc_image(), (3, 2, 1)), 0.346)
    model = write_mean_colour_model(directory)
    histozoo.infer(model, directory / "slides", directory / "out")
    return model, directory / "slides", read_outputs(directory / "out")


@pytest.fixture
def chunk_sizes(monkeypatch):
    """A list that receives the tile count of each processed chunk."""
    sizes = []
    original_process_tiles = slide.process_tiles

    def record_chunk(*arguments):
        sizes.append(len(arguments[2]))
        return original_process_tiles(*arguments)

    monkeypatch.setattr(slide, "process_tiles", record_chunk)
    return sizes


class InterruptingMonitor(histozoo.Monitor):
    """Calls `action` once, after `tile_count` tiles. The default action cancels the run."""

    def __init__(self, tile_count, action=None):
        super().__init__()
        self.remaining_tile_count = tile_count
        self.action = action or self.cancel

    @contextmanager
    def display(self, name, total, unit):
        def on_progress(step_count):
            was_pending = self.remaining_tile_count > 0
            if unit == "tile":
                self.remaining_tile_count -= step_count
            if was_pending and self.remaining_tile_count <= 0:
                self.action()

        yield on_progress


@pytest.mark.slow
def test_resume_after_kill(cohort, tmp_path):
    model, slide_directory, expected = cohort
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", KILL_SCRIPT, model, slide_directory], **pipes) as process:

        def run_and_kill(output_directory, delay_seconds):
            print(output_directory, delay_seconds, file=process.stdin, flush=True)
            return map(float, process.stdout.readline().split())

        _, full_run_seconds = run_and_kill(tmp_path / "timed", 0)
        rng = np.random.default_rng(0)
        kill_count = 0
        for attempt in range(100):
            output_directory = tmp_path / str(attempt)
            exit_code, _ = run_and_kill(output_directory, rng.uniform(0.02, 1) * full_run_seconds)
            assert exit_code in (0, -signal.SIGKILL)
            # Every file that is visible in a slide's result directory is complete.
            assert all(
                expected[name] == content for name, content in read_outputs(output_directory).items() if "/" in name
            )
            histozoo.infer(model, slide_directory, output_directory)
            assert read_outputs(output_directory) == expected
            assert not list(output_directory.glob(".work/*.sqlite*"))
            if exit_code != 0:
                kill_count += 1
            if kill_count == 20:
                break
    assert kill_count == 20


@pytest.mark.parametrize("overwrite", [False, True])
def test_resume_skips_finished_tiles(cohort, tmp_path, chunk_sizes, overwrite):
    model, slide_directory, expected = cohort
    tile_count = sum(expected[f"{name}/summary.json"]["tiles"] for name in "ab")
    with pytest.raises(histozoo.Cancelled):
        histozoo.infer(
            model, slide_directory, tmp_path, monitor=InterruptingMonitor(tile_count - 100), overwrite=overwrite
        )
    assert [row["status"] for row in read_table(tmp_path / "summary.csv")] == ["done", "unfinished"]
    assert not (tmp_path / "b").exists()
    chunk_sizes.clear()
    histozoo.infer(model, slide_directory, tmp_path, overwrite=overwrite, workers=3)
    assert 0 < sum(chunk_sizes) <= 100
    assert read_outputs(tmp_path) == expected


def test_resume_discards_corrupt_or_mismatched_journal(cohort, tmp_path):
    model, slide_directory, expected = cohort
    for options in ({}, {"overlap": 0.5}):
        with pytest.raises(histozoo.Cancelled):
            histozoo.infer(model, slide_directory, tmp_path, monitor=InterruptingMonitor(500), **options)
        if not options:
            (path,) = tmp_path.glob(".work/*.sqlite")
            path.write_bytes(path.read_bytes()[:5000])
    histozoo.infer(model, slide_directory, tmp_path)
    assert read_outputs(tmp_path) == expected


def test_resume_discards_journal_of_other_chunk_size(cohort, tmp_path, monkeypatch):
    model, slide_directory, expected = cohort
    with pytest.raises(histozoo.Cancelled):
        histozoo.infer(model, slide_directory, tmp_path, monitor=InterruptingMonitor(500))
    monkeypatch.setattr(slide, "MIN_CHUNK_COUNT", 4)
    histozoo.infer(model, slide_directory, tmp_path)
    assert read_outputs(tmp_path) == expected


@pytest.mark.parametrize("rename_count", range(1, 10, 2))
def test_resume_after_interrupted_overwrite(cohort, tmp_path, monkeypatch, rename_count):
    model, slide_directory, expected = cohort
    histozoo.infer(model, slide_directory / "b.tif", tmp_path, mask="none")
    original_rename = Path.rename
    renamed_paths = []

    def rename_or_interrupt(path, target):
        if len(renamed_paths) == rename_count:
            raise KeyboardInterrupt
        renamed_paths.append(original_rename(path, target))

    with monkeypatch.context() as scoped_monkeypatch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        scoped_monkeypatch.setattr(Path, "rename", rename_or_interrupt)
        histozoo.infer(model, slide_directory / "b.tif", tmp_path, overwrite=True)
    assert not (tmp_path / "b/summary.json").exists()
    histozoo.infer(model, slide_directory, tmp_path)
    assert read_outputs(tmp_path) == expected


@pytest.mark.parametrize("max_file_bytes", [100, 20_000, 2_060_000])
def test_resume_after_full_disk(cohort, tmp_path, max_file_bytes):
    model, slide_directory, expected = cohort

    def set_file_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    process = run_cli("infer", model, slide_directory, "-o", tmp_path, preexec_fn=set_file_size_limit)
    assert process.returncode == 1
    assert "disk is full" in process.stderr
    assert "Traceback" not in process.stderr
    assert not (tmp_path / "a").exists()
    histozoo.infer(model, slide_directory, tmp_path)
    assert read_outputs(tmp_path) == expected


def test_concurrent_runs_split_work(cohort, tmp_path, chunk_sizes):
    model, slide_directory, expected = cohort
    command = [sys.executable, "-m", "histozoo", "infer", model, slide_directory, "-o", tmp_path]
    processes = []

    def start_second_run():
        processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        assert "Another run is working on" in processes[0].stderr.readline()

    histozoo.infer(model, slide_directory, tmp_path, monitor=InterruptingMonitor(500, start_second_run))
    assert processes[0].communicate()[1] == ""
    assert processes[0].returncode == 0
    assert sum(chunk_sizes) == expected["a/summary.json"]["tiles"]
    assert read_outputs(tmp_path) == expected


def test_same_name_slides_in_separate_runs(cohort, tmp_path):
    for name, pixels in (("x", load_ihc_image()), ("y", load_ihc_image()[:256])):
        (tmp_path / name).mkdir()
        save_slide(tmp_path / name / "HE.tif", pixels, 0.5)
    for name, overwrite in (("x", False), ("y", True), ("x", False), ("y", False)):
        histozoo.infer(cohort[0], tmp_path / name, tmp_path / "out", mask="none", overwrite=overwrite)
    rows = read_table(tmp_path / "out/summary.csv")
    assert [(row["name"], row["tiles"]) for row in rows] == [
        ("HE", "64"),
        (directories.add_path_hash("HE", tmp_path / "y/HE.tif"), "32"),
    ]


def test_slide_exception_is_isolated_and_recorded(cohort, tmp_path, monkeypatch):
    model, slide_directory, _ = cohort
    failing_slide = save_slide(tmp_path / "<img src=x> #1.tif", load_ihc_image(), 0.5)
    with monkeypatch.context() as scoped_monkeypatch:
        original_process_tiles = slide.process_tiles

        def process_or_raise(*arguments):
            if arguments[1].slide.path == failing_slide:
                raise ZeroDivisionError("division by zero")
            return original_process_tiles(*arguments)

        scoped_monkeypatch.setattr(slide, "process_tiles", process_or_raise)
        histozoo.infer(model, [failing_slide, slide_directory / "b.tif"], tmp_path / "out")
    histozoo.infer(model, slide_directory / "a.tif", tmp_path / "out")
    assert [row["status"] for row in read_table(tmp_path / "out/summary.csv")] == ["failed", "done", "done"]
    histozoo.infer(model, failing_slide, tmp_path / "out")
    page = (tmp_path / "out/contact-sheet.html").read_text()
    assert "3 done" in page
    assert page.count("<img") == 3
    assert 'src="./%3Cimg%20src%3Dx%3E%20%231/overview.png"' in page


@pytest.mark.slow
def test_dask_worker_loss_matches_local_results(cohort, tmp_path):
    model, slide_directory, expected = cohort
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        worker_pid = min(client.run(os.getpid).values())
        address = cluster.scheduler_address
        monitor = InterruptingMonitor(300, lambda: os.kill(worker_pid, signal.SIGKILL))
        histozoo.infer(model, slide_directory, tmp_path / "a", scheduler=address, monitor=monitor)
        assert read_outputs(tmp_path / "a") == expected
        assert worker_pid not in client.run(os.getpid).values()

        client.wait_for_workers(2)
        with distributed.get_task_stream(client) as tasks:
            histozoo.infer(model, slide_directory / "a.tif", tmp_path / "b", scheduler=address)
        assert len({task["worker"] for task in tasks.data}) == 2


def test_dask_invalid_scheduler_address(cohort, tmp_path):
    with pytest.raises(HistozooError, match="No Dask scheduler"):
        histozoo.infer(*cohort[:2], tmp_path, scheduler="nonsense://127.0.0.1")


def test_parallel_images_match_serial_results(tmp_path):
    image_directory = tmp_path / "photos"
    image_directory.mkdir()
    for index in range(10):
        Image.fromarray(load_ihc_image()[index * 20 :][:200, :260]).save(
            image_directory / f"{'Aa'[index % 2]}{index // 2}.png"
        )
    (image_directory / "broken.png").write_bytes((image_directory / "A0.png").read_bytes()[:20])
    model = write_mean_colour_model(tmp_path)
    for name, workers in (("together", None), ("in turn", 1)):
        summaries = histozoo.infer(model, image_directory, tmp_path / name, mpp=0.5, workers=workers)
        assert sorted(summary.status for summary in summaries) == ["done"] * 10 + ["failed"]
    for path in [tmp_path / "in turn/summary.csv", *tmp_path.glob("in turn/*/tiles.csv")]:
        assert path.read_bytes() == (tmp_path / "together" / path.relative_to(tmp_path / "in turn")).read_bytes()
