"""The writer of `infer` and `detect`: a directory for each slide, and the cohort tables."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from histozoo.annotations.shapes import Drawn
from histozoo.cohorts import cohort_tables
from histozoo.inference.journal import Journal
from histozoo.inference.pipeline import ChunkListener, Pipeline, SlideJob, Writer
from histozoo.inference.region_results import check_roi_is_not_output
from histozoo.model.predictors import ClassPredictor
from histozoo.options.commands import InferOptions
from histozoo.results.analysed_area import AnalysedArea
from histozoo.results.directories import (
    DIRECTORY_LAYOUT,
    SUMMARY_FILE_NAME,
    choose_result_names,
    read_summary,
    record_failure,
    update_stale_marker,
)
from histozoo.results.fiji import add_roi_set, remove_roi_set
from histozoo.results.run_records import TrainingImages
from histozoo.results.summary import ResultKey, SlideSummaries, SlideSummary
from histozoo.slides.fingerprint import compute_fingerprint
from histozoo.slides.opening import read_slide_metadata
from histozoo.tasks.base import Task
from histozoo.tasks.outputs import SlideOutputs
from histozoo.utils.errors import FileInUseError, HistozooError, format_bullets
from histozoo.utils.parallel import ordered_map

CHECK_STAGE = "Checking slides"
MIN_TABLE_INTERVAL_SECONDS = 30
MAX_TABLE_TIME_FRACTION = 0.02  # of the run: each update of the tables reads every result again


class ResultWriter(Writer[SlideSummary]):
    record_type = SlideSummary
    layout = DIRECTORY_LAYOUT
    has_overview = True

    def __init__(
        self, output_directory: Path, task: Task, predictor: ClassPredictor, paths: list[Path], options: InferOptions
    ) -> None:
        """Raise any error that would otherwise occur on every slide, or only once all are done."""
        task.check_inference(output_directory, options)
        check_roi_is_not_output(options.roi, output_directory, paths)
        cohort_tables.check_cohort_file_ownership(output_directory, bool(options.roi))
        self.output_directory = output_directory
        self._task = task
        self._predictor = predictor
        self._options = options
        self._tables = cohort_tables.WriteOutcome()
        self._corrections: Mapping[Path, list[Drawn]] = {}
        if options.corrections:
            self._corrections = task.read_corrections(Path(options.corrections), paths, options.mpp)

    def write_all(self, pipeline: Pipeline) -> SlideSummaries:
        """Run `pipeline`, and return the summary of each slide and of each that the sample sheet lacks a result for."""
        names = choose_result_names(pipeline.inputs.paths, self.output_directory, cohort_tables.COHORT_FILE_NAMES)
        summaries = pipeline.run(self, names)
        if self._tables.file_in_use_messages:
            raise HistozooError(
                "Each slide's own result is saved, "
                f"but not every table:{format_bullets(self._tables.file_in_use_messages)}"
            )
        return SlideSummaries([*summaries, *self._tables.excluded_summaries])

    def compute_keys(self, pipeline: Pipeline) -> dict[Path, tuple[ResultKey, list[Path]]]:
        """Return the key that `write_all` would use for each slide that opens, and the slide's `related_paths`."""
        keys = {}
        with self._options.monitor.stage(CHECK_STAGE, len(pipeline.inputs.paths), "slide") as advance:
            for path in pipeline.inputs.paths:
                # A reader may raise anything on a damaged file, which the run then reports.
                with suppress(Exception), pipeline.open_slide(path) as source:
                    keys[path] = pipeline.build_key(source, self), source.slide_task.slide.related_paths
                advance(1)
        return keys

    def get_key_settings(self, path: Path) -> dict[str, JsonValue]:
        settings: dict[str, JsonValue] = {}
        if self._predictor.excluded_classes:
            settings["excluded_classes"] = list(self._predictor.excluded_classes)
        if path in self._corrections:
            from histozoo.datasets.corrections import hash_annotations  # which imports SciPy

            settings["corrections"] = hash_annotations(self._corrections[path])
        return settings

    def find_finished(self, job: SlideJob) -> SlideSummary | None:
        summary = job.directory.read_finished_summary(self._create_outputs(job).file_names)
        if summary and self._options.roi_set:
            add_roi_set(job.directory.path)
        return summary

    def create_chunk_listener(self, job: SlideJob) -> ChunkListener | None:
        callback = self._options.monitor.on_findings
        if callback is None:
            return None
        outputs = self._create_outputs(job)
        return lambda content: callback(outputs.decode_predictions(content))

    def write(self, job: SlideJob, journal: Journal, seconds: Mapping[str, float]) -> SlideSummary:
        start_time = time.perf_counter()
        outputs = self._create_outputs(job)
        with job.directory.stage_outputs() as staging_directory:
            statistics, regions = outputs.write(staging_directory, journal, job.key.model_dump_json())
            roi_regions = outputs.roi.regions if outputs.roi else {}
            AnalysedArea(job.slide_task.survey.tissue, roi_regions, job.slide_task.searched_area).write(
                staging_directory
            )
            totals = journal.compute_totals()
            stage_seconds = {
                **seconds,
                "outputs": time.perf_counter() - start_time,
                "reading_in_all_threads": totals.read_seconds,
                "model_in_all_threads": totals.model_seconds,
            }
            summary = SlideSummary(
                **dict(statistics),
                **job.collect_metadata(totals),
                regions=regions,
                has_ood_regions=bool(outputs.roi and outputs.roi.is_ood),
                status=totals.get_status(is_empty=outputs.is_empty(statistics)),
                message=totals.error_message,
                folder=job.directory.path.absolute(),
                model_facts=outputs.describe_model(),
                class_colours=outputs.class_colours,
                seconds={stage: round(value, 3) for stage, value in stage_seconds.items()},
            )
            (staging_directory / SUMMARY_FILE_NAME).write_text(summary.model_dump_json(indent=2), encoding="utf-8")
            with suppress(FileInUseError):  # the last update of the tables reports it
                cohort_tables.remove_pooled_files(self.output_directory, should_warn=not self._options.samples)
            remove_roi_set(job.directory.path)
        if self._options.roi_set:
            add_roi_set(job.directory.path)
        return summary

    @contextmanager
    def track_run(self, records: dict[Path, SlideSummary]) -> Iterator[Callable[[Path], None]]:
        """Keep the tables up to date: before the run, at intervals, and however it ends."""
        stale_failures = self._record_stale_results(records)
        records.update(stale_failures)
        write_tables = partial(
            cohort_tables.write_cohort_tables,
            self.output_directory,
            records.values(),
            self._predictor.digest,
            self._task,
            self._options.samples,
        )
        due_time = time.monotonic() + MIN_TABLE_INTERVAL_SECONDS

        def on_slide_done(path: Path) -> None:
            nonlocal due_time
            summary = records[path]
            record_failure(self.output_directory, path, summary if summary.status == "failed" else None)
            if summary.run:
                TrainingImages.save(self._predictor.training_card, self.output_directory, self._predictor.digest)
            start_time = time.monotonic()
            if start_time > due_time:
                write_tables()
                write_seconds = time.monotonic() - start_time
                due_time = start_time + max(MIN_TABLE_INTERVAL_SECONDS, write_seconds / MAX_TABLE_TIME_FRACTION)

        has_multiple_slides = len(records) > 1
        if stale_failures or has_multiple_slides:
            write_tables()
        try:
            yield on_slide_done
        except BaseException:
            if has_multiple_slides:
                with suppress(OSError, HistozooError):
                    write_tables()
            raise
        self._tables = write_tables()

    def _create_outputs(self, job: SlideJob) -> SlideOutputs[Any]:
        return self._task.create_outputs(job.slide_task, self._predictor, self._corrections.get(job.path))

    def _record_stale_results(self, records: Mapping[Path, SlideSummary]) -> dict[Path, SlideSummary]:
        """Return a failure for each slide that has changed since its stored result.

        This precedes the run, so that no table shows such a result as done, whether the run fails or is interrupted.
        """
        stored_summaries = {}
        for path, record in records.items():
            summary = read_summary(self.output_directory / record.name)
            if summary and summary.run and Path(summary.slide).resolve() == path.resolve():
                stored_summaries[path] = summary
        if not stored_summaries:
            return {}
        failures = {}
        fingerprints = ordered_map(_read_fingerprint, stored_summaries, self._options.workers)
        with self._options.monitor.stage(CHECK_STAGE, len(stored_summaries), "slide") as advance:
            for (path, summary), current_fingerprint in zip(stored_summaries.items(), fingerprints, strict=True):
                if failure := update_stale_marker(summary, current_fingerprint):
                    failures[path] = failure
                advance(1)
        return failures


def _read_fingerprint(path: Path) -> str | None:
    with suppress(HistozooError, OSError):
        return compute_fingerprint(read_slide_metadata(path))
    return None
