"""A job's result for each image: computing those that are missing, and telling whether they are stale."""

import shutil
from collections.abc import Iterable, Mapping
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from shapely.geometry.base import BaseGeometry

from histozoo.annotations.writing import write_annotations
from histozoo.cohorts.cohort_tables import COHORT_FILE_NAMES
from histozoo.results.class_regions import read_slide_regions
from histozoo.results.directories import SUMMARY_FILE_NAME, choose_result_names, read_summary, remove_result
from histozoo.results.summary import RESULT_FORMAT_VERSION, ResultKey, SlideSummary
from histozoo.slides.opening import read_slide_metadata
from histozoo.studies.calls import Call
from histozoo.studies.jobs.registry import JOBS
from histozoo.studies.regions import find_region_files, hash_regions, list_region_names
from histozoo.studies.signatures import hash_values, read_signature
from histozoo.studies.state import SETTINGS_FILE
from histozoo.studies.training import TrainableStudy
from histozoo.utils.errors import Cancelled, DiskFullError, HistozooError
from histozoo.utils.files import StrPath
from histozoo.utils.progress import Monitor

RESULTS_DIRECTORY = "results"
CORRECTIONS_DIRECTORY = "corrections"
UNGROUPED_SHEET_FILE = "samples-without-groups.csv"


class RunnableStudy(TrainableStudy):
    def __init__(self, image_directory: Path, job_name: str | None) -> None:
        super().__init__(image_directory, job_name)
        self.results_directory = self.directory / RESULTS_DIRECTORY
        self._region_studies = {name: RunnableStudy(image_directory, name) for name in self._list_region_jobs()}
        for study in self._region_studies.values():
            study.sheet = self.sheet

    @property
    def supports_corrections(self) -> bool:
        """Whether annotations can override the results. Those of the pretrained detector cannot be corrected."""
        return "corrected_images" in self.job.setting_names and self.has_model

    def is_corrected(self, image: Path) -> bool:
        return self.supports_corrections and self.get_image_name(image) in self.settings.corrected_images

    def set_corrected(self, images: Iterable[Path], is_corrected: bool) -> None:
        """Choose whether the annotations of `images` override their results. By default they only train the model."""
        names = set(map(self.get_image_name, images))
        other_names = set(self.settings.corrected_images) - names
        self.update_settings(corrected_images=sorted(other_names | names if is_corrected else other_names))

    def list_regions(self) -> list[tuple[str | None, str]]:
        """List the `region_job` and the `region` of each region of the setting `roi`, and of each tissue class."""
        roi_names = list_region_names(Path(self.settings.roi), self.images) if self.settings.roi else []
        if not self.settings.region_job:
            roi_names += [
                name for summary, is_current in self.results().values() if is_current for name in summary.regions
            ]
        regions: list[tuple[str | None, str]] = [(None, name) for name in sorted(set(roi_names))]
        for job_name, study in self._region_studies.items():
            if classes := study._get_run_classes():  # noqa: SLF001
                regions += [(job_name, name) for name in classes.names if name not in classes.excluded_names]
        return regions

    def read_region(self, image: Path) -> BaseGeometry | None:
        """Return the chosen region of `image`, or None if there is none."""
        region_name = self.settings.region
        if self.settings.region_job:
            summary, _ = self._get_region_study().results().get(image, (None, False))
            source = summary.folder if summary else None
        else:
            source = find_region_files(Path(self.settings.roi), self.images).get(image) if self.settings.roi else None
        if not (source and region_name):
            return None
        return read_slide_regions(source, read_slide_metadata(image)).regions.get(region_name)

    def results(self) -> dict[Path, tuple[SlideSummary, bool]]:
        """Return the summary of each image that has a result, and whether it is up to date. No pixels are read."""
        self._reload_changed_annotations()
        names = choose_result_names(self.images, self.results_directory, COHORT_FILE_NAMES)
        summaries = {
            image: _get_summary(self.results_directory / name) for image, name in zip(self.images, names, strict=True)
        }
        records = {} if self._needs_refit else self.made("keys")
        input_hashes = self._hash_inputs({Path(image): record["parts"] for image, record in records.items()})

        def is_current(image: Path, summary: SlideSummary) -> bool:
            record = records.get(str(image))
            return (
                record is not None
                and summary.format_version == RESULT_FORMAT_VERSION
                and summary.run == ResultKey.model_validate(record["key"])
                and record["inputs"] == input_hashes[image]
            )

        return {image: (summary, is_current(image, summary)) for image, summary in summaries.items() if summary}

    def update_results(self, monitor: Monitor | None = None) -> list[str]:
        """Compute each result that is missing or stale, and return the error message of each image that failed."""
        self._reload_changed_annotations()
        if self._needs_refit:
            self.train(monitor, teach=False)
        call = self._build_call()
        roi: StrPath | None = self.settings.roi
        if self.settings.region_job:
            roi = self._update_regions(monitor)
        samples = self.sheet.prepare_for_inference(self.directory / UNGROUPED_SHEET_FILE)
        call = call.add_options(samples=samples, roi=roi)
        if any(map(self.is_corrected, self.images)):
            call = call.add_options(corrections=self._write_corrections())
        for path in self.results_directory.glob("*.onnx"):  # `measure-stain` saves a model for each threshold
            path.unlink()
        # Each command's module has its function and its `open_pipeline`.
        module = import_module(f"histozoo.inference.{call.command}")
        function = getattr(module, call.command)
        options = function.options(**call.keywords, monitor=monitor or Monitor())
        *model, images = call.inputs
        with module.open_pipeline(*model, [images], self.results_directory, options) as (pipeline, writer):
            self._record_keys(writer.compute_keys(pipeline))
        self._remove_stale_results()
        summaries = self._call_and_log(function, call, self.results_directory, monitor, overwrite=True)
        return [summary.message for summary in summaries if summary.status in ("failed", "incomplete")]

    def _list_region_jobs(self) -> list[str]:
        """List the study's jobs whose classes this job can use as regions."""
        if self.job.provides_regions:
            return []
        first_job = self._read_settings(self.home).job
        existing_names = [name for name in JOBS if name == first_job or (self.home / name / SETTINGS_FILE).exists()]
        return [name for name in existing_names if JOBS[name].provides_regions]

    def _get_region_study(self) -> RunnableStudy:
        if self.settings.region_job not in self._region_studies:
            raise HistozooError(f"The job '{self.settings.region_job}' gives no regions. Choose another region.")
        return self._region_studies[self.settings.region_job]

    def _update_regions(self, monitor: Monitor | None) -> Path:
        """Bring the results of `region_job` up to date, and return their directory."""
        study = self._get_region_study()
        try:
            if sum(is_current for _, is_current in study.results().values()) < len(self.images):
                study.update_results(monitor)
        except Cancelled, DiskFullError:
            raise
        except HistozooError as error:
            raise HistozooError(f"The region comes from the job '{study.job.title}', which failed: {error}") from None
        return study.results_directory

    def _build_call(self) -> Call:
        return self.job.build_call(self.settings, self.image_directory, self.model if self.has_model else None)

    def _write_corrections(self) -> Path:
        """Write a file for each image, which is empty unless it is corrected, and return their directory."""
        directory = self.directory / CORRECTIONS_DIRECTORY
        shutil.rmtree(directory, ignore_errors=True)
        for image in self.images:
            annotations = self.annotations.get_annotations(image) if self.is_corrected(image) else []
            write_annotations(directory / f"{self.get_image_name(image)}.geojson", annotations)
        return directory

    def _remove_stale_results(self) -> None:
        """This also removes the results of images that are no longer in the study."""
        current_directories = {summary.folder for summary, is_current in self.results().values() if is_current}
        for path in list(self.results_directory.glob(f"*/{SUMMARY_FILE_NAME}")):
            summary = read_summary(path.parent)
            if summary and summary.run and summary.folder not in current_directories:
                remove_result(path.parent)

    def _record_keys(self, keys: Mapping[Path, tuple[ResultKey, list[Path]]]) -> None:
        """Store each image's result key with a hash of its inputs, so that `results` can check it without pixels."""
        input_hashes = self._hash_inputs({image: part_paths for image, (_, part_paths) in keys.items()})
        records: dict[str, Any] = {
            str(image): {"key": key.model_dump(), "parts": list(map(str, part_paths)), "inputs": input_hashes[image]}
            for image, (key, part_paths) in keys.items()
        }
        self._write_record("keys", records)

    def _hash_inputs(self, part_paths: Mapping[Path, Iterable[StrPath]]) -> dict[Path, str]:
        """Return a hash of all that each image's result depends on. `part_paths` has the further files of images."""
        try:
            call = self._build_call()
            region_hashes = self._hash_regions()
        except HistozooError:  # a run reports it
            return dict.fromkeys(self.images, "")
        corrected_images = set(filter(self.is_corrected, self.images))
        shared_hash = hash_values(call.command, call.keywords, self._model_digest, bool(corrected_images))
        return {
            image: hash_values(
                shared_hash,
                [read_signature(Path(path)) for path in (image, *part_paths.get(image, ()))],
                row.mpp,
                image in corrected_images and self.annotations.get_digest(image),
                region_hashes.get(image),
            )
            for image, row in self.sheet.rows.items()
        }

    def _hash_regions(self) -> dict[Path, str]:
        if self.settings.region_job:
            results = self._get_region_study().results().items()
            return {image: hash_values(summary.run) for image, (summary, is_current) in results if is_current}
        return hash_regions(Path(self.settings.roi), self.images) if self.settings.roi else {}


def _get_summary(directory: Path) -> SlideSummary | None:
    return _read_cached_summary(directory, read_signature(directory / SUMMARY_FILE_NAME))


@lru_cache(2048)
def _read_cached_summary(directory: Path, signature: str) -> SlideSummary | None:
    """`signature` is only a cache key. The panel asks for the results several times in each update."""
    return read_summary(directory)
