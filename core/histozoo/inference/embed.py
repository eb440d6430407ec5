"""`embed`: the features of each slide's tiles or cells."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import JsonValue

from histozoo.annotations.regions import list_smallest_regions
from histozoo.datasets.duplicates import compute_image_hash
from histozoo.datasets.planning import DEFAULT_MPP, DEFAULT_PATCH_PX
from histozoo.extraction.encoders import Encoder, build_extractor_encoder, build_model_encoder
from histozoo.extraction.tabular import create_tabular_extractor
from histozoo.inference.batches import find_inputs, open_backend
from histozoo.inference.journal import Journal
from histozoo.inference.pipeline import Pipeline, SlideJob, Writer
from histozoo.model.devices import Target
from histozoo.options.commands import EmbedOptions, InferOptions, WholeSlideOptions
from histozoo.options.declaration import with_options
from histozoo.results.directories import choose_result_names
from histozoo.results.embeddings import Embedding, Embeddings, get_layout, read_finished_embedding
from histozoo.results.feature_writers.base import Block, FeatureHeader
from histozoo.results.feature_writers.registry import ANNDATA, HDF5, PARQUET, FeatureFormat
from histozoo.slides.calibration.image import REFERENCE_WHITE, CalibratedSlide
from histozoo.slides.discovery import find_images
from histozoo.tables.in_memory import ImageInput, to_image_paths
from histozoo.tasks.base import Task
from histozoo.tasks.selection import choose_task
from histozoo.utils.errors import FileInUseError, UsageError
from histozoo.utils.files import StrPath, check_output_file
from histozoo.utils.geometry import Fluorescence, PatchSpec
from histozoo.zoo.loading import load_on_target

FORMATS = {file_format.suffix[1:]: file_format for file_format in (HDF5, ANNDATA, PARQUET)}


@with_options(EmbedOptions)
def embed(slides: ImageInput, output: StrPath, options: EmbedOptions) -> Embeddings:
    """Write the features of every tissue tile of slides, or of every cell for a cell model, in a file for each slide.

    Repeating the call resumes an interrupted run.

    Parameters
    ----------
    slides : path, array, or a list of them
        Slides, or directories that are searched recursively for slides.
    output : path
        The directory for the files, which are named after the slides.

    Returns
    -------
    list of Embedding
        Each has the slide's `status`, its `file`, and the number of `rows` and `features` in that. Among several
        slides, one that fails gets the status "failed" and the rest continue; a single slide's error is raised.

    Examples
    --------
    >>> (result,) = histozoo.embed("slide.tif", "features", extractor="haralick", patch_size=64)
    >>> result.status, result.file.name
    ('done', 'slide.h5')
    """
    output_directory = Path(output)
    writer = _FeatureWriter(output_directory, _choose_format(options.format, output_directory), options.workers)
    infer_options = InferOptions(**{field.name: getattr(options, field.name) for field in fields(WholeSlideOptions)})
    inputs = find_inputs(find_images(to_image_paths(slides)), infer_options)
    names = choose_result_names(inputs.paths, output_directory, layout=writer.layout)
    check_output_file(writer.get_file(output_directory / names[0]))
    with open_backend(output_directory, infer_options) as backend:
        task, encoder, target = _build_encoder(options)
        # The sample sheet only gives pixel sizes here, so no pooled table needs checking.
        task.check_inference(output_directory, replace(infer_options, samples=None))
        encoder = encoder.start(target, options.device if options.scheduler else None)
        return Embeddings(Pipeline(task, encoder, inputs, infer_options, backend).run(writer, names))


def _choose_format(name: str, output: Path) -> FeatureFormat:
    file_format = FORMATS.get(name.lower().removeprefix("."))
    if not file_format:
        raise UsageError(f"--format takes one of {', '.join(FORMATS)}, not '{name}'.")
    if output.suffix.lower()[1:] in (*FORMATS, "csv") and not output.is_dir():
        raise UsageError(
            f"Give a directory instead of {output}. It gets a file for each slide, in the chosen --format."
        )
    return file_format.check_installed()


def _build_encoder(options: EmbedOptions) -> tuple[Task, Encoder, Target]:
    """A model has passed its self-test on the returned target, so its encoder need not try any other."""
    if options.model is not None:
        model = load_on_target(options.model, options.target)
        model.card.check_not_pixel_model("embed")
        return choose_task(model.card), build_model_encoder(model), model.target
    options.reject_int8()
    extractor = create_tabular_extractor(str(options.extractor), options.settings)
    size = options.patch_size or DEFAULT_PATCH_PX
    mpp = None if options.native else options.model_mpp or DEFAULT_MPP
    patch = PatchSpec(height=size, width=size, mpp=mpp, calibrated=True, is_untrained=True)
    return choose_task(), build_extractor_encoder(extractor, patch), options.target


class _FeatureWriter(Writer[Embedding]):
    record_type = Embedding

    def __init__(self, output_directory: Path, file_format: FeatureFormat, workers: int | None) -> None:
        self.output_directory = output_directory
        self.layout = get_layout(file_format)
        self._format = file_format
        self._workers = workers

    def get_file(self, result_path: Path) -> Path:
        return result_path.with_name(result_path.name + self._format.suffix)

    def get_key_settings(self, path: Path) -> dict[str, JsonValue]:
        return {"embed": True}  # so that the journal is never taken for that of `infer` with the same model

    def find_finished(self, job: SlideJob) -> Embedding | None:
        return read_finished_embedding(self._format, self.get_file(job.directory.path).absolute(), job.key)

    def write(self, job: SlideJob, journal: Journal, seconds: Mapping[str, float]) -> Embedding:
        slide_task = job.slide_task
        encoder = slide_task.context.predictor
        assert isinstance(encoder, Encoder)
        totals = journal.compute_totals()
        row_count = sum(len(block.features) for block in _iter_blocks(job, journal))
        slide_hash = compute_image_hash(slide_task.slide.raw_view, self._workers)
        record = Embedding(
            **job.collect_metadata(totals),
            status=totals.get_status(is_empty=not row_count),
            message=totals.error_message and f"{totals.error_message} What lies on it is left out.",
            rows=row_count,
            features=encoder.output_size,
            patch=_describe_patch(encoder.patch, slide_task.slide),
            settings=encoder.settings,
            image_digest=slide_hash.digest,
            image_sketch=slide_hash.thumbnail.astype(float).round(2).ravel().tolist(),
        )
        columns = {"slide": str, "x": float, "y": float, "width": int, "height": int}
        if slide_task.roi:
            columns["region"] = str
        header = FeatureHeader(
            row_count, columns, encoder.feature_names, record.model_dump_json(), record.build_clam_attributes()
        )
        file = self.get_file(job.directory.path).absolute()
        temporary_path = job.directory.journal_path.with_suffix(".partial")
        try:
            self._format.write(temporary_path, header, _iter_blocks(job, journal))
            temporary_path.replace(file)
        except PermissionError:
            raise FileInUseError(file) from None
        finally:
            temporary_path.unlink(missing_ok=True)
        return record.model_copy(update={"file": file})


def _describe_patch(patch: PatchSpec, slide: CalibratedSlide) -> PatchSpec:
    """Add the modality of `slide` to an extractor's `patch`, since a model that learns from the features needs it."""
    if patch.modality:
        return patch
    if not slide.glow:
        return patch.model_copy(update={"is_untrained": False, "white_point": REFERENCE_WHITE})
    return patch.model_copy(update={"is_untrained": False, "fluorescence": Fluorescence.from_names(slide.glow.names)})


def _iter_blocks(job: SlideJob, journal: Journal) -> Iterator[Block]:
    """Yield the tiles or cells that could be read and lie in a region, a chunk at a time."""
    slide_task = job.slide_task
    roi = slide_task.roi
    for content in journal.read_contents(0, slide_task.slide.size[0]):
        outputs = slide_task.decode_chunk(content)
        members = roi.find_members(outputs.region_points) if roi else {}
        regions = np.array(list_smallest_regions(members, len(outputs.values)), object)
        keep_mask = ~np.isnan(outputs.values[:, 0])
        if roi:
            keep_mask &= regions != ""
        x, y = outputs.coordinates[keep_mask].T
        columns: dict[str, Any] = {
            "slide": [job.directory.path.name] * len(x),
            "x": x,
            "y": y,
            "width": np.full(len(x), slide_task.grid.tile_width),
            "height": np.full(len(x), slide_task.grid.tile_height),
        }
        if roi:
            columns["region"] = regions[keep_mask]
        yield Block(columns, outputs.centres[keep_mask], outputs.values[keep_mask])
