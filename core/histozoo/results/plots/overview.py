"""The overview image of a result: two panels of the slide, the regions, a legend and a scale bar."""

import math
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import shapely
from imagecodecs import PNG, png_encode
from PIL import Image, ImageDraw, ImageFont

from histozoo.annotations.regions import Roi
from histozoo.slides.calibration.morphology import Mask, resize_mask
from histozoo.slides.grid import TileGrid
from histozoo.slides.slide import Pixels, Slide
from histozoo.slides.thumbnail import Thumbnail
from histozoo.utils.colours import Colour

# Drawing with Matplotlib takes 0.7 s, which would double a small slide's time. Pillow's own font has no accents.
FONT_PATH = Path(__file__).with_name("font") / "DejaVuSans.ttf"
LegendEntry = tuple[Colour | None, str, str]

MAX_PANEL_SIZE_PX = 900  # along the longer side of each of the two panels
MIN_PANEL_SIZE_PX = 400
SMALL_FONT_SIZE = 15
LARGE_FONT_SIZE = 19
MARGIN = 20
LINE_HEIGHT = 26
LEGEND_WIDTH = 340
MAX_LEGEND_CLASSES = 24
TEXT_COLOUR = (30, 30, 30)
WARNING_COLOUR = (190, 20, 20)
UNREAD_COLOUR = (0, 0, 0)
HATCH_COLOUR = (255, 255, 255)
HATCH_BACKGROUND_COLOUR = (90, 90, 90)
EXCLUDED_COLOUR = (255, 235, 0)


def resize_for_overview(thumbnail: Thumbnail, grid: TileGrid) -> Pixels:
    """Resize `thumbnail` to a panel. A photo of a few tiles gets a small one, or drawing would dominate its time."""
    slide_size = grid.slide.size
    is_photo = len(grid.slide.levels) == 1
    panel_size_px = (
        min(max(grid.overview_px_per_tile * max(grid.shape), MIN_PANEL_SIZE_PX), MAX_PANEL_SIZE_PX)
        if is_photo
        else MAX_PANEL_SIZE_PX
    )
    height, width = (max(round(length * panel_size_px / max(slide_size)), 1) for length in slide_size)
    downsample_y, downsample_x = thumbnail.downsample
    image = thumbnail.image
    box = 0, 0, min(slide_size[1] / downsample_x, image.width), min(slide_size[0] / downsample_y, image.height)
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, box, reducing_gap=1))


def hatch_excluded(thumbnail: Pixels, valid_area: Mask) -> Pixels:
    if valid_area.all():
        return thumbnail
    size = thumbnail.shape[1], thumbnail.shape[0]
    is_hatched = ~resize_mask(valid_area, size) & (
        make_hatch_pattern(size) | np.roll(make_hatch_pattern(size), 1, axis=1)
    )
    return np.where(is_hatched[..., None], np.array(EXCLUDED_COLOUR, np.uint8), thumbnail)


def build_class_entries(
    class_values: Mapping[str, tuple[float, str]], colours: Mapping[str, Colour]
) -> list[LegendEntry]:
    """Return the legend entries of the largest classes. `class_values` has each class's size and its text."""
    names = list(class_values)
    largest_indices = sorted(
        sorted(range(len(names)), key=lambda index: -class_values[names[index]][0])[:MAX_LEGEND_CLASSES]
    )
    entries: list[LegendEntry] = [
        (colours[names[index]], names[index], class_values[names[index]][1]) for index in largest_indices
    ]
    if len(names) > MAX_LEGEND_CLASSES:
        entries.append((None, f"{len(names) - MAX_LEGEND_CLASSES} smaller classes", ""))
    return entries


def write_overview(
    path: Path,
    title: str,
    warning: str,
    panels: Mapping[str, Image.Image],
    legend: list[LegendEntry],
    slide: Slide,
    roi: Roi | None,
) -> None:
    width, height = next(iter(panels.values())).size
    mpp = slide.mpp
    zoom = max(width, height) / max(slide.size)
    # The panels of a wide slide are stacked vertically.
    step_x, step_y = (0, height + LINE_HEIGHT + MARGIN) if width > 1.6 * height else (max(width, 220) + MARGIN, 0)
    top = MARGIN + (3 if warning else 2) * LINE_HEIGHT + 6
    legend_left = MARGIN + step_x + max(width, 220) + MARGIN
    bottom = top + max(step_y + height + 2 * LINE_HEIGHT, len(legend) * LINE_HEIGHT)
    min_page_width = max(_render_text(line, LARGE_FONT_SIZE, "la")[0].width for line in (title, warning)) + 2 * MARGIN
    page = Image.new("RGB", (max(legend_left + LEGEND_WIDTH, min_page_width), bottom + LINE_HEIGHT + MARGIN), "white")
    draw = ImageDraw.Draw(page)
    font = _load_font(SMALL_FONT_SIZE)
    draw_text(page, (MARGIN, MARGIN), title, TEXT_COLOUR, LARGE_FONT_SIZE)
    draw_text(page, (MARGIN, MARGIN + LINE_HEIGHT), warning, WARNING_COLOUR, LARGE_FONT_SIZE)
    for index, (caption, panel) in enumerate(panels.items()):
        x, y = MARGIN + index * step_x, top + index * step_y
        draw_text(page, (x, y - LINE_HEIGHT + 4), caption)
        if roi:
            _draw_regions(panel, roi, zoom, font if index == 0 else None)
        page.paste(panel, (x, y))
        draw.rectangle((x - 1, y - 1, x + width, y + height), outline=(190, 190, 190))
    for index, (colour, name, value_text) in enumerate(legend):
        y = top + index * LINE_HEIGHT
        draw.rectangle((legend_left, y, legend_left + 18, y + 18), colour)
        if colour == HATCH_BACKGROUND_COLOUR:
            page.paste(HATCH_COLOUR, (legend_left, y), Image.fromarray(make_hatch_pattern((19, 19))))
        while _render_text(name, SMALL_FONT_SIZE, "la")[0].width > LEGEND_WIDTH - 130:
            name = name.removesuffix("...")[:40][:-1] + "..."
        draw_text(page, (legend_left + 28, y), name)
        draw_text(page, (legend_left + LEGEND_WIDTH - MARGIN, y), value_text, anchor="ra")

    length, label = _choose_scale_bar(max(slide.size) / 5, mpp)
    y = top + step_y + height + 16
    draw.rectangle((MARGIN, y, MARGIN + round(length * zoom) - 1, y + 5), TEXT_COLOUR)
    draw_text(page, (MARGIN + round(length * zoom) + 10, y + 3), label, anchor="lm")
    draw_text(page, (MARGIN, bottom), "For research, not for diagnosis.", (110, 110, 110))
    save_page(page, path)


def save_page(page: Image.Image, path: Path) -> None:
    # These settings take an eighth of the time of Pillow's fastest, for a smaller file.
    path.write_bytes(png_encode(np.asarray(page), level=1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.UP))


def draw_text(
    page: Image.Image,
    position: tuple[int, int],
    text: str,
    colour: Colour = TEXT_COLOUR,
    size: int = SMALL_FONT_SIZE,
    anchor: str = "la",
) -> None:
    mask, left, top = _render_text(text, size, anchor)
    page.paste(colour, (position[0] + left, position[1] + top), mask)


@lru_cache(2048)
def _render_text(text: str, size: int, anchor: str) -> tuple[Image.Image, int, int]:
    """Return `text` as a mask, and its offset from `anchor`. A cohort's overviews have most lines in common."""
    font = _load_font(size)
    line = " ".join(text.splitlines())
    left, top, right, bottom = map(int, font.getbbox(line, anchor=anchor))
    mask = Image.new("L", (max(right - left, 1), max(bottom - top, 1)))
    ImageDraw.Draw(mask).text((-left, -top), line, 255, font, anchor)
    return mask, left, top


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT_PATH, size)


def make_hatch_pattern(size: tuple[int, int]) -> np.ndarray:
    return np.equal.outer(-np.arange(7) % 7, np.arange(size[0]) % 7)[np.arange(size[1]) % 7]


def _draw_regions(panel: Image.Image, roi: Roi, zoom: float, font: ImageFont.FreeTypeFont | None) -> None:
    draw = ImageDraw.Draw(panel)
    for name, region in roi.regions.items():
        is_margin = name in roi.margin_names
        for ring in shapely.get_rings(shapely.get_parts(region.simplify(0.5 / zoom))):
            draw.line((shapely.get_coordinates(ring) * zoom).ravel().tolist(), TEXT_COLOUR, 1 if is_margin else 2)
        if font and not (is_margin or region.is_empty):
            x, y = shapely.get_coordinates(region.point_on_surface())[0] * zoom
            draw.text((x, y), " ".join(name.split())[:30], TEXT_COLOUR, font, "mm", stroke_width=2, stroke_fill="white")


def _choose_scale_bar(max_length_px: float, mpp: float | None) -> tuple[float, str]:
    """Return a round length of at most `max_length_px`, in full-resolution pixels and as a label."""
    max_length = max_length_px * (mpp or 1)
    decade = 10.0 ** math.floor(math.log10(max_length))
    length = max(step * decade for step in (1, 2, 5) if step * decade <= max_length)
    if mpp is None:
        return length, f"{length:g} px"
    return length / mpp, f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} \u00b5m"
