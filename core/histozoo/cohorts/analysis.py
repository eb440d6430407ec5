"""The measures, regions and group pairs of a comparison, and their statistical tests."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations

from histozoo.cohorts.design import ExperimentDesign
from histozoo.cohorts.measures import Panel, compute_panel, list_measures
from histozoo.cohorts.statistics import (
    Anova,
    Difference,
    Estimate,
    apply_holm_correction,
    compute_anova,
    compute_difference,
    estimate_mean,
    format_name_list,
)
from histozoo.options.commands import CompareOptions
from histozoo.results.summary import RESULT_FORMAT_VERSION, SlideSummary
from histozoo.tasks.report import Measure
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.names import get_name_key, select_names

MAX_GROUP_COUNT = 20
ALL_REGIONS = "all"

type PanelKey = tuple[str, str]
"""A measure name and a region name."""


@dataclass(frozen=True)
class Correction:
    """The values that a validation against manual counts has corrected."""

    panels: Mapping[PanelKey, Panel]
    methods: str
    warnings: list[str]


@dataclass(frozen=True)
class Analysis:
    design: ExperimentDesign
    measures: list[Measure]
    regions: list[str]
    pairs: list[tuple[str, str]]
    correction: Correction | None = None
    replaced_panels: Mapping[PanelKey, Panel] = field(default_factory=dict)

    @cached_property
    def panels(self) -> dict[PanelKey, Panel]:
        return {
            (measure.name, region): self.replaced_panels.get((measure.name, region))
            or compute_panel(self.design, measure, region)
            for measure in self.measures
            for region in self.regions
        }

    @cached_property
    def estimates(self) -> dict[PanelKey, dict[str, Estimate]]:
        return {
            key: {group: estimate_mean(panel.get_values(group).values()) for group in self.design.groups}
            for key, panel in self.panels.items()
        }

    @cached_property
    def differences(self) -> dict[tuple[str, str, str, str], Difference]:
        """The pairwise tests by measure, region, group a and group b. They are Holm-adjusted as one family."""
        return apply_holm_correction(
            {
                (*key, a, b): compute_difference(panel.get_values(a), panel.get_values(b), self.design.unit_noun)
                for key, panel in self.panels.items()
                for a, b in self.pairs
            }
        )

    @cached_property
    def anovas(self) -> dict[PanelKey, Anova]:
        """The tests across all groups, Holm-adjusted as a separate family. Empty if there are only two groups."""
        groups = self.design.groups
        if len(groups) <= 2:
            return {}
        anovas = {
            key: compute_anova([panel.get_values(group) for group in groups], self.design.unit_noun)
            for key, panel in self.panels.items()
        }
        return apply_holm_correction(anovas)

    @cached_property
    def corrected(self) -> Analysis:
        """The same analysis of the corrected values. The others stay in it, so that Holm's family is as large."""
        return replace(self, correction=None, replaced_panels=self.correction.panels if self.correction else {})

    def list_variants(self, measure_name: str, region: str) -> list[tuple[str, Analysis]]:
        """Return the analyses to show side by side, each with its label, which is empty if there is no correction."""
        if self.correction and (measure_name, region) in self.correction.panels:
            return [("automatic", self), ("corrected", self.corrected)]
        return [("automatic" if self.correction else "", self)]

    def is_partly_paired(self, measure_name: str) -> bool:
        """Return whether a test of `measure_name` excludes animals that have a value, due to partial pairing."""
        for region in self.regions:
            points = self.panels[measure_name, region].points
            for a, b in self.pairs:
                if not self.differences[measure_name, region, a, b].includes_all_animals(points[a], points[b]):
                    return True
        return False

    @property
    def family_size(self) -> int:
        """The number of pairwise tests that have a p-value, over which Holm's method adjusts."""
        return sum(comparison.p is not None for comparison in self.differences.values())


def plan_analysis(design: ExperimentDesign, options: CompareOptions) -> Analysis:
    """Validate `design`, and return the analysis of the measures, regions and groups that `options` select."""
    _check_groups(design)
    summaries = [summary for _, summary in design.included_slides]
    check_results_compatible(summaries)
    measures_by_name = {measure.name: measure for measure in list_measures(summaries)}
    default_names = [name for name, measure in measures_by_name.items() if measure.is_default]
    measure_names = select_names("--measures", options.measures, list(measures_by_name)) or default_names
    measures = [measures_by_name[name] for name in measure_names]

    regions_by_name = {ALL_REGIONS: ""} | {name: name for name in design.regions if name}
    region_names = select_names("--regions", options.regions, list(regions_by_name))
    regions = [regions_by_name[name] for name in region_names] or list(design.regions)

    pairs = list(combinations(design.groups, 2))
    if options.control is not None:
        control_key = get_name_key(str(options.control))
        control = next((group for group in design.groups if get_name_key(group) == control_key), None)
        if control is None:
            raise HistozooError(
                f"There is no group '{options.control}'. "
                f"Set --control to one of: {format_name_list(design.groups, 20)}."
            )
        pairs = [(control, group) for group in design.groups if group != control]
    return Analysis(design, measures, regions, pairs)


def _check_groups(design: ExperimentDesign) -> None:
    groups = design.groups
    if len(groups) < 2:
        description = f"only one group, '{groups[0]}'" if groups else "no group"
        raise HistozooError(
            f"The column '{design.group_column_name}' has {description}. Set --by to a column with two or more."
        )
    if len(groups) > MAX_GROUP_COUNT:
        raise HistozooError(
            f"The column '{design.group_column_name}' has {len(groups)} different values, "
            f"but at most {MAX_GROUP_COUNT} groups can be compared. "
            "Add a column that assigns them to fewer groups, and set --by to that column."
        )
    groups_with_results = {slide.group for slide, _ in design.included_slides}
    if len(groups_with_results) < 2:
        subject = f"Only one group, '{min(groups_with_results)}'," if groups_with_results else "No group"
        reasons = [f"{slide.name}: {slide.exclusion_reason}" for slide in design.slides if slide.exclusion_reason]
        raise HistozooError(
            f"{subject} has results to compare. Run these slides, or correct the sample sheet:{format_bullets(reasons)}"
        )


def check_results_compatible(summaries: Iterable[SlideSummary]) -> None:
    """Reject results of different models, formats or options, which would be mistaken for a group difference."""
    slides_by_property: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    model_names: dict[str, str] = {}  # by hash, so that a renamed model file is still the same model
    for summary in summaries:
        if summary.format_version > RESULT_FORMAT_VERSION:
            raise HistozooError(f"The result of {summary.name} was written by a newer histozoo. Upgrade histozoo.")
        settings = summary.run.shared_settings if summary.run else {}
        digest = str(settings.pop("model", ""))
        model_name = model_names.setdefault(digest, f"{summary.model}, SHA-256 {digest[:12]}")
        options_text = ", ".join(f"{key} {value}" for key, value in sorted(settings.items()) if value is not None)
        slides_by_property["models"][model_name].append(summary.name)
        slides_by_property["versions of histozoo"][f"result format {summary.format_version}"].append(summary.name)
        slides_by_property["options"][options_text].append(summary.name)
    for property_name, slides_by_value in slides_by_property.items():
        if len(slides_by_value) > 1:
            lines = [f"{format_name_list(slide_names, 3)}: {value}" for value, slide_names in slides_by_value.items()]
            raise HistozooError(
                f"These results come from different {property_name}, which could cause a spurious effect. Run all "
                f"slides again in one command, with --overwrite:{format_bullets(lines)}"
            )
