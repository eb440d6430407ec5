"""Label images, in which each object has a number, and class masks, in which each class has a number or a colour."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
import tifffile
from PIL import Image
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.annotation_file import AnnotationFile, FormatMismatchError
from histozoo.annotations.shapes import Drawn
from histozoo.annotations.tracing import trace_labels
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import Size

MAX_PIXEL_COUNT = 2**27
MAX_EDGE_COUNT = 5_000_000
ASPECT_TOLERANCE = 0.02
MAX_EDGE_FRACTION = 0.5  # if a larger fraction of pixels differs from the next pixel, the image is not a mask
MAX_CLASS_COUNT = 12  # with more values, of which each is one object, the values are object IDs
MIN_SINGLE_PART_FRACTION = 0.8  # a few objects of a label image are in several parts


def read_mask(file: AnnotationFile) -> list[Drawn]:
    parts = trace_mask_parts(file)
    return parts if has_class_values([parts]) else remove_classes(parts)


def trace_mask_parts(file: AnnotationFile) -> list[Drawn]:
    """Trace each connected part that is not 0, with its value as the class. A mask may be smaller than its image."""
    from skimage.measure import label

    values, is_coloured = read_mask_values(file.path)
    x_edge_count, y_edge_count = (np.count_nonzero(np.diff(values, axis=axis)) for axis in (1, 0))
    if min(x_edge_count, y_edge_count) > MAX_EDGE_FRACTION * values.size:
        raise FormatMismatchError
    _check_edge_count(file.path, int(x_edge_count + y_edge_count))
    metadata = file.image_metadata
    scale = compute_mask_scale(file.path, values.shape, metadata.path, metadata.size) if metadata else (1, 1)
    parts, part_count = label(values, return_num=True)
    if not part_count:
        return []
    part_values = np.zeros(part_count + 1, values.dtype)
    part_values[parts] = values
    y_edges, x_edges = (np.arange(length + 1) * factor for length, factor in zip(values.shape, scale, strict=True))
    annotations = []
    for part, shape in trace_labels(parts.astype(np.int32) - 1, y_edges, x_edges).items():
        value = int(part_values[part + 1])
        colour = (value >> 16, value >> 8 & 255, value & 255) if is_coloured else None
        single_polygon = shapely.get_geometry(shape, 0) if shapely.get_num_geometries(shape) == 1 else None
        class_name = f"#{value:06x}" if colour else f"Class {value}"
        annotations.append(Drawn(single_polygon or shape, class_name, colour=colour))
    return annotations


def trace_binary_mask(path: Path, mask: np.ndarray, left: int, top: int) -> BaseGeometry:
    """Return the area of the true pixels of a `mask` that is embedded in `path`, with its corner at `left`, `top`."""
    _check_edge_count(path, sum(int(np.count_nonzero(np.diff(mask, axis=axis))) for axis in (0, 1)))
    y_edges = top + np.arange(mask.shape[0] + 1)
    x_edges = left + np.arange(mask.shape[1] + 1)
    regions = trace_labels(mask.astype(np.int32) - 1, y_edges, x_edges)
    parts = shapely.get_parts(list(regions.values()))
    if len(parts) > 1:
        return regions[0]
    return parts[0] if len(parts) else shapely.Polygon()


def check_pixel_count(path: Path, pixel_count: int) -> None:
    if pixel_count > MAX_PIXEL_COUNT:
        raise HistozooError(f"A mask in {path} is over the limit of {MAX_PIXEL_COUNT:,} px. Export polygons instead.")


def _check_edge_count(path: Path, edge_count: int) -> None:
    if edge_count > MAX_EDGE_COUNT:
        raise HistozooError(f"The contours in {path} are over the limit of {MAX_EDGE_COUNT:,} px. Give a smaller mask.")


def has_class_values(masks: Sequence[Sequence[Drawn]], is_cell_mask: bool = False) -> bool:
    """Return whether the values of `masks` are classes, not object IDs. A class may be one region, rarely one cell."""
    counts = [count for parts in masks for count in Counter(part.label for part in parts).values()]
    values = {part.label for parts in masks for part in parts}
    has_unique_values = counts.count(1) >= MIN_SINGLE_PART_FRACTION * len(counts)
    is_label_image = has_unique_values and (is_cell_mask or len(values) > MAX_CLASS_COUNT)
    return len(values) > 1 and not is_label_image


def remove_classes(parts: Sequence[Drawn]) -> list[Drawn]:
    return [replace(part, label=None, colour=None) for part in parts]


def compute_mask_scale(mask: Path, shape: Sequence[int], slide: Path, size: Size) -> tuple[float, float]:
    """Return the slide pixels per mask pixel along y and x, for a mask of `shape` and a slide of `size`."""
    if not has_same_aspect(shape, size):
        raise HistozooError(
            f"The mask {mask} is {shape[1]} x {shape[0]} px, which is not the shape of {slide} "
            f"({size[1]} x {size[0]} px). A mask covers the whole slide, at any scale."
        )
    return size[0] / shape[0], size[1] / shape[1]


def has_same_aspect(shape: Sequence[float], size: Size) -> bool:
    """Return whether `shape` may be the rounded height and width of an image of `size` after resizing."""
    return abs(size[0] * shape[1] / (size[1] * shape[0]) - 1) <= ASPECT_TOLERANCE + 1 / min(shape)


def check_label_image_shape(path: Path, shape: Sequence[int], size: Size) -> None:
    """Raise unless `shape` is one plane of `size`."""
    actual_shape = tuple(length for length in shape if length > 1)
    if actual_shape != tuple(length for length in size if length > 1):
        raise HistozooError(
            f"{path} is not a label image of its slide: it has the shape {actual_shape}, and needs {size}, with 0 "
            "for the background and a whole number for each cell."
        )


def read_mask_pixels(path: Path, max_pixel_count: int, size: Size | None = None) -> np.ndarray:
    """Decode a mask or a label image, unless its header shows that it is too large, or is not one plane of `size`."""

    def check_shape(shape: Sequence[int], channel_count: int) -> None:
        if size:
            check_label_image_shape(path, shape, size)
        if math.prod(shape) > max_pixel_count * min(channel_count, 4):
            raise HistozooError(
                f"{path} is over the limit of {max_pixel_count:,} px for a mask. Give a lower scale, or outlines."
            )

    if path.suffix.lower() in (".tif", ".tiff"):
        with tifffile.TiffFile(path) as tiff:
            series = tiff.series[0]
            check_shape(series.shape, series.sizes.get("sample", 1))
            values = series.asarray()
            return np.squeeze(np.moveaxis(values, series.axes.index("S"), -1) if "S" in series.axes else values)
    try:
        with Image.open(path) as image:
            band_count = len(image.getbands())
            check_shape((image.height, image.width, band_count), band_count)
            return np.asarray(image.convert("RGBA") if image.mode == "LA" else image)
    except Image.DecompressionBombError:
        pixel_limit = min(max_pixel_count, 2 * (Image.MAX_IMAGE_PIXELS or 0))
        raise HistozooError(
            f"{path} is over the limit of {pixel_limit:,} px for a mask of its format. "
            "Give a TIFF, or a mask at a lower scale."
        ) from None


def read_mask_values(path: Path) -> tuple[np.ndarray, bool]:
    """Return an integer for each pixel, `[H, W]`, and whether the integers are packed RGB colours."""
    values = read_mask_pixels(path, MAX_PIXEL_COUNT)
    if values.ndim == 3 and values.shape[2] in (3, 4) and values.dtype == np.uint8:
        colours = values[..., :3] * (values[..., 3:] > 0).all(axis=2, keepdims=True)
        if (colours == colours[..., :1]).all():
            return colours[..., 0], False
        return np.einsum("yxc,c->yx", colours, np.array([2**16, 2**8, 1], np.int32)), True  # avoids an int32 copy
    if values.ndim != 2 or not (values.dtype.kind in "bu" or (values.min() >= 0 and not (values % 1).any())):
        raise HistozooError(
            f"{path} is not a mask: it has the shape {values.shape} and {values.dtype} values. It needs one plane, "
            "with 0 for the background and a whole number for each object or class."
        )
    return values.astype(np.int64) if values.dtype.kind == "f" else values * np.uint8(1), False
