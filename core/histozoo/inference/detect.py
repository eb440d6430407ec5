"""`detect`: cell detection and measurement with no training."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from histozoo.annotations.reading import stream_annotations
from histozoo.annotations.roi_sets import write_roi_set
from histozoo.annotations.writing import is_generated, open_feature_file
from histozoo.cells.detectors import choose_detector
from histozoo.cohorts import cohort_tables
from histozoo.contract.components import CellDetector
from histozoo.inference.batches import find_inputs, open_backend
from histozoo.inference.executors import LocalBackend
from histozoo.inference.journal import open_temporary_journal
from histozoo.inference.pipeline import Pipeline
from histozoo.inference.result_writer import ResultWriter
from histozoo.options.commands import DetectOptions, InferOptions
from histozoo.options.declaration import with_options
from histozoo.results.measurements import iter_qupath_measurements, measure_cells
from histozoo.results.statistics import CellAccumulator, RegionStatistics
from histozoo.results.summary import SlideSummaries
from histozoo.slides.calibration_record import CalibrationRecord
from histozoo.slides.discovery import find_images
from histozoo.tables.in_memory import ImageInput, to_image_paths
from histozoo.tasks.cell.detection import DetectionTask
from histozoo.tasks.cell.records import format_detection_properties
from histozoo.tasks.cell.slide import CellSlideTask
from histozoo.tasks.outputs import ROWS_PER_WRITE
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.files import StrPath, check_extension, check_output_file
from histozoo.utils.notebook import DisplayMixin, TableData

CONTOUR_FILE_EXTENSIONS = (".geojson", ".json", ".geojson.gz", ".json.gz", ".zip")


@dataclass(frozen=True)
class Detection(DisplayMixin):
    centres: np.ndarray
    """x and y of each cell's centroid."""
    detector: CellDetector
    """The detector, with the settings that were chosen for this slide."""
    calibration: CalibrationRecord
    statistics: RegionStatistics
    """The counts and scores of the cells, without areas and densities."""

    def _get_table(self) -> TableData:
        return ("x", "y"), self.centres.tolist()

    def _render_plots(self) -> list[bytes]:
        return []


@with_options(DetectOptions)
def detect(slide: ImageInput, output: StrPath | None = None, *, options: DetectOptions) -> Detection | SlideSummaries:
    """Find and measure the cells in the tissue of images, with no training.

    Parameters
    ----------
    slide : path, array, or a list of them
        Images, or directories that are searched recursively for images.
    output : path
        A directory, which gets counts, tables and an overview of each image as from `infer`. Or for one image a
        .geojson or .geojson.gz file for QuPath, a .zip file for Fiji, or nothing.

    Returns
    -------
    list of SlideSummary, or Detection
        For a directory, as from `infer`. Otherwise the `centres` of the cells, and the `detector` with its settings.

    Examples
    --------
    >>> histozoo.detect("slide.tif", "counts").to_frame()["cells"].item() > 50
    True
    >>> list(histozoo.detect("slide.tif", "cells.geojson").to_frame())
    ['x', 'y']
    """
    if output is not None and not Path(output).name.lower().endswith(CONTOUR_FILE_EXTENSIONS):
        if not Path(output).is_dir():
            check_extension(Path(output), *CONTOUR_FILE_EXTENSIONS)
        with open_pipeline(to_image_paths(slide), Path(output), options) as (pipeline, writer):
            return writer.write_all(pipeline)
    task = _create_task(options)
    infer_options = _to_infer_options(options)
    paths = find_images(to_image_paths(slide))
    is_for_fiji = output is not None and Path(output).suffix.lower() == ".zip"
    if len(paths) > 1 or options.roi or options.samples or (options.roi_set and not is_for_fiji):
        raise UsageError("Several images or scenes, --roi, --roi-set and --samples need a directory as the output.")
    if output is not None:
        _check_output(Path(output), paths[0], options.overwrite)
    if output is None or not is_for_fiji:
        return _find_contours(paths[0], output, task, infer_options)
    with tempfile.TemporaryDirectory() as directory:
        contour_path = Path(directory, "cells.geojson")
        detection = _find_contours(paths[0], contour_path, task, infer_options)
        write_roi_set(Path(output), stream_annotations(contour_path))
    return detection


@contextmanager
def open_pipeline(
    slides: list[Path], output_directory: Path, options: DetectOptions
) -> Iterator[tuple[Pipeline, ResultWriter]]:
    task = _create_task(options)
    infer_options = _to_infer_options(options)
    check_output_file(output_directory / cohort_tables.SUMMARY_TABLE)
    inputs = find_inputs(find_images(slides), infer_options)
    writer = ResultWriter(output_directory, task, task.predictor, inputs.paths, infer_options)
    with open_backend(output_directory, infer_options) as backend:
        yield Pipeline(task, task.predictor, inputs, infer_options, backend), writer


def _create_task(options: DetectOptions) -> DetectionTask:
    options.reject_int8()
    return DetectionTask(*choose_detector(options.build_detector_settings(options.settings)), options.target)


def _to_infer_options(options: DetectOptions) -> InferOptions:
    values = {
        field.name: getattr(options, field.name) for field in fields(InferOptions) if hasattr(options, field.name)
    }
    return InferOptions(**values, native=True)


def _find_contours(path: Path, output: StrPath | None, task: DetectionTask, options: InferOptions) -> Detection:
    """Run the stages of the pipeline on one slide with no result directory, and write its contours to `output`."""
    pipeline = Pipeline(task, task.predictor, find_inputs([path], options), options, LocalBackend(options.workers))
    with pipeline.open_slide(path) as source, open_temporary_journal() as journal, ExitStack() as stack:
        slide_task = source.slide_task
        assert isinstance(slide_task, CellSlideTask)
        pipeline.run_survey(slide_task, pipeline.read_user_mask(source), journal, has_overview=False)
        pipeline.process_chunks(slide_task, journal, "Finding cells")
        if error_message := journal.compute_totals().error_message:
            raise HistozooError(f"{error_message} Copy the file again.")
        detector = slide_task.search.detector
        context = slide_task.context
        run_id = context.fingerprint + detector.model_dump_json() + str(context.read_options.settings or "")
        append = stack.enter_context(open_feature_file(Path(output), run_id)) if output is not None else None
        centres = [np.empty((0, 2))]
        scorer = slide_task.scorer
        classifier = scorer.create_classifier(dict(zip(task.class_names, task.predictor.colours, strict=True)))
        accumulator = CellAccumulator(task.class_names, False, scorer.has_dab)
        for cells, _ in slide_task.iter_cells(journal, ROWS_PER_WRITE):
            centres.append(cells.centres)
            grades = scorer.compute_grades(cells)
            labels = np.zeros(len(cells), np.intp)
            weights = np.ones(len(cells))
            accumulator.add(weights[:, None], labels > 0, grades[:, 0] if scorer.has_dab else labels, weights)
            accumulator.add_phenotypes(scorer.count_phenotypes(grades, labels, weights, {}))
            classes = classifier.classify(labels, grades) if classifier else [None] * len(cells)
            if append:
                rows = iter_qupath_measurements(measure_cells(cells, scorer).values())
                append(cells.polygons(), map(format_detection_properties, classes, rows, strict=True))
        statistics = accumulator.compute_statistics(None, None)
        statistics.intensity_classes = classifier.classes if classifier else {}
        return Detection(np.concatenate(centres), detector, slide_task.calibration, statistics)


def _check_output(path: Path, slide: Path, overwrite: bool) -> None:
    check_output_file(path, [slide])
    # The user's annotations are often in a file of exactly this name.
    if path.exists() and not overwrite and not is_generated(path):
        raise HistozooError(f"{path} was not written by histozoo. Choose another name, or replace it with --overwrite.")
