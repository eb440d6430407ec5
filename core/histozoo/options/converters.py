"""The types and converters of options that accept arrays or DataFrames. `--help` must not import NumPy."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from histozoo.utils.errors import UsageError

if TYPE_CHECKING:
    from histozoo.tables.sample_sheet import SampleSheet

# `--help` and the manual describe an option by the name of its type.
type Mask = Path | str
type Regions = Path
type Detections = Path
type MaskClasses = dict[str, str]


def convert_mask(value: object) -> Mask:
    from histozoo.tables.in_memory import to_mask

    return to_mask(value)


def convert_regions(value: object) -> Regions | None:
    from histozoo.tables.in_memory import to_regions_path

    return to_regions_path(value)


def convert_detections(value: object) -> Detections | None:
    from histozoo.tables.in_memory import to_detections_path

    return to_detections_path(value)


def convert_mask_classes(value: object) -> MaskClasses:
    """Convert a dict, or text such as "1=stroma,#ff0000=tumour", to a dict from each mask value to its class name."""
    pairs = (
        value.items() if isinstance(value, Mapping) else (pair.partition("=")[::2] for pair in str(value).split(","))
    )
    class_names = {}
    for key, name in pairs:
        mask_value = str(key).strip().lower()
        if (
            not re.fullmatch("0|[1-9][0-9]*|#[0-9a-f]{6}", mask_value)
            or mask_value in class_names
            or not str(name).strip()
        ):
            raise UsageError(
                f"--mask-classes has the invalid or repeated entry '{key}={name}'. Give each value or colour once, "
                "with a class name, such as 1=stroma,2=tumour or #ff0000=tumour."
            )
        class_names[mask_value] = str(name).strip()
    return class_names


def convert_channel_thresholds(value: object) -> dict[str, float]:
    """Accept a mapping, or text such as `NeuN=500,c-Fos=300`. On the command line, one value may hold several pairs."""
    text = ",".join(f"{key}={item}" for key, item in value.items()) if isinstance(value, Mapping) else str(value)
    pattern = re.compile(r"\s*([^=]+?)\s*=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*(?:,|$)")
    if pattern.sub("", text):
        raise UsageError(f"--channel-thresholds takes CHANNEL=NUMBER pairs, such as NeuN=500,c-Fos=300, not '{text}'.")
    return {name: float(number) for name, number in pattern.findall(text)}


def convert_authors(value: object) -> list[str]:
    """Accept a list of names, or text that separates them with semicolons or, if it has none, with commas."""
    text = ";".join(map(str, [*value, ""])) if isinstance(value, list | tuple) else str(value)
    return list(filter(None, map(convert_text, text.split(";" if ";" in text else ","))))


def convert_text(value: object) -> str:
    """Return `value` as one line of printable text."""
    return " ".join("".join(character if character.isprintable() else " " for character in str(value)).split())


def convert_sample_sheet(value: object) -> SampleSheet | None:
    from histozoo.tables.in_memory import to_sample_sheet

    return to_sample_sheet(value)
