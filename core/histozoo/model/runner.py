"""Run a graph on batches of patches in ONNX Runtime."""

import logging
import math
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from histozoo.model.devices import CPU, CPU_PROVIDER, CUDA_PROVIDER, Target, configure_cuda_provider
from histozoo.utils.orientation import Orientation

if TYPE_CHECKING:
    from onnx import ModelProto

# On a CPU, inference is fastest if a batch's intermediate tensors fit in the core's cache.
PIXELS_PER_BATCH = 320**2
MAX_CPU_BATCH_SIZE = 64
PIXELS_PER_GPU_BATCH = 128 * 224**2  # in float16, and half as many in float32
MAX_GPU_BATCH_SIZE = 128
CONCURRENT_GPU_BATCH_COUNT = 2  # one is copied to the GPU while the other runs
MIN_LARGE_GRAPH_BYTES = 4_000_000  # for a smaller graph, importing onnx costs more time than optimisation saves

logger = logging.getLogger(__name__)


class Runner:
    """A thread-safe inference session. On the CPU, each call runs only on the calling thread.

    On a GPU, all threads put their batches in one queue. Rows that overflow in float16 are run again in float32.
    """

    def __init__(self, graph: bytes, target: Target = CPU, *, skip_winograd: bool = False) -> None:
        """Load the serialised `graph`. On the CPU, large graphs use Winograd convolutions unless `skip_winograd`."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # failures are raised as exceptions anyway
        # A graph can reference external weight files. Resolving them under the null device prevents any read.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        self._weights: dict[str, np.ndarray] = {}
        self._gpu_index = gpu_index = target.gpu_index
        self._is_on_gpu = gpu_index is not None
        self._float32_runner: Runner | None = None
        self._float32_lock = threading.Lock()
        self._checksum_count = 0
        if self._is_on_gpu or target.is_float16:
            float32_graph = graph
            graph, self._checksum_count = _convert_graph(graph, target)
            self._float32_graph = float32_graph if self._checksum_count else b""
        elif len(graph) >= MIN_LARGE_GRAPH_BYTES and not (skip_winograd or target.is_int8):
            from histozoo.model.winograd import apply_winograd

            graph, self._weights = apply_winograd(graph, choose_batch_size)
            # With memory patterns, each thread keeps the allocations of its first run in addition to later ones.
            options.enable_mem_pattern = not self._weights
        self.target = replace(target, precision="float32") if target.is_float16 and not self._checksum_count else target
        """Its precision is float32 if the graph has no learned backbone."""
        providers = [CPU_PROVIDER] if gpu_index is None else [configure_cuda_provider(self.target), CPU_PROVIDER]
        with _open_session_source(graph) as source:
            self.session = onnxruntime.InferenceSession(source, options, providers=providers, enable_fallback=False)
        if self._is_on_gpu and self.provider != CUDA_PROVIDER:
            raise RuntimeError("the CUDA provider failed to start")
        self.inputs = [value for value in self.session.get_inputs() if value.name not in self._weights]
        self.input = self.inputs[0]
        self.is_large = len(graph) >= MIN_LARGE_GRAPH_BYTES or bool(self._weights)
        self._has_fixed_batch_size = isinstance(self.input.shape[0], int)

    @property
    def provider(self) -> str:
        return self.session.get_providers()[0]

    @property
    def input_shape(self) -> list[int]:
        """The input shape without the batch axis, in the axis order of the model file."""
        shape = self.input.shape[1:]
        return [shape[-1], *shape[:-1]] if self._is_on_gpu else shape

    @cached_property
    def batch_size(self) -> int:
        return choose_batch_size([self.input.shape[0], *self.input_shape])

    @property
    def has_overflowed(self) -> bool:
        return self._float32_runner is not None

    @cached_property
    def device_batch_size(self) -> int:
        return self._get_padded_sizes()[-1] if self._is_on_gpu else self.batch_size

    def run_batched(self, *inputs: NDArray[np.generic]) -> list[NDArray[np.float32]]:
        """Return all outputs for any number of rows of `inputs`, which must have the graph's input layout."""
        batch_size = self.device_batch_size
        batch_outputs = [
            self._run_batch([rows[start : start + batch_size] for rows in inputs])
            for start in range(0, len(inputs[0]), batch_size)
        ]
        return [np.concatenate(parts) for parts in zip(*batch_outputs, strict=True)]

    def run_patches(self, patches: np.ndarray) -> list[NDArray[np.float32]]:
        """Return all outputs for `[N, H, W, C]` `patches`, or for the `[N, C]` vectors of a dense cell model."""
        return self.run_batched(patches if self._is_on_gpu else np.moveaxis(patches, -1, 1))

    def run_single_batch(self, *inputs: NDArray[np.generic]) -> list[NDArray[np.float32]]:
        """Return all outputs from one batch of all rows, as required by a graph that reduces over the batch axis."""
        dtype = np.uint8 if self._is_on_gpu else np.float32
        feed = {value.name: np.ascontiguousarray(rows, dtype) for value, rows in zip(self.inputs, inputs, strict=True)}
        if self._gpu_index is None:
            outputs = self.session.run(None, feed | self._weights)
        else:
            outputs = _get_gpu_queue(self._gpu_index).submit(self.session.run, None, feed).result()
        return self._replace_overflowed_rows(inputs[0], outputs) if self._checksum_count else outputs

    def run_image(self, pixels: NDArray[np.uint8], orientation: Orientation) -> list[NDArray[np.float32]]:
        """Run one `[H, W, C]` image in `orientation`, and return its maps in its own orientation."""
        image = orientation.apply(pixels)
        outputs = self.run_single_batch((image if self._is_on_gpu else image.transpose(2, 0, 1))[None])
        return [orientation.revert(output[0]) for output in outputs]

    def _run_batch(self, batch: list[NDArray[np.generic]]) -> list[NDArray[np.float32]]:
        row_count = len(batch[0])
        padded_size = next((size for size in self._get_padded_sizes() if size >= row_count), row_count)
        if row_count < padded_size:
            batch = [np.resize(batch[0], (padded_size, *batch[0].shape[1:]))]
        return [output[:row_count] for output in self.run_single_batch(*batch)]

    def _get_padded_sizes(self) -> list[int]:
        """Return the sizes to which a batch is padded. On a GPU, each change of size plans every convolution anew."""
        if self._has_fixed_batch_size:
            return [self.batch_size]
        if not self._is_on_gpu:
            return []
        size = min(PIXELS_PER_GPU_BATCH // math.prod(self.input_shape[1:]), MAX_GPU_BATCH_SIZE)
        return [1, max(size // 4, 1), max(size if self.target.is_float16 else size // 2, 1)]

    def _replace_overflowed_rows(
        self, rows: NDArray[np.generic], all_outputs: list[NDArray[np.float32]]
    ) -> list[NDArray[np.float32]]:
        """Return `all_outputs` without the checksums, and with float32 results for the `rows` that overflowed."""
        outputs = all_outputs[: -self._checksum_count]
        has_overflowed = np.zeros(len(rows), bool)
        for checksums in all_outputs[-self._checksum_count :]:
            is_invalid = ~np.isfinite(checksums)
            # A tensor inside a backbone may have another first axis than the batch.
            has_overflowed |= is_invalid if len(checksums) == len(rows) else is_invalid.any()
        if has_overflowed.any():
            with self._float32_lock:
                if self._float32_runner is None:
                    logger.warning("Some values exceed the range of float16, and are computed in float32 instead.")
                    self._float32_runner = Runner(self._float32_graph, replace(self.target, precision="float32"))
            run = self._float32_runner.run_single_batch if len(rows) == 1 else self._float32_runner.run_batched
            for output, values in zip(outputs, run(rows[has_overflowed]), strict=True):
                output[has_overflowed] = values
        return outputs


@cache
def _get_gpu_queue(gpu_index: int) -> ThreadPoolExecutor:
    """Return the queue that all sessions on a GPU share, which bounds its memory for any number of workers."""
    return ThreadPoolExecutor(CONCURRENT_GPU_BATCH_COUNT, f"cuda:{gpu_index}")


@lru_cache(3)
def get_shared_runner(graph: bytes, target: Target, *, skip_winograd: bool) -> Runner:
    """Return the runner of a graph that a model card stores."""
    return Runner(graph, target, skip_winograd=skip_winograd)


@contextmanager
def _open_session_source(graph: bytes) -> Iterator[bytes | Path]:
    """Yield `graph`, or for a large one a temporary file: a session made from bytes keeps a second copy of them."""
    if len(graph) < MIN_LARGE_GRAPH_BYTES:
        yield graph
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "graph.onnx")
        path.write_bytes(graph)
        yield path


def choose_batch_size(shape: Sequence[Any]) -> int:
    """Return the CPU batch size for the input `shape`. `shape[0]` is an int only if the batch size is fixed."""
    if isinstance(shape[0], int):
        return shape[0]
    return int(np.clip(PIXELS_PER_BATCH // np.prod(shape[1:][-2:]), 1, MAX_CPU_BATCH_SIZE))


def _convert_graph(graph: bytes, target: Target) -> tuple[bytes, int]:
    """Return the graph that runs on `target`, and the number of float16 checksums that follow its outputs."""
    from onnx import load_model_from_string

    model = load_model_from_string(graph)
    checksum_count = 0
    if target.is_float16:
        from histozoo.model.float16.conversion import convert_to_float16

        checksum_count = convert_to_float16(model)
    if target.gpu_index is not None:
        _convert_to_uint8_input(model)
    return model.SerializeToString(), checksum_count


def _convert_to_uint8_input(model: ModelProto) -> None:
    """Rewrite `model` to take uint8 `[N, H, W, C]` patches, which cuts transfers to the GPU to a quarter."""
    from onnx import TensorProto, helper

    graph_input = model.graph.input[0]
    batch, channels, height, width = (
        size.dim_param or size.dim_value or None for size in graph_input.type.tensor_type.shape.dim
    )
    model.graph.node.insert(0, helper.make_node("Cast", ["bytes"], ["bytes/float"], to=TensorProto.FLOAT))
    model.graph.node.insert(1, helper.make_node("Transpose", ["bytes/float"], [graph_input.name], perm=[0, 3, 1, 2]))
    shape = [batch or "N", height, width, channels]
    graph_input.CopyFrom(helper.make_tensor_value_info("bytes", TensorProto.UINT8, shape))
