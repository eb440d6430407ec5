"""The networks that all tools run, from RGB in 0-1 to logits. They need only torch and timm.

python benchmarks/peers/nets.py WEIGHTS.pth NET.pt    saves one as TorchScript, for WSInfer
"""

import sys
from pathlib import Path

import torch
from torch import nn

BACKBONES = {"resnet18": "resnet18.a1_in1k", "vit-s": "vit_small_patch16_224.dino", "vit-l": "vit_large_patch16_224"}
CLASS_COUNT = 8
EXAMPLE_INPUT = torch.zeros(2, 3, 224, 224)


class Standardisation(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).reshape(3, 1, 1))
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]).reshape(3, 1, 1))

    def forward(self, images):
        return (images - self.mean) / self.deviation


def build_network(name, pretrained=False):
    if name == "near-free":
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3)).eval()
    import timm  # imported lazily, so that the near-free network's timing excludes it

    backbone = timm.create_model(BACKBONES[name], pretrained=pretrained, num_classes=0)
    return nn.Sequential(Standardisation(), backbone, nn.Linear(backbone.num_features, CLASS_COUNT)).eval()


def load_network(path):
    network = build_network(Path(path).stem)
    network.load_state_dict(torch.load(path))
    return network.requires_grad_(False)


def load_optimised_network(path):
    """Load the fastest form of a network that needs no compiler: frozen TorchScript, if torch still supports it."""
    if hasattr(torch.jit, "script"):
        return torch.jit.optimize_for_inference(torch.jit.load(Path(path).with_suffix(".pt")))
    network = load_network(path)
    if Path(path).stem == "resnet18":
        from torch.fx.experimental.optimization import fuse

        network = fuse(network)
    return network.to(memory_format=torch.channels_last)


def main():
    torch.jit.trace(load_network(sys.argv[1]), EXAMPLE_INPUT).save(sys.argv[2])


if __name__ == "__main__":
    main()
