"""Pixels: overlapping windows over the tissue, summed by area."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from histozoo.annotations.shapes import Drawn
from histozoo.model.predictors import ClassPredictor
from histozoo.options.commands import DEFAULT_MIN_REGION_AREA_UM2, InferOptions
from histozoo.options.shared import DataOptions
from histozoo.tasks.pixel.outputs import PixelOutputs
from histozoo.tasks.pixel.slide import PixelSlideTask
from histozoo.tasks.slide_task import ChunkContext, SlideTask
from histozoo.tasks.tile.task import TileTask
from histozoo.utils.errors import UsageError

if TYPE_CHECKING:
    from histozoo.datasets.dataset import Dataset
    from histozoo.datasets.loaders.dispatch import DataSource
    from histozoo.datasets.patches import Patches


class PixelTask(TileTask):
    """Its results are class areas, which are pooled like those of tiles."""

    unsupported_options = ("detections", "overlap", "corrections")

    def read_dataset(self, data: DataSource, options: DataOptions, for_training: bool = True) -> Dataset:
        from histozoo.datasets.loaders.annotated_pixels import read_pixel_dataset
        from histozoo.datasets.loaders.dispatch import require_multiple_classes

        if not for_training:
            raise UsageError(
                "This command works on tiles and cells, and not on pixels. The commands for a pixel model are train, "
                "evaluate and infer."
            )
        if options.has_detector_options or options.detections or options.fully_marked or options.resize:
            raise UsageError(
                "--stain, --diameter, --detector, --detections, --fully-marked and --resize do not apply to a pixel "
                "model. Omit them."
            )
        dataset = read_pixel_dataset(data, replace(options, pixels=True))
        return dataset if self._card else require_multiple_classes(dataset, data)

    def extract_patches(self, dataset: Dataset, options: DataOptions, for_training: bool = True) -> Patches:
        from histozoo.tasks.pixel.positions import sample_pixel_patches

        return sample_pixel_patches(dataset, options, self._card.patch if self._card else None)

    def start_slide(self, context: ChunkContext, files: Mapping[str, Path], options: InferOptions) -> SlideTask:
        min_area = DEFAULT_MIN_REGION_AREA_UM2 if options.min_region_area is None else options.min_region_area
        return PixelSlideTask(context, files.get("roi"), min_area)

    def create_outputs(
        self, slide_task: SlideTask, predictor: ClassPredictor, corrections: Sequence[Drawn] | None
    ) -> PixelOutputs:
        assert isinstance(slide_task, PixelSlideTask)
        return PixelOutputs(slide_task, predictor, corrections)
