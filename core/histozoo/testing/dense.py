"""The conformance checks of a dense extractor's feature maps. Any other extractor passes them."""

from collections.abc import Callable
from functools import wraps

import numpy as np

from histozoo.contract.components import DenseExtractor
from histozoo.testing.check import TOLERANCE, are_close, assert_condition
from histozoo.testing.subject import DenseGraph, MethodUnderTest, make_flat_patches

WINDOW_SIZES_PX = (128, 256, 512, 1024)


def _skip_unless_dense(check: Callable[[DenseGraph], None]) -> Callable[[MethodUnderTest], None]:
    @wraps(check)
    def run_check(subject: MethodUnderTest) -> None:
        if isinstance(subject.config.extractor, DenseExtractor):
            check(subject.dense_graph)

    return run_check


@_skip_unless_dense
def check_dense_shapes(dense_graph: DenseGraph) -> None:
    layout = dense_graph.layout
    assert_condition(
        layout.size in WINDOW_SIZES_PX and layout.margin >= 0,
        f"`get_layout` returns {layout}. The size must be one of {WINDOW_SIZES_PX}, and the margin at least 0.",
    )
    shapes = [(len(maps), *maps.shape[2:]) for maps in dense_graph.maps]
    expected_shapes = [(2, dense_graph.size // stride, dense_graph.size // stride) for stride in layout.strides]
    assert_condition(
        shapes == expected_shapes,
        f"2 windows of {dense_graph.size} px give maps whose batch size, height and width are {shapes}. The strides "
        f"{layout.strides} require {expected_shapes}.",
    )


@_skip_unless_dense
def check_dense_determinism(dense_graph: DenseGraph) -> None:
    assert_condition(
        all(map(are_close, DenseGraph(dense_graph.extractor).maps, dense_graph.maps, strict=True)),
        "the same settings give different maps a second time. Seed all randomness in `build_dense_graph`.",
    )


@_skip_unless_dense
def check_dense_batch_invariance(dense_graph: DenseGraph) -> None:
    single_maps = dense_graph.compute_maps(dense_graph.windows[1:])
    assert_condition(
        all(are_close(single, batch[1:]) for single, batch in zip(single_maps, dense_graph.maps, strict=True)),
        "a window gets different maps alone than in a batch. Do not reduce over the batch axis, and put torch modules "
        "into evaluation mode.",
    )


@_skip_unless_dense
def check_dense_flat_input(dense_graph: DenseGraph) -> None:
    for name, window in make_flat_patches(dense_graph.size).items():
        assert_condition(
            all(np.isfinite(maps).all() for maps in dense_graph.compute_maps(window[None])),
            f"a flat {name} window gives NaN or infinity. Guard each division and logarithm, for example with "
            "`.clip(1e-6)`.",
        )


@_skip_unless_dense
def check_dense_margin(dense_graph: DenseGraph) -> None:
    if not dense_graph.extractor.has_exact_margin:
        return
    strides, margin, _ = dense_graph.layout
    # The centre is one position of the coarsest map. Every pixel beyond its margin is inverted.
    centre_start = (dense_graph.size - strides[-1]) // 2
    centre_stop = centre_start + strides[-1]
    context = slice(centre_start - margin, centre_stop + margin)
    window = 255 - dense_graph.windows[:1]
    window[:, context, context] = dense_graph.windows[:1, context, context]
    for stride, original, changed in zip(strides, dense_graph.maps, dense_graph.compute_maps(window), strict=True):
        centre = slice(centre_start // stride, centre_stop // stride)
        differences = np.abs(changed - original[:1])[:, :, centre, centre].max(axis=(0, 2, 3))
        assert_condition(
            (differences <= TOLERANCE * np.abs(original).max(axis=(0, 2, 3)) + 1e-6).all(),
            f"pixels more than {margin} px away change the map of stride {stride}, which would leave seams between "
            "windows. Increase the margin, and do not use statistics of a whole window. For a network with attention, "
            "set `has_exact_margin = False`.",
        )


DENSE_CHECK_FUNCTIONS = (
    check_dense_shapes,
    check_dense_determinism,
    check_dense_batch_invariance,
    check_dense_flat_input,
    check_dense_margin,
)
