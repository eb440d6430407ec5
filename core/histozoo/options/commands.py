"""The options of each command."""

import difflib
import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from histozoo.model.devices import CPU_FLOAT32, Target
from histozoo.options.converters import Mask, Regions, convert_mask, convert_regions, convert_sample_sheet, convert_text
from histozoo.options.declaration import Options, option
from histozoo.options.shared import (
    CardOptions,
    CellDetectorOptions,
    DataOptions,
    DeviceOptions,
    ExternalDetectionOptions,
    FitOptions,
    ImageInputOptions,
    ModelRunOptions,
    Names,
    PatientOptions,
    ProgressOptions,
    SampleSheetOptions,
    StainGradingOptions,
    WorkerOptions,
)
from histozoo.slides.colour.stain_vectors import complete_stain_vectors
from histozoo.utils.errors import UsageError
from histozoo.utils.files import StrPath
from histozoo.utils.limits import MAX_PATCH_SIZE_PX, check_mpp

if TYPE_CHECKING:
    from histozoo.model.loading import Model
    from histozoo.tables.sample_sheet import SampleSheet

MAX_FRAME_COUNT = 2000

MAX_OVERLAP = 0.9
DEFAULT_MIN_REGION_AREA_UM2 = 200
DEFAULT_PIXEL_METHOD = "filters"
MAX_MARGIN_UM = 10_000
# The values of --stain that configure a cell detector, and the stain that each implies for the model card.
CARD_STAINS_BY_DETECTOR_STAIN = {"auto": "", "haematoxylin": "", "dab": "DAB", "both": "H-DAB", "nissl": "Nissl"}

type ModelSource = StrPath | Model


class TrainOptions(CardOptions, FitOptions):
    method: str | None = option(
        "The method to train, or a pair written as extractor+classifier. `histozoo methods` lists them. The default "
        "is unet with --cells, and filters with --pixels.",
        default=None,
    )
    folds: int | None = option(
        "The number of cross-validation folds for scoring the model on held-out patients, or 0 to skip scoring. By "
        "default 5, or 0 for neural networks.",
        default=None,
    )
    optimize: bool | None = option(
        "Whether a CPU runs the model in 8-bit integers (int8), provided that it is as accurate on held-out folds. By "
        "default this is tried for large networks. --optimize tries it for any, and --no-optimize keeps float32.",
        flag="--optimize/--no-optimize",
        default=None,
    )
    exclude_classes: Names | None = option(
        "The classes that the model's results leave out of the denominator, separated by commas, or none. They are "
        "still trained on. By default a class named empty, such as 08_EMPTY.",
        default=None,
    )
    stain: str | None = option(
        "For the model card: the stain of the images, such as H&E or Ki-67. With --cells, the values haematoxylin, "
        "dab, both and nissl also restrict detection to the cells with that stain.",
        default=None,
        convert=convert_text,
    )

    @property
    def card_fields(self) -> dict[str, Any]:
        return super().card_fields | {"stain": self._card_stain}

    def _split_stain(self) -> None:
        """Keep in `stain` only a value for the cell detector."""
        stain = self.stain or ""
        detector_stains = difflib.get_close_matches(stain.lower(), CARD_STAINS_BY_DETECTOR_STAIN, n=1, cutoff=0.8)
        if not (self.cells and detector_stains):
            self.stain = None
            self._card_stain = stain
        elif stain == detector_stains[0]:
            self._card_stain = CARD_STAINS_BY_DETECTOR_STAIN[stain]
        else:
            raise UsageError(
                f"--stain {stain} is ambiguous with --cells. To configure the cell detector, write --stain "
                f"{detector_stains[0]}. To only record the stain, use `histozoo describe` after training."
            )

    def __post_init__(self) -> None:
        self._split_stain()
        super().__post_init__()
        if self.pixels:
            self.method = self.method or DEFAULT_PIXEL_METHOD
            if self.optimize:
                raise UsageError("A pixel model cannot be quantized. With --pixels, omit --optimize.")
        if not (self.method or self.cells):
            raise UsageError("Give a --method. `histozoo methods` lists them.")
        if self.folds is not None and (self.folds < 0 or self.folds == 1):
            raise UsageError("--folds must be 2 or more, or 0 to skip cross-validation.")


class EvaluateOptions(FitOptions):
    method: Names | None = option(
        "The methods to compare, separated by commas. With --pixels, the default is filters.", default=None
    )
    model: ModelSource | None = option(
        "A trained model to score instead of methods, on data that it was not trained on.", default=None
    )
    folds: int | None = option(
        "The number of cross-validation folds. All images of a patient are in the same fold. By default 5.",
        default=None,
    )
    repeats: int = option("How many times to run cross-validation, each time with different folds.", default=1)
    leave_one_out: bool = option("Use leave-one-out cross-validation: hold out each patient in turn.", default=False)
    bootstrap: int | None = option(
        "Use this many bootstrap rounds. Each trains on patients drawn with replacement, and tests on the others.",
        default=None,
        metavar="ROUNDS",
    )
    overwrite: bool = option(
        "Start again instead of resuming, even if the output directory holds an evaluation of other data.",
        default=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pixels and self.model is None:
            self.method = self.method or DEFAULT_PIXEL_METHOD
        has_method = bool(self.method)
        has_model = self.model is not None
        # With --cells, giving neither evaluates the default method.
        if (has_method and has_model) or not (has_method or has_model or self.cells):
            raise UsageError("Give either --method or --model.")
        has_fold_options = self.folds is not None or self.repeats != 1
        has_bootstrap = self.bootstrap is not None
        if sum([has_fold_options, self.leave_one_out, has_bootstrap]) > 1:
            raise UsageError("Choose one of --folds (with --repeats), --leave-one-out and --bootstrap.")
        has_invalid_folds = self.folds is not None and self.folds < 2
        has_invalid_bootstrap = self.bootstrap is not None and self.bootstrap < 1
        if has_invalid_folds or self.repeats < 1 or has_invalid_bootstrap:
            raise UsageError("--folds must be 2 or more, and --repeats and --bootstrap must be 1 or more.")
        has_training_options = any([self.settings, self.aggregator, self.has_patch_options, self.has_detector_options])
        has_protocol_options = has_fold_options or self.leave_one_out or has_bootstrap
        if has_model and (has_training_options or has_protocol_options):
            raise UsageError(
                "A trained model has its own settings and patch size, and needs no cross-validation. With --model, "
                "omit the options for these."
            )


class FeaturesOptions(DataOptions):
    extractor: str = option("The feature extractor. `histozoo methods --pieces` lists them.")


class PredictOptions(ModelRunOptions):
    pass


class RoiOptions(Options):
    roi: Regions | None = option(
        "An annotation file with named regions of interest, each of which is measured separately, or a directory "
        "with one such file for each slide. With the results directory of a tissue model, each class is a region.",
        default=None,
        convert=convert_regions,
    )


class RegionMeasurementOptions(RoiOptions, SampleSheetOptions):
    roi_set: bool = option(
        "Also write each slide's cells or class regions to RoiSet.zip, for Fiji's ROI Manager.", default=False
    )
    margin: float | None = option(
        "Also measure an inner and an outer band of this width, in um, along the border between each region of --roi "
        "and the other tissue.",
        default=None,
        metavar="WIDTH",
    )
    margin_regions: Names | None = option(
        "The regions that get the bands of --margin, separated by commas. By default all.", default=None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.margin is not None and not 0 < self.margin <= MAX_MARGIN_UM:
            raise UsageError(f"--margin is a width in um, and must be above 0 and at most {MAX_MARGIN_UM:,}.")
        if self.margin and not self.roi:
            raise UsageError("--margin needs regions. Give --roi too.")
        if self.margin_regions and not self.margin:
            raise UsageError("--margin-regions needs the width of the bands. Give --margin too.")


class QuantificationOptions(RegionMeasurementOptions, StainGradingOptions):
    pass


class TissueMaskOptions(Options):
    mask: Mask = option(
        "The tissue mask. auto detects the tissue, and none uses the whole image, including background and ink. You "
        "can also give a mask file, or a directory with one for each image.",
        default="auto",
        convert=convert_mask,
    )


class PipelineOptions(Options):
    scheduler: str | None = option(
        "The address of a Dask scheduler, to run on its cluster.", default=None, metavar="ADDRESS"
    )
    overwrite: bool = option("Replace existing results for these slides.", default=False)


class WholeSlideOptions(PipelineOptions, TissueMaskOptions, ExternalDetectionOptions, RoiOptions, ModelRunOptions):
    """Options of the commands that process whole slides."""

    overlap: float = option(
        f"The fraction by which neighbouring tiles overlap, from 0 to {MAX_OVERLAP}. Overlapping predictions are "
        "averaged.",
        default=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.overlap <= MAX_OVERLAP:
            raise UsageError(
                f"--overlap is the fraction by which neighbouring tiles overlap, and must be from 0 to {MAX_OVERLAP}."
            )

    @property
    def target(self) -> Target:
        """The target of this process. With a cluster, only the workers use `device`."""
        if self.scheduler and self.device.startswith("cuda") and self.precision == "auto":
            return CPU_FLOAT32  # the workers' GPUs cannot run int8
        return Target("cpu" if self.scheduler else self.device, self.precision)


class PixelRegionOptions(Options):
    min_region_area: float | None = option(
        "The minimum area of a pixel model's regions for QuPath and Fiji, in um2. Smaller ones are merged into their "
        f"surroundings. It changes no measured area. By default {DEFAULT_MIN_REGION_AREA_UM2}.",
        default=None,
        metavar="UM2",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_region_area is not None and not 0 <= self.min_region_area < math.inf:
            raise UsageError("--min-region-area is in um2, and must be 0 or more.")


class InferOptions(PixelRegionOptions, WholeSlideOptions, QuantificationOptions):
    corrections: StrPath | None = option(
        "A directory of images with your annotations, which override the model's predictions. The result tables "
        "report the number of corrections.",
        default=None,
        metavar="DIRECTORY",
    )
    exclude_classes: Names | None = option(
        "The classes to leave out of the denominator, separated by commas, or none. The total area or cell count, and "
        "every fraction, is then of the other classes. By default those in the model card.",
        default=None,
    )


class EmbedOptions(WholeSlideOptions):
    extractor: str | None = option("The feature extractor. `histozoo methods --pieces` lists them.", default=None)
    model: ModelSource | None = option("A trained model to use instead of an extractor.", default=None)
    settings: Mapping[str, object] = option(
        "Change a setting of the extractor. `histozoo methods NAME` lists the settings.",
        default_factory=dict,
        flag="--set",
    )
    patch_size: int | None = option(
        "The height and width of the extractor's tiles, in px. By default 224.", default=None
    )
    model_mpp: float | None = option("The pixel size of the extractor's tiles, in um/px. By default 0.5.", default=None)
    format: str = option("The file format: h5 for CLAM and TRIDENT, h5ad for AnnData, or parquet.", default="h5")
    roi: Regions | None = option(
        "An annotation file with named regions of interest, or a directory with one such file for each slide, or the "
        "results directory of a tissue model. Only these regions are processed.",
        default=None,
        convert=convert_regions,
    )
    overlap: float = option(
        f"The fraction by which neighbouring tiles overlap, from 0 to {MAX_OVERLAP}. Each tile gets its own row.",
        default=0,
    )
    samples: SampleSheet | None = option(
        "A sample sheet: a table that gives the pixel size of each slide, in um/px.",
        default=None,
        convert=convert_sample_sheet,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_mpp(self.model_mpp, "--model-mpp")
        if bool(self.extractor) == (self.model is not None):
            raise UsageError("Give either --extractor or --model.")
        if self.model is not None and (self.settings or self.patch_size or self.model_mpp):
            raise UsageError(
                "A trained model has its own settings, tile size and pixel size. With --model, omit --set, "
                "--patch-size and --model-mpp."
            )
        if self.patch_size is not None and not 1 <= self.patch_size <= MAX_PATCH_SIZE_PX:
            raise UsageError(f"--patch-size must be from 1 to {MAX_PATCH_SIZE_PX}.")
        if self.native and self.model_mpp:
            raise UsageError("--native turns resampling off, so it cannot be combined with --model-mpp.")


class DetectOptions(DeviceOptions, WorkerOptions, TissueMaskOptions, CellDetectorOptions, QuantificationOptions):
    settings: Mapping[str, object] = option(
        "Change a setting of the cell detector. `histozoo methods NAME` lists the settings.",
        default_factory=dict,
        flag="--set",
    )
    overwrite: bool = option("Replace existing results, or an output file that histozoo did not write.", default=False)


class MeasureStainOptions(
    PipelineOptions, WorkerOptions, PixelRegionOptions, TissueMaskOptions, RegionMeasurementOptions, ImageInputOptions
):
    stain: str = option(
        "The stain to measure: dab, sirius-red, trichrome (its blue collagen), pas, fat (unstained vacuoles), or the "
        "name or number of a fluorescence channel.",
        metavar="NAME",
    )
    threshold: float | None = option(
        "The optical density above which a pixel is positive, or for fat below which. By default 0.2 for dab, 0.1 for "
        "sirius-red, 0.25 for trichrome, 0.3 for pas and 0.08 for fat. For a fluorescence channel it is a stored "
        "pixel value, and is required.",
        default=None,
    )
    stain_vectors: Sequence[float] | None = option(
        "The stain vectors for colour deconvolution: the R,G,B optical densities of the counterstain and then of the "
        "measured stain. By default those of the preset.",
        default=None,
    )
    estimate_vectors: StrPath | None = option(
        "Estimate the stain vectors from this typical image, and use them for all images.",
        default=None,
        metavar="IMAGE",
    )
    model_mpp: float = option(
        "The pixel size to measure at, in um/px. Images that are coarser, or have no pixel size, are measured as they "
        "are.",
        default=1.0,
    )
    min_region_area: float | None = option(
        "The minimum area of the regions for QuPath and Fiji, in um2. Smaller ones are merged into their "
        "surroundings. It changes no measured area.",
        default=20.0,
        metavar="UM2",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_mpp(self.model_mpp, "--model-mpp")
        self.stain = str(self.stain).strip()
        self.model_mpp = float(self.model_mpp)
        if not self.stain:
            raise UsageError("--stain takes the name of a stain or of a fluorescence channel.")
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise UsageError("--threshold must be a finite number.")
        if self.stain_vectors is not None:
            self.stain_vectors = list(self.stain_vectors)
            complete_stain_vectors(self.stain_vectors)
        if self.stain_vectors and self.estimate_vectors:
            raise UsageError("Give either --stain-vectors or --estimate-vectors.")

    @property
    def has_vector_options(self) -> bool:
        return bool(self.stain_vectors or self.estimate_vectors)


class CompareOptions(ProgressOptions):
    samples: SampleSheet = option(
        "A sample sheet: a table that gives the animal or patient of each slide, and its experimental group.",
        convert=convert_sample_sheet,
    )
    by: str = option("The column of the sample sheet that holds the groups to compare.", metavar="COLUMN")
    measures: Names | None = option(
        "Compare only these measures, separated by commas, such as per_mm2_dying or share_*.", default=None
    )
    regions: Names | None = option(
        "Compare only within these regions, separated by commas. `all` means all regions combined.", default=None
    )
    control: str | None = option(
        "The control group. Each other group is then compared with it only.", default=None, metavar="GROUP"
    )
    unit: str | None = option(
        "The column that identifies the experimental unit, which is what was treated independently, such as a "
        "litter. By default the column of animals or patients.",
        default=None,
        metavar="COLUMN",
    )
    validation: StrPath | None = option(
        "The output directory of `validate`. The comparison is then also made with the values that the manual counts "
        "correct.",
        default=None,
        metavar="DIRECTORY",
    )


class GroupOptions(ProgressOptions):
    samples: SampleSheet | None = option(
        "A sample sheet that gives the animal or patient of each slide, and its group. By default the one that the "
        "results were made with.",
        default=None,
        convert=convert_sample_sheet,
    )
    by: str | None = option(
        "The column of the sample sheet that holds the groups. By default its column of treatments.",
        default=None,
        metavar="COLUMN",
    )


class SampleFramesOptions(GroupOptions):
    count: int | None = option(
        "The total number of frames. By default four for each animal, and at least 40.", default=None
    )
    region: str | None = option("Sample only this region of the results.", default=None, metavar="NAME")
    phenotype: str | None = option(
        "Count the cells with and without this phenotype, such as DAB+, instead of the model's classes.",
        default=None,
        metavar="NAME",
    )
    frame_size: str | None = option(
        "The width of a frame, such as 100um or 200px. By default a frame holds about 20 cells.",
        default=None,
        metavar="SIZE",
    )
    seed: int = option("The random seed. The same seed gives the same frames.", default=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.count is not None and not 1 <= self.count <= MAX_FRAME_COUNT:
            raise UsageError(f"--count must be from 1 to {MAX_FRAME_COUNT}.")
        if self.seed < 0:
            raise UsageError("--seed must be 0 or more.")
        if self.frame_size is not None:
            self.frame_size = str(self.frame_size).casefold().replace(" ", "").replace("\u03bc", "u")
            if not re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?(um|px)", self.frame_size):
                raise UsageError("--frame-size takes a number with its unit, such as 100um or 200px.")


class ValidateOptions(GroupOptions):
    results: StrPath | None = option(
        "The results directory, if it has been moved since the frames were sampled.", default=None, metavar="DIRECTORY"
    )


class OptimizeOptions(PatientOptions, WorkerOptions, ExternalDetectionOptions, ImageInputOptions):
    prune: bool = option(
        "Also remove the network's late layers or halve its input, and fit a new classifier, if that is as accurate on "
        "held-out patients. It needs labelled tiles, with their patients.",
        default=False,
    )


class WrapOptions(CardOptions):
    classes: Sequence[str] | None = option(
        "The class names, in the order of the network's outputs. For a single sigmoid, the negative class and then the "
        "positive one. By default those of the WSInfer model or bioimage.io package.",
        default=None,
    )
    mpp: float | None = option("The pixel size that the network was trained at, in um/px.", default=None)
    mean: Sequence[float] | None = option(
        "The mean for input normalization, as R,G,B, if the network expects (rgb / 255 - mean) / std.", default=None
    )
    std: Sequence[float] | None = option(
        "The standard deviation for input normalization, as R,G,B. If a value is above 1, both the mean and the "
        "standard deviation are taken to be on the 0-255 scale.",
        default=None,
    )
    logits: bool = option("The network outputs logits: add a softmax, or a sigmoid for a single one.", default=False)
    patch_size: int | None = option(
        "The height and width of the input, in px, if the network does not fix them.", default=None
    )
    network_output: str | None = option(
        "The name of the network's output that has the class scores. By default the first that fits the classes.",
        default=None,
        metavar="NAME",
    )
    margin: int | None = option(
        "For a segmentation network, the border of each window to discard, in px. By default the narrowest that leaves "
        "no seams.",
        default=None,
    )
    citation: str = option("The citation for the network, which is recorded in the model card.", default="")

    @property
    def has_normalisation(self) -> bool:
        return self.mean is not None or self.std is not None


class DescribeOptions(CardOptions):
    pass


class OverwriteOptions(Options):
    overwrite: bool = option("Replace existing files of the same names.", default=False)


class ExportOptions(OverwriteOptions):
    to: str = option("The export format: qupath, bioimageio, huggingface, or one from a plugin.")
    upload: str | None = option(
        "With --to huggingface: also upload the files to this repository, which is created if necessary. By default "
        "nothing is uploaded.",
        metavar="OWNER/NAME",
        default=None,
    )
    public: bool = option(
        "With --upload: create a public repository instead of a private one. An existing one keeps its visibility.",
        default=False,
    )

    def __post_init__(self) -> None:
        if self.upload is not None and self.to != "huggingface":
            raise UsageError("--upload needs --to huggingface.")
        if self.public and not self.upload:
            raise UsageError("--public needs --upload OWNER/NAME.")


class SetupQupathOptions(Options):
    directory: StrPath | None = option(
        "QuPath's user directory. By default the one in its preferences.", default=None, metavar="DIRECTORY"
    )


class NewPluginOptions(OverwriteOptions):
    kind: str = option(
        "The type of plugin to create: method, dense (a dense extractor), detector, aggregator or model.",
        default="method",
    )
    model: ModelSource | None = option("With --kind model: the trained model to put in the package.", default=None)

    def __post_init__(self) -> None:
        if (self.kind == "model") != (self.model is not None):
            raise UsageError("Give --kind model and --model FILE together, to make a package of a trained model.")


class MethodsOptions(Options):
    pieces: bool = option(
        "List the components instead: the feature extractors and classifiers, which you can pair as "
        "extractor+classifier, and the cell detectors and aggregators.",
        default=False,
    )


class ModelsOptions(Options):
    task: str | None = option("List only the models for this task, such as tile, cell or pixel.", default=None)
    stain: str | None = option("List only the models for this stain, such as H&E or Ki-67.", default=None)
    organ: str | None = option("List only the models for this organ, such as breast.", default=None)
    species: str | None = option("List only the models for this species, such as mouse.", default=None)


class CataloguesOptions(Options):
    add: StrPath | None = option(
        "Add a catalogue for this user: a directory, or hf://owner/repository.", default=None, metavar="LOCATION"
    )
    remove: StrPath | None = option(
        "Remove a catalogue from the list, by its name or location. No model file is deleted.",
        default=None,
        metavar="NAME",
    )
    update: bool = option("Read the list of models of each Hugging Face repository again.", default=False)


class DemoOptions(ProgressOptions):
    cells: bool = option("Run the cell demo, which counts neurons in simulated sections.", default=False)
    slides: bool = option(
        "Run the slide demo, which learns from one label for each slide and classifies simulated slides.", default=False
    )
    ihc: bool = option("Run the IHC demo, which scores DAB in simulated fields without training.", default=False)
