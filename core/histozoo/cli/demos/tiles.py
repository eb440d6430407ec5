"""The tile demo, on an image that comes with scikit-image."""

import shutil
from itertools import product
from pathlib import Path

import shapely
import skimage.data
from PIL import Image

from histozoo.cli.demos.neurons import write_class_annotations
from histozoo.inference.infer import infer
from histozoo.slides.slide import Pixels
from histozoo.slides.writing import make_region_reader, write_slide
from histozoo.training.train import train
from histozoo.utils.progress import Monitor

METHOD = "haralick-mlp"
FILES = ("tiles", "drawn", "slide.tif", "model.onnx", "results")
DATA_SOURCE_NOTE = (
    "The slide is scikit-image's IHC sample: colonic glands stained for FHL2, imaged at the Center for Microscopy and "
    "Molecular Imaging, with no known copyright restrictions. Its pixel size is nominal. Its tiles and regions are "
    "model-labelled."
)
PATCH_SIZE_PX = 16
OVERLAP = 0.85
MPP = 0.5
# Model-labelled polygons of everything that is not epithelium.
STROMA_AND_LUMEN = shapely.from_wkt("""MULTIPOLYGON (
    ((68 213, 120 230, 165 260, 200 263, 248 232, 275 145, 302 205, 345 255, 410 298, 428 295, 441 230, 460 170, 452 90,
      425 0, 512 0, 512 512, 358 512, 382 450, 382 385, 355 335, 288 304, 256 335, 255 420, 290 495, 305 512, 156 512,
      159 400, 145 330, 112 280, 68 213)),
    ((0 270, 25 292, 49 330, 44 400, 38 450, 36 512, 0 512, 0 270)),
    ((290 45, 312 80, 348 108, 374 165, 380 195, 362 190, 320 112, 290 45)),
    ((52 0, 84 0, 68 17, 54 12, 52 0)),
    ((135 0, 155 0, 162 40, 150 55, 138 30, 135 0))
)""")


def run_demo(output_directory: Path, monitor: Monitor | None) -> Path:
    pixels = skimage.data.immunohistochemistry()
    model_path = output_directory / "model.onnx"
    slide_path = output_directory / "slide.tif"
    write_tiles(output_directory / "tiles", pixels)
    write_slide(slide_path, pixels.shape[:2], make_region_reader(pixels), MPP, "zlib")
    (output_directory / "drawn").mkdir(exist_ok=True)
    shutil.copy(slide_path, output_directory / "drawn")
    epithelium = shapely.box(0, 0, *pixels.shape[1::-1]) - STROMA_AND_LUMEN
    write_class_annotations(
        output_directory / "drawn/slide.geojson", {"epithelium": epithelium, "stroma and lumen": STROMA_AND_LUMEN}
    )
    # The model runs only on its own training image, so stain augmentation would just slow the demo down.
    train(output_directory / "tiles", model_path, method=METHOD, mpp=MPP, stain_augmentation="never", monitor=monitor)
    infer(
        model_path,
        slide_path,
        output_directory / "results",
        overlap=OVERLAP,
        device="cpu",
        overwrite=True,
        monitor=monitor,
    )
    return output_directory / "results" / "slide" / "overview.png"


def write_tiles(tile_directory: Path, pixels: Pixels) -> None:
    """Label each tile by its centre, so that tiles on class boundaries are in the training distribution too."""
    shutil.rmtree(tile_directory, ignore_errors=True)
    for y, x in product(*(range(0, size, PATCH_SIZE_PX) for size in pixels.shape[:2])):
        is_stroma_or_lumen = shapely.contains_xy(STROMA_AND_LUMEN, x + PATCH_SIZE_PX / 2, y + PATCH_SIZE_PX / 2)
        path = tile_directory / ("stroma and lumen" if is_stroma_or_lumen else "epithelium") / f"x{x}_y{y}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[y : y + PATCH_SIZE_PX, x : x + PATCH_SIZE_PX]).save(path)
