"""A widget for choosing a pretrained model, a catalogue's model or a model file."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import histozoo
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QFileDialog, QGridLayout, QPushButton, QWidget

from napari_histozoo import tasks
from napari_histozoo.forms import create_combo_box
from napari_histozoo.jobs import JobBar, PlainTextLabel

UNITS = ("tile", "pixel", "cell")
FILTER_NAMES = ("task", "stain", "organ")


class ModelPicker(QWidget):
    """Filters, a list of the entries of `histozoo.models`, a button that adds a file, and the selection's description.

    `job` reads a chosen file's card and reports errors. Only models that classify one of `units` are listed.
    """

    model_changed = Signal()

    def __init__(self, job: JobBar, units: Collection[str] = UNITS) -> None:
        super().__init__()
        self._job = job
        self._units = units
        self._files: list[dict[str, Any]] = []
        self.selector = create_combo_box()
        self.open_file_button = QPushButton("File\u2026")
        self.description = PlainTextLabel()
        entries = self._list_entries()
        self.filters = {
            name: create_combo_box(f"Any {name}", *_list_filter_values(entries, name)) for name in FILTER_NAMES
        }
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for column, combo_box in enumerate(self.filters.values()):
            combo_box.setMinimumContentsLength(4)
            combo_box.currentIndexChanged.connect(self._apply_filters)
            layout.addWidget(combo_box, 0, column)
            layout.setColumnStretch(column, 1)
        layout.addWidget(self.selector, 1, 0, 1, 2)
        layout.addWidget(self.open_file_button, 1, 2)
        layout.addWidget(self.description, 2, 0, 1, 3)
        self.selector.currentIndexChanged.connect(self._on_selection_changed)
        self.open_file_button.clicked.connect(self._open_file)
        job.busy_changed.connect(self.open_file_button.setDisabled)
        self._show_entries(entries)

    @property
    def entry(self) -> dict[str, Any] | None:
        """The selection, as `histozoo.models` lists it."""
        index = self.selector.currentIndex()
        return self._entries[index] if index >= 0 else None

    @property
    def model(self) -> str | Path | None:
        """The name or path of the selection, or None if there is none or it is not installed."""
        entry = self.entry
        return entry.get("path", entry["name"]) if entry and entry["installed"] else None

    def _list_entries(self, **filters: str) -> list[dict[str, Any]]:
        def get_rank(entry: dict[str, Any]) -> tuple[bool, int, float]:
            # Accuracies on tiles, pixels and cells are not comparable, so each unit is ranked separately.
            return not entry["installed"], UNITS.index(entry["unit"]), -(entry["scores"] or {}).get("accuracy", 0)

        return sorted((entry for entry in histozoo.models(**filters) if entry["unit"] in self._units), key=get_rank)

    def _apply_filters(self) -> None:
        filters = {name: box.currentText() for name, box in self.filters.items() if box.currentIndex()}
        self._show_entries([*self._list_entries(**filters), *self._files])

    def _show_entries(self, entries: list[dict[str, Any]], index: int = 0) -> None:
        self._entries = entries
        self.selector.blockSignals(True)
        self.selector.clear()
        self.selector.addItems(
            [entry["name"] + ("" if entry["installed"] else " (not installed)") for entry in entries]
        )
        self.selector.setCurrentIndex(index)
        self.selector.blockSignals(False)
        self._on_selection_changed()

    def _on_selection_changed(self) -> None:
        entry = self.entry
        text = "\n".join(histozoo.format_model_entry(entry)) if entry else "No model matches. Choose a file."
        self.description.setText(text)
        self.model_changed.emit()

    def _open_file(self) -> None:
        path, _ = QFileDialog.getOpenFileName(self, "Choose a model", filter="histozoo models (*.onnx)")

        def add_file(card: histozoo.Card) -> None:
            if card.unit not in self._units:
                self._job.show_error(f"{Path(path).name} classifies {card.unit}s. Choose another model.")
                return
            entry = histozoo.build_model_entry(Path(path).name, card, Path(path).stat().st_size) | {"path": Path(path)}
            self._files.append(entry)
            self._show_entries([*self._entries, entry], len(self._entries))
            self._job.show_message("")

        if path:
            self._job.start(partial(tasks.call_without_monitor, histozoo.info, (Path(path),)), add_file)


def _list_filter_values(entries: list[dict[str, Any]], name: str) -> list[str]:
    values = (value.strip() for entry in entries for value in entry[name].split(","))
    return sorted({value.casefold(): value for value in values if value}.values(), key=str.casefold)
