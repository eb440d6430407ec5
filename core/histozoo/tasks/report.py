"""How a task's stored results are read, displayed and compared. This needs no model and no slide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from histozoo.results.predictions import Findings
from histozoo.results.statistics import RegionStatistics
from histozoo.results.summary import SlideSummary
from histozoo.slides.calibration_record import CalibrationRecord

type Ratio = tuple[float, float]


@dataclass(frozen=True)
class Measure:
    name: str
    """The column name in `summary.csv`."""
    label: str
    compute_ratio: Callable[[RegionStatistics], Ratio | None]
    """Returns the numerator and the denominator, or None if the value is unknown, which differs from 0."""
    pooling: str
    """How slides are combined, in words."""
    is_fraction: bool = False
    is_default: bool = True
    """Whether it is compared by default."""
    class_name: str | None = None

    @property
    def scale(self) -> int:
        """100 for fractions, which plots and texts give as percentages, or else 1."""
        return 100 if self.is_fraction else 1


class TaskReport(ABC):
    plural_noun: ClassVar[str]
    """What the task classifies, such as "tiles"."""
    has_contours: ClassVar[bool] = False
    """Whether each prediction has a contour, which `read_result` reads only on request."""

    @abstractmethod
    def read_predictions(self, directory: Path, summary: SlideSummary, with_contours: bool) -> Findings:
        """Read the predictions in the result `directory` that `summary` describes."""

    @abstractmethod
    def format_count(self, statistics: RegionStatistics) -> str:
        """Return how much was classified, such as "1,200 tiles"."""

    @abstractmethod
    def format_legend(self, summary: SlideSummary) -> tuple[list[str], list[list[str]]]:
        """Return the column names and the rows of a table with a row for each class."""

    @abstractmethod
    def format_class_value(self, statistics: RegionStatistics, class_name: str) -> str:
        """Return the main value of one class, for a table with a row for each slide."""

    @abstractmethod
    def iter_measures(self, slides: Sequence[RegionStatistics]) -> Iterator[Measure]:
        """Yield each measure that results like `slides` may have."""

    def describe_calibration(self, records: Sequence[CalibrationRecord]) -> list[str]:
        """Return the task's sentences on calibration, for a methods paragraph."""
        return []

    def describe_measurement(self, summary: SlideSummary) -> list[str]:
        """Return the sentences that replace those on a trained model, for a methods paragraph."""
        return []
