"""The pass over a whole slide that precedes its chunks: calibration, tissue detection and the overview."""

import numpy as np

from histozoo.inference.journal import Journal
from histozoo.results.plots.overview import hatch_excluded, resize_for_overview
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.slides.calibration_record import CalibrationRecord
from histozoo.slides.grid import TileGrid
from histozoo.slides.thumbnail import make_thumbnail
from histozoo.tasks.slide_task import ChunkContext, Survey
from histozoo.utils.geometry import Size


def survey_slide(
    grid_type: type[TileGrid],
    user_mask: TissueMask | None,
    has_overview: bool,
    workers: int | None,
    context: ChunkContext,
) -> Survey:
    """Calibrate the slide and find its tissue, in a thread or on a worker of a cluster."""
    slide = context.slide
    calibration = slide.calibration
    calibration.workers = workers
    thumbnail = np.empty((0, 0, 3), np.uint8)
    if has_overview:
        source = calibration.thumbnail
        if slide.glow:
            source = make_thumbnail(slide.glow.display_view, source.downsample[1], workers)
        thumbnail = resize_for_overview(source, context.get_grid(grid_type))
        if not user_mask:
            thumbnail = hatch_excluded(thumbnail, calibration.valid_area)
    record = calibration.to_record(with_stain=grid_type.measures_stain, with_valid_area=not user_mask)
    if (card := context.predictor.training_card) and card.stain:
        record = record.model_copy(update={"hue": calibration.estimate_hue()})
    return Survey(record, user_mask or calibration.tissue, thumbnail)


def save_survey(journal: Journal, survey: Survey) -> None:
    journal.save_arrays(
        calibration=np.array(survey.calibration.model_dump_json()),
        tissue=survey.tissue.coverage,
        downsample=np.array(survey.tissue.downsample),
        thumbnail=survey.thumbnail,
    )


def load_survey(journal: Journal, size: Size) -> Survey | None:
    record, coverage, downsample, thumbnail = map(
        journal.load_array, ("calibration", "tissue", "downsample", "thumbnail")
    )
    if record is None or coverage is None or downsample is None or thumbnail is None:
        return None
    tissue = TissueMask(coverage, tuple(downsample.tolist()), size)
    return Survey(CalibrationRecord.model_validate_json(str(record)), tissue, thumbnail)
