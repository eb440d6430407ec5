"""The progress bar, Cancel button and messages of a background job."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import histozoo
from histozoo import Findings
from qtpy.QtCore import Qt, QTimer, Signal
from qtpy.QtGui import QTextCursor
from qtpy.QtWidgets import (
    QDialog,
    QGridLayout,
    QLabel,
    QPlainTextEdit,
    QProgressBar,
    QPushButton,
    QSizePolicy,
    QVBoxLayout,
    QWidget,
)

from napari_histozoo.worker import Job, Worker

POLL_INTERVAL_MS = 30
MAX_MESSAGE_LINES = 6
MAX_MESSAGE_CHARACTERS = 420
ERROR_STYLE = "background: #a51d2d; color: white; font-weight: bold; padding: 6px; border-radius: 3px"
# Core's messages name command-line flags. These replacements name the equivalent controls.
FLAG_REPLACEMENTS = {
    "In predict, infer and embed, --native": "'Ignore pixel sizes'",
    "If yours are fully annotated, pass --fully-marked.": "Confirm a region or a whole image, in two or more animals.",
    "or leave out --corrections": "or stop counting annotations as corrections",
    "or use --pixels for scribbles, or --cells for annotated cells": "or choose another job",
    "For tissue, leave out --cells": "For tissue, choose another job",
    "need --channel-thresholds": "need a threshold for a channel",
    "Use a model of that modality, or correct it with --modality": "Choose a stain or a model of that modality",
    "Give --threshold": "Set the threshold",
    "With --pixels, use a method": "Choose a method",
    "--mpp": "'Pixel size'",
    "--patch-size": "'Patch size'",
    "--diameter": "'Cell diameter'",
    "--stain": "'Stain'",
    "--channels": "'Channels'",
    "--plane": "'Plane'",
    "--roi": "'Regions'",
    " with `histozoo detect`": "",
}


class PlainTextLabel(QLabel):
    """A label that never interprets names as HTML, and that a long path does not widen."""

    def __init__(self, text: str = "", is_wrapped: bool = True) -> None:
        super().__init__(text)
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(is_wrapped)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        if is_wrapped:
            policy = self.sizePolicy()
            policy.setHorizontalPolicy(QSizePolicy.Policy.Ignored)
            self.setSizePolicy(policy)


class JobBar(QWidget):
    polled = Signal()
    busy_changed = Signal(bool)

    def __init__(self, is_urgent: bool = True, error_label: QLabel | None = None) -> None:
        """Unless `is_urgent`, jobs run in a worker process of lower CPU priority.

        Errors appear in `error_label`, which the caller lays out, or else in place of the message.
        """
        super().__init__()
        self.is_busy = False
        self.queued_predictions = deque[Findings]()
        self.warnings = list[str]()
        self.progress_bar = QProgressBar()
        self.cancel_button = QPushButton("Cancel")
        self.message = PlainTextLabel()
        self.error_label = error_label or self.message
        self.read_all_button = QPushButton("Read all\u2026")
        self._timer = QTimer(self)
        self._is_urgent = is_urgent
        self._full_message = ""
        self._on_result: Callable[[Any], None] | None = None
        self._cancel_job: Callable[..., None]
        self._queued_job: tuple[Job, Callable[[Any], None], str] | None = None
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.progress_bar, 0, 0)
        layout.addWidget(self.cancel_button, 0, 1)
        layout.addWidget(self.message, 1, 0, 1, 2)
        layout.addWidget(self.read_all_button, 2, 1)
        layout.setColumnStretch(0, 1)
        self.cancel_button.clicked.connect(self._on_cancel_clicked)
        self.read_all_button.clicked.connect(lambda: show_text_dialog(self, "histozoo", self._full_message))
        self._timer.timeout.connect(self._poll_messages)
        self._set_busy(False)
        self.show_message("")

    def start(self, job: Job, on_result: Callable[[Any], None], status_text: str = "Working") -> None:
        """Start `job`, after cancelling any running one. `on_result` is called with its result in the GUI thread."""
        if self.is_busy:
            self._queued_job = job, on_result, status_text
            self._cancel_job()
            return
        self._worker = Worker.get_idle(self._is_urgent)
        self._on_result = on_result
        self._status_text = status_text
        self._is_cancelled = False
        self._messages = self._worker.start(job)
        self.queued_predictions = deque()
        self.warnings = []
        cancel_job = partial(self._worker.cancel, self._messages)
        self._cancel_job = cancel_job
        self._destroyed_connection = self.destroyed.connect(lambda: cancel_job())
        self.show_message(status_text)
        self.progress_bar.reset()  # an animated busy indicator would repaint the whole window continuously
        self.cancel_button.setText("Cancel")
        self._set_busy(True)

    def stop(self) -> None:
        """Cancel the job, and discard its result."""
        if self.is_busy:
            self._queued_job = None
            self._on_result = None
            self._cancel_job()

    def show_message(self, text: str) -> None:
        """Show `text`, followed by the job's warnings since the last call."""
        self._show_text(self.message, text, "")

    def show_error(self, text: str) -> None:
        self._show_text(self.error_label, text, ERROR_STYLE)

    def _show_text(self, label: QLabel, text: str, style: str) -> None:
        text = "\n".join(filter(None, [text, *dict.fromkeys(self.warnings)]))
        self.warnings = []
        for flag, replacement in FLAG_REPLACEMENTS.items():
            text = text.replace(flag, replacement)
        self._full_message = text
        display_text = "\n".join(text[:MAX_MESSAGE_CHARACTERS].split("\n")[:MAX_MESSAGE_LINES])
        is_truncated = display_text != text
        for other_label in {self.message, self.error_label} - {label}:
            _set_label_text(other_label, "")
        if label.styleSheet() != style:
            label.setStyleSheet(style)
        _set_label_text(label, f"{display_text}\u2026" if is_truncated else text)
        self.read_all_button.setVisible(is_truncated)

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        try:
            yield
        except (histozoo.HistozooError, OSError) as error:
            self.show_error(str(error))

    def _on_cancel_clicked(self) -> None:
        """Request cancellation. A second click kills the worker: imports and downloads cannot be interrupted."""
        self._cancel_job(force=self._is_cancelled)
        self._queued_job = None
        self._is_cancelled = True
        self.cancel_button.setText("Stop now")

    def _poll_messages(self) -> None:
        while self._messages and self.is_busy:
            message_type, payload = self._messages.popleft()
            if message_type == "progress":
                name, step_count, completed_count = payload
                self.progress_bar.setRange(0, max(step_count, 1))
                if step_count > 1:
                    self.progress_bar.setValue(completed_count)
                    _set_label_text(self.message, name)
                else:
                    self.progress_bar.reset()
                    _set_label_text(self.message, self._status_text)
            elif message_type == "predictions":
                self.queued_predictions.append(payload)
            elif message_type == "warning":
                self.warnings.append(payload)
            else:
                self._on_job_ended(message_type, payload)
        if self.is_busy:
            self.polled.emit()

    def _on_job_ended(self, message_type: str, payload: Any) -> None:
        self.destroyed.disconnect(self._destroyed_connection)
        queued_job = self._queued_job
        self._queued_job = None
        if queued_job:
            self.is_busy = False
            return self.start(*queued_job)
        if message_type != "returned":
            self.polled.emit()
        _set_label_text(self.message, "")
        self._set_busy(False)
        with self.report_errors():
            if self._on_result and message_type == "returned":
                self._on_result(payload)
            elif self._on_result and (self._is_cancelled or message_type == "cancelled"):
                self.show_message("Cancelled.")
            elif self._on_result:
                self.show_error(payload)

    def _set_busy(self, is_busy: bool) -> None:
        self.is_busy = is_busy
        self.progress_bar.setVisible(is_busy)
        self.cancel_button.setVisible(is_busy)
        if is_busy:
            self._timer.start(POLL_INTERVAL_MS)
        else:
            self._timer.stop()
        self.busy_changed.emit(is_busy)


def _set_label_text(label: QLabel, text: str) -> None:
    label.setText(text)
    label.setVisible(bool(text))


def show_text_dialog(parent: QWidget, title: str, text: str) -> None:
    """Show a long `text` in a separate window, from which it can be copied."""
    dialog = QDialog(parent)
    text_edit = QPlainTextEdit(text)
    copy_button = QPushButton("Copy")
    dialog.setWindowTitle(title)
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    text_edit.setReadOnly(True)
    text_edit.moveCursor(QTextCursor.MoveOperation.End)
    copy_button.clicked.connect(text_edit.selectAll)
    copy_button.clicked.connect(text_edit.copy)
    layout = QVBoxLayout(dialog)
    layout.addWidget(text_edit)
    layout.addWidget(copy_button)
    dialog.resize(720, 320)
    dialog.show()
