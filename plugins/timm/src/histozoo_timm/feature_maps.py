"""Export of a timm network as a graph from a window of an image to feature maps."""

import math
from typing import Any

import torch
from histozoo import DenseLayout, HistozooError, PatchShape, UsageError, graph
from onnx import ModelProto
from timm.models import VisionTransformer
from torch import nn

from histozoo_timm.backbone import choose_weight_bits, export_network, resize_axis, truncate_blocks
from histozoo_timm.layers import replace_layers
from histozoo_timm.settings import BackboneSettings
from histozoo_timm.source import BackboneLoader

# In tokens. Attention takes quadratic time, so a larger window costs more than its smaller overlap saves.
TRANSFORMER_WINDOW_SIZE = 16
TRANSFORMER_MARGIN = 2
MAX_DOWNSAMPLE = 4
STAGE_STRIDES = (8, 16, 32, 64)  # finer maps need much memory
STAGE_MARGIN_PX = 64
PROBE_SIZE_PX = 640


class TokenMap(nn.Module):
    """The patch tokens of a vision transformer as one map, averaged over its last `block_count` blocks."""

    def __init__(self, network: Any, block_count: int, has_context: bool) -> None:
        super().__init__()
        self.network = network
        self.block_count = min(block_count, len(network.blocks))
        self.has_context = has_context

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        maps = self.network.forward_intermediates(images, self.block_count, norm=True, intermediates_only=True)
        tokens = maps[0] if len(maps) == 1 else torch.stack(maps).mean(0)
        if not self.has_context:
            return [tokens]
        context = nn.functional.avg_pool2d(tokens, 2 * TRANSFORMER_MARGIN + 1, stride=1, padding=TRANSFORMER_MARGIN)
        return [torch.cat([tokens, context], dim=1)]


class StageMaps(nn.Module):
    """The last feature map at each of `strides`, of a network that timm created with `features_only`."""

    def __init__(self, network: Any, strides: tuple[int, ...]) -> None:
        super().__init__()
        self.network = network
        self.strides = strides

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        maps = dict(zip(self.network.feature_info.reduction(), self.network(images), strict=True))
        is_channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        return [maps[stride].permute(0, 3, 1, 2) if is_channels_last else maps[stride] for stride in self.strides]


def choose_layout(settings: BackboneSettings) -> DenseLayout:
    loader = BackboneLoader(settings.backbone, settings.arguments)
    network = loader.build_meta_network()
    if isinstance(network, VisionTransformer):
        stride = network.patch_embed.feat_ratio() * _choose_downsample(settings.scale)
        size = 2 ** round(math.log2(TRANSFORMER_WINDOW_SIZE * stride))
        return DenseLayout((stride,), TRANSFORMER_MARGIN * stride, min(max(size, 128), 1024))
    if not (strides := _find_stage_strides(loader)):
        raise UsageError(
            f"{loader.name} has no feature maps that cover the image at a stride in {STAGE_STRIDES}. Choose a plain "
            "vision transformer, or a backbone such as resnet18. For cells, --set dense=false works with any backbone."
        )
    return DenseLayout(strides, STAGE_MARGIN_PX)


def _find_stage_strides(loader: BackboneLoader) -> tuple[int, ...]:
    """Return those of `STAGE_STRIDES` at which the network has a map. Unpadded convolutions give smaller maps."""
    try:
        network = loader.build_meta_network(features_only=True)
    except HistozooError:
        return ()
    strides = tuple(stride for stride in STAGE_STRIDES if stride in network.feature_info.reduction())
    if network.pretrained_cfg.get("fixed_input_size"):
        return strides
    with torch.device("meta"):
        maps = StageMaps(network, strides).eval()(torch.empty(1, 3, PROBE_SIZE_PX, PROBE_SIZE_PX))
    return tuple(
        stride for stride, values in zip(strides, maps, strict=True) if values.shape[2] * stride == PROBE_SIZE_PX
    )


def build_dense_graph(settings: BackboneSettings, window: PatchShape) -> ModelProto:
    loader = BackboneLoader(settings.backbone, settings.arguments)
    strides = choose_layout(settings).strides
    bits = choose_weight_bits(loader, settings)
    is_transformer = isinstance(loader.build_meta_network(), VisionTransformer)
    downsample = _choose_downsample(settings.scale) if is_transformer else 1
    height = window.height // downsample
    width = window.width // downsample
    network: nn.Module
    if is_transformer:
        transformer = truncate_blocks(loader.load_network((height, width)), loader, settings.depth)
        network = TokenMap(transformer, settings.blocks, settings.context)
    else:
        network = StageMaps(loader.load_network((height, width), features_only=True), strides)
    replace_layers(network, bits)
    problem = f"{loader.name} cannot be exported for {window.width} x {window.height} px windows"
    network_graph = export_network(
        network, (height, width), problem, "Choose another backbone or, for cells, --set dense=false."
    )
    mean, deviation = loader.read_normalisation()

    def preprocess_windows(images: graph.Array) -> graph.Array:
        return resize_axis(resize_axis(graph.standardised_rgb(images, mean, deviation), 3, width), 2, height)

    return graph.chain(graph.trace(preprocess_windows, window), network_graph)


def _choose_downsample(scale: float) -> int:
    """Return the power of 2 that is nearest to `1 / scale`, which keeps the tokens of adjacent windows on one grid."""
    return min(1 << round(-math.log2(scale)), MAX_DOWNSAMPLE)
