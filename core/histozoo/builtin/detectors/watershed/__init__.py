"""The watershed cell detector and its settings. Slow imports are deferred until first use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BeforeValidator, Field

from histozoo.contract.components import CellDetector

if TYPE_CHECKING:
    import numpy as np

STAIN_ALIASES = {
    "hematoxylin": "haematoxylin",
    "h&e": "haematoxylin",
    "he": "haematoxylin",
    "h-dab": "both",
    "hdab": "both",
}
Stain = Annotated[
    Literal["auto", "haematoxylin", "dab", "both", "nissl"],
    BeforeValidator(lambda name: STAIN_ALIASES.get(str(name).lower(), str(name).lower())),
]


class Watershed(CellDetector):
    """Colour deconvolution, a local threshold, and watershed segmentation from the centres of round objects."""

    name = "watershed"
    pixels_across = 28 / 3
    margin = 128

    stain: Stain = "auto"
    """The stain of the cells: haematoxylin, dab, both (DAB with a haematoxylin counterstain) or nissl."""
    sensitivity: Annotated[float, Field(ge=0.5, le=2)] = 1
    """Values above 1 also detect fainter and less regular cells, and values below 1 only the clearest."""

    def settled(self, samples: Sequence[np.ndarray], mpp: float | None) -> Self:
        from histozoo.builtin.detectors.watershed import segmentation, stains

        stain = stains.detect_stain(samples) if self.stain == "auto" else self.stain
        diameter = self.diameter
        if diameter == "auto":
            profile = stains.STAIN_PROFILES[stain]
            diameter = f"{profile.diameter_um}um" if mpp else f"{segmentation.estimate_diameter_px(samples, profile)}px"
        return self.model_copy(update={"stain": stain, "diameter": diameter})

    def label(self, pixels: np.ndarray) -> np.ndarray:
        from histozoo.builtin.detectors.watershed import segmentation, stains

        return segmentation.label_cells(pixels, stains.STAIN_PROFILES[self.stain], self.sensitivity)
