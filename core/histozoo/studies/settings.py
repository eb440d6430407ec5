"""The settings of one of a study's jobs, and their migration from earlier formats."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from histozoo.utils.colours import Colour
from histozoo.utils.errors import HistozooError

QUICK_FINE_TUNING_STEPS = 80
ALL_MEASURES = "all"
EACH_REGION = "*"
INHERITED_SETTINGS = {"stain", "diameter", "channels", "plane", "roi", "group_column"}
"""The settings that a further job copies from the study's first job."""


class StudySettings(BaseModel):
    """The content of a job's `study.json`, whose keys are these field names."""

    job: str = "cells"
    """A key of `JOBS`."""
    classes: dict[str, Colour] = {}
    method: str | None = None
    """None for the default method of the job."""
    settings: dict[str, str] = {}
    """The settings of `method`."""
    patch_size: int | None = None
    stain: str | None = None
    """The stain of the cells to detect."""
    diameter: str | None = None
    teaching_steps: int = QUICK_FINE_TUNING_STEPS
    """The number of steps for fine-tuning the cell detector."""
    channels: str | None = None
    plane: str | None = None
    learns_at_once: bool = True
    """Whether the classifier is refitted after each correction."""
    corrected_images: list[str] = []
    """The relative paths of the images whose annotations override the model's result."""
    measured_stain: str = "dab"
    compartment: str = "nucleus"
    thresholds: dict[str, float] = {}
    """By DAB grade, stain or fluorescence channel. A missing one has its default."""
    roi: str | None = None
    region_job: str | None = None
    """The job whose classes are the regions, instead of those in `roi`."""
    region: str | None = None
    """The region in which groups are compared, or `EACH_REGION`. None for all regions combined."""
    measure: str | None = None
    """The measure that is compared, or `ALL_MEASURES`. None for the job's default."""
    group_column: str | None = None
    """The sample sheet's column of groups. None for the one with a usual name, such as treatment."""
    window: dict[str, Any] = {}
    """In the study's first job only: the job, image, view and tab that were last displayed."""


def read_settings(path: Path, image_names: Sequence[str]) -> StudySettings:
    """Read the settings at `path`. `image_names` are the relative paths of the study's images."""
    try:
        values = dict(json.loads(path.read_bytes()))
        return StudySettings.model_validate(values if "job" in values else _migrate_format_2(values, image_names))
    except ValueError, TypeError:
        raise HistozooError(
            f"{path} is damaged. Delete it: the annotations and the sample sheet are stored in other files."
        ) from None


def _migrate_format_2(values: dict[str, Any], image_names: Sequence[str]) -> dict[str, Any]:
    """Return the settings that repeat what format 2 computed: it corrected all images, and tested every measure."""
    return values | {
        "job": "cells" if values.get("cells", True) else "pixels" if values.get("pixels") else "tiles",
        "corrected_images": list(image_names) if values.get("keeps_corrections", True) else [],
        "measure": ALL_MEASURES,
        "region": EACH_REGION,
    }
