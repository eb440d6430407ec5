"""The overview's panel of cells."""

from collections.abc import Mapping, Sequence

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from histozoo.cells.contours import Cells
from histozoo.results.plots.overview import (
    HATCH_BACKGROUND_COLOUR,
    HATCH_COLOUR,
    MAX_LEGEND_CLASSES,
    UNREAD_COLOUR,
    LegendEntry,
    build_class_entries,
    make_hatch_pattern,
)
from histozoo.results.spatial_statistics import Hotspot
from histozoo.results.statistics import OOD_LABEL, ClassArea, RegionStatistics
from histozoo.slides.slide import Pixels
from histozoo.utils.colours import Colour
from histozoo.utils.geometry import Size

BACKGROUND_WHITE_FRACTION = 0.55
MIN_CONTOUR_SIZE_PX = 3  # in the panel; smaller cells are dots
MIN_THICK_CONTOUR_SIZE_PX = 12
MIN_HOTSPOT_RADIUS_PX = 6
HOTSPOT_COLOURS = (230, 0, 230), (0, 190, 190), (120, 200, 0), (110, 50, 200), (150, 90, 30), (0, 0, 120)


class CellPanel:
    """Where cells share a pixel, it has the mean of their colours. Out-of-distribution cells are hatched."""

    def __init__(self, thumbnail: Pixels, slide_size: Size, classes: Mapping[str, Colour], is_filled: bool) -> None:
        """Unless `is_filled`, cells are outlined on the image, so that their stain stays visible."""
        self._is_filled = is_filled
        grey = Image.fromarray(thumbnail).convert("L").convert("RGB")
        faded = Image.blend(grey, Image.new("RGB", grey.size, "white"), BACKGROUND_WHITE_FRACTION)
        self._canvas = faded if is_filled else Image.fromarray(thumbnail).copy()
        self._zoom = np.divide(thumbnail.shape[1::-1], slide_size[::-1])
        self._classes = classes
        self._hatch_mask = Image.new("1", grey.size)
        self._dots = np.zeros((*thumbnail.shape[:2], 4), np.float32)

    def add(self, cells: Cells, class_colours: Sequence[Colour | None], is_ood: NDArray[np.bool_]) -> None:
        """Draw `cells`. An unread cell has None in `class_colours`."""
        cell_colours = np.array([colour or UNREAD_COLOUR for colour in class_colours]).reshape(-1, 3)
        extents = (cells.bounds[:, 2:] - cells.bounds[:, :2]).max(axis=1) * self._zoom[0]
        candidates = np.flatnonzero(extents >= MIN_CONTOUR_SIZE_PX)  # on a slide, hardly any cell needs a polygon
        sizes = np.zeros(len(cells))
        sizes[candidates] = np.sqrt(shapely.area(cells.take(candidates).polygons())) * self._zoom[0]
        is_large = sizes >= MIN_CONTOUR_SIZE_PX
        draw = ImageDraw.Draw(self._canvas)
        rings = cells.take(np.flatnonzero(is_large)).rings()
        for ring, colour, size in zip(rings, cell_colours[is_large].tolist(), sizes[is_large], strict=True):
            points = (ring * self._zoom).ravel().tolist()
            if self._is_filled:
                draw.polygon(points, tuple(colour), "white")
            else:
                draw.line(points, tuple(colour), 2 if size >= MIN_THICK_CONTOUR_SIZE_PX else 1)
        for ring in cells.take(np.flatnonzero(is_large & is_ood)).rings():
            ImageDraw.Draw(self._hatch_mask).polygon((ring * self._zoom).ravel().tolist(), 1)
        columns, rows = (cells.centres[~is_large] * self._zoom).astype(int).T
        colours = np.c_[cell_colours[~is_large], np.ones(len(rows))]
        height, width = self._dots.shape[:2]
        for dy, dx in np.ndindex(2, 2):
            np.add.at(self._dots, ((rows + dy).clip(0, height - 1), (columns + dx).clip(0, width - 1)), colours)

    @property
    def image(self) -> Image.Image:
        counts = self._dots[..., 3:]
        canvas = np.array(self._canvas)
        canvas[np.asarray(self._hatch_mask) & make_hatch_pattern(self._hatch_mask.size)] = HATCH_COLOUR
        return Image.fromarray(np.where(counts, self._dots[..., :3] / counts.clip(1), canvas).astype(np.uint8))

    def draw_hotspots(self, image: Image.Image, hotspots: Mapping[str, Hotspot]) -> list[LegendEntry]:
        """Draw a circle on `image` for each of `hotspots` that has any cell of its population. Return their legend."""
        draw = ImageDraw.Draw(image)
        entries: list[LegendEntry] = []
        for index, (name, hotspot) in enumerate(list(hotspots.items())[:MAX_LEGEND_CLASSES]):
            colour = self._classes.get(name) or HOTSPOT_COLOURS[index % len(HOTSPOT_COLOURS)]
            if hotspot.share:
                centre = (np.array([hotspot.x, hotspot.y]) * self._zoom).tolist()
                radius = max(hotspot.radius * self._zoom[0], MIN_HOTSPOT_RADIUS_PX)
                draw.circle(centre, radius + 4, outline="white", width=5)
                draw.circle(centre, radius + 3, outline=colour, width=3)
                entries.append((colour, f"Hotspot: {name}", f"{hotspot.share:.1%} of {hotspot.cells}"))
        return entries

    def build_legend(self, statistics: RegionStatistics) -> list[LegendEntry]:
        classes = statistics.intensity_classes or statistics.classes
        class_values = {
            name: (cells.count, "excluded" if name in statistics.excluded_classes else f"{cells.count:,}")
            for name, cells in classes.items()
            if not isinstance(cells, ClassArea)
        }
        colours = {name: cells.colour for name, cells in statistics.intensity_classes.items()} or self._classes
        entries = build_class_entries(class_values, colours)
        entries += [(None, *score) for score in statistics.main_scores.items()]
        if statistics.unfamiliar_share is not None:
            entries.append((HATCH_BACKGROUND_COLOUR, OOD_LABEL, f"{statistics.unfamiliar_share:.1%}"))
        if statistics.unread_cells:
            entries.append((UNREAD_COLOUR, "Unreadable", f"{statistics.unread_cells:,}"))
        return entries
