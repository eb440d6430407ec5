"""The files in the result directory of one classified slide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from histozoo.annotations.shapes import Drawn
from histozoo.model.card import is_out_of_distribution
from histozoo.model.predictors import ClassPredictor
from histozoo.results.plots.overview import EXCLUDED_COLOUR, LegendEntry, write_overview
from histozoo.results.predictions import Findings
from histozoo.results.statistics import RegionStatistics
from histozoo.results.summary import ModelMetadata
from histozoo.tasks.slide_task import ChunkStore, SlideTask

ROWS_PER_WRITE = 2500


class SlideOutputs[Work: SlideTask](ABC):
    """Sums and writes a slide's chunks. Only `file_names` is available before the slide is surveyed."""

    def __init__(self, slide_task: Work, predictor: ClassPredictor, corrections: Sequence[Drawn] | None) -> None:
        """`corrections` are manual annotations, which override the predictions."""
        self.slide_task = slide_task
        self.predictor = predictor
        self.corrections = corrections
        self.slide = slide_task.slide
        self.grid = slide_task.grid
        self.roi = slide_task.roi
        self.class_colours = dict(zip(predictor.class_names, predictor.colours, strict=True))

    @property
    @abstractmethod
    def file_names(self) -> tuple[str, ...]:
        """The files of a complete result, without the summary."""

    @property
    def tile_stride(self) -> tuple[int, int] | None:
        """The height and width of the area that each prediction stands for, or None for points."""
        return None

    @abstractmethod
    def write(
        self, directory: Path, chunks: ChunkStore, run_id: str
    ) -> tuple[RegionStatistics, dict[str, RegionStatistics]]:
        """Write `file_names` in `directory`, and return the statistics of the slide and of each region."""

    @abstractmethod
    def is_empty(self, statistics: RegionStatistics) -> bool:
        """Return whether the slide had nothing to classify."""

    def describe_model(self) -> ModelMetadata:
        assert self.predictor.model
        return ModelMetadata.from_card(self.predictor.model.card)

    def decode_predictions(self, content: bytes) -> Findings:
        """Return the predictions in the `content` of one chunk."""
        predictor = self.predictor
        outputs = self.slide_task.decode_chunk(content)
        probabilities, ood_scores, _ = predictor.split_outputs(outputs.values)
        is_ood = is_out_of_distribution(ood_scores, predictor.ood_threshold)
        return Findings(
            predictor.class_names, outputs.coordinates, probabilities, is_ood, self.tile_stride, predictor.colours
        )

    def format_title(self, statistics: RegionStatistics) -> str:
        model_name = self.predictor.name.partition("@")[0] if "://" in self.predictor.name else self.predictor.name
        title = f"{self.slide.path.name}, by {model_name}"
        prediction_text = statistics.slide_prediction_text
        return f"{title}: {prediction_text}" if prediction_text else title

    def write_overview(
        self, directory: Path, statistics: RegionStatistics, panels: dict[str, Image.Image], legend: list[LegendEntry]
    ) -> None:
        if excluded_fraction := 1 - (self.slide_task.calibration.valid_fraction or 1):
            legend = [*legend, (EXCLUDED_COLOUR, "Excluded from the area", f"{excluded_fraction:.1%}")]
        title = self.format_title(statistics)
        write_overview(directory / "overview.png", title, statistics.ood_warning, panels, legend, self.slide, self.roi)
