"""The entry points of installed plugins. Listing them reads every distribution, so the list is cached."""

import sys
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path


def find_entry_points() -> tuple[tuple[EntryPoint, str], ...]:
    """Return each entry point of the group `histozoo` with the name of its distribution, sorted by name."""
    # Installing or removing a distribution changes the modification time of its directory.
    directories = [Path(entry).absolute() for entry in sys.path]
    return _read_entry_points(tuple((path, path.stat().st_mtime_ns) for path in directories if path.exists()))


@lru_cache(1)
def _read_entry_points(_cache_key: object) -> tuple[tuple[EntryPoint, str], ...]:
    entries = sorted(entry_points(group="histozoo"), key=lambda entry: entry.name)
    return tuple((entry, entry.dist.name if entry.dist else entry.name) for entry in entries)
