"""The conformance checks of a cell detector."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from histozoo.cells.maps import MapDetector, StoredDetector, serialise_graph
from histozoo.contract.components import CellDetector
from histozoo.contract.fitting import FitContext, MarkedImage
from histozoo.testing.check import Check, assert_condition, assert_light_import
from histozoo.utils.progress import Monitor
from histozoo.zoo.registry import Registry

CELLS_PER_ROW = 6


def detector_checks(name: str, settings: Mapping[str, object] | None = None) -> list[Check]:
    """Return the conformance checks of an installed cell detector.

    Parameters
    ----------
    name : str
        The cell detector's name.
    settings : mapping
        Values for its settings, for example to make its `fit` faster.

    Returns
    -------
    list of Check
        Call each check to run it. A failing check raises an AssertionError that says what to change.

    Examples
    --------
    >>> check = histozoo.testing.detector_checks("watershed")[0]
    >>> str(check)
    'watershed-light_import'
    >>> check()
    """
    subject = _DetectorUnderTest(name, settings or {})
    functions = (check_light_import, check_labels, check_flat_input, check_margin, check_learning)
    return [Check(name, function, subject) for function in functions]


@dataclass
class _DetectorUnderTest:
    name: str
    settings: Mapping[str, object]

    @cached_property
    def detector(self) -> CellDetector:
        detector = Registry().create_detector({**self.settings, "name": self.name})
        return detector.settled([_simulate_nuclei(detector.pixels_across).pixels], 8 / detector.pixels_across)


def _simulate_nuclei(diameter_px: float) -> MarkedImage:
    """Return a fully annotated image of well-separated purple discs on a pink background."""
    rng = np.random.default_rng(0)
    spacing_px = 3 * diameter_px
    centres = (
        np.indices((CELLS_PER_ROW,) * 2).reshape(2, -1).T + rng.uniform(0.4, 0.6, (CELLS_PER_ROW**2, 2))
    ) * spacing_px
    rows, columns = np.indices((int(CELLS_PER_ROW * spacing_px) + 5,) * 2) + 0.5
    distances = np.hypot(columns[..., None] - centres[:, 0], rows[..., None] - centres[:, 1])
    label_image = np.where(distances.min(axis=2) < diameter_px / 2, distances.argmin(axis=2) + 1, 0).astype(np.int32)
    pixels = ndimage.gaussian_filter(np.where(label_image[..., None], (85.0, 55, 135), (235, 205, 225)), (0.7, 0.7, 0))
    noisy_pixels = (pixels + rng.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8)
    return MarkedImage(noisy_pixels, centres, label_image, np.ones(label_image.shape, bool))


def check_light_import(subject: _DetectorUnderTest) -> None:
    registry = Registry()
    assert_light_import(registry, [registry.detectors.providers[subject.detector.name]])


def check_labels(subject: _DetectorUnderTest) -> None:
    pixels = _simulate_nuclei(subject.detector.pixels_across).pixels[:, 3:]
    label_image = subject.detector.label(pixels)
    assert_condition(
        label_image.shape == pixels.shape[:2] and label_image.dtype.kind in "iu" and label_image.min() >= 0,
        f"a block of the shape {pixels.shape} gives {label_image.dtype} of the shape {label_image.shape}. Return a "
        "non-negative integer for each pixel.",
    )
    assert_condition(
        (subject.detector.label(pixels) == label_image).all(), "the same block gives different cells a second time."
    )


def check_flat_input(subject: _DetectorUnderTest) -> None:
    for grey_level in (240, 255):
        background = np.full((96, 80, 3), grey_level, np.uint8)
        assert_condition(not subject.detector.label(background).any(), "it detects cells in blank background.")


def check_margin(subject: _DetectorUnderTest) -> None:
    detector = subject.detector
    unit_image = _simulate_nuclei(detector.pixels_across).pixels
    pixels = np.tile(unit_image, (1, 2 + detector.margin // len(unit_image) + 1, 1))
    darkened_pixels = pixels.copy()
    first_darkened_column = len(unit_image) + detector.margin
    darkened_pixels[:, first_darkened_column:] //= 3
    original_mask, darkened_mask = (
        detector.label(block)[:, : len(unit_image)] > 0 for block in (pixels, darkened_pixels)
    )
    assert_condition(
        (original_mask == darkened_mask).all(),
        f"pixels more than {detector.margin} px away change the detected cells, which would leave seams between "
        "blocks. Increase `margin`, and do not use statistics of a whole block.",
    )


def check_learning(subject: _DetectorUnderTest) -> None:
    detector = subject.detector
    if not detector.is_trainable:
        return
    assert_condition(
        detector.pixels_across == MapDetector.pixels_across,
        f"a trainable detector must have a `pixels_across` of {MapDetector.pixels_across}. Subclass MapDetector.",
    )
    image = _simulate_nuclei(detector.pixels_across)
    context = FitContext(monitor=Monitor(quiet=True))
    graphs = [detector.fit([image], context) for _ in range(2)]
    first_labels, second_labels = (
        StoredDetector(content=serialise_graph(graph)).label(image.pixels) for graph in graphs if graph
    )
    assert_condition(
        (first_labels == second_labels).all(),
        "two fits with the same annotations and seed give different cells. Seed all randomness with `context.seed`.",
    )
    cell_count = len(np.unique(first_labels[first_labels > 0]))
    assert_condition(
        abs(cell_count - len(image.centres)) <= len(image.centres) // 5,
        f"after fine-tuning on {len(image.centres)} well-separated cells, it detects {cell_count} in the same image.",
    )
