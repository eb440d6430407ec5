"""Predictions and annotations as a lazily rendered pyramid, whose cost depends only on the objects in view."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import histozoo
import numpy as np
import shapely
from histozoo import Drawn, Findings
from PIL import Image, ImageDraw
from shapely.geometry.base import BaseGeometry

MAX_ZOOM = 16
MIN_LEVEL_SIZE_PX = 128
# Sizes in level pixels. One or two of them cover a screen pixel.
LINE_WIDTH_PX = 3
MARKER_RADIUS_PX = 7
MIN_CONTOUR_DIAMETER_PX = 12
MAX_DOT_RADIUS_PX = 8
MAX_CONTOUR_COUNT = 4000
DEFAULT_CELL_SIZE_PX = 16  # in slide pixels, for cells without contours
# The layer's label values. Each class, and "no class", has one value for its contours and the next for their fill.
BLACK_VALUE = 1
OOD_VALUE = 2
FULLY_ANNOTATED_VALUE = 3
WHITE_VALUE = 4
NO_CLASS_VALUE = 6
FIRST_CLASS_VALUE = 8
MAX_CLASS_COUNT = (256 - FIRST_CLASS_VALUE) // 2
FIXED_COLOURS = {
    BLACK_VALUE: (0, 0, 0),
    OOD_VALUE: (255, 0, 255),  # no stain is magenta
    FULLY_ANNOTATED_VALUE: (0, 230, 0),
    WHITE_VALUE: (255, 255, 255),
}
NO_CLASS_COLOUR = (0, 240, 255)
MIN_PALE_LUMA = 165  # a paler contour gets a black border, without which it is lost on a white background
CELL_OPACITY = 0.04  # almost transparent, since users assess a cell by its stain
TILE_OPACITY = 0.35


@dataclass
class Overlay:
    size: tuple[int, int]
    class_names: Sequence[str]
    colours: Sequence[tuple[int, int, int]]
    predictions: Findings | None = None
    annotations: Sequence[Drawn] = ()
    removed_coordinates: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))
    """The x and y of the detected cells that the user has removed."""
    area: shapely.Polygon | None = None
    """The part of the image that the predictions cover."""
    highlight: BaseGeometry | None = None
    """A circle around the cell or tile that the user should review."""
    is_by_intensity: bool = False
    """Whether `class_names` are the intensity classes of the predictions, if they have any."""

    def build_levels(self) -> list[OverlayLevel]:
        level_count = max(int(np.log2(MAX_ZOOM * max(self.size) / MIN_LEVEL_SIZE_PX)), 1) + 1
        return [OverlayLevel(self, MAX_ZOOM / 2**level) for level in range(level_count)]

    def build_layer_options(self) -> dict[str, Any]:
        """Return the options of the overlay's Labels layer, which is in slide coordinates."""
        palette: dict[int | None, Any] = {
            value: (*np.divide(colour, 255), 1) for value, colour in FIXED_COLOURS.items()
        }
        names = ["", "", histozoo.OOD_LABEL, histozoo.FULLY_ANNOTATED, "", ""]
        fill_opacity = TILE_OPACITY if self.predictions and self.predictions.square else CELL_OPACITY
        for name, colour in zip(["no class", *self.class_names], [NO_CLASS_COLOUR, *self.colours], strict=True):
            for opacity in (1, fill_opacity):
                palette[len(names)] = *np.divide(colour, 255), opacity
                names.append(name)
        return {
            "colormap": {None: (0, 0, 0, 0), 0: (0, 0, 0, 0)} | palette,
            "features": {"class": names},
            "multiscale": True,
            "opacity": 1,
            "scale": (1 / MAX_ZOOM,) * 2,
            "translate": (0.5 / MAX_ZOOM,) * 2,
        }

    def render_region(self, origin: np.ndarray, extent: tuple[int, int], zoom: np.ndarray) -> np.ndarray:
        """Return the uint8 label values of a region.

        `origin` and `extent` are in level pixels, and `zoom` is level pixels per slide pixel. All are x and y.
        """
        raster = _Raster(origin, extent, zoom)
        predictions = self.predictions
        if predictions is not None and predictions.label_image:
            raster.draw_labels(predictions.label_image.sample_grid(*raster.compute_pixel_centres()))
        elif predictions is not None and len(predictions.places):
            if predictions.square:
                self._draw_tiles(raster, predictions)
            else:
                self._draw_cells(raster, predictions)
        if self.area is not None and self.area.area < np.prod(self.size):
            raster.draw_contour(self.area, WHITE_VALUE)
        visible_indices = np.flatnonzero(shapely.intersects(self._annotation_geometries, raster.bounding_box))
        annotations = [self.annotations[index] for index in visible_indices.tolist()]
        has_contours = bool(predictions and predictions.outlines)
        for annotation in sorted(annotations, key=lambda annotation: -annotation.geometry.area):
            geometry = annotation.geometry
            is_cell_contour = has_contours and geometry.area < 16 * self._median_cell_area
            if annotation.label == histozoo.NOT_A_CELL:
                raster.draw_crosses(shapely.get_coordinates(geometry))
            elif annotation.is_fully_annotated:
                raster.draw_contour(geometry, FULLY_ANNOTATED_VALUE)
            elif geometry.length and not is_cell_contour:
                raster.draw_contour(geometry, self._get_class_value(annotation.label))
            else:
                raster.draw_diamond(
                    geometry.centroid, self._get_class_value(annotation.label), self._compute_marker_radius(zoom)
                )
        raster.draw_crosses(self.removed_coordinates)
        if self.highlight:
            raster.draw_contour(self.highlight, WHITE_VALUE)
        return np.asarray(raster.image)

    def _draw_cells(self, raster: _Raster, predictions: Findings) -> None:
        x, y = self._coordinates
        left, top, right, bottom = raster.bounding_box.bounds
        margin = 4 * np.sqrt(self._median_cell_area)
        is_visible = (y > top - margin) & (y < bottom + margin) & (x > left - margin) & (x < right + margin)
        indices = np.flatnonzero(is_visible)
        values = self._class_values[indices]
        diameter_px = np.sqrt(self._median_cell_area) * raster.zoom[0]
        if predictions.outlines is None or diameter_px < MIN_CONTOUR_DIAMETER_PX or len(indices) > MAX_CONTOUR_COUNT:
            radius = min(diameter_px / 3, MAX_DOT_RADIUS_PX)
            if radius > 2:
                border_values = np.where(predictions.unfamiliar[indices], OOD_VALUE, BLACK_VALUE)
                raster.draw_dots(x[indices], y[indices], border_values, radius + 1.5)
            raster.draw_dots(x[indices], y[indices], values, radius)
            return
        rings = predictions.outlines.take(indices).rings()
        for ring, value, is_ood in zip(rings, values.tolist(), predictions.unfamiliar[indices], strict=True):
            points = raster.to_pixels(ring)
            raster.painter.polygon(points, fill=value + 1)
            if is_ood:
                raster.painter.line(points, OOD_VALUE, 2 * LINE_WIDTH_PX + 1)
            elif value in self._pale_values:
                raster.painter.line(points, BLACK_VALUE, 2 * LINE_WIDTH_PX)
            raster.painter.line(points, value, LINE_WIDTH_PX)

    def _draw_tiles(self, raster: _Raster, predictions: Findings) -> None:
        assert predictions.square
        for origin, value in zip(predictions.places, self._class_values.tolist(), strict=True):
            raster.painter.rectangle(raster.to_pixels(np.array([origin, origin + predictions.square[::-1]])), value + 1)

    def _get_class_value(self, label: str | None) -> int:
        keys = list(map(histozoo.get_name_key, self.class_names))
        key = histozoo.get_name_key(label or "")
        return FIRST_CLASS_VALUE + 2 * keys.index(key) if key in keys else NO_CLASS_VALUE

    def _compute_marker_radius(self, zoom: np.ndarray) -> float:
        return float(np.clip(np.sqrt(self._median_cell_area) * zoom[0] / 4, 4, MARKER_RADIUS_PX + 4))

    @cached_property
    def _class_values(self) -> np.ndarray:
        assert self.predictions
        classes = self.predictions.intensity_classes if self.is_by_intensity else None
        labels = (classes or self.predictions).labels
        return (FIRST_CLASS_VALUE + 2 * np.where(labels < MAX_CLASS_COUNT, labels, -1)).astype(np.uint8)

    @cached_property
    def _coordinates(self) -> np.ndarray:
        assert self.predictions
        return self.predictions.places.T.astype(np.float32, order="C")

    @cached_property
    def _pale_values(self) -> set[int]:
        lumas = np.array([NO_CLASS_COLOUR, *self.colours]) @ (0.299, 0.587, 0.114)
        return set((NO_CLASS_VALUE + 2 * np.flatnonzero(lumas >= MIN_PALE_LUMA)).tolist())

    @cached_property
    def _annotation_geometries(self) -> np.ndarray:
        return np.array([annotation.geometry for annotation in self.annotations], object)

    @cached_property
    def _median_cell_area(self) -> float:
        contours = self.predictions.outlines if self.predictions else None
        if not contours:
            return DEFAULT_CELL_SIZE_PX**2
        sample_indices = np.arange(0, len(contours), len(contours) // 100 + 1)
        return float(np.median(shapely.area(contours.take(sample_indices).polygons())))


class OverlayLevel:
    """A lazy uint8 `[H, W]` array, with as much of the array interface as napari uses."""

    dtype = np.dtype(np.uint8)
    ndim = 2

    def __init__(self, overlay: Overlay, zoom: float) -> None:
        self.overlay = overlay
        self.shape = tuple(max(round(length * zoom), 1) for length in overlay.size)
        self.size = self.shape[0] * self.shape[1]

    def __getitem__(self, key: Any) -> np.ndarray:
        indices = [index for index in (key if isinstance(key, tuple) else (key,)) if index is not ...]
        row_index, column_index = [*indices, slice(None), slice(None)][:2]
        rows = range(self.shape[0])[row_index]
        columns = range(self.shape[1])[column_index]
        x_range, y_range = (range(span, span + 1) if isinstance(span, int) else span for span in (columns, rows))
        extent = max(x_range.stop - x_range.start, 0), max(y_range.stop - y_range.start, 0)
        zoom = np.divide(self.shape, self.overlay.size)[::-1]
        pixels = self.overlay.render_region(np.array([x_range.start, y_range.start]), extent, zoom)
        return pixels[*(0 if isinstance(span, int) else slice(None, None, span.step) for span in (rows, columns))]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class _Raster:
    def __init__(self, origin: np.ndarray, extent: tuple[int, int], zoom: np.ndarray) -> None:
        self.origin = origin
        self.zoom = zoom
        self.image = Image.new("L", extent)
        self.painter = ImageDraw.Draw(self.image)
        self.bounding_box = shapely.box(
            *((origin - MARKER_RADIUS_PX) / zoom), *((origin + extent + MARKER_RADIUS_PX) / zoom)
        )

    def to_pixels(self, points: np.ndarray) -> list[float]:
        return (points * self.zoom - self.origin).ravel().tolist()

    def compute_pixel_centres(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the y of each row and the x of each column, in slide pixels."""
        x, y = (
            (np.arange(length) + start + 0.5) / zoom
            for length, start, zoom in zip(self.image.size, self.origin, self.zoom, strict=True)
        )
        return y, x

    def draw_labels(self, labels: np.ndarray) -> None:
        """Fill the raster from `labels`, which are class indices plus 1, or 0 for unclassified pixels."""
        fill_values = np.array([0, *range(FIRST_CLASS_VALUE + 1, 256, 2), NO_CLASS_VALUE + 1], np.uint8)
        self.image.paste(Image.fromarray(fill_values.take(labels, mode="clip")))

    def draw_dots(self, x: np.ndarray, y: np.ndarray, values: np.ndarray, radius: float) -> None:
        padding = int(radius) + 1
        pixels = np.asarray(self.image)
        padded_pixels = np.pad(pixels, 2 * padding)
        columns, rows = (
            (coordinates * np.float32(zoom) - np.float32(start - 2 * padding))
            .astype(np.int32)
            .clip(padding, length + 3 * padding - 1)
            for coordinates, zoom, start, length in zip((x, y), self.zoom, self.origin, self.image.size, strict=True)
        )
        row_length = padded_pixels.shape[1]
        centre_indices = rows * row_length + columns
        is_in_disk = np.hypot(*np.mgrid[-padding : padding + 1, -padding : padding + 1]) <= radius
        for y_offset, x_offset in np.argwhere(is_in_disk) - padding:
            padded_pixels.ravel()[centre_indices + (y_offset * row_length + x_offset)] = values
        self.image.paste(Image.fromarray(padded_pixels[2 * padding : -2 * padding, 2 * padding : -2 * padding]))

    def draw_contour(self, shape: BaseGeometry, value: int) -> None:
        """Draw the boundary of `shape`, clipped to the raster: Pillow's time grows with a line's full length."""
        lines = shapely.get_parts(
            shapely.clip_by_rect(shape.boundary if shape.area else shape, *self.bounding_box.bounds)
        )
        for colour, width in ((BLACK_VALUE, LINE_WIDTH_PX + 2), (value, LINE_WIDTH_PX)):
            for line in lines:
                self.painter.line(self.to_pixels(shapely.get_coordinates(line)), colour, width)

    def draw_diamond(self, point: shapely.Point, value: int, radius: float) -> None:
        x, y = self.to_pixels(shapely.get_coordinates(point))
        border_value = BLACK_VALUE if value == NO_CLASS_VALUE else WHITE_VALUE
        for colour, offset in ((border_value, radius + 2), (value, radius)):
            self.painter.polygon([x - offset, y, x, y - offset, x + offset, y, x, y + offset], colour)

    def draw_crosses(self, points: np.ndarray) -> None:
        for x, y in np.reshape(self.to_pixels(points), (-1, 2)).tolist():
            for colour, width in ((WHITE_VALUE, LINE_WIDTH_PX + 3), (BLACK_VALUE, LINE_WIDTH_PX)):
                for y_offset in (-MARKER_RADIUS_PX, MARKER_RADIUS_PX):
                    self.painter.line(
                        [x - MARKER_RADIUS_PX, y - y_offset, x + MARKER_RADIUS_PX, y + y_offset], colour, width
                    )
