"""The evidence for the default DAB threshold, and the error of the untrained Ki-67 index against manual counts."""

from pathlib import Path

import histozoo
import numpy as np
import pandas as pd
import shapely
from histozoo.cells.matching import match_points
from histozoo.options.shared import DEFAULT_DAB_THRESHOLDS
from PIL import Image
from protocols import parse_arguments

QUPATH_THRESHOLD = 0.2
OS_2_MPPS = {"OS-2-ndpi": 0.227, "OS-2-vsi": 0.346}
ENDONUKE_WIDTH_UM = 100
MAX_CROP_SIZE_PX = 1500
BANDWIDTH = 0.025  # in optical density
MAX_BLUE_DAB_RATIO = 0.6  # DAB over haematoxylin
MAX_MATCH_DISTANCE_PX = 16


def measure_nuclei(image: Path, mpp: float | None, output_directory: Path) -> pd.DataFrame:
    pixels = np.asarray(Image.open(image).convert("RGB"))[:MAX_CROP_SIZE_PX, :MAX_CROP_SIZE_PX]
    mpp = mpp or ENDONUKE_WIDTH_UM / pixels.shape[1]
    histozoo.detect(pixels, output_directory / image.stem, mpp=mpp, workers=1, overwrite=True)
    return pd.read_csv(output_directory / image.stem / "image/cells.csv")


def report_thresholds(data_directory: Path, output_directory: Path) -> None:
    """Print where the distribution of DAB separates negative from positive nuclei, in images without labels."""
    densities = np.arange(0.15, 0.4, BANDWIDTH)
    for name in (*OS_2_MPPS, "endonuke"):
        images = sorted(data_directory.glob(f"dab-unlabelled/{name}*.jpg"))
        cells = pd.concat(measure_nuclei(image, OS_2_MPPS.get(name), output_directory) for image in images)
        frequencies = np.exp(-0.5 * (np.subtract.outer(densities, cells["dab_od"].to_numpy()) / BANDWIDTH) ** 2)
        blue_densities = cells["dab_od"][cells["dab_od"] < MAX_BLUE_DAB_RATIO * cells["haematoxylin_od"]]
        print(
            f"{name}: histogram minimum at {densities[frequencies.sum(axis=1).argmin()]:.3f}; "
            f"{(blue_densities >= QUPATH_THRESHOLD).mean():.0%} of blue nuclei reach {QUPATH_THRESHOLD}, and "
            f"{(blue_densities >= DEFAULT_DAB_THRESHOLDS[0]).mean():.0%} reach {DEFAULT_DAB_THRESHOLDS[0]}"
        )


def report_index_errors(data_directory: Path, output_directory: Path) -> None:
    rows = []
    for summary in histozoo.detect(data_directory / "ki67", output_directory, mpp=0.25, workers=1, overwrite=True):
        cells = pd.read_csv(summary.folder / "cells.csv")
        annotations = list(histozoo.stream_annotations(Path(summary.slide).with_suffix(".geojson")))
        points, indices = shapely.get_coordinates([item.geometry for item in annotations], return_index=True)
        is_manual_positive = np.array([item.label == "positive" for item in annotations])[indices]
        matches = match_points(points, cells[["x", "y"]].to_numpy(), MAX_MATCH_DISTANCE_PX)
        for threshold in (QUPATH_THRESHOLD, DEFAULT_DAB_THRESHOLDS[0]):
            is_positive = cells["dab_od"].to_numpy() >= threshold
            error = is_positive.mean() - is_manual_positive.mean()
            grading_error = is_positive[matches[matches >= 0]].mean() - is_manual_positive[matches >= 0].mean()
            rows.append((threshold, 100 * error, 100 * grading_error))
    for threshold, fields in pd.DataFrame(rows, columns=["threshold", "error", "grading"]).groupby("threshold"):
        errors = fields["error"].abs()
        print(
            f"Threshold {threshold}: mean absolute error {errors.mean():.1f} points, largest {errors.max():.1f}, "
            f"{(errors <= 6).sum()} of {len(errors)} fields within 6; bias {fields['error'].mean():+.1f}, and "
            f"{fields['grading'].mean():+.1f} among matched cells"
        )


def main() -> None:
    arguments = parse_arguments(__doc__)
    report_thresholds(arguments.data, arguments.output / "thresholds")
    report_index_errors(arguments.data, arguments.output / "ki67")


if __name__ == "__main__":
    main()
