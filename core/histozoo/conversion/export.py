"""The `export` command: write a model in the format of another program."""

import filecmp
import logging
import shutil
import tempfile
from pathlib import Path

from histozoo.conversion.upload import upload_files
from histozoo.model.loading import NO_PATCHES_REASON, Model
from histozoo.model.scrubbing import save_scrubbed_copy
from histozoo.options.commands import ExportOptions, ModelSource
from histozoo.options.declaration import with_options
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.files import StrPath, check_output_file, write_all_atomically, write_atomically
from histozoo.zoo.loading import load
from histozoo.zoo.registry import Registry
from histozoo.zoo.weights import REPOSITORY_PATTERN

logger = logging.getLogger(__name__)


@with_options(ExportOptions)
def export(model: ModelSource, output: StrPath, options: ExportOptions) -> list[Path]:
    """Write a model in the format of another program, or as a Hugging Face repository. Local paths are removed.

    Parameters
    ----------
    model : path, str or Model
        The model, in any form that `load` accepts.
    output : path
        The output directory.

    Returns
    -------
    list of paths
        The files that were written.

    Examples
    --------
    >>> "model.onnx" in [file.name for file in histozoo.export("model.onnx", "for-qupath", to="qupath")]
    True
    """
    exporter = Registry().exporters[options.to]
    if options.upload is not None and not REPOSITORY_PATTERN.fullmatch(options.upload):
        raise UsageError(f"--upload takes a repository of the form owner/name, not '{options.upload}'.")
    output_directory = Path(output)
    check_output_file(output_directory / "model.onnx")
    loaded_model = load(model, precision="float32")
    if exporter.needs_patch_classifier:
        _check_patch_classifier(loaded_model)
    with tempfile.TemporaryDirectory() as model_directory, tempfile.TemporaryDirectory() as temporary_directory:
        scrubbed_model = save_scrubbed_copy(loaded_model, Path(model_directory, loaded_model.path.name))
        exporter.write(scrubbed_model, Path(temporary_directory))
        files = copy_files(Path(temporary_directory), output_directory, options.overwrite, loaded_model.path)
    if options.upload:
        url = upload_files(files, options.upload, options.public)
        logger.info("Uploaded the model to %s", url)
    return files


def _check_patch_classifier(model: Model) -> None:
    model.card.check_not_pixel_model("export")
    if model.card.sampling:
        raise UsageError(
            f"{model.path.name} {NO_PATCHES_REASON} Run it from QuPath's menu after `histozoo setup-qupath`, or "
            "train a method that uses patches, such as --method timm."
        )


def copy_files(
    source_directory: Path, output_directory: Path, overwrite: bool, protected_path: Path | None = None
) -> list[Path]:
    """Copy all files under `source_directory`. Copy none if a target exists and differs, unless `overwrite` is set."""
    targets = {
        file: output_directory / file.relative_to(source_directory)
        for file in sorted(source_directory.rglob("*"))
        if file.is_file()
    }
    for file, target in targets.items():
        check_output_file(target, [protected_path] if protected_path else [])
        if target.exists() and not overwrite and not filecmp.cmp(file, target, shallow=False):
            raise HistozooError(f"{target} already exists. Choose another directory, or replace it with --overwrite.")
    with write_all_atomically():
        for file, target in targets.items():
            with write_atomically(target) as temporary_path:
                shutil.copyfile(file, temporary_path)
    return list(targets.values())
