"""The filter bank against SciPy and scikit-image, and its classifier."""

from itertools import product

import numpy as np
import pytest
from helpers.models import compute_feature_maps, make_training_data, run_extractor, run_onnx
from helpers.patches import load_ihc_image
from histozoo import FitContext, PatchShape
from histozoo.builtin.classifiers.shallow import ShallowNetwork
from histozoo.builtin.extractors.filters import FilterBank
from scipy import ndimage
from skimage import feature, filters, measure


def compute_named_maps(extractor, image):
    channels = [channel for maps in compute_feature_maps(extractor, image[None]) for channel in maps[0]]
    return dict(zip(extractor.feature_names(PatchShape(3, 8, 8)), channels, strict=True))


def downsample(plane, factor):
    for _ in range(factor.bit_length() - 1):
        smoothed = ndimage.correlate(plane, np.outer([1, 2, 1], [1, 2, 1]) / 16, mode="nearest")
        plane = measure.block_reduce(smoothed, 2, np.mean)
    return plane


def compute_responses(plane):
    """Return the complex gradient, and the larger and the smaller eigenvalue of the Hessian matrix."""
    gradient_y, gradient_x = (filters.sobel(plane, axis=axis, mode="nearest") / 2 for axis in (0, 1))
    kernel = np.outer([1, -2, 1], [1, 2, 1]) / 4
    mixed_kernel = np.outer([-1, 0, 1], [-1, 0, 1]) / 4
    hessian = [ndimage.correlate(plane, weights, mode="nearest") for weights in (kernel, mixed_kernel, kernel.T)]
    return gradient_x + 1j * gradient_y, *feature.hessian_matrix_eigvals(hessian)


def compute_textures(plane, factor):
    gradient, max_eigenvalue, min_eigenvalue = compute_responses(plane)
    orientation = abs(gradient) * np.exp(2j * np.angle(gradient))
    return {
        "edges": downsample(abs(gradient), factor),
        "dark_ridges": downsample(max_eigenvalue.clip(0), factor),
        "bright_ridges": downsample(-min_eigenvalue.clip(None, 0), factor),
        "anisotropy": abs(downsample(orientation, factor)),
    }


@pytest.mark.slow
def test_maps_match_scipy_and_skimage():
    image = load_ihc_image()[100:164, 200:280]
    expected = {}
    for scale in (1, 2, 4, 8):
        red, green, blue = (downsample(plane, scale) for plane in image.transpose(2, 0, 1) / 255)
        planes = {"grey": (red + green + blue) / 3} | ({"red_green": red - green} if scale > 1 else {})
        gradient, *eigenvalues = compute_responses(planes["grey"])
        names = [f"{name}_{scale}" for name in ("red", "green", "blue", "gradient", "hessian_max", "hessian_min")]
        expected |= zip(names, [red, green, blue, abs(gradient), *eigenvalues], strict=True)
        for plane_name, stride in product(planes, {min(4 * scale, 8), 8} - {scale}):
            for name, values in compute_textures(planes[plane_name], stride // scale).items():
                expected[f"{plane_name}_{name}_{scale}_mean_{stride}"] = np.log(values + 0.001)
    actual = compute_named_maps(FilterBank(stride=1, max_scale=8), image)
    assert actual.keys() == expected.keys()
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], atol=2e-3 if "mean" in name else 1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"stride": "4", "max_scale": "8"}])
def test_window_matches_whole_image_after_interpolation(settings):
    extractor = FilterBank(**settings)
    strides, margin, _ = extractor.get_layout()
    image = np.random.default_rng(0).integers(0, 256, (1, 320, 320, 3), np.uint8)
    start = strides[-1]
    stop = start + 2 * margin + strides[-1]
    whole_maps = compute_feature_maps(extractor, image)
    window_maps = compute_feature_maps(extractor, image[:, start:stop, start:stop])
    for stride, whole, window in zip(strides, whole_maps, window_maps, strict=True):
        whole = whole[..., start // stride : stop // stride, start // stride : stop // stride]
        # Bilinear interpolation also reads the nearest position in the margin.
        inner = slice(margin // stride - 1, 1 - margin // stride)
        np.testing.assert_allclose(window[..., inner, inner], whole[..., inner, inner], atol=2e-4)


def test_maps_rotate_with_image():
    image = load_ihc_image()[:64, :64]
    maps = compute_feature_maps(FilterBank(max_scale=16), np.stack([image, np.rot90(image), image[::-1]]))
    for original, rotated, flipped in maps:
        np.testing.assert_allclose(rotated, np.rot90(original, axes=(1, 2)), atol=5e-4)
        np.testing.assert_allclose(flipped, original[:, ::-1], atol=5e-4)


def test_cell_features_are_means_over_patch_and_mask():
    extractor = FilterBank(max_scale=8)
    image = load_ihc_image()[:29, :32]
    mask = np.zeros((29, 32), np.uint8)
    mask[8:16, 16:] = 255
    maps = compute_named_maps(extractor, np.pad(image, [(0, 3), (0, 0), (0, 0)], "edge"))
    expected = {name: plane.mean() for name, plane in maps.items()}
    for name, plane in maps.items():
        expected[f"{name}_in_cell"] = plane[len(plane) // 4 : len(plane) // 2, len(plane) // 2 :].mean()
    (actual,) = run_extractor(extractor, np.dstack([image, mask])[None])
    names = extractor.feature_names(PatchShape(4, 29, 32))
    assert dict(zip(names, actual, strict=True)) == pytest.approx(expected, abs=1e-5)


def test_shallow_network_learns_nonlinear_imbalanced_classes():
    features = np.random.default_rng(0).normal(size=(4000, 2)).astype(np.float32)
    labels = (np.hypot(*features.T) < 0.5).astype(int)  # 12% of the rows
    features = features * [1000, 0.01] + [0, 5]
    fitted = ShallowNetwork().fit(make_training_data(features[:2000], labels[:2000]), FitContext())
    is_correct = run_onnx(fitted.graph, features[2000:]).argmax(axis=1) == labels[2000:]
    assert min(is_correct[labels[2000:] == label].mean() for label in (0, 1)) > 0.85
