"""The built-in components, registered through the plugin hooks. To add one, add a module to its subpackage."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from histozoo.builtin.detectors.unet import Unet
from histozoo.contract.components import (
    Aggregator,
    CellDetector,
    Classifier,
    Exporter,
    FeatureExtractor,
    Method,
    Pretrained,
)
from histozoo.contract.hooks import hookimpl

if TYPE_CHECKING:
    from histozoo.model.loading import Model

MODEL_DIRECTORY = Path(__file__).with_name("models")


@hookimpl
def histozoo_extractors() -> Iterator[type[FeatureExtractor]]:
    return _iter_components("extractors", FeatureExtractor)


@hookimpl
def histozoo_classifiers() -> Iterator[type[Classifier]]:
    return _iter_components("classifiers", Classifier)


@hookimpl
def histozoo_methods() -> Iterator[Method]:
    summary = "A fast bank of multi-scale filters and a small neural network, for pixel classification."
    yield Method("filters", summary, "", "filters", "shallow")
    summary = "The cell detector's own feature maps, and linear discriminant analysis. The default for cells."
    yield Method("unet", summary, Unet.credit, "unet", "lda")


@hookimpl
def histozoo_models() -> Iterator[Pretrained]:
    summaries = {
        "unet.brca-m2c": "Tumour cells, lymphocytes and stromal cells in breast cancer, H&E.",
        "unet.puma-cells": "Tumour cells, lymphocytes and other cells in melanoma, H&E.",
    }
    for name, summary in summaries.items():
        yield Pretrained(name, summary, MODEL_DIRECTORY / f"{name}.onnx")


@hookimpl
def histozoo_detectors() -> Iterator[type[CellDetector]]:
    return _iter_components("detectors", CellDetector)


@hookimpl
def histozoo_aggregators() -> Iterator[type[Aggregator]]:
    return _iter_components("aggregators", Aggregator)


@hookimpl
def histozoo_exporters() -> Iterator[Exporter]:
    summary = "A Hugging Face repository, which is also a model's directory in a catalogue."
    yield Exporter("huggingface", summary, _write_hub_repository, needs_patch_classifier=False)


def _write_hub_repository(model: Model, output_directory: Path) -> None:
    from histozoo.builtin.huggingface import write_repository

    write_repository(model, output_directory)


def _iter_components[Component](package_name: str, base_class: Callable[..., Component]) -> Iterator[type[Component]]:
    """Yield the subclasses of `base_class` that the modules of the subpackage `package_name` define."""
    package = importlib.import_module(f"{__name__}.{package_name}")
    for module_info in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for member in vars(importlib.import_module(module_info.name)).values():
            if isinstance(member, type) and base_class in member.__mro__ and member.__module__ == module_info.name:
                yield member
