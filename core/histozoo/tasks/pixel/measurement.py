"""The windows of a model that measures a stain."""

import numpy as np
from PIL import Image

from histozoo.model.card import PixelLayout
from histozoo.slides.calibration.image import REFERENCE_LEVEL, REFERENCE_WHITE, CalibratedSlide
from histozoo.slides.calibration.white_point import compute_gains
from histozoo.tasks.pixel.grid import WindowGrid
from histozoo.utils.geometry import PatchSpec

MIN_BACKGROUND_LEVEL = 0.89 * REFERENCE_LEVEL  # an optical density of 0.05


class MeasurementGrid(WindowGrid):
    """Its windows are float32: white-balanced brightfield, or the stored values of a fluorescence channel."""

    slide: CalibratedSlide
    measures_stain = True

    def __init__(
        self, slide: CalibratedSlide, patch: PatchSpec, field_size: tuple[float, float], layout: PixelLayout
    ) -> None:
        super().__init__(slide, patch, field_size, layout)
        if slide.glow:
            self._source_level = slide.glow.values[slide.levels.index(self.level)]
            self._source_level.reserve_cache(int(self._window_size[0]))

    def extract_window(self, top: int, left: int) -> np.ndarray:
        window = super().extract_window(top, left)
        if self.slide.glow:
            return np.broadcast_to(window.astype(np.float32), (*window.shape[:2], 3))
        gains = compute_gains(self.slide.calibration.white_point, REFERENCE_WHITE).astype(np.float32)
        # The channels come first in memory, as the graph takes them.
        return np.multiply(window.transpose(2, 0, 1), gains[:, None, None], order="C").transpose(1, 2, 0)

    def _resample(self, pixels: np.ndarray, box: tuple[float, float, float, float]) -> np.ndarray:
        """Average the pixels: Lanczos ringing would cross a threshold next to strong stain."""
        image = Image.fromarray(pixels[..., 0].astype(np.float32) if self.slide.glow else pixels)
        factor = round(self._scale[0])
        if (self._scale == factor).all():  # the same result, several times as fast
            left, top, right, bottom = map(round, box)
            return np.atleast_3d(image.reduce(factor, (left, top, right, bottom)))
        return np.atleast_3d(image.resize(self.patch.size, Image.Resampling.BOX, box))
