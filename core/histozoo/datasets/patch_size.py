"""Choosing a tile size that fits the annotated regions."""

from collections import Counter

from histozoo.datasets.images import DatasetImages
from histozoo.datasets.planning import MIN_COVERAGE, find_covered_tiles, make_grid
from histozoo.slides.slide import Slide
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import PatchSpec

REDUCED_SIZES_PX = (128, 96, 64, 48, 32)  # a smaller tile holds only a cell or two
TARGET_TILE_COUNT = 10


def fit_patch_to_regions(images: DatasetImages, spec: PatchSpec, min_count: int) -> PatchSpec:
    """Return `spec` if it gives each class `min_count` tiles, and otherwise a smaller patch that fits the regions.

    That is the largest one that gives each class `TARGET_TILE_COUNT` tiles, or else the smallest.
    """
    rare_classes = {label for sample in images.samples for label in sample.regions}
    for size in (spec.width, *REDUCED_SIZES_PX):
        candidate = spec.model_copy(update={"height": size, "width": size})
        tile_counts = _count_tiles(images, candidate, rare_classes)
        if tile_counts is None:
            continue
        if all(
            tile_counts[label] >= (min_count if size == spec.width else TARGET_TILE_COUNT) for label in rare_classes
        ):
            return candidate
        # Small tiles of a large region are slow to count.
        rare_classes = {label for label in rare_classes if tile_counts[label] < TARGET_TILE_COUNT}
    if tile_counts is not None and (labels := sorted(name for name in rare_classes if tile_counts[name] < min_count)):
        raise HistozooError(
            f"The regions of {', '.join(labels)} are too small or too thin for a tile model: they cover "
            f"{MIN_COVERAGE:.0%} of fewer than {min_count} patches, even of {size} px. Use --pixels, draw larger "
            "regions, or check that the annotations belong to these slides."
        )
    return candidate


def _count_tiles(images: DatasetImages, spec: PatchSpec, labels: set[str]) -> Counter[str] | None:
    """Return the number of tiles of each of `labels`, or None if an image is too small for a grid of `spec`."""

    def count_image_tiles(index: int, slide: Slide) -> Counter[str] | None:
        sample = images.samples[index]
        try:
            grid = make_grid(sample, slide, spec)
        except HistozooError:  # if no size works, planning the tiles reports the cause
            return None
        return Counter(
            {label: len(find_covered_tiles(grid, sample.regions[label])) for label in labels & {*sample.regions}}
        )

    image_counts = images.map_images("Choosing the patch size", count_image_tiles)
    return None if None in image_counts else sum(filter(None, image_counts), Counter[str]())
