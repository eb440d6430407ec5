"""The results of a study that are validated, with the group and animal of each slide."""

from dataclasses import dataclass, field
from pathlib import Path

from histozoo.cohorts.analysis import check_results_compatible
from histozoo.cohorts.design import get_exclusion_reason, get_natural_sort_key, read_design, read_finished_results
from histozoo.results.summary import SlideSummary
from histozoo.tables.sample_sheet import SampleSheet
from histozoo.utils.errors import HistozooError, UsageError, format_bullets


@dataclass
class StudyResults:
    summaries: dict[str, SlideSummary] = field(default_factory=dict)
    """The included results by name, in the order of their groups and animals."""
    units: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Each slide's group and animal. Each is empty if there is no such column."""
    group_column: str = ""
    unit_noun: str = "animal"
    left_out: list[str] = field(default_factory=list)


def read_study_results(directory: Path, sample_sheet: SampleSheet | None, group_column: str | None) -> StudyResults:
    summaries = read_finished_results(directory)
    study = StudyResults()
    entries: list[tuple[str, SlideSummary | None, str, tuple[str, str]]]
    if sample_sheet:
        has_treatments = any(sample_sheet.get_values(sample_sheet.treatment_column).values())
        study.group_column = group_column or (has_treatments and sample_sheet.treatment_column_name) or ""
        patient_column = sample_sheet.table.header[sample_sheet.patient_column or 0]
        design = read_design(summaries, sample_sheet, study.group_column or patient_column)
        study.unit_noun = design.unit_noun
        study.left_out = [f"{name}: it is not in the sample sheet" for name in design.unlisted_names]
        ranks = {group: rank for rank, group in enumerate(design.groups)}
        entries = [
            (
                slide.name,
                slide.summary,
                slide.exclusion_reason,
                (slide.group if study.group_column else "", slide.animal),
            )
            for slide in sorted(design.slides, key=lambda slide: ranks.get(slide.group, 0))
        ]
    elif group_column:
        raise UsageError("--by names a column of the sample sheet. Give that table with --samples.")
    else:
        summaries.sort(key=lambda summary: get_natural_sort_key(summary.name))
        entries = [(summary.name, summary, get_exclusion_reason(summary), ("", "")) for summary in summaries]
    for name, summary, reason, unit in entries:
        if reason:
            study.left_out.append(f"{name}: {reason}")
        elif summary:
            study.summaries[name] = summary
            study.units[name] = unit
    if not study.summaries:
        raise HistozooError(f"{directory} has no result that can be validated:{format_bullets(study.left_out)}")
    check_results_compatible(study.summaries.values())
    return study
