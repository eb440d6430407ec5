"""Features as AnnData, written by its on-disk specification. The library would need all rows in memory."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from histozoo.results.feature_writers.base import RECORD_KEY, Block, FeatureHeader, iter_with_row_slices, to_valid_text

TEXT_DTYPE = h5py.string_dtype()


def write(path: Path, header: FeatureHeader, blocks: Iterable[Block]) -> None:
    row_count = header.row_count
    names = list(header.feature_names)
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        _set_encoding(file, "anndata", "0.1.0")
        uns, obsm = (_set_encoding(file.create_group(name), "dict", "0.1.0") for name in ("uns", "obsm"))
        _set_encoding(uns.create_dataset(RECORD_KEY, data=header.record, dtype=TEXT_DTYPE), "string")
        _create_frame(file, "var", len(names), [])["_index"][:] = names
        obs = _create_frame(file, "obs", row_count, list(header.columns))
        features = _set_encoding(file.create_dataset("X", (row_count, len(names)), np.float32), "array")
        spatial = _set_encoding(obsm.create_dataset("spatial", (row_count, 2), np.float64), "array")
        codes: dict[str, dict[str, int]] = {
            name: {} for name, column_type in header.columns.items() if column_type is str
        }
        columns = {
            name: _create_column(obs, name, column_type, row_count) for name, column_type in header.columns.items()
        }
        for row_slice, block in iter_with_row_slices(blocks):
            features[row_slice] = block.features
            spatial[row_slice] = block.centres
            # The slide's name keeps the index unique when several files are concatenated.
            slide_names = to_valid_text(block.columns.get("slide", [""] * len(block.features)))
            obs["_index"][row_slice] = [
                f"{slide_name}-{row}" if slide_name else str(row)
                for row, slide_name in enumerate(slide_names, row_slice.start)
            ]
            for name, values in block.columns.items():
                category_codes = codes.get(name)
                if category_codes is not None:
                    values = [
                        category_codes.setdefault(text, len(category_codes)) if text else -1
                        for text in to_valid_text(values)
                    ]
                columns[name][row_slice] = np.asarray(values, columns[name].dtype)
        for name, category_codes in codes.items():
            _set_encoding(
                obs[name].create_dataset(
                    "categories", (len(category_codes),), TEXT_DTYPE, data=list(category_codes) or None
                ),
                "string-array",
            )


def read_record(path: Path) -> Any:
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        return file["uns"][RECORD_KEY][()]


def _set_encoding(element: Any, encoding: str, version: str = "0.2.0") -> Any:
    element.attrs.update({"encoding-type": encoding, "encoding-version": version})
    return element


def _create_frame(file: Any, name: str, row_count: int, columns: list[str]) -> Any:
    frame = _set_encoding(file.create_group(name), "dataframe")
    frame.attrs.update({"_index": "_index", "column-order": np.array(columns, TEXT_DTYPE)})
    _set_encoding(frame.create_dataset("_index", (row_count,), TEXT_DTYPE), "string-array")
    return frame


def _create_column(frame: Any, name: str, column_type: type, row_count: int) -> Any:
    """Create a column and return the dataset to fill, which for text holds the category codes."""
    if column_type is not str:
        return _set_encoding(frame.create_dataset(name, (row_count,), column_type), "array")
    column = _set_encoding(frame.create_group(name), "categorical")
    column.attrs["ordered"] = False
    return _set_encoding(column.create_dataset("codes", (row_count,), np.int32), "array")
