"""The legend of a result, with each class's area or count."""

from typing import cast

import histozoo
from histozoo import Findings, SlideSummary
from qtpy.QtCore import Qt
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QHeaderView, QTableWidget, QTableWidgetItem


class Legend(QTableWidget):
    def __init__(self) -> None:
        super().__init__()
        self.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self._row_header = cast(QHeaderView, self.verticalHeader())
        self._column_header = cast(QHeaderView, self.horizontalHeader())
        self._row_header.hide()
        self._row_header.setDefaultSectionSize(self.fontMetrics().height() + 6)
        self.hide()

    def show_classes(self, predictions: Findings) -> None:
        self._set_rows(["Class"], [[name] for name in predictions.class_names], predictions.colours)

    def show_summary(self, summary: SlideSummary) -> None:
        header, rows = histozoo.choose_report(summary).format_legend(summary)
        colours = [cells.colour for cells in summary.intensity_classes.values()]
        self._set_rows(
            header, rows, colours or histozoo.assign_class_colours(list(summary.classes), summary.class_colours)
        )

    def _set_rows(self, header: list[str], rows: list[list[str]], colours: list[tuple[int, int, int]]) -> None:
        self.clear()
        self.setColumnCount(len(header))
        self.setRowCount(len(rows))
        self.setHorizontalHeaderLabels(header)
        for row, (texts, colour) in enumerate(zip(rows, colours, strict=True)):
            for column, text in enumerate(texts):
                item = QTableWidgetItem(text)
                if column:
                    item.setTextAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
                else:
                    item.setData(Qt.ItemDataRole.DecorationRole, QColor(*colour))
                self.setItem(row, column, item)
        self._column_header.setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        self._column_header.setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.setFixedHeight(self._column_header.sizeHint().height() + self._row_header.length() + 6)
        self.show()
