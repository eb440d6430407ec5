"""The exporter and the menu scripts for QuPath 0.6 and 0.7."""

from pathlib import Path
from typing import TYPE_CHECKING

from histozoo import Exporter, hookimpl

if TYPE_CHECKING:
    from histozoo import Model


def _export_model(model: Model, output_directory: Path) -> None:
    from histozoo_qupath.directory import write_directory

    write_directory(model, output_directory)


def _install_scripts(user_directory: Path | None) -> list[Path]:
    from histozoo_qupath.installation import install_scripts

    return install_scripts(user_directory)


@hookimpl
def histozoo_exporters() -> list[Exporter]:
    summary = "A model and scripts for QuPath, which need no extension."
    return [Exporter("qupath", summary, _export_model, install_scripts=_install_scripts)]
