"""Write a model file with its card."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from histozoo.graph import chain
from histozoo.model.card import (
    DEFAULT_SELF_TEST_TOLERANCE,
    EVIDENCE_NAME,
    INPUT_NAME,
    MEASUREMENT_NAME,
    METADATA_KEY,
    OUTPUT_NAMES,
    Card,
    SelfTest,
)
from histozoo.model.runner import Runner
from histozoo.model.sampling import MapSampler
from histozoo.model.selftest import run_self_test
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import write_atomically
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.provenance import get_histozoo_version


def parse_onnx(content: bytes, model_name: object) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.node and model.opset_import):
        raise HistozooError(f"{model_name} is not an ONNX model, or it is truncated. Check the path, or copy it again.")
    return model


def save_model(
    path: Path,
    parts: list[onnx.ModelProto],
    patch: PatchSpec,
    class_names: list[str],
    tolerance: float = DEFAULT_SELF_TEST_TOLERANCE,
    **fields: Any,
) -> Card:
    """Chain `parts`, which map pixels to probabilities, and save them with a card built from the other arguments."""
    output_names: tuple[str, ...] = (
        (*OUTPUT_NAMES, EVIDENCE_NAME) if fields.get("unfamiliarity_threshold") else OUTPUT_NAMES[:1]
    )
    if fields.get("measured_stain"):
        output_names = OUTPUT_NAMES[0], MEASUREMENT_NAME
    model = chain(*parts, input_name=INPUT_NAME, output_names=output_names)
    runner = Runner(model.SerializeToString(), skip_winograd=True)
    card = Card(
        histozoo_version=get_histozoo_version(),
        patch=patch,
        class_names=class_names,
        self_test=SelfTest(probabilities=[]),
        **fields,
    )
    probabilities = run_self_test(runner, card, MapSampler.from_card(card))
    if probabilities.shape != (2, len(class_names)) or not np.allclose(probabilities.sum(axis=1), 1, atol=1e-3):
        raise HistozooError(
            f"The model must return {len(class_names)} probabilities for each of two test patches, but returned "
            f"{probabilities.round(3).tolist()}. Nothing was saved; please report this to the method's author."
        )
    self_test = SelfTest(probabilities=probabilities.astype(float).round(6).tolist(), tolerance=tolerance)
    card = card.model_copy(update={"self_test": self_test})
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialise_with_card(model, card))
    return card


def copy_with_card(path: Path, output_path: Path, card: Card) -> Card:
    """Save the graph of the model file at `path` with another `card`, and return `card`. The paths may be equal."""
    content = serialise_with_card(onnx.load_model_from_string(path.read_bytes()), card)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(content)
    return card


def serialise_with_card(model: onnx.ModelProto, card: Card) -> bytes:
    onnx.helper.set_model_props(model, {METADATA_KEY: card.model_dump_json()})
    return model.SerializeToString()
