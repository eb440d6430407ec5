"""Aggregate the tile predictions of an image into image-level probabilities."""

import numpy as np
from numpy.typing import NDArray

from histozoo.model.runner import Runner
from histozoo.utils.errors import HistozooError


class TilePool:
    """Accumulates tiles. Without an aggregator it keeps only a running sum, so that memory use is constant."""

    def __init__(self, aggregator: Runner | None, class_count: int, tile_area: float = 1) -> None:
        self._aggregator = aggregator
        self._weighted_sum = np.zeros(class_count)
        self._total_area = 0.0
        self._tile_area = tile_area
        self._tiles: list[tuple[np.ndarray, np.ndarray]] = []

    def add_tiles(self, evidence: np.ndarray, areas: np.ndarray) -> TilePool:
        """Add tiles with the given `areas`, and return `self`. `evidence` is the third result of `Model.score`."""
        self._total_area += areas.sum()
        if self._aggregator:
            self._tiles.append((evidence, areas[:, None] / self._tile_area))
        else:
            self._weighted_sum += (areas[:, None] * evidence).sum(axis=0)
        return self

    def compute_probabilities(self) -> NDArray[np.float64]:
        """Return the aggregator's probabilities, or else the area-weighted mean. Without tiles, return zeros."""
        if not (self._aggregator and self._total_area):
            return self._weighted_sum / (self._total_area or 1)
        scores = self._run_aggregator()[0].ravel().astype(float)
        if scores.shape != self._weighted_sum.shape or not (scores.min() >= 0 and 0 < scores.sum() < np.inf):
            raise HistozooError(
                f"The aggregator returned {scores.tolist()[:9]}, but must return a non-negative score for each class."
            )
        return scores / scores.sum()

    def compute_tile_weights(self) -> NDArray[np.float64]:
        """Return the aggregator's `[tiles, classes]` weights, scaled so that each class's maximum is 1."""
        if not self._total_area:
            return np.empty((0, len(self._weighted_sum)))
        weights = self._run_aggregator()[1].astype(float)
        return weights / weights.max(axis=0).clip(np.finfo(float).tiny)

    def _run_aggregator(self) -> list[NDArray[np.float32]]:
        assert self._aggregator
        return self._aggregator.run_single_batch(*map(np.concatenate, zip(*self._tiles, strict=True)))
