"""Selection of the channels of a fluorescence image, and of the nuclear channel among them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from histozoo.slides.read_options import MAX_CHANNEL_COUNT, ReadOptions
from histozoo.utils.errors import HistozooError

NUCLEAR_DYE_PATTERN = re.compile(r"dapi|hoe?chst|h33\d{3}|draq|to-?pro|sytox|sir-?dna|h2b|nucblue", re.IGNORECASE)
NUCLEAR_WORD_PATTERN = re.compile(r"(?<![a-z])(nuclei|nucleus|nuclear|nuc|dna|pi)(?![a-z])|propidium", re.IGNORECASE)
TRANSMITTED_LIGHT_PATTERN = re.compile(
    r"(?<![a-z])(dic|bf|ph|td|tl|dia|trans|t[- _]?pmt|esid)(?![a-z])|bright[- _]?field|phase|transmi|oblique",
    re.IGNORECASE,
)
RGB_NAMES = ("red", "green", "blue")
MIN_BLUE_RATIO = 0.2  # relative to the strongest colour, for blue to count as the counterstain
# A later channel must score this much higher to be chosen, so that a study's images get the same nuclear channel.
MIN_SCORE_RATIO = 1.5
MIN_NUCLEUS_RADIUS_PX = 2.5
MAX_NUCLEUS_ELONGATION = 3  # the area over that of the largest inscribed disc
# In standard deviations of the background.
MIN_CONTRAST = 3
FULL_CONTRAST = 6


def make_unique_names(names: Sequence[str]) -> list[str]:
    """Return `names`, with empty and duplicate names replaced by the channel's number."""
    name_counts = Counter(name.casefold() for name in names)
    return [name if name and name_counts[name.casefold()] == 1 else str(number) for number, name in enumerate(names, 1)]


def choose_channels(
    path: Path, names: Sequence[str], options: ReadOptions, read_window: Callable[[], np.ndarray | None]
) -> tuple[list[int], str]:
    """Return the indices of up to three channels, the nuclear channel first, and the source of that choice.

    `read_window` returns `[H, W, channels]` of a part of the image. It is called only if `names` are inconclusive.
    """
    if requested_indices := _find_requested_channels(path, names, options):
        return requested_indices, "option" if options.channels else "model"
    fluorescent_indices = [index for index, name in enumerate(names) if not TRANSMITTED_LIGHT_PATTERN.search(name)]
    if not fluorescent_indices:
        raise HistozooError(
            f"{path} has only transmitted light ({', '.join(names)}), and no fluorescence channel. Give --modality "
            "brightfield, or name a channel with --channels."
        )
    nuclear_indices = [
        index
        for pattern in (NUCLEAR_DYE_PATTERN, NUCLEAR_WORD_PATTERN)
        for index in fluorescent_indices
        if pattern.search(names[index])
    ]
    if nuclear_indices or len(fluorescent_indices) == 1:
        nuclear_index = (nuclear_indices or fluorescent_indices)[0]
        source = "metadata" if nuclear_indices or len(names) > 1 else "default"
    elif len(fluorescent_indices) > MAX_CHANNEL_COUNT:
        raise HistozooError(
            f"{path} has {len(names)} fluorescence channels, and none is named after a nuclear stain: "
            f"{', '.join(names)}. Pick up to three with --channels, the nuclear one first."
        )
    else:
        nuclear_index = _choose_by_content(names, fluorescent_indices, read_window())
        source = "estimated"
    order = sorted(range(len(names)), key=lambda index: (index != nuclear_index, index not in fluorescent_indices))
    return order[:MAX_CHANNEL_COUNT], source


def _find_requested_channels(path: Path, names: Sequence[str], options: ReadOptions) -> list[int]:
    """Return the indices of the channels that the user or the model names, or an empty list."""
    model_names = options.fluorescence.names if options.fluorescence else []
    if options.channels and model_names and len(options.channels) != len(model_names):
        raise HistozooError(
            f"The model takes the channels {', '.join(model_names)}. Give the same number of channels with --channels."
        )
    if not options.channels and len(names) == len(model_names) == 1 and "1" in (*names, *model_names):
        return [0]
    # A model's unnamed channel is not matched by number to a named channel.
    indices_by_number = {str(index + 1): index for index in range(len(names)) if options.channels}
    indices_by_name = indices_by_number | {name.casefold(): index for index, name in enumerate(names)}
    requested_names = options.channels or model_names
    missing_names = [name for name in requested_names if name.casefold() not in indices_by_name]
    if missing_names:
        purpose = f" for {', '.join(model_names)}" if model_names else ""
        raise HistozooError(
            f"{path} has no channel {missing_names[0]}. Its channels are {', '.join(names)}. "
            f"Use --channels to choose which to use{purpose}."
        )
    return [indices_by_name[name.casefold()] for name in requested_names]


def _choose_by_content(names: Sequence[str], candidates: list[int], window: np.ndarray | None) -> int:
    if window is None:
        return candidates[0]
    if tuple(name.lower() for name in names) == RGB_NAMES:
        strengths = np.ptp(np.percentile(window, [5, 99.98], axis=(0, 1)), axis=0)
        if strengths[2] >= MIN_BLUE_RATIO * strengths.max():
            return 2
        candidates = [
            index for index in np.argsort(-strengths).tolist() if strengths[index] >= MIN_BLUE_RATIO * strengths.max()
        ]
    scores = [_score_nuclei(window[..., index]) for index in candidates]
    return next(
        index for index, score in zip(candidates, scores, strict=True) if score * MIN_SCORE_RATIO >= max(scores)
    )


def _score_nuclei(plane: np.ndarray) -> float:
    """Score `plane` by the fraction of its signal that is in compact, filled objects, and by their number."""
    from scipy import ndimage
    from skimage.filters import threshold_otsu

    smoothed_plane = ndimage.gaussian_filter(plane.astype(np.float32), 1.5)
    if np.ptp(smoothed_plane) <= 1e-3 * np.abs(smoothed_plane).max():
        return 0
    is_signal = smoothed_plane > threshold_otsu(smoothed_plane)
    background_values = smoothed_plane[~is_signal]
    contrast = (smoothed_plane[is_signal].mean() - background_values.mean()) / max(background_values.std(), 1e-9)
    filled_mask = ndimage.binary_fill_holes(is_signal)
    labels, object_count = ndimage.label(filled_mask)
    areas, signal_areas = (
        np.bincount(labels[mask], minlength=object_count + 1)[1:] for mask in (filled_mask, is_signal)
    )
    radii = ndimage.maximum(ndimage.distance_transform_edt(filled_mask), labels, np.arange(1, object_count + 1))
    is_nucleus = (radii >= MIN_NUCLEUS_RADIUS_PX) & (areas <= MAX_NUCLEUS_ELONGATION * np.pi * radii**2)
    # Membranes and cytoplasm enclose holes.
    nuclear_fraction = (signal_areas * (signal_areas / areas) ** 2)[is_nucleus].sum() / signal_areas.sum()
    return float(
        nuclear_fraction * np.sqrt(is_nucleus.sum()) * np.interp(contrast, (MIN_CONTRAST, FULL_CONTRAST), (0.1, 1))
    )
