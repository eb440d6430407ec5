"""Converting the arguments of the Python functions, which may be arrays and DataFrames in place of paths.

Each function returns paths as they are. Any other value becomes a `MemoryPath`, whose `value` is what reading the
corresponding file gives.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from histozoo.slides.formats.pixels import convert_array_to_rgb
from histozoo.tables.sample_sheet import SampleSheet
from histozoo.tables.table import FrameContent
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import StrPath
from histozoo.utils.memory_paths import MemoryPath, to_path
from histozoo.utils.raw_tables import build_raw_table

if TYPE_CHECKING:
    from histozoo.annotations.shapes import Drawn

type ImageInput = StrPath | ArrayLike | Iterable[StrPath | ArrayLike]
type DataInput = StrPath | ArrayLike
"""A DataFrame is an `ArrayLike`."""
type TableInputs = DataInput | Iterable[DataInput]

MASK_KEYWORDS = ("auto", "none")


def to_image_paths(images: Any) -> list[Path]:
    """Return a path for each image. One array is named `image`, and several `image-1`, `image-2` and so on."""
    if _is_path(images):
        return [to_path(images)]
    if _is_array(images) and np.ndim(images) in (2, 3):
        return list(_wrap_images({"image": images}).values())
    images_by_name = _name_by_number("image", images)
    paths = _wrap_images({name: image for name, image in images_by_name.items() if not _is_path(image)})
    return [paths.get(name) or to_path(image) for name, image in images_by_name.items()]


def to_table_path(table: Any, name: str) -> Path:
    """Convert a DataFrame, whose values may be image arrays. An index with a name, such as `slide`, is a column."""
    if _is_path(table):
        return to_path(table)
    if not hasattr(table, "columns"):
        raise HistozooError(f"Give {name} as a file or a DataFrame, whose columns have names.")
    is_index_a_column = all(table.index.names) and table.index.name not in table.columns
    frame = table.reset_index(drop=not is_index_a_column)
    arrays = {
        f"{column_name}-{number}": value
        for column_name, column in frame.select_dtypes("object", "str").items()
        for number, value in enumerate(column, start=1)
        if np.ndim(value) > 1
    }
    images = _wrap_images(arrays)
    columns = [_format_column(column, images) for _, column in frame.items()]
    raw_table = build_raw_table([list(frame.columns), *zip(*columns, strict=True)])
    return MemoryPath(f"{name}.csv", FrameContent(raw_table, {str(image): image for image in images.values()}))


def to_table_paths(tables: Any) -> list[Path]:
    if _is_path(tables) or hasattr(tables, "columns"):
        tables = [tables]
    return [to_table_path(table, name) for name, table in _name_by_number("table", tables).items()]


def to_sample_sheet(samples: Any) -> SampleSheet | None:
    if isinstance(samples, SampleSheet):
        return samples
    return None if _is_empty(samples) else SampleSheet(to_table_path(samples, "samples"))


def to_data_path(data: Any) -> Path:
    """Convert a label table, or image arrays, whose `value` is the list of their paths."""
    if _is_path(data) or hasattr(data, "columns"):
        return to_table_path(data, "data")
    images = to_image_paths(data)
    if not all(isinstance(image, MemoryPath) for image in images):
        raise HistozooError("Give image files as their directory, or in a table.")
    return MemoryPath("data", images)


def to_mask(mask: Any) -> Path | str:
    """Convert an array in which tissue is not 0, or a list with one for each image array."""
    if _is_path(mask):
        return mask if mask in ("", *MASK_KEYWORDS) else to_path(mask)
    if isinstance(mask, list | tuple):
        masks = {name: _wrap_mask(f"mask/{name}", array) for name, array in _name_by_number("image", mask).items()}
        return MemoryPath("mask", masks)
    return _wrap_mask("mask", mask)


def to_regions_path(regions: Any) -> Path | None:
    from histozoo.annotations.shapes import Drawn

    if _is_empty(regions):
        return None
    if _is_path(regions):
        return to_path(regions)
    annotations = list(regions)
    if not all(isinstance(annotation, Drawn) for annotation in annotations):
        raise HistozooError("Give roi as a file or a list of histozoo.Drawn. An array goes with mask.")
    return _wrap_annotations("roi", annotations)


def to_detections_path(detections: Any) -> Path | None:
    """Convert the cells of one image, a list of these for each image array, or a DataFrame with a column of slides."""
    if _is_empty(detections):
        return None
    if _is_path(detections):
        return to_path(detections)
    cells_by_image = None
    if hasattr(detections, "columns"):
        detections = _normalize_column_names(detections)
        if image_column := next((name for name in ("slide", "image") if name in detections), None):
            cells_by_image = {Path(str(name)).name: rows for name, rows in detections.groupby(image_column)}
    elif isinstance(detections, list | tuple) and np.ndim(detections[0]) == 2:
        cells_by_image = _name_by_number("image", detections)
    if cells_by_image is None:
        return _wrap_cells("detections", detections)
    paths = {name: _wrap_cells(f"detections/{name}", cells) for name, cells in cells_by_image.items()}
    return MemoryPath("detections", paths)


def _wrap_images(arrays: Mapping[str, Any]) -> dict[str, Path]:
    """Put the images in one directory, named by their hash, so that those of two calls are not taken for the same."""
    pixels = {name: convert_array_to_rgb(array) for name, array in arrays.items()}
    digests = {name: _hash_array(image) for name, image in pixels.items()}
    directory = hashlib.sha256("".join(digests.values()).encode()).hexdigest()[:12]
    return {name: MemoryPath(f"{name}.tif", pixels[name], digests[name], directory) for name in arrays}


def _wrap_mask(name: str, array: Any) -> MemoryPath:
    is_tissue = np.asarray(array) != 0
    if is_tissue.ndim not in (2, 3) or not is_tissue.size:
        raise HistozooError(f"An array of the shape {is_tissue.shape} is not a mask. Give [height, width] values.")
    return MemoryPath(name, is_tissue, _hash_array(is_tissue))


def _wrap_cells(name: str, cells: Any) -> MemoryPath:
    """Wrap a label image, x and y of each cell, or a DataFrame with a `geometry` column."""
    import shapely

    from histozoo.annotations.shapes import Drawn

    if hasattr(cells, "columns"):
        cells = _normalize_column_names(cells)
        if "geometry" in cells:
            return _wrap_annotations(name, [Drawn(shape, None, is_detection=True) for shape in cells["geometry"]])
        if not {"x", "y"} <= set(cells):
            raise HistozooError("detections needs the columns x and y, in full-resolution pixels, or geometry.")
        cells = cells[["x", "y"]]
    values = np.asarray(cells)
    if values.ndim != 2 or values.dtype.kind not in "buif" or not np.isfinite(values).all():
        raise HistozooError("detections must be a label image, or x and y of each cell, with no value missing.")
    if values.shape[1] == 2:
        return _wrap_annotations(name, [Drawn(shapely.Point(point), None, is_detection=True) for point in values])
    return MemoryPath(name, values, _hash_array(values))


def _wrap_annotations(name: str, annotations: Iterable[Drawn]) -> MemoryPath:
    from histozoo.annotations.writing import normalize_geometries

    parts = list(normalize_geometries(annotations))
    digest = hashlib.sha256()
    for part in parts:
        digest.update(repr((part.geometry.wkb_hex, part.label, part.name, part.is_detection)).encode())
    return MemoryPath(name, parts, digest.hexdigest())


def _format_column(column: Any, images: Mapping[str, Path]) -> Sequence[str]:
    """Format the values as a CSV file holds them, with the path of each image array."""
    if column.dtype == object:
        paths = (images.get(f"{column.name}-{number}") for number in range(1, len(column) + 1))
        texts = [str(path or value) for path, value in zip(paths, column, strict=True)]
    else:
        texts = column.astype(str)
    return ["" if is_missing else text for text, is_missing in zip(texts, column.isna(), strict=True)]


def _normalize_column_names(frame: Any) -> Any:
    return frame.rename(columns=lambda name: str(name).strip().lower())


def _name_by_number(prefix: str, values: Iterable[Any]) -> dict[str, Any]:
    return {f"{prefix}-{number}": value for number, value in enumerate(values, start=1)}


def _hash_array(array: np.ndarray) -> str:
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__array_interface__")


def _is_empty(value: object) -> bool:
    return isinstance(value, str | list | tuple) and not value
