"""Tests of all 69 features against SciPy, PyWavelets, mahotas, NumPy and published values."""

from functools import cache

import mahotas.features.texture
import numpy as np
import pytest
import pywt
from helpers.compatibility import OPENCV_VERSIONS, run_in_opencv
from helpers.models import run_onnx
from helpers.patches import make_edge_case_patches, make_ibsi_phantom, make_sample_patches, to_grey, to_nchw
from histozoo import PatchShape, graph
from histozoo_sml_pnn import TextureAndColour, runs
from histozoo_sml_pnn.features import FEATURE_FAMILIES, FEATURE_NAMES
from histozoo_sml_pnn.moments import compute_moments
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats


@cache
def build_sml_graph(height, width):
    return TextureAndColour().graph(PatchShape(3, height, width))


def extract_features(patches):
    return run_onnx(build_sml_graph(*patches.shape[1:3]), to_nchw(patches))


def compute_reference_statistics(values):
    values = values.ravel().astype(float)
    damping = values.var() / (values.var() + 1e-4)
    is_constant = values.var() < 1e-12
    return {
        "mean": values.mean(),
        "median": np.median(values),
        "mean_absolute": np.abs(values).mean(),
        "deviation": values.std(),
        "skewness": 0 if is_constant else stats.skew(values) * damping**1.5,
        "kurtosis": 0 if is_constant else stats.kurtosis(values, fisher=False) * damping**2,
    }


def compute_reference_run_features(levels):
    def extract_diagonals(image):
        """Return the diagonals of `image` as rows, by reshaping it to rows that are one element shorter."""
        height, width = image.shape
        padded = np.pad(image, [(0, 0), (0, height)], constant_values=-1)
        return padded.ravel()[:-height].reshape(height, width + height - 1).T

    results = []
    for lines in (levels, levels.T, extract_diagonals(levels), extract_diagonals(levels[::-1])):
        flat_lines = np.pad(lines, [(0, 0), (0, 1)], constant_values=-1).ravel()
        starts = np.flatnonzero(np.diff(flat_lines, prepend=-2))
        run_levels = flat_lines[starts] + 1
        run_lengths = np.diff(starts, append=len(flat_lines))
        run_levels, run_lengths = run_levels[run_levels > 0], run_lengths[run_levels > 0]
        nonuniformities = [
            np.square(np.bincount(values)).sum() / len(run_levels) for values in (run_levels, run_lengths)
        ]
        emphases = [np.mean(values**power) for values in (run_lengths, run_levels) for power in (-2.0, 2.0)]
        results.append([*emphases[:2], *nonuniformities, len(run_levels) / levels.size, *emphases[2:]])
    return np.mean(results, axis=0)


def compute_reference_tamura(grey):
    height, width = grey.shape
    integral = np.pad(np.pad(grey, 40, mode="edge").cumsum(0).cumsum(1), (1, 0))
    contrasts = []
    for size in (2, 4, 8, 16, 32):
        sums = integral[size:, size:] - integral[:-size, size:] - integral[size:, :-size] + integral[:-size, :-size]
        corners = [(-size // 2, 0), (-size // 2, -size), (0, -size // 2), (-size, -size // 2)]
        right, left, below, above = (sums[40 + y :, 40 + x :][:height, :width] for y, x in corners)
        contrasts.append(np.maximum(abs(right - left), abs(below - above)) / size**2)
    best_size = 2 ** (1 + np.argmax(contrasts, axis=0))
    prewitt = np.array([[-1, 0, 1]] * 3)
    gx, gy = (signal.correlate2d(grey, kernel, mode="valid") for kernel in (prewitt, prewitt.T))
    degrees = np.degrees(np.arctan2(-gy, gx))[abs(gx) + abs(gy) >= 24].round(9) % 180
    counts = np.bincount((degrees // 11.25).astype(int), minlength=16)
    bin_distances = (np.arange(16) - counts.argmax() + 8) % 16 - 8
    directionality = 1 - counts @ (bin_distances / 8) ** 2 / counts.sum() if counts.any() else 0
    contrast = grey.std() / max(compute_reference_statistics(grey)["kurtosis"], 1) ** 0.25
    return [best_size.mean(), *np.histogram(best_size, 3, (2, 32))[0] / (height * width), directionality, contrast]


def compute_reference_lab(patch):
    matrix = np.array([[0.607, 0.174, 0.2], [0.299, 0.587, 0.114], [0, 0.066, 1.116]])
    tristimulus = patch / 255 @ matrix.T / [0.981, 1, 1.182]
    x, y, z = np.moveaxis(
        np.where(tristimulus > (6 / 29) ** 3, np.cbrt(tristimulus), tristimulus / (3 * (6 / 29) ** 2) + 4 / 29), 2, 0
    )
    return {"l": 116 * y - 16, "a": 500 * (x - y), "b": 200 * (y - z)}


def compute_reference_features(patch):
    grey = to_grey(patch)
    levels = grey // 16
    matrices = [mahotas.features.texture.cooccurence(levels, angle, np.zeros((16, 16), np.int32)) for angle in range(4)]
    haralick = mahotas.features.texture.haralick_features(matrices, use_x_minus_y_variance=True).mean(axis=0)
    haralick[5] += 2  # mahotas counts levels from 0
    if np.ptp(levels) == 0:
        haralick[2] = 0  # mahotas defines the correlation of a constant image as 1
    families = {"histogram": compute_reference_statistics(grey)}
    for name, values in {
        "cooccurrence": haralick,
        "run": compute_reference_run_features(levels),
        "tamura": compute_reference_tamura(grey),
    }.items():
        families[name] = dict(zip(FEATURE_FAMILIES[name], values, strict=True))
    _, level2_bands, level1_bands = pywt.wavedec2(grey.astype(float), "haar", level=2)
    for level, bands in ((1, level1_bands), (2, level2_bands)):
        families |= {
            f"haar{level}_{name}": compute_reference_statistics(band) for name, band in zip("hvd", bands, strict=True)
        }
    families |= {
        f"lab_{name}": compute_reference_statistics(values) for name, values in compute_reference_lab(patch).items()
    }
    return {f"{family}_{name}": families[family][name] for family, names in FEATURE_FAMILIES.items() for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("size", [(150, 150), (37, 58), (21, 6)])
def test_features_match_reference(size):
    patches = make_sample_patches(*size)
    assert len(set(FEATURE_NAMES)) == 69
    for patch, actual in zip(patches, extract_features(patches), strict=True):
        assert dict(zip(FEATURE_NAMES, actual, strict=True)) == pytest.approx(
            compute_reference_features(patch), rel=1e-3, abs=1e-3
        )


def test_red_matches_paper_lab_values():
    actual = dict(zip(FEATURE_NAMES, extract_features(np.full((1, 21, 6, 3), (255, 0, 0)))[0], strict=True))
    assert [actual[f"lab_{name}_median"] for name in "lab"] == pytest.approx([61.57, 91.72, 106.15], abs=0.01)


def test_ibsi_phantom_reference_values():
    def compute_features(image):
        offsets = list(graph.four_angles([1]).values())
        counts = graph.cooccurrence((image - 1).clip(0), 6, offsets, image > 0)
        return graph.concatenate(list(runs.compute_run_length_features(image - 1, offsets, counts).values()), axis=2)

    phantom = make_ibsi_phantom()
    actual = run_onnx(graph.trace(compute_features, (4, 5)), phantom).mean(axis=(0, 1))
    assert actual == pytest.approx([0.641, 3.78, 5.20, 6.12, 0.627, 0.604, 9.82], rel=2e-3)
    model = graph.trace(lambda row: graph.concatenate(list(compute_moments(row).values())), [74])
    mean, deviation, _, kurtosis = run_onnx(model, phantom[phantom > 0][None])[0]
    assert [mean, deviation**2, kurtosis - 3] == pytest.approx([2.15, 3.05, -0.355], rel=3e-3)


@pytest.mark.slow
@given(st.integers(0, 2**32 - 1), st.sampled_from([(37, 58), (21, 6), (4, 4)]))
def test_features_are_finite(seed, size):
    assert np.isfinite(extract_features(make_edge_case_patches(seed, *size))).all()


@pytest.mark.parametrize("version", OPENCV_VERSIONS)
def test_features_match_in_opencv(version):
    patches = make_sample_patches(150, 150)
    actual = run_in_opencv(build_sml_graph(150, 150), to_nchw(patches), version)
    np.testing.assert_allclose(actual, extract_features(patches), rtol=2e-3, atol=2e-3)


def test_cell_features_use_mask():
    patches = make_sample_patches(24, 24)
    mask = np.zeros((len(patches), 24, 24, 1), np.uint8)
    mask[:, 5:17, 3:14] = 255
    actual = run_onnx(TextureAndColour().graph(PatchShape(4, 24, 24)), to_nchw(np.concatenate([patches, mask], axis=3)))
    is_masked = [name.startswith(("histogram", "cooccurrence", "lab")) for name in FEATURE_NAMES]
    np.testing.assert_allclose(
        actual[:, is_masked], extract_features(patches[:, 5:17, 3:14])[:, is_masked], atol=2e-3, rtol=1e-3
    )
