"""Read a bioimage.io package that has ONNX weights: a ZIP file, a directory, or the description in one."""

import hashlib
import logging
import math
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from onnx import ModelProto

from histozoo.conversion.wrapping.bioimageio_description import (
    NULL_SPELLINGS,
    Axis,
    Description,
    File,
    Tensor,
    read_description,
)
from histozoo.conversion.wrapping.bioimageio_processing import translate_steps
from histozoo.conversion.wrapping.external_model import ExternalModel, ReferenceTensors, Step, get_channels_first_order
from histozoo.conversion.wrapping.network import list_float_outputs, read_network
from histozoo.conversion.wrapping.segmentation import DEFAULT_WINDOW_SIZE_PX
from histozoo.model.card import METADATA_KEY, parse_card
from histozoo.model.metadata import MAX_FILE_BYTES
from histozoo.options.commands import WrapOptions
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.limits import check_mpp

DESCRIPTION_PATTERN = re.compile(r"(.*\.)?(bioimageio|rdf|model)\.ya?ml")
MICROMETRES_BY_UNIT = {"angstrom": 1e-4, "nanometer": 1e-3, "micrometer": 1, "millimeter": 1e3, "meter": 1e6}
COLOUR_NAMES = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}

logger = logging.getLogger(__name__)


def find_description(directory: Path) -> Path | None:
    return min((path for path in directory.iterdir() if DESCRIPTION_PATTERN.fullmatch(path.name)), default=None)


def read_directory_package(description_path: Path, options: WrapOptions) -> ExternalModel:
    return _Package(description_path, str(description_path), lambda _: None).read_model(options)


def read_zip_package(path: Path, options: WrapOptions) -> ExternalModel:
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as temporary_directory:
            members = {PurePosixPath(member.filename): member for member in archive.infolist()}
            descriptions = [name for name in members if DESCRIPTION_PATTERN.fullmatch(name.name)]
            if not descriptions:
                raise HistozooError(f"{path} has no rdf.yaml or bioimageio.yaml, so it is not a bioimage.io package.")
            description = min(descriptions, key=lambda name: (len(name.parts), name))

            def extract_member(source: PurePosixPath) -> str | None:
                member = members.get(description.parent / source)
                if member and member.file_size > MAX_FILE_BYTES:
                    raise HistozooError(f"{source} in {path} has over 2 GB, which one ONNX file cannot hold.")
                return archive.extract(member, temporary_directory) if member else None

            description_path = Path(str(extract_member(PurePosixPath(description.name))))
            return _Package(description_path, str(path), extract_member).read_model(options)
    except zipfile.BadZipFile, zlib.error:
        raise HistozooError(f"{path} is not a ZIP file, or it is truncated. Download the package again.") from None


class _Package:
    def __init__(self, description_path: Path, name: str, extract_file: Callable[[PurePosixPath], object]) -> None:
        """`extract_file` puts a file of the package beside `description_path`, if it is not there yet."""
        self._directory = description_path.parent
        self._name = name
        self._extract_file = extract_file
        self._description = read_description(description_path, name)

    def read_model(self, options: WrapOptions) -> ExternalModel:
        description = self._description
        if len(description.inputs) > 1:
            input_names = ", ".join(tensor.id for tensor in description.inputs)
            raise HistozooError(f"{self._name} has the inputs {input_names}, but histozoo gives a network one image.")
        weights_path = self._find_weights()
        network = read_network(weights_path, self._name)
        input_tensor = description.inputs[0]
        output_tensor, output_name = self._select_output(network, options.network_output)
        input_axes = self._parse_axes(input_tensor, {"bcxy"})
        output_axes = self._parse_axes(output_tensor, {"b", "bc", "bxy", "bcxy"})
        output_axes_by_letter = dict(zip(output_axes, output_tensor.axes, strict=True))
        map_axes = [output_axes_by_letter[letter] for letter in "yx" if letter in output_axes]
        is_segmentation = any(axis.size != 1 for axis in map_axes)
        channel_axis, y_axis, x_axis = (input_tensor.axes[input_axes.index(letter)] for letter in "cyx")

        channel_order = self._find_channel_order(channel_axis)
        preprocessing: list[Step] = [] if channel_order == [0, 1, 2] else [lambda rgb: rgb.take(channel_order, axis=1)]
        reference = None
        if not options.has_normalisation:
            self._check_value_range(input_tensor)
            preprocessing += translate_steps(
                input_tensor, input_axes, self._name, is_input=True, is_segmentation=is_segmentation
            )
        postprocessing = translate_steps(
            output_tensor, output_axes, self._name, is_input=False, is_segmentation=is_segmentation
        )
        if input_tensor.test_tensor and output_tensor.test_tensor and not options.has_normalisation:
            pixels = self._read_test_tensor(input_tensor.test_tensor, input_axes)
            scores = self._read_test_tensor(output_tensor.test_tensor, output_axes)
            self._check_test_input(pixels)
            reference = ReferenceTensors(pixels[:, np.argsort(channel_order)], scores)

        test_size = reference.pixels.shape[2:] if reference else (0, 0)
        height, width = (
            _choose_size(axis, DEFAULT_WINDOW_SIZE_PX if is_segmentation else test_length)
            for axis, test_length in zip((y_axis, x_axis), test_size, strict=True)
        )
        return ExternalModel(
            name=self._name,
            network=network,
            weight_paths=[weights_path],
            input_axes=input_axes,
            output_axes=output_axes,
            output_name=output_name,
            preprocessing=preprocessing,
            postprocessing=postprocessing,
            class_names=output_axes_by_letter["c"].channel_names if "c" in output_axes else [],
            default_size=(height or width, width or height) if height or width else None,
            min_margin=max((axis.halo for axis in map_axes), default=0),
            reference=reference,
            patch_fields=self._build_patch_fields(network, y_axis, x_axis, options.mpp),
            card_fields=_build_card_fields(description),
            settings={
                "format": "bioimage.io",
                "preprocessing": [] if options.has_normalisation else _dump_steps(input_tensor),
                "postprocessing": _dump_steps(output_tensor),
            },
        )

    def _find_file(self, file: File) -> Path:
        """Return the local path of `file`. For a URL, that is a file of the same name in the package."""
        is_url = "://" in file.source
        source = PurePosixPath(file.source.partition("?")[0].removesuffix("/content") if is_url else file.source)
        source = PurePosixPath(source.name) if is_url else source
        path = self._directory / source
        if re.search(r"^/|[\\:]", str(source)) or ".." in source.parts:
            raise HistozooError(f"{self._name} refers to {file.source}, which is outside the package.")
        self._extract_file(source)
        if not path.is_file():
            raise HistozooError(f"{self._name} lacks {source}. Download the whole package, as a ZIP file.")
        with path.open("rb") as stream:
            if file.sha256 and hashlib.file_digest(stream, "sha256").hexdigest() != file.sha256.lower():
                raise HistozooError(f"{source} does not have the sha256 that {self._name} states. Download it again.")
        return path

    def _find_weights(self) -> Path:
        weights = self._description.weights.get("onnx")
        if weights is None:
            raise HistozooError(
                f"{self._name} has no ONNX weights, only {', '.join(self._description.weights)}. If you trust the "
                "package, `bioimageio add-weights` can convert them."
            )
        if weights.external_data:
            self._find_file(weights.external_data)
        return self._find_file(weights)

    def _select_output(self, network: ModelProto, requested_id: str | None) -> tuple[Tensor, str]:
        """Return the description of the output with the scores, and its name in `network`, which has the same order."""
        float_names = list_float_outputs(network)
        outputs = [
            (tensor, output.name)
            for tensor, output in zip(self._description.outputs, network.graph.output, strict=False)
            if output.name in float_names
        ]
        for tensor, output_name in outputs:
            if requested_id in (None, tensor.id, output_name):
                return tensor, output_name
        if not outputs:
            raise HistozooError(f"{self._name} has no output of floating-point scores.")
        output_ids = ", ".join(tensor.id for tensor, _ in outputs)
        raise UsageError(f"{self._name} has no scores named '{requested_id}'. Choose from: {output_ids}.")

    def _parse_axes(self, tensor: Tensor, supported_axes: set[str]) -> str:
        """Return the letter of each axis of `tensor`. `supported_axes` has each valid combination, sorted."""
        letters = {"batch": "b", "channel": "c", "index": "c"}
        axes = "".join(letters.get(axis.type) or (axis.name if axis.type == "space" else "?") for axis in tensor.axes)
        if "".join(sorted(axes)) not in supported_axes or axes[0] != "b" or len(axes) != len(tensor.axes):
            axis_names = ", ".join(axis.name for axis in tensor.axes)
            raise HistozooError(
                f"The tensor '{tensor.id}' of {self._name} has the axes {axis_names}. "
                "histozoo takes 2D models, with a batch axis followed by channel, y and x in any order."
            )
        return axes

    def _find_channel_order(self, axis: Axis) -> list[int]:
        """Return the index in RGB of each input channel."""
        names = axis.channel_names
        channel_count = len(names) or _choose_size(axis, 3)
        if channel_count != 3:
            raise HistozooError(f"{self._name} takes {channel_count}-channel images, but histozoo gives a network RGB.")
        order = [COLOUR_NAMES.get(name.lower(), -1) for name in names]
        if sorted(order) == [0, 1, 2]:
            return order
        if not all(re.fullmatch(r"\D*\d", name) and name[:-1] == names[0][:-1] for name in names):
            logger.warning("%s names its input channels %s, and will get red, green and blue.", self._name, names)
        return [0, 1, 2]

    def _check_value_range(self, tensor: Tensor) -> None:
        limits = [
            float(text) if text not in NULL_SPELLINGS and re.fullmatch(r"-?\d+\.?\d*", text) else default
            for text, default in zip(tensor.data.range, (0, 255), strict=True)
        ]
        if limits[0] > 0 or limits[1] < 255:
            raise HistozooError(
                f"{self._name} takes values in the range {limits[0]:g} to {limits[1]:g}, but histozoo gives it RGB "
                "from 0 to 255. Replace its preprocessing with --mean and --std, such as --std 1 for 0 to 1."
            )

    def _check_test_input(self, pixels: np.ndarray) -> None:
        if pixels.min() < 0 or not 1 < pixels.max() <= 255:
            logger.warning(
                "The test input of %s ranges from %.3g to %.3g, but histozoo gives it RGB from 0 to 255. If it expects "
                "another range, replace its preprocessing with --mean and --std.",
                *(self._name, pixels.min(), pixels.max()),
            )

    def _read_test_tensor(self, file: File, axes: str) -> np.ndarray:
        """Return the first sample of a test tensor, with the channels first."""
        try:
            values = np.load(self._find_file(file), allow_pickle=False)
            return values.transpose(get_channels_first_order(axes))[:1].astype(np.float32)
        except ValueError, EOFError, AttributeError:
            raise HistozooError(f"{file.source} in {self._name} is not a .npy file with the axes {axes}.") from None

    def _build_patch_fields(self, network: ModelProto, y_axis: Axis, x_axis: Axis, mpp: float | None) -> dict[str, Any]:
        metadata = {entry.key: entry.value for entry in network.metadata_props}
        if METADATA_KEY in metadata:  # a package from `export`, whose description cannot state the white balance
            fields = parse_card(metadata[METADATA_KEY], self._name).patch.model_dump(exclude={"field_um"})
            return fields | ({"mpp": mpp} if mpp else {})
        if mpp is None and y_axis.unit and x_axis.unit:
            mpp, x_mpp = (axis.scale * MICROMETRES_BY_UNIT.get(str(axis.unit), math.nan) for axis in (y_axis, x_axis))
            if not math.isclose(mpp, x_mpp, rel_tol=1e-3):
                raise HistozooError(
                    f"histozoo cannot reproduce the pixel size of {self._name}, {x_axis.scale:g} {x_axis.unit} by "
                    f"{y_axis.scale:g} {y_axis.unit}. Give one value in um/px with --mpp."
                )
            check_mpp(mpp, f"The pixel size that {self._name} states in place of --mpp,")
        return {"mpp": mpp}


def _choose_size(axis: Axis, preferred_size: int) -> int:
    """Return the smallest valid size of `axis` from `preferred_size` on, or 0 if it refers to another axis."""
    rule = axis.size
    if isinstance(rule, int):
        return rule
    if rule is None or rule.min is None:
        return 0
    step_count = math.ceil(max(preferred_size - rule.min, 0) / rule.step) if rule.step else 0
    return rule.min + step_count * rule.step


def _dump_steps(tensor: Tensor) -> list[dict[str, Any]]:
    return [step.model_dump(exclude_unset=True) for step in tensor.steps]


def _build_card_fields(description: Description) -> dict[str, Any]:
    citations = (
        " ".join(filter(None, [citation.text, citation.doi and f"doi:{citation.doi}", citation.url]))
        for citation in description.cite
    )
    licence = description.license
    return {
        "description": ": ".join(filter(None, [description.name, description.description])),
        "authors": [author.name for author in description.authors if author.name],
        "licence": licence if isinstance(licence, str) else f"See {licence.source} in the bioimage.io package.",
        "training_data": description.training_data.name or description.training_data.id,
        "citation": "; ".join(citations),
    }
