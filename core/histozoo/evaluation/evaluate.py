"""The `evaluate` command: cross-validate methods, or score a trained model on new data."""

from pathlib import Path
from typing import Any

import numpy as np

from histozoo.datasets.dataset import FEATURE_SUFFIX
from histozoo.datasets.patches import Patches
from histozoo.evaluation import outputs
from histozoo.evaluation.comparison import compare_methods
from histozoo.evaluation.cross_validation import compute_data_digest, cross_validate_method, evaluate_model
from histozoo.evaluation.pixels import PixelScorer
from histozoo.evaluation.protocols import build_model_protocol, build_protocol
from histozoo.evaluation.report.data import PixelResult
from histozoo.evaluation.report.page import write_pixel_report, write_report
from histozoo.model.loading import Model
from histozoo.options.commands import EvaluateOptions
from histozoo.options.declaration import with_options
from histozoo.slides.discovery import find_files_below, find_images
from histozoo.tables.in_memory import DataInput, to_data_path
from histozoo.tasks.pixel.positions import PixelPatches
from histozoo.tasks.selection import choose_task
from histozoo.training.counting import resolve_method_configs
from histozoo.training.pixels import PixelTrainer
from histozoo.training.trainer import Trainer
from histozoo.utils.colours import assign_class_colours
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import StrPath, check_output_file, write_all_atomically
from histozoo.utils.names import get_name_key
from histozoo.utils.notebook import DisplayMixin, TableData, render_bar_chart
from histozoo.zoo.loading import load
from histozoo.zoo.registry import Registry

MISSING_GROUPS_MESSAGE = """No patient or slide is known for these images. Images of one patient are correlated, so
cross-validation that puts them in different folds overestimates the accuracy. Specify the groups in one of these ways:
  - a pattern in the file names:  --group 'patient(\\d+)'
  - a column of the table:        --group 'patient ID'
  - a sample sheet:               --samples slides.csv
  - a directory for each patient inside each class directory
If every image is from a different patient, pass --group none."""


class Evaluation(dict[str, dict[str, Any]], DisplayMixin):
    """The content of `metrics.json`, keyed by method, best first. As a DataFrame, it has one row per method."""

    def _get_table(self) -> TableData:
        rows = [{"method": name, **_build_summary_row(scores)} for name, scores in self.items()]
        return list(rows[0]), [list(row.values()) for row in rows]

    def _render_plots(self) -> list[bytes]:
        scores_by_method = {name: scores for name, scores in self.items() if "intervals" in scores}
        intervals = [scores["intervals"]["balanced_accuracy"] for scores in scores_by_method.values()]
        accuracies = {name: scores["balanced_accuracy"] for name, scores in scores_by_method.items()}
        return render_bar_chart("balanced accuracy, with 95% confidence interval", accuracies, intervals=intervals)


def _build_summary_row(scores: dict[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, interval in scores.get("intervals", {}).items():
        low, high = interval or (None, None)
        row |= {name: scores[name], f"{name}_low": low, f"{name}_high": high}
    row |= {f"dice_{name}": class_scores["dice"] for name, class_scores in scores.get("classes", {}).items()}
    if "counting" in scores:
        row["detection_f1"] = scores["counting"]["detection"]["f1"]
    return row | {name: scores[name] for name in ("unfamiliar_share", "ms_per_patch", "level", "protocol")}


@with_options(EvaluateOptions)
def evaluate(data: DataInput, output: StrPath, options: EvaluateOptions) -> Evaluation:
    """Cross-validate methods on held-out patients, or score a trained model on new data, and write a report.

    Repeating a call resumes it after the last completed fold, unless the code has changed or it scores pixels.

    Parameters
    ----------
    data : path or DataFrame
        As for `train`.
    output : path
        The directory for `report.html` and the tables.

    Returns
    -------
    dict
        The content of `metrics.json`, best method first. `to_frame()` returns one row per method.

    Examples
    --------
    >>> scores = histozoo.evaluate("tiles", "report", method="haralick+lda", group="none", folds=2)
    >>> scores.to_frame()["method"].tolist()
    ['haralick+lda']
    """
    output_directory = Path(output)
    data_path = to_data_path(data)
    if not (data_path.is_dir() and find_files_below(data_path, (FEATURE_SUFFIX,))):
        find_images([data_path])
    model = None if options.model is None else load(options.model)
    task = choose_task(model.card if model else None, options.cells, options.pixels)
    check_output_file(output_directory / outputs.REPORT_FILE)
    for name in (outputs.PREDICTIONS_FILE, outputs.FOLDS_FILE, outputs.COUNTS_FILE, outputs.IMAGES_FILE):
        check_output_file(output_directory / name, [data_path, options.samples.path if options.samples else data_path])
    method_names = options.method.split(",") if isinstance(options.method, str) else options.method or []
    method_configs = Registry().configure_methods(
        [name.strip() for name in method_names], options.settings, options.aggregator
    )
    dataset = task.read_dataset(data_path, options)
    if not (model or dataset.grouping or options.is_ungrouped):
        raise HistozooError(MISSING_GROUPS_MESSAGE)
    method_configs = [] if model else resolve_method_configs(dataset, method_configs, options.settings)
    patches = task.extract_patches(dataset, options)
    if len(model.card.class_names if model else patches.class_names) == 1 and not patches.fully_annotated:
        raise HistozooError(
            "With one class, only the cell count can be scored. That requires images or regions in which every cell "
            "is annotated. If yours are fully annotated, pass --fully-marked."
        )
    class_names = model.card.class_names if model else patches.class_names
    class_indices = _map_classes_to_model(patches, model) if model else np.arange(len(class_names))
    labels = class_indices[patches.labels]
    protocol = build_model_protocol(model, patches) if model else build_protocol(patches, options)
    digest = compute_data_digest(patches, protocol) + (model.sha256 if model else "")
    outputs.prepare_output_directory(output_directory, digest, patches, protocol, options.overwrite)
    colours = model.card.colours if model else assign_class_colours(class_names, dataset.colours)
    if isinstance(patches, PixelPatches):
        indices_by_name = dict(zip(patches.class_names, class_indices.tolist(), strict=True))
        scorer = PixelScorer(patches, class_names, colours, indices_by_name)
        pixel_predictions = {model.path.name: scorer.score_model(model)} if model else {}
        for config in method_configs:
            pixel_trainer = PixelTrainer.from_config(config, patches, task, options)
            pixel_predictions[config.name] = scorer.cross_validate(
                pixel_trainer, protocol, config.name, config.settings
            )
        results = scorer.compare_methods(protocol, pixel_predictions, options.seed)
        return _write_pixel_evaluation(output_directory, data_path.resolve().name, scorer, results)
    predictions = {model.path.name: evaluate_model(model, patches, options.monitor)} if model else {}
    for method_config in method_configs:
        trainer = Trainer.from_config(method_config, patches, task, options)
        predictions[method_config.name] = cross_validate_method(
            trainer, method_config, protocol, output_directory / outputs.FOLD_CACHE_DIRECTORY
        )
    method_results = compare_methods(patches, class_names, labels, protocol, predictions, options.seed)
    metrics = Evaluation({result.name: result.metrics for result in method_results})
    with write_all_atomically():
        outputs.write_predictions(output_directory, patches, class_names, predictions)
        outputs.write_image_predictions(output_directory, patches, class_names, method_results)
        outputs.write_counts(output_directory, class_names, metrics)
        outputs.write_metrics(output_directory, metrics)
        write_report(
            output_directory / outputs.REPORT_FILE,
            data_path.resolve().name,
            patches,
            class_names,
            colours,
            method_results,
        )
    return metrics


def _write_pixel_evaluation(
    output_directory: Path, title: str, scorer: PixelScorer, results: list[PixelResult]
) -> Evaluation:
    metrics = Evaluation({result.name: result.metrics for result in results})
    report_path = output_directory / outputs.REPORT_FILE
    with write_all_atomically():
        outputs.write_image_areas(output_directory, scorer.patches, scorer.class_names, results)
        outputs.write_metrics(output_directory, metrics)
        write_pixel_report(report_path, title, scorer.patches, scorer.class_names, scorer.colours, results)
    return metrics


def _map_classes_to_model(patches: Patches, model: Model) -> np.ndarray:
    """Return the index of each class of `patches` in the class names of `model`."""
    class_indices = {get_name_key(name): index for index, name in enumerate(model.card.class_names)}
    if unknown_classes := [name for name in patches.class_names if get_name_key(name) not in class_indices]:
        raise HistozooError(
            f"The data has the classes {', '.join(unknown_classes)}, and {model.path} knows only "
            f"{', '.join(model.card.class_names)}. Rename or remove them. For masks, use --mask-classes."
        )
    return np.array([class_indices[get_name_key(name)] for name in patches.class_names])
