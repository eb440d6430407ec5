"""Decode a detector's centre map and inside map into a label image."""

import numpy as np
from numpy.typing import NDArray

PEAK_RADIUS_PX = 3.5
SEED_RADIUS_PX = 2
RIDGE_LENGTH_PX = 14
DIRECTION_COUNT = 16
# (threshold of the inside map, growth in px). Cores grow first, so that touching cells meet at the map's minimum.
GROWTH_STAGES = ((0.8, 12), (0.5, 10))


def find_peaks(centre_map: NDArray[np.float32]) -> tuple[NDArray[np.intp], ...]:
    """Return the rows and columns of the peaks above 0.5, in raster order.

    A large cell often has several peaks. A peak is therefore kept only if, on every ray to a higher score, the odds
    first drop to half of its own.
    """
    scores = np.pad(centre_map, RIDGE_LENGTH_PX).ravel()
    width = centre_map.shape[1] + 2 * RIDGE_LENGTH_PX
    peaks = np.flatnonzero(scores > 0.5)
    # Adjacent pixels come first, since they eliminate the most candidates.
    for offset in (*_compute_disc_offsets(1, width), *_compute_disc_offsets(PEAK_RADIUS_PX, width)):
        is_higher = np.greater if offset < 0 else np.greater_equal  # ties go to the first pixel
        peaks = peaks.compress(is_higher(scores.take(peaks), scores.take(peaks + offset)))
    directions = np.exp(2j * np.pi * np.arange(DIRECTION_COUNT) / DIRECTION_COUNT)
    rays = np.outer(np.arange(2, RIDGE_LENGTH_PX + 1, 2), directions).round()
    peak_scores = scores.take(peaks)
    ray_scores = scores.take(np.add.outer((rays.imag * width + rays.real).astype(int), peaks))
    is_on_ridge = (ray_scores > peak_scores) & (np.minimum.accumulate(ray_scores) > peak_scores / (2 - peak_scores))
    peaks = peaks.compress(~is_on_ridge.any(axis=(0, 1)))
    return tuple(indices - RIDGE_LENGTH_PX for indices in np.divmod(peaks, width))


def decode_maps(maps: NDArray[np.float32]) -> NDArray[np.int32]:
    """Grow a label from each peak, in raster order. Unlike a watershed, growth is bounded, so blocks have no seams."""
    padding = SEED_RADIUS_PX + 1
    rows, columns = find_peaks(maps[0])
    inside_map = np.pad(maps[1], padding).ravel()
    width = maps.shape[2] + 2 * padding
    peaks = (rows + padding) * width + columns + padding
    labels = np.zeros(len(inside_map), np.int32)
    # Alternating 4- and 8-connectivity approximates a circle.
    neighbourhoods = (_compute_disc_offsets(1, width), _compute_disc_offsets(1.5, width))
    for offset in (*_compute_disc_offsets(SEED_RADIUS_PX, width), 0):
        labels[peaks + offset] = np.arange(1, len(peaks) + 1)
    for threshold, step_count in GROWTH_STAGES:
        frontier = np.flatnonzero(labels > 0)
        is_available = (inside_map > threshold) & (labels == 0)
        for step in range(step_count):
            frontier_parts = []
            for offset in neighbourhoods[step % 2]:
                neighbours = frontier + offset
                new_pixels = neighbours.compress(is_available.take(neighbours))
                frontier_parts.append(new_pixels)
                labels[new_pixels] = labels.take(new_pixels - offset)
                is_available[new_pixels] = False
            frontier = np.concatenate(frontier_parts)
    return labels.reshape(-1, width)[padding:-padding, padding:-padding]


def _compute_disc_offsets(radius: float, width: int) -> list[int]:
    """Return the offsets of all other pixels within `radius`, in a flattened image with rows of length `width`."""
    span = range(-int(radius), int(radius) + 1)
    return [y * width + x for y in span for x in span if 0 < x * x + y * y <= radius**2]
