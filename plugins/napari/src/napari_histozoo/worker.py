"""Runs jobs in a separate process, so that they can neither freeze nor crash the window.

A thread is not enough: loading a network holds the GIL for seconds, and torch's LLVM crashes alongside Mesa's.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any

import histozoo

type Job = Callable[[histozoo.Monitor], Any]
type MessageSender = Callable[[str, Any], None]

PROGRESS_INTERVAL_SECONDS = 0.3
CRASH_MESSAGE = "The background process stopped unexpectedly, perhaps for lack of memory. Nothing is lost. Try again."
LOW_PRIORITY_FLAG = "--low-priority"


class Worker:
    """The GUI's handle on a worker process.

    `messages` receives pairs of type and payload. A job's last message is "returned", "failed" or "cancelled".
    """

    def __init__(self, is_urgent: bool) -> None:
        self.messages = deque[tuple[str, Any]]()
        self.is_busy = False
        self._requests = SimpleQueue[bytes | None]()  # a pickled job, or None to cancel
        command = [sys.executable, "-P", "-m", __name__]
        if not is_urgent:
            command.append(LOW_PRIORITY_FLAG)
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        for target in (self._write_requests, self._read_messages):
            threading.Thread(target=target, daemon=True).start()

    @classmethod
    def get_idle(cls, is_urgent: bool) -> Worker:
        """Return the oldest idle worker, whose caches are the fullest. Start a new one if all are busy."""
        workers = _WORKERS[is_urgent]
        workers[:] = [worker for worker in workers if worker._process.poll() is None]  # noqa: SLF001
        if all(worker.is_busy for worker in workers):
            workers.append(cls(is_urgent))
        return next(worker for worker in workers if not worker.is_busy)

    def start(self, job: Job) -> deque[tuple[str, Any]]:
        """Start `job`, which must be picklable, and return the queue of its messages."""
        request = pickle.dumps(job)
        self.messages = deque()
        self.is_busy = True
        self._requests.put(request)
        return self.messages

    def cancel(self, messages: object, *, force: bool = False) -> None:
        """Cancel the job whose queue is `messages`, if it is still running. `force` kills the process."""
        if messages is not self.messages or not self.is_busy:
            return
        if force:
            self._process.kill()
        else:
            self._requests.put(None)

    def _write_requests(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            while True:
                pickle.dump(self._requests.get(), self._process.stdin)
                self._process.stdin.flush()

    def _read_messages(self) -> None:
        assert self._process.stdout
        try:
            while True:
                message_type, payload = pickle.load(self._process.stdout)
                messages = self.messages
                self.is_busy = message_type not in ("returned", "failed", "cancelled")
                messages.append((message_type, payload))
        except Exception:
            self._process.kill()
            self._process.wait()
            self.messages.append(("failed", CRASH_MESSAGE))


_WORKERS = defaultdict[bool, list[Worker]](list)


class ForwardingMonitor(histozoo.Monitor):
    def __init__(self, send: MessageSender) -> None:
        super().__init__(on_findings=lambda predictions: send("predictions", predictions))
        self._send = send
        self._stages = list[list[Any]]()
        self._last_sent_time = 0.0

    @contextmanager
    def display(self, name: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
        # A stage is its name, its total step count and its completed step count.
        stage: list[Any] = ["Classifying" if unit in ("tile", "block") else name, total, 0]

        def advance_stage(step_count: int) -> None:
            stage[2] += step_count
            if time.monotonic() > self._last_sent_time + PROGRESS_INTERVAL_SECONDS:
                self._last_sent_time = time.monotonic()
                # Among nested stages, the outermost with several steps gives the overall progress.
                self._send("progress", next((other for other in self._stages if other[1] > 1), stage))

        self._stages.append(stage)
        try:
            advance_stage(0)
            yield advance_stage
        finally:
            self._stages = [other for other in self._stages if other is not stage]
            if not self._stages:
                self._send("progress", ("", 0, 0))


class WarningForwarder(logging.Handler):
    def __init__(self, send: MessageSender) -> None:
        super().__init__(logging.WARNING)
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send("warning", record.getMessage())


def serve_jobs() -> None:
    """Run the jobs from standard input in sequence, and exit when the GUI process closes it."""
    # Use private descriptors: libraries print, and on Windows some hang on import while standard input is being read.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1):
        os.dup2(null_descriptor, descriptor)
    jobs = SimpleQueue[tuple[bytes, ForwardingMonitor]]()
    send_lock = threading.Lock()

    def send_message(message_type: str, payload: object) -> None:
        message = pickle.dumps((message_type, payload))
        with send_lock:
            replies.write(message)
            replies.flush()

    def read_requests() -> None:
        monitor = ForwardingMonitor(send_message)
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                if request := pickle.load(requests):
                    monitor = ForwardingMonitor(send_message)
                    jobs.put((request, monitor))
                else:
                    monitor.cancel()
        os._exit(0)

    if LOW_PRIORITY_FLAG in sys.argv and sys.platform != "win32":
        os.nice(5)
    logging.getLogger("histozoo").addHandler(WarningForwarder(send_message))
    threading.Thread(target=read_requests, daemon=True).start()
    while True:
        request, monitor = jobs.get()
        try:
            job = pickle.loads(request)
            with histozoo.limit_threads():
                send_message("returned", job(monitor))
        except histozoo.Cancelled:
            send_message("cancelled", "Cancelled.")
        except (histozoo.HistozooError, OSError) as error:
            send_message("failed", str(error))
        except Exception as error:
            traceback.print_exc()
            send_message("failed", repr(error))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, BrokenPipeError):
        serve_jobs()
