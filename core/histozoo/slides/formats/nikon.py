"""Nikon ND2, read with the nd2 library."""

import mmap
import threading
import weakref
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import numpy as np

from histozoo.slides.formats.mosaic import TILE_SIZE
from histozoo.slides.formats.validation import check_dtype, describe_stack, raise_truncated, raise_unsupported_contents
from histozoo.slides.raw_image import RawImage, RawLevel
from histozoo.slides.scenes import get_main_file, select_scene
from histozoo.slides.slide import Magnification, TileDecodeError

SIGNATURE = b"\xda\xce\xbe\x0a"
FOOTER_SIGNATURE = b"ND2 CHUNK MAP SIGNATURE"
FOOTER_BYTES = 40
# A frame is a view of the memory-mapped file, whose pages count as used memory while the file is open.
MAX_MAPPED_BYTES = 2**26


def is_nd2(path: Path, header_bytes: bytes) -> bool:
    """Return whether the file is ND2. Early versions start like JPEG 2000, so the extension is checked too."""
    return header_bytes.startswith(SIGNATURE) or (path.suffix.lower() == ".nd2" and header_bytes[4:8] == b"jP  ")


def count_scenes(path: Path) -> int:
    from nd2 import ND2File

    with ND2File(path) as file:
        return file.sizes.get("P", 1)


def open_nd2(path: Path) -> RawImage:
    from nd2 import ND2File

    _check_complete(get_main_file(path))
    with ExitStack() as stack:
        file = stack.enter_context(ND2File(get_main_file(path)))
        sizes = file.sizes
        attributes = file.attributes
        position = select_scene(path, range(sizes.get("P", 1)))
        other_sizes = {"time" if axis == "T" else axis: size for axis, size in sizes.items() if axis not in "PCZYXS"}
        if other_sizes:
            raise_unsupported_contents(path, describe_stack(other_sizes))
        check_dtype(path, file.dtype)
        frame_indices = [
            index for index, loop_index in enumerate(file.loop_indices) if loop_index.get("P", 0) == position
        ] or [0]
        if frame_indices[-1] >= attributes.sequenceCount:  # nd2 would return black frames
            raise_unsupported_contents(path, "an acquisition that was stopped before its end")
        channels = file.metadata.channels or []
        channel_count = attributes.channelCount or 1
        size = (attributes.heightPx, attributes.widthPx or 1)
        is_colour = file.is_rgb
        # A compressed frame cannot be decoded in parts.
        tile_size = size if attributes.compressionType else (min(size[0], TILE_SIZE), min(size[1], TILE_SIZE))
        height, width = tile_size
        lock = threading.Lock()
        mapped_bytes = 0

        @lru_cache(1)
        def read_frame(z_index: int) -> np.ndarray:
            return file.read_frame(frame_indices[z_index]).reshape(channel_count, *size, -1)

        def decode(row: int, column: int, z_index: int, channel: int) -> np.ndarray:
            nonlocal mapped_bytes
            top = row * height
            left = column * width
            with lock:
                if mapped_bytes > MAX_MAPPED_BYTES and not attributes.compressionType:
                    read_frame.cache_clear()
                    file.close()
                    file.open()
                    mapped_bytes = 0
                try:
                    tile = read_frame(z_index)[channel, top : top + height, left : left + width]
                except Exception as error:  # zlib and nd2 raise many exception types
                    raise TileDecodeError.from_position(path, top, left, error) from None
                mapped_bytes += channel_count * tile.nbytes + len(tile) * mmap.PAGESIZE
                return tile[..., 2::-1].copy() if is_colour else tile.copy()  # colours are stored as blue, green, red

        def close() -> None:
            with lock:  # a view of the closed file would crash the thread that reads it
                read_frame.cache_clear()
                file.close()

        first_channel = channels[0] if channels else None
        mpp_x, mpp_y, _ = file.voxel_size()
        raw_image = RawImage(
            path=path,
            levels=[RawLevel(size, tile_size, decode)],
            stored_bits=8 * file.dtype.itemsize,
            significant_bits=attributes.bitsPerComponentSignificant,
            channel_names=[channel.channel.name for channel in channels] or [""] * channel_count,
            is_colour=is_colour,
            z_count=len(frame_indices),
            # A colour camera's modality flag is often left at its default, so the pixels decide.
            is_fluorescence=not is_colour
            and any("fluorescence" in channel.microscope.modalityFlags for channel in channels),
            mpp=(mpp_y, mpp_x) if first_channel and first_channel.volume.axesCalibrated[0] else None,
            mpp_source="ND2 metadata",
            magnification=Magnification.from_microscope(
                first_channel.microscope.objectiveMagnification if first_channel else None, is_colour
            ),
            close=close,
        )
        stack.pop_all()
        weakref.finalize(decode, close)  # viewers never close their slides, and nd2 warns about unclosed files
        return raw_image


def _check_complete(path: Path) -> None:
    with path.open("rb") as file:
        is_modern = file.read(len(SIGNATURE)) == SIGNATURE
        file.seek(max(path.stat().st_size - FOOTER_BYTES, 0))
        if is_modern and not file.read().startswith(FOOTER_SIGNATURE):
            raise_truncated(path)
