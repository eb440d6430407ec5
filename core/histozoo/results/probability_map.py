"""Tile probabilities as OME-Zarr (NGFF 0.4), written a band of rows at a time, and as OME-TIFF."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile

from histozoo.results.ngff import NgffLevel, write_ngff_metadata
from histozoo.slides.grid import TileGrid
from histozoo.utils.colours import Colour

CHUNK_ROWS = 128
CHUNK_COLUMNS = 1024
MAX_VALUES_PER_CHUNK = 2**16  # up to this, one file holds all the classes
MAX_TIFF_TILE_SIZE = 256
TIFF_TILE_SIZE_MULTIPLE = 16


class ProbabilityMap:
    """A pixel for each grid cell and a channel for each class. Grid cells that were not classified are NaN."""

    def __init__(self, path: Path, grid: TileGrid, colours: Mapping[str, Colour], mpp: float | None) -> None:
        self._path = path
        self._row_count, self._column_count = grid.shape
        class_count = len(colours)
        height = min(self._row_count, CHUNK_ROWS)
        width = min(self._column_count, CHUNK_COLUMNS)
        self._chunk_shape = class_count if class_count * height * width <= MAX_VALUES_PER_CHUNK else 1, height, width
        # Chunks at the edge are stored at full size.
        self._band = np.full((class_count, height, -(-self._column_count // width) * width), np.nan, "<f4")
        self._top = 0
        self._colours = colours
        self._pixel_size_um = mpp and (grid.stride_y * mpp, grid.stride_x * mpp)
        level = NgffLevel((class_count, *grid.shape), (grid.stride_y, grid.stride_x))
        write_ngff_metadata(path, [level], self._chunk_shape, self._band.dtype, mpp, _build_omero_metadata(colours))

    def add(self, rows: np.ndarray, columns: np.ndarray, probabilities: np.ndarray) -> None:
        """Add grid cells in row-major order. Those of one call must lie in one band of CHUNK_ROWS rows."""
        top = int(rows[0] - rows[0] % CHUNK_ROWS)
        if top != self._top:
            self.flush()
            self._top = top
        self._band[:, rows - top, columns] = probabilities.T

    def flush(self) -> None:
        channels, _, width = self._chunk_shape
        for first_channel in range(0, len(self._colours), channels):
            for left in range(0, self._column_count, width):
                chunk = self._band[first_channel : first_channel + channels, :, left : left + width]
                if not np.isnan(chunk).all():
                    path = self._get_chunk_path(first_channel, self._top, left)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(imagecodecs.deflate_encode(chunk.tobytes(), level=1))
        self._band[:] = np.nan

    def _get_chunk_path(self, channel: int, top: int, left: int) -> Path:
        channels, height, width = self._chunk_shape
        return self._path / f"0/0/{channel // channels}/0/{top // height}/{left // width}"

    def _read_chunk(self, channel: int, top: int, left: int) -> np.ndarray | None:
        path = self._get_chunk_path(channel, top, left)
        if not path.exists():
            return None
        return np.frombuffer(imagecodecs.deflate_decode(path.read_bytes()), self._band.dtype).reshape(self._chunk_shape)

    def _read_band(
        self, read_chunk: Callable[[int, int, int], np.ndarray | None], channel: int, top: int
    ) -> np.ndarray:
        channels, _, width = self._chunk_shape
        band = np.full_like(self._band[0], np.nan)
        for left in range(0, self._column_count, width):
            chunk = read_chunk(channel - channel % channels, top, left)
            if chunk is not None:
                band[:, left : left + width] = chunk[channel % channels]
        return band[: self._row_count - top, : self._column_count]

    def copy_to_tiff(self, path: Path, run_id: str) -> None:
        """Write a pyramid, for QuPath, which takes a pixel size from OME-XML alone."""
        class_count = len(self._colours)
        column_count = self._column_count
        sublevel_count = max(((max(self._row_count, column_count) - 1) // MAX_TIFF_TILE_SIZE).bit_length(), 1)
        # OME packs a colour as RGBA into a signed number.
        colours = [int.from_bytes(bytes([*colour, 255]), signed=True) for colour in self._colours.values()]
        metadata: dict[str, object] = {
            "axes": "CYX",
            "UUID": str(uuid.uuid5(uuid.NAMESPACE_OID, run_id)),
            "Name": "probabilities",
            "Channel": {"Name": list(self._colours), "Color": colours},
            **dict(zip(("PhysicalSizeY", "PhysicalSizeX"), self._pixel_size_um or (), strict=False)),
        }

        tile_size = min(
            -(-max(self._row_count, column_count) // TIFF_TILE_SIZE_MULTIPLE) * TIFF_TILE_SIZE_MULTIPLE,
            MAX_TIFF_TILE_SIZE,
        )
        read_chunk = lru_cache(1)(self._read_chunk)  # a small map is one chunk, for all its channels and levels
        # Starting the compressor for each of a photo's tiny tiles would take a tenth of its run.
        compression_options: dict[str, Any] = (
            {"compression": "zlib", "compressionargs": {"level": 1}} if tile_size > TIFF_TILE_SIZE_MULTIPLE else {}
        )

        def iter_tiles(step: int) -> Iterator[np.ndarray]:
            for channel in range(class_count):
                for top in range(0, self._row_count, tile_size * step):
                    # Tiles are padded here, since tifffile's padding is slow.
                    padded_width = -(-column_count // (tile_size * step)) * tile_size
                    padded = np.zeros((tile_size, padded_width), np.float32)
                    for band_top in range(top, min(top + tile_size * step, self._row_count), CHUNK_ROWS):
                        band = self._read_band(read_chunk, channel, band_top)[-band_top % step :: step, ::step]
                        padded[-((top - band_top) // step) :][: len(band), : band.shape[1]] = band
                    yield from (padded[:, left : left + tile_size] for left in range(0, padded.shape[1], tile_size))

        with tifffile.TiffWriter(
            path, bigtiff=class_count * self._row_count * column_count > 2**28, ome=True
        ) as writer:
            for step in (2**level for level in range(sublevel_count + 1)):
                writer.write(
                    iter_tiles(step),
                    shape=(class_count, -(-self._row_count // step), -(-column_count // step)),
                    dtype=np.float32,
                    tile=(tile_size, tile_size),
                    photometric="minisblack",
                    maxworkers=1,
                    subifds=sublevel_count if step == 1 else None,
                    subfiletype=int(step > 1),
                    metadata=metadata if step == 1 else None,
                    **compression_options,
                )


def _build_omero_metadata(colours: Mapping[str, Colour]) -> dict[str, object]:
    channels = [
        {
            "label": name,
            "color": bytes(colour).hex().upper(),
            "window": {"min": 0.0, "max": 1.0, "start": 0.0, "end": 1.0},
            "active": True,
        }
        for name, colour in colours.items()
    ]
    return {"omero": {"version": "0.4", "channels": channels}}
