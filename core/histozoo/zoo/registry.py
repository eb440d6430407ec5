"""Plugin discovery, and the configuration of components from their names and settings."""

import difflib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint
from typing import Any

import pluggy
from pydantic import ValidationError

from histozoo.contract import hooks
from histozoo.contract.components import (
    CONTRACT_VERSION,
    Aggregator,
    CellDetector,
    Classifier,
    Exporter,
    FeatureExtractor,
    Method,
    Pretrained,
    Settings,
    describe_component,
)
from histozoo.utils.errors import UsageError
from histozoo.zoo.entry_points import find_entry_points

DEFAULT_DETECTOR = "unet"
DEFAULT_CELL_METHOD = "unet"
logger = logging.getLogger(__name__)


@dataclass
class ComponentIndex[Component]:
    """The components of one category by name, with the distribution that provides each."""

    category: str
    components: dict[str, Component] = field(default_factory=dict)
    providers: dict[str, str] = field(default_factory=dict)
    candidates: dict[tuple[str, str], Component] = field(default_factory=dict)
    """Every registered component by name and provider, including those that lose a name conflict."""

    def resolve_names(self) -> Iterator[str]:
        """Assign each name to one provider, and yield an error message for each other provider of that name.

        Core has precedence, then the plugin that is named after the component, then the first one registered.
        """

        def get_precedence(key: tuple[str, str]) -> tuple[bool, bool]:
            name, provider = key
            return provider != "histozoo", provider != f"histozoo-{name.partition('.')[0]}"

        for (name, provider), component in self.candidates.items():
            _, selected_provider = min((key for key in self.candidates if key[0] == name), key=get_precedence)
            if selected_provider == provider:
                self.components[name] = component
                self.providers[name] = provider
            else:
                yield f"The {self.category} '{name}' of {provider} is ignored: {selected_provider} provides that name"

    def get_for_provider(self, name: str, provider: str | None) -> Component:
        """Return the component `name`, preferring that of `provider`, so that a method keeps its own plugin's."""
        return self.candidates.get((name, provider or "")) or self[name]

    def __getitem__(self, name: str) -> Component:
        if name in self.components:
            return self.components[name]
        from histozoo.zoo.first_party import format_install_command, read_first_party_index

        known_providers = read_first_party_index()["providers"].get(self.category, {})
        if provider := known_providers.get(name):
            raise UsageError(
                f"The {self.category} '{name}' comes with the plugin {provider}, which is not installed. To install "
                f"it, run: {format_install_command(provider)}"
            )
        close_matches = difflib.get_close_matches(name.lower(), [*self.components, *known_providers], n=1)
        suggestion = f"Did you mean '{close_matches[0]}'? " if close_matches else ""
        installed_names = ", ".join(sorted(self.components)) or "none"
        raise UsageError(
            f"No {self.category} is called '{name}'. {suggestion}Installed: {installed_names}. To add one, install its "
            "plugin, for example with `pip install ./plugins/gd-glcm` in a histozoo checkout."
        )


@dataclass(frozen=True)
class MethodConfig:
    """The configured components of a method, ready to train."""

    name: str
    citation: str
    extractor: FeatureExtractor
    classifier: Classifier
    aggregator: Aggregator | None = None
    stain_augmentation: bool = True

    @property
    def components(self) -> dict[str, Settings]:
        components = {"extractor": self.extractor, "classifier": self.classifier, "aggregator": self.aggregator}
        return {role: component for role, component in components.items() if component}

    @property
    def settings(self) -> dict[str, Any]:
        return {role: describe_component(component) for role, component in self.components.items()}


class Registry:
    """The components of all installed plugins. A plugin that fails to load is reported and skipped."""

    def __init__(self, quiet: bool = False) -> None:
        self.error_messages: list[str] = []
        self.extractors: ComponentIndex[type[FeatureExtractor]] = ComponentIndex("extractor")
        self.classifiers: ComponentIndex[type[Classifier]] = ComponentIndex("classifier")
        self.methods: ComponentIndex[Method] = ComponentIndex("method")
        self.detectors: ComponentIndex[type[CellDetector]] = ComponentIndex("cell detector")
        self.aggregators: ComponentIndex[type[Aggregator]] = ComponentIndex("aggregator")
        self.models: ComponentIndex[Pretrained] = ComponentIndex("pretrained model")
        self.exporters: ComponentIndex[Exporter] = ComponentIndex("exporter")
        self.plugin_modules: dict[str, str] = {}
        """The module of each provider's entry point."""
        for entry_point, provider in find_entry_points():
            self.plugin_modules.setdefault(provider, entry_point.module)
            try:
                self._register_plugin(entry_point, provider)
            except (Exception, SystemExit) as error:
                cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
                self.error_messages.append(f"The plugin {provider} was not loaded: {cause}")
        for index in self.component_indexes:
            self.error_messages.extend(index.resolve_names())
        if not quiet:
            for error_message in self.error_messages:
                logger.warning(error_message)

    @property
    def component_indexes(self) -> list[ComponentIndex[Any]]:
        return [
            self.methods,
            self.models,
            self.extractors,
            self.classifiers,
            self.detectors,
            self.aggregators,
            self.exporters,
        ]

    def _register_plugin(self, entry_point: EntryPoint, provider: str) -> None:
        module = entry_point.load()
        target_version = getattr(module, "HISTOZOO_CONTRACT", 1)
        if target_version != CONTRACT_VERSION:
            raise UsageError(
                f"it is written for version {target_version!r} of the plugin contract, and this histozoo has version "
                f"{CONTRACT_VERSION}. Upgrade the older of the two."
            )
        # A separate manager for each plugin isolates its failures from the others.
        manager = pluggy.PluginManager("histozoo")
        manager.add_hookspecs(hooks)
        manager.register(module, provider)
        manager.check_pending()
        hook_table: list[tuple[ComponentIndex[Any], pluggy.HookCaller, type]] = [
            (self.extractors, manager.hook.histozoo_extractors, FeatureExtractor),
            (self.classifiers, manager.hook.histozoo_classifiers, Classifier),
            (self.methods, manager.hook.histozoo_methods, Method),
            (self.models, manager.hook.histozoo_models, Pretrained),
            (self.detectors, manager.hook.histozoo_detectors, CellDetector),
            (self.aggregators, manager.hook.histozoo_aggregators, Aggregator),
            (self.exporters, manager.hook.histozoo_exporters, Exporter),
        ]
        # Validate every component before registering any, so that a faulty plugin is skipped entirely.
        entries = [
            (index, _validate_component(component, base_class, hook.name), component)
            for index, hook, base_class in hook_table
            for hook_result in hook()
            for component in hook_result
        ]
        for index, name, component in entries:
            index.candidates[name, provider] = component

    def configure_method(
        self, name: str, settings: Mapping[str, object] | None = None, aggregator: str | None = None
    ) -> MethodConfig:
        """Configure the method `name`, or `extractor+classifier`, and check that its components are compatible."""
        extractor_name, separator, classifier_name = name.partition("+")
        method = Method(name, "", "", extractor_name, classifier_name) if separator else self.methods[name]
        provider = self.methods.providers.get(name)
        extractor_type = self.extractors.get_for_provider(method.extractor, provider)
        classifier_type = self.classifiers.get_for_provider(method.classifier, provider)
        component_types: dict[str, type[Settings]] = {"extractor": extractor_type, "classifier": classifier_type}
        if aggregator:
            component_types["aggregator"] = self.aggregators[aggregator]
        settings_by_role = _split_settings({**method.defaults, **(settings or {})}, component_types)
        extractor = _create_component(extractor_type, settings_by_role["extractor"])
        classifier = _create_component(classifier_type, settings_by_role["classifier"])
        if extractor.kind not in classifier.accepts:
            compatible_names = [
                key for key, candidate in self.classifiers.components.items() if extractor.kind in candidate.accepts
            ]
            raise UsageError(
                f"{extractor.name} and {classifier.name} are not compatible: {extractor.name} gives features of the "
                f"kind '{extractor.kind}', and {classifier.name} takes '{' or '.join(sorted(classifier.accepts))}'. "
                f"Installed classifiers that are compatible: {', '.join(sorted(compatible_names)) or 'none'}."
            )
        configured_aggregator = (
            self.create_aggregator(aggregator, settings_by_role["aggregator"]) if aggregator else None
        )
        citation = method.citation or self._collect_citations(method)
        return MethodConfig(name, citation, extractor, classifier, configured_aggregator, method.stain_augmentation)

    def create_extractor(self, settings: Mapping[str, Any]) -> FeatureExtractor:
        """Create an extractor from `settings`, which has its `name` and settings as a model card stores them."""
        values = dict(settings)
        extractor_type = self.extractors[values.pop("name")]
        return _create_component(extractor_type, _split_settings(values, {"extractor": extractor_type})["extractor"])

    def create_detector(self, settings: Mapping[str, object]) -> CellDetector:
        """Create the detector `settings["name"]`, by default the built-in one. Values of None are ignored."""
        values = {key: value for key, value in settings.items() if value is not None}
        detector_type = self.detectors[str(values.pop("name", DEFAULT_DETECTOR))]
        return _create_component(detector_type, _split_settings(values, {"detector": detector_type})["detector"])

    def create_aggregator(self, name: str, settings: Mapping[str, object]) -> Aggregator:
        aggregator_type = self.aggregators[name]
        return _create_component(
            aggregator_type, _split_settings(settings, {"aggregator": aggregator_type})["aggregator"]
        )

    def configure_methods(
        self, names: Sequence[str], settings: Mapping[str, object], aggregator: str | None = None
    ) -> list[MethodConfig]:
        """Configure several methods. Each setting applies to every method that has it, and at least one must."""
        default_configs = [self.configure_method(name, None, aggregator) for name in dict.fromkeys(names)]
        settings_by_method = [
            {
                key: value
                for key, value in settings.items()
                if _find_roles_with_setting(key, _get_component_types(config))
            }
            for config in default_configs
        ]
        # Forwarding the unknown settings raises the error that lists the valid ones.
        known_keys = {key for method_settings in settings_by_method for key in method_settings}
        unknown_settings = {key: value for key, value in settings.items() if key not in known_keys}
        return [
            self.configure_method(config.name, method_settings | unknown_settings, aggregator)
            for config, method_settings in zip(default_configs, settings_by_method, strict=True)
        ]

    def _collect_citations(self, pair: Method) -> str:
        """Return the citations for an `extractor+classifier` pair: those of the methods that its components ship in."""

        def find_citation(role: str, index: ComponentIndex[Any]) -> str:
            component_name = getattr(pair, role)
            for method in self.methods.components.values():
                is_same_plugin = self.methods.providers[method.name] == index.providers[component_name]
                if is_same_plugin and getattr(method, role) == component_name:
                    return method.citation
            return ""

        citations = [find_citation("extractor", self.extractors), find_citation("classifier", self.classifiers)]
        return " ".join(dict.fromkeys(filter(None, citations)))


def _validate_component(component: Any, base_class: type, hook_name: str) -> str:
    """Check the type and the name of a `component` that a hook returned, and return its name."""
    if issubclass(base_class, Settings):
        if not (isinstance(component, type) and issubclass(component, base_class)):
            raise UsageError(f"{hook_name} returned {component!r}, which is not a subclass of {base_class.__name__}.")
    elif not isinstance(component, base_class):
        raise UsageError(f"{hook_name} returned {component!r}, which is not an instance of {base_class.__name__}.")
    if abstract_methods := sorted(getattr(component, "__abstractmethods__", ())):
        raise UsageError(f"{component.__name__} does not implement the method {abstract_methods[0]}.")
    name = getattr(component, "name", None)
    if not (isinstance(name, str) and re.fullmatch(r"[^\s+,]+", name)):
        raise UsageError(
            f"{hook_name} returned {component!r}, which needs a name without spaces, commas or plus signs."
        )
    return name


def _get_component_types(config: MethodConfig) -> dict[str, type[Settings]]:
    return {role: type(component) for role, component in config.components.items()}


def _get_field_name(key: str) -> str:
    return key.rpartition(".")[2].replace("-", "_")


def _find_roles_with_setting(key: str, component_types: Mapping[str, type[Settings]]) -> list[str]:
    prefix = key.rpartition(".")[0]
    return [
        role
        for role, component_type in component_types.items()
        if _get_field_name(key) in component_type.model_fields and prefix in ("", role)
    ]


def _split_settings(
    settings: Mapping[str, object], component_types: Mapping[str, type[Settings]]
) -> dict[str, dict[str, object]]:
    """Group `settings` by the role of the component that has each. A prefix such as `extractor.` selects the role."""
    settings_by_role: dict[str, dict[str, object]] = {role: {} for role in component_types}
    for key, value in settings.items():
        roles = _find_roles_with_setting(key, component_types)
        if not roles:
            valid_keys = [name for component_type in component_types.values() for name in component_type.model_fields]
            raise UsageError(f"There is no setting '{key}'. The settings are: {', '.join(valid_keys) or 'none'}.")
        if len(roles) > 1:
            raise UsageError(f"Two components have the setting '{key}'. Write {roles[0]}.{key} or {roles[1]}.{key}.")
        settings_by_role[roles[0]][_get_field_name(key)] = value
    return settings_by_role


def _create_component[Component: Settings](component_type: type[Component], values: dict[str, object]) -> Component:
    try:
        return component_type.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        setting = f"{details['loc'][0]}={details['input']}" if details["loc"] else "these settings"
        raise UsageError(
            f"{component_type.name} cannot take {setting}: {details['msg'].removeprefix('Value error, ')}. "
            f"`histozoo methods {component_type.name}` describes the settings."
        ) from None
