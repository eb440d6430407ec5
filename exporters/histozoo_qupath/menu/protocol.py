"""The request that `HistozooSession.groovy` writes, and the events that it reads from the standard output."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from histozoo import Monitor, UsageError, parse_options
from pydantic import BaseModel, Json

EVENT_PREFIX = "histozoo-event "  # libraries may print other lines

logger = logging.getLogger("histozoo.qupath")


class ImageEntry(BaseModel):
    """An image as QuPath shows it."""

    index: int
    name: str
    path: Path | None = None
    """The file, unless the image is remote or has several URIs."""
    builder: Json[dict[str, Any]]
    """QuPath's `ServerBuilder`: the reader and its arguments, within any rotation and crop."""
    width: int
    height: int
    z_count: int = 1
    pixel_size: tuple[float, float] | None = None
    """The width and height of a pixel, in um."""
    metadata: dict[str, str] = {}
    annotation_path: Path
    """The GeoJSON file of all annotations."""
    selected_ids: list[str] | None = None
    """The annotations to process, or None for the whole image."""
    thumbnail_path: Path | None = None
    """Big-endian float32 samples of the middle z-plane, of shape `[bands, *thumbnail_size]`."""
    thumbnail_size: tuple[int, int] = (0, 0)


class Request(BaseModel):
    action: Literal["list", "run", "train"]
    work_directory: Path
    """A temporary directory, which the script deletes."""
    project_directory: Path | None = None
    images: list[ImageEntry] = []
    model: str = ""
    """The model to run, or an empty string for the cell detector. For training, the name of the new model."""
    task: Literal["cell", "pixel", "tile"] = "cell"
    options: str = ""
    """Further options, as on the command line."""

    def get_output_directory(self, name: Literal["models", "results"]) -> Path:
        return (self.project_directory or self.work_directory) / "histozoo" / name

    def parse_options(self, command: Callable[..., object], *reserved_names: str) -> dict[str, Any]:
        """Return `options` as keywords of `command`. The dialog itself sets those in `reserved_names`."""
        keywords = parse_options(command, self.options)
        for name in reserved_names:
            if name in keywords:
                raise UsageError(f"The dialog sets --{name}. Remove it from the options.")
        return keywords


def send_event(event_type: str, **fields: object) -> None:
    # The line is ASCII, whatever the encoding of the pipe. One call writes it, so threads cannot interleave.
    sys.stdout.write(f"\n{EVENT_PREFIX}{json.dumps({'type': event_type, **fields}, default=str)}\n")
    sys.stdout.flush()


class MessageHandler(logging.Handler):
    has_errors = False

    def emit(self, record: logging.LogRecord) -> None:
        is_error = record.levelno >= logging.ERROR
        self.has_errors |= is_error
        send_event("message", text=("Error: " if is_error else "Warning: ") + record.getMessage())


class EventMonitor(Monitor):
    """Sends the progress of each stage, labelled with `title` or else with the stage's name."""

    def __init__(self, title: str = "") -> None:
        super().__init__()
        self._title = title

    @contextmanager
    def display(self, name: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
        finished_count = 0
        sent_percent = -1

        def advance(step_count: int) -> None:
            nonlocal finished_count, sent_percent
            finished_count += step_count
            percent = 100 * finished_count // max(total, 1)
            if percent != sent_percent:
                sent_percent = percent
                send_event("progress", text=self._title or name, fraction=percent / 100)

        advance(0)
        yield advance
