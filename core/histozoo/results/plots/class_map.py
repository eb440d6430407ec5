"""The class of every grid cell of a slide, and its rendering."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histozoo.results.plots.overview import (
    HATCH_BACKGROUND_COLOUR,
    HATCH_COLOUR,
    UNREAD_COLOUR,
    LegendEntry,
    build_class_entries,
    make_hatch_pattern,
)
from histozoo.results.statistics import OOD_LABEL, RegionStatistics
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.slides.slide import Pixels, Slide
from histozoo.utils.colours import Colour
from histozoo.utils.geometry import Size

SKIPPED = -1
UNREAD = -2
TISSUE_CONTOUR_COLOUR = (0, 140, 70)
MAP_OPACITY = 190


class Grid(Protocol):
    """The edges of grid cells on a slide, in full-resolution pixels."""

    slide: Slide
    y_edges: np.ndarray
    x_edges: np.ndarray


@dataclass(frozen=True)
class ClassMap:
    grid: Grid
    classes: Mapping[str, Colour]
    labels: NDArray[np.signedinteger]
    """The class index of each grid cell, or SKIPPED, or UNREAD."""
    is_ood: NDArray[np.bool_]

    def render_panels(self, thumbnail: Pixels, tissue: TissueMask) -> dict[str, Image.Image]:
        palette = np.zeros((len(self.classes) + 2, 4), np.uint8)
        palette[:UNREAD] = [(*colour, MAP_OPACITY) for colour in self.classes.values()]
        palette[UNREAD] = (*UNREAD_COLOUR, 255)
        colours = palette.view(np.uint32)[sample_grid_values(thumbnail, self.grid, self.labels, SKIPPED), 0]
        is_tissue = find_tissue_pixels(thumbnail, tissue)
        colours *= is_tissue
        overlay = Image.fromarray(colours[..., None].view(np.uint8))
        map_image = Image.fromarray(thumbnail).convert("L").convert("RGB")
        map_image.paste(overlay, mask=overlay)
        if self.is_ood.any():
            is_ood = sample_grid_values(thumbnail, self.grid, self.is_ood, False) & is_tissue
            map_image.paste(HATCH_COLOUR, mask=Image.fromarray(is_ood & make_hatch_pattern(map_image.size)))
        return {"Slide and tissue outline": draw_tissue_contour(thumbnail, tissue), "Class map": map_image}

    def build_legend(self, statistics: RegionStatistics) -> list[LegendEntry]:
        entries = build_class_entries(
            {
                name: (class_area.share or 0, statistics.format_fraction(name))
                for name, class_area in statistics.classes.items()
            },
            self.classes,
        )
        if statistics.unfamiliar_share:
            entries.append((HATCH_BACKGROUND_COLOUR, OOD_LABEL, f"{statistics.unfamiliar_share:.1%}"))
        if statistics.unread_tiles:
            entries.append((UNREAD_COLOUR, "Unreadable tiles", str(statistics.unread_tiles)))
        return entries if statistics.tiles or statistics.unread_tiles else [(None, "No tissue found", "")]


def sample_grid_values(thumbnail: Pixels, grid: Grid, values: np.ndarray, fill_value: int) -> np.ndarray:
    """Return, for each pixel of `thumbnail`, the entry of `values` for the grid cell that contains its centre."""
    rows, columns = _find_grid_indices(thumbnail, (grid.y_edges, grid.x_edges), grid.slide.size)
    return np.pad(values, (0, 1), constant_values=fill_value).take(columns, axis=1).take(rows, axis=0)


def find_tissue_pixels(thumbnail: Pixels, tissue: TissueMask) -> NDArray[np.bool_]:
    rows, columns = _find_grid_indices(thumbnail, tissue.edges, tissue.size)
    return (tissue.coverage.take(columns, axis=1) > 0).take(rows, axis=0)


def _find_grid_indices(thumbnail: Pixels, edges: tuple[np.ndarray, np.ndarray], size: Size) -> list[NDArray[np.intp]]:
    """Return the grid row of each row of `thumbnail`, and likewise the columns. `size` is the slide's."""
    return [
        np.searchsorted(axis_edges, (np.arange(pixel_count) + 0.5) * length / pixel_count, "right") - 1
        for axis_edges, pixel_count, length in zip(edges, thumbnail.shape, size, strict=False)
    ]


def draw_tissue_contour(thumbnail: Pixels, tissue: TissueMask) -> Image.Image:
    is_tissue = np.pad(find_tissue_pixels(thumbnail, tissue), 2)
    is_interior = is_tissue[:-4, 2:-2] & is_tissue[4:, 2:-2] & is_tissue[2:-2, :-4] & is_tissue[2:-2, 4:]
    image = Image.fromarray(thumbnail)  # a copy, as every RGB image is
    image.paste(TISSUE_CONTOUR_COLOUR, mask=Image.fromarray(is_tissue[2:-2, 2:-2] & ~is_interior))
    return image
