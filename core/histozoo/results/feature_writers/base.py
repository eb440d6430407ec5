"""The content of a feature file, independent of its format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

RECORD_KEY = "histozoo"
VALUES_PER_BLOCK = 2**22
MAX_ROWS_PER_BLOCK = 2**14


class Block(NamedTuple):
    """The rows of consecutive patches."""

    columns: Mapping[str, Any]
    """A list or an array for each of `FeatureHeader.columns`."""
    centres: NDArray[np.float64]
    """x and y in full-resolution pixels."""
    features: NDArray[np.float32]


@dataclass(frozen=True)
class FeatureHeader:
    row_count: int
    columns: Mapping[str, type]
    """The type (str, int or float) of each metadata column."""
    feature_names: Sequence[str]
    record: str
    """How the features were made, as JSON."""
    attributes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The HDF5 attributes of the datasets `features` and `coords`, for the layout of CLAM."""


def merge_small_blocks(blocks: Iterable[Block], feature_count: int) -> Iterator[Block]:
    """Concatenate small `blocks`, since each write has a fixed overhead."""
    min_row_count = min(VALUES_PER_BLOCK // feature_count, MAX_ROWS_PER_BLOCK)
    pending_blocks = list[Block]()
    row_count = 0
    for block in blocks:
        pending_blocks.append(block)
        row_count += len(block.features)
        if row_count > min_row_count:
            merged_block = _concatenate_blocks(pending_blocks)
            pending_blocks = []
            row_count = 0
            yield merged_block
    if row_count:
        yield _concatenate_blocks(pending_blocks)


def iter_with_row_slices(blocks: Iterable[Block]) -> Iterator[tuple[slice, Block]]:
    """Yield each block with the slice of its rows in the file."""
    start = 0
    for block in blocks:
        stop = start + len(block.features)
        yield slice(start, stop), block
        start = stop


def to_valid_text(values: Iterable[object]) -> list[str]:
    """Convert `values` to strings, and escape the undecodable bytes that a file name may hold."""
    return [str(value or "").encode(errors="backslashreplace").decode() for value in values]


def _concatenate_blocks(blocks: list[Block]) -> Block:
    columns, centres, features = zip(*blocks, strict=True)
    merged_columns = {
        name: np.concatenate([np.asarray(block_columns[name], object) for block_columns in columns])
        for name in columns[0]
    }
    return Block(merged_columns, np.concatenate(centres), np.concatenate(features))
