"""The report's plots and thumbnails, as data URIs. User-supplied text is never drawn in them: it stays in the HTML."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageChops, ImageFilter, ImageOps
from sklearn.metrics import roc_curve

from histozoo.evaluation.report.data import Cases
from histozoo.utils.colours import Colour

CALIBRATION_BIN_COUNT = 10
THUMBNAIL_SIZE_PX = 256
OVERLAY_OPACITY = 0.55
CONTOUR_COLOUR = (240, 228, 66)


def plot_roc_curves(cases: Cases, colours: Sequence[str]) -> str:
    axes = _create_diagonal_axes("1 - specificity", "Sensitivity")
    for label, colour in enumerate(colours):
        is_class = cases.labels == label
        if 0 < np.sum(is_class) < len(is_class):
            false_positive_rate, true_positive_rate, _ = roc_curve(
                is_class, cases.probabilities[:, label], sample_weight=cases.weights
            )
            axes.plot(false_positive_rate, true_positive_rate, color=colour, linewidth=1.6)
    return _encode_svg(axes)


def plot_calibration_curve(cases: Cases) -> str:
    """Plot the observed accuracy against the probability of the predicted class."""
    axes = _create_diagonal_axes("Predicted probability", "Fraction correct")
    confidence = cases.probabilities.max(axis=1)
    bins = np.minimum((confidence * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    bin_weights = np.bincount(bins, cases.weights)
    is_occupied = bin_weights > 0
    mean_confidence, accuracy = (
        np.bincount(bins, cases.weights * values)[is_occupied] / bin_weights[is_occupied]
        for values in (confidence, cases.predicted_labels == cases.labels)
    )
    axes.plot(mean_confidence, accuracy, color="#0072b2", linewidth=1)
    axes.scatter(
        mean_confidence,
        accuracy,
        12 + 300 * bin_weights[is_occupied] / bin_weights.sum(),
        color="#0072b2",
        clip_on=False,
        zorder=3,
    )
    return _encode_svg(axes)


def plot_counts(counting: Mapping[str, Any] | None, colours: Sequence[str]) -> str | None:
    if not (counting and counting["images"]):
        return None
    manual, automatic = (np.array([image[key] for image in counting["images"]]) for key in ("manual", "automatic"))
    axes = _create_diagonal_axes("Manual count", "Automatic count", 1.05 * max(manual.max(), automatic.max(), 1))
    for label, colour in enumerate(colours):
        axes.scatter(manual[:, label], automatic[:, label], 16, colour, clip_on=False, zorder=3)
    return _encode_svg(axes)


def plot_bland_altman(counting: Mapping[str, Any] | None) -> str | None:
    """Draw the Bland-Altman plot of each image's total count."""
    if not (counting and counting["images"]):
        return None
    manual, automatic = (np.array([sum(image[key]) for image in counting["images"]]) for key in ("manual", "automatic"))
    axes = Figure(figsize=(4.4, 3.5), layout="constrained").subplots()
    axes.axhline(0, color="#aaaaaa", linestyle=":", linewidth=1)
    for name, level in (counting["agreement"] or {}).items():
        axes.axhline(level, color="#d55e00", linestyle="-" if name == "bias" else "--", linewidth=1)
    axes.scatter((manual + automatic) / 2, automatic - manual, 16, "#0072b2", clip_on=False, zorder=3)
    axes.set(xlabel="Mean of the two counts", ylabel="Automatic minus manual")
    axes.spines[["top", "right"]].set_visible(False)
    return _encode_svg(axes)


def plot_area_fractions(confusions: np.ndarray, colours: Sequence[str]) -> str:
    """Plot each image's predicted against its labelled area fractions, from its confusion matrix."""
    confusions = confusions[confusions.any(axis=(1, 2))]
    fractions = confusions / confusions.sum(axis=(1, 2), keepdims=True)
    axes = _create_diagonal_axes("Labelled area fraction", "Predicted area fraction")
    for label, colour in enumerate(colours):
        manual = fractions[:, label].sum(axis=1)
        axes.scatter(manual, fractions[:, :, label].sum(axis=1), 12, colour, clip_on=False, zorder=3)
    return _encode_svg(axes)


def render_overlays(pixels: np.ndarray, label_maps: Sequence[np.ndarray], colours: Sequence[Colour]) -> list[str]:
    """Return thumbnails of `pixels`, and of each of `label_maps` drawn over them. The label -1 is transparent."""
    images = [pixels]
    for labels in label_maps:
        blended_pixels = (pixels * (1 - OVERLAY_OPACITY) + np.array(colours)[labels] * OVERLAY_OPACITY).astype(np.uint8)
        images.append(np.where(labels[..., None] < 0, pixels, blended_pixels))
    size = THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX
    return [render_thumbnail(np.asarray(ImageOps.contain(Image.fromarray(image), size))) for image in images]


def render_thumbnail(pixels: np.ndarray) -> str:
    """Return a JPEG thumbnail of the patch `pixels`. If it has a cell mask channel, draw the cell's contour."""
    image = Image.fromarray(np.asarray(pixels[..., :3]))
    buffer = io.BytesIO()
    if pixels.shape[2] == 4:
        image = ImageOps.contain(image, (THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX))
        mask = Image.fromarray(np.asarray(pixels[..., 3])).resize(image.size).point(lambda value: 255 * (value > 127))
        image.paste(CONTOUR_COLOUR, mask=ImageChops.subtract(mask.filter(ImageFilter.MaxFilter(5)), mask))
    image.thumbnail((THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX))
    image.save(buffer, "JPEG", quality=88)
    return _to_data_uri("image/jpeg", buffer)


def _create_diagonal_axes(x_label: str, y_label: str, limit: float = 1) -> Axes:
    axes = Figure(figsize=(3.6, 3.5), layout="constrained").subplots()
    axes.plot([0, limit], [0, limit], color="#aaaaaa", linestyle=":", linewidth=1)
    axes.set(
        xlabel=x_label,
        ylabel=y_label,
        xlim=(-0.01 * limit, 1.01 * limit),
        ylim=(-0.01 * limit, 1.01 * limit),
        aspect="equal",
    )
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _encode_svg(axes: Axes) -> str:
    buffer = io.BytesIO()
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return _to_data_uri("image/svg+xml", buffer)


def _to_data_uri(media_type: str, buffer: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
