"""Convert a TorchScript archive to ONNX without running code that can reach anything but tensors.

torch runs an archive's `__setstate__` methods while it loads it, and TorchScript has operators that read and write
files. The archive is therefore checked before it is loaded, and its operators before they run.
"""

import io
import pickletools
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from histozoo.graph.building import IR_VERSION
from histozoo.model.metadata import MAX_FILE_BYTES
from histozoo.model.runner import Runner
from histozoo.model.saving import parse_onnx
from histozoo.utils.errors import HistozooError

OPSET = 17  # the newest that torch's TorchScript exporter supports in full
LOGIT_TOLERANCE = 2e-3
ALLOWED_GLOBALS = re.compile(
    r"__torch__(?!\.torch\.classes)[\w.]* \w+|torch \w+Storage|torch\._utils _rebuild_tensor_v2|collections OrderedDict"
    r"|torch\.jit\._pickle (build_\w+list|restore_type_tag)"
)
# These either import by a computed name, or belong to pickle protocols that TorchScript does not write.
FORBIDDEN_OPCODES = frozenset({"STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4"})
ALLOWED_PRIMITIVES = frozenset(
    """Constant GetAttr If ListConstruct ListUnpack Loop NumToTensor RaiseException TupleConstruct TupleIndex
    TupleUnpack Uninitialized data device dtype is_cuda is_nested isinstance layout max min shape type
    unchecked_cast""".split()  # noqa: SIM905
)
# An operator needs a string to name a file. In these, the string is a mode or a message.
ALLOWED_STRING_OPERATORS = frozenset(
    """__contains__ __getitem__ __is__ __isnot__ _convolution_mode add conv1d conv2d div einsum eq format gelu len
    meshgrid ne pad warn""".split()  # noqa: SIM905
)


def convert_torchscript(path: Path, size: tuple[int, int]) -> ModelProto:
    """Return the ONNX graph of the TorchScript archive at `path`, for RGB inputs of `size`."""
    import torch

    archive = _read_checked_archive(path)
    exported = io.BytesIO()
    # A fixed shape lets the exporter remove branches. `wrap` later tests whether other batch sizes work.
    test_input = np.random.default_rng(0).normal(size=(1, 3, *size)).astype(np.float32)
    with warnings.catch_warnings(action="ignore"):  # torch deprecates TorchScript, which is all that WSInfer runs
        try:
            # torch 2.16 still has these functions, but no longer exports them from `torch.jit`.
            from torch.jit._serialization import load
            from torch.jit._trace import trace

            module = load(archive, map_location="cpu").eval()
            if forbidden_names := sorted(set(_iter_forbidden_operators(module.inlined_graph))):
                raise _build_refusal(path, f"the operator {', '.join(forbidden_names)}")
            torch.onnx.export(
                # The outer module binds the optional arguments of `forward`, on which the exporter fails.
                trace(torch.nn.Sequential(module).eval(), torch.from_numpy(test_input), check_trace=False),
                (torch.from_numpy(test_input),),
                exported,  # type: ignore[arg-type]
                opset_version=OPSET,
                dynamo=False,
            )
            expected = module(torch.from_numpy(test_input)).detach().numpy()
            actual = Runner(exported.getvalue(), skip_winograd=True).run_single_batch(test_input)[0]
            if not np.allclose(actual, expected, rtol=LOGIT_TOLERANCE, atol=LOGIT_TOLERANCE):
                raise ValueError(f"the logits would change by up to {np.abs(actual - expected).max():.2g}.")
        except HistozooError:
            raise
        except Exception as error:  # torch's errors share no base class
            cause = next(reversed(str(error).strip().splitlines()), "") if "Traceback" in str(error) else str(error)
            raise HistozooError(
                f"torch cannot convert {path} to ONNX: {' '.join(cause.split())[:300]} Export the network to ONNX "
                "where it was trained, and put it beside config.json as network.onnx."
            ) from None
    network = parse_onnx(exported.getvalue(), path)
    network.ir_version = min(network.ir_version, IR_VERSION)
    return network


def _read_checked_archive(path: Path) -> io.BytesIO:
    """Return a copy of the checked members of the archive, so that torch's ZIP reader cannot find any others."""
    checked_archive = io.BytesIO()
    try:
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(checked_archive, "w") as target:
            if not any(name.endswith("/constants.pkl") for name in source.namelist()):
                raise zipfile.BadZipFile
            if sum(member.file_size for member in source.infolist()) > MAX_FILE_BYTES:
                raise HistozooError(f"{path} has over 2 GB of weights, which one ONNX file cannot hold.")
            for name in dict.fromkeys(source.namelist()):
                content = source.read(name)
                # torch looks members up without regard to case.
                if name.lower().endswith("pkl"):
                    _check_pickle(content, path)
                elif name.lower().endswith(".py") and b"__setstate__" in content:
                    raise _build_refusal(path, "a __setstate__ method")
                target.writestr(name, content)
    except zipfile.BadZipFile, ValueError, NotImplementedError, RuntimeError, zlib.error:
        raise HistozooError(
            f"{path} is not a TorchScript archive, or it is truncated. Save the network with torch.jit.save, or name "
            "a state dict pytorch_model.bin."
        ) from None
    checked_archive.seek(0)
    return checked_archive


def _check_pickle(content: bytes, path: Path) -> None:
    for opcode, argument, _ in pickletools.genops(content):
        is_global = opcode.name == "GLOBAL"
        if opcode.name in FORBIDDEN_OPCODES or (is_global and not ALLOWED_GLOBALS.fullmatch(str(argument))):
            raise _build_refusal(path, f"the pickled object {str(argument or opcode.name).replace(' ', '.')}")


def _iter_forbidden_operators(block: Any) -> Iterator[str]:
    for node in block.nodes():
        namespace, _, name = node.kind().partition("::")
        if namespace == "aten":
            takes_string = any(re.search(r"\b(str|Any)\b", value.type().annotation_str) for value in node.inputs())
            is_allowed = not takes_string or name in ALLOWED_STRING_OPERATORS
        else:
            is_allowed = namespace == "prim" and name in ALLOWED_PRIMITIVES
        if not is_allowed:
            yield node.kind()
        for inner_block in node.blocks():
            yield from _iter_forbidden_operators(inner_block)


def _build_refusal(path: Path, feature: str) -> HistozooError:
    return HistozooError(
        f"{path} contains {feature}, which could run code other than the network, so it was not run. If you trust "
        "the file, export the network to ONNX yourself, and put it beside config.json as network.onnx."
    )
