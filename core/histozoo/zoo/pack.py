"""`pack`: make a model small enough to ship in a plugin. Its pretrained backbone is reattached on first use."""

from itertools import count, takewhile
from pathlib import Path

import onnx

from histozoo.graph.building import remove_unused_nodes
from histozoo.model.card import Card, Scores, format_features_name
from histozoo.model.saving import serialise_with_card
from histozoo.model.scrubbing import scrub_model
from histozoo.utils.files import StrPath, check_output_file, write_atomically
from histozoo.zoo.loading import load
from histozoo.zoo.pretrained import has_pretrained_backbone


def pack(model: StrPath, output: StrPath, *, scores: Scores | None = None) -> Card:
    """Write a trained model without its pretrained backbone and without local paths, for distribution in a plugin.

    Parameters
    ----------
    model : path
        The model file.
    output : path
        The file to write, for `Pretrained`.
    scores : Scores
        Scores that replace those in the card, such as the results of `evaluate`.

    Returns
    -------
    Card
        The card of the packed model.

    Examples
    --------
    >>> histozoo.pack("model.onnx", "packed.onnx").method
    'haralick-mlp'
    """
    loaded_model = load(model, precision="float32")
    check_output_file(Path(output), [loaded_model.path])
    packed_model = onnx.load_model_from_string(loaded_model.path.read_bytes())
    card = scrub_model(packed_model, loaded_model.card)
    if scores:
        training = {key: value for key, value in card.training.items() if key != "no_score"}
        card = card.model_copy(update={"scores": scores, "training": training})
    if card.sampling and has_pretrained_backbone(card):
        card = card.model_copy(update={"feature_graph": None})
    elif has_pretrained_backbone(card):
        # A further graph input replaces each output of the backbone.
        nodes = {node.output[0].rpartition("/")[2]: node for node in packed_model.graph.node}
        for name in takewhile(nodes.__contains__, map(format_features_name, count())):
            packed_model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
            nodes[name].input[0] = name
        remove_unused_nodes(packed_model.graph)
    with write_atomically(Path(output)) as temporary_path:
        temporary_path.write_bytes(serialise_with_card(packed_model, card))
    return card
