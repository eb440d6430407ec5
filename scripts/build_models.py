"""Train the pretrained Kather-2016 models, cross-validate them by slide, and pack each into its plugin."""

import sys
from pathlib import Path

import histozoo

sys.path.append(str(Path(__file__).absolute().parents[1] / "benchmarks"))
from protocols import KATHER_OPTIONS, NETWORK_METHODS, evaluate_kather_by_slide, parse_arguments

PLUGIN_DIRECTORY = Path(__file__).parent.parent / "plugins"
LICENCE = (
    "CC BY 4.0. Trained on 4,155 tiles, as labelled by their authors, of Kather et al., Multi-class texture analysis "
    "in colorectal cancer histology, Scientific Reports 6:27988 (2016), doi:10.5281/zenodo.53169, CC BY 4.0."
)
CARD_FIELDS = {
    "description": "Classifies tiles of colorectal cancer as tumour, stroma, complex stroma, lymphocytes, debris, "
    "mucosa, fat or background. It was trained on slides from one lab, so check it on yours.",
    "stain": "H&E",
    "organ": "colon, rectum",
    "species": "human",
    "authors": "The histozoo developers",
    "training_data": "4,155 tiles from eight slides of Kather et al. (2016), as labelled by those authors.",
}


def main() -> None:
    arguments = parse_arguments(__doc__)
    for method in arguments.methods:
        metrics = evaluate_kather_by_slide(arguments.data, method, arguments.output)
        fold_description = (
            "two folds of four slides" if method in NETWORK_METHODS else "leave one slide out, over 8 slides"
        )
        scores = histozoo.Scores(
            protocol=f"{fold_description}, pooled over tiles",
            accuracy=round(metrics["accuracy"], 4),
            balanced_accuracy=round(metrics["balanced_accuracy"], 4),
        )
        model_path = arguments.output / "models" / f"{method}.kather2016.onnx"
        histozoo.train(
            arguments.data / "kather2016",
            model_path,
            method=method,
            folds=0,
            licence=LICENCE,
            **CARD_FIELDS,
            **KATHER_OPTIONS,
        )
        packed_path = PLUGIN_DIRECTORY / method / "src" / f"histozoo_{method.replace('-', '_')}" / model_path.name
        histozoo.pack(model_path, packed_path, scores=scores)
        size_mb = packed_path.stat().st_size / 1e6
        print(f"{packed_path.name}: {size_mb:.1f} MB, accuracy {scores.accuracy:.3f}", flush=True)


if __name__ == "__main__":
    main()
