"""The options that several commands share."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from histozoo.model.devices import Target
from histozoo.options.converters import (
    Detections,
    MaskClasses,
    convert_authors,
    convert_channel_thresholds,
    convert_detections,
    convert_mask_classes,
    convert_sample_sheet,
    convert_text,
)
from histozoo.options.declaration import Options, option
from histozoo.slides.colour.stain_vectors import complete_stain_vectors
from histozoo.slides.read_options import Channels, Plane, ReadOptions
from histozoo.utils.errors import UsageError
from histozoo.utils.files import StrPath
from histozoo.utils.limits import MAX_PATCH_SIZE_PX, check_mpp
from histozoo.utils.progress import Monitor

if TYPE_CHECKING:
    from histozoo.tables.sample_sheet import SampleSheet

DEFAULT_MAX_PATCHES = 2000
DEFAULT_HOTSPOT_CELLS = 500  # the usual field for Ki-67
MAX_HOTSPOT_CELLS = 10_000
# QuPath's thresholds, except its first of 0.2, which dark haematoxylin alone can reach (benchmarks/ihc.py).
DEFAULT_DAB_THRESHOLDS = (0.25, 0.4, 0.6)
DEFAULT_EXPANSION_UM = 5
MAX_EXPANSION_UM = 50
COMPARTMENTS = ("nucleus", "cytoplasm", "membrane", "cell")

type Names = str | Sequence[str]


class ProgressOptions(Options):
    monitor: Monitor = option("Reports progress, and lets another thread cancel.", default_factory=Monitor, flag="")


class ImageInputOptions(ProgressOptions):
    """Options of every command that reads images."""

    mpp: float | None = option(
        "The pixel size of the images, in micrometres per pixel (um/px). It overrides the value in image files and "
        "tables.",
        default=None,
    )
    channels: Channels | None = option(
        "Up to three fluorescence channels to use, by name or number. Cells are detected in the first, which by "
        "default is the nuclear channel.",
        default=None,
        metavar="A,B,C",
    )
    plane: Plane | None = option(
        "The plane of a z-stack to use, counted from 1, or max for a maximum intensity projection.",
        default=None,
        metavar="N|max",
    )
    bits: int | None = option(
        "The camera's bit depth in 16-bit images, such as 12. It overrides the value in the files.", default=None
    )
    modality: str | None = option(
        "The type of microscopy: brightfield or fluorescence. By default it is read from the file's metadata or "
        "inferred from the image.",
        default=None,
    )
    white_point: Sequence[float] | None = option(
        "The colour of the blank background in brightfield images, as R,G,B from 1 to 255. By default it is "
        "estimated for each image.",
        default=None,
    )
    intensity_range: Sequence[float] | None = option(
        "The raw pixel values of background and of strong fluorescence, as LOW,HIGH. Give one pair for all "
        "channels, or one for each channel. By default they are estimated for each image.",
        default=None,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_mpp(self.mpp)
        self.build_read_options()

    def build_read_options(self) -> ReadOptions:
        return ReadOptions.parse(
            self.channels, self.plane, self.bits, self.modality, self.white_point, self.intensity_range
        )


class WorkerOptions(Options):
    workers: int | None = option("The number of CPU cores to use. By default all that are available.", default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers is not None and self.workers < 1:
            raise UsageError("--workers must be 1 or more.")


class SampleSheetOptions(Options):
    samples: SampleSheet | None = option(
        "A sample sheet: a table that gives the patient or animal of each slide.",
        default=None,
        convert=convert_sample_sheet,
    )


class ExternalDetectionOptions(Options):
    detections: Detections | None = option(
        "Your own cell segmentation, to use instead of the cell detector: polygons, points or a label image, or a "
        "directory with one such file for each image.",
        default=None,
        convert=convert_detections,
    )


class CellDetectorOptions(Options):
    stain: str | None = option(
        "Detect only the cells with this stain: haematoxylin, dab, both or nissl. By default all cells are detected.",
        default=None,
    )
    diameter: str | None = option(
        "The diameter of a typical cell, with its unit, such as 8um or 20px. By default it is estimated.", default=None
    )
    detector: str | None = option(
        "The cell detector: unet, watershed, one from a plugin, or a model file whose detector to use. By default "
        "unet.",
        default=None,
    )

    def build_detector_settings(self, settings: Mapping[str, object]) -> dict[str, object]:
        return {"name": self.detector, "stain": self.stain, "diameter": self.diameter, **settings}


class StainGradingOptions(ImageInputOptions):
    dab_thresholds: Sequence[float] = option(
        "The three DAB optical densities at which a cell's staining counts as weak (1+), moderate (2+) and strong "
        "(3+).",
        default=DEFAULT_DAB_THRESHOLDS,
    )
    channel_thresholds: Mapping[str, object] = option(
        "The mean intensity at which a cell is positive in a fluorescence channel, such as NeuN=500,c-Fos=300. "
        "CD8:membrane=200 gives a channel its own compartment.",
        default_factory=dict,
        convert=convert_channel_thresholds,
    )
    phenotypes: Names | None = option(
        'Further combinations of thresholded channels to count, separated by commas, such as "CD3+ CD8+ PD1-".',
        default=None,
    )
    compartment: str = option(
        "The part of each cell that the thresholds apply to: nucleus, cytoplasm, membrane or cell.", default="nucleus"
    )
    expansion: float = option(
        "How far the cytoplasm and the membrane can be from the nucleus, in um.", default=DEFAULT_EXPANSION_UM
    )
    intensity_classes: str = option(
        "Whether to show cells by intensity class, such as Negative, 1+, 2+ and 3+: auto, always or never. auto does "
        "so for DAB images and thresholded channels. always also scores images that are not recognised as DAB.",
        default="auto",
    )
    hotspot_cells: int = option(
        "The number of cells in a hotspot, which is the field with the highest fraction of positive cells or of a "
        "class. With 0, no hotspots are found.",
        default=DEFAULT_HOTSPOT_CELLS,
        metavar="COUNT",
    )
    stain_vectors: Sequence[float] | None = option(
        "The stain vectors for colour deconvolution: the R,G,B optical densities of haematoxylin and then of DAB. "
        "By default those of Ruifrok and Johnston.",
        default=None,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hotspot_cells not in range(MAX_HOTSPOT_CELLS + 1):
            raise UsageError(f"--hotspot-cells must be a whole number from 0 to {MAX_HOTSPOT_CELLS:,}.")
        if len(self.dab_thresholds) != 3 or not all(0 < low < high < 10 for low, high in pairwise(self.dab_thresholds)):
            raise UsageError("--dab-thresholds takes three increasing optical densities, such as 0.25,0.4,0.6.")
        if self.stain_vectors is not None:
            complete_stain_vectors(self.stain_vectors)
        if self.compartment not in COMPARTMENTS:
            raise UsageError("--compartment takes nucleus, cytoplasm, membrane or cell.")
        if not 0 < self.expansion <= MAX_EXPANSION_UM:
            raise UsageError(f"--expansion must be above 0 and at most {MAX_EXPANSION_UM} um.")
        has_compartments = self.compartment != "nucleus" or any(":" in name for name in self.channel_thresholds)
        if self.expansion != DEFAULT_EXPANSION_UM and not has_compartments:
            raise UsageError(
                "--expansion has no effect on the nucleus. Give --compartment cytoplasm, membrane or cell."
            )
        if self.intensity_classes not in ("auto", "always", "never"):
            raise UsageError("--intensity-classes takes auto, always or never.")
        if self.phenotypes and not self.channel_thresholds:
            raise UsageError("--phenotypes needs a threshold for each of its channels. Give --channel-thresholds.")

    @property
    def phenotype_names(self) -> list[str]:
        names = self.phenotypes.split(",") if isinstance(self.phenotypes, str) else self.phenotypes or []
        return list(filter(None, map(str.strip, names)))

    def build_read_options(self) -> ReadOptions:
        return replace(super().build_read_options(), stain_vectors=tuple(map(float, self.stain_vectors or ())))


class CardOptions(Options):
    """The descriptive fields of a model card."""

    description: str | None = option(
        "For the model card: what the model does, and its limits.", default=None, convert=convert_text
    )
    task: str | None = option(
        "For the model card: the task, such as mitosis counting. By default tile, cell or pixel.",
        default=None,
        convert=convert_text,
    )
    stain: str | None = option(
        "For the model card: the stain of the images, such as H&E or Ki-67.", default=None, convert=convert_text
    )
    organ: str | None = option("For the model card: the organ, such as breast.", default=None, convert=convert_text)
    species: str | None = option("For the model card: the species, such as mouse.", default=None, convert=convert_text)
    authors: Names | None = option(
        "For the model card: the authors, separated by commas or semicolons.", default=None, convert=convert_authors
    )
    licence: str | None = option(
        "For the model card: the licence, such as CC BY 4.0.", default=None, convert=convert_text
    )
    training_data: str | None = option(
        "For the model card: the source of the training images and labels. Do not name patients.",
        default=None,
        convert=convert_text,
    )
    held_out_score: str | None = option(
        "For the model card: a score that you measured on held-out data, and how. It is shown as reported by the "
        "authors, beside any cross-validation score.",
        default=None,
        convert=convert_text,
    )

    @property
    def card_fields(self) -> dict[str, Any]:
        """The fields that were given, by their keys in the card."""
        values = {field.name: getattr(self, field.name) for field in fields(CardOptions)}
        return {name: value for name, value in values.items() if value is not None}


class DeviceOptions(Options):
    device: str = option(
        "The device to run on: auto, cpu, cuda or cuda:N. auto uses a GPU if the model works on it.", default="auto"
    )
    precision: str = option(
        "The precision of learned backbones and the cell detector: auto, float32, float16 or int8. auto uses float16 "
        "on a GPU, and int8 on a CPU if the model has that form, provided that it passes its self-test. Handcrafted "
        "features and classifiers always use float32.",
        default="auto",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        Target(self.device, self.precision)  # raises for an invalid value

    @property
    def target(self) -> Target:
        return Target(self.device, self.precision)

    def reject_int8(self) -> None:
        if self.precision == "int8":
            raise UsageError("--precision int8 needs a model that `train` or `optimize` has calibrated. Omit it.")


class ModelRunOptions(DeviceOptions, WorkerOptions, SampleSheetOptions, ImageInputOptions):
    """Options of the commands that run a model."""

    native: bool = option(
        "Ignore pixel sizes: do not resample the images to the pixel size that the model was trained at.", default=False
    )


class PatientOptions(Options):
    group: str | None = option(
        "How to identify each image's patient or animal, so that cross-validation keeps their images together: a "
        "column of the table, a regular expression for the file names, or one of the words folder, file and none.",
        default=None,
    )


class DataOptions(
    PatientOptions, WorkerOptions, ExternalDetectionOptions, CellDetectorOptions, SampleSheetOptions, ImageInputOptions
):
    """How to read labelled data and extract patches. `train`, `evaluate` and `features` take these as keywords."""

    model_mpp: float | None = option(
        "The pixel size that the model works at, in um/px. By default that of the images, or 0.5 for slides. With "
        "--pixels, by default 1, or that of the images if they are coarser.",
        default=None,
    )
    patch_size: int | None = option(
        "The height and width of the model's patches, in px. By default the size of the images, or 224 for slides, "
        "or less if the annotated regions are too small for that. With --pixels, the size of a window without its "
        "margins.",
        default=None,
    )
    resize: bool = option("Resize each image to one patch, instead of splitting it into tiles.", default=False)
    max_patches: int | None = option(
        "The maximum number of patches of each class to take from one image. "
        f"By default {DEFAULT_MAX_PATCHES:,}, or fewer if there are many labelled slides. "
        "The features command takes all by default.",
        default=None,
    )
    image_column: str | None = option(
        "The column of the table that names the images, if it is not recognised automatically.", default=None
    )
    label_column: str | None = option(
        "The column of the table that holds the labels, if it is not recognised automatically.", default=None
    )
    cells: bool = option(
        "Work on cells instead of tiles. The data are images with annotated cells, or crops of one cell each.",
        default=False,
    )
    pixels: bool = option(
        "Classify each pixel instead of tiles. The data are images with scribbles, regions or class masks.",
        default=False,
    )
    mask_directory: StrPath | None = option(
        "With --pixels: the directory of class masks, each named after its image. By default it is found "
        "automatically.",
        default=None,
        metavar="DIRECTORY",
    )
    mask_classes: MaskClasses | None = option(
        "The class name of each value or colour in class masks, such as 1=stroma,2=tumour. Other values are "
        "unlabelled. By default every value except 0 is a class.",
        default=None,
        metavar="VALUE=NAME,...",
        convert=convert_mask_classes,
    )
    fully_marked: bool = option("Declare that every cell in every image is annotated.", default=False)
    detector_settings: Mapping[str, object] = option(
        "Change a setting of the cell detector. `histozoo methods NAME` lists the settings.",
        default_factory=dict,
        flag="--detector-set",
    )
    settings: Mapping[str, object] = option(
        "Change a setting of the method. `histozoo methods NAME` lists the settings.",
        default_factory=dict,
        flag="--set",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_mpp(self.model_mpp, "--model-mpp")
        if self.mask_directory and not self.pixels:
            raise UsageError("--mask-directory goes with --pixels.")
        if self.effective_max_patches < 1:
            raise UsageError("--max-patches must be 1 or more.")
        if self.patch_size is not None and not 1 <= self.patch_size <= MAX_PATCH_SIZE_PX:
            raise UsageError(f"--patch-size must be from 1 to {MAX_PATCH_SIZE_PX}.")

    @property
    def effective_max_patches(self) -> int:
        return DEFAULT_MAX_PATCHES if self.max_patches is None else self.max_patches

    @property
    def has_patch_options(self) -> bool:
        return bool(self.model_mpp or self.patch_size or self.resize)

    @property
    def has_detector_options(self) -> bool:
        return bool(self.stain or self.diameter or self.detector or self.detector_settings)

    @property
    def is_ungrouped(self) -> bool:
        return (self.group or "").lower() == "none"


class FitOptions(DataOptions):
    """Options of the commands that train a method."""

    aggregator: str | None = option(
        "How the tiles of a slide are combined into the slide's class: mean, max, top-k or attention. By default "
        "the one that scores best in inner cross-validation.",
        default=None,
    )
    stain_augmentation: str = option(
        "Whether to also train on patches with varied staining, focus and compression: auto, always or never. auto "
        "does so unless it lowers the score in inner cross-validation, the images are fluorescent, or the method "
        "reproduces a paper that had no such augmentation.",
        default="auto",
    )
    seed: int = option("The random seed. Using the same seed makes a run reproducible.", default=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stain_augmentation not in ("auto", "always", "never"):
            raise UsageError("--stain-augmentation takes auto, always or never.")
        if not 0 <= self.seed < 2**32:
            raise UsageError(f"--seed must be from 0 to {2**32 - 1}.")
