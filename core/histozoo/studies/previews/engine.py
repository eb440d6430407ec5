"""Classifying part of an image as a model trained on the current annotations would, without a new model file."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from cachetools import RRCache

from histozoo.cells.cropping import get_effective_mpp
from histozoo.cells.detectors import build_detector_from_card, choose_detector
from histozoo.cells.search import CellSearch, resolve_detector_settings
from histozoo.datasets.cell_extraction import SEARCH_BLOCK_PX
from histozoo.datasets.patches import Patches
from histozoo.model.loading import Model
from histozoo.model.sampling import DETECTOR_SIZE_MULTIPLE_PX
from histozoo.options.commands import TrainOptions
from histozoo.options.shared import CellDetectorOptions
from histozoo.results.predictions import Findings
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.slides.calibration_record import CalibrationRecord
from histozoo.slides.grid import TileGrid
from histozoo.slides.opening import open_calibrated_slide
from histozoo.slides.slide import Slide
from histozoo.studies.previews.base import Coordinates, Preview, PreviewRequest
from histozoo.studies.previews.patch_classifiers import PatchClassifier
from histozoo.studies.previews.pixel_classifiers import PixelClassifier, PositionSampler
from histozoo.studies.signatures import get_file_digest, read_signature
from histozoo.tasks.pixel.features import make_window_grid
from histozoo.tasks.selection import choose_task
from histozoo.training.counting import resolve_method_configs
from histozoo.training.pixels import PixelTrainer
from histozoo.training.trainer import Trainer
from histozoo.utils.errors import Cancelled, HistozooError
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.progress import Monitor
from histozoo.zoo.loading import load
from histozoo.zoo.registry import Registry

# The width and height of a preview. An image of up to four times that area is previewed in full.
PREVIEW_SIZE_BLOCKS = 2
PREVIEW_SIZE_TILES = 16
# Every scribble classifies the preview's pixels again, so only slightly larger images are previewed in full.
PREVIEW_SIZE_WINDOWS = 2
MAX_PREVIEW_WINDOW_COUNT = 6
MAX_CACHE_BYTES = 400_000_000


class PreviewEngine:
    """Computes previews, and caches what the next one needs: features, augmented patches, last fit and tissue mask."""

    def __init__(self) -> None:
        self._cache = _create_cache()
        self._cache_key: object = None
        self._signatures: dict[Path, str] = {}
        self._position_sampler = PositionSampler()
        self._last_fit: tuple[str, PatchClassifier | PixelClassifier] | None = None
        self._last_tissue: tuple[object, CalibrationRecord, TissueMask] | None = None

    def compute_preview(self, request: PreviewRequest, empty_type: type[Preview]) -> Preview:
        """Without a classifier, cells are detected and get no class, and tissue gets an empty `empty_type`."""
        image = request.image
        centre = request.centre
        options = TrainOptions(**request.training_options, monitor=request.monitor)
        model = _load_cached_model(request.model, get_file_digest(request.model)) if request.model else None
        classifier: PatchClassifier | PixelClassifier | None = None
        if model and model.card.pixel_layout:
            classifier = PixelClassifier.from_model(model, model.card.pixel_layout)
        elif model:
            classifier = PatchClassifier.from_model(model)
        signature = read_signature(image)
        if self._signatures.get(image, signature) != signature:  # its cached feature maps are stale
            self._cache_key = self._last_fit = None
        self._signatures[image] = signature
        error_message = ""
        try:
            if request.refit:
                classifier = self._fit_classifier(*request.refit, options)
        except Cancelled:
            raise
        except HistozooError as error:
            error_message = str(error)
        read_options = options.build_read_options()
        read_options = (
            read_options.apply_patch_spec(classifier.patch) if classifier else read_options.with_modality_detection()
        )
        with open_calibrated_slide(image, request.mpp, read_options) as slide:
            if isinstance(classifier, PixelClassifier):
                preview = self._preview_pixels(slide, centre, classifier, options.monitor)
            elif options.cells and model and classifier:
                preview = self._preview_cells(slide, centre, model, classifier, options.monitor)
            elif options.cells:
                preview = self.detect_cells(slide, centre, options)
            elif classifier:
                preview = self._preview_tiles(slide, centre, classifier, options.monitor)
            else:
                preview = empty_type.create_empty(slide.size, [], 0)
            return replace(preview, error_message=error_message)

    def _fit_classifier(
        self, image_directory: Path, training_hash: str, options: TrainOptions
    ) -> PatchClassifier | PixelClassifier:
        """Fit as `train` does, without scoring, calibration or out-of-distribution scores, which alter no class."""
        if self._last_fit and self._last_fit[0] == training_hash:
            return self._last_fit[1]
        task = choose_task(cells=options.cells, pixels=options.pixels)
        method_configs = [Registry().configure_method(options.method, options.settings)] if options.method else []
        dataset = task.read_dataset(image_directory, options)
        (method_config,) = resolve_method_configs(dataset, method_configs, options.settings)
        patches: Patches
        image_key = None
        if options.pixels:
            images = tuple((sample.path, read_signature(sample.path), sample.mpp) for sample in dataset.samples)
            image_key = images, options.channels, options.plane
            patches = self._position_sampler.sample_patches(dataset, options, image_key)
        else:
            patches = task.extract_patches(dataset, options)
        class_counts = np.bincount(patches.labels)
        if class_counts.min() < 3:
            rarest_class = patches.class_names[class_counts.argmin()]
            raise HistozooError(f"Annotate at least 3 examples of '{rarest_class}' to train on that class.")
        cache_key = (method_config.name, method_config.settings, patches.spec, image_key)
        if cache_key != self._cache_key:
            self._cache = _create_cache()  # not cleared, since `_last_fit` still uses the previous one
            self._cache_key = cache_key
        patches = replace(patches, cache=self._cache)
        if options.pixels:
            pixel_trainer = PixelTrainer.from_config(method_config, patches, task, options)
            self._last_fit = training_hash, PixelClassifier.from_trainer(pixel_trainer)
        else:
            rows = np.arange(len(patches.labels))
            trainer = Trainer.from_config(method_config, patches, task, options)
            fit_result = trainer.fit(rows, trainer.build_training_data(rows)[0])
            self._last_fit = training_hash, PatchClassifier.from_fit(trainer.features, fit_result)
        return self._last_fit[1]

    def detect_cells(self, slide: CalibratedSlide, centre: Coordinates, options: CellDetectorOptions) -> Preview:
        """Return the cells around `centre` that `detect` finds."""
        tissue = self.find_tissue(slide, None)
        detector, _ = choose_detector(options.build_detector_settings({}))
        detector = resolve_detector_settings(detector, slide, tissue)
        return _search_cells(CellSearch(slide, detector, slide.mpp, SEARCH_BLOCK_PX), centre, tissue)

    def _preview_cells(
        self, slide: CalibratedSlide, centre: Coordinates, model: Model, classifier: PatchClassifier, monitor: Monitor
    ) -> Preview:
        tissue = self.find_tissue(slide, classifier.patch)
        mpp = get_effective_mpp(slide, classifier.patch)
        search = CellSearch(slide, build_detector_from_card(model.card), mpp, SEARCH_BLOCK_PX)
        preview = _search_cells(search, centre, tissue)
        cells = preview.predictions.outlines
        assert cells is not None
        predictions = classifier.predict(cells.centres, lambda: classifier.read_cell_inputs(slide, cells), monitor)
        return replace(preview, predictions=replace(predictions, outlines=cells))

    def _preview_tiles(
        self, slide: CalibratedSlide, centre: Coordinates, classifier: PatchClassifier, monitor: Monitor
    ) -> Preview:
        grid = TileGrid(slide, classifier.patch, classifier.patch.compute_field_size(slide.path, slide.mpp))
        tile_stride = grid.stride_y, grid.stride_x
        area = compute_preview_area(slide, centre, tile_stride, PREVIEW_SIZE_TILES)
        grid_indices = np.argwhere(self.find_tissue(slide, classifier.patch).select_tiles(grid))
        grid_indices = grid_indices[shapely.contains_xy(area, *grid.compute_centres(*grid_indices.T).T)]
        patches = (grid.extract_patch(row, column) for row, column in grid_indices.tolist())
        coordinates = (grid_indices * tile_stride)[:, ::-1]
        predictions = classifier.predict(coordinates, lambda: np.stack(list(patches)), monitor)
        return Preview(replace(predictions, square=tile_stride), area)

    def _preview_pixels(
        self, slide: CalibratedSlide, centre: Coordinates, classifier: PixelClassifier, monitor: Monitor
    ) -> Preview:
        tissue = self.find_tissue(slide, classifier.patch)
        grid = make_window_grid(slide, classifier.patch, classifier.layout)
        stride = grid.stride_y, grid.stride_x
        area = compute_preview_area(slide, centre, stride, PREVIEW_SIZE_WINDOWS, MAX_PREVIEW_WINDOW_COUNT)
        return classifier.classify_area(grid, area, tissue, monitor)

    def find_tissue(self, slide: CalibratedSlide, patch: PatchSpec | None) -> TissueMask:
        """Return the tissue mask. Each preview reopens the image, but only the first one calibrates it."""
        key = (slide.path, read_signature(slide.path), slide.mpp, slide.channels, patch)
        calibration = slide.calibration
        if not self._last_tissue or self._last_tissue[0] != key:
            self._last_tissue = key, calibration.to_record(with_stain=False, with_valid_area=False), calibration.tissue
        calibration.cached_record = self._last_tissue[1]
        return self._last_tissue[2]


@cache
def get_preview_engine() -> PreviewEngine:
    """Return the process-wide engine. A study cannot hold it, since it is pickled to the worker for each preview."""
    return PreviewEngine()


@lru_cache(1)
def _load_cached_model(path: Path, sha256: str) -> Model:
    """Load the model at `path`. `sha256` is only a cache key, so that a replaced file is loaded again."""
    return load(path)


def _create_cache() -> RRCache[Hashable, Any]:
    # Eviction is random, since each fit reads all patches in order, and a full LRU cache would never hit.
    return RRCache(MAX_CACHE_BYTES, getsizeof=_count_bytes)


def _count_bytes(value: object) -> int:
    return sum(map(_count_bytes, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)


def _search_cells(search: CellSearch, centre: Coordinates, tissue: TissueMask) -> Preview:
    """Return the cells in the tissue around `centre`, without classes."""
    area = compute_preview_area(search.slide, centre, (search.grid.block_size,) * 2, PREVIEW_SIZE_BLOCKS)
    inner_area = area.buffer(-DETECTOR_SIZE_MULTIPLE_PX * search.grid.scale)
    cells = search.detect_near_points(np.empty((0, 2)), inner_area, None)[0]
    cells = cells.take(cells.get_sorted_indices(tissue.contains_points(cells.centres)))
    scores = np.full((len(cells), 1), np.nan, np.float32)
    predictions = Findings([], cells.centres.astype(float), scores, np.zeros(len(cells), bool), None, [], cells)
    return Preview(predictions, area, search.diameter)


def compute_preview_area(
    slide: Slide, centre: Coordinates, stride: tuple[float, float], stride_count: int, max_count: int | None = None
) -> shapely.Polygon:
    """Return a box of `stride_count` by `stride_count` blocks or tiles around `centre`, or all of a small image.

    `stride` is the height and width of one block or tile in pixels. A small image has up to `max_count` of them.
    """
    image_size = np.array(slide.size[::-1])
    step = np.array(stride[::-1])
    grid_size = np.ceil(image_size / step)
    if grid_size.prod() <= (max_count or (2 * stride_count) ** 2):
        return shapely.box(0, 0, *image_size)
    first_index = np.clip(np.rint(np.divide(centre, step) - stride_count / 2), 0, (grid_size - stride_count).clip(0))
    return shapely.box(*(first_index * step), *np.minimum((first_index + stride_count) * step, image_size))
