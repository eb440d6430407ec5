"""Loading a backbone's files as a timm network."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
from histozoo import HistozooError, UsageError
from timm.models import VisionTransformer

from histozoo_timm import transformers_format
from histozoo_timm.files import CONFIG_FILE_NAME, PREPROCESSOR_FILE_NAME, WEIGHT_FILE_NAMES, BackboneFiles


class BackboneLoader(BackboneFiles):
    """Loads a backbone. The constructor fetches only its configuration; the weights are fetched on demand."""

    def __init__(self, backbone: str, arguments: Mapping[str, Any] | None = None) -> None:
        super().__init__(backbone)
        preset = self._preset
        self._arguments = {**(preset.arguments if preset else {}), **(arguments or {})}
        self._config = _read_json_object(self._config_file)
        self._is_timm_format = "architecture" in self._config
        if self._is_timm_format:
            architecture = str(self._config["architecture"])
            if not timm.is_model(architecture):
                raise HistozooError(
                    f"{self.name} has the architecture '{architecture}', which the installed timm does not support. "
                    "Upgrade timm."
                )
        if not self._is_timm_format and self._config.get("model_type") not in transformers_format.MODEL_TYPES:
            raise HistozooError(
                f"{self.name} is not in timm's format, and is not a ViT or DINOv2 in the transformers format: its "
                f"{CONFIG_FILE_NAME} has no supported 'architecture' or 'model_type'. "
                "Choose a model in one of these formats."
            )
        if self._arguments and not self._is_timm_format:
            raise UsageError(
                f"{self.name} is in the transformers format, which takes no 'arguments'. Omit the setting."
            )
        declared_licence = self._config.get("pretrained_cfg", self._config).get("license")
        self.licence: str = preset.licence if preset else declared_licence or ""

    def build_meta_network(self, **extra_arguments: Any) -> Any:
        """Build the network on torch's meta device, which gives its shapes without allocating or fetching weights."""
        with self._translate_load_errors(), torch.device("meta"):
            if self._is_timm_format:
                return self._create_timm_model(self._config_file.parent, pretrained=False, **extra_arguments)
            return transformers_format.build_meta_network(self._config)

    def load_network(self, size: tuple[int, int], **extra_arguments: Any) -> Any:
        """Load the pretrained network for images of `size`, `(height, width)` in pixels."""
        if not self._is_timm_format:
            path = self._fetch_file(*WEIGHT_FILE_NAMES, along_with=[CONFIG_FILE_NAME])
            with self._translate_load_errors():
                return transformers_format.load_network(self._config, timm.models.load_state_dict(str(path)), size)
        meta_network = self.build_meta_network()
        directory = self.fetch_weights_directory()
        size_arguments = dict[str, Any]()
        if isinstance(meta_network, VisionTransformer):
            size_arguments = {"img_size": size, "weight_init": "skip"}
        elif meta_network.pretrained_cfg.get("fixed_input_size") or getattr(meta_network, "dynamic_img_size", False):
            size_arguments = {"img_size": size}
        with self._translate_load_errors():
            # Without the classifier head, timm would load non-strictly and leave missing weights random.
            return self._create_timm_model(directory, pretrained=True, **size_arguments, **extra_arguments)

    def read_normalisation(self) -> tuple[Sequence[float], Sequence[float]]:
        """Return the RGB mean and deviation, on a scale from 0 to 1."""
        if self._preset:
            return self._preset.normalisation
        if self._is_timm_format:
            config = self.build_meta_network().pretrained_cfg
            return config["mean"], config["std"]
        path = self._fetch_file(PREPROCESSOR_FILE_NAME)
        config = _read_json_object(path)
        if not config.get("do_normalize", True):
            return (0, 0, 0), (1, 1, 1)
        if not {"image_mean", "image_std"} <= config.keys():
            raise HistozooError(f"{path} lacks image_mean or image_std. Add the values from the model's page.")
        return config["image_mean"], config["image_std"]

    def _create_timm_model(self, directory: Path, **extra_arguments: Any) -> Any:
        layers = {key: _find_layer_class(name) for key, name in self._arguments.items() if key.endswith("_layer")}
        return timm.create_model(f"local-dir:{directory}", **{**self._arguments, **layers, **extra_arguments})

    @contextmanager
    def _translate_load_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # architectures and weight readers raise many exception types
            message = (
                f"timm cannot load {self.name} from {self._config_file.parent} ({summarise_error(error)}). "
                "Check that the weights file is complete."
            )
            if self._is_timm_format:
                message += " If the model's page passes arguments to timm.create_model, add --set arguments='{...}'."
            raise HistozooError(message) from None


def summarise_error(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except ValueError, TypeError:
        raise HistozooError(f"{path} is not a valid JSON object. Download it again.") from None


def _find_layer_class(name: str) -> object:
    """Return the timm or torch layer class called `name`, such as SwiGLUPacked or SiLU. Settings contain only JSON."""
    class_name = name.rpartition(".")[2]
    return getattr(timm.layers, class_name, None) or getattr(torch.nn, class_name)
