"""Counting the sampled frames by hand, one after another and without knowing their groups."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import histozoo
import napari
import numpy as np
from napari.layers import Points
from qtpy.QtCore import Qt, Signal
from qtpy.QtGui import QKeySequence, QShortcut
from qtpy.QtWidgets import QAbstractItemView, QCheckBox, QFileDialog, QInputDialog, QPushButton, QVBoxLayout, QWidget

from napari_histozoo.jobs import JobBar, PlainTextLabel
from napari_histozoo.study.canvas import Canvas
from napari_histozoo.study.tab import Table, create_row_layout

POINT_SIZE_SCREEN_PX = 14
REMOVAL_DISTANCE_SCREEN_PX = 20
MAX_VISIBLE_CLASSES = 8
BRIGHT_COLOURS = [(0, 255, 255), (255, 255, 0), (255, 0, 255), (255, 255, 255)]  # unlike any stain or line
CELL_INSTRUCTIONS = (
    "Click on each cell that is inside the frame or touches a dashed green line, unless it touches a solid red line. "
    "Ignore greyed areas. A right-click removes a point."
)
POINT_INSTRUCTIONS = (
    "Choose a class, and click on each cross whose centre lies on it. A right-click removes a point. Leave a cross "
    "unmarked if it lies on none of the classes."
)


class FrameCountingPanel(QWidget):
    """A dock widget of its own for a counter who must not see the study, and a part of the study's last tab."""

    frame_saved = Signal()

    def __init__(self, napari_viewer: napari.Viewer, job: JobBar | None = None) -> None:
        """Errors are shown in `job`, or else in a bar of this widget."""
        super().__init__()
        self.viewer = napari_viewer
        self.canvas = Canvas(napari_viewer, self)
        self.job = job or JobBar()
        self.counter: histozoo.FrameCounter | None = None
        self.index = 0
        self._statuses = list[str]()
        self._points = np.empty((0, 3))
        """The x, y and class index of each point in the displayed frame."""
        self._has_changes = False
        self._layers = dict[str, Any]()
        self.title = PlainTextLabel()
        self.instructions = PlainTextLabel()
        self.class_table = Table()
        self.show_detections = QCheckBox("Show the automatic detections")
        self.open_button = QPushButton("Open frames\u2026")
        self.confirm_button = self._create_button(
            "Confirm and show the next (Enter)", self.confirm_frame, "Return", "Enter"
        )
        self.back_button = self._create_button("Back", self._show_previous_frame, "Backspace")
        self.skip_button = self._create_button("Skip\u2026", self._skip_frame)
        self.fill_button = self._create_button("Mark all other crosses (A)", self._mark_remaining_points, "A")
        self._controls = QWidget()
        self._build_layout(is_standalone=job is None)
        self.canvas.clicked.connect(self._on_click)
        self.open_button.clicked.connect(self._select_directory)
        self.show_detections.toggled.connect(lambda: self._run_action(self._draw_detections))
        for row in range(9):
            QShortcut(QKeySequence(str(row + 1)), self).activated.connect(partial(self.class_table.selectRow, row))

    def _build_layout(self, is_standalone: bool) -> None:
        self.title.setStyleSheet("font-weight: bold")
        self.confirm_button.setStyleSheet("font-weight: bold")
        self.skip_button.setToolTip(
            "For a frame that cannot be counted. Confirm an empty frame instead of skipping it."
        )
        self.show_detections.setToolTip(
            "They influence your count, so the report says in how many frames you saw them."
        )
        self.class_table.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.class_table.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.class_table.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        controls = QVBoxLayout(self._controls)
        for widget in (self.title, self.instructions, self.class_table, self.fill_button, self.confirm_button):
            controls.addWidget(widget)
        controls.addLayout(create_row_layout(self.back_button, self.skip_button))
        controls.addWidget(self.show_detections)
        layout = QVBoxLayout(self)
        layout.addWidget(self._controls)
        self._controls.hide()
        for box in (layout, controls):
            box.setContentsMargins(0, 0, 0, 0)
        if is_standalone:
            layout.setContentsMargins(4, 2, 4, 2)
            layout.insertWidget(0, self.open_button)
            layout.addWidget(self.job)
            layout.addStretch(1)
            self.setMinimumWidth(320)

    @property
    def is_finished(self) -> bool:
        return "open" not in self._statuses

    def open_frames(self, directory: Path) -> None:
        """Show the first frame of `directory` that has no count. If it is open already, unsaved points are kept."""
        previous_counter = self.counter
        self.counter = histozoo.FrameCounter(directory)
        self._statuses = self.counter.list_statuses()
        is_same = previous_counter and previous_counter.directory == directory
        self.instructions.setText(POINT_INSTRUCTIONS if self.counter.is_point_counting else CELL_INSTRUCTIONS)
        self.fill_button.setVisible(self.counter.is_point_counting)
        self._controls.show()
        if is_same and self._has_changes:
            self._draw_frame()
        else:
            self._show_frame([*self._statuses, "open"].index("open") % len(self._statuses))

    def hide_frames(self) -> None:
        """Remove this widget's layers from the viewer."""
        self.canvas.remove_layers()
        for layer in self._layers.values():
            if layer in self.viewer.layers:
                self.viewer.layers.remove(layer)
        self._controls.hide()

    def confirm_frame(self) -> None:
        assert self.counter
        if self._has_changes or self._statuses[self.index] == "open":  # a skipped frame must not become an empty one
            self.counter.save_points(self.index, self._split_points())
        self._show_next_frame()

    def _create_button(self, text: str, action: Callable[[], None], *keys: str) -> QPushButton:
        button = QPushButton(text)
        button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        button.clicked.connect(lambda: self._run_action(action))
        for key in keys:
            shortcut = QShortcut(QKeySequence(key), button)
            shortcut.setAutoRepeat(False)  # holding Enter would confirm many frames as empty
            shortcut.activated.connect(button.click)
        return button

    def _run_action(self, action: Callable[[], None]) -> None:
        self.job.show_message("")
        with self.job.report_errors():
            action()

    def _select_directory(self) -> None:
        if directory := QFileDialog.getExistingDirectory(self, "Choose the directory that sample-frames wrote"):
            self._run_action(partial(self.open_frames, Path(directory)))

    def _skip_frame(self) -> None:
        assert self.counter
        reason, is_accepted = QInputDialog.getText(self, "Skip this frame", "Why can it not be counted?")
        if is_accepted:
            self.counter.skip_frame(self.index, reason)
            self._show_next_frame()

    def _show_next_frame(self) -> None:
        assert self.counter
        self._statuses = self.counter.list_statuses()
        open_indices = [index for index, status in enumerate(self._statuses) if status == "open"]
        self._show_frame(min(open_indices, key=lambda index: index < self.index, default=self.index))
        self.frame_saved.emit()

    def _show_previous_frame(self) -> None:
        if self._has_changes:
            raise histozoo.HistozooError("This frame has points that are not saved. Confirm it first.")
        self._show_frame((self.index - 1) % len(self._statuses))

    def _show_frame(self, index: int) -> None:
        assert self.counter
        class_points = enumerate(self.counter.read_points(index).values())
        self._points = np.concatenate([np.c_[points, np.full(len(points), label)] for label, points in class_points])
        self.index = index
        self._has_changes = False
        self._draw_frame()

    def _draw_frame(self) -> None:
        assert self.counter
        path = self.counter.get_image_path(self.index)
        with histozoo.open_slide(path, modality="brightfield") as slide:
            self.canvas.show_image(path, [np.asarray(histozoo.pyramid(slide)[0])])
        for layer in self.viewer.layers:
            layer.visible = layer in (self.canvas.image_layer, *self._layers.values())
        self.canvas.fit_view()
        self._draw_detections()
        self._draw_points()

    def _draw_detections(self) -> None:
        assert self.counter
        if self.show_detections.isChecked():
            self._draw_layer("Automatic detections", self.counter.reveal_detections(self.index), "ring", 2)
        elif self._layers.get("Automatic detections") in self.viewer.layers:
            self.viewer.layers.remove(self._layers["Automatic detections"])

    def _draw_points(self) -> None:
        points = self._split_points()
        self._draw_layer("Your count", points, "disc", 1)
        rows = [[name, str(label + 1), str(len(xy))] for label, (name, xy) in enumerate(points.items())]
        self.class_table.set_rows(["Class", "Key", "Count"], rows)
        self.class_table.set_colours(_list_colours(len(rows)))
        self.class_table.fit_height(MAX_VISIBLE_CLASSES)
        if self.class_table.currentRow() < 0:
            self.class_table.selectRow(0)
        status = "" if self._statuses[self.index] == "open" or self._has_changes else f", {self._statuses[self.index]}"
        remainder = "All are done." if self.is_finished else f"{self._statuses.count('open')} remain."
        self.title.setText(f"Frame {self.index + 1} of {len(self._statuses)}{status}. {remainder}")

    def _draw_layer(self, name: str, class_points: dict[str, np.ndarray], symbol: str, relative_size: float) -> None:
        if self._layers.get(name) not in self.viewer.layers:
            self._layers[name] = self.viewer.add_layer(Points(name=name, ndim=2, border_color="black"))
        layer = self._layers[name]
        layer.data = np.concatenate(list(class_points.values()))[:, ::-1]
        if len(layer.data):
            colours = np.divide(_list_colours(len(class_points)), 255)
            layer.face_color = colours.repeat(list(map(len, class_points.values())), axis=0)
            layer.size = relative_size * POINT_SIZE_SCREEN_PX / self.viewer.scene.camera.zoom
            layer.symbol = symbol
        layer.selected_data = set()
        layer.editable = False  # a point from napari's own tool would not be counted
        layer.help = ""  # it names keys that choose a class here
        self.viewer.help = ""

    def _split_points(self) -> dict[str, np.ndarray]:
        assert self.counter
        return {
            name: self._points[self._points[:, 2] == label, :2] for label, name in enumerate(self.counter.class_names)
        }

    def _on_click(self, coordinates: tuple[float, float], is_right_button: bool, _: bool) -> None:
        assert self.counter
        position = np.array(coordinates)
        if is_right_button:
            distances = np.linalg.norm(self._points[:, :2] - position, axis=1)
            if distances.min(initial=np.inf) * self.viewer.scene.camera.zoom <= REMOVAL_DISTANCE_SCREEN_PX:
                self._set_points(np.delete(self._points, distances.argmin(), axis=0))
        elif not self.counter.is_point_counting:
            self._set_points(np.r_[self._points, [[*position, self.class_table.currentRow()]]])
        elif len(crosses := self.counter.list_test_points(self.index)):
            index = np.linalg.norm(crosses - position, axis=1).argmin()
            other_points = self._points[np.not_equal(self._find_marked_crosses(crosses), index)]
            self._set_points(np.r_[other_points, [[*crosses[index], self.class_table.currentRow()]]])

    def _mark_remaining_points(self) -> None:
        assert self.counter
        crosses = self.counter.list_test_points(self.index)
        unmarked_crosses = np.delete(crosses, self._find_marked_crosses(crosses), axis=0)
        labels = np.full(len(unmarked_crosses), self.class_table.currentRow())
        self._set_points(np.r_[self._points, np.c_[unmarked_crosses, labels]])

    def _find_marked_crosses(self, crosses: np.ndarray) -> list[int]:
        """Return the index in `crosses` that is nearest to each point."""
        return [int(np.linalg.norm(crosses - point, axis=1).argmin()) for point in self._points[:, :2]]

    def _set_points(self, points: np.ndarray) -> None:
        self._points = points
        self._has_changes = True
        self._draw_points()


def _list_colours(class_count: int) -> list[tuple[int, int, int]]:
    return [*BRIGHT_COLOURS, *histozoo.generate_class_colours(class_count)][:class_count]
