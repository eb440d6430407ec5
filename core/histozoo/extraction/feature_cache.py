"""A disk cache of features, keyed by the digests of the patch and of the extractor's graph."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from histozoo.contract.fitting import FloatArray
from histozoo.utils.files import get_cache_directory, write_atomically

MAX_CACHE_BYTES = 10 * 2**30


class FeatureCache:
    """Shards are only ever added or removed whole, so several runs can share the cache without locks."""

    def __init__(self, graph_digest: str, shape: tuple[int, ...]) -> None:
        self._root = get_cache_directory("features")
        self._directory = self._root / graph_digest
        self._record_dtype = np.dtype([("digest", "V32"), ("features", np.float32, shape)])

    def find(self, digests: Sequence[bytes]) -> Iterator[tuple[bytes, FloatArray]]:
        """Yield the digest and the features of each of `digests` that is in the cache."""
        missing = set(digests)
        for path in sorted(self._directory.glob("*.npy")):
            try:
                shard = np.load(path, mmap_mode="r")
            except OSError, ValueError, EOFError:
                continue  # removed by another run, or truncated by a crash
            hits = {digest: row for row, digest in enumerate(shard["digest"].tolist()) if digest in missing}
            if hits:
                path.touch()
                missing.difference_update(hits)
                yield from ((digest, shard["features"][row]) for digest, row in hits.items())

    def add(self, digests: Sequence[bytes], features: FloatArray) -> None:
        shard = np.empty(len(digests), self._record_dtype)
        shard["digest"] = digests
        shard["features"] = features
        with (
            write_atomically(self._directory / f"{secrets.token_hex(8)}.npy") as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.save(file, shard)

    def get_slide_path(self, name: str) -> Path:
        """Return the path for one slide's features, which have no digests: they are too many to look up singly."""
        return self._directory / f"{name}.slide"

    def trim(self) -> None:
        """Remove the least recently used shards until the cache is within its size limit."""
        with suppress(OSError):  # another run is trimming
            paths = (path for path in self._root.glob("*/[!.]*") if path.suffix in (".npy", ".slide"))
            shards = sorted(((path.stat(), path) for path in paths), key=lambda shard: -shard[0].st_mtime)
            total_bytes = 0
            for status, path in shards:
                total_bytes += status.st_size
                if total_bytes > MAX_CACHE_BYTES:
                    path.unlink()
