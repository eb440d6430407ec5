"""The base class and the shared widgets of the Study panel's tabs."""

import html
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, Protocol, cast

import histozoo
import napari
from qtpy.QtCore import QSignalBlocker, Qt, QUrl
from qtpy.QtGui import QColor, QDesktopServices
from qtpy.QtWidgets import (
    QHBoxLayout,
    QHeaderView,
    QPushButton,
    QScrollArea,
    QTableWidget,
    QTableWidgetItem,
    QVBoxLayout,
    QWidget,
)

from napari_histozoo.jobs import JobBar, PlainTextLabel
from napari_histozoo.study.canvas import Canvas

MAX_LENGTH_WITHOUT_TOOLTIP = 6  # this many characters fit in any column
MAX_COLUMN_WIDTH_PX = 100
MIN_COLUMNS_TO_SCROLL = 6
# Training warns about unannotated images. The panel omits this warning, since most images of a study are unannotated.
UNANNOTATED_WARNING = re.compile(r"\w+ with no classified \w+ are left out")


class TabHost(Protocol):
    """The interface that a tab requires of the panel that contains it."""

    viewer: napari.Viewer
    canvas: Canvas
    study: histozoo.Study | None
    image: Path | None

    @property
    def channel_names(self) -> list[str]: ...

    def draw_overlay(self) -> None: ...

    def show_image(self, image: Path) -> None: ...

    def on_study_changed(self) -> None: ...

    def refresh(self) -> None: ...

    def schedule_refresh(self) -> None: ...


class Tab(QWidget):
    """Scrollable rows of controls, between a banner for errors and a fixed progress and message bar."""

    title: ClassVar[str]
    has_overlay: ClassVar[bool] = False
    """Whether the tab has its own `draw_overlay`. Other tabs show the preview."""
    preferred_width_px: ClassVar[int] = 430

    def __init__(self, panel: TabHost, is_urgent: bool = True) -> None:
        super().__init__()
        self.panel = panel
        self.job = JobBar(is_urgent, PlainTextLabel())
        scroll_area = QScrollArea()
        scroll_area.setWidgetResizable(True)
        scroll_area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        body = QWidget()
        scroll_area.setWidget(body)
        self.body_layout = QVBoxLayout(body)
        tab_layout = QVBoxLayout(self)
        for layout in (self.body_layout, tab_layout):
            layout.setContentsMargins(2, 3, 2, 2)
            layout.setSpacing(4)
        tab_layout.addWidget(self.job.error_label)
        tab_layout.addWidget(scroll_area, stretch=1)
        tab_layout.addWidget(self.job)

    @property
    def study(self) -> histozoo.Study:
        assert self.panel.study
        return self.panel.study

    @property
    def is_available(self) -> bool:
        """Whether the tab applies to the study's job."""
        return True

    def load_study(self) -> None:
        """Set up the controls for a study or job that has just been opened."""

    def stop_jobs(self) -> None:
        """Discard any running work and its messages, before another study or job is opened."""
        for job in self.findChildren(JobBar):
            job.stop()
            job.show_message("")

    def refresh(self) -> None:
        """Update the controls from the current state of the study."""

    def draw_overlay(self) -> None:
        """Draw on the current image."""

    def add_row(self, *widgets: QWidget, stretch: int = 0) -> None:
        self.body_layout.addLayout(create_row_layout(*widgets), stretch)

    def create_button(self, text: str, action: Callable[[], object], tooltip: str = "") -> QPushButton:
        button = QPushButton(text)
        button.setToolTip(tooltip)
        button.clicked.connect(lambda: self.run_action(action))
        return button

    def run_action(self, action: Callable[..., object], *arguments: object) -> None:
        """Call `action` with `arguments`, and show any expected error in the banner."""
        with self.job.report_errors():
            action(*arguments)


class Table(QTableWidget):
    """A table whose first column fills the remaining width."""

    def __init__(self) -> None:
        super().__init__()
        self.column_header = cast("QHeaderView", self.horizontalHeader())
        self.row_header = cast("QHeaderView", self.verticalHeader())
        self.row_header.hide()
        self.row_header.setDefaultSectionSize(self.fontMetrics().height() + 8)
        self.setTextElideMode(Qt.TextElideMode.ElideLeft)
        self.setWordWrap(False)

    def set_rows(
        self, header: Sequence[str], rows: Sequence[Sequence[str]], editable_columns: Sequence[int] = ()
    ) -> None:
        """Update only the items that differ, which preserves the selection and any edit in progress."""
        was_blocked = self.blockSignals(True)
        self.setColumnCount(len(header))
        self.setRowCount(len(rows))
        self.setHorizontalHeaderLabels(header)
        for row, texts in enumerate(rows):
            for column, text in enumerate(texts):
                if not (item := self.item(row, column)):
                    item = QTableWidgetItem()
                    self.setItem(row, column, item)
                    if column not in editable_columns:
                        item.setFlags(item.flags() & ~Qt.ItemFlag.ItemIsEditable)
                if item.text() != text:
                    item.setText(text)
                    item.setToolTip(f"<p>{html.escape(text)}</p>" if len(text) > MAX_LENGTH_WITHOUT_TOOLTIP else "")
        self.column_header.setSectionResizeMode(QHeaderView.ResizeMode.Interactive)
        self.resizeColumnsToContents()
        for column in range(1, len(header)):
            self.setColumnWidth(column, min(self.columnWidth(column), MAX_COLUMN_WIDTH_PX))
        if len(header) < MIN_COLUMNS_TO_SCROLL:
            self.column_header.setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.blockSignals(was_blocked)

    def set_colours(self, colours: Sequence[tuple[int, int, int]]) -> None:
        """Show a swatch in the first column of as many rows as there are `colours`."""
        with QSignalBlocker(self):
            for row in range(self.rowCount()):
                colour = QColor(*colours[row]) if row < len(colours) else None
                self.get_item(row, 0).setData(Qt.ItemDataRole.DecorationRole, colour)

    def fit_height(self, max_row_count: int) -> None:
        row_count = min(max(self.rowCount(), 1), max_row_count)
        if self.columnCount() >= MIN_COLUMNS_TO_SCROLL:
            row_count += 1  # space for the horizontal scroll bar
        self.setFixedHeight(
            self.column_header.sizeHint().height() + row_count * self.row_header.defaultSectionSize() + 6
        )

    def get_item(self, row: int, column: int) -> QTableWidgetItem:
        item = self.item(row, column)
        assert item
        return item


def create_row_layout(*widgets: QWidget) -> QHBoxLayout:
    row = QHBoxLayout()
    for widget in widgets:
        row.addWidget(widget)
    return row


def open_in_default_application(path: Path) -> None:
    QDesktopServices.openUrl(QUrl.fromLocalFile(str(path)))
