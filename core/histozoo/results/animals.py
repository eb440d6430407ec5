"""Cell counts per animal. An animal, not a slide or a cell, is one observation."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from histozoo.results.spatial_statistics import pool_distances, pool_hotspots
from histozoo.results.statistics import CellAccumulator, ClassCount, RegionStatistics
from histozoo.results.summary import SlideSummary
from histozoo.utils.files import open_csv_writer
from histozoo.utils.names import get_name_key

ANIMAL_TABLE = "animals.csv"
TREATMENT_PLOT = "treatments.png"
COLUMNS = ("animal", "treatment", "region", "slides", "slides_left_out")
TOTAL_COLUMNS = (
    "area_mm2",
    "drawn_area_mm2",
    "cells",
    "unfamiliar_cells",
    "unfamiliar_share",
    "mostly_unfamiliar",
    "dab_positive_share",
    "dab_h_score",
    "dab_method",
    "edge_cells",
)
WHOLE_SLIDE_REGION = ""


@dataclass(frozen=True)
class AnimalSummary:
    """The sums over one animal's slides, for one region."""

    name: str
    treatment: str
    region: str
    slide_count: int
    excluded_slide_count: int
    ood_slide_count: int
    """The number of slides that are mostly out of distribution."""
    dab_slide_count: int
    """The number of slides that contribute to the DAB statistics."""
    statistics: RegionStatistics


def sum_by_animal(
    slides: Sequence[tuple[str, SlideSummary]], treatments: Mapping[str, str], class_names: Sequence[str]
) -> list[AnimalSummary]:
    """Sum `slides` by animal and region. An incomplete slide is excluded, since its density would be too low."""
    statistics_by_key: dict[tuple[str, str], list[RegionStatistics]] = defaultdict(list)
    excluded_counts: Counter[str] = Counter()
    for animal, summary in slides:
        statistics_by_key.setdefault((WHOLE_SLIDE_REGION, animal), [])
        if summary.status in ("done", "empty"):
            for region, statistics in {WHOLE_SLIDE_REGION: summary, **summary.regions}.items():
                statistics_by_key[region, animal].append(statistics)
        else:
            excluded_counts[animal] += 1
    return [
        AnimalSummary(
            name,
            treatments.get(get_name_key(name), ""),
            region,
            len(slide_statistics),
            excluded_counts[name],
            sum(bool(slide.mostly_unfamiliar) for slide in slide_statistics),
            sum(slide.dab_cells is not None for slide in slide_statistics),
            _sum_statistics(slide_statistics, class_names) if slide_statistics else RegionStatistics(),
        )
        for (region, name), slide_statistics in sorted(statistics_by_key.items())
    ]


def _sum_statistics(slides: Sequence[RegionStatistics], class_names: Sequence[str]) -> RegionStatistics:
    has_dab = any(slide.dab_cells is not None for slide in slides)
    accumulator = CellAccumulator(
        class_names, slides[0].unfamiliar_cells is not None, has_dab, slides[0].excluded_classes
    )
    for slide in slides:
        classes = [counts for counts in map(slide.classes.get, class_names) if isinstance(counts, ClassCount)]
        accumulator.cell_counts += [counts.count for counts in classes]
        accumulator.outside_fractions += [counts.count - counts.weighted_count for counts in classes]
        accumulator.edge_cells += slide.edge_cells or 0
        accumulator.ood_counts += [counts.unfamiliar_cells or 0 for counts in classes]
        accumulator.grade_counts += slide.dab_cells or 0
        accumulator.class_grade_counts += [counts.dab_cells or [0] * 4 for counts in classes]
        accumulator.add_phenotypes(slide.phenotypes)
        accumulator.corrections.update(slide.corrections)
        accumulator.add_intensities(
            {
                name: ((intensity.mean or 0) * intensity.cells, intensity.cells)
                for name, intensity in slide.intensities.items()
            }
        )
    tissue_areas = [slide.area_mm2 for slide in slides]
    roi_areas = [slide.drawn_area_mm2 for slide in slides]
    area_mm2 = None if None in tissue_areas else sum(filter(None, tissue_areas))
    roi_area_mm2 = None if None in roi_areas else sum(filter(None, roi_areas))
    statistics = accumulator.compute_statistics(area_mm2, roi_area_mm2)
    statistics.distances = pool_distances(distance for slide in slides for distance in slide.distances)
    statistics.hotspots = pool_hotspots(slide.hotspots for slide in slides)
    return statistics


def write_animals(path: Path, animals: Sequence[AnimalSummary], class_names: Sequence[str]) -> None:
    class_columns = [(key, name) for key in ClassCount.COLUMNS for name in class_names]
    header = [*COLUMNS, "slides_mostly_unfamiliar", *TOTAL_COLUMNS, *(f"{key}_{name}" for key, name in class_columns)]
    channels = list(dict.fromkeys(name for animal in animals for name in animal.statistics.intensities))
    correction_columns = list(dict.fromkeys(name for animal in animals for name in animal.statistics.corrections))
    optional_columns = list(dict.fromkeys(name for animal in animals for name in animal.statistics.optional_columns))
    header += [*channels, *correction_columns, "slides_with_dab", *optional_columns]
    with open_csv_writer(path, header) as append:
        for animal in animals:
            row = [
                animal.name,
                animal.treatment,
                animal.region,
                animal.slide_count,
                animal.excluded_slide_count,
                animal.ood_slide_count,
            ]
            row += [getattr(animal.statistics, key) for key in TOTAL_COLUMNS]
            row += [getattr(animal.statistics.classes.get(name), key, None) for key, name in class_columns]
            row += [getattr(animal.statistics.intensities.get(name), "mean", None) for name in channels]
            row += [*map(animal.statistics.corrections.get, correction_columns), animal.dab_slide_count]
            append([[*row, *map(animal.statistics.optional_columns.get, optional_columns)]])
