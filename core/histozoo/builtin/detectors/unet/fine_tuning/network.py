"""A small U-Net with a limited receptive field, and its conversion to and from ONNX."""

import copy
from typing import Any, Self

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torch.nn import functional

# (input channels, output channels, kernel size, stride). The names are those of the stored weights.
# No layer runs at full resolution, which would be the most expensive and add little accuracy.
# The receptive field has a radius of 87 px, and `MapDetector` allows 88.
LAYERS = {
    "stem": (3, 32, 4, 2),
    "to_fine": (32, 48, 3, 2),
    "fine_first": (48, 48, 3, 1),
    "fine": (48, 48, 3, 1),
    "to_middle": (48, 80, 2, 2),
    "middle_first": (80, 80, 3, 1),
    "middle": (80, 80, 3, 1),
    "to_coarse": (80, 128, 2, 2),
    "coarse": (128, 128, 3, 1),
    "from_coarse": (128, 80, 1, 1),
    "middle_merge": (80, 80, 3, 1),
    "middle_again": (80, 80, 3, 1),
    "from_middle": (80, 48, 1, 1),
    "fine_merge": (48, 48, 3, 1),
    "fine_again": (48, 48, 3, 1),
    "head": (48, 8, 3, 1),  # two maps, each with 2 x 2 subpixels
}
# Skip connections: each key's output is upsampled and added to the output of its value.
SKIP_CONNECTIONS = {"from_coarse": "middle", "from_middle": "fine"}
FEATURE_LAYERS = ("fine_again", "middle_again", "coarse")  # exported after the maps, at strides of 4, 8 and 16
INPUT_MEAN = 176.0
INPUT_DEVIATION = 64.0


class Network(nn.Module):
    """Maps raw RGB pixels to the logits of the centre map and the inside map."""

    def __init__(self, batch_norm: bool = False) -> None:
        super().__init__()
        self.convolutions = nn.ModuleDict()
        self.norms = nn.ModuleDict()
        for name, (input_channels, output_channels, kernel_size, stride) in LAYERS.items():
            has_norm = batch_norm and name != "head"
            self.convolutions[name] = nn.Conv2d(
                input_channels, output_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=not has_norm
            )
            if has_norm:
                self.norms[name] = nn.BatchNorm2d(output_channels, momentum=0.02)
        nn.init.constant_(self.get_parameter("convolutions.head.bias"), -2)  # most pixels are background

    def forward(self, pixels: Tensor) -> Tensor:
        return upsample_logits(self.compute_activations(pixels)["head"])

    def compute_activations(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the output of each layer, by its name in `LAYERS`."""
        values = ((pixels - INPUT_MEAN) / INPUT_DEVIATION).contiguous(memory_format=torch.channels_last)
        activations = dict[str, Tensor]()
        for name, convolution in self.convolutions.items():
            values = convolution(values)
            if name in self.norms:
                values = self.norms[name](values)
            if name in SKIP_CONNECTIONS:
                values = functional.interpolate(values, scale_factor=2.0) + activations[SKIP_CONNECTIONS[name]]
            elif name != "head":
                values = values.relu_()
            activations[name] = values
        return activations

    def fold_batch_norm(self) -> Self:
        """Return a copy with each batch normalisation folded into its convolution."""
        network = copy.deepcopy(self).eval()
        for name in list(network.norms):
            layers: tuple[Any, Any] = network.convolutions[name], network.norms.pop(name)
            network.convolutions[name] = nn.utils.fuse_conv_bn_eval(*layers)
        return network


def upsample_logits(head_output: Tensor) -> Tensor:
    """Convert `[N, 8, H / 4, W / 4]` subpixel logits to `[N, 2, H, W]`."""
    half_resolution_logits = functional.pixel_shuffle(head_output, 2).contiguous()
    return functional.interpolate(half_resolution_logits, scale_factor=2.0, mode="bilinear")


def to_onnx(network: Network) -> bytes:
    """Serialise `network` without torch's exporter, so that weight names are kept and the bytes are reproducible."""
    constants = {name: weights.cpu().numpy() for name, weights in network.fold_batch_norm().state_dict().items()}
    graph_constants = {"grey": INPUT_MEAN, "spread": INPUT_DEVIATION, "twice": [1, 1, 2, 2]}
    constants |= {name: np.array(value, np.float32) for name, value in graph_constants.items()}
    nodes: list[onnx.NodeProto] = []

    def add_node(operator: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"{operator}_{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    values = add_node("Div", add_node("Sub", "pixels", "grey"), "spread")
    activations: dict[str, str] = {}
    for name, (_, _, kernel_size, stride) in LAYERS.items():
        weights = f"convolutions.{name}.weight", f"convolutions.{name}.bias"
        values = add_node("Conv", values, *weights, strides=[stride] * 2, pads=[(kernel_size - 1) // 2] * 4)
        if name in SKIP_CONNECTIONS:
            upsampled_values = add_node(
                "Resize", values, "", "twice", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
            )
            values = add_node("Add", upsampled_values, activations[SKIP_CONNECTIONS[name]])
        elif name != "head":
            values = add_node("Relu", values)
        activations[name] = values
    values = add_node("DepthToSpace", values, blocksize=2, mode="CRD")
    nodes.append(helper.make_node("Sigmoid", [add_node("Resize", values, "", "twice", mode="linear")], ["maps"]))
    outputs = [helper.make_tensor_value_info("maps", TensorProto.FLOAT, ["batch", 2, "height", "width"])]
    for name in FEATURE_LAYERS:
        nodes.append(helper.make_node("Identity", [activations[name]], [name]))
        shape: list[str | int] = ["batch", LAYERS[name][1], f"{name}_height", f"{name}_width"]
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    graph = helper.make_graph(
        nodes,
        "cell detector",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 3, "height", "width"])],
        outputs,
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8).SerializeToString()


def from_onnx(model: bytes) -> Network:
    initializers = {
        tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load_from_string(model).graph.initializer
    }
    with torch.random.fork_rng(devices=[]):  # weight initialisation must not advance the caller's random state
        network = Network()
    network.load_state_dict({name: torch.tensor(initializers[name]) for name in network.state_dict()})
    return network.eval()
