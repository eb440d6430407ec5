"""Cutting a dataset into patches, which are memory-mapped so that they need not fit in memory."""

import hashlib
import logging
import mmap
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import shapely
from cachetools import Cache, cached
from numpy.typing import NDArray

from histozoo.cells.contours import Cells
from histozoo.contract.components import CellDetector
from histozoo.contract.fitting import FitContext, IntArray
from histozoo.datasets.dataset import Dataset, Sample
from histozoo.datasets.duplicates import ImageHash, compute_image_hash, find_duplicate_pairs, merge_duplicate_groups
from histozoo.datasets.images import DatasetImages
from histozoo.datasets.patch_size import fit_patch_to_regions
from histozoo.datasets.planning import MIN_COVERAGE, MIN_PATCHES_PER_CLASS, choose_spec, make_grid, plan_tiles
from histozoo.datasets.whole_slides import SKIPPED_TILES_NOTE, TiledImages, WholeSlides, compute_sample_size
from histozoo.options.shared import DEFAULT_MAX_PATCHES, DataOptions
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.slides.slide import Pixels, Slide
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.files import get_cache_directory
from histozoo.utils.geometry import PatchSpec

logger = logging.getLogger(__name__)
_cache_lock = threading.Lock()  # patches are augmented in several threads


@dataclass(frozen=True)
class Patches:
    """The labelled patches of a dataset. Each array has one row for each patch."""

    dataset: Dataset
    spec: PatchSpec
    class_names: list[str]
    pixels: Pixels
    """`[N, H, W, C]`, mapped from a temporary file."""
    digests: list[bytes]
    boxes: NDArray[np.int64]
    """x, y, width and height of the part inside the image."""
    labels: IntArray
    images: IntArray
    """The index of the sample that the patch was cut from."""
    groups: IntArray | None
    group_names: list[str]
    image_group_ids: IntArray
    """An ID for each patch's image, which folds keep together. Duplicate images have the same ID."""
    patient_group_ids: IntArray | None
    """An ID for each patch's group, or None without groups. Groups that share a duplicate image have the same ID."""
    image_hashes: list[ImageHash]
    warnings: list[str]
    card_fields: dict[str, Any] = field(default_factory=dict)
    """The card fields that describe how the patches were extracted."""
    detector_digest: str = ""
    """A hash of the detector's plugin."""
    collect_fully_annotated: Callable[[], FullyAnnotatedCells | None] | None = None
    """Must cache its result. Only evaluation needs it."""
    has_class_priors: bool = False
    """True if these are all cells of fully annotated regions, so that their class frequencies are representative."""
    fine_tune: Callable[[IntArray, FitContext], Patches] | None = None
    """For a trainable detector: returns the same rows, segmented after fine-tuning on the images of some rows."""
    cell_source: CellSource | None = None
    """For cells of larger images: where dense features are sampled."""
    whole_slides: WholeSlides | None = None
    """All tiles of the images, if images with one label each were tiled."""
    cache: Cache[Hashable, Any] = field(default_factory=lambda: Cache(maxsize=0))
    """For augmented patches and extractor graphs; by default it stores nothing. Share it only within one `spec`."""

    def get_or_compute[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        return cached(self.cache, key=lambda: key, lock=_cache_lock)(compute)()

    @property
    def fully_annotated(self) -> FullyAnnotatedCells | None:
        return self.collect_fully_annotated() if self.collect_fully_annotated else None

    @property
    def has_pixels(self) -> bool:
        """False for tiles that were read from feature files."""
        return bool(self.pixels.shape[1])

    def apply_fine_tuning(self, rows: IntArray, context: FitContext) -> Patches:
        return self.fine_tune(rows, context) if self.fine_tune else self

    def list_fingerprints(self) -> list[str | None]:
        """Return the fingerprint of each image that was tiled under one label, or None."""
        slides = self.whole_slides
        return [slides.get_fingerprint(index) if slides else None for index in range(len(self.dataset.samples))]

    @cached_property
    def areas(self) -> NDArray[np.int64]:
        return self.boxes[:, 2:].prod(axis=1)

    @property
    def group_ids(self) -> IntArray:
        """The IDs that cross-validation must not split: group IDs, or image IDs if there are no groups."""
        return self.image_group_ids if self.patient_group_ids is None else self.patient_group_ids

    @cached_property
    def region_group_ids(self) -> IntArray | None:
        """For tiles of annotated slides, an ID for each connected region."""
        if not any(sample.regions for sample in self.dataset.samples):
            return None
        region_ids = np.empty(len(self.labels), np.intp)
        region_count = 0
        centres = np.asarray(shapely.points(self.boxes[:, :2] + self.boxes[:, 2:] / 2))
        for image, label in np.unique(np.c_[self.images, self.labels], axis=0).tolist():
            parts = shapely.get_parts(self.dataset.samples[image].regions[self.class_names[label]])
            in_class = (self.images == image) & (self.labels == label)
            region_ids[in_class] = region_count + shapely.STRtree(parts).nearest(centres[in_class])
            region_count += len(parts)
        return region_ids


@dataclass(frozen=True)
class CellSource:
    images: DatasetImages
    detector: CellDetector
    cells: Sequence[Cells]
    """The cells of each image, in the order of the patches."""


@dataclass(frozen=True)
class FullyAnnotatedCells:
    """Every cell that was detected in the fully annotated regions."""

    patches: Patches
    """Only `pixels`, `boxes` and `images` are valid."""
    manual_counts: dict[int, Counter[str | None]]
    """For each fully annotated image, the number of annotations by class."""
    matched_counts: dict[int, int]
    """For each such image, the number of annotations that match a detection, one to one."""
    matched_labels: list[str]
    """For each patch, the class of the annotation that it matches, or an empty string."""
    match_radius_text: str
    error_examples: NDArray[np.int64]
    """A few rows per image: its index, 1 for a missed cell or 0 for a spurious one, and x and y."""
    error_pixels: Pixels


PatchSource = Callable[[int, CalibratedSlide], Iterable[tuple[Pixels, Sequence[int]]]]


def cut_patches(
    dataset: Dataset, options: DataOptions, spec: PatchSpec | None = None, for_training: bool = True
) -> Patches:
    """Cut every image with the grid that inference uses, for a new model or for one with this `spec`."""
    samples = dataset.samples
    images = DatasetImages.from_samples(samples, options, spec)
    size_warnings = []
    if spec is None:
        spec = default_spec = choose_spec(dataset, *images.read_sizes_and_mpps(), options)
        if dataset.is_annotated and not options.patch_size:
            spec = fit_patch_to_regions(images, spec, MIN_PATCHES_PER_CLASS if for_training else 1)
        if spec != default_spec:
            size_warnings.append(
                f"The patches have {spec.width} px, because too few of {default_spec.width} px fit in the annotated "
                "regions. --patch-size sets another size, and --pixels gives finer outlines."
            )
        spec = images.add_calibration(spec)
    max_count = options.max_patches or (
        DEFAULT_MAX_PATCHES if dataset.is_annotated else compute_sample_size(len(samples))
    )
    plans = images.map_images(
        "Choosing tiles",
        lambda index, slide: plan_tiles(samples[index], slide, make_grid(samples[index], slide, spec), max_count),
    )
    planned_classes = {label for plan in plans for label in plan.labels}
    if missing_classes := sorted({label for sample in samples for label in sample.regions} - planned_classes):
        raise HistozooError(
            f"No region of {', '.join(missing_classes)} covers {MIN_COVERAGE:.0%} of a {spec.width} px patch inside "
            "its slide. Draw larger regions, lower --patch-size, train with --pixels, or check that the annotations "
            "belong to these slides."
        )

    def iter_patches(index: int, slide: Slide) -> Iterator[tuple[Pixels, Sequence[int]]]:
        grid = make_grid(samples[index], slide, spec)
        for row, column in plans[index].grid_indices.tolist():
            left, right = grid.x_edges[column : column + 2]
            top, bottom = grid.y_edges[row : row + 2]
            yield grid.extract_patch(row, column), (left, top, right - left, bottom - top)

    warnings = list_limit_warnings(sum(plan.skipped_count for plan in plans), max_count)
    if for_training and not dataset.is_annotated:
        warnings = [f"{warning} {SKIPPED_TILES_NOTE}" for warning in warnings]
    if empty_names := [sample.path.name for sample, plan in zip(samples, plans, strict=True) if not plan.labels]:
        warnings.append(f"No region covers a patch of these slides:{format_bullets(empty_names, 5)}")
    labels = [plan.labels for plan in plans]
    patches = collect_patches(dataset, images, spec, labels, iter_patches, size_warnings + warnings)
    is_tiled = not dataset.is_annotated and any(len(plan.areas) > 1 for plan in plans)
    return replace(patches, whole_slides=TiledImages(images, spec, plans)) if is_tiled else patches


def collect_patches(
    dataset: Dataset,
    images: DatasetImages,
    spec: PatchSpec,
    labels: Sequence[list[str]],
    iter_patches: PatchSource,
    warnings: list[str],
) -> Patches:
    """Store and label patches. `iter_patches` yields the pixels and the box for each of an image's `labels`."""
    pixels, digests, boxes, hashes = store_patches(images, spec, list(map(len, labels)), iter_patches)
    duplicates = find_duplicate_pairs(hashes)
    return build_patches(
        dataset,
        labels,
        duplicates,
        warnings,
        spec=spec,
        pixels=pixels,
        digests=digests,
        boxes=boxes,
        image_hashes=hashes,
    )


def build_patches(
    dataset: Dataset,
    labels: Sequence[list[str]],
    duplicates: list[tuple[int, int]],
    warnings: list[str],
    **patch_fields: Any,
) -> Patches:
    """Add classes and groups to `patch_fields`. `duplicates` has the index pairs of identical images."""
    samples = dataset.samples
    counts = list(map(len, labels))
    class_names, label_indices = np.unique(
        [label for image_labels in labels for label in image_labels], return_inverse=True
    )
    image_indices = np.repeat(np.arange(len(samples)), counts)
    group_names, groups = np.unique([sample.group or "" for sample in samples], return_inverse=True)
    warnings = dataset.warnings + warnings + _list_duplicate_warnings(samples, duplicates)
    for warning in warnings:
        logger.warning(warning)
    return Patches(
        dataset=dataset,
        class_names=class_names.tolist(),
        labels=label_indices,
        images=image_indices,
        groups=groups[image_indices] if dataset.grouping else None,
        group_names=group_names.tolist(),
        image_group_ids=merge_duplicate_groups(np.arange(len(samples)), duplicates)[image_indices],
        patient_group_ids=merge_duplicate_groups(groups, duplicates)[image_indices] if dataset.grouping else None,
        warnings=warnings,
        **patch_fields,
    )


def store_patches(
    images: DatasetImages, spec: PatchSpec, counts: Sequence[int], iter_patches: PatchSource
) -> tuple[Pixels, list[bytes], NDArray[np.int64], list[ImageHash]]:
    """Write the patches to a temporary file. Return their pixels, digests and boxes, and each image's hash."""
    first_rows = np.cumsum([0, *counts]).tolist()
    lock = threading.Lock()
    digests = [b""] * sum(counts)
    boxes = np.empty((sum(counts), 4), np.int64)
    with tempfile.TemporaryFile(dir=get_cache_directory("scratch")) as file:

        def store_image(index: int, slide: CalibratedSlide) -> ImageHash:
            for row, (pixels, box) in enumerate(iter_patches(index, slide), start=first_rows[index]):
                content = pixels.tobytes()
                digests[row] = hashlib.sha256(content).digest()
                boxes[row] = box
                with lock:
                    file.seek(row * len(content))
                    file.write(content)
            return compute_image_hash(slide.raw_view)

        image_hashes = images.map_images("Reading images", store_image)
        file.truncate(max(file.seek(0, os.SEEK_END), 1))  # an empty file cannot be mapped
        file.flush()
        return (
            np.memmap(file, np.uint8, "r", shape=(len(boxes), *spec.size, spec.channels)),
            digests,
            boxes,
            image_hashes,
        )


def release_pages(pixels: Pixels) -> None:
    """Release the resident pages of memory-mapped `pixels`, which would otherwise count as the job's memory."""
    if isinstance(pixels.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        pixels.base.madvise(mmap.MADV_DONTNEED)


def list_limit_warnings(skipped_count: int, max_count: int) -> list[str]:
    if not skipped_count:
        return []
    return [f"{skipped_count:,} patches beyond {max_count:,} of a class in one image are left out (see --max-patches)."]


def _list_duplicate_warnings(samples: Sequence[Sample], duplicates: Sequence[tuple[int, int]]) -> list[str]:
    warnings = []
    for attribute, advice in (("label", "Check which is right"), ("group", "Folds treat such groups as one")):
        conflicts = [
            " and ".join(f"{samples[index].path} ({getattr(samples[index], attribute)})" for index in pair)
            for pair in duplicates
            if getattr(samples[pair[0]], attribute) != getattr(samples[pair[1]], attribute)
        ]
        if conflicts:
            warnings.append(f"The same image appears under two {attribute}s. {advice}:{format_bullets(conflicts)}")
    return warnings
