"""The report of a validation, as one self-contained HTML page with Bland-Altman plots."""

import base64
import io
from collections.abc import Mapping, Sequence
from textwrap import fill

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from histozoo.cohorts.plots import METADATA_WITHOUT_DATE, STYLE, list_group_colours
from histozoo.cohorts.report import render_template
from histozoo.cohorts.validation.agreement import compute_frame_values
from histozoo.cohorts.validation.counted_sample import CountedMeasure, CountedSample
from histozoo.cohorts.validation.estimates import ValidationRow
from histozoo.cohorts.validation.report_text import describe_blinding, format_estimate

HTML_PREFIX = '<!DOCTYPE html>\n<html lang="en" class="histozoo-validation">'
AGREEMENT_LIMIT_SDS = 1.96


def plot_bland_altman(sample: CountedSample, entry: CountedMeasure) -> bytes:
    """Return an SVG of each frame's difference against its mean (Bland and Altman, Lancet 327:307, 1986)."""
    automatic, manual = compute_frame_values(sample, entry) * entry.measure.scale
    differences = automatic - manual
    noun = "test points" if sample.sampling.is_point_counting else "cells"
    with matplotlib.rc_context(STYLE):
        # A fixed layout takes half the time of a computed one.
        figure = Figure(figsize=(5.6, 3))
        axes = figure.add_axes((0.13, 0.16, 0.62, 0.72))
        for group, colour in zip(sample.groups, list_group_colours(len(sample.groups)), strict=True):
            rows = sample.frame_groups == group
            means = (automatic[rows] + manual[rows]) / 2
            axes.scatter(means, differences[rows], s=18, color=colour, alpha=0.6, linewidths=0)
        axes.axhline(0, color="#bbbbbb", linewidth=0.6, zorder=0)
        handles: list[Artist] = [*axes.collections] if len(sample.groups) > 1 else []
        labels = [fill(group, 16) for group in sample.groups[: len(handles)]]
        known_differences = differences[~np.isnan(differences)]
        if len(known_differences) > 1:
            mean = known_differences.mean()
            handles.append(axes.axhline(mean, color="black", linewidth=1))
            for sign in (-1, 1):
                limit = mean + sign * AGREEMENT_LIMIT_SDS * known_differences.std(ddof=1)
                line = axes.axhline(limit, color="black", linewidth=0.7, linestyle="--")
            handles.append(line)
            labels += ["mean", "95% limits\nof agreement"]
        axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
        axes.set(xlabel="Mean of automatic and manual", ylabel="Automatic minus manual")
        classes = " and ".join(sample.sampling.class_names[index] for index in entry.numerator)
        title = entry.label if entry.denominator else f"{noun} in each frame: {classes}"
        axes.set_title(fill(title, 60), fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
        content = io.BytesIO()
        figure.savefig(content, format="svg", metadata=METADATA_WITHOUT_DATE["svg"])
    return content.getvalue()


def render_report(
    sample: CountedSample,
    rows: Sequence[ValidationRow],
    warnings: Sequence[str],
    svgs: Mapping[str, bytes],
    methods: str,
) -> str:
    """Return the HTML of the report. `svgs` has the plot of each measure, by measure name."""
    return render_template(
        "validation/report.html.jinja",
        sample=sample,
        rows=rows,
        warnings=warnings,
        plots={name: base64.b64encode(svg).decode() for name, svg in svgs.items()},
        blinding=describe_blinding(sample),
        format_estimate=format_estimate,
        methods=methods,
    )
