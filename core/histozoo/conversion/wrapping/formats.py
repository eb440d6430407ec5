"""Choose the reader of an external model from its path."""

from pathlib import Path

from histozoo.conversion.wrapping.external_model import ExternalModel
from histozoo.conversion.wrapping.network import read_network
from histozoo.options.commands import WrapOptions
from histozoo.utils.errors import HistozooError


def read_external_model(path: Path, options: WrapOptions) -> ExternalModel:
    if not path.exists():
        raise HistozooError(f"{path} does not exist. Give an ONNX file, a WSInfer model or a bioimage.io package.")
    extension = path.suffix.lower()
    if extension != ".onnx":
        from histozoo.conversion.wrapping import bioimageio, wsinfer

        if path.is_dir():
            path = bioimageio.find_description(path) or path / wsinfer.CONFIG_NAME
            if not path.is_file():
                raise HistozooError(
                    f"{path.parent} has neither WSInfer's config.json nor bioimage.io's rdf.yaml. Give the path of "
                    "one of them, or of an ONNX file."
                )
            extension = path.suffix
        if extension == ".zip":
            return bioimageio.read_zip_package(path, options)
        if extension in (".yaml", ".yml"):
            return bioimageio.read_directory_package(path, options)
        if extension == ".json":
            return wsinfer.read_wsinfer_model(path, wsinfer.find_weights(path.parent), options)
        if extension in wsinfer.WEIGHT_EXTENSIONS:
            return wsinfer.read_wsinfer_model(path.with_name(wsinfer.CONFIG_NAME), path, options)
    return ExternalModel(str(path), read_network(path, str(path)), output_name=options.network_output)
