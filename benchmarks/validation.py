"""The coverage of `validate`'s intervals in simulated studies and on annotated fields, and the counting it saves."""

import logging
import shutil
from pathlib import Path

import histozoo
import numpy as np
import shapely
from cell_types import CLASS_NAMES
from histozoo.cohorts.design import read_finished_results
from histozoo.cohorts.statistics import compute_difference
from histozoo.cohorts.validation.counted_sample import CountedSample, Counts
from histozoo.cohorts.validation.estimation import GroupEstimator, GroupSample, LinearMeasures, estimate_measures
from histozoo.cohorts.validation.manual_counts import ManualCount
from histozoo.cohorts.validation.record import Sampling
from histozoo.cohorts.validation.systematic import allocate_frames, draw_systematic_sample
from histozoo.options.commands import MAX_FRAME_COUNT
from protocols import parse_arguments
from training_sets import list_images, read_cell_types

MISS_RATES = (0.05, 0.25)
FRAMES_PER_SLIDE = 200
CELLS_PER_FRAME = 20
FALSE_DETECTIONS_PER_FRAME = 0.5
ANIMAL_SD = 0.1  # of the logarithm of the density
MISS_RATE_CONCENTRATION = 200  # of a beta distribution: animals differ by about 3 points at a rate of 25%
FRAME_DISPERSION = 10  # the shape of the gamma distribution of the local density
STUDY_COUNT = 1000
REPEAT_COUNT = 400
FRAME_COUNT = 40


def simulate_group(rng: np.random.Generator, miss_rate: float, animal_count: int, frame_count: int) -> tuple:
    """Return the estimator of one group with one slide for each animal, and its true number of cells."""
    shape = animal_count, FRAMES_PER_SLIDE
    densities = CELLS_PER_FRAME * rng.lognormal(0, ANIMAL_SD, (animal_count, 1))
    manual = rng.poisson(densities * rng.gamma(FRAME_DISPERSION, 1 / FRAME_DISPERSION, shape))
    miss_rates = rng.beta(*MISS_RATE_CONCENTRATION * np.array([miss_rate, 1 - miss_rate]), (animal_count, 1))
    automatic = rng.binomial(manual, 1 - miss_rates) + rng.poisson(FALSE_DETECTIONS_PER_FRAME, shape)
    sizes = np.full(animal_count, FRAMES_PER_SLIDE)
    probabilities = allocate_frames(sizes, range(animal_count), frame_count)
    samples = draw_systematic_sample(sizes, probabilities, rng)
    frames = np.repeat(np.arange(animal_count), list(map(len, samples))), np.concatenate(samples)
    totals = automatic.sum(axis=1)
    sample = GroupSample(
        slide_totals=np.c_[sizes, totals],
        slide_frame_counts=sizes,
        slide_probabilities=probabilities,
        slide_animals=np.arange(animal_count),
        frame_slides=frames[0],
        frame_totals=np.c_[np.ones(frame_count), automatic[frames]],
        errors=(manual - automatic)[frames][:, None],
    )
    measures = LinearMeasures(np.c_[totals, np.ones(animal_count)][:, None], np.tile([1.0, 0], (animal_count, 1, 1, 1)))
    return GroupEstimator(sample, measures), manual.sum()


def simulate_studies(animal_count: int, frame_count: int, study_count: int = STUDY_COUNT) -> dict[str, float]:
    """Return how often each event occurs in studies of two groups with no true difference. The counts are per group."""
    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(study_count):
        groups, truths = zip(
            *(simulate_group(rng, rate, animal_count, frame_count) for rate in MISS_RATES), strict=True
        )
        outcome = {}
        for name, indices in {"all": [0, 1], "5% missed": [0], "25% missed": [1]}.items():
            estimate = estimate_measures([groups[index] for index in indices], np.array([True]))
            error = estimate.corrected[0] - sum(truths[index] for index in indices)
            outcome[f"covered, {name}"] = abs(error) <= estimate.half_widths[0]
        for name, values in {
            "corrected": [group.slide_values for group in groups],
            "automatic": [group.measures.automatic for group in groups],
        }.items():
            a, b = (
                {f"{group} {animal}": value for animal, value in enumerate(values[group][:, 0, 0])} for group in (0, 1)
            )
            outcome[f"p < 0.05, {name}"] = compute_difference(a, b).p < 0.05
        outcomes.append(outcome)
    return {name: float(np.mean([outcome[name] for outcome in outcomes])) for name in outcomes[0]}


def read_ki67_points(image: Path) -> np.ndarray:
    """Return x, y and the class index, which is 0 for a positive cell."""
    return np.array(
        [
            (x, y, annotation.label.casefold() != "positive")
            for annotation in histozoo.stream_annotations(image.with_suffix(".geojson"))
            for x, y in shapely.get_coordinates(annotation.geometry)
        ]
    )


def resample_fields(results: Path, points: dict[str, np.ndarray], **options: object) -> None:
    """Print the coverage and the variance ratio of each measure, over samples of `FRAME_COUNT` of all the frames."""
    directory = results.with_name(f"{results.name}-frames")
    shutil.rmtree(directory, ignore_errors=True)
    histozoo.sample_frames(results, directory / "default", count=FRAME_COUNT, **options)
    frame_size = Sampling.read(directory / "default/sampling.json", "").frame_size
    histozoo.sample_frames(results, directory / "all", count=MAX_FRAME_COUNT, frame_size=frame_size, **options)
    census = Sampling.read(directory / "all/sampling.json", "")
    manual = {}
    for frame in census.frames:
        labels = points[frame.slide][frame.contains(points[frame.slide][:, :2]), 2].astype(int)
        manual[frame.name] = ManualCount(counts=np.bincount(labels, minlength=len(census.class_names)).tolist())
    summaries = {summary.name: summary for summary in read_finished_results(results)}
    units = dict.fromkeys(census.slides, ("", ""))

    def estimate_frames(frames: list, probability: float, has_detector: bool = True) -> tuple:
        updates = {"probability": probability} | ({} if has_detector else {"totals": [0] * len(census.class_names)})
        slides = {name: slide.model_copy(update=updates) for name, slide in census.slides.items()}
        frames = frames if has_detector else [frame.model_copy(update={"detections": []}) for frame in frames]
        sampling = census.model_copy(update={"frames": frames, "slides": slides})
        sample = CountedSample(Counts(sampling=sampling, manual=manual), summaries, units)
        estimator = sample.estimators[""]
        if not has_detector:  # only the denominators of densities and counts remain
            is_constant = [[False, not entry.denominator] for entry in sample.measures]
            measures = LinearMeasures(estimator.measures.automatic * is_constant, estimator.measures.coefficients)
            estimator = GroupEstimator(estimator.sample, measures)
        return sample.measures, estimate_measures([estimator], sample.is_total)

    measures, truth = estimate_frames(census.frames, 1)
    slide_frames = [sorted((f for f in census.frames if f.slide == name), key=lambda f: f.index) for name in units]
    sizes = list(map(len, slide_frames))
    probabilities = allocate_frames(sizes, [""] * len(sizes), FRAME_COUNT)
    rng = np.random.default_rng(0)
    is_covered = []
    variances = []
    for _ in range(REPEAT_COUNT):
        samples = zip(slide_frames, draw_systematic_sample(sizes, probabilities, rng), strict=True)
        frames = [candidates[index] for candidates, indices in samples for index in indices]
        estimates = [estimate_frames(frames, probabilities[0], has_detector)[1] for has_detector in (True, False)]
        is_covered.append(np.abs(estimates[0].corrected - truth.corrected) <= estimates[0].half_widths)
        variances.append([estimate.half_widths**2 for estimate in estimates])
    print(f"{results.name}: {len(units)} fields, {sum(sizes)} frames of {frame_size}")
    ratios = np.divide(*np.mean(variances, axis=0))
    for index, entry in enumerate(measures):
        if not entry.is_density:
            print(
                f"  {entry.measure.name}: automatic {truth.automatic[index]:.4g}, manual {truth.corrected[index]:.4g}, "
                f"coverage {np.mean(is_covered, axis=0)[index]:.1%}, variance ratio {ratios[index]:.2f}"
            )


def main() -> None:
    arguments = parse_arguments(__doc__, ("simulation", "brca-m2c", "ki67"))
    logging.disable(logging.WARNING)
    output = arguments.output / "validation"
    if "simulation" in arguments.methods:
        for animal_count, frame_count in ((6, 24), (4, 20), (12, 20)):
            print(
                f"{animal_count} animals and {frame_count} frames a group:", simulate_studies(animal_count, frame_count)
            )
    if "brca-m2c" in arguments.methods:
        images = list_images(arguments.data / "brca-m2c", "test")
        points = {
            image.stem: np.add(read_cell_types(arguments.data / "brca-m2c", image), [0.5, 0.5, 0]) for image in images
        }
        histozoo.detect(images, output / "brca-detect", mpp=0.5)
        resample_fields(output / "brca-detect", {name: cells * [1, 1, 0] for name, cells in points.items()})
        class_names = list(histozoo.infer("unet.brca-m2c", images, output / "brca-classes", mpp=0.5)[0].classes)
        labels = np.array([class_names.index(name) for name in CLASS_NAMES["brca-m2c"]])
        points = {name: np.c_[cells[:, :2], labels[cells[:, 2].astype(int)]] for name, cells in points.items()}
        resample_fields(output / "brca-classes", points)
    if "ki67" in arguments.methods:
        images = sorted(arguments.data.glob("ki67/*.jpg"))
        histozoo.detect(images, output / "ki67", intensity_classes="always")
        resample_fields(output / "ki67", {image.stem: read_ki67_points(image) for image in images}, phenotype="DAB+")


if __name__ == "__main__":
    main()
