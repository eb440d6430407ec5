"""The training loop of fine-tuning, and the optimiser that it shares with pretraining."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from histozoo.builtin.detectors.unet.fine_tuning.crops import Batch
from histozoo.builtin.detectors.unet.fine_tuning.network import Network

MAP_LOSS_WEIGHTS = (3.0, 1.0)  # for the centre and inside maps: centres matter more and cover fewer pixels
MOMENTUM = 0.9
ADAM_RATE_FACTOR = 0.25  # relative to the learning rate of the kernels
WARM_UP_STEPS = 5


def make_lr_schedule(peak_rate: float, step_count: int) -> list[float]:
    """Return the learning rate of each step: a linear warm-up, multiplied by a linear decay to zero."""
    return [peak_rate * min((step + 1) / WARM_UP_STEPS, 1) * (1 - step / step_count) for step in range(step_count)]


def iter_training_steps(network: Network, batches: Iterator[Batch], learning_rates: Sequence[float]) -> Iterator[float]:
    """Run one step on the unfrozen parameters for each of `learning_rates`, and yield its loss.

    A learning rate is the norm of a kernel's update relative to the norm of the kernel.
    """
    network.to(memory_format=torch.channels_last).train()
    parameters = {name: weights for name, weights in network.named_parameters() if weights.requires_grad}
    kernels = [weights for name, weights in parameters.items() if weights.ndim == 4 and "head" not in name]
    momenta = [torch.zeros_like(kernel) for kernel in kernels]
    adam_parameters = [weights for name, weights in parameters.items() if weights.ndim < 4 or "head" in name]
    adam = torch.optim.Adam(adam_parameters, betas=(MOMENTUM, 0.99), fused=True)
    device = kernels[0].device
    map_weights = torch.tensor(MAP_LOSS_WEIGHTS, device=device)[:, None, None]
    for rate in learning_rates:
        pixels, maps, weights = (torch.as_tensor(array).to(device, non_blocking=True) for array in next(batches))
        loss = functional.binary_cross_entropy_with_logits(network(pixels), maps, weights * map_weights)
        network.zero_grad()
        loss.backward()
        adam.param_groups[0]["lr"] = ADAM_RATE_FACTOR * rate
        adam.step()
        for kernel, momentum in zip(kernels, momenta, strict=True):
            apply_muon_step(kernel, momentum, rate)
        yield loss.item()


@torch.no_grad()
def apply_muon_step(kernel: Tensor, momentum: Tensor, rate: float) -> None:
    """Update `kernel` with Muon (Jordan et al., 2024), which orthogonalises the update and so needs few steps.

    `torch.optim.Muon` does not accept convolution kernels, and uses bfloat16, which is slow on most CPUs.
    """
    assert kernel.grad is not None
    momentum.lerp_(kernel.grad, 1 - MOMENTUM)
    update = kernel.grad.lerp(momentum, MOMENTUM).flatten(1)
    update = update / (update.norm() + 1e-12)
    for _ in range(5):  # Newton-Schulz iterations
        gram_matrix = update @ update.T
        update = torch.addmm(
            update, torch.addmm(gram_matrix, gram_matrix, gram_matrix, beta=-4.775, alpha=2.0315), update, beta=3.4445
        )
    # With a constant kernel norm, a learning rate has the same effect before and after batch norm is folded.
    kernel_norm = kernel.norm()
    kernel -= update.view(kernel.shape) * (rate * kernel_norm / (update.norm() + 1e-12))
    kernel *= kernel_norm / kernel.norm()
