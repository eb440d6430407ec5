"""A NumPy-like array class on top of spox, for writing ONNX graphs as formulas."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import EllipsisType

import numpy as np
import spox.opset.ai.onnx.v18 as op
from numpy.typing import ArrayLike
from spox import Var

Axes = int | tuple[int, ...]


def constant(values: ArrayLike) -> Var:
    """Create a float32 constant. Create a new one for each use: OpenCV fails on some shared constants.

    Parameters
    ----------
    values : array
        A scalar, or an array of any shape.

    Returns
    -------
    spox.Var
        An input for spox operators. `Array` arithmetic accepts Python numbers and NumPy arrays directly.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.constant([1, 2, 3]).type.shape
    (3,)
    """
    return op.const(np.asarray(values, np.float32))


def _get_int64_constant(values: Sequence[int]) -> Var:
    return _get_cached_int64_constant(*values)


@lru_cache(1024)
def _get_cached_int64_constant(*values: int) -> Var:
    """Cache shape and axis constants: they are safe to share, and as slow to create as any other node."""
    return op.const(np.asarray(values, np.int64))


class Array:
    """A float32 tensor in a graph. Axis 0 is the batch axis, reported as -1; all other sizes are fixed.

    It differs from NumPy where OpenCV (QuPath's inference engine) requires: comparisons return 0 or 1 as floats,
    and reductions keep the reduced axes. For any other operator, pass `.var` to spox and wrap the result.
    """

    __array_ufunc__ = None  # makes `ndarray * Array` dispatch to `__rmul__`

    def __init__(self, var: Var) -> None:
        self.var = var

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = self.var.unwrap_tensor().shape or ()
        return tuple(size if isinstance(size, int) else -1 for size in sizes)

    def _to_operand(self, other: Array | ArrayLike) -> Var:
        if isinstance(other, Array):
            return other.var
        values = np.asarray(other)
        # OpenCV broadcasts reliably only between equal ranks.
        return constant(values.reshape((1,) * (len(self.shape) - values.ndim) + values.shape))

    def _apply_binary(self, operator: Callable[[Var, Var], Var], other: Array | ArrayLike) -> Array:
        return Array(operator(self.var, self._to_operand(other)))

    def _apply_reflected(self, operator: Callable[[Var, Var], Var], other: ArrayLike) -> Array:
        return Array(operator(self._to_operand(other), self.var))

    def _apply_comparison(self, operator: Callable[[Var, Var], Var], other: Array | ArrayLike) -> Array:
        return Array(op.cast(operator(self.var, self._to_operand(other)), to=np.float32))

    def _apply_reduction(self, operator: Callable[..., Var], axis: Axes) -> Array:
        var = self.var
        axes = list(np.atleast_1d(axis) % len(self.shape))
        for start in range(0, len(axes), 2):  # OpenCV 4.10 and 4.11 reduce incorrectly over three axes at once
            var = operator(var, _get_int64_constant(axes[start : start + 2]), keepdims=1)
        return Array(var)

    def __add__(self, other: Array | ArrayLike) -> Array:
        return self._apply_binary(op.add, other)

    def __sub__(self, other: Array | ArrayLike) -> Array:
        return self._apply_binary(op.sub, other)

    def __mul__(self, other: Array | ArrayLike) -> Array:
        return self._apply_binary(op.mul, other)

    def __truediv__(self, other: Array | ArrayLike) -> Array:
        return self._apply_binary(op.div, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: ArrayLike) -> Array:
        return self._apply_reflected(op.sub, other)

    def __rtruediv__(self, other: ArrayLike) -> Array:
        return self._apply_reflected(op.div, other)

    def __neg__(self) -> Array:
        return self * -1

    def __matmul__(self, other: Array | ArrayLike) -> Array:
        return Array(op.matmul(self.var, other.var if isinstance(other, Array) else constant(other)))

    def __lt__(self, other: Array | ArrayLike) -> Array:
        return self._apply_comparison(op.less, other)

    def __le__(self, other: Array | ArrayLike) -> Array:
        return self._apply_comparison(op.less_or_equal, other)

    def __gt__(self, other: Array | ArrayLike) -> Array:
        return self._apply_comparison(op.greater, other)

    def __ge__(self, other: Array | ArrayLike) -> Array:
        return self._apply_comparison(op.greater_or_equal, other)

    def __bool__(self) -> bool:
        raise TypeError("An Array has no value while the graph is built. Multiply by a comparison instead.")

    def equals(self, other: Array | ArrayLike) -> Array:
        return self._apply_comparison(op.equal, other)

    def maximum(self, other: Array | ArrayLike) -> Array:
        return Array(op.max([self.var, self._to_operand(other)]))

    def minimum(self, other: Array | ArrayLike) -> Array:
        return Array(op.min([self.var, self._to_operand(other)]))

    def clip(self, low: float, high: float = 3e38) -> Array:
        return Array(op.clip(self.var, constant(low), constant(high)))

    def square(self) -> Array:
        return self * self

    def abs(self) -> Array:
        return Array(op.abs(self.var))

    def sqrt(self) -> Array:
        return Array(op.sqrt(self.var))

    def exp(self) -> Array:
        return Array(op.exp(self.var))

    def log(self) -> Array:
        return Array(op.log(self.var))

    def floor(self) -> Array:
        return Array(op.floor(self.var))

    def round(self) -> Array:
        return Array(op.round(self.var))

    def sigmoid(self) -> Array:
        return Array(op.sigmoid(self.var))

    def relu(self) -> Array:
        return Array(op.relu(self.var))

    def sum(self, axis: Axes) -> Array:
        return self._apply_reduction(op.reduce_sum, axis)

    def mean(self, axis: Axes) -> Array:
        return self._apply_reduction(op.reduce_mean, axis)

    def max(self, axis: Axes) -> Array:
        return self._apply_reduction(op.reduce_max, axis)

    def min(self, axis: Axes) -> Array:
        return self._apply_reduction(op.reduce_min, axis)

    def __getitem__(self, key: slice | tuple[slice | EllipsisType, ...]) -> Array:
        """Slice the array. `key` may contain slices with positive steps and `...`. Axis 0 is never sliced."""
        items = key if isinstance(key, tuple) else (key,)
        ellipsis_slices = [slice(None)] * (len(self.shape) - len(items) + 1)
        slices = list[slice]()
        for item in items:
            slices += [item] if isinstance(item, slice) else ellipsis_slices
        # One (start, stop, axis, step) for each sliced axis, in the order of the Slice operator's inputs.
        slice_parameters = [
            (*axis_slice.indices(size)[:2], axis, axis_slice.step or 1)
            for axis, (axis_slice, size) in enumerate(zip(slices, self.shape, strict=False))
            if axis and axis_slice != slice(None) and axis_slice.indices(size) != (0, size, 1)
        ]
        if not slice_parameters:
            return self
        return Array(op.slice(self.var, *map(_get_int64_constant, zip(*slice_parameters, strict=True))))

    def reshape(self, *sizes: int) -> Array:
        """Reshape to `[N, *sizes]`. `sizes` excludes the batch axis."""
        return self if sizes == self.shape[1:] else Array(op.reshape(self.var, _get_int64_constant([-1, *sizes])))

    def flatten(self) -> Array:
        """Reshape to one row for each patch."""
        return self.reshape(int(np.prod(self.shape[1:])))

    def transpose(self, *axes: int) -> Array:
        return Array(op.transpose(self.var, perm=axes))

    def take(self, indices: Sequence[int], axis: int) -> Array:
        return Array(op.gather(self.var, _get_int64_constant(indices), axis=axis))

    def pad(self, *widths: tuple[int, int], fill: float = 0) -> Array:
        """Pad the last `len(widths)` axes with `fill`. Each width is a (before, after) pair."""
        if not np.any(widths):
            return self
        before, after = zip(*[(0, 0)] * (len(self.shape) - len(widths)), *widths, strict=True)
        return Array(op.pad(self.var, _get_int64_constant(before + after), constant(fill)))

    def pad_edges(self, width: int) -> Array:
        """Pad `[N, H, W]` images by repeating their border. OpenCV supports edge padding only at rank 4."""
        _, row_count, column_count = self.shape
        images = self.reshape(1, row_count, column_count)
        padded_images = op.pad(images.var, _get_int64_constant([0, 0, width, width] * 2), mode="edge")
        return Array(padded_images).reshape(row_count + 2 * width, column_count + 2 * width)

    def softmax(self) -> Array:
        """Apply softmax along the last axis."""
        return Array(op.softmax(self.var, axis=len(self.shape) - 1))


def concatenate(arrays: Sequence[Array], axis: int = 1) -> Array:
    """Concatenate arrays along an axis.

    Parameters
    ----------
    arrays : list of Array
        The arrays, with equal sizes along all other axes.
    axis : int
        The axis to concatenate along, by default the first after the batch axis.

    Returns
    -------
    Array
        The concatenated array.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(lambda x: graph.concatenate([x, x.square()]), [5]))
    (10,)
    """
    return arrays[0] if len(arrays) == 1 else Array(op.concat([array.var for array in arrays], axis=axis))
