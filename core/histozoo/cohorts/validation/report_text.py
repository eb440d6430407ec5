"""The results, warnings and methods of a validation, worded for a paper."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from histozoo.cohorts.report_text import format_number
from histozoo.cohorts.statistics import format_name_list
from histozoo.cohorts.validation.counted_sample import CountedMeasure, CountedSample
from histozoo.cohorts.validation.estimates import ValidationRow

MIN_RELIABLE_FRAMES = 10
MIN_RELIABLE_COUNT = 10


def format_estimate(entry: CountedMeasure, row: ValidationRow) -> str:
    automatic, corrected, low, high = (
        format_number(value, entry.measure.scale) for value in (row.automatic, row.corrected, row.ci_low, row.ci_high)
    )
    if row.corrected is None:
        return f"{entry.label} ({row.group}): no value."
    return f"{entry.label} ({row.group}): {corrected} (95% CI {low} to {high}), corrected from {automatic or 'none'}."


def describe_validation(sample: CountedSample) -> str:
    """Return the sentences for a methods paragraph."""
    sampling = sample.sampling
    size = sampling.frame_size.replace("um", " \u00b5m").replace("px", " px")
    slides = sampling.slides.values()
    strata = [*(["group"] if sampling.group_column else []), *{sampling.unit_noun for slide in slides if slide.animal}]
    stratification = f", stratified by {' and '.join(strata)}" if strata else ""
    location = f"the region {sampling.region}" if sampling.region else "the analysed tissue"
    sentences = [
        f"For validation, {len(sampling.frames)} frames of about {size} square were drawn from {location} by "
        f"systematic random sampling (seed {sampling.seed}){stratification}."
    ]
    if any(slide.training_frame_count for slide in slides):
        sentences.append("Areas that had been used for training were not sampled.")
    total = f"{int(sample.manual.sum()):,}"
    if sampling.is_point_counting:
        task = f"classified {total} regularly spaced test points in {len(sample.frames)} frames"
    else:
        task = f"counted {total} cells in {len(sample.frames)} unbiased counting frames (Gundersen, J Microsc 1977)"
    sentences.append(f"[The observer] {task}, which were presented in random order under coded names.")
    if sample.skipped_frames:
        sentences.append(
            f"Of the frames, {len(sample.skipped_frames)} were not counted, and are treated as missing at random."
        )
    sentences.append(describe_blinding(sample))
    sentences.append(
        "The automatic results were corrected with a regression estimator (S\u00e4rndal et al., Model Assisted Survey "
        "Sampling, 1992), as in prediction-powered inference (Angelopoulos et al., Science 2023), "
        "separately in each group."
    )
    return " ".join(sentences)


def describe_blinding(sample: CountedSample) -> str:
    shown_count = sum(sample.counts.manual[frame.name].saw_detections for frame in sample.frames)
    if shown_count:
        return f"The automatic detections were shown in {shown_count} of {len(sample.frames)} frames."
    return "The automatic detections were hidden."


def iter_warnings(sample: CountedSample) -> Iterator[str]:
    sampling = sample.sampling
    names_by_reason = defaultdict[str, list[str]](list)
    for frame in sample.skipped_frames:
        names_by_reason[sample.counts.manual[frame.name].skip_reason].append(frame.name)
    if names_by_reason:
        reasons = "; ".join(f"{format_name_list(names, 5)} ({reason})" for reason, names in names_by_reason.items())
        yield (
            f"{len(sample.skipped_frames)} of {len(sampling.frames)} frames are skipped: {reasons}. The correction "
            "assumes that they are like the others, so skipping empty or difficult frames biases it."
        )
    if ignored_count := sum(sample.counts.manual[frame.name].ignored_point_count for frame in sample.frames):
        yield f"Of the marked points, {ignored_count:,} lie outside their frame or region, and are not counted."
    slides = [sampling.slides[name] for name in sample.units]
    if training_count := sum(slide.training_frame_count for slide in slides):
        yield (
            f"{training_count / sum(slide.frame_count for slide in slides):.1%} of the tissue was used to train the "
            "model, and was not sampled. It is corrected like the other tissue of its group."
        )
    if any(sample.counts.manual[frame.name].saw_detections for frame in sample.frames):
        yield f"{describe_blinding(sample)} Seeing them tends to overstate the agreement."
    if all(estimator.replicates == [] for estimator in sample.estimators.values()):
        return  # every frame was counted
    frame_counts = Counter(sample.frame_groups.tolist())
    if min(frame_counts.values()) < MIN_RELIABLE_FRAMES:
        yield f"With fewer than {MIN_RELIABLE_FRAMES} frames in a group, the intervals are approximate. Count more."
    totals = zip(sampling.class_names, sample.manual.sum(axis=0), strict=True)
    if rare_names := [name for name, total in totals if total < MIN_RELIABLE_COUNT]:
        yield (
            f"Fewer than {MIN_RELIABLE_COUNT} were counted of {format_name_list(rare_names)}, so those intervals are "
            "approximate. Count more frames."
        )
