"""A bank of multi-scale filters, which needs no pretrained weights."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator

from histozoo import graph
from histozoo.contract.components import DenseExtractor
from histozoo.contract.kinds import DenseLayout, PatchShape

if TYPE_CHECKING:
    from onnx import ModelProto

ParseInteger = BeforeValidator(lambda value: int(value) if isinstance(value, str) else value)


class FilterBank(DenseExtractor):
    """Smoothed colours, edges, ridges and texture at several scales."""

    name = "filters"

    stride: Annotated[Literal[1, 2, 4], ParseInteger] = 2
    """The resolution of the finest features in px: 1, 2 or 4. Use 1 for structures that are 1 or 2 px wide."""
    max_scale: Annotated[Literal[8, 16, 32, 64], ParseInteger] = 32
    """The size of the coarsest filters in px: 8, 16, 32 or 64. Larger filters use more context."""

    def get_layout(self) -> DenseLayout:
        strides = tuple(2**level for level in range(self.stride.bit_length() - 1, self.max_scale.bit_length()))
        # The pyramid, the derivatives and the interpolation between positions each extend by one coarsest position.
        return DenseLayout(strides, margin=3 * self.max_scale)

    def build_dense_graph(self, window: PatchShape) -> ModelProto:
        from histozoo.graph.filter_bank import compute_filter_maps

        return graph.trace(lambda images: compute_filter_maps(images, self.get_layout().strides), window)

    def feature_names(self, patch: PatchShape) -> list[str]:
        from histozoo.graph.filter_bank import list_feature_names

        names = list_feature_names(self.get_layout().strides)
        return names + [f"{name}_in_cell" for name in names] if patch.channels == 4 else names
