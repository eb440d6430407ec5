"""`methods`: list the installed methods and components."""

import logging
from collections.abc import Mapping
from typing import Any

from histozoo.contract.components import Settings
from histozoo.options.commands import MethodsOptions
from histozoo.options.declaration import with_options
from histozoo.utils.errors import UsageError
from histozoo.zoo.registry import Registry

logger = logging.getLogger(__name__)


@with_options(MethodsOptions)
def methods(name: str | None = None, *, options: MethodsOptions) -> list[dict[str, Any]]:
    """List the installed methods.

    Parameters
    ----------
    name : str
        List only this method or `extractor+classifier` pair, and any component of this name that is not part of it.

    Returns
    -------
    list of dict
        For each method, its `name`, `summary`, `provider` and `settings`.

    Examples
    --------
    >>> "gd-glcm" in [method["name"] for method in histozoo.methods()]
    True
    """
    registry = Registry()
    if name:
        return _describe_name(registry, name, options.pieces)
    if options.pieces:
        return _describe_components(registry)
    entries = []
    for method_name in registry.methods.components:
        try:
            entries.append(_describe_method(registry, method_name))
        except UsageError as error:
            logger.warning("The method %s is unavailable: %s", method_name, error)
    return entries


def _describe_name(registry: Registry, name: str, only_components: bool) -> list[dict[str, Any]]:
    components = [entry for entry in _describe_components(registry) if entry["name"] == name]
    if components and (only_components or name not in registry.methods.components):
        return components
    method = _describe_method(registry, name)
    return [method, *(entry for entry in components if method.get(entry["role"]) != name)]


def _describe_method(registry: Registry, name: str) -> dict[str, Any]:
    config = registry.configure_method(name)
    settings: dict[str, Any] = {}
    for component in (config.extractor, config.classifier):
        settings |= _describe_settings(type(component), component.model_dump(mode="json"))
    method = registry.methods.components.get(name)
    return {
        "name": name,
        "summary": method.summary if method else "A feature extractor and a classifier.",
        "provider": registry.methods.providers.get(name) or registry.extractors.providers[config.extractor.name],
        "citation": method.citation if method else config.citation,
        "extractor": config.extractor.name,
        "classifier": config.classifier.name,
        "settings": settings,
    }


def _describe_components(registry: Registry) -> list[dict[str, Any]]:
    entries = []
    for name, extractor in registry.extractors.components.items():
        kinds = [extractor.model_construct().kind.value]
        entries.append(_describe_component(extractor, "extractor", registry.extractors.providers[name], kinds))
    for name, classifier in registry.classifiers.components.items():
        kinds = sorted(kind.value for kind in classifier.accepts)
        entries.append(_describe_component(classifier, "classifier", registry.classifiers.providers[name], kinds))
    for name, detector in registry.detectors.components.items():
        entries.append(_describe_component(detector, "detector", registry.detectors.providers[name], kinds=[]))
    for name, aggregator in registry.aggregators.components.items():
        entries.append(_describe_component(aggregator, "aggregator", registry.aggregators.providers[name], kinds=[]))
    return entries


def _describe_component(component: type[Settings], role: str, provider: str, kinds: list[str]) -> dict[str, Any]:
    return {
        "name": component.name,
        "summary": (component.__doc__ or "").strip().partition("\n")[0],
        "provider": provider,
        "role": role,
        "kinds": kinds,
        "settings": _describe_settings(component, defaults={}),
    }


def _describe_settings(component: type[Settings], defaults: Mapping[str, object]) -> dict[str, Any]:
    """Return the JSON Schema of each setting: its type, range, default and description."""
    schemas = component.model_json_schema()["properties"]
    return {name: schema | {"default": defaults.get(name, schema.get("default"))} for name, schema in schemas.items()}
