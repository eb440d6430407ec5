"""The time per ONNX Runtime operator of a model on one thread, as stored and as `infer` rewrites it.

python benchmarks/operators.py MODEL.onnx...
"""

import json
import sys
import tempfile
import time
import timeit
from collections import Counter, defaultdict
from pathlib import Path

from histozoo.model.int8.quantisation import Quantiser
from histozoo.model.metadata import read_card
from histozoo.model.runner import choose_batch_size
from histozoo.model.winograd import apply_winograd

# isort: split
import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

RUN_COUNT = 25
MIN_REPORTED_FRACTION = 0.01
MATRIX_SIZE = 1024


def profile_graph(graph: bytes, weights: dict[str, np.ndarray]) -> tuple[float, Counter[str]]:
    """Return the CPU ms per patch, and each operator's minimum wall ms. On a busy machine their sum is larger."""
    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_profiling = True
        options.profile_file_prefix = f"{directory}/run"
        session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        patches = session.get_inputs()[0]
        batch = np.random.default_rng(0).uniform(0, 255, (choose_batch_size(patches.shape), *patches.shape[1:]))
        feed = {patches.name: batch.astype(np.float32), **weights}
        seconds = min(
            timeit.repeat(lambda: session.run(None, feed), timer=time.thread_time, repeat=RUN_COUNT, number=1)
        )
        events = json.loads(Path(session.end_profiling()).read_text())
    durations_by_node = defaultdict(list)
    ms_by_operator = Counter[str]()
    for event in events:
        if event["cat"] != "Node":
            continue
        # In a Winograd convolution, the matrix products whose first input is 2D are the transforms.
        (first_shape,) = (event["args"]["input_type_shape"] or [{"": []}])[0].values()
        is_transform = bool(weights) and event["args"]["op_name"] == "MatMul" and len(first_shape) == 2
        operator = "Winograd's transforms" if is_transform else event["args"]["op_name"].removeprefix("Fused")
        durations_by_node[operator, event["name"]].append(event["dur"])
    for (operator, _), microseconds in durations_by_node.items():
        ms_by_operator[operator] += min(microseconds) / 1000 / len(batch)
    return 1000 * seconds / len(batch), ms_by_operator


def measure_matmul_rate(input_type: type, weight_type: type) -> float:
    """Return the billions of operations per second of a graph that is one large matrix product."""
    left = np.ones((MATRIX_SIZE, MATRIX_SIZE), input_type)
    right = np.ones((MATRIX_SIZE, MATRIX_SIZE), weight_type)
    product = helper.make_node(
        "MatMul" if input_type is np.float32 else "MatMulInteger", ["left", "right"], ["product"]
    )
    input_info = helper.make_tensor_value_info("left", helper.np_dtype_to_tensor_dtype(left.dtype), left.shape)
    output_info = helper.make_empty_tensor_value_info("product")
    initialiser = numpy_helper.from_array(right, "right")
    graph = helper.make_graph([product], "matmul", [input_info], [output_info], [initialiser])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    seconds = timeit.repeat(
        lambda: session.run(None, {"left": left}), timer=time.thread_time, repeat=RUN_COUNT, number=1
    )
    return 2 * MATRIX_SIZE**3 / min(seconds) / 1e9


def report_model(model_path: Path) -> None:
    stored_graph = model_path.read_bytes()
    winograd_graph, weights = apply_winograd(stored_graph, choose_batch_size)
    variants = {"as stored": (stored_graph, {})}
    if calibration := read_card(model_path).int8_calibration:
        variants = {"in int8": (Quantiser(stored_graph).build_graph(calibration.statistics), {})}
    elif weights:
        variants["in histozoo"] = (winograd_graph, weights)
    for name, variant in variants.items():
        total_ms, ms_by_operator = profile_graph(*variant)
        min_ms = MIN_REPORTED_FRACTION * ms_by_operator.total()
        entries = [f"{operator} {ms:.1f}" for operator, ms in ms_by_operator.most_common() if ms > min_ms]
        print(f"{model_path.name}, {name}: {total_ms:.1f} CPU ms per patch;", ", ".join(entries), flush=True)


def main() -> None:
    for path in sys.argv[1:]:
        report_model(Path(path))
    for dtypes in ((np.float32, np.float32), (np.uint8, np.int8), (np.uint8, np.uint8)):
        rate = measure_matmul_rate(*dtypes)
        print("A matrix product of", *map(np.dtype, dtypes), f"runs at {rate:.0f} billion operations per second")


if __name__ == "__main__":
    main()
