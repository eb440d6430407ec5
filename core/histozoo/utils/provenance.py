"""Digests of the code that produced a stored result. Code can change without a change of its version number."""

import hashlib
import sys
import zlib
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from histozoo import __version__

FITTING_LIBRARIES = ("numpy", "scipy", "scikit-learn", "torch", "onnxruntime", "onnxruntime-gpu")


def get_histozoo_version() -> str:
    """Return the version of the running code. The metadata of an editable installation may be out of date."""
    return __version__


def compute_core_digest() -> str:
    return _compute_package_digest("histozoo")


def compute_plugin_digest(component: object) -> str:
    """Hash the packages that define `component` and its base classes. The result is empty for a built-in component."""
    packages = {base.__module__.partition(".")[0] for base in type(component).__mro__}
    return "".join(map(_compute_package_digest, sorted(packages - {"histozoo", "pydantic", *sys.stdlib_module_names})))


@cache
def format_library_versions() -> str:
    versions = []
    for name in FITTING_LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    return ", ".join(versions)


@cache
def _compute_package_digest(name: str) -> str:
    """Hash the files of the package `name`. A single-file module is hashed together with its sibling modules.

    The result is cached, because the code that a process has imported does not change either.
    """
    module = sys.modules[name]
    digest = hashlib.sha256()
    if directories := getattr(module, "__path__", None):
        files = [
            path for directory in directories for path in Path(directory).rglob("*") if "__pycache__" not in path.parts
        ]
    else:
        files = list(Path(getattr(module, "__file__", None) or "missing/module.py").parent.glob("*.py"))
    for path in sorted(path for path in files if path.is_file() and not path.name.startswith(".")):
        digest.update(zlib.crc32(path.read_bytes()).to_bytes(4))  # SHA-256 would take 0.1 s for the shipped models
    return digest.hexdigest()[:24]
