"""Drives the Study panel with real mouse and key events, for tests, the manual's screenshots and a benchmark."""

import time
from typing import TYPE_CHECKING

import napari
import numpy as np
from qtpy.QtCore import QEventLoop, QPoint, Qt, QTimer
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication

if TYPE_CHECKING:
    from napari_histozoo.study.panel import StudyPanel

PLUGIN = "napari-histozoo"
LEFT_BUTTON = Qt.MouseButton.LeftButton
RIGHT_BUTTON = Qt.MouseButton.RightButton
NO_MODIFIER = Qt.KeyboardModifier.NoModifier


def process_events(duration_ms):
    loop = QEventLoop()
    QTimer.singleShot(duration_ms, loop.quit)
    loop.exec()


def wait_until(condition, timeout_seconds=600):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition was not met within {timeout_seconds} seconds."
        process_events(20)


class StudyDriver:
    def __init__(self, directory, size=(1366, 768)):
        self.viewer = napari.Viewer()
        self.viewer.window.resize(*size)
        self.viewer.window.activate()
        self.canvas_widget = self.viewer.window._qt_viewer.canvas.native
        if directory:
            self.open_study(directory)

    def open_study(self, directory):
        self.viewer.open(directory, plugin=PLUGIN)
        self.attach_panel()

    def attach_panel(self):
        self.panel: StudyPanel = self.viewer.window.add_plugin_dock_widget(PLUGIN, "Study")[1]
        self.annotation_tab = self.panel.annotation_tab
        self.threshold_tab = self.panel.threshold_tab
        self.results_tab = self.panel.results_tab
        self.wait_for_study()

    def wait_for_study(self):
        wait_until(lambda: not self.panel.job.is_busy)
        assert self.panel.study, self.panel.job.error_label.text()
        wait_until(lambda: self.panel.image)
        self.wait_until_idle()

    @property
    def study(self):
        return self.panel.study

    def wait_until_idle(self, include_scoring=False):
        wait_until(lambda: not (self.panel.preview_tab.is_busy or self.results_tab.job.is_busy))
        wait_until(lambda: not (include_scoring and self.annotation_tab.scoring_job.is_busy))
        self.panel.refresh()

    def select_tab(self, index):
        tab_bar = self.panel.tabs.tabBar()
        QTest.mouseClick(tab_bar, LEFT_BUTTON, pos=tab_bar.tabRect(index).center())
        process_events(30)

    def select_item(self, combo_box, text):
        assert combo_box.isVisible()
        index = combo_box.findText(text)
        assert index >= 0, [combo_box.itemText(index) for index in range(combo_box.count())]
        combo_box.setCurrentIndex(index)
        combo_box.textActivated.emit(text)
        combo_box.activated.emit(index)

    def select_job(self, title):
        self.select_item(self.panel.job_selector, title)
        self.wait_for_study()

    def run_study(self):
        self.select_tab(2)
        self.click_button(self.results_tab.run_button)
        self.wait_until_idle()
        assert not self.results_tab.job.error_label.text(), self.results_tab.job.error_label.text()

    def click_button(self, button):
        assert button.isVisible()
        assert button.isEnabled()
        QTest.mouseClick(button, LEFT_BUTTON, pos=QPoint(10, button.height() // 2))

    def press_key(self, key, modifier=NO_MODIFIER):
        self.canvas_widget.setFocus()
        QTest.keyClick(self.canvas_widget, key, modifier)

    def step_image(self, key=Qt.Key.Key_PageDown):
        previous_image = self.panel.image
        self.press_key(key)
        wait_until(lambda: self.panel.image != previous_image, 30)

    def wait_for_image(self, image):
        wait_until(lambda: self.panel.image == image, 30)
        self.wait_until_idle()

    def add_class(self, name):
        QTest.keyClicks(self.annotation_tab.new_class_name, name)
        QTest.keyClick(self.annotation_tab.new_class_name, Qt.Key.Key_Return)

    def select_class(self, name):
        self.press_key(str(self.study.classes.index(name) + 1))

    def edit_table_item(self, row, column, text):
        table = self.panel.images_tab.table
        if not table.item(row, column).isSelected():
            table.setCurrentCell(row, column)
        table.editItem(table.item(row, column))
        editor = QApplication.focusWidget()
        QTest.keyClicks(editor, text)
        QTest.keyClick(editor, Qt.Key.Key_Return)
        process_events(30)

    def click_image(self, coordinates, button=LEFT_BUTTON, modifier=NO_MODIFIER):
        QTest.mouseClick(self.canvas_widget, button, modifier, self._to_widget_position(coordinates))

    def drag_mouse(self, *path_coordinates):
        self.start_drag(*path_coordinates)
        self.release_mouse(path_coordinates[-1])

    def start_drag(self, *path_coordinates):
        QTest.mousePress(self.canvas_widget, LEFT_BUTTON, pos=self._to_widget_position(path_coordinates[0]))
        for coordinates in path_coordinates[1:]:
            process_events(40)  # napari throttles mouse move events
            QTest.mouseMove(self.canvas_widget, self._to_widget_position(coordinates))
        process_events(40)

    def release_mouse(self, coordinates):
        QTest.mouseRelease(self.canvas_widget, LEFT_BUTTON, pos=self._to_widget_position(coordinates))
        process_events(40)

    def save_screenshot(self, path):
        self.canvas_widget.repaint()  # napari selects the pyramid level when it paints
        process_events(300)
        self.viewer.screenshot(path, canvas_only=False, flash=False)

    def _to_widget_position(self, coordinates):
        camera = self.viewer.scene.camera
        offset = np.subtract(coordinates, camera.center[:-3:-1]) * camera.zoom
        x, y = offset + np.divide(self.viewer.canvas.size[::-1], 2)
        return QPoint(round(x), round(y))
