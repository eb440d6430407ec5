"""Pillow's bilinear resizing as two matrix products, since OpenCV runs ONNX's Resize without antialiasing."""

import numpy as np
from histozoo.graph import Array
from PIL import Image


def resize_images(images: Array, size: int) -> Array:
    """Resize `images`, `[N, channels, height, width]`, to `size` x `size` px."""
    for input_size in reversed(images.shape[2:]):
        identity = Image.fromarray(np.eye(input_size, dtype=np.float32))
        weights = identity.resize((size, input_size), Image.Resampling.BILINEAR)
        images = (images @ np.asarray(weights)).transpose(0, 1, 3, 2)
    return images
