"""Labelled images, before any pixel is read."""

from dataclasses import dataclass, field
from pathlib import Path

from shapely.geometry.base import BaseGeometry

from histozoo.annotations.shapes import Drawn
from histozoo.utils.colours import Colour

FEATURE_SUFFIX = ".h5"


@dataclass(frozen=True)
class Sample:
    """An image with one label, with labelled regions, or with annotated cells."""

    path: Path
    label: str | None = None
    regions: dict[str, BaseGeometry] = field(default_factory=dict)
    group: str | None = None
    """The patient, animal or slide that the image comes from."""
    mpp: float | None = None
    """The pixel size from a table, in um/px."""
    cell_annotations: list[Drawn] = field(default_factory=list)
    """A point or a polygon for each cell."""
    fully_annotated_region: BaseGeometry | None = None
    """The area in which every cell is annotated."""

    @property
    def is_feature_file(self) -> bool:
        """Whether the file holds the features of the image's tiles instead of its pixels."""
        return self.path.suffix.lower() == FEATURE_SUFFIX

    @property
    def labels(self) -> set[str]:
        return set(filter(None, [self.label, *self.regions, *(cell.label for cell in self.cell_annotations)]))


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]
    grouping: str | None = None
    """A description of the source of the groups, which names no patient. None if there are no groups."""
    warnings: list[str] = field(default_factory=list)
    """Messages about the data for the user."""
    colours: dict[str, Colour] = field(default_factory=dict)
    """The colour of each class that has one in its annotations."""

    @property
    def is_annotated(self) -> bool:
        return self.samples[0].label is None
