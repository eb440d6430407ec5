"""One-to-one matching of point annotations to detected cells."""

import numpy as np
from numpy.typing import NDArray


def match_points(points: NDArray[np.float64], centres: NDArray[np.float64], max_distance: float) -> NDArray[np.intp]:
    """Return the index in `centres` of each point's match within `max_distance`, or -1.

    The matching maximises the number of pairs first, and then minimises their total distance.
    """
    # Deferred: only annotations need these imports, which take as long as detecting the cells in a photo.
    from scipy.sparse import coo_array, eye_array, hstack
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching
    from scipy.spatial import KDTree

    if not (len(points) and len(centres)):
        return np.full(len(points), -1)
    pairs = KDTree(points).sparse_distance_matrix(KDTree(centres), max_distance, output_type="ndarray")
    # Costs start at 1, because 0 means no edge. An expensive dummy for each point makes a full matching possible.
    costs = coo_array((1 + pairs["v"] / max_distance, (pairs["i"], pairs["j"])), shape=(len(points), len(centres)))
    _, matches = min_weight_full_bipartite_matching(hstack([costs, 100 * eye_array(len(points))]).tocsr())
    return np.where(matches < len(centres), matches, -1)
