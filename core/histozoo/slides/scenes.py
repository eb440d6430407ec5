"""Paths of images that do not correspond to exactly one file.

`brain.czi#2` is a scene of a file. Scenes count from 1, as in ZEN and Fiji. `s1_{DAPI,NeuN}.tif` is a channel set:
one image with a file for each channel, written in the shell's brace syntax.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from histozoo.utils.errors import HistozooError

SCENE_NAME_PATTERN = re.compile(r"(.+\.\w+)#(\d+)")
CHANNEL_SET_PATTERN = re.compile(r"([^{}]*)\{([^{},]+(?:,[^{},]+)+)\}([^{}]*\.\w+)")
SEPARATORS = "-_ ."


class ChannelSetName(NamedTuple):
    prefix: str
    tokens: list[str]
    suffix: str
    """The text after the tokens, including the extension."""

    @classmethod
    def parse(cls, name: str) -> Self | None:
        match = CHANNEL_SET_PATTERN.fullmatch(name)
        return cls(match[1], match[2].split(","), match[3]) if match else None

    def format_name(self) -> str:
        return f"{self.prefix}{{{','.join(self.tokens)}}}{self.suffix}"

    @property
    def file_names(self) -> list[str]:
        return [self.prefix + token + self.suffix for token in self.tokens]

    @property
    def common_name(self) -> str:
        """The file name without the channel, such as s1.tif. For DAPI.tif and NeuN.tif it is DAPI+NeuN.tif."""
        prefix = self.prefix
        suffix = self.suffix
        if prefix.endswith("(") and suffix.startswith(")"):
            prefix = prefix[:-1]
            suffix = suffix[1:]
        prefix = prefix.rstrip(SEPARATORS)
        if prefix:
            return prefix + suffix
        if suffix.startswith("."):
            return "+".join(self.tokens) + suffix
        return suffix.lstrip(SEPARATORS)


def parse_channel_set(path: Path) -> ChannelSetName | None:
    channel_set = ChannelSetName.parse(path.name)
    return channel_set if channel_set and not path.exists() else None


def split_scene_path(path: Path) -> tuple[Path, int | None]:
    """Return the file on disk and the scene number in `path`, if any. For a channel set, return its first file."""
    if channel_set := parse_channel_set(path):
        return path.with_name(channel_set.file_names[0]), None
    match = SCENE_NAME_PATTERN.fullmatch(path.name)
    if match and not path.exists():
        return path.with_name(match[1]), int(match[2])
    return path, None


def get_main_file(path: Path) -> Path:
    return split_scene_path(path)[0]


def make_scene_paths(file: Path, scene_count: int) -> list[Path]:
    return [file.with_name(f"{file.name}#{index + 1}") for index in range(scene_count)] if scene_count > 1 else [file]


def select_scene[Scene](path: Path, scenes: Sequence[Scene]) -> Scene:
    """Return the one of `scenes` that `path` names. The scene number is optional if there is only one scene."""
    file, scene_number = split_scene_path(path)
    if not scenes:
        raise HistozooError(f"{file} contains no image.")
    if scene_number is None and len(scenes) == 1:
        return scenes[0]
    if scene_number is None or not 1 <= scene_number <= len(scenes):
        raise HistozooError(f"{file} contains {len(scenes)} scenes. Open one of them, such as {file}#1.")
    return scenes[scene_number - 1]
