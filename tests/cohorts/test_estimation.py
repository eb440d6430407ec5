"""The sampling design, the estimator and the agreement statistics of a validation."""

import importlib
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from helpers.data import ROOT
from histozoo.cohorts.validation.agreement import compute_icc
from histozoo.cohorts.validation.estimation import GroupEstimator, GroupSample, LinearMeasures, estimate_measures
from histozoo.cohorts.validation.systematic import allocate_frames, draw_systematic_sample
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm
from statsmodels.stats.weightstats import DescrStatsW


def estimate_total(automatic, manual, sampled_indices):
    """Estimate the manual total of one slide, whose frames have the counts `automatic` and `manual`."""
    size = len(automatic)
    sample = GroupSample(
        slide_totals=np.array([[size, automatic.sum()]]),
        slide_frame_counts=np.array([size]),
        slide_probabilities=np.array([len(sampled_indices) / size]),
        slide_animals=np.array([0]),
        frame_slides=np.zeros(len(sampled_indices), int),
        frame_totals=np.c_[np.ones(size), automatic][sampled_indices],
        errors=(manual - automatic)[sampled_indices, None],
    )
    measures = LinearMeasures(np.array([[[automatic.sum(), 1]]]), np.array([[[[1, 0]]]]))
    return estimate_measures([GroupEstimator(sample, measures)], np.array([True]))


@pytest.mark.slow
def test_simulated_coverage_and_type_one_error(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    rates = importlib.import_module("validation").simulate_studies(animal_count=6, frame_count=24)
    assert all(0.93 <= rates[f"covered, {name}"] <= 0.97 for name in ("all", "5% missed", "25% missed")), rates
    assert rates["p < 0.05, corrected"] <= 0.07
    assert rates["p < 0.05, automatic"] > 0.5


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3)), min_size=1, max_size=8), st.integers(1, 100))
def test_sample_has_distinct_frames_and_equal_quotas(slides, count):
    sizes, animals = zip(*sorted(slides, key=lambda slide: slide[1]), strict=True)
    samples = draw_systematic_sample(sizes, allocate_frames(sizes, animals, count), np.random.default_rng(count))
    assert sum(map(len, samples)) == min(count, sum(sizes))
    assert all(len(set(sample) & set(range(size))) == len(sample) for sample, size in zip(samples, sizes, strict=True))
    available = Counter()
    drawn = Counter()
    for animal, size, sample in zip(animals, sizes, samples, strict=True):
        available[animal] += size
        drawn[animal] += len(sample)
    assert all(drawn[animal] >= max(drawn.values()) - 1 for animal in drawn if drawn[animal] < available[animal])


def test_inclusion_frequencies_match_probabilities():
    sizes = [7, 3, 20]
    probabilities = allocate_frames(sizes, "aab", 5)
    assert probabilities.tolist() == [0.25, 0.25, 0.125]
    rng = np.random.default_rng(0)
    draws = [draw_systematic_sample(sizes, probabilities, rng) for _ in range(3000)]
    for slide, probability in enumerate(probabilities):
        frequencies = np.bincount(np.concatenate([draw[slide] for draw in draws])) / len(draws)
        assert frequencies == pytest.approx(np.full(sizes[slide], probability), abs=0.03)


def test_without_detections_estimate_is_expanded_mean():
    manual = np.random.default_rng(0).poisson(20, 400)
    estimate = estimate_total(np.zeros(400), manual, np.arange(40))
    low, high = DescrStatsW(manual[:40]).tconfint_mean()
    assert estimate.corrected[0] == pytest.approx(400 * manual[:40].mean(), rel=1e-3)
    assert estimate.half_widths[0] == pytest.approx(400 * (high - low) / 2 * np.sqrt(1 - 40 / 400), rel=1e-3)


def test_census_is_exact():
    automatic, manual = np.random.default_rng(0).poisson([[30], [20]], (2, 12))
    estimate = estimate_total(automatic, manual, np.arange(12))
    assert (estimate.corrected[0], estimate.half_widths[0]) == pytest.approx((manual.sum(), 0))


def test_interval_has_width_without_observed_errors():
    counts = np.random.default_rng(0).poisson(20, 400)
    estimate = estimate_total(counts, counts, np.arange(20))
    assert estimate.corrected[0] == counts.sum()
    assert estimate.half_widths[0] == pytest.approx(3 * 400 / 20, rel=0.05)  # the rule of three


def test_recommended_frames_halve_interval():
    rng = np.random.default_rng(0)
    manual = rng.poisson(20, 2000)
    automatic = rng.binomial(manual, 0.7)
    first = estimate_total(automatic, manual, np.arange(200))
    second = estimate_total(automatic, manual, np.arange(200 + first.frames_to_halve))
    assert second.half_widths[0] / first.half_widths[0] == pytest.approx(0.5, abs=0.05)


def test_icc_matches_two_way_anova():
    rng = np.random.default_rng(0)
    manual = rng.poisson(20, 15)
    values = np.array([rng.binomial(manual, 0.8), manual], float)
    table = pd.DataFrame({"value": values.ravel(), "rater": np.repeat([0, 1], 15), "frame": np.tile(range(15), 2)})
    frames, raters, residual = anova_lm(ols("value ~ C(frame) + C(rater)", table).fit())["mean_sq"]
    assert compute_icc(values) == pytest.approx(
        (frames - residual) / (frames + residual + 2 * (raters - residual) / 15)
    )
