"""Reassembling a packed model with the pretrained backbone that `pack` removed."""

from pathlib import Path
from typing import cast

import onnx

from histozoo import graph
from histozoo.contract.components import DenseExtractor
from histozoo.contract.kinds import PatchShape
from histozoo.graph.building import GraphComposer
from histozoo.model.card import INPUT_NAME, Card, format_features_name
from histozoo.model.saving import serialise_with_card
from histozoo.utils.errors import HistozooError
from histozoo.zoo.registry import Registry


def attach_backbone(packed_path: Path, card: Card) -> bytes:
    """Return the serialized model with its backbone. Building the extractor's graph downloads the weights."""
    head = onnx.load_model_from_string(packed_path.read_bytes())
    extractor = Registry().create_extractor(cast(dict[str, object], card.settings["extractor"]))
    if card.sampling and (size := card.sampling.window_size_px):
        feature_graph = cast(DenseExtractor, extractor).build_dense_graph(PatchShape(3, size, size))
        return serialise_with_card(head, card.model_copy(update={"feature_graph": feature_graph.SerializeToString()}))
    patch_shape = PatchShape(card.patch.channels, *card.patch.size)
    backbone = (cast(DenseExtractor, extractor).build_dense_graph if card.pixel_layout else extractor.graph)(
        patch_shape
    )
    used_features = card.training.get("features")
    if isinstance(used_features, list) and not card.pixel_layout:  # a pixel model's head selects its features
        column_names = extractor.get_column_names(patch_shape, graph.feature_shape(backbone)[0])
        backbone = graph.select_columns(backbone, [column_names.index(str(name)) for name in used_features])
    if len(head.graph.input) != 1 + len(backbone.graph.output):
        raise HistozooError(f"{packed_path} was not written by histozoo.pack. Report this to the plugin's author.")
    builder = GraphComposer()
    patches = builder.add_input(INPUT_NAME, head)
    backbone_outputs = builder.add_graph(backbone, patches)
    features = [builder.add_alias(name, format_features_name(index)) for index, name in enumerate(backbone_outputs)]
    outputs = builder.add_graph(head, patches, *features)
    output_names = [value.name for value in head.graph.output]
    return serialise_with_card(builder.build_model(dict(zip(output_names, outputs, strict=True))), card)
