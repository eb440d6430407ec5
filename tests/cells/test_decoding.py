"""Decoding a detector's two output maps into cell labels."""

import numpy as np
import pytest
from histozoo.cells.decoding import decode_maps, find_peaks
from scipy.special import expit, logit
from skimage.feature import peak_local_max


def make_peak_map(*peaks, width):
    rows, columns = np.indices((60, 90))
    gaussians = [height * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * width**2)) for x, y, height in peaks]
    return np.max(gaussians, axis=0).astype(np.float32)


@pytest.mark.parametrize("shift", [0, 1.5])
@pytest.mark.parametrize(("width", "expected"), [(3, [40, 50]), (12, [40])])
def test_peaks_split_only_at_valley(width, expected, shift):
    centre_map = expit(logit(make_peak_map((40, 30, 0.8), (50, 30, 0.7), width=width)) + np.float32(shift))
    assert find_peaks(centre_map)[1].tolist() == expected
    assert decode_maps(np.stack([centre_map, centre_map])).max() == len(expected)


@pytest.mark.parametrize("seed", range(5))
def test_separate_peaks_match_scikit_image(seed):
    """Peaks on the image border are included."""
    rng = np.random.default_rng(seed)
    peaks = [(x, y, rng.uniform(0.3, 1)) for x in (0, 13, 30, 61, 89) for y in (0, 20, 33, 59)]
    centre_map = make_peak_map(*peaks, width=2.5)
    expected = peak_local_max(centre_map, 3, 0.5, exclude_border=False)
    assert np.column_stack(find_peaks(centre_map)).tolist() == sorted(expected.tolist())
