"""How much tiles' probabilities change if overlapping tiles share the first stages of a convolutional network.

python benchmarks/overlap.py DATA RESNET18.pth

A shared stage runs once on the image, so a tile's border sees its neighbours' pixels instead of zero padding.
`slide_speed.py DATA resnet18` writes RESNET18.pth.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.resources import files
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import timm
import torch
from histozoo.model.runner import Runner
from peers.nets import Standardisation, load_network
from PIL import Image
from torch import nn

IMAGE_COUNT = 6
GRID_SHAPE = 3, 5  # of tiles that overlap by half
VGG_BLOCK_BOUNDS = 0, 4, 9, 16, 23, 30

type Head = Callable[[list[torch.Tensor]], np.ndarray]
"""Maps the mean activations of each stage to probabilities."""


def crop_tiles(maps: torch.Tensor) -> torch.Tensor:
    stride = maps.shape[2] // (GRID_SHAPE[0] + 1)
    corners = product(*(range(0, stride * count, stride) for count in GRID_SHAPE))
    return torch.cat([maps[..., y : y + 2 * stride, x : x + 2 * stride] for y, x in corners])


def classify_tiles(image: torch.Tensor, stages: Sequence[nn.Module], shared_count: int, head: Head) -> np.ndarray:
    means = []
    maps = image
    for index, stage in enumerate(stages):
        maps = stage(crop_tiles(maps) if index == shared_count else maps)
        means.append((crop_tiles(maps) if index < shared_count else maps).mean((2, 3)))
    return head(means)


def report_network(
    name: str, paths: Sequence[Path], tile_size_px: int, stages: Sequence[nn.Module], counts: Sequence[int], head: Head
) -> None:
    height, width = (tile_size_px // 2 * (count + 1) for count in GRID_SHAPE)
    pixels = np.stack([np.asarray(Image.open(path))[:height, :width] for path in paths])
    images = Standardisation()(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).split(1)
    expected = np.concatenate([classify_tiles(image, stages, 0, head) for image in images])
    for shared_count in counts:
        actual = np.concatenate([classify_tiles(image, stages, shared_count, head) for image in images])
        changes = np.abs(actual - expected).max(axis=1)
        agreement = np.mean(actual.argmax(1) == expected.argmax(1))
        print(f"| {name} | {shared_count} | {changes.mean():.3f} | {changes.max():.2f} | {agreement:.0%} |", flush=True)


@torch.no_grad()
def main() -> None:
    data_directory, resnet_path = map(Path, sys.argv[1:])
    paths = sorted(data_directory.glob("glas/testA_*.jpg"))[:: 60 // IMAGE_COUNT][:IMAGE_COUNT]
    print("| Network | Shared stages | Mean change in probability | Largest change | Same class |\n" + "|---" * 5 + "|")
    _, resnet, last_layer = load_network(resnet_path)
    stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
    stages = [nn.Sequential(stem, resnet.layer1), resnet.layer2, resnet.layer3, resnet.layer4]
    # The last stage has a stride of 32 px, which does not divide half a tile.
    report_network("ResNet-18", paths, 224, stages, (1, 3), lambda means: last_layer(means[-1]).softmax(1).numpy())

    layers = timm.create_model("vgg16.tv_in1k", pretrained=True).features
    stages = [layers[start:stop] for start, stop in pairwise(VGG_BLOCK_BOUNDS)]
    packed_model = Runner(files("histozoo_vgg16_svm").joinpath("vgg16-svm.kather2016.onnx").read_bytes())

    def classify_means(means: list[torch.Tensor]) -> np.ndarray:
        features = torch.cat(means, dim=1).numpy()
        return packed_model.run_batched(np.zeros((len(features), 3, 150, 150)), features)[0]

    # With the model's own 150 px, the pooling grids of overlapping tiles would not even coincide.
    report_network("vgg16-svm.kather2016", paths, 160, stages, (2, 5), classify_means)


if __name__ == "__main__":
    main()
