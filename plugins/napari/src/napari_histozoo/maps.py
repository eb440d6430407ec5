"""Conversion of tile or cell predictions to napari layers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import histozoo
import napari
import numpy as np
from histozoo import Findings, IntensityLabels, SlideSummary
from napari.qt.threading import create_worker
from qtpy.QtCore import QTimer

from napari_histozoo.overlays import Overlay, OverlayLevel
from napari_histozoo.slides import LayerData

SUMMARY_KEY = "histozoo_summary"


def build_prediction_layer(predictions: Findings, size: tuple[int, int], name: str, to_world: np.ndarray) -> LayerData:
    """Return a Labels layer. `size` is the slide's height and width, and `to_world` maps its y and x to the world."""
    class_names = predictions.class_names
    if predictions.square is None:
        classes = predictions.intensity_classes or predictions
        overlay = Overlay(size, classes.class_names, classes.colours, predictions, is_by_intensity=True)
        return overlay.build_levels(), {"name": name, "affine": to_world, **overlay.build_layer_options()}, "labels"
    palette = np.c_[predictions.colours, np.full(len(class_names), 255)] / 255
    options = {
        "colormap": {None: (0, 0, 0, 0), 0: (0, 0, 0, 0)} | dict(enumerate(palette, start=1)),
        "features": {"class": ["", *class_names]},
        "opacity": 0.45,
    }
    if label_image := predictions.label_image:
        levels = label_image.levels
        data = levels if len(levels) > 1 else np.asarray(levels[0])
        transform = _build_grid_transform(label_image.downsample, to_world)
        return data, {"name": name, "multiscale": len(levels) > 1, **transform, **options}, "labels"
    label_values = (predictions.labels + 1).astype(np.min_scalar_type(len(class_names)))
    label_grid = _scatter_to_grid(predictions, size, label_values, fill_value=0)
    return label_grid, {"name": name, **_build_grid_transform(predictions.square, to_world), **options}, "labels"


def build_result_layers(summary: SlideSummary, predictions: Findings) -> list[LayerData]:
    """Return a layer of classes, above hidden layers of each class's probability and of out-of-distribution tiles."""
    size = (summary.height or 0, summary.width or 0)
    to_world = np.eye(3)
    layer_name = format_layer_name(summary.model or "") + format_ood_suffix(summary)
    data, options, layer_type = build_prediction_layer(predictions, size, layer_name, to_world)
    layers: list[LayerData] = []
    if predictions.square and not predictions.label_image:
        style = {"contrast_limits": (0, 1), "colormap": "viridis", "opacity": 0.6, "visible": False}
        planes = {
            f"Probability: {name}": column
            for name, column in zip(summary.classes, predictions.probabilities.T, strict=True)
        }
        if predictions.unfamiliar.any():
            planes[histozoo.OOD_LABEL] = predictions.unfamiliar.astype(np.float32)
        for name, values in planes.items():
            grid = _scatter_to_grid(predictions, size, values, np.nan)
            layers.append(
                (grid, {"name": name, **_build_grid_transform(predictions.square, to_world), **style}, "image")
            )
    return [*layers, (data, options | {"metadata": {SUMMARY_KEY: summary}}, layer_type)]


def iter_prediction_stages(result_directory: Path) -> Iterator[Findings]:
    """Yield a result's predictions. For cells, yield them again with their contours, which take longer to read."""
    predictions = histozoo.read_result(result_directory)[1]
    yield predictions
    if not predictions.square:
        yield histozoo.read_result(result_directory, outlines=True)[1]


def read_empty_cell_result(result_directory: Path) -> tuple[SlideSummary, Findings] | None:
    """Return a cell result's summary with empty predictions, as a placeholder until its cells are loaded.

    Return None for any other result, including a corrupt one, which `read_result` then handles.
    """
    with suppress(OSError, ValueError):
        summary = SlideSummary.model_validate_json((result_directory / "summary.json").read_bytes())
        if histozoo.choose_report(summary).has_contours:
            class_names = list(summary.classes)
            coordinates = np.empty((0, 2))
            probabilities = np.empty((0, len(class_names)), np.float32)
            is_ood = np.empty(0, bool)
            colours = histozoo.assign_class_colours(class_names, summary.class_colours)
            predictions = Findings(class_names, coordinates, probabilities, is_ood, None, colours)
            return summary, replace(predictions, intensity_classes=IntensityLabels.from_summary(summary))
    return None


def load_cells_in_background(result_directory: Path, levels: list[OverlayLevel]) -> None:
    """Read the cells into `levels` in a thread. They are drawn as dots until their contours are read."""

    def show_predictions(predictions: Findings) -> None:
        overlay = replace(levels[0].overlay, predictions=predictions)
        for level in levels:
            level.overlay = overlay
        viewer = napari.current_viewer()
        for layer in viewer.layers if viewer else []:
            if layer.multiscale and layer.data[0] is levels[0]:
                layer.refresh(thumbnail=False)

    # Starting a thread while napari creates the layer would expose a warning that napari suppresses.
    QTimer.singleShot(
        0, lambda: create_worker(iter_prediction_stages, result_directory, _connect={"yielded": show_predictions})
    )


def format_ood_suffix(summary: SlideSummary) -> str:
    """Return the warning that is appended to a layer's name, where it is visible even without a panel."""
    return " (mostly out-of-distribution)" if summary.mostly_unfamiliar else ""


def format_layer_name(model_file: str) -> str:
    return f"Classes by {model_file.removesuffix('.onnx')}"


def concatenate_predictions(parts: Sequence[Findings]) -> Findings:
    coordinates = np.concatenate([part.places for part in parts])
    probabilities = np.concatenate([part.probabilities for part in parts])
    is_ood = np.concatenate([part.unfamiliar for part in parts])
    return replace(parts[0], places=coordinates, probabilities=probabilities, unfamiliar=is_ood)


def _scatter_to_grid(predictions: Findings, size: tuple[int, int], values: np.ndarray, fill_value: float) -> np.ndarray:
    """Return an array with one element for each tile position, which holds `values` or else `fill_value`."""
    assert predictions.square
    grid_shape = -(-np.array(size) // predictions.square)  # rounded up
    grid = np.full(grid_shape, fill_value, values.dtype)
    rows, columns = (predictions.places[:, ::-1] // predictions.square).astype(int).T
    grid[rows, columns] = values
    return grid


def _build_grid_transform(cell_size: tuple[float, float], to_world: np.ndarray) -> dict[str, object]:
    return {"scale": cell_size, "translate": np.divide(cell_size, 2), "affine": to_world}
