"""Measure the mean of each stain or fluorescence channel in and around each cell."""

import numpy as np
from numpy.typing import NDArray

from histozoo.cells.contours import SUBPIXELS_PER_PIXEL, Cells
from histozoo.cells.rasterize import rasterize_rings
from histozoo.slides.calibration.image import REFERENCE_LEVEL, CalibratedSlide
from histozoo.slides.colour.stain_vectors import StainVectors
from histozoo.slides.slide import Pixels
from histozoo.utils.geometry import Size

RELATIVE_RING_WIDTH = 0.25  # in cell diameters
MIN_DIAMETER_PX = 16
PIXELS_PER_BAND = 2**17  # so that a band fits in the CPU cache
OPTICAL_DENSITIES = -np.log10(np.arange(256).clip(1) / REFERENCE_LEVEL).astype(np.float32)


def compute_ring_width(diameter: float) -> int:
    return max(round(RELATIVE_RING_WIDTH * diameter), 1)


def compute_stain_means(
    pixels: Pixels, labels: NDArray[np.integer], diameter: float, stain_vectors: StainVectors | None
) -> NDArray[np.float32]:
    """Return a row of `Cells.stains` for each label, starting at 0. Rings exclude other cells and their rings.

    `pixels` must be balanced to the reference white. Without `stain_vectors`, their raw values are averaged.
    """
    unmixing_matrix = np.linalg.inv(stain_vectors).T.astype(np.float32) if stain_vectors else None
    label_count = int(labels.max()) + 1
    labels = labels.astype(np.min_scalar_type(2 * label_count))
    # The compartment is 2 * label inside a cell, and 2 * label + 1 in its ring.
    compartments = 2 * _expand_labels(labels, compute_ring_width(diameter)) + (labels == 0)
    totals = np.zeros((1 + max(pixels.shape[2], 3), 2 * label_count))  # the pixel count and each stain's sum
    band_height = max(PIXELS_PER_BAND // labels.shape[1], 1)
    for top in range(0, len(labels), band_height):
        band = slice(top, top + band_height)
        pixel_indices = np.flatnonzero(compartments[band] > 1)
        pixel_compartments = compartments[band].take(pixel_indices)
        values = pixels[band].reshape(-1, pixels.shape[2]).take(pixel_indices, axis=0)
        if unmixing_matrix is None:
            densities = values.T.astype(float)
        else:
            densities = np.maximum(unmixing_matrix @ OPTICAL_DENSITIES.take(values).T, 0)
        # Summing each run of pixels first reduces the input of `bincount` tenfold.
        run_starts = np.flatnonzero(
            np.r_[pixel_compartments[:1] > 1, pixel_compartments[1:] != pixel_compartments[:-1]]
        )
        run_compartments = pixel_compartments[run_starts].astype(np.intp)
        run_lengths = np.diff(run_starts, append=len(pixel_indices))
        run_sums = np.add.reduceat(densities, run_starts, axis=1)
        for total, run_values in zip(totals, [run_lengths, *run_sums], strict=False):
            total += np.bincount(run_compartments, run_values, 2 * label_count)
    with np.errstate(invalid="ignore"):
        return (totals[1:] / totals[0]).T.reshape(label_count, -1).astype(np.float32)


def measure_contour_stains(slide: CalibratedSlide, cells: Cells, diameter: float) -> NDArray[np.float32]:
    """Return `Cells.stains` by rasterising the contours. `cells` should be close together: one read covers them all."""
    level = slide.glow.values[0] if slide.glow else slide.measurement_view.coarsest_level(diameter / MIN_DIAMETER_PX)
    scale = slide.downsample(level)[1]
    labels, (top, left) = rasterize_cells(cells, level.size, scale, RELATIVE_RING_WIDTH * diameter / scale + 1)
    pixels = level.read(top, left, labels.shape[0], labels.shape[1], lambda _: None)
    stain_vectors = None if slide.glow else slide.calibration.stain_vectors
    means = compute_stain_means(pixels, labels, diameter / scale, stain_vectors)
    return np.pad(means, ((0, len(cells) + 1 - len(means)), (0, 0)), constant_values=np.nan)[1:]


def rasterize_cells(cells: Cells, level_size: Size, scale: float, margin: float) -> tuple[NDArray[np.int32], Size]:
    """Return the label image of `cells` with a `margin` in level pixels, and its top and left in the level.

    `scale` is the level's downsampling factor, and each label is the cell's index plus 1.
    """
    vertices = cells.corners / SUBPIXELS_PER_PIXEL / scale
    vertices_yx = vertices[:, ::-1]
    origin = np.clip(vertices_yx.min(axis=0) - margin, 0, np.subtract(level_size, 1)).astype(int)
    top, left = origin.tolist()
    height, width = (np.ceil(vertices_yx.max(axis=0) + margin).clip(origin + 1, level_size) - origin).astype(int)
    labels = np.zeros((height, width), np.int32)
    cell_indices, pixel_indices = rasterize_rings(
        vertices - (left, top) - 0.5, cells.vertex_cell_indices, (height, width)
    )
    np.maximum.at(labels.ravel(), pixel_indices, cell_indices.astype(np.int32) + 1)
    return labels, (top, left)


def _expand_labels(labels: NDArray[np.integer], distance_px: int) -> NDArray[np.integer]:
    """Dilate alternately by a cross and a square, which approximates a disc far faster than a distance transform."""
    for step in range(distance_px):
        dilated_labels = labels.copy()
        for orient in (np.asarray, np.transpose):
            target = orient(dilated_labels)
            source = orient(labels if step % 2 == 0 else dilated_labels.copy())
            np.maximum(target[1:], source[:-1], out=target[1:])
            np.maximum(target[:-1], source[1:], out=target[:-1])
        labels = labels + dilated_labels * (labels == 0)
    return labels
