"""VGG16-SVM: frozen ImageNet features, classified by a support vector machine."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from histozoo import Classifier, DenseExtractor, DenseLayout, FeatureExtractor, Method, PatchShape, Pretrained, hookimpl
from pydantic import Field, PositiveFloat, field_validator

from histozoo_vgg16_svm.architecture import BLOCK_LAYERS, BLOCK_WIDTHS, MAP_STRIDES

if TYPE_CHECKING:
    from histozoo import FitContext, Fitted, TrainingData
    from onnx import ModelProto

CITATION = (
    "Theodosi et al., Design of a hybrid deep learning system for discriminating between low- and high-grade "
    "colorectal cancer lesions, using microscopy images of IHC stained for AIB1 expression biopsy material. "
    "Machine Vision and Applications (2021)."
)
DEFAULT_WEIGHTS = "timm/vgg16.tv_in1k"


class VGG16(DenseExtractor):
    """The mean activations of VGG16's convolution blocks, with ImageNet weights."""

    name = "vgg16"

    blocks: Annotated[tuple[Annotated[int, Field(ge=1, le=5)], ...], Field(min_length=1)] = (1, 2, 3, 4, 5)
    """The convolution blocks whose mean activations are the features, such as 5 or 3,4,5. Blocks after the last of
    them are omitted from the model."""
    weights: str = DEFAULT_WEIGHTS
    """The VGG16 weights: a Hugging Face model, a local .safetensors file or, if torch is installed, a .pth file."""
    dense: bool = False
    """For cells: sample feature maps of the image, which is faster. If false, each cell's patch is run separately."""

    @field_validator("blocks", mode="before")
    @classmethod
    def _parse_blocks(cls, blocks: object) -> object:
        return str(blocks).replace(",", " ").split() if isinstance(blocks, str | int) else blocks

    @field_validator("blocks")
    @classmethod
    def _sort_blocks(cls, blocks: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(blocks)))

    def graph(self, patch: PatchShape) -> ModelProto:
        from histozoo_vgg16_svm.backbone import build_backbone_graph

        return build_backbone_graph(self.weights, self.blocks, patch)

    def get_layout(self) -> DenseLayout:
        strides = tuple(sorted({MAP_STRIDES[block] for block in self.blocks}))
        radius = sum(len(BLOCK_LAYERS[block]) * 2 ** (block - 1) for block in range(1, self.blocks[-1] + 1))
        # Interpolation between positions needs one more position on each side.
        return DenseLayout(strides, margin=radius + -radius % strides[-1] + strides[-1])

    def build_dense_graph(self, window: PatchShape) -> ModelProto:
        from histozoo_vgg16_svm.backbone import build_dense_graph

        return build_dense_graph(self.weights, self.blocks, window)

    def feature_names(self, patch: PatchShape) -> list[str]:
        names = [f"block{block}_{channel}" for block in self.blocks for channel in range(BLOCK_WIDTHS[block])]
        if patch.channels == 4:  # the fourth channel is a cell's mask
            return names + [f"{name}_in_cell" for name in names]
        return names

    def pretrained_weights(self) -> Mapping[str, str]:
        path = Path(self.weights).expanduser()
        return {"source": path.name if path.exists() else self.weights}


class SupportVectorMachine(Classifier):
    """One-versus-one support vector machines on standardised features, with balanced classes and groups."""

    name = "svm"

    kernel: Literal["rbf", "linear"] = "rbf"
    """'rbf' (radial basis function) allows curved boundaries between classes. 'linear' allows only flat ones."""
    cost: PositiveFloat | None = None
    """The penalty C for misclassified patches. By default the lowest value that scores well in cross-validation, from
    1 to 100 for 'rbf' and from 0.001 to 1 for 'linear'."""
    gamma: PositiveFloat | None = None
    """The RBF kernel's gamma, multiplied by the number of features. By default it is chosen from 0.1, 0.3, 1 and 3 by
    cross-validation."""

    def fit(self, data: TrainingData, context: FitContext) -> Fitted:
        from histozoo_vgg16_svm.svm import fit_svm

        return fit_svm(data, context, kernel_name=self.kernel, fixed_cost=self.cost, fixed_gamma=self.gamma)


@hookimpl
def histozoo_extractors() -> list[type[FeatureExtractor]]:
    return [VGG16]


@hookimpl
def histozoo_classifiers() -> list[type[Classifier]]:
    return [SupportVectorMachine]


@hookimpl
def histozoo_methods() -> list[Method]:
    summary = "Frozen VGG16 features from ImageNet, and a support vector machine."
    paper_summary = (
        "The hDL system as its abstract describes it: only VGG16's last block, and a support vector machine."
    )
    dense_summary = "VGG16's feature maps of the whole image, sampled at each cell, and a support vector machine."
    return [
        Method("vgg16-svm", summary, CITATION, "vgg16", "svm"),
        Method("vgg16-svm-dense", dense_summary, CITATION, "vgg16", "svm", {"dense": True, "blocks": (1, 2, 3, 4)}),
        Method("vgg16-svm-paper", paper_summary, CITATION, "vgg16", "svm", {"blocks": 5}, stain_augmentation=False),
    ]


@hookimpl
def histozoo_models() -> list[Pretrained]:
    name = "vgg16-svm.kather2016"
    summary = "Eight tissue classes in colorectal cancer, H&E."
    return [Pretrained(name, summary, Path(__file__).with_name(f"{name}.onnx"))]
