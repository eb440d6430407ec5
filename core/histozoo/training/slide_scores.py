"""Cross-validation of a model that is trained on slide-level labels."""

from collections.abc import Sequence

import numpy as np

from histozoo.contract.fitting import Fold, compute_balanced_accuracy
from histozoo.model.card import Scores
from histozoo.training.trainer import Trainer


def score_slides(trainer: Trainer, folds: Sequence[Fold]) -> Scores:
    """Return the slide-level scores over `folds`. Each fold selects, fits and calibrates a separate aggregator."""
    patches = trainer.features.patches
    fold_labels = []
    fold_predictions = []
    with trainer.monitor.stage("Cross-validating", len(folds), "fold") as advance:
        for fold in folds:
            images, first_indices = np.unique(patches.images[fold.validation], return_index=True)
            fold_predictions.append(trainer.train_model(fold.training).predict_slides(images.tolist()).argmax(axis=1))
            fold_labels.append(patches.labels[fold.validation[first_indices]])
            advance(1)
    labels = np.concatenate(fold_labels)
    predicted_labels = np.concatenate(fold_predictions)
    return Scores(
        protocol=f"{len(folds)}-fold cross-validation on unseen groups, pooled over images",
        accuracy=round(float((predicted_labels == labels).mean()), 4),
        balanced_accuracy=round(compute_balanced_accuracy(labels, predicted_labels), 4),
    )
