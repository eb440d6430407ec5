"""Any timm backbone, including pathology foundation models, as a frozen feature extractor."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from histozoo import DenseLayout, FeatureExtractor, Method, PatchShape, Pretrained, hookimpl

from histozoo_timm.presets import find_preset
from histozoo_timm.settings import BackboneSettings

if TYPE_CHECKING:
    from onnx import ModelProto

CITATION = "Wightman, PyTorch Image Models (2019), doi:10.5281/zenodo.4414861. Please also cite the backbone."


class TimmBackbone(BackboneSettings):
    """The pooled features or the feature maps of a frozen, pretrained timm network."""

    name = "timm"

    def graph(self, patch: PatchShape) -> ModelProto:
        from histozoo_timm.backbone import build_backbone_graph

        return build_backbone_graph(self, patch)

    def get_layout(self) -> DenseLayout:
        from histozoo_timm.feature_maps import choose_layout

        return choose_layout(self)

    def build_dense_graph(self, window: PatchShape) -> ModelProto:
        from histozoo_timm.feature_maps import build_dense_graph

        return build_dense_graph(self, window)

    def pretrained_weights(self) -> Mapping[str, str]:
        from histozoo_timm.source import BackboneLoader

        loader = BackboneLoader(self.backbone)
        return {"source": loader.name, "licence": loader.licence}

    def weights_digest(self) -> str:
        from histozoo_timm.files import BackboneFiles

        return BackboneFiles(self.backbone).compute_digest()

    def pretrained_mpp(self) -> tuple[float, float] | None:
        preset = find_preset(self.backbone)
        return preset.mpp if preset else None


@hookimpl
def histozoo_extractors() -> list[type[FeatureExtractor]]:
    return [TimmBackbone]


@hookimpl
def histozoo_methods() -> list[Method]:
    summary = "Frozen features of a foundation model or any timm backbone, and linear discriminant analysis."
    dense_summary = "A timm backbone's feature maps of the whole image, sampled at each cell, and logistic regression."
    return [
        Method("timm", summary, CITATION, "timm", "lda"),
        Method("timm-dense", dense_summary, CITATION, "timm", "logistic", {"dense": True}),
    ]


@hookimpl
def histozoo_models() -> list[Pretrained]:
    summaries = {
        "timm.kather2016": "Eight tissue classes in colorectal cancer, H&E.",
        "timm.puma-tissue": "A pixel classifier of tumour, stroma and epidermis in melanoma, H&E.",
    }
    return [Pretrained(name, summary, Path(__file__).with_name(f"{name}.onnx")) for name, summary in summaries.items()]
