"""The graph from RGB pixels to an external model's class scores: its preprocessing, network and postprocessing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np
import spox.opset.ai.onnx.v18 as op
from onnx import ModelProto, TensorProto, helper

from histozoo import graph
from histozoo.conversion.wrapping.external_model import ExternalModel, Step, get_channels_first_order
from histozoo.conversion.wrapping.network import get_input_dimensions, list_float_outputs, select_outputs
from histozoo.graph import Array
from histozoo.graph.building import get_opset
from histozoo.model.runner import Runner
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.geometry import Size


@dataclass(frozen=True)
class ScoreGraph:
    """Graphs that run in sequence on `[N, 3, *size]` pixels. Those around the network have its opset."""

    name: str
    parts: tuple[ModelProto, ...]
    size: Size
    opset: int
    batch_size: int
    """The batch size that the network declares, or 1."""
    shape: tuple[int, ...] = ()
    """The shape of the output, without the batch axis."""

    def append_step(self, step: Callable[[Array], Array]) -> Self:
        part = _trace_in_opset(step, self.shape, self.opset)
        return replace(self, parts=(*self.parts, part), shape=graph.feature_shape(part))

    @cached_property
    def _runner(self) -> Runner:
        model = graph.chain(*self.parts)
        shape = [self.batch_size, 3, *self.size]
        model.graph.input[0].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, shape))
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        return Runner(model.SerializeToString(), skip_winograd=True)

    def run_batch(self, pixels: np.ndarray) -> list[np.ndarray]:
        """Return all outputs for the `[N, H, W, 3]` `pixels`, which are repeated or truncated to one batch."""
        batch = np.resize(np.moveaxis(pixels, -1, 1), (self.batch_size, 3, *self.size))
        try:
            return self._runner.run_single_batch(batch)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise HistozooError(
                f"ONNX Runtime cannot run {self.name} on {self.size[1]} x {self.size[0]} px: {error}"
            ) from None

    def compute_scores(self, pixels: np.ndarray) -> np.ndarray:
        """Return the `[N, *shape]` scores of any number of `[N, H, W, 3]` `pixels`."""
        starts = range(0, len(pixels), self.batch_size)
        return np.concatenate([self.run_batch(pixels[start:])[0] for start in starts])[: len(pixels)]


def build_score_graph(model: ExternalModel, size: Size, score_counts: Sequence[int]) -> ScoreGraph:
    """Return the graph from pixels to `[N, C]` or `[N, C, H, W]` scores. The network's input must be adapted.

    `C` is one of `score_counts`, which are in order of preference.
    """
    output_names = _list_candidate_outputs(model)
    network = ModelProto()
    network.CopyFrom(model.network)
    select_outputs(network, output_names)
    opset = get_opset(network)
    parts = [network]
    if model.preprocessing:
        parts.insert(0, _trace_in_opset(lambda pixels: _apply_steps(model.preprocessing, pixels), (3, *size), opset))
    score_graph = ScoreGraph(model.name, tuple(parts), size, opset, get_input_dimensions(network)[0] or 1)

    outputs = score_graph.run_batch(np.full((1, *size, 3), 200, np.uint8))
    # `squeeze` in a network removes the batch axis of a single patch.
    shapes = [
        output.reshape(score_graph.batch_size, -1).shape if output.ndim < 2 else output.shape for output in outputs
    ]
    matches = [
        (index, conversion)
        for score_count in score_counts
        for index, shape in enumerate(shapes)
        if shape[0] == score_graph.batch_size and (conversion := _find_layout_conversion(model, shape[1:], score_count))
    ]
    if not matches:
        descriptions = (
            f"{shape[1]} values for a patch" if len(shape) == 2 else f"values of the shape {list(shape)}"
            for shape in shapes
        )
        raise HistozooError(
            f"{model.name} gives {' and '.join(descriptions)}, but --classes names {score_counts[0]}. Name one class "
            "for each score, or two for a single sigmoid."
        )
    index, to_channels_first = matches[0]
    select_outputs(network, [network.graph.output[index].name])
    shape = shapes[index][1:]
    network.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, ["N", *shape]))
    score_graph = replace(score_graph, shape=shape)
    if outputs[index].ndim < 2:
        network.graph.output[0].type.tensor_type.ClearField("shape")
        score_graph = score_graph.append_step(
            lambda scores: Array(op.reshape(scores.var, op.const(np.array([-1, *shape], np.int64))))
        )
    if len(shape) > 1 or model.postprocessing:
        return score_graph.append_step(lambda scores: _apply_steps(model.postprocessing, to_channels_first(scores)))
    return score_graph


def _list_candidate_outputs(model: ExternalModel) -> list[str]:
    names = list_float_outputs(model.network)
    if not names:
        raise HistozooError(
            f"{model.name} has no output of floating-point scores. If it ends in an ArgMax, export it without that."
        )
    if model.output_name and model.output_name not in names:
        raise UsageError(f"{model.name} has no scores named '{model.output_name}'. Choose from: {', '.join(names)}.")
    return [model.output_name] if model.output_name else names


def _find_layout_conversion(
    model: ExternalModel, shape: tuple[int, ...], score_count: int
) -> Callable[[Array], Array] | None:
    """Return the function that puts `score_count` channels of a `[N, *shape]` output first, if it has that many."""
    if np.prod(shape) == score_count:
        return Array.flatten
    map_axes = model.output_axes or "byx"
    if len(shape) == len(map_axes) - 1 == 2 and score_count == 1 and min(shape) > 1:
        order = get_channels_first_order(map_axes)
        return lambda scores: scores.transpose(*order).reshape(1, *(shape[axis - 1] for axis in order[1:]))
    for axes in [model.output_axes] if model.output_axes else [model.input_axes or "bcyx", "bcyx", "byxc"]:
        if len(shape) == len(axes) - 1 == 3 and shape[axes.index("c") - 1] == score_count:
            order = get_channels_first_order(axes)
            return lambda scores: scores.transpose(*order)
    return None


def _apply_steps(steps: Sequence[Step], values: Array) -> Array:
    return reduce(lambda result, step: step(result), steps, values)


def _trace_in_opset(function: Callable[[Array], Array], shape: Sequence[int], opset: int) -> ModelProto:
    """Trace `function`, and declare the graph as `opset`, so that the network needs no conversion.

    `function` must use only operators that are the same from opset 8 on: no Slice, Pad, Clip or reduction.
    """
    model = graph.trace(function, shape)
    model.opset_import[0].version = opset
    for node in model.graph.node:
        if node.op_type == "Reshape":
            node.ClearField("attribute")  # only holds the default of `allowzero`, which opset 14 introduced
    return model
