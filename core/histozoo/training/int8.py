"""The int8 form of a newly trained model, which it gets if that preserves its accuracy on held-out patches.

The decision involves no timing, and no label of a held-out patch, so it leaves the cross-validated score unbiased.
"""

import logging
from pathlib import Path

import numpy as np

from histozoo.model.card import Card
from histozoo.model.int8.quantisation import Quantiser
from histozoo.training import int8_trial
from histozoo.training.trained import TrainedModel
from histozoo.utils.progress import Monitor

CALIBRATION_PATCH_COUNT = 32
TEST_PATCH_COUNT_RANGE = 64, 512  # within it, a quarter of the patches, so that the test adds little to `train`
# The limits that apply unless `optimize` is True.
MIN_PATCH_COUNT = CALIBRATION_PATCH_COUNT + TEST_PATCH_COUNT_RANGE[0]
MIN_WEIGHT_COUNT = 1_000_000  # a smaller network gains little, and may be slower
MAX_ACCURACY_LOSS = 0.002

MIN_PROBABILITY = 1e-30
MIN_PAIR_COUNT = 20_000  # of a held-out prediction and an error

logger = logging.getLogger(__name__)


def add_int8_form(path: Path, card: Card, trained: TrainedModel, optimize: bool | None, monitor: Monitor) -> Card:
    """Add an int8 calibration to the model at `path`, or log why it stays in float32. Return the final card.

    `optimize` is the option of `train`. With None, only a network that is certain to run faster is tried.
    """
    patches = trained.features.patches
    if optimize is False or (optimize is None and not _is_worth_trying(path, len(patches.labels))):
        return card
    try:
        int8_trial.check_quantisable(card, path.name)
        if not patches.has_pixels:
            raise int8_trial.QuantisationError("Feature files contain no images on which to test an int8 copy.")
        test_count = int(np.clip(len(patches.labels) // 4, *TEST_PATCH_COUNT_RANGE))
        trial = int8_trial.Int8Trial(path, card, patches, monitor, CALIBRATION_PATCH_COUNT, test_count)
        float_outputs = trained.predict(trial.test_rows)
        int8_outputs = trial.compare_outputs(float_outputs)
        loss = estimate_held_out_loss(trained.held_out_probabilities, float_outputs[0], int8_outputs[0])
        max_loss = int8_trial.MAX_ACCURACY_LOSS if optimize else MAX_ACCURACY_LOSS
        trial.check_accuracy_loss(loss, "expected on held-out folds", max_loss)
        return trial.save_model(path)
    except int8_trial.QuantisationError as error:
        logger.log(logging.WARNING if optimize else logging.INFO, "The model is saved in float32. %s", error)
        return card


def _is_worth_trying(path: Path, patch_count: int) -> bool:
    if patch_count < MIN_PATCH_COUNT or path.stat().st_size < MIN_WEIGHT_COUNT:
        return False
    quantiser = Quantiser(path.read_bytes())
    # Depthwise convolutions do too little arithmetic to repay the conversions around them.
    return quantiser.weight_count >= MIN_WEIGHT_COUNT and not quantiser.has_grouped_convolutions


def estimate_held_out_loss(
    held_out_probabilities: np.ndarray, float_probabilities: np.ndarray, int8_probabilities: np.ndarray
) -> float:
    """Return the expected accuracy loss if int8's errors on the test patches also occur on held-out patches.

    Training patches lie far from the decision boundary, so comparing their classes would understate the loss. Their
    errors in log-probability are therefore added to the out-of-fold predictions, which needs no further fit.
    """
    held_out_logits, float_logits, int8_logits = (
        np.log(values.clip(MIN_PROBABILITY))
        for values in (held_out_probabilities, float_probabilities, int8_probabilities)
    )
    # A fold's classifier may be more regularised than the final one, which shrinks its logits and errors alike.
    held_out_spread, final_spread = (float(np.median(logits.std(axis=1))) for logits in (held_out_logits, float_logits))
    errors = (int8_logits - float_logits) * (held_out_spread / final_spread if held_out_spread < final_spread else 1)
    repeat_count = -(-MIN_PAIR_COUNT // len(held_out_probabilities))
    targets = np.tile(held_out_probabilities, (repeat_count, 1))
    sampled_errors = errors[np.random.default_rng(0).integers(len(errors), size=len(targets))]
    return int8_trial.compute_accuracy_loss(targets, np.log(targets.clip(MIN_PROBABILITY)) + sampled_errors, targets)
