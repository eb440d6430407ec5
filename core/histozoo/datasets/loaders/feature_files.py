"""Labelled slides as HDF5 files of features, in the layout of CLAM and TRIDENT, in place of their pixels."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histozoo.contract.fitting import FloatArray, IntArray
from histozoo.datasets.dataset import Dataset
from histozoo.datasets.duplicates import HASH_IMAGE_SIZE, ImageHash
from histozoo.datasets.patches import Patches, build_patches, list_limit_warnings
from histozoo.datasets.whole_slides import SKIPPED_TILES_NOTE, WholeSlides, compute_sample_size
from histozoo.options.shared import DataOptions
from histozoo.results.embeddings import Embedding, read_embedding
from histozoo.results.feature_writers.registry import HDF5
from histozoo.utils.errors import HistozooError, UsageError, format_bullets
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.limits import MAX_PATCH_SIZE_PX

VALUES_PER_READ = 2**21


@dataclass(frozen=True)
class _FeatureFile:
    path: Path
    record: Embedding | None
    provenance: dict[str, Any]
    """The settings that must be equal in all the files."""
    digest: bytes
    sampled_rows: IntArray
    """The rows that serve as patches, in ascending order."""
    features: FloatArray
    boxes: NDArray[np.int64]
    areas: FloatArray


@dataclass(frozen=True)
class FeatureFiles(WholeSlides):
    files: Sequence[_FeatureFile]

    @property
    def patch_features(self) -> FloatArray:
        return np.concatenate([file.features for file in self.files])

    @property
    def extractor(self) -> dict[str, Any] | None:
        """The extractor's name and settings, if `embed --extractor` wrote the files."""
        record = self.files[0].record
        extractor = record and record.settings.get("extractor")
        return extractor if record and isinstance(extractor, dict) and extractor["name"] == record.model else None

    def get_areas(self, image: int) -> FloatArray:
        return self.files[image].areas

    def compute_digest(self, image: int) -> bytes:
        return self.files[image].digest

    def get_fingerprint(self, image: int) -> str | None:
        record = self.files[image].record
        return record.run.slide_fingerprint if record and record.run else None

    def iter_skipped_tiles(self, image: int, batch_size: int) -> Iterator[FloatArray]:
        file = self.files[image]
        with _open_hdf5(file.path) as content:
            for rows, block in _iter_blocks(content["features"]):
                yield block[~np.isin(rows, file.sampled_rows)]


def read_feature_files(dataset: Dataset, options: DataOptions) -> Patches:
    """Read every file once, to validate it and to sample the tiles that the classifier is trained on."""
    HDF5.check_installed()
    if options.has_patch_options:
        raise UsageError("The tiles of .h5 files are cut already. Leave out --patch-size, --model-mpp and --resize.")
    samples = dataset.samples
    files = list[_FeatureFile]()
    error_messages = []
    max_count = options.max_patches or compute_sample_size(len(samples))
    with options.monitor.stage("Reading features", len(samples), "file") as advance:
        for sample in samples:
            try:
                files.append(_read_feature_file(sample.path, max_count))
            except HistozooError as error:
                error_messages.append(str(error))
            advance(1)
    if error_messages:
        raise HistozooError(
            f"{len(error_messages)} of {len(samples)} files cannot be used:{format_bullets(error_messages)}"
        )
    first_file = files[0]
    for file in files:
        if differing_keys := [
            key
            for key in first_file.provenance | file.provenance
            if file.provenance.get(key) != first_file.provenance.get(key)
        ]:
            key = differing_keys[0]
            raise HistozooError(
                f"{first_file.path} and {file.path} differ in their {key}: "
                f"{first_file.provenance.get(key, 'none')} and {file.provenance.get(key, 'none')}. "
                "Make the features of all slides in one way."
            )
    slides = FeatureFiles(files)
    patch_size = int(np.clip(first_file.boxes[:, 2].max(), 1, MAX_PATCH_SIZE_PX))
    skipped_count = sum(len(file.areas) - len(file.sampled_rows) for file in files)
    warnings = [f"{warning} {SKIPPED_TILES_NOTE}" for warning in list_limit_warnings(skipped_count, max_count)]
    if incomplete_paths := [str(file.path) for file in files if file.record and file.record.status == "incomplete"]:
        warnings.append(
            f"Parts of these slides could not be read, and have no features:{format_bullets(incomplete_paths, 5)}"
        )
    first_index_by_digest: dict[bytes, int] = {}
    pairs = [(first_index_by_digest.setdefault(file.digest, index), index) for index, file in enumerate(files)]
    return build_patches(
        dataset,
        [[str(sample.label)] * len(file.sampled_rows) for sample, file in zip(samples, files, strict=True)],
        [pair for pair in pairs if pair[0] != pair[1]],
        warnings,
        spec=(first_file.record and first_file.record.patch) or PatchSpec(height=patch_size, width=patch_size),
        pixels=np.empty((sum(len(file.sampled_rows) for file in files), 0, 0, 3), np.uint8),
        digests=[hashlib.sha256(row.tobytes()).digest() for file in files for row in file.features],
        boxes=np.concatenate([file.boxes for file in files]),
        image_hashes=[_get_image_hash(file.record) for file in files],
        whole_slides=slides,
    )


def _get_image_hash(record: Embedding | None) -> ImageHash:
    """Return the hash in `record`, or else that of a blank image, which matches nothing."""
    if record is None or len(record.image_sketch) != HASH_IMAGE_SIZE**2:
        return ImageHash(None, np.zeros((HASH_IMAGE_SIZE, HASH_IMAGE_SIZE), np.float32))
    return ImageHash(
        record.image_digest, np.array(record.image_sketch, np.float32).reshape(HASH_IMAGE_SIZE, HASH_IMAGE_SIZE)
    )


@contextmanager
def _open_hdf5(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as content:
            for name in ("features", "coords"):
                # Links, virtual and external data would make us read other files than the one that was given.
                is_hard_link = isinstance(content.get(name, getlink=True), h5py.HardLink)
                dataset = content[name] if is_hard_link else None
                if not isinstance(dataset, h5py.Dataset) or dataset.is_virtual or dataset.external:
                    raise HistozooError(f"{path} holds no '{name}'. Give files of `histozoo embed`, CLAM or TRIDENT.")
            yield content
    except (OSError, TypeError, ValueError) as error:
        raise HistozooError(
            f"{path} is not an HDF5 file of features, or is damaged ({error}). Make it again."
        ) from None


def _iter_blocks(features: Any) -> Iterator[tuple[IntArray, FloatArray]]:
    rows_per_block = max(VALUES_PER_READ // features.shape[1], 1)
    for start in range(0, len(features), rows_per_block):
        with np.errstate(over="ignore"):
            block = np.ascontiguousarray(features[start : start + rows_per_block], np.float32)
        yield np.arange(start, start + len(block)), block


def _read_feature_file(path: Path, max_count: int) -> _FeatureFile:
    with _open_hdf5(path) as content:
        features = content["features"]
        coords = content["coords"]
        if features.ndim != 2 or features.dtype.kind not in "fiu" or coords.shape != (len(features), 2):
            raise HistozooError(
                f"{path} has features of the shape {list(features.shape)} and coords of {list(coords.shape)}. "
                "Give a row of numbers, and x and y, for each tile."
            )
        if not features.size:
            raise HistozooError(f"{path} holds no tile. Leave the slide out, or check its tissue mask.")
        tile_count = len(features)
        digest = hashlib.sha256()
        sampled_blocks = []
        sampled_rows = np.sort(np.random.default_rng(0).permutation(tile_count)[:max_count])
        for rows, block in _iter_blocks(features):
            if not np.isfinite(block).all():
                raise HistozooError(f"{path} has features that are NaN or infinite. Make it again.")
            digest.update(block.data)
            sampled_blocks.append(block[np.isin(rows, sampled_rows)])
        record = read_embedding(HDF5, path)
        attributes = coords.attrs
        if record and record.was_trained_on:
            raise HistozooError(
                f"{path} holds features that {record.model} has learnt from this slide's label, so a score would mean "
                "nothing. Use `histozoo embed --extractor`, or give the slides themselves."
            )
        provenance = {
            "number of features": features.shape[1],
            "encoder": str(features.attrs.get("encoder", "unknown")),
            "settings": record and (record.settings, record.patch),
            "magnification": None if record else str(attributes.get("target_magnification", "unknown")),
            **(record.run.shared_settings if record and record.run else {}),
        }
        corners = np.asarray(coords, np.int64)
        width = int(attributes.get("patch_size_level0", attributes.get("patch_size", 1)))
        size = np.array([width, int(attributes.get("patch_height_level0", width))]).clip(1)
        slide_size = np.array([attributes.get(key, np.inf) for key in ("level0_width", "level0_height")], float)
        boxes = np.c_[corners, np.clip(slide_size - corners, 1, size)].astype(np.int64)
        stride_fraction = 1 - float(attributes.get("overlap", 0)) / max(float(attributes.get("patch_size", np.inf)), 1)
        areas = (boxes[:, 2:].prod(axis=1) / size.prod() * np.clip(stride_fraction, 0.01, 1) ** 2).astype(np.float32)
    areas = np.r_[areas[sampled_rows], np.delete(areas, sampled_rows)]
    return _FeatureFile(
        path,
        record,
        provenance,
        digest.digest(),
        sampled_rows,
        np.concatenate(sampled_blocks),
        boxes[sampled_rows],
        areas,
    )
