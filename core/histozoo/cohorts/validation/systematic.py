"""Systematic random sampling of frames with unequal probabilities (Madow, Ann. Math. Stat. 20:333, 1949)."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray


def allocate_frames(sizes: Sequence[int], animals: Sequence[Hashable], count: int) -> NDArray[np.float64]:
    """Return each slide's sampling probability, which gives each animal an equal part of `count` frames.

    `sizes` has the number of frames on each slide. An animal with too few frames has all of them sampled.
    """
    animal_sizes = Counter[Hashable]()
    for animal, size in zip(animals, sizes, strict=True):
        animal_sizes[animal] += size
    probabilities = {}
    remaining_count = float(count)
    ascending_sizes = sorted(animal_sizes.items(), key=lambda entry: entry[1])
    for rank, (animal, size) in enumerate(ascending_sizes):
        quota = min(remaining_count / (len(ascending_sizes) - rank), size)
        probabilities[animal] = quota / max(size, 1)
        remaining_count -= quota
    return np.array([probabilities[animal] for animal in animals])


def draw_systematic_sample(
    sizes: Sequence[int], probabilities: NDArray[np.float64], rng: np.random.Generator
) -> list[NDArray[np.intp]]:
    """Return the sampled indices on each slide. Slides must be in the order of their groups and animals."""
    edges = np.r_[0, np.cumsum(probabilities * sizes)].round(9)
    positions = np.arange(rng.random(), edges[-1])
    samples = []
    for size, probability, start, stop in zip(sizes, probabilities, edges[:-1], edges[1:], strict=True):
        offsets = positions[(positions >= start) & (positions < stop)] - start
        # Each slide has its own random start, or equally large photos could all be sampled in the same corner.
        samples.append(((offsets // probability).astype(np.intp) + rng.integers(max(size, 1))) % max(size, 1))
    return samples
