"""The formats of feature files. Each needs its library only when it is used."""

import os
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from histozoo.results.feature_writers.base import Block, FeatureHeader, merge_small_blocks
from histozoo.utils.errors import UsageError


class FeatureFormat(NamedTuple):
    suffix: str
    module: str
    extra: str

    def check_installed(self) -> FeatureFormat:
        """Return this format, or raise if its library is not installed."""
        try:
            import_module(f"{__package__}.{self.module}")
        except ImportError as error:
            raise UsageError(
                f"{self.suffix} files need {error.name}. In a histozoo checkout: pip install '.[{self.extra}]'"
            ) from None
        return self

    def write(self, path: Path, header: FeatureHeader, blocks: Iterable[Block]) -> None:
        """Write a block at a time, so that memory does not grow with the rows."""
        large_blocks = merge_small_blocks(blocks, len(header.feature_names))
        import_module(f"{__package__}.{self.module}").write(path, header, large_blocks)
        with path.open("r+b") as file:
            os.fsync(file.fileno())  # after a power cut, a renamed file can otherwise be there and empty

    def read_record(self, path: Path) -> str | bytes | None:
        """Return the record in `path`, or None if the file is missing, damaged or not written by histozoo."""
        try:
            return import_module(f"{__package__}.{self.module}").read_record(path)
        except OSError, KeyError, ValueError:
            return None


CSV = FeatureFormat(".csv", "csv", "")
HDF5 = FeatureFormat(".h5", "clam", "hdf5")
ANNDATA = FeatureFormat(".h5ad", "h5ad", "anndata")
PARQUET = FeatureFormat(".parquet", "parquet", "parquet")
