"""The metadata of the OME-Zarr (NGFF 0.4) stores in a result.

Their few files are written without zarr: importing it takes 0.25 s, a third of a small slide's whole time.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

type Shape = tuple[int, int, int]  # channels, height, width


class NgffLevel(NamedTuple):
    shape: Shape
    downsample: tuple[float, float]
    """Full-resolution pixels per pixel, as (y, x)."""


def write_ngff_metadata(
    path: Path,
    levels: Sequence[NgffLevel],
    chunk_shape: Shape,
    dtype: np.dtype,
    mpp: float | None,
    attributes: Mapping[str, object],
) -> None:
    """Create the store at `path`, for chunks compressed with zlib. A missing chunk is NaN, or 0 for integers.

    The first pixel of every level has the same centre.
    """
    unit = {"unit": "micrometer"} if mpp else {}
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", **unit} for name in "zyx"]
    # NGFF places pixel centres, and the centre of the slide's first pixel is at 0.
    offset = [(downsample - 1) / 2 * (mpp or 1.0) for downsample in levels[0].downsample]
    files: dict[str, object] = {".zgroup": {"zarr_format": 2}}
    datasets = []
    for index, level in enumerate(levels):
        (path / str(index)).mkdir(parents=True)
        files[f"{index}/.zarray"] = {
            "zarr_format": 2,
            "shape": (1, level.shape[0], 1, *level.shape[1:]),  # QuPath's reader requires all five axes
            "chunks": (1, chunk_shape[0], 1, *chunk_shape[1:]),
            "dtype": dtype.str,
            "fill_value": "NaN" if dtype.kind == "f" else 0,
            "order": "C",
            "filters": None,
            "dimension_separator": "/",
            "compressor": {"id": "zlib", "level": 1},
        }
        scale = [downsample * (mpp or 1.0) for downsample in level.downsample]
        transforms = [
            {"type": "scale", "scale": [1.0, 1.0, 1.0, *scale]},
            {"type": "translation", "translation": [0.0, 0.0, 0.0, *offset]},
        ]
        datasets.append({"path": str(index), "coordinateTransformations": transforms})
    multiscale = {"version": "0.4", "name": path.name.partition(".")[0], "axes": axes, "datasets": datasets}
    files[".zattrs"] = {"multiscales": [multiscale], **attributes}
    for name, content in files.items():
        (path / name).write_text(json.dumps(content, indent=2))
