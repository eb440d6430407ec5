"""Write the directory for QuPath. The scripts are identical for all models, and read model.json for the settings."""

import json
from pathlib import Path

import numpy as np
import onnx
from histozoo import HistozooError, Model, graph, self_test_patches
from PIL import Image

from histozoo_qupath.sources import SCRIPT_DIRECTORY, join_sources

MENU_REMEDY = "Run it from QuPath's menu instead. `histozoo setup-qupath` installs the scripts for that."
SOURCES_BY_SCRIPT = {
    "self_test.groovy": ["self_test.groovy", "Network.groovy"],
    "export_annotations.groovy": ["export_annotations.groovy", "Scan.groovy"],
}
CLASSIFICATION_SOURCES = [
    "Network.groovy",
    "Cutter.groovy",
    "WhiteBalance.groovy",
    "Levels.groovy",
    "Scan.groovy",
    "Profile.groovy",
    "IgnoredAreas.groovy",
]


def write_directory(model: Model, output_directory: Path) -> None:
    card = model.card
    patch = model.card.patch
    if patch.fluorescence:
        raise HistozooError(
            f"{model.path.name} is a fluorescence model, and the QuPath scripts read only brightfield images. "
            f"{MENU_REMEDY}"
        )
    if patch.kernel == "bilinear":
        raise HistozooError(
            f"{model.path.name} needs WSInfer's bilinear resampling, which these scripts lack. {MENU_REMEDY}"
        )
    try:
        network = graph.for_opencv(onnx.load_model_from_string(model.path.read_bytes()))
    except HistozooError as error:
        raise HistozooError(f"{model.path.name} cannot run inside QuPath: {error} {MENU_REMEDY}") from None
    (output_directory / "model.onnx").write_bytes(network.SerializeToString())

    test_patch = self_test_patches(patch)[:1]
    Image.fromarray(test_patch[0]).save(output_directory / "self_test.png")
    colours = card.colours
    metadata = {
        "classes": card.class_names,
        "colours": [int.from_bytes(bytes([255, *colour]), signed=True) for colour in colours],
        "outputs": [output.name for output in network.graph.output][: 2 if card.unfamiliarity_threshold else 1],
        "unfamiliarityThreshold": card.unfamiliarity_threshold,
        "channels": patch.channels,
        "height": patch.height,
        "width": patch.width,
        "nativeHeight": patch.native_size[0],
        "nativeWidth": patch.native_size[1],
        "nativeMpp": patch.mpp and patch.mpp * patch.height / patch.native_size[0],
        "surroundings": patch.surroundings,
        "convertToSrgb": patch.icc_profile == "srgb",
        "whitePoint": patch.white_point if patch.calibrated else None,
        "selfTest": np.round(model.classify(test_patch)[0][0].astype(float), 6).tolist(),
        "tolerance": card.self_test.tolerance,
    }
    (output_directory / "model.json").write_text(json.dumps(metadata, indent=2), encoding="utf-8")

    scripts = SOURCES_BY_SCRIPT | {"classify.groovy": [f"classify_{card.unit}s.groovy", *CLASSIFICATION_SOURCES]}
    for name, source_names in scripts.items():
        (output_directory / name).write_bytes(join_sources(source_names))
    (output_directory / "README.txt").write_bytes((SCRIPT_DIRECTORY / "README.txt").read_bytes())
