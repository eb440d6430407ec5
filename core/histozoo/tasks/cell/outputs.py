"""The table, contours and overview of a slide's classified cells."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.regions import list_smallest_regions
from histozoo.annotations.writing import FeatureEncoder
from histozoo.cells.compartments import measure_compartments
from histozoo.cells.contours import Cells
from histozoo.cells.edges import compute_edge_weights
from histozoo.cells.staining import measure_contour_stains
from histozoo.model.card import is_out_of_distribution
from histozoo.results.animals import WHOLE_SLIDE_REGION
from histozoo.results.class_regions import measure_tissue_area
from histozoo.results.columns import apply_corrections, format_prediction_header, predict_labels
from histozoo.results.measurements import measure_cells, measure_signals, sum_intensities
from histozoo.results.plots.cells import CellPanel
from histozoo.results.plots.class_map import draw_tissue_contour
from histozoo.results.plots.intensities import IntensityPlot
from histozoo.results.statistics import CellAccumulator, RegionStatistics
from histozoo.tasks.cell.records import CellRecords, RecordFormatter, insert_region
from histozoo.tasks.cell.slide import CellSlideTask
from histozoo.tasks.cell.spatial import SpatialAccumulator, write_hotspots
from histozoo.tasks.outputs import ROWS_PER_WRITE, SlideOutputs
from histozoo.tasks.slide_task import ChunkStore
from histozoo.utils.colours import Colour
from histozoo.utils.files import open_csv_file
from histozoo.utils.processes import map_with_processes

logger = logging.getLogger(__name__)


class CellOutputs(SlideOutputs[CellSlideTask]):
    @property
    def file_names(self) -> tuple[str, ...]:
        return "cells.csv", "objects.geojson.gz", "overview.png"

    def is_empty(self, statistics: RegionStatistics) -> bool:
        return not (statistics.cells or statistics.area_px)

    def write(
        self, directory: Path, chunks: ChunkStore, run_id: str
    ) -> tuple[RegionStatistics, dict[str, RegionStatistics]]:
        scorer = self.slide_task.scorer
        classifier = scorer.create_classifier(self.class_colours, self.predictor.excluded_classes)
        intensity_plot = IntensityPlot(scorer, self.slide_task.diameter)
        roi = self.roi
        class_names = self.predictor.class_names
        threshold = self.predictor.ood_threshold
        regions = roi.regions if roi else {}
        thumbnail = self.slide_task.survey.thumbnail
        has_dab = scorer.has_dab
        has_ood_scores = bool(threshold)
        create_accumulator = partial(
            CellAccumulator, class_names, has_ood_scores, has_dab, self.predictor.excluded_classes
        )
        slide_accumulator = create_accumulator()
        region_accumulators = {name: create_accumulator() for name in sorted(regions)}
        # Coloured outlines are hard to see on false colours.
        background = thumbnail.max(axis=2, keepdims=True).repeat(3, 2) // 2 if self.slide.glow else thumbnail
        cell_panel = CellPanel(background, self.slide.size, self.class_colours, not classifier and len(class_names) > 1)
        measurement_columns = insert_region(list(measure_cells(Cells.from_geometries([]), scorer)), "region")
        spatial = SpatialAccumulator(roi, scorer, self.predictor, self.slide_task.hotspot_cells)
        header = [
            "x",
            "y",
            "width",
            "height",
            *format_prediction_header(class_names, threshold),
            *measurement_columns,
            *spatial.column_names,
            *(["intensity_class"] if classifier else []),
            "on_edge",
        ]
        if self.corrections is not None:
            header.append("correction")

        def iter_records() -> Iterator[CellRecords]:
            first_index = 0
            for cells, probabilities, ood_scores, changes in self._iter_corrected_cells(
                chunks, slide_accumulator, region_accumulators
            ):
                labels = predict_labels(probabilities)
                is_ood = is_out_of_distribution(ood_scores, threshold)
                edge_mask, density_weights = compute_edge_weights(cells, self.slide.size, self.slide_task.diameter)
                grades = scorer.compute_grades(cells)
                columns: tuple[Any, ...] = (
                    probabilities,
                    is_ood,
                    grades[:, 0] if has_dab else np.zeros(len(cells), np.intp),
                    density_weights,
                )
                slide_accumulator.add(*columns)
                is_included = slide_accumulator.is_included(labels)
                self._add_scores(slide_accumulator, cells, is_included, grades, labels, density_weights)
                members = roi.find_members(cells.centres) if roi else {}
                for name, rows in members.items():
                    region_accumulators[name].add(*(column[rows] for column in columns))
                    included_rows = rows[is_included[rows]]
                    self._add_scores(region_accumulators[name], cells, included_rows, grades, labels, density_weights)
                classes = classifier.classify(labels, grades) if classifier else self._get_classes(labels)
                cell_panel.add(cells, [entry and entry[1] for entry in classes], is_ood)
                intensity_plot.add(cells.take(np.flatnonzero(is_included)))
                measurements = measure_signals(cells, scorer)
                measurements |= spatial.add_cells(cells.centres, members, is_included, labels, grades)
                region_names = list_smallest_regions(members, len(cells))
                grade_columns = [[entry and entry[0] for entry in classes]] if classifier else []
                last_columns = [*grade_columns, edge_mask.tolist(), *changes.T.tolist()]
                yield CellRecords(
                    first_index, cells, probabilities, ood_scores, classes, region_names, measurements, last_columns
                )
                first_index += len(cells)

        encoder = FeatureEncoder(directory / "objects.geojson.gz", run_id)
        formatter = RecordFormatter(class_names, threshold, self.slide.mpp, encoder)
        with (
            open_csv_file(directory / "cells.csv", header) as table,
            encoder.open_file() as append_features,
            closing(map_with_processes(formatter.format_records, iter_records())) as batches,
        ):
            for rows_text, features in batches:
                table.write(rows_text)
                append_features(features)
        statistics = self._compute_statistics(slide_accumulator, roi.union if roi else None)
        region_statistics = {
            name: self._compute_statistics(accumulator, regions[name])
            for name, accumulator in region_accumulators.items()
        }
        all_statistics = {WHOLE_SLIDE_REGION: statistics, **region_statistics}
        spatial.update_statistics(all_statistics)
        write_hotspots(directory, all_statistics, run_id)
        statistics.intensity_classes = classifier.classes if classifier else {}
        if classifier or self.slide.glow:
            intensity_plot.write(directory / "intensities.png", self.format_title(statistics), statistics)
        panels = {
            "Slide and tissue outline": draw_tissue_contour(thumbnail, self.slide_task.survey.tissue),
            "Cells": cell_panel.image,
        }
        legend = cell_panel.build_legend(statistics) + cell_panel.draw_hotspots(panels["Cells"], statistics.hotspots)
        self.write_overview(directory, statistics, panels, legend)
        return statistics, region_statistics

    def _get_classes(self, labels: np.ndarray) -> list[tuple[str, Colour] | None]:
        """Return the name and colour of each label's class, or None for -1."""
        classes = [*self.class_colours.items(), None]
        return [classes[label] for label in labels.tolist()]

    def _add_scores(
        self, accumulator: CellAccumulator, cells: Cells, rows: slice | np.ndarray, *columns: np.ndarray
    ) -> None:
        """Add the `rows` of `cells`. `columns` are their grades, labels and density weights."""
        scorer = self.slide_task.scorer
        grades, labels, weights = (column[rows] for column in columns)
        accumulator.add_intensities(sum_intensities(cells, scorer, rows))
        predictor = self.predictor
        class_labels = {
            name: label for label, name in enumerate(predictor.class_names) if name not in predictor.excluded_classes
        }
        accumulator.add_phenotypes(scorer.count_phenotypes(grades, labels, weights, class_labels))

    def _compute_statistics(self, accumulator: CellAccumulator, region: BaseGeometry | None) -> RegionStatistics:
        """Return the statistics of `region`, or with None of the slide. Densities are over the searched tissue."""
        search_regions = [area for area in (region, self.slide_task.searched_area) if area is not None]
        tissue = self.slide_task.survey.tissue
        area = measure_tissue_area(shapely.intersection_all(search_regions), tissue) if search_regions else tissue.area
        roi_area = search_regions[0].area if search_regions else None
        mpp = self.slide.mpp
        scorer = self.slide_task.scorer
        # This adds the intensity and phenotype columns even if there is no cell.
        no_cells = Cells.from_geometries([])
        self._add_scores(accumulator, no_cells, slice(None), scorer.compute_grades(no_cells), *np.empty((2, 0), int))
        area_mm2 = mpp and float(area) * mpp**2 / 1e6
        roi_area_mm2 = mpp and roi_area and roi_area * mpp**2 / 1e6
        statistics = accumulator.compute_statistics(area_mm2, roi_area_mm2)
        statistics.area_px = round(area)
        statistics.drawn_area_px = round(roi_area) if roi_area is not None else None
        statistics.scoring = scorer.description
        if not self.slide.glow:
            statistics.dab_thresholds = list(scorer.markers[0].thresholds)
        return statistics

    def _iter_corrected_cells(
        self, chunks: ChunkStore, slide_accumulator: CellAccumulator, region_accumulators: dict[str, CellAccumulator]
    ) -> Iterator[tuple[Cells, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the corrected predictions with their `correction` column, and count the changes."""
        if self.corrections is None:
            yield from ((*result, np.empty((len(result[0]), 0))) for result in self._iter_predictions(chunks))
            return
        from histozoo.datasets.corrections import REMOVE, match_cell_corrections

        def count_corrections(change: str, centres: np.ndarray) -> None:
            slide_accumulator.corrections.update({f"cells_{change}": len(centres)})
            for name, rows in (self.roi.find_members(centres) if self.roi else {}).items():
                region_accumulators[name].corrections.update({f"cells_{change}": len(rows)})

        for change in ("added", "removed", "reclassified"):
            count_corrections(change, np.empty((0, 2)))
        class_names = self.predictor.class_names
        diameter = self.slide_task.diameter
        start = 0
        matches = match_cell_corrections(
            self.corrections, class_names, (cells for cells, *_ in self._iter_predictions(chunks)), diameter
        )
        for cells, probabilities, ood_scores in self._iter_predictions(chunks):
            corrected_labels = matches.detection_labels[start : start + len(cells)]
            start += len(cells)
            is_changed = apply_corrections(probabilities, corrected_labels)
            retained_indices = np.flatnonzero(corrected_labels != REMOVE)
            count_corrections("reclassified", cells.centres[is_changed])
            count_corrections("removed", cells.centres[corrected_labels == REMOVE])
            changes = np.where(is_changed[retained_indices, None], "reclassified", "")
            yield cells.take(retained_indices), probabilities[retained_indices], ood_scores[retained_indices], changes
        rows = np.flatnonzero(
            self.roi.contains(matches.added_cells.centres) if self.roi else matches.added_cells.vertex_counts
        )
        unlabelled_count = int((matches.added_labels[rows] < 0).sum())
        if unlabelled_count:
            logger.warning(
                "%s annotations on %s have no class and no detected cell, and are not counted.",
                unlabelled_count,
                self.slide.path,
            )
        rows = rows[matches.added_labels[rows] >= 0]
        if len(rows):
            added_cells = matches.added_cells.take(rows)
            expansion = self.slide_task.scorer.expansion
            measured_cells = []
            for index in np.arange(len(rows))[:, None]:
                cell = added_cells.take(index)
                cell = replace(cell, stains=measure_contour_stains(self.slide, cell, diameter))
                measured_cells.append(measure_compartments(self.slide, cell, diameter, expansion))
            count_corrections("added", added_cells.centres)
            probabilities = np.eye(len(class_names), dtype=np.float32)[matches.added_labels[rows]]
            changes = np.full((len(rows), 1), "added")
            yield Cells.concatenate(measured_cells), probabilities, np.zeros(len(rows)), changes

    def _iter_predictions(self, chunks: ChunkStore) -> Iterator[tuple[Cells, np.ndarray, np.ndarray]]:
        """Yield the counted cells in reading order, with their probabilities and out-of-distribution scores."""
        for cells, outputs in self.slide_task.iter_cells(chunks, ROWS_PER_WRITE):
            probabilities, ood_scores, _ = self.predictor.split_outputs(outputs)
            yield cells, probabilities, ood_scores
