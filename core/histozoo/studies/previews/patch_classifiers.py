"""Classifying the cells or tiles of a preview, with a model file or with a classifier that was just fitted."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from histozoo.cells.contours import Cells
from histozoo.cells.detectors import build_detector_from_card
from histozoo.cells.grid import CellGrid
from histozoo.contract.components import CellDetector
from histozoo.contract.fitting import Fitted
from histozoo.extraction.dense_features import create_cell_sampler
from histozoo.extraction.features import Features
from histozoo.model.loading import Model
from histozoo.model.sampling import MapSampler
from histozoo.results.predictions import Findings
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.studies.signatures import read_signature
from histozoo.training.trained import build_probability_graph, run_in_blocks
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.parallel import ordered_map
from histozoo.utils.progress import Monitor

BATCH_SIZE = 32
_SAMPLE_CACHE = LRUCache[Hashable, np.ndarray](2)


@dataclass(frozen=True)
class PatchClassifier:
    patch: PatchSpec
    class_names: list[str]
    classify: Callable[[np.ndarray, Monitor], NDArray[np.float32]]
    """Takes patches, or for a dense method the sampled feature vectors, and returns probabilities."""
    dense_source: tuple[MapSampler, CellDetector] | None

    @classmethod
    def from_model(cls, model: Model) -> Self:
        def classify(inputs: np.ndarray, monitor: Monitor) -> NDArray[np.float32]:
            batches = np.split(inputs, range(BATCH_SIZE, len(inputs), BATCH_SIZE))
            scores = []
            with monitor.stage("Classifying", len(inputs), "patch") as advance:
                for probabilities, _, _ in ordered_map(model.score, batches):
                    scores.append(probabilities)
                    advance(len(probabilities))
            return np.concatenate(scores)

        card = model.card
        sampler = MapSampler.from_card(card)
        return cls(
            card.patch, card.class_names, classify, (sampler, build_detector_from_card(card)) if sampler else None
        )

    @classmethod
    def from_fit(cls, features: Features, fitted: Fitted) -> Self:
        patches = features.patches
        source = patches.cell_source
        dense_source = (features.sampler, source.detector) if features.sampler and source else None
        probability_graph = build_probability_graph(fitted, features, temperature=1)

        def classify(inputs: np.ndarray, monitor: Monitor) -> NDArray[np.float32]:
            indices = np.arange(len(inputs))
            read_rows: Callable[[np.ndarray], np.ndarray] = inputs.__getitem__
            if not dense_source:
                digests = [hashlib.sha256(pixels.tobytes()).digest() for pixels in inputs]
                new_patches = replace(patches, pixels=inputs, digests=digests, labels=indices)
                read_rows = features.compute_for_patches(new_patches, monitor).read
            return run_in_blocks(probability_graph, indices, lambda rows: [read_rows(rows)])[0]

        return cls(patches.spec, patches.class_names, classify, dense_source)

    def predict(self, coordinates: np.ndarray, read_inputs: Callable[[], np.ndarray], monitor: Monitor) -> Findings:
        """Classify the cells or tiles at `coordinates`. `read_inputs` is called only if there is a choice of class."""
        scores = np.ones((len(coordinates), len(self.class_names)), np.float32)
        if len(self.class_names) > 1 and len(coordinates):
            scores = self.classify(read_inputs(), monitor)
        return Findings(self.class_names, coordinates.astype(float), scores, np.zeros(len(scores), bool), None, [])

    def read_cell_inputs(self, slide: CalibratedSlide, cells: Cells) -> np.ndarray:
        """Return what `classify` takes. Samples are cached, since each correction previews the same cells again."""
        if not self.dense_source:
            grid = CellGrid(slide, self.patch, self.patch.compute_field_size(slide.path, slide.mpp))
            return np.stack(list(grid.iter_cell_patches(cells)))
        sampler, detector = self.dense_source
        slide_key = slide.path, read_signature(slide.path), slide.mpp, tuple(slide.channels)
        key = sampler, detector.diameter, self.patch, slide_key, cells.corners.tobytes()
        if key not in _SAMPLE_CACHE:
            cell_sampler = create_cell_sampler(sampler, detector, self.patch, slide)
            _SAMPLE_CACHE[key] = cell_sampler.sample_cells(cells, workers=None)
        return _SAMPLE_CACHE[key]
