"""Every tissue tile of images that have one label each. Their patches are only a sample."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from histozoo.contract.fitting import FloatArray, IntArray
from histozoo.datasets.images import DatasetImages
from histozoo.datasets.planning import TilePlan, make_grid
from histozoo.options.shared import DEFAULT_MAX_PATCHES
from histozoo.slides.fingerprint import compute_fingerprint
from histozoo.slides.slide import Pixels
from histozoo.utils.geometry import PatchSpec

TOTAL_SAMPLE_SIZE = 20_000
MIN_TILES_PER_SLIDE = 50
SKIPPED_TILES_NOTE = "They still count towards their image's class."


def compute_sample_size(slide_count: int) -> int:
    """Return the number of training tiles per slide. More slides are more informative than more tiles of one."""
    return min(max(TOTAL_SAMPLE_SIZE // slide_count, MIN_TILES_PER_SLIDE), DEFAULT_MAX_PATCHES)


class WholeSlides(ABC):
    """A slide's tiles have a fixed order: first its patches, and then the tiles that were not sampled."""

    @abstractmethod
    def get_areas(self, image: int) -> FloatArray:
        """Return the area of each tile, as a fraction of a full tile."""

    @abstractmethod
    def compute_digest(self, image: int) -> bytes:
        """Hash what determines the skipped tiles, apart from the pixels of the patches."""

    @abstractmethod
    def get_fingerprint(self, image: int) -> str | None:
        """Return the fingerprint of the slide's files, as a result records it, or None if it is unknown."""

    @abstractmethod
    def iter_skipped_tiles(self, image: int, batch_size: int) -> Iterator[np.ndarray]:
        """Yield the tiles that are not patches, `batch_size` at a time."""


@dataclass(frozen=True)
class TiledImages(WholeSlides):
    images: DatasetImages
    spec: PatchSpec
    plans: Sequence[TilePlan]
    _fingerprints: dict[int, str] = field(default_factory=dict)

    def get_areas(self, image: int) -> FloatArray:
        return self.plans[image].areas

    def compute_digest(self, image: int) -> bytes:
        grid_indices = self.plans[image].skipped_indices
        if not len(grid_indices):
            return b""
        return hashlib.sha256(self.get_fingerprint(image).encode() + grid_indices.tobytes()).digest()

    def get_fingerprint(self, image: int) -> str:
        if image not in self._fingerprints:
            with self.images.open_image(image) as slide:
                self._fingerprints[image] = compute_fingerprint(slide)
        return self._fingerprints[image]

    def iter_skipped_tiles(self, image: int, batch_size: int) -> Iterator[Pixels]:
        grid_indices = self.plans[image].skipped_indices
        if not len(grid_indices):
            return
        with self.images.open_image(image) as slide:
            grid = make_grid(self.images.samples[image], slide, self.spec)
            grid.prepare_cache()
            for start in range(0, len(grid_indices), batch_size):
                batch_indices = grid_indices[start : start + batch_size].tolist()
                yield np.stack([grid.extract_patch(row, column) for row, column in batch_indices])


def find_patch_rows(images: NDArray[np.intp], image: int) -> IntArray:
    """Return the rows of the patches of `image`, which are contiguous."""
    return np.arange(*np.searchsorted(images, [image, image + 1]))
