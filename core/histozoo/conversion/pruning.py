"""`optimize --prune`: fit a new classifier on the cheapest part of a network that is as accurate on held-out groups."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from histozoo.builtin.classifiers.discriminant import Discriminant, fit_discriminants
from histozoo.contract.fitting import FloatArray, Fold, IntArray, compute_sample_weights
from histozoo.conversion.truncation import Cut, list_cuts, truncate_network
from histozoo.datasets.duplicates import match_training_images
from histozoo.datasets.patches import Patches
from histozoo.extraction.features import Features
from histozoo.model.card import Card, ModelDescription
from histozoo.model.loading import Model
from histozoo.model.saving import copy_with_card
from histozoo.options.commands import TrainOptions
from histozoo.tasks.selection import choose_task
from histozoo.training.int8_trial import run_on_rows
from histozoo.training.train import build_scoring_folds, train_and_save
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.names import get_name_key
from histozoo.utils.parallel import single_threaded_maths
from histozoo.utils.progress import Monitor
from histozoo.zoo.pretrained import has_pretrained_backbone
from histozoo.zoo.registry import MethodConfig

SHRINKAGE = 0.3
NO_SCORE_REASON = "its pruning was selected by cross-validation on these groups; `evaluate --model` it on other ones"


def save_pruned_model(model: Model, patches: Patches, output_path: Path, monitor: Monitor) -> Card:
    card = model.card
    class_keys = list(map(get_name_key, patches.class_names))
    if patches.whole_slides or sorted(class_keys) != sorted(map(get_name_key, card.class_names)):
        raise UsageError(
            f"--prune fits a new classifier, so --data must have labelled tiles or annotated regions of exactly these "
            f"classes: {', '.join(card.class_names)}."
        )
    folds, no_score_reason = build_scoring_folds(patches, None, is_costly=False, seed=0)
    if not folds:
        raise UsageError(f"--prune tests on held-out patients, but {no_score_reason}.")
    content = model.path.read_bytes()
    cuts = list_cuts(content)
    if not cuts:
        raise HistozooError(f"{model.name} has no convolution stage or transformer block to remove. Omit --prune.")
    original_accuracy = _measure_original_accuracy(model, patches, monitor)
    features = _compute_features(content, cuts, patches, monitor)
    accuracies = {cut: cross_validate_features(features[cut], patches.labels, patches.group_ids, folds) for cut in cuts}
    cut = select_cut(accuracies, original_accuracy)
    if cut is None:
        raise HistozooError(
            f"No pruned network is as accurate as {model.name}: the best has {max(accuracies.values()):.1%} on "
            f"held-out groups, against {original_accuracy:.1%}. Nothing was saved. Give more data, or omit --prune."
        )

    config = MethodConfig(f"{card.method}, pruned", card.citation, truncate_network(content, [cut]), Discriminant())
    options = TrainOptions(method=config.name, folds=0, optimize=True, monitor=monitor)
    pruning = {
        "network": cut.description,
        "cost_fraction": round(cut.cost_fraction, 2),
        "selection_accuracy": round(accuracies[cut], 4),
        "original_accuracy": round(original_accuracy, 4),
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, output_path.name)
        new_card = train_and_save(patches, path, config, choose_task(), options)
        training = new_card.training | {"pruning": pruning, "no_score": NO_SCORE_REASON}
        update = _inherit_card_fields(card, new_card) | {"training": training}
        return copy_with_card(path, output_path, new_card.model_copy(update=update))


def select_cut[Key](accuracies: Mapping[Key, float], original_accuracy: float) -> Key | None:
    """Return the first key of `accuracies` that reaches `original_accuracy`, or None.

    No loss is tolerated, because the first of several noisy estimates to pass a threshold is optimistic.
    """
    return next((key for key, accuracy in accuracies.items() if accuracy >= original_accuracy), None)


def cross_validate_features(features: FloatArray, labels: IntArray, groups: IntArray, folds: Sequence[Fold]) -> float:
    """Return the accuracy of a linear discriminant on `features`, pooled over the validation rows of `folds`."""
    is_correct = []
    with single_threaded_maths():
        for training, validation in folds:
            sample_weights = compute_sample_weights(labels[training], groups[training])
            mean, ((weights, bias),) = fit_discriminants(
                features[training], labels[training], sample_weights, [SHRINKAGE]
            )
            scores = (features[validation] - mean) @ weights + bias
            is_correct.append(scores.argmax(axis=1) == labels[validation])
    return float(np.concatenate(is_correct).mean())


def _measure_original_accuracy(model: Model, patches: Patches, monitor: Monitor) -> float:
    """Return the accuracy of `model` on `patches` or, if these are its training data, its cross-validated score."""
    card = model.card
    is_training_image = match_training_images(card, patches.image_hashes, patches.list_fingerprints())
    if not is_training_image.any():
        probabilities = run_on_rows(model.runner, patches, np.arange(len(patches.labels)), monitor, "Testing")[0]
        predicted_keys = np.array(list(map(get_name_key, card.class_names)))[probabilities.argmax(axis=1)]
        return float(np.mean(predicted_keys == np.array(list(map(get_name_key, patches.class_names)))[patches.labels]))
    is_training_set = is_training_image.all() and len(is_training_image) == card.training.get("images")
    # Layers that were trained on these images would make every cross-validated score optimistic.
    if not (is_training_set and card.scores and has_pretrained_backbone(card)):
        raise HistozooError(
            f"{model.name} was trained on {is_training_image.sum():,} of these images, so they cannot test it. Give "
            "other patients' data or, for a pretrained backbone with a cross-validated score, all its training data."
        )
    return card.scores.accuracy


def _compute_features(content: bytes, cuts: Sequence[Cut], patches: Patches, monitor: Monitor) -> dict[Cut, FloatArray]:
    """Return the features of every cut, from one run of the network for each input size."""
    features: dict[Cut, FloatArray] = {}
    for is_downscaled in dict.fromkeys(cut.is_downscaled for cut in cuts):
        selected_cuts = [cut for cut in cuts if cut.is_downscaled == is_downscaled]
        try:
            table = Features(truncate_network(content, selected_cuts), patches, monitor)
        except HistozooError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise HistozooError(f"This network cannot be pruned ({error}). Omit --prune.") from None
        boundaries = np.cumsum([cut.channel_count for cut in selected_cuts])[:-1]
        columns = np.split(table.read(np.arange(len(patches.labels))), boundaries, axis=1)
        features.update(zip(selected_cuts, columns, strict=True))
    return features


def _inherit_card_fields(original: Card, pruned: Card) -> dict[str, object]:
    """Return the fields of the `original` card that still apply. Its layers may have been trained on its images."""
    fields = original.model_dump(include=set(ModelDescription.model_fields) - {"held_out_score"})
    for name in Card.HASH_FIELDS - {"annotated_boxes"}:
        fields[name] = sorted({*getattr(original, name), *getattr(pruned, name)})
    fields["annotated_boxes"] = original.annotated_boxes | {
        key: original.annotated_boxes.get(key, []) + boxes for key, boxes in pruned.annotated_boxes.items()
    }
    names = {get_name_key(name): name for name in pruned.class_names}
    colours = dict(zip(map(get_name_key, original.class_names), original.colours, strict=True))
    fields["class_colours"] = [colours[key] for key in names]
    fields["excluded_classes"] = [names[get_name_key(name)] for name in original.excluded_classes]
    return fields
