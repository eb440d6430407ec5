"""Choosing a cell model's detector and patch size, and the cells of each image that it is trained on."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import shapely
from scipy.spatial import KDTree

from histozoo.annotations.shapes import Drawn, make_valid
from histozoo.cells.contours import Cells
from histozoo.cells.external import is_cell_sized, make_discs
from histozoo.cells.matching import match_points
from histozoo.cells.search import CellSearch, read_point_samples, read_tissue_samples, select_evenly_spaced
from histozoo.contract.components import CellDetector, convert_diameter_to_px
from histozoo.datasets.dataset import Dataset, Sample
from histozoo.datasets.images import DatasetImages
from histozoo.datasets.planning import compute_median_mpp
from histozoo.options.shared import DataOptions
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import PatchSpec

SAMPLE_IMAGE_COUNT = 8
SAMPLE_CROP_COUNT = 200
CELL_FRACTION_OF_CROP = 0.7
MAX_DEFAULT_PATCH_PX = 96  # a larger field is downsampled to this
# In diameters of the median cell.
FIELD_DIAMETERS = 3
MATCH_RADIUS_DIAMETERS = 0.4
MAX_CROP_DIAMETERS = 12
MAX_UNLABELLED_CROP_DIAMETERS = 8
SAME_CELL_DIAMETERS = 0.3
MATCH_RADIUS_UM = 3
ERROR_EXAMPLE_COUNT = 4
MAX_ESTIMATED_DIAMETER_UM = 60
MAX_ESTIMATED_DIAMETER_PX = 300


def choose_detector_and_spec(
    dataset: Dataset, images: DatasetImages, options: DataOptions, detector: CellDetector, is_crop_dataset: bool
) -> tuple[CellDetector, PatchSpec]:
    """Choose the detector and the patch without reading a label, so that nothing leaks about the test cells."""
    sizes, mpps = images.read_sizes_and_mpps()
    mpp = compute_median_mpp(dataset, mpps, options.model_mpp)
    # In the pixels of the median image.
    ratios = [image_mpp / mpp if image_mpp and mpp else 1 for image_mpp in mpps]
    crop_sizes = [max(size) * ratio for size, ratio in zip(sizes, ratios, strict=True)] if is_crop_dataset else []
    diameters = [CELL_FRACTION_OF_CROP * crop_size for crop_size in crop_sizes] or [
        2 * ratio * math.sqrt(annotation.geometry.area / math.pi) if annotation.geometry.area else 0
        for sample, ratio in zip(dataset.samples, ratios, strict=True)
        for annotation in sample.cell_annotations
    ]
    if detector.diameter == "auto" and np.median(diameters or 0):
        if np.median(diameters) > (MAX_ESTIMATED_DIAMETER_UM / mpp if mpp else MAX_ESTIMATED_DIAMETER_PX):
            raise _make_size_error(bool(crop_sizes), float(np.median(crop_sizes or diameters)))
        detector = detector.model_copy(update={"diameter": f"{np.median(diameters):.3g}px"})
    views = []
    for index in select_evenly_spaced(range(len(sizes)), SAMPLE_CROP_COUNT if is_crop_dataset else SAMPLE_IMAGE_COUNT):
        with images.open_image(index) as slide:
            annotations = dataset.samples[index].cell_annotations
            if annotations or is_crop_dataset:
                views += read_point_samples(
                    slide, compute_centroids(annotations) if annotations else np.zeros((1, 2)), 1
                )
            else:
                views += read_tissue_samples(slide, slide.calibration.tissue, 1)
    detector = detector.settled(views, mpp)
    diameter = convert_diameter_to_px(detector.diameter, dataset.samples[0].path, mpp)
    if crop_sizes and np.median(crop_sizes) > MAX_CROP_DIAMETERS * diameter:
        raise _make_size_error(True, float(np.median(crop_sizes)))
    if mpp and detector.diameter.endswith("px"):  # so that the model also finds cells at other magnifications
        detector = detector.model_copy(update={"diameter": f"{diameter * mpp:.3g}um"})

    field_size = max(crop_sizes) if crop_sizes else FIELD_DIAMETERS * diameter
    model_mpp = options.model_mpp or mpp
    mpp_ratio = mpp / model_mpp if mpp and model_mpp else 1
    full_size = 16 * math.ceil(field_size * mpp_ratio / 16)
    size = options.patch_size or (full_size if options.model_mpp else min(full_size, MAX_DEFAULT_PATCH_PX))
    is_reduced = size < full_size and not (options.patch_size or options.model_mpp)
    spec = PatchSpec(
        channels=4,
        height=size,
        width=size,
        mpp=model_mpp and model_mpp * (full_size / size if is_reduced else 1),
        source_size=(full_size, full_size) if is_reduced else None,
        surroundings="white" if is_crop_dataset else "kept",
    )
    return detector, images.add_calibration(spec)


def _make_size_error(is_crop_dataset: bool, size_px: float) -> HistozooError:
    subject = "images, which have no annotations beside them," if is_crop_dataset else "outlines"
    return HistozooError(
        f"The {subject} are about {size_px:.0f} px across, too large for single cells. For tissue, leave out --cells. "
        "For cells, annotate them with points or outlines; if they really are that large, give their --diameter."
    )


@dataclass(frozen=True)
class CellPlan:
    cells: Cells
    labels: list[str]
    unmatched_annotations: list[Drawn]
    region_count: int
    """The number of classified polygons that are too large for a cell."""
    skipped_count: int
    superseded_count: int
    """The number of annotations that a later one on the same cell replaces."""
    fully_annotated_cells: Cells
    manual_counts: Counter[str | None]
    matched_count: int
    matched_labels: list[str]
    """For each of `fully_annotated_cells`, the class of the annotation that it matches, or an empty string."""
    error_examples: Cells
    """A few annotations at which no cell was detected, as discs, and then a few detections with no annotation."""
    missed_example_count: int
    is_complete: bool
    """Whether `cells` are all the annotated cells, and each lies in the fully annotated region."""


def list_cell_annotations(sample: Sample, diameter: float) -> list[Drawn]:
    """Return the last annotation of each cell. In one-to-one matching, a duplicate would take a neighbour."""
    annotations = [annotation for annotation in sample.cell_annotations if not _is_region(annotation, diameter)]
    pairs = KDTree(compute_centroids(annotations)).query_pairs(SAME_CELL_DIAMETERS * diameter)
    superseded_indices = {
        first for first, second in pairs if not _is_separate_cell(annotations[first], annotations[second])
    }
    return [annotation for index, annotation in enumerate(annotations) if index not in superseded_indices]


def _is_separate_cell(first: Drawn, second: Drawn) -> bool:
    """Return whether two polygons overlap by less than half, and so are two cells, however small and close."""
    first_area = make_valid(first.geometry)
    second_area = make_valid(second.geometry)
    return bool(first_area.intersection(second_area).area < min(first_area.area, second_area.area) / 2)


def _is_region(annotation: Drawn, diameter: float) -> bool:
    return bool(annotation.geometry.area) and not is_cell_sized(annotation.geometry, diameter)


def plan_cells(
    sample: Sample,
    search: CellSearch,
    provided_cells: Cells | None,
    max_count: int,
    workers: int,
    keep_all: bool = False,
) -> CellPlan:
    """Select the cells to train on. A polygon is a cell; a point selects the nearest detection, as inference sees it.

    With `keep_all`, a point with no detection becomes a disc, so that the rows do not depend on the detector.
    """
    annotations = list_cell_annotations(sample, search.diameter)
    regions = [annotation for annotation in sample.cell_annotations if _is_region(annotation, search.diameter)]
    centres = compute_centroids(annotations)
    height, width = search.slide.size
    is_outside = (centres < -search.diameter) | (centres > np.add((width, height), search.diameter))
    if outside_count := int(is_outside.any(axis=1).sum()):
        raise HistozooError(
            f"{outside_count} annotations lie outside {sample.path}. Check that the annotation file belongs to it."
        )
    point_indices = np.array(
        [index for index, annotation in enumerate(annotations) if not annotation.geometry.area], np.intp
    )
    if provided_cells is None:
        detected_cells, cell_indices = search.detect_near_points(
            centres[point_indices], sample.fully_annotated_region, workers
        )
    else:
        detected_cells = provided_cells
        cell_indices = match_points(centres[point_indices], provided_cells.centres, search.max_match_distance)
    polygon_indices = np.setdiff1d(np.arange(len(annotations)), point_indices)
    missed_indices = point_indices[cell_indices < 0]
    used_indices = np.r_[point_indices[cell_indices >= 0], polygon_indices]
    shapes = [annotations[index].geometry for index in polygon_indices]
    if keep_all:
        shapes = shapes + make_discs(centres[missed_indices], search.diameter)
        used_indices = np.r_[used_indices, missed_indices]
        missed_indices = missed_indices[:0]
    cells = Cells.concatenate([detected_cells.take(cell_indices[cell_indices >= 0]), Cells.from_geometries(shapes)])
    labels = [annotations[index].label or "" for index in used_indices]
    rng = np.random.default_rng(0)
    is_selected = np.zeros(len(labels), bool)
    order = np.lexsort(centres[used_indices].T) if keep_all else cells.get_raster_order()
    for label in sorted(set(filter(None, labels))):
        has_label = np.equal(labels, label)[order]
        shuffled_indices = rng.permutation(order[has_label])
        is_selected[shuffled_indices[:max_count]] = True
    selected_indices = order[is_selected[order]]

    region = sample.fully_annotated_region or shapely.Polygon()
    region_cells = detected_cells.take(np.flatnonzero(shapely.intersects_xy(region, *detected_cells.centres.T)))
    region_indices = np.flatnonzero(shapely.intersects_xy(region, *centres.T))
    mpp = search.slide.mpp
    match_radius = MATCH_RADIUS_UM / mpp if mpp else MATCH_RADIUS_DIAMETERS * search.diameter
    pairs = match_points(centres[region_indices], region_cells.centres, match_radius)
    unpaired_indices = region_indices[pairs < 0]
    missed_centres = rng.permutation(centres[unpaired_indices])[:ERROR_EXAMPLE_COUNT]
    spurious_indices = rng.permutation(np.setdiff1d(np.arange(len(region_cells)), pairs))[:ERROR_EXAMPLE_COUNT]
    labels_by_cell = {
        cell: annotations[index].label for cell, index in zip(pairs.tolist(), region_indices, strict=True)
    }
    return CellPlan(
        cells=cells.take(selected_indices),
        labels=[labels[index] for index in selected_indices],
        unmatched_annotations=[annotations[index] for index in missed_indices if annotations[index].label],
        region_count=sum(bool(annotation.label) for annotation in regions),
        skipped_count=sum(map(bool, labels)) - len(selected_indices),
        superseded_count=len(sample.cell_annotations) - len(regions) - len(annotations),
        fully_annotated_cells=region_cells,
        manual_counts=Counter(annotations[index].label for index in region_indices),
        matched_count=int((pairs >= 0).sum()),
        matched_labels=[labels_by_cell.get(cell) or "" for cell in range(len(region_cells))],
        error_examples=Cells.concatenate(
            [Cells.from_geometries(make_discs(missed_centres, search.diameter)), region_cells.take(spurious_indices)]
        ),
        missed_example_count=len(missed_centres),
        is_complete=len(region_indices) == len(annotations) and len(selected_indices) == sum(map(bool, labels)),
    )


def sample_unannotated_cells(
    search: CellSearch, provided_cells: Cells | None, max_count: int, workers: int
) -> tuple[Cells, int]:
    """Return up to `max_count` of the cells that `infer` would count, and the number of other cells detected."""
    rng = np.random.default_rng(0)
    if provided_cells is None:
        tissue = search.slide.calibration.tissue
        parts = list[Cells]()
        blocks = search.grid.find_tissue_blocks(tissue)
        for cells in search.iter_block_cells([blocks[index] for index in rng.permutation(len(blocks))], workers):
            parts.append(cells.take(np.flatnonzero(tissue.contains_points(cells.centres))))
            if sum(map(len, parts)) > max_count:
                break
        provided_cells = Cells.concatenate(parts)
    selected_cells = provided_cells.take(rng.permutation(len(provided_cells))[:max_count])
    return selected_cells.take(selected_cells.get_raster_order()), len(provided_cells) - len(selected_cells)


def compute_centroids(annotations: list[Drawn]) -> np.ndarray:
    return shapely.get_coordinates([annotation.geometry.centroid for annotation in annotations])
