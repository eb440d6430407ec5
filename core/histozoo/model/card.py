"""The model card: a model's description, stored as JSON in the ONNX metadata."""

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from histozoo.model.stains import StainSpec
from histozoo.utils.colours import Colour, assign_class_colours
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.names import select_names
from histozoo.utils.notebook import DisplayMixin, TableData, render_bar_chart

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FORMAT_VERSION = 3
METADATA_KEY = "histozoo"
INPUT_NAME = "patches"
FEATURES_NAME = "extracted"  # the tensor between the extractor and the classifier
OUTPUT_NAMES = ("probabilities", "unfamiliarity")  # the second is the out-of-distribution score
EVIDENCE_NAME = "evidence"  # the third output, present if the aggregator has learnt its own tile scores
MEASUREMENT_NAME = "measurement"  # the second output of a model that measures a stain
EXTERNAL_DETECTOR_NAME = "detections"  # the detector name of a model trained on external detections
DEFAULT_CELL_CLASS = "cell"  # the class of a model that only counts cells, unless the annotations name one
DEFAULT_SELF_TEST_TOLERANCE = 5e-3
WEIGHTS_LICENCE_PREFIX = "Pretrained weights: "
SPDX_LICENCES = (
    "CC-BY-4.0",
    "CC-BY-NC-4.0",
    "CC-BY-SA-4.0",
    "CC-BY-NC-SA-4.0",
    "CC0-1.0",
    "MIT",
    "Apache-2.0",
    "BSD-3-Clause",
)
EMPTY_CLASS_PATTERN = re.compile(r"[\d_ .-]*empty", re.IGNORECASE)

type Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in full-resolution pixels."""


def select_excluded_classes(class_names: Sequence[str], requested_names: str | Sequence[str] | None) -> list[str]:
    """Return the `class_names` that the value `requested_names` of --exclude-classes selects.

    With None, that is a class such as `empty` or `08_EMPTY`, provided that two classes remain.
    """
    if requested_names is None:
        empty_names = [name for name in class_names if EMPTY_CLASS_PATTERN.fullmatch(name)]
        return empty_names if len(class_names) - len(empty_names) >= 2 else []
    selected_names = select_names("--exclude-classes", requested_names, [*class_names, "none"])
    excluded_names = [name for name in class_names if name in selected_names]
    if len(excluded_names) == len(class_names):
        raise UsageError(f"--exclude-classes names every class. Keep at least one of: {', '.join(class_names)}.")
    return excluded_names


class Scores(BaseModel):
    """The accuracy on held-out patches, and the validation protocol that held them out."""

    protocol: str
    accuracy: float
    balanced_accuracy: float
    dice: dict[str, float] | None = Field(None, exclude_if=lambda dice: dice is None)
    """For a pixel model, the Dice coefficient of each class."""

    @property
    def text(self) -> str:
        if self.dice:
            return f"Dice {', '.join(f'{name} {dice:.2f}' for name, dice in self.dice.items())} ({self.protocol})"
        return f"accuracy {self.accuracy:.1%}, balanced {self.balanced_accuracy:.1%} ({self.protocol})"


class SelfTest(BaseModel):
    """The model's probabilities for the two built-in test patches, recorded when it was saved.

    For a pixel model they are the means of its output maps.
    """

    probabilities: list[list[float]]
    tolerance: float = DEFAULT_SELF_TEST_TOLERANCE


class Int8Calibration(BaseModel):
    """What `model.int8` needs to derive a graph's int8 form. It is small, since it contains no weights."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    statistics: bytes = Field(repr=False)
    """Little-endian float32 rows of the minimum, maximum and mean of each calibrated tensor or channel."""
    self_test_tolerance: float
    """The int8 form's maximum difference from the float32 probabilities of the self-test."""


class PixelLayout(BaseModel):
    """The geometry of a pixel model's output, in pixels of its input window."""

    model_config = ConfigDict(frozen=True)

    stride: int = Field(ge=1)
    """The width of one output pixel."""
    margin: int = Field(ge=0)
    """The border that is discarded on each side of the output. It is a multiple of `stride`."""

    def check_window(self, patch: PatchSpec) -> None:
        """Raise `ValueError` unless `patch` is a valid input window for this layout."""
        is_aligned = self.margin % self.stride == 0 and patch.height % self.stride == 0
        if not (is_aligned and patch.channels == 3 and patch.width == patch.height > 2 * self.margin):
            raise ValueError(
                f"the window must be square, RGB and wider than twice the margin ({self.margin} px), and both must "
                f"be multiples of the stride ({self.stride} px), but it is {patch.width} x {patch.height} px"
            )


class MapSampling(BaseModel):
    """How a dense cell model computes and samples its feature maps, in pixels at which a cell is 16 px across."""

    model_config = ConfigDict(frozen=True)

    strides: tuple[PositiveInt, ...] = Field(min_length=1)
    block_size_px: PositiveInt
    margin_px: NonNegativeInt
    window_size_px: PositiveInt | None
    """The input size of `feature_graph`, or None if the maps are further outputs of `detector_graph`."""
    neighbourhood_sigma_px: PositiveFloat
    """Of the Gaussian weights with which the maps are averaged around a cell."""
    feature_count: PositiveInt
    """The length of the model's input vector."""

    @property
    def uses_detector(self) -> bool:
        return self.window_size_px is None


class ModelDescription(BaseModel):
    """What a model is for, in its authors' words. No prediction depends on these fields, so `describe` edits them."""

    description: str = ""
    task: str = ""
    stain: str = ""
    organ: str = ""
    species: str = ""
    authors: list[str] = []
    training_data: str = ""
    held_out_score: str = ""
    """A score that the authors report. Those that histozoo measured are in `Card.scores`."""
    licence: str = ""


class Card(ModelDescription, DisplayMixin):
    """The metadata needed to identify a model and to run it as it was trained."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")
    GRAPH_FIELDS: ClassVar[set[str]] = {"detector_graph", "feature_graph", "aggregator_graph", "int8_calibration"}
    HASH_FIELDS: ClassVar[set[str]] = {"image_hashes", "image_sketches", "slide_fingerprints", "annotated_boxes"}

    format_version: int = FORMAT_VERSION
    histozoo_version: str
    method: str
    settings: dict[str, JsonValue] = {}
    class_names: list[str] = Field(min_length=1)
    class_colours: list[Colour] | None = None
    """The colours of the classes in the training annotations."""
    excluded_classes: list[str] = Field(
        default_factory=lambda fields: select_excluded_classes(fields.get("class_names", []), None)
    )
    """The classes that results leave out of their totals, which are the denominators of the fractions."""
    unit: Literal["tile", "cell", "pixel"] = "tile"
    patch: PatchSpec
    pixel_layout: PixelLayout | None = Field(None, exclude_if=lambda layout: layout is None)
    """Set for a pixel model, whose `patch` is its window and whose output is `[N, classes, H / stride, W / stride]`."""
    measured_stain: StainSpec | None = Field(None, exclude_if=lambda stain: stain is None)
    """Set for a pixel model from `measure-stain`."""
    detector: dict[str, JsonValue] | None = None
    """The name and settings of a cell model's detector."""
    detector_graph: bytes | None = Field(None, repr=False)
    """The detector's serialised ONNX graph, including any fine-tuning."""
    sampling: MapSampling | None = Field(None, exclude_if=lambda value: value is None)
    """Set for a dense cell model, whose input is a vector for each cell instead of a patch."""
    feature_graph: bytes | None = Field(None, repr=False, exclude_if=lambda value: value is None)
    """The serialised dense graph of such a model, unless it uses the detector's maps."""
    aggregator_graph: bytes | None = Field(None, repr=False)
    """The serialised ONNX graph from an image's tiles to its class scores. If None, probabilities are averaged."""
    evidence_size: int = Field(0, ge=0)
    """The number of values per tile in the third output, for the aggregator. At 0, it takes the probabilities."""
    int8_calibration: Int8Calibration | None = Field(None, repr=False, exclude_if=lambda value: value is None)
    """If set, a CPU runs the model in int8. The graph in the file, and `self_test`, remain float32."""
    training: dict[str, JsonValue] = {}
    scores: Scores | None = None
    unfamiliarity_threshold: float | None = None
    """A patch whose second output exceeds this is out of distribution. None if the model has no such output."""
    image_hashes: list[str] = []
    """Hashes of the training images, so that the model is never evaluated on them."""
    image_sketches: list[str] = []
    """Perceptual hashes of the training images, which also match recompressed or resized copies."""
    slide_fingerprints: list[str] = Field(default_factory=list, exclude_if=lambda fingerprints: not fingerprints)
    """Fingerprints of the slides whose slide-level label was trained on, so that group comparisons exclude them."""
    annotated_boxes: dict[str, list[Box]] = Field({}, exclude_if=lambda boxes: not boxes)
    """The parts of annotated training images that were trained on, by the image's hashes. Validation avoids them."""
    citation: str = ""
    """The publications of the method and its pretrained components, which do not describe this model."""
    self_test: SelfTest

    @model_validator(mode="after")
    def _check_pixel_layout(self) -> Self:
        if (self.unit == "pixel") != (self.pixel_layout is not None):
            raise ValueError('pixel_layout must be set if and only if unit is "pixel"')
        if self.pixel_layout:
            self.pixel_layout.check_window(self.patch)
        return self

    @property
    def colours(self) -> list[Colour]:
        """The colour of each class in every output."""
        return assign_class_colours(
            self.class_names, dict(zip(self.class_names, self.class_colours or [], strict=False))
        )

    @property
    def spdx_licence(self) -> str | None:
        """The SPDX identifier of the licence that `licence` begins with. None is guessed for an unrecognised one."""
        patterns = {name: name.removesuffix("-1.0").replace("-", "[ -]") + r"\b" for name in SPDX_LICENCES}
        return next((name for name in patterns if re.match(patterns[name], self.licence, re.IGNORECASE)), None)

    @property
    def aggregator_name(self) -> str | None:
        aggregator = self.settings.get("aggregator")
        return str(aggregator["name"]) if isinstance(aggregator, dict) else None

    @property
    def has_one_patch_per_image(self) -> bool:
        """Whether each training image was a single tile with a single label."""
        counts = self.training.get("patches")
        if self.unit != "tile" or not isinstance(counts, dict):
            return False
        return sum(count for count in counts.values() if isinstance(count, int)) == self.training.get("images")

    @property
    def needs_detections(self) -> bool:
        """Whether the model was trained on external detections, and so requires them for inference."""
        return (self.detector or {}).get("name") == EXTERNAL_DETECTOR_NAME

    @property
    def fine_tuning_report(self) -> str:
        """Which weights the cell detector's fit kept, and why. It is empty if there was no fit."""
        return str((self.detector or {}).get("fine_tuning", ""))

    @property
    def contour_detector_settings(self) -> dict[str, JsonValue]:
        """The detector's settings. With external detections, those of the detector that segments point detections."""
        settings = dict(self.detector or {})
        if self.needs_detections:
            settings["name"] = settings.pop("points_outlined_by", None)
        return settings

    def _get_table(self) -> TableData:
        fields = self.model_dump(exclude={*self.HASH_FIELDS, "self_test", *self.GRAPH_FIELDS}, exclude_none=True)
        groups = {name: value if isinstance(value, dict) else {"": value} for name, value in fields.items()}
        rows = ((name, key, value) for name, group in groups.items() for key, value in group.items())
        return ("fact", "part", "value"), rows

    def _render_plots(self) -> list[bytes]:
        counts = self.training.get("patches")
        return render_bar_chart(f"{self.unit}s trained on", counts if isinstance(counts, dict) else {}, self.colours)

    def check_not_pixel_model(self, command: str) -> None:
        if self.pixel_layout:
            raise UsageError(
                f"`{command}` takes a tile or cell model, but this model classifies pixels. Use `histozoo infer`, "
                "which writes its class areas, a label image, and regions for QuPath and Fiji. To run it from "
                "QuPath's menu, use `histozoo setup-qupath`."
            )

    def check_detections(self, detections: object) -> None:
        if self.needs_detections and not detections:
            raise UsageError(
                "This model was trained on cells from --detections, and another detector's segmentation would change "
                "its predictions. Provide cells from the same program, with --detections."
            )


def format_licence(licence: str, weights_licence: str | None) -> str:
    """Return a card's `licence`, followed by the licence of its pretrained weights, if any."""
    own_licence = licence.partition(WEIGHTS_LICENCE_PREFIX)[0].strip()
    if not weights_licence:
        return licence
    return f"{own_licence.removesuffix('.')}. {WEIGHTS_LICENCE_PREFIX}{weights_licence}.".removeprefix(". ")


def format_features_name(index: int) -> str:
    """Return the name of the tensor that holds output `index` of the extractor. A dense extractor has several."""
    return f"{FEATURES_NAME}{index or ''}"


def is_out_of_distribution(ood_scores: NDArray[np.floating], threshold: float | None) -> NDArray[np.bool_]:
    """Return whether each of `ood_scores` exceeds `threshold`. Without a threshold, all are False."""
    import numpy as np  # deferred, because listing models needs only their cards

    return np.greater(ood_scores, threshold or np.inf)


def upgrade_card_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON `fields` of a card under their current keys. `measured_stain` was once stored as `stain`."""
    if isinstance(fields.get("stain"), dict):
        return fields | {"stain": "", "measured_stain": fields["stain"]}
    return fields


def parse_card(text: str | None, model_name: object) -> Card:
    """Parse and validate the JSON `text` of a card. `model_name` identifies the model in error messages."""
    if text is None:
        raise HistozooError(
            f"{model_name} is an ONNX file but not a histozoo model: it has no card. Convert it with `histozoo wrap`."
        )
    try:
        fields = json.loads(text)
        if fields["format_version"] > FORMAT_VERSION:
            raise HistozooError(
                f"{model_name} has the model format {fields['format_version']}, which is newer than the format "
                f"{FORMAT_VERSION} that this histozoo reads. Upgrade histozoo."
            )
        upgraded_fields = upgrade_card_fields(fields)
        return Card.model_validate_json(text if upgraded_fields is fields else json.dumps(upgraded_fields))
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
    except ValueError, KeyError, TypeError, RecursionError:
        cause = "it is not a JSON object with a format version"
    raise HistozooError(f"The card of {model_name} is damaged ({cause}). Get a new copy of the model.")
