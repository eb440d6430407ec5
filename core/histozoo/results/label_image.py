"""The classes of a slide's pixels, as a multiscale OME-Zarr label image."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Self

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from histozoo.results.ngff import NgffLevel, write_ngff_metadata
from histozoo.slides.pyramid import LazyPixels
from histozoo.utils.colours import Colour
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import Size
from histozoo.utils.parallel import ordered_map

LABEL_IMAGE_NAME = "labels.ome.zarr"
LEVEL_FACTOR = 4
MAX_COARSEST_LEVEL_SIZE = 1024

type Labels = NDArray[np.unsignedinteger]


@dataclass(frozen=True)
class LabelImage:
    """A pixel's label is its class index plus 1, or 0 if it was not classified. Pixels are read on demand."""

    path: Path
    shape: Size
    """The height and width of level 0. Each further level has every fourth row and column of the previous one."""
    downsample: tuple[float, float]
    """Full-resolution pixels per pixel of level 0, as (y, x)."""
    chunk_size: int
    dtype: np.dtype

    @classmethod
    def open(cls, path: Path, mpp: float | None) -> Self:
        """Open the label image at `path`, of a slide with the pixel size `mpp`."""
        try:
            array = json.loads((path / "0/.zarray").read_bytes())
            dataset = json.loads((path / ".zattrs").read_bytes())["multiscales"][0]["datasets"][0]
            downsample = [scale / (mpp or 1) for scale in dataset["coordinateTransformations"][0]["scale"][-2:]]
            shape = tuple(array["shape"][-2:])
            return cls(path, shape, (downsample[0], downsample[1]), array["chunks"][-1], np.dtype(array["dtype"]))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise _build_read_error(path, error) from None

    @property
    def level_shapes(self) -> list[Size]:
        shapes = [self.shape]
        while max(shapes[-1]) > MAX_COARSEST_LEVEL_SIZE:
            shapes.append((math.ceil(shapes[-1][0] / LEVEL_FACTOR), math.ceil(shapes[-1][1] / LEVEL_FACTOR)))
        return shapes

    def get_level_downsample(self, level: int) -> tuple[float, float]:
        return self.downsample[0] * LEVEL_FACTOR**level, self.downsample[1] * LEVEL_FACTOR**level

    @property
    def levels(self) -> list[LazyPixels]:
        """A lazy `[H, W]` array for each level. `np.asarray` reads all of one."""
        shapes = enumerate(self.level_shapes)
        return [LazyPixels(shape, partial(self._read_region, level), (), self.dtype) for level, shape in shapes]

    def sample_grid(self, y: np.ndarray, x: np.ndarray) -> Labels:
        """Return the `[len(y), len(x)]` labels at the ascending, evenly spaced full-resolution `y` and `x`."""
        spacing = x[1] - x[0] if len(x) > 1 else 0
        level = sum(self.get_level_downsample(level)[1] <= spacing for level in range(1, len(self.level_shapes)))
        downsample = self.get_level_downsample(level)
        chunk_rows, row_offsets = np.divmod((y // downsample[0]).astype(np.intp), self.chunk_size)
        chunk_columns, column_offsets = np.divmod((x // downsample[1]).astype(np.intp), self.chunk_size)
        labels = np.zeros((len(y), len(x)), self.dtype)
        for row, column in product(np.unique(chunk_rows).tolist(), np.unique(chunk_columns).tolist()):
            chunk = self._read_chunk(level, row, column)
            if chunk is not None:
                rows = slice(*chunk_rows.searchsorted([row, row + 1]))
                columns = slice(*chunk_columns.searchsorted([column, column + 1]))
                labels[rows, columns] = chunk.take(row_offsets[rows], axis=0).take(column_offsets[columns], axis=1)
        return labels

    def _read_chunk(self, level: int, row: int, column: int) -> Labels | None:
        """Return None for a chunk without classified pixels."""
        path = self._get_chunk_path(level, row, column)
        try:
            return decode_labels(path.read_bytes(), self.chunk_size, self.dtype) if path.exists() else None
        except (RuntimeError, ValueError) as error:
            raise _build_read_error(self.path, error) from None

    def _read_region(self, level: int, top: int, left: int, height: int, width: int) -> Labels:
        size = self.chunk_size
        bottom = top + height
        right = left + width
        labels = np.zeros((height, width), self.dtype)
        for y in range(top - top % size, bottom, size):
            for x in range(left - left % size, right, size):
                chunk = self._read_chunk(level, y // size, x // size)
                if chunk is not None:
                    part = chunk[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
                    labels[max(y - top, 0) :, max(x - left, 0) :][: part.shape[0], : part.shape[1]] = part
        return labels

    def write_metadata(self, classes: Mapping[str, Colour], mpp: float | None) -> None:
        levels = [
            NgffLevel((1, *shape), self.get_level_downsample(level)) for level, shape in enumerate(self.level_shapes)
        ]
        description = {
            "version": "0.4",
            "colors": [{"label-value": label, "rgba": [*rgb, 255]} for label, rgb in enumerate(classes.values(), 1)],
            "properties": [{"label-value": label, "class": name} for label, name in enumerate(classes, 1)],
        }
        chunk_shape = 1, self.chunk_size, self.chunk_size
        write_ngff_metadata(self.path, levels, chunk_shape, self.dtype, mpp, {"image-label": description})

    def write_chunk(self, level: int, row: int, column: int, content: bytes) -> None:
        """Store `content`, which is from `encode_labels`."""
        path = self._get_chunk_path(level, row, column)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def write_pyramid(self) -> None:
        """Write each level after the first from the previous one, in threads that take a chunk at a time."""
        size = self.chunk_size
        for level, (height, width) in enumerate(self.level_shapes[1:], 1):
            indices = np.ndindex(math.ceil(height / size), math.ceil(width / size))
            list(ordered_map(partial(self._write_reduced_chunk, level), indices))

    def _write_reduced_chunk(self, level: int, grid_index: tuple[int, ...]) -> None:
        span = self.chunk_size * LEVEL_FACTOR
        rows, columns = (slice(index * span, (index + 1) * span, LEVEL_FACTOR) for index in grid_index)
        labels = self.levels[level - 1][rows, columns]
        if labels.any():
            self.write_chunk(level, grid_index[0], grid_index[1], encode_labels(labels, self.chunk_size))

    def _get_chunk_path(self, level: int, row: int, column: int) -> Path:
        return self.path / f"{level}/0/0/0/{row}/{column}"


def get_label_dtype(class_count: int) -> np.dtype:
    return np.min_scalar_type(class_count)


def encode_labels(labels: Labels, chunk_size: int) -> bytes:
    """Pad `labels` to a full chunk, and compress it."""
    chunk = np.zeros((chunk_size, chunk_size), labels.dtype)
    chunk[: labels.shape[0], : labels.shape[1]] = labels
    return bytes(imagecodecs.deflate_encode(chunk.tobytes(), level=1))


def decode_labels(content: bytes, chunk_size: int, dtype: np.dtype) -> Labels:
    decoded = imagecodecs.deflate_decode(content, out=chunk_size**2 * dtype.itemsize)
    return np.frombuffer(decoded, dtype).reshape(chunk_size, chunk_size)


def _build_read_error(path: Path, error: Exception) -> HistozooError:
    return HistozooError(f"{path} is missing or has been changed ({error}). Run the command again with --overwrite.")
