"""The description of an external model, which the reader of each format returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto
from pydantic import ValidationError

from histozoo.graph import Array

type Step = Callable[[Array], Array]  # maps `[N, C]` or `[N, C, H, W]` values to the same shape


class ReferenceTensors(NamedTuple):
    """An input and its postprocessed output, which the model's authors recorded. Both have the channels first."""

    pixels: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class ExternalModel:
    """A network and all that its format says about it. Axes are named by the letters b, c, y and x."""

    name: str
    """Identifies the model in messages."""
    network: ModelProto
    weight_paths: Sequence[Path] = ()
    """Files that the output must not replace."""
    input_axes: str | None = None
    """By default they are inferred from the tensor's shape, as are `output_axes`."""
    output_axes: str | None = None
    output_name: str | None = None
    preprocessing: Sequence[Step] = ()
    """From RGB values between 0 and 255 to the network's input."""
    postprocessing: Sequence[Step] = ()
    has_logits: bool = False
    class_names: Sequence[str] = ()
    """One name for each score, so a single sigmoid has one."""
    default_size: tuple[int, int] | None = None
    """The height and width of the input, unless the network or --patch-size sets them."""
    min_margin: int = 0
    """The border of a segmentation network's output that its authors discard, in output pixels."""
    reference: ReferenceTensors | None = None
    patch_fields: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `PatchSpec` other than the height and width."""
    card_fields: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)


def get_channels_first_order(axes: str) -> list[int]:
    """Return the permutation that sorts `axes` into the order b, c, y, x."""
    return [axes.index(axis) for axis in "bcyx" if axis in axes]


def format_validation_error(error: ValidationError) -> str:
    """Return the key and the message of the first failure in `error`."""
    first_error = error.errors()[0]
    return f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}".removeprefix(": ")
