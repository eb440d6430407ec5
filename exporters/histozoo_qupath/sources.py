"""Assembly of the Groovy scripts. QuPath runs a single file, so the classes that a script needs are appended to it."""

from collections.abc import Iterable
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).with_name("scripts")


def join_sources(source_names: Iterable[str]) -> bytes:
    return b"\n".join((SCRIPT_DIRECTORY / name).read_bytes() for name in source_names)
