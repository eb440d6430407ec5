"""Lookup of the pretrained models that plugins and catalogues provide."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from histozoo.model.card import Card
from histozoo.utils.errors import UsageError

if TYPE_CHECKING:
    from histozoo.contract.components import Pretrained


def is_model_name(model: str) -> bool:
    """Return whether `model` has the form of a pretrained model's name, and is not a file path."""
    is_path = Path(model).is_file() or model.lower().endswith(".onnx")
    return not is_path and bool(re.fullmatch(r"[\w+-]+\.[\w.-]+", model))


def find_pretrained(model: str) -> Pretrained | None:
    """Return the pretrained model named `model`, or None if `model` is a file path."""
    if not is_model_name(model):
        return None
    from histozoo.zoo.registry import Registry  # imported late, so that running a model file starts faster

    return Registry().models[model]


def find_catalogue_source(model: str) -> str | None:
    """Return the path or URL of the catalogue's model named `model`, or None if that is no name in a catalogue."""
    if not is_model_name(model):
        return None
    from histozoo.zoo.catalogues import list_catalogues
    from histozoo.zoo.first_party import read_first_party_index
    from histozoo.zoo.registry import Registry

    catalogues = [catalogue for catalogue in list_catalogues() if catalogue.name == model.partition(".")[0]]
    if not catalogues:
        return None
    plugin_models = Registry(quiet=True).models
    # A catalogue never replaces a plugin's model, whether that is installed or not.
    if model in plugin_models.components or model in read_first_party_index()["providers"][plugin_models.category]:
        return None
    entries = [entry for catalogue in catalogues for entry in catalogue.list_entries()]
    sources: list[str] = [entry["source"] for entry in entries if entry["name"] == model]
    if len(sources) > 1:
        raise UsageError(f"Several models are called {model}. Give one of these instead: {', '.join(sources)}")
    if not sources:
        raise UsageError(
            f"The catalogue {catalogues[0].location} has no model called '{model}'. It has: "
            f"{', '.join(entry['name'] for entry in entries) or 'none'}. For a new model in a Hugging Face repository, "
            "run `histozoo catalogues --update`."
        )
    return sources[0]


def has_pretrained_backbone(card: Card) -> bool:
    """Return whether the model contains pretrained weights, which `pack` removes."""
    return "pretrained_weights" in card.training
