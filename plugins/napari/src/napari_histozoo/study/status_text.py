"""The status lines that describe a study's model and its score."""

from typing import TYPE_CHECKING

from napari_histozoo.study.task_controls import TASK_CONTROLS

if TYPE_CHECKING:
    from histozoo import Study

RECOMMENDED_ANNOTATION_COUNT = 12


def format_model_status(study: Study) -> str:
    examples_text = TASK_CONTROLS[str(study.job.unit)].examples_text
    if not study.has_model:
        if study.is_auto_refit_active:
            return f"Draw {examples_text} of each class, and the view is updated. Train saves and scores the model."
        counts = study.count_annotations()
        if study.classes and all(counts[name] >= RECOMMENDED_ANNOTATION_COUNT for name in study.classes):
            return "Every class has enough annotations to start. Press Train."
        status = f"annotate {examples_text} of each class in a few {study.sheet.unit_noun}s, then press Train."
        if study.job.unit == "cell":
            return f"If the pretrained detector's outlines are right, go to Results. To classify cells, {status}"
        return f"To get a model, {status}"
    if not study.is_model_from_study:
        return "The model was trained outside this study, and is used unchanged. Train replaces it."
    record = study.made("model")
    patch_count = sum(record["learnt"].values())
    if not study.is_model_behind:
        status = f"Trained on {patch_count:,} {study.job.unit}s from {record['images']} images."
        return f"{status} {record.get('fine_tuning', '')}".strip()
    if not study.is_auto_refit_active or len(study.classes) < 2:
        return "Press Train to include the latest annotations."
    status = "The classifier is retrained as you annotate."
    return f"{status} Train also fine-tunes the detector." if study.job.unit == "cell" else status


def format_score(study: Study) -> str:
    metrics = study.made("score").get("metrics")
    if not metrics:
        needs_annotations = study.is_model_from_study and not study.can_score
        return f"A score needs annotations in two or more {study.sheet.unit_noun}s." if needs_annotations else ""
    scores = []
    measure, label = (
        ("mean_dice", "mean Dice") if "mean_dice" in metrics else ("balanced_accuracy", "balanced accuracy")
    )
    if interval := metrics.get("intervals", {}).get(measure):
        # Without errors to resample, the bootstrap interval has zero width, which would overstate the certainty.
        interval_text = f" ({interval[0]:.0%} to {interval[1]:.0%})" if interval[0] < interval[1] else ""
        scores.append(f"{label} {metrics[measure]:.0%}{interval_text}")
    if detection := metrics.get("counting", {}).get("detection"):
        scores.append(f"{detection['recall']:.0%} of cells detected, {1 - detection['precision']:.0%} false detections")
    stale_note = ", before the latest changes" if study.is_score_behind else ""
    return f"Cross-validation on held-out {study.sheet.unit_noun}s{stale_note}: {'; '.join(scores)}."
