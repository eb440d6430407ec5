"""Replacement layers that make a network's exported graph smaller or faster."""

import math
from typing import Any

import torch
from timm.layers import Attention
from timm.models import VisionTransformer
from timm.models.vision_transformer import Block
from torch import nn

# ONNX's limit of 2 GB, minus a reserve for the classifier.
MAX_WEIGHT_BYTES = 2**31 - 2**27
WEIGHT_BIT_WIDTHS = (32, 16, 8)


class LowPrecisionLinear(nn.Module):
    """A dense layer that stores its weights as float16 or int8, and computes in float32."""

    def __init__(self, layer: nn.Linear, bits: int) -> None:
        super().__init__()
        weights = layer.weight.detach()
        scales = weights.abs().amax(1).clamp_min(1e-30) / 127 if bits == 8 else None
        low_precision_weights = (
            weights.half() if scales is None else (weights / scales[:, None]).round_().to(torch.int8)
        )
        # The buffers' names are also the names of initialisers in exported models.
        self.stored = nn.Buffer(low_precision_weights.T.contiguous())
        self.bias = layer.bias
        self.steps = None if scales is None else nn.Buffer(scales)

    @property
    def weight(self) -> torch.Tensor:
        """The float32 weights, for architectures that access them directly."""
        return (self.stored.float() * (1 if self.steps is None else self.steps)).T

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        # Scaling the weights instead of the products would make ONNX Runtime keep two copies while it loads.
        products = values @ self.stored.float()
        products = products if self.steps is None else products * self.steps
        return products if self.bias is None else products + self.bias


class FusibleGelu(nn.Module):
    """GELU in the order of operations that ONNX Runtime fuses into one node. torch's exporter uses another order."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values * (torch.erf(values / math.sqrt(2)) + 1) * 0.5


class FirstToken(nn.Module):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens[:, :1]


def restrict_last_block_to_class_token(network: Any) -> None:
    """Skip most of the last block's computation for all tokens but the class token. Their outputs become invalid."""
    if not isinstance(network, VisionTransformer) or network.global_pool != "token":
        return
    block: Any = network.blocks[-1]
    if type(block) is Block and type(block.attn) is Attention:
        for parent, name in ((block.attn, "proj"), (block, "norm2")):
            setattr(parent, name, nn.Sequential(FirstToken(), getattr(parent, name)))


def compute_weight_bytes(network: nn.Module, bits: int) -> int:
    """Return the size of the weights of `network`, with `bits` per dense-layer weight and 32 for all others."""
    dense_count = sum(layer.weight.numel() for layer in network.modules() if type(layer) is nn.Linear)
    total_count = sum(weights.numel() for weights in network.parameters())
    return 4 * (total_count - dense_count) + dense_count * bits // 8


def list_supported_bits(network: nn.Module) -> list[int]:
    """Return the bit widths with which `network` fits in one ONNX file, in descending order."""
    return [bits for bits in WEIGHT_BIT_WIDTHS if compute_weight_bytes(network, bits) <= MAX_WEIGHT_BYTES]


def replace_layers(network: nn.Module, bits: int) -> None:
    if hasattr(network, "fused_attn"):
        network.fused_attn = False  # type: ignore[assignment]  # fused attention exports as more nodes
    for name, layer in list(network.named_children()):
        if type(layer) is nn.Linear and bits < 32:
            setattr(network, name, LowPrecisionLinear(layer, bits))
        elif isinstance(layer, nn.GELU) and layer.approximate == "none":
            setattr(network, name, FusibleGelu())
        else:
            replace_layers(layer, bits)
