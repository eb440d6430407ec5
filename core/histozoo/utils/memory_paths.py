"""Paths that name objects in memory, as `brain.czi#2` names a scene.

A path is the identity of an input throughout histozoo. A `MemoryPath` gives an array or a table such an identity and
carries the object, so that only the functions that open inputs distinguish it from a file.
"""

import os
from pathlib import Path
from typing import Any

from histozoo.utils.files import StrPath

ROOT_NAME = "histozoo-in-memory"


class MemoryPath(Path):
    """An absolute path that is not on disk. `Path(path)` and derived paths such as `parent` carry no object."""

    def __init__(self, relative_path: str, value: Any, digest: str = "", directory: str = "") -> None:
        """`digest` is a hash of `value` for a result's key. `directory` distinguishes equal names of two calls."""
        super().__init__(Path(os.sep, ROOT_NAME, directory, relative_path).absolute())
        self._directory = directory
        self._relative_path = relative_path
        self.value = value
        self.digest = digest

    def with_segments(self, *segments: StrPath) -> Any:
        return Path(*segments)

    def __format__(self, format_spec: str) -> str:
        """Format only `relative_path`, so that messages show no directory that does not exist."""
        return format(self._relative_path, format_spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryPath, (self._relative_path, self.value, self.digest, self._directory)


def to_path(path: StrPath) -> Path:
    """Convert like `Path`, but keep the object of a `MemoryPath`."""
    return path if isinstance(path, Path) else Path(path)


def format_path(path: Path) -> str:
    """Format `path` for a table. An object in memory has only its name."""
    return path.name if isinstance(path, MemoryPath) else str(path)
