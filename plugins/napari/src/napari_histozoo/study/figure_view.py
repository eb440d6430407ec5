"""A figure that fills the available space."""

from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtGui import QMouseEvent, QPainter, QPaintEvent, QPixmap
from qtpy.QtWidgets import QSizePolicy, QWidget

from napari_histozoo.study.tab import open_in_default_application

MIN_SIZE_PX = (360, 340)
STALE_OPACITY = 0.45


class FigureView(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._path = Path()
        self._cache_key: object = None
        self._pixmap = QPixmap()
        self._is_stale = False
        self.setMinimumSize(*MIN_SIZE_PX)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.setToolTip("Click to open the figure at full size.")

    def show_figure(self, path: Path, is_stale: bool) -> None:
        """Display the image at `path`. It is read again only if the file has changed."""
        revision = path.stat().st_mtime_ns if path.exists() else None
        if (path, revision) != self._cache_key:
            self._cache_key = path, revision
            self._path = path
            self._pixmap = QPixmap(str(path))
        self._is_stale = is_stale
        self.update()

    def paintEvent(self, _: QPaintEvent | None) -> None:
        if self._pixmap.isNull():
            return
        pixel_ratio = self.devicePixelRatioF()
        pixmap = self._pixmap.scaled(
            self.size() * pixel_ratio, Qt.AspectRatioMode.KeepAspectRatio, Qt.TransformationMode.SmoothTransformation
        )
        pixmap.setDevicePixelRatio(pixel_ratio)
        painter = QPainter(self)
        painter.setOpacity(STALE_OPACITY if self._is_stale else 1)
        painter.drawPixmap(round((self.width() - pixmap.width() / pixel_ratio) / 2), 0, pixmap)
        painter.end()

    def mouseReleaseEvent(self, _: QMouseEvent | None) -> None:
        open_in_default_application(self._path)
