"""The models and components of the project's own plugins, which are known whether or not they are installed."""

import json
import os
import shlex
import subprocess
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# Written by scripts/build_catalogue.py.
INDEX_PATH = Path(__file__).with_name("first_party.json")
CORE_PROVIDER = "histozoo"


def read_first_party_index() -> dict[str, Any]:
    """Return the `models` entries, and the `providers` of components by their category and name."""
    index: dict[str, Any] = json.loads(INDEX_PATH.read_text(encoding="utf-8"))
    return index


def get_source_directory(provider: str) -> str:
    """Return the directory of the distribution `provider` within the repository."""
    return "" if provider == CORE_PROVIDER else f"plugins/{provider.removeprefix('histozoo-')}"


def format_install_command(provider: str) -> str:
    """Return the command that installs the first-party distribution `provider` from the same source as core.

    The project is not on a package index. If core's source is unknown, the command is for the root of a clone.
    """
    from urllib.request import url2pathname

    subdirectory = get_source_directory(provider)
    core = distribution(CORE_PROVIDER)
    origin = json.loads(core.read_text("direct_url.json") or "{}")
    requirement = f"./{subdirectory}"
    if vcs := origin.get("vcs_info"):
        requirement = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}#subdirectory={subdirectory or '.'}"
    elif "dir_info" in origin:
        directory = Path(url2pathname(origin["url"], require_scheme=True), subdirectory)
        requirement = str(directory) if directory.is_dir() else requirement
    has_only_uv = (core.read_text("INSTALLER") or "").strip() == "uv" and not find_spec("pip")
    quote = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return quote([*(["uv"] if has_only_uv else []), "pip", "install", requirement])
