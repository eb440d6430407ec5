"""`infer`: a result for each slide, and the cohort tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from histozoo.cohorts import cohort_tables
from histozoo.inference.batches import find_inputs, open_backend
from histozoo.inference.pipeline import Pipeline
from histozoo.inference.result_writer import ResultWriter
from histozoo.model.card import select_excluded_classes
from histozoo.model.predictors import ClassPredictor
from histozoo.options.commands import InferOptions, ModelSource
from histozoo.options.declaration import with_options
from histozoo.results.summary import SlideSummaries
from histozoo.slides.discovery import find_images
from histozoo.tables.in_memory import ImageInput, to_image_paths
from histozoo.tasks.selection import choose_task
from histozoo.utils.files import StrPath, check_output_file
from histozoo.zoo.loading import load_on_target


@with_options(InferOptions)
def infer(model: ModelSource, slides: ImageInput, output: StrPath, options: InferOptions) -> SlideSummaries:
    """Classify the tissue tiles, pixels or cells of slides, and write maps, tables and an overview of each.

    Repeating the call resumes an interrupted run. With `samples`, it also sums each patient or animal.

    Parameters
    ----------
    model : path, str or Model
        A model file, the name of a pretrained model, or `hf://owner/repository/file`.
    slides : path, array, or a list of them
        Slides, or directories that are searched recursively. An array is called `image`; several `image-1` and so on.
    output : path
        The directory for the results.

    Returns
    -------
    list of SlideSummary
        Among several slides, one that fails gets the status "failed" and the rest continue; a single slide's error is
        raised. A slide that is in the sample sheet but missing is "failed" too. `to_frame()` gives a row for each.

    Examples
    --------
    >>> results = histozoo.infer("model.onnx", "slide.tif", "maps")
    >>> results[0].status, results[0].pooled_class
    ('done', 'epithelium')
    """
    with open_pipeline(model, to_image_paths(slides), Path(output), options) as (pipeline, writer):
        return writer.write_all(pipeline)


@contextmanager
def open_pipeline(
    model: ModelSource, slides: list[Path], output_directory: Path, options: InferOptions
) -> Iterator[tuple[Pipeline, ResultWriter]]:
    check_output_file(output_directory / cohort_tables.SUMMARY_TABLE)
    inputs = find_inputs(find_images(slides), options)
    loaded_model = load_on_target(model, options.target)
    if options.exclude_classes is not None:
        excluded_classes = select_excluded_classes(loaded_model.card.class_names, options.exclude_classes)
        card = loaded_model.card.model_copy(update={"excluded_classes": excluded_classes})
        loaded_model = replace(loaded_model, card=card)
    task = choose_task(loaded_model.card)
    predictor = ClassPredictor.from_model(loaded_model, options.device if options.scheduler else "cpu")
    writer = ResultWriter(output_directory, task, predictor, inputs.paths, options)
    with open_backend(output_directory, options) as backend:
        yield Pipeline(task, predictor, inputs, options, backend), writer
