"""Selection of the scenes among a file's images, and checks that histozoo supports their contents."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from histozoo.utils.errors import HistozooError

ASSOCIATED_IMAGE_WORDS = "label|macro|overview|thumbnail|preview|map"


class SeriesInfo(NamedTuple):
    name: str
    pixel_count: int
    has_mpp: bool


def find_scene_indices(series_infos: Sequence[SeriesInfo], path: Path) -> list[int]:
    """Return the indices of the series that are not macro or label images, which can show a patient's name.

    Converters drop the series' names, so a series with no pixel size is also excluded if the largest one has one.
    """
    associated_pattern = re.compile(f"(^|[#-] *)({ASSOCIATED_IMAGE_WORDS})([ _]?image)?$", re.IGNORECASE)
    indices = [index for index, info in enumerate(series_infos) if not associated_pattern.search(info.name.strip())]
    if not indices:
        raise HistozooError(f"{path} contains only a label or an overview image, and no scan.")
    largest_info = max((series_infos[index] for index in indices), key=lambda info: info.pixel_count)
    return [index for index in indices if series_infos[index].has_mpp or not largest_info.has_mpp]


def raise_unsupported_contents(path: Path, description: str) -> NoReturn:
    raise HistozooError(
        f"{path} contains {description}, which histozoo does not read. Export one 8- or 16-bit image of it as OME-TIFF."
    )


def raise_truncated(path: Path) -> NoReturn:
    raise HistozooError(f"{path} is truncated: it ends before its images do. Copy the file again.")


def check_dtype(path: Path, dtype: np.dtype) -> None:
    if dtype.name not in ("uint8", "uint16", "float32", "float64"):
        raise_unsupported_contents(path, f"{dtype} values")


def check_is_not_probability_map(path: Path, image_name: str | None, dtype: np.dtype) -> None:
    """Reject the probability maps that `infer` writes. They are identified by metadata, since users rename them."""
    if image_name == "probabilities" and dtype.kind == "f":
        raise HistozooError(f"{path} is a probability map, not a slide. Give the image that it was made from.")


def describe_stack(axis_sizes: dict[str, int], channel_names: Sequence[str] = ()) -> str:
    sizes_text = ", ".join(f"{axis}: {size}" for axis, size in axis_sizes.items())
    names_text = ", ".join(filter(None, channel_names)) if "channel" in axis_sizes else ""
    return f"a stack ({sizes_text})" + (f" with the channels {names_text}" if names_text else "")


def are_rgb_names(channel_names: Sequence[str]) -> bool:
    """Return whether three channels are named as RGB, or only numbered, as Bio-Formats does for an RGB scan."""
    names = [name.strip().lower() for name in channel_names]
    are_numbered = all(re.fullmatch(r"(ch(annel)?|c)?[ :_]*[\d:]*|rgb|brightfield", name) for name in names)
    return len(names) == 3 and (are_numbered or names in (["red", "green", "blue"], ["r", "g", "b"]))
