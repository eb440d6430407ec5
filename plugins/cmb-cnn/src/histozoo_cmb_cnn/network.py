"""The CNN's architecture and training."""

from itertools import pairwise

import torch
from histozoo import FitContext, Fitted, TrainingData, graph, neural
from torch import nn

from histozoo_cmb_cnn.settings import CNNSettings

CONVOLUTION_WIDTHS = (16, 32, 64, 128, 128)
DENSE_WIDTHS = (256, 128, 64)
PRELU_SLOPE = 0.25
MAX_GRADIENT_NORM = 2.0
MIN_CROP_SIZE_PX = 96
MIN_DEVIATION = 8 / 255  # keeps standardisation from amplifying background noise into texture


class Network(nn.Module):
    def __init__(
        self, shape: tuple[int, ...], class_count: int, is_averaged: bool, has_gaussian_output: bool = False
    ) -> None:
        """Build the layers for images of `shape`, `(channels, height, width)`.

        If `is_averaged`, the dense layers take the spatial mean of the last feature map, else the flattened map.
        """
        super().__init__()
        channels, height, width = shape
        self.convolutions = nn.Sequential()
        self.dense = nn.Sequential()
        self.is_averaged = is_averaged
        for input_width, output_width in pairwise([channels, *CONVOLUTION_WIDTHS]):
            pool_size = min(height, 2), min(width, 2)  # a small cell crop can shrink to 1 px before the last layer
            height //= pool_size[0]
            width //= pool_size[1]
            # Pooling first gives the same values while the slopes are positive, for a quarter of the work.
            layers = (
                nn.Conv2d(input_width, output_width, 3, padding=1),
                nn.MaxPool2d(pool_size),
                nn.PReLU(1, PRELU_SLOPE),
            )
            self.convolutions.extend(layers)
        position_count = 1 if is_averaged else height * width
        for input_width, output_width in pairwise([CONVOLUTION_WIDTHS[-1] * position_count, *DENSE_WIDTHS]):
            self.dense.extend([nn.Linear(input_width, output_width), nn.PReLU(1, PRELU_SLOPE)])
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight, a=PRELU_SLOPE)
                nn.init.zeros_(layer.bias)
        output_layer = nn.Linear(DENSE_WIDTHS[-1], class_count)
        self.dense.append(output_layer)
        if has_gaussian_output:
            nn.init.kaiming_normal_(output_layer.weight, nonlinearity="linear")

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the class scores and the embedding of `images`."""
        feature_maps = self.convolutions(images)
        embedding = nn.functional.adaptive_avg_pool2d(feature_maps, 1).flatten(1)
        return self.dense(embedding if self.is_averaged else feature_maps.flatten(1)), embedding


def standardise_tiles(tiles: graph.Array) -> graph.Array:
    """Standardise each tile with one mean and deviation for all three channels, which preserves its hues."""
    # Averaging row by row loses less float32 precision than one sum over all pixels.
    rows = tiles.reshape(3 * tiles.shape[2], tiles.shape[3])
    centred = rows - rows.mean(2).mean(1)
    deviation = (centred.square().mean(2).mean(1) + MIN_DEVIATION**2).sqrt()
    return (centred / deviation).reshape(*tiles.shape[1:])


def fit_cnn(settings: CNNSettings, data: TrainingData, context: FitContext) -> Fitted:
    """Train the CNN on `data`, and return it as a graph that includes the input standardisation."""
    # Cell patches, which have a fourth channel, are excluded: their surroundings would determine the deviation.
    is_rgb = list(data.feature_names) == ["red", "green", "blue"]
    is_standardised_per_tile = settings.standardise_tiles and data.stains_vary and is_rgb
    is_averaged = settings.readout == "mean"
    has_gaussian_output = settings.output_weights == "gaussian"
    crop_size_px = [min(max(round(settings.window * size), MIN_CROP_SIZE_PX), size) for size in data.shape[1:]]
    crop_shape = (data.shape[0], *crop_size_px) if is_averaged else None
    result = neural.fit_network(
        lambda: Network(data.shape, len(data.class_names), is_averaged, has_gaussian_output),
        lambda parameters: torch.optim.SGD(parameters, settings.learning_rate, settings.momentum),
        data.through(graph.trace(standardise_tiles, data.shape)) if is_standardised_per_tile else data,
        context,
        neural.Schedule(settings.epochs, settings.patience, settings.batch_size, MAX_GRADIENT_NORM, crop_shape),
    )

    def standardise_inputs(images: graph.Array) -> graph.Array:
        if is_standardised_per_tile:
            images = standardise_tiles(images)
        return (images - result.mean) * (1 / result.deviation)

    model = graph.chain(graph.trace(standardise_inputs, data.shape), graph.from_torch(result.network, data.shape))
    return Fitted(model, held_out=result.held_out, notes=result.notes)
