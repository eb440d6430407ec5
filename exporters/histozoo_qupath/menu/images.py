"""The mapping from an image in QuPath to the slide that histozoo reads: its scene, coordinates and pixel size."""

import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import histozoo
import numpy as np
import shapely
from histozoo import HistozooError
from numpy.typing import NDArray
from PIL import Image
from shapely.geometry.base import BaseGeometry

from histozoo_qupath.menu.protocol import ImageEntry

READ_OPTION_NAMES = ("channels", "bits", "modality")
SCENE_THUMBNAIL_SIZE = 256
# A scene matches if its correlation distance to QuPath's thumbnail is at most this fraction of every other scene's.
MAX_DISTANCE_RATIO = 0.8
MAX_PIXEL_ASPECT_ERROR = 0.01
EXPORT_REMEDY = "Save it with File > Export images > OME-TIFF, and add that file to the project."

type Matrix = NDArray[np.float64]


@dataclass(frozen=True)
class ImageMapping:
    slide_path: Path
    matrix: Matrix
    """The 3 x 3 affine transform from QuPath's coordinates to the slide's."""
    bounds: BaseGeometry
    """QuPath's image, in its own coordinates."""
    is_cropped: bool
    mpp: float | None

    def transform_to_slide(self, geometry: BaseGeometry) -> BaseGeometry:
        return shapely.transform(geometry, lambda points: _transform_points(points, self.matrix))

    def transform_to_qupath(self, geometries: Any) -> Any:
        inverse = np.linalg.inv(self.matrix).round()
        return shapely.transform(geometries, lambda points: _transform_points(points, inverse).round(2))


class SlideGeometry(NamedTuple):
    width: int
    height: int
    origin: tuple[int, int]


def map_image(entry: ImageEntry, options: dict[str, Any]) -> ImageMapping:
    """Find the slide that `entry` shows. `options` are the keywords of the command that will read it."""
    if entry.path is None:
        raise HistozooError(f"It is not one local file. {EXPORT_REMEDY}")
    reader, width, height, matrix = _unwrap_builder(entry.builder, entry.width, entry.height)
    read_options = tuple((name, options[name]) for name in READ_OPTION_NAMES if name in options)
    if entry.z_count > 1:
        read_options += (("plane", entry.z_count // 2 + 1),)
    geometries = _read_scene_geometries(entry.path, read_options)
    if "--no-crop" in (reader.get("args") or []) and "openslide" in reader["providerClassName"].lower():
        left, top = next(iter(geometries.values())).origin
        matrix = _make_translation(-left, -top) @ matrix
        scenes = [entry.path]
    else:
        scenes = [scene for scene, geometry in geometries.items() if geometry[:2] == (width, height)]
    if not scenes:
        raise HistozooError(
            f"QuPath reads {width} x {height} px from {entry.path}, and histozoo finds no scan of that size in it. "
            f"Label and overview images are not analysed. For a scan: {EXPORT_REMEDY}"
        )
    slide_path = scenes[0] if len(scenes) == 1 else _identify_scene(entry, scenes, matrix, read_options)
    is_cropped = entry.width * entry.height < width * height
    bounds = shapely.box(0, 0, entry.width, entry.height)
    return ImageMapping(slide_path, matrix, bounds, is_cropped, options.get("mpp") or _get_mpp(entry))


def _unwrap_builder(builder: dict[str, Any], width: int, height: int) -> tuple[dict[str, Any], int, int, Matrix]:
    """Return the innermost builder, its image's width and height, and the transform to its coordinates.

    `width` and `height` are those of the image that `builder` builds.
    """
    matrix: Matrix = np.eye(3)
    match builder["builderType"]:
        case "uri":
            return builder, width, height, matrix
        case "pyramidize":
            pass
        case "rotated":
            for _ in range(["ROTATE_NONE", "ROTATE_90", "ROTATE_180", "ROTATE_270"].index(builder["rotation"])):
                # This undoes one clockwise quarter turn.
                matrix = np.array([[0, 1, 0], [-1, 0, width], [0, 0, 1]]) @ matrix
                width, height = height, width
        case "cropped" if "metadata" in builder["builder"]:
            matrix = _make_translation(builder["region"]["x"], builder["region"]["y"])
            width = builder["builder"]["metadata"]["width"]
            height = builder["builder"]["metadata"]["height"]
        case builder_type:
            raise HistozooError(f"QuPath applies the unsupported transform '{builder_type}' to it. {EXPORT_REMEDY}")
    reader, width, height, inner_matrix = _unwrap_builder(builder["builder"], width, height)
    return reader, width, height, inner_matrix @ matrix


def _make_translation(x: float, y: float) -> Matrix:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], np.float64)


def _transform_points(points: Matrix, matrix: Matrix) -> Matrix:
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def _get_mpp(entry: ImageEntry) -> float | None:
    if entry.pixel_size is None:
        return None
    if not math.isclose(*entry.pixel_size, rel_tol=MAX_PIXEL_ASPECT_ERROR):
        raise HistozooError("Its pixels are not square. Correct their width and height in the Image tab.")
    return sum(entry.pixel_size) / 2


@lru_cache(maxsize=1)
def _read_scene_geometries(path: Path, read_options: tuple[tuple[str, Any], ...]) -> dict[Path, SlideGeometry]:
    """Return the geometry of each scene in `path` that opens. If none does, raise the error of the first."""
    geometries = {}
    errors = []
    for scene in histozoo.scenes_in(path):
        try:
            with histozoo.open_slide(scene, **dict(read_options)) as slide:
                geometries[scene] = SlideGeometry(slide.size[1], slide.size[0], slide.origin)
        except HistozooError as error:
            errors.append(error)
    if not geometries:
        raise errors[0]
    return geometries


def _identify_scene(
    entry: ImageEntry, scenes: list[Path], matrix: Matrix, read_options: tuple[tuple[str, Any], ...]
) -> Path:
    """Return the scene whose pixels QuPath shows.

    The series index cannot identify it: Bio-Formats also counts labels, overviews and the fields of a mosaic.
    """
    if entry.thumbnail_path:
        rows, columns = np.indices(entry.thumbnail_size).reshape(2, -1) + 0.5
        bands = np.fromfile(entry.thumbnail_path, ">f4").reshape(-1, len(rows))
        scale = np.divide((entry.width, entry.height), entry.thumbnail_size[::-1])
        points = _transform_points(np.c_[columns, rows] * scale, matrix)
        distances = [_compute_distance(bands, points, *_read_thumbnail(scene, read_options)) for scene in scenes]
        smallest, second_smallest = sorted(distances)[:2]
        if smallest < MAX_DISTANCE_RATIO * second_smallest:
            return scenes[distances.index(smallest)]
    raise HistozooError(f"It cannot be distinguished from the other scenes of {entry.path}. {EXPORT_REMEDY}")


@lru_cache(maxsize=256)
def _read_thumbnail(scene: Path, read_options: tuple[tuple[str, Any], ...]) -> tuple[NDArray[np.uint8], Matrix]:
    """Return a grey thumbnail, and its pixels per full-resolution pixel in x and y."""
    with histozoo.open_slide(scene, **dict(read_options)) as slide:
        level = slide.coarsest_level(max(slide.size) / SCENE_THUMBNAIL_SIZE)
        image = Image.fromarray(level.read(0, 0, *level.size)).convert("L")
        image.thumbnail((SCENE_THUMBNAIL_SIZE, SCENE_THUMBNAIL_SIZE))
        return np.asarray(image), np.divide(image.size, slide.size[::-1])


def _compute_distance(bands: np.ndarray, points: Matrix, thumbnail: NDArray[np.uint8], scale: Matrix) -> float:
    """Return 1 - |r| for the band that correlates best with `thumbnail`. Fluorescence is rendered inverted."""
    columns, rows = (points * scale).astype(np.intp).T
    samples = thumbnail[rows.clip(0, thumbnail.shape[0] - 1), columns.clip(0, thumbnail.shape[1] - 1)]
    with np.errstate(invalid="ignore", divide="ignore"):  # a constant band has no correlation
        correlations = np.corrcoef(samples, bands)[0, 1:]
    return 1 - float(np.abs(np.nan_to_num(correlations)).max())
