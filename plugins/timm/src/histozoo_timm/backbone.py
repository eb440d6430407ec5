"""Export of a timm network as a graph from raw patches to pooled features."""

from itertools import compress
from typing import Any

import numpy as np
import torch
from histozoo import HistozooError, PatchShape, UsageError, graph
from onnx import ModelProto
from timm.models import VisionTransformer
from torch import nn

from histozoo_timm.layers import (
    compute_weight_bytes,
    list_supported_bits,
    replace_layers,
    restrict_last_block_to_class_token,
)
from histozoo_timm.settings import BackboneSettings
from histozoo_timm.source import BackboneLoader, summarise_error

MIN_DOWNSCALED_SIZE_PX = 128  # small patches are cheap already, and downscaling a cell would lose needed detail
SURROUNDINGS_FADE_FRACTION = 0.6  # fading a cell's surroundings shows a frozen network which cell to describe


class PooledBackbone(nn.Module):
    """A timm network whose pooled features are averaged over rotations of the input and over its last blocks."""

    def __init__(self, network: Any, settings: BackboneSettings) -> None:
        super().__init__()
        self.network = network
        self.rotation_count = settings.turns
        self.token_selectors = settings.class_token, settings.patch_tokens
        has_class_token = getattr(network, "global_pool", None) == "token"
        self.prefix_token_count = getattr(network, "num_prefix_tokens", 0) if has_class_token else 0
        self.block_count = min(settings.blocks, len(network.blocks)) if isinstance(network, VisionTransformer) else 1

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # A non-square patch keeps its shape only under a rotation by 180 degrees.
        rotations = range(4) if images.shape[2] == images.shape[3] else (0, 2)
        views = [
            images.rot90(rotation, (2, 3)) if rotation else images for rotation in rotations[: self.rotation_count]
        ]
        return torch.stack(
            [self._pool_tokens(tokens) for view in views for tokens in self._compute_block_outputs(view)]
        ).mean(0)

    def _compute_block_outputs(self, images: torch.Tensor) -> list[torch.Tensor]:
        if self.block_count == 1 or not self.prefix_token_count:
            return [self.network.forward_features(images)]
        outputs = self.network.forward_intermediates(
            images, self.block_count, return_prefix_tokens=True, norm=True, output_fmt="NLC", intermediates_only=True
        )
        return [torch.cat([prefix_tokens, patch_tokens], dim=1) for patch_tokens, prefix_tokens in outputs]

    def _pool_tokens(self, tokens: torch.Tensor) -> torch.Tensor:
        features = self.network.forward_head(tokens, pre_logits=True)
        prefix_count = self.prefix_token_count
        if features.ndim == 3:  # the model does no pooling and returns all tokens
            tokens = features
            features = tokens[:, 0]
            prefix_count = self.network.num_prefix_tokens
        if not prefix_count:
            return features
        mean_patch_token = tokens[:, prefix_count:].mean(1)
        return torch.cat(list(compress([features, mean_patch_token], self.token_selectors)), dim=1)


def build_backbone_graph(settings: BackboneSettings, patch: PatchShape) -> ModelProto:
    loader = BackboneLoader(settings.backbone, settings.arguments)
    mean, deviation = loader.read_normalisation()
    patch_embedding = getattr(loader.build_meta_network(), "patch_embed", None)
    token_height, token_width = np.broadcast_to(getattr(patch_embedding, "patch_size", 1), 2).tolist()
    height = _compute_input_size(patch.height, token_height, settings.scale)
    width = _compute_input_size(patch.width, token_width, settings.scale)
    network = load_pooled_backbone(loader, settings, (height, width))
    problem = f"{loader.name} cannot be exported for {patch.width} x {patch.height} px patches"
    network_graph = export_network(
        network, (height, width), problem, "Set --patch-size to the size that it was trained at."
    )

    def preprocess_patches(patches: graph.Array) -> graph.Array:
        images = graph.standardised_rgb(graph.faded(patches, SURROUNDINGS_FADE_FRACTION), mean, deviation)
        return resize_axis(resize_axis(images, 3, width), 2, height)

    return graph.chain(graph.trace(preprocess_patches, patch), network_graph)


def export_network(network: nn.Module, size: tuple[int, int], problem: str, remedy: str) -> ModelProto:
    """Return the graph of `network` for RGB inputs of `size`. An error states `problem` and `remedy`."""
    try:
        return graph.from_torch(network, (3, *size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise HistozooError(f"{problem} ({summarise_error(error.__cause__ or error)}). {remedy}") from None


def load_pooled_backbone(loader: BackboneLoader, settings: BackboneSettings, size: tuple[int, int]) -> PooledBackbone:
    bits = choose_weight_bits(loader, settings)
    network = PooledBackbone(truncate_blocks(loader.load_network(size), loader, settings.depth), settings).eval()
    if not settings.patch_tokens:
        restrict_last_block_to_class_token(network.network)
    replace_layers(network, bits)
    return network


def choose_weight_bits(loader: BackboneLoader, settings: BackboneSettings) -> int:
    """Return the bits per dense-layer weight. Raise `HistozooError` if the network would exceed ONNX's size limit."""
    network = truncate_blocks(loader.build_meta_network(), loader, settings.depth)
    supported_bits = list_supported_bits(network)
    bits: int = settings.bits or max(supported_bits or [8])
    if bits not in supported_bits:
        remedy = "Omit the setting 'bits'" if supported_bits else "Choose a smaller backbone"
        raise HistozooError(
            f"{loader.name} has {compute_weight_bytes(network, bits) / 1e9:.1f} GB of weights in {bits} bits, "
            f"which exceeds ONNX's limit of 2 GB for a model. {remedy}."
        )
    return bits


def truncate_blocks(network: Any, loader: BackboneLoader, depth: int | None) -> Any:
    if depth is not None:
        if not isinstance(network, VisionTransformer):
            raise UsageError(f"The setting 'depth' is only for plain vision transformers, not {loader.name}. Omit it.")
        if depth > len(network.blocks):
            raise UsageError(
                f"{loader.name} has {len(network.blocks)} blocks, so depth={depth} is too large. Lower it."
            )
        network.blocks = network.blocks[:depth]
    return network


def _compute_input_size(size_px: int, token_size_px: int, scale: float) -> int:
    """Return the network's input size for a patch dimension of `size_px`, as a multiple of `token_size_px`."""
    if scale != 1:
        scaled_size_px = token_size_px * round(size_px * scale / token_size_px)
        size_px = max(scaled_size_px, min(size_px, MIN_DOWNSCALED_SIZE_PX))
    return size_px + -size_px % token_size_px


def resize_axis(images: graph.Array, axis: int, length: int) -> graph.Array:
    """Pad or downscale `axis` of `images` to `length`."""
    if length >= images.shape[axis]:
        return _pad_axis(images, axis, length)
    # Resampling by a matrix product gives the same result in every runtime.
    identity = torch.eye(images.shape[axis])[None, None]
    size = (images.shape[axis], length)
    matrix = nn.functional.interpolate(identity, size, mode="bilinear", antialias=True)[0, 0].numpy()
    return images @ matrix if axis == 3 else graph.Array(graph.constant(matrix.T)) @ images


def _pad_axis(images: graph.Array, axis: int, length: int) -> graph.Array:
    """Pad `axis` of `images` to `length` by reflection. Upscaling to complete tokens would change the pixel size."""
    padding = length - images.shape[axis]
    if not padding:
        return images
    leading_count = padding // 2
    trailing_count = padding - leading_count
    indices = np.pad(np.arange(images.shape[axis]), (leading_count, trailing_count), mode="reflect").tolist()
    leading = [images.take(indices[:leading_count], axis)] if leading_count else []
    trailing = images.take(indices[-trailing_count:], axis)
    return graph.concatenate([*leading, images, trailing], axis)
