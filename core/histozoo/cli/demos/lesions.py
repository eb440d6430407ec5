"""The demo of slide-level labels, on simulated sections of which some have a small lesion."""

from pathlib import Path

import numpy as np

from histozoo.cli.demos.neurons import CELL_SPACING_PX, MPP, SECTION_SIZE_PX, simulate_section
from histozoo.inference.infer import infer
from histozoo.slides.writing import make_region_reader, write_slide
from histozoo.training.train import train
from histozoo.utils.files import open_csv_writer
from histozoo.utils.progress import Monitor

METHOD = "haralick+lda"
FILES = ("slides", "new-slides", "lesions.onnx", "diagnoses")
SLIDE_NUMBERS_BY_DIRECTORY = {"slides": range(1, 21), "new-slides": range(21, 25)}
PATCH_SIZE_PX = 2 * CELL_SPACING_PX
LESION_SIZE_PX = 6 * CELL_SPACING_PX


def run_demo(output_directory: Path, monitor: Monitor | None) -> Path:
    rng = np.random.default_rng(0)
    lesion_pixels = simulate_section(rng, 1)[0]
    for directory_name, numbers in SLIDE_NUMBERS_BY_DIRECTORY.items():
        directory = output_directory / directory_name
        directory.mkdir(exist_ok=True)
        with open_csv_writer(directory / "labels.csv", ["image", "label", "patient"]) as append_rows:
            for number in numbers:
                pixels = simulate_section(rng, 0)[0]
                has_lesion = number % 2 == 1
                if has_lesion:
                    position_counts = np.subtract(SECTION_SIZE_PX, LESION_SIZE_PX) // CELL_SPACING_PX
                    top, left = CELL_SPACING_PX * rng.integers(position_counts)
                    lesion_slice = np.s_[top : top + LESION_SIZE_PX, left : left + LESION_SIZE_PX]
                    pixels[lesion_slice] = lesion_pixels[lesion_slice]
                write_slide(directory / f"slide{number}.tif", SECTION_SIZE_PX, make_region_reader(pixels), MPP)
                append_rows([[f"slide{number}.tif", "lesion" if has_lesion else "healthy", f"patient {number}"]])

    model_path = output_directory / "lesions.onnx"
    results_directory = output_directory / "diagnoses"
    train(
        output_directory / "slides/labels.csv",
        model_path,
        method=METHOD,
        patch_size=PATCH_SIZE_PX,
        folds=0,
        monitor=monitor,
    )
    infer(model_path, output_directory / "new-slides", results_directory, device="cpu", overwrite=True, monitor=monitor)
    return results_directory / "slide21" / "deciding-tiles.png"
