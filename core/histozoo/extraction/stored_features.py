"""Features that are read from files, for patches that have no pixels."""

import math

import numpy as np
from onnx import ModelProto

from histozoo import graph
from histozoo.builtin.extractors.stored import PrecomputedFeatures
from histozoo.contract.components import DenseExtractor, FeatureExtractor, describe_component
from histozoo.contract.fitting import FloatArray
from histozoo.contract.kinds import PatchShape
from histozoo.datasets.loaders.feature_files import FeatureFiles
from histozoo.datasets.patches import Patches
from histozoo.extraction.dense_features import DenseFeatures
from histozoo.extraction.features import Features
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.progress import Monitor


class PlaceholderExtractor(FeatureExtractor):
    """An extractor of `size` zeros, which replaces in a graph the features that cannot be computed."""

    name = PrecomputedFeatures.name

    size: int

    def graph(self, patch: PatchShape) -> ModelProto:
        return graph.trace(lambda patches: patches[:, :1, :1, :1].flatten() @ np.zeros((1, self.size)), patch)


class StoredFeatures(Features):
    def __init__(self, extractor: FeatureExtractor, patches: Patches, table: FloatArray, monitor: Monitor) -> None:
        self._stored_table = table
        super().__init__(extractor, patches, monitor)

    def compute(self, monitor: Monitor) -> None:
        if self._stored_table.shape[1] != math.prod(self.shape):
            raise HistozooError(
                f"The .h5 files hold {self._stored_table.shape[1]} features for each tile, "
                f"and {self.extractor.name} now gives {math.prod(self.shape)}. "
                "Run `histozoo embed` again, or --set what the files were made with."
            )
        self._table = self._stored_table.reshape(-1, *self.shape)


def compute_or_load_features(extractor: FeatureExtractor, patches: Patches, monitor: Monitor) -> Features:
    """Compute the features of `patches`, or load them if the patches come from feature files."""
    files = patches.whole_slides
    if isinstance(extractor, DenseExtractor) and extractor.dense and patches.cell_source:
        return DenseFeatures(extractor, patches, monitor)
    if not isinstance(files, FeatureFiles):
        return Features(extractor, patches, monitor)
    table = files.patch_features
    if isinstance(extractor, PrecomputedFeatures):
        return StoredFeatures(PlaceholderExtractor(size=table.shape[1]), patches, table, monitor)
    check_extractor_matches_files(extractor, patches)
    return StoredFeatures(extractor, patches, table, monitor)


def make_placeholder_colour_features(
    colour_extractor: FeatureExtractor, patches: Patches, monitor: Monitor
) -> Features:
    """Return zeros as colour features, so that out-of-distribution scores depend only on the stored features."""
    (size,) = graph.feature_shape(colour_extractor.graph(PatchShape(3, 32, 32)))
    return StoredFeatures(
        PlaceholderExtractor(size=size), patches, np.zeros((len(patches.labels), size), np.float32), monitor
    )


def check_extractor_matches_files(extractor: FeatureExtractor, patches: Patches) -> None:
    """Raise unless `extractor` made the feature files of `patches`, since a model computes features from pixels."""
    files = patches.whole_slides
    if not isinstance(files, FeatureFiles):
        return
    file_settings = files.extractor
    method_settings = describe_component(extractor)
    if file_settings is None:
        raise UsageError(
            "The .h5 files do not name an extractor of histozoo's. Score them with `evaluate --method stored+lda`. "
            "For a model that runs on slides, train on the slides, or on files from `histozoo embed --extractor`."
        )
    # Older files lack settings that were added since. The feature count then reveals a mismatch.
    if file_settings.items() <= method_settings.items():
        return
    name = file_settings["name"]
    changes = "".join(
        f" --set {key}={value}" for key, value in file_settings.items() if method_settings.get(key) != value
    )
    raise UsageError(
        f"The .h5 files were made by the extractor {name}, and the method has other features. Give a method "
        f"with the same, such as --method {name}+lda{changes if method_settings['name'] == name else ''}."
    )
