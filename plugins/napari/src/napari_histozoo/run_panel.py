"""The "Run a model" panel."""

import napari

from napari_histozoo.inference import InferencePanel
from napari_histozoo.model_picker import ModelPicker


class RunPanel(InferencePanel):
    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__(napari_viewer)
        self.model_picker = ModelPicker(self.job)
        self.form.addRow(self.model_picker)
        self.add_run_controls()
        self.model_picker.model_changed.connect(self._on_model_changed)
        self._on_model_changed()

    def _on_model_changed(self) -> None:
        self.model = self.model_picker.model
        self.update_controls()
