"""Zeiss CZI, read with czifile."""

import logging
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element

import cachetools
import numpy as np

from histozoo.slides.formats.mosaic import Boxes, make_mosaic_level
from histozoo.slides.formats.validation import check_dtype, describe_stack, raise_truncated, raise_unsupported_contents
from histozoo.slides.raw_image import RawImage, RawLevel
from histozoo.slides.scenes import get_main_file, select_scene
from histozoo.slides.slide import Magnification

if TYPE_CHECKING:
    from czifile import CziDirectoryEntryDV, CziFile, CziImage

SIGNATURE = b"ZISRAWFILE"
SEGMENT_HEADER_BYTES = 32
AXIS_NAMES = {"T": "time", "H": "phase", "R": "rotation", "I": "illumination", "V": "view", "B": "block"}
CACHED_FIELD_COUNT = 6  # a tile overlaps up to four fields

logging.getLogger("czifile").addHandler(logging.NullHandler())


def count_scenes(path: Path) -> int:
    from czifile import CziFile

    with CziFile(path) as file:
        _check_complete(file, path)
        return len(file.scenes)


def open_czi(path: Path) -> RawImage:
    from czifile import CziFile

    with ExitStack() as stack:
        file = stack.enter_context(CziFile(get_main_file(path), squeeze=False))
        _check_complete(file, get_main_file(path))
        file.set_lock(True)
        image = select_scene(path, list(file.scenes.values()))
        sizes = image.sizes
        starts = dict(zip(image.dims, image.start, strict=True))
        other_sizes = {
            AXIS_NAMES.get(axis, axis): size for axis, size in sizes.items() if size > 1 and axis not in "CZYXS"
        }
        if other_sizes:
            raise_unsupported_contents(path, describe_stack(other_sizes))
        check_dtype(path, image.dtype)
        root = Element("") if file.xml_element is None else file.xml_element
        channels = root.findall(".//Information/Image/Dimensions/Channels/Channel")
        display_channels = root.findall(".//DisplaySetting/Channels/Channel")
        names = []
        for elements in zip_longest(channels, display_channels):
            candidates = (
                element.get("Name") or element.findtext("Name") for element in elements if element is not None
            )
            names.append(next(filter(None, candidates), ""))
        channel_indices = range(starts.get("C", 0), starts.get("C", 0) + sizes.get("C", 1))
        is_colour = sizes.get("S", 1) > 1
        power = (image.objective or {}).get("NominalMagnification")
        return RawImage(
            path=path,
            levels=_make_levels(file, image, path),
            stored_bits=8 * image.dtype.itemsize,
            significant_bits=int(root.findtext(".//Information/Image/ComponentBitCount") or 0) or None,
            channel_names=[names[index] if index < len(names) else "" for index in channel_indices],
            is_colour=is_colour,
            z_count=sizes.get("Z", 1),
            is_fluorescence=any(channel.findtext("ContrastMethod") == "Fluorescence" for channel in channels),
            mpp=image.mpp and (image.mpp[1], image.mpp[0]),
            mpp_source="CZI metadata",
            magnification=Magnification.from_microscope(power, is_colour),
            close=stack.pop_all().close,
        )


def _check_complete(file: CziFile, path: Path) -> None:
    """Check that the last segments are complete, since czifile reads a truncated file without an error."""
    from czifile import CziSegment

    def check_segment(position: int) -> None:
        start = position + SEGMENT_HEADER_BYTES
        if start > file_bytes or start + CziSegment(file, position).used_size > file_bytes:
            raise_truncated(path)

    header = file.header
    file_bytes = path.stat().st_size
    check_segment(max(header.directory_position, header.metadata_position, header.attachment_directory_position))
    check_segment(max((entry.file_position for entry in file.subblock_directory), default=0))


def _make_levels(file: CziFile, image: CziImage, path: Path) -> list[RawLevel]:
    left, top, width, height = image.bbox
    starts = dict(zip(image.dims, image.start, strict=True))

    @cachetools.cached(cachetools.LRUCache(CACHED_FIELD_COUNT), condition=threading.Condition())
    def decode_field(entry: CziDirectoryEntryDV) -> tuple[np.ndarray, np.ndarray | None]:
        block: Any = entry.read_segment_data(file)
        samples = block.data()
        return samples.reshape(samples.shape[-3:]), block.mask() if block.attachment_size else None

    def compute_boxes(entries: Sequence[CziDirectoryEntryDV], scale: int) -> Boxes:
        corners = np.array([[*entry.start[-3:-1], *entry.stop[-3:-1]] for entry in entries]).reshape(-1, 4)
        return np.rint((corners - (top, left, top, left)) / scale).astype(np.int64)

    def make_level(entries: Sequence[CziDirectoryEntryDV], scale: int) -> RawLevel:
        entries_by_plane = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: entry.mosaic_index):
            coordinates = dict(zip(entry.dims, entry.start, strict=True))
            entries_by_plane[tuple(coordinates.get(axis, 0) - starts.get(axis, 0) for axis in "ZC")].append(entry)
        boxes_by_plane = {
            plane: compute_boxes(plane_entries, scale) for plane, plane_entries in entries_by_plane.items()
        }

        def read_field(z_index: int, channel: int, index: int, *slices: slice) -> tuple[np.ndarray, np.ndarray | None]:
            samples, valid_mask = decode_field(entries_by_plane[z_index, channel][index])
            box = boxes_by_plane[z_index, channel][index]
            # Rounding, or a fast scan, can give a field a different size than its box.
            axes = zip(slices, samples.shape[:2], (box[2:] - box[:2]).tolist(), strict=True)
            rows, columns = (
                span if field_length == box_length else np.arange(span.start, span.stop) * field_length // box_length
                for span, field_length, box_length in axes
            )
            if valid_mask is not None:
                valid_mask = valid_mask[rows][:, columns].astype(bool)
            return samples[rows][:, columns, :3], valid_mask

        size = max(round(height / scale), 1), max(round(width / scale), 1)
        scanned_boxes = np.unique(compute_boxes(image.directory_entries, scale), axis=0)

        def get_boxes(z_index: int, channel: int) -> Boxes:
            return boxes_by_plane.get((z_index, channel), scanned_boxes[:0])

        return make_mosaic_level(path, size, get_boxes, read_field, scanned_boxes)

    def compute_scale(level_image: CziImage) -> int:
        widest_entry = max(level_image.directory_entries, key=lambda entry: entry.stored_shape[-2])
        return round(widest_entry.shape[-2] / widest_entry.stored_shape[-2])

    images_by_scale = {compute_scale(level_image): level_image for level_image in image.levels[1:]} | {1: image}
    return [make_level(images_by_scale[scale].directory_entries, scale) for scale in sorted(images_by_scale)]
