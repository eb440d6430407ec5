"""The classified pixels of part of an image, and how a click on them edits the annotations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from numpy.typing import NDArray

from histozoo.annotations.shapes import Drawn
from histozoo.results.label_image import LabelImage, Labels, get_label_dtype
from histozoo.results.predictions import Findings
from histozoo.studies.previews.base import Annotations, Coordinates, Preview
from histozoo.utils.geometry import Size


@dataclass(frozen=True)
class MemoryLabelImage(LabelImage):
    """A label image of one level, whose chunks are in memory. `path` is that of the slide."""

    chunks: Mapping[tuple[int, int], Labels]
    """The chunks that were classified, by row and column."""

    @property
    def level_shapes(self) -> list[Size]:
        return [self.shape]

    def _read_chunk(self, level: int, row: int, column: int) -> Labels | None:
        return self.chunks.get((row, column))


class PixelPreview(Preview):
    """The classes are in `predictions.label_image`. Its rows are the mean probabilities of small blocks of pixels."""

    def apply_corrections(
        self, annotations: Annotations, class_names: Sequence[str]
    ) -> tuple[Findings, NDArray[np.float64]]:
        """Return the predictions in the order of `class_names`. As in `infer`, annotations override no pixel."""
        predictions = self.predictions
        label_image = predictions.label_image
        if isinstance(label_image, MemoryLabelImage):
            labels = [class_names.index(name) + 1 if name in class_names else 0 for name in predictions.class_names]
            lookup_table = np.array([0, *labels], get_label_dtype(len(class_names)))
            chunks = {index: lookup_table[chunk] for index, chunk in label_image.chunks.items()}
            label_image = replace(label_image, chunks=chunks, dtype=lookup_table.dtype)
        scores = self._align_probabilities(class_names)
        aligned = replace(predictions, class_names=list(class_names), probabilities=scores, label_image=label_image)
        return aligned, np.empty((0, 2))

    def format_class_totals(self, predictions: Findings) -> list[str]:
        """Return each class's percentage of the classified area."""
        label_image = predictions.label_image
        counts = np.zeros(len(predictions.class_names) + 1)
        for chunk in label_image.chunks.values() if isinstance(label_image, MemoryLabelImage) else ():
            counts += np.bincount(chunk.ravel(), minlength=len(counts))
        total = counts[1:].sum()
        return [f"{count / total:.0%}" if total else "" for count in counts[1:]]

    def annotate_at(
        self, annotations: Annotations, coordinates: Coordinates, label: str, is_exact: bool = False
    ) -> list[Drawn]:
        """Add a point, which trains like a short scribble."""
        return [*annotations, Drawn(shapely.Point(coordinates), label)]
