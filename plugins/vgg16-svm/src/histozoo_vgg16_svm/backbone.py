"""VGG16's convolutions (Simonyan and Zisserman, 2015), built directly from the weights, without torch."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors
import spox.opset.ai.onnx.v18 as op
from histozoo import HistozooError, PatchShape, fetch_weights, graph
from onnx import ModelProto

from histozoo_vgg16_svm.architecture import BLOCK_LAYERS, BLOCK_WIDTHS, MAP_STRIDES

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)
WEIGHT_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


def build_backbone_graph(source: str, blocks: Sequence[int], patch: PatchShape) -> ModelProto:
    """Return the graph of the mean activations of `blocks`. For a cell, the means inside its mask are appended."""
    min_size_px = 2 ** (max(blocks) - 1)
    if min(patch.height, patch.width) < min_size_px:
        raise HistozooError(
            f"VGG16's block {max(blocks)} needs patches of at least {min_size_px} px. Choose earlier blocks."
        )
    weights = read_weights(source)

    def compute_features(patches: graph.Array) -> graph.Array:
        patch_means = []
        cell_means = []
        mask = graph.cell_mask(patches)
        mask_fractions = None if mask is None else mask.reshape(1, patch.height, patch.width)
        for block, values in _iter_block_outputs(patches, weights, max(blocks)):
            if block > 1 and mask_fractions is not None:
                mask_fractions = _average_pool(mask_fractions, 2)
            if block in blocks:
                patch_means.append(graph.Array(op.global_average_pool(values.var)).flatten())
                if mask_fractions is not None:
                    cell_means.append(graph.compute_weighted_mean(values, mask_fractions))
        return graph.concatenate(patch_means + cell_means)

    return graph.trace(compute_features, patch)


def build_dense_graph(source: str, blocks: Sequence[int], window: PatchShape) -> ModelProto:
    """Return the graph of the activations of `blocks`. Blocks with the same map stride are in one output."""
    weights = read_weights(source)

    def compute_maps(images: graph.Array) -> tuple[graph.Array, ...]:
        maps_by_stride: dict[int, list[graph.Array]] = {}
        for block, values in _iter_block_outputs(images, weights, max(blocks)):
            if block in blocks:
                stride = MAP_STRIDES[block]
                maps_by_stride.setdefault(stride, []).append(_average_pool(values, stride // 2 ** (block - 1)))
        return tuple(graph.concatenate(maps) for maps in maps_by_stride.values())

    return graph.trace(compute_maps, window)


def _iter_block_outputs(
    images: graph.Array, weights: Mapping[str, np.ndarray], last_block: int
) -> Iterator[tuple[int, graph.Array]]:
    """Yield the number and the activations of each block up to `last_block`."""
    values = graph.standardised_rgb(images, IMAGENET_MEAN, IMAGENET_DEVIATION).var
    for block in range(1, last_block + 1):
        if block > 1:
            values, _ = op.max_pool(values, kernel_shape=[2, 2], strides=[2, 2])
        for layer in BLOCK_LAYERS[block]:
            kernel, bias = (graph.constant(weights[f"features.{layer}.{part}"]) for part in ("weight", "bias"))
            values = op.relu(op.conv(values, kernel, bias, kernel_shape=[3, 3], pads=[1] * 4))
        yield block, graph.Array(values)


def _average_pool(maps: graph.Array, size: int) -> graph.Array:
    return graph.Array(op.average_pool(maps.var, kernel_shape=[size] * 2, strides=[size] * 2)) if size > 1 else maps


def read_weights(source: str) -> Mapping[str, np.ndarray]:
    """Return the convolution weights by name from `source`: a file, a directory or a Hugging Face model."""
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "model.safetensors"
    elif not path.exists() and path.suffix.lower() not in WEIGHT_FILE_SUFFIXES:
        path = fetch_weights(source, "model.safetensors")
    expected_shapes: dict[str, tuple[int, ...]] = {}
    input_width = 3
    for block, layers in BLOCK_LAYERS.items():
        for layer in layers:
            expected_shapes[f"features.{layer}.weight"] = (BLOCK_WIDTHS[block], input_width, 3, 3)
            expected_shapes[f"features.{layer}.bias"] = (BLOCK_WIDTHS[block],)
            input_width = BLOCK_WIDTHS[block]
    try:
        weights = _read_tensors(path, list(expected_shapes))
    except Exception as error:  # safetensors and torch raise different exception types
        raise HistozooError(
            f"Cannot read VGG16 weights from {path} ({str(error).splitlines()[0]}). Use the model.safetensors of "
            "timm/vgg16.tv_in1k or, if torch is installed, torchvision's vgg16 .pth file."
        ) from None
    if {name: values.shape for name, values in weights.items()} != expected_shapes:
        raise HistozooError(f"{path} has the wrong layer shapes. Use the weights of VGG16 without batch normalisation.")
    return weights


def _read_tensors(path: Path, names: list[str]) -> dict[str, np.ndarray]:
    if path.suffix.lower() in WEIGHT_FILE_SUFFIXES[1:]:
        import torch

        state_dict = torch.load(path, map_location="cpu", weights_only=True)
        return {name: state_dict[name].float().numpy() for name in names}
    with safetensors.safe_open(path, "numpy") as file:
        return {name: file.get_tensor(name) for name in names}
