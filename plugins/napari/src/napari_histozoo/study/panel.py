"""The container of the tabs. It holds the open study and the current image, and shows the equivalent commands."""

from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

import histozoo
import napari
import numpy as np
from napari.layers import Image
from napari.qt.threading import create_worker
from qtpy.QtCore import QEvent, QSignalBlocker, Qt, QTimer
from qtpy.QtGui import QKeySequence, QShortcut
from qtpy.QtWidgets import (
    QApplication,
    QDockWidget,
    QFileDialog,
    QMainWindow,
    QMenu,
    QPushButton,
    QTabWidget,
    QVBoxLayout,
    QWidget,
)

from napari_histozoo import tasks
from napari_histozoo.forms import create_combo_box
from napari_histozoo.jobs import JobBar, PlainTextLabel, show_text_dialog
from napari_histozoo.slides import get_layer_source, open_for_display
from napari_histozoo.study.annotation_tab import AnnotationTab
from napari_histozoo.study.canvas import Canvas
from napari_histozoo.study.images_tab import ImagesTab, shorten_name
from napari_histozoo.study.preview_tab import PreviewTab
from napari_histozoo.study.results_tab import ResultsTab
from napari_histozoo.study.settings_tab import SettingsTab
from napari_histozoo.study.tab import Tab, create_row_layout
from napari_histozoo.study.threshold_tab import ThresholdTab
from napari_histozoo.study.validation_tab import ValidationTab

MIN_WIDTH_PX = 400
REFRESH_DELAY_MS = 100
WELCOME_TEXT = (
    "Open a directory of images, one image or a layer. Then count cells, score IHC, measure a stain or measure areas "
    "of tissue, and compare the groups. Your work is saved automatically, and your own files are never changed."
)


class StudyPanel(QWidget):
    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__()
        self.viewer = napari_viewer
        self.canvas = Canvas(napari_viewer, self)
        self.job = JobBar(error_label=PlainTextLabel())
        self.study: histozoo.Study | None = None
        self.image: Path | None = None
        """The displayed image."""
        self._requested_image: Path | None = None
        self._slide: histozoo.Slide | None = None
        self._width_px = 0
        self._refresh_timer = QTimer(self)
        self.tabs = QTabWidget()
        self.title = PlainTextLabel()
        self.welcome = PlainTextLabel(WELCOME_TEXT)
        self.job_selector = create_combo_box()
        self.open_button = QPushButton("Open\u2026")
        self.open_menu = QMenu(self)
        self.commands_button = QPushButton("Commands")
        self.previous_button = QPushButton("\u25c0")
        self.next_button = QPushButton("\u25b6")
        self.images_tab = ImagesTab(self)
        self.annotation_tab = AnnotationTab(self)
        self.threshold_tab = ThresholdTab(self)
        self.results_tab = ResultsTab(self)
        self.validation_tab = ValidationTab(self)
        self.settings_tab = SettingsTab(self)
        self._tabs: list[Tab] = [
            self.images_tab,
            self.annotation_tab,
            self.threshold_tab,
            self.results_tab,
            self.validation_tab,
            self.settings_tab,
        ]
        self._build_layout()
        self._connect_signals()

    def _build_layout(self) -> None:
        layout = QVBoxLayout(self)
        job_row = create_row_layout(self.job_selector, self.open_button, self.commands_button)
        navigation_row = create_row_layout(self.previous_button, self.next_button, self.title)
        layout.setContentsMargins(4, 2, 4, 2)
        layout.setSpacing(4)
        job_row.setStretch(0, 1)
        navigation_row.setStretch(2, 1)
        layout.addLayout(job_row)
        layout.addLayout(navigation_row)
        layout.addWidget(self.job.error_label)
        layout.addWidget(self.welcome)
        layout.addWidget(self.tabs, stretch=1000)
        layout.addWidget(self.job)
        layout.addStretch(1)
        self.job_selector.setToolTip("Each job has its own classes, annotations, model and results.")
        self.commands_button.setToolTip("Show the shell commands that reproduce this study.")
        self.open_button.setMenu(self.open_menu)
        self.setMinimumWidth(MIN_WIDTH_PX)
        self._show_controls(is_open=False)

    def _connect_signals(self) -> None:
        self._refresh_timer.setSingleShot(True)
        self._refresh_timer.timeout.connect(self.refresh)
        self.open_menu.addAction("A directory of images\u2026", self._select_directory)
        self.open_menu.addAction("One image\u2026", self._select_file)
        self.open_menu.addAction("The selected layer", self.open_layer)
        self.job_selector.activated.connect(self._on_job_selected)
        self.commands_button.clicked.connect(self._show_commands)
        self.tabs.currentChanged.connect(self._on_tab_changed)
        self.canvas.view_idle.connect(self._save_window_state)
        for button, key, step in ((self.previous_button, "PgUp", -1), (self.next_button, "PgDown", 1)):
            button.setToolTip(f"Page {'Up' if step < 0 else 'Down'}")
            button.setFixedWidth(34)
            button.clicked.connect(partial(self._step_image, step))
            QShortcut(QKeySequence(key), self).activated.connect(button.click)

    @property
    def current_tab(self) -> Tab:
        return cast("Tab", self.tabs.currentWidget())

    @property
    def preview_tab(self) -> PreviewTab:
        return next(tab for tab in self._tabs if isinstance(tab, PreviewTab) and tab.is_available)

    @property
    def channel_names(self) -> list[str]:
        """The fluorescence channels of the displayed image."""
        fluorescence = self._slide.glow if self._slide else None
        return [*fluorescence.names, *fluorescence.other_names] if fluorescence else []

    def open_study(self, source: Path | np.ndarray, job_name: str | None = None) -> None:
        """Open a directory or one image. The controls are hidden until then, so that no annotation is lost."""
        self._save_window_state()
        for tab in self._tabs:
            tab.stop_jobs()
        self.canvas.set_drawing_mode("")
        self.study = None
        self.image = None
        self._requested_image = None
        self._show_controls(is_open=False)
        self.job.start(partial(tasks.open_study, source, job_name), self._on_study_opened, "Opening the study")

    def open_layer(self) -> None:
        """Open the selected image layer as a study."""
        with self.job.report_errors():
            self.open_study(get_layer_source(self.viewer, self.canvas.image_layer))

    def show_image(self, image: Path, view: list[float] | None = None) -> None:
        """Load `image` in a thread and display it. `view` is the x and y of the view's centre, and the zoom."""
        assert self.study
        self._requested_image = image
        settings = self.study.settings
        callbacks = {
            "returned": partial(self._on_image_loaded, image, view),
            "errored": partial(self._on_image_error, image),
        }
        create_worker(_open_pyramid, image, settings.channels, settings.plane, _connect=callbacks)

    def on_study_changed(self) -> None:
        """Update the overlay and the current tab after a change to the annotations, sample sheet or settings."""
        self.preview_tab.schedule_preview()
        self.draw_overlay()
        self.refresh()

    def draw_overlay(self) -> None:
        if self.study and self.image and not self.validation_tab.is_counting:
            tab = self.current_tab if self.current_tab.has_overlay else self.preview_tab
            tab.run_action(tab.draw_overlay)

    def schedule_refresh(self) -> None:
        if not self._refresh_timer.isActive():
            self._refresh_timer.start(REFRESH_DELAY_MS)

    def refresh(self) -> None:
        if self.study:
            self._refresh_timer.stop()
            self.current_tab.run_action(self.current_tab.refresh)
            for control in (self.previous_button, self.next_button, self.title):
                control.setVisible(not self.validation_tab.is_counting)

    def _on_study_opened(self, result: tuple[histozoo.Study, list[dict[str, Any]]]) -> None:
        study, methods = result
        self.study = study
        window_state = dict(study.window_state)
        self.settings_tab.methods = {method["name"]: method for method in methods}
        self.job_selector.clear()
        for name, job in study.JOBS.items():
            self.job_selector.addItem(job.title, name)
        self.job_selector.setCurrentText(study.job.title)
        with QSignalBlocker(self.tabs):
            self.tabs.clear()
            for tab in filter(attrgetter("is_available"), self._tabs):
                self.tabs.addTab(tab, tab.title)
                tab.load_study()
            self.tabs.setCurrentIndex(window_state.get("tab", 0))
        self._show_controls(is_open=True)
        self._hide_layer_docks()
        self.canvas.hide_other_layers()
        self._on_tab_changed()
        self.images_tab.job.warnings = self.job.warnings
        self.job.warnings = []
        is_read_only = study.home.parent != study.image_directory
        read_only_message = f"This directory is read-only, so the study is saved in {study.home}"
        self.images_tab.job.show_message(read_only_message if is_read_only else "")
        image = study.image_directory / window_state.get("image", "")
        if image in study.images:
            self.show_image(image, window_state.get("view"))
        else:
            self.show_image(study.images[0])

    def _on_image_loaded(self, image: Path, view: list[float] | None, result: tuple[histozoo.Slide, list[Any]]) -> None:
        slide_to_close: histozoo.Slide | None
        slide_to_close, levels = result
        if image == self._requested_image:
            slide_to_close, self._slide = self._slide, slide_to_close
            self.image = image
            self.job.show_message("")
            self._show_title(image)
            self.canvas.show_image(image, levels)
            self.preview_tab.reset_preview()
            if view:
                self.canvas.set_view((view[0], view[1]), view[2])
            else:
                self.canvas.fit_view()
            if self.canvas.overlay_layer in self.viewer.layers:
                self.draw_overlay()
            else:
                # Creating both layers at once would freeze the window.
                QTimer.singleShot(REFRESH_DELAY_MS, self.draw_overlay)
            self.images_tab.select_current_image()
            self.schedule_refresh()
            self._save_window_state()
        if slide_to_close:
            slide_to_close.close()

    def _on_image_error(self, image: Path, error: Exception) -> None:
        if image == self._requested_image:
            self.image = None
            self._show_title(image)
            self.canvas.remove_layers()
            self.job.show_error(str(error))

    def _show_title(self, image: Path) -> None:
        assert self.study
        images = self.study.images
        self.title.setText(f"{images.index(image) + 1} of {len(images)}:  {shorten_name(image, max_length=36)}")

    def _step_image(self, step: int) -> None:
        if self.study and self._requested_image and not self.validation_tab.is_counting:
            images = self.study.images
            self.show_image(images[(images.index(self._requested_image) + step) % len(images)])

    def _on_job_selected(self) -> None:
        assert self.study
        if self.job_selector.currentData() != self.study.job.name:
            self.open_study(self.study.image_directory, self.job_selector.currentData())

    def _on_tab_changed(self) -> None:
        if self.study:
            if self.current_tab is not self.validation_tab:
                self.validation_tab.stop_counting()
            self.draw_overlay()
            self.annotation_tab.activate_tool()  # which also refreshes the tab
            self._resize_dock(self.current_tab.preferred_width_px)
            self._save_window_state()

    def _resize_dock(self, width_px: int) -> None:
        """Give the panel `width_px`. The user's own width stays for as long as the tabs prefer the same."""
        dock = self.parentWidget()
        window = self.window()
        if width_px != self._width_px and isinstance(dock, QDockWidget) and isinstance(window, QMainWindow):
            self._width_px = width_px
            was_fitted = self.image and self.canvas.is_view_fitted
            window.resizeDocks([dock], [width_px], Qt.Orientation.Horizontal)
            QApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)  # the image must fit the resized canvas
            if was_fitted:
                self.canvas.fit_view()

    def _save_window_state(self) -> None:
        study = self.study
        if study and self.image and self.canvas.image_layer in self.viewer.layers:
            view = (
                None if self.canvas.is_view_fitted else [*self.canvas.view_centre, float(self.viewer.scene.camera.zoom)]
            )
            with self.job.report_errors():
                study.save_window_state(
                    job=study.job.name, image=study.get_image_name(self.image), view=view, tab=self.tabs.currentIndex()
                )

    def _hide_layer_docks(self) -> None:
        """Hide napari's layer docks, so that the panel fits a laptop screen. The Window menu restores them."""
        for dock in (self.window() or self).findChildren(QDockWidget):
            if dock.objectName() in ("layer controls", "layer list") and not dock.isHidden():
                dock.hide()
                self.destroyed.connect(dock.show)
        QApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)

    def _show_controls(self, is_open: bool) -> None:
        buttons = self.previous_button, self.next_button, self.commands_button
        for control in (self.tabs, self.job_selector, self.title, *buttons):
            control.setVisible(is_open)
        self.welcome.setVisible(not is_open)

    def _select_directory(self) -> None:
        if directory := QFileDialog.getExistingDirectory(self, "Choose the directory of images"):
            self.open_study(Path(directory))

    def _select_file(self) -> None:
        if path := QFileDialog.getOpenFileName(self, "Choose an image")[0]:
            self.open_study(Path(path))

    def _show_commands(self) -> None:
        assert self.study
        placeholder = "# Train or run the study first. Annotations are saved as files, and need no command."
        commands = self.study.commands() or [placeholder]
        show_text_dialog(self, "Commands that reproduce this study, oldest first", "\n\n".join(commands))


@cache
def _preload_layer_dependencies() -> None:
    """Load the modules and the unit registry that napari needs for its first layers, which takes half a second."""
    for module in ("pandas", "skimage.color.colorconv"):
        import_module(module)
    Image(np.zeros((1, 1), np.uint8))


def _open_pyramid(image: Path, channels: str | None, plane: str | None) -> tuple[histozoo.Slide, list[Any]]:
    """Return the slide and its levels. The smallest level is displayed first, so it is read here, in the thread."""
    _preload_layer_dependencies()
    slide = open_for_display(image, channels, plane)
    *levels, smallest_level = histozoo.pyramid(slide)
    return slide, [*levels, np.asarray(smallest_level)]
