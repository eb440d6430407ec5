"""The IHC scoring demo, on simulated fields that resemble a nuclear and a membrane DAB stain."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from histozoo.inference.detect import detect
from histozoo.slides.colour.stain_vectors import DEFAULT_STAIN_VECTORS
from histozoo.slides.slide import Pixels
from histozoo.slides.writing import make_region_reader, write_slide
from histozoo.utils.files import open_csv_writer
from histozoo.utils.progress import Monitor

METHOD = None
FILES = ("ki67", "her2.tif", "animals.csv", "preview")
MPP = 0.5
FIELD_SIZE_PX = (320, 384)
CELL_SPACING_PX = 32
POSITIVE_FRACTIONS = {"control": 0.55, "treated": 0.2}
ANIMALS_PER_TREATMENT = 3


def run_demo(output_directory: Path, monitor: Monitor | None) -> Path:
    rng = np.random.default_rng(0)
    (output_directory / "ki67").mkdir(exist_ok=True)
    header = ["slide", "animal", "treatment", "true_positive_fraction"]
    with open_csv_writer(output_directory / "animals.csv", header) as append_rows:
        for number, treatment in enumerate(np.repeat(list(POSITIVE_FRACTIONS), ANIMALS_PER_TREATMENT).tolist(), 1):
            pixels, fraction = simulate_field(rng, POSITIVE_FRACTIONS[treatment], is_membrane=False)
            write_slide(output_directory / f"ki67/tumour{number}.tif", FIELD_SIZE_PX, make_region_reader(pixels), MPP)
            append_rows([[f"tumour{number}.tif", f"mouse {number}", treatment, round(fraction, 3)]])
    pixels, _ = simulate_field(rng, 0.5, is_membrane=True)
    write_slide(output_directory / "her2.tif", FIELD_SIZE_PX, make_region_reader(pixels), MPP)
    detect(
        output_directory / "ki67/tumour1.tif",
        output_directory / "preview",
        device="cpu",
        overwrite=True,
        monitor=monitor,
    )
    return output_directory / "preview/tumour1/overview.png"


def simulate_field(rng: np.random.Generator, positive_fraction: float, is_membrane: bool) -> tuple[Pixels, float]:
    """Return the pixels of a field, and the fraction of its cells that were drawn with DAB."""
    grid_shape = np.floor_divide(FIELD_SIZE_PX, CELL_SPACING_PX)
    is_positive = rng.random(grid_shape) < positive_fraction
    haematoxylin = np.full(FIELD_SIZE_PX, 0.06)
    dab = np.full(FIELD_SIZE_PX, 0.03)
    y, x = np.mgrid[:CELL_SPACING_PX, :CELL_SPACING_PX] - CELL_SPACING_PX / 2
    for row, column in np.ndindex(*grid_shape):
        top, left = np.multiply((row, column), CELL_SPACING_PX)
        window = np.s_[top : top + CELL_SPACING_PX, left : left + CELL_SPACING_PX]
        offset_y, offset_x = rng.uniform(-1, 1, 2) * (1.5 if is_membrane else 6)
        angles = np.arctan2(y - offset_y, x - offset_x)
        radii = rng.uniform(6.5, 8.5) * (1 + 0.15 * np.cos(2 * angles + rng.uniform(0, 7)))
        nucleus = (radii - np.hypot(y - offset_y, x - offset_x)).clip(0, 1)
        density = rng.uniform(0.35, 0.95) if is_positive[row, column] else rng.exponential(0.03)
        membrane = (2 - np.abs(np.hypot(y, x) - 13.5)).clip(0, 1)
        dab[window] += density * (membrane if is_membrane else nucleus)
        haematoxylin[window] += nucleus * (0.15 if is_positive[row, column] and not is_membrane else 0.4)
    texture = 1 + 0.6 * ndimage.gaussian_filter(rng.normal(size=FIELD_SIZE_PX), 1)
    densities = np.dstack([haematoxylin * texture, np.zeros_like(dab), dab * texture]) @ DEFAULT_STAIN_VECTORS
    pixels = ndimage.gaussian_filter(242 * 10**-densities, (0.6, 0.6, 0)) + rng.normal(0, 2, densities.shape)
    return pixels.clip(0, 255).astype(np.uint8), float(is_positive.mean())
