"""Running the CLI in a subprocess, and building the environment variables for it."""

import os
import subprocess
import sys


def run_cli(*arguments, python=sys.executable, **options):
    command = [python, "-Werror::DeprecationWarning", "-Werror::FutureWarning", "-m", "histozoo", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert "nanobind" not in process.stderr
    return process


def make_offline_environment(cache_directory):
    """Return environment variables that disable downloads and put all caches in the empty `cache_directory`."""
    cache_variables = {
        "HF_HOME": str(cache_directory / "hub"),
        "HF_HUB_CACHE": str(cache_directory / "hub"),
        "HISTOZOO_CACHE": str(cache_directory / "cache"),
    }
    return {**os.environ, **cache_variables, "HF_HUB_OFFLINE": "1"}


def install_plugin(site_directory, name, source):
    """Write the module `name` and its entry point to `site_directory`, and return an environment that imports it."""
    (site_directory / f"{name}.py").write_text(source)
    metadata_directory = site_directory / f"{name}-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(f"[histozoo]\n{name} = {name}\n")
    return {**os.environ, "PYTHONPATH": str(site_directory)}
