"""sML-PNN: 69 texture and colour features, and a probabilistic neural network."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from histozoo import Classifier, FeatureExtractor, HistozooError, Method, PatchShape, Pretrained, graph, hookimpl
from pydantic import Field, NonNegativeInt, PositiveFloat

if TYPE_CHECKING:
    from histozoo import FitContext, Fitted, TrainingData
    from onnx import ModelProto

CITATION = (
    "Theodosi et al., Design of a hybrid deep learning system for discriminating between low- and high-grade "
    "colorectal cancer lesions, using microscopy images of IHC stained for AIB1 expression biopsy material. "
    "Machine Vision and Applications (2021)."
)
MIN_PATCH_SIZE_PX = 4


class TextureAndColour(FeatureExtractor):
    """69 features: histogram, co-occurrence, run length, wavelet, Tamura and Lab colour."""

    name = "sml"

    subset: Literal["all", "paper"] = "all"
    """'all' computes all 69 features. 'paper' computes only the eight that the paper's best classifier uses."""

    def graph(self, patch: PatchShape) -> ModelProto:
        from histozoo_sml_pnn.features import compute_all_features

        if min(patch.height, patch.width) < MIN_PATCH_SIZE_PX:
            raise HistozooError(
                f"sml needs patches of at least {MIN_PATCH_SIZE_PX} px, not {patch.width} x {patch.height} px. "
                "Choose a larger --patch-size."
            )

        def compute_feature_vector(patches: graph.Array) -> graph.Array:
            # One concatenation input per feature lets core prune the nodes of features that are not selected.
            features = compute_all_features(patches)
            return graph.concatenate([features[name].flatten() for name in self.feature_names(patch)])

        return graph.trace(compute_feature_vector, patch)

    def feature_names(self, patch: PatchShape) -> list[str]:
        from histozoo_sml_pnn.features import FEATURE_NAMES, PAPER_FEATURE_NAMES

        return list(FEATURE_NAMES if self.subset == "all" else PAPER_FEATURE_NAMES)


class ProbabilisticNeuralNetwork(Classifier):
    """A Gaussian kernel density for each class, on a subset of the standardised features or on their discriminants."""

    name = "pnn"

    max_features: NonNegativeInt = 8
    """The maximum number of features to select. 0 uses all features, without selection."""
    exhaustive: Annotated[int, Field(ge=1, le=3)] = 3
    """Search all subsets of up to this many features. Larger subsets are built by adding one feature at a time."""
    axes: Literal["features", "discriminants"] = "features"
    """The space in which distances are measured: the 'features' themselves, or the linear 'discriminants', which are
    the combinations of features that best separate the classes."""
    sigma: PositiveFloat | None = None
    """The width of the Gaussian kernel, in standard deviations. By default it is chosen from 0.1 to 2 by
    cross-validation."""

    def fit(self, data: TrainingData, context: FitContext) -> Fitted:
        from histozoo_sml_pnn.pnn import fit_pnn

        return fit_pnn(
            data,
            context,
            max_features=self.max_features,
            max_exhaustive_size=self.exhaustive,
            use_discriminants=self.axes == "discriminants",
            fixed_sigma=self.sigma,
        )


@hookimpl
def histozoo_extractors() -> list[type[FeatureExtractor]]:
    return [TextureAndColour]


@hookimpl
def histozoo_classifiers() -> list[type[Classifier]]:
    return [ProbabilisticNeuralNetwork]


@hookimpl
def histozoo_methods() -> list[Method]:
    summary = "69 texture and colour features, and a probabilistic neural network on their discriminants."
    paper_summary = "The sML system's best design as published: its eight features, and a probabilistic neural network."
    return [
        Method("sml-pnn", summary, CITATION, "sml", "pnn", {"max_features": 0, "axes": "discriminants"}),
        Method(
            "sml-pnn-paper",
            paper_summary,
            CITATION,
            "sml",
            "pnn",
            {"subset": "paper", "max_features": 0},
            stain_augmentation=False,
        ),
    ]


@hookimpl
def histozoo_models() -> list[Pretrained]:
    name = "sml-pnn.kather2016"
    summary = "Eight tissue classes in colorectal cancer, H&E."
    return [Pretrained(name, summary, Path(__file__).with_name(f"{name}.onnx"))]
