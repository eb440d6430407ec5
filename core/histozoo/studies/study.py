"""A study's previews and its export."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np

from histozoo.slides.formats.registry import IMAGE_EXTENSIONS
from histozoo.slides.scenes import get_main_file
from histozoo.studies.comparison import COMPARISON_DIRECTORY, VALIDATION_DIRECTORY, ComparableStudy
from histozoo.studies.jobs.base import Job
from histozoo.studies.jobs.registry import JOBS
from histozoo.studies.previews.base import Coordinates, Preview, PreviewRequest
from histozoo.studies.settings import ALL_MEASURES, EACH_REGION
from histozoo.studies.single_images import link_image, save_array
from histozoo.studies.training import COMMANDS_FILE
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import StrPath, write_atomically
from histozoo.utils.geometry import Size
from histozoo.utils.progress import Monitor

ZARR_METADATA_FILES = (".zgroup", ".zattrs", ".zarray")


class Study(ComparableStudy):
    """A directory of images with their animals or patients and groups, and one job's annotations, model and results.

    All of these are stored in the subdirectory `histozoo-study`, as the files that the commands read and write. If
    the image directory is read-only, they are stored in the user's data directory. `home` is the directory in use.
    The study's first job has its files in `home`, and each further job in a subdirectory. `directory` is this job's.

    Parameters
    ----------
    folder : path or array
        The directory of images, whose files are never changed. The study of a single image file or array is stored in
        the user's data directory.
    job : str
        "cells", "ihc", "stain", "pixels" or "tiles". By default the job that napari showed last, or else the first.

    Examples
    --------
    >>> import shutil
    >>> study = histozoo.Study(shutil.copytree("tiles/epithelium", "photos"))
    >>> study.sheet.edit(study.images[:2], animal="rat 1", group="sham")
    >>> stain_study = histozoo.Study("photos", "stain")
    >>> stain_study.update_settings(thresholds={"dab": 0.3}, measure="mean_od")
    >>> stain_study.sheet.rows[study.images[0]].group, stain_study.get_measure().label
    ('sham', 'dab, mean optical density')
    """

    JOBS: ClassVar[Mapping[str, Job]] = JOBS
    ALL_MEASURES: ClassVar = ALL_MEASURES
    EACH_REGION: ClassVar = EACH_REGION

    def __init__(self, folder: StrPath | np.ndarray, job: str | None = None) -> None:
        super().__init__(_prepare_image_directory(folder), job)

    def preview(self, image: Path, around: Coordinates, monitor: Monitor | None = None) -> Preview:
        """Analyse the part of `image` near the x, y point `around`, as a run would. A small image is done in full."""
        model = self.model if self.has_model else None
        training_options = self._build_training_call("train", not model).keywords if self.job.unit else {}
        can_fit = self.is_auto_refit_active and (model or len(+self.count_annotations()) > 1)
        refit = (self.image_directory, self._training_hash + self._model_digest) if can_fit else None
        mpp = self.sheet.rows[image].mpp
        monitor = monitor or Monitor(quiet=True)
        return self.job.compute_preview(
            PreviewRequest(image, around, mpp, self.settings, monitor, model, training_options, refit)
        )

    def create_empty_preview(self, size: Size, diameter: float) -> Preview:
        """Return a preview without predictions, which edits annotations. `diameter` is 0 unless cells are counted."""
        return self._model_job.preview_type.create_empty(size, self.classes, diameter)

    def export(self, parent: StrPath) -> Path:
        """Copy the tables, figures, reports, model and commands to a new directory in `parent`, and return its path."""
        self._check_is_run()
        if Path(parent).resolve().is_relative_to(self.image_directory):
            raise HistozooError(
                "Choose a directory outside the image directory, or the exported figures would be read as images."
            )
        base_name = f"{self.image_directory.name} results"
        names = (f"{base_name} {number}" if number > 1 else base_name for number in range(1, 10_000))
        export_directory = next(Path(parent, name) for name in names if not Path(parent, name).exists())
        try:
            for relative_path, source_path in self._list_exported_files().items():
                with write_atomically(export_directory / relative_path) as temporary_path:
                    shutil.copyfile(source_path, temporary_path)
        except BaseException:
            shutil.rmtree(export_directory, ignore_errors=True)
            raise
        return export_directory

    def _list_exported_files(self) -> dict[Path, Path]:
        """Return each file to export by its path in the export, including the model and results of the regions."""
        paths = [self.results_directory, self.sheet.path, self.home / COMMANDS_FILE]
        if self.has_model:
            paths.append(self.model)
        if "report" in self.made("run"):
            paths.append(self.directory / COMPARISON_DIRECTORY)
        if not self.is_score_behind:
            paths.append(self.report.parent)
        sources = {Path(path.name): path for path in paths}
        sources[Path(VALIDATION_DIRECTORY)] = self.frames_directory.parent
        if self.settings.region_job:
            region_study = self._get_region_study()
            sources |= {
                Path("tissue", path.name): path for path in (region_study.model, region_study.results_directory)
            }
        files = {
            target / file.relative_to(source): file
            for target, source in sources.items()
            for file in (source, *source.rglob("*"))
            if file.is_file()
        }
        return {target: file for target, file in files.items() if _is_exported(target)}


def _prepare_image_directory(source: StrPath | np.ndarray) -> Path:
    if isinstance(source, np.ndarray):
        return save_array(source)
    path = Path(source)
    if not get_main_file(path).exists():
        raise HistozooError(f"{path} does not exist. Choose a directory of images, or one image.")
    return path if path.is_dir() and not path.name.lower().endswith(IMAGE_EXTENSIONS) else link_image(path)


def _is_exported(relative_path: Path) -> bool:
    """Return False for fold results and hidden working files, except for Zarr's hidden metadata files."""
    return not any(
        part == "fold-results" or (part.startswith(".") and part not in ZARR_METADATA_FILES)
        for part in relative_path.parts
    )
