"""Warnings about calibration differences between groups, which can cause a spurious effect."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from statistics import median

from histozoo.cohorts.design import ExperimentDesign
from histozoo.slides.calibration_record import CalibrationRecord


def _get_intensity_span(record: CalibrationRecord) -> float | None:
    return record.intensity_range[1] - record.intensity_range[0] if record.intensity_range else None


# By name: the getter, the largest ratio of two group medians that gives no warning, and the advice.
QUANTITIES: dict[str, tuple[Callable[[CalibrationRecord], float | None], float, str]] = {
    "cell diameter": (
        lambda record: record.cell_diameter_um or record.cell_diameter_px,
        1.05,
        "Run all slides with the same --diameter, and check that the difference remains.",
    ),
    "brightness of the white point": (
        lambda record: record.white_point and sum(record.white_point) / 3,
        1.1,
        "It is corrected for, but the groups were probably imaged under different conditions.",
    ),
    "ratio of blue to red in the white point": (
        lambda record: record.white_point and record.white_point[2] / record.white_point[0],
        1.07,
        "It is corrected for as the colour of the illumination. If it is background staining, set --white-point.",
    ),
    "intensity range of the nuclear channel": (
        _get_intensity_span,
        1.5,
        "Cell detection is not affected, but intensities are comparable only at equal exposures.",
    ),
    "valid fraction of the image": (
        lambda record: record.valid_fraction,
        1.2,
        "Check in the overviews that only ink, rims and scale bars are excluded.",
    ),
}
CATEGORICAL_FIELD_FLAGS = {"modality": "--modality", "nuclear_channel": "--channels"}


def find_calibration_differences(design: ExperimentDesign) -> Iterator[str]:
    """Yield a warning for each calibration value that differs between the groups of `design`."""
    records: dict[str, list[CalibrationRecord]] = defaultdict(list)
    for slide, summary in design.included_slides:
        if summary.calibration:
            records[slide.group].append(summary.calibration)
    for name, (get_value, max_ratio, advice) in QUANTITIES.items():
        values = {group: list(filter(None, map(get_value, group_records))) for group, group_records in records.items()}
        medians = {group: median(group_values) for group, group_values in values.items() if group_values}
        if medians and max(medians.values()) > max_ratio * min(medians.values()):
            details = "; ".join(f"{group}: {value:.4g}" for group, value in medians.items())
            yield f"The calibration differs between the groups in the median {name} ({details}). {advice}"
    for field, flag in CATEGORICAL_FIELD_FLAGS.items():
        counts = {
            group: Counter(getattr(record, field) for record in group_records)
            for group, group_records in records.items()
        }
        if len({value for counter in counts.values() for value in counter}) > 1:
            details = "; ".join(
                f"{group}: {', '.join(f'{value} in {count}' for value, count in counter.items())}"
                for group, counter in counts.items()
            )
            name = field.replace("_", " ")
            yield f"The calibration differs between slides in the {name} ({details}). Set {flag}."
