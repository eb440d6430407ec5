"""Running a graph in OpenCV, one patch at a time as QuPath does."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
from onnx import ModelProto

from histozoo.utils.files import StrPath

INFERENCE_SCRIPT = """
import sys, cv2, numpy as np
assert cv2.__version__.startswith(("4.10.", "4.11.")), f"QuPath does not use OpenCV {cv2.__version__}"
net = cv2.dnn.readNet("model.onnx")
results = []
for blob in np.load("in.npy"):
    net.setInput(blob[None])
    results.append(net.forward(sys.argv[1]).ravel())
np.save("out.npy", results)
"""


def is_qupath_opencv_installed() -> bool:
    for distribution in ("opencv-python-headless", "opencv-python"):
        with suppress(PackageNotFoundError):
            return version(distribution).startswith(("4.10.", "4.11."))
    return False


def run_in_opencv(model: ModelProto, inputs: np.ndarray, output: str, library: StrPath | None = None) -> np.ndarray:
    """Run a graph in OpenCV. This uses a subprocess, because OpenCV crashes on some graphs.

    Parameters
    ----------
    model : onnx.ModelProto
        The graph.
    inputs : array
        float32 `[N, C, H, W]`.
    output : str
        The name of the output to return.
    library : path
        A directory that contains a `cv2` to use instead of the installed one.

    Returns
    -------
    array
        The values of that output. If OpenCV cannot run the graph, an AssertionError gives the cause.

    Examples
    --------
    >>> import onnx
    >>> model = onnx.load("model.onnx")  # doctest: +SKIP
    >>> inputs = histozoo.testing.sample_patches()[0].transpose(0, 3, 1, 2)
    >>> outputs = histozoo.testing.run_in_opencv(model, inputs, model.graph.output[0].name)  # doctest: +SKIP
    """
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "model.onnx").write_bytes(model.SerializeToString())
        np.save(Path(directory, "in.npy"), np.asarray(inputs, np.float32))
        environment = os.environ | ({"PYTHONPATH": str(Path(library).absolute())} if library else {})
        command = [sys.executable, "-c", INFERENCE_SCRIPT, output]
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        if process.returncode:
            raise AssertionError(f"OpenCV cannot run the graph: {process.stderr.strip()[-1500:] or 'it crashed'}")
        return np.load(Path(directory, "out.npy"))
