"""The components that a plugin provides. Listing plugins imports this module, so it must import quickly."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict

from histozoo.contract.kinds import DenseLayout, Kind, PatchShape
from histozoo.utils.errors import HistozooError

if TYPE_CHECKING:
    import numpy as np
    from onnx import ModelProto

    from histozoo.contract.fitting import FitContext, Fitted, MarkedImage, TrainingData, TrainingSlides
    from histozoo.model.loading import Model

CONTRACT_VERSION = 1
"""A plugin's module declares the version that it targets as `HISTOZOO_CONTRACT`. The default is 1."""


class Settings(BaseModel):
    """Base class of a component whose fields are its settings. The docstring below each field is its help text."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        defer_build=True,
        allow_inf_nan=False,
        ser_json_bytes="base64",
    )

    name: ClassVar[str]


def describe_component(component: Settings) -> dict[str, Any]:
    """Return the name and settings of `component`, as a model card stores them."""
    return {"name": component.name, **component.model_dump(mode="json")}


class FeatureExtractor(Settings, ABC):
    """Computes features from patches, with an ONNX graph that both training and inference run."""

    @property
    def kind(self) -> Kind:
        """The tensor layout of the features, which determines the compatible classifiers."""
        return Kind.VECTOR

    @abstractmethod
    def graph(self, patch: PatchShape) -> ModelProto:
        """Build a graph from float32 `[N, *patch]` to float32 features. It must not depend on training data."""

    def feature_names(self, patch: PatchShape) -> list[str] | None:
        """Return a name for each feature, or None to have them numbered."""
        return None

    def get_column_names(self, patch: PatchShape, feature_count: int) -> list[str]:
        """Return the feature names, or `feature_count` numbered names if the extractor defines none."""
        return self.feature_names(patch) or [f"{self.name}_{index}" for index in range(feature_count)]

    def pretrained_weights(self) -> Mapping[str, str]:
        """Return the `source` and `licence` of the pretrained weights in the graph, for the model card."""
        return {}

    def weights_digest(self) -> str | None:
        """Return a digest of the files that `graph` reads. If there is one, a graph that is slow to build is cached."""
        return None

    def pretrained_mpp(self) -> tuple[float, float] | None:
        """Return the minimum and maximum um/px of the pretraining data. Tiles far outside it cause a warning."""
        return None


class DenseExtractor(FeatureExtractor, ABC):
    """Computes feature maps of a whole window of an image, which core samples at each cell or pixel."""

    has_exact_margin: ClassVar[bool] = True
    """False if pixels beyond the margin can affect a position, as with attention."""

    dense: bool = True
    """For cells: sample feature maps of the image, which is faster. If false, each cell's patch is run separately."""

    @abstractmethod
    def get_layout(self) -> DenseLayout:
        """Return the strides of the maps, and the windows on which core computes them."""

    @abstractmethod
    def build_dense_graph(self, window: PatchShape) -> ModelProto:
        """Build a graph from float32 `[N, *window]` RGB to one `[N, C, height / stride, width / stride]` per stride.

        The height and the width of `window` are multiples of the last stride.
        """

    def graph(self, patch: PatchShape) -> ModelProto:
        """Build the graph for tiles and cell crops, which averages each map over the patch and over a cell's mask."""
        from histozoo.graph.feature_maps import build_pooled_graph

        strides = self.get_layout().strides
        height, width = (size + -size % strides[-1] for size in (patch.height, patch.width))
        return build_pooled_graph(self.build_dense_graph(PatchShape(3, height, width)), strides, patch)


class Classifier(Settings, ABC):
    """Learns to predict class scores from features."""

    accepts: ClassVar[frozenset[Kind]] = frozenset({Kind.VECTOR})
    costly: ClassVar[bool] = False
    """True if one fit takes so long that `train` runs cross-validation only on request."""

    @abstractmethod
    def fit(self, data: TrainingData, context: FitContext) -> Fitted:
        """Tune hyperparameters on `data.folds` if necessary, then fit on all of `data`."""


def _normalize_length(text: object) -> str:
    """Return the canonical spelling of `text`: "auto", or a positive number followed by "um" or "px"."""
    normalized_text = str(text).strip().lower()
    if normalized_text == "auto":
        return "auto"
    match = re.fullmatch(r"(\d*[.,]?\d+) *([u\u00b5\u03bc]m|px)", normalized_text)
    length = float(match[1].replace(",", ".")) if match else 0
    if not match or not length:
        raise ValueError("give a length with its unit, such as 8um or 20px")
    unit = "px" if match[2] == "px" else "um"
    return f"{length:g}{unit}"


class CellDetector(Settings, ABC):
    """Segments the cells in one block of a slide. Core resamples the blocks and merges their cells."""

    pixels_across: ClassVar[float]
    """The diameter of a typical cell in px, after blocks are resampled for this detector."""
    margin: ClassVar[int]
    """The maximum distance, in resampled px, at which a pixel can affect the segmentation of a cell."""

    credit: ClassVar[str] = ""
    """The attribution of the detector's pretrained weights, for the model card."""

    diameter: Annotated[str, BeforeValidator(_normalize_length)] = "auto"
    """The diameter of a typical cell, such as 8um or 20px."""

    def settled(self, samples: Sequence[np.ndarray], mpp: float | None) -> Self:
        """Return the detector with every "auto" setting resolved from `samples`, full-resolution crops at `mpp`."""
        return self.model_copy(update={"diameter": "8um"}) if self.diameter == "auto" else self

    @abstractmethod
    def label(self, pixels: np.ndarray) -> np.ndarray:
        """Segment uint8 `[H, W, 3]` `pixels` into a label image: 0 is background, and cells are numbered from 1."""

    def fit(self, images: Sequence[MarkedImage], context: FitContext) -> ModelProto | None:
        """Fine-tune on annotated `images`, and return a graph like that of `MapDetector.graph` for the model file.

        The graph's `doc_string`, if it has one, is shown to the user and stored in the model card.
        """
        return None

    @property
    def description(self) -> dict[str, Any]:
        return describe_component(self)

    @property
    def is_trainable(self) -> bool:
        return type(self).fit is not CellDetector.fit


class Aggregator(Settings, ABC):
    """Aggregates the tiles of a slide or an image into class scores for the whole slide or image."""

    needs_every_tile: ClassVar[bool] = True
    """False if a random sample of a slide's tiles gives about the same result, which makes calibration faster."""

    @abstractmethod
    def graph(self, classes: int) -> ModelProto:
        """Build a graph from the evidence `[N, size]` and area `[N, 1]` of all tiles. A full tile has the area 1.

        The evidence is the classifier's probabilities, unless `fit` returns a graph that computes it. The outputs are
        non-negative class scores `[1, classes]`, which core calibrates, and per-class tile weights `[N, classes]`.
        """

    def fit(self, slides: TrainingSlides, context: FitContext) -> ModelProto | None:
        """Train on slide-level labels, and return a graph from a tile's features to its evidence, a short vector."""
        return None


def convert_diameter_to_px(diameter: str, image_name: object, mpp: float | None) -> float:
    """Convert `diameter`, such as "8um" or "20px", to the pixels of an image at `mpp`."""
    if diameter.endswith("px"):
        return float(diameter[:-2])
    if mpp is None:
        raise HistozooError(
            f"{image_name} states no pixel size, and the cell diameter is {diameter}. Give its um/px with --mpp, "
            "or the diameter in pixels, as in --diameter 20px."
        )
    return float(diameter[:-2]) / mpp


@dataclass(frozen=True)
class Method:
    """A named extractor and classifier with default settings. Both are referenced by name, in any installed plugin."""

    name: str
    summary: str
    citation: str
    extractor: str
    classifier: str
    defaults: Mapping[str, object] = field(default_factory=dict)
    """Settings that override the defaults of the extractor and the classifier."""
    stain_augmentation: bool = True
    """False for a method that reproduces a paper without stain augmentation."""


@dataclass(frozen=True)
class Pretrained:
    """A trained model that is distributed with a plugin."""

    name: str
    """A name of the form `method.dataset`."""
    summary: str
    path: Path
    """The file that `histozoo.pack` wrote."""
    is_packed: bool = True
    """False if `path` is a complete model file instead, which includes any pretrained backbone."""


@dataclass(frozen=True)
class Exporter:
    """A target of `histozoo export --to NAME`."""

    name: str
    summary: str
    write: Callable[[Model, Path], None]
    """Writes the files into an empty directory. Core then moves them to the output directory."""
    needs_patch_classifier: bool = True
    """Whether `export` refuses pixel models and dense cell models, which do not map one patch to one class."""
    install_scripts: Callable[[Path | None], list[Path]] | None = None
    """Installs scripts that call histozoo into the target program's user directory, or with None finds that first."""
