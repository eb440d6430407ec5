"""Confidence intervals and tests on one value per animal. The design selects the test, and the values never do."""

import warnings
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from math import exp, lgamma, sqrt

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

MIN_GROUP_SIZE = 3
CONFIDENCE_LEVEL = 0.95
WELCH_T_TEST = "Welch's t-test"
PAIRED_T_TEST = "paired t-test"
WELCH_ANOVA = "Welch's ANOVA"
REPEATED_ANOVA = "repeated-measures ANOVA"
RELATIVE_TOLERANCE = 1e-10

type AnimalValues = Mapping[str, float]
"""One value for each animal name."""


@dataclass(frozen=True)
class Estimate:
    """The mean of one group, with its confidence interval. The field names are columns of `groups.csv`."""

    n: int
    mean: float | None = None
    sd: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None


@dataclass(frozen=True)
class Difference:
    """Group b minus group a, over the animals that the test includes. The fields are columns of `statistics.csv`."""

    n_a: int
    n_b: int
    difference: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    p: float | None = None
    p_adjusted: float | None = None
    mean_a: float | None = None
    mean_b: float | None = None
    hedges_g: float | None = None
    test: str = ""
    t: float | None = None
    df: float | None = None
    note: str = ""

    def includes_all_animals(self, a: Sized, b: Sized) -> bool:
        return (self.n_a, self.n_b) == (len(a), len(b))


@dataclass(frozen=True)
class Anova:
    """A test for any difference among three or more groups. The field names are columns of `anova.csv`."""

    groups: int
    n: int
    p: float | None = None
    p_adjusted: float | None = None
    test: str = ""
    f: float | None = None
    df_groups: float | None = None
    df_error: float | None = None
    note: str = ""


def estimate_mean(values: Collection[float]) -> Estimate:
    """Return the mean of `values`. The confidence interval needs `MIN_GROUP_SIZE` values that are not all equal."""
    n = len(values)
    if not n:
        return Estimate(0)
    mean = float(np.mean(list(values)))
    sd = float(np.std(list(values), ddof=1)) if n > 1 else None
    if sd is None or n < MIN_GROUP_SIZE or _is_constant(list(values)):
        return Estimate(n, mean, sd)
    half_width = float(stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, n - 1)) * sd / sqrt(n)
    return Estimate(n, mean, sd, mean - half_width, mean + half_width)


def compute_difference(a: AnimalValues, b: AnimalValues, unit_noun: str = "animal") -> Difference:
    """Test `b` minus `a` on either the paired animals or the unpaired animals, whichever gives the larger n."""
    paired_animals = [animal for animal in a if animal in b]
    only_a = _exclude_animals(a, b)
    only_b = _exclude_animals(b, a)
    is_paired = bool(paired_animals) and len(paired_animals) >= min(len(only_a), len(only_b))
    x = np.array([a[animal] for animal in (paired_animals if is_paired else only_a)])
    y = np.array([b[animal] for animal in (paired_animals if is_paired else only_b)])
    notes = []
    excluded_animals = [*only_a, *only_b] if is_paired else paired_animals
    if excluded_animals:
        membership = "one group only" if is_paired else "both groups"
        notes.append(f"Excluded from this test for being in {membership}: {format_name_list(excluded_animals)}.")
    result = Difference(len(x), len(y), mean_a=estimate_mean(x.tolist()).mean, mean_b=estimate_mean(y.tolist()).mean)
    if len(x) and len(y):
        result = replace(result, difference=float(y.mean() - x.mean()))
    if min(len(x), len(y)) < MIN_GROUP_SIZE:
        scope = "are in both groups" if is_paired else "in a group"
        notes.insert(0, f"No p-value: fewer than three {unit_noun}s {scope}.")
    elif is_paired and _is_constant(y - x, np.r_[x, y]):
        notes.insert(0, f"No p-value: the differences do not vary between {unit_noun}s.")
    elif not is_paired and _is_constant(x) and _is_constant(y):
        notes.insert(0, f"No p-value: the values do not vary between {unit_noun}s.")
    else:
        if _is_constant(x) or _is_constant(y):
            notes.append(f"All {unit_noun}s of one group have the same value, so the test is approximate.")
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # SciPy warns of a constant group
            t_test = stats.ttest_rel(y, x) if is_paired else stats.ttest_ind(y, x, equal_var=False)
        ci_low, ci_high = map(float, t_test.confidence_interval(CONFIDENCE_LEVEL))
        result = replace(
            result,
            ci_low=ci_low,
            ci_high=ci_high,
            p=float(t_test.pvalue),
            hedges_g=_compute_hedges_g(x, y),
            test=PAIRED_T_TEST if is_paired else WELCH_T_TEST,
            t=float(t_test.statistic),
            df=float(t_test.df),
        )
    return replace(result, note=" ".join(notes))


def compute_anova(groups: Sequence[AnimalValues], unit_noun: str = "animal") -> Anova:
    """Run Welch's ANOVA if no animal is in two `groups`, else repeated-measures ANOVA on the animals in all."""
    animals = list(dict.fromkeys(animal for group in groups for animal in group))
    untested_result = Anova(len(groups), len(animals))
    if min(map(len, groups)) < MIN_GROUP_SIZE:
        return replace(untested_result, note=f"No p-value: fewer than three {unit_noun}s in a group.")
    if len(animals) < sum(map(len, groups)):
        return _compute_repeated_anova(groups, animals, unit_noun)
    samples = [np.array(list(group.values())) for group in groups]
    if any(map(_is_constant, samples)):
        return replace(untested_result, note=f"No p-value: all {unit_noun}s of one group have the same value.")
    f_test = stats.f_oneway(*samples, equal_var=False)
    sizes = np.array(list(map(len, samples)))
    # SciPy does not return the degrees of freedom.
    weights = sizes / np.array([sample.var(ddof=1) for sample in samples])
    df = float((len(groups) ** 2 - 1) / (3 * ((1 - weights / weights.sum()) ** 2 / (sizes - 1)).sum()))
    p = float(f_test.pvalue)
    f = float(f_test.statistic)
    return replace(untested_result, p=p, test=WELCH_ANOVA, f=f, df_groups=len(groups) - 1, df_error=df)


def _compute_repeated_anova(groups: Sequence[AnimalValues], animals: Sequence[str], unit_noun: str) -> Anova:
    """Run repeated-measures ANOVA with the sphericity correction of Greenhouse and Geisser (Psychometrika, 1959)."""
    complete_cases = {
        animal: [group[animal] for group in groups] for animal in animals if all(animal in group for group in groups)
    }
    untested_result = Anova(len(groups), len(complete_cases))
    excluded_animals = _exclude_animals(animals, complete_cases)
    if len(complete_cases) < max(MIN_GROUP_SIZE, len(excluded_animals)):
        note = f"No p-value: some {unit_noun}s are in several groups, but too few are in all groups."
        return Anova(len(groups), len(animals), note=note)
    table = np.array(list(complete_cases.values()))
    effects = table.mean(axis=0) - table.mean()
    residuals = table - table.mean(axis=1, keepdims=True) - effects
    if _is_constant(residuals, table):
        return replace(untested_result, note=f"No p-value: the differences do not vary between {unit_noun}s.")
    products = residuals.T @ residuals
    n = len(complete_cases)
    f = float(n * (n - 1) * (effects @ effects) / products.trace())
    df = float(products.trace() ** 2 / (products**2).sum())
    note = ""
    if excluded_animals:
        note = f"Excluded from this test for missing a group: {format_name_list(excluded_animals)}."
    p = float(stats.f.sf(f, df, df * (n - 1)))
    return replace(untested_result, p=p, test=REPEATED_ANOVA, f=f, df_groups=df, df_error=df * (n - 1), note=note)


def apply_holm_correction[Key, Test: (Difference, Anova)](tests: Mapping[Key, Test]) -> dict[Key, Test]:
    """Return `tests` with `p_adjusted` set. All the tests that have a p-value form one family."""
    sorted_p_values = sorted(
        ((test.p, key) for key, test in tests.items() if test.p is not None), key=lambda entry: entry[0]
    )
    adjusted_tests = dict(tests)
    running_max = 0.0
    for rank, (p, key) in enumerate(sorted_p_values):
        running_max = min(max(running_max, p * (len(sorted_p_values) - rank)), 1.0)
        adjusted_tests[key] = replace(tests[key], p_adjusted=running_max)
    return adjusted_tests


def format_name_list(names: Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `names` with commas, and state how many more there are."""
    text = ", ".join(names[:max_count])
    return f"{text} and {len(names) - max_count} more" if len(names) > max_count else text


def _compute_hedges_g(x: np.ndarray, y: np.ndarray) -> float:
    """Return the mean difference in pooled standard deviations. Paired data use it too, so designs are comparable."""
    df = len(x) + len(y) - 2
    bias_correction = exp(lgamma(df / 2) - lgamma((df - 1) / 2)) / sqrt(df / 2)
    return float(bias_correction * (y.mean() - x.mean()) / sqrt((len(x) * x.var() + len(y) * y.var()) / df))


def _exclude_animals(animals: Collection[str], excluded_animals: Collection[str]) -> list[str]:
    return [animal for animal in animals if animal not in excluded_animals]


def _is_constant(values: ArrayLike, operands: ArrayLike | None = None) -> bool:
    """Return whether `values` differ only by rounding error, relative to the `operands` they were computed from.

    Rounding error would otherwise count as a tiny variance, which makes any difference significant.
    """
    spread = np.ptp(np.asarray(values))
    magnitude = np.abs(np.asarray(values if operands is None else operands)).max()
    return bool(spread <= RELATIVE_TOLERANCE * magnitude)
