"""`catalogues`: a lab's own collections of models, each a directory or a Hugging Face repository."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Self

from histozoo.model.metadata import read_card_from_file
from histozoo.options.commands import CataloguesOptions
from histozoo.options.declaration import with_options
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.files import get_cache_directory, write_atomically
from histozoo.utils.provenance import get_histozoo_version
from histozoo.zoo.entries import ModelEntry, build_model_entry
from histozoo.zoo.weights import REPOSITORY_PATTERN, describe_hub_failure

ENVIRONMENT_VARIABLE = "HISTOZOO_CATALOGUES"
HUB_PREFIX = "hf://"
HUB_PATTERN = re.compile(rf"hf://(?P<repository>{REPOSITORY_PATTERN.pattern})(@(?P<revision>[\w.-]+))?")
MAX_DEPTH = 2  # a model is a file in the catalogue, or in a subdirectory such as the output of `export`
HUB_BLOCK_BYTES = 2**18
HUB_TIMEOUT_SECONDS = 10

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Catalogue:
    location: str
    """An absolute path, or `hf://owner/repository` with an optional `@revision`."""

    @classmethod
    def from_text(cls, text: str) -> Self:
        text = re.sub(r"^https://huggingface\.co/", HUB_PREFIX, text.strip())
        return cls(text.rstrip("/") if text.startswith(HUB_PREFIX) else str(Path(text).expanduser().resolve()))

    @property
    def name(self) -> str:
        """The first part of its models' names."""
        is_on_hub = self.location.startswith(HUB_PREFIX)
        return re.sub(r"[^\w-]+", "-", Path(self.location.partition("@")[0] if is_on_hub else self.location).name)

    def list_entries(self, update: bool = False) -> list[ModelEntry]:
        """List its models. A repository's list is cached, so that only the first call or `update` needs the network."""
        if not self.location.startswith(HUB_PREFIX):
            return self._read_directory()
        key = hashlib.sha256(f"{get_histozoo_version()} {self.location}".encode()).hexdigest()[:16]
        cache_path = get_cache_directory("catalogues") / f"{key}.json"
        if update or not cache_path.exists():
            text = json.dumps(self._read_repository())
            with write_atomically(cache_path) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")
        entries: list[ModelEntry] = json.loads(cache_path.read_text(encoding="utf-8"))
        return entries

    def _read_directory(self) -> list[ModelEntry]:
        directory = Path(self.location)
        if not os.access(directory, os.R_OK) or not directory.is_dir():
            raise HistozooError(
                f"The catalogue {directory} is not a readable directory. Give a directory of model files, or "
                "hf://owner/repository."
            )
        paths = (path for depth in range(MAX_DEPTH) for path in directory.glob("*/" * depth + "*"))
        sources = {path.relative_to(directory).as_posix(): str(path) for path in paths}
        return list(self._iter_entries(sources, lambda source: Path(source).open("rb")))

    def _read_repository(self) -> list[ModelEntry]:
        match = HUB_PATTERN.fullmatch(self.location)
        if not match:
            raise UsageError(f"Write the catalogue {self.location} as hf://owner/repository[@revision].")
        from huggingface_hub import HfApi, HfFileSystem

        try:
            listing = HfApi().model_info(match["repository"], revision=match["revision"], timeout=HUB_TIMEOUT_SECONDS)
            filesystem = HfFileSystem(skip_instance_cache=True)
            # Each model runs at the commit whose card was listed. Only the card's bytes are downloaded here.
            root = f"{HUB_PREFIX}{match['repository']}@{listing.sha}"
            sources = {file.rfilename: f"{root}/{file.rfilename}" for file in listing.siblings or []}
            return list(self._iter_entries(sources, lambda url: filesystem.open(url, block_size=HUB_BLOCK_BYTES)))
        except Exception as error:  # the HTTP client's own errors share no base class with the hub's
            cause, remedy = describe_hub_failure(error)
            raise HistozooError(f"Cannot read the catalogue {self.location} ({cause}). {remedy}".strip()) from None

    def _iter_entries(self, sources: dict[str, str], open_source: Callable[[str], BinaryIO]) -> Iterator[ModelEntry]:
        """Yield an entry for each model in `sources`, which has the path or URL of each file by its relative path."""
        for relative_path, source in sorted(sources.items()):
            path = PurePosixPath(relative_path)
            is_hidden = any(part.startswith(".") for part in path.parts)
            if path.suffix.lower() != ".onnx" or len(path.parts) > MAX_DEPTH or is_hidden:
                continue
            try:
                with open_source(source) as file:
                    card = read_card_from_file(file, source)
                    size_bytes = file.seek(0, os.SEEK_END)
            except (HistozooError, PermissionError, FileNotFoundError, IsADirectoryError) as error:
                logger.warning("The catalogue %s skips a file: %s", self.name, error)
                continue
            name_parts = [path.parent.name] if path.parent.name else []
            if not name_parts or path.stem not in ("model", path.parent.name):
                name_parts.append(path.stem)
            name = ".".join([self.name, *(re.sub(r"[^\w.-]+", "-", part) for part in name_parts)])
            yield build_model_entry(name, card, size_bytes) | {"provider": self.location, "source": source}


@with_options(CataloguesOptions)
def catalogues(options: CataloguesOptions) -> list[dict[str, Any]]:
    """List, add or remove catalogues. A catalogue is a directory or a Hugging Face repository of model files.

    `models` lists their models, which run by name. The environment variable HISTOZOO_CATALOGUES adds further ones.

    Parameters
    ----------

    Returns
    -------
    list of dict
        For each catalogue, its `name`, its `location`, and the names of its `models`.

    Examples
    --------
    >>> locations = [catalogue["location"] for catalogue in histozoo.catalogues()]
    """
    if options.remove is not None:
        _remove_catalogue(str(options.remove))
    if options.add is not None:
        _add_catalogue(Catalogue.from_text(str(options.add)))
    if options.update:
        for catalogue in list_catalogues():
            if HUB_PATTERN.fullmatch(catalogue.location):
                catalogue.list_entries(update=True)
    entries = list_catalogue_entries()
    return [
        {
            "name": catalogue.name,
            "location": catalogue.location,
            "models": [entry["name"] for entry in entries if entry["provider"] == catalogue.location],
        }
        for catalogue in list_catalogues()
    ]


def list_catalogues() -> list[Catalogue]:
    """List the catalogues of the environment variable, followed by those that the user has added."""
    # The separator of paths is a colon except on Windows, and `hf://` has one too.
    locations = re.split(rf"{os.pathsep}(?!//)", os.environ.get(ENVIRONMENT_VARIABLE, ""))
    return list(dict.fromkeys([*map(Catalogue.from_text, filter(str.strip, locations)), *_read_saved_catalogues()]))


def list_catalogue_entries() -> list[ModelEntry]:
    """List the models of all catalogues. An unavailable catalogue is reported, and does not hide the others."""
    entries = []
    for catalogue in list_catalogues():
        try:
            entries += catalogue.list_entries()
        except (HistozooError, OSError) as error:
            logger.warning("%s `histozoo catalogues --remove` removes a catalogue.", error)
    return entries


def _get_settings_path() -> Path:
    import platformdirs

    return Path(os.environ.get("HISTOZOO_CONFIG") or platformdirs.user_config_dir("histozoo")) / "catalogues.txt"


def _read_saved_catalogues() -> list[Catalogue]:
    path = _get_settings_path()
    lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines() if path.is_file() else []
    return [Catalogue.from_text(line) for line in lines if line.strip()]


def _save_catalogues(saved_catalogues: list[Catalogue]) -> None:
    text = "".join(f"{catalogue.location}\n" for catalogue in dict.fromkeys(saved_catalogues))
    with write_atomically(_get_settings_path()) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="surrogateescape")


def _add_catalogue(catalogue: Catalogue) -> None:
    if catalogue.location.startswith(HUB_PREFIX) or not Path(catalogue.location).is_dir():
        catalogue.list_entries(update=True)  # raises if it cannot be read
    _save_catalogues([*_read_saved_catalogues(), catalogue])


def _remove_catalogue(name_or_location: str) -> None:
    saved_catalogues = _read_saved_catalogues()
    matches = [catalogue for catalogue in saved_catalogues if catalogue == Catalogue.from_text(name_or_location)]
    matches = matches or [catalogue for catalogue in saved_catalogues if catalogue.name == name_or_location]
    if len(matches) != 1:
        locations = ", ".join(catalogue.location for catalogue in saved_catalogues) or "none"
        raise UsageError(
            f"'{name_or_location}' does not identify one added catalogue. Added: {locations}. For a catalogue in "
            f"{ENVIRONMENT_VARIABLE}, edit that variable."
        )
    _save_catalogues([catalogue for catalogue in saved_catalogues if catalogue not in matches])
