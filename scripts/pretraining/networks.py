"""The teacher and the student. Both return the logits of the two maps, and cell type logits with a stride of 4."""

from itertools import pairwise

import torch
from histozoo.builtin.detectors.unet.fine_tuning.network import INPUT_DEVIATION, INPUT_MEAN, Network, upsample_logits
from torch import Tensor, nn
from torch.nn import functional

TEACHER_WIDTHS = (64, 128, 192, 256)  # at strides of 2, 4, 8 and 16
FEATURE_STRIDES = {"fine_again": 4, "middle_again": 8, "coarse": 16}


class Student(nn.Module):
    """The shipped network, plus a linear cell type head that makes its features discriminative and is not exported."""

    def __init__(self, type_count: int) -> None:
        super().__init__()
        self.network = Network(batch_norm=True)
        self.type_heads = nn.ModuleDict(
            {name: nn.Conv2d(self.network.convolutions[name].out_channels, type_count, 1) for name in FEATURE_STRIDES}
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        activations = self.network.compute_activations(pixels)
        type_logits = sum(
            functional.interpolate(head(activations[name]), scale_factor=FEATURE_STRIDES[name] / 4, mode="bilinear")
            for name, head in self.type_heads.items()
        )
        return upsample_logits(activations["head"].float()), type_logits.float()


class Teacher(nn.Module):
    """A residual U-Net with about 20 times the student's cost, and no limit on its receptive field."""

    def __init__(self, type_count: int) -> None:
        super().__init__()
        self.encoder = nn.ModuleList()
        for index, (input_width, width) in enumerate(zip((3, *TEACHER_WIDTHS), TEACHER_WIDTHS, strict=False)):
            blocks = [_ResidualBlock(width) for _ in range(2 if index else 1)]
            self.encoder.append(nn.Sequential(_build_convolution(input_width, width, 4, 2), nn.ReLU(), *blocks))
        widths = TEACHER_WIDTHS[:0:-1]
        self.projections = nn.ModuleList(_build_convolution(*pair, kernel_size=1) for pair in pairwise(widths))
        self.decoder = nn.ModuleList(
            nn.Sequential(_ResidualBlock(width), _ResidualBlock(width)) for width in widths[1:]
        )
        self.head = nn.Conv2d(widths[-1], 8, 3, padding=1)
        self.type_head = nn.Conv2d(widths[-1], type_count, 1)
        nn.init.constant_(self.head.bias, -2)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        values = ((pixels - INPUT_MEAN) / INPUT_DEVIATION).contiguous(memory_format=torch.channels_last)
        encoder_outputs = []
        for stage in self.encoder:
            values = stage(values)
            encoder_outputs.append(values)
        for projection, stage, skip in zip(self.projections, self.decoder, encoder_outputs[-2::-1], strict=False):
            values = stage(functional.interpolate(projection(values), scale_factor=2.0).to(skip.dtype) + skip)
        return upsample_logits(self.head(values).float()), self.type_head(values).float()


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(_build_convolution(width, width), nn.ReLU(), _build_convolution(width, width))
        nn.init.constant_(self.layers[-1][-1].weight, 0.2)

    def forward(self, values: Tensor) -> Tensor:
        return (values + self.layers(values)).relu_()


def _build_convolution(input_width: int, width: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(input_width, width, kernel_size, stride, (kernel_size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width, momentum=0.02))
