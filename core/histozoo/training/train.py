"""The `train` command: train on labelled images and save one ONNX file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from histozoo import graph
from histozoo.contract.fitting import FitContext, Fold, HeldOut, compute_balanced_accuracy
from histozoo.datasets.duplicates import encode_perceptual_hashes, merge_training_boxes
from histozoo.datasets.folds import make_folds
from histozoo.datasets.loaders.annotated_regions import AnnotationSet
from histozoo.datasets.patches import Patches
from histozoo.datasets.planning import MIN_PATCHES_PER_CLASS
from histozoo.extraction.stored_features import check_extractor_matches_files
from histozoo.model.card import Card, Scores, format_licence, select_excluded_classes
from histozoo.model.saving import save_model
from histozoo.options.commands import TrainOptions
from histozoo.options.declaration import with_options
from histozoo.tables.in_memory import DataInput, to_data_path
from histozoo.tasks.base import Task
from histozoo.tasks.pixel.positions import PixelPatches
from histozoo.tasks.selection import choose_task
from histozoo.training.counting import resolve_method_configs
from histozoo.training.int8 import add_int8_form
from histozoo.training.ood import OOD_THRESHOLD
from histozoo.training.pixels import PixelTrainer, TrainedPixelModel
from histozoo.training.slide_scores import score_slides
from histozoo.training.trained import TrainedModel
from histozoo.training.trainer import Trainer
from histozoo.utils.colours import assign_class_colours
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import StrPath, check_extension, check_output_file
from histozoo.zoo.registry import MethodConfig, Registry

DEFAULT_FOLD_COUNT = 5


@with_options(TrainOptions)
def train(data: DataInput, output: StrPath, options: TrainOptions) -> Card:
    """Train a method on labelled images, and save it as one model file.

    If the patients are known, the model card includes a cross-validation score on held-out patients.

    Parameters
    ----------
    data : path, DataFrame or dict
        A directory of class directories, a directory of annotated slides, a table of images and labels, or a dict from
        each slide's path to its list of `Drawn` objects. A DataFrame's images may be arrays.
    output : path
        The .onnx file to write.

    Returns
    -------
    Card
        The model card: the model's classes, settings and scores.

    Examples
    --------
    >>> card = histozoo.train("tiles", "mine.onnx", method="haralick+lda", mpp=0.5)
    >>> card.class_names
    ['epithelium', 'stroma and lumen']
    """
    check_extension(Path(output), ".onnx")
    task = choose_task(cells=options.cells, pixels=options.pixels)
    requested_configs = (
        [Registry().configure_method(options.method, options.settings, options.aggregator)] if options.method else []
    )
    source = (
        AnnotationSet.from_mapping({Path(key): annotations for key, annotations in data.items()})
        if isinstance(data, Mapping)
        else to_data_path(data)
    )
    dataset = task.read_dataset(source, options)
    (method_config,) = resolve_method_configs(dataset, requested_configs, options.settings)
    inputs = [source, options.samples and options.samples.path, *(sample.path for sample in dataset.samples)]
    check_output_file(Path(output), [path for path in inputs if isinstance(path, Path)])
    return train_and_save(task.extract_patches(dataset, options), Path(output), method_config, task, options)


def train_and_save(
    patches: Patches, output: Path, method_config: MethodConfig, task: Task, options: TrainOptions
) -> Card:
    fold_count = options.folds
    seed = options.seed
    check_extractor_matches_files(method_config.extractor, patches)
    select_excluded_classes(patches.class_names, options.exclude_classes)  # raises before the time is spent
    patch_counts = _count_patches(patches)
    rarest_class = min(patch_counts, key=patch_counts.__getitem__)
    if patch_counts[rarest_class] < MIN_PATCHES_PER_CLASS:
        raise HistozooError(
            f"Each class needs at least {MIN_PATCHES_PER_CLASS} patches, and '{rarest_class}' has "
            f"{patch_counts[rarest_class]}. Add images."
        )

    if isinstance(patches, PixelPatches):
        return _train_pixel_model(
            PixelTrainer.from_config(method_config, patches, task, options), output, method_config, options
        )
    rows = np.arange(len(patches.labels))
    patches = patches.apply_fine_tuning(rows, FitContext(seed, options.monitor))
    trainer = Trainer.from_config(method_config, patches, task, options)
    outer_folds, no_score_reason = build_scoring_folds(patches, fold_count, method_config.classifier.costly, seed)
    single_slide_folds = (
        [] if outer_folds else _build_single_slide_folds(patches, fold_count, method_config.classifier.costly, seed)
    )
    slide_scores = score_slides(trainer, outer_folds) if outer_folds and patches.whole_slides else None
    scoring_folds = outer_folds or single_slide_folds
    held_out = trainer.cross_validate(rows, scoring_folds) if scoring_folds and not slide_scores else None
    scores = slide_scores or (held_out and _compute_scores(patches, held_out, len(outer_folds)))
    trained = trainer.train_model(rows, held_out)
    aggregation = trained.aggregation

    card_fields = _describe_training(patches, trained, method_config, options, no_score_reason)
    training = card_fields["training"]
    if scores and single_slide_folds:
        training["balanced_accuracy_within_its_one_slide"] = scores.balanced_accuracy
    if aggregation:
        training["log_loss_of_aggregators"] = aggregation.losses

    evidence_graph = aggregation.evidence_graph if aggregation else None
    card = save_model(
        output,
        [trained.build_graph()],
        patches.spec,
        patches.class_names,
        **card_fields,
        aggregator_graph=aggregation and aggregation.pooling_graph,
        evidence_size=graph.feature_shape(evidence_graph)[0] if evidence_graph else 0,
        settings=method_config.settings | ({"aggregator": aggregation.settings} if aggregation else {}),
        scores=scores if outer_folds else None,
        unfamiliarity_threshold=OOD_THRESHOLD,
    )
    card = add_int8_form(output, card, trained, options.optimize, options.monitor)
    trainer.remove_checkpoints()
    return card


def _train_pixel_model(trainer: PixelTrainer, output: Path, method_config: MethodConfig, options: TrainOptions) -> Card:
    features = trainer.features
    patches = features.patches
    folds, no_score_reason = build_scoring_folds(patches, options.folds, method_config.classifier.costly, options.seed)
    scores = trainer.score_folds(folds) if folds else None
    trained = trainer.train_pixel_model(np.arange(len(patches.labels)))
    card_fields = _describe_training(patches, trained, method_config, options, no_score_reason)
    card_fields["training"]["class_priors"] = "labelled areas" if patches.is_fully_labelled else "equal"
    card = save_model(
        output,
        [trained.build_graph()],
        features.spec,
        patches.class_names,
        **card_fields,
        unit="pixel",
        pixel_layout=features.layout,
        settings=method_config.settings,
        scores=scores,
    )
    trainer.remove_checkpoints()
    return card


def _count_patches(patches: Patches) -> dict[str, int]:
    return dict(zip(patches.class_names, np.bincount(patches.labels).tolist(), strict=True))


def _describe_training(
    patches: Patches,
    trained: TrainedModel | TrainedPixelModel,
    method_config: MethodConfig,
    options: TrainOptions,
    no_score_reason: str,
) -> dict[str, Any]:
    """Return the card fields that record the data, the fit, the citation and the description."""
    dataset = patches.dataset
    weights = method_config.extractor.pretrained_weights()
    used_features = trained.fitted.used_features
    training: dict[str, Any] = {
        "images": len(dataset.samples),
        "patches": _count_patches(patches),
        "groups": None if patches.groups is None else int(patches.groups.max()) + 1,
        "grouped_by": dataset.grouping,
        "inner_folds": len(trained.inner_split.folds),
        "inner_folds_split_by": dict(trained.inner_split.grouping_levels),
        "seed": options.seed,
        "temperature": round(trained.temperature, 6),
    }
    if "source" in weights:
        training["pretrained_weights"] = weights["source"]
    if used_features is not None:
        training["features"] = [trained.features.names[column] for column in used_features]
    if no_score_reason:
        training["no_score"] = no_score_reason
    citations = dict.fromkeys([method_config.citation, patches.card_fields.get("citation", "")])
    sampler = trained.features.sampler
    return patches.card_fields | {
        "sampling": sampler and sampler.settings,
        "feature_graph": sampler.graph if sampler and not sampler.settings.uses_detector else None,
        "method": method_config.name,
        "citation": " ".join(citations).strip(),
        "training": training | dict(trained.fitted.notes),
        "image_hashes": sorted({image_hash.digest for image_hash in patches.image_hashes if image_hash.digest}),
        "image_sketches": encode_perceptual_hashes(patches.image_hashes),
        "slide_fingerprints": sorted(set(filter(None, patches.list_fingerprints()))),
        "annotated_boxes": merge_training_boxes(patches.image_hashes, patches.images, patches.boxes)
        if dataset.is_annotated
        else {},
        "class_colours": assign_class_colours(patches.class_names, dataset.colours),
        "excluded_classes": select_excluded_classes(patches.class_names, options.exclude_classes),
        **options.card_fields,
        "licence": format_licence(options.licence or "", weights.get("licence")),
    }


def build_scoring_folds(patches: Patches, fold_count: int | None, is_costly: bool, seed: int) -> tuple[list[Fold], str]:
    """Return grouped cross-validation folds and an empty string, or no folds and the reason why there is no score."""
    if len(patches.class_names) == 1:
        return [], "it only counts cells; score it with `evaluate --fully-marked`"
    if patches.groups is None:
        return [], "no patient or slide groups are known (see --group)"
    if fold_count == 0 or (fold_count is None and is_costly):
        return [], "cross-validation was not requested (see --folds)"
    outer_split = make_folds(patches, np.arange(len(patches.labels)), fold_count or DEFAULT_FOLD_COUNT, seed)
    if rare_classes := [name for name, level in outer_split.grouping_levels.items() if level != "group"]:
        return [], f"too few groups contain {', '.join(rare_classes)} to test on held-out groups"
    if any(np.bincount(patches.labels[fold.training]).min() < 2 for fold in outer_split.folds):
        return [], "a class has too few patches outside its largest group"
    return outer_split.folds, ""


def _build_single_slide_folds(patches: Patches, fold_count: int | None, is_costly: bool, seed: int) -> list[Fold]:
    """Split a single slide by cell or by annotated region. Tiles of one region are too correlated to be split."""
    if (
        len(patches.dataset.samples) > 1
        or len(patches.class_names) == 1
        or fold_count == 0
        or (fold_count is None and is_costly)
    ):
        return []
    slide_split = make_folds(patches, np.arange(len(patches.labels)), fold_count or DEFAULT_FOLD_COUNT, seed)
    has_separate_regions = patches.region_group_ids is None or set(slide_split.grouping_levels.values()) == {"region"}
    can_fit = all(np.bincount(patches.labels[fold.training]).min() >= 2 for fold in slide_split.folds)
    return slide_split.folds if has_separate_regions and can_fit else []


def _compute_scores(patches: Patches, held_out: HeldOut, fold_count: int) -> Scores:
    labels = patches.labels[held_out.rows]
    predicted = held_out.scores.argmax(axis=1)
    return Scores(
        protocol=f"{fold_count}-fold cross-validation on unseen groups, pooled over patches",
        accuracy=round(float((predicted == labels).mean()), 4),
        balanced_accuracy=round(compute_balanced_accuracy(labels, predicted), 4),
    )
