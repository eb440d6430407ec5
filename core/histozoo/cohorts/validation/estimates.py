"""The rows of `validation.csv`: each measure's corrected estimate and agreement, overall and by group."""

import math
from dataclasses import dataclass

import numpy as np

from histozoo.cohorts.validation.agreement import (
    BiasTest,
    compare_biases,
    compute_frame_values,
    compute_icc,
    compute_precision_and_recall,
    tabulate_matches,
)
from histozoo.cohorts.validation.counted_sample import CountedSample
from histozoo.cohorts.validation.estimation import estimate_measures

ALL_GROUPS = "all"
VALUE_COLUMNS = ("automatic", "corrected", "ci_low", "ci_high", "bias", "bias_ci_low", "bias_ci_high")


@dataclass(frozen=True)
class ValidationRow:
    """The fields are the columns of `validation.csv`. A bias is the automatic minus the corrected value."""

    measure: str
    group: str
    automatic: float | None
    corrected: float | None
    ci_low: float | None
    ci_high: float | None
    bias: float | None
    bias_ci_low: float | None
    bias_ci_high: float | None
    icc: float | None
    precision: float | None
    recall: float | None
    frames: int
    frames_skipped: int
    more_frames_to_halve: int
    p_bias_differs: float | None
    note: str
    region: str


def build_validation_rows(sample: CountedSample) -> list[ValidationRow]:
    """Return the rows of each measure in turn, starting with that of all groups."""
    has_groups = len(sample.groups) > 1
    overall_name = "all groups" if ALL_GROUPS in sample.groups and has_groups else ALL_GROUPS
    selections = {overall_name: sample.groups} | {group: [group] for group in sample.groups if has_groups}
    estimates = {
        name: estimate_measures([sample.estimators[group] for group in groups], sample.is_total)
        for name, groups in selections.items()
    }
    matches = tabulate_matches(sample)
    rows = []
    for index, entry in enumerate(sample.measures):
        frame_values = compute_frame_values(sample, entry)
        for name, groups in selections.items():
            estimate = estimates[name]
            is_selected = np.isin(sample.frame_groups, groups)
            automatic = estimate.automatic[index]
            interval = estimate.corrected[index] + np.array([0, -1, 1]) * estimate.half_widths[index]
            corrected, low, high = interval.clip(0, 1 if entry.denominator else None)
            values = automatic, corrected, low, high, automatic - corrected, automatic - high, automatic - low
            precision, recall = compute_precision_and_recall(matches[is_selected], entry.numerator)
            bias_test = compare_biases(sample, index) if len(groups) > 1 else BiasTest(None, "")
            columns = [None if math.isnan(value) else round(float(value), 9) for value in values]
            rows.append(
                ValidationRow(
                    measure=entry.measure.name,
                    group=name,
                    **dict(zip(VALUE_COLUMNS, columns, strict=True)),
                    icc=compute_icc(frame_values[:, is_selected]),
                    precision=precision,
                    recall=recall,
                    frames=int(is_selected.sum()),
                    frames_skipped=sum(sample.units[frame.slide][0] in groups for frame in sample.skipped_frames),
                    more_frames_to_halve=estimate.frames_to_halve,
                    p_bias_differs=bias_test.p,
                    note=bias_test.description,
                    region=sample.sampling.region,
                )
            )
    return rows
