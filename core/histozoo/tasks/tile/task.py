"""Tiles: a grid over the tissue, summed by area."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from histozoo.annotations.shapes import Drawn
from histozoo.model.loading import Model
from histozoo.model.pooling import TilePool
from histozoo.model.predictors import ClassPredictor
from histozoo.options.commands import InferOptions
from histozoo.options.shared import DataOptions
from histozoo.results.patients import PATIENT_COLUMNS, PATIENT_TABLE, pool_patients
from histozoo.results.summary import SlideSummary
from histozoo.slides.calibration.image import CalibratedSlide, find_pooled_tiles
from histozoo.slides.grid import TileGrid
from histozoo.tables.sample_sheet import SampleSheet
from histozoo.tasks.base import Task
from histozoo.tasks.slide_task import ChunkContext, SlideTask
from histozoo.tasks.tile.slide import TileSlideTask, decode_tiles, process_tiles, split_into_chunks
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.files import check_overwritable
from histozoo.utils.parallel import ordered_map

if TYPE_CHECKING:
    from histozoo.datasets.dataset import Dataset
    from histozoo.datasets.loaders.dispatch import DataSource
    from histozoo.datasets.patches import Patches
    from histozoo.tasks.outputs import SlideOutputs


class TileTask(Task):
    unsupported_options: ClassVar[tuple[str, ...]] = ("detections", "min_region_area")

    def read_dataset(self, data: DataSource, options: DataOptions, for_training: bool = True) -> Dataset:
        from histozoo.datasets.loaders.annotated_regions import build_region_dataset
        from histozoo.datasets.loaders.dispatch import read_dataset, require_multiple_classes

        if options.has_detector_options or options.detections or options.fully_marked:
            raise UsageError("--stain, --diameter, --detector, --detections and --fully-marked go with --cells.")
        dataset = read_dataset(data, options, build_region_dataset, for_training)
        return require_multiple_classes(dataset, data) if for_training else dataset

    def extract_patches(self, dataset: Dataset, options: DataOptions, for_training: bool = True) -> Patches:
        from histozoo.datasets.patches import cut_patches

        if any(sample.is_feature_file for sample in dataset.samples):
            from histozoo.datasets.loaders.feature_files import read_feature_files

            if (
                self._card
                or not for_training
                or dataset.is_annotated
                or not all(sample.is_feature_file for sample in dataset.samples)
            ):
                raise UsageError(
                    ".h5 files hold no pixels. They serve `train` and `evaluate --method`, with one label for each and "
                    "no images among them. Otherwise give the slides themselves."
                )
            return read_feature_files(dataset, options)
        return cut_patches(dataset, options, self._card.patch if self._card else None, for_training)

    def jitter_contours(self, patches: Patches) -> Patches:
        return patches

    def classify_image(
        self, model: Model, slide: CalibratedSlide, native: bool, workers: int
    ) -> tuple[np.ndarray, float]:
        predictor = ClassPredictor.from_model(model)
        grid = TileGrid.from_image(slide, self.card.patch, native)
        chunks = split_into_chunks(predictor, grid, find_pooled_tiles(slide, grid, workers))
        pool = TilePool(model.aggregator, len(self.class_names), grid.tile_height * grid.tile_width)
        all_ood_scores = []
        with closing(ordered_map(partial(process_tiles, predictor, grid), chunks, workers)) as results:
            for result in results:
                if result.error_message:
                    raise HistozooError(result.error_message)
                tiles = decode_tiles(result.content, predictor)
                probabilities, ood_scores, evidence = predictor.split_outputs(tiles["outputs"])
                areas = grid.cell_areas[tiles["row"], tiles["column"]]
                pool.add_tiles(evidence if self.card.evidence_size else probabilities, areas)
                all_ood_scores.append(ood_scores)
        return pool.compute_probabilities(), float(np.median(np.concatenate(all_ood_scores)))

    def check_inference(self, output: Path, options: InferOptions) -> None:
        self.reject_options(options, *self.unsupported_options, "channel_thresholds")
        if options.compartment != "nucleus":
            raise UsageError(f"The model classifies {self.card.unit}s, so --compartment does not apply.")
        if options.samples:
            check_overwritable(output / PATIENT_TABLE, ",".join(PATIENT_COLUMNS))

    def read_corrections(self, directory: Path, slides: Sequence[Path], mpp: float | None) -> dict[Path, list[Drawn]]:
        from histozoo.datasets.corrections import read_corrections

        return read_corrections(directory, slides, False, mpp)

    def start_slide(self, context: ChunkContext, files: Mapping[str, Path], options: InferOptions) -> SlideTask:
        return TileSlideTask(context, files.get("roi"), TileGrid)

    def create_outputs(
        self, slide_task: SlideTask, predictor: ClassPredictor, corrections: Sequence[Drawn] | None
    ) -> SlideOutputs[Any]:
        from histozoo.tasks.tile.outputs import TileOutputs

        assert isinstance(slide_task, TileSlideTask)
        return TileOutputs(slide_task, predictor, corrections)

    def write_pooled_table(
        self, output: Path, slides: Sequence[tuple[str, SlideSummary]], sample_sheet: SampleSheet
    ) -> None:
        names = self.class_names
        rows = [
            [getattr(summary.classes.get(name), "prob", 0) if summary.pooled_class else np.nan for name in names]
            for _, summary in slides
        ]
        is_ood = [bool(summary.mostly_unfamiliar) for _, summary in slides]
        pool_patients([patient for patient, _ in slides], names, np.array(rows), is_ood).write(output / PATIENT_TABLE)
