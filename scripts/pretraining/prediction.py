"""Use a trained network: predict maps, calibrate its thresholds, and generate pseudo-labels."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from histozoo.builtin.detectors.unet.labels import Maps, downsample_pixels, get_values_at, measure_labels
from histozoo.builtin.detectors.unet.thresholds import MIN_RELIABLE_COUNT, fit_inside_shift, shift_logits
from histozoo.cells.decoding import decode_maps, find_peaks
from histozoo.contract.fitting import MarkedImage
from histozoo.slides.slide import Pixels
from numpy.typing import NDArray
from scipy.special import logit
from torch import Tensor, nn

from pretraining.crops import TrainingImage

ALL_ORIENTATIONS = range(8)
CENTRE_SHIFTS = np.linspace(-1, 2, 31)


@torch.no_grad()
def predict_batch(network: nn.Module, pixels: Tensor, orientations: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the maps and the cell type probabilities, averaged over `orientations`, each from 0 to 7."""
    maps = []
    type_probabilities = []
    for orientation in orientations:
        flip_axes = [3] if orientation >= 4 else []
        logits, type_logits = network(pixels.flip(flip_axes).rot90(orientation, (2, 3)))
        maps.append(logits.sigmoid().rot90(-orientation, (2, 3)).flip(flip_axes))
        type_probabilities.append(type_logits.softmax(1).rot90(-orientation, (2, 3)).flip(flip_axes))
    return torch.stack(maps).mean(0), torch.stack(type_probabilities).mean(0)


def predict_maps(network: nn.Module, pixels: Pixels, orientations: Sequence[int] = (0,)) -> Maps:
    """Return the `[2, H, W]` maps of one image, padded as in `MapDetector.maps`."""
    height, width = pixels.shape[:2]
    padded_pixels = np.pad(pixels, [(0, -height % 16), (0, -width % 16), (0, 0)], "edge")
    batch = torch.tensor(padded_pixels, device=next(network.parameters()).device).permute(2, 0, 1)[None].float()
    return predict_batch(network.eval(), batch, orientations)[0][0, :, :height, :width].cpu().numpy()


def fit_shifts(network: nn.Module, datasets: Iterable[Sequence[TrainingImage]]) -> tuple[float, float]:
    """Return the shifts of the two logits. `datasets` are weighted equally, since each lab annotates differently."""
    centre_shifts = []
    inside_shifts = []
    for dataset in datasets:
        images = [downsample_image(image, downsample) for image, downsample, _ in dataset]
        centre_shift, inside_shift = fit_logit_shifts(images, [predict_maps(network, image.pixels) for image in images])
        centre_shifts.append(centre_shift)
        if images[0].outlines.any():
            inside_shifts.append(inside_shift)
    return float(np.mean(centre_shifts)), float(np.mean(inside_shifts))


def fit_logit_shifts(images: Sequence[MarkedImage], maps: Sequence[Maps]) -> tuple[float, float]:
    """Return the centre and inside shifts that reproduce the annotated cell count and cell areas.

    Cells are counted only in fully annotated areas.
    """
    pairs = list(zip(images, maps, strict=True))
    annotation_count = sum(get_values_at(image.complete, image.centres).sum() for image in images)
    peak_logits = np.concatenate([_compute_peak_logits(image_maps, image.complete) for image, image_maps in pairs])
    count_errors = abs((peak_logits + CENTRE_SHIFTS[:, None] > 0).sum(axis=1) - annotation_count)
    # Of equally good shifts, the median is the most robust.
    best_shift = np.median(CENTRE_SHIFTS[count_errors == count_errors.min()])
    centre_shift = float(best_shift * annotation_count / (annotation_count + MIN_RELIABLE_COUNT))
    return centre_shift, fit_inside_shift(images, maps, centre_shift)


def _compute_peak_logits(maps: Maps, mask: NDArray[np.bool_]) -> Maps:
    peaks = find_peaks(shift_logits(maps, CENTRE_SHIFTS[-1])[0])
    return logit(maps[0][peaks][mask[peaks]])


def add_pseudo_labels(teacher: nn.Module, training_image: TrainingImage, shifts: tuple[float, float]) -> TrainingImage:
    """Add model-labelled contours: around the annotated points, or of all detected cells in an unlabelled image."""
    image, downsample, _ = training_image
    if image.outlines.any():
        return training_image
    maps = shift_logits(predict_maps(teacher, downsample_pixels(image.pixels, downsample), ALL_ORIENTATIONS), *shifts)
    if len(image.centres):
        columns, rows = (image.centres / downsample).astype(int).clip(0, np.subtract(maps.shape[:0:-1], 1)).T
        maps[0] = 0
        maps[0, rows, columns] = 1
    labels = decode_maps(maps)
    rows, columns = (
        ((np.arange(size) + 0.5) / downsample).astype(int).clip(max=label_size - 1)
        for size, label_size in zip(image.outlines.shape, labels.shape, strict=True)
    )
    labels = labels[np.ix_(rows, columns)]
    return training_image._replace(image=MarkedImage(image.pixels, measure_labels(labels)[0], labels, image.complete))


def downsample_image(image: MarkedImage, downsample: float) -> MarkedImage:
    pixels = downsample_pixels(image.pixels, downsample)
    nearest_indices = np.ix_(*(((np.arange(size) + 0.5) * downsample).astype(int) for size in pixels.shape[:2]))
    return MarkedImage(
        pixels, image.centres / downsample, image.outlines[nearest_indices], image.complete[nearest_indices]
    )
