"""The target maps of the network, and their per-pixel loss weights."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from histozoo.builtin.detectors.unet.labels import Labels, Maps, Points

RELATIVE_PEAK_SIGMA = 0.8  # relative to the standard deviation of a cell's pixel coordinates
MIN_PEAK_SIGMA_PX = 1.5
POINT_PEAK_SIGMA_PX = 3.5  # for point annotations; the value for a cell of typical size
POINT_INNER_RADIUS_PX = 5  # pixels this close to a point annotation belong to its cell
POINT_OUTER_RADIUS_PX = 18  # pixels farther from a point annotation do not belong to its cell
CONTACT_VALUE = 0.3  # the value of the inside map where two cells touch


def compute_targets(
    labels: Labels, points: Points, annotated_mask: NDArray[np.bool_], prior_inside_map: Maps | None
) -> tuple[Maps, Maps]:
    """Return the centre and inside maps, and their loss weights, each as `[2, H, W]`.

    `points` are the cells without a contour. Their shape is unknown, so around them the inside target follows
    `prior_inside_map`, the network's prediction before fine-tuning.
    """
    centre_map = _compute_centre_map(labels)
    inside_map = _compute_inside_map(labels)
    loss_mask = annotated_mask | (labels > 0)
    if len(points):
        assert prior_inside_map is not None
        distance = _compute_distance_map(points, labels.shape)
        centre_map = np.maximum(
            centre_map, np.exp(-0.5 * (np.minimum(distance, POINT_OUTER_RADIUS_PX) / POINT_PEAK_SIGMA_PX) ** 2)
        )
        point_inside_map = np.maximum(
            prior_inside_map * (distance < POINT_OUTER_RADIUS_PX),
            (0.5 + (POINT_INNER_RADIUS_PX - distance) / 3).clip(0, 1),
        )
        inside_map = np.where(labels > 0, inside_map, np.maximum(inside_map, point_inside_map))
        loss_mask |= distance < POINT_INNER_RADIUS_PX
    return np.stack([centre_map, inside_map], dtype=np.float32), np.stack([loss_mask, loss_mask], dtype=np.float32)


def apply_gaussian_blur(plane: np.ndarray, sigma: float) -> Maps:
    return ndimage.gaussian_filter(plane.astype(np.float32), sigma, truncate=2)


def _compute_centre_map(labels: Labels) -> Maps:
    """Return a Gaussian peak for each cell, with its covariance: an elongated cell's centre is uncertain lengthwise.

    A cell cut by the crop's edge uses the centroid of its visible part, as it would at the edge of an image.
    """
    rows, columns = np.nonzero(labels)
    pixel_labels = labels[rows, columns]
    areas = np.bincount(pixel_labels)[pixel_labels]

    def compute_cell_mean(values: NDArray[np.floating | np.integer]) -> NDArray[np.float64]:
        return np.bincount(pixel_labels, values)[pixel_labels] / areas

    x = columns - compute_cell_mean(columns)
    y = rows - compute_cell_mean(rows)
    variance_x = RELATIVE_PEAK_SIGMA**2 * compute_cell_mean(x * x) + MIN_PEAK_SIGMA_PX**2
    variance_y = RELATIVE_PEAK_SIGMA**2 * compute_cell_mean(y * y) + MIN_PEAK_SIGMA_PX**2
    covariance = RELATIVE_PEAK_SIGMA**2 * compute_cell_mean(x * y)
    determinant = variance_x * variance_y - covariance**2
    centre_map = np.zeros(labels.shape, np.float32)
    centre_map[rows, columns] = np.exp(
        -0.5 * (variance_y * x * x - 2 * covariance * x * y + variance_x * y * y) / determinant
    )
    return centre_map


def _compute_inside_map(labels: Labels) -> Maps:
    """Return a smoothed foreground mask, which is 0.5 on a border with the background and dips where cells touch."""
    inside_map = (labels > 0).astype(np.float32)
    for label_view, map_view in ((labels, inside_map), (labels.T, inside_map.T)):
        is_contact = (label_view[1:] != label_view[:-1]) & (label_view[1:] > 0) & (label_view[:-1] > 0)
        map_view[1:][is_contact] = map_view[:-1][is_contact] = CONTACT_VALUE
    return apply_gaussian_blur(inside_map, 1)


def _compute_distance_map(points: Points, shape: tuple[int, ...]) -> Maps:
    squared_x, squared_y = (
        (np.arange(size) + 0.5 - points[:, [axis]]).astype(np.float32) ** 2 for axis, size in enumerate(shape[::-1])
    )
    return np.sqrt((squared_y[:, :, None] + squared_x[:, None, :]).min(axis=0))
