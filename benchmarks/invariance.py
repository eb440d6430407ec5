"""How much the results of `detect` change with the illumination, the exposure and the size of the field."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import histozoo
import numpy as np
import tifffile
from PIL import Image
from protocols import parse_arguments

# Each dataset's glob pattern, its pixel size in um, and the stride with which its images are sampled.
BRIGHTFIELD_DATASETS = [
    ("ki67/*.jpg", 0.25, 1),
    ("monuseg/*.jpg", 0.25, 1),
    ("nissl/images/*", 0.346, 1),
    ("brca-m2c/*.jpg", 0.5, 9),
]
FLUORESCENCE_DATASETS = [("dsb2018/images/*", None, 20), ("bitdepth/images/*", None, 7)]

type Transform = Callable[[np.ndarray], list[np.ndarray]]


def build_gain_transform(*gains: float) -> Transform:
    return lambda pixels: [(pixels * np.array(gains)).round().astype(np.uint8)]


def split_into_fields(pixels: np.ndarray) -> list[np.ndarray]:
    return [field for band in np.array_split(pixels, 4) for field in np.array_split(band, 4, axis=1)]


def measure_cells(images: list[np.ndarray], mpp: float | None) -> list[float]:
    """Return the cell count that densities use, the area in px, and the fraction of DAB-positive cells."""
    with tempfile.TemporaryDirectory() as directory:
        for index, pixels in enumerate(images):
            tifffile.imwrite(Path(directory, f"field{index}.tif"), pixels)
        summaries = histozoo.detect(directory, Path(directory, "results"), mpp=mpp, workers=1)
    count = sum(summary.classes["cell"].density_count for summary in summaries)
    return [count, sum(summary.area_px for summary in summaries), summaries[0].dab_positive_share or 0]


def compare_transforms(
    data_directory: Path, pattern: str, mpp: float | None, step: int, transforms: dict[str, Transform]
) -> None:
    mode = "RGB" if mpp else "L"
    images = [np.asarray(Image.open(path).convert(mode)) for path in sorted(data_directory.glob(pattern))[::step]]
    expected = np.array([measure_cells([pixels], mpp) for pixels in images])
    for name, transform in transforms.items():
        actual = np.array([measure_cells(transform(pixels), mpp) for pixels in images])
        errors = (actual[:, 0] / actual[:, 1]) / (expected[:, 0] / expected[:, 1]) - 1
        pooled_error = (actual[:, 0].sum() / actual[:, 1].sum()) / (expected[:, 0].sum() / expected[:, 1].sum()) - 1
        text = f"{pattern} ({len(images)}), {name}: density {pooled_error:+.1%}"
        text += f", per image median {np.median(abs(errors)):.1%} and maximum {abs(errors).max():.1%}"
        if transform is not split_into_fields and expected[:, 2].any():
            text += f"; DAB-positive fraction by at most {abs(actual[:, 2] - expected[:, 2]).max():.1%}"
        print(text, flush=True)


def main() -> None:
    data_directory = parse_arguments(__doc__).data
    for dataset in BRIGHTFIELD_DATASETS:
        transforms = {
            "warm": build_gain_transform(1, 0.95, 0.8),
            "dim": build_gain_transform(0.7),
            "4 x 4": split_into_fields,
        }
        compare_transforms(data_directory, *dataset, transforms)
    for dataset in FLUORESCENCE_DATASETS:
        compare_transforms(
            data_directory, *dataset, {"1/8": build_gain_transform(1 / 8), "1/16": build_gain_transform(1 / 16)}
        )


if __name__ == "__main__":
    main()
