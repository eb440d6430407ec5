"""The feature maps of the cell detector, as a dense extractor."""

from typing import TYPE_CHECKING

from histozoo.builtin.detectors.unet import WEIGHTS_PATH
from histozoo.contract.components import DenseExtractor
from histozoo.contract.kinds import DenseLayout, PatchShape

if TYPE_CHECKING:
    from onnx import ModelProto


class DetectorMaps(DenseExtractor):
    """The feature maps of the cell detector. For cells they come from the pass that detects them, at little cost."""

    name = "unet"

    def get_layout(self) -> DenseLayout:
        return DenseLayout(strides=(4, 8, 16), margin=96)

    def build_dense_graph(self, window: PatchShape) -> ModelProto:
        import onnx

        from histozoo.graph.building import remove_unused_nodes

        network = onnx.load_model_from_string(WEIGHTS_PATH.read_bytes())
        del network.graph.output[0]
        remove_unused_nodes(network.graph)
        for value, stride in zip(
            [*network.graph.input, *network.graph.output], (1, *self.get_layout().strides), strict=True
        ):
            for dimension, size in zip(value.type.tensor_type.shape.dim[2:], window[1:], strict=True):
                dimension.dim_value = size // stride
        return network
