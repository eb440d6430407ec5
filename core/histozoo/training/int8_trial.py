"""Calibrate and test the int8 form of a saved model. `optimize` and `train` share this."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import JsonValue

from histozoo.contract.fitting import IntArray
from histozoo.datasets.patches import Patches
from histozoo.model.card import Card, Int8Calibration
from histozoo.model.devices import CPU_INT8
from histozoo.model.int8.quantisation import Quantiser
from histozoo.model.loading import NO_PATCHES_REASON
from histozoo.model.pooling import TilePool
from histozoo.model.runner import Runner
from histozoo.model.saving import copy_with_card
from histozoo.model.selftest import INT8_TOLERANCE, run_self_test
from histozoo.utils.errors import HistozooError
from histozoo.utils.parallel import ordered_map
from histozoo.utils.progress import Monitor

MIN_TEST_PATCH_COUNT = 50
MAX_ACCURACY_LOSS = 0.005
MAX_PROBABILITY_SHIFT = 0.01  # the mean change in image-level probabilities
MAX_OOD_SCORE_SHIFT = 0.05  # the mean change in out-of-distribution scores, relative to their threshold


class QuantisationError(HistozooError):
    """The model does not get an int8 form, and is unchanged."""


def check_quantisable(card: Card, name: str) -> None:
    if card.sampling:
        raise QuantisationError(f"{name} {NO_PATCHES_REASON} It has no int8 form. Use it as it is.")
    if "int8" in card.training and not card.int8_calibration:  # an earlier version's copy, which has no float32 graph
        raise QuantisationError(f"{name} is an int8 copy already.")
    if card.evidence_size or card.aggregator_name not in (None, "mean"):
        raise QuantisationError(
            f"{name} predicts a slide's class from a few of its tiles, so a test on patches cannot show "
            "that an int8 copy gives the same result. Use it as it is."
        )


class Int8Trial:
    """The int8 form of the model at `path`, calibrated on some of `patches`. Its checks raise `QuantisationError`."""

    def __init__(
        self, path: Path, card: Card, patches: Patches, monitor: Monitor, calibration_count: int, test_count: int
    ) -> None:
        self._path = path
        self._card = card
        self._patches = patches
        self._monitor = monitor
        quantiser = Quantiser(path.read_bytes())
        if not quantiser.weight_count:
            raise QuantisationError(
                f"{path.name} has no convolution or transformer layer, so int8 would not be faster. Use it as it is."
            )
        calibration_rows, self.test_rows = split_calibration_and_test(patches, calibration_count, test_count)
        pixels = patches.pixels[calibration_rows]
        with monitor.stage("Calibrating int8", len(pixels), "patch") as advance:
            self._statistics = quantiser.calibrate(pixels, advance)
        try:
            self.runner = Runner(quantiser.build_graph(self._statistics), CPU_INT8)
            self._self_test_error = np.abs(run_self_test(self.runner, card, None) - card.self_test.probabilities).max()
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise QuantisationError(f"{path.name} does not run in int8 ({error}). Use it as it is.") from None
        self.record: dict[str, JsonValue] = {
            "calibration_patches": len(calibration_rows),
            "test_patches": len(self.test_rows),
        }
        """The results so far, for the card."""

    def compare_outputs(self, float_outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the int8 outputs of `test_rows`, after checking all but their accuracy against `float_outputs`."""
        card = self._card
        name = self._path.name
        int8_outputs = run_on_rows(self.runner, self._patches, self.test_rows, self._monitor, "Testing int8")
        if not all(np.isfinite(output).all() for output in int8_outputs):
            raise QuantisationError(f"In int8, {name} returns NaN for some patches. Use it as it is.")
        agreement = np.mean(float_outputs[0].argmax(1) == int8_outputs[0].argmax(1))
        self.record["agreement"] = round(float(agreement), 4)
        if card.aggregator_graph:
            image_indices = self._patches.images[self.test_rows]
            shift = _compute_image_shift(card.aggregator_graph, float_outputs[0], int8_outputs[0], image_indices)
            if shift > MAX_PROBABILITY_SHIFT:
                raise QuantisationError(
                    f"In int8, {name} changes the image-level probabilities by {100 * shift:.1f} points, over the "
                    f"limit of {100 * MAX_PROBABILITY_SHIFT:g}. Use it as it is."
                )
        if card.unfamiliarity_threshold:
            float_scores = float_outputs[1].ravel()
            changes = (int8_outputs[1].ravel() - float_scores) / float_scores.clip(card.unfamiliarity_threshold)
            if (shift := float(np.abs(changes).mean())) > MAX_OOD_SCORE_SHIFT:
                raise QuantisationError(
                    f"In int8, {name} changes the out-of-distribution scores by {shift:.1%}, over the limit of "
                    f"{MAX_OOD_SCORE_SHIFT:.0%}. Use it as it is."
                )
        return int8_outputs

    def check_accuracy_loss(self, loss: float, loss_source: str, max_loss: float) -> None:
        if loss > max_loss + 1e-9:
            raise QuantisationError(
                f"In int8, {self._path.name} loses {100 * loss:.2f} points of accuracy ({loss_source}), over the limit "
                f"of {100 * max_loss:g}. It gives the same class for {self.record['agreement']:.1%} of "
                f"{len(self.test_rows):,} patches. Use it as it is."
            )
        self.record |= {"accuracy_loss": round(loss, 4), "accuracy_loss_is": loss_source}

    def save_model(self, output_path: Path) -> Card:
        """Save the model with the calibration and `record` in its card. Its graph is unchanged."""
        card = self._card
        tolerance = INT8_TOLERANCE + 2 * float(self._self_test_error)
        calibration = Int8Calibration(statistics=self._statistics, self_test_tolerance=round(tolerance, 4))
        card = card.model_copy(
            update={"int8_calibration": calibration, "training": card.training | {"int8": self.record}}
        )
        return copy_with_card(self._path, output_path, card)


def run_on_rows(
    runner: Runner, patches: Patches, rows: IntArray, monitor: Monitor, stage_name: str
) -> list[np.ndarray]:
    batches = np.split(rows, range(runner.batch_size, len(rows), runner.batch_size))
    results = []
    with monitor.stage(stage_name, len(rows), "patch") as advance:
        for outputs in ordered_map(lambda batch: runner.run_patches(patches.pixels[batch]), batches):
            results.append(outputs)
            advance(len(outputs[0]))
    return list(map(np.concatenate, zip(*results, strict=True)))


def compute_accuracy_loss(float_scores: np.ndarray, int8_scores: np.ndarray, targets: np.ndarray) -> float:
    """Return the accuracy that int8 loses. `targets` has the probability of each class being the true one."""
    rows = np.arange(len(targets))
    return float(np.mean(targets[rows, float_scores.argmax(1)] - targets[rows, int8_scores.argmax(1)]))


def split_calibration_and_test(patches: Patches, calibration_count: int, test_count: int) -> tuple[IntArray, IntArray]:
    """Return disjoint rows of distinct patches, up to the given counts. Calibration takes the classes in turn."""
    _, rows = np.unique([digest.hex() for digest in patches.digests], return_index=True)
    rows = np.random.default_rng(0).permutation(rows)
    calibration_count = min(calibration_count, len(rows) // 4)
    if len(rows) - calibration_count < MIN_TEST_PATCH_COUNT:
        raise QuantisationError(
            f"The data has {len(rows)} distinct patches, too few to calibrate and test. Provide at least 70."
        )
    ranks_in_class = np.empty(len(rows), np.intp)
    for label in range(len(patches.class_names)):
        class_mask = patches.labels[rows] == label
        ranks_in_class[class_mask] = np.arange(class_mask.sum())
    calibration_rows = rows[np.argsort(ranks_in_class, kind="stable")[:calibration_count]]
    return calibration_rows, rows[~np.isin(rows, calibration_rows)][:test_count]


def _compute_image_shift(
    aggregator_graph: bytes, float_probabilities: np.ndarray, int8_probabilities: np.ndarray, image_indices: IntArray
) -> float:
    """Return the mean over images of the largest change in an aggregated class probability.

    An aggregator's calibration can amplify a bias that is too small to affect the tile accuracy.
    """
    aggregator = Runner(aggregator_graph)

    def pool_tiles(probabilities: np.ndarray) -> np.ndarray:
        pool = TilePool(aggregator, probabilities.shape[1])
        return pool.add_tiles(probabilities, np.ones(len(probabilities))).compute_probabilities()

    image_masks = (image_indices == image_index for image_index in np.unique(image_indices))
    shifts = [
        np.abs(pool_tiles(float_probabilities[mask]) - pool_tiles(int8_probabilities[mask])).max()
        for mask in image_masks
    ]
    return float(np.mean(shifts))
