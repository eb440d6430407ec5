"""The Run panel, operated through its controls."""

import histozoo
import numpy as np
import pytest
import shapely
from helpers import blocking_jobs
from helpers.files import read_table
from helpers.models import COLOURS, write_mean_colour_model, write_pixel_model
from helpers.slides import save_slide
from histozoo.cli.demos.neurons import simulate_section
from napari_histozoo import tasks
from napari_histozoo.forms import SettingsForm
from napari_histozoo.inference import InferencePanel
from napari_histozoo.jobs import JobBar
from napari_histozoo.model_picker import ModelPicker
from napari_histozoo.readers import open_path
from napari_histozoo.run_panel import RunPanel
from qtpy.QtWidgets import QFileDialog

pytestmark = pytest.mark.slow

PLUGIN = "napari-histozoo"
PATTERN = np.random.default_rng(0).integers(3, size=(10, 14))


def wait_for_message(qtbot, panel: InferencePanel):
    qtbot.waitUntil(lambda: not panel.job.is_busy, timeout=120_000)
    return panel.job.message.text()


def read_legend(panel: InferencePanel):
    legend = panel.legend
    items = [[legend.item(row, column) for column in range(legend.columnCount())] for row in range(legend.rowCount())]
    return {row[0].text(): [item.text() for item in row[1:] if item] for row in items}


def build_rectangle(left, top, right, bottom):
    return np.array([[top, left], [top, right], [bottom, right], [bottom, left]])


@pytest.fixture
def panel(viewer, qtbot, tmp_path, monkeypatch):
    """Return the Run panel, with a model file and a slide of known colours."""
    pixels = np.array(list(COLOURS.values()), np.uint8)[PATTERN].repeat(64, 0).repeat(64, 1)
    open_path(viewer, save_slide(tmp_path / "s.tif", pixels, 0.5, "zlib"))
    panel: RunPanel = viewer.window.add_plugin_dock_widget(PLUGIN, "Run a model")[1]
    assert "01_TUMOR" in panel.model_picker.description.text()
    model = write_mean_colour_model(tmp_path, classes=["<b>red", "green", "blue"])
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_, **__: (str(model), ""))
    panel.model_picker.open_file_button.click()
    wait_for_message(qtbot, panel)
    assert "<b>red, green, blue" in panel.model_picker.description.text()
    panel.skip_background.setChecked(False)
    return panel


def test_model_picker_filters_and_withholds_missing_models(qtbot, monkeypatch):
    list_models = histozoo.models
    monkeypatch.setattr(
        histozoo,
        "models",
        lambda **filters: [entry | {"installed": entry["provider"] == "histozoo"} for entry in list_models(**filters)],
    )
    job = JobBar()
    picker = ModelPicker(job, units=("pixel", "cell"))
    qtbot.addWidget(picker)
    assert picker.model == "unet.brca-m2c"
    with qtbot.waitSignal(picker.model_changed):
        picker.filters["organ"].setCurrentText("skin")
    names = [picker.selector.itemText(index) for index in range(picker.selector.count())]
    assert (names, picker.model) == (["unet.puma-cells", "timm.puma-tissue (not installed)"], "unet.puma-cells")
    picker.selector.setCurrentIndex(1)
    assert picker.model is None
    assert "pip install" in picker.description.text()


def test_partial_result_and_resume_after_cancel(viewer, panel: RunPanel, qtbot, tmp_path, monkeypatch):
    panel.job.start(blocking_jobs.crash_worker, print)
    assert "Nothing is lost" in wait_for_message(qtbot, panel)
    panel.area_selector.setCurrentText("The whole slide")
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "run_on_slide", blocking_jobs.run_until_cancelled)
        panel.run_button.click()
    qtbot.waitUntil(lambda: len(viewer.layers) == 2, timeout=120_000)
    panel.job.cancel_button.click()
    assert wait_for_message(qtbot, panel) == "Cancelled."
    partial_layer = viewer.layers[1]
    assert partial_layer.name.endswith("(unfinished)")
    is_classified = partial_layer.data > 0
    assert 0 < is_classified.mean() < 1
    np.testing.assert_array_equal(partial_layer.data[is_classified], PATTERN[is_classified] + 1)

    (output_directory,) = panel._output_directories.values()
    assert [*output_directory.glob(".work/*.sqlite")]
    panel.run_button.click()
    assert wait_for_message(qtbot, panel) == "Classified 140 tiles."
    assert panel._result_directory.parent == output_directory
    assert [layer.name for layer in viewer.layers] == ["s.tif", "Classes by colour-64-0.5"]
    np.testing.assert_array_equal(viewer.layers[1].data, PATTERN + 1)
    red_count = (PATTERN == 0).sum()
    assert read_legend(panel)["<b>red"] == [f"{red_count * 0.032**2:.3f}", f"{red_count / 140:.1%}"]

    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(tmp_path))
    histozoo.infer(panel.model, tmp_path / "s.tif", tmp_path, mask="none")
    panel.save_results_button.click()
    assert read_table(tmp_path / "s 2/tiles.csv") == read_table(tmp_path / "s/tiles.csv")


def test_run_on_shapes_and_view_of_transformed_slide(viewer, panel: RunPanel, qtbot):
    viewer.layers[0].scale = (2, 2)
    viewer.layers[0].translate = (1001, 1)
    panel.area_selector.setCurrentText("Drawn shapes")
    panel.run_button.click()
    assert "Draw a shape" in wait_for_message(qtbot, panel)
    viewer.layers["Regions"].add_rectangles(build_rectangle(256, 1128, 640, 1384))
    panel.run_button.click()
    assert wait_for_message(qtbot, panel) == "Classified 6 tiles."
    shape_result_layer = viewer.layers[1]
    np.testing.assert_array_equal(shape_result_layer.data[1:3, 2:5], PATTERN[1:3, 2:5] + 1)
    assert [shape_result_layer.get_value((1129, x), world=True) for x in (255, 257)] == [0, PATTERN[1, 2] + 1]
    assert viewer.layers.selection.active.name == "Regions"

    panel.area_selector.setCurrentText("The view")
    viewer.scene.camera.center, viewer.scene.camera.zoom = (0, 1000 + 128 * 5, 128 * 7), max(viewer.canvas.size) / 256
    panel.run_button.click()
    wait_for_message(qtbot, panel)
    assert np.argwhere(viewer.layers[1].data).tolist() == [[4, 6], [4, 7], [5, 6], [5, 7]]
    assert shape_result_layer in viewer.layers


def test_run_pixel_model(viewer, panel: RunPanel, qtbot, tmp_path):
    panel.model = write_pixel_model(tmp_path / "pixels.onnx", size=136)
    panel.area_selector.setCurrentText("The whole slide")
    panel.run_button.click()
    assert "mm2 of tissue" in wait_for_message(qtbot, panel)
    _, classes = viewer.layers
    np.testing.assert_array_equal(classes.data[16::32, 16::32], PATTERN + 1)


def test_missing_pixel_size_message_names_control(viewer, panel: RunPanel, qtbot):
    viewer.add_image(np.full((128, 128, 3), COLOURS["blue"], np.uint8), rgb=True)
    panel.area_selector.setCurrentText("The whole slide")
    panel.run_button.click()
    assert "with 'Pixel size'" in wait_for_message(qtbot, panel)
    panel.pixel_size.setValue(0.5)
    panel.run_button.click()
    assert wait_for_message(qtbot, panel) == "Classified 4 tiles."
    assert read_legend(panel)["blue"][1] == "100.0%"


def test_cell_result_has_legend_and_contours(viewer, panel: RunPanel, qtbot, tmp_path):
    pixels, cells = simulate_section(np.random.default_rng(0), 0.4)
    image = save_slide(tmp_path / "cells.tif", pixels[:288, :288], 0.5)
    cells = {name: points[(points < 280).all(axis=1)] for name, points in cells.items()}
    annotations = [histozoo.Drawn(shapely.MultiPoint(cells[name]), name) for name in ("healthy", "dying")]
    panel.model = tmp_path / "cells.onnx"
    histozoo.train({image: annotations}, panel.model, cells=True, method="gd-glcm", diameter="12um", folds=0)
    open_path(viewer, image)
    panel.area_selector.setCurrentText("The whole slide")
    panel.run_button.click()
    wait_for_message(qtbot, panel)
    layer = viewer.layers["Classes by cells"]
    predictions = layer.data[0].overlay.predictions
    for name in ("healthy", "dying"):
        class_coordinates = predictions.places[predictions.labels == predictions.class_names.index(name)]
        assert int(read_legend(panel)[name][0]) == len(class_coordinates) == pytest.approx(len(cells[name]), abs=3)
        distances = np.linalg.norm(class_coordinates[:, None] - cells[name], axis=2).min(axis=1)
        assert np.median(distances) < 1.5
    # When zoomed in, a cell is drawn as its contour, and the value under the cursor gives its class.
    qtbot.waitUntil(lambda: layer.data[0].overlay.predictions.outlines is not None, timeout=60_000)
    centre = class_coordinates[distances.argmin(), ::-1]
    viewer.scene.camera.center = (0, *centre)
    viewer.scene.camera.zoom = 8
    viewer.screenshot(flash=False)
    values = [layer.get_value(np.add(centre, (0, offset)), world=True)[1] for offset in (0, 4)]
    assert [layer.features["class"][value] for value in values] == ["dying", "dying"]


def test_settings_form_shows_defaults_of_every_method(qtbot):
    form = SettingsForm()
    qtbot.addWidget(form)
    for method in histozoo.methods():
        form.show_settings(method["settings"])
        assert (list(form.controls), form.get_changed_texts()) == (list(method["settings"]), {})
