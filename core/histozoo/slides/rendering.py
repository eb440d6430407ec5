"""Rendering of a raw image as 8-bit RGB, which the rest of histozoo uses. Fluorescence is rendered as stains."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from histozoo.slides.calibration.channels import RGB_NAMES, choose_channels, make_unique_names
from histozoo.slides.calibration.intensity import estimate_ranges, match_exposure, parse_ranges
from histozoo.slides.calibration.modality import estimate_white_level, is_grey, sample_values, sample_window
from histozoo.slides.calibration.overlays import find_overlays, rasterize_overlays
from histozoo.slides.colour.false_colour import render_as_stains, render_fluorescence
from histozoo.slides.raw_image import RawImage, RawLevel
from histozoo.slides.read_options import ReadOptions
from histozoo.slides.slide import Box, FluorescenceData, Level, Pixels, Slide
from histozoo.slides.source import ImageSource, fill_gaps
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import Fluorescence

MAX_SAMPLED_DOWNSAMPLE = 4.1  # coarser pixels average a nucleus with its surroundings

type Renderer = Callable[[np.ndarray, Fluorescence], Pixels]


def render_slide(raw_image: RawImage, options: ReadOptions) -> Slide:
    source = ImageSource(raw_image, options)
    slide = Slide(
        raw_image.path,
        [],
        raw_image.mpp,
        raw_image.mpp_source if raw_image.mpp else None,
        raw_image.close,
        raw_image.related_paths,
        raw_image.icc_profile,
        raw_image.origin,
        raw_image.magnification,
    )
    modality, slide.modality_source = source.find_modality()
    if options.model_modality not in (None, modality):
        reason = _describe_modality_source(slide.modality_source, raw_image)
        raise HistozooError(
            f"{raw_image.path} is treated as {modality} ({reason}), but the model or its training images are "
            f"{options.model_modality}. Use a model of that modality, or correct it with --modality."
        )
    if modality == "fluorescence":
        return _render_fluorescence_slide(replace(slide, icc_profile=None), source)
    if len(raw_image.channel_names) not in (1, 3):
        raise HistozooError(
            f"{raw_image.path} has {len(raw_image.channel_names)} channels, but brightfield has one or three."
        )
    white_level: float
    if raw_image.stored_bits == 8:
        white_level = 255
    elif source.significant_bits:
        white_level = 2**source.significant_bits - 1
    else:
        white_level = estimate_white_level(source.sampled_values)
    return replace(slide, levels=source.render_rgb(white_level))


def _describe_modality_source(modality_source: str, raw_image: RawImage) -> str:
    if modality_source == "option":
        return "from your options"
    if modality_source == "metadata":
        names = ", ".join(filter(None, raw_image.channel_names))
        return f"from its metadata: {names}" if names else "from its metadata"
    return "from its pixels"


def _render_fluorescence_slide(slide: Slide, source: ImageSource) -> Slide:
    """Return `slide`, which has only metadata, with the selected channels scaled and rendered as stains."""
    raw_image = source.raw_image
    options = source.options
    channels = _SelectedChannels(source)
    is_plain_image = raw_image.stored_bits == 8 and len(raw_image.channel_names) == 1
    overlays = (
        find_overlays(replace(slide, levels=source.render_rgb(255)))
        if is_plain_image and not options.cached_calibration
        else []
    )
    ranges, range_source = channels.choose_ranges(overlays)

    def make_view(renderer: Renderer, view_ranges: Fluorescence, channel_count: int, fill_value: int) -> Slide:
        def decode(raw_level: RawLevel, level: Level, row: int, column: int) -> Pixels:
            tile = _read_tile(level, row, column)
            return fill_gaps(renderer(tile[..., :channel_count], view_ranges), raw_level, row, column, fill_value)

        pairs = zip(raw_image.levels, channels.levels, strict=True)
        levels = [Level(level.size, level.tile_size, partial(decode, raw_level, level)) for raw_level, level in pairs]
        return replace(slide, levels=levels)

    training_ranges = options.training_ranges
    channel_count = len(channels.names)
    classifier_ranges = ranges
    if training_ranges and range_source != "model":
        classifier_ranges = match_exposure(training_ranges, ranges)
    stain_view = make_view(render_as_stains, classifier_ranges, channel_count, fill_value=255)
    first_channel_view = make_view(render_as_stains, ranges, 1, fill_value=255) if channel_count > 1 else stain_view
    display_view = make_view(render_fluorescence, classifier_ranges, channel_count, fill_value=0)
    fluorescence_data = FluorescenceData(
        channels.names,
        ranges,
        channels.levels,
        first_channel_view,
        display_view,
        channels.nuclear_channel_source,
        range_source,
        overlays,
        channels.other_names,
        channels.other_level,
    )
    return replace(stain_view, glow=fluorescence_data)


class _SelectedChannels:
    """The selected fluorescence channels, with their stored values."""

    def __init__(self, source: ImageSource) -> None:
        self._source = source
        raw_image = source.raw_image
        options = source.options
        # The channels of a colour image are red, green and blue, unless it is grey or its metadata names one dye.
        if options.channels:
            are_colours_requested = bool(set(map(str.lower, options.channels)) & {*RGB_NAMES, "2", "3"})
        else:
            model_channels = options.fluorescence
            are_colours_requested = model_channels is not None and set(model_channels.names) <= set(RGB_NAMES)
        is_single_dye = raw_image.is_fluorescence and raw_image.channel_names[0]
        self._is_split_by_colour = source.is_photo and (
            are_colours_requested or not (is_single_dye or is_grey(source.sampled_values))
        )
        names = list(RGB_NAMES) if self._is_split_by_colour else make_unique_names(raw_image.channel_names)
        min_size = max(raw_image.levels[0].size) / MAX_SAMPLED_DOWNSAMPLE
        self._fine_level = next(level for level in reversed(raw_image.levels) if max(level.size) >= min_size)
        if options.cached_calibration and options.cached_calibration.channels:
            self._indices = [names.index(name) for name in options.cached_calibration.channels]
            self.nuclear_channel_source = str(options.cached_calibration.nuclear_channel_source)
        else:
            self._indices, self.nuclear_channel_source = choose_channels(
                raw_image.path, names, options, self._read_window
            )
        self.names = [names[index] for index in self._indices]
        self.levels = [self._make_level(level, self._indices) for level in raw_image.levels]
        other_indices = [index for index in range(len(names)) if index not in self._indices]
        self.other_names = [names[index] for index in other_indices]
        self.other_level = self._make_level(raw_image.levels[0], other_indices) if other_indices else None

    def choose_ranges(self, overlays: list[Box]) -> tuple[Fluorescence, str]:
        """Return the intensity ranges and their source."""
        raw_image = self._source.raw_image
        options = self._source.options
        bits = self._source.significant_bits
        if options.intensity_range:
            return parse_ranges(self.names, options.intensity_range, bits), "option"
        if (
            options.patch
            and options.training_ranges
            and (not options.patch.calibrated or options.is_tile(raw_image.levels[0].size))
        ):
            return options.training_ranges.to_bit_depth(bits), "model"
        if options.cached_calibration and options.cached_calibration.intensity_range:
            return parse_ranges(self.names, options.cached_calibration.intensity_range, bits), "estimated"
        samples = [
            sample_values(_exclude_overlays(raw_level, overlays), partial(_read_tile, level))
            for raw_level, level in zip(raw_image.levels, self.levels, strict=True)
            if raw_level is self._fine_level or raw_level is raw_image.levels[-1]
        ]
        return estimate_ranges(self.names, samples, bits), "estimated"

    def _read_window(self) -> np.ndarray | None:
        window = sample_window(self._fine_level, partial(self._source.read_tile, self._fine_level))
        return None if window is None else self._to_channels(window)

    def _to_channels(self, samples: np.ndarray) -> np.ndarray:
        if not self._source.is_photo:
            return samples
        return samples[..., :3] if self._is_split_by_colour else samples[..., :3].max(axis=-1, keepdims=True)

    def _make_level(self, level: RawLevel, indices: list[int]) -> Level:
        source = self._source
        raw_image = source.raw_image
        dtype = np.float32 if raw_image.stored_bits == 32 else np.uint16

        def decode(row: int, column: int) -> np.ndarray:
            if len(raw_image.channel_names) > 1:
                samples = raw_image.read_tile(level, row, column, source.z_indices, indices)
            else:
                samples = source.read_tile(level, row, column)
                if samples is not None:
                    samples = self._to_channels(samples).take(indices, axis=-1)
            if samples is None:
                return np.zeros((*level.get_tile_extent(row, column), len(indices)), dtype)
            return samples

        return Level(level.size, level.tile_size, decode, len(indices), dtype)


def _read_tile(level: Level, row: int, column: int) -> np.ndarray:
    return level.read(row * level.tile_size[0], column * level.tile_size[1], *level.tile_size)


def _exclude_overlays(level: RawLevel, overlays: list[Box]) -> RawLevel:
    """Mark `overlays` as not scanned, since a white scale bar would count as the brightest signal."""
    if not overlays:
        return level
    is_valid = ~rasterize_overlays(overlays, level.size, (1, 1))
    height, width = level.tile_size
    return replace(
        level, get_scanned_mask=lambda row, column: is_valid[row * height :, column * width :][:height, :width]
    )
