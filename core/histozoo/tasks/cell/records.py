"""The rows of `cells.csv` and the GeoJSON features of a batch of cells, which any thread or process can format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from histozoo.annotations.writing import EncodedFeatures, FeatureEncoder
from histozoo.cells.contours import Cells
from histozoo.results.columns import format_prediction_rows
from histozoo.results.measurements import Measurement, iter_qupath_measurements, measure_shapes
from histozoo.utils.colours import Colour
from histozoo.utils.files import format_csv_rows


@dataclass(frozen=True)
class CellRecords:
    first_index: int
    """The number of cells in earlier batches."""
    cells: Cells
    probabilities: np.ndarray
    ood_scores: np.ndarray
    classes: Sequence[tuple[str, Colour] | None]
    """The name and the colour of each cell's class in QuPath."""
    region_names: Sequence[str]
    measurements: Mapping[str, Measurement]
    """All but those of `measure_shapes`."""
    last_columns: Sequence[Sequence[object]]


@dataclass(frozen=True)
class RecordFormatter:
    class_names: Sequence[str]
    ood_threshold: float | None
    mpp: float | None
    encoder: FeatureEncoder

    def format_records(self, records: CellRecords) -> tuple[str, EncodedFeatures]:
        cells = records.cells
        measurements = {**measure_shapes(cells, self.mpp), **records.measurements}
        boxes = np.c_[cells.centres, (cells.bounds[:, 2:] - cells.bounds[:, :2]).round(2)].tolist()
        results = format_prediction_rows(
            self.class_names, records.probabilities, records.ood_scores, self.ood_threshold
        )
        columns: list[Sequence[object]] = [measurement.to_list() for measurement in measurements.values()]
        columns = [*insert_region(columns, records.region_names), *records.last_columns]
        rows = ([*box, *result, *values] for box, result, *values in zip(boxes, results, *columns, strict=True))

        score_names = [*(f"Probability: {name}" for name in self.class_names), "Unfamiliarity"]
        scores = np.c_[records.probabilities, records.ood_scores].astype(float).round(4).T
        score_measurements = map(Measurement, score_names, scores, strict=True)
        qupath_values = iter_qupath_measurements([*measurements.values(), *score_measurements])
        properties = map(format_detection_properties, records.classes, qupath_values, strict=True)
        return format_csv_rows(rows), self.encoder.encode_features(records.first_index, cells.polygons(), properties)


def format_detection_properties(
    cell_class: tuple[str, Colour] | None, measurements: dict[str, float]
) -> dict[str, object]:
    """Return the GeoJSON properties of a QuPath detection. `cell_class` is the name and the colour of its class."""
    classification = {"classification": {"name": cell_class[0], "color": cell_class[1]}} if cell_class else {}
    return {"objectType": "detection", **classification, "measurements": measurements}


def insert_region[Value](measurements: list[Value], region: Value) -> list[Value]:
    """Insert `region` after the two area columns of `measurements`."""
    return [*measurements[:2], region, *measurements[2:]]
