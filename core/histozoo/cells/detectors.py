"""Convert between cell detectors and their descriptions in model cards."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from histozoo.cells.maps import MapDetector, StoredDetector, serialise_graph
from histozoo.contract.components import CellDetector
from histozoo.contract.fitting import FitContext, MarkedImage
from histozoo.model.card import EXTERNAL_DETECTOR_NAME, Card
from histozoo.utils.errors import UsageError
from histozoo.zoo.loading import load
from histozoo.zoo.registry import Registry

DEFAULT_CONTOUR_DETECTOR = "watershed"  # segments point detections if the card names no other detector


def build_detector_from_card(card: Card) -> CellDetector:
    settings = card.contour_detector_settings
    if card.detector_graph:
        diameter = str(settings["diameter"])
        return StoredDetector(content=card.detector_graph, diameter=diameter, origin=json.dumps(settings))
    return Registry().create_detector(settings | {"name": settings["name"] or DEFAULT_CONTOUR_DETECTOR})


def choose_detector(settings: Mapping[str, object]) -> tuple[CellDetector, bool]:
    """Return the detector that `settings` configure, and whether it takes calibrated pixels.

    `settings["name"]` is a detector's name or the path of a cell model, and values of None keep their defaults.
    A detector from a model file takes calibrated pixels only if it was trained on them.
    """
    name = str(settings.get("name"))
    if not name.lower().endswith(".onnx"):
        return Registry().create_detector(settings), True
    card = load(name).card
    if not card.detector or card.needs_detections:
        raise UsageError(f"{name} has no cell detector. Use a model trained with --cells and without --detections.")
    provided_keys = [key for key, value in settings.items() if key != "name" and value is not None]
    if provided_keys:
        raise UsageError(f"The detector of {name} has its own settings, so omit {', '.join(provided_keys)}.")
    return build_detector_from_card(card), card.patch.calibrated


def fit_detector(
    detector: CellDetector, images: Sequence[MarkedImage], context: FitContext
) -> tuple[bytes | None, str]:
    """Return the serialised result of `detector.fit`, or None if the detector is unchanged, and the fit's report."""
    import onnx

    model = detector.fit(images, context)
    if not model:
        return None, ""
    content = serialise_graph(model)
    model = onnx.load_from_string(content)
    is_unchanged = (
        isinstance(detector, MapDetector)
        and model.graph == onnx.load_from_string(serialise_graph(detector.graph())).graph
    )
    return None if is_unchanged else content, model.doc_string


def build_card_fields(
    detector: CellDetector,
    fine_tuned_graph: bytes | None = None,
    has_external_detections: bool = False,
    report: str = "",
) -> dict[str, Any]:
    """Return the fields of a cell model's card. `fine_tuned_graph` and `report` are the results of `fit_detector`."""
    description = detector.description | ({"taught": True} if fine_tuned_graph else {})
    if report:
        description["fine_tuning"] = report
    # A detector loaded from a model file keeps the citation of the detector that it came from.
    credit = Registry().detectors.components.get(str(description["name"]), detector).credit
    if has_external_detections:
        description["name"] = EXTERNAL_DETECTOR_NAME
        if detector.name != DEFAULT_CONTOUR_DETECTOR:
            description["points_outlined_by"] = detector.name
    graph = fine_tuned_graph or (serialise_graph(detector.graph()) if isinstance(detector, MapDetector) else None)
    return {"unit": "cell", "detector": description, "detector_graph": graph, "citation": credit}
