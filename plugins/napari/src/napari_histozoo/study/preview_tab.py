"""The base class of the tabs that analyse the part of the image in view."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely
from qtpy.QtCore import QTimer
from qtpy.QtGui import QKeySequence, QShortcut
from qtpy.QtWidgets import QCheckBox

from napari_histozoo.study.tab import Tab, TabHost

if TYPE_CHECKING:
    from histozoo import Preview

PREVIEW_DELAY_MS = 150  # debounces consecutive clicks


class PreviewTab(Tab):
    has_overlay = True

    def __init__(self, panel: TabHost) -> None:
        super().__init__(panel)
        self.preview: Preview | None = None
        self.show_predictions = QCheckBox("Show the result")
        self.show_predictions.setChecked(True)
        self.show_predictions.setToolTip("Press H to hide or show it.")
        self.show_predictions.toggled.connect(self.draw_overlay)
        self._preview_timer = QTimer(self)
        self._preview_timer.setSingleShot(True)
        self._preview_timer.timeout.connect(self.start_preview)
        panel.canvas.view_idle.connect(self._on_view_idle)
        QShortcut(QKeySequence("H"), self).activated.connect(self.show_predictions.toggle)

    @property
    def is_busy(self) -> bool:
        return self.job.is_busy or self._preview_timer.isActive()

    def stop_jobs(self) -> None:
        super().stop_jobs()
        self._preview_timer.stop()
        self.preview = None

    def reset_preview(self) -> None:
        """Discard the preview and request a new one, after the image, the model or the settings have changed."""
        self.preview = None
        self.schedule_preview()

    def schedule_preview(self) -> None:
        self._preview_timer.start(PREVIEW_DELAY_MS if self.preview else 0)

    def start_preview(self) -> None:
        if image := self.panel.image:
            job = partial(self.study.preview, image, self.panel.canvas.view_centre)
            self.job.start(job, partial(self.show_preview, image), "Analysing this image")

    def show_preview(self, image: Path, preview: Preview) -> None:
        if image == self.panel.image:
            self.preview = preview
            self.panel.draw_overlay()
            self.job.show_message("")
            if preview.error_message:
                self.job.show_error(preview.error_message)

    def _on_view_idle(self) -> None:
        if self.preview and not self.is_busy and self.isVisible():
            centre = np.clip(self.panel.canvas.view_centre, 1, np.subtract(self.panel.canvas.size[::-1], 1))
            if not shapely.intersects_xy(self.preview.area, *centre):
                self.schedule_preview()
