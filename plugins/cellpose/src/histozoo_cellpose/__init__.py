"""Cellpose as a cell detector. Every histozoo command imports this module, so Cellpose is imported on first use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from histozoo import CellDetector, hookimpl
from pydantic import Field, model_validator

from histozoo_cellpose.weights import compute_local_digest

if TYPE_CHECKING:
    import numpy as np

HISTOZOO_CONTRACT = 1
PERCENTILES = (1, 99)  # Cellpose maps them to 0 and 1
MIN_INTENSITY_RANGE = 32  # so that the noise of an almost blank image is not stretched to full contrast


class Cellpose(CellDetector):
    """Cellpose-SAM, a large pretrained network for cells and nuclei of any shape. It is slow without a GPU."""

    name = "cellpose"
    pixels_across = 30
    margin = 256  # the network attends to the whole of a tile of this size
    credit = "Pachitariu, Rariden and Stringer (2025). Cellpose-SAM. bioRxiv. doi:10.1101/2025.04.28.651001"

    weights: str = "cpsam_v2"
    """One of Cellpose's pretrained models, cpsam_v2 or cpsam, or the path of one that you trained in Cellpose 4."""
    weights_sha256: str = ""
    """The hash of a file of weights. It is filled in, so that results and models are tied to the file's contents."""
    flow_threshold: float = Field(0.4, ge=0)
    """The maximum flow error of a cell. Higher values keep more irregular cells, and 0 keeps all."""
    cellprob_threshold: float = 0
    """The minimum logit of a cell's pixels. Lower values give more and larger cells."""
    intensity_ranges: tuple[tuple[float, float], ...] = ()
    """The values of red, green and blue that are mapped to 0 and 1. By default the image's 1st and 99th percentiles."""
    gpu: bool = True
    """Use a GPU if torch finds one."""

    @model_validator(mode="before")
    @classmethod
    def _record_weights_digest(cls, settings: dict[str, Any]) -> dict[str, Any]:
        digest = compute_local_digest(str(settings.get("weights", "")), settings.get("weights_sha256"))
        return settings | {"weights_sha256": digest} if digest else settings

    def settled(self, samples: Sequence[np.ndarray], mpp: float | None) -> Self:
        """Fix the normalisation for the whole image. Cellpose would estimate it in each block, which leaves seams."""
        import numpy as np

        detector = super().settled(samples, mpp)
        if self.intensity_ranges:
            return detector
        lows, highs = np.percentile(np.concatenate([sample.reshape(-1, 3) for sample in samples]), PERCENTILES, axis=0)
        ranges = zip(np.minimum(lows, highs - MIN_INTENSITY_RANGE).tolist(), highs.tolist(), strict=True)
        return detector.model_copy(update={"intensity_ranges": tuple(ranges)})

    def label(self, pixels: np.ndarray) -> np.ndarray:
        from histozoo_cellpose.network import load_model

        model = load_model(self.weights, self.weights_sha256, self.gpu)
        # histozoo has already resampled the block to `pixels_across`, so Cellpose gets no diameter.
        labels, _, _ = model.eval(
            pixels,
            channel_axis=2,
            batch_size=8 if model.gpu else 1,
            normalize={"lowhigh": self.intensity_ranges or None},
            flow_threshold=self.flow_threshold,
            cellprob_threshold=self.cellprob_threshold,
        )
        return labels.reshape(pixels.shape[:2]).astype("int32")


@hookimpl
def histozoo_detectors() -> list[type[CellDetector]]:
    return [Cellpose]
