"""A call of a histozoo command, and the equivalent shell command."""

import os
import shlex
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from histozoo.options.introspection import options_of


class Call(NamedTuple):
    command: str
    """The name of the public function."""
    inputs: Sequence[Path]
    options: Mapping[str, Any]
    """Empty values stand for the defaults."""

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if value}

    def add_options(self, **options: Any) -> Call:
        return self._replace(options={**self.options, **options})

    def format_command(self, output: Path) -> str:
        arguments: list[object] = ["histozoo", self.command.replace("_", "-"), *self.inputs, "-o", output]
        declared_options = options_of(self.command)
        for name, value in self.keywords.items():
            flag = declared_options[name].flag
            if isinstance(value, Mapping):
                for key, setting in value.items():
                    arguments += [flag, f"{key}={setting}"]
            elif isinstance(value, list):
                arguments += [flag, ",".join(map(str, value))]
            else:
                arguments += [flag] if value is True else [flag, value]
        join_arguments: Callable[[list[str]], str] = subprocess.list2cmdline if os.name == "nt" else shlex.join
        return join_arguments(list(map(str, arguments)))
