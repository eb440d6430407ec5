"""Rewrite graphs for OpenCV 4.10 and 4.11, the only ONNX engines in QuPath 0.6 and 0.7."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from histozoo.graph.building import IR_VERSION, fold_constants, remove_unused_nodes
from histozoo.utils.errors import HistozooError

# The operators that OpenCV 4.10 imports. Quantised operators are excluded, because its results for them differ.
SUPPORTED_OPERATORS = frozenset(
    """Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil Celu Clip Concat
    Constant Conv ConvTranspose Cos Cosh CumSum DepthToSpace Div Dropout Einsum Elu Equal Erf Exp Expand Flatten Floor
    Gather GatherElements Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GRU HardSigmoid HardSwish
    Identity InstanceNormalization LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LRN LSTM MatMul Max
    MaxPool Mean Min Mod Mul Neg Not Pad Pow PRelu Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize Round ScatterElements Selu Sigmoid Sign Sin Sinh
    Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh Tile Transpose Unsqueeze
    Where""".split()  # noqa: SIM905
)
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)


def for_opencv(model: ModelProto) -> ModelProto:
    """Rewrite a graph so that OpenCV can run it, or raise an error that names the unsupported operators.

    Parameters
    ----------
    model : onnx.ModelProto
        The graph. It is left unchanged.

    Returns
    -------
    onnx.ModelProto
        An equivalent graph with a batch size of 1.

    Examples
    --------
    >>> from histozoo import graph
    >>> single = graph.for_opencv(graph.trace(graph.grey, [3, 32, 32]))
    >>> single.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    1
    """
    opencv_model = ModelProto()
    opencv_model.CopyFrom(model)
    del opencv_model.graph.value_info[:]
    batch_size = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or 1
    for value in (*opencv_model.graph.input, *opencv_model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = batch_size
    if any(node.op_type in ("Shape", "CastLike") for node in opencv_model.graph.node) or opencv_model.functions:
        # With a fixed batch size, the shape computations from torch's exporter are constant.
        opencv_model = fold_constants(opencv_model)
    _replace_flips_with_gathers(opencv_model.graph, _infer_tensor_types(opencv_model))
    _prevent_gelu_fusion(opencv_model.graph)
    remove_unused_nodes(opencv_model.graph)
    _duplicate_shared_constants(opencv_model.graph)
    incompatibilities = list(
        dict.fromkeys(_iter_incompatibilities(opencv_model.graph, _infer_tensor_types(opencv_model)))
    )
    if incompatibilities:
        raise HistozooError(f"OpenCV 4.10 and 4.11 cannot run {' or '.join(incompatibilities)}.")
    opencv_model.ir_version = min(opencv_model.ir_version, IR_VERSION)
    return opencv_model


def _infer_tensor_types(model: ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    return {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}


def _get_constants(graph: GraphProto) -> dict[str, TensorProto]:
    node_constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    return node_constants | {tensor.name: tensor for tensor in graph.initializer}


def _get_slice_steps(node: NodeProto, constants: dict[str, TensorProto]) -> list[int]:
    has_steps = node.op_type == "Slice" and len(node.input) == 5 and node.input[4] in constants
    return numpy_helper.to_array(constants[node.input[4]]).tolist() if has_steps else []


def _replace_flips_with_gathers(graph: GraphProto, types: dict[str, onnx.TypeProto.Tensor]) -> None:
    constants = _get_constants(graph)
    for node in graph.node:
        steps = _get_slice_steps(node, constants)
        if len(steps) == 1 and steps[0] < 0 and node.input[0] in types and constants.keys() >= set(node.input[1:]):
            start, stop, axis, step = (numpy_helper.to_array(constants[name]).item() for name in node.input[1:])
            indices = np.arange(types[node.input[0]].shape.dim[axis].dim_value)
            name = f"{node.output[0]}/indices"
            graph.initializer.append(numpy_helper.from_array(indices[start:stop:step].astype(np.int64), name))
            node.CopyFrom(helper.make_node("Gather", [node.input[0], name], node.output, node.name, axis=axis))


def _prevent_gelu_fusion(graph: GraphProto) -> None:
    """Replace the Div in torch's GELU pattern with a Mul. OpenCV crashes when it fuses the original pattern."""
    constants = _get_constants(graph)
    erf_inputs = {node.input[0] for node in graph.node if node.op_type == "Erf"}
    for node in graph.node:
        if node.op_type == "Div" and node.output[0] in erf_inputs and node.input[1] in constants:
            factor = np.asarray(1 / numpy_helper.to_array(constants[node.input[1]]))
            node.op_type = "Mul"
            node.input[1] = f"{node.output[0]}/factor"
            graph.initializer.append(numpy_helper.from_array(factor, node.input[1]))


def _duplicate_shared_constants(graph: GraphProto) -> None:
    """Copy each initializer for every use: OpenCV reshapes constants in place, except for weight matrices."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    use_counts = Counter[str]()
    for node in graph.node:
        for index, name in enumerate(node.input):
            is_weight_matrix = index == 1 and node.op_type in ("Conv", "Gemm", "MatMul")
            if name in initializers and not is_weight_matrix:
                use_counts[name] += 1
                if use_counts[name] > 1:
                    copy = graph.initializer.add()
                    copy.CopyFrom(initializers[name])
                    node.input[index] = copy.name = f"{name}/{use_counts[name]}"


def _iter_incompatibilities(graph: GraphProto, types: dict[str, onnx.TypeProto.Tensor]) -> Iterator[str]:
    """Yield a description of each part of `graph` that OpenCV cannot run."""
    constants = _get_constants(graph)
    integer_tensors = {node.output[0] for node in graph.node if node.op_type in ("Floor", "Round", "Ceil")}
    # The indices of a histogram are integers already.
    integer_tensors |= {node.input[1] for node in graph.node if node.op_type == "ScatterElements"}

    def get_shape(name: str) -> list[int]:
        return [size.dim_value for size in types[name].shape.dim] if name in types else []

    if get_shape(graph.input[0].name)[0] != 1:
        yield "a fixed batch of more than one patch"
    for node in graph.node:
        if node.domain not in ("", "ai.onnx") or node.op_type not in SUPPORTED_OPERATORS:
            yield f"the operator {node.op_type}"
        elif min(_get_slice_steps(node, constants), default=1) < 0:
            yield "the operator Slice with a negative step"
        elif node.op_type == "ScatterElements":
            target_shape, index_shape = map(get_shape, node.input[:2])
            if any(bin_count < index_count for bin_count, index_count in zip(target_shape, index_shape, strict=False)):
                yield "the operator ScatterElements into fewer bins than it has indices"
        elif (
            node.op_type == "Cast"
            and integer_tensors.isdisjoint([*node.input, *node.output])
            and node.input[0] in types
        ):
            target_type = next(attribute.i for attribute in node.attribute if attribute.name == "to")
            if types[node.input[0]].elem_type in FLOAT_TYPES and target_type not in FLOAT_TYPES:
                yield "the operator Cast from a float to an integer without a Floor before it"
