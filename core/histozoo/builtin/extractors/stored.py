"""A placeholder extractor for precomputed features."""

from typing import TYPE_CHECKING

from histozoo.contract.components import FeatureExtractor
from histozoo.contract.kinds import PatchShape
from histozoo.utils.errors import UsageError

if TYPE_CHECKING:
    from onnx import ModelProto


class PrecomputedFeatures(FeatureExtractor):
    """The precomputed features in a study's .h5 files, for `evaluate`."""

    name = "stored"

    def graph(self, patch: PatchShape) -> ModelProto:
        raise UsageError("'stored' only reads precomputed features in .h5 files. For images, choose another extractor.")
