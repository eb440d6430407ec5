"""The dialog for choosing a model that a study uses instead of training one."""

from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QDialog, QPushButton, QVBoxLayout, QWidget

from napari_histozoo.jobs import JobBar, PlainTextLabel
from napari_histozoo.model_picker import ModelPicker

NOTE = "This replaces the job's model. Your annotations are kept, and Train makes a model from them again."


class ModelDialog(QDialog):
    model_chosen = Signal(object)

    def __init__(self, parent: QWidget, unit: str) -> None:
        super().__init__(parent)
        job = JobBar()
        self.picker = ModelPicker(job, [unit])
        self.use_button = QPushButton("Use this model")
        self.setWindowTitle("Choose a model")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.resize(560, 380)
        layout = QVBoxLayout(self)
        layout.addWidget(self.picker)
        layout.addStretch()
        for widget in (job, PlainTextLabel(NOTE), self.use_button):
            layout.addWidget(widget)
        self.picker.model_changed.connect(self._update_button)
        self.use_button.clicked.connect(self._use_model)
        self._update_button()

    def _update_button(self) -> None:
        self.use_button.setEnabled(self.picker.model is not None)

    def _use_model(self) -> None:
        self.model_chosen.emit(self.picker.model)
        self.accept()
