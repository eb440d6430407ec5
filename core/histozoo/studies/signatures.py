"""Detecting that a file or a value has changed."""

import hashlib
from functools import lru_cache
from pathlib import Path

from histozoo.model.metadata import compute_model_digest
from histozoo.slides.scenes import get_main_file


def read_signature(path: Path) -> str:
    """Return the metadata of a file, or of a directory and its direct children. It is empty for a missing path.

    Files that swap names keep their modification times and may have equal sizes, so the inode and ctime are included.
    """
    path = get_main_file(path)
    try:
        children = sorted(path.iterdir()) if path.is_dir() else []
        statuses = [entry.stat() for entry in (path, *children)]
    except OSError:
        return ""
    return repr([(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns) for status in statuses])


def get_file_digest(path: Path) -> str:
    """Return the hash of the file at `path`. For a model, it ignores the descriptive fields of the card."""
    return _compute_digest(path, read_signature(path))


def hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode(errors="backslashreplace")).hexdigest()


@lru_cache(256)
def _compute_digest(path: Path, signature: str) -> str:
    """`signature` is only a cache key, so that a changed file is hashed again."""
    return compute_model_digest(path.read_bytes())
