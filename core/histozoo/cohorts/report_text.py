"""Result sentences, the methods paragraph and citations, worded for a paper."""

from collections.abc import Iterator
from importlib.metadata import version
from math import floor, log10

from histozoo.cohorts.analysis import Analysis
from histozoo.cohorts.design import ExperimentDesign
from histozoo.cohorts.statistics import PAIRED_T_TEST, REPEATED_ANOVA, WELCH_ANOVA, WELCH_T_TEST
from histozoo.results.summary import SlideSummary
from histozoo.tasks.report import TaskReport
from histozoo.tasks.selection import choose_report

NO_VALIDATION = "The automatic results were not validated against a random sample of manual counts."
TEST_DESCRIPTIONS = {
    WELCH_T_TEST: "Welch's t-test (Welch, Biometrika 1947)",
    PAIRED_T_TEST: "the paired t-test on the {noun}s that were in both groups",
    WELCH_ANOVA: "Welch's analysis of variance (Welch, Biometrika 1951)",
    REPEATED_ANOVA: "repeated-measures analysis of variance (Greenhouse and Geisser, Psychometrika 1959)",
}


def format_number(value: float | None, scale: float = 1) -> str:
    """Format `value` times `scale` with at least three significant digits and a Unicode minus sign."""
    if value is None:
        return ""
    scaled_value = round(value * scale, 8)
    decimals = min(max(2 - floor(log10(abs(float(f"{scaled_value:.3g}")))), 0), 8) if scaled_value else 0
    return f"{scaled_value:z,.{decimals}f}".replace("-", "\u2212")


def format_p_value(p: float | None, label: str = "p") -> str:
    """Format `p` after `label`, or alone if `label` is empty. Rounding never moves it across 0.05."""
    if p is None:
        return ""
    if p < 0.001:
        return f"{label} < 0.001".strip()
    if round(p, 3) == 0.05:
        decimals = 4
    elif p < 0.1:
        decimals = 3
    else:
        decimals = 2
    if 0.04995 <= p < 0.05:
        p -= 0.00005  # it would otherwise be rounded up to 0.0500
    text = f"{p:.{decimals}f}"
    return f"{label} = {text}" if label else text


def format_result(analysis: Analysis, measure_name: str, region: str, a: str, b: str) -> str:
    """Return the sentence that reports group `b` minus group `a`, and another one if it has been corrected."""
    variants = analysis.list_variants(measure_name, region)
    return " ".join(_format_difference(results, measure_name, region, a, b, variant) for variant, results in variants)


def _format_difference(analysis: Analysis, measure_name: str, region: str, a: str, b: str, variant: str) -> str:
    comparison = analysis.differences[measure_name, region, a, b]
    measure = analysis.panels[measure_name, region].measure
    scale = measure.scale
    qualifier = ", ".join(filter(None, [analysis.design.format_region_name(region), variant]))
    subject = f"{measure.label} ({qualifier})" if qualifier else measure.label
    if comparison.difference is None:
        return f"{subject}: {b} and {a} cannot be compared. {comparison.note}"
    text = (
        f"{subject}: {format_number(comparison.mean_b, scale)} in {b} (n = {comparison.n_b}) versus "
        f"{format_number(comparison.mean_a, scale)} in {a} (n = {comparison.n_a}), "
        f"a difference of {format_number(comparison.difference, scale)}"
    )
    if measure.is_fraction:
        text += " percentage points"
    if comparison.p is not None:
        p_text = format_p_value(comparison.p)
        if analysis.family_size > 1:
            p_text += format_p_value(comparison.p_adjusted, ", Holm-adjusted p")
        text += (
            f" (95% CI {format_number(comparison.ci_low, scale)} to {format_number(comparison.ci_high, scale)}; "
            f"Hedges' g = {format_number(comparison.hedges_g)}; "
            f"{comparison.test}, t({comparison.df:.3g}) = {format_number(comparison.t)}, {p_text})"
        )
    return f"{text}. {comparison.note}".strip()


def format_methods(analysis: Analysis) -> str:
    """Return the methods paragraph. Details that the results do not record are placeholders in square brackets."""
    validation = analysis.correction.methods if analysis.correction else NO_VALIDATION
    return " ".join([*_describe_image_analysis(analysis.design), validation, *_describe_statistics(analysis)])


def list_citations(design: ExperimentDesign) -> list[str]:
    _, summary = design.included_slides[0]
    metadata = summary.model_facts
    model_citation = "[The method and the data that `histozoo info` lists for the model.]"
    if metadata:
        model_citation = metadata.citation
    entries = [
        f"histozoo {_format_versions(design)}: a model zoo for histopathology. The histozoo developers.",
        model_citation,
        "Virtanen et al. SciPy 1.0: fundamental algorithms for scientific computing in Python. Nature Methods, 2020.",
    ]
    return [entry for entry in entries if entry]


def _format_versions(design: ExperimentDesign) -> str:
    """List the histozoo versions that produced the results, which may differ from the running version."""
    return ", ".join(sorted({summary.histozoo_version or "[version]" for _, summary in design.included_slides}))


def _describe_image_analysis(design: ExperimentDesign) -> Iterator[str]:
    summaries = [summary for _, summary in design.included_slides]
    first_summary = summaries[0]
    report = choose_report(first_summary)
    metadata = first_summary.model_facts
    settings = first_summary.run.shared_settings if first_summary.run else {}
    detector = (metadata.detector if metadata else None) or {}
    is_fine_tuned = bool(detector.get("taught"))

    mpps = sorted(summary.mpp for summary in summaries if summary.mpp)
    mpp_range = " to ".join(dict.fromkeys(f"{mpp:.3g}" for mpp in mpps[:1] + mpps[-1:])) or "[pixel size]"
    yield f"Slides scanned at {mpp_range} \u00b5m/px were analysed with histozoo {_format_versions(design)}."
    if correction_count := sum(sum(summary.corrections.values()) for summary in summaries):
        yield f"The results were reviewed visually, and include {correction_count:,} manual corrections."
    if "detections" in settings:
        yield "Cells were detected with [external program]."
    elif detector:
        fine_tuning = ", which was fine-tuned on annotated cells" if is_fine_tuned else ""
        diameters = _describe_diameters(summaries)
        yield f"Cells were segmented with the detector {detector['name']} ({diameters}){fine_tuning}."
    yield from _describe_calibration(summaries, report)

    method = f"method {metadata.method}, " if metadata else ""
    model = f"the model {first_summary.model} ({method}SHA-256 {str(settings.get('model'))[:12]})"
    if sentences := report.describe_measurement(first_summary):
        yield from sentences
    elif len(first_summary.classes) > 1:
        resolution = ""
        if metadata and metadata.mpp and not settings.get("native"):
            resolution = f" at {metadata.mpp:.3g} \u00b5m/px"
        class_names = ", ".join(first_summary.classes)
        yield f"{report.plural_noun.capitalize()} were classified{resolution} by {model} as {class_names}."
        if first_summary.excluded_classes:
            yield f"Totals and fractions exclude {', '.join(first_summary.excluded_classes)}."
        if metadata and metadata.aggregator:
            yield f"Slide-level probabilities were computed from all tiles with the aggregator {metadata.aggregator}."
        scores = metadata.scores if metadata else None
        if scores:
            yield (
                f"The model's held-out error was {1 - scores.accuracy:.1%}, or {1 - scores.balanced_accuracy:.1%} "
                f"with the classes weighted equally ({scores.protocol})."
            )
        else:
            command = "evaluate" if metadata else "info"
            yield f"[The model's held-out error is not recorded: take it from `histozoo {command}`.]"
    elif is_fine_tuned:
        yield f"Cells were counted with {model}."
    if isinstance(roi_settings := settings.get("roi_result"), dict):
        yield f"The regions were the tissue classes of a separate model (SHA-256 {str(roi_settings['model'])[:12]})."
    if "margin_um" in settings:
        yield (
            f"An inner margin was the part of a region within {settings['margin_um']:g} \u00b5m of other tissue, and "
            "an outer margin was the other tissue within that distance of the region."
        )


def _describe_diameters(summaries: list[SlideSummary]) -> str:
    all_metadata = (summary.model_facts for summary in summaries)
    diameters = {str(metadata.detector["diameter"]) for metadata in all_metadata if metadata and metadata.detector}
    sorted_diameters = sorted(diameters, key=lambda diameter: float(diameter[:-2]))  # without the unit, um or px
    text = f"cell diameter {' to '.join(dict.fromkeys([sorted_diameters[0], sorted_diameters[-1]]))}"
    calibration = summaries[0].calibration
    if calibration and calibration.cell_diameter_source == "estimated":
        text += ", estimated in each image"
    return text


def _describe_calibration(summaries: list[SlideSummary], report: TaskReport) -> Iterator[str]:
    records = [summary.calibration for summary in summaries if summary.calibration]
    if any(record.white_point_source == "estimated" for record in records):
        yield "The white point was estimated from each image's background."
    if records:
        yield from report.describe_calibration(records)


def _describe_statistics(analysis: Analysis) -> Iterator[str]:
    design = analysis.design
    noun = design.unit_noun
    _, first_summary = design.included_slides[0]
    thresholds = first_summary.dab_thresholds
    if (
        first_summary.scoring
        and first_summary.run
        and {"compartment", "channel_thresholds"} & {*first_summary.run.settings}
    ):
        yield f"Cells were scored with these thresholds: {first_summary.scoring}."
    elif thresholds and any(measure.name.startswith("dab_") for measure in analysis.measures):
        threshold_text = ", ".join(f"{threshold:g}" for threshold in thresholds)
        yield f"Cells were graded as weak, moderate or strong at DAB optical density thresholds of {threshold_text}."
    animals = {
        group: {slide.animal for slide, _ in design.included_slides if slide.group == group} for group in design.groups
    }
    group_sizes = "; ".join(f"{group}, n = {len(names)}" for group, names in animals.items())
    yield f"The {noun} was the unit of analysis ({group_sizes}; {len(design.included_slides)} slides)."
    pooling = "; ".join(dict.fromkeys(measure.pooling for measure in analysis.measures))
    yield f"Each {noun}'s slides were pooled: {pooling}."
    if excluded_count := len(design.slides) - len(design.included_slides):
        verb = "was" if excluded_count == 1 else "were"
        yield f"Of {len(design.slides)} slides, {excluded_count} {verb} excluded."
    if ood_count := sum(bool(summary.mostly_unfamiliar) for _, summary in design.included_slides):
        verb = "was" if ood_count == 1 else "were"
        yield f"Of the included slides, {ood_count} {verb} mostly out-of-distribution (unlike the training data)."
    if not analysis.family_size:
        yield f"Means and differences are descriptive: there were too few {noun}s or too little variation for a test."
        return
    pairwise_tests = dict.fromkeys(
        TEST_DESCRIPTIONS[comparison.test].format(noun=noun)
        for comparison in analysis.differences.values()
        if comparison.test
    )
    yield (
        f"Groups were compared with {' or '.join(pairwise_tests)}, two-sided, in SciPy {version('scipy')}. The 95% "
        "confidence intervals are based on the t distribution and are not adjusted for multiple comparisons. "
        "Hedges' g is in units of the pooled standard deviation."
    )
    if any(analysis.is_partly_paired(measure.name) for measure in analysis.measures):
        yield (
            f"Where only some {noun}s were in both groups, either the paired or the unpaired {noun}s were tested, "
            "whichever gave the larger n."
        )
    if analysis.family_size > 1:
        yield (
            "P-values were adjusted by Holm's method (Scandinavian Journal of Statistics 1979) over all "
            f"{analysis.family_size} comparisons of groups, measures and regions."
        )
    if omnibus_tests := [TEST_DESCRIPTIONS[result.test] for result in analysis.anovas.values() if result.test]:
        adjustment = f", with Holm's method over those {len(omnibus_tests)} tests" if len(omnibus_tests) > 1 else ""
        yield f"Differences among all groups were tested with {' or '.join(dict.fromkeys(omnibus_tests))}{adjustment}."
