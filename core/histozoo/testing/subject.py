"""The method under test, and the patches that the checks run on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import skimage.data
from onnx import ModelProto

from histozoo.contract.components import DenseExtractor
from histozoo.contract.fitting import FloatArray, IntArray
from histozoo.contract.kinds import PatchShape
from histozoo.datasets.loaders.arrays import build_array_patches
from histozoo.extraction.features import Features
from histozoo.graph.feature_maps import check_map_shapes
from histozoo.model.runner import Runner
from histozoo.slides.slide import Pixels
from histozoo.training.trained import TrainedModel
from histozoo.training.trainer import Trainer
from histozoo.utils.files import StrPath
from histozoo.utils.progress import Monitor
from histozoo.zoo.registry import MethodConfig, Registry

PATCHES_PER_CLASS = 12
# Model-labelled boxes (left, top, right, bottom) on scikit-image's IHC sample.
BOXES_BY_CLASS = {
    "epithelium": [(0, 24, 130, 160), (70, 110, 260, 225), (350, 0, 430, 110), (385, 110, 450, 230),
                   (300, 195, 420, 255), (55, 290, 130, 512), (270, 335, 370, 470)],
    "stroma": [(150, 268, 255, 345), (162, 345, 250, 480), (385, 300, 512, 395), (452, 170, 512, 300),
               (458, 0, 512, 170), (235, 250, 335, 302)],
}  # fmt: skip


def sample_patches(size: int = 32) -> tuple[Pixels, IntArray]:
    """Extract patches of two classes from a real IHC image.

    Parameters
    ----------
    size : int
        The height and width of the patches, in px.

    Returns
    -------
    patches : array
        uint8 `[N, size, size, 3]`.
    labels : array
        The class of each patch, 0 or 1. The regions were labelled by a model.

    Examples
    --------
    >>> patches, labels = histozoo.testing.sample_patches(size=16)
    >>> patches.shape, labels.shape
    ((24, 16, 16, 3), (24,))
    """
    image = np.pad(skimage.data.immunohistochemistry(), [(size, size), (size, size), (0, 0)], "reflect")
    rng = np.random.default_rng(0)
    patches = []
    for boxes in BOXES_BY_CLASS.values():
        for left, top, right, bottom in (boxes * PATCHES_PER_CLASS)[:PATCHES_PER_CLASS]:
            x, y = rng.integers((left + 16, top + 16), (right - 16, bottom - 16)) + size - size // 2
            patches.append(image[y : y + size, x : x + size])
    return np.stack(patches), np.arange(len(patches)) // PATCHES_PER_CLASS


def make_flat_patches(size: int) -> dict[str, Pixels]:
    colours = {"black": (0, 0, 0), "white": (255, 255, 255), "grey": (240, 240, 240), "pink": (200, 120, 180)}
    return {name: np.full((size, size, 3), colour, np.uint8) for name, colour in colours.items()}


def run_graph(model: ModelProto, patches: Pixels) -> FloatArray:
    """Run `model` on all `patches` in one batch, and return its first output."""
    runner = Runner(model.SerializeToString(), skip_winograd=True)
    return runner.session.run(None, {runner.input.name: patches.transpose(0, 3, 1, 2).astype(np.float32)})[0]


class DenseGraph:
    """The graph of a dense extractor, and its maps of two sample windows.

    To save time, a window holds only one coarsest position, its margin, and at least one position around that.
    """

    def __init__(self, extractor: DenseExtractor) -> None:
        self.extractor = extractor
        self.layout = extractor.get_layout()
        stride = self.layout.strides[-1]
        self.size = stride * (2 * math.ceil(self.layout.margin / stride) + 3)
        window = PatchShape(3, self.size, self.size)
        model = extractor.build_dense_graph(window)
        check_map_shapes(model, self.layout.strides, window, extractor.name)
        self._runner = Runner(model.SerializeToString(), skip_winograd=True)
        image = np.pad(skimage.data.immunohistochemistry(), [(0, self.size), (0, self.size), (0, 0)], "reflect")
        self.windows: Pixels = np.stack([image[: self.size, : self.size], image[-self.size :, -self.size :]])
        self.maps = self.compute_maps(self.windows)

    def compute_maps(self, windows: Pixels) -> list[FloatArray]:
        return self._runner.run_single_batch(windows.transpose(0, 3, 1, 2))


@dataclass
class MethodUnderTest:
    """A method with its graphs and its trained model, each built when a check first needs it."""

    method: str
    settings: Mapping[str, object]
    patch_size_px: int
    opencv_directories: Sequence[StrPath]

    @cached_property
    def registry(self) -> Registry:
        return Registry()

    @cached_property
    def config(self) -> MethodConfig:
        return self.registry.configure_method(self.method, self.settings)

    @cached_property
    def patches(self) -> Pixels:
        return sample_patches(self.patch_size_px)[0]

    @cached_property
    def extractor_graph(self) -> ModelProto:
        return self.config.extractor.graph(PatchShape(3, self.patch_size_px, self.patch_size_px))

    @cached_property
    def dense_graph(self) -> DenseGraph:
        assert isinstance(self.config.extractor, DenseExtractor)
        return DenseGraph(self.config.extractor)

    @cached_property
    def trained_model(self) -> TrainedModel:
        return self.train()

    @cached_property
    def model_graph(self) -> ModelProto:
        return self.trained_model.build_graph()

    def train(self) -> TrainedModel:
        monitor = Monitor(quiet=True)
        patches = build_array_patches(*sample_patches(self.patch_size_px), list(BOXES_BY_CLASS))
        features = Features(self.config.extractor, patches, monitor)
        trainer = Trainer(features, self.config.classifier, 0, monitor)
        try:
            return trainer.train_model(np.arange(len(patches.labels)))
        finally:
            trainer.remove_checkpoints()
