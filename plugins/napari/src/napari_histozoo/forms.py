"""The controls that the panels share, and a form that is generated from a method's settings."""

import json
from collections.abc import Mapping
from typing import Any

import histozoo
import napari
from qtpy.QtCore import QSignalBlocker, Signal
from qtpy.QtWidgets import (
    QCheckBox,
    QComboBox,
    QDoubleSpinBox,
    QFormLayout,
    QLineEdit,
    QScrollArea,
    QVBoxLayout,
    QWidget,
)

from napari_histozoo.jobs import JobBar
from napari_histozoo.slides import SlideView, find_visible_slide, is_slide

MIN_PANEL_WIDTH_PX = 360
STAINS = ("auto", "haematoxylin", "dab", "both", "nissl")


class SlidePanel(QWidget):
    """A scrollable form that starts with the slide and its pixel size, above a fixed progress and message bar."""

    def __init__(self, viewer: napari.Viewer) -> None:
        super().__init__()
        self.viewer = viewer
        self.slide_selector = create_combo_box()
        self.pixel_size = QDoubleSpinBox()
        self.form = QFormLayout()
        self.job = JobBar()
        scroll_area = QScrollArea()
        scroll_area.setWidgetResizable(True)
        body = QWidget()
        scroll_area.setWidget(body)
        body_layout = QVBoxLayout(body)
        body_layout.addLayout(self.form)
        body_layout.setContentsMargins(0, 0, 4, 0)
        body_layout.addStretch()
        panel_layout = QVBoxLayout(self)
        panel_layout.addWidget(scroll_area, stretch=1)
        panel_layout.addWidget(self.job)
        self.setMinimumWidth(MIN_PANEL_WIDTH_PX)
        self.pixel_size.setRange(0, 50)
        self.pixel_size.setDecimals(4)
        self.pixel_size.setSingleStep(0.25)
        self.pixel_size.setSuffix(" \u00b5m")
        self.pixel_size.setSpecialValueText("from the file")
        self.channels = QLineEdit()
        self.plane = QLineEdit()
        self.channels.setPlaceholderText("fluorescence, e.g. DAPI,NeuN")
        self.plane.setPlaceholderText("z-stack: a number, or max")
        set_option_tooltips("infer", mpp=self.pixel_size, channels=self.channels, plane=self.plane)
        self.form.addRow("Slide", self.slide_selector)
        self.form.addRow("Pixel size", self.pixel_size)
        self.form.addRow("Channels", self.channels)
        self.form.addRow("Plane", self.plane)
        self._slide_layers: list[Any] = []
        self._visible_slide: Any = None
        self.slide_selector.currentIndexChanged.connect(self._show_slide)
        for event in (viewer.layers.events.inserted, viewer.layers.events.removed, viewer.layers.events.reordered):
            event.connect(self._update_slide_list, position="last")
        self._update_slide_list()

    @property
    def mpp(self) -> float | None:
        return self.pixel_size.value() or None

    @property
    def read_options(self) -> dict[str, Any]:
        """The keyword arguments that control how the slide is read."""
        return {
            "mpp": self.mpp,
            "channels": self.channels.text().strip() or None,
            "plane": self.plane.text().strip() or None,
        }

    def get_slide(self) -> SlideView:
        if not self._slide_layers:
            raise histozoo.HistozooError("Open a slide first, or try File > Open Sample > histozoo.")
        return SlideView(self._slide_layers[self.slide_selector.currentIndex()])

    def _update_slide_list(self) -> None:
        """List the slide layers, topmost first, and select the visible one."""
        self._slide_layers = list(filter(is_slide, self.viewer.layers))[::-1]
        visible_slide = find_visible_slide(self.viewer)
        for layer in self._slide_layers:
            layer.events.visible.connect(self._update_slide_list)
        with QSignalBlocker(self.slide_selector):
            self.slide_selector.clear()
            self.slide_selector.addItems([layer.name for layer in self._slide_layers])
            self.slide_selector.setCurrentIndex(
                -1 if visible_slide is None else self._slide_layers.index(visible_slide)
            )
        if visible_slide is not self._visible_slide:
            self._visible_slide = visible_slide
            self.pixel_size.setValue(0)  # a pixel size entered for one slide must not apply to the next

    def _show_slide(self, index: int) -> None:
        """Show the slide at `index`, and hide those above it."""
        for layer_index, layer in reversed(list(enumerate(self._slide_layers[: index + 1]))):
            layer.visible = layer_index == index


class SettingsForm(QWidget):
    edited = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._layout = QFormLayout(self)
        self.controls = dict[str, QCheckBox | QComboBox | QLineEdit]()
        self._layout.setContentsMargins(0, 0, 0, 0)

    def show_settings(self, settings: Mapping[str, Mapping[str, Any]]) -> None:
        """Create a control for each of `settings`, which are JSON Schemas from `histozoo.methods`."""
        while self._layout.rowCount():
            self._layout.removeRow(0)
        self.controls = {name: _create_control(schema) for name, schema in settings.items()}
        self._default_texts = self._get_texts()
        for name, control in self.controls.items():
            control.setToolTip(settings[name].get("description", ""))
            self._layout.addRow(name.replace("_", " ").capitalize(), control)
            if isinstance(control, QLineEdit):
                control.editingFinished.connect(self.edited)
            elif isinstance(control, QCheckBox):
                control.clicked.connect(self.edited)
            else:
                control.activated.connect(self.edited)

    def set_texts(self, texts: Mapping[str, str]) -> None:
        """Fill the controls from `texts`, as returned by `get_changed_texts`."""
        for name in texts.keys() & self.controls.keys():
            control = self.controls[name]
            if isinstance(control, QCheckBox):
                control.setChecked(texts[name] == "True")
            elif isinstance(control, QLineEdit):
                control.setText(texts[name])
            else:
                control.setCurrentText(texts[name])

    def get_changed_texts(self) -> dict[str, str]:
        """Return the non-default values as text, which core validates like `--set`. Empty fields are omitted."""
        return {name: text for name, text in self._get_texts().items() if text and text != self._default_texts[name]}

    def _get_texts(self) -> dict[str, str]:
        return {name: _get_text(control) for name, control in self.controls.items()}


def set_option_tooltips(command: str, **controls: QWidget) -> None:
    """Set each control's tooltip to the help text of the `command` option of the same name."""
    for name, control in controls.items():
        control.setToolTip(histozoo.options_of(command)[name].sentence)


def create_combo_box(*items: str) -> QComboBox:
    """Return a combo box whose width does not depend on its `items`, so that long names do not widen the panel."""
    combo_box = QComboBox()
    combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    combo_box.addItems(items)
    return combo_box


def _create_control(schema: Mapping[str, Any]) -> QCheckBox | QComboBox | QLineEdit:
    default = schema["default"]
    if schema.get("type") == "boolean":
        check_box = QCheckBox()
        check_box.setChecked(default)
        return check_box
    if "enum" in schema:
        combo_box = create_combo_box(*map(str, schema["enum"]))
        combo_box.setCurrentText(str(default))
        return combo_box
    if default is None:
        text = ""
    elif isinstance(default, str):
        text = default
    else:
        text = json.dumps(default).strip("[]")
    line_edit = QLineEdit(text)
    line_edit.setPlaceholderText(text or "automatic")
    return line_edit


def _get_text(control: QCheckBox | QComboBox | QLineEdit) -> str:
    if isinstance(control, QCheckBox):
        return str(control.isChecked())
    return control.currentText() if isinstance(control, QComboBox) else control.text().strip()
