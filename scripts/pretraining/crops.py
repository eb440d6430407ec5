"""Sample augmented training crops on the CPU."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from histozoo.builtin.detectors.unet.fine_tuning.augmentation import augment_pixels, sample_zoom
from histozoo.builtin.detectors.unet.fine_tuning.targets import POINT_OUTER_RADIUS_PX, compute_targets
from histozoo.builtin.detectors.unet.labels import Labels, Points
from histozoo.contract.fitting import MarkedImage
from histozoo.slides.slide import Pixels
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import IterableDataset, get_worker_info

from pretraining import artefacts, stains
from pretraining.neurons import simulate_neurons
from pretraining.smooth_nuclei import simulate_smooth_nuclei
from pretraining.strong_augmentation import augment_strongly

CROP_SIZE_PX = 128
# The relative frequency of each source of crops.
SOURCE_WEIGHTS = {
    "puma": 30,
    "brca-m2c": 20,
    "nuinsseg": 22,
    "tnbc": 6,
    "dsb2018": 8,
    "bitdepth": 5,
    "endonuke": 3,
    "kather2016": 10,
    "dab-unlabelled": 5,
    "neurons": 6,
    "blank": 1,
    "smooth": 3,
}
SYNTHETIC_SOURCES = ("neurons", "blank", "smooth")
EXACT_SOURCES = ("smooth",)  # their targets are unambiguous, so they need no teacher
DISTILLED_SOURCES = [name for name in SOURCE_WEIGHTS if name not in EXACT_SOURCES]
# The probability of each colour augmentation, by source. All other sources are H&E.
HE_AUGMENTATIONS = {"mild": 0.45, "strong": 0.3, "pale_counterstain": 0.17, "special_stain": 0.08}
AUGMENTATIONS = {
    "dsb2018": {"mild": 0.7, "strong": 0.2, "pale_counterstain": 0.1},
    "bitdepth": {"mild": 0.9, "strong": 0.1},
    "endonuke": {"mild": 0.5, "rebalance_dab": 0.5},
    "dab-unlabelled": {"mild": 0.4, "rebalance_dab": 0.6},
    "neurons": {"none": 1},
    "blank": {"mild": 1},
    "smooth": {"none": 0.8, "mild": 0.2},
}
TYPE_RADIUS_PX = 4
MAX_TYPE_LOG_ZOOM = 0.4  # size is a cue to the cell type, so strongly zoomed crops have no type labels


class TrainingImage(NamedTuple):
    image: MarkedImage
    downsample: float
    cell_types: Sequence[tuple[int, int, int]]
    """The x, y and type index of the cells that have a class."""


class Crop(NamedTuple):
    pixels: Pixels
    labels: Labels
    points: Points
    """The cells without a contour."""
    valid_mask: NDArray[np.bool_]
    type_labels: NDArray[np.uint8]
    """The type index plus 1 around the centre of each cell that has a class, and otherwise 0."""


class CropStream(IterableDataset):
    """Yields uint8 batches of crops from `sources`, which are keys of `datasets` or in `SYNTHETIC_SOURCES`.

    The 9 planes are RGB, two targets and their two weights from 0 to 255, the type labels, and 1 for an exact source.
    """

    def __init__(
        self, datasets: Mapping[str, Sequence[TrainingImage]], sources: Sequence[str], batch_size: int, seed: int
    ) -> None:
        self._samplers = {name: list(map(_ImageSampler, images)) for name, images in datasets.items()}
        self._image_probabilities = {
            name: _normalise([sampler.weight for sampler in samplers]) for name, samplers in self._samplers.items()
        }
        self._sources = sources
        self._batch_size = batch_size
        self._seed = seed

    def __iter__(self) -> Iterator[NDArray[np.uint8]]:
        worker = get_worker_info()
        rng = np.random.default_rng([self._seed, worker.id if worker else 0])
        probabilities = _normalise([SOURCE_WEIGHTS[source] for source in self._sources])
        while True:
            sources = rng.choice(self._sources, self._batch_size, p=probabilities)
            yield np.stack([_encode_crop(self._sample_crop(source, rng), source, rng) for source in sources])

    def _sample_crop(self, source: str, rng: Generator) -> Crop:
        if source in SYNTHETIC_SOURCES:
            crop = _synthesise_crop(source, rng)
        else:
            samplers = self._samplers[source]
            crop = samplers[rng.choice(len(samplers), p=self._image_probabilities[source])].sample_crop(rng)
        return _augment_crop(crop, source, rng)


class _ImageSampler:
    """Samples crops of one image with a random zoom and rotation."""

    def __init__(self, training_image: TrainingImage) -> None:
        image, self._downsample, cell_types = training_image
        self._full_image = Image.fromarray(image.pixels)
        self._half_image = self._full_image.reduce(2)
        self._mean_colour = tuple(image.pixels[::4, ::4].mean(axis=(0, 1)).astype(int).tolist())
        self._labels = image.outlines.astype(np.uint16)
        self._points = np.empty((0, 2)) if image.outlines.any() else image.centres
        self._type_labels = np.zeros(image.outlines.shape, np.uint8)
        for x, y, type_index in cell_types:
            window = tuple(slice(max(c - TYPE_RADIUS_PX, 0), c + TYPE_RADIUS_PX + 1) for c in (y, x))
            self._type_labels[window] = type_index + 1
        self.weight = len(image.centres) + image.outlines.size / (40 * self._downsample) ** 2

    def sample_crop(self, rng: Generator) -> Crop:
        zoom = sample_zoom(rng) ** (1 if rng.random() < 0.55 else 0.3)
        angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.6 else 0
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        matrix = rotation * self._downsample / zoom  # from crop to image coordinates
        size = np.array(self._full_image.size)
        margin = np.minimum(0.45 * CROP_SIZE_PX * abs(matrix).sum(axis=1), size / 2)
        # Clipping a wider range samples the image's border about as often as its interior.
        centre = rng.uniform(margin / 2, size - margin / 2).clip(margin, size - margin)
        offset = centre - matrix.sum(axis=1) * CROP_SIZE_PX / 2
        is_reduced = self._downsample / zoom.mean() > 1.6  # an affine transform has no antialiasing
        coefficients = np.c_[matrix, offset].ravel() / (2 if is_reduced else 1)
        pixels = (self._half_image if is_reduced else self._full_image).transform(
            (CROP_SIZE_PX, CROP_SIZE_PX),
            Image.Transform.AFFINE,
            coefficients.tolist(),
            Image.Resampling.BICUBIC if rng.random() < 0.7 else Image.Resampling.BILINEAR,
            fillcolor=self._mean_colour,
        )
        grid = np.arange(CROP_SIZE_PX) + 0.5
        x, y = (matrix[axis, 0] * grid + (matrix[axis, 1] * grid + offset[axis])[:, None] for axis in (0, 1))
        valid_mask = (x >= 0) & (x < size[0]) & (y >= 0) & (y < size[1])
        indices = (y.astype(int) * size[0] + x.astype(int)) * valid_mask
        points = (self._points - offset) @ np.linalg.inv(matrix).T
        points = points[
            ((points > -POINT_OUTER_RADIUS_PX) & (points < CROP_SIZE_PX + POINT_OUTER_RADIUS_PX)).all(axis=1)
        ]
        has_types = abs(np.log(zoom.mean())) < MAX_TYPE_LOG_ZOOM
        type_labels = self._type_labels.take(indices) * (valid_mask & has_types)
        return Crop(np.asarray(pixels), self._labels.take(indices) * valid_mask, points, valid_mask, type_labels)


def _synthesise_crop(source: str, rng: Generator) -> Crop:
    shape = CROP_SIZE_PX, CROP_SIZE_PX
    if source == "neurons":
        pixels, labels = simulate_neurons(CROP_SIZE_PX, rng)
    elif source == "smooth":
        pixels, labels = simulate_smooth_nuclei(CROP_SIZE_PX, rng)
    else:
        pixels = stains.render_density(rng.uniform(0, 0.1, 3) + rng.normal(0, 0.01, (*shape, 1)), rng)
        labels = np.zeros(shape, np.uint16)
    return Crop(pixels, labels, np.empty((0, 2)), np.ones(shape, bool), np.zeros(shape, np.uint8))


def _augment_crop(crop: Crop, source: str, rng: Generator) -> Crop:
    pixels, labels = crop.pixels, crop.labels
    has_contours = not len(crop.points)  # which most simulations need
    options = AUGMENTATIONS.get(source, HE_AUGMENTATIONS)
    augmentation = rng.choice(list(options), p=list(options.values()))
    if not has_contours and augmentation in ("pale_counterstain", "special_stain"):
        augmentation = "mild"
    is_he = source not in AUGMENTATIONS and augmentation == "mild"
    if has_contours and ((is_he and rng.random() < 0.05) or (source == "blank" and rng.random() < 0.6)):
        pixels, labels = artefacts.draw_erythrocytes(pixels, labels, rng)
    has_vacuoles = has_contours and rng.random() < (0.5 if augmentation == "special_stain" else 0.08)
    draws_vacuoles_first = rng.random() < 0.5
    if has_vacuoles and draws_vacuoles_first:
        pixels, labels = artefacts.draw_vacuoles(pixels, labels, rng)
    match augmentation:
        case "mild" | "strong":
            pixels = augment_strongly(pixels, labels, rng) if augmentation == "strong" else augment_pixels(pixels, rng)
        case "pale_counterstain":
            pixels = stains.simulate_pale_counterstain(pixels, labels, rng)
        case "special_stain":
            pixels = stains.simulate_special_stain(pixels, labels, rng)
        case "rebalance_dab":
            pixels = stains.rebalance_dab(pixels, rng)
    if has_vacuoles and not draws_vacuoles_first:
        pixels, labels = artefacts.draw_vacuoles(pixels, labels, rng)
    if rng.random() < 0.015:
        pixels, labels = artefacts.draw_ink(pixels, labels, rng)
    if has_contours and rng.random() < 0.035:
        pixels, labels = artefacts.draw_scale_bar(pixels, labels, rng)
    return crop._replace(pixels=pixels, labels=labels, type_labels=crop.type_labels * (labels == crop.labels))


def _encode_crop(crop: Crop, source: str, rng: Generator) -> NDArray[np.uint8]:
    # `MapDetector.maps` pads images by repeating their last row and column.
    padding = rng.integers(0, 16, 2) * (rng.random() < 0.25)
    height, width = CROP_SIZE_PX - padding
    window = np.s_[:height, :width]
    prior_inside_map = np.zeros((height, width), np.float32)
    maps, weights = compute_targets(crop.labels[window], crop.points, crop.valid_mask[window], prior_inside_map)
    if len(crop.points):
        weights[1] = 0  # the shapes of these cells are unknown
    planes = np.zeros((9, CROP_SIZE_PX, CROP_SIZE_PX), np.uint8)
    planes[:3] = np.pad(crop.pixels[window], [(0, padding[0]), (0, padding[1]), (0, 0)], "edge").transpose(2, 0, 1)
    planes[3:7, :height, :width] = np.concatenate([maps, weights]) * 255 + 0.5
    planes[7, :height, :width] = crop.type_labels[window]
    planes[8] = source in EXACT_SOURCES
    return planes


def _normalise(weights: Sequence[float]) -> NDArray[np.float64]:
    return np.divide(weights, sum(weights))
