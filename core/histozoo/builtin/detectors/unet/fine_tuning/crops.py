"""Random crops of annotated images, batched for training."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.random import Generator
from PIL import Image

from histozoo.builtin.detectors.unet.fine_tuning.augmentation import augment_pixels, sample_zoom
from histozoo.builtin.detectors.unet.fine_tuning.targets import POINT_OUTER_RADIUS_PX, compute_targets
from histozoo.builtin.detectors.unet.labels import Maps, find_points_without_contour
from histozoo.contract.fitting import MarkedImage
from histozoo.slides.slide import Pixels

CROP_SIZE_PX = 128
BATCH_SIZE = 10
ANCHOR_SPACING_PX = 24  # in fully annotated areas; about the spacing of crowded cells

type Batch = tuple[Maps, Maps, Maps]
"""Pixels, targets and weights, each as batch x channel x height x width."""


class CropSampler:
    """Samples crops of `image`. `predict_maps` runs the pretrained network, for the shapes of cells with no contour."""

    def __init__(self, image: MarkedImage, predict_maps: Callable[[Pixels], Maps]) -> None:
        self._image = image
        self._predict_maps = predict_maps
        self._pixels = Image.fromarray(image.pixels)
        self._points = find_points_without_contour(image)
        step = ANCHOR_SPACING_PX
        grid = np.argwhere(image.complete[step // 2 :: step, step // 2 :: step])[:, ::-1] * step + step // 2
        self.anchors = np.concatenate([image.centres, grid])
        """The (x, y) points around which crops are sampled, so that few crops cover unannotated areas."""

    @cached_property
    def _prior_inside_map(self) -> Maps:
        return self._predict_maps(self._image.pixels)[1].copy()

    def sample_crop(self, rng: Generator) -> Batch:
        scale = 1 / sample_zoom(rng)
        # An image smaller than the crop fills only a corner, and the remainder has zero weight.
        size = np.clip(self._pixels.size / scale, 1, CROP_SIZE_PX).astype(int)
        extent = np.minimum(size * scale, self._pixels.size)
        start = (rng.choice(self.anchors) - rng.random(2) * extent).clip(0, self._pixels.size - extent)
        end = np.minimum(start + extent, self._pixels.size)
        resampling = Image.Resampling.BILINEAR if rng.random() < 0.5 else Image.Resampling.BICUBIC
        pixels = np.asarray(self._pixels.resize(size.tolist(), resampling, (*start.tolist(), *end.tolist())))
        scale = extent / size
        columns, rows = ((start[axis] + (np.arange(size[axis]) + 0.5) * scale[axis]).astype(int) for axis in (0, 1))
        nearest_indices = np.ix_(rows, columns)
        labels = self._image.outlines[nearest_indices]
        points = (self._points - start) / scale
        points = points[((points > -POINT_OUTER_RADIUS_PX) & (points < size + POINT_OUTER_RADIUS_PX)).all(axis=1)]
        prior_inside_map = self._prior_inside_map[nearest_indices] if len(points) else None
        maps, weights = compute_targets(labels, points, self._image.complete[nearest_indices], prior_inside_map)
        planes = np.zeros((7, CROP_SIZE_PX, CROP_SIZE_PX), np.float32)
        augmented_pixels = augment_pixels(pixels, rng)
        planes[:, : size[1], : size[0]] = [*augmented_pixels.transpose(2, 0, 1), *maps, *weights]
        if min(size) < CROP_SIZE_PX:
            planes[:3, size[1] :] = planes[:3, :, size[0] :] = pixels.mean(axis=(0, 1))[:, None, None]
        planes = np.rot90(planes[:, :: rng.choice([1, -1])], int(rng.integers(4)), (1, 2))
        return planes[:3], planes[3:5], planes[5:]


def iter_batches(samplers: Sequence[CropSampler], seed: int) -> Iterator[Batch]:
    """Yield batches indefinitely. Each of `samplers` contributes in proportion to its number of anchors."""
    rng = np.random.default_rng(seed)
    anchor_counts = np.array([len(sampler.anchors) for sampler in samplers])
    while True:
        indices = rng.choice(len(samplers), BATCH_SIZE, p=anchor_counts / anchor_counts.sum())
        crops = [samplers[index].sample_crop(rng) for index in indices.tolist()]
        pixels, maps, weights = map(np.stack, zip(*crops, strict=True))
        yield pixels, maps, weights
