"""Extracting cell patches from images with many cells, and fine-tuning the detector on their annotations."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import shapely

from histozoo.cells import external
from histozoo.cells.contours import Cells
from histozoo.cells.cropping import get_effective_mpp
from histozoo.cells.detectors import build_card_fields, fit_detector
from histozoo.cells.grid import CellGrid
from histozoo.cells.maps import StoredDetector
from histozoo.cells.search import CellSearch
from histozoo.contract.components import CellDetector
from histozoo.contract.fitting import FitContext, IntArray, MarkedImage
from histozoo.datasets.cell_planning import (
    MATCH_RADIUS_DIAMETERS,
    MATCH_RADIUS_UM,
    CellPlan,
    plan_cells,
    sample_unannotated_cells,
)
from histozoo.datasets.dataset import Dataset
from histozoo.datasets.fine_tuning import iter_annotated_views
from histozoo.datasets.images import DatasetImages
from histozoo.datasets.patches import (
    CellSource,
    FullyAnnotatedCells,
    Patches,
    collect_patches,
    list_limit_warnings,
    store_patches,
)
from histozoo.options.shared import DataOptions
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.slides.slide import Pixels
from histozoo.tables.sidecars import SidecarIndex
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.parallel import count_workers_per_task

SEARCH_BLOCK_PX = 512  # small, since annotations are often sparse


@dataclass
class CellPatchExtractor:
    """Extracts a patch for each cell of images that show many cells."""

    dataset: Dataset
    images: DatasetImages
    options: DataOptions
    detector: CellDetector
    spec: PatchSpec
    detection_files: SidecarIndex | None
    _fine_tuned_patches: dict[bytes, Patches] = field(default_factory=dict)

    def extract_unannotated(self) -> Patches:
        spec = self.spec
        max_count = self.options.effective_max_patches

        def find_cells(_: int, slide: CalibratedSlide) -> tuple[Cells, int]:
            search, cells = self._open_cell_source(slide, self.detector)
            return sample_unannotated_cells(search, cells, max_count, self._worker_count)

        cells_by_image, skipped_counts = zip(*self.images.map_images("Finding cells", find_cells), strict=True)
        if not any(cells_by_image):
            raise HistozooError("No cell was found in these images. Check them with `histozoo detect`.")
        labels = [
            [str(sample.label)] * len(cells) for sample, cells in zip(self.dataset.samples, cells_by_image, strict=True)
        ]
        patches = collect_patches(
            self.dataset,
            self.images,
            spec,
            labels,
            partial(_iter_cell_patches, spec, cells_by_image),
            list_limit_warnings(sum(skipped_counts), max_count),
        )
        return replace(patches, cell_source=CellSource(self.images, self.detector, cells_by_image))

    def extract_annotated(self) -> Patches:
        plans = self._plan_images(self.detector)
        if self.detection_files:
            detector_description = "--detections"
        else:
            detector_description = ", ".join(f"{key}={value}" for key, value in self.detector.description.items())
        classes = {label for plan in plans for label in plan.labels}
        unmatched_classes = {
            annotation.label for plan in plans for annotation in plan.unmatched_annotations if annotation.label
        }
        if missing_classes := sorted(unmatched_classes - classes):
            raise HistozooError(
                f"No cell was found at any annotation of {', '.join(missing_classes)} (with {detector_description}). "
                "Check --stain and --diameter with `histozoo detect`, or outline the cells."
            )
        if len(classes) < min(len({label for sample in self.dataset.samples for label in sample.labels}), 2):
            raise HistozooError("The outlines of some classes are too large for cells, which leaves too few classes.")
        warnings = _list_warnings([sample.path for sample in self.dataset.samples], plans, detector_description)
        warnings += list_limit_warnings(sum(plan.skipped_count for plan in plans), self.options.effective_max_patches)
        source = CellSource(self.images, self.detector, [plan.cells for plan in plans])
        iter_patches = partial(_iter_cell_patches, self.spec, source.cells)
        labels = [plan.labels for plan in plans]
        patches = collect_patches(self.dataset, self.images, self.spec, labels, iter_patches, warnings)
        has_class_priors = all(plan.is_complete for plan in plans)
        patches = replace(patches, cell_source=source, has_class_priors=has_class_priors)
        return replace(
            patches,
            collect_fully_annotated=cache(partial(_collect_fully_annotated, patches, self.images, plans, [])),
            fine_tune=partial(self._fine_tune, patches, plans) if self._is_trainable else None,
        )

    def _fine_tune(self, patches: Patches, plans: Sequence[CellPlan], rows: IntArray, context: FitContext) -> Patches:
        """Return `patches` as segmented after fine-tuning on the images of `rows`. Methods share the cached result."""
        training_images = np.unique(patches.images[rows])
        if training_images.tobytes() not in self._fine_tuned_patches:

            def read_views(index: int, slide: CalibratedSlide) -> list[MarkedImage]:
                search = CellSearch(slide, self.detector, get_effective_mpp(slide, self.spec))
                if index not in training_images:
                    return []
                return list(iter_annotated_views(self.dataset.samples[index], search, index))

            examples = [view for image in self.images.map_images("Reading annotations", read_views) for view in image]
            detector_graph, report = fit_detector(self.detector, examples, context)
            if detector_graph:
                detector = StoredDetector(content=detector_graph, diameter=self.detector.diameter)
                plans = self._plan_images(detector)
                source = CellSource(self.images, detector, [plan.cells for plan in plans])
                counts = [len(plan.labels) for plan in plans]
                iter_patches = partial(_iter_cell_patches, self.spec, source.cells)
                pixels, digests, boxes, _ = store_patches(self.images, self.spec, counts, iter_patches)
                patches = replace(patches, pixels=pixels, digests=digests, boxes=boxes, cell_source=source)
            collect = cache(partial(_collect_fully_annotated, patches, self.images, plans, training_images.tolist()))
            self._fine_tuned_patches[training_images.tobytes()] = replace(
                patches,
                card_fields=build_card_fields(self.detector, detector_graph, report=report),
                collect_fully_annotated=collect,
            )
        return self._fine_tuned_patches[training_images.tobytes()]

    @property
    def _is_trainable(self) -> bool:
        return self.detector.is_trainable and not self.detection_files

    @property
    def _worker_count(self) -> int:
        return count_workers_per_task(len(self.dataset.samples))

    def _open_cell_source(self, slide: CalibratedSlide, detector: CellDetector) -> tuple[CellSearch, Cells | None]:
        search = CellSearch(slide, detector, get_effective_mpp(slide, self.spec), SEARCH_BLOCK_PX)
        cells = (
            external.read_external_detections(self.detection_files.find_file(slide.path), slide, search.diameter)
            if self.detection_files
            else None
        )
        return search, cells.to_cells(search, self._worker_count) if cells else None

    def _plan_images(self, detector: CellDetector) -> list[CellPlan]:
        def plan_image(index: int, slide: CalibratedSlide) -> CellPlan:
            sample = self.dataset.samples[index]
            max_count = self.options.effective_max_patches
            keep_all = self._is_trainable or (isinstance(detector, StoredDetector) and not self.detection_files)
            return plan_cells(sample, *self._open_cell_source(slide, detector), max_count, self._worker_count, keep_all)

        return self.images.map_images("Finding cells", plan_image)


def _iter_cell_patches(
    spec: PatchSpec, cells: Sequence[Cells], index: int, slide: CalibratedSlide
) -> Iterator[tuple[Pixels, Sequence[int]]]:
    grid = CellGrid(slide, spec, spec.compute_field_size(slide.path, slide.mpp))
    image_cells = cells[index]
    for patch, centre, ring in zip(
        grid.iter_cell_patches(image_cells), image_cells.centres, image_cells.rings(), strict=True
    ):
        yield patch, np.rint([*centre, *np.ptp(ring, axis=0)]).astype(int).tolist()


def _collect_fully_annotated(
    patches: Patches, images: DatasetImages, plans: Sequence[CellPlan], training_images: Sequence[int]
) -> FullyAnnotatedCells | None:
    """Collect the detected cells of the fully annotated regions, or return None if there is no such region.

    This excludes `training_images`, on which the detector was fine-tuned, and images with no label, which no fold has.
    """
    annotated_images = [
        index for index, plan in enumerate(plans) if images.samples[index].fully_annotated_region and plan.labels
    ]
    annotated_images = [index for index in annotated_images if index not in training_images]
    cells = [
        plan.fully_annotated_cells if index in annotated_images else Cells.from_geometries([])
        for index, plan in enumerate(plans)
    ]
    if not annotated_images:
        return None
    assert patches.cell_source
    counts = list(map(len, cells))
    pixels, digests, boxes, _ = store_patches(
        images, patches.spec, counts, partial(_iter_cell_patches, patches.spec, cells)
    )
    image_indices = np.repeat(np.arange(len(plans)), counts)
    errors = [
        plan.error_examples if index in annotated_images else Cells.from_geometries([])
        for index, plan in enumerate(plans)
    ]
    error_pixels, _, error_boxes, _ = store_patches(
        images, patches.spec, list(map(len, errors)), partial(_iter_cell_patches, patches.spec, errors)
    )
    error_types = [
        (index, row < plans[index].missed_example_count)
        for index in annotated_images
        for row in range(len(errors[index]))
    ]
    return FullyAnnotatedCells(
        replace(
            patches,
            pixels=pixels,
            digests=digests,
            boxes=boxes,
            images=image_indices,
            labels=image_indices * 0,
            cell_source=replace(patches.cell_source, cells=cells),
        ),
        {index: plans[index].manual_counts for index in annotated_images},
        {index: plans[index].matched_count for index in annotated_images},
        [label for index in annotated_images for label in plans[index].matched_labels],
        f"{MATCH_RADIUS_UM} \u00b5m" if patches.spec.mpp else f"{MATCH_RADIUS_DIAMETERS} of a cell's diameter",
        np.column_stack([np.reshape(error_types, (-1, 2)), error_boxes[:, :2]]).astype(int),
        np.array(error_pixels),
    )


def _list_warnings(paths: Sequence[Path], plans: Sequence[CellPlan], detector_description: str) -> list[str]:
    warnings = []
    unmatched = [
        (path, annotation) for path, plan in zip(paths, plans, strict=True) for annotation in plan.unmatched_annotations
    ]
    if unmatched:
        total_count = len(unmatched) + sum(len(plan.labels) + plan.skipped_count for plan in plans)
        by_class = ", ".join(
            f"{count:,} {name}"
            for name, count in Counter(annotation.label for _, annotation in unmatched).most_common()
        )
        locations = [
            "{} at x={:.0f}, y={:.0f}".format(path.name, *shapely.get_coordinates(annotation.geometry)[0])
            for path, annotation in unmatched
        ]
        warnings.append(
            f"At {len(unmatched):,} of {total_count:,} annotations no cell was found (with {detector_description}), "
            f"so they are left out: {by_class}.{format_bullets(locations, 5)}"
        )
    if superseded_count := sum(plan.superseded_count for plan in plans):
        warnings.append(f"{superseded_count:,} annotations have a later one on the same cell, which replaces them.")
    if region_count := sum(plan.region_count for plan in plans):
        warnings.append(f"{region_count:,} classified outlines are too large for cells and are not used.")
    return warnings
