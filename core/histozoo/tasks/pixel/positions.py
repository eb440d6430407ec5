"""Sampling labelled positions. They are in full-resolution pixels, so all methods get the same rows and folds."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.regions import find_row_crossings
from histozoo.contract.fitting import IntArray
from histozoo.datasets.dataset import Dataset, Sample
from histozoo.datasets.duplicates import ImageHash, compute_image_hash, find_duplicate_pairs
from histozoo.datasets.images import DatasetImages
from histozoo.datasets.patches import Patches, build_patches
from histozoo.datasets.planning import MAX_UNTILED_IMAGE_PX, compute_median_mpp
from histozoo.options.shared import DEFAULT_MAX_PATCHES, DataOptions
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import PatchSpec, Size

DEFAULT_MPP = 1.0
MIN_IMAGE_SIZE_PX = 64  # the default pixel size does not reduce the largest image below this
POSITIONS_PER_CLASS = 4000
MIN_FULL_COVERAGE = 0.5  # if this fraction of the images is labelled, the labelled areas are the class priors
# In a large region, positions are clustered in blocks, which limits the number of windows to compute.
BLOCK_SIZE_PX = 512
POSITIONS_PER_BLOCK = 30
MIN_BLOCK_COUNT = 8
CANDIDATE_COUNT = 200_000
SINGLE_REGION_SEGMENT_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class PixelPatches(Patches):
    """Each row is one labelled pixel, whose x and y are in `boxes`. `pixels` is empty.

    `spec` has the calibration and the default pixel size. The window depends on the extractor: see `choose_window`.
    """

    options: DataOptions
    image_sizes: list[Size]
    image_mpp: float | None
    """The median pixel size of the images."""
    part_ids: IntArray
    """An ID for each row's connected region or scribble."""
    pixel_areas: NDArray[np.float64]
    """The area of one pixel of each image, in um2, or 1 without a pixel size."""
    row_areas: NDArray[np.float64]
    """The labelled area that each row represents, in the same unit."""
    is_fully_labelled: bool

    @property
    def has_pixels(self) -> bool:
        """True, since windows are read from the images on demand."""
        return True

    @cached_property
    def region_group_ids(self) -> IntArray:
        return self.part_ids


class Runs(NamedTuple):
    """The pixels of a region as horizontal runs, sorted by row. Their size grows with its perimeter, not its area."""

    rows: IntArray
    starts: IntArray
    stops: IntArray
    parts: IntArray
    """The index of each run's connected part."""

    def clip(self, left: int, top: int, right: int, bottom: int) -> Runs:
        """Return the runs inside a box, relative to its top left corner."""
        band = slice(*self.rows.searchsorted([top, bottom]))
        starts = self.starts[band].clip(left, right) - left
        stops = self.stops[band].clip(left, right) - left
        return Runs(*(values[stops > starts] for values in (self.rows[band] - top, starts, stops, self.parts[band])))


def find_runs(region: BaseGeometry, size: Size) -> Runs:
    """Return the pixels of an image of `size` whose centres are in `region`."""
    rows, columns, parts = find_row_crossings(region, size, 1)
    entries, exits = np.lexsort((columns, parts, rows)).reshape(-1, 2).T
    return Runs(rows[entries], columns[entries], columns[exits], parts[entries])


def sample_pixel_patches(dataset: Dataset, options: DataOptions, spec: PatchSpec | None = None) -> PixelPatches:
    """Sample the labelled positions of `dataset`, for a new model or for one with this `spec`."""
    images = DatasetImages.from_samples(dataset.samples, options, spec)
    sizes, mpps = images.read_sizes_and_mpps()
    if not spec:
        model_mpp = options.model_mpp or _choose_mpp(compute_median_mpp(dataset, mpps, None), sizes)
        spec = images.add_calibration(PatchSpec(height=BLOCK_SIZE_PX, width=BLOCK_SIZE_PX, mpp=model_mpp))
    hashes = images.map_images("Reading images", lambda _, slide: compute_image_hash(slide.raw_view))
    return build_pixel_patches(dataset, options, spec, sizes, mpps, hashes)


def build_pixel_patches(
    dataset: Dataset,
    options: DataOptions,
    spec: PatchSpec,
    sizes: list[Size],
    mpps: Sequence[float | None],
    hashes: list[ImageHash],
) -> PixelPatches:
    """Sample the positions without opening an image. `sizes`, `mpps` and `hashes` have one entry for each image."""
    image_mpp = compute_median_mpp(dataset, mpps, spec.mpp)
    samples = [_clip_regions(sample, size) for sample, size in zip(dataset.samples, sizes, strict=True)]
    class_names = sorted({label for sample in dataset.samples for label in sample.labels})
    pixel_areas = np.square([mpp or 1.0 for mpp in mpps])
    areas = np.array([[getattr(sample.regions.get(name), "area", 0) for name in class_names] for sample in samples])
    areas = areas * pixel_areas[:, None]
    total_area = pixel_areas @ np.prod(sizes, axis=1)
    is_fully_labelled = dataset.is_annotated and bool(areas.sum() >= MIN_FULL_COVERAGE * total_area)
    # A short scribble that corrects an error must count, even next to a large region of its class.
    area_exponent = 1 if is_fully_labelled else 0.5
    counts = _allocate_positions(areas**area_exponent, options.max_patches)

    rng = np.random.default_rng(0)
    labels: list[list[str]] = [[] for _ in samples]
    all_positions = [np.empty((0, 3), np.int64)]
    row_areas: list[float] = []
    part_count = 0
    for image, label in np.argwhere(areas > 0).tolist():
        region = samples[image].regions[class_names[label]]
        block_size = BLOCK_SIZE_PX * (spec.mpp or 1) / (mpps[image] or 1)
        positions = sample_positions(region, sizes[image], int(counts[image, label]), area_exponent, block_size, rng)
        if len(positions) and np.count_nonzero(areas[:, label]) == 1 and not np.ptp(positions[:, 2]):
            positions[:, 2] = _split_into_segments(positions[:, :2])
        positions[:, 2] += part_count
        part_count = int(positions[:, 2].max(initial=part_count)) + 1
        all_positions.append(positions)
        labels[image] += [class_names[label]] * len(positions)
        row_areas += [areas[image, label] / max(len(positions), 1)] * len(positions)
    if missing_classes := sorted(set(class_names).difference(*labels)):
        raise HistozooError(
            f"No annotation of {', '.join(missing_classes)} covers a pixel of its image. Check that the annotations "
            "belong to these images, and that annotations of different classes do not coincide."
        )
    positions = np.concatenate(all_positions)
    keys = (f"{image_hash.digest} {mpp}" for image_hash, mpp in zip(hashes, mpps, strict=True))
    row_keys = [key for key, image_labels in zip(keys, labels, strict=True) for _ in image_labels]
    patches = build_patches(
        replace(dataset, samples=samples),
        labels,
        find_duplicate_pairs(hashes),
        [],
        spec=spec,
        pixels=np.empty((len(positions), 0, 0, 3), np.uint8),
        digests=[
            hashlib.sha256(f"{key} {x} {y}".encode()).digest()
            for key, (x, y, _) in zip(row_keys, positions.tolist(), strict=True)
        ],
        boxes=np.c_[positions[:, :2], np.ones((len(positions), 2), np.int64)],
        image_hashes=hashes,
    )
    return PixelPatches(
        **vars(patches),
        options=options,
        image_sizes=sizes,
        image_mpp=image_mpp,
        part_ids=positions[:, 2],
        pixel_areas=pixel_areas,
        row_areas=np.array(row_areas),
        is_fully_labelled=is_fully_labelled,
    )


def sample_positions(
    region: BaseGeometry, size: Size, count: int, area_exponent: float, block_size: float, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Return the x, y and part index of up to `count` distinct pixels of `region`, in an image of `size`.

    Each connected part is drawn with a probability proportional to its area to the power of `area_exponent`.
    """
    rows, starts, stops, parts = find_runs(region, size)
    lengths = stops - starts
    if not lengths.any():
        return np.empty((0, 3), np.int64)
    part_areas = np.bincount(parts, lengths).clip(1)
    weights = lengths * part_areas[parts] ** (area_exponent - 1.0)

    def draw_positions(draw_count: int, run_weights: NDArray[np.float64]) -> NDArray[np.int64]:
        runs = rng.choice(len(run_weights), draw_count, p=run_weights / run_weights.sum())
        return np.c_[starts[runs] + rng.integers(lengths[runs]), rows[runs], parts[runs]]

    def compute_block_ids(positions: NDArray[np.int64]) -> NDArray[np.float64]:
        return (positions[:, :2] // block_size) @ np.array([1, 2**24])

    positions = draw_positions(count, weights)
    # Clustering would drop most of the scribbles on a large slide, so they are exempt.
    is_scribble = (part_areas < block_size**2) & (area_exponent < 1)
    is_clustered = ~is_scribble[positions[:, 2]]
    block_ids = np.unique(compute_block_ids(positions[is_clustered]))
    max_block_count = max(count // POSITIONS_PER_BLOCK, MIN_BLOCK_COUNT)
    if len(block_ids) > max_block_count:
        candidates = np.r_[draw_positions(CANDIDATE_COUNT, weights * ~is_scribble[parts]), positions[is_clustered]]
        is_selected = np.isin(compute_block_ids(candidates), rng.choice(block_ids, max_block_count, replace=False))
        positions = np.r_[positions[~is_clustered], candidates[is_selected]][:count]
    return np.unique(positions, axis=0)


def _allocate_positions(weights: np.ndarray, max_count: int | None) -> np.ndarray:
    """Return the number of positions for each image and class, in proportion to `weights` within each class."""
    if max_count:
        return np.ceil(max_count * weights / weights.max(axis=0).clip(1e-9))
    return np.ceil(POSITIONS_PER_CLASS * weights / weights.sum(axis=0).clip(1e-9)).clip(max=DEFAULT_MAX_PATCHES)


def _split_into_segments(points: NDArray[np.int64]) -> IntArray:
    """Return the index of each of `points` in consecutive segments along their longer axis.

    Neighbouring pixels have the same features, so the folds of a class with one region must not interleave them.
    """
    coordinates = points[:, np.ptp(points, axis=0).argmax()]
    return np.argsort(np.argsort(coordinates)) * SINGLE_REGION_SEGMENT_COUNT // len(points)


def _clip_regions(sample: Sample, size: Size) -> Sample:
    """Return `sample` with the regions inside its image. An image with one label becomes one region."""
    bounds = shapely.box(0, 0, size[1], size[0])
    if not sample.label:
        regions = {
            name: region if bounds.covers(region.envelope) else region.intersection(bounds).buffer(0)
            for name, region in sample.regions.items()
        }
        return replace(sample, regions=regions)
    if max(size) > MAX_UNTILED_IMAGE_PX:
        raise HistozooError(
            f"{sample.path} has one label and is over {MAX_UNTILED_IMAGE_PX} px, so the label cannot apply to all its "
            "pixels. Annotate regions or scribbles on it, or omit --pixels."
        )
    return replace(sample, regions={sample.label: bounds})


def _choose_mpp(image_mpp: float | None, sizes: Sequence[Size]) -> float | None:
    if image_mpp is None:
        return None
    return max(image_mpp, min(DEFAULT_MPP, image_mpp * max(map(max, sizes)) / MIN_IMAGE_SIZE_PX))
