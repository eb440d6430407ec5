"""Measurements on label images and point annotations."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

from histozoo.contract.fitting import MarkedImage
from histozoo.slides.slide import Pixels

type Points = NDArray[np.float64]
type Labels = NDArray[np.integer]
type Maps = NDArray[np.float32]


def find_points_without_contour(image: MarkedImage) -> Points:
    """Return the centres of the annotated cells that have no contour."""
    points = image.centres[get_values_at(image.outlines, image.centres) == 0]
    if not (len(points) and image.outlines.any()):
        return points
    # The centroid of a concave cell can lie outside its contour.
    return points[KDTree(measure_labels(image.outlines)[0]).query(points)[0] > 2]


def get_values_at[Value: np.generic](plane: NDArray[Value], points: Points) -> NDArray[Value]:
    """Return the values of `plane` at the (x, y) `points`, which are clamped to its bounds."""
    rows, columns = points[:, ::-1].astype(int).clip(0, np.subtract(plane.shape, 1)).T
    return plane[rows, columns]


def measure_labels(labels: Labels) -> tuple[Points, NDArray[np.intp]]:
    """Return the (x, y) centroids and the areas of the non-empty labels, in label order."""
    rows, columns = np.nonzero(labels)
    pixel_labels = labels[rows, columns]
    areas = np.bincount(pixel_labels)
    coordinate_sums = np.column_stack([np.bincount(pixel_labels, columns), np.bincount(pixel_labels, rows)])
    return coordinate_sums[areas > 0] / areas[areas > 0, None] + 0.5, areas[areas > 0]


def compute_area_ratios(
    annotated_labels: NDArray[np.integer], predicted_labels: NDArray[np.integer]
) -> NDArray[np.float64]:
    """Return the ratio of predicted to annotated area for each pair of cells with an IoU above 0.5."""
    overlap_mask = (annotated_labels > 0) & (predicted_labels > 0)
    annotated_areas = np.bincount(annotated_labels.ravel())
    predicted_areas = np.bincount(predicted_labels.ravel())
    pixel_codes = (
        annotated_labels[overlap_mask].astype(np.int64) * len(predicted_areas) + predicted_labels[overlap_mask]
    )
    pair_codes, intersections = np.unique(pixel_codes, return_counts=True)
    pair_annotated_areas = annotated_areas[pair_codes // len(predicted_areas)]
    pair_predicted_areas = predicted_areas[pair_codes % len(predicted_areas)]
    unions = pair_annotated_areas + pair_predicted_areas - intersections
    return (pair_predicted_areas / pair_annotated_areas)[intersections > unions / 2]


def downsample_pixels(pixels: Pixels, downsample: float) -> Pixels:
    """Downsample by exactly the factor `downsample`. Less than one output pixel is cropped at the right and bottom."""
    size = np.maximum(np.divide(pixels.shape[1::-1], downsample).astype(int), 1)
    ends = np.minimum(size * downsample, pixels.shape[1::-1])
    return np.asarray(
        Image.fromarray(pixels).resize(size.tolist(), Image.Resampling.BILINEAR, (0, 0, ends[0], ends[1]))
    )
