"""Compute the entries of `metrics.json` from each method's predictions."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from histozoo.datasets.patches import Patches
from histozoo.evaluation.counts import compute_count_agreement
from histozoo.evaluation.cross_validation import HeldOutPredictions
from histozoo.evaluation.levels import build_levels
from histozoo.evaluation.metrics import (
    compute_resampled_scores,
    draw_resample_counts,
    summarise_level,
    summarise_scores,
)
from histozoo.evaluation.protocols import Protocol
from histozoo.evaluation.report.data import MethodResult
from histozoo.evaluation.robustness import compute_ood_metrics, compute_shift_scores

CLASSIFICATION_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "auc",
    "intervals",
    "differences",
    "levels",
    "error_if_unfamiliar",
    "error_if_familiar",
    "shifts",
)


def compare_methods(
    patches: Patches,
    class_names: list[str],
    labels: np.ndarray,
    protocol: Protocol,
    predictions_by_method: Mapping[str, HeldOutPredictions],
    seed: int,
) -> list[MethodResult]:
    """Return each method's result, in descending order of balanced accuracy.

    All methods are scored on the same bootstrap resamples, so their differences are paired.
    """
    levels = {name: build_levels(patches, labels, predictions) for name, predictions in predictions_by_method.items()}
    resample_counts = draw_resample_counts(int(patches.group_ids.max()) + 1, seed)
    scores = {
        name: {level: compute_resampled_scores(cases, resample_counts) for level, cases in by_level.items()}
        for name, by_level in levels.items()
    }
    # The primary level is the one that was labelled: images if they were tiled, otherwise patches.
    primary_level = "image" if "image" in next(iter(levels.values())) else "patch"
    overall = {name: by_level[primary_level].overall for name, by_level in scores.items()}

    method_results = []
    for name in sorted(predictions_by_method, key=lambda name: -overall[name]["balanced_accuracy"][0]):
        predictions = predictions_by_method[name]
        is_correct = predictions.probabilities.argmax(axis=1) == labels[predictions.rows]
        metrics: dict[str, Any] = {
            **summarise_scores(overall[name]),
            "level": primary_level,
            "protocol": protocol.description,
            "grouped_by": patches.dataset.grouping,
            "ms_per_patch": round(predictions.ms_per_patch, 3),
            "fit_seconds": predictions.fit_seconds and round(predictions.fit_seconds, 2),
            **compute_ood_metrics(is_correct, predictions.ood_scores, predictions.ood_threshold),
            "shifts": compute_shift_scores(
                patches, labels, predictions.shift_predictions, predictions.ood_threshold, resample_counts
            ),
        }
        if len(predictions.is_augmented):
            metrics["stain_augmentation"] = predictions.is_augmented.tolist()
        metrics["differences"] = {
            other_name: summarise_scores(
                {score: values - overall[other_name][score] for score, values in overall[name].items()}
            )
            for other_name in predictions_by_method
            if other_name != name
        }
        metrics["class_names"] = class_names
        metrics["levels"] = {
            level: summarise_level(cases, scores[name][level], class_names) for level, cases in levels[name].items()
        }
        metrics["settings"] = predictions.settings
        if len(predictions.aggregator_names):
            metrics["aggregators"] = dict(Counter(predictions.aggregator_names.tolist()).most_common())
        metrics |= {key: value for key, value in patches.card_fields.items() if key == "detector"}
        if patches.fully_annotated:
            metrics["counting"] = compute_count_agreement(patches.fully_annotated, class_names, predictions.cell_counts)
        if len(class_names) == 1:  # every prediction is trivially correct, so classification metrics are meaningless
            metrics = {key: value for key, value in metrics.items() if key not in CLASSIFICATION_METRICS}
        detection_errors = list(
            zip(predictions.detection_errors.tolist(), predictions.detection_error_pixels, strict=True)
        )
        method_results.append(
            MethodResult(name, metrics, levels[name], predictions.feature_separations, detection_errors)
        )
    return method_results
