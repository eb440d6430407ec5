"""`sample-frames`: a random sample of counting frames, for people to count."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

from histozoo.cohorts.validation.estimation import MIN_FRAMES_PER_GROUP
from histozoo.cohorts.validation.frame_images import open_analysed_slide, write_frame_image
from histozoo.cohorts.validation.manual_counts import append_to_frame_table
from histozoo.cohorts.validation.population import (
    CellPopulation,
    FramePopulation,
    PointPopulation,
    find_region_statistics,
)
from histozoo.cohorts.validation.record import FRAME_TABLE, SAMPLING_FILE, SampledSlide, Sampling, compute_result_digest
from histozoo.cohorts.validation.study_results import StudyResults, read_study_results
from histozoo.cohorts.validation.systematic import allocate_frames, draw_systematic_sample
from histozoo.datasets.duplicates import compute_image_hash, match_training_images
from histozoo.model.card import Box
from histozoo.options.commands import MAX_FRAME_COUNT, SampleFramesOptions
from histozoo.options.declaration import with_options
from histozoo.results.run_records import TrainingImages, find_sample_sheet
from histozoo.results.statistics import is_main_phenotype
from histozoo.results.summary import SlideSummary
from histozoo.slides.calibration.image import ASSUMED_MPP
from histozoo.tasks.selection import choose_report
from histozoo.utils.errors import HistozooError, UsageError, format_bullets
from histozoo.utils.files import StrPath, check_output_file, check_overwritable, write_all_atomically, write_atomically
from histozoo.utils.names import select_names
from histozoo.utils.parallel import ordered_map
from histozoo.utils.progress import Monitor
from histozoo.utils.provenance import get_histozoo_version

MIN_DEFAULT_COUNT = 40
DEFAULT_FRAMES_PER_ANIMAL = 4
CELLS_PER_FRAME = 20
FRAME_SIZE_RANGE = (4, 40)  # in cell diameters
POINT_FRAME_SIZE_UM = 125
POINT_FRAME_SIZE_TILES = 3
MIN_FRAME_SIZE_PX = 32
OTHER_CLASS = "other"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FrameSample:
    """The result of `sample_frames`."""

    table: Path
    images: list[Path]
    class_names: list[str]
    is_point_counting: bool
    left_out: list[str]
    """Each slide that has no usable result, with the reason."""


@with_options(SampleFramesOptions)
def sample_frames(results: StrPath, output: StrPath, options: SampleFramesOptions) -> FrameSample:
    """Draw counting frames from a study's results by systematic random sampling, for manual counting.

    Each animal gets an equal number of frames. They are shuffled, and their names and images do not show the group.

    Parameters
    ----------
    results : path
        The results directory that `infer`, `detect` or `measure_stain` wrote.
    output : path
        The output directory. If it has frames already, they and their counts are kept, and frames are added.

    Returns
    -------
    FrameSample
        The path of the `table` to fill in, the `images` of the frames, and the `class_names` to count.

    Examples
    --------
    >>> sample = histozoo.sample_frames("results", "frames", count=6, frame_size="100px")
    >>> [path.name for path in sample.images[:2]], sample.class_names
    (['frame-001.png', 'frame-002.png'], ['epithelium', 'stroma and lumen'])
    """
    results_directory = Path(results)
    directory = Path(output)
    check_output_file(directory / FRAME_TABLE)
    study = read_study_results(results_directory, options.samples or find_sample_sheet(results_directory), options.by)
    count = options.count or min(
        max(MIN_DEFAULT_COUNT, DEFAULT_FRAMES_PER_ANIMAL * len(set(study.units.values()))), MAX_FRAME_COUNT
    )
    if (directory / SAMPLING_FILE).exists():
        sampling = Sampling.read(directory / SAMPLING_FILE, "sample-frames")
        _check_extension(sampling, options, directory)
        study = read_study_results(results_directory, None, None)
        study.left_out.clear()
        sampling.check_results(study.summaries, results_directory, sampling.slides)
    else:
        check_overwritable(directory / FRAME_TABLE, None)
        sampling = _plan_sampling(study, options, count, results_directory, directory)
    first_summary = next(iter(study.summaries.values()))
    assert first_summary.run
    training_images = TrainingImages.read(results_directory, first_summary.run.model_sha256)
    names = list(sampling.slides) or [
        name for name, summary in study.summaries.items() if find_region_statistics(summary, sampling.region)
    ]
    candidates = _survey_slides(sampling, study, names, training_images, options.monitor)
    previous_count = len(sampling.frames)
    _draw_frames(sampling, study, candidates, count - previous_count)
    _write_frames(directory, sampling, previous_count, study, options.monitor)
    _warn_of_limits(sampling, count)
    images = [directory / frame.image_name for frame in sampling.frames]
    return FrameSample(
        directory / FRAME_TABLE, images, sampling.class_names, sampling.is_point_counting, study.left_out
    )


def _plan_sampling(
    study: StudyResults, options: SampleFramesOptions, count: int, results_directory: Path, directory: Path
) -> Sampling:
    """Return a record with no slides and no frames."""
    summaries = list(study.summaries.values())
    region = _select_name("--region", options.region, [name for summary in summaries for name in summary.regions])
    phenotypes = [name for summary in summaries for name in summary.phenotypes if is_main_phenotype(name)]
    # A single DAB grade is not a phenotype that people can count reproducibly.
    phenotype = _select_name("--phenotype", options.phenotype, [name for name in phenotypes if name[:4] != "DAB "])
    is_point_counting = not choose_report(summaries[0]).has_contours
    if options.frame_size and options.frame_size.endswith("um") and not all(summary.mpp for summary in summaries):
        raise HistozooError("--frame-size is in um, but not every slide has a pixel size. Give it in px.")
    results_path = results_directory.resolve()
    # Windows has no relative path between two drives.
    is_same_drive = directory.resolve().drive == results_path.drive
    relative_paths = [results_path.relative_to(directory.resolve(), walk_up=True).as_posix()] if is_same_drive else []
    return Sampling(
        histozoo_version=get_histozoo_version(),
        results=[*relative_paths, str(results_path)],
        seed=options.seed,
        frame_size=options.frame_size or _choose_frame_size(summaries, region, count, is_point_counting),
        region=region,
        phenotype=phenotype,
        is_point_counting=is_point_counting,
        class_names=[phenotype, OTHER_CLASS] if phenotype else list(summaries[0].classes),
        group_column=study.group_column,
        unit_noun=study.unit_noun,
        slides={},
    )


def _select_name(flag: str, pattern: str | None, available_names: Sequence[str]) -> str:
    if not pattern:
        return ""
    if not available_names:
        raise HistozooError(f"These results have nothing for {flag} to select. Omit it.")
    names = select_names(flag, [pattern], list(dict.fromkeys(available_names)))
    if len(names) != 1:
        raise UsageError(
            f"{flag} takes one name, but '{pattern}' matches {len(names)}. Sample frames for each in turn."
        )
    return names[0]


def _choose_frame_size(summaries: list[SlideSummary], region: str, count: int, is_point_counting: bool) -> str:
    """Return one size for all slides, so that it does not reveal the group. A small study gets smaller frames."""
    has_mpp = all(summary.mpp for summary in summaries)
    area = 0.0
    cell_count = 0
    sizes = []
    scales = [summary.mpp or 1 if has_mpp else 1 for summary in summaries]
    for summary, scale in zip(summaries, scales, strict=True):
        if statistics := find_region_statistics(summary, region):
            area += (statistics.area_px or 0) * scale**2
            cell_count += statistics.cells or 0
        diameter = summary.calibration and summary.calibration.cell_diameter_px
        sizes.append(scale * (diameter or (0 if summary.has_label_image else summary.tile_width) or 0))
    min_size = MIN_FRAME_SIZE_PX * max(scales)
    if is_point_counting:
        size = max(POINT_FRAME_SIZE_UM / (1 if has_mpp else ASSUMED_MPP), POINT_FRAME_SIZE_TILES * median(sizes))
        min_size = max(min_size, size / 3)
    else:
        size = min(math.sqrt(CELLS_PER_FRAME * area / max(cell_count, 1)), FRAME_SIZE_RANGE[1] * median(sizes))
        min_size = max(min_size, FRAME_SIZE_RANGE[0] * median(sizes))
    return f"{math.ceil(max(min(size, math.sqrt(area / (2 * count))), min_size))}{'um' if has_mpp else 'px'}"


def _check_extension(sampling: Sampling, options: SampleFramesOptions, directory: Path) -> None:
    if (options.count or 0) <= len(sampling.frames):
        raise HistozooError(
            f"{directory} has {len(sampling.frames)} frames already, and they are never replaced. Give a larger "
            "--count to add frames, or choose another output directory."
        )
    for name in ("region", "phenotype", "frame_size", "seed"):
        if getattr(options, name) and getattr(options, name) != getattr(sampling, name):
            raise UsageError(
                f"The frames in {directory} were sampled with another --{name.replace('_', '-')}. Omit it to add "
                "frames like them, or choose another output directory."
            )


def _create_population(sampling: Sampling, summary: SlideSummary) -> FramePopulation:
    size_px = float(sampling.frame_size[:-2]) / ((summary.mpp or 1) if sampling.frame_size.endswith("um") else 1)
    if size_px < MIN_FRAME_SIZE_PX - 1e-6:
        raise UsageError(
            f"A frame of {summary.name} would be under {MIN_FRAME_SIZE_PX} px wide. Increase --frame-size."
        )
    population_type = PointPopulation if sampling.is_point_counting else CellPopulation
    return population_type(summary, sampling.region, sampling.phenotype, size_px)


def _survey_slides(
    sampling: Sampling,
    study: StudyResults,
    names: list[str],
    training_images: TrainingImages,
    monitor: Monitor,
) -> dict[str, NDArray[np.intp]]:
    """Add the slides `names` to `sampling`, and return the indices of the frames that may be sampled on each."""
    has_mpp = all(study.summaries[name].mpp for name in names)
    sampled_indices = defaultdict[str, list[int]](list)
    for frame in sampling.frames:
        sampled_indices[frame.slide].append(frame.index)

    def survey_slide(name: str) -> tuple[SampledSlide, NDArray[np.intp]]:
        summary = study.summaries[name]
        population = _create_population(sampling, summary)
        indices = population.exclude_boxes(_find_training_boxes(summary, training_images))
        area_scale = (summary.mpp or 1) ** 2 / 1e6 if has_mpp else 1
        slide = SampledSlide(
            path=summary.slide,
            digest=compute_result_digest(summary),
            group=study.units[name][0],
            animal=study.units[name][1],
            height=population.size[0],
            width=population.size[1],
            cell_diameter=population.cell_diameter,
            area_scale=area_scale,
            frame_count=len(population.indices),
            training_frame_count=len(population.indices) - len(indices),
            tissue_area=float(population.tissue_areas.sum()),
            totals=population.compute_totals(area_scale),
        )
        return slide, indices[~np.isin(indices, sampled_indices[name])]

    candidates = {}
    with monitor.stage("Reading results", len(names), "slide") as advance:
        for name, (slide, indices) in zip(names, ordered_map(survey_slide, names), strict=True):
            sampling.slides.setdefault(name, slide)
            candidates[name] = indices
            advance(1)
    return candidates


def _find_training_boxes(summary: SlideSummary, training_images: TrainingImages) -> list[Box]:
    """Return the parts of the slide that the model was trained on. If that is not recorded, it is all of it."""
    if not (training_images.image_hashes or training_images.slide_fingerprints):
        return []
    assert summary.run
    with open_analysed_slide(summary) as slide:
        image_hash = compute_image_hash(slide.raw_view)
    if not match_training_images(training_images, [image_hash], [summary.run.slide_fingerprint])[0]:
        return []
    return training_images.annotated_boxes.get(image_hash.key) or [(0, 0, slide.size[1], slide.size[0])]


def _draw_frames(
    sampling: Sampling,
    study: StudyResults,
    candidates: dict[str, NDArray[np.intp]],
    count: int,
) -> None:
    """Add `count` of the `candidates` to `sampling`, in random order."""
    sizes = list(map(len, candidates.values()))
    if not sum(sizes):
        raise HistozooError(
            "No frame is left to sample: each one with tissue is sampled already, or was used to train the model. "
            "Run the model on more images."
        )
    slides = [sampling.slides[name] for name in candidates]
    rng = np.random.default_rng([sampling.seed, len(sampling.frames)])
    probabilities = allocate_frames(sizes, [(slide.group, slide.animal) for slide in slides], count)
    samples = draw_systematic_sample(sizes, probabilities, rng)
    frames = []
    for name, slide, probability, sample in zip(candidates, slides, probabilities.tolist(), samples, strict=True):
        slide.probability += (1 - slide.probability) * probability
        if len(sample):
            population = _create_population(sampling, study.summaries[name])
            frames += [population.build_frame(index, rng) for index in candidates[name][sample].tolist()]
    for index in rng.permutation(len(frames)).tolist():
        frames[index].name = f"frame-{len(sampling.frames) + 1:03d}"
        sampling.frames.append(frames[index])


def _write_frames(directory: Path, sampling: Sampling, start: int, study: StudyResults, monitor: Monitor) -> None:
    """Write the frames from the index `start` on. After a failure, no file has changed."""
    frames = sampling.frames[start:]
    for frame in frames:
        check_overwritable(directory / frame.image_name, None)
    with write_all_atomically(), monitor.stage("Writing frames", len(frames), "frame") as advance:
        append_to_frame_table(directory, sampling, start)
        for name in dict.fromkeys(frame.slide for frame in frames):
            with open_analysed_slide(study.summaries[name]) as slide:
                for frame in (frame for frame in frames if frame.slide == name):
                    with write_atomically(directory / frame.image_name) as temporary_path:
                        write_frame_image(temporary_path, slide, frame, sampling.is_point_counting)
                    advance(1)
        sampling.write(directory / SAMPLING_FILE)
    # Sorting the images by date must not group them by slide.
    for frame in frames:
        (directory / frame.image_name).touch()


def _warn_of_limits(sampling: Sampling, count: int) -> None:
    if trained_names := [name for name, slide in sampling.slides.items() if slide.training_frame_count]:
        logger.warning("No frame is sampled where the model was trained, in:%s", format_bullets(trained_names, 5))
    min_count = MIN_FRAMES_PER_GROUP * len({slide.group for slide in sampling.slides.values()})
    if len(sampling.frames) < count:
        logger.warning("The tissue has only %s frames, and all of them are sampled.", len(sampling.frames))
    elif count < min_count:
        logger.warning("`validate` needs at least %s frames for this study. Increase --count.", min_count)
