"""Errors that the user can fix. Each message states a cause and a remedy."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class HistozooError(Exception):
    """The input cannot be used. The command line prints the message and exits with 1."""


class UsageError(HistozooError):
    """The arguments or options are invalid. The command line prints the message and exits with 2."""


class Cancelled(HistozooError):
    """The job was stopped through its `Monitor`."""


class FileInUseError(HistozooError):
    """A file cannot be replaced, because on Windows another program has it open."""

    def __init__(self, path: object) -> None:
        super().__init__(f"{path} could not be replaced. Close it in Excel or wherever it is open, and run this again.")


class DiskFullError(HistozooError, OSError):
    """Also an `OSError` with the original `errno`, so that a cache which tolerates failed writes still catches it."""


@contextmanager
def report_full_disk(path: object = None) -> Iterator[None]:
    """Convert an `OSError` for lack of space into `DiskFullError`. `path` is the file being written, if known."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS or isinstance(error, DiskFullError):
            raise
        target = path or error.filename or "the output, the cache or a temporary file"
        disk_full_error = DiskFullError(
            f"Cannot write to {target}: its disk is full or failing ({error.strerror}). Free some space and run the "
            "same command again."
        )
        disk_full_error.errno = error.errno
        raise disk_full_error from None


def format_bullets(lines: Sequence[str], max_lines: int = 10) -> str:
    """Format `lines` as a bulleted list, truncated after `max_lines` so that it does not flood the terminal."""
    items = list(lines[:max_lines])
    if len(lines) > max_lines:
        items.append(f"and {len(lines) - max_lines} more")
    return "".join(f"\n  - {item}" for item in items)
