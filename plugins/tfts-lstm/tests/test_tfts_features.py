"""Tests of the feature sequences against SciPy and a NumPy reference implementation."""

from functools import cache

import numpy as np
import pytest
from helpers.compatibility import OPENCV_VERSIONS, run_in_opencv
from helpers.models import run_onnx
from helpers.patches import make_edge_case_patches, make_sample_patches, to_grey, to_nchw
from histozoo import HistozooError, PatchShape, graph
from histozoo_tfts_lstm import TimeFrequencyTimeSpace
from histozoo_tfts_lstm.spectrum import compute_framing, compute_spectral_features
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, special, stats


@cache
def build_tfts_graph(height, width, remove_mean=False, optical_density=False):
    extractor = TimeFrequencyTimeSpace(remove_mean=remove_mean, optical_density=optical_density)
    return extractor.graph(PatchShape(3, height, width))


def compute_reference_spectral_features(series):
    window_length, hop, frame_count = compute_framing(len(series))
    padded = np.pad(series, (0, (frame_count - 1) * hop + window_length - len(series)))
    window = signal.windows.kaiser(window_length, 20)
    _, _, spectrum = signal.spectrogram(
        padded, 300, window, window_length, window_length - hop, 2046, False, scaling="spectrum", mode="complex"
    )
    power = np.abs(spectrum * window.sum()) ** 2 + np.finfo(float).eps
    return np.linspace(0, 150, 1024) @ power / power.sum(axis=0), stats.entropy(power, base=1024)


def compute_reference_recurrence_entropies(segments, are_ties_recurrent=True):
    """Return the image entropy and the fuzzy entropy of one segment, or of each in a stack of `segments`."""
    values = segments[..., None, :]
    centres = np.linspace(segments.min(-1), segments.max(-1), 3, axis=-1)
    for _ in range(31):
        inverse_distances = 1 / ((values - centres[..., None]) ** 2 + 1e-6)
        memberships = inverse_distances / inverse_distances.sum(axis=-2, keepdims=True)
        weights = memberships**2
        centres = (weights @ segments[..., None])[..., 0] / weights.sum(axis=-1)
    plot = np.minimum(memberships[..., None], memberships[..., None, :]).max(axis=-3)
    plot[values == segments[..., None] if are_ties_recurrent else np.eye(len(segments), dtype=bool)] = 1
    plot_levels = np.rint(255 * plot).astype(int).reshape(-1, segments.shape[-1] ** 2)
    image_entropy = stats.entropy([np.bincount(row, minlength=256) for row in plot_levels], base=2, axis=1)
    fuzzy_entropy = (special.entr(plot) + special.entr(1 - plot)).sum(axis=(-2, -1)) / np.log(2)
    return image_entropy.reshape(segments.shape[:-1]), fuzzy_entropy


@pytest.mark.parametrize(
    ("sample_count", "expected"), [(9000, (141, 35, 255)), (22500, (176, 43, 521)), (62500, (489, 119, 523))]
)
def test_framing_matches_matlab(sample_count, expected):
    assert compute_framing(sample_count) == expected


def test_sine_and_constant_reference_values():
    series = np.stack([np.sin(2 * np.pi * 50 * np.arange(22500) / 300), np.ones(22500)])
    model = graph.trace(lambda row: graph.concatenate(compute_spectral_features(row, False), axis=2), [22500])
    np.testing.assert_allclose(run_onnx(model, series)[:, 100], [[50.0, 0.561], [1.345, 0.464]], atol=2e-3)


@pytest.mark.parametrize(("size", "remove_mean"), [((150, 150), False), ((37, 58), True), ((9, 28), False)])
def test_grey_features_match_reference(size, remove_mean):
    patches = make_sample_patches(*size)[1:]
    for patch, actual in zip(patches, run_onnx(build_tfts_graph(*size, remove_mean), to_nchw(patches)), strict=True):
        series = to_grey(patch).ravel(order="F").astype(float)
        spectral = compute_reference_spectral_features(series - series.mean() if remove_mean else series)
        np.testing.assert_allclose(actual[:, :2].T, spectral, rtol=1e-3, atol=1e-4)
        image_entropy, fuzzy_entropy = np.transpose(
            [compute_reference_recurrence_entropies(segment) for segment in np.array_split(series, len(actual))]
        )
        np.testing.assert_allclose(actual[:, 3], fuzzy_entropy, rtol=2e-3, atol=2e-2)
        # A value on the boundary between two of the 256 levels may round to either.
        np.testing.assert_allclose(actual[:, 2], image_entropy, atol=0.1)
        assert np.mean(np.abs(actual[:, 2] - image_entropy) < 1e-4) > 0.95


@pytest.mark.parametrize("size", [(37, 58), (9, 27)])
def test_density_features_match_reference(size):
    patches = make_sample_patches(*size)
    names = TimeFrequencyTimeSpace().feature_names(PatchShape(3, *size))
    features = run_onnx(build_tfts_graph(*size, optical_density=True), to_nchw(patches))

    def average_segments(series):
        return np.array([segment.mean() for segment in np.array_split(series, features.shape[1])])

    for patch, actual in zip(patches, features, strict=True):
        density = -np.log((to_grey(patch).ravel(order="F") + 4.0) / 260)
        z_scores = (density - density.mean()) / (density.std() + 0.5 / 255)

        frequency, entropy = compute_reference_spectral_features(density)
        segments = np.array_split(255 * density, len(actual))
        entropies = [compute_reference_recurrence_entropies(segment, are_ties_recurrent=False) for segment in segments]
        image_entropy, fuzzy_entropy = np.transpose(entropies)
        expected = {
            "log_instantaneous_frequency": np.log(frequency),
            "spectral_entropy": entropy,
            "recurrence_entropy": fuzzy_entropy,
            "density_z_score": average_segments(z_scores),
            "absolute_density_z_score": average_segments(np.abs(z_scores)),
            "optical_density": average_segments(density),
        }
        for axis, stride, lags in (("row", 1, (1, 3, 9)), ("column", size[0], (3, 9, 27))):
            for lag in lags:
                differences = np.abs(z_scores - np.roll(z_scores, lag * stride))
                expected[f"log_{axis}_difference_{lag}"] = np.log(average_segments(differences) + 0.02)
        columns = dict(zip(names, actual.T, strict=True))
        assert np.mean(np.abs(columns.pop("recurrence_image_entropy") - image_entropy) < 1e-4) > 0.95
        for name, column in columns.items():
            np.testing.assert_allclose(column, expected[name], rtol=2e-3, atol=2e-3, err_msg=name)


def test_cells_use_grey_sequences():
    patches = make_sample_patches(9, 28)
    cells = np.concatenate([patches, np.full_like(patches[..., :1], 255)], axis=-1)
    actual = run_onnx(TimeFrequencyTimeSpace().graph(PatchShape(4, 9, 28)), to_nchw(cells))
    np.testing.assert_allclose(actual, run_onnx(build_tfts_graph(9, 28), to_nchw(patches)), atol=1e-5)


@given(st.integers(0, 2**32 - 1), st.sampled_from([(37, 58, True), (9, 28, False), (8, 8, False), (8, 8, True, True)]))
def test_features_are_finite(seed, graph_arguments):
    patches = make_edge_case_patches(seed, *graph_arguments[:2])
    assert np.isfinite(run_onnx(build_tfts_graph(*graph_arguments), to_nchw(patches))).all()


@pytest.mark.parametrize("settings", [{"remove_mean": True}, {"optical_density": True}])
@pytest.mark.parametrize("version", OPENCV_VERSIONS)
def test_features_match_in_opencv(version, settings):
    inputs = to_nchw(make_sample_patches(37, 58))
    model = build_tfts_graph(37, 58, **settings)
    expected = run_onnx(model, inputs).reshape(len(inputs), -1)
    assert np.isclose(run_in_opencv(model, inputs, version), expected, rtol=1e-3, atol=1e-3).mean() > 0.99


def test_oversized_patch_rejected():
    with pytest.raises(HistozooError, match="--patch-size"):
        build_tfts_graph(775, 522)
