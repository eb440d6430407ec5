"""The tab that runs the study, and shows each image's results and the comparison of groups."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from histozoo import Drawn, SlideSummary, Study
from napari.qt.threading import create_worker
from qtpy.QtCore import Qt, QTimer
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QAbstractItemView, QCheckBox, QFileDialog, QHBoxLayout, QVBoxLayout

from napari_histozoo import tasks
from napari_histozoo.forms import create_combo_box
from napari_histozoo.jobs import PlainTextLabel
from napari_histozoo.maps import iter_prediction_stages
from napari_histozoo.overlays import Overlay
from napari_histozoo.study.comparison_form import ComparisonForm
from napari_histozoo.study.figure_view import FigureView
from napari_histozoo.study.images_tab import shorten_name
from napari_histozoo.study.tab import UNANNOTATED_WARNING, Tab, TabHost, Table, open_in_default_application

REFRESH_INTERVAL_MS = 2000
MIN_TABLE_HEIGHT_PX = 240
STALE_COLOUR = QColor(160, 160, 160)


class ResultsTab(Tab):
    title = "3 Results"
    has_overlay = True
    preferred_width_px = 860

    def __init__(self, panel: TabHost) -> None:
        super().__init__(panel, is_urgent=False)
        self.form = ComparisonForm()
        self.correct_all = QCheckBox("Count my annotations as corrections")
        self.status = PlainTextLabel()
        self.table = Table()
        self.figure_selector = create_combo_box()
        self.figure = FigureView()
        self.result_text = PlainTextLabel()
        self._refresh_timer = QTimer(self)
        self.warning_text = PlainTextLabel()
        self.run_button = self.create_button(
            "Run the study", self.run_study, "An interrupted run resumes where it stopped."
        )
        self.open_report_button = self.create_button("Open the report", self._open_report)
        self.export_button = self.create_button(
            "Export\u2026", self._export_results, "Copy the tables, figures, reports, model and commands."
        )
        self._build_layout()
        self.form.chosen.connect(partial(self.run_action, self._save_choice))
        self.correct_all.clicked.connect(lambda: self.run_action(self._toggle_corrections))
        self.figure_selector.activated.connect(panel.refresh)
        self.table.cellClicked.connect(lambda row, _: panel.show_image(self.study.images[row]))
        self.job.busy_changed.connect(self._on_busy_changed)
        self._refresh_timer.timeout.connect(panel.schedule_refresh)

    def _build_layout(self) -> None:
        self.run_button.setStyleSheet("font-weight: bold")
        self.correct_all.setToolTip("In every image, your annotations then override the model's result.")
        self.warning_text.setStyleSheet("color: orange")
        self.table.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.table.setMinimumHeight(MIN_TABLE_HEIGHT_PX)
        self.add_row(self.form)
        self.add_row(self.run_button, self.correct_all, self.open_report_button, self.export_button)
        self.add_row(self.status)
        figure_column = QVBoxLayout()
        figure_column.addWidget(self.figure_selector)
        figure_column.addWidget(self.figure, stretch=1)
        columns = QHBoxLayout()
        columns.addWidget(self.table, stretch=1)
        columns.addLayout(figure_column)
        self.body_layout.addLayout(columns, stretch=1)
        self.add_row(self.result_text)
        self.add_row(self.warning_text)

    def refresh(self) -> None:
        study = self.study
        results = study.format_results()
        current_count = sum(is_current for _, is_current in results.values())
        is_done = not (study.is_run_behind or self.job.is_busy)
        self.form.show_study(study)
        self.form.setEnabled(not self.job.is_busy)
        self._show_table(results)
        corrected_count = sum(map(study.is_corrected, study.images))
        check_state = Qt.CheckState.Checked if corrected_count == len(study.images) else Qt.CheckState.PartiallyChecked
        self.correct_all.setCheckState(check_state if corrected_count else Qt.CheckState.Unchecked)
        self.correct_all.setVisible(study.supports_corrections)
        self.run_button.setEnabled(not self.job.is_busy)
        self.export_button.setEnabled(is_done)
        self.status.setText(self._format_status(current_count, len(results), corrected_count))
        self._show_comparison({} if self.job.is_busy else study.made("run"), is_stale=not is_done)

    def run_study(self) -> None:
        self.job.start(partial(tasks.run_without_streaming, self.study.run), self._on_run_finished, "Running")

    def draw_overlay(self) -> None:
        """Display the current image's saved result, which is what the tables count."""
        if image := self.panel.image:
            self.panel.canvas.show_overlay(Overlay(self.panel.canvas.size, [], []))
            summary, is_current = self.study.results().get(image, (None, False))
            if summary and is_current:
                callbacks = {
                    "yielded": partial(self._show_overlay, image),
                    "errored": lambda error: self.job.show_error(str(error)),
                }
                create_worker(_iter_overlays, self.study, image, summary, _connect=callbacks)

    def _show_overlay(self, image: Path, overlay: Overlay) -> None:
        if image == self.panel.image and self.isVisible():
            self.panel.canvas.show_overlay(overlay)

    def _format_status(self, current_count: int, result_count: int, corrected_count: int) -> str:
        study = self.study
        sentences = [f"{current_count} of {len(study.images)} images are done."]
        if result_count > current_count:
            sentences.append("Grey results are out of date, and a run replaces them.")
        if study.job.unit == "cell" and not study.has_model:
            sentences.append("There is no model, so the pretrained detector counts all cells.")
        if corrected_count:
            sentences.append(f"Your annotations correct {corrected_count} of the images.")
        if len(study.sheet.groups) < 2 <= len(study.images):
            sentences.append("To compare groups, choose their column, or enter them under Images.")
        return " ".join(sentences)

    def _show_table(self, results: dict[Path, tuple[dict[str, str], bool]]) -> None:
        images = self.study.images
        column_names = list(dict.fromkeys(name for values, _ in results.values() for name in values))
        entries = [results.get(image, ({}, False)) for image in images]
        rows = [
            [shorten_name(image, max_length=26), *(values.get(name, "") for name in column_names)]
            for image, (values, _) in zip(images, entries, strict=True)
        ]
        self.table.set_rows(["Image", *column_names], rows)
        for row, (_, is_current) in enumerate(entries):
            for column in range(1, self.table.columnCount()):
                colour = None if is_current else STALE_COLOUR
                self.table.get_item(row, column).setData(Qt.ItemDataRole.ForegroundRole, colour)

    def _show_comparison(self, run_record: dict[str, Any], is_stale: bool) -> None:
        figure_paths = run_record.get("figures", {})
        selector = self.figure_selector
        if list(figure_paths) != [selector.itemData(index) for index in range(selector.count())]:
            selector.clear()
            for name in figure_paths:
                selector.addItem(run_record.get("labels", {}).get(name, name), name)
        selector.setVisible(len(figure_paths) > 1)
        self.figure.setVisible(bool(figure_paths))
        measure = selector.currentData()
        if figure_paths:
            self.figure.show_figure(self.study.directory / figure_paths[measure], is_stale)
        prefix = "Out of date: " if is_stale else ""
        self.result_text.setText("\n".join(prefix + text for text in run_record.get("sentences", {}).get(measure, [])))
        self.warning_text.setText("" if is_stale else "\n".join(run_record.get("cautions", [])))
        for label in (self.result_text, self.warning_text):
            label.setVisible(bool(label.text()))
        self.open_report_button.setEnabled("report" in run_record)

    def _on_run_finished(self, _: None) -> None:
        displayed_warnings = self.study.made("run")["cautions"]
        self.job.warnings = [
            warning
            for warning in self.job.warnings
            if warning not in displayed_warnings and not UNANNOTATED_WARNING.match(warning)
        ]
        self.job.show_message("")
        self.panel.draw_overlay()

    def _on_busy_changed(self, is_busy: bool) -> None:
        if is_busy:
            self._refresh_timer.start(REFRESH_INTERVAL_MS)
        else:
            self._refresh_timer.stop()
        self.panel.refresh()

    def _save_choice(self, values: dict[str, Any]) -> None:
        self.study.update_settings(**values)
        self.draw_overlay()
        self.refresh()

    def _toggle_corrections(self) -> None:
        study = self.study
        study.set_corrected(study.images, not all(map(study.is_corrected, study.images)))
        self._save_choice({})

    def _open_report(self) -> None:
        open_in_default_application(self.study.directory / self.study.made("run")["report"])

    def _export_results(self) -> None:
        # The study of one image is in a hidden directory.
        start_directory = str(self.study.image_directory.parent if len(self.study.images) > 1 else Path.home())
        parent_directory = QFileDialog.getExistingDirectory(self, "Choose a directory for the results", start_directory)
        if parent_directory:
            job = partial(tasks.call_without_monitor, self.study.export, (parent_directory,))
            self.job.start(job, lambda directory: self.job.show_message(f"Saved {directory}"), "Copying")


def _iter_overlays(study: Study, image: Path, summary: SlideSummary) -> Iterator[Overlay]:
    """Yield the result in `summary` as it is read, with the outline of the chosen region."""
    assert summary.folder
    size = summary.height or 1, summary.width or 1
    region = study.read_region(image)
    outlines = [Drawn(region, None)] if region else []
    for predictions in iter_prediction_stages(summary.folder):
        classes = predictions.intensity_classes or predictions
        yield Overlay(size, classes.class_names, classes.colours, predictions, outlines, is_by_intensity=True)
