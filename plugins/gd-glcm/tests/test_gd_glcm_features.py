"""Tests of the three extractors against SciPy, scikit-image and mahotas."""

import mahotas.features.texture
import numpy as np
import pytest
from helpers.compatibility import OPENCV_VERSIONS, run_in_opencv
from helpers.models import run_extractor, run_onnx
from helpers.patches import make_edge_case_patches, make_sample_patches, to_grey, to_nchw
from histozoo import HistozooError, PatchShape, graph
from histozoo_gd_glcm import gradients
from histozoo_gd_glcm.components import GradientDirection, GradientMagnitude, Haralick
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.feature import graycomatrix

EXTRACTORS = [GradientDirection, GradientMagnitude, Haralick]


def compute_reference_directions(gx, gy, levels, mask=None):
    degrees = np.degrees(np.arctan2(-gy + 0.0, gx + 0.0)).round(9)
    return np.floor(levels * (degrees + 180) / 360).astype(int) % levels


def compute_reference_magnitudes(gx, gy, levels, mask):
    squared = gx.astype(np.int64) ** 2 + gy.astype(np.int64) ** 2
    max_squared = max(squared[mask].max(initial=0), 1)
    return sum(levels**2 * squared >= edge**2 * max_squared for edge in range(1, levels))


def compute_reference_counts(image, mask, levels, distances):
    image = np.where(mask, image, levels)
    # scikit-image measures angles in the opposite direction, and distances along the diagonal.
    offsets = [
        (distance * (2**0.5 if angle % 90 else 1), -np.radians(angle))
        for distance in distances
        for angle in (0, 45, 90, 135)
    ]
    return np.array(
        [
            graycomatrix(image, [distance], [angle], levels + 1, symmetric=True)[:-1, :-1, 0, 0]
            for distance, angle in offsets
        ]
    )


def test_sobel_matches_matlab():
    image = np.arange(1, 26).reshape(5, 5).T[None]
    gradient = run_onnx(
        graph.trace(lambda grey: graph.concatenate(gradients.compute_sobel_gradient(grey)), (5, 5)), image
    )
    assert (gradient[0, 2, 2], gradient[0, 7, 2]) == (40, 8)


@pytest.mark.parametrize("levels", [8, 16, 32, 64])
def test_direction_of_every_possible_gradient(levels):
    gx, gy = np.indices((2041, 2041)) - 1020
    model = graph.trace(lambda gradient: graph.direction_levels(gradient[:, :1], gradient[:, 1:], levels), (2, 2041))
    assert np.array_equal(
        run_onnx(model, np.stack([gx, gy], axis=1))[:, 0], compute_reference_directions(gx, gy, levels)
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    ("levels", "matrices", "size"),
    [(8, 16, (150, 150)), (16, 32, (37, 58)), (32, 60, (41, 16)), (64, 16, (48, 48))],
)
@pytest.mark.parametrize(
    ("extractor", "compute_levels"),
    [(GradientDirection, compute_reference_directions), (GradientMagnitude, compute_reference_magnitudes)],
)
def test_matrices_match_reference_exactly(extractor, compute_levels, levels, matrices, size, is_masked):
    patches = np.concatenate([make_sample_patches(*size), make_edge_case_patches(levels, *size)])
    rows, columns = np.indices(size)
    mask = np.hypot(rows - 14, columns - 9) < (13 if is_masked else np.inf)
    if is_masked:
        patches = np.concatenate([patches, np.broadcast_to(255 * mask[..., None], (*patches.shape[:3], 1))], axis=3)
    actual = run_extractor(extractor(levels=levels, matrices=matrices, form="per-matrix"), patches)
    for patch, fractions in zip(patches, actual, strict=True):
        gy, gx = (ndimage.sobel(to_grey(patch).astype(float), axis, mode="nearest") for axis in (0, 1))
        counts = compute_reference_counts(
            compute_levels(gx, gy, levels, mask), mask, levels, range(1, matrices // 4 + 1)
        )
        counts = counts.reshape(matrices, -1).astype(np.float32)
        assert np.array_equal(fractions, counts / counts.sum(axis=1, keepdims=True).clip(1))


def test_haralick_matches_mahotas():
    patches = make_sample_patches(45, 60)
    for patch, actual in zip(patches, run_extractor(Haralick(levels=16, form="per-matrix"), patches), strict=True):
        counts = compute_reference_counts(to_grey(patch) // 16, True, 16, range(1, 5)).astype(np.int32)
        expected = mahotas.features.texture.haralick_features(counts, use_x_minus_y_variance=True)
        expected[:, 5] += 2  # mahotas counts levels from 0
        np.testing.assert_allclose(actual, expected[:, [1, 0, 8, 4, 3, 5, 6, 7, 9, 10]], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("extractor", EXTRACTORS)
def test_concatenated_form_matches_per_matrix(extractor):
    patches = make_sample_patches(20, 20)
    vector = run_extractor(extractor(), patches)
    assert np.array_equal(vector, run_extractor(extractor(form="per-matrix"), patches).reshape(len(patches), -1))
    assert len(set(extractor().feature_names(PatchShape(3, 20, 20)))) == vector.shape[1]


@given(st.sampled_from(EXTRACTORS), st.integers(0, 2**32 - 1), st.integers(5, 40), st.integers(5, 40))
def test_features_are_finite(extractor, seed, height, width):
    patches = make_edge_case_patches(seed, height, width)
    masked_patches = np.concatenate([patches, patches[::-1, ..., :1] > 200], axis=3)
    assert np.isfinite(run_extractor(extractor(), masked_patches if seed % 2 else patches)).all()


@pytest.mark.parametrize("version", OPENCV_VERSIONS)
@pytest.mark.parametrize("extractor", [GradientDirection(levels=32), GradientMagnitude(form="per-matrix"), Haralick()])
def test_cell_features_match_in_opencv(extractor, version):
    patches = make_sample_patches(33, 48)
    inputs = to_nchw(np.concatenate([patches, 255 * (patches[..., 2:] > 110)], axis=3))
    model = extractor.graph(PatchShape(*inputs.shape[1:]))
    expected = run_onnx(model, inputs).reshape(len(inputs), -1)
    np.testing.assert_allclose(run_in_opencv(model, inputs, version), expected, rtol=1e-5, atol=1e-5)


def test_undersized_patch_rejected():
    with pytest.raises(HistozooError, match="15 px apart"):
        GradientDirection(matrices=60).graph(PatchShape(3, 12, 40))
