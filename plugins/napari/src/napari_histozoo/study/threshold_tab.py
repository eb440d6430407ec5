"""The tab of the jobs that apply thresholds, with a slider that previews each."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from qtpy.QtCore import QSignalBlocker, Qt, QTimer, Signal
from qtpy.QtWidgets import QDoubleSpinBox, QFormLayout, QSlider, QWidget

from napari_histozoo.forms import create_combo_box, set_option_tooltips
from napari_histozoo.jobs import PlainTextLabel
from napari_histozoo.overlays import Overlay
from napari_histozoo.study.preview_tab import PreviewTab
from napari_histozoo.study.tab import TabHost, Table, create_row_layout

if TYPE_CHECKING:
    from histozoo import Preview, ThresholdPreview

REDRAW_DELAY_MS = 30
MAX_THRESHOLD = 1e9
HINT = (
    "Move each slider until the image is coloured as you would score it. Check images of every group, and a negative "
    "control if you have one. The same thresholds apply to all images."
)


class ThresholdSlider(QWidget):
    """A slider beside a box for the exact value, which may exceed the slider's range."""

    edited = Signal(float)

    def __init__(self) -> None:
        super().__init__()
        self.slider = QSlider(Qt.Orientation.Horizontal)
        self.spin_box = QDoubleSpinBox()
        self.spin_box.setKeyboardTracking(False)
        self.spin_box.setFixedWidth(110)
        layout = create_row_layout(self.slider, self.spin_box)
        layout.setContentsMargins(0, 0, 0, 0)
        self.setLayout(layout)
        self.slider.valueChanged.connect(lambda index: self.spin_box.setValue(index * self.spin_box.singleStep()))
        self.spin_box.valueChanged.connect(self.edited)

    def show_threshold(self, threshold: Any) -> None:
        """Display one of `ThresholdPreview.list_thresholds`, without emitting `edited`."""
        decimals = int(np.clip(2 - np.floor(np.log10(threshold.slider_maximum)), 0, 6))  # at least 100 steps
        step = 10**-decimals
        with QSignalBlocker(self.slider), QSignalBlocker(self.spin_box):
            self.spin_box.setDecimals(decimals)
            self.spin_box.setSingleStep(step)
            self.spin_box.setRange(threshold.limits[0], min(threshold.limits[1], MAX_THRESHOLD))
            self.spin_box.setSpecialValueText("" if threshold.limits[0] else "none")
            self.spin_box.setValue(threshold.value)
            self.slider.setMaximum(round(threshold.slider_maximum / step))
            self.slider.setValue(round(threshold.value / step))


class ThresholdTab(PreviewTab):
    title = "2 Thresholds"

    def __init__(self, panel: TabHost) -> None:
        super().__init__(panel)
        self.selectors = {"measured_stain": create_combo_box(), "compartment": create_combo_box()}
        self.sliders = dict[str, ThresholdSlider]()
        self.quantity = PlainTextLabel()
        self.totals = Table()
        self._selector_form = QFormLayout()
        self._slider_form = QFormLayout()
        self._redraw_timer = QTimer(self)
        self._redraw_timer.setSingleShot(True)
        self._redraw_timer.timeout.connect(panel.draw_overlay)
        self.reset_button = self.create_button("Reset the thresholds", partial(self._save_thresholds, {}))
        for (name, selector), label in zip(self.selectors.items(), ("Stain", "Compartment"), strict=True):
            self._selector_form.addRow(label, selector)
            selector.textActivated.connect(partial(self.run_action, self._save_choice, name))
        set_option_tooltips("measure_stain", stain=self.selectors["measured_stain"])
        set_option_tooltips("detect", compartment=self.selectors["compartment"])
        self.body_layout.addLayout(self._selector_form)
        self.add_row(self.quantity)
        self.body_layout.addLayout(self._slider_form)
        self.add_row(self.reset_button, self.show_predictions)
        self.add_row(self.totals)
        self.add_row(PlainTextLabel(HINT))
        self.body_layout.addStretch()

    @property
    def is_available(self) -> bool:
        return not self.study.job.unit

    def refresh(self) -> None:
        for name, selector in self.selectors.items():
            value = getattr(self.study.settings, name)
            choices = self.study.job.list_choices(name, self.panel.channel_names)
            self._selector_form.setRowVisible(selector, bool(choices))
            selector.clear()
            selector.addItems(list(dict.fromkeys([*choices, value])))
            selector.setCurrentText(value)

    def show_preview(self, image: Path, preview: Preview) -> None:
        self.job.warnings = []
        super().show_preview(image, preview)

    def draw_overlay(self) -> None:
        overlay = Overlay(self.panel.canvas.size, [], [])
        rows = []
        colours = []
        if self.preview:
            preview = cast("ThresholdPreview", self.preview)
            thresholds = self.study.settings.thresholds
            predictions, totals = preview.apply_thresholds(thresholds)
            classes = predictions.intensity_classes or predictions
            rows = list(totals.items())
            colours = classes.colours
            if self.show_predictions.isChecked():
                overlay = Overlay(
                    overlay.size, classes.class_names, colours, predictions, area=preview.area, is_by_intensity=True
                )
            self.quantity.setText(preview.describe_thresholds())
            self._show_sliders(preview.list_thresholds(thresholds))
        self.quantity.setVisible(bool(self.preview))
        for slider in self.sliders.values():
            self._slider_form.setRowVisible(slider, bool(self.preview))
        self.totals.set_rows(["Class", "In the preview"], rows)
        self.totals.set_colours(colours)
        self.totals.setColumnWidth(1, 160)
        self.totals.fit_height(10)
        self.panel.canvas.show_overlay(overlay)

    def _show_sliders(self, thresholds: list[Any]) -> None:
        if [threshold.name for threshold in thresholds] != list(self.sliders):
            while self._slider_form.rowCount():
                self._slider_form.removeRow(0)
            self.sliders = {threshold.name: ThresholdSlider() for threshold in thresholds}
            for threshold, slider in zip(thresholds, self.sliders.values(), strict=True):
                label = PlainTextLabel(threshold.label, is_wrapped=False)
                self._slider_form.addRow(label, slider)
                slider.edited.connect(partial(self.run_action, self._on_threshold_edited, threshold.name))
        for threshold in thresholds:
            self.sliders[threshold.name].show_threshold(threshold)

    def _on_threshold_edited(self, name: str, value: float) -> None:
        self._save_thresholds(self.study.settings.thresholds | {name: round(value, 6)})

    def _save_thresholds(self, thresholds: dict[str, float]) -> None:
        self.study.update_settings(thresholds=thresholds)
        if self.preview:  # at once, since a threshold limits its neighbours
            self._show_sliders(cast("ThresholdPreview", self.preview).list_thresholds(thresholds))
        if not self._redraw_timer.isActive():
            self._redraw_timer.start(REDRAW_DELAY_MS)

    def _save_choice(self, name: str, value: str) -> None:
        self.study.update_settings(**{name: value})
        self.reset_preview()
        self.draw_overlay()
