"""Trace, compose and prune ONNX graphs."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
import onnx
import spox
from onnx import ModelProto, helper

from histozoo.graph.array import Array, concatenate

# The newest versions that every OpenCV and ONNX Runtime release in QuPath 0.6 and 0.7 supports.
OPSET = 18
IR_VERSION = 10


def trace(function: Callable[..., Array | tuple[Array, ...]], *shapes: Sequence[int | None]) -> ModelProto:
    """Record a function of arrays as an ONNX graph.

    Parameters
    ----------
    function : callable
        Takes one float32 `Array` for each shape, and returns an `Array` or a tuple of them.
    *shapes : list of int
        The shape of each input `[N, *shape]`, without the batch axis. A size of None is dynamic.

    Returns
    -------
    onnx.ModelProto
        A graph with the inputs `input0`, `input1`, ... and the outputs `output0`, `output1`, ...

    Examples
    --------
    >>> from histozoo import graph
    >>> means = graph.trace(lambda patches: patches.mean((2, 3)).flatten(), [3, 32, 32])
    >>> graph.feature_shape(means)
    (3,)
    """
    arguments = [
        spox.argument(spox.Tensor(np.float32, ("N", *(size and int(size) for size in shape)))) for shape in shapes
    ]
    results = function(*map(Array, arguments))
    outputs = results if isinstance(results, tuple) else (results,)
    model = spox.build(
        {f"input{index}": argument for index, argument in enumerate(arguments)},
        {f"output{index}": array.var for index, array in enumerate(outputs)},
    )
    consumed_names = {name for node in model.graph.node for name in node.input}
    for node in model.graph.node:
        # spox always requests the indices output, which disables the fast pooling kernels.
        if node.op_type == "MaxPool" and consumed_names.isdisjoint(node.output[1:]):
            del node.output[1:]
    # spox declares the lowest opset that its nodes require. They have the same semantics in OPSET.
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", OPSET))
    model.ir_version = IR_VERSION
    return model


def feature_shape(model: ModelProto, output: int = 0) -> tuple[int, ...]:
    """Return the shape of a graph's output, without the batch axis.

    Parameters
    ----------
    model : onnx.ModelProto
        The graph.
    output : int
        The index of the output.

    Returns
    -------
    tuple of int
        The size of each remaining axis, or 0 for a dynamic axis.

    Examples
    --------
    >>> from histozoo import graph
    >>> graph.feature_shape(graph.trace(graph.grey, [3, 32, 32]))
    (32, 32)
    """
    return tuple(size.dim_value for size in model.graph.output[output].type.tensor_type.shape.dim[1:])


class GraphComposer:
    """Composes several graphs into one. Tensors are identified by their names in the composed graph."""

    def __init__(self) -> None:
        self._model = ModelProto(producer_name="histozoo", graph=onnx.GraphProto(name="histozoo"))
        self._output_types: dict[str, onnx.TypeProto] = {}
        self._graph_count = 0

    def add_input(self, name: str, template: ModelProto, index: int = 0) -> str:
        """Add a graph input `name` with the type of input `index` of `template`, and return `name`."""
        self._model.graph.input.append(helper.make_value_info(name, template.graph.input[index].type))
        return name

    def add_graph(self, submodel: ModelProto, *input_names: str) -> list[str]:
        """Append `submodel`, connect the tensors `input_names` to its inputs, and return its output names."""
        model = self._model
        prefix = f"{self._graph_count}/"
        # onnx renames subgraphs before initializers, so it would miss the weights that a branch uses.
        weight_names = {tensor.name: prefix + tensor.name for tensor in submodel.graph.initializer}
        prefixed_graph = onnx.compose.add_prefix_graph(submodel.graph, prefix, name_map=weight_names)
        if self._graph_count and get_opset(submodel) != get_opset(model):
            raise ValueError(
                f"Graphs must share one opset, but these have {get_opset(model)} and {get_opset(submodel)}."
            )
        self._graph_count += 1
        domains = {opset.domain for opset in model.opset_import}
        model.opset_import.extend(opset for opset in submodel.opset_import if opset.domain not in domains)
        model.ir_version = max(model.ir_version, submodel.ir_version)
        model.functions.extend(submodel.functions)
        # Identity nodes also connect names that are used inside subgraphs, and have no cost in either engine.
        for input_name, graph_input in zip(input_names, prefixed_graph.input, strict=True):
            model.graph.node.append(helper.make_node("Identity", [input_name], [graph_input.name]))
        model.graph.node.extend(prefixed_graph.node)
        model.graph.initializer.extend(prefixed_graph.initializer)
        output_names = [output.name for output in prefixed_graph.output]
        output_types = [output.type for output in submodel.graph.output]
        self._output_types.update(zip(output_names, output_types, strict=True))
        return output_names

    def add_alias(self, tensor_name: str, alias: str) -> str:
        """Add an Identity node so that the tensor `tensor_name` can be looked up as `alias`, and return `alias`."""
        self._model.graph.node.append(helper.make_node("Identity", [tensor_name], [alias]))
        return alias

    def build_model(self, outputs: Mapping[str, str]) -> ModelProto:
        """Return the composed model. `outputs` maps each output name to the tensor that it exposes."""
        graph = self._model.graph
        for output_name, tensor_name in outputs.items():
            graph.output.append(
                helper.make_value_info(self.add_alias(tensor_name, output_name), self._output_types[tensor_name])
            )
            graph.output[-1].type.tensor_type.shape.dim[0].CopyFrom(graph.input[0].type.tensor_type.shape.dim[0])
        for node in graph.node:
            # Exporters store stack traces in these fields, including local file paths.
            node.ClearField("doc_string")
            node.ClearField("metadata_props")
        return self._model


def chain(*parts: ModelProto, input_name: str = "input", output_names: Sequence[str] | None = None) -> ModelProto:
    """Compose graphs so that the first output of each is the input of the next.

    The result has the outputs of the last graph, or only the first `len(output_names)` of them.

    Parameters
    ----------
    *parts : onnx.ModelProto
        The graphs, in execution order.
    input_name : str
        The name of the input.
    output_names : list of str
        The names of the outputs, by default `output0`, `output1`, ...

    Returns
    -------
    onnx.ModelProto
        The composed graph.

    Examples
    --------
    >>> from histozoo import graph
    >>> grey, flat = graph.trace(graph.grey, [3, 8, 8]), graph.trace(graph.Array.flatten, [8, 8])
    >>> graph.feature_shape(graph.chain(grey, flat))
    (64,)
    """
    composer = GraphComposer()
    tensor_names = [composer.add_input(input_name, parts[0])]
    for part in parts:
        tensor_names = composer.add_graph(part, tensor_names[0])
    names = output_names or [f"output{index}" for index in range(len(tensor_names))]
    return composer.build_model(dict(zip(names, tensor_names, strict=False)))


def get_opset(model: ModelProto) -> int:
    """Return the opset version of the default ONNX domain in `model`, or OPSET if it declares none."""
    return next((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), OPSET)


def select_columns(model: ModelProto, columns: Sequence[int]) -> ModelProto:
    """Restrict a graph's output to selected columns of its feature vector.

    If the vector is the result of `concatenate`, the nodes of inputs without a selected column are removed.

    Parameters
    ----------
    model : onnx.ModelProto
        A graph with the output `[N, features]`.
    columns : list of int
        The indices of the columns to keep, in output order.

    Returns
    -------
    onnx.ModelProto
        A graph with the output `[N, len(columns)]`.

    Examples
    --------
    >>> from histozoo import graph
    >>> features = graph.trace(lambda x: graph.concatenate([x.abs(), x.square()]), [5])
    >>> graph.feature_shape(graph.select_columns(features, [0, 3]))
    (2,)
    """
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    producers = {name: node for node in graph.node for name in node.output}
    output_node = producers[graph.output[0].name]
    while output_node.op_type == "Identity" and output_node.input[0] in producers:
        output_node = producers[output_node.input[0]]
    remaining_columns = list(range(feature_shape(model)[0]))
    if output_node.op_type == "Concat":
        column_dimensions = {value.name: value.type.tensor_type.shape.dim[1:2] for value in graph.value_info}
        ends = list(accumulate(column_dimensions[name][0].dim_value for name in output_node.input))
        column_ranges = map(range, [0, *ends[:-1]], ends, strict=True)
        selected_inputs = [
            (name, column_range)
            for name, column_range in zip(output_node.input, column_ranges, strict=True)
            if any(column in column_range for column in columns)
        ]
        output_node.input[:] = [name for name, _ in selected_inputs]
        remaining_columns = [column for _, column_range in selected_inputs for column in column_range]
        graph.output[0].type.tensor_type.shape.dim[1].dim_value = len(remaining_columns)
        remove_unused_nodes(graph)
    indices = [remaining_columns.index(column) for column in columns]

    def gather_columns(features: Array) -> Array:
        return concatenate([features[:, index : index + 1] for index in indices])

    return chain(model, trace(gather_columns, [len(remaining_columns)]))


def remove_unused_nodes(graph: onnx.GraphProto) -> None:
    """Delete the nodes and initializers that no output of `graph` depends on."""
    required_names = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if required_names.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            required_names.update(graph.node[index].input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in required_names:
            del graph.initializer[index]


def fold_constants(model: ModelProto) -> ModelProto:
    """Return a copy of `model` after ONNX Runtime's constant folding, which emits only standard operators."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as temporary_directory:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        path = Path(temporary_directory, "folded.onnx")
        options.optimized_model_filepath = str(path)
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        folded_model = onnx.load_model_from_string(path.read_bytes())
    del folded_model.opset_import[:]
    folded_model.opset_import.extend(model.opset_import)
    return folded_model
