"""The features that `pruning.py` compares: after each stage or block, at two input sizes, and with token merging."""

from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import timm
import torch
from networks import read_patches
from peers.nets import BACKBONES, Standardisation
from torch import nn
from torch.nn import functional

INPUT_SIZES_PX = 224, 112
MERGED_TOKEN_COUNTS = {2: 90, 4: 45, 7: 25}  # before the block with each index
BATCH_SIZE = 4


def run_block(block: nn.Module, tokens: torch.Tensor, sizes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output tokens and the keys. Attention is weighted by `sizes`, the number of patches in each token."""
    projections = block.attn.qkv(block.norm1(tokens)).unflatten(2, (3, block.attn.num_heads, -1))
    queries, keys, values = projections.permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(queries, keys, values, sizes.log()[:, None, None, :, 0])
    tokens = tokens + block.attn.proj(attended.transpose(1, 2).flatten(2))
    return tokens + block.mlp(block.norm2(tokens)), keys.mean(1)


def merge_tokens(
    tokens: torch.Tensor, sizes: torch.Tensor, keys: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge `count` even tokens into their most similar odd ones (Bolya et al., Token Merging, ICLR 2023)."""
    keys = functional.normalize(keys, dim=-1)
    similarities = keys[:, ::2] @ keys[:, 1::2].transpose(1, 2)
    similarities[:, 0] = -torch.inf  # the class token
    best_similarities, partners = similarities.max(-1)
    order = best_similarities.argsort(-1, descending=True)[..., None]
    sources = order[:, :count]
    destinations = partners[..., None].gather(1, sources).expand(-1, -1, tokens.shape[2] + 1)
    even, odd = (torch.cat([tokens * sizes, sizes], dim=2)[:, start::2] for start in (0, 1))
    sums = odd.scatter_add(1, destinations, even.take_along_dim(sources, 1))
    sums = torch.cat([even.take_along_dim(order[:, count:].sort(1)[0], 1), sums], dim=1)
    return sums[..., :-1] / sums[..., -1:], sums[..., -1:]


def iter_block_features(
    network: nn.Module, images: torch.Tensor, merged_counts: dict[int, int]
) -> Iterator[torch.Tensor]:
    """Yield the class token and the mean patch token after each block."""
    tokens = network._pos_embed(network.patch_embed(images))  # noqa: SLF001
    sizes = torch.ones_like(tokens[..., :1])
    keys = tokens
    for index, block in enumerate(network.blocks):
        if index in merged_counts:
            tokens, sizes = merge_tokens(tokens, sizes, keys, merged_counts[index])
        tokens, keys = run_block(block, tokens, sizes)
        normalised_tokens = network.norm(tokens)
        yield torch.cat([normalised_tokens[:, 0], normalised_tokens[:, 1:].mean(1)], dim=1)


@torch.no_grad()
def compute_features(name: str, files: Sequence[Path]) -> dict[str, np.ndarray]:
    is_transformer = name == "vit-s"
    options = {"dynamic_img_size": True} if is_transformer else {"features_only": True, "out_indices": (1, 2, 3, 4)}
    network = timm.create_model(BACKBONES[name], pretrained=True, **options).eval()

    def run_batch(batch_files: Sequence[Path]) -> dict[str, torch.Tensor]:
        images = Standardisation()(read_patches(batch_files))
        features = {}
        for size in INPUT_SIZES_PX:
            resized = functional.interpolate(images, size, mode="bilinear", antialias=True)
            if is_transformer:
                stages = iter_block_features(network, resized, {})
            else:
                stages = (maps.mean((2, 3)) for maps in network(resized))
            features |= {f"{size}/{depth}": values for depth, values in enumerate(stages, start=1)}
        if is_transformer:
            *_, features["tome/12"] = iter_block_features(network, images, MERGED_TOKEN_COUNTS)
        return features

    batches = list(map(run_batch, batched(files, BATCH_SIZE, strict=False)))
    return {variant: torch.cat([batch[variant] for batch in batches]).numpy() for variant in batches[0]}
