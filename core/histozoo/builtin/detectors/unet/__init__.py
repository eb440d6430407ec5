"""The pretrained U-Net cell detector and its settings. Slow imports are deferred until first use."""

import logging
import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field

from histozoo.builtin.detectors.watershed import Stain
from histozoo.cells.maps import MapDetector

if TYPE_CHECKING:
    import numpy as np
    from onnx import ModelProto

    from histozoo.contract.fitting import FitContext, MarkedImage

WEIGHTS_PATH = Path(__file__).with_name("detector.onnx")
DEFAULT_DIAMETER_PX = 32
LOGITS_PER_SENSITIVITY = 3
MIN_FINE_TUNING_CELL_COUNT = 10
MAX_SPARSE_IMAGE_COUNT = 24  # enough to fit one threshold
MAX_MATCH_DISTANCE_UM = 3

logger = logging.getLogger(__name__)


class Unet(MapDetector):
    """A small pretrained network that segments cells, and can be fine-tuned on your annotations."""

    name = "unet"
    credit = (
        "The cell detector was pretrained on NuInsSeg (Mahbod et al., Sci. Data 11:295, 2024; CC BY 4.0), TNBC (Naylor "
        "et al., IEEE Trans. Med. Imaging 38:448, 2019; CC BY 4.0), the 2018 Data Science Bowl (Caicedo et al., "
        "Nat. Methods 16:1247, 2019; CC0), PUMA (Schuiveling et al., GigaScience giaf011, 2025; CC0), BRCA-M2C "
        "(Abousamra et al., ICCV 2021; BSD-3-Clause), BitDepth (Mahbod et al., Diagnostics 11:967, 2021; Apache-2.0) "
        "and EndoNuke (Naumov et al., Data 7:75, 2022; CC BY 4.0), and on model-labelled images from Kather et al. "
        "(Sci. Rep. 6:27988, 2016; CC BY 4.0), EndoNuke and the OpenSlide test data."
    )

    stain: Stain = "auto"
    """dab keeps only brown cells, and haematoxylin only the other cells. both, nissl and auto keep all cells."""
    sensitivity: Annotated[float, Field(ge=0.5, le=2)] = 1
    """Values above 1 also detect fainter and less regular cells, and values below 1 only the clearest."""
    steps: Annotated[int, Field(ge=0, le=100_000)] | Literal["auto"] = "auto"
    """The maximum number of fine-tuning steps. auto scales it with the annotations, and 0 only fits the thresholds."""

    def settled(self, samples: Sequence[np.ndarray], mpp: float | None) -> Self:
        if self.diameter != "auto":
            return self
        from histozoo.builtin.detectors.unet.scale import estimate_diameter_px, estimate_diameter_um

        if mpp:
            diameter = f"{estimate_diameter_um(self.maps, samples, mpp):.2g}um"
        else:
            diameter = f"{estimate_diameter_px(self.maps, samples) or DEFAULT_DIAMETER_PX:.0f}px"
        return self.model_copy(update={"diameter": diameter})

    def graph(self) -> ModelProto | bytes:
        is_default = self.sensitivity == 1 and self.stain not in ("dab", "haematoxylin")
        return WEIGHTS_PATH.read_bytes() if is_default else self._build_adjusted_graph(WEIGHTS_PATH.read_bytes())

    def fit(self, images: Sequence[MarkedImage], context: FitContext) -> ModelProto:
        from histozoo.builtin.detectors.unet.selection import CandidateSelector, predict_maps
        from histozoo.builtin.detectors.unet.thresholds import MAX_MATCH_DISTANCE_PX, fit_sparse_centre_shift
        from histozoo.builtin.detectors.unet.validation import count_cells, make_splits

        weights = WEIGHTS_PATH.read_bytes()
        if count_cells(images) < MIN_FINE_TUNING_CELL_COUNT:
            images = images[:: len(images) // MAX_SPARSE_IMAGE_COUNT + 1]
            centre_shift = fit_sparse_centre_shift(images, predict_maps(weights, self.stain, images))
            graph = self._build_adjusted_graph(weights, centre_shift)
            graph.doc_string = (
                f"The pretrained weights are kept{', with a lower threshold for faint cells' * bool(centre_shift)}. "
                f"Fine-tuning needs at least {MIN_FINE_TUNING_CELL_COUNT} cells in fully annotated images or regions."
            )
            return graph
        max_distance_px: float = MAX_MATCH_DISTANCE_PX
        if self.diameter.endswith("um"):
            max_distance_px = MAX_MATCH_DISTANCE_UM * self.pixels_across / float(self.diameter.removesuffix("um"))
        selector = CandidateSelector(weights, self.stain, make_splits(images, context.seed), max_distance_px)
        step_count = selector.choose_step_count() if self.steps == "auto" else self.steps
        if step_count and not find_spec("torch"):
            logger.warning(
                "Your annotations set only the detector's thresholds. To fine-tune it, run: pip install '.[teach]'"
            )
            step_count = 0
        candidate, report = selector.select_candidate(step_count, context)
        graph = self._build_adjusted_graph(candidate.weights, *candidate.shifts)
        graph.doc_string = report
        return graph

    def _build_adjusted_graph(self, weights: bytes, centre_shift: float = 0, inside_shift: float = 0) -> ModelProto:
        from histozoo.builtin.detectors.unet.graph_editing import build_adjusted_graph

        return build_adjusted_graph(
            weights, self.stain, centre_shift + LOGITS_PER_SENSITIVITY * math.log(self.sensitivity), inside_shift
        )
