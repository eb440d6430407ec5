"""Counting frames in the real window, from the sample to the corrected figure."""

import shutil

import histozoo
import numpy as np
import pytest
from helpers.files import read_table
from helpers.frames import find_cells, write_sections
from helpers.napari_driver import PLUGIN, RIGHT_BUTTON, StudyDriver, wait_until
from qtpy.QtCore import Qt

pytestmark = pytest.mark.slow

COUNTED_FRAME_COUNT = 14


@pytest.fixture
def driver(qtbot, monkeypatch):
    monkeypatch.setenv("NAPARI_CONFIG", "")
    study_driver = StudyDriver(None)
    yield study_driver
    study_driver.viewer.close()


def test_sampled_frames_to_corrected_figure(driver, tmp_path):
    directory = tmp_path / "study"
    directory.mkdir()
    cells = write_sections(directory)
    study = histozoo.Study(directory, "cells")
    for index, image in enumerate(study.images):
        study.sheet.edit([image], animal=f"rat {index}", group="treated" if index >= 3 else "sham")
    study.update_settings(diameter="12um", measure="count_cell")
    study.run()
    driver.open_study(directory)
    tab = driver.panel.validation_tab
    driver.select_tab(driver.panel.tabs.indexOf(tab))
    driver.click_button(tab.sample_button)
    wait_until(lambda: not tab.job.is_busy)
    assert tab.is_counting, tab.job.error_label.text()
    frames = driver.study.frames_directory
    rows = read_table(frames / "frames.csv")
    for index, row in enumerate(rows[:COUNTED_FRAME_COUNT]):
        assert tab.counting.title.text().startswith(f"Frame {index + 1} of 40")
        assert [layer.name for layer in driver.viewer.layers if layer.visible] == [f"{row['frame']}.png", "Your count"]
        margin = (tab.counting.canvas.size[1] - int(row["width"])) / 2
        driver.click_image((5, 5))
        driver.click_image((6, 5), RIGHT_BUTTON)
        for point in find_cells(row, cells):
            driver.click_image(point.clip(0.5, [int(row["width"]) - 0.5, int(row["height"]) - 0.5]) + margin)
        if index == 1:
            driver.click_button(tab.counting.show_detections)
            assert len(driver.viewer.layers["Automatic detections"].data)
            driver.save_screenshot(tmp_path / "counting.png")
            driver.click_button(tab.counting.show_detections)
        driver.press_key(Qt.Key.Key_Return)
    assert not driver.study.count_annotations()

    driver.click_button(tab.correct_button)
    wait_until(lambda: not tab.job.is_busy)
    driver.panel.refresh()
    assert tab.figure.isVisible(), tab.job.error_label.text()
    driver.save_screenshot(tmp_path / "corrected.png")
    counts = read_table(driver.study.validation_directory / "by-frame.csv")[:COUNTED_FRAME_COUNT]
    assert [int(row["manual_cell"]) for row in counts] == [len(find_cells(row, cells)) for row in rows[: len(counts)]]
    (result,) = read_table(driver.study.directory / "comparison/statistics.csv")
    assert abs(float(result["difference"])) < 15 < 30 < float(result["corrected_difference"])
    assert "corrected" in tab.result_text.text()
    assert "shown in 1 of 14 frames" in tab.warning_text.text()
    assert [command.split()[1] for command in driver.study.commands()[-3:]] == ["sample-frames", "validate", "compare"]
    assert driver.panel.canvas.image_layer.visible
    assert (driver.study.export(tmp_path) / "validation/frames/frame-001.geojson").exists()

    driver.study.update_settings(diameter="10um")
    driver.panel.refresh()
    assert not tab.figure.isVisible()
    assert not tab.count_button.isEnabled()
    assert (frames / "frame-001.geojson").exists()


def test_point_counting_without_study(driver, tmp_path):
    histozoo.measure_stain(shutil.copy(histozoo.sample_slide(), tmp_path), tmp_path / "results", stain="dab")
    histozoo.sample_frames(tmp_path / "results", tmp_path / "frames", count=5)
    driver.viewer.open(tmp_path / "frames", plugin=PLUGIN)
    panel = driver.viewer.window.add_plugin_dock_widget(PLUGIN, "Count frames")[1]
    wait_until(panel.isVisible, 30)
    crosses = panel.counter.list_test_points(0)
    for key, cross in [("1", crosses[0]), ("1", crosses[1]), ("2", crosses[1]), ("1", crosses[2])]:
        driver.press_key(key)
        driver.click_image(cross + 2)
    driver.press_key("2")
    driver.press_key(Qt.Key.Key_A)
    driver.save_screenshot(tmp_path / "points.png")
    driver.press_key(Qt.Key.Key_Return)
    assert panel.index == 1
    points = histozoo.FrameCounter(tmp_path / "frames").read_points(0)
    assert np.array_equal(points["positive"], crosses[[0, 2]])
    assert len(points["negative"]) == len(crosses) - 2
