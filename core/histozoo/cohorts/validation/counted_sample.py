"""The counted frames of a study, joined with its results and groups."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from histozoo.cohorts.measures import list_measures
from histozoo.cohorts.validation.estimation import (
    MIN_FRAMES_PER_GROUP,
    Floats,
    GroupEstimator,
    GroupSample,
    LinearMeasures,
)
from histozoo.cohorts.validation.manual_counts import ManualCount
from histozoo.cohorts.validation.population import compute_corner_points, find_region_statistics
from histozoo.cohorts.validation.record import Frame, Sampling, StoredRecord
from histozoo.results.statistics import ClassCount, RegionStatistics
from histozoo.results.summary import SlideSummary
from histozoo.tasks.report import Measure
from histozoo.utils.errors import HistozooError

VALIDATION_FILE = "validation.json"


class Counts(StoredRecord):
    """The content of `validation.json`, from which `compare` computes the correction for its own groups."""

    sampling: Sampling
    manual: dict[str, ManualCount]


class CountedMeasure(NamedTuple):
    """A measure in terms of the classes that people count."""

    measure: Measure
    numerator: list[int]
    denominator: list[int]
    """Empty unless the measure is a fraction."""

    @property
    def is_density(self) -> bool:
        return self.measure.name.startswith("per_mm2")

    @property
    def is_total(self) -> bool:
        return not (self.is_density or self.denominator)

    @property
    def label(self) -> str:
        return self.measure.label.replace(" per slide", " in total")


class CountedSample:
    def __init__(
        self, counts: Counts, summaries: Mapping[str, SlideSummary], units: Mapping[str, tuple[str, str]]
    ) -> None:
        """`units` has the group and the animal of each slide to include."""
        self.counts = counts
        self.sampling = sampling = counts.sampling
        self.units = units
        self.statistics = {
            name: find_region_statistics(summaries[name], sampling.region) or RegionStatistics() for name in units
        }
        self.groups = list(dict.fromkeys(group for group, _ in units.values()))
        sampled_frames = [frame for frame in sampling.frames if frame.slide in units]
        self.frames = [frame for frame in sampled_frames if counts.manual[frame.name].counts is not None]
        self.skipped_frames = [frame for frame in sampled_frames if counts.manual[frame.name].counts is None]
        self.frame_groups = np.array([units[frame.slide][0] for frame in self.frames], object)
        self._check_frame_counts()
        self.manual = np.array([counts.manual[frame.name].counts for frame in self.frames], float)
        """`[frames, classes]`: the number of cells or test points."""
        self.measures = list(_iter_counted_measures(sampling, list(self.statistics.values())))
        self.is_total = np.array([measure.is_total for measure in self.measures])

    @cached_property
    def automatic(self) -> Floats:
        """The automatic counts, as `manual`, by the edge rule that the counter followed.

        Both rules count each cell in exactly one frame, so the choice changes only the precision.
        """
        candidates = [np.array([self._count_detections(frame, False) for frame in self.frames], float)]
        if not self.sampling.is_point_counting:
            candidates.append(np.array([self._count_detections(frame, True) for frame in self.frames], float))
        return min(candidates, key=lambda counts: float((self.manual - counts).var(axis=0).sum()))

    @cached_property
    def frame_units(self) -> Floats:
        """What one count in each frame stands for: a cell, or the area around a test point."""
        if not self.sampling.is_point_counting:
            return np.ones(len(self.frames))
        areas = [frame.detection_array[:1, 2:4].prod() * bool(frame.detections) for frame in self.frames]
        return np.multiply(areas, [self.sampling.slides[frame.slide].area_scale for frame in self.frames])

    @cached_property
    def estimators(self) -> dict[str, GroupEstimator]:
        return {group: self._build_estimator(group) for group in self.groups}

    def list_slides(self, group: str) -> list[str]:
        return [name for name, unit in self.units.items() if unit[0] == group]

    def _count_detections(self, frame: Frame, follows_lines: bool) -> NDArray[np.intp]:
        cells = frame.detection_array
        slide = self.sampling.slides[frame.slide]
        points = compute_corner_points(cells, (slide.height, slide.width)) if follows_lines else cells[:, :2]
        return np.bincount(cells[frame.contains(points), 4].astype(int), minlength=len(self.sampling.class_names))

    def _build_estimator(self, group: str) -> GroupEstimator:
        names = self.list_slides(group)
        slides = [self.sampling.slides[name] for name in names]
        indices = {name: index for index, name in enumerate(names)}
        rows = np.flatnonzero(self.frame_groups == group)
        unit = float(self.frame_units.max()) or 1
        scales = self.frame_units[rows, None] / unit
        sample = GroupSample(
            slide_totals=np.array([[slide.tissue_area, *np.divide(slide.totals, unit)] for slide in slides]),
            slide_frame_counts=np.array([slide.frame_count for slide in slides], float),
            slide_probabilities=np.array([slide.probability for slide in slides]),
            slide_animals=np.unique([self.units[name][1] for name in names], return_inverse=True)[1],
            frame_slides=np.array([indices[self.frames[row].slide] for row in rows]),
            frame_totals=np.c_[[self.frames[row].tissue_area for row in rows], self.automatic[rows] * scales],
            errors=(self.manual[rows] - self.automatic[rows]) * scales,
        )
        statistics = [self.statistics[name] for name in names]
        automatic = [[entry.measure.compute_ratio(slide) or (0, 0) for entry in self.measures] for slide in statistics]
        coefficients = np.zeros((len(names), len(self.sampling.class_names), len(self.measures), 2))
        edge_factors = np.array([_compute_edge_factor(slide) for slide in statistics])[:, None]
        for index, entry in enumerate(self.measures):
            coefficients[:, entry.numerator, index, 0] = edge_factors if entry.is_density else unit
            coefficients[:, entry.denominator, index, 1] = unit
        return GroupEstimator(sample, LinearMeasures(np.array(automatic, float), coefficients))

    def _check_frame_counts(self) -> None:
        for group in self.groups:
            slides = [self.sampling.slides[name] for name in self.list_slides(group)]
            min_count = min(MIN_FRAMES_PER_GROUP, max(sum(slide.frame_count for slide in slides), 1))
            count = int((self.frame_groups == group).sum())
            if count < min_count:
                location = f" in the group '{group}'" if group else ""
                raise HistozooError(
                    f"Too few frames are counted: {count}{location}, and at least {min_count} are needed. Count more "
                    "of the frames, or add some with `histozoo sample-frames` and a larger --count."
                )


def _iter_counted_measures(sampling: Sampling, slides: list[RegionStatistics]) -> Iterator[CountedMeasure]:
    """Yield the counts, densities and fractions that `slides` have and that the counted classes determine."""
    measures = {measure.name: measure for measure in list_measures(slides)}
    included = [index for index, name in enumerate(sampling.class_names) if name not in slides[0].excluded_classes]
    populations = {name: [index] for index, name in enumerate(sampling.class_names)}
    terms: dict[str, tuple[list[int], list[int]]] = {}
    if sampling.phenotype:
        populations = {sampling.phenotype: [0]}
        if len(slides[0].included_classes) == 1:
            populations[slides[0].included_classes[0]] = included
    for prefix in ("count", "per_mm2", "share", "area_mm2"):
        for name, indices in populations.items():
            terms[f"{prefix}_{name}"] = indices, included if prefix == "share" else []
    terms["per_mm2"] = included, []
    if sampling.phenotype == "DAB+":
        terms["dab_positive_share"] = [0], included
    return (CountedMeasure(measures[name], *indices) for name, indices in terms.items() if name in measures)


def _compute_edge_factor(statistics: RegionStatistics) -> float:
    """Return the mean weight of a cell in a density, in which cells on the image's edge count in part."""
    counts = [entry for entry in statistics.classes.values() if isinstance(entry, ClassCount) and entry.count]
    return sum(entry.weighted_count for entry in counts) / sum(entry.count for entry in counts) if counts else 1
