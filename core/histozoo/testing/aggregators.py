"""The conformance checks of an aggregator."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from histozoo.contract.fitting import FitContext, FloatArray, TrainingSlides
from histozoo.model.pooling import TilePool
from histozoo.model.runner import Runner
from histozoo.testing.check import Check, are_close, assert_condition, assert_light_import
from histozoo.utils.progress import Monitor
from histozoo.zoo.registry import Registry

CLASS_COUNT = 3
FEATURE_COUNT = 5
SLIDE_COUNT = 18


def aggregator_checks(name: str, settings: Mapping[str, object] | None = None) -> list[Check]:
    """Return the conformance checks of an installed aggregator.

    Parameters
    ----------
    name : str
        The aggregator's name.
    settings : mapping
        Values for its settings, for example to make its `fit` faster.

    Returns
    -------
    list of Check
        Call each check to run it. A failing check raises an AssertionError that says what to change.

    Examples
    --------
    >>> check = histozoo.testing.aggregator_checks("mean")[0]
    >>> str(check)
    'mean-light_import'
    >>> check()
    """
    subject = _AggregatorUnderTest(name, settings or {})
    functions = (check_light_import, check_shapes, check_order_invariance, check_plain_images, check_determinism)
    return [Check(name, function, subject) for function in functions]


@dataclass
class _AggregatorUnderTest:
    name: str
    settings: Mapping[str, object]

    @cached_property
    def fitted_aggregator(self) -> _FittedAggregator:
        return self.fit()

    def fit(self) -> _FittedAggregator:
        aggregator = Registry().create_aggregator(self.name, self.settings)
        labels = np.arange(SLIDE_COUNT) % CLASS_COUNT
        synthetic_slides = [_simulate_slide(label, 5 + index) for index, label in enumerate(labels.tolist())]
        class_names = list(map(str, range(CLASS_COUNT)))
        tile_counts = np.array([len(slide.areas) for slide in synthetic_slides])
        slides = TrainingSlides(
            class_names=class_names,
            size=FEATURE_COUNT,
            labels=labels,
            counts=tile_counts,
            weights=np.ones(SLIDE_COUNT),
            read=lambda index: np.split(synthetic_slides[index].features, [2]),
        )
        evidence_graph = aggregator.fit(slides, FitContext(monitor=Monitor(quiet=True)))
        return _FittedAggregator(
            Runner(evidence_graph.SerializeToString()) if evidence_graph else None,
            Runner(aggregator.graph(CLASS_COUNT).SerializeToString()),
        )


class _SyntheticSlide(NamedTuple):
    features: FloatArray
    probabilities: FloatArray
    areas: FloatArray


class _FittedAggregator(NamedTuple):
    evidence_runner: Runner | None
    pooling_runner: Runner

    def make_inputs(self, label: int, tile_count: int) -> tuple[FloatArray, FloatArray]:
        """Return the evidence and the areas of a synthetic slide of the class `label`."""
        features, probabilities, areas = _simulate_slide(label, tile_count)
        evidence = self.evidence_runner.run_batched(features)[0] if self.evidence_runner else probabilities
        return evidence, areas


def _simulate_slide(label: int, tile_count: int) -> _SyntheticSlide:
    rng = np.random.default_rng(tile_count)
    arrays = (
        rng.normal(4 * np.eye(FEATURE_COUNT)[label], 1, (tile_count, FEATURE_COUNT)),
        rng.dirichlet(1 + 20 * np.eye(CLASS_COUNT)[label], tile_count),
        rng.uniform(0.5, 1, (tile_count, 1)),
    )
    return _SyntheticSlide(*(array.astype(np.float32) for array in arrays))


def check_light_import(subject: _AggregatorUnderTest) -> None:
    registry = Registry()
    aggregator = registry.create_aggregator(subject.name, {})
    assert_light_import(registry, [registry.aggregators.providers[aggregator.name]])


def check_shapes(subject: _AggregatorUnderTest) -> None:
    for tile_count in (1, 2, 5000):
        evidence, areas = subject.fitted_aggregator.make_inputs(0, tile_count)
        outputs = subject.fitted_aggregator.pooling_runner.run_single_batch(evidence, areas)
        output_shapes = [output.shape for output in outputs]
        assert_condition(
            output_shapes == [(1, CLASS_COUNT), (tile_count, CLASS_COUNT)],
            f"{tile_count} tiles give the output shapes {output_shapes}, not [1, classes] and [tiles, classes].",
        )
        assert_condition(
            all(np.isfinite(output).all() for output in outputs), f"{tile_count} tiles give NaN or infinity."
        )
        assert_condition(
            all(output.min() >= 0 for output in outputs), f"{tile_count} tiles give a negative score or weight."
        )


def check_order_invariance(subject: _AggregatorUnderTest) -> None:
    evidence, areas = subject.fitted_aggregator.make_inputs(1, 50)
    runner = subject.fitted_aggregator.pooling_runner
    scores, weights = runner.run_single_batch(evidence, areas)
    reversed_scores, reversed_weights = runner.run_single_batch(evidence[::-1], areas[::-1])
    assert_condition(
        are_close(scores, reversed_scores) and are_close(weights, reversed_weights[::-1]),
        "the order of the tiles changes the result.",
    )


def check_plain_images(subject: _AggregatorUnderTest) -> None:
    """Check that a slide whose tiles all have one class is assigned that class."""
    for label in range(CLASS_COUNT):
        evidence, areas = subject.fitted_aggregator.make_inputs(label, 30)
        pool = TilePool(subject.fitted_aggregator.pooling_runner, CLASS_COUNT)
        probabilities = pool.add_tiles(evidence, areas[:, 0]).compute_probabilities()
        assert_condition(
            probabilities.argmax() == label,
            f"tiles that are all of class {label} give the probabilities {probabilities.round(2).tolist()}.",
        )


def check_determinism(subject: _AggregatorUnderTest) -> None:
    first_scores, second_scores = (
        aggregator.pooling_runner.run_single_batch(*aggregator.make_inputs(0, 9))[0]
        for aggregator in (subject.fitted_aggregator, subject.fit())
    )
    assert_condition(
        are_close(first_scores, second_scores),
        "two fits with the same slides and seed give different graphs. Seed all randomness with `context.seed`.",
    )
