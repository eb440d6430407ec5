"""Training with torch after OpenGL has loaded. It needs a new process, since the load order matters."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import shutil, sys, time, histozoo, napari, shapely
from pathlib import Path
from qtpy.QtWidgets import QApplication
directory = Path(sys.argv[1])
shutil.copy(histozoo.sample_slide(), directory)
study = histozoo.Study(directory, "tiles")
study.update_settings(method="cmb-cnn", settings={"epochs": "2"}, patch_size=64)
boxes = {"one": shapely.box(0, 0, 192, 192), "other": shapely.box(256, 0, 448, 192)}
study.set_annotations({study.images[0]: [histozoo.Drawn(box, name) for name, box in boxes.items()]})
viewer = napari.Viewer()
viewer.open_sample("napari-histozoo", "tissue")
viewer.screenshot(flash=False)
panel = viewer.window.add_plugin_dock_widget("napari-histozoo", "Study")[1]
def wait_until(condition):
    while not condition():
        QApplication.processEvents()
        time.sleep(0.02)
panel.open_study(directory)
wait_until(lambda: panel.image)
tab = panel.annotation_tab
tab.train_model()
wait_until(lambda: not tab.is_busy)
print(tab.job.error_label.text() or f"Classified {len(tab.preview.predictions.places)}")
viewer.close()
"""


def test_torch_training_after_opengl_rendering(monkeypatch, tmp_path):
    monkeypatch.setenv("NAPARI_CONFIG", "")
    process = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True, timeout=300)
    assert (process.returncode, "Classified" in process.stdout) == (0, True), process.stdout + process.stderr[-2000:]
    assert "Classified 0" not in process.stdout
