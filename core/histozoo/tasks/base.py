"""The interface of a task type. Heavy modules are imported in the method that needs them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from histozoo.model.card import Card
from histozoo.model.loading import Model
from histozoo.options.commands import InferOptions
from histozoo.options.shared import DataOptions
from histozoo.results.summary import SlideSummary
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.tables.sample_sheet import SampleSheet
from histozoo.utils.errors import UsageError

if TYPE_CHECKING:
    from histozoo.annotations.shapes import Drawn
    from histozoo.datasets.dataset import Dataset
    from histozoo.datasets.loaders.dispatch import DataSource
    from histozoo.datasets.patches import Patches
    from histozoo.model.predictors import ClassPredictor
    from histozoo.tasks.outputs import SlideOutputs
    from histozoo.tasks.slide_task import ChunkContext, SlideTask


class Task(ABC):
    """Where a model's patches come from, how they are cut, and how their results are summed."""

    def __init__(self, card: Card | None) -> None:
        self._card = card

    @property
    def card(self) -> Card:
        """The card of the trained model."""
        assert self._card
        return self._card

    @property
    def class_names(self) -> list[str]:
        return self.card.class_names

    def reject_options(self, options: InferOptions, *names: str) -> None:
        """Raise an error if any of the options in `names` is set."""
        for name in names:
            if getattr(options, name):
                flag = f"--{name.replace('_', '-')}"
                raise UsageError(f"The model classifies {self.card.unit}s, so {flag} does not apply.")

    @abstractmethod
    def read_dataset(self, data: DataSource, options: DataOptions, for_training: bool = True) -> Dataset:
        """Find the images and their labels in `data`. Raise for `options` that belong to another task."""

    @abstractmethod
    def extract_patches(self, dataset: Dataset, options: DataOptions, for_training: bool = True) -> Patches:
        """Extract the patches of `dataset` for the trained model, or if there is none for a new one."""

    @abstractmethod
    def jitter_contours(self, patches: Patches) -> Patches:
        """Return `patches` with the variation that must not count as out of distribution."""

    @abstractmethod
    def classify_image(
        self, model: Model, slide: CalibratedSlide, native: bool, workers: int
    ) -> tuple[np.ndarray, float]:
        """Return the class probabilities and the out-of-distribution score of the whole image."""

    @abstractmethod
    def check_inference(self, output: Path, options: InferOptions) -> None:
        """Raise any error that would otherwise occur on every slide, or only once all are done."""

    @abstractmethod
    def read_corrections(self, directory: Path, slides: Sequence[Path], mpp: float | None) -> dict[Path, list[Drawn]]:
        """Read the annotations of each of `slides` in `directory`."""

    @abstractmethod
    def start_slide(self, context: ChunkContext, files: Mapping[str, Path], options: InferOptions) -> SlideTask:
        """Return the `SlideTask` of one slide. `files` has its `roi` and its `detections`, if the user gave them."""

    @abstractmethod
    def create_outputs(
        self, slide_task: SlideTask, predictor: ClassPredictor, corrections: Sequence[Drawn] | None
    ) -> SlideOutputs[Any]:
        """Return the object that sums and writes the chunks of `slide_task`, which `start_slide` returned."""

    @abstractmethod
    def write_pooled_table(
        self, output: Path, slides: Sequence[tuple[str, SlideSummary]], sample_sheet: SampleSheet
    ) -> None:
        """Write the table that pools `slides`, which are pairs of a patient or animal and a summary."""
