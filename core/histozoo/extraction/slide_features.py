"""The features of every tile of labelled slides, stored on disk and read a block at a time."""

import hashlib
import math
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import IO

import numpy as np

from histozoo.contract.fitting import FloatArray
from histozoo.contract.kinds import Kind
from histozoo.datasets.whole_slides import WholeSlides, find_patch_rows
from histozoo.extraction.feature_cache import FeatureCache
from histozoo.extraction.features import Features
from histozoo.model.runner import Runner
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import get_cache_directory, write_atomically
from histozoo.utils.parallel import ordered_map
from histozoo.utils.progress import Monitor

BLOCK_BYTES = 2**23


class SlideFeatures:
    """The file is read and not mapped, since mapped pages would count as the job's memory."""

    def __init__(self, features: Features, slides: WholeSlides, monitor: Monitor) -> None:
        self.features = features
        self.slides = slides
        self._monitor = monitor
        self._lock = threading.Lock()
        self._tile_bytes = 4 * math.prod(features.shape)
        self._tiles_per_block = max(BLOCK_BYTES // self._tile_bytes, 1)
        patch_counts = np.bincount(features.patches.images)
        self.unsampled_tile_counts = (
            np.array([len(slides.get_areas(image)) for image in range(len(patch_counts))]) - patch_counts
        )
        """For each slide, the number of tiles that are not among the sampled patches."""

    def read(self, image: int) -> Iterator[FloatArray]:
        """Yield the features of a slide's tiles, in the order of `WholeSlides`."""
        rows = find_patch_rows(self.features.patches.images, image)
        for start in range(0, len(rows), self._tiles_per_block):
            yield self.features.read(rows[start : start + self._tiles_per_block])
        tile_count = int(self.unsampled_tile_counts[image])
        if not tile_count:
            return
        if self.features.kind is Kind.IMAGE:  # as large as the slide itself
            yield from self._iter_extracted_blocks(image, Runner(self.features.graph.SerializeToString()))
            return
        with self._lock:
            file = self._file
            tile_offset = int(self.unsampled_tile_counts[:image].sum())
        for start in range(0, tile_count, self._tiles_per_block):
            block = np.empty((min(self._tiles_per_block, tile_count - start), *self.features.shape), np.float32)
            with self._lock:
                file.seek((tile_offset + start) * self._tile_bytes)
                file.readinto(block.data)  # type: ignore[attr-defined]
            yield block

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=get_cache_directory("scratch"))  # noqa: SIM115
        weakref.finalize(self, file.close)
        features = self.features
        runner = Runner(features.graph.SerializeToString()) if features.patches.has_pixels else None
        stage_name = f"{features.extractor.name} features of all tiles"
        with self._monitor.stage(stage_name, int(self.unsampled_tile_counts.sum()), "tile") as advance:
            for image in np.flatnonzero(self.unsampled_tile_counts).tolist():
                if runner is None:
                    file.writelines(
                        block.tobytes() for block in self.slides.iter_skipped_tiles(image, self._tiles_per_block)
                    )
                    advance(int(self.unsampled_tile_counts[image]))
                    continue
                # A finished slide is kept in the cache, so that another run, or an interrupted one, finds it.
                patch_digests = b"".join(
                    features.patches.digests[row] for row in find_patch_rows(features.patches.images, image)
                )
                name = hashlib.sha256(self.slides.compute_digest(image) + patch_digests).hexdigest()
                cache = FeatureCache(features.digest, features.shape)
                path = cache.get_slide_path(name)
                size_bytes = int(self.unsampled_tile_counts[image]) * self._tile_bytes
                if not (path.exists() and path.stat().st_size == size_bytes):
                    with write_atomically(path) as temporary_path, temporary_path.open("wb") as cache_file:
                        for block in self._iter_extracted_blocks(image, runner):
                            cache_file.write(block.data)
                            advance(len(block))
                else:
                    advance(int(self.unsampled_tile_counts[image]))
                with path.open("rb") as cache_file:
                    shutil.copyfileobj(cache_file, file)
                with suppress(OSError):
                    path.touch()
                cache.trim()
        return file

    def _iter_extracted_blocks(self, image: int, runner: Runner) -> Iterator[FloatArray]:
        for values, *_ in ordered_map(runner.run_patches, self.slides.iter_skipped_tiles(image, runner.batch_size)):
            if not np.isfinite(values).all():
                name = self.features.extractor.name
                raise HistozooError(f"The extractor {name} gives NaN for a patch. Please tell its author.")
            yield np.ascontiguousarray(values)
