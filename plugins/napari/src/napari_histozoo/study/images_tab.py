"""The tab that lists the images, with their status, animal or patient, group and pixel size."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import histozoo
import numpy as np
from napari.qt.threading import create_worker
from PIL import Image
from qtpy.QtCore import QSize, Qt
from qtpy.QtGui import QIcon, QImage, QPixmap
from qtpy.QtWidgets import QFileDialog, QTableWidgetItem

from napari_histozoo.forms import create_combo_box
from napari_histozoo.jobs import PlainTextLabel
from napari_histozoo.slides import open_for_display
from napari_histozoo.study.tab import Tab, TabHost, Table

THUMBNAIL_SIZE_PX = 40
MAX_NAME_LENGTH = 18
COLUMN_WIDTH_RANGE_PX = (54, 82)
UNIT_NOUNS = ("animal", "patient")
FIELDS_BY_COLUMN = {1: "animal", 2: "group", 3: "mpp"}


class ImagesTab(Tab):
    title = "1 Images"

    def __init__(self, panel: TabHost) -> None:
        super().__init__(panel)
        self.table = Table()
        self.hint = PlainTextLabel()
        self.unit_selector = create_combo_box(*(f"{noun.capitalize()}s" for noun in UNIT_NOUNS))
        self._metadata_mpp = dict[Path, float | None]()
        self._thumbnail_worker: Any = None
        self.load_sheet_button = self.create_button(
            "Load a sample sheet\u2026", self._load_sheet, "A CSV or Excel file with a row for each image"
        )
        self.unit_selector.setToolTip("The word that the figures and reports use.")
        self.table.setIconSize(QSize(THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX))
        self.table.row_header.setDefaultSectionSize(THUMBNAIL_SIZE_PX + 4)
        self.table.itemChanged.connect(lambda item: self.run_action(self._on_item_edited, item))
        self.table.cellClicked.connect(lambda row, column: None if column else panel.show_image(self.study.images[row]))
        self.unit_selector.activated.connect(lambda index: self.run_action(self._set_unit_noun, UNIT_NOUNS[index]))
        self.add_row(self.table, stretch=1)
        self.add_row(self.hint)
        self.add_row(self.load_sheet_button, self.unit_selector)

    def load_study(self) -> None:
        self.table.setRowCount(0)
        self._metadata_mpp = {}
        if self._thumbnail_worker:
            self._thumbnail_worker.quit()
        callbacks = {"yielded": self._show_thumbnail, "finished": self.panel.schedule_refresh}
        self._thumbnail_worker = create_worker(_iter_thumbnails, self.study.images, _connect=callbacks)
        self.destroyed.connect(self._thumbnail_worker.quit)
        self.refresh()

    def refresh(self) -> None:
        study = self.study
        rows = []
        results = study.results()
        for image, row in study.sheet.rows.items():
            annotation_count = study.annotations.count_labels(image).total()
            _, is_current = results.get(image, (None, False))
            statuses = []
            if annotation_count:
                statuses.append(f"{annotation_count:,} annotated")
            if study.annotations.has_fully_annotated_region(image):
                statuses.append("confirmed")
            if is_current:
                statuses.append("run")
            mpp = row.mpp or self._metadata_mpp.get(image)
            name = f"{shorten_name(image)}\n{', '.join(statuses) or 'new'}"
            rows.append([name, row.animal, row.group, f"{mpp:.4g}" if mpp else ""])
        noun = study.sheet.unit_noun
        group_header = study.sheet.group_column_name
        header = "Image", noun.capitalize(), group_header[:1].upper() + group_header[1:], "\u00b5m/px"
        self.unit_selector.setCurrentIndex(UNIT_NOUNS.index(noun))
        self.table.set_rows(header, rows, editable_columns=list(FIELDS_BY_COLUMN))
        for column in FIELDS_BY_COLUMN:
            self.table.setColumnWidth(column, int(np.clip(self.table.columnWidth(column), *COLUMN_WIDTH_RANGE_PX)))
        # An image whose metadata has not been read yet does not count as lacking a pixel size.
        missing_count = sum(
            not (row.mpp or self._metadata_mpp.get(image, True)) for image, row in study.sheet.rows.items()
        )
        hint = f"Give all sections of one {noun} the same {noun} name. To fill several rows, select them and type."
        if missing_count:
            hint += f" {missing_count} images have no pixel size, which is needed for cells per mm\u00b2."
        if len(study.sheet.columns) > 1:
            hint += " To group by another column of the sample sheet, choose it under Results."
        self.hint.setText(hint)

    def select_current_image(self) -> None:
        if self.panel.image and self.table.rowCount():
            self.table.setCurrentCell(self.study.images.index(self.panel.image), 0)

    def _on_item_edited(self, item: QTableWidgetItem) -> None:
        field = FIELDS_BY_COLUMN[item.column()]
        text = item.text().strip()
        rows = {other.row() for other in self.table.selectedItems() if other.column() == item.column()}
        if item.row() not in rows:
            rows = {item.row()}
        images = [self.study.images[row] for row in rows]
        try:
            self.study.sheet.edit(images, **{field: _parse_pixel_size(text) if field == "mpp" else text})
            self.job.show_message("")
        finally:
            self.panel.on_study_changed()

    def _set_unit_noun(self, noun: str) -> None:
        if noun != self.study.sheet.unit_noun:
            self.study.sheet.set_unit_noun(noun)
            self.refresh()

    def _load_sheet(self) -> None:
        file_filter = "Sample sheets (*.csv *.tsv *.txt *.xlsx *.xls *.ods)"
        path, _ = QFileDialog.getOpenFileName(self, "Load a sample sheet", str(self.study.image_directory), file_filter)
        if path:
            unmatched_names = self.study.sheet.load(Path(path))
            message = f"These images are in the sample sheet, but not in the directory: {', '.join(unmatched_names)}"
            self.job.show_message(message if unmatched_names else "")
            self.panel.on_study_changed()

    def _show_thumbnail(self, result: tuple[Path, np.ndarray, float | None]) -> None:
        image, pixels, mpp = result
        if image in self.study.sheet.rows:
            self._metadata_mpp[image] = mpp
            height, width = pixels.shape[:2]
            thumbnail = QImage(pixels.tobytes(), width, height, 3 * width, QImage.Format.Format_RGB888)
            was_blocked = self.table.blockSignals(True)
            item = self.table.get_item(self.study.images.index(image), 0)
            item.setData(Qt.ItemDataRole.DecorationRole, QIcon(QPixmap.fromImage(thumbnail.copy())))
            if mpp and not self.study.sheet.rows[image].mpp:
                self.table.get_item(item.row(), len(FIELDS_BY_COLUMN)).setText(f"{mpp:.4g}")
            self.table.blockSignals(was_blocked)


def shorten_name(image: Path, max_length: int = MAX_NAME_LENGTH) -> str:
    """Return the file name, truncated at the start, since the names in a study usually differ at the end."""
    return image.name if len(image.name) <= max_length else f"\u2026{image.name[1 - max_length :]}"


def _parse_pixel_size(text: str) -> float | None:
    try:
        return float(text.replace(",", ".")) if text else None
    except ValueError:
        raise histozoo.HistozooError(f"'{text}' is not a pixel size. Enter a number, such as 0.25.") from None


def _iter_thumbnails(images: list[Path]) -> Iterator[tuple[Path, np.ndarray, float | None]]:
    for image in images:
        # An unreadable image is reported when the user selects it.
        with suppress(histozoo.HistozooError), open_for_display(image) as slide:
            thumbnail = Image.fromarray(histozoo.pyramid(slide)[-1][:])
            thumbnail.thumbnail((2 * THUMBNAIL_SIZE_PX,) * 2)
            yield image, np.asarray(thumbnail), slide.mpp
