"""The field with the most positive cells. A field is the circle around a cell that holds a fixed number of cells."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from histozoo.results.spatial_statistics import Hotspot
from histozoo.utils.processes import map_with_processes

MAX_CELLS_PER_TASK = 8192
MAX_GROUP_SIZE = 80
MAX_DISTANCES_PER_GROUP = 2**18
TOLERANCE_PX = 1e-6
# A field's score is its count times this, minus the index of its centre. Of equal fields, the first therefore wins.
SCORE_FACTOR = 2**40

type Points = NDArray[np.float64]
"""`[2, N]`: x and y."""
type Scores = NDArray[np.int64]
"""One for each population."""


class _Group(NamedTuple):
    """Neighbouring cells. Their fields all have some shared cells, and each has its nearest `candidates` too."""

    indices: NDArray[np.intp]
    points: Points
    shared_counts: NDArray[np.int64]
    """The number of positive cells among the shared ones, for each population."""
    candidates: Points
    candidate_flags: NDArray[np.bool_]
    """`[populations, candidates]`."""
    nearest_count: int
    """The number of candidates in each field."""


def find_hotspots(centres: NDArray[np.float64], is_positive: NDArray[np.bool_], field_size: int) -> list[Hotspot]:
    """Return the hotspot of each column of `is_positive`, which has a row for each of at least `field_size` `centres`.

    The result is that of trying every cell as the centre. Of cells at the same distance, a field takes the first.
    """
    points = np.ascontiguousarray(centres.T)
    zeros = np.zeros(is_positive.shape[1], np.int64)
    root = _Group(np.arange(len(centres)), points, zeros, points, np.ascontiguousarray(is_positive.T), field_size)
    best_scores = zeros.copy()
    tasks = ((group, best_scores.copy()) for group in _iter_subgroups(root, best_scores, MAX_CELLS_PER_TASK))
    for scores in map_with_processes(_search_group, tasks):
        np.maximum(best_scores, scores, out=best_scores)
    hotspots = []
    for score in best_scores.tolist():
        negated_count, index = divmod(-score, SCORE_FACTOR)
        distances = _compute_squared_distances(points[:, index, None], points)[0]
        radius = float(np.sqrt(np.partition(distances, field_size - 1)[field_size - 1]))
        x, y = centres[index].tolist()
        hotspots.append(Hotspot(share=-negated_count / field_size, cells=field_size, x=x, y=y, radius=round(radius, 2)))
    return hotspots


def _search_group(task: tuple[_Group, Scores]) -> Scores:
    """Return the maximum of the task's scores and of those of its group's fields."""
    root, best_scores = task
    for group in _iter_subgroups(root, best_scores, MAX_GROUP_SIZE, MAX_DISTANCES_PER_GROUP):
        is_selected = _select_nearest(group.points, group.candidates, group.nearest_count)
        counts = is_selected.astype(np.float32) @ group.candidate_flags.T.astype(np.float32)
        scores = (counts.astype(np.int64) + group.shared_counts) * SCORE_FACTOR - group.indices[:, None]
        np.maximum(best_scores, scores.max(axis=0), out=best_scores)
    return best_scores


def _iter_subgroups(root: _Group, best_scores: Scores, max_size: int, max_pairs: float = np.inf) -> Iterator[_Group]:
    """Bisect `root`, and yield the parts that may exceed `best_scores`, which the caller updates in place."""
    pending_groups = [root]
    while pending_groups:
        group = pending_groups.pop()
        lower = group.points.min(axis=1, keepdims=True)
        upper = group.points.max(axis=1, keepdims=True)
        group = _narrow_candidates(group, (lower + upper) / 2)
        max_counts = group.shared_counts + np.minimum(group.candidate_flags.sum(axis=1), group.nearest_count)
        if (max_counts * SCORE_FACTOR - group.indices.min() <= best_scores).all():
            continue
        size = len(group.indices)
        if size == 1 or (size <= max_size and size * group.candidates.shape[1] <= max_pairs):
            yield group
            continue
        order = group.points[(upper - lower).argmax()].argpartition(size // 2)
        for half in (order[size // 2 :], order[: size // 2]):
            pending_groups.append(group._replace(indices=group.indices[half], points=group.points.take(half, axis=1)))


def _narrow_candidates(group: _Group, midpoint: Points) -> _Group:
    """Remove the candidates that are in all of the group's fields, or in none."""
    distances = _compute_squared_distances(midpoint, group.candidates)[0]
    field_radius = np.partition(distances, group.nearest_count - 1)[group.nearest_count - 1] ** 0.5
    # By the triangle inequality, both a field's centre and its radius are within the group's radius of the midpoint's.
    margin = 2 * _compute_squared_distances(midpoint, group.points).max() ** 0.5 + TOLERANCE_PX
    is_shared = distances < max(field_radius - margin, 0) ** 2
    is_candidate = (distances <= (field_radius + margin) ** 2) & ~is_shared
    return group._replace(
        shared_counts=group.shared_counts + group.candidate_flags.compress(is_shared, axis=1).sum(axis=1),
        candidates=group.candidates.compress(is_candidate, axis=1),
        candidate_flags=group.candidate_flags.compress(is_candidate, axis=1),
        nearest_count=group.nearest_count - int(np.count_nonzero(is_shared)),
    )


def _compute_squared_distances(points: Points, candidates: Points) -> NDArray[np.float64]:
    distances: NDArray[np.float64] = np.subtract.outer(points[0], candidates[0])
    y_offsets = np.subtract.outer(points[1], candidates[1])
    distances *= distances
    y_offsets *= y_offsets
    distances += y_offsets
    return distances


def _select_nearest(points: Points, candidates: Points, count: int) -> NDArray[np.bool_]:
    """Return a `[points, candidates]` mask of the `count` nearest candidates of each point."""
    distances = _compute_squared_distances(points, candidates)
    max_distances = np.partition(distances, count - 1, axis=1)[:, count - 1 : count]
    is_selected: NDArray[np.bool_] = distances <= max_distances
    if np.count_nonzero(is_selected) > count * len(distances):
        is_tied = distances == max_distances
        excess_counts = is_selected.sum(axis=1, keepdims=True) - count
        is_selected &= ~is_tied | (is_tied[:, ::-1].cumsum(axis=1)[:, ::-1] > excess_counts)
    return is_selected
