"""The exporter for bioimage.io."""

from pathlib import Path
from typing import TYPE_CHECKING

from histozoo import Exporter, hookimpl

if TYPE_CHECKING:
    from histozoo import Model


def _export_model(model: Model, output_directory: Path) -> None:
    from histozoo_bioimageio.package import write_package

    write_package(model, output_directory)


@hookimpl
def histozoo_exporters() -> list[Exporter]:
    return [Exporter("bioimageio", "A package in the model format 0.5 of bioimage.io.", _export_model)]
