"""A slide's result as a RoiSet.zip. A set that the user has edited and saved over it is never modified."""

import logging
from pathlib import Path

from histozoo.annotations.reading import stream_annotations
from histozoo.annotations.roi_sets import is_generated_set, write_roi_set
from histozoo.utils.files import remove_file

ROI_SET_FILE_NAME = "RoiSet.zip"

logger = logging.getLogger(__name__)


def add_roi_set(directory: Path) -> None:
    path = directory / ROI_SET_FILE_NAME
    if not path.exists():
        write_roi_set(path, stream_annotations(directory / "objects.geojson.gz"))
    elif not is_generated_set(path):
        logger.warning("%s was not written by histozoo, and stays as it is. Move it to get this result's.", path)


def remove_roi_set(directory: Path) -> None:
    """Remove the ROI set of an earlier result, if histozoo wrote it."""
    if is_generated_set(directory / ROI_SET_FILE_NAME):
        remove_file(directory / ROI_SET_FILE_NAME)
