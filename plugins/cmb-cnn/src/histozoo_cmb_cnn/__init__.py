"""CMB CNN: a ten-layer convolutional network with PReLU, trained from scratch."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from histozoo import Classifier, FeatureExtractor, Kind, Method, PatchShape, Pretrained, graph, hookimpl
from pydantic import Field

from histozoo_cmb_cnn.settings import CNNSettings

if TYPE_CHECKING:
    from histozoo import FitContext, Fitted, TrainingData
    from onnx import ModelProto

CITATION = (
    "Muthalakshmi et al., Deep Learning Framework for the Prediction of Childhood Medulloblastoma. "
    "Computer Systems Science and Engineering 46(1) (2023), doi:10.32604/csse.2023.032449."
)


class Pixels(FeatureExtractor):
    """The raw RGB pixels, plus the mask for a cell, for classifiers that learn their features."""

    name = "pixels"

    size: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Resize each patch to this width and height in pixels. By default it is not resized. The paper uses 256."""

    @property
    def kind(self) -> Kind:
        return Kind.IMAGE

    def graph(self, patch: PatchShape) -> ModelProto:
        from histozoo_cmb_cnn.resizing import resize_images

        def preprocess_patches(patches: graph.Array) -> graph.Array:
            images = resize_images(patches, self.size) if self.size else patches
            return images * (1 / 255)

        return graph.trace(preprocess_patches, patch)

    def feature_names(self, patch: PatchShape) -> list[str]:
        return ["red", "green", "blue", "outline"][: patch.channels]


class ConvolutionalNetwork(CNNSettings):
    """A CNN of five convolutional layers with PReLU, five pooling layers and three dense layers, trained by SGD."""

    name = "cnn"
    accepts = frozenset({Kind.IMAGE})
    costly = True

    def fit(self, data: TrainingData, context: FitContext) -> Fitted:
        from histozoo_cmb_cnn.network import fit_cnn

        return fit_cnn(self, data, context)


@hookimpl
def histozoo_extractors() -> list[type[FeatureExtractor]]:
    return [Pixels]


@hookimpl
def histozoo_classifiers() -> list[type[Classifier]]:
    return [ConvolutionalNetwork]


@hookimpl
def histozoo_methods() -> list[Method]:
    summary = "A ten-layer convolutional network, trained from scratch on rotated and flipped patches."
    return [
        Method("cmb-cnn", summary, CITATION, "pixels", "cnn"),
        Method(
            "cmb-cnn-paper",
            "The CMB network as published: uncropped patches at 256 px, and dense layers on the flattened feature map.",
            CITATION,
            "pixels",
            "cnn",
            {"size": 256, "readout": "flatten", "output_weights": "gaussian", "standardise_tiles": False},
            stain_augmentation=False,
        ),
    ]


@hookimpl
def histozoo_models() -> list[Pretrained]:
    name = "cmb-cnn.kather2016"
    summary = "Eight tissue classes in colorectal cancer, H&E."
    return [Pretrained(name, summary, Path(__file__).with_name(f"{name}.onnx"))]
