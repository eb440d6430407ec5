"""Progress reporting and cancellation of long-running jobs."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from histozoo.utils.errors import Cancelled

ProgressCallback = Callable[[int], object]


class Monitor:
    """Draws progress bars on a terminal and lets another thread cancel the job.

    To show progress elsewhere, subclass it and override `display`. During `infer`, `on_findings` is called with the
    predictions for tiles or cells as they are computed.

    Examples
    --------
    >>> monitor = histozoo.Monitor(quiet=True)
    >>> with monitor.stage("Counting", total=3, unit="slide") as advance:
    ...     advance(3)
    >>> monitor.cancel()  # a job that was given `monitor=monitor` raises `Cancelled` at its next step
    """

    def __init__(self, *, quiet: bool = False, on_findings: Callable[[Any], object] | None = None) -> None:
        self.quiet = quiet
        self.on_findings = on_findings
        self._cancel_event = threading.Event()

    def cancel(self) -> None:
        """Make the job raise `Cancelled` at its next step."""
        self._cancel_event.set()

    def check(self, activity: str) -> None:
        """Raise `Cancelled` if `cancel` has been called. The message names `activity`."""
        if self._cancel_event.is_set():
            raise Cancelled(f"Cancelled during: {activity}.")

    @contextmanager
    def stage(self, name: str, total: int, unit: str) -> Iterator[ProgressCallback]:
        """Start a stage of `total` steps. Call the yielded function with the number of steps just completed."""
        with self.display(name, total, unit) as update_display:

            def advance(steps: int) -> None:
                self.check(name)
                update_display(steps)

            yield advance

    @contextmanager
    def display(self, name: str, total: int, unit: str) -> Iterator[ProgressCallback]:
        """Display the progress of one stage. Stages may nest, and may end before `total`."""
        # `sys.stderr` is None in a process without a console.
        if self.quiet or not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty()):
            yield lambda _: None
            return
        with _get_progress_bar_class()(desc=name, total=total, unit=unit, leave=False) as bar:
            yield bar.update


@cache
def _get_progress_bar_class() -> Any:
    """Return a tqdm subclass with a thread lock. The default multiprocessing lock starts a resource tracker process."""
    from tqdm import tqdm

    class ProgressBar(tqdm):  # type: ignore[type-arg]
        pass

    ProgressBar.set_lock(threading.RLock())
    return ProgressBar
