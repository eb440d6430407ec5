"""Colour, edge and texture filters on an image pyramid, so that a coarse scale costs less than a fine one."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import spox.opset.ai.onnx.v18 as op

from histozoo.graph.array import Array, concatenate, constant

# An even length keeps each position at the centre of the pixels that it covers.
DOWNSAMPLING_KERNEL = np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 64
SMOOTHING = np.array([1, 2, 1]) / 4
FIRST_DIFFERENCE = np.array([-1, 0, 1]) / 2
SECOND_DIFFERENCE = np.array([1, -2, 1])
# Red minus green shows eosinophilic fibres, which differ little from their surroundings in brightness.
RGB_WEIGHTS_BY_PLANE = {"grey": (1 / 3, 1 / 3, 1 / 3), "red_green": (1, -1, 0)}
LOCAL_FEATURE_NAMES = ("red", "green", "blue", "gradient", "hessian_max", "hessian_min")
TEXTURE_FEATURE_NAMES = ("edges", "dark_ridges", "bright_ridges", "anisotropy")
TEXTURE_STRIDE_RATIO = 4
TEXTURE_OFFSET = 1e-3  # added before the logarithm; about the noise of 8-bit pixels


class Texture(NamedTuple):
    """The filter responses of a colour plane at the scale `scale`, averaged to the stride `stride`."""

    plane: str
    scale: int
    stride: int


def list_feature_names(strides: Sequence[int]) -> list[str]:
    """Return the names of the channels of all maps of `compute_filter_maps`."""
    names = []
    for stride in strides:
        names += [f"{name}_{stride}" for name in LOCAL_FEATURE_NAMES]
        for plane, scale, _ in _iter_textures(stride, strides[-1]):
            names += [f"{plane}_{name}_{scale}_mean_{stride}" for name in TEXTURE_FEATURE_NAMES]
    return names


def compute_filter_maps(images: Array, strides: Sequence[int]) -> tuple[Array, ...]:
    """Return the filter responses to 0-255 RGB `images` at each of `strides`, which are consecutive powers of 2."""

    @cache
    def compute_colours(scale: int) -> Array:
        return images * (1 / 255) if scale == 1 else _downsample(compute_colours(scale // 2))

    @cache
    def compute_derivatives(plane: str, scale: int) -> _Derivatives:
        return _Derivatives(compute_colours(scale), RGB_WEIGHTS_BY_PLANE[plane])

    @cache
    def compute_energies(texture: Texture) -> Array:
        if texture.stride == texture.scale:
            return compute_derivatives(texture.plane, texture.scale).compute_energies()
        return _downsample(compute_energies(texture._replace(stride=texture.stride // 2)))

    def compute_map(stride: int) -> Array:
        grey = compute_derivatives("grey", stride)
        channels = [compute_colours(stride), grey.gradient, grey.max_eigenvalue, grey.min_eigenvalue]
        for texture in _iter_textures(stride, strides[-1]):
            energies = compute_energies(texture)
            strengths = concatenate([energies[:, :3], _compute_norm(energies[:, 3:4], energies[:, 4:])])
            channels.append((strengths + TEXTURE_OFFSET).log())
        return concatenate(channels)

    return tuple(map(compute_map, strides))


def _iter_textures(stride: int, max_stride: int) -> Iterator[Texture]:
    """Yield the textures of the map at `stride`. The coarsest map has those of every finer scale."""
    for scale in (2**level for level in range(stride.bit_length() - 1)):
        if stride in (scale * TEXTURE_STRIDE_RATIO, max_stride):
            yield Texture("grey", scale, stride)
            if scale > 1:  # JPEG stores colour differences at half the resolution
                yield Texture("red_green", scale, stride)


class _Derivatives:
    """The gradient and the Hessian eigenvalues of a weighted sum of the channels of `colours`."""

    def __init__(self, colours: Array, rgb_weights: Sequence[float]) -> None:
        first_x = np.outer(SMOOTHING, FIRST_DIFFERENCE)
        second_x = np.outer(SMOOTHING, SECOND_DIFFERENCE)
        mixed = np.outer(FIRST_DIFFERENCE, FIRST_DIFFERENCE)
        kernels = [first_x, first_x.T, (second_x + second_x.T) / 2, (second_x - second_x.T) / 2, mixed]
        weights = constant(np.einsum("kyx,c->kcyx", kernels, rgb_weights))
        responses = Array(op.conv(_pad_edges(colours).var, weights, kernel_shape=[3, 3]))
        self.gradient_x, self.gradient_y, hessian_mean, hessian_difference, hessian_xy = (
            responses[:, index : index + 1] for index in range(len(kernels))
        )
        self.gradient = _compute_norm(self.gradient_x, self.gradient_y)
        eigenvalue_radius = _compute_norm(hessian_difference, hessian_xy)
        self.max_eigenvalue = hessian_mean + eigenvalue_radius
        self.min_eigenvalue = hessian_mean - eigenvalue_radius

    def compute_energies(self) -> Array:
        """Return the strength of edges, of dark ridges and of bright ridges, and two channels of orientation.

        The orientation is the gradient at twice its angle, so that opposite edges add up when it is averaged.
        """
        divisor = self.gradient + 1e-6
        cosine = (self.gradient_x.square() - self.gradient_y.square()) / divisor
        sine = self.gradient_x * self.gradient_y * 2 / divisor
        return concatenate([self.gradient, self.max_eigenvalue.relu(), (-self.min_eigenvalue).relu(), cosine, sine])


def _downsample(maps: Array) -> Array:
    channel_count = maps.shape[1]
    weights = constant(np.tile(DOWNSAMPLING_KERNEL, (channel_count, 1, 1, 1)))
    return Array(op.conv(_pad_edges(maps).var, weights, kernel_shape=[4, 4], strides=[2, 2], group=channel_count))


def _pad_edges(maps: Array) -> Array:
    return Array(op.pad(maps.var, op.const([0, 0, 1, 1] * 2), mode="edge"))


def _compute_norm(first: Array, second: Array) -> Array:
    return (first.square() + second.square()).sqrt()
