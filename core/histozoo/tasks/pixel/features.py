"""Running a dense extractor on the windows that contain labelled positions."""

import copy
import hashlib
from dataclasses import replace
from typing import Self

import numpy as np
from onnx import ModelProto

from histozoo import graph
from histozoo.contract.components import DenseExtractor, FeatureExtractor
from histozoo.contract.fitting import FloatArray, IntArray
from histozoo.contract.kinds import Kind, PatchShape
from histozoo.datasets.images import DatasetImages
from histozoo.extraction.features import Features
from histozoo.extraction.graph_cache import load_or_build_dense_graph
from histozoo.model.card import PixelLayout
from histozoo.model.runner import Runner
from histozoo.model.sampling import interpolate_map
from histozoo.slides.colour.stain_augmentation import augment_stains
from histozoo.slides.slide import Slide
from histozoo.tasks.pixel.grid import WindowGrid
from histozoo.tasks.pixel.positions import PixelPatches
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.parallel import count_workers_per_task, ordered_map
from histozoo.utils.progress import Monitor

MAX_OUTPUT_STRIDE = 4  # coarser probabilities are interpolated, so that contours are smooth
MIN_WINDOW_SIZE_PX = 128
MIN_WINDOW_SIZE_IN_MARGINS = 4


def require_dense_extractor(extractor: FeatureExtractor) -> DenseExtractor:
    if not isinstance(extractor, DenseExtractor):
        raise UsageError(
            f"The extractor {extractor.name} gives no feature maps, so it cannot classify pixels. With --pixels, use "
            "a method with a dense extractor, such as filters or timm."
        )
    return extractor


def choose_window(extractor: DenseExtractor, patches: PixelPatches) -> tuple[PatchSpec, PixelLayout]:
    """Return the input window and the output layout of a new model."""
    layout = extractor.get_layout()
    mpp = patches.spec.mpp
    downsample = 1.0
    if mpp and patches.image_mpp:
        if not patches.options.model_mpp and (pretrained_mpp := extractor.pretrained_mpp()):
            mpp = max(min(mpp, pretrained_mpp[1]), patches.image_mpp)
        downsample = mpp / patches.image_mpp
    size = layout.size
    # The padding of a window around a small image would take most of the training time.
    min_size = max(
        max(map(max, patches.image_sizes)) / downsample, MIN_WINDOW_SIZE_PX, MIN_WINDOW_SIZE_IN_MARGINS * layout.margin
    )
    while size // 2 >= min_size:
        size //= 2
    size = patches.options.patch_size or size
    margin = layout.margin + -layout.margin % layout.strides[-1]
    size += -size % layout.strides[-1] + 2 * margin
    spec = patches.spec.model_copy(update={"height": size, "width": size, "mpp": mpp})
    stride = max(divisor for divisor in range(1, MAX_OUTPUT_STRIDE + 1) if layout.strides[0] % divisor == 0)
    return spec, PixelLayout(stride=stride, margin=margin)


def make_window_grid(slide: Slide, spec: PatchSpec, layout: PixelLayout) -> WindowGrid:
    return WindowGrid(slide, spec, spec.compute_field_size(slide.path, slide.mpp), layout)


class PixelFeatures(Features):
    """The feature vector at each labelled position. `graph` maps a window to its feature maps."""

    patches: PixelPatches
    is_restained = False

    def __init__(self, extractor: FeatureExtractor, patches: PixelPatches, monitor: Monitor) -> None:
        self.extractor = extractor = require_dense_extractor(extractor)
        self.patches = patches
        self.kind = Kind.VECTOR
        self.spec, self.layout = choose_window(extractor, patches)
        window = PatchShape(3, *self.spec.size)
        self.graph, self.digest, self._dense_runner = patches.get_or_compute(
            (repr(extractor), window), lambda: _load_dense_graph(extractor, window)
        )
        self.map_shapes = [
            (graph.feature_shape(self.graph, index)[0], window.height // stride, window.width // stride)
            for index, stride in enumerate(extractor.get_layout().strides)
        ]
        self.upsampling_factor = window.height // self.layout.stride // self.map_shapes[0][1]
        self.shape = (sum(shape[0] for shape in self.map_shapes),)
        self.names = extractor.get_column_names(window, self.shape[0])
        self._runner = None
        self.compute(monitor)

    def compute(self, monitor: Monitor) -> None:
        patches = self.patches
        samples = patches.dataset.samples
        table = np.empty((len(patches.labels), *self.shape), np.float32)

        def sample_image(index: int, slide: Slide) -> None:
            rows = np.flatnonzero(patches.images == index)
            grid = make_window_grid(slide, self.spec, self.layout)
            workers = count_workers_per_task(len(samples))
            table[rows] = self.sample_vectors(grid, patches.boxes[rows, :2], monitor, workers)

        # Copies share the calibrations, so that a fit with a cache does not estimate them again.
        images = patches.get_or_compute(
            "images", lambda: DatasetImages.from_samples(samples, patches.options, self.spec)
        )
        images = replace(images, monitor=patches.options.monitor)
        images.map_images(f"Computing {self.extractor.name} features", sample_image)
        if not np.isfinite(table).all():
            raise HistozooError(f"The extractor {self.extractor.name} gives NaN. Report this to the plugin's author.")
        self._table = table

    def sample_vectors(self, grid: WindowGrid, points: IntArray, monitor: Monitor, workers: int | None) -> FloatArray:
        """Return the vector of the nearest position of the finest map, for the full-resolution x, y `points`."""
        vectors = np.empty((len(points), *self.shape), np.float32)
        map_indices = np.minimum((points[:, ::-1] + 0.5) // grid.map_downsample, np.subtract(grid.map_shape, 1))
        grid_indices, offsets = np.divmod(map_indices.astype(np.intp), grid.block_size)
        positions = (offsets + self.layout.margin // self.layout.stride) // self.upsampling_factor

        def sample_window(grid_index: IntArray) -> None:
            monitor.check(f"Computing {self.extractor.name} features")
            is_inside = (grid_indices == grid_index).all(axis=1)
            maps = self.compute_maps(grid, *grid_index.tolist())
            vectors[is_inside] = interpolate_vectors(maps, positions[is_inside])

        list(ordered_map(sample_window, np.unique(grid_indices, axis=0), workers))
        return vectors

    def compute_maps(self, grid: WindowGrid, row: int, column: int) -> list[FloatArray]:
        """Return the `[1, C, H, W]` feature maps of a window. They are kept in `patches.cache`, if it has room."""

        def run_extractor() -> list[FloatArray]:
            pixels = grid.extract_patch(row, column)
            if self.is_restained:
                seed = int.from_bytes(hashlib.sha256(pixels.tobytes()).digest())
                pixels = augment_stains(pixels, np.random.default_rng(seed))
            return self._dense_runner.run_patches(pixels[None])

        key = self.digest, grid.slide.path, grid.map_downsample, row, column, self.is_restained
        return self.patches.get_or_compute(key, run_extractor)

    def compute_restained(self, monitor: Monitor) -> Self:
        """Return the features of the same positions after stain augmentation of each window."""
        features_copy = copy.copy(self)
        features_copy.is_restained = True
        features_copy.compute(monitor)
        return features_copy


def interpolate_vectors(maps: list[FloatArray], positions: IntArray) -> FloatArray:
    """Return the vectors of a window's `maps` at the rows and columns `positions` of the finest one."""
    centres = (positions + 0.5) / maps[0].shape[2]
    return np.hstack([interpolate_map(values[0], centres * values.shape[2]) for values in maps])


def _load_dense_graph(extractor: DenseExtractor, window: PatchShape) -> tuple[ModelProto, str, Runner]:
    dense_graph = load_or_build_dense_graph(extractor, window)
    content = dense_graph.SerializeToString(deterministic=True)
    return dense_graph, hashlib.sha256(content).hexdigest(), Runner(content)
