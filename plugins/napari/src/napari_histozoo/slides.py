"""Slides as layers, and conversion between napari's world coordinates and slide pixels."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import histozoo
import numpy as np
import shapely
import tifffile
from napari import Viewer
from napari.layers import Image

LayerData = tuple[Any, dict[str, Any], str]
PATH_KEY = "histozoo_slide"


def open_for_display(path: Path, channels: str | None = None, plane: str | None = None) -> histozoo.Slide:
    """Open a slide. The defaults are a stack's maximum projection, and the first three of many channels."""
    try:
        return histozoo.open_slide(path, channels=channels, plane=plane or "max")
    except histozoo.HistozooError:
        with suppress(histozoo.HistozooError):
            return histozoo.open_slide(path, plane="max", channels=(1, 2, 3))
        raise


def build_scene_layers(path: Path) -> list[LayerData]:
    """Return a layer for each scene, with the first on top and the others hidden."""
    layers = [build_slide_layer(scene) for scene in histozoo.scenes_in(path)]
    for _, options, _ in layers[1:]:
        options["visible"] = False
    return layers[::-1]


def build_slide_layer(path: Path) -> LayerData:
    levels = histozoo.pyramid(open_for_display(path))
    options = {
        "name": path.name,
        "rgb": True,
        "multiscale": len(levels) > 1,
        "contrast_limits": (0, 255),
        # napari centres a pixel on its index. This shift makes its world coordinates those of QuPath and histozoo.
        "translate": (0.5, 0.5),
        "metadata": {PATH_KEY: path.absolute()},
    }
    return levels if len(levels) > 1 else np.asarray(levels[0]), options, "image"


def is_slide(layer: object) -> bool:
    return isinstance(layer, Image) and layer.rgb and layer.ndim == 2


def find_visible_slide(viewer: Viewer | None) -> Image | None:
    """Return the slide that annotations belong to: the topmost visible one, or the topmost if all are hidden."""
    slides = list(filter(is_slide, viewer.layers)) if viewer else []
    return max(reversed(slides), key=lambda layer: layer.visible, default=None)


def get_image_key(slide: Image) -> object:
    """Return a key that stays the same when the slide's file is closed and reopened."""
    path = slide.metadata.get(PATH_KEY) or slide.source.path
    return Path(path).resolve() if path else slide.unique_id


def get_layer_source(viewer: Viewer, excluded_layer: object) -> Path | np.ndarray:
    """Return the file of the selected or else the topmost visible image layer, or its pixels if it has no file."""
    layers = [layer for layer in reversed(viewer.layers) if isinstance(layer, Image) and layer is not excluded_layer]
    if not layers:
        raise histozoo.HistozooError("There is no image layer. Open an image first, or choose a file or a directory.")
    layer = max(layers, key=lambda layer: (layer in viewer.layers.selection, layer.visible))
    path = get_image_key(layer)
    if isinstance(path, Path):
        return path
    if layer.multiscale or layer.ndim != 2:
        raise histozoo.HistozooError(f"{layer.name} is a stack or a pyramid with no file. Save it, and open the file.")
    return np.asarray(layer.data)[..., :3] if layer.rgb else np.asarray(layer.data)


def create_temporary_directory() -> Path:
    """Create a directory that is deleted when napari exits."""
    return Path(tempfile.mkdtemp(dir=_get_session_directory().name))


@cache
def _get_session_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="histozoo-", ignore_cleanup_errors=True)


@dataclass(frozen=True)
class SlideView:
    """An RGB layer as a slide, from any reader and with any transform. Points are rows of y and x."""

    layer: Image

    @property
    def size(self) -> tuple[int, int]:
        height, width = self.layer.level_shapes[0][:2].tolist()
        return height, width

    @property
    def to_world(self) -> np.ndarray:
        """The affine matrix from slide coordinates to world coordinates."""
        return get_affine_matrix(self.layer) @ np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])

    def ensure_file(self) -> Path:
        """Return the path of the layer's file. A layer without one is written to a temporary file."""
        layer = self.layer
        if PATH_KEY in layer.metadata:
            return layer.metadata[PATH_KEY]
        if layer.source.path:
            with histozoo.open_slide(layer.source.path) as slide:
                if slide.size == self.size:
                    return Path(layer.source.path)
        if layer.multiscale or layer.dtype != np.uint8:
            raise histozoo.HistozooError(
                f"{layer.name} is not an 8-bit RGB image. Open the slide's file with histozoo."
            )
        path = create_temporary_directory() / "image.tif"
        tifffile.imwrite(path, np.asarray(layer.data), photometric="rgb")
        return path

    def get_view_polygon(self, viewer: Viewer) -> shapely.Polygon:
        camera = viewer.scene.camera
        half_extent = np.array(viewer.canvas.size) / camera.zoom / 2
        corners = np.array(camera.center[-2:]) + half_extent * [[-1, -1], [-1, 1], [1, 1], [1, -1]]
        return shapely.Polygon(transform_to_slide(corners, np.linalg.inv(self.to_world)))


def transform_to_slide(points: np.ndarray, to_slide: np.ndarray) -> np.ndarray:
    """Apply the affine matrix `to_slide` to `points`, which are y and x, and return x and y."""
    return (points @ to_slide[:2, :2].T + to_slide[:2, 2])[:, ::-1]


def get_affine_matrix(layer: Any) -> np.ndarray:
    """Return the affine matrix from the data coordinates of `layer` to world coordinates."""
    origin, unit_y, unit_x = (np.array(layer.data_to_world(point)) for point in ((0, 0), (1, 0), (0, 1)))
    return np.r_[np.c_[unit_y - origin, unit_x - origin, origin], [[0, 0, 1]]]
