"""Measurements beyond `Cells.stains`: further fluorescence channels, and compartments around the nucleus."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from histozoo.cells.contours import Cells
from histozoo.cells.staining import OPTICAL_DENSITIES, RELATIVE_RING_WIDTH, compute_stain_means, rasterize_cells
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.slides.slide import TileDecodeError

DAB = "DAB"
MEMBRANE_WIDTH_UM = 0.5
MEMBRANE_SECTOR_COUNT = 12

type IntensityKey = tuple[str, str]
"""A compartment, and DAB or a fluorescence channel."""


class Expansion(NamedTuple):
    """The compartments to measure in an expansion of each nucleus, which ends halfway to its neighbours."""

    compartments: tuple[str, ...]
    distance_um: float


def list_signals(slide: CalibratedSlide) -> list[str]:
    """Return the names of all fluorescence channels, the selected ones first, or for brightfield DAB."""
    return [*slide.glow.names, *slide.glow.other_names] if slide.glow else [DAB]


def get_intensities(slide: CalibratedSlide, cells: Cells, expansion: Expansion) -> dict[IntensityKey, np.ndarray]:
    """Return each signal in each compartment, for `cells` from `measure_compartments`."""
    keys = [(compartment, name) for compartment in ("nucleus", "ring") for name in list_signals(slide)]
    stain_columns = {name: index for index, name in enumerate(slide.channels)} or {DAB: 2}
    extra_keys = [key for key in keys if key[1] not in stain_columns]
    expansion_keys = [(compartment, name) for compartment in expansion.compartments for name in list_signals(slide)]
    extra_keys += expansion_keys
    columns = dict(zip(extra_keys, cells.intensities.reshape(len(cells), len(extra_keys)).T, strict=True))
    for name, index in stain_columns.items():
        columns["nucleus", name] = cells.stains[:, index]
        columns["ring", name] = cells.stains[:, index + 3]
    return {key: columns[key] for key in keys + expansion_keys}


def measure_compartments(
    slide: CalibratedSlide,
    cells: Cells,
    diameter: float,
    expansion: Expansion,
    neighbours: Cells | None = None,
    on_decode_error: Callable[[TileDecodeError], None] = lambda _: None,
) -> Cells:
    """Return `cells` with their `intensities`. They should be close together, since one read covers them all.

    `neighbours` are not measured, but limit the expansion of `cells`.
    """
    other_level = slide.glow.other_values if slide.glow else None
    column_count = len(expansion.compartments) * len(list_signals(slide))
    column_count += 2 * len(slide.glow.other_names) if slide.glow else 0
    if not (column_count and len(cells)):
        return replace(cells, intensities=np.empty((len(cells), column_count), np.float32))
    mpp = slide.mpp or 1
    level = slide.glow.values[0] if slide.glow else slide.measurement_view.coarsest_level(MEMBRANE_WIDTH_UM / mpp)
    scale = slide.downsample(level)[1]
    distance_px = expansion.distance_um / mpp / scale if expansion.compartments else 0
    margin = max(distance_px, RELATIVE_RING_WIDTH * diameter / scale) + 1
    all_cells = Cells.concatenate([cells, neighbours]) if neighbours else cells
    labels, (top, left) = rasterize_cells(all_cells, level.size, scale, margin)
    window = top, left, labels.shape[0], labels.shape[1]
    other_pixels = other_level.read(*window, on_decode_error) if other_level else None
    columns = list[np.ndarray]()
    if other_pixels is not None:
        means = compute_stain_means(other_pixels, labels, diameter / scale, None)
        means = np.pad(means, ((0, len(all_cells) + 1 - len(means)), (0, 0)), constant_values=np.nan)[1:]
        for compartment_means in np.hsplit(means, 2):
            columns.extend(compartment_means.T[: other_pixels.shape[2]])
    if expansion.compartments:
        pixels = level.read(*window, on_decode_error)
        planes: list[np.ndarray]
        if slide.glow:
            planes = [plane for part in (pixels, other_pixels) if part is not None for plane in np.moveaxis(part, 2, 0)]
        else:
            dab_weights = np.linalg.inv(slide.calibration.stain_vectors)[:, 2].astype(np.float32)
            planes = [np.maximum(OPTICAL_DENSITIES[pixels] @ dab_weights, 0)]
        centres = all_cells.centres / scale - (left, top) - 0.5
        shell_width_px = max(MEMBRANE_WIDTH_UM / mpp / scale, 1)
        for measure in _iter_measures(labels, centres, expansion.compartments, distance_px, shell_width_px):
            columns.extend(map(measure, planes))
    return replace(cells, intensities=np.stack(columns, axis=1)[: len(cells)].astype(np.float32))


def _iter_measures(
    labels: NDArray[np.int32], centres: np.ndarray, compartments: tuple[str, ...], distance: float, shell_width: float
) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    """Yield a function for each of `compartments`, from an image plane to each cell's value. Lengths are in pixels."""
    from scipy.ndimage import distance_transform_edt

    cell_count = len(centres)
    distances, (rows, columns) = distance_transform_edt(labels == 0, return_indices=True)
    cell_indices = labels[rows, columns] - 1
    distance = max(distance, 1)
    is_in_cell = (distances <= distance) & (cell_indices >= 0)
    for compartment in compartments:
        mask = is_in_cell if compartment == "cell" else is_in_cell & (labels == 0)
        bins = cell_indices[mask].astype(np.intp)
        if compartment != "membrane":
            yield partial(_compute_bin_means, mask, bins, cell_count)
            continue
        y, x = np.nonzero(mask)
        turns = np.arctan2(y - centres[bins, 1], x - centres[bins, 0]) / (2 * np.pi)
        sectors = np.floor(turns * MEMBRANE_SECTOR_COUNT).astype(np.intp) % MEMBRANE_SECTOR_COUNT
        shells = ((distances[mask] - 1) / shell_width).astype(np.intp)
        shape = cell_count, MEMBRANE_SECTOR_COUNT, int(distance / shell_width) + 1
        yield partial(_compute_membrane_values, mask, np.ravel_multi_index((bins, sectors, shells), shape), shape)


def _compute_bin_means(mask: np.ndarray, bins: np.ndarray, bin_count: int, plane: np.ndarray) -> np.ndarray:
    """Return the mean of `plane` in each bin, or NaN for an empty one. `bins` has an entry for each pixel in `mask`."""
    sums: np.ndarray = np.bincount(bins, plane[mask], bin_count)
    with np.errstate(invalid="ignore"):
        return np.asarray(sums / np.bincount(bins, minlength=bin_count))


def _compute_membrane_values(
    mask: np.ndarray, bins: np.ndarray, shape: tuple[int, int, int], plane: np.ndarray
) -> np.ndarray:
    """Return the median over sectors of the most intense shell. `shape` is the number of cells, sectors and shells.

    The maximum finds a membrane at any distance, and the median ignores that of a positive neighbour on one side.
    """
    means = _compute_bin_means(mask, bins, int(np.prod(shape)), plane).reshape(shape)
    peaks = np.ma.masked_invalid(np.fmax.reduce(means, axis=2))
    return np.asarray(np.ma.median(peaks, axis=1).filled(np.nan))
