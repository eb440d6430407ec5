"""Choose the backbones' default settings on Kather-2016, by nested leave-one-slide-out cross-validation.

Each slide tests the candidate that cross-validates best on the other slides. The pooled score of the selection is
therefore not biased by the test slide.
"""

import warnings
from collections import Counter
from itertools import combinations_with_replacement

import histozoo
import numpy as np
from histozoo.builtin.classifiers.discriminant import fit_discriminants
from histozoo.extraction.features import Features
from histozoo.tasks.selection import choose_task
from histozoo.training.trainer import Trainer
from histozoo.zoo.registry import Registry
from protocols import KATHER_OPTIONS, parse_arguments
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

DINO = "timm/vit_small_patch16_224.dino"
DINOV2 = "timm/vit_small_patch14_dinov2.lvd142m"
MULTI_BLOCK_SETTINGS = {"backbone": DINO, "blocks": 4, "turns": 2}
# The extractor's settings, the prefixes of the features to keep, and the classifier.
CANDIDATES = {
    "timm": [
        ({"backbone": DINOV2, "blocks": 1, "turns": 1}, "", "logistic"),
        ({"backbone": DINO, "blocks": 1, "turns": 1}, "", "logistic, unweighted slides"),
        ({"backbone": DINO, "blocks": 1, "turns": 1}, "", "logistic"),
        ({"backbone": DINO, "blocks": 1, "turns": 1}, "", "lda"),
        (MULTI_BLOCK_SETTINGS, "", "logistic"),
        (MULTI_BLOCK_SETTINGS, "", "lda"),
    ],
    "vgg16-svm": [({}, tuple(f"block{n}" for n in blocks), "logistic") for blocks in ("12345", "345", "5")],
}
COST = 0.002
SHRINKAGE = 1.0


def fit_and_predict(
    features: np.ndarray, data: histozoo.TrainingData, training_rows: np.ndarray, classifier: str
) -> np.ndarray:
    labels = data.labels[training_rows]
    weights = data.weights(training_rows)
    if classifier == "lda":
        mean, ((directions, bias),) = fit_discriminants(features[training_rows], labels, weights, [SHRINKAGE])
        return ((features - mean) @ directions + bias).argmax(axis=1)
    scaled_features = StandardScaler().fit(features[training_rows]).transform(features)
    is_weighted = classifier == "logistic"
    regression = LogisticRegression(alpha=1 / COST, class_weight=None if is_weighted else "balanced")
    regression.fit(scaled_features[training_rows], labels, weights if is_weighted else None)
    return regression.predict(scaled_features)


def cross_validate_slide_pairs(trainer: Trainer, prefixes: str | tuple[str, ...], classifier: str) -> np.ndarray:
    """Return `[slide, patch]`: whether a fit without that slide and the patch's slide predicts its label."""
    patches = trainer.features.patches
    rows = np.arange(len(patches.labels))
    data = trainer.build_training_data(rows)[0]
    slides = patches.groups
    features = data.arrays()[0][:, [name.startswith(prefixes) for name in data.feature_names]]
    is_correct_by_slide = np.zeros((slides.max() + 1, len(rows)), bool)
    for first_slide, second_slide in combinations_with_replacement(range(len(is_correct_by_slide)), 2):
        training_rows = rows[(slides != first_slide) & (slides != second_slide)]
        is_correct = fit_and_predict(features, data, training_rows, classifier) == data.labels
        is_correct_by_slide[first_slide, slides == second_slide] = is_correct[slides == second_slide]
        is_correct_by_slide[second_slide, slides == first_slide] = is_correct[slides == first_slide]
    return is_correct_by_slide


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    arguments = parse_arguments(__doc__)
    options = histozoo.DataOptions(**KATHER_OPTIONS)
    monitor = histozoo.Monitor()
    patches = choose_task().extract_patches(choose_task().read_dataset(arguments.data / "kather2016", options), options)
    is_in_slide = patches.groups == np.arange(patches.groups.max() + 1)[:, None]
    for method in arguments.methods:
        if method not in CANDIDATES:
            continue
        results = []
        for settings, prefixes, classifier in CANDIDATES[method]:
            method_config = Registry().configure_method(method, settings)
            trainer = Trainer(Features(method_config.extractor, patches, monitor), method_config.classifier, 0, monitor)
            results.append(cross_validate_slide_pairs(trainer, prefixes, classifier))
        is_correct = np.stack(results)
        selected_by_slide = (is_correct & ~is_in_slide).sum(axis=2).argmax(axis=0)
        for index, candidate in enumerate(CANDIDATES[method]):
            accuracy = is_correct[index][is_in_slide].mean()
            print(method, candidate, f"{accuracy:.3f}, selected for {Counter(selected_by_slide)[index]} slides")
        nested_accuracy = is_correct[selected_by_slide, np.arange(len(is_in_slide))][is_in_slide].mean()
        print(method, f"nested: {nested_accuracy:.3f}", flush=True)


if __name__ == "__main__":
    main()
