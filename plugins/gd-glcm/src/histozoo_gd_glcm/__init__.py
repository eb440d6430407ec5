"""GD-GLCM MLP: co-occurrence matrices of gradient directions, classified by a perceptron."""

from pathlib import Path

from histozoo import Classifier, FeatureExtractor, Method, Pretrained, hookimpl

from histozoo_gd_glcm.components import GradientDirection, GradientMagnitude, Haralick, Perceptron

CITATION = (
    "Bhattacharya et al., Multi-layer perceptron classification & quantification of neuronal survival in "
    "hypoxic-ischemic brain image slices using a novel gradient direction, grey level co-occurrence matrix "
    "image training. PLOS ONE (2022)."
)


@hookimpl
def histozoo_extractors() -> list[type[FeatureExtractor]]:
    return [GradientDirection, GradientMagnitude, Haralick]


@hookimpl
def histozoo_classifiers() -> list[type[Classifier]]:
    return [Perceptron]


@hookimpl
def histozoo_methods() -> list[Method]:
    return [
        Method(
            "gd-glcm",
            "Co-occurrence of gradient directions, and a perceptron. It uses texture and ignores colour.",
            CITATION,
            "gd-glcm",
            "mlp",
        ),
        Method("gm-glcm", "Co-occurrence of gradient magnitudes, and a perceptron.", CITATION, "gm-glcm", "mlp"),
        Method(
            "gd-glcm-paper",
            "GD-GLCM as published: each matrix is a sample, and training stops after five validation failures.",
            CITATION,
            "gd-glcm",
            "mlp",
            {"form": "per-matrix", "stopping": "one-fold", "patience": 5},
            stain_augmentation=False,
        ),
        Method(
            "haralick-mlp",
            "The GD-GLCM paper's baseline: ten Haralick features, and a perceptron with two hidden layers.",
            CITATION,
            "haralick",
            "mlp",
            {"hidden_layers": 2},
        ),
    ]


@hookimpl
def histozoo_models() -> list[Pretrained]:
    name = "gd-glcm.kather2016"
    summary = "Eight tissue classes in colorectal cancer, H&E."
    return [Pretrained(name, summary, Path(__file__).with_name(f"{name}.onnx"))]
