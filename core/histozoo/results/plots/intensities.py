"""The plot for checking thresholds: each signal's histogram, with example cells on both sides of each threshold."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from histozoo.cells.compartments import list_signals
from histozoo.cells.contours import Cells
from histozoo.results.plots.overview import LARGE_FONT_SIZE, LINE_HEIGHT, MARGIN, TEXT_COLOUR, draw_text, save_page
from histozoo.results.scoring import GRADE_COLOURS, GRADE_NAMES, CellScorer, Marker
from histozoo.results.statistics import RegionStatistics
from histozoo.utils.colours import Colour

MAX_SAMPLE_SIZE = 20_000
EXAMPLES_PER_SIDE = 4
EXAMPLE_PERCENTILES = (1, 10, 25, 50, 75, 90, 97, 99.5)  # for a channel without a threshold
MAX_ROWS_WITH_EXAMPLES = 12
EXAMPLE_DIAMETERS = 2.2  # the width of an example, in cell diameters
EXAMPLE_SIZE_PX = 96
EXAMPLE_STEP_PX = EXAMPLE_SIZE_PX + 6
PLOT_WIDTH_PX = 2 * EXAMPLES_PER_SIDE * EXAMPLE_STEP_PX + MARGIN
HISTOGRAM_HEIGHT_PX = 130
BIN_COUNT = 60
NOTE_COLOUR = (110, 110, 110)


class IntensityPlot:
    """Memory is bounded: it keeps an evenly spaced sample of the cells, and those nearest to each threshold."""

    def __init__(self, scorer: CellScorer, diameter: float) -> None:
        self._scorer = scorer
        self._slide = scorer.slide
        self._markers = scorer.markers or [Marker(name, scorer.compartment, ()) for name in list_signals(self._slide)]
        expansion_px = scorer.expansion.distance_um / (self._slide.mpp or 1) if scorer.expansion.compartments else 0
        self._example_width = EXAMPLE_DIAMETERS * diameter + expansion_px
        self._sample: Cells | None = None
        self._examples: Cells | None = None
        self._stride = 1
        self._cell_count = 0

    def add(self, cells: Cells) -> None:
        sample = cells.take(np.arange(-self._cell_count % self._stride, len(cells), self._stride))
        self._cell_count += len(cells)
        self._sample = Cells.concatenate([self._sample, sample]) if self._sample else sample
        if len(self._sample) > MAX_SAMPLE_SIZE:
            self._sample = self._sample.take(np.arange(0, len(self._sample), 2))
            self._stride *= 2
        candidates = Cells.concatenate([self._examples, cells]) if self._examples else cells
        sides = [np.empty(0, np.intp)]
        for marker in self._markers:
            values = self._get_values(candidates, marker)
            sides += [side for threshold in marker.thresholds for side in _find_nearest(values, threshold)]
        self._examples = candidates.take(np.unique(np.concatenate(sides)))

    def write(self, path: Path, title: str, statistics: RegionStatistics) -> None:
        """Write the plot, unless there are no cells."""
        if not self._sample:
            return
        panels = []
        for index, marker in enumerate(self._markers):
            values = self._get_values(self._sample, marker)
            values = values[np.isfinite(values)]
            if len(values):
                low, high = _choose_range(values, marker)
                panels.append(self._draw_histogram(marker, values, low, high, statistics))
                if index < MAX_ROWS_WITH_EXAMPLES:
                    panels.extend(self._iter_example_rows(self._sample, marker, low, high))
        top = MARGIN + LINE_HEIGHT + 10
        page = Image.new("RGB", (PLOT_WIDTH_PX + 2 * MARGIN, top + sum(panel.height for panel in panels)), "white")
        draw_text(page, (MARGIN, MARGIN), title, size=LARGE_FONT_SIZE)
        for panel in panels:
            page.paste(panel, (MARGIN, top))
            top += panel.height
        save_page(page, path)

    def _get_values(self, cells: Cells, marker: Marker) -> np.ndarray:
        return self._scorer.get_intensities(cells)[marker.compartment, marker.name]

    def _get_grade_styles(self, marker: Marker) -> list[tuple[str, Colour]]:
        if not self._slide.glow:
            return list(zip(GRADE_NAMES, GRADE_COLOURS, strict=True))
        if not marker.thresholds:
            return [("", GRADE_COLOURS[0])]
        return [(f"{marker.name}-", GRADE_COLOURS[0]), (f"{marker.name}+", GRADE_COLOURS[2])]

    def _draw_histogram(
        self, marker: Marker, values: np.ndarray, low: float, high: float, statistics: RegionStatistics
    ) -> Image.Image:
        top = 2 * LINE_HEIGHT
        bottom = top + HISTOGRAM_HEIGHT_PX
        panel = Image.new("RGB", (PLOT_WIDTH_PX, bottom + LINE_HEIGHT + 14), "white")
        draw = ImageDraw.Draw(panel)
        styles = self._get_grade_styles(marker)
        caption = f"{marker.name} {'intensity' if self._slide.glow else 'optical density'} in the {marker.compartment}"
        if positive_cells := statistics.phenotypes.get(f"{marker.name}+"):
            caption += f": {positive_cells.count:,} of {positive_cells.parent_count:,} cells are positive"
        draw_text(panel, (0, 0), caption)
        draw_text(panel, (PLOT_WIDTH_PX, 0), "Bar height: square root of the count", NOTE_COLOUR, anchor="ra")
        counts, _ = np.histogram(values.astype(float).clip(low, high), BIN_COUNT, (low, high))
        heights = np.ceil(np.sqrt(counts / counts.max()) * HISTOGRAM_HEIGHT_PX)
        # Each pixel column is coloured separately, since a threshold can fall inside a bin.
        grades = np.searchsorted(marker.thresholds, np.linspace(low, high, PLOT_WIDTH_PX), "right")
        for x, grade in enumerate(grades.tolist()):
            draw.line((x, bottom - heights[x * BIN_COUNT // PLOT_WIDTH_PX], x, bottom), styles[grade][1])
        draw.line((0, bottom, PLOT_WIDTH_PX, bottom), TEXT_COLOUR)
        for grade, threshold in enumerate(marker.thresholds, 1):
            x = round((threshold - low) / (high - low) * PLOT_WIDTH_PX)
            draw.line((x, top - 22, x, bottom + 4), TEXT_COLOUR, 2)
            draw_text(panel, (x + 5, top - 22), f"{styles[grade][0]} \u2265 {threshold:g}")
        for step, tick in enumerate(np.linspace(low, high, 7).tolist()):
            x = step * (PLOT_WIDTH_PX - 1) // 6
            draw.line((x, bottom, x, bottom + 4), TEXT_COLOUR)
            text = _format_value(tick) + (" or more" if step == 6 and values.max() > high else "")
            draw_text(panel, (x, bottom + 6), text, anchor={0: "la", 6: "ra"}.get(step, "ma"))
        return panel

    def _iter_example_rows(self, sample: Cells, marker: Marker, low: float, high: float) -> Iterator[Image.Image]:
        styles = self._get_grade_styles(marker)
        cells = self._examples or sample
        values = self._get_values(cells, marker)
        rows: list[tuple[np.ndarray, np.ndarray, str, str]] = []
        for threshold in marker.thresholds:
            below, above = _find_nearest(values, threshold)
            rows.append((below, above, f"Nearest below {threshold:g}", f"Nearest above {threshold:g}"))
        if not rows:
            order = np.argsort(values)[: np.isfinite(values).sum()]
            ranks = np.percentile(np.arange(len(order)), EXAMPLE_PERCENTILES, method="nearest").astype(np.intp)
            below, above = np.split(order[ranks], 2)
            rows.append((below, above, "Dimmer cells", "Brighter cells"))
        for below, above, left_caption, right_caption in rows:
            panel = Image.new("RGB", (PLOT_WIDTH_PX, EXAMPLE_SIZE_PX + 2 * LINE_HEIGHT + 6), "white")
            right_start = EXAMPLES_PER_SIDE * EXAMPLE_STEP_PX + MARGIN
            for start, indices, caption in ((0, below, left_caption), (right_start, above, right_caption)):
                draw_text(panel, (start, 0), caption if len(indices) else f"{caption} (no cells)")
                for column, index in enumerate(indices.tolist()):
                    x = start + column * EXAMPLE_STEP_PX
                    colour = styles[int((values[index] >= np.asarray(marker.thresholds, np.float32)).sum())][1]
                    example = self._draw_example(cells.take(np.array([index])), marker.name, colour, low, high)
                    panel.paste(example, (x, LINE_HEIGHT - 4))
                    position = x + EXAMPLE_SIZE_PX // 2, LINE_HEIGHT + EXAMPLE_SIZE_PX - 2
                    draw_text(panel, position, _format_value(values[index]), anchor="ma")
            yield panel

    def _draw_example(self, cell: Cells, signal: str, colour: Colour, low: float, high: float) -> Image.Image:
        """Return the outlined `cell`. A fluorescence channel is grey, from black at `low` to white at `high`."""
        slide = self._slide
        channel = list_signals(slide).index(signal)
        if not slide.glow:
            level = slide.measurement_view.coarsest_level(self._example_width / EXAMPLE_SIZE_PX)
        elif slide.glow.other_values and channel >= len(slide.channels):
            level = slide.glow.other_values
            channel -= len(slide.channels)
        else:
            level = slide.glow.values[0]
        scale = slide.downsample(level)[1]
        size = max(min(round(self._example_width / scale), *level.size), 1)
        left, top = np.clip(cell.centres[0] / scale - size / 2, 0, np.subtract(level.size[::-1], size)).astype(int)
        pixels = level.read(int(top), int(left), size, size, lambda _: None)
        if slide.glow:
            pixels = np.interp(pixels[..., channel], (low, high), (0, 255)).astype(np.uint8)
        image = Image.fromarray(pixels).convert("RGB").resize((EXAMPLE_SIZE_PX,) * 2, Image.Resampling.BILINEAR)
        points = (cell.rings()[0] / scale - (left, top)) * EXAMPLE_SIZE_PX / size
        ImageDraw.Draw(image).line(points.ravel().tolist(), colour, 2)
        return image


def _find_nearest(values: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the highest values below `threshold`, and of the lowest that reach it, both ascending."""
    order = np.argsort(values, kind="stable")[: np.isfinite(values).sum()]
    split = int(np.searchsorted(values[order], np.float32(threshold)))
    return order[max(split - EXAMPLES_PER_SIDE, 0) : split], order[split : split + EXAMPLES_PER_SIDE]


def _choose_range(values: np.ndarray, marker: Marker) -> tuple[float, float]:
    """Return the limits of the histogram. Those for DAB depend only on the thresholds, so that slides compare."""
    if len(marker.thresholds) > 1:
        return 0, 2 * marker.thresholds[-1]
    low = min(0, float(values.min()), *marker.thresholds)
    high = max([1.1 * float(np.percentile(values, 99.5)), *(1.3 * threshold for threshold in marker.thresholds)])
    step = 10.0 ** np.floor(np.log10((high - low) / 12)) if high > low else 1
    return low, low + 6 * step * max(float(np.ceil((high - low) / 6 / step)), 1)


def _format_value(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
