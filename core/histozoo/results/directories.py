"""The result directory of each slide. A result is finished exactly when its `summary.json` exists."""

import hashlib
import io
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from pydantic import ValidationError

from histozoo.results.summary import RESULT_FORMAT_VERSION, ResultKey, SlideMetadata, SlideSummary
from histozoo.slides.discovery import get_display_path, strip_extensions
from histozoo.slides.scenes import get_main_file
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import write_atomically
from histozoo.utils.progress import Monitor
from histozoo.utils.provenance import get_histozoo_version

SUMMARY_FILE_NAME = "summary.json"
STALE_MARKER = ".stale"
AREA_FILE_NAME = ".area.npz"
OUTPUT_FILE_NAMES = (
    "tiles.csv",
    "cells.csv",
    "probabilities.ome.zarr",
    "probabilities.ome.tif",
    "labels.ome.zarr",
    "objects.geojson.gz",
    "overview.png",
    "intensities.png",
    "hotspots.geojson",
    "deciding-tiles.csv",
    "deciding-tiles.png",
    "top-tiles.png",
    AREA_FILE_NAME,
    STALE_MARKER,
    SUMMARY_FILE_NAME,
)
WORK_DIRECTORY_NAME = ".work"
LOCK_POLL_SECONDS = 0.5

logger = logging.getLogger(__name__)


class ResultLayout(NamedTuple):
    """How a slide's result is stored: the suffix of its name, and the function that reads its metadata."""

    suffix: str
    read: Callable[[Path], SlideMetadata | None]


def choose_result_names(
    slides: Sequence[Path],
    output_directory: Path,
    reserved_names: Sequence[str] = (),
    layout: ResultLayout | None = None,
) -> list[str]:
    """Return each slide's name without its extensions. Slides that share a name get a hash of their path appended.

    A slide keeps the directory that it has from an earlier run.
    """
    names = []
    for slide_path in slides:
        file = get_display_path(slide_path)
        base_name = strip_extensions(slide_path.name if get_main_file(slide_path) != slide_path else file.stem)
        names.append(base_name if file == slide_path else f"{base_name}-{slide_path.name}")
    name_counts = Counter(names)
    unavailable_names = {*reserved_names, WORK_DIRECTORY_NAME, ".", ".."}

    suffix, read = layout or DIRECTORY_LAYOUT

    def choose_name(name: str, slide: Path) -> str:
        if (output_directory / (add_path_hash(name, slide) + suffix)).exists():
            return add_path_hash(name, slide)
        if name_counts[name] == 1 and name.casefold() not in unavailable_names:
            return name
        stored_summary = read(output_directory / (name + suffix))
        return name if stored_summary and Path(stored_summary.slide) == slide.absolute() else add_path_hash(name, slide)

    return list(map(choose_name, names, slides, strict=True))


def add_path_hash(name: str, slide: Path) -> str:
    return f"{name}-{hashlib.sha256(bytes(slide.resolve())).hexdigest()[:8]}"


def read_summary(directory: Path, name: str = SUMMARY_FILE_NAME) -> SlideSummary | None:
    with suppress(OSError, ValidationError):
        summary = SlideSummary.model_validate_json((directory / name).read_bytes())
        return summary.model_copy(update={"folder": directory.absolute()})
    return None


DIRECTORY_LAYOUT = ResultLayout("", read_summary)


def create_lock(output_directory: Path, name: str) -> FileLock:
    """Return the lock of `name`, which ends with its process. Names that differ in case may be one directory."""
    return FileLock(output_directory / WORK_DIRECTORY_NAME / f"{_hash_text(name.casefold())}.lock")


@contextmanager
def lock_result_directory(
    output_directory: Path,
    name: str,
    slide: Path,
    key: ResultKey,
    wait_monitor: Monitor | None,
    layout: ResultLayout = DIRECTORY_LAYOUT,
) -> Iterator[ResultDirectory]:
    """Yield the locked directory of `slide`. If another run holds it, wait with `wait_monitor` or raise `Timeout`."""
    file_lock = create_lock(output_directory, name)
    if wait_monitor:
        logger.warning("Another run is working on %s. This one waits for it.", output_directory / name)
        while not file_lock.is_locked:
            wait_monitor.check("waiting for another run")
            with suppress(Timeout):
                file_lock.acquire(timeout=LOCK_POLL_SECONDS)
    else:
        file_lock.acquire(timeout=0)
    try:
        directory = ResultDirectory(output_directory / name, key)
        if directory.holds_other_slide(slide, layout):
            with lock_result_directory(
                output_directory, add_path_hash(name, slide), slide, key, wait_monitor, layout
            ) as other_directory:
                yield other_directory
        else:
            yield directory
    finally:
        file_lock.release()


class ResultDirectory:
    """The directory of one result and its hidden work files. Hold the lock of its name while using it."""

    def __init__(self, directory: Path, key: ResultKey) -> None:
        self.path = directory
        self._key = key
        work_directory = directory.parent / WORK_DIRECTORY_NAME
        # The journal of another model, slide or settings has another name, and is not touched.
        self.journal_path = (
            work_directory / f"{_hash_text(directory.name + key.model_dump_json() + get_histozoo_version())}.sqlite"
        )
        self._staging_directory = work_directory / _hash_text(directory.name)

    def holds_other_slide(self, slide: Path, layout: ResultLayout) -> bool:
        stored_summary = layout.read(self.path.with_name(self.path.name + layout.suffix))
        if (
            stored_summary is None
            or stored_summary.run is None
            or stored_summary.run.slide_fingerprint == self._key.slide_fingerprint
        ):
            return False
        return Path(stored_summary.slide).resolve() != slide.resolve()

    def read_finished_summary(self, file_names: Sequence[str]) -> SlideSummary | None:
        """Return the stored summary if it has this key and all `file_names`. Raise for a result with another key."""
        summary = read_summary(self.path)
        key = self._key
        existing_names = [name for name in OUTPUT_FILE_NAMES if (self.path / name).exists()]
        if summary and summary.format_version > RESULT_FORMAT_VERSION:
            description = "a result of a newer histozoo"
        elif summary and summary.run == key and summary.format_version < RESULT_FORMAT_VERSION:
            logger.warning("%s is from an earlier histozoo, whose numbers differ, and is made again.", self.path)
            return None
        elif summary and summary.run == key:
            is_complete = summary.status != "incomplete" and all((self.path / name).exists() for name in file_names)
            return summary if is_complete else None
        elif summary and summary.run:
            description = describe_key_mismatch(summary.run, key)
        # With a journal, the files are this run's own, from an interruption while they were moved.
        elif existing_names and not self.journal_path.exists():
            description = f"{existing_names[0]}, but no finished result"
        else:
            return None
        raise HistozooError(
            f"{self.path} holds {description}. Choose another output directory, or replace it with --overwrite."
        )

    @contextmanager
    def stage_outputs(self) -> Iterator[Path]:
        """Yield a hidden directory whose outputs are moved to `path` if the block succeeds. Other files there stay."""
        staging_directory = self._staging_directory
        directory = self.path
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        try:
            yield staging_directory
            _flush_to_disk(staging_directory)
            if not directory.exists():
                staging_directory.rename(directory)
                return
            # The summary is removed first and added last, so that a mixture of two results never looks finished.
            for name in reversed(OUTPUT_FILE_NAMES):
                with suppress(FileNotFoundError):
                    (directory / name).rename(staging_directory / f"old-{name}")
            for name in OUTPUT_FILE_NAMES:
                with suppress(FileNotFoundError):
                    (staging_directory / name).rename(directory / name)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def remove_work_files(self) -> None:
        """Remove the journal and the staging directory, unless another run holds the lock by now."""
        if self.journal_path.exists() or self._staging_directory.exists():
            with suppress(Timeout), create_lock(self.path.parent, self.path.name).acquire(timeout=0):
                shutil.rmtree(self._staging_directory, ignore_errors=True)
                self.remove_journal()

    def remove_journal(self) -> None:
        for path in (self.journal_path.with_suffix(".sqlite-journal"), self.journal_path):
            path.unlink(missing_ok=True)


def describe_key_mismatch(stored_key: ResultKey, key: ResultKey) -> str:
    if "stain" in key.settings and stored_key.settings.get("stain") != key.settings["stain"]:
        return "the result of another stain, threshold or stain vectors"
    if stored_key.model_sha256 != key.model_sha256:
        return "the result of another model"
    if stored_key.slide_fingerprint != key.slide_fingerprint:
        return "the result of another slide of that name"
    stored_precision, precision = (each.settings.get("precision", "float32") for each in (stored_key, key))
    if stored_precision != precision:
        return f"a result made with --precision {stored_precision} instead of {precision}"
    return "a result made with other settings"


def record_failure(output_directory: Path, slide: Path, failure: SlideSummary | None) -> None:
    """Store the `failure` of `slide`, or with None remove it, so that the tables of other runs show it too."""
    path = output_directory / WORK_DIRECTORY_NAME / f"{_hash_text(str(slide.resolve()))}.failed"
    if failure is None:
        path.unlink(missing_ok=True)
    else:
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(failure.model_dump_json(), encoding="utf-8")


def read_all_summaries(output_directory: Path) -> list[SlideSummary]:
    """Read the failures of slides that still exist, then every result. A stale result is returned as a failure."""
    failures = [
        read_summary(path.parent, path.name) for path in (output_directory / WORK_DIRECTORY_NAME).glob("*.failed")
    ]
    results = [_read_unless_stale(path.parent) for path in output_directory.glob(f"*/{SUMMARY_FILE_NAME}")]
    existing_failures = [failure for failure in failures if failure and get_main_file(Path(failure.slide)).exists()]
    return [*existing_failures, *filter(None, results)]


def update_stale_marker(summary: SlideSummary, fingerprint: str | None) -> SlideSummary | None:
    """Record whether the slide's present `fingerprint` differs from a stored result's. If so, return the failure.

    `fingerprint` is None for an unreadable slide. The result's files stay, in case the slide is restored.
    """
    assert summary.run
    assert summary.folder
    marker = summary.folder / STALE_MARKER
    if fingerprint == summary.run.slide_fingerprint:
        marker.unlink(missing_ok=True)
        return None
    # The content keeps the marker from applying to a newer result that a concurrent run has written.
    marker.write_text(summary.run.slide_fingerprint, encoding="ascii")
    return _make_stale_failure(summary)


def remove_result(directory: Path) -> None:
    """Remove the outputs, and the directory if it holds no other file."""
    for path in (directory / name for name in reversed(OUTPUT_FILE_NAMES)):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    with suppress(OSError):
        directory.rmdir()


def _read_unless_stale(directory: Path) -> SlideSummary | None:
    summary = read_summary(directory)
    with suppress(FileNotFoundError):
        # A marker that a full disk has left empty applies too.
        if summary and summary.run and summary.run.slide_fingerprint.startswith((directory / STALE_MARKER).read_text()):
            return _make_stale_failure(summary)
    return summary


def _make_stale_failure(summary: SlideSummary) -> SlideSummary:
    message = f"{summary.slide} has changed or become unreadable since its result was made. Run it with --overwrite."
    return SlideSummary(status="failed", message=message, name=summary.name, slide=summary.slide)


def _hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def _flush_to_disk(directory: Path) -> None:
    """Sync every file in `directory`. After a power cut, a renamed file could otherwise be empty."""
    for root, _, names in os.walk(directory):
        for name in names:
            with io.FileIO(f"{root}/{name}", "r+") as file:
                os.fsync(file.fileno())
