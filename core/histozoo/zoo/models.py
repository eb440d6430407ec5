"""`models`: list the models of the plugins and the catalogues."""

import logging
from collections import Counter

from histozoo.model.metadata import read_card
from histozoo.model.terms import contains_term
from histozoo.options.commands import ModelsOptions
from histozoo.options.declaration import with_options
from histozoo.zoo.catalogues import list_catalogue_entries
from histozoo.zoo.entries import ModelEntry, build_model_entry
from histozoo.zoo.first_party import format_install_command, read_first_party_index
from histozoo.zoo.registry import Registry

# The further terms by which --task finds a model of each unit.
TASK_TERMS = {
    "tile": "tile classification, patch classification, tissue classification",
    "pixel": "pixel classification, tissue classification, tissue segmentation",
    "cell": "cell classification, cell detection, cell counting, nuclei",
}
MEASURED_FIELDS = ("download_mb", "cpu_seconds_per_mm2")

logger = logging.getLogger(__name__)


@with_options(ModelsOptions)
def models(options: ModelsOptions) -> list[ModelEntry]:
    """List the pretrained models, installed or not, and those of your catalogues.

    Every function that takes a model also accepts their names.

    Parameters
    ----------

    Returns
    -------
    list of dict
        For each model, its `name`, the main fields of its card, such as `task`, `stain`, `organ`, `description` and
        `scores`, its `provider`, `size_mb` and `cpu_seconds_per_mm2`, whether it is `installed`, and its
        `install_command`.

    Examples
    --------
    >>> [model["name"] for model in histozoo.models(task="cell", stain="H&E", organ="breast")]
    ['unet.brca-m2c']
    """
    entries = [*_merge_first_party_entries(list_plugin_entries()), *list_catalogue_entries()]
    for name, count in Counter(entry["name"] for entry in entries).items():
        if count > 1:
            logger.warning("%d models are called %s. Rename a catalogue's directory or file.", count, name)
    return [entry for entry in entries if _matches_filters(entry, options)]


def list_plugin_entries() -> list[ModelEntry]:
    """List the models of the installed plugins, from their files."""
    index = Registry().models
    entries = []
    for name, model in index.components.items():
        try:
            card = read_card(model.path)
        except Exception as error:  # one plugin's invalid file must not hide the other models
            logger.warning("The model %s is unavailable: %s", name, error)
            continue
        plugin_fields = {
            "summary": model.summary,
            "description": card.description or model.summary,
            "provider": index.providers[name],
            "fetches": card.training.get("pretrained_weights") if model.is_packed else None,
        }
        entries.append(build_model_entry(name, card, model.path.stat().st_size) | plugin_fields)
    return entries


def _merge_first_party_entries(plugin_entries: list[ModelEntry]) -> list[ModelEntry]:
    """Add to `plugin_entries` the first-party models that are not installed, and what no card records of the others."""
    entries = {entry["name"]: entry for entry in plugin_entries}
    for known_entry in read_first_party_index()["models"]:
        entry = entries.setdefault(known_entry["name"], known_entry | {"installed": False})
        if entry["provider"] == known_entry["provider"]:
            entry |= {field: known_entry[field] for field in MEASURED_FIELDS}
            entry["install_command"] = format_install_command(entry["provider"])
    return [entries[name] for name in sorted(entries)]


def _matches_filters(entry: ModelEntry, options: ModelsOptions) -> bool:
    is_ihc = contains_term(entry["stain"], "DAB")
    filters = [
        (options.task, f"{entry['task']}, {TASK_TERMS[entry['unit']]}"),
        (options.stain, f"{entry['stain']}, IHC" if is_ihc else entry["stain"]),
        (options.organ, entry["organ"]),
        (options.species, entry["species"]),
    ]
    return all(contains_term(text, term) for term, text in filters if term)
