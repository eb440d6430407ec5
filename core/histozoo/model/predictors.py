"""Predictors: the functions that inference applies to patches, with one output row for each patch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from histozoo.model.card import Card, PixelLayout
from histozoo.model.devices import CPU, CPU_PROVIDER, CUDA_PROVIDER, Target
from histozoo.model.loading import Model, open_model
from histozoo.model.runner import Runner
from histozoo.model.sampling import MapSampler
from histozoo.utils.colours import Colour
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import PatchSpec


@dataclass(frozen=True, kw_only=True)
class Predictor(ABC):
    """A predictor is pickled with every task of a cluster, so a subclass must pickle without its runner."""

    name: str
    digest: str
    """Equal for predictors that give the same outputs, on any machine."""
    patch: PatchSpec
    output_size: int
    runner: Runner | None
    training_card: Card | None
    """The card that lists the training images, if the outputs depend on any."""
    target: Target = CPU
    """Where its networks and the cell detector run in this process."""
    worker_device: str = "cpu"
    """The device on which a worker of a cluster runs it."""
    sampler: MapSampler | None = None
    """If set, `predict` takes the features that this samples for each cell, instead of patches."""

    @property
    def provider(self) -> str:
        return CPU_PROVIDER if self.target.device == "cpu" else CUDA_PROVIDER

    @property
    def precision(self) -> str:
        return "float32" if self.target.precision == "auto" else self.target.precision

    @property
    def worker_target(self) -> Target:
        """Every worker computes in the precision of this process, which is the one that results record."""
        if self.target.is_int8:
            return self.target
        may_choose_float16 = self.worker_device != "cpu" and self.target.precision == "auto"
        return Target(self.worker_device, "float32" if may_choose_float16 else self.target.precision)

    @property
    def pixel_layout(self) -> PixelLayout | None:
        return self.training_card.pixel_layout if self.training_card else None

    @property
    def constant_output(self) -> NDArray[np.float32] | None:
        """The output for every patch, if it does not depend on the pixels. No patch is then cut."""
        return None

    def predict_maps(self, windows: np.ndarray) -> list[NDArray[np.float32]]:
        """Return each output of a pixel model for `[N, H, W, 3]` `windows`, the probabilities first."""
        assert self.runner
        maps = self.runner.run_patches(windows)
        if not np.isfinite(maps[0]).all():
            raise HistozooError(f"{self.name} returns NaN for some pixels. Train the model again.")
        return maps

    @abstractmethod
    def predict(self, patches: np.ndarray) -> NDArray[np.float32]:
        """Return `[N, output_size]` values for `[N, H, W, C]` patches. NaN in column 0 is reserved for unread ones."""


@dataclass(frozen=True, kw_only=True)
class ClassPredictor(Predictor):
    """Each output row has the class probabilities, the out-of-distribution score, and the aggregator's evidence."""

    class_names: list[str]
    colours: list[Colour]
    ood_threshold: float | None = None
    model: Model | None = None
    """None if there is one class and nothing was trained."""

    @classmethod
    def from_model(cls, model: Model, worker_device: str = "cpu") -> Self:
        card = model.card
        return cls(
            name=model.name,
            digest=model.sha256,
            patch=card.patch,
            output_size=len(card.class_names) + 1 + card.evidence_size,
            runner=model.runner,
            training_card=card,
            target=model.target,
            worker_device=worker_device,
            sampler=MapSampler.from_card(card, model.target),
            class_names=card.class_names,
            colours=card.colours,
            ood_threshold=card.unfamiliarity_threshold,
            model=model,
        )

    @property
    def excluded_classes(self) -> list[str]:
        return self.model.card.excluded_classes if self.model else []

    @property
    def constant_output(self) -> NDArray[np.float32] | None:
        if len(self.class_names) > 1 or self.ood_threshold:
            return None
        output = np.full(self.output_size, np.nan, np.float32)
        output[0] = 1
        return output

    def predict(self, patches: np.ndarray) -> NDArray[np.float32]:
        assert self.model
        probabilities, ood_scores, evidence = self.model.score(patches)
        return np.column_stack([probabilities, ood_scores, evidence[:, : self.model.card.evidence_size]])

    def split_outputs(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return views of `outputs`: `[N, classes]` probabilities, `[N]` scores, and `[N, evidence_size]` evidence."""
        class_count = len(self.class_names)
        return outputs[:, :class_count], outputs[:, class_count], outputs[:, class_count + 1 :]

    def __reduce__(self) -> tuple[Any, ...]:
        if self.model is None:
            return partial(type(self), **vars(self)), ()
        return _load_on_worker, (self.model.path.absolute(), self.digest, self.worker_target)


class UnsharedFileError(HistozooError):
    @classmethod
    def from_path(cls, path: Path) -> Self:
        return cls(f"A worker does not see the same {path} as this machine. Put it on a drive that all of them share.")


@lru_cache(2)
def _load_on_worker(path: Path, sha256: str, target: Target) -> ClassPredictor:
    model = open_model(path, target) if path.exists() else None
    if model is None or model.sha256 != sha256:
        raise UnsharedFileError.from_path(path)
    return ClassPredictor.from_model(model, target.device)
