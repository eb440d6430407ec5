"""The out-of-distribution (OOD) score: how far a patch is from the training data.

A patch is measured in three feature spaces: the model's embedding, colour statistics and sharpness. A change in the
last two can mislead a model without making its embedding an outlier. The score is the largest of the three scaled
distances to the nearest cluster of training patches.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler

from histozoo import graph
from histozoo.contract.components import FeatureExtractor
from histozoo.contract.fitting import FloatArray, IntArray, TrainingData
from histozoo.contract.kinds import PatchShape
from histozoo.model.runner import Runner
from histozoo.utils.parallel import single_threaded_maths

OOD_THRESHOLD = 1.0
IN_DISTRIBUTION_FRACTION = 0.95  # the fraction of held-out patches that score below the threshold
MAX_CLUSTER_COUNT = 32
MIN_PATCHES_PER_CLUSTER = 4
MAX_CLUSTERED_ROWS = 3000
COLOUR_COLUMNS = slice(-4)  # columns of the output of ColourStatistics
SHARPNESS_COLUMNS = slice(-4, None)
MIN_VARIANCE = 0.003  # within clusters along any direction, relative to a statistic's total variance


class ColourStatistics(FeatureExtractor):
    """The mean and standard deviation of brightness and of colour differences, followed by sharpness measures."""

    name = "colour"

    def graph(self, patch: PatchShape) -> ModelProto:
        def compute_statistics(patches: graph.Array) -> graph.Array:
            if (mask := graph.cell_mask(patches)) is not None:
                return _compute_cell_statistics(graph.rgb(patches), mask)
            # Rows of weights on R, G and B: R - G, B - G, brightness, R - B.
            mixing = np.array([[1, -1, 0], [0, -1, 1], [1 / 3] * 3, [1, 0, -1]])
            sampled = graph.rgb(patches)[:, :, ::3, ::3]
            values = sampled.reshape(3, sampled.shape[2] * sampled.shape[3]).transpose(0, 2, 1) @ mixing.T
            mean = values.mean(1)
            deviation = (values - mean).square().mean(1).sqrt()
            brightness = values[..., 2:3].flatten()
            return graph.concatenate([mean.flatten()[:, :3], deviation.flatten(), brightness.min(1), brightness.max(1)])

        return graph.trace(
            lambda patches: graph.concatenate([compute_statistics(patches), _compute_sharpness(patches)]), patch
        )


def _compute_sharpness(patches: graph.Array) -> graph.Array:
    """Measure the horizontal variation of the green channel, at scales of up to 3 px."""
    green = patches[:, 1:2, ::3]
    green = green.pad((0, max(4 - green.shape[3], 0)))
    first_differences = green[..., 1:] - green[..., :-1]
    second_differences = (first_differences[..., 1:] - first_differences[..., :-1]).flatten()
    differences = (second_differences, first_differences.flatten(), (green[..., 3:] - green[..., :-3]).flatten())
    # The mean logarithm decreases where compression has removed faint detail and preserved the edges.
    faint_detail = (second_differences.abs() + 0.5).log().mean(1)
    return graph.concatenate([*((difference.square().mean(1) + 0.5).log() for difference in differences), faint_detail])


def _compute_cell_statistics(rgb: graph.Array, mask: graph.Array) -> graph.Array:
    """Compute the statistics inside `mask` only, so that neighbouring cells have no effect, and append its log area."""
    pixel_count = mask.shape[1] * mask.shape[2]
    flat_mask = mask.reshape(1, pixel_count)
    channels = rgb.reshape(3, pixel_count)
    red, green, blue = (channels[:, channel : channel + 1] for channel in range(3))
    values = graph.concatenate([red - green, blue - green, (red + green + blue) * (1 / 3), red - blue])
    area = flat_mask.sum(2).clip(1)
    mean = (values * flat_mask).sum(2) / area
    deviation = (((values - mean).square() * flat_mask).sum(2) / area).sqrt()
    return graph.concatenate([mean.flatten()[:, :3], deviation.flatten(), area.log().flatten()])


@dataclass(frozen=True)
class _FeatureSpace:
    vectors: FloatArray
    is_whitened: bool = False
    """Whether to use the Mahalanobis distance, which detects unusual combinations of individually typical values."""
    augmented_vectors: FloatArray | None = None
    """The vectors of the stain-augmented copies, which also count as in-distribution."""


@dataclass(frozen=True)
class _Clusters:
    mean: np.ndarray
    scaling: np.ndarray
    """A scale factor for each dimension, or a whitening matrix."""
    centres: np.ndarray

    @classmethod
    def fit(cls, space: _FeatureSpace, data: TrainingData, rows: IntArray, seed: int) -> _Clusters:
        # Without weights, a rare class would get no cluster, and its patches would score as outliers.
        rows = data.sample_rows(rows, MAX_CLUSTERED_ROWS, seed)
        parts = [part[rows] for part in (space.vectors, space.augmented_vectors) if part is not None]
        vectors = np.concatenate(parts)
        weights = np.tile(data.weights(rows), len(parts))
        scaler = StandardScaler().fit(vectors, sample_weight=weights)
        standardised = scaler.transform(vectors)
        cluster_count = min(max(len(rows) // MIN_PATCHES_PER_CLUSTER, 1), MAX_CLUSTER_COUNT)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), single_threaded_maths():
            kmeans = KMeans(cluster_count, n_init=1, max_iter=10, random_state=seed)
            kmeans.fit(standardised, sample_weight=weights)
        if not space.is_whitened:
            return cls(scaler.mean_, 1 / scaler.scale_, kmeans.cluster_centers_)
        residuals = (standardised - kmeans.cluster_centers_[kmeans.labels_]).astype(np.float64)
        variances, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
        whitening = axes / np.sqrt(variances + MIN_VARIANCE)
        return cls(scaler.mean_, whitening / scaler.scale_[:, None], kmeans.cluster_centers_ @ whitening)

    def compute_distance(self, vectors: graph.Array) -> graph.Array:
        centred = vectors - self.mean
        scaled = centred * self.scaling if self.scaling.ndim == 1 else centred @ self.scaling
        min_partial_distance = (scaled @ (-2 * self.centres.T) + np.square(self.centres).sum(axis=1)).min(1)
        return (min_partial_distance + scaled.square().sum(1)).clip(0).sqrt()


def build_ood_graph(
    embeddings: FloatArray, colours: FloatArray, augmented_colours: FloatArray | None, data: TrainingData, seed: int
) -> ModelProto:
    """Build the graph from a patch's embedding and colour statistics to its OOD score, with shape `[N, 1]`.

    Distances are scaled so that `IN_DISTRIBUTION_FRACTION` of the out-of-fold scores are below `OOD_THRESHOLD`.
    `augmented_colours` widens the accepted range of sharpness, but not of colour: otherwise tiles that are pale enough
    to be misclassified would not be flagged.
    """
    spaces = [
        _FeatureSpace(embeddings),
        _FeatureSpace(colours[:, COLOUR_COLUMNS], is_whitened=True),
        _FeatureSpace(
            colours[:, SHARPNESS_COLUMNS],
            is_whitened=True,
            augmented_vectors=None if augmented_colours is None else augmented_colours[:, SHARPNESS_COLUMNS],
        ),
    ]

    def build_distance_graph(rows: IntArray, reduce_distances: Callable[[graph.Array], graph.Array]) -> ModelProto:
        clusterings = [_Clusters.fit(space, data, rows, seed) for space in spaces]

        def compute_distances(embedding: graph.Array, colour: graph.Array) -> graph.Array:
            pairs = zip(clusterings, (embedding, colour[:, COLOUR_COLUMNS], colour[:, SHARPNESS_COLUMNS]), strict=True)
            return reduce_distances(
                graph.concatenate([clustering.compute_distance(vector) for clustering, vector in pairs])
            )

        return graph.trace(compute_distances, embeddings.shape[1:], colours.shape[1:])

    held_out_distances = np.empty((len(data), len(spaces)))
    for training, validation in data.folds:
        runner = Runner(build_distance_graph(training, lambda distances: distances).SerializeToString())
        held_out_distances[validation] = runner.run_batched(embeddings[validation], colours[validation])[0]
    scales = np.quantile(held_out_distances, IN_DISTRIBUTION_FRACTION, axis=0).clip(1e-2)
    scales *= max(np.quantile((held_out_distances / scales).max(axis=1), IN_DISTRIBUTION_FRACTION), 1) / OOD_THRESHOLD
    return build_distance_graph(data.rows, lambda distances: (distances * (1 / scales)).max(1))
