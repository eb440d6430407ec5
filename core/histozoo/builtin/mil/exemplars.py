"""Initialise class directions from exemplar tiles. Gradient descent alone often fits differences between patients."""

import numpy as np

from histozoo.builtin.mil.bags import Bags
from histozoo.contract.fitting import FloatArray, TrainingSlides

EXEMPLAR_COUNT = 512
CANDIDATE_COUNT = 8
REFINEMENT_COUNT = 6
TOP_TILE_COUNT = 4
MAX_SLIDE_COUNT = 200
SHRINKAGE = 0.1


def find_discriminative_directions(slides: TrainingSlides, bags: Bags, rng: np.random.Generator) -> FloatArray:
    """Return `[components, classes]`: for each class, a direction along which a few tiles of its slides are outliers.

    Single tiles are the initial candidates, and the best are refined to the mean of their top-scoring tiles. Each
    direction is scaled so that the tiles of the other classes have a standard deviation of about 1 along it.
    """
    directions = []
    for label in range(len(slides.class_names)):
        positive_indices = rng.permutation(np.flatnonzero(slides.labels == label))[: MAX_SLIDE_COUNT // 2]
        negative_indices = rng.permutation(np.flatnonzero(slides.labels != label))[: MAX_SLIDE_COUNT // 2]
        positive_bags = Bags(bags.tiles[positive_indices], bags.counts[positive_indices])
        negative_bags = Bags(bags.tiles[negative_indices], bags.counts[negative_indices])
        directions.append(_find_class_direction(positive_bags, negative_bags, rng))
    return np.stack(directions, axis=1)


def _find_class_direction(positive_bags: Bags, negative_bags: Bags, rng: np.random.Generator) -> FloatArray:
    negative_tiles = negative_bags.tiles[negative_bags.counts > 0]
    mean = negative_tiles.mean(axis=0)
    covariance = (negative_tiles - mean).T @ (negative_tiles - mean) / len(negative_tiles)
    covariance += SHRINKAGE * np.eye(len(mean), dtype=np.float32)
    inverse_covariance = np.linalg.inv(covariance)
    top_count = min(TOP_TILE_COUNT, positive_bags.counts.shape[1])

    def score_tiles(bags: Bags, directions: FloatArray) -> FloatArray:
        return np.where(bags.counts[..., None] > 0, bags.tiles @ directions, -np.inf)

    def compute_separation(directions: FloatArray) -> FloatArray:
        positive_scores = score_tiles(positive_bags, directions).max(axis=1)
        negative_scores = score_tiles(negative_bags, directions).max(axis=1)
        pooled_deviation = np.sqrt(positive_scores.var(axis=0) + negative_scores.var(axis=0) + 1e-9)
        return (positive_scores.mean(axis=0) - negative_scores.mean(axis=0)) / pooled_deviation

    exemplars = rng.permutation(positive_bags.tiles[positive_bags.counts > 0])[:EXEMPLAR_COUNT]
    directions = inverse_covariance @ (exemplars - mean).T
    directions = directions[:, np.argsort(-compute_separation(directions))[:CANDIDATE_COUNT]]
    bag_indices = np.arange(len(positive_bags.tiles))[:, None, None]
    for _ in range(REFINEMENT_COUNT):
        top_indices = np.argpartition(-score_tiles(positive_bags, directions), top_count - 1, axis=1)[:, :top_count]
        is_tile = positive_bags.counts[bag_indices, top_indices][..., None] > 0
        top_means = positive_bags.tiles[bag_indices, top_indices].mean(axis=(0, 1), where=is_tile)
        directions = inverse_covariance @ (top_means - mean).T
    best_direction = directions[:, compute_separation(directions).argmax()]
    return best_direction / np.sqrt(best_direction @ covariance @ best_direction + 1e-12)
