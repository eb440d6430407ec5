"""A short last stage that teaches the exported network the sources with exact targets, and preserves the rest."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from histozoo.builtin.detectors.unet.fine_tuning.crops import Batch
from histozoo.builtin.detectors.unet.fine_tuning.network import Network, from_onnx, to_onnx
from histozoo.builtin.detectors.unet.fine_tuning.training import iter_training_steps, make_lr_schedule

from pretraining.crops import DISTILLED_SOURCES, CropStream, TrainingImage

STEP_COUNT = 300
LEARNING_RATE = 0.0006
EXACT_LOSS_WEIGHT = 0.3
# A repeated source is sampled more often. The blank crops contain red blood cells, which resemble smooth nuclei.
ADAPTATION_SOURCES = ("smooth",) * 4 + ("blank",)


def adapt_weights(weights: bytes, datasets: Mapping[str, Sequence[TrainingImage]]) -> bytes:
    """Return the ONNX model `weights` after `STEP_COUNT` steps on the CPU."""
    network = from_onnx(weights)
    batches = _iter_batches(from_onnx(weights), datasets)
    for _ in iter_training_steps(network, batches, make_lr_schedule(LEARNING_RATE, STEP_COUNT)):
        pass
    return to_onnx(network)


def _iter_batches(reference: Network, datasets: Mapping[str, Sequence[TrainingImage]]) -> Iterator[Batch]:
    """Yield batches in which the maps of `reference` are the targets of all crops without exact targets."""
    distilled_stream = CropStream(datasets, DISTILLED_SOURCES, batch_size=5, seed=2)
    adaptation_stream = CropStream({}, ADAPTATION_SOURCES, batch_size=2, seed=3)
    for batches in zip(distilled_stream, adaptation_stream, strict=True):
        planes = np.concatenate(batches).astype(np.float32)
        pixels, maps, weights = planes[:, :3], planes[:, 3:5] / 255, planes[:, 5:7] / 255
        is_exact = planes[:, 8, 0, 0] > 0
        with torch.no_grad():
            maps[~is_exact] = reference(torch.tensor(pixels[~is_exact])).sigmoid().numpy()
        weights[is_exact] *= EXACT_LOSS_WEIGHT
        yield pixels, maps, weights
