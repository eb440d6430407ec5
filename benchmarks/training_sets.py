"""The datasets whose licences allow shipping a detector that is trained on them, and their splits."""

import csv
import gzip
import zlib
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
from histozoo.builtin.detectors.unet.labels import measure_labels
from histozoo.contract.fitting import MarkedImage
from histozoo.slides.colour.stain_augmentation import EOSIN, HAEMATOXYLIN
from histozoo.slides.slide import Pixels
from PIL import Image

type Split = Literal["training", "validation", "test"]

# Fixed before any score was computed. All model selection uses the validation split.
GROUPS_BY_SPLIT: dict[Split, set[str]] = {
    "test": {
        "human_cardia",
        "human_liver",
        "human_pancreas",
        "human_salivory",
        "human_umbilical_cord",
        "mouse_muscle_tibia",
    }
    | {"02", "05", "08"}
    | {"heart"},
    "validation": {"human_bladder", "human_jejunum", "human_pylorus", "mouse_kidney"} | {"06"} | {"bone"},
}
FLUORESCENCE_DIAMETER_PX = 14  # in the network's pixels, since the fluorescence datasets declare no pixel size
NETWORK_MPP = 0.5
# The pixel size in um, by dataset or by image.
MPP = {
    "nuinsseg": 0.25,
    "tnbc": 0.25,
    "puma": 0.453,
    "brca-m2c": 0.5,
    "kather2016": 0.495,
    "OS-2-ndpi": 0.227,
    "OS-2-vsi": 0.346,
}
ENDONUKE_WIDTH_UM = 100
FLUORESCENCE_DATASETS = ("dsb2018", "bitdepth")
UNLABELLED_DATASETS = ("kather2016", "dab-unlabelled")
# The class names of puma and brca-m2c, grouped into cell types.
CELL_TYPES = (
    ("tumor", "tumour"),
    ("lymphocyte", "plasma_cell"),
    ("stroma", "stromal", "endothelium"),
    ("histiocyte", "melanophage"),
    ("epithelium",),
    ("apoptosis", "neutrophil"),
)


def get_split(image_path: Path) -> Split:
    dataset_name = image_path.parent.parent.name if image_path.parent.name == "images" else image_path.parent.name
    if dataset_name in ("dsb2018", "puma", "brca-m2c"):  # a sixth is for testing, and a twelfth for validation
        group = image_path.stem[:12] if dataset_name == "brca-m2c" else image_path.stem  # the patient or the field
        splits: dict[int, Split] = {0: "test", 6: "test", 1: "validation"}
        return splits.get(zlib.crc32(group.encode()) % 12, "training")
    group = image_path.stem.partition("_")[0] if dataset_name == "bitdepth" else image_path.stem.rpartition("_")[0]
    return next((split for split, groups in GROUPS_BY_SPLIT.items() if group in groups), "training")


def list_images(directory: Path, *splits: Split) -> list[Path]:
    """Return the image paths of `splits`. Of kather2016, return only a quarter, since its tiles are similar."""
    if directory.name == "kather2016":
        return [path for path in sorted(directory.glob("*/*.jpg")) if zlib.crc32(path.stem.encode()) % 4 == 0]
    paths = sorted([*directory.glob("images/*"), *directory.glob("*.jpg")])
    return [path for path in paths if get_split(path) in splits]


def read_dataset(directory: Path, *splits: Split) -> list[tuple[MarkedImage, float]]:
    """Return each image of `splits`, with its downsampling factor to the network's resolution."""
    images = []
    for path in list_images(directory, *splits):
        image = Image.open(path)
        label_image = np.zeros(image.size[::-1], np.uint16)
        centres = np.empty((0, 2))
        if path.parent.name == "images":
            label_image = np.asarray(Image.open(directory / "labels" / f"{path.stem}.png"))
            centres, areas = measure_labels(label_image)
        elif path.with_suffix(".csv").exists():
            centres = np.loadtxt(path.with_suffix(".csv"), delimiter=",", skiprows=1, usecols=(0, 1), ndmin=2) + 0.5
        if directory.name in FLUORESCENCE_DATASETS:
            downsample = 2 * np.sqrt(np.median(areas) / np.pi) / FLUORESCENCE_DIAMETER_PX
            pixels = _render_as_brightfield(np.asarray(image.convert("L")), np.random.default_rng(len(images)))
        else:
            pixels = np.asarray(image.convert("RGB"))
            downsample = NETWORK_MPP / (MPP.get(directory.name) or MPP.get(path.stem, ENDONUKE_WIDTH_UM / image.width))
        annotated_mask = np.broadcast_to(directory.name not in UNLABELLED_DATASETS, label_image.shape)
        images.append((MarkedImage(pixels, centres, label_image, annotated_mask), downsample))
    return images


def read_cell_types(directory: Path, image_path: Path) -> list[tuple[int, int, int]]:
    """Return x, y and the index in `CELL_TYPES` of each cell. Only puma and brca-m2c have classes."""
    if directory.name == "puma":
        rows = [row for row in _read_rows(directory / "classes.csv.gz") if row["image"] == image_path.stem]
    elif directory.name == "brca-m2c":
        rows = _read_rows(image_path.with_suffix(".csv"))
    else:
        return []
    type_indices = {name: index for index, names in enumerate(CELL_TYPES) for name in names}
    return [(int(row["x"]), int(row["y"]), type_indices[row["class"]]) for row in rows]


@cache
def _read_rows(path: Path) -> list[dict[str, str]]:
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
        return list(csv.DictReader(file))


def _render_as_brightfield(intensities: Pixels, rng: np.random.Generator) -> Pixels:
    """Render fluorescence `intensities` as haematoxylin on a uniform eosin background."""
    background_level, peak_level = np.percentile(intensities[::2, ::2], [5, 99.8])
    concentration = ((np.arange(256) - background_level) / max(peak_level - background_level, 10)).clip(
        -0.05, 1.3
    ) * rng.uniform(0.9, 1.8)
    density = np.outer(concentration + rng.uniform(0.05, 0.2), HAEMATOXYLIN) + rng.uniform(0, 0.4) * EOSIN
    return (255 * np.exp(-density)).clip(0, 255).astype(np.uint8)[intensities]
