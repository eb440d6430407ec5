"""Write a bioimage.io model description (format 0.5), with its weights and test tensors."""

import hashlib
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import yaml
from histozoo import Card, HistozooError, Model, format_model_readme, self_test_patches

DOI_PATTERN = re.compile(r"doi:(10\.\d+/\S*[^\s.,;])")


def write_package(model: Model, output_directory: Path) -> None:
    card = model.card
    patch = model.card.patch
    if patch.fluorescence:
        raise HistozooError(
            f"{model.path.name} is a fluorescence model, and a bioimage.io package cannot reproduce histozoo's "
            "preprocessing for it. Share the model file itself."
        )
    shutil.copyfile(model.path, output_directory / "model.onnx")
    readme = f"{format_model_readme(card)}\n## Preprocessing\n\n- White point: {_describe_white_point(card)}\n"
    (output_directory / "README.md").write_text(readme, encoding="utf-8")

    def describe_file(name: str) -> dict[str, str]:
        return {"source": name, "sha256": hashlib.sha256((output_directory / name).read_bytes()).hexdigest()}

    def write_test_tensor(name: str, values: np.ndarray, channels: list[str], *extra_axes: object) -> dict[str, object]:
        np.save(output_directory / f"test_{name}.npy", np.ascontiguousarray(values, np.float32))
        axes = [{"type": "batch"}, {"type": "channel", "channel_names": channels}, *extra_axes]
        return {"id": name, "axes": axes, "data": {"type": "float32"}, "test_tensor": describe_file(f"test_{name}.npy")}

    pixels = self_test_patches(patch)[:1]
    probabilities, ood_scores, evidence = model.score(pixels)
    scales = (
        [size_um / size for size_um, size in zip(patch.field_um, patch.size, strict=True)]
        if patch.field_um
        else [None] * 2
    )
    spatial_axes = [
        {"type": "space", "id": name, "size": size, **({"scale": scale, "unit": "micrometer"} if scale else {})}
        for name, size, scale in zip("yx", patch.size, scales, strict=True)
    ]
    channels = ["red", "green", "blue", "outline"][: patch.channels]
    outputs = [write_test_tensor("probabilities", probabilities, card.class_names)]
    if card.unfamiliarity_threshold:
        outputs.append(write_test_tensor("unfamiliarity", ood_scores[:, None], ["unfamiliarity"]))
    if card.evidence_size:
        outputs.append(
            write_test_tensor("evidence", evidence, [f"evidence{index}" for index in range(card.evidence_size)])
        )
    opsets = onnx.load_model_from_string(model.path.read_bytes()).opset_import
    opset = next(entry.version for entry in opsets if entry.domain in ("", "ai.onnx"))
    description = {
        "type": "model",
        "format_version": "0.5.4",
        "name": re.sub(r"[^A-Za-z0-9_+() -]", "-", f"histozoo {card.method}")[:64],
        "description": f"Classifies {card.unit}s of brightfield histology into {len(card.class_names)} classes.",
        "documentation": "README.md",
        "tags": ["histopathology", "classification", "histozoo"],
        "cite": [
            {"text": text, "doi": doi} for text in (card.citation, card.licence) for doi in DOI_PATTERN.findall(text)
        ],
        "inputs": [write_test_tensor("patches", pixels.transpose(0, 3, 1, 2), channels, *spatial_axes)],
        "outputs": outputs,
        "weights": {"onnx": {**describe_file("model.onnx"), "opset_version": opset}},
    }
    if card.spdx_licence:  # an unrecognised licence is stated only in the README
        description["license"] = card.spdx_licence
    if card.authors:
        description["authors"] = [{"name": re.sub(r"[/\\]", " ", name)} for name in card.authors]
    (output_directory / "rdf.yaml").write_text(yaml.safe_dump(description, sort_keys=False), encoding="utf-8")


def _describe_white_point(card: Card) -> str:
    if not (card.patch.calibrated and card.patch.white_point):
        return "none. The model takes pixels without white balance."
    levels = ", ".join(f"{level:g}" for level in card.patch.white_point)
    return (
        f"{levels} (red, green, blue). The model expects a background of this colour, and this package applies no "
        "white balance. Before you cut patches, multiply each colour channel by its value here, divide it by the "
        "background level of that channel in your image, and clip it at 255."
    )
