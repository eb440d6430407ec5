"""Helpers for all conformance checks. A failing check raises an AssertionError that says what to change."""

import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from histozoo.utils.errors import HistozooError
from histozoo.zoo.registry import Registry

HEAVY_MODULES = ("torch", "tensorflow", "jax", "sklearn", "scipy", "pandas", "onnx", "onnxruntime", "spox", "cv2")
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Check:
    """One conformance check of one component. Call it to run it."""

    component_name: str
    function: Callable[[Any], None]
    subject: object

    @property
    def name(self) -> str:
        """The identifier that the manual lists and that test IDs use."""
        return self.function.__name__.removeprefix("check_")

    def __call__(self) -> None:
        try:
            self.function(self.subject)
        except (AssertionError, HistozooError) as error:
            raise AssertionError(f"{self.component_name} fails the check {self.name}: {error}") from None

    def __str__(self) -> str:
        return f"{self.component_name}-{self.name}"


def assert_light_import(registry: Registry, providers: Iterable[str | None]) -> None:
    """Fail if importing the plugin modules of `providers` in a new process imports any of `HEAVY_MODULES`."""
    plugin_modules = ", ".join(dict.fromkeys(registry.plugin_modules[provider] for provider in providers if provider))
    script = f"import sys, {plugin_modules}; print(*sys.modules)"
    imported_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy_modules = [name for name in HEAVY_MODULES if name in imported_modules]
    assert_condition(
        not heavy_modules,
        f"importing {plugin_modules} imports {', '.join(heavy_modules)}, which slows every command. Move that import "
        "inside the function that uses it.",
    )


def are_close(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)


def assert_condition(condition: object, error_message: str) -> None:
    if not condition:
        raise AssertionError(error_message)
