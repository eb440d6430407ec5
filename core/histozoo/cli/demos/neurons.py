"""The neuron-survival demo, on simulated sections that resemble a NeuN stain."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import shapely
from scipy import ndimage
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.shapes import Drawn
from histozoo.annotations.writing import write_annotations
from histozoo.inference.infer import infer
from histozoo.slides.slide import Pixels
from histozoo.slides.writing import make_region_reader, write_slide
from histozoo.training.train import train
from histozoo.utils.files import open_csv_writer
from histozoo.utils.progress import Monitor

METHOD = "gd-glcm"
FILES = ("marked", "sections", "animals.csv", "layers.geojson", "neurons.onnx", "counts")
DATA_SOURCE_NOTE = (
    "The sections of `--cells`, `--slides` and `--ihc` are simulated: no tissue, animal or treatment in them is real."
)
MPP = 0.5
SECTION_SIZE_PX = (768, 1024)
CELL_SPACING_PX = 48
DAB_STAIN_VECTOR = np.array([0.27, 0.57, 0.78])  # optical densities of red, green and blue
DYING_FRACTIONS = {"sham": 0.08, "ischaemia": 0.5}
ANIMALS_PER_TREATMENT = 4
# For each type: the radius in px, the stain intensity, and the roughness of the contour.
CELL_TYPES = {"healthy": (14, 0.75, 0.06), "dying": (9.5, 1.3, 0.25), "debris": (8, 0.25, 0.1)}


def run_demo(output_directory: Path, monitor: Monitor | None) -> Path:
    rng = np.random.default_rng(0)
    for name in ("marked", "sections"):
        (output_directory / name).mkdir(exist_ok=True)
    for number in (1, 2):
        pixels, cells = simulate_section(rng, 0.5)
        write_slide(output_directory / f"marked/section{number}.tif", SECTION_SIZE_PX, make_region_reader(pixels), MPP)
        annotations = {cell_type: shapely.MultiPoint(cells[cell_type]) for cell_type in CELL_TYPES}
        write_class_annotations(output_directory / f"marked/section{number}.geojson", annotations)
    with open_csv_writer(output_directory / "animals.csv", ["slide", "animal", "treatment"]) as append_rows:
        for number, treatment in enumerate(np.repeat(list(DYING_FRACTIONS), ANIMALS_PER_TREATMENT).tolist(), start=1):
            pixels, _ = simulate_section(rng, DYING_FRACTIONS[treatment] * rng.uniform(0.6, 1.4))
            write_slide(
                output_directory / f"sections/animal{number}.tif", SECTION_SIZE_PX, make_region_reader(pixels), MPP
            )
            append_rows([[f"animal{number}.tif", f"animal {number}", treatment]])
    layers = {"upper layers": shapely.box(20, 20, 1004, 370), "deep layers": shapely.box(20, 398, 1004, 748)}
    write_class_annotations(output_directory / "layers.geojson", layers)

    model_path = output_directory / "neurons.onnx"
    results_directory = output_directory / "counts"
    train(
        output_directory / "marked",
        model_path,
        method=METHOD,
        cells=True,
        stain="dab",
        diameter="12um",
        monitor=monitor,
    )
    roi = output_directory / "layers.geojson"
    samples = output_directory / "animals.csv"
    infer(
        model_path,
        output_directory / "sections",
        results_directory,
        roi=roi,
        samples=samples,
        device="cpu",
        overwrite=True,
        monitor=monitor,
    )
    return results_directory / "treatments.png"


def simulate_section(rng: np.random.Generator, dying_fraction: float) -> tuple[Pixels, dict[str, np.ndarray]]:
    """Return the pixels of a simulated section, and the x, y centres of its cells by type.

    Healthy neurons are round with a pale nucleus, dying neurons are shrunken and dark, and debris is brownish grey.
    """
    grid_shape = np.floor_divide(SECTION_SIZE_PX, CELL_SPACING_PX)
    centres = np.argwhere(np.ones(grid_shape)) * CELL_SPACING_PX + CELL_SPACING_PX // 2
    centres = centres + rng.integers(-5, 6, centres.shape)
    type_probabilities = [0.8 * (1 - dying_fraction), 0.8 * dying_fraction, 0.03, 0.17]
    cell_types = rng.choice([*CELL_TYPES, "none"], len(centres), p=type_probabilities)
    texture = ndimage.gaussian_filter(rng.normal(size=SECTION_SIZE_PX), 1.2)
    dab_density = np.pad(0.1 + 0.12 * texture, CELL_SPACING_PX)
    grey_density = np.zeros(np.add(SECTION_SIZE_PX, 2 * CELL_SPACING_PX))
    y, x = np.mgrid[-CELL_SPACING_PX // 2 : CELL_SPACING_PX // 2, -CELL_SPACING_PX // 2 : CELL_SPACING_PX // 2]
    for (row, column), cell_type in zip(centres + CELL_SPACING_PX // 2, cell_types, strict=True):
        if cell_type in CELL_TYPES:
            radius, intensity, roughness = np.multiply(CELL_TYPES[cell_type], rng.uniform(0.85, 1.15, 3))
            contour_radius = radius * (1 + roughness * np.cos(3 * np.arctan2(y, x) + rng.uniform(0, 7)))
            relative_distance = np.hypot(y, x) / contour_radius
            cell_mask = ((1 - relative_distance) * radius).clip(0, 1)
            window = np.s_[row : row + CELL_SPACING_PX, column : column + CELL_SPACING_PX]
            if cell_type == "healthy":
                nucleus = 0.4 * (relative_distance < 0.55) - 0.7 * (relative_distance < 0.17)
                dab_density[window] += cell_mask * intensity * (1 - nucleus + 10 * (dab_density[window] - 0.1))
            else:
                dab_density[window] += cell_mask * intensity
            if cell_type == "debris":
                grey_density[window] += cell_mask
    padded_density = dab_density[..., None] * DAB_STAIN_VECTOR + grey_density[..., None]
    density = padded_density[CELL_SPACING_PX:-CELL_SPACING_PX, CELL_SPACING_PX:-CELL_SPACING_PX]
    pixels = ndimage.gaussian_filter(240 * 10 ** -density.clip(0), (0.7, 0.7, 0)) + rng.normal(0, 2, density.shape)
    centres_by_type = {cell_type: centres[cell_types == cell_type, ::-1] + 0.5 for cell_type in CELL_TYPES}
    return pixels.clip(0, 255).astype(np.uint8), centres_by_type


def write_class_annotations(path: Path, shapes: Mapping[str, BaseGeometry]) -> None:
    write_annotations(path, [Drawn(shape, name) for name, shape in shapes.items()])
