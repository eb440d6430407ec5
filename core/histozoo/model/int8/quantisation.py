"""Calibrate a float32 graph, and derive its int8 form from the calibration's statistics.

The statistics are stored in the order of the layers and without names, so they still apply after a packed model's
backbone is reattached. That order is part of the model format.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper

from histozoo.graph.building import get_opset
from histozoo.model.int8.convolutions import ConvolutionQuantiser, find_convolution_layers
from histozoo.model.int8.dense_layers import build_dense_nodes, find_dense_layers
from histozoo.model.int8.editor import GraphEditor
from histozoo.model.runner import Runner
from histozoo.model.tensors import has_subgraphs, infer_map_shapes, read_attributes, set_output

MIN_OPSET = 10  # the first with quantised operators
STATISTIC_TYPE = np.dtype("<f4")


class Quantiser:
    """The layers of a serialised float32 graph that can run in int8."""

    def __init__(self, content: bytes) -> None:
        self._model = onnx.load_model_from_string(content)
        editor = self._editor = GraphEditor(self._model.graph)
        is_supported = get_opset(self._model) >= MIN_OPSET and not has_subgraphs(editor.graph)
        self._dense_layers = find_dense_layers(editor) if is_supported else []
        self._convolution_layers = find_convolution_layers(editor) if is_supported else []
        convolutions = [layer.node for layer in self._convolution_layers if layer.node.op_type == "Conv"]
        self.weight_count = sum(
            math.prod(editor.get_constant_shape(node.input[1])) for node in (*convolutions, *self._dense_layers)
        )
        """The number of weights that would be quantised."""
        self.has_grouped_convolutions = any(read_attributes(node).get("group", 1) > 1 for node in convolutions)
        # A feature map has one row of statistics, and a dense layer's input has one for each channel.
        self._row_counts = {name: 1 for layer in self._convolution_layers for name in (*layer.inputs, layer.output)}
        self._row_counts |= {node.input[0]: editor.get_constant_shape(node.input[1])[0] for node in self._dense_layers}

    def calibrate(self, patches: np.ndarray, advance: Callable[[int], object] = lambda count: None) -> bytes:
        """Return the statistics of the layers' tensors for `[N, H, W, C]` `patches`. `advance` reports progress."""
        outputs = self._model.graph.output
        output_count = len(outputs)
        outputs.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in self._row_counts)
        runner = Runner(self._model.SerializeToString(), skip_winograd=True)
        del outputs[output_count:]

        def summarise_tensor(values: np.ndarray, row_count: int) -> np.ndarray:
            columns = values.reshape(-1, row_count)
            return np.stack([columns.min(axis=0), columns.max(axis=0), columns.mean(axis=0)], axis=1)

        summaries = []
        for start in range(0, len(patches), runner.batch_size):
            batch = patches.take(range(start, start + runner.batch_size), axis=0, mode="wrap")
            tensors = runner.run_single_batch(np.moveaxis(batch, -1, 1))[output_count:]
            rows = map(summarise_tensor, tensors, self._row_counts.values(), strict=True)
            summaries.append(np.concatenate(list(rows)))
            advance(min(runner.batch_size, len(patches) - start))
        minima, maxima, means = np.transpose(summaries)
        statistics = np.stack([minima.min(axis=1), maxima.max(axis=1), means.mean(axis=1)], axis=1)
        return statistics.astype(STATISTIC_TYPE).tobytes()

    def build_graph(self, statistics: bytes, output_name: str | None = None) -> bytes:
        """Return the serialised int8 graph. Raise `ValueError` if `statistics` are those of other layers.

        With `output_name`, that tensor is the only output. This consumes the quantiser, which edits in place.
        """
        row_counts = list(self._row_counts.values())
        rows = np.frombuffer(statistics, STATISTIC_TYPE).reshape(sum(row_counts), 3)
        rows_by_tensor = dict(zip(self._row_counts, np.split(rows, np.cumsum(row_counts)[:-1]), strict=True))
        editor = self._editor
        map_shapes = infer_map_shapes(self._model) if self._convolution_layers else {}
        quantiser = ConvolutionQuantiser(editor, rows_by_tensor, map_shapes)
        replacements = {layer.output: quantiser.build_nodes(layer) for layer in self._convolution_layers}
        for node in self._dense_layers:
            replacements[node.output[0]] = build_dense_nodes(editor, node, rows_by_tensor[node.input[0]])
        if output_name:
            set_output(self._model, output_name)
        editor.replace_nodes(replacements)
        return self._model.SerializeToString()
