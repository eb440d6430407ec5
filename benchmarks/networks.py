"""Build a network of `peers/nets.py`, and save its weights for the peers and an equivalent histozoo model.

python benchmarks/networks.py KATHER_DIRECTORY OUTPUT/NAME[-pruned].onnx
"""

import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from unittest.mock import patch

import histozoo
import numpy as np
import torch
from histozoo import graph
from histozoo.conversion.truncation import Cut
from histozoo_timm import TimmBackbone
from peers.nets import BACKBONES, build_network
from PIL import Image
from protocols import KATHER_OPTIONS
from sklearn.linear_model import LogisticRegression
from torch import nn

PATCH_SIZE_PX = 224
MPP = 0.5
TILES_PER_CLASS = 20
TILES_PER_CLASS_AND_SLIDE = 3
# The median selection over the folds of pruning.py.
PRUNED_NETWORKS = {
    "resnet18": "up to the 14 x 14 px map of 128 channels, on patches at half size",
    "vit-s": "up to block 7",
}
PATCH_SHAPE = histozoo.PatchShape(3, PATCH_SIZE_PX, PATCH_SIZE_PX)


def read_patch(file: Path) -> np.ndarray:
    """Fill a patch by repeating a Kather tile, which keeps its pixel size."""
    return np.tile(Image.open(file), (2, 2, 1))[:PATCH_SIZE_PX, :PATCH_SIZE_PX]


def read_patches(files: Sequence[Path]) -> torch.Tensor:
    return torch.from_numpy(np.stack(list(map(read_patch, files)))).permute(0, 3, 1, 2) / 255


def save_pruned_model(tile_directory: Path, network_name: str, output_path: Path) -> None:
    """Run `train` and `optimize --prune` on a few tiles. They are too few to select a cut, so that is given."""
    patch_directory = output_path.with_name("patches")
    counts = Counter()
    for file in sorted(tile_directory.glob("*/*.jpg")):
        key = file.parent.name, re.search(KATHER_OPTIONS["group"], file.name)[1]
        counts[key] += 1
        if counts[key] <= TILES_PER_CLASS_AND_SLIDE:
            (patch_directory / file.parent.name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(read_patch(file)).save(patch_directory / file.parent.name / f"{file.stem}.png")
    options = {"mpp": MPP, "group": KATHER_OPTIONS["group"]}
    settings = {"backbone": BACKBONES[network_name], "blocks": 1, "patch_tokens": False}
    model_path = output_path.with_stem(f"{network_name}-trained")
    histozoo.train(patch_directory, model_path, method="timm", settings=settings, stain_augmentation="never", **options)

    def select_cut(accuracies: Mapping[Cut, float], _: float) -> Cut:
        return next(cut for cut in accuracies if cut.description == PRUNED_NETWORKS[network_name])

    with patch("histozoo.conversion.pruning.select_cut", select_cut):
        histozoo.optimize(model_path, patch_directory, output_path, prune=True, **options)


def fit_last_layer(network: nn.Sequential, tile_directory: Path) -> None:
    """Fit the last layer to the Kather classes, since `optimize` needs meaningful predictions to measure agreement."""
    features = []
    for files in (sorted(directory.iterdir()) for directory in sorted(tile_directory.iterdir())):
        sampled_files = files[:: len(files) // TILES_PER_CLASS][:TILES_PER_CLASS]
        features.append(network[:-1](read_patches(sampled_files)))
    regression = LogisticRegression(max_iter=500).fit(
        torch.cat(features), np.arange(len(features)).repeat(TILES_PER_CLASS)
    )
    network[-1].weight.data = torch.tensor(regression.coef_).float()
    network[-1].bias.data = torch.tensor(regression.intercept_).float()


@torch.no_grad()
def main() -> None:
    tile_directory, model_path = map(Path, sys.argv[1:])
    if model_path.stem.endswith("-pruned"):
        save_pruned_model(tile_directory, model_path.stem.removesuffix("-pruned"), model_path)
        return
    network = build_network(model_path.stem, pretrained=True)
    if model_path.stem in BACKBONES:
        fit_last_layer(network, tile_directory)
    else:
        network[-1].weight.data = 10 * torch.eye(3)
        network[-1].bias.data = torch.zeros(3)
    torch.save(network.state_dict(), model_path.with_suffix(".pth"))
    onnx_path = model_path.with_stem(f"{model_path.stem}-bare")
    is_transformer = model_path.stem == "vit-s"
    if is_transformer:  # built in the same way as by `train --method timm`
        backbone = TimmBackbone(backbone=BACKBONES["vit-s"], blocks=1, patch_tokens=False).graph(PATCH_SHAPE)
        weights, bias = (parameter.numpy() for parameter in network[-1].parameters())
        network_graph = graph.chain(
            backbone, graph.trace(lambda features: features @ weights.T + bias, weights.shape[1:])
        )
    else:
        network_graph = graph.from_torch(network, PATCH_SHAPE)
    onnx_path.write_bytes(network_graph.SerializeToString())
    classes = [f"class{index}" for index in range(network[-1].out_features)]
    histozoo.wrap(onnx_path, model_path, classes=classes, mpp=MPP, std=None if is_transformer else [1], logits=True)


if __name__ == "__main__":
    main()
