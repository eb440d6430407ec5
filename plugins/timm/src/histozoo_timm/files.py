"""Locating a backbone's files by its name. torch takes seconds to import, so this module avoids it where possible."""

import hashlib
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from histozoo import HistozooError, UsageError, fetch_weights

from histozoo_timm.presets import PRESETS, find_preset

CONFIG_FILE_NAME = "config.json"
PREPROCESSOR_FILE_NAME = "preprocessor_config.json"
WEIGHT_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")


class BackboneFiles:
    """The configuration and weight files of a backbone, in a local directory or on Hugging Face."""

    def __init__(self, backbone: str) -> None:
        self._preset = find_preset(backbone)
        name = self._preset.repository if self._preset else re.sub(r"^(hf[-_]hub:|hf://|local-dir:)", "", backbone)
        directory = Path(name).expanduser()
        self._local_directory = directory if (directory / CONFIG_FILE_NAME).is_file() else None
        if self._local_directory:
            self.name = directory.resolve().name
        elif "/" in name:
            self.name = name
        else:
            self.name = _find_hub_repository(name)
        self._config_file = self._fetch_file(CONFIG_FILE_NAME, along_with=[" or ".join(WEIGHT_FILE_NAMES)])

    def fetch_weights_directory(self) -> Path:
        return self._local_directory or self._fetch_file(*WEIGHT_FILE_NAMES, along_with=[CONFIG_FILE_NAME]).parent

    def compute_digest(self) -> str:
        """Return the hashes of all files that a loader may read, and the versions of the exporting libraries."""
        digests = [version("timm"), version("onnxscript")]
        for path in sorted({self._config_file, *self.fetch_weights_directory().iterdir()}):
            if path.suffix in (".json", ".safetensors", ".bin", ".pth"):
                with path.open("rb") as file:
                    digests.append(f"{path.name} {hashlib.file_digest(file, 'sha256').hexdigest()}")
        return " ".join(digests)

    def _fetch_file(self, *names: str, along_with: Sequence[str] = ()) -> Path:
        """Return the path of the first of `names` that exists, downloading it unless the backbone is local."""
        if self._local_directory is None:
            return fetch_weights(self.name, *names, along_with=along_with)
        for name in names:
            if (self._local_directory / name).is_file():
                return self._local_directory / name
        raise HistozooError(
            f"{self._local_directory} does not contain {' or '.join(names)}. Download it from the model's page."
        )


def _find_hub_repository(name: str) -> str:
    import timm

    try:
        config = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        config = None
    if config is None or not config.hf_hub_id:
        raise UsageError(
            f"There is no pretrained backbone '{name}', "
            f"and no directory of that name with a {CONFIG_FILE_NAME}. Choose one of "
            f"{', '.join(PRESETS)}, a name from timm.list_pretrained(), or a Hugging Face model as owner/model."
        )
    return config.hf_hub_id
