"""Train the pretrained cell models, score them on their test fields, and pack them into core."""

import sys
from pathlib import Path

import histozoo
from histozoo.builtin import MODEL_DIRECTORY

sys.path.append(str(Path(__file__).absolute().parents[1] / "benchmarks"))
from cell_types import train_and_score
from protocols import parse_arguments

# The dataset and the licence of each model.
MODELS = {
    "unet.brca-m2c": (
        "brca-m2c",
        "BSD-3-Clause. Trained on BRCA-M2C, as labelled by its authors: Abousamra et al., Multi-class cell detection "
        "using spatial context representation, ICCV 2021, BSD-3-Clause. Its images are from TCGA.",
    ),
    "unet.puma-cells": (
        "puma",
        "CC0. Trained on PUMA, as labelled by its authors: Schuiveling et al., GigaScience giaf011 (2025), CC0. "
        "Plasma cells count as lymphocytes.",
    ),
}
DETECTOR_LICENCE = "The detector's weights need the attribution in the citation."
SHARED_CARD_FIELDS = {"stain": "H&E", "species": "human", "authors": "The histozoo developers"}
CARD_FIELDS = {
    "unet.brca-m2c": {
        "description": "Detects the cells of breast cancer, and classifies them as tumour cells, lymphocytes or "
        "stromal cells. It calls some normal epithelial cells tumour.",
        "organ": "breast",
        "training_data": "74 fields of 68 TCGA patients from BRCA-M2C (Abousamra et al., 2021), with the point "
        "annotations of those authors.",
        **SHARED_CARD_FIELDS,
    },
    "unet.puma-cells": {
        "description": "Detects the cells of melanoma, and classifies them as tumour cells, lymphocytes (with plasma "
        "cells) or other cells. It calls some normal epithelial cells tumour.",
        "organ": "skin, metastases of melanoma",
        "training_data": "142 fields of primary and metastatic melanoma from PUMA (Schuiveling et al., 2025), with "
        "the nucleus annotations of those authors.",
        **SHARED_CARD_FIELDS,
    },
}


def main() -> None:
    arguments = parse_arguments(__doc__, tuple(MODELS))
    for model_name in arguments.methods:
        dataset_name, licence = MODELS[model_name]
        model_path, metrics = train_and_score(
            arguments.data,
            dataset_name,
            "unet",
            arguments.output,
            licence=f"{licence} {DETECTOR_LICENCE}",
            **CARD_FIELDS[model_name],
        )
        mean_class_f1 = metrics["counting"]["mean_class_f1"]
        scores = histozoo.Scores(
            protocol=f"annotated cells of held-out fields; with detection, the mean class F1 is {mean_class_f1:.3f}",
            accuracy=round(metrics["accuracy"], 4),
            balanced_accuracy=round(metrics["balanced_accuracy"], 4),
        )
        histozoo.pack(model_path, MODEL_DIRECTORY / f"{model_name}.onnx", scores=scores)


if __name__ == "__main__":
    main()
