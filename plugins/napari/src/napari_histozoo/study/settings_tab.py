"""The tab of settings, whose defaults suit most studies."""

from functools import partial
from pathlib import Path
from typing import Any

import histozoo
from qtpy.QtWidgets import QCheckBox, QFileDialog, QFormLayout, QLineEdit, QSpinBox
from superqt import QCollapsible

from napari_histozoo import tasks
from napari_histozoo.forms import STAINS, SettingsForm, create_combo_box, set_option_tooltips
from napari_histozoo.jobs import PlainTextLabel
from napari_histozoo.study.tab import Tab, TabHost, open_in_default_application

PLACEHOLDERS = {
    "diameter": "automatic, or e.g. 12um",
    "channels": "fluorescence, e.g. DAPI,NeuN",
    "plane": "z-stack: a number, or max",
    "roi": "a file, or a directory of files",
}


class SettingsTab(Tab):
    title = "Settings"

    def __init__(self, panel: TabHost) -> None:
        super().__init__(panel)
        self.method_selector = create_combo_box()
        self.method_summary = PlainTextLabel()
        self.settings_form = SettingsForm()
        self.form = QFormLayout()
        self.stain = create_combo_box(*STAINS)
        self.patch_size = QSpinBox()
        self.fine_tuning_steps = QSpinBox()
        self.auto_retrain = QCheckBox("Retrain after each correction")
        self.line_edits = {name: QLineEdit() for name in PLACEHOLDERS}
        self.confirm_all_button = self.create_button(
            "Confirm all annotated images",
            self._confirm_annotated_images,
            "Use this if your images are fully annotated, that is, if every cell in them has an annotation.",
        )
        self.import_button = self.create_button(
            "Import annotations\u2026",
            self._import_annotations,
            "Add annotations to this image from QuPath, Fiji or a mask.",
        )
        self.show_files_button = self.create_button(
            "Show the study's files", lambda: open_in_default_application(self.study.directory)
        )
        self.methods: dict[str, dict[str, Any]] = {}
        """The entries of `histozoo.methods` by name, which the panel reads in its worker."""
        self._build_layout()
        self.method_selector.activated.connect(lambda: self._show_method())
        for signal in (
            self.method_selector.activated,
            self.stain.activated,
            self.auto_retrain.clicked,
            self.settings_form.edited,
        ):
            signal.connect(self._save_settings)
        controls: list[QSpinBox | QLineEdit] = [self.patch_size, self.fine_tuning_steps, *self.line_edits.values()]
        for control in controls:
            control.editingFinished.connect(self._save_settings)

    def _build_layout(self) -> None:
        line_edits = self.line_edits
        collapsible = QCollapsible("Method settings")
        collapsible.addWidget(self.settings_form)
        for name, line_edit in line_edits.items():
            line_edit.setPlaceholderText(PLACEHOLDERS[name])
        self.patch_size.setRange(0, 1024)
        self.patch_size.setSpecialValueText("automatic")
        self.patch_size.setSuffix(" px")
        self.fine_tuning_steps.setRange(0, 100_000)
        self.fine_tuning_steps.setSuffix(" steps")
        self.fine_tuning_steps.setToolTip(
            "How long Train fine-tunes the cell detector. For the final model, try 200 steps."
        )
        set_option_tooltips("train", patch_size=self.patch_size, stain=self.stain, diameter=line_edits["diameter"])
        set_option_tooltips("infer", channels=line_edits["channels"], plane=line_edits["plane"], roi=line_edits["roi"])
        # Each row is shown for the jobs that have the setting of its name, and with an empty name for all jobs.
        rows: list[tuple[Any, ...]] = [
            ("method", "Method", self.method_selector),
            ("method", self.method_summary),
            ("method", collapsible),
            ("learns_at_once", self.auto_retrain),
            ("patch_size", "Patch size", self.patch_size),
            ("diameter", "Cell diameter", line_edits["diameter"]),
            ("stain", "Stain", self.stain),
            ("teaching_steps", "Fine-tuning", self.fine_tuning_steps),
            ("", "Channels", line_edits["channels"]),
            ("", "Plane", line_edits["plane"]),
            ("", "Regions", line_edits["roi"]),
            ("teaching_steps", self.confirm_all_button),
            ("method", self.import_button),
            ("", self.show_files_button),
        ]
        self._row_names = [name for name, *_ in rows]
        for _, *row in rows:
            self.form.addRow(*row)
        self.body_layout.addLayout(self.form)
        self.body_layout.addStretch()

    def load_study(self) -> None:
        settings = self.study.settings
        self.method_selector.clear()
        self.method_selector.addItems(self.methods)
        self.method_selector.setCurrentIndex(self.method_selector.findText(self.study.method or ""))
        self._show_method()
        self.settings_form.set_texts(settings.settings)
        self.stain.setCurrentText(settings.stain or STAINS[0])
        self.patch_size.setValue(settings.patch_size or 0)
        self.fine_tuning_steps.setValue(settings.teaching_steps)
        self.auto_retrain.setChecked(settings.learns_at_once)
        for name, line_edit in self.line_edits.items():
            line_edit.setText(getattr(settings, name) or "")
        for row, name in enumerate(self._row_names):
            self.form.setRowVisible(row, not name or name in self.study.job.setting_names)

    def _show_method(self) -> None:
        placeholder = {"summary": "Choose an installed method.", "settings": {}}
        method = self.methods.get(self.method_selector.currentText(), placeholder)
        self.method_summary.setText(method["summary"])
        self.settings_form.show_settings(method["settings"])

    def _save_settings(self) -> None:
        old_settings = self.study.settings
        method = self.method_selector.currentText() or old_settings.method
        # A default that the user has not changed follows the installed methods.
        is_default = method == self.study.method and not self.settings_form.get_changed_texts()
        values: dict[str, Any] = {
            name: line_edit.text().strip() or None for name, line_edit in self.line_edits.items()
        } | {
            "method": old_settings.method if is_default else method,
            "settings": self.settings_form.get_changed_texts(),
            "stain": self.stain.currentText() if self.stain.currentIndex() else None,
            "patch_size": self.patch_size.value() or None,
            "teaching_steps": self.fine_tuning_steps.value(),
            "learns_at_once": self.auto_retrain.isChecked(),
        }
        new_settings = old_settings.model_copy(update=values)
        if new_settings != old_settings:
            if new_settings.roi != old_settings.roi:
                values |= {"region": None, "region_job": None}
            self.run_action(partial(self.study.update_settings, **values))
            has_new_channels = new_settings.channels != old_settings.channels
            has_new_plane = new_settings.plane != old_settings.plane
            if self.panel.image and (has_new_channels or has_new_plane):
                self.panel.show_image(self.panel.image)
            self.panel.on_study_changed()

    def _confirm_annotated_images(self) -> None:
        self.study.declare_fully_annotated()
        self.panel.on_study_changed()
        self.job.show_message("Each annotated image now counts as fully annotated. Press Undo to reverse this.")

    def _import_annotations(self) -> None:
        image = self.panel.image
        if not image:
            return
        path, _ = QFileDialog.getOpenFileName(self, "Import annotations", str(self.study.image_directory))
        if path:
            job = partial(tasks.read_annotations, Path(path), image, self.study.sheet.rows[image].mpp)
            self.job.start(job, partial(self._add_annotations, image))

    def _add_annotations(self, image: Path, annotations: list[histozoo.Drawn]) -> None:
        self.study.set_annotations({image: [*self.study.get_annotations(image), *annotations]})
        self.panel.on_study_changed()
        self.job.show_message(f"Added the annotations to {image.name}. Press Undo to reverse this.")
