"""The values that are compared. Each measure is a ratio, and an animal's is the ratio of its slides' sums."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import fsum

from histozoo.cohorts.design import ExperimentDesign, SlideRecord
from histozoo.results.statistics import RegionStatistics
from histozoo.tasks.report import Measure, Ratio
from histozoo.tasks.selection import choose_report


@dataclass(frozen=True)
class AnimalPoint:
    """The value of one animal in one group."""

    value: float
    slide_values: dict[str, float]
    """By slide name, for the slides that have a value."""
    has_ood_slide: bool
    """Whether any of the animal's slides is mostly out-of-distribution."""


@dataclass(frozen=True)
class Panel:
    """The values of one measure in one region."""

    measure: Measure
    region: str
    points: dict[str, dict[str, AnimalPoint]]
    """By group, and then by animal."""
    variant: str = ""
    """Either "automatic" or "corrected", in a figure that has both."""

    def get_values(self, group: str) -> dict[str, float]:
        return {animal: point.value for animal, point in self.points[group].items()}


def list_measures(slides: Sequence[RegionStatistics]) -> list[Measure]:
    """List the measures that `slides` have. One that some slides lack is not compared by default."""
    measures = []
    for measure in choose_report(slides[0]).iter_measures(slides):
        has_ratio = [measure.compute_ratio(slide) is not None for slide in slides]
        if any(has_ratio):
            measures.append(measure if all(has_ratio) else replace(measure, is_default=False))
    return measures


def compute_panel(design: ExperimentDesign, measure: Measure, region: str) -> Panel:
    """Pool `measure` by animal. An animal that lacks `region` or has a zero denominator gets no point, not a 0."""
    ratios = [(slide, measure.compute_ratio(statistics)) for slide, statistics in design.regions[region]]
    return pool_ratios(design, measure, region, ratios)


def pool_ratios(
    design: ExperimentDesign, measure: Measure, region: str, all_ratios: Iterable[tuple[SlideRecord, Ratio | None]]
) -> Panel:
    ratios_by_animal: dict[tuple[str, str], list[tuple[SlideRecord, Ratio | None]]] = defaultdict(list)
    for slide, ratio in all_ratios:
        ratios_by_animal[slide.group, slide.animal].append((slide, ratio))
    points: dict[str, dict[str, AnimalPoint]] = {group: {} for group in design.groups}
    for (group, animal), slide_ratios in ratios_by_animal.items():
        ratios = {slide.name: ratio for slide, ratio in slide_ratios if ratio}
        total_denominator = fsum(denominator for _, denominator in ratios.values())
        if len(ratios) < len(slide_ratios) or total_denominator <= 0:
            continue
        total_numerator = fsum(numerator for numerator, _ in ratios.values())
        slide_values = {
            name: numerator / denominator for name, (numerator, denominator) in ratios.items() if denominator > 0
        }
        has_ood_slide = any(slide.summary and slide.summary.mostly_unfamiliar for slide, _ in slide_ratios)
        points[group][animal] = AnimalPoint(total_numerator / total_denominator, slide_values, has_ood_slide)
    return Panel(measure, region, points)
