"""The background level and the intensity range of each fluorescence channel."""

from collections.abc import Sequence

import numpy as np

from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import Channel, Fluorescence

# A smaller range would make the noise of an empty field look like cells. The first minimum is a multiple of the
# noise's spread, and the second is in stored intensity levels.
MIN_RANGE_TO_NOISE = 50
MIN_RANGE_LEVELS = 12
MIN_SIGNAL_TO_NOISE = 10
NOISE_CORRELATION_PX = 4  # after compression or smoothing, the noise of closer pixels is correlated
MIN_SECOND_LEVEL_FRACTION = 0.25
MIN_SIGNAL_PIXELS = 10
SAFE_RANGE_LEVELS = 24
# JPEG turns faint noise into flat blocks, whose spread cannot be measured.
MAX_ARTEFACT_LEVELS = 2.5
EMPTY_RANGE_LEVELS = 100


def estimate_ranges(names: Sequence[str], samples: Sequence[np.ndarray], bits: int | None) -> Fluorescence:
    """Estimate the ranges from `[pixels, channels]` `samples` of one or more levels. They scale with the values."""
    channels = []
    for index, name in enumerate(names):
        ranges = [_estimate_range(sample[:, index]) for sample in samples if len(sample)] or [(0, MIN_RANGE_LEVELS)]
        low, high = max(ranges, key=lambda limits: limits[1] - limits[0])
        channels.append(Channel(name=name, dark=float(f"{low:.6g}"), bright=float(f"{high:.6g}")))
    return Fluorescence(channels=tuple(channels), bits=bits)


def _estimate_range(raw_values: np.ndarray) -> tuple[float, float]:
    values = raw_values.astype(float)
    low, quartile, median, high = np.percentile(values, [5, 25, 50, 99.8]).tolist()
    # Both terms estimate the spread of the noise. Uneven background inflates the first, and fine texture the second.
    noise = min(quartile - low, float(np.median(abs(values - np.roll(values, NOISE_CORRELATION_PX)))))
    min_range = MIN_RANGE_LEVELS if raw_values.dtype.kind == "u" else 1e-3 * max(abs(high), 1e-6)
    # A few cells cover too little of the field to affect a percentile of all pixels.
    signal = values[values > median + max(MIN_SIGNAL_TO_NOISE * noise, min_range / 4)]
    if len(signal) >= MIN_SIGNAL_PIXELS:
        high = max(high, float(np.percentile(signal, 90)))
    if raw_values.dtype.kind == "u":
        # Rounding turns a dim, uniform background into regions of two levels, which must not look like cells.
        low += 1 if np.mean(values == low + 1) > MIN_SECOND_LEVEL_FRACTION else 0.5
        is_empty = high - low <= MAX_ARTEFACT_LEVELS
        min_range = EMPTY_RANGE_LEVELS if is_empty else float(np.clip(2.5 * (high - low), min_range, SAFE_RANGE_LEVELS))
    return low, max(high, low + MIN_RANGE_TO_NOISE * noise, low + min_range)


def parse_ranges(names: Sequence[str], limits: Sequence[float], bits: int | None) -> Fluorescence:
    """Convert `limits`, the values of `--intensity-range`, to a range for each of `names`."""
    if len(limits) not in (2, 2 * len(names)):
        raise HistozooError(f"--intensity-range needs one pair of values, or one for each of {', '.join(names)}.")
    pairs = np.resize(limits, (len(names), 2)).tolist()
    channels = (Channel(name=name, dark=low, bright=high) for name, (low, high) in zip(names, pairs, strict=True))
    return Fluorescence(channels=tuple(channels), bits=bits)


def match_exposure(model: Fluorescence, image: Fluorescence) -> Fluorescence:
    """Scale the ranges of `model` by the exposure of the first channel of `image`, so absent markers stay absent."""
    exposure = (image.channels[0].bright - image.channels[0].dark) / (model.channels[0].bright - model.channels[0].dark)
    channels = (
        Channel(
            name=model_channel.name,
            dark=image_channel.dark,
            bright=image_channel.dark + exposure * (model_channel.bright - model_channel.dark),
        )
        for model_channel, image_channel in zip(model.channels, image.channels, strict=True)
    )
    return Fluorescence(channels=tuple(channels), bits=image.bits)


def pool_ranges(ranges: Sequence[Fluorescence]) -> Fluorescence:
    """Combine the `ranges` of the training images that have the most common set of channels into a model's ranges."""
    reference = max(ranges, key=lambda candidate: sum(other.names == candidate.names for other in ranges))
    matching_ranges = [image.to_bit_depth(reference.bits) for image in ranges if image.names == reference.names]
    # Favour the brighter images, so that a marker that some animals lack does not saturate in the others.
    channels = (
        Channel(
            name=group[0].name,
            dark=float(np.median([channel.dark for channel in group])),
            bright=float(np.percentile([channel.bright for channel in group], 75)),
        )
        for group in zip(*(image.channels for image in matching_ranges), strict=True)
    )
    return Fluorescence(channels=tuple(channels), bits=reference.bits)
