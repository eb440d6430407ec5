"""In-memory bags of a few hundred tiles for each slide, resampled from all tiles during training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.preprocessing import StandardScaler
from sklearn.utils.extmath import randomized_svd

from histozoo import graph
from histozoo.contract.fitting import FloatArray, IntArray, TrainingSlides

MAX_COMPONENT_COUNT = 64
PROJECTION_TILE_COUNT = 8000
SHRINKAGE = 0.3  # keeps whitening from amplifying noise
BAG_SIZE = 256
RESAMPLING_ROUND_COUNT = 2


@dataclass(frozen=True)
class Projection:
    """A projection onto whitened principal components, in which rare tiles stand out from the common variation."""

    mean: FloatArray
    matrix: FloatArray

    @classmethod
    def from_slides(cls, slides: TrainingSlides, rng: np.random.Generator) -> Self:
        tiles_per_slide = max(PROJECTION_TILE_COUNT // len(slides), 1)
        sample = np.concatenate(
            [_sample_tiles(slides, slide_index, tiles_per_slide, rng) for slide_index in range(len(slides))]
        )
        scaler = StandardScaler().fit(sample)
        component_count = min(MAX_COMPONENT_COUNT, *sample.shape)
        _, singular_values, components = randomized_svd(
            scaler.transform(sample), component_count, n_iter=2, random_state=0
        )
        matrix = components.T / np.sqrt(np.square(singular_values) / len(sample) + SHRINKAGE) / scaler.scale_[:, None]
        return cls(scaler.mean_.astype(np.float32), matrix.astype(np.float32))

    def __call__[Values: (FloatArray, graph.Array)](self, features: Values) -> Values:
        return (features - self.mean) @ self.matrix


@dataclass(frozen=True)
class Bags:
    tiles: FloatArray
    """`[slides, tiles, components]`."""
    counts: FloatArray
    """`[slides, tiles]`: the number of the slide's tiles that each sampled tile represents, or 0 for padding."""


def train_on_bags(
    slides: TrainingSlides,
    projection: Projection,
    train_round: Callable[[Bags, bool], None],
    score_tiles: Callable[[FloatArray], FloatArray],
    rng: np.random.Generator,
) -> None:
    """Train on random tiles, and then on bags that include the top tiles in each column of `score_tiles`.

    `train_round` receives the bags and whether this is the first round.
    """
    bag_size = min(int(slides.counts.max()), BAG_SIZE)
    resampling_round_count = RESAMPLING_ROUND_COUNT if slides.counts.max() > bag_size else 0
    for round_index in range(1 + resampling_round_count):
        is_first_round = round_index == 0
        shape = len(slides), bag_size
        bags = Bags(np.zeros((*shape, projection.matrix.shape[1]), np.float32), np.zeros(shape, np.float32))
        for slide_index, tile_count in enumerate(slides.counts.tolist()):
            if not is_first_round and tile_count > bag_size:
                all_tiles = np.concatenate([projection(block) for block in slides.read(slide_index)])
                selected_rows, bags.counts[slide_index] = _select_top_and_random(score_tiles(all_tiles), bag_size, rng)
                bags.tiles[slide_index] = all_tiles[selected_rows]
            else:
                tiles = projection(_sample_tiles(slides, slide_index, bag_size, rng))
                bags.tiles[slide_index, : len(tiles)] = tiles
                bags.counts[slide_index, : len(tiles)] = tile_count / len(tiles)
        train_round(bags, is_first_round)


def run_adam(
    parameters: list[FloatArray],
    compute_gradients: Callable[[], list[FloatArray]],
    step_count: int,
    learning_rate: float,
) -> None:
    """Update `parameters` in place. Each array has one step size, so the penalty still favours strong components."""
    first_moments = [np.zeros_like(values) for values in parameters]
    second_moments = [0.0] * len(parameters)
    for step in range(1, step_count + 1):
        step_size = learning_rate * min(2.02 - 2 * step / step_count, 1) * np.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        for index, gradient in enumerate(compute_gradients()):
            first_moments[index] += 0.1 * (gradient - first_moments[index])
            second_moments[index] += 0.01 * (float(np.square(gradient).mean()) - second_moments[index])
            parameters[index] -= float(step_size / (np.sqrt(second_moments[index]) + 1e-9)) * first_moments[index]


def _sample_tiles(slides: TrainingSlides, slide_index: int, max_count: int, rng: np.random.Generator) -> FloatArray:
    tile_count = int(slides.counts[slide_index])
    selected_rows = np.sort(rng.choice(tile_count, min(max_count, tile_count), replace=False))
    start = 0
    tile_blocks = []
    for block in slides.read(slide_index):
        is_in_block = (selected_rows >= start) & (selected_rows < start + len(block))
        tile_blocks.append(block[selected_rows[is_in_block] - start])
        start += len(block)
    return np.concatenate(tile_blocks)


def _select_top_and_random(scores: FloatArray, bag_size: int, rng: np.random.Generator) -> tuple[IntArray, FloatArray]:
    """Fill up to half a bag with the top rows of each column of `scores`, and the remainder with random rows.

    Return the rows, and the number of tiles that each represents.
    """
    count_per_column = max(bag_size // 2 // scores.shape[1], 1)
    top_rows = np.unique(np.argpartition(-scores, count_per_column, axis=0)[:count_per_column])[: bag_size - 1]
    other_rows = np.delete(np.arange(len(scores)), top_rows)
    random_rows = rng.choice(other_rows, bag_size - len(top_rows), replace=False)
    random_counts = np.full(len(random_rows), len(other_rows) / len(random_rows))
    return np.r_[top_rows, random_rows], np.r_[np.ones(len(top_rows)), random_counts]
