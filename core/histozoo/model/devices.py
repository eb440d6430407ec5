"""The choice of a device and a precision, GPU detection, and the configuration of ONNX Runtime's CUDA provider."""

import ctypes
import io
import logging
import os
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import cache

from histozoo.utils.errors import HistozooError, UsageError

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
DEVICE_NAMES = {CPU_PROVIDER: "cpu", CUDA_PROVIDER: "cuda"}
GPU_REQUIREMENTS = (
    "a GPU needs compute capability 7.5, a driver for CUDA 13, and the libraries of `pip install '.[cuda]'`"
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """The device on which graphs run, and the precision of their learned backbones."""

    device: str = "cpu"
    precision: str = "auto"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(self.device)):
            raise UsageError(f"--device takes auto, cpu, cuda or cuda:N, not '{self.device}'.")
        if self.precision not in ("auto", "float32", "float16", "int8"):
            raise UsageError(f"--precision takes auto, float32, float16 or int8, not '{self.precision}'.")
        if self.is_int8 and self.device.startswith("cuda"):
            raise UsageError(f"--precision int8 runs only on a CPU. Omit it, or omit --device {self.device}.")

    @property
    def gpu_index(self) -> int | None:
        return None if self.device == "cpu" or self.is_int8 else int(self.device.partition(":")[2] or 0)

    @property
    def is_float16(self) -> bool:
        return self.precision == "float16"

    @property
    def is_int8(self) -> bool:
        return self.precision == "int8"


CPU = Target()
CPU_INT8 = Target("cpu", "int8")
CPU_FLOAT32 = Target("cpu", "float32")


def start_on_target[Started](requested: Target, start: Callable[[Target], Started]) -> Started:
    """Return the result of `start` for the fastest target that `requested` allows and on which it raises no error.

    The order is float16 on the GPU, float32 on the GPU, and the CPU.
    """
    gpu_index = requested.gpu_index
    if gpu_index is not None:
        cause = find_gpu_error(gpu_index)
        has_gpu = not cause
        precisions = ["float16", "float32"] if requested.precision == "auto" else [requested.precision]
        for precision in precisions if has_gpu else []:
            try:
                started = start(Target(f"cuda:{gpu_index}", precision))
            except Exception as error:  # ONNX Runtime's errors share no base class
                cause = " ".join(str(error).split())[:300].rstrip(".")
                cause += "" if isinstance(error, HistozooError) else f"; {GPU_REQUIREMENTS}"
                continue
            if cause:
                logger.warning("Running in float32, because the model fails its self-test in float16.")
            return started
        if requested.device != "auto":
            raise HistozooError(
                f"Cannot run on {requested.device}: {cause}. Use --device cpu, or see `histozoo doctor`."
            )
        logger.log(logging.WARNING if has_gpu else logging.INFO, "Running on the CPU: %s.", cause)
    return start(replace(requested, device="cpu"))


def find_gpu_error(gpu_index: int) -> str | None:
    """Return why the GPU `gpu_index` is unavailable, or None. Only fast checks are made.

    The driver is queried too, because the GPU build of ONNX Runtime lists CUDA as available on any machine.
    """
    import onnxruntime

    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return "this build of ONNX Runtime has no CUDA provider"
    gpu_count = _count_gpus()
    if not gpu_count:
        return "no NVIDIA GPU with a driver was found"
    return None if gpu_index < gpu_count else f"the GPUs are numbered from 0 to {gpu_count - 1}"


def configure_cuda_provider(target: Target) -> tuple[str, dict[str, str]]:
    _load_cuda_libraries()
    return CUDA_PROVIDER, {
        "device_id": str(target.gpu_index),
        # Without this option, ONNX Runtime also denies the tensor cores to float16 convolutions.
        "use_tf32": str(int(target.is_float16)),
        "cudnn_conv_algo_search": "HEURISTIC",  # the default exhaustive search is repeated for each batch size
    }


@cache
def _count_gpus() -> int:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    # Both functions return a non-zero status on failure.
    has_failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if has_failed else count.value


@cache
def _load_cuda_libraries() -> None:
    import onnxruntime

    # TF32 has a 10-bit mantissa, which would move the bin edges of handcrafted features and round the classifier.
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    # Silence ONNX Runtime: the caller decides whether and how to report a failure.
    onnxruntime.set_default_logger_severity(4)
    with redirect_stdout(io.StringIO()):
        onnxruntime.preload_dlls()
