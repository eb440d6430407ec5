"""A study's measure, its comparison of groups, and the validation that corrects it."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from histozoo.cohorts.analysis import ALL_REGIONS
from histozoo.cohorts.measures import list_measures
from histozoo.results.statistics import RegionStatistics, is_main_phenotype
from histozoo.slides.opening import read_slide_metadata
from histozoo.studies.calls import Call
from histozoo.studies.result_table import format_result_row
from histozoo.studies.runs import RunnableStudy
from histozoo.studies.settings import ALL_MEASURES, EACH_REGION
from histozoo.studies.signatures import hash_values
from histozoo.tasks.report import Measure
from histozoo.utils.errors import Cancelled, DiskFullError, HistozooError
from histozoo.utils.progress import Monitor

COMPARISON_DIRECTORY = "comparison"
VALIDATION_DIRECTORY = "validation"


class ComparableStudy(RunnableStudy):
    def __init__(self, image_directory: Path, job_name: str | None) -> None:
        super().__init__(image_directory, job_name)
        self._has_stored_mpp = False
        with suppress(HistozooError):
            self._has_stored_mpp = bool(read_slide_metadata(self.images[0]).mpp)

    @property
    def is_run_behind(self) -> bool:
        """Whether the results are missing or stale. Replacing an image or its result also makes them stale."""
        has_stale_result = not all(is_current for _, is_current in self.results().values())
        return has_stale_result or self.made("run").get("stamp") != self._run_hash

    def list_measures(self) -> list[Measure]:
        """List the measures that can be compared, the default first. Results add some, such as hotspots."""
        slides: list[RegionStatistics] = [
            summary for summary, is_current in self.results().values() if is_current and summary.status == "done"
        ]
        if not slides:
            slides = [self.job.describe_result(self.settings, self._get_run_classes())]
            has_mpp = self._has_stored_mpp or all(row.mpp for row in self.sheet.rows.values())
            slides[0].area_mm2 = 1 if has_mpp else None
        patterns = self.job.list_preferred_measures(slides[0].included_classes)

        def get_rank(measure: Measure) -> tuple[int, bool]:
            matches = [measure.name == pattern or fnmatchcase(measure.name, pattern) for pattern in patterns]
            return [*matches, True].index(True), not measure.is_default

        return sorted(list_measures(slides), key=get_rank)

    def get_measure(self) -> Measure | None:
        """Return the one measure that is compared: the chosen one if it exists, or else the default."""
        measures = [] if self.settings.measure == ALL_MEASURES else self.list_measures()
        return min(measures, key=lambda measure: measure.name != self.settings.measure, default=None)

    def format_results(self) -> dict[Path, tuple[dict[str, str], bool]]:
        """Return each image's values in the chosen region by column name, and whether they are up to date."""
        region = None if self.settings.region == EACH_REGION else self.settings.region
        measure = self.get_measure()
        return {
            image: (format_result_row(summary, region, measure if is_current else None), is_current)
            for image, (summary, is_current) in self.results().items()
        }

    def run(self, monitor: Monitor | None = None) -> None:
        """Compute each result that is not up to date, and compare the groups if there are any."""
        cautions = self.update_results(monitor)
        if self.job.unit and not self.has_model and self.count_annotations():
            cautions.append("The pretrained detector counted the cells. To use your annotations, train a model.")
        self._write_run_record(cautions, monitor)

    @property
    def frames_directory(self) -> Path:
        """The directory of the counting frames for the present results, region and measure. It may not exist.

        Other results have another directory, so no manual count is replaced, and restoring a result finds its counts.
        """
        summaries = [summary for summary, _ in self.results().values()]
        keys = [(summary.name, summary.run and summary.run.model_dump()) for summary in summaries]
        key = hash_values(keys, self.settings.region, self._find_counted_phenotype())
        return self.directory / VALIDATION_DIRECTORY / key[:12] / "frames"

    @property
    def validation_directory(self) -> Path:
        return self.frames_directory.with_name("report")

    def sample_frames(self, count: int | None = None, monitor: Monitor | None = None) -> None:
        """Sample counting frames from the results in the chosen region, or add frames until there are `count`."""
        from histozoo.cohorts.validation.sample_frames import sample_frames

        self._check_is_run()
        if self.settings.region == EACH_REGION:
            raise HistozooError("Frames are sampled from one region. Choose it under Results, and run the study.")
        options = {"count": count, "region": self.settings.region, "phenotype": self._find_counted_phenotype()}
        call = Call("sample_frames", [self.results_directory], options | self._get_group_options())
        self._call_and_log(sample_frames, call, self.frames_directory, monitor)

    def validate(self, monitor: Monitor | None = None) -> None:
        """Correct the results with the counted frames, and compare the groups again."""
        from histozoo.cohorts.validation.validate import validate

        self._check_is_run()
        call = Call("validate", [self.frames_directory], self._get_group_options())
        validation = self._call_and_log(validate, call, self.validation_directory, monitor)
        sentences: dict[str, list[str]] = {}
        for row, sentence in zip(validation.rows, validation.sentences, strict=True):
            sentences.setdefault(row.measure, []).append(sentence)
        self._write_record(
            "validation", {"stamp": self._run_hash, "sentences": sentences, "cautions": validation.cautions}
        )
        self._write_run_record(self.made("run").get("run_cautions", []), monitor)

    def _check_is_run(self) -> None:
        if self.is_run_behind:
            raise HistozooError("The results are missing or out of date. Run the study first.")

    def _get_group_options(self) -> dict[str, Any]:
        has_groups = len(self.sheet.groups) > 1
        return {"samples": self.sheet.path, "by": self.sheet.group_column_name} if has_groups else {}

    def _find_counted_phenotype(self) -> str | None:
        """Return the phenotype that people must count to validate the chosen measure, or None for the classes."""
        measure = self.get_measure()
        if measure is None:
            return None
        names = {name for summary, _ in self.results().values() for name in summary.phenotypes}
        name = "DAB+" if measure.name.startswith("dab_") else re.sub("^(share|count|per_mm2)_", "", measure.name)
        return name if name in names and is_main_phenotype(name) else None

    def _write_run_record(self, run_cautions: list[str], monitor: Monitor | None) -> None:
        cautions = [*run_cautions]
        record: dict[str, Any] = {"stamp": self._run_hash, "sentences": {}, "figures": {}, "cautions": cautions}
        record["run_cautions"] = run_cautions
        try:
            if len(self.sheet.groups) > 1:
                self._compare_groups(record, monitor)
        except Cancelled, DiskFullError:
            raise
        except HistozooError as error:
            cautions.append(f"The groups could not be compared: {error}")
        self._write_record("run", record)

    @property
    def _run_hash(self) -> str:
        settings = self.settings
        comparison_values = settings.measure, settings.region, self.sheet.group_column_name, self.sheet.unit_column_name
        return hash_values(self._hash_inputs({}), self.sheet.rows, self.sheet.columns, comparison_values)

    def _compare_groups(self, record: dict[str, Any], monitor: Monitor | None) -> None:
        """Run `compare`, and add its figures, sentences and warnings to the run's `record`."""
        from histozoo.cohorts.compare import compare

        measure = self.get_measure()
        if measure and self.settings.measure not in (None, measure.name):
            record["cautions"].append(f"The results have no {self.settings.measure}, so {measure.name} was compared.")
        has_regions = self.settings.roi or self.settings.region_job
        options = {
            **self._get_group_options(),
            "measures": measure and measure.name,
            "regions": has_regions and (self.settings.region or ALL_REGIONS),
        }
        call = Call("compare", [self.results_directory], options)
        if self.validation_directory.is_dir() and (
            not measure or measure.name in self.made("validation").get("sentences", {})
        ):
            call = call.add_options(validation=self.validation_directory)
        comparison = self._call_and_log(compare, call, self.directory / COMPARISON_DIRECTORY, monitor)
        record["figures"] = {name: str(path.relative_to(self.directory)) for name, path in comparison.figures.items()}
        record["labels"] = comparison.labels
        record["cautions"] += comparison.cautions + comparison.left_out
        record["report"] = str(comparison.report.relative_to(self.directory))
        for name, sentence in zip(comparison.to_frame()["measure"], comparison.sentences, strict=True):
            record["sentences"].setdefault(name, []).append(sentence)
