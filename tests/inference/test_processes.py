"""Worker processes give the results of threads, and their failure changes nothing."""

import gzip
import json
import os
import subprocess
import time
import zlib
from functools import partial

import histozoo
import numpy as np
import pytest
import shapely
from helpers.files import read_outputs
from helpers.models import write_mean_colour_model
from helpers.patches import load_ihc_image
from helpers.slides import save_slide
from histozoo.tasks.cell import outputs
from histozoo.utils import processes
from histozoo.utils.processes import _ProcessPool, map_with_processes


@pytest.fixture
def replies(monkeypatch):
    """Use two processes from the second item on, and collect each reply to a batch. A failure is None."""
    collected_replies = []
    start_processes = _ProcessPool._start_processes
    send_request = _ProcessPool._send_request

    def start_and_wait(pool):
        start_processes(pool)
        while len(pool._idle_processes) < sum(process.poll() is None for process in pool._processes):
            time.sleep(0.01)

    def send_and_record(pool, process, request):
        reply = send_request(pool, process, request)
        if reply != []:
            collected_replies.append(reply)
        return reply

    monkeypatch.setattr(processes, "MIN_PROCESS_COUNT", 2)
    monkeypatch.setattr(processes, "THREAD_TRIAL_SECONDS", 0)
    monkeypatch.setattr(processes, "MIN_THREAD_UTILISATION", np.inf)
    monkeypatch.setattr(_ProcessPool, "_start_processes", start_and_wait)
    monkeypatch.setattr(_ProcessPool, "_send_request", send_and_record)
    return collected_replies


@pytest.mark.slow
@pytest.mark.parametrize("task", ["tile", "cell", "pixel"])
def test_outputs_equal_those_of_one_thread(tmp_path, monkeypatch, replies, task):
    path = save_slide(tmp_path / "slide.tif", np.tile(load_ihc_image()[:300], (1, 3, 1)), 0.5)
    monkeypatch.setattr(outputs, "ROWS_PER_WRITE", 50)
    monkeypatch.setattr("histozoo.inference.executors.PROCESS_BATCH_SECONDS", 0)
    run = {
        "tile": partial(histozoo.infer, write_mean_colour_model(tmp_path)),
        "cell": partial(histozoo.detect, diameter="8um"),
        "pixel": partial(histozoo.measure_stain, stain="dab"),
    }[task]
    run(path, tmp_path / "thread", workers=1)
    assert not replies
    run(path, tmp_path / "processes", workers=2)
    assert None not in replies
    assert {type(reply[0]).__name__ for reply in replies} == {"ChunkResult", *["tuple"] * (task == "cell")}
    assert read_outputs(tmp_path / "processes") == read_outputs(tmp_path / "thread")


def test_order_and_errors(replies):
    assert list(map_with_processes(abs, range(0, -500, -1), 2, batch_seconds=0.02)) == list(range(500))
    assert max(map(len, replies)) > 1
    with pytest.raises(ValueError, match="'text'"):
        list(map_with_processes(int, ["1", "2", "text", "4"], 2))


def test_threads_replace_killed_processes(monkeypatch, replies):
    workers = []
    create_process = subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *args, **kwargs: workers.append(create_process(*args, **kwargs)) or workers[-1]
    )
    results = map_with_processes(abs, range(50), 2)
    assert next(results) == 0
    workers[0].kill()
    assert [next(results) for _ in range(30)] == list(range(1, 31))
    assert None in replies
    results.close()  # as an interruption does
    assert [worker.returncode is not None for worker in workers] == [True, True]


def test_unpicklable_function_runs_in_threads(replies):
    assert set(map_with_processes(lambda _: os.getpid(), range(9), 2)) == {os.getpid()}


def test_short_map_starts_no_process(monkeypatch):
    monkeypatch.setattr(_ProcessPool, "_start_processes", None)
    assert list(map_with_processes(abs, range(50), 16)) == list(range(50))


def test_batches_form_one_gzip_member(tmp_path, monkeypatch):
    monkeypatch.setattr("histozoo.annotations.writing.FEATURES_PER_WRITE", 2)
    path = tmp_path / "points.geojson.gz"
    histozoo.write_annotations(path, [histozoo.Drawn(shapely.Point(x, 0), "cell") for x in range(5)])
    text = zlib.decompress(path.read_bytes(), 16 + zlib.MAX_WBITS)  # which reads only the first member
    assert text == gzip.decompress(path.read_bytes())
    assert [feature["geometry"]["coordinates"][0] for feature in json.loads(text)["features"]] == list(range(5))
