"""The loss and the training loop of pretraining."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from histozoo.builtin.detectors.unet.fine_tuning.training import (
    ADAM_RATE_FACTOR,
    MAP_LOSS_WEIGHTS,
    MOMENTUM,
    apply_muon_step,
)
from torch import Tensor, nn
from torch.nn import functional

from pretraining.replay import ReplayBuffer, gather_pixels

WARM_UP_STEP_COUNT = 200
EAGER_STEP_COUNT = 3  # before the capture of a CUDA graph
REPORT_INTERVAL_STEPS = 1000


@dataclass(frozen=True)
class Schedule:
    step_count: int
    steps_per_batch: int
    """The number of steps for each new batch of crops."""


@dataclass(frozen=True)
class Hyperparameters:
    learning_rate: float = 0.01
    consistency_weight: float = 10
    type_weight: float = 0.6
    pair_count: int = 64


class Trainer:
    """Trains `network` on samples of `buffer` with the optimisers of fine-tuning. On a GPU, a step is a CUDA graph."""

    def __init__(self, network: nn.Module, buffer: ReplayBuffer, hyperparameters: Hyperparameters) -> None:
        self._network = network.to(memory_format=torch.channels_last).train()
        self._buffer = buffer
        self._hyperparameters = hyperparameters
        parameters = dict(network.named_parameters())
        kernels = {name: weights for name, weights in parameters.items() if weights.ndim == 4 and "head" not in name}
        self._kernels = list(kernels.values())
        self._momenta = [torch.zeros_like(kernel) for kernel in self._kernels]
        self._device = self._kernels[0].device
        self._is_cuda = self._device.type == "cuda"
        self._rate = torch.zeros((), device=self._device)
        self._adam_rate = torch.zeros((), device=self._device)
        adam_parameters = [weights for name, weights in parameters.items() if name not in kernels]
        self._adam = torch.optim.Adam(
            adam_parameters, self._adam_rate, (MOMENTUM, 0.99), fused=True, capturable=self._is_cuda
        )
        self._graph: torch.cuda.CUDAGraph | None = None
        self._mean_losses = torch.zeros(3, device=self._device)
        """Moving averages of the map, consistency and cell type losses."""

    def train_network(self, batches: Iterator[Tensor], schedule: Schedule) -> None:
        """Train with a linear warm-up and a linear decay of the learning rate, and refill the buffer from `batches`."""
        for step in range(schedule.step_count):
            if step % schedule.steps_per_batch == 0:
                self._buffer.add_batch(next(batches))
            self._run_step(min((step + 1) / WARM_UP_STEP_COUNT, 1) * (1 - step / schedule.step_count))
            if (step + 1) % REPORT_INTERVAL_STEPS == 0:
                print(f"Step {step + 1}: losses {self._mean_losses.cpu().numpy().round(4)}", flush=True)
        self._network.eval()

    def _run_step(self, rate_factor: float) -> None:
        self._rate.fill_(rate_factor * self._hyperparameters.learning_rate)
        self._adam_rate.fill_(rate_factor * self._hyperparameters.learning_rate * ADAM_RATE_FACTOR)
        if not self._is_cuda:
            self._update_weights()
            return
        self._graph = self._graph or self._capture_graph()
        self._graph.replay()

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(EAGER_STEP_COUNT):
                self._update_weights()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # The data loader's thread allocates pinned memory during the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._update_weights()
        return graph

    def _update_weights(self) -> None:
        self._network.zero_grad()
        map_loss, consistency_loss, type_loss = self._compute_losses()
        loss = map_loss + self._hyperparameters.consistency_weight * consistency_loss
        (loss + self._hyperparameters.type_weight * type_loss).backward()
        self._adam.step()
        for kernel, momentum in zip(self._kernels, self._momenta, strict=True):
            apply_muon_step(kernel, momentum, self._rate)
        self._mean_losses.lerp_(torch.stack([map_loss, consistency_loss, type_loss]).detach(), 0.01)

    def _compute_losses(self) -> tuple[Tensor, Tensor, Tensor]:
        planes, inverse_indices = self._buffer.sample_pairs(self._hyperparameters.pair_count)
        pixels = _jitter_colours(planes[:, :3])
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._is_cuda, cache_enabled=False):
            logits, type_logits = self._network(pixels)
        weights = planes[:, 5:7] / 255
        pixel_losses = functional.binary_cross_entropy_with_logits(
            logits, planes[:, 3:5] / 255, weights, reduction="none"
        )
        map_loss = sum(weight * pixel_losses[:, index].mean() for index, weight in enumerate(MAP_LOSS_WEIGHTS)) / 2
        # The centre map must not depend on the orientation, the position in the stride grid, or the stain's strength.
        first_maps, second_maps = gather_pixels(logits[:, :1].sigmoid() * weights[:, :1], inverse_indices).chunk(2)
        consistency_loss = (first_maps - second_maps).square().mean()
        type_weights = functional.avg_pool2d(planes[:, 7:], 4) / 255
        type_loss = -(type_weights * type_logits.log_softmax(1)).sum(1).mean()
        return map_loss, consistency_loss, type_loss


def _jitter_colours(pixels: Tensor) -> Tensor:
    """Randomly fade or darken each crop, and change its white point slightly."""
    contrast = 0.75 + 0.4 * torch.rand(len(pixels), 1, 1, 1, device=pixels.device)
    gains = 1 + 0.012 * torch.randn(len(pixels), 3, 1, 1, device=pixels.device)
    return ((255 - (255 - pixels) * contrast) * gains).clamp(0, 255)
