"""Detectors defined by a graph from pixels to maps. Plugins import this module, so slow imports are deferred."""

import json
from abc import abstractmethod
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pydantic import Field

from histozoo.contract.components import CellDetector
from histozoo.model.devices import CPU, Target

if TYPE_CHECKING:
    import numpy as np
    from onnx import ModelProto

    from histozoo.model.runner import Runner
    from histozoo.model.sampling import FeatureMaps
    from histozoo.utils.orientation import Orientation


class MapDetector(CellDetector):
    """A detector whose graph is stored in the model file, so that the model runs without the detector's plugin."""

    pixels_across = 16
    margin = 112

    @abstractmethod
    def graph(self) -> ModelProto | bytes:
        """Return a graph from float32 `[N, 3, H, W]` RGB to `[N, 2, H, W]` maps from 0 to 1.

        H and W are any multiples of 16.

        The centre map (channel 0) has a peak above 0.5 at each cell's centre, and a minimum between adjacent cells. The
        inside map (channel 1) is above 0.5 inside cells, and decreases towards their borders.

        Further outputs are optional feature maps, at ascending strides of up to 16, for the extractor `unet`.
        """

    def maps(self, pixels: np.ndarray) -> np.ndarray:
        """Return the `[2, H, W]` maps of uint8 `[H, W, 3]` `pixels` of any size."""
        import numpy as np

        from histozoo.utils.orientation import STORED_ORIENTATION

        return self.compute_outputs(pixels, np.zeros(2, np.intp), STORED_ORIENTATION)[0]

    def compute_outputs(
        self, pixels: np.ndarray, origin: np.ndarray, orientation: Orientation, target: Target = CPU
    ) -> tuple[np.ndarray, FeatureMaps]:
        """Return the maps and the feature maps of `pixels`, which start at the (row, column) `origin` of an image."""
        from histozoo.model.sampling import FeatureMaps, pad_for_detector

        padded_pixels, start = pad_for_detector(pixels, origin)
        maps, *feature_maps = _get_runner(self, target).run_image(padded_pixels, orientation)
        top, left = origin - start
        height, width = pixels.shape[:2]
        return maps[:, top : top + height, left : left + width], FeatureMaps(feature_maps, start)

    def label(self, pixels: np.ndarray) -> np.ndarray:
        from histozoo.cells.decoding import decode_maps

        return decode_maps(self.maps(pixels))


class StoredDetector(MapDetector):
    """A detector that runs the graph stored in a model file."""

    name = "stored"

    content: bytes = Field(repr=False)
    origin: str = "{}"
    """The model card's description of the original detector, as JSON."""

    @property
    def description(self) -> dict[str, Any]:
        return {"name": self.name, **json.loads(self.origin), "diameter": self.diameter}

    def graph(self) -> bytes:
        return self.content


def serialise_graph(graph: ModelProto | bytes) -> bytes:
    return graph if isinstance(graph, bytes) else graph.SerializeToString()


@lru_cache(4)
def _get_runner(detector: MapDetector, target: Target) -> Runner:
    from histozoo.model.runner import get_shared_runner

    return get_shared_runner(serialise_graph(detector.graph()), target, skip_winograd=True)
