"""The calibration of an image, and the calibrated slide that networks receive."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histozoo.slides.calibration.ink import find_ink
from histozoo.slides.calibration.morphology import Mask, resize_mask
from histozoo.slides.calibration.overlays import find_overlays, rasterize_overlays
from histozoo.slides.calibration.stain import find_hue, is_h_dab
from histozoo.slides.calibration.tissue import MIN_PADDING_LEVEL, find_tissue
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.slides.calibration.white_point import (
    apply_gains,
    compute_gains,
    compute_model_gains,
    estimate_white_point,
    sample_colours,
)
from histozoo.slides.calibration_record import CalibrationRecord, Hue, Source
from histozoo.slides.colour.stain_vectors import DEFAULT_STAIN_VECTORS, StainVectors, complete_stain_vectors
from histozoo.slides.grid import TileGrid
from histozoo.slides.read_options import ReadOptions
from histozoo.slides.slide import MappedLevel, Slide
from histozoo.slides.thumbnail import MAX_THUMBNAIL_SIZE, Thumbnail, make_thumbnail
from histozoo.utils.geometry import RGB
from histozoo.utils.orientation import STORED_ORIENTATION, Orientation

REFERENCE_LEVEL = 242.0  # the typical background level of a scanner
REFERENCE_WHITE = REFERENCE_LEVEL, REFERENCE_LEVEL, REFERENCE_LEVEL
MIN_THUMBNAIL_SIZE = 900
THUMBNAIL_DOWNSAMPLE = 16
THUMBNAIL_MPP = 8
MASK_MPP = 4
MIN_MASK_SIZE = 128
MAX_INK_SIZE = 1024
ASSUMED_MPP = 0.5  # for the sizes of gaps and pen strokes in an image with no pixel size


class ImageCalibration:
    """The estimates for one image. Each is computed once, on first use."""

    def __init__(self, raw_slide: Slide, options: ReadOptions) -> None:
        self._raw_slide = raw_slide
        self._options = options
        self._lock = threading.Lock()
        self._white_point: tuple[RGB, Source] | None = None
        self.cached_record = options.cached_calibration
        """The estimates of a worker or an interrupted run, which are reused."""
        self.workers: int | None = None
        """The number of threads that read the thumbnail."""

    @cached_property
    def thumbnail(self) -> Thumbnail:
        """A thumbnail of the uncalibrated pixels, with enough detail for the tissue mask and the overview."""
        size = max(self._raw_slide.size)
        downsample = min(size / MIN_THUMBNAIL_SIZE, THUMBNAIL_DOWNSAMPLE, THUMBNAIL_MPP / self._mpp)
        return make_thumbnail(self._raw_slide, max(downsample, size / MAX_THUMBNAIL_SIZE), self.workers)

    @property
    def white_point(self) -> RGB:
        with self._lock:
            self._white_point = self._white_point or self._estimate_white_point()
        return self._white_point[0]

    @property
    def has_white_point(self) -> bool:
        return self._white_point is not None

    @property
    def stain_vectors(self) -> StainVectors:
        values = self._options.stain_vectors
        return complete_stain_vectors(values) if values else DEFAULT_STAIN_VECTORS

    @cached_property
    def orientation(self) -> Orientation:
        if self.cached_record and self.cached_record.orientation:
            return self.cached_record.orientation
        if self._options.patch and not self._options.patch.calibrated:
            return STORED_ORIENTATION
        return Orientation.from_pixels(np.asarray(self.thumbnail.image), ~self.valid_area)

    @cached_property
    def valid_area(self) -> Mask:
        """The mask of the thumbnail's pixels that are not a rim, ink, a scale bar or a gap in a mosaic."""
        if self._raw_slide.glow:
            return ~self._overlay_mask & (np.asarray(self.thumbnail.image).min(axis=2) < MIN_PADDING_LEVEL)
        factor = math.ceil(max(self._balanced_thumbnail.image.size) / MAX_INK_SIZE)
        reduced_thumbnail = self._balanced_thumbnail.reduce(factor)
        reduced_mpp = self._mpp * reduced_thumbnail.downsample[1]
        pixels = np.asarray(reduced_thumbnail.image)
        ink_mask = find_ink(pixels, self._balanced_level, reduced_mpp, has_pen_colours=self._options.is_quantitative)
        if not ink_mask.any():
            return ~self._overlay_mask
        return ~self._overlay_mask & ~resize_mask(ink_mask, self.thumbnail.image.size)

    @cached_property
    def tissue(self) -> TissueMask:
        size = self._raw_slide.size
        thumbnail = self.thumbnail
        if self._raw_slide.glow:  # unlabelled tissue is as dark as the background, so the entire imaged area counts
            return TissueMask(np.uint8(255) * self.valid_area, thumbnail.downsample, size)
        downsample = min(MASK_MPP / self._mpp, max(size) / MIN_MASK_SIZE)
        factor = max(int(downsample / thumbnail.downsample[1]), 1)
        reduced_thumbnail = self._balanced_thumbnail.reduce(factor)
        is_valid = np.asarray(Image.fromarray(np.uint8(255) * self.valid_area).reduce(factor)) == 255
        reduced_mpp = self._mpp * reduced_thumbnail.downsample[1]
        images = reduced_thumbnail.image, self._balanced_thumbnail.image
        coverage = find_tissue(*images, is_valid, reduced_mpp, self._options.patch)
        if self.valid_area.all():
            return TissueMask(coverage, reduced_thumbnail.downsample, size)
        height = thumbnail.image.height
        width = thumbnail.image.width
        coverage = coverage.repeat(factor, axis=0).repeat(factor, axis=1)[:height, :width]
        return TissueMask(coverage * self.valid_area, thumbnail.downsample, size)

    def estimate_hue(self) -> Hue | None:
        if self._raw_slide.glow or self._options.stain_vectors:
            return None
        return find_hue(sample_colours(self._balanced_thumbnail.image, self.valid_area), self._balanced_level)

    def to_record(self, with_stain: bool, with_valid_area: bool) -> CalibrationRecord:
        raw_slide = self._raw_slide
        options = self._options
        values: dict[str, Any] = {"modality_source": raw_slide.modality_source, "valid_fraction_source": "option"}
        if with_valid_area:
            values |= {"valid_fraction": round(float(self.valid_area.mean()), 4), "valid_fraction_source": "estimated"}
        if options.patch and options.patch.channels == 4:  # a cell model
            values["orientation"] = self.orientation
        if fluorescence_data := raw_slide.glow:
            channels = fluorescence_data.intensity_ranges.channels
            values |= {
                "channels": fluorescence_data.names,
                "nuclear_channel": fluorescence_data.names[0],
                "nuclear_channel_source": fluorescence_data.channel_source,
                "intensity_range": [limit for channel in channels for limit in (channel.dark, channel.bright)],
                "intensity_range_source": fluorescence_data.range_source,
            }
            return CalibrationRecord(modality="fluorescence", **values)
        values |= {"white_point": self.white_point, "white_point_source": self._white_point and self._white_point[1]}
        if with_stain:
            colours = sample_colours(self._balanced_thumbnail.image, self.valid_area)
            has_dab = bool(options.stain_vectors) or is_h_dab(colours, self._balanced_level)
            haematoxylin, _, dab = np.round(self.stain_vectors, 3).tolist()
            values |= {"stain": "H-DAB" if has_dab else "other", "stain_vectors": haematoxylin + dab}
            values["stain_source"] = "option" if options.stain_vectors else "estimated"
            values["stain_vectors_source"] = "option" if options.stain_vectors else "default"
        return CalibrationRecord(modality="brightfield", **values)

    @property
    def _mpp(self) -> float:
        return max(self._raw_slide.metadata_mpp or [0]) or ASSUMED_MPP

    @cached_property
    def _overlay_mask(self) -> Mask:
        boxes = self._raw_slide.glow.overlays if self._raw_slide.glow else find_overlays(self._raw_slide)
        width, height = self.thumbnail.image.size
        return rasterize_overlays(boxes, (height, width), self.thumbnail.downsample)

    @property
    def _balanced_level(self) -> float:
        return max(*self.white_point, REFERENCE_LEVEL)

    @cached_property
    def _balanced_thumbnail(self) -> Thumbnail:
        """The white-balanced thumbnail. It is never darkened, so that a scanner's padding stays pure white."""
        image = self.thumbnail.image
        level = self._balanced_level
        gains = compute_gains(self.white_point, (level, level, level))
        lookup_tables = np.outer(gains, np.arange(256)).round().clip(0, 255)
        return Thumbnail(image.point(lookup_tables.astype(int).ravel().tolist()), self.thumbnail.downsample)

    def _estimate_white_point(self) -> tuple[RGB, Source]:
        if self._options.white_point:
            return self._options.white_point, "option"
        if self.cached_record and self.cached_record.white_point and self.cached_record.white_point_source:
            return self.cached_record.white_point, self.cached_record.white_point_source
        fallback: tuple[RGB, Source] = REFERENCE_WHITE, "default"
        if self._options.patch and self._options.patch.white_point:
            fallback = self._options.patch.white_point, "model"
        if self._options.is_tile(self._raw_slide.size):
            return fallback
        estimate = estimate_white_point(sample_colours(self.thumbnail.image, ~self._overlay_mask))
        # A tile model was trained on tiles that were not balanced individually, so slides like them must not be tinted.
        if self._options.patch and self._options.patch.channels == 3 and not self._options.is_quantitative:
            estimate = estimate.discount_tissue_gaps(fallback[0])
        return (estimate.blend_with_fallback(fallback[0]), "estimated") if estimate.confidence else fallback


@dataclass(kw_only=True)
class CalibratedSlide(Slide):
    """A slide whose `levels` are calibrated for the model's classifier. Without a model they are uncalibrated."""

    calibration: ImageCalibration = field(repr=False)
    raw_view: Slide = field(repr=False)
    detection_view: Slide = field(repr=False)
    """The pixels in which cells are detected."""
    measurement_view: Slide = field(repr=False)
    """Brightfield balanced to the reference white point, from which optical densities are measured."""
    is_calibrated: bool
    """False for a wrapped network or a model of format 1 or 2, which take the pixels as those formats read them."""


def find_pooled_tiles(slide: CalibratedSlide, grid: TileGrid, workers: int | None = None) -> Mask:
    """Return the mask of the tiles that are pooled to classify an image: those with tissue, or all if none has any."""
    slide.calibration.workers = workers
    if grid.is_inside.size == 1:
        return grid.is_inside
    tile_mask = slide.calibration.tissue.select_tiles(grid)
    return tile_mask if tile_mask.any() else grid.is_inside


def calibrate_slide(raw_slide: Slide, options: ReadOptions) -> CalibratedSlide:
    """Wrap `raw_slide` with its calibration. Nothing is estimated or read until it is needed."""
    calibration = ImageCalibration(raw_slide, options)
    patch = options.patch
    levels = raw_slide.levels
    measurement_view = raw_slide
    if raw_slide.glow:
        detection_view = raw_slide.glow.first_channel_view
    else:
        measurement_view = _apply_white_balance(
            raw_slide, lambda: compute_gains(calibration.white_point, REFERENCE_WHITE)
        )
        detection_view = raw_slide if patch and not patch.calibrated else measurement_view
        if patch and patch.calibrated:
            model_white_point = patch.white_point or REFERENCE_WHITE
            levels = _apply_white_balance(
                raw_slide, lambda: compute_model_gains(calibration.white_point, model_white_point)
            ).levels
    attributes = {item.name: getattr(raw_slide, item.name) for item in fields(Slide)}
    attributes["levels"] = levels
    return CalibratedSlide(
        **attributes,
        calibration=calibration,
        raw_view=raw_slide,
        detection_view=detection_view,
        measurement_view=measurement_view,
        is_calibrated=not patch or patch.calibrated,
    )


def _apply_white_balance(raw_slide: Slide, compute_slide_gains: Callable[[], NDArray[np.float64]]) -> Slide:
    get_gains = cache(compute_slide_gains)
    levels = [MappedLevel(level, lambda pixels: apply_gains(pixels, get_gains())) for level in raw_slide.levels]
    return replace(raw_slide, levels=list(levels))
