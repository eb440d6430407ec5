"""The choice of what is compared: the measure, the region and the column of groups."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import histozoo
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QComboBox, QGridLayout, QLabel, QWidget

from napari_histozoo.forms import create_combo_box

type Choices = Sequence[tuple[str, dict[str, Any]]]
"""The text of each item, and the settings that it stands for."""


class ComparisonForm(QWidget):
    chosen = Signal(dict)
    """Emitted with the settings to change."""

    def __init__(self) -> None:
        super().__init__()
        self.measure_selector = create_combo_box()
        self.region_selector = create_combo_box()
        self.group_selector = create_combo_box()
        self._choices = dict[QComboBox, Choices]()
        controls = [
            ("Measure", self.measure_selector, "Choose it before you see the results. Each further test costs power."),
            ("Region", self.region_selector, "A class of the study's tissue model, or a region from Settings."),
            ("Group by", self.group_selector, "A column of the sample sheet."),
        ]
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setVerticalSpacing(0)
        for column, (label, selector, tooltip) in enumerate(controls):
            selector.setToolTip(tooltip)
            selector.activated.connect(partial(self._on_activated, selector))
            layout.addWidget(QLabel(label), 0, column)
            layout.addWidget(selector, 1, column)
            layout.setColumnStretch(column, 2 if column == 2 else 3)

    def show_study(self, study: histozoo.Study) -> None:
        settings = study.settings
        measure = study.get_measure()
        measures = [(other.label, {"measure": other.name}) for other in study.list_measures()]
        measures.append(("All main measures (adjusted p-values)", {"measure": study.ALL_MEASURES}))
        selected_measure = {"measure": settings.measure or (measure.name if measure else "")}
        if settings.measure and selected_measure not in [values for _, values in measures]:
            measures.append((settings.measure, selected_measure))  # such as a hotspot, which only results have
        self._show_choices(self.measure_selector, measures, selected_measure)
        selected_region = {"region_job": settings.region_job, "region": settings.region}
        self._show_choices(self.region_selector, _list_region_choices(study), selected_region)
        groups = [(name, {"group_column": name}) for name in study.sheet.columns]
        self._show_choices(self.group_selector, groups, {"group_column": study.sheet.group_column_name})

    def _show_choices(self, selector: QComboBox, choices: Choices, selection: dict[str, Any]) -> None:
        if choices != self._choices.get(selector):  # otherwise an open list stays open
            self._choices[selector] = choices
            selector.clear()
            selector.addItems([text for text, _ in choices])
        selector.setCurrentIndex(next((index for index, (_, values) in enumerate(choices) if values == selection), 0))

    def _on_activated(self, selector: QComboBox, index: int) -> None:
        self.chosen.emit(self._choices[selector][index][1])


def _list_region_choices(study: histozoo.Study) -> Choices:
    settings = study.settings
    regions = study.list_regions()
    if settings.region not in (None, study.EACH_REGION):
        regions.append((settings.region_job, settings.region))  # it is listed even if it no longer exists
    choices: list[tuple[str, str | None, str | None]] = [
        ("All regions together" if settings.roi else "All tissue", None, None)
    ]
    for job_name in dict.fromkeys(job_name for job_name, _ in regions):
        suffix = f" ({study.JOBS[job_name].unit} model)" if job_name else ""
        names = dict.fromkeys(name for other_job_name, name in regions if other_job_name == job_name)
        choices += [(f"{name}{suffix}", job_name, name) for name in names]
        choices.append((f"Each region{suffix}", job_name, study.EACH_REGION))
    return [(text, {"region_job": job_name, "region": name}) for text, job_name, name in choices]
