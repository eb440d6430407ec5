"""A whole study in a real window, operated by mouse and keyboard, and compared with the command line."""

import shlex
import shutil
import subprocess
import sys
from collections import defaultdict

import histozoo
import numpy as np
import pytest
import shapely
from helpers.files import read_table
from helpers.models import COLOURS
from helpers.napari_driver import PLUGIN, RIGHT_BUTTON, StudyDriver, wait_until
from helpers.slides import save_slide
from histozoo.cli.demos.ihc import simulate_field
from histozoo.cli.demos.neurons import simulate_section
from napari_histozoo.study.model_dialog import ModelDialog
from qtpy.QtCore import Qt
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import QFileDialog, QPlainTextEdit

pytestmark = pytest.mark.slow

IMAGE_SIZE_PX = 288
CLASSES = ("healthy", "dying")
DYING_FRACTIONS = {"sham": 0.25, "injured": 0.6}


@pytest.fixture
def sections(tmp_path):
    """Return a directory of sections from six animals, and the true coordinates of their cells by class."""
    directory = tmp_path / "sections"
    directory.mkdir()
    true_coordinates = []
    rng = np.random.default_rng(3)
    lines = ["File,Rat No.,Treatment"]
    for index, group in enumerate([*DYING_FRACTIONS] * 3):
        pixels, cells = simulate_section(rng, DYING_FRACTIONS[group])
        save_slide(directory / f"s{index}.tif", pixels[:IMAGE_SIZE_PX, :IMAGE_SIZE_PX], 0.5, "zlib")
        true_coordinates.append({name: points[(points < IMAGE_SIZE_PX).all(axis=1)] for name, points in cells.items()})
        lines.append(f"s{index},R{index},{group}")
    (tmp_path / "animals.csv").write_text("\n".join(lines))
    return directory, true_coordinates


@pytest.fixture
def open_window(qtbot, monkeypatch):
    monkeypatch.setenv("NAPARI_CONFIG", "")
    windows: list[StudyDriver] = []

    def create_window(directory) -> StudyDriver:
        windows.append(StudyDriver(directory))
        return windows[-1]

    yield create_window
    windows[-1].viewer.close()


def read_table_widget(table):
    return [
        [table.item(row, column).text() for column in range(table.columnCount())] for row in range(table.rowCount())
    ]


def read_preview_counts(window: StudyDriver):
    window.wait_until_idle()
    return [int(row[2]) for row in read_table_widget(window.annotation_tab.class_table)]


def run_command(command):
    subprocess.run([sys.executable, "-m", *shlex.split(command)], check=True)


def test_study_workflow_with_restart(sections, open_window, tmp_path, monkeypatch):
    directory, true_coordinates = sections
    original_contents = {path: path.read_bytes() for path in directory.iterdir()}
    window: StudyDriver = open_window(directory)
    assert window.study.method == "unet"
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(tmp_path / "animals.csv"), ""))
    window.click_button(window.panel.images_tab.load_sheet_button)
    window.edit_table_item(5, 1, "R five")
    wait_until(lambda: not window.panel.images_tab.table.item(5, 0).icon().isNull())
    window.wait_until_idle()
    assert read_table_widget(window.panel.images_tab.table)[5] == ["s5.tif\nnew", "R five", "injured", "0.5"]

    window.select_tab(3)
    settings = window.panel.settings_tab
    settings.method_selector.setCurrentText("gd-glcm")
    settings.line_edits["diameter"].setText("12um")
    settings.fine_tuning_steps.setValue(4)
    settings.method_selector.activated.emit(0)
    window.select_tab(1)
    for name in CLASSES:
        window.add_class(name)
    for cells in true_coordinates[:2]:
        window.wait_until_idle()
        for name in CLASSES:
            window.select_class(name)
            for coordinates in cells[name][:5]:
                window.click_image(coordinates)
        window.step_image()
    assert window.study.count_annotations() == dict.fromkeys(CLASSES, 10)
    window.click_button(window.annotation_tab.train_button)
    window.wait_until_idle(include_scoring=True)
    assert window.annotation_tab.score.text().startswith("Cross-validation on held-out animals: balanced accuracy")
    opened_paths = []
    monkeypatch.setattr(QDesktopServices, "openUrl", lambda url: opened_paths.append(url.toLocalFile()))
    window.click_button(window.annotation_tab.open_report_button)
    assert opened_paths == [str(window.study.home / "evaluation/report.html")]

    # One click each removes a cell, adds one on the background, and adds another that is then undone.
    total = sum(read_preview_counts(window))
    window.click_image(true_coordinates[2]["healthy"][0], RIGHT_BUTTON)
    assert sum(read_preview_counts(window)) == total - 1
    window.select_class("dying")
    window.click_image((48, 48))
    window.click_image((96, 96))
    window.press_key(Qt.Key.Key_Z, Qt.KeyboardModifier.ControlModifier)
    assert sum(read_preview_counts(window)) == total
    window.click_button(window.annotation_tab.tools["Confirm a region"])
    window.drag_mouse((5, 150), (100, 200), (280, 283))
    window.click_button(window.annotation_tab.tools["Click"])
    assert window.study.annotations.has_fully_annotated_region(window.panel.image)
    window.press_key("u")
    assert min(np.hypot(*(np.concatenate([*true_coordinates[2].values()]) - window.panel.canvas.view_centre).T)) < 5
    counts_before_restart = read_preview_counts(window)
    annotations = window.study.get_annotations(window.panel.image)
    view_centre = window.panel.canvas.view_centre
    wait_until(lambda: (window.study.window_state["view"] or [])[:2] == list(view_centre))

    window.viewer.close()
    window = open_window(directory)
    assert (window.panel.image.name, window.study.get_annotations(window.panel.image)) == ("s2.tif", annotations)
    assert (window.panel.canvas.view_centre, read_preview_counts(window)) == (
        pytest.approx(view_centre),
        counts_before_restart,
    )
    window.click_button(window.annotation_tab.train_button)
    window.wait_until_idle()
    window.annotation_tab.scoring_job.stop()
    train_command = window.study.commands()[-1]
    assert "steps=4" in train_command
    model_bytes = window.study.model.read_bytes()
    window.study.model.unlink()
    run_command(train_command)
    assert window.study.model.read_bytes() == model_bytes
    window.press_key("u")
    window.select_class("healthy")
    window.click_image(window.panel.canvas.view_centre)
    preview_counts = read_preview_counts(window)
    window.click_button(window.annotation_tab.correct_image)

    window.select_tab(2)
    window.click_button(window.results_tab.run_button)
    window.click_button(window.results_tab.job.cancel_button)
    window.wait_until_idle()
    assert (window.results_tab.job.message.text(), window.results_tab.export_button.isEnabled()) == (
        "Cancelled.",
        False,
    )
    window.click_button(window.results_tab.run_button)
    window.wait_until_idle()
    assert min(window.results_tab.figure.width(), window.results_tab.figure.height()) >= 340
    assert "in injured (n = 3)" in window.results_tab.result_text.text()
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(tmp_path))
    window.click_button(window.results_tab.export_button)
    window.wait_until_idle()
    export_directory = tmp_path / "sections results"
    rows = read_table(export_directory / "results/summary.csv")
    assert [int(rows[2][f"count_{name}"]) for name in CLASSES] == preview_counts
    for change in ("added", "removed"):
        assert [int(row[f"cells_{change}"]) > 0 for row in rows] == [index == 2 for index in range(6)]
    for row, cells, table_row in zip(rows, true_coordinates, read_table_widget(window.results_tab.table), strict=True):
        assert [text.split()[0] for text in table_row[2:4]] == [row["count_dying"], row["count_healthy"]]
        assert int(row["cells"]) == pytest.approx(sum(map(len, cells.values())), rel=0.25)
    assert {path: path.read_bytes() for path in original_contents} == original_contents

    # The commands that the window shows must reproduce its results in the shell.
    window.click_button(window.panel.commands_button)
    commands = window.panel.findChild(QPlainTextEdit).toPlainText().split("\n\n")
    study_directory = window.study.home
    for name in ("results", "comparison"):
        shutil.rmtree(study_directory / name)
    assert [command.split()[1] for command in commands[-3:]] == ["train", "infer", "compare"]
    for command in commands[-3:]:
        run_command(command)
    for name in ("results/summary.csv", "results/animals.csv", "results/s2/cells.csv", "comparison/statistics.csv"):
        assert read_table(study_directory / name) == read_table(export_directory / name)
    layer = window.viewer.open(export_directory / "results/s2", plugin=PLUGIN)[-1]
    wait_until(lambda: layer.data[0].overlay.predictions.outlines)
    assert np.bincount(layer.data[0].overlay.predictions.labels).tolist() == preview_counts[::-1]


def test_scribbles_update_view_and_results(open_window, tmp_path):
    directory = tmp_path / "tissue"
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index, red_width in enumerate((128, 64)):
        pixels = np.where(np.arange(256)[:, None] < red_width, COLOURS["red"], COLOURS["blue"])
        pixels = pixels + rng.normal(0, 9, (256, 256, 3))
        save_slide(directory / f"{index}.tif", pixels.clip(0, 255).astype(np.uint8), 1)
    histozoo.write_annotations(directory / "0.geojson", [histozoo.Drawn(shapely.Point(9, 9), "neuron")])
    window: StudyDriver = open_window(directory)
    window.select_tab(1)
    tab = window.annotation_tab
    assert window.study.classes == ["neuron"]
    window.select_job("Measure areas of tissue")
    assert (read_table_widget(tab.class_table), tab.isVisible()) == ([], True)

    def read_displayed_classes():
        layer = window.panel.canvas.overlay_layer
        level = next(level for level in layer.data if level.shape == (256, 256))
        return [layer.features["class"][level[245, column]] for column in (30, 220)]

    for name, outer_x, inner_x in (("red", 10, 120), ("blue", 245, 136)):
        window.add_class(name)
        window.drag_mouse((outer_x, 10), (inner_x, 80), (outer_x, 150), (inner_x, 220))
        window.wait_until_idle()
    annotations = window.study.get_annotations(window.panel.image)
    assert [annotation.geometry.geom_type for annotation in annotations] == ["LineString"] * 2
    assert read_displayed_classes() == ["red", "blue"]
    assert [int(row[2].rstrip("%")) for row in read_table_widget(tab.class_table)] == pytest.approx([50, 50], abs=3)
    window.click_button(tab.tools["Click"])
    window.click_image((245, 150), RIGHT_BUTTON)
    assert window.study.get_annotations(window.panel.image) == annotations[:1]
    window.click_button(tab.undo_button)

    window.select_tab(2)
    assert read_displayed_classes() == ["", ""]
    window.click_button(window.results_tab.run_button)
    window.wait_until_idle()
    wait_until(lambda: read_displayed_classes() == ["red", "blue"], 30)
    fractions = [float(row["share_red"]) for row in read_table(window.study.results_directory / "summary.csv")]
    assert fractions == pytest.approx([0.5, 0.25], abs=0.03)
    assert not window.results_tab.correct_all.isVisible()
    window.select_job("Count cells")
    window.select_item(window.results_tab.form.region_selector, "red (pixel model)")
    assert (window.study.classes, window.study.settings.region_job) == (["neuron"], "pixels")
    window.select_tab(1)
    window.click_button(tab.pretrained_button)
    dialog = tab.findChild(ModelDialog)
    window.select_item(dialog.picker.selector, "unet.brca-m2c")
    window.click_button(dialog.use_button)
    window.wait_until_idle()
    assert tab.preview.predictions.class_names == window.study.classes[1:] == ["lymphocyte", "stromal", "tumour"]


def test_layer_opens_as_study_with_threshold_sliders(open_window, tmp_path, monkeypatch):
    # The study is saved in the user's data directory, which a new worker process reads from its environment.
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr("napari_histozoo.worker._WORKERS", defaultdict(list))
    window: StudyDriver = open_window(None)
    pixels = simulate_field(np.random.default_rng(0), 0.5, is_membrane=False)[0][:128, :192]
    window.viewer.add_image(pixels)
    panel = window.viewer.window.add_plugin_dock_widget(PLUGIN, "Study")[1]
    panel.open_menu.actions()[-1].trigger()
    window.attach_panel()
    window.select_job("Score IHC")
    window.select_tab(1)
    tab = window.threshold_tab
    totals = dict(read_table_widget(tab.totals))
    assert totals["3+"] != "0 (0%)"
    tab.sliders["3+"].slider.setValue(150)
    tab.sliders["1+"].slider.setValue(150)  # it stops below the next threshold
    assert window.study.settings.thresholds == {"3+": 1.5, "1+": 0.39}
    wait_until(lambda: dict(read_table_widget(tab.totals))["3+"] == "0 (0%)", 30)
    preview_counts = [text.split()[0] for _, text in read_table_widget(tab.totals)[:4]]
    window.run_study()
    assert read_table_widget(window.results_tab.table)[0][2:6] == preview_counts

    window.select_tab(1)
    window.select_item(tab.selectors["compartment"], "membrane")
    window.wait_until_idle()
    assert "with 'Pixel size'" in tab.job.error_label.text()
    assert tab.job.error_label.y() < 20
    window.select_job("Measure a stain")
    assert (list(tab.sliders), tab.job.error_label.isVisible()) == (["dab"], False)


def test_view_opens_slide_as_study(viewer, monkeypatch):
    monkeypatch.setattr("napari.Viewer", lambda: viewer)
    monkeypatch.setattr("napari.run", lambda: None)
    sources = []
    monkeypatch.setattr("napari_histozoo.study.panel.StudyPanel.open_study", lambda _, source: sources.append(source))
    histozoo.view(histozoo.sample_slide())
    assert [layer.metadata["histozoo_slide"] for layer in viewer.layers] == sources == [histozoo.sample_slide()]
