"""Remove local paths from a model that is to be shared. Every export and package goes through this module."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message

from histozoo.model.card import Card, ModelDescription
from histozoo.model.devices import CPU_FLOAT32
from histozoo.model.loading import Model, load_model_from_bytes
from histozoo.model.metadata import append_digest
from histozoo.model.saving import serialise_with_card
from histozoo.utils.errors import HistozooError

PLACEHOLDER = "(local path)"
# A path may contain spaces, so in free text it is assumed to reach to the end.
PATH_IN_TEXT = re.compile(
    r"""(?<![^\s'"(\[=:,;])(/[^/\s][^/]*/|~\w*[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\|file:/).*""", re.DOTALL
)
REMOTE_NAME = re.compile(r"(https?|hf)://\S+|(hf[-_]hub:)?\w[\w.-]*/\w[\w.-]*")
FREE_TEXT_FIELDS = {*ModelDescription.model_fields, "citation", "training"}
ONNX_COMMENT_FIELDS = ("doc_string", "metadata_props")

logger = logging.getLogger(__name__)


def save_scrubbed_copy(model: Model, path: Path) -> Model:
    """Write `model` to `path` without local paths, and load the copy. It has the same outputs and the same digest."""
    content = model.path.read_bytes()
    network = onnx.load_model_from_string(content)
    scrubbed_content = serialise_with_card(network, scrub_model(network, model.card))
    del network
    if scrubbed_content != content:
        content = append_digest(scrubbed_content, model.sha256)
    path.write_bytes(content)
    return load_model_from_bytes(path, content, CPU_FLOAT32)


def scrub_model(network: onnx.ModelProto, card: Card) -> Card:
    """Clear the comments of `network` in place, and return `card` without local paths.

    The hashes of the training images remain: they contain no name, and keep those images out of later scores.
    """
    _clear_comments(network)
    fields = {name: _map_strings(getattr(card, name), _scrub_free_text) for name in FREE_TEXT_FIELDS}
    for name in sorted(FREE_TEXT_FIELDS):
        if fields[name] != getattr(card, name):
            logger.warning("The card's %s contains a local path, which the shared copy omits.", name.replace("_", " "))
    training = fields["training"]
    if str(training.get("grouped_by")).startswith("the column "):
        training["grouped_by"] = "a column of the table"
    weights_source = str(training.get("pretrained_weights", ""))
    local_weights_name = weights_source if "/" not in weights_source else ""  # a repository's name has a slash

    def scrub_setting(value: str) -> str:
        return PLACEHOLDER if _is_local_path(value, local_weights_name) else value

    fields["settings"] = _map_strings(card.settings, scrub_setting)
    if local_weights_name and fields["settings"] != card.settings:
        del training["pretrained_weights"]  # nobody else can download them, so `pack` must keep them
    if card.detector:
        fields["detector"] = {
            key: _map_strings(value, _scrub_free_text if key == "fine_tuning" else scrub_setting)
            for key, value in card.detector.items()
        }
        if fields["detector"] != card.detector and not card.detector_graph:
            raise HistozooError(
                f"The model's cell detector, {card.detector['name']}, reads a local file that is not part of the "
                "model, so a shared copy would not run. Train with a detector setting that is not a local path."
            )
    for name in sorted(card.GRAPH_FIELDS):
        if isinstance(content := getattr(card, name), bytes):
            embedded_network = onnx.load_model_from_string(content)
            _clear_comments(embedded_network)
            fields[name] = embedded_network.SerializeToString()
    return card.model_copy(update=fields)


def _clear_comments(message: Message) -> None:
    """Clear the doc strings and metadata at every depth. Exporters store stack traces and source paths in them."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ONNX_COMMENT_FIELDS:
            message.ClearField(field.name)
        elif field.message_type and field.is_repeated:
            for child in getattr(message, field.name):
                _clear_comments(child)
        elif field.message_type and message.HasField(field.name):
            _clear_comments(getattr(message, field.name))


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    """Return a copy of the JSON `value` in which `function` has been applied to each string other than a key."""
    if isinstance(value, dict):
        return {key: _map_strings(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, function) for item in value]
    return function(value) if isinstance(value, str) else value


def _scrub_free_text(text: str) -> str:
    return PATH_IN_TEXT.sub(PLACEHOLDER, text)


def _is_local_path(value: str, local_weights_name: str) -> bool:
    """Return whether the setting `value` is a path. A relative one may look like a repository, `owner/model`."""
    if value in (".", "..") or (local_weights_name and value.rstrip("/\\").endswith(local_weights_name)):
        return True
    return bool(re.search(r"[/\\]", value)) and (not REMOTE_NAME.fullmatch(value) or os.access(value, os.F_OK))
