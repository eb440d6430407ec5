"""The tab for annotating, training and correcting."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import histozoo
import numpy as np
import shapely
from qtpy.QtGui import QKeySequence, QShortcut
from qtpy.QtWidgets import QAbstractItemView, QButtonGroup, QCheckBox, QLineEdit, QRadioButton, QTableWidgetItem
from shapely.geometry.base import BaseGeometry

from napari_histozoo import tasks
from napari_histozoo.jobs import JobBar, PlainTextLabel
from napari_histozoo.overlays import Overlay
from napari_histozoo.study.canvas import CLICK_TOLERANCE_PX
from napari_histozoo.study.model_dialog import ModelDialog
from napari_histozoo.study.preview_tab import PreviewTab
from napari_histozoo.study.status_text import format_model_status, format_score
from napari_histozoo.study.tab import UNANNOTATED_WARNING, TabHost, Table, open_in_default_application
from napari_histozoo.study.task_controls import CLICK_TOOL, CONFIRM_TOOL, DRAWING_MODES, TASK_CONTROLS, TaskControls

if TYPE_CHECKING:
    from histozoo import Drawn, Preview


DEFAULT_DIAMETER_PX = 16  # used until cells have been detected
REVIEW_WIDTH_CELLS = 10
REVIEW_WIDTH_TILES = 7


class AnnotationTab(PreviewTab):
    title = "2 Annotate"

    def __init__(self, panel: TabHost) -> None:
        super().__init__(panel)
        self._highlight: BaseGeometry | None = None
        self._training_warnings: list[str] | None = None
        """The warnings of a training run whose result has not been displayed yet."""
        self.is_training = False
        self._reviewed_coordinates = set[tuple[float, ...]]()
        self._preview_totals = dict[str, str]()
        self.class_table = Table()
        self.new_class_name = QLineEdit()
        self.tools = {name: QRadioButton(name) for name in DRAWING_MODES}
        self.hint = PlainTextLabel()
        self.correct_image = QCheckBox("Count this image's annotations as corrections")
        self.status = PlainTextLabel()
        self.score = PlainTextLabel()
        self.scoring_job = JobBar(is_urgent=False)
        self._tool_group = QButtonGroup(self)
        self.add_class_button = self.create_button("Add class", self._add_class)
        self.undo_button = self.create_button("Undo", partial(self._step_history, is_undo=True), "Ctrl+Z")
        self.redo_button = self.create_button("Redo", partial(self._step_history, is_undo=False), "Ctrl+Shift+Z")
        self.least_certain_button = self.create_button("Go to the least certain", self._go_to_least_certain, "U")
        self.confirm_image_button = self.create_button(
            "Confirm the image", self._confirm_image, "Every cell is correct, so the image counts as fully annotated."
        )
        self.train_button = self.create_button(
            "Train",
            self.train_model,
            "Train on all annotated images, and fine-tune the detector on the confirmed regions.",
        )
        self.pretrained_button = self.create_button(
            "Pretrained\u2026", self._choose_model, "Use a pretrained model or a model file, instead of training one."
        )
        self.open_report_button = self.create_button(
            "Open the report", lambda: open_in_default_application(self.study.report)
        )
        self._build_layout()
        self._connect_signals()

    def _build_layout(self) -> None:
        self.new_class_name.setPlaceholderText("Name of a new class")
        self.class_table.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.class_table.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.class_table.setEditTriggers(QAbstractItemView.EditTrigger.DoubleClicked)
        self.class_table.setToolTip("The keys 1 to 9 select a class. Double-click on a class to rename it.")
        self.train_button.setStyleSheet("font-weight: bold")
        self.correct_image.setToolTip("They then override the model in the results. Otherwise they only train it.")
        self.tools[CLICK_TOOL].setChecked(True)
        self.add_row(self.class_table)
        self.add_row(self.new_class_name, self.add_class_button)
        self.add_row(*self.tools.values())
        self.add_row(self.hint)
        self.add_row(self.undo_button, self.redo_button, self.show_predictions)
        self.add_row(self.least_certain_button, self.confirm_image_button)
        self.add_row(self.correct_image)
        self.add_row(self.train_button, self.pretrained_button, self.open_report_button)
        for widget in (self.status, self.score, self.scoring_job):
            self.add_row(widget)
        self.body_layout.addStretch()

    def _connect_signals(self) -> None:
        canvas = self.panel.canvas
        for tool in self.tools.values():
            self._tool_group.addButton(tool)
        self._tool_group.buttonClicked.connect(self.activate_tool)
        self.correct_image.clicked.connect(partial(self.run_action, self._set_corrected))
        self.class_table.itemChanged.connect(lambda item: self.run_action(self._rename_class, item))
        self.new_class_name.returnPressed.connect(self.add_class_button.click)
        self.job.busy_changed.connect(self._on_busy_changed)
        canvas.clicked.connect(lambda *click: self.run_action(self._on_click, *click) if self.isVisible() else None)
        canvas.shape_drawn.connect(lambda shape: self.run_action(self._on_shape_drawn, shape))
        shortcuts: dict[str, Callable[[], object]] = {
            "Ctrl+Z": self.undo_button.click,
            "Ctrl+Shift+Z": self.redo_button.click,
            "U": self.least_certain_button.click,
        }
        shortcuts |= {str(row + 1): partial(self.class_table.selectRow, row) for row in range(9)}
        for key, action in shortcuts.items():
            QShortcut(QKeySequence(key), self).activated.connect(action)

    @property
    def is_available(self) -> bool:
        return bool(self.study.job.unit)

    def load_study(self) -> None:
        self._preview_totals = {}
        self._training_warnings = None
        self.class_table.setRowCount(0)
        self.tools[next(iter(self._controls.hints))].setChecked(True)

    def refresh(self) -> None:
        study = self.study
        annotation_counts = study.count_annotations()
        controls = self._controls
        rows = [[name, f"{annotation_counts[name]:,}", self._preview_totals.get(name, "")] for name in study.classes]
        header = ["Class", "Annotations", controls.total_header]
        self.class_table.set_rows(header, rows, editable_columns=[0])
        self.class_table.set_colours(self._class_colours)
        self.class_table.fit_height(8)
        if not self.class_table.selectedItems():
            self.class_table.selectRow(0)
        for name, tool in self.tools.items():
            tool.setVisible(name in controls.hints)
        self.confirm_image_button.setVisible(CONFIRM_TOOL in controls.hints)
        self.hint.setText(controls.hints.get(self._selected_tool, ""))
        self.correct_image.setVisible(study.supports_corrections)
        self.correct_image.setChecked(bool(self.panel.image and study.is_corrected(self.panel.image)))
        self.status.setText(format_model_status(study))
        self.score.setText(format_score(study))
        self.open_report_button.setEnabled(study.report.exists())

    def activate_tool(self) -> None:
        self.panel.canvas.set_drawing_mode(DRAWING_MODES[self._selected_tool] if self.isVisible() else "")
        self.panel.refresh()

    def reset_preview(self) -> None:
        self._highlight = None
        self._reviewed_coordinates = set()
        super().reset_preview()

    def draw_overlay(self) -> None:
        image = self.panel.image
        if not image:
            return
        annotations = self.study.get_annotations(image)
        class_names = self.study.classes
        preview = self._visible_preview
        has_predictions = preview is self.preview
        predictions, removed_coordinates = preview.apply_corrections(annotations, class_names)
        totals = preview.format_class_totals(predictions) if has_predictions else []
        self._preview_totals = dict(zip(class_names, totals, strict=False))
        overlay = Overlay(
            self.panel.canvas.size,
            class_names,
            self._class_colours,
            predictions if has_predictions else None,
            annotations,
            removed_coordinates,
            preview.area,
            self._highlight,
        )
        self.panel.canvas.show_overlay(overlay)
        self.panel.schedule_refresh()

    def train_model(self) -> None:
        self.scoring_job.stop()
        self.job.start(self.study.train, self._on_trained, "Training")
        self.is_training = True
        self.train_button.setEnabled(False)

    def _on_trained(self, _: None) -> None:
        self._training_warnings = [warning for warning in self.job.warnings if not UNANNOTATED_WARNING.match(warning)]
        self.job.warnings = []
        self._reviewed_coordinates.clear()
        self.start_preview()

    def _on_busy_changed(self, is_busy: bool) -> None:
        self.is_training &= is_busy
        self.train_button.setEnabled(not self.is_training)

    def start_preview(self) -> None:
        if not self.is_training:
            super().start_preview()

    def show_preview(self, image: Path, preview: Preview) -> None:
        """Cross-validation starts only now, so that it does not delay the preview."""
        if self._training_warnings is not None and self.study.can_score and self.study.is_score_behind:
            status_text = f"Cross-validating on held-out {self.study.sheet.unit_noun}s"
            self.scoring_job.start(self.study.score, lambda _: self.panel.refresh(), status_text)
        self.job.warnings = self._training_warnings or []  # a preview's own warnings only repeat those of training
        self._training_warnings = None
        super().show_preview(image, preview)

    def _choose_model(self) -> None:
        dialog = ModelDialog(self, str(self.study.job.unit))
        dialog.model_chosen.connect(self._import_model)
        dialog.open()

    def _import_model(self, model: str | Path) -> None:
        self.scoring_job.stop()
        job = partial(tasks.call_without_monitor, self.study.import_model, (model,))
        self.job.start(job, self._on_model_imported, "Loading the model")
        self.is_training = True

    def _on_model_imported(self, _: None) -> None:
        self.study.add_model_classes()
        self.reset_preview()
        self.panel.refresh()

    def _set_corrected(self, is_corrected: bool) -> None:
        if self.panel.image:
            self.study.set_corrected([self.panel.image], is_corrected)

    def _on_click(self, coordinates: tuple[float, float], is_right_button: bool, is_shift_pressed: bool) -> None:
        preview = self._visible_preview
        radius = CLICK_TOLERANCE_PX / self.panel.viewer.scene.camera.zoom
        if not is_right_button:
            label = self._selected_class
            self._edit_annotations(
                lambda annotations: preview.annotate_at(annotations, coordinates, label, is_exact=is_shift_pressed)
            )
        elif is_shift_pressed:
            self._edit_annotations(lambda annotations: preview.delete_annotation_at(annotations, coordinates, radius))
        else:
            self._edit_annotations(lambda annotations: preview.remove_cell_at(annotations, coordinates, radius))

    def _on_shape_drawn(self, shape: BaseGeometry) -> None:
        if self._selected_tool == CONFIRM_TOOL:
            self._confirm_region(shape)
        else:
            self._edit_annotations(lambda annotations: [*annotations, histozoo.Drawn(shape, self._selected_class)])
            self._preview_timer.start(0)  # unlike clicks, shapes need no debouncing

    def _confirm_image(self) -> None:
        if self._visible_preview.area.area < np.prod(self.panel.canvas.size):
            raise histozoo.HistozooError(
                "This image is too large to confirm as a whole. Confirm regions of it instead."
            )
        self._confirm_region(self._visible_preview.area)

    def _confirm_region(self, region: BaseGeometry) -> None:
        if self.show_predictions.isChecked() and not self.preview:
            raise histozoo.HistozooError("Wait until this image's cells are shown, or untick 'Show the result'.")
        preview = self._visible_preview
        self._edit_annotations(lambda annotations: preview.confirm_region(annotations, region, self.study.classes))

    def _edit_annotations(self, edit: Callable[[list[Drawn]], list[Drawn]]) -> None:
        image = self.panel.image
        if not image:
            return
        annotations = self.study.get_annotations(image)
        edited_annotations = edit(annotations)
        if edited_annotations != annotations:
            self.study.set_annotations({image: edited_annotations})
            self._highlight = None
            self.panel.on_study_changed()

    def _step_history(self, is_undo: bool) -> None:
        images = self.study.annotations.undo() if is_undo else self.study.annotations.redo()
        if images and self.panel.image not in images:
            self.panel.show_image(images[0])
        self.panel.on_study_changed()

    def _go_to_least_certain(self) -> None:
        image = self.panel.image
        if not (self.preview and image):
            raise histozoo.HistozooError("Wait until the model has analysed this image.")
        candidates = self.preview.rank_by_uncertainty(self.study.get_annotations(image), self.study.classes).tolist()
        coordinates = next((point for point in map(tuple, candidates) if point not in self._reviewed_coordinates), None)
        if not coordinates:
            raise histozoo.HistozooError("Nothing is left to review here. Continue with another image.")
        self._reviewed_coordinates.add(coordinates)
        tile_stride = self.preview.predictions.square
        object_size_px = max(tile_stride) if tile_stride else self.preview.diameter
        view_width_px = object_size_px * (REVIEW_WIDTH_TILES if tile_stride else REVIEW_WIDTH_CELLS)
        self.panel.canvas.set_view(coordinates, min(self.panel.viewer.canvas.size) / view_width_px)
        self._highlight = shapely.Point(coordinates).buffer(object_size_px * 0.8)
        self.draw_overlay()

    def _add_class(self) -> None:
        name = self.new_class_name.text()
        self.study.add_class(name)
        self.new_class_name.clear()
        self.new_class_name.clearFocus()
        self.panel.on_study_changed()
        class_keys = list(map(histozoo.get_name_key, self.study.classes))
        self.class_table.selectRow(class_keys.index(histozoo.get_name_key(name)))

    def _rename_class(self, item: QTableWidgetItem) -> None:
        try:
            self.study.rename_class(self.study.classes[item.row()], item.text())
        finally:
            self.panel.on_study_changed()

    @property
    def _visible_preview(self) -> Preview:
        """The preview that edits apply to. It is blank while the predictions are hidden or missing."""
        if self.preview and self.show_predictions.isChecked():
            return self.preview
        default_diameter = DEFAULT_DIAMETER_PX if self.study.job.unit == "cell" else 0
        diameter = self.preview.diameter if self.preview else default_diameter
        return self.study.create_empty_preview(self.panel.canvas.size, diameter)

    @property
    def _controls(self) -> TaskControls:
        return TASK_CONTROLS[str(self.study.job.unit)]

    @property
    def _selected_class(self) -> str:
        if not self.study.classes:
            raise histozoo.HistozooError("Add a class first.")
        return self.study.classes[max(self.class_table.currentRow(), 0)]

    @property
    def _class_colours(self) -> list[tuple[int, int, int]]:
        return histozoo.assign_class_colours(self.study.classes, self.study.settings.classes)

    @property
    def _selected_tool(self) -> str:
        return next(name for name, tool in self.tools.items() if tool.isChecked())
