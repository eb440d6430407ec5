"""Features as a Parquet table, with a column for each."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from histozoo.results.feature_writers.base import RECORD_KEY, Block, FeatureHeader, to_valid_text

ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64()}


def write(path: Path, header: FeatureHeader, blocks: Iterable[Block]) -> None:
    columns = header.columns
    fields = [(name, ARROW_TYPES[column_type]) for name, column_type in columns.items()]
    # Readers refuse two columns of one name.
    fields += [(f"feature_{name}" if name in columns else name, pa.float32()) for name in header.feature_names]
    schema = pa.schema(fields, {RECORD_KEY: header.record})
    # Dictionaries and statistics are of no use for the feature columns.
    writer_options = {"use_dictionary": list(columns), "write_statistics": list(columns)}
    with path.open("wb") as stream, pq.ParquetWriter(stream, schema, **writer_options) as writer:
        for block in blocks:
            metadata = [
                to_valid_text(block.columns[name])
                if column_type is str
                else np.asarray(block.columns[name], column_type)
                for name, column_type in columns.items()
            ]
            writer.write_table(pa.table([*metadata, *np.ascontiguousarray(block.features.T)], schema=schema))


def read_record(path: Path) -> Any:
    with path.open("rb") as stream:
        return (pq.read_schema(stream).metadata or {})[RECORD_KEY.encode()]
