"""`doctor`: report what is installed, and check that it works."""

import platform
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from histozoo.zoo.registry import Registry

LIBRARIES = (
    "histozoo",
    "numpy",
    "onnx",
    "scikit-image",
    "scikit-learn",
    "tifffile",
    "czifile",
    "nd2",
    "liffile",
    "zarr",
    "openslide-bin",
    "pillow",
    "torch",
    "distributed",
)
RUNTIME_DISTRIBUTIONS = ("onnxruntime", "onnxruntime-gpu")
SAMPLE_SIZE_PX = 512
SAMPLE_MPP = 0.25
SAMPLE_COLOURS = [[(200, 60, 70), (70, 170, 90)], [(60, 80, 190), (230, 210, 120)]]  # one for each quadrant
MAX_MEAN_PIXEL_ERROR = 2  # in 8-bit levels; allows for JPEG compression
EXTENSIONS_WITHOUT_PIXEL_SIZE = (".jpg", ".webp", ".jp2")


@dataclass
class Diagnosis:
    versions: dict[str, str] = field(default_factory=dict)
    plugins: dict[str, str] = field(default_factory=dict)
    readers: dict[str, str] = field(default_factory=dict)
    providers: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """Error messages, each with its remedy. A missing GPU is not an error."""


def doctor() -> Diagnosis:
    """Check the versions and the plugins, read a small image of each format, and run a small model on each device.

    Returns
    -------
    Diagnosis
        The `versions`, `plugins`, `readers` and `providers`, and under `problems` each error with its remedy.

    Examples
    --------
    >>> histozoo.doctor().problems
    []
    """
    diagnosis = Diagnosis({"python": f"{platform.python_version()} on {platform.platform()}"})
    runtime_versions = {name: _get_version(name) for name in RUNTIME_DISTRIBUTIONS}
    installed_runtimes = {name: number for name, number in runtime_versions.items() if number}
    diagnosis.versions |= {name: _get_version(name) or "not installed" for name in LIBRARIES} | installed_runtimes
    if len(installed_runtimes) > 1:
        diagnosis.problems.append(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. Run "
            "`pip uninstall -y onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`. It runs on a CPU too."
        )

    def run_check(subject: str, check: Callable[[], str]) -> str:
        try:
            return check()
        except Exception as error:  # a broken installation can raise anything
            diagnosis.problems.append(f"{subject} does not work ({type(error).__name__}: {error}). Reinstall it.")
            return "broken"

    def check_readers(directory: Path) -> str:
        from histozoo.slides.formats.registry import FORMATS, SAMPLES_ARCHIVE

        shutil.unpack_archive(SAMPLES_ARCHIVE, directory)
        for image_format in FORMATS:
            for name, file_name in image_format.samples.items():
                check = partial(_check_reader, directory / file_name)
                diagnosis.readers[name] = run_check(f"The {name} reader", check)
        return "works"

    registry = Registry(quiet=True)
    for provider in registry.plugin_modules:
        component_names = [
            name
            for index in registry.component_indexes
            for name, source in index.providers.items()
            if source == provider
        ]
        component_list = ", ".join(dict.fromkeys(component_names)) or "nothing loaded"
        diagnosis.plugins[provider] = f"{_get_version(provider)}: {component_list}"
    diagnosis.problems += registry.error_messages
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        run_check("Reading images", partial(check_readers, directory))
        diagnosis.providers["cpu"] = run_check("Running a model", partial(_check_inference, directory, "cpu"))
        if diagnosis.providers["cpu"] != "broken":
            diagnosis.providers["cuda"] = run_check(
                "Running a model on the GPU", partial(_check_inference, directory, "cuda")
            )
    return diagnosis


def _get_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def _check_reader(path: Path) -> str:
    import numpy as np

    from histozoo.slides.opening import open_slide

    with open_slide(path) as slide:
        if slide.size != (SAMPLE_SIZE_PX, SAMPLE_SIZE_PX):
            raise ValueError(f"a sample image is read with the wrong size, {slide.size}")
        expected_mpp = None if path.suffix in EXTENSIONS_WITHOUT_PIXEL_SIZE else SAMPLE_MPP
        if (slide.mpp and round(slide.mpp, 4)) != expected_mpp:
            raise ValueError(f"a sample image is read with the wrong pixel size, {slide.mpp} um/px")
        for level in slide.levels:
            expected = np.repeat(np.repeat(SAMPLE_COLOURS, level.size[0] // 2, 0), level.size[1] // 2, 1)
            mean_error = np.abs(level.read(0, 0, *level.size) - expected).mean()
            if mean_error > MAX_MEAN_PIXEL_ERROR:
                raise ValueError(f"a sample image's pixels are {mean_error:.0f} levels off")
    return "works"


def _check_inference(directory: Path, device: str) -> str:
    """Run `infer` on `device` with a model that predicts the dominant colour. Its convolution also tests cuDNN."""
    import numpy as np
    import spox.opset.ai.onnx.v18 as op

    from histozoo import graph
    from histozoo.conversion.wrap import wrap
    from histozoo.inference.infer import infer
    from histozoo.model.devices import find_gpu_error
    from histozoo.tasks.read_result import read_result
    from histozoo.utils.progress import Monitor

    if device == "cuda" and (cause := find_gpu_error(0)):
        return f"not available: {cause}"

    def compute_channel_means(pixels: graph.Array) -> graph.Array:
        return graph.Array(op.conv(pixels.var, graph.constant(np.eye(3).reshape(3, 3, 1, 1)))).mean((2, 3))

    network_path = directory / "net.onnx"
    model_path = directory / "model.onnx"
    patch_size_px = SAMPLE_SIZE_PX // 2
    network_path.write_bytes(graph.trace(compute_channel_means, (3, patch_size_px, patch_size_px)).SerializeToString())
    wrap(network_path, model_path, classes=["red", "green", "blue"], mpp=SAMPLE_MPP, logits=True)
    infer(model_path, directory / "photo.png", directory / device, device=device, monitor=Monitor(quiet=True))
    summary, predictions = read_result(directory / device / "photo")
    if predictions.labels.tolist() != np.argmax(SAMPLE_COLOURS, axis=2).ravel().tolist():
        raise ArithmeticError("a sample image is classified incorrectly")
    return f"works ({summary.provider})"
