"""Read a WSInfer model: its `config.json`, and the weights beside it."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from onnx import ModelProto
from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveFloat, PositiveInt, ValidationError

from histozoo import graph
from histozoo.conversion.wrapping.external_model import ExternalModel, format_validation_error
from histozoo.conversion.wrapping.network import find_input_axes, get_input_dimensions, read_network
from histozoo.conversion.wrapping.steps import standardise
from histozoo.conversion.wrapping.torchscript import convert_torchscript
from histozoo.options.commands import WrapOptions
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.limits import MAX_PATCH_SIZE_PX, check_mpp

CONFIG_NAME = "config.json"
TORCHSCRIPT_EXTENSIONS = (".pt", ".pth", ".ts")
WEIGHT_EXTENSIONS = (*TORCHSCRIPT_EXTENSIONS, ".safetensors", ".bin")
WEIGHT_NAMES = ("network.onnx", "torchscript_model.pt", "model.safetensors", "pytorch_model.bin")
TRANSFORM_ORDERS = [
    [*resize, "ToTensor", *normalize] for resize in ([], ["Resize"]) for normalize in ([], ["Normalize"])
]

type ChannelValues = FiniteFloat | tuple[FiniteFloat] | tuple[FiniteFloat, FiniteFloat, FiniteFloat]


class _Transform(BaseModel):
    name: str
    arguments: dict[str, Any] | None = None


class _Config(BaseModel):
    spec_version: Literal["1.0"]
    architecture: str
    num_classes: PositiveInt
    class_names: list[str]
    patch_size_pixels: PositiveInt
    spacing_um_px: PositiveFloat
    transform: list[_Transform]


class _Resize(BaseModel):
    model_config = ConfigDict(extra="forbid", title="Resize")

    size: PositiveInt | tuple[PositiveInt] | tuple[PositiveInt, PositiveInt]
    interpolation: Literal[2] = 2  # Pillow's code for bilinear
    antialias: bool | None = None  # Pillow always antialiases
    max_size: None = None


class _Normalize(BaseModel):
    model_config = ConfigDict(extra="forbid", title="Normalize")

    mean: ChannelValues
    std: ChannelValues
    inplace: bool = False


def read_wsinfer_model(config_path: Path, weights_path: Path, options: WrapOptions) -> ExternalModel:
    config = _read_config(config_path)
    source_size = config.patch_size_pixels
    arguments = {transform.name: transform.arguments or {} for transform in config.transform}
    try:
        resize = _Resize.model_validate(arguments.get("Resize", {"size": source_size}))
        normalize = _Normalize.model_validate(arguments.get("Normalize", {"mean": 0, "std": 1}))
    except ValidationError as error:
        raise HistozooError(
            f"histozoo cannot reproduce {error.title} in {config_path} ({format_validation_error(error)})."
        ) from None
    sizes = resize.size if isinstance(resize.size, tuple) else (resize.size,)
    size = sizes[0], sizes[-1]
    if max(*size, source_size) > MAX_PATCH_SIZE_PX:
        raise HistozooError(f"{config_path} describes patches of over {MAX_PATCH_SIZE_PX} px.")
    if options.patch_size or options.has_normalisation:
        raise UsageError(f"{config_path} sets the patch size and normalisation. Omit --patch-size, --mean and --std.")
    check_mpp(options.mpp or config.spacing_um_px, "spacing_um_px")
    network = _read_weights(weights_path, config, size)
    find_input_axes(network, str(weights_path), "bcyx")
    if any(
        length not in (0, expected) for length, expected in zip(get_input_dimensions(network)[2:], size, strict=True)
    ):
        raise HistozooError(
            f"{config_path} describes patches of {size[1]} x {size[0]} px, which {weights_path} does not take."
        )
    return ExternalModel(
        name=str(weights_path),
        network=network,
        weight_paths=[weights_path],
        input_axes="bcyx",
        output_name=options.network_output,
        preprocessing=[lambda pixels: pixels / 255, partial(standardise, mean=normalize.mean, std=normalize.std)],
        has_logits=True,
        class_names=config.class_names,
        default_size=size,
        patch_fields={
            "mpp": (options.mpp or config.spacing_um_px) * source_size / size[0],
            "source_size": None if size == (source_size, source_size) else (source_size, source_size),
            "kernel": "bilinear",
            "icc_profile": "ignored",
        },
        card_fields={"description": f"A WSInfer model with the architecture {config.architecture}."},
        settings={"format": "wsinfer", "transform": config.model_dump()["transform"]},
    )


def find_weights(directory: Path) -> Path:
    """Return the weights in `directory` that have one of WSInfer's file names, or else the only weights."""
    paths = [directory / name for name in WEIGHT_NAMES if (directory / name).is_file()][:1]
    paths = paths or [path for path in directory.iterdir() if path.suffix.lower() in WEIGHT_EXTENSIONS]
    if len(paths) != 1:
        raise HistozooError(
            f"{directory} has a {CONFIG_NAME}, but none of {', '.join(WEIGHT_NAMES)}. Put the weights beside it, or "
            "give their path instead."
        )
    return paths[0]


def _read_config(path: Path) -> _Config:
    if not path.is_file():
        raise HistozooError(
            f"{path} does not exist. Weights from torch need WSInfer's {CONFIG_NAME}, or export to ONNX."
        )
    try:
        config = _Config.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise HistozooError(
            f"{path} is not the configuration of a WSInfer model ({format_validation_error(error)})."
        ) from None
    if len(config.class_names) != config.num_classes:
        raise HistozooError(
            f"{path} has {len(config.class_names)} class_names, but num_classes is {config.num_classes}."
        )
    transform_names = [transform.name for transform in config.transform]
    if transform_names not in TRANSFORM_ORDERS:
        raise HistozooError(
            f"histozoo cannot reproduce the transforms {', '.join(transform_names) or '(none)'} in {path}. It supports "
            "Resize, ToTensor and Normalize in that order, of which ToTensor is required."
        )
    return config


def _read_weights(path: Path, config: _Config, size: tuple[int, int]) -> ModelProto:
    extension = path.suffix.lower()
    if extension == ".onnx":
        return read_network(path, str(path))
    is_torchscript = extension in TORCHSCRIPT_EXTENSIONS
    packages = ["torch"] if is_torchscript else ["timm", "onnxscript"]
    if not all(map(find_spec, packages)):
        raise HistozooError(f"Converting {path} needs `pip install {' '.join(packages)}`. Running the model does not.")
    return convert_torchscript(path, size) if is_torchscript else _convert_state_dict(path, config, size)


def _convert_state_dict(path: Path, config: _Config, size: tuple[int, int]) -> ModelProto:
    import timm
    import torch
    from safetensors.torch import load_file

    remedy = "Use the model's torchscript_model.pt, which includes its architecture."
    # Any other name could make timm download a model.
    if config.architecture not in timm.list_models():
        raise HistozooError(f"{path} has only weights, and timm has no architecture '{config.architecture}'. {remedy}")
    module = timm.create_model(config.architecture, num_classes=config.num_classes)
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        module.load_state_dict(load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True))
        return graph.from_torch(module, (3, *size))
    except Exception:  # the errors of torch, pickle and safetensors share no base class
        raise HistozooError(f"{path} is not a state dict of timm's {config.architecture}. {remedy}") from None
