"""Fitting a pixel classifier on cached feature maps, and classifying the windows of a preview."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import shapely
from scipy.special import softmax

from histozoo.contract.fitting import FloatArray
from histozoo.datasets.dataset import Dataset
from histozoo.datasets.images import DatasetImages
from histozoo.model.card import PixelLayout
from histozoo.model.loading import Model
from histozoo.model.runner import Runner
from histozoo.options.commands import TrainOptions
from histozoo.results.label_image import Labels, get_label_dtype
from histozoo.results.predictions import Findings
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.studies.previews.pixels import MemoryLabelImage, PixelPreview
from histozoo.tasks.pixel.features import interpolate_vectors
from histozoo.tasks.pixel.grid import WindowGrid
from histozoo.tasks.pixel.positions import PixelPatches, build_pixel_patches, sample_pixel_patches
from histozoo.tasks.pixel.slide import find_labels
from histozoo.training.pixels import PixelTrainer, TrainedPixelModel
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.parallel import ordered_map
from histozoo.utils.progress import Monitor

BLOCKS_PER_AXIS = 16  # a window is divided into blocks, which are ranked by their uncertainty

type WindowClassifier = Callable[[WindowGrid, int, int], FloatArray]
"""Takes a window's row and column, and returns the `[classes, H, W]` probabilities of its part of the map."""


class PositionSampler:
    """Samples positions as `train` does, but calibrates and hashes the images only if `key` has changed."""

    def __init__(self) -> None:
        self._last_sample: tuple[Hashable, PixelPatches, list[float | None]] | None = None

    def sample_patches(self, dataset: Dataset, options: TrainOptions, key: Hashable) -> PixelPatches:
        """`key` identifies the images of `dataset`, and the options with which they are read."""
        if self._last_sample and self._last_sample[0] == key:
            _, patches, mpps = self._last_sample
            return build_pixel_patches(dataset, options, patches.spec, patches.image_sizes, mpps, patches.image_hashes)
        patches = sample_pixel_patches(dataset, options)
        _, mpps = DatasetImages.from_samples(dataset.samples, options, patches.spec).read_sizes_and_mpps()
        self._last_sample = key, patches, mpps
        return patches


@dataclass(frozen=True)
class PixelClassifier:
    patch: PatchSpec
    layout: PixelLayout
    class_names: list[str]
    classify_window: WindowClassifier

    @classmethod
    def from_model(cls, model: Model, layout: PixelLayout) -> Self:
        def classify_window(grid: WindowGrid, row: int, column: int) -> FloatArray:
            probabilities = model.runner.run_patches(grid.extract_patch(row, column)[None])[0]
            return grid.crop_output(probabilities[0], row, column)

        return cls(model.card.patch, layout, model.card.class_names, classify_window)

    @classmethod
    def from_trainer(cls, trainer: PixelTrainer) -> Self:
        """Fit as `train` does. Calibration takes five more fits, and is omitted unless it sets the class priors."""
        features = trainer.features
        patches = features.patches
        rows = np.arange(len(patches.labels))
        if patches.is_fully_labelled:
            trained = trainer.train_pixel_model(rows)
        else:
            data, inner_split = trainer.build_training_data(rows)
            offsets = np.zeros(len(patches.class_names))
            trained = TrainedPixelModel(features, trainer.fit(rows, data), 1, offsets, inner_split)
        classify_window = (
            partial(_classify_vectors, trained) if features.upsampling_factor == 1 else _build_head_classifier(trained)
        )
        return cls(features.spec, features.layout, patches.class_names, classify_window)

    def classify_area(
        self, grid: WindowGrid, area: shapely.Polygon, tissue: TissueMask, monitor: Monitor
    ) -> PixelPreview:
        """Classify the tissue in the windows of `grid` that start in `area`."""
        dtype = get_label_dtype(len(self.class_names))
        block_size = max(grid.block_size // BLOCKS_PER_AXIS, 1)
        grid_indices = select_windows(grid, area, tissue)

        def label_window(grid_index: Sequence[int]) -> tuple[Labels, np.ndarray, np.ndarray]:
            """Return the window's chunk of the label image, and the x, y and the probabilities of its blocks."""
            monitor.check("Classifying")
            row, column = grid_index
            probabilities = self.classify_window(grid, row, column)
            y, x = _get_window_edges(grid, row, column)
            is_tissue = sample_window_tissue(grid, tissue, row, column)
            chunk = np.zeros((grid.block_size, grid.block_size), dtype)
            chunk[: len(y) - 1, : len(x) - 1] = find_labels(probabilities) * is_tissue
            sums = probabilities * is_tissue
            for axis in (2, 1):
                sums = np.add.reduceat(sums, np.arange(0, sums.shape[axis], block_size), axis)
            areas = sums.sum(axis=0)
            rows, columns = np.nonzero(areas > block_size**2 / 2)
            means = sums[:, rows, columns] / areas[rows, columns]
            return chunk, np.c_[x[columns * block_size], y[rows * block_size]], means.T

        results = ordered_map(label_window, grid_indices)
        chunks = {}
        coordinates = [np.empty((0, 2))]
        scores = [np.empty((0, len(self.class_names)), np.float32)]
        for (row, column), result in zip(grid_indices, results, strict=True):
            chunks[row, column] = result[0]
            coordinates.append(result[1])
            scores.append(result[2])
        block_height, block_width = (round(block_size * downsample) for downsample in grid.map_downsample)
        predictions = Findings(
            self.class_names,
            np.concatenate(coordinates),
            np.concatenate(scores),
            np.zeros(sum(map(len, scores)), bool),
            (block_height, block_width),
            [],
            label_image=create_label_image(grid, dtype, chunks),
        )
        return PixelPreview(predictions, area)


def select_windows(grid: WindowGrid, area: shapely.Polygon, tissue: TissueMask) -> list[list[int]]:
    """Return the row and column of each window that has tissue and starts in `area`."""
    grid_indices = np.argwhere(tissue.select_tiles(grid))
    corners = np.c_[grid.x_edges[grid_indices[:, 1]], grid.y_edges[grid_indices[:, 0]]]
    return grid_indices[shapely.contains_xy(area, *(corners + 0.5).T)].tolist()


def sample_window_tissue(grid: WindowGrid, tissue: TissueMask, row: int, column: int) -> np.ndarray:
    """Return whether each of the window's map pixels is tissue."""
    y, x = _get_window_edges(grid, row, column)
    return tissue.sample_grid((y[:-1] + y[1:]) / 2, (x[:-1] + x[1:]) / 2) > 0


def create_label_image(grid: WindowGrid, dtype: np.dtype, chunks: Mapping[tuple[int, int], Labels]) -> MemoryLabelImage:
    return MemoryLabelImage(grid.slide.path, grid.map_shape, grid.map_downsample, grid.block_size, dtype, chunks)


def _get_window_edges(grid: WindowGrid, row: int, column: int) -> list[np.ndarray]:
    """Return the y and the x of the edges of the window's map pixels, in the slide."""
    slices = grid.get_map_slices(row, column)
    return [edges[span.start : span.stop + 1] for edges, span in zip(grid.map_edges, slices, strict=True)]


def _classify_vectors(trained: TrainedPixelModel, grid: WindowGrid, row: int, column: int) -> FloatArray:
    """Classify the window's cached vectors. The model's head would spend most of its time on upsampling the maps."""
    features = trained.features
    positions = grid.crop_output(np.indices(features.map_shapes[0][1:]), row, column)

    def compute_vectors() -> FloatArray:
        maps = features.compute_maps(grid, row, column)
        return np.ascontiguousarray(interpolate_vectors(maps, positions.reshape(2, -1).T))

    vectors = features.patches.get_or_compute((grid.slide.path, grid.map_downsample, row, column), compute_vectors)
    logits = np.ascontiguousarray(trained.compute_logits(vectors).T)
    return softmax(logits, axis=0).reshape(-1, *positions.shape[1:])


def _build_head_classifier(trained: TrainedPixelModel) -> WindowClassifier:
    """For coarse feature maps, whose probabilities the model's head interpolates."""
    head = Runner(trained.build_head().SerializeToString())

    def classify_window(grid: WindowGrid, row: int, column: int) -> FloatArray:
        probabilities = head.run_single_batch(*trained.features.compute_maps(grid, row, column))[0]
        return grid.crop_output(probabilities[0], row, column)

    return classify_window
