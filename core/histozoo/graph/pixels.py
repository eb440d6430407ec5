"""Preprocessing steps of a feature graph, from raw patches to integer levels.

Binning is discontinuous, so inference engines agree only if the arithmetic before it is exact. These steps use
integers below 2^24, which float32 represents exactly.
"""

from collections.abc import Sequence

import numpy as np
import spox.opset.ai.onnx.v18 as op

from histozoo.graph.array import Array, constant


def rgb(patches: Array) -> Array:
    """Return the RGB channels of patches.

    Parameters
    ----------
    patches : Array
        `[N, 3, H, W]`, or `[N, 4, H, W]` with a cell's mask.

    Returns
    -------
    Array
        `[N, 3, H, W]` integers from 0 to 255.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(graph.rgb, [4, 32, 32]))
    (3, 32, 32)
    """
    return patches[:, :3].clip(0, 255).round()


def standardised_rgb(patches: Array, mean: Sequence[float], deviation: Sequence[float]) -> Array:
    """Standardise the RGB channels as input for a network: `(rgb / 255 - mean) / deviation`.

    Parameters
    ----------
    patches : Array
        `[N, 3, H, W]`, or `[N, 4, H, W]` with a cell's mask.
    mean : list of float
        The mean of each channel, on the scale from 0 to 1.
    deviation : list of float
        The standard deviation of each channel, on the same scale.

    Returns
    -------
    Array
        `[N, 3, H, W]`.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(lambda x: graph.standardised_rgb(x, [0.5] * 3, [0.25] * 3), [3, 8, 8]))
    (3, 8, 8)
    """
    offset, scale = (255 * np.reshape(values, (-1, 1, 1)) for values in (mean, deviation))
    channels = patches[:, :3]
    if offset.any():
        channels = channels - offset
    return channels * (1 / scale)


def grey(patches: Array) -> Array:
    """Convert patches to greyscale: 0.299 R + 0.587 G + 0.114 B, with halves rounded up.

    Parameters
    ----------
    patches : Array
        `[N, 3, H, W]`, or `[N, 4, H, W]` with a cell's mask.

    Returns
    -------
    Array
        `[N, H, W]` integers from 0 to 255.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(graph.grey, [3, 32, 32]))
    (32, 32)
    """
    channels = rgb(patches)
    thousandths = channels[:, 0:1] * 299 + channels[:, 1:2] * 587 + channels[:, 2:3] * 114
    # The extra 0.5 keeps the product away from integers, where rounding error could change the floor.
    return ((thousandths + 500.5) * 0.001).floor().reshape(*patches.shape[2:])


def cell_mask(patches: Array) -> Array | None:
    """Return the mask channel of patches.

    Parameters
    ----------
    patches : Array
        `[N, 3, H, W]`, or `[N, 4, H, W]` with a cell's mask.

    Returns
    -------
    Array or None
        `[N, H, W]`, 1 inside the cell's contour and 0 outside. None if the patches have no mask channel.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(graph.cell_mask, [4, 32, 32]))
    (32, 32)
    """
    return (patches[:, 3:4] > 0).reshape(*patches.shape[2:]) if patches.shape[1] == 4 else None


def faded(patches: Array, share: float) -> Array:
    """Blend the pixels outside a cell's mask with white. Patches without a mask channel are returned unchanged.

    Parameters
    ----------
    patches : Array
        `[N, 3, H, W]`, or `[N, 4, H, W]` with a cell's mask.
    share : float
        The fraction of white: 0 changes nothing, and 1 replaces the pixels with white.

    Returns
    -------
    Array
        `[N, 3, H, W]`.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(lambda patches: graph.faded(patches, 0.5), [4, 32, 32]))
    (3, 32, 32)
    """
    if patches.shape[1] == 3:
        return patches
    channels = patches[:, :3]
    return channels + (255 - channels) * ((patches[:, 3:4] <= 0) * share)


def quantise(image: Array, levels: int) -> Array:
    """Reduce an image to fewer levels.

    Parameters
    ----------
    image : Array
        Integers from 0 to 255.
    levels : int
        The number of equal bins.

    Returns
    -------
    Array
        The zero-based bin index of each value.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(lambda x: graph.quantise(graph.grey(x), 8), [3, 32, 32]))
    (32, 32)
    """
    return ((image + 0.5 / levels) * (levels / 256)).floor()


def blurred(images: Array, sigma: float) -> Array:
    """Blur images with a Gaussian kernel.

    Parameters
    ----------
    images : Array
        `[N, 1, H, W]`. They are padded by repeating their borders.
    sigma : float
        The standard deviation in px. The kernel radius is `3 * sigma`.

    Returns
    -------
    Array
        `[N, 1, H, W]`.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(lambda images: graph.blurred(images, 1.5), [1, 32, 32]))
    (1, 32, 32)
    """
    radius = int(3 * sigma + 0.5)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    values = images.var
    values = op.pad(values, op.const(np.array([0, 0, radius, radius] * 2, np.int64)), mode="edge")
    for shape in ((1, 1, -1, 1), (1, 1, 1, -1)):
        values = op.conv(values, constant((kernel / kernel.sum()).reshape(shape)))
    return Array(values)
