"""Graph primitives in ONNX Runtime and OpenCV, compared with NumPy, scikit-image and published values."""

import numpy as np
import pytest
from helpers.compatibility import OPENCV_VERSIONS, run_in_opencv
from helpers.models import run_onnx
from helpers.patches import make_ibsi_phantom, make_sample_patches, parse_digit_images, to_grey, to_nchw
from histozoo import graph
from hypothesis import given
from hypothesis import strategies as st
from skimage.feature import graycomatrix
from sklearn import decomposition, linear_model, neural_network, pipeline, preprocessing, tree

HARALICK_IMAGE = [[0, 0, 1, 1], [0, 0, 1, 1], [0, 2, 2, 2], [2, 2, 3, 3]]
NEIGHBOUR_OFFSETS = list(graph.four_angles([1]).values())


def trace_and_run(function, inputs):
    inputs = np.asarray(inputs)
    return run_onnx(graph.trace(function, inputs.shape[1:]), inputs)


def test_grey_conversion_exact_for_all_colours():
    colours = np.indices((256, 256, 256), np.uint8).transpose(1, 2, 3, 0)[:, None].reshape(64, 512, 512, 3)
    assert np.array_equal(trace_and_run(graph.grey, to_nchw(colours)), to_grey(colours))


def test_out_of_range_pixels_clipped():
    assert trace_and_run(graph.grey, np.full((2, 3, 1, 1), [[[[-40.0]]], [[[900.0]]]])).ravel().tolist() == [0, 255]


@given(st.integers(0, 2**32 - 1), st.integers(1, 60), st.integers(1, 90))
def test_histogram_equals_bincount(seed, length, bin_count):
    values = np.random.default_rng(seed).integers(bin_count, size=(3, length))
    actual = trace_and_run(lambda row: graph.histogram(row, bin_count), values)
    assert actual.tolist() == [np.bincount(row, minlength=bin_count).tolist() for row in values]


@given(st.integers(0, 2**32 - 1), st.integers(1, 40), st.integers(1, 500))
def test_integer_median_exact(seed, length, span):
    values = np.random.default_rng(seed).integers(-span, span, size=(3, 2, length))
    assert np.array_equal(trace_and_run(lambda row: graph.median(row, 11), values)[..., 0], np.median(values, axis=-1))


@given(st.integers(0, 2**32 - 1), st.integers(1, 40))
def test_masked_median_exact(seed, length):
    rng = np.random.default_rng(seed)
    values = rng.integers(-200, 200, (3, length))
    mask = rng.random((3, length)) < 0.5
    mask[:, rng.integers(length)] = True
    actual = trace_and_run(lambda rows: graph.median(rows[:, :1], 11, rows[:, 1:]), np.stack([values, mask], axis=1))
    assert actual.ravel().tolist() == [np.median(row[row_mask]) for row, row_mask in zip(values, mask, strict=True)]


def test_cooccurrence_matches_haralick_example():
    actual = trace_and_run(lambda image: graph.cooccurrence(image, 4, NEIGHBOUR_OFFSETS), [HARALICK_IMAGE])
    expected = parse_digit_images("4210/2400/1061/0012 4100/1220/0241/0010 6020/0420/2222/0020 2130/1210/3102/0020")
    assert np.array_equal(actual[0], expected)


@given(
    st.integers(0, 2**32 - 1),
    st.integers(1, 70),
    st.integers(1, 70),
    st.sampled_from([2, 3, 8, 16]),
    st.booleans(),
)
def test_cooccurrence_matches_scikit_image(seed, height, width, level_count, is_masked):
    rng = np.random.default_rng(seed)
    images = rng.integers(level_count, size=(2, height, width))
    masks = rng.random(images.shape) < (0.7 if is_masked else 2)
    offsets = list(graph.four_angles([1, 3, 7]).values())

    def compute_cooccurrence(image_and_mask):
        image, mask = (image_and_mask[:, index : index + 1].reshape(height, width) for index in (0, 1))
        return graph.cooccurrence(image, level_count, offsets, mask if is_masked else None)

    masked_images = np.where(masks, images, level_count)
    actual = trace_and_run(compute_cooccurrence, np.stack([images, masks], 1))
    for image, matrices in zip(masked_images, actual, strict=True):
        for (row_offset, column_offset), matrix in zip(offsets, matrices, strict=True):
            distance_and_angle = [np.hypot(row_offset, column_offset)], [np.arctan2(row_offset, column_offset)]
            expected = graycomatrix(image, *distance_and_angle, level_count + 1, symmetric=True)[:-1, :-1, 0, 0]
            assert np.array_equal(matrix, expected)


def compute_haralick_features(images, level_count, is_masked=False):
    def compute_features(image):
        counts = graph.cooccurrence(
            (image - 1).clip(0), level_count, NEIGHBOUR_OFFSETS, image > 0 if is_masked else None
        )
        features = graph.haralick(counts)
        names.extend(features)
        return graph.concatenate(list(features.values()), axis=2)

    names = []
    values = trace_and_run(compute_features, images)
    return dict(zip(names, np.moveaxis(values, 2, 0), strict=True))


def test_haralick_features_match_published_example():
    actual = compute_haralick_features(np.array([HARALICK_IMAGE]) + 1, 4)
    expected = {"energy": 0.14583, "contrast": 0.58333, "correlation": 0.71953, "sum_average": 4.58333}
    expected |= {"difference_variance": 0.40972, "information_correlation_1": -0.42748}
    assert {name: actual[name][0, 0] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_haralick_features_match_ibsi_phantom():
    actual = [values.mean() for values in compute_haralick_features(make_ibsi_phantom(), 6, is_masked=True).values()]
    expected = [0.368, 5.28, -0.0121, 2.69, 0.619, 4.28, 5.47, 1.60, 2.05, 2.90, 1.40, -0.155, 0.487]
    assert actual == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("version", OPENCV_VERSIONS)
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_three_axis_reduction_in_opencv(name, version):
    inputs = np.random.default_rng(0).random((2, 3, 8, 10), np.float32)
    model = graph.trace(lambda values: getattr(values, name)((1, 2, 3)).flatten(), inputs.shape[1:])
    assert run_in_opencv(model, inputs, version).ravel() == pytest.approx(getattr(inputs, name)((1, 2, 3)), rel=1e-5)


@pytest.mark.parametrize("version", OPENCV_VERSIONS)
def test_primitives_agree_in_opencv(version):
    def apply_primitives(patches):
        grey = graph.grey(patches)
        counts = graph.cooccurrence(graph.quantise(grey, 8), 8, NEIGHBOUR_OFFSETS, graph.cell_mask(patches))
        parts = [counts, graph.histogram(grey.flatten(), 256), graph.median(grey.flatten(), 9)]
        return graph.concatenate([part.flatten() for part in [*parts, *graph.haralick(counts).values()]])

    patches = make_sample_patches(30, 41)
    inputs = to_nchw(np.concatenate([patches, 255 * (patches[..., :1] > 140)], axis=3))
    model = graph.trace(apply_primitives, inputs.shape[1:])
    actual = run_in_opencv(model, inputs, version)
    expected = run_onnx(model, inputs)
    assert np.array_equal(actual[:, :513], expected[:, :513])
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("version", OPENCV_VERSIONS)
def test_histogram_thread_safe_in_opencv(version):
    inputs = np.zeros((20, 1, 300, 301))
    model = graph.trace(lambda image: graph.histogram(image.flatten(), 2), inputs.shape[1:])
    assert run_in_opencv(model, inputs, version).tolist() == [[300 * 301, 0]] * 20


def test_select_columns_prunes_unused_nodes():
    model = graph.trace(lambda x: graph.concatenate([x[:, :2].exp(), x[:, 2:].sqrt(), x.sum(1).log()]), [5])
    inputs = np.random.default_rng(0).random((4, 5))
    pruned_model = graph.select_columns(model, [5, 1])
    assert np.array_equal(run_onnx(pruned_model, inputs), run_onnx(model, inputs)[:, [5, 1]])
    operators = {node.op_type for node in pruned_model.graph.node}
    assert {"Exp", "Log"} <= operators
    assert "Sqrt" not in operators


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(
    "classifier", [linear_model.LogisticRegression(), neural_network.MLPClassifier(8, max_iter=20)]
)
def test_sklearn_pipeline_conversion(class_count, classifier):
    inputs = np.random.default_rng(0).normal(3, 2, (80, 6))
    estimator = pipeline.make_pipeline(preprocessing.StandardScaler(), decomposition.PCA(4, whiten=True), classifier)
    estimator.fit(inputs, np.arange(80) % class_count)
    model = graph.chain(graph.from_sklearn(estimator), graph.trace(graph.Array.softmax, [class_count]))
    np.testing.assert_allclose(run_onnx(model, inputs), estimator.predict_proba(inputs), atol=1e-5)


def test_unsupported_estimator_error_names_class():
    with pytest.raises(TypeError, match="DecisionTreeClassifier"):
        graph.from_sklearn(tree.DecisionTreeClassifier().fit([[0], [1]], [0, 1]))
