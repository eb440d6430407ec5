import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.data import require_path


@pytest.fixture(scope="session", autouse=True)
def _display():
    """Start Xvfb if there is no display, since a viewer needs OpenGL, which Qt's offscreen platform lacks."""
    if sys.platform != "linux" or os.environ.get("DISPLAY"):
        return
    xvfb = require_path(Path(shutil.which("Xvfb") or "/usr/bin/Xvfb"), "a display")
    # The server exits after its last client, since Qt crashes if the display closes first.
    command = [xvfb, "-displayfd", "1", "-screen", "0", "1440x1000x24", "-terminate", "5", "-nolisten", "tcp"]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    os.environ["DISPLAY"] = f":{server.stdout.readline().strip()}"
    from napari.qt import get_qapp

    get_qapp()


@pytest.fixture
def viewer(qtbot, monkeypatch):
    # napari's own fixture hides installed plugins, and this one must be discovered as it is for users.
    monkeypatch.setenv("NAPARI_CONFIG", "")
    import napari

    viewer = napari.Viewer()
    viewer.window.resize(1400, 900)
    yield viewer
    viewer.close()
