"""Features as a CSV table, which cannot store the record of how they were made."""

from collections.abc import Iterable
from pathlib import Path

from histozoo.results.feature_writers.base import Block, FeatureHeader
from histozoo.utils.files import open_csv_writer


def write(path: Path, header: FeatureHeader, blocks: Iterable[Block]) -> None:
    with open_csv_writer(path, [*header.columns, *header.feature_names]) as append:
        for block in blocks:
            rows = zip(block.features, *(block.columns[name] for name in header.columns), strict=True)
            append([*metadata, *features] for features, *metadata in rows)
