"""Leica LIF. liffile locates the images and their memory blocks, of which only the requested rows are read."""

import logging
import re
import threading
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

import numpy as np

from histozoo.slides.formats.mosaic import Boxes, make_mosaic_level
from histozoo.slides.formats.validation import check_dtype, describe_stack, raise_truncated, raise_unsupported_contents
from histozoo.slides.raw_image import RawImage
from histozoo.slides.scenes import get_main_file, select_scene
from histozoo.slides.slide import Magnification

if TYPE_CHECKING:
    from liffile import LifFile, LifImageABC

SIGNATURE = re.compile(rb"p\0\0\0....\*....<\0", re.DOTALL)
# The format's identifiers of its dimensions.
X_AXIS = 1
Y_AXIS = 2
Z_AXIS = 3
FIELD_AXIS = 10
AXIS_NAMES = {4: "time", 5: "wavelength", 9: "wavelength"}
RGB_TAGS = ["1", "2", "3"]
DESCRIPTION_XPATH = "./Data/Image/ImageDescription"

logging.getLogger("liffile").addHandler(logging.NullHandler())


def count_scenes(path: Path) -> int:
    from liffile import LifFile

    with LifFile(path) as file:
        return len(_list_images(file))


def open_lif(path: Path) -> RawImage:
    from liffile import LifFile

    with LifFile(get_main_file(path)) as file:
        image = select_scene(path, _list_images(file))
        try:
            block = image.memory_block
        except KeyError:
            raise_truncated(path)
        if block.offset + block.size > get_main_file(path).stat().st_size:
            raise_truncated(path)
        return _open_image(image, block.offset, block.size, path)


def _list_images(file: LifFile) -> list[LifImageABC]:
    """Return the series in `file`, without fluorescence lifetime (FLIM) data."""
    return [image for image in file.images if not image.is_flim]


def _open_image(image: LifImageABC, block_offset: int, block_bytes: int, path: Path) -> RawImage:
    element = image.xml_element
    dtype = image.dtype
    dimensions = element.findall(f"{DESCRIPTION_XPATH}/Dimensions/DimensionDescription")
    axes = {int(dimension.attrib["DimID"]): dimension for dimension in dimensions}
    axis_sizes = {axis: int(dimension.attrib["NumberOfElements"]) for axis, dimension in axes.items()}
    strides = {axis: int(dimension.attrib["BytesInc"]) for axis, dimension in axes.items()}
    other_sizes = {
        AXIS_NAMES.get(axis, "other"): size
        for axis, size in axis_sizes.items()
        if axis not in (X_AXIS, Y_AXIS, Z_AXIS, FIELD_AXIS)
    }
    if max(other_sizes.values(), default=1) > 1 or not {X_AXIS, Y_AXIS} <= axis_sizes.keys():
        raise_unsupported_contents(path, describe_stack(other_sizes))
    check_dtype(path, dtype)
    channels = element.findall(f"{DESCRIPTION_XPATH}/Channels/ChannelDescription")
    channels.sort(key=lambda channel: int(channel.attrib["BytesInc"]))
    tags = [channel.attrib["ChannelTag"] for channel in channels]
    is_colour = sorted(tags) == RGB_TAGS
    channel_offsets = [int(channel.attrib["BytesInc"]) for channel in channels]
    if is_colour:
        sample_offsets = [[channel_offsets[tags.index(tag)] for tag in RGB_TAGS]]
    else:
        sample_offsets = [[offset] for offset in channel_offsets]
    last_offset = max(channel_offsets) + sum((axis_sizes[axis] - 1) * strides[axis] for axis in axes)
    if last_offset + dtype.itemsize > block_bytes:
        raise_truncated(path)
    mpp_y, mpp_x = (_compute_mpp(axes[axis]) for axis in (Y_AXIS, X_AXIS))
    field_boxes = _compute_field_boxes(image, axis_sizes, (mpp_y, mpp_x), path)
    file = get_main_file(path).open("rb")
    lock = threading.Lock()

    def read_field(
        z_index: int, channel: int, field_index: int, rows: slice, columns: slice
    ) -> tuple[np.ndarray, None]:
        channel_offset = min(sample_offsets[channel])
        width = columns.stop - columns.start
        sample_shifts = [(offset - channel_offset) // dtype.itemsize for offset in sample_offsets[channel]]
        start_offset = (
            block_offset
            + channel_offset
            + z_index * strides.get(Z_AXIS, 0)
            + field_index * strides.get(FIELD_AXIS, 0)
            + columns.start * strides[X_AXIS]
        )
        value_indices = np.arange(width)[:, None] * (strides[X_AXIS] // dtype.itemsize) + sample_shifts
        lines = np.empty((rows.stop - rows.start, value_indices.max() + 1), dtype)
        with lock:
            for row, line in enumerate(lines, rows.start):
                file.seek(start_offset + row * strides[Y_AXIS])
                file.readinto(line.data)
        return lines[:, value_indices], None

    height, width = field_boxes[:, 2:].max(axis=0).tolist()
    settings = [
        setting
        for setting in element.iterfind("./Data/Image/Attachment//*")
        if setting.tag.endswith("SettingDefinition")
    ]
    is_confocal = any("Confocal" in setting.tag for setting in settings)
    return RawImage(
        path=path,
        levels=[make_mosaic_level(path, (height, width), lambda *_: field_boxes, read_field, field_boxes)],
        stored_bits=8 * dtype.itemsize,
        significant_bits=int(channels[0].attrib["Resolution"]),
        channel_names=[""] if is_colour else _read_channel_names(image, channels),
        is_colour=is_colour,
        z_count=axis_sizes.get(Z_AXIS, 1),
        is_fluorescence=not is_colour and (is_confocal or len(channels) > 1),
        mpp=(mpp_y, mpp_x) if mpp_y and mpp_x else None,
        mpp_source="LIF metadata",
        magnification=Magnification.from_microscope(settings[0].get("Magnification") if settings else None, is_colour),
        close=file.close,
    )


def _compute_mpp(axis: Element) -> float:
    """Return the pixel size along `axis` in micrometres, or 0. `Length` spans from the first pixel to the last."""
    interval_count = int(axis.attrib["NumberOfElements"]) - 1
    return abs(float(axis.attrib["Length"])) * 1e6 / interval_count if interval_count and axis.get("Unit") == "m" else 0


def _read_channel_names(image: LifImageABC, channels: list[Element]) -> list[str]:
    """Return the dyes' names, or else the names of the colours in which LAS X displays the channels."""
    dyes = [str(name) for name in image.coords.get("C", [])]
    if not dyes:
        dye_xpath = "ChannelProperty[Key='DyeName']/Value"
        dyes = [(channel.findtext(dye_xpath) or "").removeprefix("Leica/") for channel in channels]
    colours = [channel.get("LUTName", "") if len(channels) > 1 else "" for channel in channels]
    return [colour if re.fullmatch(r"(Ch\d+)?", dye) else dye for dye, colour in zip(dyes, colours, strict=True)]


def _compute_field_boxes(image: LifImageABC, axis_sizes: dict[int, int], mpp: tuple[float, float], path: Path) -> Boxes:
    """Return the boxes of the fields of a tile scan, from their stage positions."""
    corners = np.zeros((1, 2))
    field_count = axis_sizes.get(FIELD_AXIS, 1)
    if field_count > 1:
        stage = image.tilescan
        if stage is None or len(stage) != field_count or not all(mpp):
            raise_unsupported_contents(path, f"{field_count} fields without stage positions")
        y = stage["pos_y"] * (-1 if stage.flip_y else 1)
        x = stage["pos_x"] * (-1 if stage.flip_x else 1)
        corners = (np.c_[x, y] if stage.swap_xy else np.c_[y, x]) * 1e6 / mpp
    starts = np.rint(corners - corners.min(axis=0)).astype(np.int64)
    if len(np.unique(starts, axis=0)) < field_count:
        raise_unsupported_contents(path, f"{field_count} fields with coinciding stage positions")
    return np.c_[starts, starts + np.array([axis_sizes[Y_AXIS], axis_sizes[X_AXIS]])]
