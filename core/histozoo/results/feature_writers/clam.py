"""One slide's features as HDF5, in the layout of CLAM and TRIDENT."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from histozoo.results.feature_writers.base import RECORD_KEY, Block, FeatureHeader, iter_with_row_slices, to_valid_text


def write(path: Path, header: FeatureHeader, blocks: Iterable[Block]) -> None:
    row_count = header.row_count
    text_dtype = h5py.string_dtype()
    coords_attributes = header.attributes["coords"]
    half_size = np.array([coords_attributes["patch_size_level0"], coords_attributes["patch_height_level0"]]) / 2
    # With a Python file object, a full disk raises OSError, and a network drive needs no locks.
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        file.create_dataset("features", (row_count, len(header.feature_names)), np.float32)
        file.create_dataset("coords", (row_count, 2), np.int64)
        file.create_dataset("centres", (row_count, 2), np.float64)
        file.create_dataset("feature_names", data=list(header.feature_names), dtype=text_dtype)
        regions = file.create_dataset("region", (row_count,), text_dtype) if "region" in header.columns else None
        for name, attributes in header.attributes.items():
            file[name].attrs.update(attributes)
        file.attrs[RECORD_KEY] = header.record
        for rows, block in iter_with_row_slices(blocks):
            file["features"][rows] = block.features
            file["centres"][rows] = block.centres
            file["coords"][rows] = np.rint(block.centres - half_size).astype(np.int64)
            if regions is not None:
                regions[rows] = to_valid_text(block.columns["region"])


def read_record(path: Path) -> Any:
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        return file.attrs[RECORD_KEY]
