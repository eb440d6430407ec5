"""Plots of groups: a point for each animal, faint dots for its slides, and the mean with its confidence interval."""

import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import batched
from textwrap import fill
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from histozoo.cohorts.design import ExperimentDesign
from histozoo.cohorts.measures import Panel, compute_panel, list_measures
from histozoo.cohorts.statistics import estimate_mean
from histozoo.utils.colours import generate_class_colours

STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "figure.constrained_layout.hspace": 0.07,
    # Keep text editable in vector files. The SVG falls back to fonts that every computer has.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Arial", "Helvetica"],
    "svg.hashsalt": "histozoo",
}
METADATA_WITHOUT_DATE: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
MAX_BRACKET_COUNT = 6
PANEL_HEIGHT_INCHES = 2.8
MAX_PIXEL_COUNT = 40e6
MAX_OVERVIEW_REGIONS = 12
MAX_OVERVIEW_CLASSES = 6

type Brackets = Sequence[tuple[str, str, str]]
"""Each bracket's two groups and its label."""


def plot_overview(design: ExperimentDesign) -> bytes:
    """Return a PNG file with a row for each region and a column for each default measure of the first classes."""
    summaries = [summary for _, summary in design.included_slides]
    class_names = summaries[0].included_classes[:MAX_OVERVIEW_CLASSES]
    default_measures = [measure for measure in list_measures(summaries) if measure.is_default]
    measures = [measure for measure in default_measures if measure.class_name in class_names or len(class_names) == 1]
    regions = list(design.regions)[:MAX_OVERVIEW_REGIONS]
    panels = [compute_panel(design, measure, region) for region in regions for measure in measures]
    return plot_panels(design, panels, len(measures), ["png"], dpi=110)["png"]


def plot_panels(
    design: ExperimentDesign,
    panels: Sequence[Panel],
    column_count: int,
    formats: Iterable[str],
    dpi: int,
    brackets: Sequence[Brackets] = (),
    note: str = "",
) -> dict[str, bytes]:
    """Return the file content by format. `brackets` has those of each panel. A measure has one y range."""
    rows = list(batched(panels, column_count, strict=False))
    panel_width = 0.9 + 0.85 * len(design.groups)
    brackets = [entries if len(entries) <= MAX_BRACKET_COUNT else () for entries in brackets]
    panel_height = PANEL_HEIGHT_INCHES + 0.25 * max(map(len, brackets), default=0)
    figure_width = max(len(rows[0]) * panel_width, 3.2)
    caption = fill(f"{_format_caption(design, panels)} {note}".strip(), int(figure_width * 17))
    figure_height = len(rows) * panel_height + 0.13 * len(caption.splitlines())
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(figure_width, figure_height), layout="constrained")
        axes_by_measure: dict[str, list[Axes]] = defaultdict(list)
        for position, panel in enumerate(panels, start=1):
            axes = figure.add_subplot(len(rows), len(rows[0]), position)
            axes_by_measure[panel.measure.name].append(axes)
            _draw_panel(axes, design, panel)
        for measure_axes in axes_by_measure.values():
            low = min(0, *(axes.dataLim.y0 for axes in measure_axes))
            high = max(0, *(axes.dataLim.y1 for axes in measure_axes))
            margin = 0.04 * (high - low) or 1
            for axes in measure_axes:
                axes.set_ylim(low - margin if low < 0 else low, high + margin)
        for axes, entries in zip(figure.axes, brackets, strict=False):
            _draw_brackets(axes, design.groups, entries)
        figure.supxlabel(caption, fontsize=7, color="#444444")
        files = {}
        for file_format in formats:
            capped_dpi = min(dpi, (MAX_PIXEL_COUNT / figure.get_size_inches().prod()) ** 0.5)
            content = io.BytesIO()
            figure.savefig(content, format=file_format, dpi=capped_dpi, metadata=METADATA_WITHOUT_DATE.get(file_format))
            figure.set_layout_engine("none")  # reuse the layout, which takes half of the time
            files[file_format] = content.getvalue()
    return files


def list_group_colours(group_count: int) -> list[str]:
    vermilion, blue, green, yellow, *other_colours = generate_class_colours(group_count + 4)
    return [f"#{bytes(colour).hex()}" for colour in (blue, vermilion, green, *other_colours, yellow)][:group_count]


def _format_caption(design: ExperimentDesign, panels: Sequence[Panel]) -> str:
    points = [point for panel in panels for group in panel.points.values() for point in group.values()]
    notes = [f"Each point is one {design.unit_noun}."]
    if any(len(point.slide_values) > 1 for point in points):
        notes.append("Faint dots are its slides.")
    notes.append("Bars: mean and 95% confidence interval.")
    if any(map(_has_paired_animals, panels)):
        notes.append(f"Lines join the same {design.unit_noun}.")
    if any(point.has_ood_slide for point in points):
        notes.append(
            "A hollow point is unreliable: it includes a slide that is mostly out-of-distribution (unlike the "
            "training data)."
        )
    if excluded_count := len(design.slides) - len(design.included_slides):
        notes.append(f"Slides excluded: {excluded_count}.")
    return " ".join(notes)


def _has_paired_animals(panel: Panel) -> bool:
    animals = [animal for group_points in panel.points.values() for animal in group_points]
    return len(animals) > len(set(animals))


def _draw_panel(axes: Axes, design: ExperimentDesign, panel: Panel) -> None:
    scale = panel.measure.scale
    groups = design.groups
    coordinates_by_animal: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for index, (group, hex_colour) in enumerate(zip(groups, list_group_colours(len(groups)), strict=True)):
        points = panel.points[group]
        if not points:
            continue
        marker_size = 26 if len(points) <= 15 else 12
        xs = (index + np.linspace(-0.34, 0.2, len(points) + 2)[1:-1]).tolist()
        slide_coordinates = [
            (x, scale * value)
            for x, point in zip(xs, points.values(), strict=True)
            if len(point.slide_values) > 1
            for value in point.slide_values.values()
        ]
        if slide_coordinates:
            slide_xs, slide_ys = np.transpose(slide_coordinates)
            axes.scatter(
                slide_xs, slide_ys, s=marker_size / 3, color=hex_colour, alpha=0.3, linewidths=0, clip_on=False
            )
        ys = [scale * point.value for point in points.values()]
        face_colours = ["none" if point.has_ood_slide else hex_colour for point in points.values()]
        axes.scatter(
            xs, ys, s=marker_size, facecolors=face_colours, edgecolors=hex_colour, clip_on=False, zorder=3, label=group
        )
        for animal, x, y in zip(points, xs, ys, strict=True):
            coordinates_by_animal[animal].append((x, y))
        mean_estimate = estimate_mean(ys)
        mean = mean_estimate.mean or 0
        axes.plot([index + 0.2, index + 0.38], [mean, mean], color="black", linewidth=1.6, clip_on=False)
        if mean_estimate.ci_low is not None and mean_estimate.ci_high is not None:
            axes.plot([index + 0.29] * 2, [mean_estimate.ci_low, mean_estimate.ci_high], color="black", linewidth=0.9)
    for coordinates in coordinates_by_animal.values():
        if len(coordinates) > 1:
            axes.plot(*np.transpose(coordinates), color="#999999", linewidth=0.5, zorder=1)
    labels = [f"{fill(group, 11, break_long_words=False)}\nn = {len(panel.points[group])}" for group in groups]
    is_wide = any(len(line) > 11 for label in labels for line in label.splitlines())
    axes.set_xticks(range(len(groups)), labels, rotation=35 if is_wide else 0, ha="right" if is_wide else "center")
    axes.set(ylabel=fill(panel.measure.label, 30), xlim=(-0.6, len(groups) - 0.4))
    title = ", ".join(filter(None, [design.format_region_name(panel.region), panel.variant]))
    axes.set_title(fill(title, 8 + 7 * len(groups)), fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_brackets(axes: Axes, groups: Sequence[str], brackets: Brackets) -> None:
    if not brackets:
        return
    low, high = axes.get_ylim()
    step = (high - low) * 0.09 / (1 - 0.09 * len(brackets))
    ticks = [tick for tick in axes.get_yticks() if low <= tick <= high]
    spans = [(groups.index(a), groups.index(b), text) for a, b, text in brackets]
    spans.sort(key=lambda span: span[1] - span[0])
    for level, (a, b, text) in enumerate(spans):
        y = high + step * (level + 0.25)
        axes.plot([a, a, b, b], [y - step / 6, y, y, y - step / 6], color="black", linewidth=0.6)
        axes.text((a + b) / 2, y + step / 12, text, ha="center", va="bottom", fontsize=7.5)
    axes.set(yticks=ticks, ylim=(low, high + step * len(brackets)))
    axes.spines["left"].set_bounds(low, high)
