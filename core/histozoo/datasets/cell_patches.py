"""Cutting annotated cells, or crops of cells, into patches with the code that inference uses."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from histozoo.cells.cropping import extract_crop_patch, get_effective_mpp
from histozoo.cells.detectors import build_card_fields, build_detector_from_card, choose_detector
from histozoo.contract.components import CellDetector, convert_diameter_to_px
from histozoo.datasets.cell_extraction import CellPatchExtractor
from histozoo.datasets.cell_planning import MAX_UNLABELLED_CROP_DIAMETERS, choose_detector_and_spec
from histozoo.datasets.dataset import Dataset
from histozoo.datasets.images import DatasetImages
from histozoo.datasets.patches import Patches, collect_patches
from histozoo.model.card import Card
from histozoo.options.shared import DataOptions
from histozoo.slides.slide import Pixels, Slide
from histozoo.tables.sidecars import SidecarIndex
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.provenance import compute_plugin_digest


def cut_cells(dataset: Dataset, options: DataOptions, card: Card | None, for_training: bool) -> Patches:
    """Cut the patches for a new model, or for the model of `card`.

    Images with no annotations are crops of one cell. Unless `for_training`, cells are detected in them instead if
    they are too large for crops, or read from `options.detections` if that is set.
    """
    may_search = not (dataset.is_annotated or for_training)
    if card:
        images = DatasetImages.from_samples(dataset.samples, options, card.patch)
        detector = build_detector_from_card(card)
        spec = card.patch
    else:
        initial_detector, is_calibrated = choose_detector(options.build_detector_settings(options.detector_settings))
        images = DatasetImages.from_samples(dataset.samples, options, None, is_calibrated)
        is_crop_dataset = not (dataset.is_annotated or may_search)
        detector, spec = choose_detector_and_spec(dataset, images, options, initial_detector, is_crop_dataset)
    should_search = may_search and (options.detections or _has_many_cells(images, detector, spec))
    if not (dataset.is_annotated or should_search):
        if may_search and not card:
            detector, spec = choose_detector_and_spec(dataset, images, options, initial_detector, is_crop_dataset=True)
        return _cut_crops(dataset, images, options, detector, spec)
    if card:
        card.check_detections(options.detections)
    paths = [sample.path for sample in dataset.samples]
    detection_files = SidecarIndex.from_detections(options.detections, paths) if options.detections else None
    extractor = CellPatchExtractor(dataset, images, options, detector, spec, detection_files)
    patches = extractor.extract_unannotated() if may_search else extractor.extract_annotated()
    source_fields = (
        card.model_dump(include={"unit", "detector"})
        if card
        else build_card_fields(detector, None, bool(detection_files))
    )
    return replace(patches, card_fields=source_fields, detector_digest=compute_plugin_digest(detector))


def _has_many_cells(images: DatasetImages, detector: CellDetector, spec: PatchSpec) -> bool:
    def measure_width_in_cells(_: int, slide: Slide) -> float:
        return max(slide.size) / convert_diameter_to_px(detector.diameter, slide.path, get_effective_mpp(slide, spec))

    return bool(np.median(images.map_images("Opening images", measure_width_in_cells)) > MAX_UNLABELLED_CROP_DIAMETERS)


def _cut_crops(
    dataset: Dataset, images: DatasetImages, options: DataOptions, detector: CellDetector, spec: PatchSpec
) -> Patches:
    if options.detections:
        raise HistozooError(
            "The images have no annotations beside them and are treated as crops, so --detections does not apply."
        )

    def list_crop_patches(_: int, slide: Slide) -> list[tuple[Pixels, Sequence[int]]]:
        return [(extract_crop_patch(slide, spec, detector), (0, 0, *slide.size[::-1]))]

    labels = [[str(sample.label)] for sample in dataset.samples]
    return replace(
        collect_patches(dataset, images, spec, labels, list_crop_patches, []), card_fields=build_card_fields(detector)
    )
