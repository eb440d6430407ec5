"""The hooks through which plugins in the entry-point group `histozoo` provide their components."""

from collections.abc import Iterable

import pluggy

from histozoo.contract.components import (
    Aggregator,
    CellDetector,
    Classifier,
    Exporter,
    FeatureExtractor,
    Method,
    Pretrained,
)

hookspec = pluggy.HookspecMarker("histozoo")
hookimpl = pluggy.HookimplMarker("histozoo")


@hookspec
def histozoo_extractors() -> Iterable[type[FeatureExtractor]]:
    """Return the plugin's feature extractors."""
    return ()


@hookspec
def histozoo_classifiers() -> Iterable[type[Classifier]]:
    """Return the plugin's classifiers."""
    return ()


@hookspec
def histozoo_methods() -> Iterable[Method]:
    """Return the plugin's methods, each a named pair of an extractor and a classifier."""
    return ()


@hookspec
def histozoo_models() -> Iterable[Pretrained]:
    """Return the plugin's pretrained models."""
    return ()


@hookspec
def histozoo_detectors() -> Iterable[type[CellDetector]]:
    """Return the plugin's cell detectors."""
    return ()


@hookspec
def histozoo_aggregators() -> Iterable[type[Aggregator]]:
    """Return the plugin's aggregators, which compute a slide's class from its tiles."""
    return ()


@hookspec
def histozoo_exporters() -> Iterable[Exporter]:
    """Return the plugin's targets for `histozoo export`."""
    return ()
