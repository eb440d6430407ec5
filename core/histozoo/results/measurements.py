"""The measurements of each cell. A new measurement is an entry in `measure_shapes` or `measure_signals`."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from histozoo.cells.contours import Cells
from histozoo.results.scoring import CellScorer

type Column = tuple[str | None, np.ndarray, int]  # the name in QuPath, the values, and the number of decimals


class Measurement(NamedTuple):
    qupath_name: str | None
    """The measurement's name in QuPath, or None if it is not exported."""
    values: NDArray[np.float64]
    """Rounded. A value that is not finite is missing."""

    def to_list(self) -> list[float | None]:
        return np.where(np.isfinite(self.values), self.values.astype(object), np.array(None)).tolist()


def measure_cells(cells: Cells, scorer: CellScorer) -> dict[str, Measurement]:
    """Return the measurements by their columns in `cells.csv`."""
    return measure_shapes(cells, scorer.slide.mpp) | measure_signals(cells, scorer)


def measure_shapes(cells: Cells, mpp: float | None) -> dict[str, Measurement]:
    polygons = cells.polygons()
    pixel_size_um = mpp or np.nan
    areas = shapely.area(polygons)
    perimeters = shapely.length(polygons)
    columns: dict[str, Column] = {
        "area": (None if mpp else "Area px^2", areas, 2),
        "area_um2": ("Area \u00b5m^2", areas * pixel_size_um**2, 2),
        "perimeter": (None if mpp else "Perimeter px", perimeters, 2),
        "perimeter_um": ("Perimeter \u00b5m", perimeters * pixel_size_um, 2),
        "circularity": ("Circularity", 4 * np.pi * areas / perimeters**2, 3),
        "eccentricity": ("Eccentricity", _compute_eccentricities(cells), 3),
    }
    return _round_columns(columns)


def measure_signals(cells: Cells, scorer: CellScorer) -> dict[str, Measurement]:
    """Return the measurements of the stains, or for fluorescence of the channels."""
    columns: dict[str, Column] = {}
    grades = scorer.compute_grades(cells)
    if scorer.slide.glow:
        columns |= _get_intensity_columns(cells, scorer)
        for index, marker in enumerate(scorer.markers):
            columns[f"positive_{marker.name}"] = f"{marker.name} positive", grades[:, index], 0
    else:
        haematoxylin, _, dab, ring_haematoxylin, _, ring_dab = cells.stains.T
        columns |= {
            "haematoxylin_od": ("Haematoxylin OD mean", haematoxylin, 3),
            "dab_od": ("DAB OD mean", dab, 3),
            "ring_haematoxylin_od": ("Ring: Haematoxylin OD mean", ring_haematoxylin, 3),
            "ring_dab_od": ("Ring: DAB OD mean", ring_dab, 3),
            "dab_grade": ("DAB grade", grades[:, 0], 0),
        }
        for (compartment, _), values in scorer.get_intensities(cells).items():
            if compartment in scorer.expansion.compartments:
                columns[f"{compartment}_dab_od"] = f"{compartment.capitalize()}: DAB OD mean", values, 3
    return _round_columns(columns)


def _round_columns(columns: dict[str, Column]) -> dict[str, Measurement]:
    return {
        column: Measurement(qupath_name, values.astype(float).round(digits))
        for column, (qupath_name, values, digits) in columns.items()
    }


def sum_intensities(cells: Cells, scorer: CellScorer, rows: slice | np.ndarray) -> dict[str, tuple[float, int]]:
    """Return each intensity's sum and count over the cells in `rows`. A crowded cell may have no ring value."""
    selected_values = {
        name: values[rows].astype(float) for name, (_, values, _) in _get_intensity_columns(cells, scorer).items()
    }
    return {
        name: (float(np.nansum(values)), int(np.isfinite(values).sum())) for name, values in selected_values.items()
    }


def _get_intensity_columns(cells: Cells, scorer: CellScorer) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for (compartment, name), values in (scorer.get_intensities(cells) if scorer.slide.glow else {}).items():
        if compartment == "nucleus":
            columns[f"mean_{name}"] = f"{name} mean", values, 2
        else:
            columns[f"{compartment}_mean_{name}"] = f"{compartment.capitalize()}: {name} mean", values, 2
    return columns


def iter_qupath_measurements(measurements: Iterable[Measurement]) -> Iterator[dict[str, float]]:
    values_by_name = {entry.qupath_name: entry.to_list() for entry in measurements if entry.qupath_name}
    for row in zip(*values_by_name.values(), strict=True):
        yield {name: value for name, value in zip(values_by_name, row, strict=True) if value is not None}


def _compute_eccentricities(cells: Cells) -> NDArray[np.float64]:
    """Return the eccentricity of the ellipse with each cell's second moments."""
    minor_variances, major_variances = np.linalg.eigvalsh(cells.compute_covariances()).T
    return np.sqrt(1 - minor_variances / major_variances)
