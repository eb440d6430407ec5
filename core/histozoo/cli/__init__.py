"""The command-line interface. Each command is a thin wrapper around the Python function of the same name."""

import gc
import io
import logging
import os
import sys

import click

from histozoo.cli.commands import cli
from histozoo.utils.errors import HistozooError, UsageError, report_full_disk


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        prefix = "Warning: " if is_warning else ""
        click.echo(prefix + record.getMessage(), err=is_warning)


def main() -> None:
    """Run the CLI. The exit status is 0 on success, 1 if something failed or was excluded, and 2 for invalid usage."""
    logging.getLogger("histozoo").addHandler(_TerminalHandler())
    logging.getLogger("histozoo").setLevel(logging.INFO)
    # Imports allocate many objects and little garbage; collecting takes a tenth of a short command's time.
    gc.set_threshold(100_000)
    # Freeing a block of this size raises glibc's mmap threshold, so smaller blocks are reused instead of remapped.
    bytes(8 * 2**20)
    # Otherwise pydantic scans every installed package for pydantic plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    # Commands use BLAS in one thread, so its pool need not be started.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # On Windows, redirected output uses a code page that cannot encode many characters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with report_full_disk():
            cli(prog_name="histozoo")
    except (HistozooError, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    finally:
        # Skipping the final garbage collection saves a quarter of a short command's time, but makes torch's Triton
        # report a leak.
        if "torch" not in sys.modules:
            gc.freeze()
