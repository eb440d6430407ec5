"""The statistical tests against statsmodels, and their error rates in simulated experiments."""

import numpy as np
import pandas as pd
import pytest
from histozoo.cohorts.report_text import format_number, format_p_value
from histozoo.cohorts.statistics import (
    PAIRED_T_TEST,
    WELCH_T_TEST,
    Difference,
    apply_holm_correction,
    compute_anova,
    compute_difference,
    estimate_mean,
)
from scipy import linalg, stats
from statsmodels.stats.anova import AnovaRM
from statsmodels.stats.meta_analysis import effectsize_smd
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.oneway import anova_oneway
from statsmodels.stats.weightstats import CompareMeans, DescrStatsW


def name_animals(values, first_index=0):
    return {f"rat {index}": value for index, value in enumerate(values, start=first_index)}


@pytest.mark.parametrize("seed", range(4))
def test_independent_groups_match_statsmodels(seed):
    rng = np.random.default_rng(seed)
    x, y, z = (rng.normal(mean, sd, rng.integers(3, 12)) for mean, sd in ((5, 1), (7, 4), (6, 0.3)))
    actual = compute_difference(name_animals(x), name_animals(y, 20))
    reference = CompareMeans(DescrStatsW(y), DescrStatsW(x))
    assert (actual.test, actual.n_a, actual.n_b) == (WELCH_T_TEST, len(x), len(y))
    assert (actual.t, actual.p, actual.df) == pytest.approx(reference.ttest_ind(usevar="unequal"))
    assert (actual.ci_low, actual.ci_high) == pytest.approx(reference.tconfint_diff(usevar="unequal"))
    assert actual.difference == pytest.approx(y.mean() - x.mean())
    expected_g, _ = effectsize_smd(y.mean(), y.std(ddof=1), len(y), x.mean(), x.std(ddof=1), len(x))
    assert actual.hedges_g == pytest.approx(expected_g, rel=0.005)  # statsmodels approximates the correction
    assert (estimate_mean(x).ci_low, estimate_mean(x).ci_high) == pytest.approx(DescrStatsW(x).tconfint_mean())
    actual_anova = compute_anova([name_animals(x), name_animals(y, 20), name_animals(z, 40)])
    reference = anova_oneway([x, y, z], use_var="unequal")
    assert (actual_anova.f, actual_anova.p) == pytest.approx((reference.statistic, reference.pvalue))
    assert (actual_anova.df_groups, actual_anova.df_error) == pytest.approx(reference.df)


def test_pairs_matched_by_animal_name():
    x, y = np.array([10.0, 20, 30, 40]), np.array([11.0, 22, 31, 43])
    actual = compute_difference(name_animals(x), dict(reversed(name_animals(y).items())))
    reference = DescrStatsW(y - x)
    assert (actual.test, actual.note) == (PAIRED_T_TEST, "")
    assert (actual.t, actual.p, actual.df) == pytest.approx(reference.ttest_mean())
    assert (actual.ci_low, actual.ci_high) == pytest.approx(reference.tconfint_mean())


def test_partial_pairing_uses_larger_subset():
    x, y = np.random.default_rng(0).normal(size=(2, 6))
    mostly_paired = compute_difference(name_animals(x), name_animals(y, 1))
    assert (mostly_paired.test, mostly_paired.n_a, mostly_paired.n_b) == (PAIRED_T_TEST, 5, 5)
    assert (mostly_paired.p, mostly_paired.mean_a) == pytest.approx(
        (stats.ttest_rel(x[1:], y[:5]).pvalue, x[1:].mean())
    )
    assert mostly_paired.note.endswith("one group only: rat 0, rat 6.")
    mostly_unpaired = compute_difference(name_animals(x), name_animals(y, 5))
    assert (mostly_unpaired.test, mostly_unpaired.n_a, mostly_unpaired.n_b) == (WELCH_T_TEST, 5, 5)
    assert mostly_unpaired.p == pytest.approx(stats.ttest_ind(x[:5], y[1:], equal_var=False).pvalue)
    assert mostly_unpaired.note.endswith("both groups: rat 5.")


def test_repeated_measures_anova_matches_reference():
    table = np.random.default_rng(1).normal([0, 1, 2], [1, 1, 4], (7, 3)) + 10 * np.arange(7)[:, None]
    groups = [name_animals(column) for column in table.T]
    groups[0]["died early"] = 99
    actual = compute_anova(groups)
    long_table = pd.DataFrame(table).rename_axis("rat").reset_index().melt("rat", var_name="day")
    expected_f = AnovaRM(long_table, "value", "rat", ["day"]).fit().anova_table["F Value"].item()
    eigenvalues = np.linalg.eigvalsh(np.cov(linalg.helmert(3) @ table.T))
    epsilon = eigenvalues.sum() ** 2 / (2 * (eigenvalues**2).sum())
    assert (actual.n, actual.f, actual.p) == pytest.approx(
        (7, expected_f, stats.f.sf(expected_f, 2 * epsilon, 12 * epsilon))
    )
    assert "died early" in actual.note
    assert (
        "too few are in all"
        in compute_anova([name_animals(table[:, 0]), name_animals(table[:, 1]), name_animals(table[:, 2], 50)]).note
    )


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        (name_animals([1, 2]), name_animals([5, 6, 8], 10), "fewer than three animals in a group"),
        (name_animals([1, 2]), name_animals([5, 7]), "fewer than three animals are in both"),
        ({}, name_animals([5, 6, 8]), "fewer than three"),
        (name_animals([0, 0, 0]), name_animals([0, 0, 0], 10), "do not vary"),
        (name_animals([0.3, 0.1 + 0.2, 0.3]), name_animals([1, 1, 1], 10), "do not vary"),
        (name_animals([0.1, 0.2, 0.7]), name_animals([1.1, 1.2, 1.7]), "differences do not vary"),
        (name_animals([0.3, 0.6, 0.9]), name_animals([0.1 + 0.2, 0.6, 0.9]), "differences do not vary"),
    ],
)
def test_untestable_groups_have_reason_without_p_value(a, b, reason):
    actual = compute_difference(a, b)
    assert (actual.p, actual.ci_low, actual.hedges_g) == (None, None, None)
    assert reason in actual.note


@pytest.mark.filterwarnings("error")
def test_constant_group_has_t_test_without_anova():
    zeros = name_animals([0, 0, 0, 0])
    varying_values = [3, 5, 9]
    actual = compute_difference(zeros, name_animals(varying_values, 10))
    assert actual.p == pytest.approx(stats.ttest_1samp(varying_values, 0).pvalue)
    assert "same value" in actual.note
    assert compute_anova([zeros, name_animals(varying_values, 10), name_animals(varying_values, 20)]).p is None


def test_holm_family_skips_missing_p_values():
    p_values = [*np.random.default_rng(0).uniform(0, 0.3, 12) ** 2, 0.01, 0.01, 0.9]
    adjusted_tests = apply_holm_correction({index: Difference(3, 3, p=p) for index, p in enumerate([*p_values, None])})
    assert [result.p_adjusted for result in adjusted_tests.values()] == pytest.approx(
        [*multipletests(p_values, method="holm")[1], None]
    )


@pytest.mark.parametrize("paired_count", [1, 4, 6], ids=["mostly unpaired", "mostly paired", "paired"])
def test_false_positive_rate_with_pairing(paired_count):
    rng = np.random.default_rng(paired_count)
    p_values = []
    for animal_effects in rng.normal(0, 5, (500, 12 - paired_count)):
        a = animal_effects[:6] + rng.normal(size=6)
        b = animal_effects[-6:] + rng.normal(size=6)
        p_values.append(compute_difference(name_animals(a), name_animals(b, 6 - paired_count)).p)
    assert 0.025 < np.mean(np.array(p_values) < 0.05) < 0.075


def test_p_value_rounding_preserves_significance():
    actual = [format_p_value(p) for p in (0.049996, 0.0496, 0.0504, 0.0004, 0.5)]
    assert actual == ["p = 0.0499", "p = 0.0496", "p = 0.0504", "p < 0.001", "p = 0.50"]
    assert [format_number(value) for value in (12345.6, -0.012345, 0, -1e-12)] == ["12,346", "\u22120.0123", "0", "0"]
