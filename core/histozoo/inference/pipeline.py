"""The loop over slides: open, calibrate, plan chunks, map one function over them, journal, write."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import JsonValue

from histozoo.annotations.regions import read_tissue_mask
from histozoo.inference.batches import SlideInputs, run_slides
from histozoo.inference.executors import ClusterBackend, LocalBackend
from histozoo.inference.journal import ChunkTotals, Journal, open_journal
from histozoo.inference.leakage import is_training_slide
from histozoo.inference.region_results import build_roi_settings
from histozoo.inference.survey import load_survey, save_survey, survey_slide
from histozoo.model.devices import DEVICE_NAMES
from histozoo.model.predictors import Predictor
from histozoo.options.commands import InferOptions
from histozoo.results.directories import ResultDirectory, ResultLayout, lock_result_directory
from histozoo.results.summary import ResultKey, SlideMetadata
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.slides.fingerprint import compute_fingerprint
from histozoo.slides.opening import open_calibrated_slide
from histozoo.tables.sidecars import compute_file_digest
from histozoo.tasks.base import Task
from histozoo.tasks.slide_task import ChunkContext, SlideTask
from histozoo.utils.provenance import get_histozoo_version

type ChunkListener = Callable[[bytes], object]


class OpenSlideTask(NamedTuple):
    path: Path
    slide_task: SlideTask
    files: Mapping[str, Path]
    """The slide's `mask`, `roi` and `detections`, where the user gave them."""


@dataclass(frozen=True)
class SlideJob:
    """One slide whose result is locked for this run."""

    path: Path
    slide_task: SlideTask
    key: ResultKey
    directory: ResultDirectory

    def collect_metadata(self, totals: ChunkTotals) -> dict[str, Any]:
        """Return the fields of `SlideMetadata` that every kind of result has."""
        slide = self.slide_task.slide
        grid = self.slide_task.grid
        return {
            "name": self.directory.path.name,
            "slide": str(slide.path.absolute()),
            "height": slide.size[0],
            "width": slide.size[1],
            "mpp": slide.mpp,
            "mpp_source": slide.mpp_source,
            "model": self.slide_task.context.predictor.name,
            "calibration": self.slide_task.calibration,
            "was_trained_on": is_training_slide(self.slide_task),
            "run": self.key,
            "level": slide.levels.index(grid.level),
            "resampled": grid.is_resampled,
            "tile_height": grid.tile_height,
            "tile_width": grid.tile_width,
            "provider": totals.provider,
            "device": totals.provider and ",".join(DEVICE_NAMES[name] for name in totals.provider.split(",")),
            "precision": self.slide_task.context.predictor.precision,
            "histozoo_version": get_histozoo_version(),
        }


class Writer[Record: SlideMetadata](ABC):
    """Turns each slide's journal into files in `output_directory`, and a record that describes them."""

    record_type: type[Record]
    output_directory: Path
    layout: ResultLayout
    has_overview = False

    @abstractmethod
    def get_key_settings(self, path: Path) -> dict[str, JsonValue]:
        """Return what the files of the slide at `path` depend on, beside its chunks."""

    @abstractmethod
    def find_finished(self, job: SlideJob) -> Record | None:
        """Return the stored result if it is complete and has `job.key`. Raise an error for any other result."""

    @abstractmethod
    def write(self, job: SlideJob, journal: Journal, seconds: Mapping[str, float]) -> Record:
        """Write the slide's files atomically. `seconds` has the duration of each stage so far."""

    def create_chunk_listener(self, job: SlideJob) -> ChunkListener | None:
        return None

    @contextmanager
    def track_run(self, records: dict[Path, Record]) -> Iterator[Callable[[Path], None]]:
        """Enclose the run, which updates `records`. Yield a callback for each finished slide, with its path."""
        yield lambda _: None


@dataclass(frozen=True)
class Pipeline:
    """What all the slides of one `infer`, `detect` or `embed` share."""

    task: Task
    predictor: Predictor
    inputs: SlideInputs
    options: InferOptions
    backend: LocalBackend | ClusterBackend

    def run[Record: SlideMetadata](self, writer: Writer[Record], names: Sequence[str]) -> list[Record]:
        """Return a record for each slide, whose result is stored under its entry in `names`."""
        names_by_path = dict(zip(self.inputs.paths, names, strict=True))
        records = {
            path: writer.record_type(status="unfinished", name=name, slide=str(path.absolute()))
            for path, name in names_by_path.items()
        }
        finished_directories = list[ResultDirectory]()
        with (
            writer.track_run(records) as on_slide_done,
            self.options.monitor.stage("Slides", len(records), "slide") as advance,
            closing(run_slides(partial(self._run_slide, writer), names_by_path, self.backend)) as outcomes,
        ):
            for path, outcome in outcomes:
                if isinstance(outcome, str):
                    records[path] = records[path].model_copy(update={"status": "failed", "message": outcome})
                else:
                    records[path], directory = outcome
                    # The journal of a slide with unread chunks stays, so that the next run retries only those.
                    if records[path].status != "incomplete":
                        finished_directories.append(directory)
                # --overwrite would redo finished slides after an interruption, so their journals stay until the end.
                while finished_directories and not self.options.overwrite:
                    finished_directories.pop().remove_work_files()
                on_slide_done(path)
                advance(1)
        for directory in finished_directories:
            directory.remove_work_files()
        return list(records.values())

    def _run_slide[Record: SlideMetadata](
        self, writer: Writer[Record], path: Path, name: str, should_wait: bool
    ) -> tuple[Record, ResultDirectory]:
        """If another run holds the slide's lock, wait with `should_wait`, or else raise `Timeout`."""
        options = self.options
        monitor = options.monitor if should_wait else None
        with self.open_slide(path) as source:
            key = self.build_key(source, writer)
            with lock_result_directory(writer.output_directory, name, path, key, monitor, writer.layout) as directory:
                job = SlideJob(path, source.slide_task, key, directory)
                finished_record = None if options.overwrite else writer.find_finished(job)
                if finished_record:
                    return finished_record, directory
                user_mask = self.read_user_mask(source)
                with open_journal(directory.journal_path) as journal:
                    seconds = {"mask": self.run_survey(job.slide_task, user_mask, journal, writer.has_overview)}
                    listener = writer.create_chunk_listener(job)
                    seconds["tiles"] = self.process_chunks(job.slide_task, journal, directory.path.name, listener)
                    record = writer.write(job, journal, seconds)
                    is_journal_obsolete = record.status != "incomplete" and not options.overwrite
                    if is_journal_obsolete:
                        journal.discard_uncommitted()
                if is_journal_obsolete:
                    directory.remove_journal()
                return record, directory

    @contextmanager
    def open_slide(self, path: Path) -> Iterator[OpenSlideTask]:
        options = self.options
        patch = self.predictor.patch
        read_options = options.build_read_options().apply_patch_spec(patch)
        read_options = read_options.with_modality_detection(options.mask == "auto" or patch.modality != "brightfield")
        with open_calibrated_slide(path, options.mpp or self.inputs.mpps.get(path), read_options) as slide:
            if path in self.inputs.mpps and not options.mpp:
                slide.mpp_source = "sample sheet"
            files = {role: find_file(path) for role, find_file in self.inputs.sidecars.items()}
            context = ChunkContext(
                self.predictor, slide, compute_fingerprint(slide), options.native, options.overlap, read_options
            )
            if self.inputs.region_results:
                files["roi"] = self.inputs.region_results.find_result(path, context.fingerprint)
            slide_task = self.task.start_slide(context, files, options)
            if options.margin:
                slide_task.request_margins(options.margin, options.margin_regions)
            yield OpenSlideTask(path, slide_task, files)

    def build_key(self, source: OpenSlideTask, writer: Writer[Any]) -> ResultKey:
        options = self.options
        context = source.slide_task.context
        files = source.files
        settings: dict[str, JsonValue] = {
            "mpp": context.slide.mpp,
            "native": options.native,
            "mask": compute_file_digest(files["mask"]) if "mask" in files else str(options.mask),
            **(build_roi_settings(files["roi"]) if "roi" in files else {}),
            **({"overlap": options.overlap} if options.overlap else {}),
            **({"precision": self.predictor.precision} if self.predictor.precision != "float32" else {}),
            **context.read_options.settings,
            **source.slide_task.settings,
            **writer.get_key_settings(source.path),
        }
        return ResultKey(model_sha256=self.predictor.digest, slide_fingerprint=context.fingerprint, settings=settings)

    def read_user_mask(self, source: OpenSlideTask) -> TissueMask | None:
        """Return the mask that the option `mask` specifies, or None if the tissue is to be detected."""
        slide = source.slide_task.slide
        if "mask" in source.files:
            return read_tissue_mask(source.files["mask"], slide)
        return None if self.options.mask == "auto" else TissueMask.from_slide_size(slide.size)

    def run_survey(
        self, slide_task: SlideTask, user_mask: TissueMask | None, journal: Journal, has_overview: bool
    ) -> float:
        """Give `slide_task` its survey, from `journal` if that has one, and return the seconds taken."""
        start_time = time.perf_counter()
        survey = load_survey(journal, slide_task.slide.size)
        if survey is None:
            function = partial(survey_slide, type(slide_task.grid), user_mask, has_overview, self.backend.workers)
            (survey,) = self.backend.map(function, [slide_task.context])
            save_survey(journal, survey)
        slide_task.set_survey(survey, user_mask is not None)
        return time.perf_counter() - start_time

    def process_chunks(
        self, slide_task: SlideTask, journal: Journal, stage_name: str, listener: ChunkListener | None = None
    ) -> float:
        """Add to `journal` the chunks that it lacks, and return the seconds taken. `listener` gets every chunk."""
        start_time = time.perf_counter()
        plan = slide_task.plan_chunks(self.backend.workers)
        journal.set_plan(plan.key)
        finished_indices = journal.get_finished_indices()
        missing_chunks = {index: chunk for index, chunk in enumerate(plan.chunks) if index not in finished_indices}
        process_chunk = partial(slide_task.process_chunk, slide_task.context)
        results = self.backend.map(process_chunk, missing_chunks.values(), slide_task.allows_processes)
        with closing(results), self.options.monitor.stage(stage_name, sum(plan.sizes), plan.progress_unit) as advance:
            advance(sum(plan.sizes[index] for index in finished_indices))
            if listener:
                for content in journal.read_contents(0, slide_task.slide.size[0]):
                    listener(content)
            for index, result in zip(missing_chunks, results, strict=True):
                journal.add(index, result)
                if listener:
                    listener(result.content)
                advance(plan.sizes[index])
        slide_task.grid.level.clear_cache()  # the writer can use that memory
        return time.perf_counter() - start_time
