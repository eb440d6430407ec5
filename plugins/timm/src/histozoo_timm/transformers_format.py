"""Loading ViT and DINOv2 models in the transformers format as timm networks, without running a repository's code."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from timm.layers import SwiGLUPacked, resample_abs_pos_embed
from timm.models import VisionTransformer
from torch import nn

MODEL_TYPES = ("vit", "dinov2", "dinov2_with_registers")
# Applied in order to each tensor name, to turn it into timm's.
TENSOR_NAME_SUBSTITUTIONS = {
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.": "",
    r"^layernorm": "norm",
    r"^encoder\.layer": "blocks",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
UNUSED_TENSOR_PREFIXES = ("mask_token", "pooler.", "classifier.")


def build_meta_network(
    config: Mapping[str, Any], size: tuple[int, int] | None = None, register_count: int = 0
) -> VisionTransformer:
    """Build the network on torch's meta device. Keys that `config` lacks take the defaults of transformers."""
    width = config["hidden_size"]
    is_dinov2 = config["model_type"] != "vit"
    mlp_width = int(width * config.get("mlp_ratio", 4)) if is_dinov2 else config["intermediate_size"]
    layer_arguments: dict[str, Any] = {}
    if config.get("use_swiglu_ffn"):
        mlp_width = 2 * ((int(mlp_width * 2 / 3) + 7) // 8 * 8)
        layer_arguments = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    elif config.get("hidden_act", "gelu") != "gelu":
        raise ValueError(f"its activation is {config['hidden_act']}, and only gelu is supported")
    with torch.device("meta"):
        return VisionTransformer(
            img_size=size or config["image_size"],
            patch_size=config["patch_size"],
            embed_dim=width,
            depth=config["num_hidden_layers"],
            num_heads=config["num_attention_heads"],
            mlp_ratio=(mlp_width + 0.5) / width,  # timm rounds the product down
            qkv_bias=config.get("qkv_bias", True),
            init_values=1.0 if is_dinov2 else None,
            norm_layer=partial(nn.LayerNorm, eps=config.get("layer_norm_eps", 1e-6 if is_dinov2 else 1e-12)),
            reg_tokens=register_count,
            no_embed_class=True,
            num_classes=0,
            **layer_arguments,
        )


def load_network(
    config: Mapping[str, Any], state_dict: Mapping[str, torch.Tensor], size: tuple[int, int]
) -> VisionTransformer:
    """Load `state_dict` into a network for images of `size`, `(height, width)`. Missing or extra tensors raise."""
    weights = {}
    for name, tensor in state_dict.items():
        for pattern, replacement in TENSOR_NAME_SUBSTITUTIONS.items():
            name = re.sub(pattern, replacement, name)
        if not name.startswith(UNUSED_TENSOR_PREFIXES):
            weights[name] = tensor.float()
    for name in [name for name in weights if ".query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(parts)
    # Hibou has register tokens, although its configuration declares a DINOv2 without them.
    register_count = weights["reg_token"].shape[1] if "reg_token" in weights else 0
    network = build_meta_network(config, size, register_count)
    position_embeddings = weights["pos_embed"]
    weights["cls_token"] = weights["cls_token"] + position_embeddings[:, :1]
    weights["pos_embed"] = resample_abs_pos_embed(
        position_embeddings[:, 1:],
        list(network.patch_embed.grid_size),
        num_prefix_tokens=0,
        antialias=register_count > 0,
    )
    network.load_state_dict(weights, assign=True)
    return network
