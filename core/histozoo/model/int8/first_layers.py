"""Rewrite a network's first convolution so that it runs faster in int8.

ONNX Runtime's fast int8 kernel requires a multiple of 4 input channels, so RGB input uses a slow kernel. With a
stride of 2, SpaceToDepth turns each 2 x 2 block into one pixel of 12 channels: the same sums in half the time.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

STRIDE_2_ATTRIBUTES = {"strides": [2, 2], "dilations": [1, 1], "group": 1, "auto_pad": b"NOTSET"}


def convert_to_blocks(
    kernel: np.ndarray, attributes: Mapping[str, Any], input_size: Sequence[int]
) -> tuple[np.ndarray, list[int]] | None:
    """Return the kernel and the pads of the equivalent convolution after SpaceToDepth, or None if it does not apply."""
    pads = np.reshape(attributes.get("pads", [0] * 4), (2, 2))
    geometry = {name: value for name, value in attributes.items() if name not in ("pads", "kernel_shape")}
    has_stride_2 = "strides" in geometry and STRIDE_2_ATTRIBUTES | geometry == STRIDE_2_ATTRIBUTES
    size = np.array(input_size, int)
    if not (has_stride_2 and kernel.shape[1] % 4 and len(size) == 2) or (size % 2).any():
        return None
    # Zero taps align the padding and the kernel with the 2 x 2 blocks.
    leading_taps = pads[0] % 2
    trailing_taps = (leading_taps + kernel.shape[2:]) % 2
    padded_kernel = np.pad(kernel, [(0, 0), (0, 0), *zip(leading_taps, trailing_taps, strict=True)])
    block_counts = np.array(padded_kernel.shape[2:]) // 2
    start_pads = (pads[0] + leading_taps) // 2
    end_pads = (size + pads.sum(axis=0) - kernel.shape[2:]) // 2 + block_counts - size // 2 - start_pads
    blocks = padded_kernel.reshape(*kernel.shape[:2], block_counts[0], 2, block_counts[1], 2)
    block_kernel = blocks.transpose(0, 3, 5, 1, 2, 4).reshape(len(kernel), -1, *block_counts)
    return block_kernel, [*start_pads.tolist(), *end_pads.tolist()]
