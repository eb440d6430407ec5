"""The base of the Run panel: runs a model on a slide, and displays the predictions as they arrive."""

import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

import histozoo
import numpy as np
import shapely
from histozoo import Drawn, Findings, SlideSummary
from napari.layers import Layer, Shapes
from qtpy.QtWidgets import QCheckBox, QFileDialog, QPushButton

from napari_histozoo import tasks
from napari_histozoo.annotation_layers import CLASS_KEY, iter_layer_annotations
from napari_histozoo.forms import SlidePanel, create_combo_box, set_option_tooltips
from napari_histozoo.legend import Legend
from napari_histozoo.maps import (
    SUMMARY_KEY,
    build_prediction_layer,
    concatenate_predictions,
    format_layer_name,
    format_ood_suffix,
    load_cells_in_background,
)
from napari_histozoo.slides import SlideView, create_temporary_directory, get_affine_matrix

VIEW_AREA = "The view"
SHAPES_AREA = "Drawn shapes"
SLIDE_AREA = "The whole slide"
RESULT_DIRECTORY_KEY = "histozoo_result_directory"
IS_VIEW_ONLY_KEY = "histozoo_is_view_only"
RUN_KEY = "histozoo_run"
DEFAULT_LAYER_NAMES = ("Regions", "Shapes")  # each shape in such a layer is a separate region
MAX_DRAWING_TIME_FRACTION = 0.1  # limits the time spent on redrawing an unfinished result


class InferencePanel(SlidePanel):
    model: str | Path | None = None

    def add_run_controls(self) -> None:
        self.area_selector = create_combo_box(VIEW_AREA, SHAPES_AREA, SLIDE_AREA)
        self.run_button = QPushButton("Run")
        self.skip_background = QCheckBox("Skip background")
        self.ignore_pixel_sizes = QCheckBox("Ignore pixel sizes")
        self.legend = Legend()
        self.save_results_button = QPushButton("Save results\u2026")
        self.skip_background.setChecked(histozoo.options_of("infer")["mask"].default == "auto")
        set_option_tooltips("infer", native=self.ignore_pixel_sizes)
        self.form.addRow("Run on", self.area_selector)
        self.form.addRow(self.skip_background, self.ignore_pixel_sizes)
        for widget in (self.run_button, self.legend, self.save_results_button):
            self.form.addRow(widget)
        self._result_layer: Any = None
        self._result_directory: Path | None = None
        self._output_directories: dict[tuple[object, ...], Path] = {}
        self._partial_predictions: list[Findings] = []
        self.run_button.clicked.connect(self.run_model)
        self.save_results_button.clicked.connect(self._save_results)
        self.area_selector.currentTextChanged.connect(self._ensure_region_layer)
        self.job.polled.connect(self._draw_partial_predictions)
        self.job.busy_changed.connect(self.update_controls)
        self.viewer.layers.selection.events.active.connect(self._show_selected_result)
        self.update_controls()
        self._show_selected_result()

    def update_controls(self) -> None:
        self.run_button.setEnabled(self.model is not None and not self.job.is_busy)
        self.save_results_button.setVisible(self._result_directory is not None and not self.job.is_busy)

    def run_model(self) -> None:
        assert self.model is not None
        try:
            slide = self.get_slide()
            path = slide.ensure_file()
            regions = self._get_regions(slide)
        except histozoo.HistozooError as error:
            self.job.show_error(str(error))
            return
        model = self.model
        options: dict[str, Any] = {**self.read_options, "native": self.ignore_pixel_sizes.isChecked()}
        options["mask"] = "auto" if self.skip_background.isChecked() else "none"
        self._slide = slide
        self._layer_name = format_layer_name(Path(model).name)
        self._partial_predictions = []
        self._next_draw_time = 0.0
        self._result_directory = None
        self._is_view_only = self.area_selector.currentText() == VIEW_AREA
        self.legend.hide()

        # An identical run reuses its output directory, and so resumes where it was cancelled.
        # The path of a scene does not exist as a file.
        modification_times = [file.stat().st_mtime_ns for file in (Path(model), path) if file.exists()]
        run_key = model, path, *modification_times, *options.values(), *regions
        if run_key not in self._output_directories:
            self._output_directories[run_key] = create_temporary_directory()
        job = partial(tasks.run_on_slide, model, path, self._output_directories[run_key], regions, options)
        self.job.start(job, self._on_run_finished)

    def _get_regions(self, slide: SlideView) -> list[Drawn]:
        slide_bounds = shapely.box(0, 0, *slide.size[::-1])
        area = self.area_selector.currentText()
        if area == SLIDE_AREA:
            return []
        if area == VIEW_AREA:
            view = slide.get_view_polygon(self.viewer)
            if not view.intersection(slide_bounds).area:
                raise histozoo.HistozooError("The slide is out of view. Move the view onto the slide first.")
            return [Drawn(view, None, name="View")]
        from_world = np.linalg.inv(slide.to_world)
        regions = [
            Drawn(shape.geometry, None if layer.name in DEFAULT_LAYER_NAMES else shape.label, name=shape.name)
            for layer in self._get_region_layers()
            for shape in iter_layer_annotations(layer.as_layer_data_tuple(), from_world @ get_affine_matrix(layer))
            if shape.geometry.intersection(slide_bounds).area
        ]
        if not regions:
            raise histozoo.HistozooError("Draw a shape on the slide first, in a Shapes layer.")
        return regions

    def _get_region_layers(self) -> list[Shapes]:
        """Return the selected Shapes layers or, if there are none, those that are not a training class."""
        layers = [layer for layer in self.viewer.layers if isinstance(layer, Shapes)]
        selected_layers = [layer for layer in layers if layer in self.viewer.layers.selection]
        return selected_layers or [layer for layer in layers if CLASS_KEY not in layer.metadata]

    def _ensure_region_layer(self, area: str) -> None:
        if area == SHAPES_AREA and not self._get_region_layers():
            layer = self.viewer.add_shapes(
                name="Regions", ndim=2, face_color="transparent", edge_color="lime", edge_width=4
            )
            layer.mode = "add_polygon_lasso"

    def _draw_partial_predictions(self) -> None:
        queued_predictions = self.job.queued_predictions
        start_time = time.monotonic()
        if queued_predictions and start_time > self._next_draw_time:
            predictions = concatenate_predictions([*self._partial_predictions, *queued_predictions])
            queued_predictions.clear()
            self._partial_predictions = [predictions]
            self._draw_predictions(predictions, {})
            self.legend.show_classes(predictions)
            self._next_draw_time = start_time + (time.monotonic() - start_time) / MAX_DRAWING_TIME_FRACTION

    def _on_run_finished(self, result: tuple[Path, SlideSummary, Findings]) -> None:
        result_directory, summary, predictions = result
        self._result_directory = result_directory
        self._draw_predictions(
            predictions,
            {SUMMARY_KEY: summary, RESULT_DIRECTORY_KEY: result_directory, IS_VIEW_ONLY_KEY: self._is_view_only},
        )
        if not predictions.square:
            load_cells_in_background(result_directory, list(self._result_layer.data))
        self.legend.show_summary(summary)
        self.update_controls()
        count_text = histozoo.choose_report(summary).format_count(summary)
        lines = [f"Classified {count_text}." if len(predictions.places) else "No tissue or cell was found there."]
        if summary.unfamiliar_share and not summary.mostly_unfamiliar:
            lines.append(f"{summary.unfamiliar_share:.0%} of them are out-of-distribution (unlike the training data).")
        self.job.show_message(" ".join(lines + summary.warnings))

    def _draw_predictions(self, predictions: Findings, metadata: dict[str, Any]) -> None:
        """Display `predictions` as a layer. Empty `metadata` means that the run is unfinished.

        The previous run's layer is removed if it was unfinished or covered only the view, and is hidden otherwise.
        """
        name = self._layer_name + (format_ood_suffix(metadata[SUMMARY_KEY]) if metadata else " (unfinished)")
        data, options, layer_type = build_prediction_layer(predictions, self._slide.size, name, self._slide.to_world)
        layers = self.viewer.layers
        previous_layer = self._result_layer
        is_same_run = previous_layer in layers and previous_layer.metadata.get(RUN_KEY) is self.job.queued_predictions
        # Unlike the unfinished layer, a label image has its own scale, and intensity classes their own colours.
        if is_same_run and not (predictions.label_image or predictions.intensity_classes):
            previous_layer.data = data
            previous_layer.name = name
        else:
            selected_layers = [layer for layer in layers.selection if layer is not previous_layer]
            if previous_layer in layers and previous_layer.metadata.get(IS_VIEW_ONLY_KEY, True):
                layers.remove(previous_layer)
            elif previous_layer in layers:
                previous_layer.visible = False
            self._result_layer = Layer.create(data, options, layer_type)
            self._result_layer.editable = False
            # Insert it below the annotation layers, and keep the user's selection.
            index = layers.index(self._slide.layer) + 1 if self._slide.layer in layers else 0
            layers.insert(index, self._result_layer)
            layers.selection = selected_layers
        self._result_layer.metadata = metadata or {RUN_KEY: self.job.queued_predictions}

    def _show_selected_result(self) -> None:
        layer = self.viewer.layers.selection.active
        if layer and SUMMARY_KEY in layer.metadata:
            summary = layer.metadata[SUMMARY_KEY]
            self.legend.show_summary(summary)
            if summary.warnings:
                self.job.show_message(" ".join(summary.warnings))
            self._result_directory = layer.metadata.get(RESULT_DIRECTORY_KEY)
            self.update_controls()

    def _save_results(self) -> None:
        parent_directory = QFileDialog.getExistingDirectory(self, "Choose a directory for the results")
        source = self._result_directory
        if not (parent_directory and source):
            return
        names = (f"{source.name} {number}" if number > 1 else source.name for number in range(1, 10_000))
        target = next(Path(parent_directory, name) for name in names if not Path(parent_directory, name).exists())
        try:
            shutil.copytree(source, target)
            for path in source.parent.glob("regions.*"):  # the regions of interest, and their statistics
                shutil.copy(path, target)
            self.job.show_message(f"Saved {target}")
        except OSError as error:
            self.job.show_error(f"Cannot save to {target}: {error}")
