"""Embed the thresholds and the stain filter in the network's graph, so that the graph alone defines the detector."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from histozoo import graph
from histozoo.graph.building import GraphComposer

HEAD_BIAS_NAME = "convolutions.head.bias"
COLOUR_SIGMA_PX = 2.5  # less than a cell's radius
BROWN_THRESHOLD = 4  # in 8-bit levels


def blend_weights(weights: bytes, target_weights: Sequence[bytes], fraction: float) -> bytes:
    """Interpolate the serialised ONNX model `weights` by `fraction` towards the mean of `target_weights`."""
    network = onnx.load_model_from_string(weights)
    targets = [
        {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load_model_from_string(target).graph.initializer}
        for target in target_weights
    ]
    for tensor in network.graph.initializer:
        values = numpy_helper.to_array(tensor)
        difference = np.mean([target[tensor.name] - values for target in targets], axis=0)
        tensor.CopyFrom(numpy_helper.from_array((values + fraction * difference).astype(values.dtype), tensor.name))
    return network.SerializeToString()


def build_adjusted_graph(
    weights: bytes, stain: str, centre_shift: float = 0, inside_shift: float = 0
) -> onnx.ModelProto:
    """Add `centre_shift` and `inside_shift` to the logits of the two maps, and keep only centres with `stain`."""
    network = onnx.load_model_from_string(weights)
    bias = next(tensor for tensor in network.graph.initializer if tensor.name == HEAD_BIAS_NAME)
    shifts = np.float32([centre_shift, inside_shift]).repeat(bias.dims[0] // 2)  # each map has several channels
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + shifts, HEAD_BIAS_NAME))
    if stain not in ("dab", "haematoxylin"):
        return network

    def filter_by_stain(maps: graph.Array, pixels: graph.Array) -> graph.Array:
        red, green, blue = (pixels[:, channel : channel + 1] for channel in range(3))
        if stain == "dab":
            keep_mask = graph.blurred(red - blue, COLOUR_SIGMA_PX) > BROWN_THRESHOLD
        else:  # eosin reddens a nucleus too, but only DAB leaves less blue than green
            keep_mask = graph.blurred(red.minimum(green) - blue, COLOUR_SIGMA_PX) < BROWN_THRESHOLD
        return graph.concatenate([maps[:, :1] * keep_mask, maps[:, 1:]])

    composer = GraphComposer()
    pixels = composer.add_input("pixels", network)
    stain_filter = graph.trace(filter_by_stain, (2, None, None), (3, None, None))
    maps, *feature_maps = composer.add_graph(network, pixels)
    filtered_maps = composer.add_graph(stain_filter, maps, pixels)[0]
    output_names = [output.name for output in network.graph.output]
    return composer.build_model(dict(zip(output_names, [filtered_maps, *feature_maps], strict=True)))
