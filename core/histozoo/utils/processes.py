"""A parallel map that moves from threads to worker processes if the GIL leaves cores idle.

`multiprocessing` would run the user's script again in each worker. The workers here import only what they unpickle,
and exit when their pipe closes, so none outlives a killed parent.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import IO, Any, cast

from histozoo.utils.parallel import ordered_map
from histozoo.utils.threads import count_available_cores, create_thread_pool, limit_threads

MIN_PROCESS_COUNT = 4  # fewer threads rarely wait for the GIL
THREAD_TRIAL_SECONDS = 1
MIN_THREAD_UTILISATION = 0.85

logger = logging.getLogger(__name__)


def map_with_processes[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None, batch_seconds: float = 0
) -> Generator[Result]:
    """Like `ordered_map`, for a `function` without side effects. Whatever fails in a process is repeated in a thread.

    A process gets consecutive `items` that take about `batch_seconds` together.
    """
    workers = workers or count_available_cores()
    if workers < MIN_PROCESS_COUNT:
        yield from ordered_map(function, items, workers)
        return
    pool = _ProcessPool(function, workers)
    # The processes end first, so that an interruption need not wait for the running batches.
    with create_thread_pool(workers) as threads, closing(pool):
        for results in threads.map(pool.run_batch, pool.iter_batches(items, batch_seconds), buffersize=2 * workers):
            yield from results


class _ProcessPool[Item, Result]:
    """Each thread passes its batch to an idle process, or runs it itself while there is none."""

    def __init__(self, function: Callable[[Item], Result], workers: int) -> None:
        self._function = function
        self._workers = workers
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle_processes: deque[subprocess.Popen[bytes]] = deque()
        self._item_seconds = deque[float](maxlen=4 * workers)
        self._is_ready = False
        self._is_closed = False

    def iter_batches(self, items: Iterable[Item], batch_seconds: float) -> Iterator[list[Item]]:
        """Yield single items until a process is ready. Start the processes if the threads leave cores idle."""
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        has_started = False
        batch_size = 1
        iterator = iter(items)
        while batch := list(islice(iterator, batch_size)):
            yield batch
            seconds = time.perf_counter() - start_time
            is_underused = time.process_time() - start_cpu_time < MIN_THREAD_UTILISATION * self._workers * seconds
            if not has_started and seconds > THREAD_TRIAL_SECONDS and is_underused:
                has_started = True
                self._start_processes()
            if self._is_ready and (durations := self._item_seconds.copy()):
                batch_size = max(int(batch_seconds / max(sum(durations) / len(durations), 1e-3)), 1)

    def run_batch(self, batch: list[Item]) -> list[Result]:
        with suppress(IndexError):
            process = self._idle_processes.popleft()
            if (reply := self._send_request(process, batch)) is not None:
                return cast("list[Result]", reply)
        start_time = time.thread_time()
        results = [self._function(item) for item in batch if not self._is_closed]
        self._item_seconds.append((time.thread_time() - start_time) / len(batch))
        return results

    def close(self) -> None:
        self._is_closed = True
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with suppress(OSError), process:  # which closes the pipes, and waits
                pass

    def _start_processes(self) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        try:
            payload = pickle.dumps(self._function)
            for _ in range(self._workers):
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | variables,
                )
                self._processes.append(process)
                threading.Thread(target=self._send_request, args=(process, payload), daemon=True).start()
        except Exception:
            logger.debug("A worker process could not be started.", exc_info=True)

    def _send_request(self, process: subprocess.Popen[bytes], request: object) -> Any:
        """Return the reply of `process`, which is then idle, or None if it has failed."""
        assert process.stdin
        assert process.stdout
        try:
            _write_message(process.stdin, request)
            reply = pickle.load(process.stdout)
        except Exception:
            logger.debug("A worker process has failed.", exc_info=True)
            process.kill()
            return None
        self._idle_processes.append(process)
        self._is_ready = True
        return reply


def _write_message(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _serve_batches() -> None:
    """Load a pickled function, then apply it to each batch. Any exception ends the process."""
    # Libraries may use the standard streams, so those are replaced by the null device, which is the error stream.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 0)
    os.dup2(2, 1)
    with limit_threads(1):
        function = pickle.loads(pickle.load(requests))
        _write_message(replies, [])
        while True:
            _write_message(replies, [function(item) for item in pickle.load(requests)])


if __name__ == "__main__":
    _serve_batches()
