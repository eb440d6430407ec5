"""Train the pretrained PUMA tissue model, score it on the test fields, and pack it into the timm plugin."""

import shutil
import sys
import tempfile
from pathlib import Path

import histozoo

sys.path.append(str(Path(__file__).absolute().parents[1] / "benchmarks"))
from protocols import parse_arguments
from training_sets import MPP, Split, list_images

MODEL_NAME = "timm.puma-tissue"
SHIPPED_METHOD = "timm"
PLUGIN_DIRECTORY = Path(__file__).parent.parent / "plugins/timm/src/histozoo_timm"
# Necrosis and background occur in too few fields, and vessels cannot be learnt at this resolution.
MASK_CLASSES = {1: "stroma", 3: "tumour", 4: "epidermis"}
OMITTED_MASK_VALUES = 2, 5, 6
# Chosen by cross-validation on the training and validation fields.
TRAINING_OPTIONS = {
    "timm": {"settings": {"context": True, "shrinkage": 0.3}, "max_patches": 300},
    "filters": {},
}
LICENCE = (
    "CC0. Trained on {count} melanoma fields, as labelled by their authors, of Schuiveling et al., A novel dataset for "
    "nuclei and tissue segmentation in melanoma with baseline nuclei segmentation and tissue segmentation benchmarks "
    "(PUMA), GigaScience giaf011 (2025), CC0."
)
CARD_FIELDS = {
    "description": "Segments melanoma into tumour and stroma. Its third class, epidermis, is unreliable, and it has "
    "no class for necrosis, vessels or fat.",
    "stain": "H&E",
    "organ": "skin, metastases of melanoma",
    "species": "human",
    "authors": "The histozoo developers",
    "training_data": "142 fields of primary and metastatic melanoma from PUMA (Schuiveling et al., 2025), with the "
    "tissue masks of those authors.",
}


def copy_fields(source: Path, directory: Path, *splits: Split) -> int:
    """Copy the images and tissue masks of `splits` to `directory`, and return their number."""
    images = list_images(source, *splits)
    for name in ("images", "tissue"):
        (directory / name).mkdir(parents=True)
    for image in images:
        shutil.copy(image, directory / "images")
        shutil.copy(source / "tissue" / f"{image.stem}.png", directory / "tissue")
    return len(images)


def score_model(model_path: Path, test_directory: Path, report_directory: Path, mask_classes: dict[int, str]) -> dict:
    (metrics,) = histozoo.evaluate(
        test_directory, report_directory, model=model_path, mpp=MPP["puma"], mask_classes=mask_classes, overwrite=True
    ).values()
    return metrics


def format_dice(metrics: dict, class_names: list[str]) -> str:
    scores = {name: metrics["classes"][name] for name in class_names}
    return ", ".join(
        "{} {:.3f} ({:.2f} to {:.2f})".format(name, score["dice"], *score["intervals"]["dice"])
        for name, score in scores.items()
    )


def main() -> None:
    arguments = parse_arguments(__doc__, (SHIPPED_METHOD,))
    with tempfile.TemporaryDirectory() as temporary_directory:
        training_directory = Path(temporary_directory, "training")
        test_directory = Path(temporary_directory, "test")
        training_count = copy_fields(arguments.data / "puma", training_directory, "training", "validation")
        test_count = copy_fields(arguments.data / "puma", test_directory, "test")
        for method in arguments.methods:
            model_path = arguments.output / "models" / f"{method}.puma-tissue.onnx"
            histozoo.train(
                training_directory,
                model_path,
                pixels=True,
                method=method,
                mpp=MPP["puma"],
                mask_classes=MASK_CLASSES,
                folds=0,
                licence=LICENCE.format(count=training_count),
                **CARD_FIELDS,
                **TRAINING_OPTIONS.get(method, {}),
            )
            report_directory = arguments.output / "puma-tissue" / method
            metrics = score_model(model_path, test_directory, report_directory, MASK_CLASSES)
            print(f"{method}: {format_dice(metrics, metrics['class_names'])}")
            print(f"  {metrics['cpu_seconds_per_mm2']} CPU s per mm2")
            # With a third label on the omitted classes, tumour or stroma that is predicted there is an error.
            all_classes = MASK_CLASSES | dict.fromkeys(OMITTED_MASK_VALUES, "epidermis")
            strict_metrics = score_model(model_path, test_directory, report_directory / "all-pixels", all_classes)
            print(f"  with the omitted classes as errors: {format_dice(strict_metrics, ['stroma', 'tumour'])}")
            if method == SHIPPED_METHOD:
                scores = histozoo.Scores(
                    protocol=f"{test_count} held-out fields, over the labelled pixels of these classes",
                    accuracy=round(metrics["accuracy"], 4),
                    balanced_accuracy=round(metrics["balanced_accuracy"], 4),
                    dice={name: round(scores["dice"], 4) for name, scores in metrics["classes"].items()},
                )
                histozoo.pack(model_path, PLUGIN_DIRECTORY / f"{MODEL_NAME}.onnx", scores=scores)


if __name__ == "__main__":
    main()
