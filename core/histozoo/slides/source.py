"""Reading a raw image at the requested z-plane, and detection of its modality."""

import math
from functools import cached_property

import numpy as np

from histozoo.slides.calibration.channels import NUCLEAR_DYE_PATTERN
from histozoo.slides.calibration.modality import has_dark_background, sample_values
from histozoo.slides.formats.pixels import to_rgb
from histozoo.slides.formats.validation import are_rgb_names, describe_stack
from histozoo.slides.raw_image import RawImage, RawLevel
from histozoo.slides.read_options import ReadOptions
from histozoo.slides.slide import Level, Pixels
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import Modality

MAX_PHOTO_PIXELS = 10**8  # plain RGB that is larger, or has a pyramid, is brightfield from a scanner
MIN_BRIGHTFIELD_MEDIAN = 80  # in 8-bit levels


class ImageSource:
    """A raw image at the z-planes that the options select."""

    def __init__(self, raw_image: RawImage, options: ReadOptions) -> None:
        self.raw_image = raw_image
        self.options = options
        self.channel_indices = range(len(raw_image.channel_names))
        self.z_indices = _select_z_indices(raw_image, options)
        self.significant_bits: int | None
        if raw_image.stored_bits == 8:
            self.significant_bits = 8
        elif raw_image.stored_bits == 32:
            self.significant_bits = None
        else:
            # Writers state 16 bits when the true bit depth is unknown.
            self.significant_bits = options.bits or (
                raw_image.significant_bits if raw_image.significant_bits != 16 else None
            )
        self.is_photo = raw_image.is_colour and len(raw_image.channel_names) == 1
        self._sampled_tiles: dict[tuple[int, int], np.ndarray | None] = {}

    def read_tile(self, level: RawLevel, row: int, column: int) -> np.ndarray | None:
        """Read all channels of a tile, or return None if it was not scanned."""
        if level is self.raw_image.levels[-1]:
            tile = self._sampled_tiles.pop((row, column), None)
            if tile is not None:
                return tile
        return self.raw_image.read_tile(level, row, column, self.z_indices, self.channel_indices)

    def render_rgb(self, white_level: float) -> list[Level]:
        """Return the levels as 8-bit RGB, mapping the stored value `white_level` to 255."""

        def render_level(level: RawLevel) -> Level:
            def decode(row: int, column: int) -> Pixels:
                samples = self.read_tile(level, row, column)
                if samples is None:
                    return np.full((*level.tile_size, 3), 255, np.uint8)
                return fill_gaps(to_rgb(samples, white_level, self.raw_image.is_premultiplied), level, row, column, 255)

            return Level(level.size, level.tile_size, decode)

        return list(map(render_level, self.raw_image.levels))

    @cached_property
    def sampled_values(self) -> np.ndarray:
        """A `[pixels, samples]` sample of the smallest level, without transparent pixels."""
        level = self.raw_image.levels[-1]

        def read_and_cache_tile(row: int, column: int) -> np.ndarray | None:
            tile = self.read_tile(level, row, column)
            self._sampled_tiles[row, column] = tile  # so that it is decoded only once
            return tile

        values = sample_values(level, read_and_cache_tile)
        if len(self.raw_image.channel_names) == 1 and values.shape[1] in (2, 4):
            return values[values[:, -1] > 0, :-1]
        return values

    def find_modality(self) -> tuple[Modality, str]:
        """Return the modality and its source."""
        raw_image = self.raw_image
        options = self.options
        names = raw_image.channel_names
        if options.modality:
            return options.modality, "option"
        if options.channels or options.intensity_range:
            return "fluorescence", "option"
        has_dyes = not are_rgb_names(names) if len(names) > 1 else NUCLEAR_DYE_PATTERN.search(names[0])
        if raw_image.is_fluorescence or has_dyes:
            return "fluorescence", "metadata"
        if options.cached_calibration:
            return options.cached_calibration.modality, options.cached_calibration.modality_source
        is_plain_image = raw_image.stored_bits == 8 and len(names) == 1
        is_from_scanner = self.is_photo and (
            len(raw_image.levels) > 1 or math.prod(raw_image.levels[0].size) > MAX_PHOTO_PIXELS
        )
        if (
            is_plain_image
            and options.model_modality != "fluorescence"
            and (is_from_scanner or not options.should_detect_modality)
        ):
            return "brightfield", "default"
        return "fluorescence" if self._has_fluorescence_pixels() else "brightfield", "estimated"

    def _has_fluorescence_pixels(self) -> bool:
        raw_image = self.raw_image
        expected_modality = self.options.model_modality
        is_colour = self.is_photo or (len(raw_image.channel_names) == 3 and len(raw_image.levels) > 1)
        if has_dark_background(self.sampled_values, is_colour, is_strict=expected_modality == "brightfield"):
            return True
        # A fluorescence image without cells has no bright pixels.
        if raw_image.stored_bits == 8:
            return expected_modality == "fluorescence" and bool(
                len(self.sampled_values) and np.median(self.sampled_values) < MIN_BRIGHTFIELD_MEDIAN
            )
        return expected_modality == "fluorescence" and not self.is_photo


def _select_z_indices(raw_image: RawImage, options: ReadOptions) -> range:
    if raw_image.z_count == 1 or options.plane == "max":
        return range(raw_image.z_count)
    if options.plane is None or options.plane > raw_image.z_count:
        sizes = {"depth": raw_image.z_count}
        if len(raw_image.channel_names) > 1:
            sizes["channel"] = len(raw_image.channel_names)
        raise HistozooError(
            f"{raw_image.path} contains {describe_stack(sizes, raw_image.channel_names)}. Choose a z-plane from 1 to "
            f"{raw_image.z_count} with --plane, or the maximum projection with --plane max."
        )
    return range(options.plane - 1, options.plane)


def fill_gaps(pixels: Pixels, level: RawLevel, row: int, column: int, fill_value: int) -> Pixels:
    """Return the `pixels` of a tile with `fill_value` in the gaps of a mosaic."""
    if not level.get_scanned_mask:
        return pixels
    return np.where(level.get_scanned_mask(row, column)[..., None], pixels, np.uint8(fill_value))
