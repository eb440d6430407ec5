"""Render the report as one self-contained HTML page."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from histozoo.cells.search import select_evenly_spaced
from histozoo.datasets.patches import Patches
from histozoo.evaluation.report import plots
from histozoo.evaluation.report.data import Cases, MethodResult, PixelResult
from histozoo.utils.colours import Colour
from histozoo.utils.files import write_atomically
from histozoo.utils.provenance import get_histozoo_version

MAX_ERROR_EXAMPLES = 12
MAX_EXAMPLES_PER_ERROR_TYPE = 3
MAX_OVERLAY_EXAMPLES = 6
MIN_RELIABLE_GROUP_COUNT = 10


def write_report(
    path: Path,
    title: str,
    patches: Patches,
    class_names: list[str],
    class_colours: Sequence[Colour],
    method_results: Sequence[MethodResult],
) -> None:
    colours = [f"#{bytes(colour).hex()}" for colour in class_colours]
    _write_page(
        path,
        "report.html.jinja",
        patches,
        title=title,
        class_names=class_names,
        colours=colours,
        method_results=method_results,
        groups=_build_group_rows(patches, class_names, method_results),
        detection_errors=_build_detection_error_examples(patches, method_results[0]),
        bland_altman_plot=plots.plot_bland_altman(method_results[0].metrics.get("counting")),
        figures={
            result.name: {
                "roc": plots.plot_roc_curves(result.primary_cases, colours),
                "calibration": plots.plot_calibration_curve(result.primary_cases),
                "counts": plots.plot_counts(result.metrics.get("counting"), colours),
                "errors": _build_misclassification_examples(patches, class_names, result.levels["patch"])
                if patches.has_pixels
                else [],
            }
            for result in method_results
        },
    )


def write_pixel_report(
    path: Path,
    title: str,
    patches: Patches,
    class_names: list[str],
    class_colours: Sequence[Colour],
    results: Sequence[PixelResult],
) -> None:
    colours = [f"#{bytes(colour).hex()}" for colour in class_colours]
    _write_page(
        path,
        "pixels.html.jinja",
        patches,
        title=title,
        class_names=class_names,
        colours=colours,
        results=results,
        area_plots={result.name: plots.plot_area_fractions(result.confusions, colours) for result in results},
        examples={result.name: _build_overlay_examples(patches, result) for result in results},
    )


def _build_overlay_examples(patches: Patches, result: PixelResult) -> list[dict[str, Any]]:
    """Return examples at evenly spaced ranks of accuracy, including the lowest and the highest."""
    accuracies = {image: result.confusions[image].trace() / result.confusions[image].sum() for image in result.overlays}
    images = sorted(accuracies, key=lambda image: (accuracies[image], image))
    ranks = np.linspace(0, len(images) - 1, min(len(images), MAX_OVERLAY_EXAMPLES)).round().astype(int)
    samples = patches.dataset.samples
    return [
        {"file": samples[image].path.name, "accuracy": accuracies[image], "overlays": result.overlays[image]}
        for image in (images[rank] for rank in ranks)
    ]


def _write_page(path: Path, template_name: str, patches: Patches, **values: object) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("histozoo.evaluation.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["percent"] = lambda fraction: "n/a" if fraction is None else f"{100 * fraction:.1f}"
    page = environment.get_template(template_name).render(
        version=get_histozoo_version(),
        patches=patches,
        has_few_groups=patches.groups is not None and len(patches.group_names) < MIN_RELIABLE_GROUP_COUNT,
        **values,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")


def _build_group_rows(
    patches: Patches, class_names: list[str], method_results: Sequence[MethodResult]
) -> list[dict[str, Any]]:
    """Return each test group's label counts, and each method's accuracy on its cases."""
    if patches.groups is None:
        return []
    cases = method_results[0].primary_cases
    case_groups = patches.groups[cases.rows]
    rows: list[dict[str, Any]] = []
    for group in np.unique(case_groups):
        is_in_group = case_groups == group
        counts = np.bincount(cases.labels[is_in_group], cases.weights[is_in_group])
        correct_masks = [
            (result.primary_cases.predicted_labels == cases.labels)[is_in_group] for result in method_results
        ]
        rows.append(
            {
                "name": patches.group_names[group],
                "labels": [(class_names[label], round(counts[label])) for label in np.flatnonzero(counts)],
                "accuracies": [
                    np.average(is_correct, weights=cases.weights[is_in_group]) for is_correct in correct_masks
                ],
            }
        )
    return sorted(rows, key=lambda row: re.sub(r"\d+", lambda number: number[0].zfill(12), row["name"]))


def _build_detection_error_examples(patches: Patches, result: MethodResult) -> dict[str, list[dict[str, Any]]]:
    """Return examples of missed and spurious cells, sampled evenly over the images. All methods use one detector."""
    examples = {}
    for error_type, is_missed in {"Missed": True, "Spurious": False}.items():
        errors = [(record, pixels) for record, pixels in result.detection_errors if record[1] == is_missed]
        examples[error_type] = [
            {
                "thumbnail": plots.render_thumbnail(pixels),
                "file": patches.dataset.samples[image].path.name,
                "coordinates": coordinates,
            }
            for (image, _, *coordinates), pixels in select_evenly_spaced(errors, MAX_ERROR_EXAMPLES)
        ]
    return examples


def _build_misclassification_examples(patches: Patches, class_names: list[str], cases: Cases) -> list[dict[str, Any]]:
    """Return the most confident misclassifications.

    For variety, each combination of label, prediction and group has at most `MAX_EXAMPLES_PER_ERROR_TYPE`.
    """
    confidence = cases.probabilities.max(axis=1)
    predicted = cases.predicted_labels
    misclassified = np.flatnonzero(predicted != cases.labels)
    error_counts: Counter[tuple[int, ...]] = Counter()
    cases_by_row: dict[int, int] = {}
    for case in misclassified[np.argsort(-confidence[misclassified], kind="stable")].tolist():
        error_type = (cases.labels[case], predicted[case], cases.group_ids[case])
        error_counts[error_type] += 1
        if error_counts[error_type] <= MAX_EXAMPLES_PER_ERROR_TYPE:
            cases_by_row.setdefault(cases.rows[case], case)
        if len(cases_by_row) == MAX_ERROR_EXAMPLES:
            break
    return [
        {
            "thumbnail": plots.render_thumbnail(patches.pixels[row]),
            "label": class_names[cases.labels[case]],
            "predicted_class": class_names[predicted[case]],
            "probability": confidence[case],
            "file": patches.dataset.samples[patches.images[row]].path.name,
            "coordinates": patches.boxes[row, :2].tolist(),
        }
        for row, case in cases_by_row.items()
    ]
