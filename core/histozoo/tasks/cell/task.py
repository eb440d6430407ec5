"""The cell task: cells are detected or imported, and counted."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from histozoo.annotations.shapes import Drawn
from histozoo.model.loading import Model
from histozoo.model.predictors import ClassPredictor
from histozoo.model.sampling import MapSampler
from histozoo.options.commands import InferOptions
from histozoo.options.shared import DataOptions
from histozoo.results import animals
from histozoo.results.summary import SlideSummary
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.tables.sample_sheet import SampleSheet
from histozoo.tasks.base import Task
from histozoo.tasks.slide_task import ChunkContext, SlideTask
from histozoo.utils.errors import UsageError
from histozoo.utils.files import check_overwritable

if TYPE_CHECKING:
    from histozoo.contract.components import CellDetector
    from histozoo.datasets.dataset import Dataset
    from histozoo.datasets.loaders.dispatch import DataSource
    from histozoo.datasets.patches import Patches
    from histozoo.tasks.cell.outputs import CellOutputs
    from histozoo.tasks.cell.slide import CellSlideTask


class CellTask(Task):
    @cached_property
    def detector(self) -> CellDetector:
        from histozoo.cells.detectors import build_detector_from_card

        return build_detector_from_card(self.card)

    def read_dataset(self, data: DataSource, options: DataOptions, for_training: bool = True) -> Dataset:
        from histozoo.datasets.loaders.annotated_cells import build_cell_dataset
        from histozoo.datasets.loaders.dispatch import read_dataset, require_multiple_classes

        if options.resize:
            raise UsageError("Cells are padded and never resized, so --resize does not go with --cells.")
        options = replace(options, cells=True)  # with a trained model, the user need not give --cells
        dataset = read_dataset(
            data, options, partial(build_cell_dataset, is_fully_annotated=options.fully_marked), for_training
        )
        # Annotations of one class suffice to train a count, but crops of one class do not.
        return require_multiple_classes(dataset, data) if for_training and not dataset.is_annotated else dataset

    def extract_patches(self, dataset: Dataset, options: DataOptions, for_training: bool = True) -> Patches:
        from histozoo.datasets.cell_patches import cut_cells

        if any(sample.is_feature_file for sample in dataset.samples):
            raise UsageError(".h5 files hold no pixels to find cells in. Leave out --cells, or give the images.")
        return cut_cells(dataset, options, self._card, for_training)

    def jitter_contours(self, patches: Patches) -> Patches:
        from histozoo.datasets.contour_jitter import jitter_contours

        return jitter_contours(patches)

    def classify_image(
        self, model: Model, slide: CalibratedSlide, native: bool, workers: int
    ) -> tuple[np.ndarray, float]:
        from histozoo.cells.cropping import extract_crop_patch, sample_crop_cell

        if sampler := MapSampler.from_card(self.card):
            inputs = sample_crop_cell(slide, self.card.patch, self.detector, sampler, native)
        else:
            inputs = extract_crop_patch(slide, self.card.patch, self.detector, native)[None]
        probabilities, ood_scores, _ = model.score(inputs)
        return probabilities[0], float(ood_scores[0])

    def check_inference(self, output: Path, options: InferOptions) -> None:
        self.reject_options(options, "min_region_area")
        if options.overlap:
            raise UsageError("The model classifies cells, so --overlap does not apply.")
        self.card.check_detections(options.detections)
        if not options.detections:
            assert self.detector  # its plugin may be missing
        self.check_pooled_outputs(output, options)

    def check_pooled_outputs(self, output: Path, options: InferOptions) -> None:
        if options.samples:
            options.samples.get_treatments()  # which raises if an animal has two
            check_overwritable(output / animals.ANIMAL_TABLE, ",".join(animals.COLUMNS))
            if not (output / animals.ANIMAL_TABLE).exists():
                check_overwritable(output / animals.TREATMENT_PLOT, None)

    def read_corrections(self, directory: Path, slides: Sequence[Path], mpp: float | None) -> dict[Path, list[Drawn]]:
        from histozoo.datasets.corrections import read_corrections

        return read_corrections(directory, slides, True, mpp)

    def start_slide(self, context: ChunkContext, files: Mapping[str, Path], options: InferOptions) -> CellSlideTask:
        from histozoo.tasks.cell.slide import CellSlideTask  # SciPy takes longer to import than a small slide to run

        return CellSlideTask(context, files.get("roi"), files.get("detections"), self, options)

    def create_outputs(
        self, slide_task: SlideTask, predictor: ClassPredictor, corrections: Sequence[Drawn] | None
    ) -> CellOutputs:
        from histozoo.tasks.cell.outputs import CellOutputs
        from histozoo.tasks.cell.slide import CellSlideTask

        assert isinstance(slide_task, CellSlideTask)
        return CellOutputs(slide_task, predictor, corrections)

    def write_pooled_table(
        self, output: Path, slides: Sequence[tuple[str, SlideSummary]], sample_sheet: SampleSheet
    ) -> None:
        names = self.class_names
        treatments = sample_sheet.get_treatments()
        animal_summaries = animals.sum_by_animal(slides, treatments, names)
        animals.write_animals(output / animals.ANIMAL_TABLE, animal_summaries, names)
