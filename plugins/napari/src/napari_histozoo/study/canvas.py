"""The study's image, overlay and drawing layers, which are reused for every image, and their mouse events."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from napari import Viewer
from napari.layers import Image, Labels, Shapes
from qtpy.QtCore import QObject, QTimer, Signal
from shapely.geometry.base import BaseGeometry

from napari_histozoo.annotation_layers import iter_layer_annotations
from napari_histozoo.overlays import Overlay
from napari_histozoo.slides import PATH_KEY, SlideView, find_visible_slide, get_affine_matrix, transform_to_slide

CLICK_TOLERANCE_PX = 5
VIEW_IDLE_MS = 400


class Canvas(QObject):
    clicked = Signal(tuple, bool, bool)
    """Emitted with the x and y on the image, whether the right button was used, and whether Shift was held."""
    shape_drawn = Signal(object)
    view_idle = Signal()
    """Emitted when the view has stopped moving."""

    def __init__(self, viewer: Viewer, parent: QObject) -> None:
        super().__init__(parent)
        self.viewer = viewer
        self.size = (1, 1)
        self._drawing_mode = ""
        self.image_layer: Any = None
        self.overlay_layer: Any = None
        self.drawing_layer: Any = None
        self._palette: object = None
        self._fitted_view = [0.0, 0.0, 0.0]
        self._idle_timer = QTimer(self)
        self._idle_timer.setSingleShot(True)
        self._idle_timer.timeout.connect(self.view_idle)
        viewer.scene.camera.events.center.connect(self._on_camera_moved)
        viewer.scene.camera.events.zoom.connect(self._on_camera_moved)
        on_press = self._on_mouse_press
        viewer.mouse_drag_callbacks.append(on_press)
        self.destroyed.connect(lambda: viewer.mouse_drag_callbacks.remove(on_press))

    def show_image(self, path: Path, levels: list[Any]) -> None:
        """Display `levels` in the image layer. Replacing a layer's data is ten times as fast as creating a layer."""
        self.size = levels[0].shape[:2]
        metadata = {PATH_KEY: path}
        if self.image_layer in self.viewer.layers:
            self.image_layer.data = levels
            self.image_layer.name = path.name
            self.image_layer.metadata = metadata
        else:
            options = {"rgb": True, "multiscale": True, "contrast_limits": (0, 255), "translate": (0.5, 0.5)}
            self.image_layer = self.viewer.add_layer(Image(levels, name=path.name, metadata=metadata, **options))
            self._raise_layers()

    def show_overlay(self, overlay: Overlay) -> None:
        options = overlay.build_layer_options()
        palette = options["colormap"], options["features"]
        if self.overlay_layer not in self.viewer.layers:
            self.overlay_layer = self.viewer.add_layer(
                Labels(overlay.build_levels(), name="Cells and annotations", **options)
            )
            self._raise_layers()
            self.set_drawing_mode(self._drawing_mode)
        elif self.overlay_layer.data[0].overlay.size != overlay.size:
            self.overlay_layer.data = overlay.build_levels()
        else:
            for level in self.overlay_layer.data:
                level.overlay = overlay
            self.overlay_layer.refresh(thumbnail=False)
        if palette != self._palette:
            self.overlay_layer.colormap = options["colormap"]
            self.overlay_layer.features = options["features"]
        self._palette = palette

    def hide_other_layers(self) -> None:
        for layer in self.viewer.layers:
            layer.visible = layer in (self.image_layer, self.overlay_layer, self.drawing_layer)

    def remove_layers(self) -> None:
        for layer in (self.image_layer, self.overlay_layer):
            if layer in self.viewer.layers:
                self.viewer.layers.remove(layer)

    def set_drawing_mode(self, mode: str) -> None:
        """Activate the Shapes layer mode `mode`. With an empty `mode`, the mouse pans and clicks."""
        self._drawing_mode = mode
        if mode and self.drawing_layer not in self.viewer.layers:
            style = {"face_color": "transparent", "edge_color": "lime", "edge_width": 2}
            self.drawing_layer = self.viewer.add_layer(Shapes(name="Drawing", ndim=2, **style))
            self.drawing_layer.events.data.connect(self._on_drawing_changed)
        if self.drawing_layer in self.viewer.layers:
            self.drawing_layer.mode = mode or "pan_zoom"
        layer = self.drawing_layer if mode else self.overlay_layer
        if layer in self.viewer.layers:
            layer.help = ""  # napari's help text names keys that have other functions here
            self.viewer.layers.selection.active = layer
            self.viewer.help = ""

    @property
    def view_centre(self) -> tuple[float, float]:
        return self._to_image_coordinates(self.viewer.scene.camera.center)

    def set_view(self, centre: tuple[float, float], zoom: float) -> None:
        self.viewer.scene.camera.center = tuple((SlideView(self.image_layer).to_world @ [*centre[::-1], 1])[:2])
        self.viewer.scene.camera.zoom = zoom

    def fit_view(self) -> None:
        height, width = self.size
        self.set_view((width / 2, height / 2), 0.97 * min(np.divide(self.viewer.canvas.size, self.size)))
        self._fitted_view = self._get_view()

    @property
    def is_view_fitted(self) -> bool:
        """Whether the user has neither panned nor zoomed since `fit_view`."""
        return np.allclose(self._get_view(), self._fitted_view)

    def _get_view(self) -> list[float]:
        return [*self.viewer.scene.camera.center[-2:], self.viewer.scene.camera.zoom]

    def _raise_layers(self) -> None:
        layers = self.viewer.layers
        for layer in (self.overlay_layer, self.drawing_layer):
            if layer in layers:
                layers.move(layers.index(layer), len(layers))

    def _on_camera_moved(self) -> None:
        self._idle_timer.start(VIEW_IDLE_MS)

    def _to_image_coordinates(self, position: Any) -> tuple[float, float]:
        from_world = np.linalg.inv(SlideView(self.image_layer).to_world)
        x, y = transform_to_slide(np.array([position[-2:]]), from_world)[0].tolist()
        return x, y

    def _on_mouse_press(self, _: Viewer, event: Any) -> Iterator[None]:
        """Emit `clicked`, unless the mouse is dragged, another layer's tool is active, or another image is visible."""
        active_layer = self.viewer.layers.selection.active
        layers = self.viewer.layers
        is_image_visible = self.image_layer in layers and find_visible_slide(self.viewer) == self.image_layer
        is_annotation_click = is_image_visible and self.viewer.dims.ndisplay == 2
        is_annotation_click &= active_layer is None or active_layer.mode == "pan_zoom"
        press_position = np.array(event.pos)
        position = event.position
        button = event.button
        is_shift_pressed = "Shift" in event.modifiers
        yield
        while event.type == "mouse_move":
            is_annotation_click &= np.abs(event.pos - press_position).max() < CLICK_TOLERANCE_PX
            yield
        if is_annotation_click and button in (1, 2):
            x, y = self._to_image_coordinates(position)
            if 0 <= x < self.size[1] and 0 <= y < self.size[0]:
                self.clicked.emit((x, y), button == 2, is_shift_pressed)

    def _on_drawing_changed(self, event: Any) -> None:
        if event.action == "added":
            QTimer.singleShot(0, self._emit_shapes)

    def _emit_shapes(self) -> None:
        to_image = np.linalg.inv(SlideView(self.image_layer).to_world) @ get_affine_matrix(self.drawing_layer)
        annotations = iter_layer_annotations(self.drawing_layer.as_layer_data_tuple(), to_image)
        shapes: list[BaseGeometry] = [annotation.geometry for annotation in annotations]
        self.drawing_layer.selected_data = set()
        self.drawing_layer.data = []
        bounds = 0, 0, *self.size[::-1]
        for shape in shapes:
            if self._drawing_mode == "add_path":
                # Unlike `intersection`, this does not split a line where it crosses itself.
                clipped_shape = shapely.clip_by_rect(shape, *bounds)
                extent = clipped_shape.length
            else:
                clipped_shape = shape.intersection(shapely.box(*bounds))
                extent = clipped_shape.area
            if extent:
                self.shape_drawn.emit(clipped_shape)
