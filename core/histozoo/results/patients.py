"""One class for each patient: the highest mean probability over the patient's images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from histozoo.results.columns import count_classes, format_prediction_header, format_prediction_rows
from histozoo.utils.files import write_table
from histozoo.utils.notebook import DisplayMixin, TableData, render_bar_chart

PATIENT_TABLE = "patients.csv"
PATIENT_COLUMNS = ("patient", "images", "class")
COUNT_COLUMNS = ("images", "images_left_out", "images_mostly_unfamiliar")


def compute_group_means(
    keys: NDArray[np.intp], values: NDArray[np.floating], weights: NDArray[np.generic]
) -> NDArray[np.float64]:
    """Return the weighted mean of the rows of `values` for each key from 0 up, or NaN where the weight is 0."""
    totals = np.stack([np.bincount(keys, column * weights) for column in np.nan_to_num(values).T], axis=1)
    with np.errstate(invalid="ignore"):
        return totals / np.bincount(keys, weights.astype(float))[:, None]


@dataclass(frozen=True)
class PatientClasses(DisplayMixin):
    """A row for each patient."""

    patients: list[str]
    images: list[int]
    """For each patient, the number of images with a result."""
    class_names: Sequence[str]
    probabilities: NDArray[np.float64]
    excluded_counts: list[int]
    """For each patient, the number of images that failed or are missing."""
    ood_counts: list[int]
    """For each patient, the number of images that are mostly out of distribution."""

    def write(self, path: Path) -> None:
        write_table(path, *self._get_table())

    def _get_table(self) -> TableData:
        """Return the table. The last two counts are columns only if they are not 0 for some patient."""
        optional_counts = zip(COUNT_COLUMNS[1:], (self.excluded_counts, self.ood_counts), strict=True)
        extra_columns = {name: counts for name, counts in optional_counts if any(counts)}
        results = format_prediction_rows(self.class_names, self.probabilities)
        rows = zip(self.patients, self.images, results, *extra_columns.values(), strict=True)
        header = [*PATIENT_COLUMNS[:2], *format_prediction_header(self.class_names), *extra_columns]
        return header, ([patient, images, *values, *counts] for patient, images, values, *counts in rows)

    def _render_plots(self) -> list[bytes]:
        return render_bar_chart("patients", count_classes(self.class_names, self.probabilities))


def pool_patients(
    patients: Sequence[str], class_names: Sequence[str], probabilities: NDArray[np.floating], is_ood: ArrayLike
) -> PatientClasses:
    """Average each patient's rows of `probabilities`, skipping NaN. `is_ood` has a flag for each image."""
    is_usable = ~np.isnan(probabilities[:, 0])
    return pool_with_counts(patients, class_names, probabilities, np.c_[is_usable, ~is_usable, is_ood])


def pool_with_counts(
    patients: Sequence[str], class_names: Sequence[str], probabilities: NDArray[np.floating], image_counts: np.ndarray
) -> PatientClasses:
    names, keys = np.unique(patients, return_inverse=True)
    images, excluded_counts, ood_counts = (np.bincount(keys, column).astype(int).tolist() for column in image_counts.T)
    means = compute_group_means(keys, probabilities, ~np.isnan(probabilities[:, 0]))
    return PatientClasses(names.tolist(), images, class_names, means, excluded_counts, ood_counts)
