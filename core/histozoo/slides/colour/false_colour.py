"""False-colour rendering of fluorescence, as model input and for display."""

import numpy as np

from histozoo.slides.slide import Pixels
from histozoo.utils.geometry import Fluorescence

# Optical densities of haematoxylin, DAB and eosin. Detectors and pretrained extractors expect these stains.
STAIN_DENSITIES = np.array([[0.65, 0.70, 0.29], [0.27, 0.57, 0.78], [0.07, 0.99, 0.11]], np.float32)
STAIN_STRENGTH = 1.35
BACKGROUND_DENSITY = 0.12 * STAIN_DENSITIES[0] + 0.2 * STAIN_DENSITIES[2]
MIN_NORMALISED_VALUE = -0.05
DISPLAY_COLOURS = np.array([[0, 0.35, 1], [0, 1, 0], [1, 0, 0]], np.float32)


def render_as_stains(values: np.ndarray, ranges: Fluorescence) -> Pixels:
    """Render each channel of `values` as a stain. Values above `bright` are not clipped, so they stay distinct."""
    channels = _normalise_channels(values, ranges)
    densities = sum(
        (channel * STAIN_STRENGTH * STAIN_DENSITIES[index] for index, channel in enumerate(channels)),
        BACKGROUND_DENSITY,
    )
    return np.rint(255 * np.exp(-densities)).astype(np.uint8)


def render_fluorescence(values: np.ndarray, ranges: Fluorescence) -> Pixels:
    """Render `values` bright on black: one channel in grey, or several in blue, green and red."""
    colours = DISPLAY_COLOURS if values.shape[2] > 1 else np.ones_like(DISPLAY_COLOURS)
    channels = _normalise_channels(values, ranges)
    coloured_channels = [channel.clip(0) * colours[index] for index, channel in enumerate(channels)]
    composite = np.sum(coloured_channels, axis=0)
    return np.rint(255 * composite.clip(0, 1)).astype(np.uint8)


def _normalise_channels(values: np.ndarray, ranges: Fluorescence) -> list[np.ndarray]:
    """Return `[H, W, 1]` for each channel, scaled so that its intensity range runs from 0 to 1."""
    planes = []
    for index, channel in enumerate(ranges.channels[: values.shape[2]]):
        signal = values[..., index, None] - np.float32(channel.dark)
        planes.append((signal / np.float32(channel.bright - channel.dark)).clip(MIN_NORMALISED_VALUE))
    return planes
