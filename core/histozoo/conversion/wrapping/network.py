"""Read an ONNX network, and adapt its input and output tensors."""

from pathlib import Path

import onnx
from onnx import ModelProto, TensorProto, helper

from histozoo.graph.building import IR_VERSION
from histozoo.model.metadata import MAX_FILE_BYTES, read_onnx_file
from histozoo.model.saving import parse_onnx
from histozoo.utils.errors import HistozooError

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def read_network(path: Path, name: str) -> ModelProto:
    """Read the ONNX file `path` with its external weights. `name` identifies it in error messages."""
    network = parse_onnx(read_onnx_file(path), name)
    try:
        # torch stores weights in an external data file. onnx rejects one outside the network's directory.
        onnx.load_external_data_for_model(network, str(path.parent))
    except (onnx.checker.ValidationError, ValueError, OSError) as error:
        raise HistozooError(f"Cannot read the weights that {name} stores in another file: {error}") from None
    if sum(len(tensor.raw_data) for tensor in network.graph.initializer) > MAX_FILE_BYTES:
        raise HistozooError(f"{name} has over 2 GB of weights, which one ONNX file cannot hold.")
    # Old exporters list the weights among the inputs.
    initializer_names = {tensor.name for tensor in network.graph.initializer}
    for value in [value for value in network.graph.input if value.name in initializer_names]:
        network.graph.input.remove(value)
    network.ir_version = min(max(network.ir_version, 4), IR_VERSION)
    _bypass_zip_maps(network.graph)
    return network


def _bypass_zip_maps(graph: onnx.GraphProto) -> None:
    """Expose the score tensors that converters such as skl2onnx turn into one dictionary for each row."""
    for node in [node for node in graph.node if node.op_type == "ZipMap"]:
        node.CopyFrom(helper.make_node("Identity", node.input, node.output))
        for output in graph.output:
            if output.name == node.output[0]:
                output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))


def get_input_dimensions(network: ModelProto) -> list[int]:
    """Return the size of each axis of the first input, with 0 for a dynamic one."""
    return [max(dimension.dim_value, 0) for dimension in network.graph.input[0].type.tensor_type.shape.dim]


def find_input_axes(network: ModelProto, name: str, declared_axes: str | None) -> str:
    """Validate the input of `network`, and return `declared_axes` or else the axes that its shape implies."""
    inputs = network.graph.input
    if len(inputs) == 1 and inputs[0].type.tensor_type.elem_type in (*FLOAT_TYPES, TensorProto.UINT8):
        dimensions = get_input_dimensions(network)
        channel_counts = (0, 3) if declared_axes else (3,)
        for axes in [declared_axes] if declared_axes else ["bcyx", "byxc"]:
            if len(dimensions) == 4 and dimensions[axes.index("c")] in channel_counts:
                return axes
    input_types = ", ".join(helper.printable_type(value.type) for value in inputs)
    raise HistozooError(
        f"{name} must have one float or uint8 RGB input, [N, 3, height, width] or [N, height, width, 3], but has: "
        f"{input_types or 'none'}."
    )


def adapt_input(network: ModelProto, axes: str) -> None:
    """Make `network`, whose input has `axes`, take float32 values with the channels first."""
    graph = network.graph
    tensor_name = graph.input[0].name
    element_type = graph.input[0].type.tensor_type.elem_type
    dimensions = get_input_dimensions(network)
    if element_type != TensorProto.FLOAT:
        graph.node.insert(0, helper.make_node("Cast", [f"{tensor_name}/float32"], [tensor_name], to=element_type))
        tensor_name += "/float32"
    if axes != "bcyx":
        order = ["bcyx".index(axis) for axis in axes]
        graph.node.insert(0, helper.make_node("Transpose", [f"{tensor_name}/nchw"], [tensor_name], perm=order))
        tensor_name += "/nchw"
    shape = [dimensions[axes.index(axis)] or None for axis in "bcyx"]
    graph.input[0].CopyFrom(helper.make_tensor_value_info(tensor_name, TensorProto.FLOAT, shape))


def list_float_outputs(network: ModelProto) -> list[str]:
    return [output.name for output in network.graph.output if output.type.tensor_type.elem_type in FLOAT_TYPES]


def select_outputs(network: ModelProto, names: list[str]) -> None:
    """Keep only the outputs `names` of `network`, as float32 and without their declared shapes."""
    graph = network.graph
    element_types = {output.name: output.type.tensor_type.elem_type for output in graph.output}
    del graph.output[:]
    for name in names:
        output_name = name
        if element_types[name] != TensorProto.FLOAT:
            output_name += "/float32"
            graph.node.append(helper.make_node("Cast", [name], [output_name], to=TensorProto.FLOAT))
        graph.output.append(helper.make_tensor_value_info(output_name, TensorProto.FLOAT, ["N"]))
