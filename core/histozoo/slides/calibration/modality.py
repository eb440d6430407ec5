"""Estimation of an image's modality and bit depth from a sample of its values, if its metadata states neither."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce

import numpy as np

from histozoo.slides.raw_image import RawLevel
from histozoo.slides.slide import TileDecodeError

MAX_READ_PIXELS = 2**22
TARGET_SAMPLE_PIXELS = 2**18
QUICK_CHECK_STRIDE = 61  # most images are clearly bright, which a sparse subsample is enough to show
CAMERA_BIT_DEPTHS = (8, 10, 12, 14, 16)
# Fractions of the white level.
MIN_EXPOSED_LEVEL = 0.8
BACKGROUND_LEVEL = 0.96
# Fractions of the brightest values.
MAX_DARK_BACKGROUND = 0.35
MAX_BLACK_BACKGROUND = 0.08
MAX_DIM_LEVEL = 0.31
NEGLIGIBLE_LEVEL = 0.03
WINDOW_SIZE = 1024
# Limits for an illuminated field of view inside a black rim.
MIN_LIT_FRACTION = 0.05
MIN_LIT_LEVEL = 0.2
MIN_LIT_MEDIAN = 0.45
MIN_LIT_CHANNEL_RATIO = 0.3
# Limits for bright spots on a grey background.
MIN_SPOT_CONTRAST = 5
MIN_BACKGROUND_CHANNEL_RATIO = 0.8
MIN_OVERLAY_LEVEL = 0.97
MIN_SKEW = 3
MIN_FAINT_RISE = 0.1
MIN_GREY_BACKGROUND = 0.2
# The spread of the background, as a fraction of the signal above it.
STRICT_MAX_SPREAD = 0.06
LENIENT_MAX_SPREAD = 0.2


def sample_values(level: RawLevel, read_tile: Callable[[int, int], np.ndarray | None]) -> np.ndarray:
    """Return `[pixels, samples]` from random tiles of `level`. The array is empty if no tile can be read."""
    pixel_count = min(math.prod(level.size), _count_sampled_tiles(level) * math.prod(level.tile_size))
    step = max(math.isqrt(pixel_count // TARGET_SAMPLE_PIXELS), 1)
    parts = []
    for index, tile in _sample_tiles(level, read_tile):
        subsample = tile[::step, ::step]
        parts.append(
            subsample[level.get_scanned_mask(*index)[::step, ::step]]
            if level.get_scanned_mask
            else _flatten_pixels(subsample)
        )
    return np.concatenate(parts) if parts else np.empty((0, 1), np.uint8)


def sample_window(level: RawLevel, read_tile: Callable[[int, int], np.ndarray | None]) -> np.ndarray | None:
    """Return `[H, W, samples]` of the sampled tile with the highest contrast, reduced to at most `WINDOW_SIZE`."""
    tiles = [tile for _, tile in _sample_tiles(level, read_tile)]
    if not tiles:
        return None
    tile = max(tiles, key=lambda candidate: candidate[::8, ::8].std(axis=(0, 1)).sum())
    step = math.ceil(max(tile.shape[:2]) / WINDOW_SIZE)
    return tile[::step, ::step]


def _sample_tiles(
    level: RawLevel, read_tile: Callable[[int, int], np.ndarray | None]
) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    row_count, column_count = level.grid_shape
    generator = np.random.default_rng(0)
    for flat_index in generator.choice(row_count * column_count, _count_sampled_tiles(level), replace=False).tolist():
        row, column = divmod(flat_index, column_count)
        with suppress(TileDecodeError):  # reported later, when the run reads the tile
            tile = read_tile(row, column)
            if tile is not None:
                yield (row, column), tile


def _count_sampled_tiles(level: RawLevel) -> int:
    return min(math.prod(level.grid_shape), max(MAX_READ_PIXELS // math.prod(level.tile_size), 1))


def _flatten_pixels(pixels: np.ndarray) -> np.ndarray:
    return pixels.reshape(-1, *pixels.shape[2:])


def estimate_white_level(values: np.ndarray) -> float:
    """Estimate the stored value of white from the background in `values`.

    If the background nearly fills a camera's range, white is that range's maximum, so that all such images agree.
    """
    background_level = float(np.percentile(values, 99.9, axis=0).max()) if len(values) else 0
    if not background_level:
        return 2**16 - 1
    for bits in CAMERA_BIT_DEPTHS:
        max_value: int = 2**bits - 1
        if MIN_EXPOSED_LEVEL * max_value <= background_level <= max_value:
            return max_value
    return background_level / BACKGROUND_LEVEL


def is_grey(values: np.ndarray) -> bool:
    max_spread = NEGLIGIBLE_LEVEL * values.max(initial=0)
    return all(
        (_reduce_samples(np.maximum, part) - _reduce_samples(np.minimum, part)).max(initial=0) <= max_spread
        for part in (values[::QUICK_CHECK_STRIDE], values)
    )


def has_dark_background(values: np.ndarray, is_colour: bool, is_strict: bool = False) -> bool:
    """Return whether `values` are bright objects on a uniform dark background, as in fluorescence.

    `is_strict` requires stronger evidence.
    """
    if not len(values) or np.median(values[::QUICK_CHECK_STRIDE]) > (1 - MAX_DARK_BACKGROUND) * _get_max_value(values):
        return False
    values = values.clip(0)  # unmixing leaves negative noise
    intensities = _reduce_samples(np.maximum, values)
    low_level, background_level, median_level, high_level = _compute_percentiles(intensities, [1, 25, 50, 99.99])
    # Dense stain with a few gaps is dark too, but less uniform. It is rarely stored as greyscale of over 8 bits.
    is_high_bit_grey = values.itemsize > 1 and not is_colour
    is_likely_fluorescence = background_level < MAX_BLACK_BACKGROUND * high_level or is_high_bit_grey
    max_spread = LENIENT_MAX_SPREAD if is_likely_fluorescence else STRICT_MAX_SPREAD
    is_uniform = background_level - low_level < max_spread * (high_level - background_level)
    is_dark = background_level < MAX_DARK_BACKGROUND * high_level and is_uniform
    is_monochrome = not is_colour or is_grey(values)
    # Stained tissue on a black background also looks like bright spots.
    can_be_grey = is_monochrome or median_level >= MIN_GREY_BACKGROUND * high_level
    if can_be_grey and _has_spots_on_grey(values, intensities, is_strict):
        return True
    if is_monochrome:
        is_dark &= is_likely_fluorescence or not is_strict
        # A camera's offset can raise the background far above zero.
        min_signal = max((median_level - low_level) / STRICT_MAX_SPREAD, MAX_DARK_BACKGROUND * high_level)
        return is_dark or high_level - median_level > min_signal
    # No stain absorbs all of one colour in every pixel.
    if (
        background_level < high_level / 2
        and _compute_percentiles(_reduce_samples(np.minimum, values), [99.99])[0] < NEGLIGIBLE_LEVEL * high_level
    ):
        return True
    # Black padding around stained tissue is dark too, but the tissue is then bright throughout.
    lit_intensities = intensities[intensities > NEGLIGIBLE_LEVEL * high_level]
    return bool(
        is_dark
        and np.median(lit_intensities) < MAX_DIM_LEVEL * high_level
        and not _has_lit_field(values, intensities, high_level)
    )


def _get_max_value(values: np.ndarray) -> float:
    return np.iinfo(values.dtype).max if values.dtype.kind == "u" else math.inf


def _has_lit_field(values: np.ndarray, intensities: np.ndarray, high_level: float) -> bool:
    """Return whether the pixels above the background form a large, bright, pale area, as inside an eyepiece's rim."""
    is_lit = intensities > MIN_LIT_LEVEL * high_level
    if is_lit.mean() < MIN_LIT_FRACTION or np.median(intensities[is_lit]) < MIN_LIT_MEDIAN * high_level:
        return False
    min_channel = _reduce_samples(np.minimum, values[is_lit])
    channel_ratios = min_channel / intensities[is_lit]
    return bool(np.median(channel_ratios) > MIN_LIT_CHANNEL_RATIO)


def _has_spots_on_grey(values: np.ndarray, intensities: np.ndarray, is_strict: bool) -> bool:
    """Return whether spots are much brighter than a uniform grey background, which never happens in brightfield."""
    # Burnt-in text is pure white.
    unclipped_intensities = intensities[intensities < MIN_OVERLAY_LEVEL * _get_max_value(values)]
    if not len(unclipped_intensities):
        return False
    low_level, lower_quartile, median_level, upper_quartile, high_level = _compute_percentiles(
        unclipped_intensities, [0.1, 25, 50, 75, 99.9]
    )
    upper_tail = high_level - median_level
    lower_tail = median_level - low_level
    has_bright_spots = upper_tail > max(
        MIN_SPOT_CONTRAST * (upper_quartile - lower_quartile), lower_tail, MAX_DARK_BACKGROUND * median_level
    )
    has_faint_spots = upper_tail > max(
        MIN_SKEW * lower_tail, 2 * (upper_quartile - median_level), MIN_FAINT_RISE * median_level
    )
    has_spots = (has_bright_spots and has_faint_spots) if is_strict else (has_bright_spots or has_faint_spots)
    if not has_spots:
        return False
    return bool(np.median(_reduce_samples(np.minimum, values)) >= MIN_BACKGROUND_CHANNEL_RATIO * median_level)


def _reduce_samples(ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Reduce `[pixels, samples]` over the samples. NumPy's own reduction over so short an axis is 50 times slower."""
    return reduce(ufunc, values.T)


def _compute_percentiles(values: np.ndarray, percents: list[float]) -> list[float]:
    """Return the percentiles of `values`. For integers, a radix sort is faster than NumPy's selection."""
    sorted_values = np.sort(values, kind="stable")
    ranks = np.multiply(percents, (len(values) - 1) / 100)
    lower_values, upper_values = (
        sorted_values[round_ranks(ranks).astype(int)].astype(float) for round_ranks in (np.floor, np.ceil)
    )
    return (lower_values + (upper_values - lower_values) * (ranks % 1)).tolist()
