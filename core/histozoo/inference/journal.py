"""The finished chunks of a slide, stored on disk so that an interrupted run can resume."""

import errno
import hashlib
import io
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from histozoo.tasks.slide_task import ChunkResult
from histozoo.utils.provenance import compute_core_digest

COMMIT_INTERVAL_SECONDS = 0.5  # limits the work lost to a crash, and a small image finishes without a commit
SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
BEGIN;
CREATE TABLE IF NOT EXISTS arrays (name PRIMARY KEY, content);
CREATE TABLE IF NOT EXISTS chunks (
    number INTEGER PRIMARY KEY, top, bottom, error_message, provider, read_seconds, model_seconds, content
);
"""


@dataclass(frozen=True)
class ChunkTotals:
    error_message: str
    provider: str | None
    read_seconds: float
    model_seconds: float

    def get_status(self, is_empty: bool) -> Literal["done", "empty", "incomplete"]:
        if self.error_message:
            return "incomplete"
        return "empty" if is_empty else "done"


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._last_commit_time = time.monotonic()

    def load_array(self, name: str) -> np.ndarray | None:
        row = self._database.execute("SELECT content FROM arrays WHERE name = ?", [name]).fetchone()
        return row and np.load(io.BytesIO(row[0]))

    def save_arrays(self, **arrays: np.ndarray) -> None:
        """Store `arrays` in one transaction."""
        for name, values in arrays.items():
            content = io.BytesIO()
            np.save(content, values)
            self._database.execute("REPLACE INTO arrays VALUES (?, ?)", [name, content.getvalue()])
        self._commit_if_due()

    def set_plan(self, plan: bytes) -> None:
        """Record `plan`. Chunks are identified by their index, so those of another plan are deleted."""
        self.clear_if_key_changed("plan", hashlib.sha256(plan).hexdigest(), "chunks")

    def clear_if_key_changed(self, name: str, key: str, *tables: str) -> None:
        if self.load_array(name) != key:
            for table in tables:
                self._database.execute(f"DELETE FROM {table}")
            self.save_arrays(**{name: np.array(key)})

    def get_finished_indices(self) -> set[int]:
        """Return the indices of the chunks with no read error. Others are retried, as a network drive may recover."""
        return {number for (number,) in self._database.execute("SELECT number FROM chunks WHERE error_message IS NULL")}

    def add(self, index: int, chunk: ChunkResult) -> None:
        top, bottom, error_message, *rest = vars(chunk).values()
        # A file name in the message may hold undecodable bytes.
        text = error_message and error_message.encode(errors="backslashreplace").decode()
        self._database.execute("REPLACE INTO chunks VALUES (?, ?, ?, ?, ?, ?, ?, ?)", [index, top, bottom, text, *rest])
        self._commit_if_due()

    def read_contents(self, top: int, bottom: int) -> Iterator[bytes]:
        """Yield the content of each chunk that overlaps the grid rows from `top` up to `bottom`, in plan order."""
        query = "SELECT content FROM chunks WHERE bottom >= ? AND top < ? ORDER BY number"
        return (content for (content,) in self._database.execute(query, [top, bottom]))

    def list_top_rows(self) -> list[int]:
        return [top for (top,) in self._database.execute("SELECT DISTINCT top FROM chunks ORDER BY top")]

    def compute_totals(self) -> ChunkTotals:
        columns = "min(error_message), group_concat(DISTINCT provider), total(read_seconds), total(model_seconds)"
        error_message, *rest = self._database.execute(f"SELECT {columns} FROM chunks").fetchone()
        return ChunkTotals(error_message or "", *rest)

    def discard_uncommitted(self) -> None:
        """Roll back the uncommitted chunks, which need not be written once the result is complete."""
        self._database.rollback()

    def _commit_if_due(self) -> None:
        if time.monotonic() - self._last_commit_time > COMMIT_INTERVAL_SECONDS:
            self._database.commit()
            self._last_commit_time = time.monotonic()


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Yield the journal at `path`, reset if it is damaged or from other code. The caller must hold the slide's lock."""
    try:
        if path.exists() and not _is_intact(path):
            path.write_bytes(b"")
        with closing(sqlite3.connect(path)) as database:
            database.executescript(SCHEMA)
            try:
                journal = Journal(database)
                journal.clear_if_key_changed("code", compute_core_digest(), "chunks", "arrays")
                yield journal
            finally:
                database.commit()
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
            raise OSError(errno.ENOSPC, str(error), str(path)) from None
        raise


@contextmanager
def open_temporary_journal() -> Iterator[Journal]:
    """Yield a journal for a run that is never resumed. SQLite keeps it in memory until it grows large."""
    with closing(sqlite3.connect("")) as database:
        database.executescript(SCHEMA)
        yield Journal(database)


def _is_intact(path: Path) -> bool:
    with closing(sqlite3.connect(path)) as database:
        try:
            return database.execute("PRAGMA quick_check").fetchone() == ("ok",)
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            return False
