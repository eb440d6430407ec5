"""Rewrite 3 x 3 convolutions with many channels as matrix products with up to 75% fewer multiplications.

This is Winograd's minimal filtering (Lavin and Gray, CVPR 2016). ONNX Runtime has no kernel for it, so the graph is
rewritten when it is loaded. Model files keep their standard convolutions.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from histozoo.model.tensors import get_constants, has_subgraphs, infer_map_shapes, read_attributes

MIN_CHANNEL_COUNT = 64  # with fewer, the transforms cost more than they save
MIN_MAP_SIZE_PX = 3
# Per batch. The windows need twice as much again, and larger maps do not fit in the cache.
MAX_MAP_ELEMENT_COUNT = 2**22
# Using 0.5 instead of the customary 2 halves the rounding error (Barabasz et al., ACM TOMS 46(4), 2020).
INTERPOLATION_POINTS = (0, 1, -1, 0.5, -2)
SIMD_WIDTH = 16  # a matrix product processes this many columns at once
WEIGHT_READ_COST = 12  # fetching a weight from memory takes as long as this many multiplications with it
SUPPORTED_ATTRIBUTES = {
    "strides": [1, 1],
    "dilations": [1, 1],
    "pads": [1, 1, 1, 1],
    "kernel_shape": [3, 3],
    "group": 1,
}


class RewrittenGraph(NamedTuple):
    graph: bytes
    weights: dict[str, np.ndarray]
    """Additional graph inputs. They are fed on each run, so that the session never copies them."""


@dataclass(frozen=True)
class Tiling:
    """A feature map split into square tiles. Each tile is computed from a window with a 1 px margin around it."""

    height: int
    width: int
    tile_size: int

    @property
    def window_size(self) -> int:
        return self.tile_size + 2

    @property
    def grid_shape(self) -> tuple[int, int]:
        return -(-self.height // self.tile_size), -(-self.width // self.tile_size)

    def estimate_cost(self, batch_size: int) -> int:
        return self.window_size**2 * (
            SIMD_WIDTH * math.ceil(batch_size * math.prod(self.grid_shape) / SIMD_WIDTH) + WEIGHT_READ_COST
        )

    def compute_transforms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the 1-D transform matrices of the input window, the kernel and the output (Toom-Cook method)."""

        def build_vandermonde(term_count: int) -> np.ndarray:
            return np.vstack(
                [
                    np.vander(INTERPOLATION_POINTS[: self.window_size - 1], term_count, increasing=True),
                    np.eye(term_count)[-1],
                ]
            )

        return (
            np.linalg.inv(build_vandermonde(self.window_size)).T,
            build_vandermonde(3),
            build_vandermonde(self.tile_size).T,
        )

    def compute_window_indices(self) -> np.ndarray:
        """Return the flat pixel index for each window position and tile. The index `height * width` is the padding."""
        rows, columns = (
            np.add.outer(np.arange(self.window_size) - 1, self.tile_size * np.arange(tile_count))
            for tile_count in self.grid_shape
        )
        y = rows[:, None, :, None]
        x = columns[None, :, None, :]
        is_inside = (y >= 0) & (y < self.height) & (x >= 0) & (x < self.width)
        return np.where(is_inside, y * self.width + x, self.height * self.width).ravel()

    def compute_raster_indices(self) -> np.ndarray:
        """Return each pixel's index in an output that is ordered by position within the tile, and then by tile."""
        (row, y), (column, x) = (np.divmod(axis, self.tile_size) for axis in np.indices((self.height, self.width)))
        return np.ravel_multi_index((y, x, row, column), (self.tile_size, self.tile_size, *self.grid_shape)).ravel()


def apply_winograd(content: bytes, choose_batch_size: Callable[[Sequence[Any]], int]) -> RewrittenGraph:
    """Return a graph equal to `content` up to rounding, optimised for the batch size from `choose_batch_size`."""
    model = onnx.load_model_from_string(content)
    graph = model.graph
    kernels = _find_eligible_kernels(model.graph)
    if not kernels or has_subgraphs(graph):
        return RewrittenGraph(content, {})
    shape = [size.dim_value or None for size in graph.input[0].type.tensor_type.shape.dim]
    if not all(shape[1:]):
        return RewrittenGraph(content, {})
    rewriter = _Rewriter(infer_map_shapes(model), choose_batch_size(shape))
    for node in graph.node:
        rewriter.rewrite_node(node, kernels)
    rewriter.restore_layout([output.name for output in graph.output])
    consumed_names = {name for node in rewriter.nodes for name in node.input} | {output.name for output in graph.output}
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, weights.shape)
        for name, weights in rewriter.weights.items()
    ]
    rewritten_graph = helper.make_graph(
        [node for node in rewriter.nodes if node.op_type != "Constant" or node.output[0] in consumed_names],
        graph.name,
        [*graph.input, *inputs],
        graph.output,
        [*(tensor for tensor in graph.initializer if tensor.name in consumed_names), *rewriter.constants],
        sparse_initializer=graph.sparse_initializer,
    )
    graph.CopyFrom(rewritten_graph)
    return RewrittenGraph(model.SerializeToString(), rewriter.weights)


def _find_eligible_kernels(graph: GraphProto) -> dict[str, TensorProto]:
    """Return the kernel of each convolution that could benefit from the rewrite, by output name."""
    constants = get_constants(graph)
    kernels = {}
    for node in graph.node:
        if node.op_type == "Conv" and not node.domain and (kernel := constants.get(node.input[1])):
            attributes = read_attributes(node)
            has_explicit_padding = "pads" in attributes and attributes.pop("auto_pad", b"NOTSET") == b"NOTSET"
            is_wide = kernel.dims[2:] == [3, 3] and min(kernel.dims[:2]) >= MIN_CHANNEL_COUNT
            # External weight files are never read.
            is_embedded_float = kernel.data_type == TensorProto.FLOAT and kernel.data_location != TensorProto.EXTERNAL
            if (
                has_explicit_padding
                and SUPPORTED_ATTRIBUTES | attributes == SUPPORTED_ATTRIBUTES
                and is_wide
                and is_embedded_float
            ):
                kernels[node.output[0]] = kernel
    return kernels


class _Rewriter:
    """Rewritten layers use the pixel-major layout `[pixels, N, channels]`, until another operator needs NCHW."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], batch_size: int) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.weights: dict[str, np.ndarray] = {}
        self._shapes = shapes
        self._batch_size = batch_size
        self._name_generator = (f"winograd/{index}" for index in count())
        self._pixel_major_names: dict[str, str] = {}
        self._pixel_major_only: set[str] = set()

    def rewrite_node(self, node: NodeProto, kernels: dict[str, TensorProto]) -> None:
        output = node.output[0]
        channels, height, width = shape = self._shapes.get(output, (0, 0, 0))
        is_pointwise = node.op_type in ("Relu", "Add", "Identity") and not self._pixel_major_only.isdisjoint(node.input)
        is_suitable_size = (
            min(height, width) >= MIN_MAP_SIZE_PX
            and self._batch_size * channels * height * width <= MAX_MAP_ELEMENT_COUNT
        )
        if output in kernels and is_suitable_size:
            self._shapes[node.input[0]] = (kernels[output].dims[1], height, width)
            tilings = (Tiling(height, width, tile_size) for tile_size in (2, 3, 4))
            tiling = min(tilings, key=lambda candidate: candidate.estimate_cost(self._batch_size))
            result = self._add_convolution(
                self._to_pixel_major(node.input[0]), numpy_helper.to_array(kernels[output]), tiling
            )
            if any(node.input[2:]):  # the optional bias
                result = self._add_node("Add", result, node.input[2])
        elif is_pointwise and height and all(self._shapes.get(name) == shape for name in node.input):
            result = self._add_node(node.op_type, *map(self._to_pixel_major, node.input))
        else:
            self.restore_layout(list(node.input))
            self.nodes.append(node)
            return
        self._pixel_major_names[output] = result
        self._pixel_major_only.add(output)

    def restore_layout(self, names: list[str]) -> None:
        """Add nodes that convert those of the tensors `names` that exist only in pixel-major layout back to NCHW."""
        for name in sorted(self._pixel_major_only.intersection(names)):
            channels, height, width = self._shapes[name]
            rows = self._add_node("Transpose", self._pixel_major_names[name], perm=[1, 0, 2])
            channels_last = self._add_reshape(rows, -1, height, width, channels)
            self.nodes.append(helper.make_node("Transpose", [channels_last], [name], perm=[0, 3, 1, 2]))
            self._pixel_major_only.remove(name)

    def _to_pixel_major(self, name: str) -> str:
        if name not in self._pixel_major_names:
            channels, height, width = self._shapes[name]
            # Two transposes, because ONNX Runtime merges the first with its own layout conversion.
            rows = self._add_reshape(self._add_node("Transpose", name, perm=[0, 2, 3, 1]), -1, height * width, channels)
            self._pixel_major_names[name] = self._add_node("Transpose", rows, perm=[1, 0, 2])
        return self._pixel_major_names[name]

    def _add_convolution(self, pixels: str, kernel: np.ndarray, tiling: Tiling) -> str:
        output_channels, input_channels = kernel.shape[:2]
        tile_count = math.prod(tiling.grid_shape)
        position_count = tiling.window_size**2
        input_transform, kernel_transform, output_transform = tiling.compute_transforms()
        zeros = self._add_node("Mul", self._add_node("Gather", pixels, np.array([0])), np.zeros(1, np.float32))
        windows = self._add_node(
            "Gather", self._add_node("Concat", pixels, zeros, axis=0), tiling.compute_window_indices()
        )
        windows = self._add_reshape(self._add_transform(input_transform, windows), position_count, -1, input_channels)
        # MatMul repacks its right operand on each run, so the smaller matrix goes on the right.
        is_weights_left = 2 * self._batch_size * tile_count < output_channels
        taps = (kernel if is_weights_left else kernel.swapaxes(0, 1)).reshape(-1, 9)
        weights = np.kron(kernel_transform, kernel_transform).astype(np.float32) @ taps.T
        name = next(self._name_generator)
        self.weights[name] = weights.reshape(position_count, -1, input_channels if is_weights_left else output_channels)
        if is_weights_left:
            products = self._add_node("MatMul", name, self._add_node("Transpose", windows, perm=[0, 2, 1]))
            result = self._add_reshape(
                self._add_transform(output_transform, products), tiling.tile_size**2, output_channels, -1
            )
            result = self._add_node("Transpose", result, perm=[0, 2, 1])
        else:
            result = self._add_transform(output_transform, self._add_node("MatMul", windows, name))
        return self._add_node(
            "Gather",
            self._add_reshape(result, tiling.tile_size**2 * tile_count, -1, output_channels),
            tiling.compute_raster_indices(),
        )

    def _add_transform(self, matrix: np.ndarray, values: str) -> str:
        """Apply `matrix` along both axes of `values`, which are ordered by position in the window."""
        rows, columns = matrix.shape
        matrix = matrix.astype(np.float32)
        transformed_rows = self._add_node("MatMul", matrix, self._add_reshape(values, columns, -1))
        return self._add_node("MatMul", matrix, self._add_reshape(transformed_rows, rows, columns, -1))

    def _add_reshape(self, values: str, *shape: int) -> str:
        return self._add_node("Reshape", values, np.array(shape, np.int64))

    def _add_node(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [next(self._name_generator)], **attributes))
        return self.nodes[-1].output[0]

    def _add_constant(self, values: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(values, next(self._name_generator)))
        return self.constants[-1].name
