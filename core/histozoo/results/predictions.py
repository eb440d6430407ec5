"""Classified tiles or cells as arrays, for programs that show or analyse them."""

import csv
import gzip
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from histozoo.results.columns import count_classes, format_prediction_header, format_prediction_rows, predict_labels
from histozoo.results.statistics import IntensityClass
from histozoo.results.summary import SlideSummary
from histozoo.utils.colours import Colour, assign_class_colours
from histozoo.utils.errors import HistozooError
from histozoo.utils.notebook import DisplayMixin, TableData, render_bar_chart

if TYPE_CHECKING:
    from histozoo.cells.contours import Cells
    from histozoo.results.label_image import LabelImage

READ_SIZE_BYTES = 250_000


class IntensityLabels(NamedTuple):
    """The intensity class of each cell, such as 1+ or NeuN+ c-Fos-."""

    class_names: list[str]
    colours: list[Colour]
    labels: NDArray[np.intp]
    """Each cell's index in `class_names`, or -1 for a cell that could not be read."""

    @classmethod
    def from_summary(cls, summary: SlideSummary, cell_classes: Sequence[str] = ()) -> Self | None:
        """Index the name of each cell's class. Return None if `summary` has no intensity classes."""
        return cls.from_classes(summary.intensity_classes, cell_classes)

    @classmethod
    def from_classes(cls, classes: Mapping[str, IntensityClass], cell_classes: Sequence[str]) -> Self | None:
        indices = {name: index for index, name in enumerate(classes)}
        colours = [cells.colour for cells in classes.values()]
        labels = np.array([indices.get(name, -1) for name in cell_classes], np.intp)
        return cls(list(indices), colours, labels) if indices else None


@dataclass(frozen=True)
class Findings(DisplayMixin):
    """The predictions on a slide. Each array has a row for each tile or cell, in full-resolution pixels."""

    class_names: list[str]
    places: NDArray[np.float64]
    """x and y of a tile's top left corner, or of a cell's centroid."""
    probabilities: NDArray[np.float32]
    """NaN for a tile or cell that could not be read."""
    unfamiliar: NDArray[np.bool_]
    square: tuple[int, int] | None
    """The height and width of a tile, or with overlap of the stride between tiles. None for cells."""
    colours: list[Colour]
    """The colour of each class."""
    outlines: Cells | None = None
    """The contours of cells, if requested. `polygons()` returns them for Shapely, and `rings()` as arrays."""
    label_image: LabelImage | None = None
    """For a pixel model, the class of every pixel, in its `levels`. The rows are then a regular sample of it."""
    intensity_classes: IntensityLabels | None = None
    """For cells that were scored by intensity thresholds."""

    @property
    def labels(self) -> NDArray[np.intp]:
        """The index of the most probable class, or -1 for a tile or cell that could not be read."""
        return predict_labels(self.probabilities)

    def _get_table(self) -> TableData:
        rows = zip(
            self.places.tolist(),
            format_prediction_rows(self.class_names, self.probabilities),
            self.unfamiliar,
            strict=True,
        )
        return ["x", "y", *format_prediction_header(self.class_names), "unfamiliar"], (
            [*xy, *row, is_ood] for xy, row, is_ood in rows
        )

    def _render_plots(self) -> list[bytes]:
        return render_bar_chart("number", count_classes(self.class_names, self.probabilities), self.colours)


def read_prediction_table(path: Path, summary: SlideSummary) -> tuple[Findings, NDArray[np.float64]]:
    """Return the predictions in the CSV file `path` as points, and the `[N, 2]` width and height of each."""
    class_names = list(summary.classes)
    table, cell_classes = _read_columns(path, class_names, bool(summary.intensity_classes))
    probabilities = table[:, 4:-1].astype(np.float32)
    colours = assign_class_colours(class_names, summary.class_colours)
    intensity_classes = IntensityLabels.from_summary(summary, cell_classes)
    predictions = Findings(class_names, table[:, :2], probabilities, table[:, -1] > 0, None, colours)
    return replace(predictions, intensity_classes=intensity_classes), table[:, 2:4]


def _read_columns(
    path: Path, class_names: list[str], has_intensity_classes: bool
) -> tuple[NDArray[np.float64], list[str]]:
    """Return x, y, width, height, each probability and the OOD flag, and the names of any intensity classes.

    PyArrow, if installed, is several times as fast.
    """
    import pandas as pd

    parser_options: Any = {"engine": "pyarrow"} if find_spec("pyarrow") else {"float_precision": "round_trip"}
    try:
        with path.open(encoding="utf-8", newline="") as file:
            ood_columns = ["unfamiliar"] if "unfamiliar" in next(csv.reader(file)) else []
        columns = ["x", "y", "width", "height", *(f"prob_{name}" for name in class_names)]
        text_columns = ["intensity_class"] if has_intensity_classes else []
        table = pd.read_csv(path, usecols=columns + ood_columns + text_columns, **parser_options)
        cell_classes = table["intensity_class"].tolist() if has_intensity_classes else []
        return np.c_[table[columns].to_numpy(float), table[ood_columns].eq(True).any(axis=1)], cell_classes
    except (OSError, ValueError, LookupError, StopIteration, csv.Error) as error:
        raise HistozooError(f"{path} is missing or has been changed ({error}). Run infer with --overwrite.") from None


def read_contours(path: Path, centres: NDArray[np.float64]) -> Cells:
    """Parse the contours in histozoo's own GeoJSON layout, which has a line for each cell, in the table's order."""
    from histozoo.cells.contours import SUBPIXELS_PER_PIXEL, Cells

    corners = [np.empty(0, np.int32)]
    counts = list[int]()
    try:
        with gzip.open(path) as file:
            while lines := file.readlines(READ_SIZE_BYTES):
                rings = [
                    line.partition(b'"coordinates":[[[')[2].partition(b"]]")[0] for line in lines if b"[[[" in line
                ]
                counts += [ring.count(b"[") + 1 for ring in rings]
                numbers = np.fromstring(b",".join(rings).translate(None, b"[]"), sep=",")
                corners.append(np.rint(numbers * SUBPIXELS_PER_PIXEL).astype(np.int32))
        if len(counts) != len(centres):
            raise ValueError(f"it has {len(counts):,} cells, and the table {len(centres):,}")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise HistozooError(f"{path} is missing or has been changed ({error}). Run infer with --overwrite.") from None
    missing_stains = np.full((len(centres), 6), np.nan, np.float32)
    vertices = np.concatenate(corners).reshape(-1, 2)
    return Cells(centres, vertices, np.array(counts, np.int64), missing_stains, missing_stains[:, :0])
