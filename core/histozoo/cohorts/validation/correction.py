"""The corrected values of a comparison, for `compare --validation`."""

from pathlib import Path

from histozoo.cohorts.analysis import Analysis, Correction
from histozoo.cohorts.measures import pool_ratios
from histozoo.cohorts.statistics import format_name_list
from histozoo.cohorts.validation.counted_sample import VALIDATION_FILE, CountedSample, Counts
from histozoo.cohorts.validation.report_text import describe_validation, iter_warnings
from histozoo.utils.errors import HistozooError
from histozoo.utils.names import get_name_key


def read_correction(directory: Path, analysis: Analysis, results_directory: Path) -> Correction:
    """Correct each animal's values with the counts in the validation `directory`.

    An animal's value includes the weighted residuals of its own frames. Their sampling error therefore adds to the
    variance between animals, from which the intervals and the tests are computed.
    """
    counts = Counts.read(directory / VALIDATION_FILE, "validate")
    design = analysis.design
    sampling = counts.sampling
    region_name = sampling.region or "all"
    region = next((name for name in analysis.regions if get_name_key(name) == get_name_key(sampling.region)), None)
    if region is None:
        raise HistozooError(
            f"{directory} validates the region '{region_name}'. Include that in --regions, or sample frames from "
            "another with `histozoo sample-frames --region`."
        )
    slides = [slide for slide, _ in design.regions[region]]
    if unsampled_names := [slide.name for slide in slides if slide.name not in sampling.slides]:
        raise HistozooError(
            f"{directory} does not cover {format_name_list(unsampled_names)}, which had no included result when the "
            "frames were sampled. Sample new frames, or remove those slides from the sample sheet."
        )
    summaries = {slide.name: slide.summary for slide in slides if slide.summary}
    sampling.check_results(summaries, results_directory, summaries)
    sample = CountedSample(counts, summaries, {slide.name: (slide.group, slide.animal) for slide in slides})
    slide_values = {
        name: values
        for group, estimator in sample.estimators.items()
        for name, values in zip(sample.list_slides(group), estimator.slide_values.tolist(), strict=True)
    }
    indices = {entry.measure.name: index for index, entry in enumerate(sample.measures)}
    panels = {
        (measure.name, region): pool_ratios(
            design,
            measure,
            region,
            [(slide, tuple(slide_values[slide.name][indices[measure.name]])) for slide in slides],
        )
        for measure in analysis.measures
        if measure.name in indices
    }
    if not panels:
        raise HistozooError(
            f"{directory} corrects none of these measures. Set --measures to one or more of: {', '.join(indices)}."
        )
    warnings = list(iter_warnings(sample))
    if other_names := [measure.name for measure in analysis.measures if measure.name not in indices]:
        warnings.append(f"The manual counts do not cover {format_name_list(other_names)}, which are not corrected.")
    if len(analysis.regions) > 1:
        warnings.append(f"Only the region '{region_name}' is corrected, because the frames were sampled from it.")
    methods = (
        f"{describe_validation(sample)} Corrected comparisons use each {design.unit_noun}'s corrected value, so their "
        "intervals and p-values include the sampling error of the frames."
    )
    return Correction(panels, methods, warnings)
