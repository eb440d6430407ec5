"""Tile attribution: each tile's weight in the class of its slide, as a map and as a gallery of the top tiles."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from histozoo.results.plots.class_map import sample_grid_values
from histozoo.results.plots.overview import FONT_PATH, LINE_HEIGHT, MARGIN, TEXT_COLOUR, LegendEntry
from histozoo.slides.grid import TileGrid
from histozoo.slides.slide import Pixels

WEIGHT_COLOUR = (213, 30, 0)
TOP_TILE_COUNT = 8
MAX_CLASS_COUNT = 4
TILE_IMAGE_SIZE_PX = 176
GAP_PX = 8
MARKER_RADIUS_PX = 9


def find_top_tiles(weights: np.ndarray) -> list[int]:
    return np.argsort(-weights, kind="stable")[:TOP_TILE_COUNT].tolist()


def render_weight_map(thumbnail: Pixels, grid: TileGrid, grid_indices: np.ndarray, weights: np.ndarray) -> Image.Image:
    """Tint the tiles by their `weights` for one class. The top tiles are circled, as they may be under 1 px wide."""
    opacity = np.zeros(grid.shape, np.uint8)
    opacity[*grid_indices.T] = np.rint(220 * weights)
    image = Image.fromarray(thumbnail).convert("L").point(lambda grey: 100 + 0.6 * grey).convert("RGB")
    image.paste(WEIGHT_COLOUR, mask=Image.fromarray(sample_grid_values(thumbnail, grid, opacity, 0)))
    draw = ImageDraw.Draw(image)
    font = ImageFont.truetype(FONT_PATH, 12)
    zoom = image.width / grid.slide.size[1]
    for rank, (x, y) in reversed(
        list(enumerate(zoom * grid.compute_centres(*grid_indices[find_top_tiles(weights)].T), start=1))
    ):
        draw.circle((x, y), MARKER_RADIUS_PX, outline=TEXT_COLOUR)
        draw.text((x, y), str(rank), TEXT_COLOUR, font, "mm", stroke_width=1, stroke_fill="white")
    return image


def build_weight_legend(probabilities: Mapping[str, float]) -> list[LegendEntry]:
    top_classes = sorted(probabilities, key=lambda name: -probabilities[name])[:MAX_CLASS_COUNT]
    return [
        (None, "Probability", ""),
        *((None, name, f"{probabilities[name]:.1%}") for name in top_classes),
        (None, "", ""),
        (WEIGHT_COLOUR, "Highest weight", ""),
    ]


def write_top_tiles(
    path: Path,
    title: str,
    probabilities: Mapping[str, float],
    weights: np.ndarray,
    read_tile: Callable[[int], tuple[Pixels, int, int]],
) -> None:
    """Draw a row of tiles for each of the most probable classes. `read_tile` returns a tile's pixels, x and y."""
    classes = sorted(enumerate(probabilities.items()), key=lambda entry: -entry[1][1])[:MAX_CLASS_COUNT]
    step = TILE_IMAGE_SIZE_PX + GAP_PX
    row_height = TILE_IMAGE_SIZE_PX + 3 * LINE_HEIGHT
    page = Image.new(
        "RGB", (2 * MARGIN + TOP_TILE_COUNT * step, 2 * (MARGIN + LINE_HEIGHT) + len(classes) * row_height), "white"
    )
    draw = ImageDraw.Draw(page)
    small_font, font, large_font = (ImageFont.truetype(FONT_PATH, size) for size in (12, 15, 19))
    draw.text((MARGIN, MARGIN), title, TEXT_COLOUR, large_font)
    for row, (label, (name, probability)) in enumerate(classes):
        top = MARGIN + LINE_HEIGHT + GAP_PX + row * row_height
        draw.text(
            (MARGIN, top + GAP_PX),
            f"Tiles with the highest weight for {name} (slide: {probability:.1%})",
            TEXT_COLOUR,
            font,
        )
        for rank, index in enumerate(find_top_tiles(weights[:, label])):
            pixels, x, y = read_tile(index)
            left = MARGIN + rank * step
            page.paste(
                ImageOps.contain(Image.fromarray(pixels), (TILE_IMAGE_SIZE_PX,) * 2), (left, top + LINE_HEIGHT + GAP_PX)
            )
            caption = f"{rank + 1}.  weight {weights[index, label]:.2f}\nx {x}, y {y}"
            draw.text((left, top + LINE_HEIGHT + step + 4), caption, TEXT_COLOUR, small_font)
    draw.text((MARGIN, page.height - MARGIN - 12), "For research, not for diagnosis.", (110, 110, 110), font)
    page.save(path, compress_level=1)
