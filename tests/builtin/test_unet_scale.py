"""The crops from which the U-Net estimates the cell diameter."""

import numpy as np
import pytest
from histozoo.builtin.detectors.unet.scale import _predict_central_crop
from skimage.data import immunohistochemistry


def predict_block_means(pixels):
    """A predictor that is equivariant to rotations and flips, and depends on a 16 px grid as the network does."""
    height, width = pixels.shape[:2]
    means = pixels.reshape(height // 16, 16, width // 16, 16, 3).mean(axis=(1, 3))
    return (pixels + means.repeat(16, 0).repeat(16, 1)).transpose(2, 0, 1) / 2


@pytest.mark.parametrize("downsample", [0.7, 1.4, 8])
@pytest.mark.parametrize("shape", [(201, 333), (5, 40)])
def test_central_crop_independent_of_orientation(shape, downsample):
    sample = immunohistochemistry()[: shape[0], : shape[1]]
    maps = _predict_central_crop(predict_block_means, sample, downsample)
    rotated_maps = _predict_central_crop(predict_block_means, np.rot90(sample), downsample)
    flipped_maps = _predict_central_crop(predict_block_means, np.fliplr(sample), downsample)
    np.testing.assert_allclose(rotated_maps, np.rot90(maps, 1, (1, 2)), atol=1.5)  # Pillow rounds after each axis.
    np.testing.assert_allclose(flipped_maps, maps[..., ::-1], atol=1.5)
