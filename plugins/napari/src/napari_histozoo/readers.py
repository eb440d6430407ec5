"""The readers for File > Open, and the sample data for File > Open Sample."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import histozoo
import napari
from napari.layers import Layer
from qtpy.QtWidgets import QFileDialog

from napari_histozoo.annotation_layers import build_annotation_layers
from napari_histozoo.maps import build_result_layers, load_cells_in_background, read_empty_cell_result
from napari_histozoo.slides import (
    PATH_KEY,
    LayerData,
    build_scene_layers,
    build_slide_layer,
    find_visible_slide,
    get_image_key,
    is_slide,
)

Reader = Callable[[str], list[LayerData]]
# Files with these suffixes often hold other data, which is left to other readers.
AMBIGUOUS_SLIDE_SUFFIXES = (".tif", ".tiff", ".zarr", ".dcm")
AMBIGUOUS_ANNOTATION_SUFFIXES = (".json", ".zip", ".xml", ".csv", ".tsv")
TIFF_SUFFIXES = (".tif", ".tiff")
MASK_SUFFIXES = (".tif", ".tiff", ".png", ".bmp")
NO_LAYER: Any = (None,)  # napari's sentinel for a reader that succeeded without returning a layer


def get_slide_reader(path: str | list[str]) -> Reader | None:
    if not isinstance(path, str) or (Path(path).is_dir() and Path(path).suffix.lower() != ".zarr"):
        return None
    if Path(path).suffix.lower() in AMBIGUOUS_SLIDE_SUFFIXES:
        try:
            histozoo.open_slide(histozoo.scenes_in(path)[0]).close()
        except histozoo.HistozooError:
            return None
    return _read_slide


def get_result_reader(path: str | list[str]) -> Reader | None:
    return _read_result if isinstance(path, str) and _find_result_directories(Path(path)) else None


def get_annotation_reader(path: str | list[str]) -> Reader | None:
    if not isinstance(path, str):
        return None
    if Path(path).suffix.lower() in AMBIGUOUS_ANNOTATION_SUFFIXES:
        try:
            if next(histozoo.stream_annotations(path), None) is None:
                return None
        except histozoo.UnsupportedFormatError:
            return None
        except histozoo.HistozooError:
            pass  # the format is recognized, so the reader reports the error
    return _read_annotations


def get_study_reader(path: str | list[str]) -> Reader | None:
    is_directory = isinstance(path, str) and Path(path).is_dir() and Path(path).suffix.lower() != ".zarr"
    return _read_study if is_directory and napari.current_viewer() and not get_result_reader(path) else None


def open_path(viewer: napari.Viewer, path: Path) -> list[Layer]:
    """Open `path` with histozoo's readers, also if the manifest does not claim its extension. Return the new layers."""
    name = str(path)
    is_image = path.suffix.lower() in histozoo.IMAGE_EXTENSIONS and not histozoo.image_of_mask(path)
    reader = get_result_reader(name) or get_study_reader(name) or (_read_slide if is_image else _read_annotations)
    return [viewer.add_layer(Layer.create(*layer)) for layer in reader(name) if layer is not NO_LAYER]


def choose_file() -> None:
    """Ask for a file, and open it with histozoo's readers."""
    path, _ = QFileDialog.getOpenFileName(None, "Open with histozoo")
    if path:
        open_path(napari.current_viewer(), Path(path))


def load_tissue_sample() -> list[LayerData]:
    return [build_slide_layer(histozoo.sample_slide())]


def load_neuron_sample() -> list[LayerData]:
    return [build_slide_layer(histozoo.sample_slide(cells=True))]


def _find_result_directories(path: Path) -> list[Path]:
    if path.name == "summary.json":
        summary_paths = [path]
    else:
        summary_paths = [*path.glob("summary.json")] or [*path.glob("*/summary.json")]
    return sorted(summary.parent for summary in summary_paths if summary.with_name("overview.png").exists())


def _read_result(path: str) -> list[LayerData]:
    result_directory, *other_directories = _find_result_directories(Path(path))
    if other_directories:
        raise histozoo.HistozooError(
            f"{path} holds the results of {len(other_directories) + 1} slides. Open one, such as {result_directory}."
        )
    viewer = napari.current_viewer()
    empty_result = read_empty_cell_result(result_directory) if viewer else None
    summary, predictions = empty_result or histozoo.read_result(result_directory)
    slide = Path(summary.slide)
    is_open = viewer and any(layer.metadata.get(PATH_KEY) == slide for layer in viewer.layers)
    layers = build_result_layers(summary, predictions)
    if viewer and not predictions.square:
        load_cells_in_background(result_directory, layers[-1][0])
    with suppress(histozoo.HistozooError):  # the slide may have been moved
        return layers if is_open else [build_slide_layer(slide), *layers]
    return layers


def _read_study(path: str) -> list[Any]:
    """Open the Study panel, which adds its own layers. `path` is the image directory or its study directory.

    A directory of counting frames opens the panel that counts them instead.
    """
    window = napari.current_viewer().window
    if histozoo.FrameCounter.has_frames(path):
        window.add_plugin_dock_widget("napari-histozoo", "Count frames")[1].open_frames(Path(path))
        return [NO_LAYER]
    image_directory = Path(path).parent if Path(path, "study.json").exists() else Path(path)
    window.add_plugin_dock_widget("napari-histozoo", "Study")[1].open_study(image_directory)
    return [NO_LAYER]


def _read_annotations(path: str) -> list[LayerData]:
    """Read an annotation file. A mask also opens its image, which determines its scale and position."""
    viewer = napari.current_viewer()
    image = histozoo.image_of_mask(path)
    image_key = image.resolve() if image else _find_source_image(Path(path), viewer)
    layers = _read_annotation_layers(Path(path), image_key)
    if not layers:
        raise histozoo.HistozooError(f"{path} contains no annotations.")
    is_open = viewer and image_key in map(get_image_key, filter(is_slide, viewer.layers))
    return [build_slide_layer(image), *layers] if image and not is_open else layers


def _read_annotation_layers(path: Path, image_key: object) -> list[LayerData]:
    annotations = histozoo.stream_annotations(path, image_key if isinstance(image_key, Path) else None)
    if path.suffix.lower() in MASK_SUFFIXES and path.resolve() != image_key:
        # `train --cells` gives the same class to the objects of a label image.
        annotations = (replace(annotation, label=annotation.label or "cell") for annotation in annotations)
    return build_annotation_layers(annotations)


def _find_source_image(annotation_path: Path, viewer: napari.Viewer | None) -> object:
    """Return the key of the image, open or in the same directory, whose name matches `annotation_path`.

    If there is none, return the key of the visible image, or None.
    """
    image_keys = [get_image_key(layer) for layer in (viewer.layers if viewer else []) if is_slide(layer)]
    open_images = [path for path in reversed(image_keys) if isinstance(path, Path)]
    if image := histozoo.find_annotated_image(annotation_path, open_images):
        return image.resolve()
    slide = find_visible_slide(viewer)
    return None if slide is None else get_image_key(slide)


def _read_slide(path: str) -> list[LayerData]:
    """Read each scene, and any overlay that Fiji saved in a TIFF."""
    layers = build_scene_layers(Path(path))
    if Path(path).suffix.lower() in TIFF_SUFFIXES:
        layers += _read_annotation_layers(Path(path), Path(path).resolve())
    return layers
