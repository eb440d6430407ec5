"""The record of a sample of counting frames: how it was drawn, and what the model found in each frame."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from histozoo.results.summary import RESULT_FORMAT_VERSION, SlideSummary
from histozoo.tables.sidecars import compute_file_digest
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import write_atomically

SAMPLING_FILE = "sampling.json"
FRAME_TABLE = "frames.csv"
PREDICTION_FILE_NAMES = ("cells.csv", "tiles.csv", "objects.geojson.gz")


class StoredRecord(BaseModel):
    format_version: int = RESULT_FORMAT_VERSION

    def write(self, path: Path) -> None:
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def read(cls, path: Path, command: str) -> Self:
        """Read the file `path`, which `command` writes."""
        try:
            record = cls.model_validate_json(path.read_bytes())
        except OSError, ValidationError:
            raise HistozooError(
                f"{path} is missing or damaged. Give the output directory of `histozoo {command}`."
            ) from None
        if record.format_version > RESULT_FORMAT_VERSION:
            raise HistozooError(f"{path} was written by a newer histozoo. Upgrade histozoo.")
        return record


class Detection(NamedTuple):
    """A detected cell, or a test point with its predicted class. Coordinates are full-resolution pixels."""

    x: float
    y: float
    width: float
    height: float
    label: int


class Frame(BaseModel):
    name: str = ""
    slide: str
    """The name of the slide's result."""
    index: int
    """The frame's index in the slide's grid."""
    x: int
    y: int
    width: int
    height: int
    margin: int
    """The width of the context around the frame in its image."""
    downsample: int
    tissue_area: float
    """In units of a full frame."""
    counted_area: str | None
    """As WKT, if only a part of the frame's image is in the region or the mask."""
    detections: list[Detection]
    """All the cells in the frame's image, or the frame's test points."""

    @property
    def image_name(self) -> str:
        return f"{self.name}.png"

    @property
    def detection_array(self) -> NDArray[np.float64]:
        return np.array(self.detections, float).reshape(-1, len(Detection._fields))

    def to_image(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Convert x, y `points` from the slide's pixels to those of the frame's image."""
        return (points - [self.x, self.y] + self.margin) / self.downsample

    def to_slide(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        return points * self.downsample + [self.x, self.y] - self.margin

    def contains(self, points: NDArray[np.float64], inset: float = 0) -> NDArray[np.bool_]:
        offsets = points - [self.x, self.y]
        return ((offsets >= inset) & (offsets < np.subtract([self.width, self.height], inset))).all(axis=1)


class SampledSlide(BaseModel):
    path: str
    digest: str
    group: str
    animal: str
    width: int
    height: int
    cell_diameter: float
    """In px. For point counting, the spacing of the test points."""
    area_scale: float
    """The area of one pixel: in mm2 if every slide has a pixel size, or else 1."""
    frame_count: int
    training_frame_count: int
    """How many of `frame_count` overlap the model's training data, and are never sampled."""
    tissue_area: float
    """In units of a full frame."""
    totals: list[float]
    """The automatic count of each class, or its area in units of `area_scale`."""
    probability: float = 0
    """The probability with which each of the other frames was sampled."""


class Sampling(StoredRecord):
    """The content of `sampling.json`."""

    histozoo_version: str
    results: list[str]
    """The results directory, relative to this file and absolute."""
    seed: int
    frame_size: str
    region: str
    phenotype: str
    is_point_counting: bool
    class_names: list[str]
    group_column: str
    unit_noun: str
    slides: dict[str, SampledSlide]
    frames: list[Frame] = []

    @cached_property
    def manual_columns(self) -> list[str]:
        return [f"manual_{name}" for name in self.class_names]

    def check_results(self, summaries: dict[str, SlideSummary], results_directory: Path, names: Iterable[str]) -> None:
        """Raise an error unless each of `names` has the same result in `summaries` as when the frames were sampled."""
        for name in names:
            if name not in summaries or compute_result_digest(summaries[name]) != self.slides[name].digest:
                raise HistozooError(
                    f"The result of {name} in {results_directory} has changed or been removed since the frames were "
                    "sampled, so they do not validate it. Restore the result by repeating its original command, or "
                    "sample new frames in another directory. The manual counts are unchanged."
                )


def compute_result_digest(summary: SlideSummary) -> str:
    """Hash the inputs, totals and predictions of a result. Repeating a run, or moving its files, has no effect."""
    assert summary.folder
    text = summary.model_dump_json(include={"status", "run", "classes", "area_px"})
    paths = [summary.folder / name for name in PREDICTION_FILE_NAMES]
    prediction_path = next(filter(Path.is_file, paths), None)
    return hashlib.sha256(f"{text}{prediction_path and compute_file_digest(prediction_path)}".encode()).hexdigest()
