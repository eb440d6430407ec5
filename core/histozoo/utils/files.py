"""Output checks, atomic file writes and the cache directory."""

import csv
import io
import os
import re
import secrets
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TextIO

from histozoo.utils.errors import FileInUseError, HistozooError, UsageError, report_full_disk

StrPath = str | os.PathLike[str]
NEGATIVE_NUMBER_PATTERN = re.compile(r"-[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")

# Within `write_all_atomically`, maps each temporary file to the output that it will replace.
_pending_outputs: ContextVar[dict[Path, Path] | None] = ContextVar("pending_outputs", default=None)


def check_output_file(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise an error if the output `path` cannot be written or is one of `inputs`. Call this before the work starts."""
    if path.is_dir():
        raise HistozooError(f"{path} is a directory. Give a file name for the output.")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise HistozooError(f"{path} is also an input. Give another name for the output.")
    parent = next(directory for directory in path.absolute().parents if directory.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise HistozooError(f"Cannot write {path}: {parent} is not a writable directory. Choose another output path.")


def check_extension(path: Path, *extensions: str) -> None:
    """Raise an error if `path` has an extension that is not one of `extensions`, the formats that are written."""
    has_extension = re.fullmatch(r"\.[a-z][a-z0-9]*", path.suffix.lower())
    if has_extension and not path.name.lower().endswith(extensions):
        raise UsageError(f"This output cannot be a {path.suffix} file. Give {path} the extension {extensions[0]}.")


def is_histozoo_file(path: Path, signature: str) -> bool:
    """Return whether `path` is a file that starts with `signature`, as histozoo's files of that name do."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(signature.encode())) == signature.encode()


def check_overwritable(path: Path, signature: str | None) -> None:
    """Raise an error if `path` exists and histozoo did not write it. With no `signature`, any existing file counts."""
    if path.exists() and not (signature and is_histozoo_file(path, signature)):
        raise HistozooError(f"{path} was not written by histozoo. Move it, or choose another output.")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    temporary_path = path.with_name(_get_temporary_prefix(path) + secrets.token_hex(6))
    with report_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            pending = _pending_outputs.get()
            if pending is None:
                _replace_file(temporary_path, path)
            else:
                pending[temporary_path] = path
        except BaseException:
            temporary_path.unlink(missing_ok=True)
            raise


@contextmanager
def write_all_atomically(obsolete_paths: Iterable[Path] = ()) -> Iterator[None]:
    """Defer this thread's `write_atomically` replacements until the block ends, so that a failure changes no output.

    `obsolete_paths` are removed after everything is written, and before any new file appears.
    """
    pending: dict[Path, Path] = {}
    try:
        with _pending_outputs.set(pending):
            yield
        for path in obsolete_paths:
            remove_file(path)
        for temporary_path, path in pending.items():
            _replace_file(temporary_path, path)
    finally:
        for temporary_path in pending:
            temporary_path.unlink(missing_ok=True)


def _replace_file(source: Path, target: Path) -> None:
    try:
        source.replace(target)
    except PermissionError:
        raise FileInUseError(target) from None


def remove_file(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        raise FileInUseError(path) from None


def remove_temporary_files(directory: Path, names: Iterable[str]) -> None:
    """Remove the temporary files that killed processes left for `names`. No process may be writing these files now."""
    prefixes = tuple(_get_temporary_prefix(directory / name) for name in names)
    for temporary_path in directory.glob(".partial-*"):
        if temporary_path.name.startswith(prefixes):
            temporary_path.unlink()


def _get_temporary_prefix(path: Path) -> str:
    return f".partial-{zlib.crc32(os.fsencode(path.name)):08x}-"


@contextmanager
def open_csv_writer(path: Path, header: Iterable[str]) -> Iterator[Callable[[Iterable[Iterable[object]]], None]]:
    """Yield a function that appends rows to a CSV file. Text that a spreadsheet would run as a formula is escaped."""
    with open_csv_file(path, header) as file:
        yield partial(_write_csv_rows, file)


@contextmanager
def open_csv_file(path: Path, header: Iterable[str]) -> Iterator[TextIO]:
    """Yield a CSV file that has its `header`, for text from `format_csv_rows`."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        _write_csv_rows(file, [header])
        yield file


def format_csv_rows(rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO(newline="")
    _write_csv_rows(buffer, rows)
    return buffer.getvalue()


def _write_csv_rows(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    def escape_formula(text: str) -> str:
        is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{text}" if is_formula and not NEGATIVE_NUMBER_PATTERN.fullmatch(text) else text

    escaped_rows = ([escape_formula(value) if isinstance(value, str) else value for value in row] for row in rows)
    csv.writer(file).writerows(escaped_rows)


def write_table(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    with open_csv_writer(path, header) as append_rows:
        append_rows(rows)


def get_cache_directory(name: str) -> Path:
    """Create and return the subdirectory `name` of `HISTOZOO_CACHE`, or by default of the user's cache directory."""
    import platformdirs

    directory = Path(os.environ.get("HISTOZOO_CACHE") or platformdirs.user_cache_dir("histozoo")) / name
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    return directory
