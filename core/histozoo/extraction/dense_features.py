"""The features of training cells for a dense extractor, sampled from maps of their images as in inference."""

import copy
import hashlib
import time
from typing import Self

import numpy as np

from histozoo import graph
from histozoo.builtin.extractors.detector_maps import DetectorMaps
from histozoo.cells.cropping import get_effective_mpp
from histozoo.cells.maps import MapDetector, serialise_graph
from histozoo.cells.sampling import CellSampler
from histozoo.cells.search import BLOCK_SIZE_PX
from histozoo.contract.components import CellDetector, DenseExtractor, convert_diameter_to_px
from histozoo.contract.fitting import FloatArray
from histozoo.contract.kinds import Kind, PatchShape
from histozoo.datasets.patches import Patches
from histozoo.extraction.feature_cache import FeatureCache
from histozoo.extraction.features import Features
from histozoo.extraction.graph_cache import load_or_build_dense_graph
from histozoo.model.card import MapSampling
from histozoo.model.runner import Runner
from histozoo.model.sampling import DETECTOR_SIZE_MULTIPLE_PX, MEASUREMENT_NAMES, MapSampler, list_dense_feature_names
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.orientation import STORED_ORIENTATION
from histozoo.utils.parallel import count_workers_per_task
from histozoo.utils.progress import Monitor
from histozoo.utils.provenance import compute_core_digest

NEIGHBOURHOOD_SIGMA_PX = 32  # two cell diameters


class DenseFeatures(Features):
    """The sampled features are the model's input, so `graph` only selects columns of them."""

    extractor: DenseExtractor
    sampler: MapSampler

    def __init__(self, extractor: DenseExtractor, patches: Patches, monitor: Monitor) -> None:
        self.extractor = extractor
        self.patches = patches
        self.kind = Kind.VECTOR
        self._runner = None
        self.compute(monitor)
        self.shape = (self.sampler.settings.feature_count,)
        self.names = list_dense_feature_names(extractor.name, self.sampler.settings)
        self.graph = graph.trace(lambda values: values[:, :], self.shape)

    def compute(self, monitor: Monitor) -> None:
        assert self.patches.cell_source
        if isinstance(self.extractor, DetectorMaps):  # each fine-tuned detector has its own maps
            self.sampler = _build_detector_sampler(self.patches.cell_source.detector) or self._build_window_sampler()
        elif not self.sampler:
            self.sampler = self._build_window_sampler()
        self.digest = _compute_sampler_digest(self.sampler)
        self._table = sample_training_cells(self.sampler, self.patches)

    def select_measurements(self) -> Self:
        """Return only the stain, shape and sharpness measurements, which the out-of-distribution score takes."""
        assert self._table is not None
        start = self.shape[0] - len(MEASUREMENT_NAMES)
        measurements = copy.copy(self)
        measurements.graph = graph.trace(lambda values: values[:, start:], self.shape)
        measurements._table = self._table[:, start:]  # noqa: SLF001
        return measurements

    def _build_window_sampler(self) -> MapSampler:
        def build_sampler() -> MapSampler:
            layout = self.extractor.get_layout()
            network = load_or_build_dense_graph(self.extractor, PatchShape(3, layout.window_size, layout.window_size))
            settings = MapSampling(
                strides=layout.strides,
                block_size_px=layout.size,
                margin_px=layout.margin,
                window_size_px=layout.window_size,
                neighbourhood_sigma_px=NEIGHBOURHOOD_SIGMA_PX,
                feature_count=_count_features(
                    [graph.feature_shape(network, index)[0] for index in range(len(layout.strides))]
                ),
            )
            return MapSampler(settings, network.SerializeToString(deterministic=True))

        return self.patches.get_or_compute(("sampler", repr(self.extractor)), build_sampler)


def _build_detector_sampler(detector: CellDetector) -> MapSampler | None:
    """Return the sampler of the feature maps of `detector`, or None if it has none."""
    if not isinstance(detector, MapDetector):
        return None
    size = DETECTOR_SIZE_MULTIPLE_PX
    maps = detector.compute_outputs(np.zeros((size, size, 3), np.uint8), np.zeros(2, np.intp), STORED_ORIENTATION)[
        1
    ].maps
    if not maps:
        return None
    settings = MapSampling(
        strides=tuple(size // values.shape[1] for values in maps),
        block_size_px=BLOCK_SIZE_PX,
        margin_px=MapDetector.margin,
        window_size_px=None,
        neighbourhood_sigma_px=NEIGHBOURHOOD_SIGMA_PX,
        feature_count=_count_features(list(map(len, maps))),
    )
    return MapSampler(settings, serialise_graph(detector.graph()))


def _count_features(channel_counts: list[int]) -> int:
    return 2 * sum(channel_counts) + len(MEASUREMENT_NAMES)


def _compute_sampler_digest(sampler: MapSampler) -> str:
    digest = hashlib.sha256(sampler.graph)
    digest.update(f"{sampler.settings!r} {compute_core_digest()}".encode())
    return digest.hexdigest()


def sample_training_cells(sampler: MapSampler, patches: Patches) -> FloatArray:
    """Return the input of a dense model for each of `patches`. Only cells that are not cached are sampled."""
    if not (source := patches.cell_source):
        raise HistozooError(
            "The model classifies cells in their surroundings, and these images are crops of single cells. "
            "Evaluate it on annotated images."
        )
    table = np.empty((len(patches.labels), sampler.settings.feature_count), np.float32)
    # A patch's digest covers the contour and the calibration, and the image's hash covers the surroundings.
    image_keys = [
        hashlib.sha256(
            f"{image_hash.digest} {source.detector.diameter}".encode() + image_hash.thumbnail.tobytes()
        ).digest()
        for image_hash in patches.image_hashes
    ]
    centres = np.concatenate([cells.centres for cells in source.cells])
    keys = [
        hashlib.sha256(image_keys[image] + digest + centre.tobytes()).digest()
        for image, digest, centre in zip(patches.images, patches.digests, centres, strict=True)
    ]
    cache = FeatureCache(_compute_sampler_digest(sampler), table.shape[1:])
    cached_features = dict(cache.find(keys))
    is_missing = np.array([key not in cached_features for key in keys], bool)
    for row in np.flatnonzero(~is_missing).tolist():
        table[row] = cached_features[keys[row]]

    def sample_image(index: int, slide: CalibratedSlide) -> None:
        rows = np.flatnonzero(patches.images == index)
        missing_indices = np.flatnonzero(is_missing[rows])
        if len(missing_indices):
            cell_sampler = create_cell_sampler(sampler, source.detector, patches.spec, slide)
            workers = count_workers_per_task(len(source.cells))
            features = cell_sampler.sample_cells(source.cells[index].take(missing_indices), workers=workers)
            if not np.isfinite(features).all():
                raise HistozooError(f"The extractor gives NaN for {slide.path}. Please tell its author.")
            table[rows[missing_indices]] = features
            cache.add([keys[row] for row in rows[missing_indices]], features)

    if is_missing.any():
        source.images.map_images("Sampling feature maps", sample_image)
    cache.trim()
    return table


def create_cell_sampler(
    sampler: MapSampler, detector: CellDetector, patch: PatchSpec, slide: CalibratedSlide
) -> CellSampler:
    """Return the sampler of `slide` for a model with `detector` and `patch`."""
    mpp = get_effective_mpp(slide, patch)
    return CellSampler(slide, sampler, convert_diameter_to_px(detector.diameter, slide.path, mpp))


def measure_ms_per_cell(sampler: MapSampler, runner: Runner, patches: Patches) -> float:
    """Return the time per cell to compute maps, sample and classify, in the image with the most cells."""
    assert patches.cell_source
    index = int(np.bincount(patches.images).argmax())
    cells = patches.cell_source.cells[index]
    with patches.cell_source.images.open_image(index) as slide:
        start_time = time.perf_counter()
        cell_sampler = create_cell_sampler(sampler, patches.cell_source.detector, patches.spec, slide)
        runner.run_batched(cell_sampler.sample_cells(cells))
        return 1000 * (time.perf_counter() - start_time) / len(cells)
