"""Each method's accuracy loss and out-of-distribution rate under each shift, on unseen slides of Kather-2016.

It also reports the losses of tfts-lstm under other fading curves, and the classification of DAB-positive and negative
cells with and without stain augmentation.
"""

from pathlib import Path
from unittest import mock

import histozoo
import numpy as np
from histozoo.evaluation.shifts import SHIFTS, Shift
from protocols import evaluate_kather_by_slide, parse_arguments

AUGMENTATION_MODES = ("auto", "never")
INTENSITY_LEVELS = np.arange(256) / 255
FADING_CURVES = {
    "50% white": 0.5 + 0.5 * INTENSITY_LEVELS,
    **{f"optical density x {factor}": INTENSITY_LEVELS**factor for factor in (0.8, 0.65, 0.5)},
}


def format_header() -> str:
    shifts = [name.capitalize() for name in list(SHIFTS)[1:]]
    columns = ["Method", "Accuracy", *shifts, "Error rate: flagged, unflagged", "The same, under shifts"]
    return f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|"


def format_row(name: str, metrics: dict) -> str:
    shifts = [f"{100 * shift['loss']:.1f} ({shift['unfamiliar_share']:.0%})" for shift in metrics["shifts"].values()]
    errors = f"{metrics['error_if_unfamiliar'] or 0:.0%}, {metrics['error_if_familiar']:.0%}"
    return (
        f"| {name} | {metrics['accuracy']:.3f} | {' | '.join(shifts[1:])} "
        f"| {errors} | {format_shifted_error_rates(metrics)} |"
    )


def format_shifted_error_rates(metrics: dict) -> str:
    """Format the error rates of flagged and unflagged tiles, pooled over the shifts, which all use the same tiles."""
    shifts = list(metrics["shifts"].values())[1:]
    ood_fractions = np.array([shift["unfamiliar_share"] for shift in shifts])
    error_rates = []
    for key, weights in {"error_if_unfamiliar": ood_fractions, "error_if_familiar": 1 - ood_fractions}.items():
        error_rates.append(weights @ [shift[key] or 0 for shift in shifts] / max(weights.sum(), 1e-9))
    return ", ".join(f"{error_rate:.0%}" for error_rate in error_rates)


def make_lookup_shift(curve: np.ndarray) -> Shift:
    lookup_table = np.rint(255 * curve).astype(np.uint8)
    return lambda pixels, _: lookup_table[pixels]


def print_fading_losses(data_directory: Path, method: str, output_directory: Path) -> None:
    """Score `FADING_CURVES` on the same folds and tiles as the standard shifts."""
    fading_shifts = {name: make_lookup_shift(curve) for name, curve in FADING_CURVES.items()}
    # The HTML report has captions for the standard shifts only.
    with mock.patch.dict(SHIFTS, fading_shifts), mock.patch("histozoo.evaluation.evaluate.write_report"):
        shift_scores = evaluate_kather_by_slide(data_directory, method, output_directory)["shifts"]
    for name in FADING_CURVES:
        print(f"{method}, {name}: {100 * shift_scores[name]['loss']:.1f} points lost", flush=True)


def evaluate_ki67(data_directory: Path, methods: list[str], output_directory: Path) -> None:
    options = {"method": methods, "cells": True, "mpp": 0.25, "folds": 3}
    for mode in AUGMENTATION_MODES:
        results = histozoo.evaluate(
            data_directory / "ki67", output_directory / f"ki67-{mode}", stain_augmentation=mode, **options
        )
        for method, metrics in results.items():
            print(
                f"ki67, {method}, {mode}: balanced accuracy {metrics['balanced_accuracy']:.3f}, "
                f"{100 * metrics['shifts']['paler']['loss']:.1f} points lost if paler, "
                f"augmented in {sum(metrics['stain_augmentation'])} folds",
                flush=True,
            )


def main() -> None:
    arguments = parse_arguments(__doc__)
    print(format_header())
    for method in arguments.methods:
        print(format_row(f"`{method}`", evaluate_kather_by_slide(arguments.data, method, arguments.output)), flush=True)
    if "tfts-lstm" in arguments.methods:
        print_fading_losses(arguments.data, "tfts-lstm", arguments.output / "fading")
    evaluate_ki67(arguments.data, list(arguments.methods), arguments.output)


if __name__ == "__main__":
    main()
