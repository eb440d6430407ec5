"""Stored results of pixels. They have the areas and the measures of tiles."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from histozoo.model.stains import STAIN_CLASSES
from histozoo.results.label_image import LABEL_IMAGE_NAME, LabelImage
from histozoo.results.predictions import Findings
from histozoo.results.statistics import RegionStatistics
from histozoo.results.summary import SlideSummary
from histozoo.tasks.report import Measure, Ratio
from histozoo.tasks.tile.report import TileReport
from histozoo.utils.colours import Colour, assign_class_colours
from histozoo.utils.geometry import Size

MAX_SAMPLES_PER_AXIS = 512


class PixelReport(TileReport):
    plural_noun = "pixels"

    def read_predictions(self, directory: Path, summary: SlideSummary, with_contours: bool) -> Findings:
        label_image = LabelImage.open(directory / LABEL_IMAGE_NAME, summary.mpp)
        shapes = label_image.level_shapes
        level = max(sum(max(shape) >= MAX_SAMPLES_PER_AXIS for shape in shapes) - 1, 0)
        names = list(summary.classes)
        classes = dict(zip(names, assign_class_colours(names, summary.class_colours), strict=True))
        size = summary.height or 1, summary.width or 1
        downsample = label_image.get_level_downsample(level)
        predictions = sample_predictions(label_image.levels[level][:], (0, 0), downsample, size, classes)
        return replace(predictions, label_image=label_image)

    def format_count(self, statistics: RegionStatistics) -> str:
        if statistics.area_mm2 is None:
            return f"{statistics.area_px or 0:,} px of tissue"
        return f"{statistics.area_mm2:,.3f} mm2 of tissue"

    def iter_measures(self, slides: Sequence[RegionStatistics]) -> Iterator[Measure]:
        measures = super().iter_measures(slides)
        if not slides[0].stain_measurement:
            yield from measures
            return
        stain = slides[0].stain_measurement.stain
        for measure in measures:
            yield replace(measure, is_default=measure.name == f"share_{STAIN_CLASSES[0]}")
        label = f"{stain.label}, mean {stain.quantity}"
        pooling = "means are weighted by area"
        area_field = "area_px" if any(slide.area_mm2 is None for slide in slides) else "area_mm2"
        ratio = partial(_compute_stain_mean, area_field, False)
        yield Measure(stain.mean_column, label, ratio, pooling, is_default=stain.kind != "unstained")
        ratio = partial(_compute_stain_mean, area_field, True)
        yield Measure(f"{stain.mean_column}_positive", f"{label} where positive", ratio, pooling, is_default=False)

    def describe_measurement(self, summary: SlideSummary) -> list[str]:
        if not (summary.stain_measurement and summary.model_facts):
            return []
        stain = summary.stain_measurement.stain
        sentences = []
        if stain.vectors:
            vectors = [stain.vectors[3:], stain.vectors[:3], *filter(None, [stain.third_vector])]
            vector_text = ", ".join(f"({', '.join(f'{value:g}' for value in vector)})" for vector in vectors)
            source = ", estimated from one image" if stain.vectors_source == "estimated" else ""
            sentences.append(
                f"The stain ({stain.name}) was separated by colour deconvolution (Ruifrok and Johnston, 2001), with "
                f"the stain vectors {vector_text}{source}."
            )
        sentences.append(
            f"In all images, tissue with an {stain.criterion} counted as positive for {stain.label}, at "
            f"{summary.model_facts.mpp:g} \u00b5m/px or the image's own pixel size if that was coarser."
        )
        return sentences


def _compute_stain_mean(area_field: str, is_positive_only: bool, statistics: RegionStatistics) -> Ratio | None:
    measurement = statistics.stain_measurement
    if measurement is None:
        return None
    mean = measurement.positive_mean if is_positive_only else measurement.mean
    classes = [statistics.classes[name] for name in STAIN_CLASSES[: 1 if is_positive_only else 2]]
    area = sum(getattr(class_area, area_field) or 0 for class_area in classes)
    return (mean or 0) * area, area


def sample_predictions(
    labels: np.ndarray,
    origin: tuple[int, int],
    downsample: tuple[float, float],
    slide_size: Size,
    classes: Mapping[str, Colour],
) -> Findings:
    """Return the classified points of a regular grid over the slide, each with a probability of 1 for its class.

    `labels` is a part of a label image with the `downsample`, which starts at the row and column `origin`.
    """
    spacing = math.ceil(max(slide_size) / MAX_SAMPLES_PER_AXIS)
    corners = []
    for axis, length in enumerate(slide_size):
        starts = np.arange(0, length, spacing)
        centres = (starts + np.minimum(starts + spacing, length)) / 2
        indices = (centres // downsample[axis]).astype(np.intp) - origin[axis]
        is_inside = (indices >= 0) & (indices < labels.shape[axis])
        labels = labels.take(indices[is_inside], axis)
        corners.append(starts[is_inside])
    rows, columns = np.nonzero(labels)
    coordinates = np.c_[corners[1][columns], corners[0][rows]].astype(float)
    probabilities = np.eye(len(classes), dtype=np.float32)[labels[rows, columns] - 1]
    is_ood = np.zeros(len(rows), bool)
    return Findings(list(classes), coordinates, probabilities, is_ood, (spacing, spacing), list(classes.values()))
