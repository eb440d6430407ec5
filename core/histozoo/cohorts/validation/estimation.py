"""The correction of automatic totals by a sample of manual counts, with its standard error.

This is the generalised regression estimator of survey sampling (Sarndal, Swensson and Wretman, 1992), of which
prediction-powered inference is a case (Angelopoulos et al., Science 382:669, 2023). The errors of the automatic counts
are regressed on the tissue area and on those counts, and the weighted residuals are added to the prediction. The
residuals keep the estimate consistent for any detector, and the regression only narrows its interval.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from histozoo.cohorts.statistics import CONFIDENCE_LEVEL

MIN_FRAMES_PER_GROUP = 5
# The penalty per counted object in a frame. It is the ratio of an error variance of about 0.3 per object to a prior
# variance of 0.1 for each coefficient, and shrinks rare classes towards the difference estimator.
RIDGE_PENALTY = 3
# A sample with no error does not show that there is none. By the rule of three, its interval is three errors wide.
MIN_ERROR_SD = 1.5

type Floats = NDArray[np.float64]


@dataclass(frozen=True)
class GroupSample:
    """The slides and the counted frames of one group. Amounts are in cells or in test points."""

    slide_totals: Floats
    """`[slides, 1 + classes]`: the tissue area in full frames, then the automatic amount of each class."""
    slide_frame_counts: Floats
    slide_probabilities: Floats
    slide_animals: NDArray[np.intp]
    frame_slides: NDArray[np.intp]
    frame_totals: Floats
    """`[frames, 1 + classes]`, as `slide_totals`."""
    errors: Floats
    """`[frames, classes]`: the manual minus the automatic amount."""

    @cached_property
    def _animal_frame_counts(self) -> Floats:
        return np.bincount(self.slide_animals, self.slide_frame_counts).astype(float)

    @cached_property
    def _strata(self) -> tuple[NDArray[np.intp], Floats]:
        """Each frame's stratum and each stratum's size: the animals if each has a variance, or else the group."""
        sizes = self._animal_frame_counts
        animals = self.slide_animals[self.frame_slides]
        if (np.bincount(animals, minlength=len(sizes)) >= np.minimum(sizes, 2)).all():
            return animals, sizes
        return np.zeros_like(animals), sizes.sum(keepdims=True)

    def compute_weights(self, rows: NDArray[np.bool_] | slice = slice(None)) -> Floats:
        """Return the number of frames that each of `rows` stands for, which includes skipped frames."""
        strata = self._strata[0][rows]
        weights = 1 / self.slide_probabilities[self.frame_slides[rows]]
        return np.maximum(weights * self._strata[1][strata] / np.bincount(strata, weights)[strata], 1)

    def compute_corrections(self, rows: NDArray[np.bool_] | slice = slice(None)) -> Floats:
        """Return the `[slides, classes]` amounts to add to the automatic ones, from the frames in `rows`."""
        errors = self.errors[rows]
        frame_totals = self.frame_totals[rows]
        mean_amount = max((frame_totals[:, 1:].sum() + errors.sum() / 2) / len(errors), 1)
        scales = np.r_[mean_amount, np.ones(errors.shape[1])]
        predictors = frame_totals * scales
        penalty = RIDGE_PENALTY * mean_amount * np.eye(len(scales))
        projection = np.linalg.solve(predictors.T @ predictors + penalty, predictors.T)
        coefficients = projection @ errors
        # Residuals are smaller than the errors of frames that were not fitted, by this factor.
        shrinkage = np.sqrt(1 - np.einsum("fp,pf->f", predictors, projection))
        weights = 1 + (self.compute_weights(rows) - 1) / shrinkage
        animal_residuals = np.zeros((len(self._animal_frame_counts), errors.shape[1]))
        frame_animals = self.slide_animals[self.frame_slides[rows]]
        np.add.at(animal_residuals, frame_animals, weights[:, None] * (errors - predictors @ coefficients))
        slide_shares = self.slide_frame_counts / np.maximum(self._animal_frame_counts, 1)[self.slide_animals]
        return (self.slide_totals * scales) @ coefficients + slide_shares[:, None] * animal_residuals[
            self.slide_animals
        ]

    def list_jackknife_strata(self) -> list[tuple[NDArray[np.intp], Floats]]:
        """Return the frames of each stratum that was not counted completely, with their weights."""
        strata = self._strata[0]
        weights = self.compute_weights()
        members = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
        return [(rows, weights[rows]) for rows in members if len(rows) > 1 and weights[rows].max() > 1 + 1e-9]


@dataclass(frozen=True)
class LinearMeasures:
    """The measures of one group. Each is a ratio of sums over its slides, or else only the numerator."""

    automatic: Floats
    """`[slides, measures, 2]`: the numerators and the denominators."""
    coefficients: Floats
    """`[slides, classes, measures, 2]`: how much one more cell or test point of each class adds to them."""

    def correct_slides(self, corrections: Floats) -> Floats:
        return self.automatic + np.einsum("sc,scmr->smr", corrections, self.coefficients)


@dataclass(frozen=True)
class CorrectedEstimates:
    """Each array has a value for each measure."""

    automatic: Floats
    corrected: Floats
    half_widths: Floats
    """Of the confidence intervals."""
    frames_to_halve: int
    """The number of further frames that would halve the standard errors."""


class GroupEstimator:
    """One group's corrected sums, and their replicates in a stratified delete-one jackknife."""

    def __init__(self, sample: GroupSample, measures: LinearMeasures) -> None:
        self.sample = sample
        self.measures = measures
        self.slide_values = measures.correct_slides(sample.compute_corrections())
        self.sums = self.slide_values.sum(axis=0)

    @cached_property
    def replicates(self) -> list[tuple[Floats, Floats]]:
        """For each stratum, its frames' weights and the `[frames, measures, 2]` change of `sums` without each."""
        indices = np.arange(len(self.sample.errors))
        replicates = []
        for rows, weights in self.sample.list_jackknife_strata():
            corrections = (self.sample.compute_corrections(indices != row) for row in rows)
            sums = np.array([self.measures.correct_slides(values).sum(axis=0) for values in corrections])
            replicates.append((weights, sums - self.sums))
        return replicates


def estimate_measures(groups: Sequence[GroupEstimator], is_total: NDArray[np.bool_]) -> CorrectedEstimates:
    """Estimate the measures of all the tissue in `groups`. A measure in `is_total` is a sum, and not a ratio."""
    sums = np.sum([group.sums for group in groups], axis=0)
    corrected = compute_values(sums, is_total)
    # Ratios are linearised, since a replicate's denominator may be close to 0.
    with np.errstate(divide="ignore", invalid="ignore"):
        gradients = np.where(is_total[:, None], [1, 0], np.c_[np.ones(len(sums)), -corrected] / sums[:, 1:])
    variances = np.zeros(len(sums))
    stratum_variances = []  # if every frame had the same variance
    stratum_dfs = []
    all_weights = [np.zeros(0)]
    for weights, changes in (stratum for group in groups for stratum in group.replicates):
        deviations = ((changes - changes.mean(axis=0)) * gradients).sum(axis=2)
        variances += (len(weights) - 1) / len(weights) * (1 - 1 / weights) @ deviations**2
        stratum_variances.append(float(weights @ (weights - 1)))
        stratum_dfs.append(len(weights) - 1)
        all_weights.append(weights)
    automatic = compute_values(np.sum([group.measures.automatic.sum(axis=0) for group in groups], axis=0), is_total)
    if not stratum_variances:
        return CorrectedEstimates(automatic, corrected, variances, 0)
    weights = np.concatenate(all_weights)
    sensitivities = np.abs((groups[0].measures.coefficients.mean(axis=0) * gradients).sum(axis=2)).max(axis=0)
    variances = np.maximum(variances, (MIN_ERROR_SD * sensitivities) ** 2 * sum(stratum_variances) / len(weights))
    df = sum(stratum_variances) ** 2 / np.sum(np.square(stratum_variances) / stratum_dfs)  # Satterthwaite's
    half_widths = stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, df) * np.sqrt(variances)
    sampled_fraction = weights.sum() / (weights @ weights)
    frames_to_halve = math.ceil(len(weights) * (4 / (1 + 3 * sampled_fraction) - 1))
    return CorrectedEstimates(automatic, corrected, half_widths, frames_to_halve)


def compute_values(sums: Floats, is_total: NDArray[np.bool_]) -> Floats:
    """Return the measures of `[..., measures, 2]` numerators and denominators. NaN means that one has no value."""
    denominators = np.where(sums[..., 1] > 0, sums[..., 1], np.nan)
    return np.where(is_total, sums[..., 0], sums[..., 0] / denominators)
