"""OME-Zarr 0.4 and 0.5, either a single image or the series that bioformats2raw writes."""

import math
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from histozoo.slides.formats.validation import (
    SeriesInfo,
    are_rgb_names,
    check_dtype,
    check_is_not_probability_map,
    describe_stack,
    find_scene_indices,
    raise_unsupported_contents,
)
from histozoo.slides.raw_image import RawImage, RawLevel
from histozoo.slides.slide import TileDecodeError
from histozoo.utils.errors import HistozooError

METADATA_FILE_NAMES = (".zgroup", ".zattrs", "zarr.json")
MICROMETRES_PER_UNIT = {"nanometer": 1e-3, "micrometer": 1.0, "millimeter": 1e3, "centimeter": 1e4, "meter": 1e6}
AXIS_NAMES = {"c": "channel", "z": "depth", "t": "time"}
MIN_TILE_SIZE = 512  # each call into zarr costs about as much as decoding a small chunk


def is_store(path: Path) -> bool:
    return any((path / name).is_file() for name in METADATA_FILE_NAMES)


class _ZarrImage:
    def __init__(self, path: Path) -> None:
        import zarr

        self.path = path
        self.group = zarr.open_group(path, mode="r")
        self.metadata: Any = self.group.attrs.get("ome", self.group.attrs.asdict())

    @property
    def multiscale(self) -> Any:
        if not self.metadata.get("multiscales") or "axes" not in self.metadata["multiscales"][0]:
            raise HistozooError(f"{self.path} is a Zarr store, but not an OME-Zarr 0.4 or 0.5 image.")
        return self.metadata["multiscales"][0]

    @property
    def arrays(self) -> list[Any]:
        return [self.group[dataset["path"]] for dataset in self.multiscale["datasets"]]

    @property
    def axes(self) -> list[str]:
        return [axis["name"].lower() for axis in self.multiscale["axes"]]

    @property
    def mpp(self) -> tuple[float, float] | None:
        sections = self.multiscale["datasets"][0], self.multiscale
        transforms = [
            transform
            for section in sections
            for transform in section.get("coordinateTransformations", [])
            if "scale" in transform
        ]
        mpp_y, mpp_x = (
            math.prod(transform["scale"][axis] for transform in transforms)
            * MICROMETRES_PER_UNIT.get(self.multiscale["axes"][axis].get("unit"), 0)
            for axis in map(self.axes.index, "yx")
        )
        return (mpp_y, mpp_x) if mpp_y and mpp_x else None

    @property
    def series_info(self) -> SeriesInfo:
        return SeriesInfo(self.multiscale.get("name") or "", math.prod(self.arrays[0].shape), self.mpp is not None)


def list_scenes(path: Path) -> list[Path]:
    """Return the directories of the scenes in the store at `path`."""
    root = _ZarrImage(path)
    series = []
    if "bioformats2raw.layout" in root.metadata:
        directories = (path / str(number) for number in count())
        series = [_ZarrImage(directory) for directory in takewhile(is_store, directories)]
    images = series or [root]
    return [images[index].path for index in find_scene_indices([image.series_info for image in images], path)]


def open_zarr(path: Path) -> RawImage:
    if not is_store(path):
        raise HistozooError(f"{path} is a directory, not an OME-Zarr store.")
    scenes = list_scenes(path)
    if len(scenes) > 1:
        raise HistozooError(f"{path} contains {len(scenes)} scenes. Open one of them, such as {scenes[0]}.")
    image = _ZarrImage(scenes[0])
    arrays = image.arrays
    axes = image.axes
    axis_sizes = {AXIS_NAMES.get(axis, axis): size for axis, size in zip(axes, arrays[0].shape, strict=True)}
    axis_sizes = {axis: size for axis, size in axis_sizes.items() if size > 1 and axis not in ("y", "x")}
    channels = image.metadata.get("omero", {}).get("channels") or [{}] * axis_sizes.get("channel", 1)
    names = [str(channel.get("label") or "") for channel in channels]
    colours = [str(channel["color"]).upper() for channel in channels if "color" in channel]
    if other_sizes := {axis: size for axis, size in axis_sizes.items() if axis not in ("channel", "depth")}:
        raise_unsupported_contents(path, describe_stack(other_sizes))
    check_dtype(path, arrays[0].dtype)
    check_is_not_probability_map(path, image.series_info.name, arrays[0].dtype)
    channel_count = axis_sizes.get("channel", 1)
    is_rgb = are_rgb_names(names) and colours in ([], ["FF0000", "00FF00", "0000FF"])
    return RawImage(
        path=path,
        levels=[_make_level(array, axes, path, is_rgb) for array in arrays],
        stored_bits=8 * arrays[0].dtype.itemsize,
        channel_names=names if len(names) == channel_count else [""] * channel_count,
        is_interleaved=is_rgb,
        z_count=axis_sizes.get("depth", 1),
        is_fluorescence=channel_count > 1 and not is_rgb,
        mpp=image.mpp,
        mpp_source="OME-Zarr scale",
    )


def _make_level(array: Any, axes: list[str], path: Path, is_rgb: bool) -> RawLevel:
    y_axis = axes.index("y")
    x_axis = axes.index("x")
    has_dyes = not is_rgb and "c" in axes and array.shape[axes.index("c")] > 1
    height, width = (array.chunks[axis] * -(-MIN_TILE_SIZE // array.chunks[axis]) for axis in (y_axis, x_axis))

    def decode(row: int, column: int, z_index: int, channel: int) -> np.ndarray | None:
        axis_slices = {"z": slice(z_index, z_index + 1), "c": slice(None) if is_rgb else slice(channel, channel + 1)}
        slices = [axis_slices.get(axis, slice(None)) for axis in axes]
        slices[y_axis] = slice(row * height, (row + 1) * height)
        slices[x_axis] = slice(column * width, (column + 1) * width)
        try:
            values = np.moveaxis(array[tuple(slices)], (y_axis, x_axis), (0, 1))
        except Exception as error:  # each codec has its own exception types
            raise TileDecodeError.from_position(path, row * height, column * width, error) from None
        samples = values.reshape(*values.shape[:2], -1)
        # An unwritten chunk reads as zeros, but so does a fluorescence channel where its dye is absent.
        return samples if samples.any() or has_dyes else None

    size = array.shape[y_axis], array.shape[x_axis]
    return RawLevel(size, (min(height, size[0]), min(width, size[1])), decode)
