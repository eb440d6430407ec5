"""Measure the stride of a segmentation network, and the margin at which its windows join without seams."""

import logging
from typing import NamedTuple

import numpy as np
from PIL import Image

from histozoo.conversion.wrapping.score_graph import ScoreGraph
from histozoo.graph import Array
from histozoo.model.card import PixelLayout
from histozoo.utils.errors import HistozooError, UsageError

DEFAULT_WINDOW_SIZE_PX = 512
MAX_LOG_PROBABILITY_DIFFERENCE = 1e-3  # between two windows at a seam; unlike a probability, it does not saturate
MIN_PROBABILITY = 1e-30
MAX_RELATIVE_SHIFT_ERROR = 0.1
MAX_SHIFT_PX = 32  # the total stride of common encoders
MAX_MARGIN_FRACTION = 3 / 8

logger = logging.getLogger(__name__)


class Segmentation(NamedTuple):
    graph: ScoreGraph
    """Gives `[N, classes, H / stride, W / stride]` probabilities."""
    layout: PixelLayout
    seam_difference: float
    """The largest difference in probability between neighbouring windows at their seam, on a synthetic texture."""


class _WindowProbe:
    """Runs a graph of probability maps on overlapping windows of one synthetic texture."""

    def __init__(self, probability_graph: ScoreGraph) -> None:
        self._graph = probability_graph
        self.size = probability_graph.size[0]
        self._texture = _generate_texture(2 * self.size)
        self.first_map = self.compute_log_map(0, 0)

    def compute_log_map(self, top: int, left: int) -> np.ndarray:
        window = self._texture[None, top : top + self.size, left : left + self.size]
        return np.log(self._graph.compute_scores(window)[0].clip(MIN_PROBABILITY))

    def read_seams(self, layout: PixelLayout, crop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the log probabilities at a horizontal and a vertical seam, from the windows on its two sides."""
        inner_size = self.size - 2 * layout.margin
        start = (layout.margin - crop) // layout.stride
        stop = start + inner_size // layout.stride
        lower_map = self.compute_log_map(inner_size, 0)
        right_map = self.compute_log_map(0, inner_size)
        first_seams = (
            self.first_map[:, stop - 1 : stop + 1, start:stop],
            self.first_map[:, start:stop, stop - 1 : stop + 1],
        )
        second_seams = lower_map[:, start - 1 : start + 1, start:stop], right_map[:, start:stop, start - 1 : start + 1]
        return np.concatenate(first_seams, axis=None), np.concatenate(second_seams, axis=None)


def fit_pixel_layout(probability_graph: ScoreGraph, margin: int | None, min_output_margin: int) -> Segmentation:
    """Find the layout of a graph of probability maps. `margin` is the value of --margin, in input pixels."""
    name = probability_graph.name
    size = probability_graph.size[0]
    map_size = probability_graph.shape[1]
    if probability_graph.size != (size, size) or probability_graph.shape[1:] != (map_size, map_size):
        raise HistozooError(f"{name} is a segmentation network, so its input and output must be square. Export it so.")
    probe = _WindowProbe(probability_graph)
    stride = _find_stride(probe, name)
    crop = (size - map_size * stride) // 2
    if margin is None:
        margins = _list_margins(size, stride, crop + max(min_output_margin, 1) * stride, name)
    elif margin % stride or not crop < margin < size / 2:
        raise UsageError(f"--margin must be a multiple of the stride, {stride} px, between {crop} and {size // 2} px.")
    else:
        margins = [margin]

    differences = {}
    for candidate in margins:
        layout = PixelLayout(stride=stride, margin=candidate)
        first_values, second_values = probe.read_seams(layout, crop)
        differences[candidate] = float(np.abs(np.exp(first_values) - np.exp(second_values)).max())
        if np.abs(first_values - second_values).max() <= MAX_LOG_PROBABILITY_DIFFERENCE:
            break
    else:
        # A margin of a quarter of the window already makes inference four times as slow.
        affordable_margins = [candidate for candidate in margins if candidate <= crop + map_size * stride / 4]
        layout = PixelLayout(stride=stride, margin=max(affordable_margins, default=margins[0]))
        logger.warning(
            "The output of %s depends on pixels beyond the margin of %d px, so its windows of %d px may leave seams: "
            "on a synthetic texture, their probabilities differ by up to %.2g. A larger --patch-size and --margin "
            "reduce them.",
            *(name, layout.margin, size, differences[layout.margin]),
        )
    if crop:
        indices = np.arange(-crop // stride, map_size + crop // stride).clip(0, map_size - 1).tolist()

        def pad_maps(maps: Array) -> Array:
            return maps.take(indices, axis=2).take(indices, axis=3)

        probability_graph = probability_graph.append_step(pad_maps)
    return Segmentation(probability_graph, layout, differences[layout.margin])


def _find_stride(probe: _WindowProbe, name: str) -> int:
    """Return the stride by which a shift of the input shifts the output. Unpadded convolutions also crop it."""
    size = probe.size
    map_size = probe.first_map.shape[1]
    if map_size == size:
        return 1
    strides = [
        stride
        for stride in range(size // map_size, 0, -1)
        if size % stride == 0 and (size - map_size * stride) % (2 * stride) == 0
    ]
    errors: dict[int, float] = {}
    for stride in strides:
        map_shift = _round_down_to_power_of_two(min(MAX_SHIFT_PX // stride, map_size // 4))
        shifted_map = probe.compute_log_map(0, map_shift * stride)
        differences: np.ndarray = probe.first_map[..., map_shift:] - shifted_map[..., :-map_shift]
        errors[stride] = float(abs(differences).mean())
    stride = min(errors, key=errors.__getitem__, default=0)
    deviations: np.ndarray = probe.first_map.std(axis=(1, 2))
    max_error = MAX_RELATIVE_SHIFT_ERROR * float(deviations.mean())
    if stride and (stride * map_size == size or errors[stride] <= max_error):
        return stride
    raise HistozooError(
        f"{name} maps {size} px to {map_size} px, and that output cannot be aligned with its input. Export the network "
        "with its output resized to the size of its input."
    )


def _list_margins(size: int, stride: int, min_margin: int, name: str) -> list[int]:
    """Return the ascending margins that make the offset between windows a multiple of a large power of two.

    A network that pools gives the same output in two windows only if their offset is a multiple of its total stride.
    """
    alignment = min(MAX_SHIFT_PX, _round_down_to_power_of_two(size // 4))
    margins = range(min_margin, (size + 1) // 2, stride)
    if not margins:
        raise HistozooError(f"A window of {size} px leaves {name} no pixel inside its margin. Increase --patch-size.")
    aligned_margins = [margin for margin in margins if (size - 2 * margin) % alignment == 0] or list(margins)
    return [margin for margin in aligned_margins if margin <= MAX_MARGIN_FRACTION * size] or aligned_margins[:1]


def _round_down_to_power_of_two(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)


def _generate_texture(size: int) -> np.ndarray:
    """Return `[size, size, 3]` noise in the colours of H&E, with structure at several scales."""
    rng = np.random.default_rng(0)
    texture = np.full((size, size, 3), (190.0, 140, 190))
    for scale in (2, 8, 32):
        noise = rng.integers(0, 256, (size // scale + 1, size // scale + 1, 3), np.uint8)
        enlarged_noise = Image.fromarray(noise).resize((size, size), Image.Resampling.BICUBIC)
        texture += (np.asarray(enlarged_noise) - 127.5) / 3
    return texture.clip(0, 255).astype(np.uint8)
