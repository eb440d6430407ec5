"""Agreement between automatic and manual cell counts in fully annotated images."""

from collections.abc import Callable
from typing import Any

import numpy as np

from histozoo.contract.fitting import FloatArray, IntArray
from histozoo.datasets.patches import FullyAnnotatedCells, Patches
from histozoo.model.card import is_out_of_distribution
from histozoo.results.patients import compute_group_means
from histozoo.utils.memory_paths import format_path
from histozoo.utils.names import get_name_key


def count_cells_per_image(
    patches: Patches,
    test_rows: IntArray,
    classify: Callable[[Patches, IntArray], tuple[FloatArray, FloatArray]],
    class_names: list[str],
    threshold: float | None,
) -> np.ndarray:
    """Count the cells in the fully annotated images of `test_rows`, as `infer` would.

    Each row of the result holds an image index, the number of its annotations that were matched, its number of
    out-of-distribution cells, its cell count for each class, and how many of those match an annotation of the class.
    """
    class_count = len(class_names)
    if not (fully_annotated := patches.fully_annotated):
        return np.empty((0, 3 + 2 * class_count))
    images = np.intersect1d(list(fully_annotated.manual_counts), patches.images[test_rows])
    cell_images = fully_annotated.patches.images
    counts = np.zeros((len(patches.dataset.samples), 1 + 2 * class_count))
    rows = np.flatnonzero(np.isin(cell_images, images))
    if len(rows):
        probabilities, ood_scores = classify(fully_annotated.patches, rows)
        is_ood = is_out_of_distribution(ood_scores, threshold)
        predictions = np.eye(class_count)[probabilities.argmax(axis=1)]
        matched_keys = [get_name_key(fully_annotated.matched_labels[row]) for row in rows]
        is_annotated = np.equal.outer(matched_keys, list(map(get_name_key, class_names)))
        np.add.at(counts, cell_images[rows], np.c_[is_ood, predictions, predictions * is_annotated])
    return np.column_stack(
        [images, [fully_annotated.matched_counts[image] for image in images.tolist()], counts[images]]
    )


def select_detection_errors(patches: Patches, test_rows: IntArray) -> dict[str, Any]:
    """Return the examples of missed and spurious cells that lie in the images of `test_rows`."""
    if not (fully_annotated := patches.fully_annotated):
        return {"detection_errors": np.empty((0, 4), int), "detection_error_pixels": np.array(patches.pixels[:0])}
    is_tested = np.isin(fully_annotated.error_examples[:, 0], patches.images[test_rows])
    return {
        "detection_errors": fully_annotated.error_examples[is_tested],
        "detection_error_pixels": fully_annotated.error_pixels[is_tested],
    }


def compute_count_agreement(
    fully_annotated: FullyAnnotatedCells, class_names: list[str], counts: np.ndarray
) -> dict[str, Any]:
    """Compare `counts`, from `count_cells_per_image`, with the annotations.

    An image that was tested in several folds is averaged over them, and counts once.
    """
    test_images, image_indices = np.unique(counts[:, 0].astype(int), return_inverse=True)
    means = compute_group_means(image_indices, counts, np.ones(len(image_indices)))
    matched_count = means[:, 1].sum()
    ood_counts = means[:, 2]
    automatic, correct = np.hsplit(means[:, 3:], 2)
    detected_count = automatic.sum()
    annotated_count = sum(fully_annotated.manual_counts[image].total() for image in test_images)
    counts_by_name = [
        {get_name_key(str(name)): count for name, count in fully_annotated.manual_counts[image].items()}
        for image in test_images
    ]
    manual = np.array(
        [[class_counts.get(get_name_key(name), 0) for name in class_names] for class_counts in counts_by_name], float
    )
    manual = manual.reshape(-1, len(class_names))
    if len(class_names) == 1:  # a count-only model is scored against all annotations, whatever their class
        manual[:, 0] = [fully_annotated.manual_counts[image].total() for image in test_images]
        correct = means[:, 1:2]
    class_f1_scores = 2 * correct.sum(axis=0) / (manual + automatic).sum(axis=0).clip(1)
    automatic_fractions = automatic / automatic.sum(1, keepdims=True).clip(1)
    manual_fractions = manual / manual.sum(1, keepdims=True).clip(1)
    fraction_errors = np.abs(automatic_fractions - manual_fractions)
    return {
        "detection": {
            "precision": round(matched_count / max(detected_count, 1), 4),
            "recall": round(matched_count / max(annotated_count, 1), 4),
            "f1": round(2 * matched_count / max(detected_count + annotated_count, 1), 4),
            "within": fully_annotated.match_radius_text,
        },
        "mean_class_f1": round(class_f1_scores.mean(), 4),
        "agreement": compute_limits_of_agreement(automatic.sum(axis=1) - manual.sum(axis=1)),
        "classes": {
            name: {
                "manual": int(manual[:, label].sum()),
                "automatic": round(automatic[:, label].sum(), 1),
                "f1": round(class_f1_scores[label], 4),
                "share_error": round(fraction_errors[:, label].mean(), 4) if len(test_images) else None,
                "concordance": compute_concordance(manual[:, label], automatic[:, label]),
            }
            for label, name in enumerate(class_names)
        },
        "images": [
            {
                "image": format_path(fully_annotated.patches.dataset.samples[image].path),
                "manual": manual[row].astype(int).tolist(),
                "automatic": automatic[row].round(1).tolist(),
                "unfamiliar": round(ood_counts[row], 1),
            }
            for row, image in enumerate(test_images)
        ],
    }


def compute_limits_of_agreement(differences: np.ndarray, digit_count: int = 1) -> dict[str, float] | None:
    """Return the mean of `differences` and the 95% limits of agreement (Bland and Altman, Lancet 1:307, 1986)."""
    if len(differences) < 3:
        return None
    bias = differences.mean()
    half_width = 1.96 * differences.std(ddof=1)
    levels = {"bias": bias, "low": bias - half_width, "high": bias + half_width}
    return {name: round(level, digit_count) for name, level in levels.items()}


def compute_concordance(manual: np.ndarray, automatic: np.ndarray) -> float | None:
    """Return Lin's concordance correlation coefficient (Biometrics 45:255, 1989).

    Unlike Pearson's coefficient, it decreases when one count is systematically higher.
    """
    if len(manual) < 3:
        return None
    denominator = manual.var() + automatic.var() + (manual.mean() - automatic.mean()) ** 2
    if not denominator:
        return None
    return round(2 * np.mean((manual - manual.mean()) * (automatic - automatic.mean())) / denominator, 4)
