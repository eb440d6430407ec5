"""A replay buffer of crops on the device. The CPUs prepare crops more slowly than a GPU trains on them."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from pretraining.crops import CROP_SIZE_PX
from pretraining.prediction import predict_batch

TEACHER_FRACTION = 0.6  # of a distilled target; the rest is the annotation
PSEUDO_TYPE_WEIGHT = 0.25  # of the teacher's cell types, relative to annotated ones
MAX_SHIFT_PX = 2


class ReplayBuffer:
    """Holds the latest `capacity` crops as uint8 planes: RGB, two targets, two weights, and a weight for each type.

    With a `teacher`, the targets are blended with its predictions.
    """

    def __init__(self, capacity: int, type_count: int, device: str, teacher: nn.Module | None = None) -> None:
        self._planes = torch.zeros(capacity, 7 + type_count, CROP_SIZE_PX**2, dtype=torch.uint8, device=device)
        self._type_labels = torch.arange(1, type_count + 1, device=device)[:, None, None]
        self._teacher = teacher
        self._total_count = 0
        self._size = torch.zeros((), device=device)  # a tensor, so that a CUDA graph reads its current value
        self._forward_indices, self._inverse_indices = (indices.to(device) for indices in _build_transforms())

    def add_batch(self, batch: Tensor) -> None:
        """Store a batch of `CropStream`. Its size must divide the capacity."""
        batch = batch.to(self._planes.device, non_blocking=True)
        pixels = batch[:, :3].float()
        maps = batch[:, 3:5] / 255
        type_weights = (batch[:, 7:8] == self._type_labels).float()
        if self._teacher:
            orientation = self._total_count // len(batch) % 8
            with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
                teacher_maps, teacher_types = predict_batch(self._teacher, pixels, (orientation, orientation ^ 2))
            maps = maps.lerp(teacher_maps, TEACHER_FRACTION)
            teacher_types = functional.interpolate(teacher_types, scale_factor=4.0) * (maps[:, :1] > 0.4)
            type_weights = type_weights.lerp(teacher_types, PSEUDO_TYPE_WEIGHT)
        planes = torch.cat([pixels, maps * 255, batch[:, 5:7], type_weights * 255], 1)
        start = self._total_count % len(self._planes)
        self._planes[start : start + len(batch)] = planes.round().flatten(2)
        self._total_count += len(batch)
        self._size.fill_(min(self._total_count, len(self._planes)))

    def sample_pairs(self, crop_count: int) -> tuple[Tensor, Tensor]:
        """Return two randomly rotated, flipped and shifted views of each of `crop_count` crops, as float planes.

        The second views follow all first views. Also return the indices with which `gather_pixels` aligns the views.
        """
        device = self._planes.device
        crop_indices = (torch.rand(crop_count, device=device) * (self._size - 0.5)).long().repeat(2)
        transforms = torch.randint(len(self._forward_indices), (2 * crop_count,), device=device)
        planes = gather_pixels(self._planes[crop_indices], self._forward_indices[transforms])
        return planes.float(), self._inverse_indices[transforms]


def gather_pixels(planes: Tensor, indices: Tensor) -> Tensor:
    """Rearrange the pixels of each crop in `planes` by its row of flat `indices`."""
    flat_planes = planes.flatten(2)
    return flat_planes.gather(2, indices[:, None].expand_as(flat_planes)).unflatten(2, (CROP_SIZE_PX, CROP_SIZE_PX))


def _build_transforms() -> tuple[Tensor, Tensor]:
    """Return the flat pixel indices of every combination of an orientation and a shift, and of its inverse."""
    positions = torch.arange(CROP_SIZE_PX)
    grid = torch.arange(CROP_SIZE_PX**2).view(CROP_SIZE_PX, CROP_SIZE_PX)

    def shift_grid(indices: Tensor, row_shift: int, column_shift: int) -> Tensor:
        rows, columns = ((positions + shift).clamp(0, CROP_SIZE_PX - 1) for shift in (row_shift, column_shift))
        return indices[rows][:, columns]

    forward_indices = []
    inverse_indices = []
    shifts = range(-MAX_SHIFT_PX, MAX_SHIFT_PX + 1)
    for flip_axes, turn_count, row_shift, column_shift in itertools.product(([], [1]), range(4), shifts, shifts):
        forward_indices.append(shift_grid(grid, row_shift, column_shift).flip(flip_axes).rot90(turn_count))
        inverse_indices.append(shift_grid(grid.rot90(-turn_count).flip(flip_axes), -row_shift, -column_shift))
    return torch.stack(forward_indices).flatten(1), torch.stack(inverse_indices).flatten(1)
