"""Running an extractor's graph over the training patches."""

import copy
import hashlib
import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from onnx import ModelProto

from histozoo import graph
from histozoo.contract.components import FeatureExtractor
from histozoo.contract.fitting import Fitted, FloatArray, IntArray
from histozoo.contract.kinds import Kind, PatchShape
from histozoo.datasets.patches import Patches, release_pages
from histozoo.extraction.feature_cache import FeatureCache
from histozoo.extraction.graph_cache import load_or_build_graph
from histozoo.model.runner import Runner
from histozoo.model.sampling import MapSampler
from histozoo.slides.slide import Pixels
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import get_cache_directory
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.parallel import ordered_map
from histozoo.utils.progress import Monitor

RANK_BY_KIND = {Kind.VECTOR: 1, Kind.SET: 2, Kind.SEQUENCE: 2, Kind.IMAGE: 3}
PATCHES_PER_SHARD = 256
MPP_TOLERANCE_FACTOR = 1.4

logger = logging.getLogger(__name__)


def build_extractor_graph(extractor: FeatureExtractor, spec: PatchSpec) -> ModelProto:
    """Build the graph, and warn if tiles are outside the pixel sizes of pretraining. Cell patches are exempt."""
    min_mpp, max_mpp = extractor.pretrained_mpp() or (0, np.inf)
    if (
        spec.mpp
        and spec.channels == 3
        and not min_mpp / MPP_TOLERANCE_FACTOR <= spec.mpp <= max_mpp * MPP_TOLERANCE_FACTOR
    ):
        nearest_mpp = np.clip(spec.mpp, min_mpp, max_mpp)
        logger.warning(
            "The tiles have %.2g um/px, which is outside the range that the backbone was pretrained on. It may do "
            "better with --model-mpp %g.",
            spec.mpp,
            nearest_mpp,
        )
    return load_or_build_graph(extractor, PatchShape(spec.channels, *spec.size))


class Features:
    """The features of patches. Image features are computed on each read; other kinds once, and cached."""

    augment_patch: Callable[[Pixels, np.random.Generator], Pixels] | None = None
    sampler: MapSampler | None = None
    """Set if the features are sampled from maps of whole images, and so do not depend on the patches' pixels."""

    def __init__(self, extractor: FeatureExtractor, patches: Patches, monitor: Monitor) -> None:
        self.extractor = extractor
        self.patches = patches
        self.kind = extractor.kind
        patch = PatchShape(patches.spec.channels, *patches.spec.size)
        self.graph, self.digest = patches.get_or_compute(
            repr(extractor), lambda: _build_graph_with_digest(extractor, patches.spec)
        )
        self.shape = graph.feature_shape(self.graph)
        if len(self.shape) != RANK_BY_KIND[self.kind] or 0 in self.shape:
            raise HistozooError(
                f"The extractor {extractor.name} declares the kind '{self.kind}', but its graph gives features "
                f"of the shape {self.shape} (0 is a size that is not fixed). Please tell its author."
            )
        feature_count = self.shape[0 if self.kind is Kind.IMAGE else -1]
        self.names = extractor.get_column_names(patch, feature_count)
        if len(self.names) != feature_count:
            raise HistozooError(
                f"The extractor {extractor.name} names {len(self.names)} of its {feature_count} features."
            )
        # For the other kinds, the runner exists only during `compute`, since a network's runner holds much memory.
        self._runner = Runner(self.graph.SerializeToString()) if self.kind is Kind.IMAGE else None
        self.compute(monitor)

    def compute(self, monitor: Monitor) -> None:
        self._table = None if self.kind is Kind.IMAGE else self._compute_table(self.extractor.name, monitor)

    def compute_for_patches(self, patches: Patches, monitor: Monitor) -> Features:
        """Return the features that this extractor computes for other `patches` of the same size."""
        features_copy = copy.copy(self)
        features_copy.patches = patches
        features_copy.compute(monitor)
        return features_copy

    def with_augmentation(self, augment_patch: Callable[[Pixels, np.random.Generator], Pixels]) -> Features:
        """Return a copy of these image features that also applies `augment_patch` during augmentation."""
        features_copy = copy.copy(self)
        features_copy.augment_patch = augment_patch
        return features_copy

    def read(self, rows: IntArray, augment: np.random.Generator | None = None) -> FloatArray:
        if self._runner is None:
            assert self._table is not None
            return np.asarray(self._table[rows])
        pixels = np.asarray(self.patches.pixels[rows])
        if augment is not None:
            augmented_patches = (
                self.augment_patch(patch, augment) if self.augment_patch else patch for patch in pixels
            )
            pixels = np.stack([_apply_random_symmetry(patch, augment) for patch in augmented_patches])
        return self._runner.run_patches(pixels)[0]

    def read_selected(self, fitted: Fitted, rows: IntArray) -> FloatArray:
        """Return the features of `rows`, limited to the columns that the classifier `fitted` uses."""
        return self.read(rows) if fitted.used_features is None else self.read(rows)[:, list(fitted.used_features)]

    def _compute_table(self, name: str, monitor: Monitor) -> FloatArray:
        with tempfile.TemporaryFile(dir=get_cache_directory("scratch")) as file:
            table = np.memmap(file, np.float32, "w+", shape=(len(self.patches.labels), *self.shape))
        missing_rows: dict[bytes, list[int]] = defaultdict(list)
        for row, digest in enumerate(self.patches.digests):
            missing_rows[digest].append(row)
        cache = FeatureCache(self.digest, self.shape)
        for digest, features in cache.find(list(missing_rows)):
            table[missing_rows.pop(digest)] = features
        if not missing_rows:
            cache.trim()
            return table

        runner = self.patches.get_or_compute(self.digest, lambda: Runner(self.graph.SerializeToString()))
        digests = list(missing_rows)
        batch_size = runner.batch_size
        batches = [digests[start : start + batch_size] for start in range(0, len(digests), batch_size)]

        def extract_batch(batch: list[bytes]) -> tuple[list[bytes], FloatArray]:
            return batch, runner.run_patches(self.patches.pixels[[missing_rows[digest][0] for digest in batch]])[0]

        unsaved_digests: list[bytes] = []
        with monitor.stage(f"Computing {name} features", len(digests), "patch") as advance:
            for batch, values in ordered_map(extract_batch, batches):
                if not np.isfinite(values).all():
                    raise HistozooError(f"The extractor {name} gives NaN for a patch. Please tell its author.")
                for digest, features in zip(batch, values, strict=True):
                    table[missing_rows[digest]] = features
                unsaved_digests += batch
                if len(unsaved_digests) >= PATCHES_PER_SHARD or batch is batches[-1]:
                    cache.add(unsaved_digests, table[[missing_rows[digest][0] for digest in unsaved_digests]])
                    unsaved_digests.clear()
                    release_pages(self.patches.pixels)
                advance(len(batch))
        cache.trim()
        return table


def _build_graph_with_digest(extractor: FeatureExtractor, spec: PatchSpec) -> tuple[ModelProto, str]:
    network = build_extractor_graph(extractor, spec)
    return network, hashlib.sha256(network.SerializeToString(deterministic=True)).hexdigest()


def _apply_random_symmetry(patch: Pixels, rng: np.random.Generator) -> Pixels:
    """Apply one of a square's eight symmetries, or of a rectangle's four."""
    flip_y, flip_x, transpose = rng.integers(2, size=3)
    patch = patch[:: -1 if flip_y else 1, :: -1 if flip_x else 1]
    return patch.swapaxes(0, 1) if transpose and patch.shape[0] == patch.shape[1] else patch
