"""The predictions for part of an image, and how a click on them edits the annotations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.shapes import FULLY_ANNOTATED, NOT_A_CELL, Drawn, make_valid
from histozoo.cells.contours import Cells
from histozoo.cells.external import is_cell_sized
from histozoo.datasets.cell_planning import SAME_CELL_DIAMETERS, compute_centroids
from histozoo.datasets.corrections import KEEP, REMOVE, match_cell_corrections, match_tile_corrections
from histozoo.results.predictions import Findings
from histozoo.studies.settings import StudySettings
from histozoo.utils.errors import HistozooError
from histozoo.utils.progress import Monitor

type Annotations = Sequence[Drawn]
type Coordinates = tuple[float, float]

CLICK_RADIUS = 0.4  # in cell diameters


class PreviewRequest(NamedTuple):
    image: Path
    centre: Coordinates
    mpp: float | None
    settings: StudySettings
    monitor: Monitor
    model: Path | None
    training_options: Mapping[str, Any]
    """The keywords of `train`. Empty for a job without a model."""
    refit: tuple[Path, str] | None
    """To fit a classifier first: the directory of annotated images, and a hash of all that the fit depends on."""


@dataclass(frozen=True)
class Preview:
    """The predictions for part of an image. Each editing method takes annotations and returns the edited list."""

    predictions: Findings
    """The probabilities of a cell that has no class yet are NaN."""
    area: shapely.Polygon
    """The part of the image that the predictions cover."""
    diameter: float = 0
    """The typical cell diameter in pixels. It is 0 for tiles."""
    error_message: str = ""
    """Why training on the latest annotations failed. Empty if it did not."""

    @classmethod
    def create_empty(cls, size: tuple[int, int], class_names: Sequence[str], diameter: float) -> Preview:
        """Return a preview without predictions for an image of `size`: of cells, or of tiles if `diameter` is 0."""
        return cls(cls.create_empty_predictions(class_names, diameter > 0), shapely.box(0, 0, *size[::-1]), diameter)

    @staticmethod
    def create_empty_predictions(class_names: Sequence[str], has_cells: bool) -> Findings:
        scores = np.empty((0, max(len(class_names), 1)), np.float32)
        tile_stride = None if has_cells else (1, 1)
        contours = Cells.from_geometries([]) if has_cells else None
        return Findings(list(class_names), np.empty((0, 2)), scores, np.empty(0, bool), tile_stride, [], contours)

    def apply_corrections(
        self, annotations: Annotations, class_names: Sequence[str]
    ) -> tuple[Findings, NDArray[np.float64]]:
        """Return the predictions as `infer --corrections` counts them, and the x, y of the removed cells."""
        predictions = self.predictions
        scores = self._align_probabilities(class_names)
        # A one-hot row for each class, then a NaN row for a cell without a class.
        one_hot = np.r_[np.eye(scores.shape[1]), np.full((1, scores.shape[1]), np.nan)].astype(np.float32)
        if predictions.outlines is None:
            labels = match_tile_corrections(annotations, class_names, self._centres)
            scores[labels >= 0] = one_hot[labels[labels >= 0]]
            return replace(predictions, class_names=list(class_names), probabilities=scores), np.empty((0, 2))
        corrections = match_cell_corrections(annotations, class_names, [predictions.outlines], self.diameter)
        labels = corrections.detection_labels
        scores[labels >= 0] = one_hot[labels[labels >= 0]]
        keep_indices = np.flatnonzero(labels != REMOVE)
        cells = Cells.concatenate([predictions.outlines.take(keep_indices), corrections.added_cells])
        scores = np.r_[scores[keep_indices], one_hot[corrections.added_labels]]
        is_ood = np.zeros(len(cells), bool)
        corrected_predictions = Findings(list(class_names), cells.centres, scores, is_ood, None, [], cells)
        return corrected_predictions, predictions.places[labels == REMOVE]

    def format_class_totals(self, predictions: Findings) -> list[str]:
        """Return the number of cells or tiles of each class in `predictions`, which are from `apply_corrections`."""
        labels = predictions.labels
        return [f"{count:,}" for count in np.bincount(labels[labels >= 0], minlength=len(predictions.class_names))]

    def rank_by_uncertainty(self, annotations: Annotations, class_names: Sequence[str]) -> NDArray[np.float64]:
        """Return the centres of the unannotated cells or tiles, by increasing margin between their top two classes.

        Without class probabilities, the cells of the most atypical area come first, as they may be merged or split.
        """
        scores = np.sort(self._align_probabilities(class_names), axis=1)
        contours = self.predictions.outlines
        if not len(scores):
            return np.empty((0, 2))
        if contours is not None and (scores.shape[1] < 2 or np.isnan(scores).all()):
            log_areas = np.log(shapely.area(contours.polygons()))
            order = np.argsort(-abs(log_areas - np.median(log_areas)))
        else:
            order = np.argsort(scores[:, -1] - scores[:, -2])
        return self._centres[order[self._match_corrections(annotations, class_names)[order] == KEEP]]

    def annotate_at(
        self, annotations: Annotations, coordinates: Coordinates, label: str, is_exact: bool = False
    ) -> list[Drawn]:
        """Assign `label` to the cell or tile at `coordinates`, or add a cell there. `is_exact` always adds a cell."""
        if self.predictions.square:
            if not len(self.predictions.places):
                raise HistozooError(
                    "Annotate some regions of each class and train first. Then a click corrects a tile."
                )
            size = np.array(self.predictions.square[::-1])
            corner = np.array(coordinates) // size * size
            tile = shapely.box(*corner, *(corner + size))
            other_annotations = [annotation for annotation in annotations if not annotation.geometry.equals(tile)]
            return [*other_annotations, Drawn(tile, label)]
        cell_index, hits = self._find_cell_at(annotations, coordinates)
        if hits and not is_exact:
            return [
                replace(annotation, label=label, colour=None) if annotation is hits[0] else annotation
                for annotation in annotations
            ]
        point = shapely.Point(coordinates if cell_index is None or is_exact else self._centres[cell_index])
        return [*annotations, Drawn(point, label)]

    def remove_cell_at(self, annotations: Annotations, coordinates: Coordinates, radius: float = 0) -> list[Drawn]:
        """Toggle whether the detection at `coordinates` is annotated as not a cell. For tissue, delete annotations."""
        if self.predictions.square:
            return self.delete_annotation_at(annotations, coordinates, radius)
        cell_index, hits = self._find_cell_at(annotations, coordinates)
        other_annotations = [annotation for annotation in annotations if not (hits and annotation is hits[0])]
        if cell_index is None or len(hits) > 1 or (hits and hits[0].label == NOT_A_CELL):
            return other_annotations
        return [*other_annotations, Drawn(shapely.Point(self._centres[cell_index]), NOT_A_CELL)]

    def delete_annotation_at(
        self, annotations: Annotations, coordinates: Coordinates, radius: float = 0
    ) -> list[Drawn]:
        """Delete the cell annotation at `coordinates`, or else the smallest annotation within `radius` px of them."""
        point = shapely.Point(coordinates)
        hits = [annotation for annotation in annotations if annotation.geometry.dwithin(point, radius)]
        hits.sort(key=lambda annotation: (annotation.geometry.area, annotation.geometry.distance(point)))
        if not self.predictions.square:
            _, cell_hits = self._find_cell_at(annotations, coordinates)
            hits = cell_hits + hits
        return [annotation for annotation in annotations if not (hits and annotation is hits[0])]

    def confirm_region(self, annotations: Annotations, region: BaseGeometry, class_names: Sequence[str]) -> list[Drawn]:
        """Declare `region` fully annotated as displayed: each uncorrected detection in it becomes an annotation."""
        region = make_valid(region).intersection(self.area)
        if not region.area:
            raise HistozooError("Cells have not been detected there yet. Wait until their outlines appear.")
        is_uncorrected = self._match_corrections(annotations, class_names) == KEEP
        is_accepted = is_uncorrected & shapely.intersects_xy(region, *self._centres.T)
        aligned_predictions = replace(self.predictions, probabilities=self._align_probabilities(class_names))
        labels = aligned_predictions.labels[is_accepted].tolist()
        label_names = [*class_names, None]  # the label -1 means no class
        cell_annotations = [
            Drawn(shapely.Point(centre), label_names[label])
            for centre, label in zip(self._centres[is_accepted], labels, strict=True)
        ]
        other_annotations = [
            annotation
            for annotation in annotations
            if not (annotation.is_fully_annotated and region.covers(annotation.geometry))
        ]
        return [*other_annotations, *cell_annotations, Drawn(region, FULLY_ANNOTATED)]

    @property
    def _centres(self) -> NDArray[np.float64]:
        return self.predictions.places + np.divide((self.predictions.square or (0, 0))[::-1], 2)

    def _align_probabilities(self, class_names: Sequence[str]) -> NDArray[np.float32]:
        """Return the probabilities in the order of `class_names`, of which the model may know only a subset."""
        predictions = self.predictions
        fill_value = 1 if len(class_names) == 1 else np.nan
        scores = np.full((len(predictions.places), max(len(class_names), 1)), fill_value, np.float32)
        if len(class_names) > 1 and predictions.class_names and set(predictions.class_names) <= set(class_names):
            scores[~np.isnan(predictions.probabilities[:, 0])] = 0
            columns = [class_names.index(name) for name in predictions.class_names]
            scores[:, columns] = predictions.probabilities
        return scores

    def _match_corrections(self, annotations: Annotations, class_names: Sequence[str]) -> NDArray[np.int16]:
        """Return the corrected class index of each cell or tile, or `KEEP` or `REMOVE`."""
        contours = self.predictions.outlines
        if contours is None:
            return match_tile_corrections(annotations, class_names, self._centres)
        return match_cell_corrections(annotations, class_names, [contours], self.diameter).detection_labels

    def _is_cell_annotation(self, annotation: Drawn) -> bool:
        if annotation.geometry.geom_type == "Point":
            return True
        is_reserved = annotation.is_fully_annotated or annotation.is_ignored
        return not is_reserved and is_cell_sized(annotation.geometry, self.diameter)

    def _find_cell_at(self, annotations: Annotations, coordinates: Coordinates) -> tuple[int | None, list[Drawn]]:
        """Return the index of the detection at `coordinates`, or None, and that cell's annotations, nearest first."""
        assert self.predictions.outlines is not None
        polygons = self.predictions.outlines.polygons()
        cell_indices = np.flatnonzero(shapely.intersects_xy(polygons, *coordinates))
        cell_index = int(cell_indices[0]) if len(cell_indices) else None
        cell_annotations = [annotation for annotation in annotations if self._is_cell_annotation(annotation)]
        centres = compute_centroids(cell_annotations)
        distances = np.linalg.norm(centres - coordinates, axis=1)
        geometries = np.array([annotation.geometry for annotation in cell_annotations], object)
        is_hit = shapely.intersects_xy(geometries, *coordinates)
        if cell_index is None:
            is_hit |= distances < CLICK_RADIUS * self.diameter
        else:
            is_hit |= shapely.intersects_xy(polygons[cell_index], *centres.T)
            is_hit |= np.linalg.norm(centres - self._centres[cell_index], axis=1) <= SAME_CELL_DIAMETERS * self.diameter
        return cell_index, [cell_annotations[index] for index in np.argsort(distances) if is_hit[index]]
