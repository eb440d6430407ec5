"""Warnings about anything that could cause a spurious effect or hide a real one."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from histozoo.cohorts.analysis import Analysis
from histozoo.cohorts.calibration import find_calibration_differences
from histozoo.cohorts.design import ExperimentDesign
from histozoo.cohorts.statistics import MIN_GROUP_SIZE, format_name_list


def collect_warnings(analysis: Analysis) -> list[str]:
    design = analysis.design
    return [
        *_iter_design_warnings(design),
        *_iter_missing_value_warnings(analysis),
        *_iter_result_warnings(design),
        *find_calibration_differences(design),
        *(analysis.correction.warnings if analysis.correction else ()),
    ]


def _iter_design_warnings(design: ExperimentDesign) -> Iterator[str]:
    animals_by_group: dict[str, set[str]] = {group: set() for group in design.groups}
    groups_by_animal: dict[str, set[str]] = defaultdict(set)
    for slide, _ in design.included_slides:
        animals_by_group[slide.group].add(slide.animal)
        groups_by_animal[slide.animal].add(slide.group)
    noun = design.unit_noun
    small_groups = [
        f"{group} has {len(names)}" for group, names in animals_by_group.items() if len(names) < MIN_GROUP_SIZE
    ]
    if small_groups:
        yield (
            f"A group needs three {noun}s for a p-value, and {format_name_list(small_groups)}. With fewer, "
            f"the variance cannot be estimated reliably, and more slides or cells of the same {noun}s do not help."
        )
    paired_animals = [animal for animal, groups in groups_by_animal.items() if len(groups) > 1]
    if paired_animals:
        yield (
            f"These are in more than one group, and each is treated as one {noun} with repeated measurements: "
            f"{format_name_list(paired_animals)}. "
            f"If different {noun}s have the same name, rename them in the sample sheet."
        )
    if design.unlisted_names:
        yield f"These results are not in the sample sheet, and are excluded: {format_name_list(design.unlisted_names)}."


def _iter_missing_value_warnings(analysis: Analysis) -> Iterator[str]:
    design = analysis.design
    all_units = dict.fromkeys((slide.group, slide.animal) for slide, _ in design.included_slides)
    for region in analysis.regions:
        region_units = {(slide.group, slide.animal) for slide, _ in design.regions[region]}
        without_region = [f"{animal} ({group})" for group, animal in all_units if (group, animal) not in region_units]
        if without_region:
            yield (
                f"{region} is not on any slide of {format_name_list(without_region)}. "
                "They are excluded for that region, not counted as 0."
            )
        measures_by_animals: dict[str, list[str]] = defaultdict(list)
        for measure in analysis.measures:
            points = analysis.panels[measure.name, region].points
            without_value = [
                f"{animal} ({group})" for group, animal in sorted(region_units) if animal not in points[group]
            ]
            if without_value:
                measures_by_animals[format_name_list(without_value)].append(measure.name)
        location = f" in {region}" if region else ""
        for animal_names, measure_names in measures_by_animals.items():
            yield (
                f"{animal_names}: no value of {format_name_list(measure_names)}{location}, "
                "because there is no tissue, no cell or no such measurement. They are excluded there, not counted as 0."
            )
    if "" in analysis.regions and any(len(slides) < len(design.included_slides) for slides in design.regions.values()):
        yield (
            "Not every slide has every region, so 'all regions' combines different regions on different slides. "
            "Compare single regions instead."
        )


def _iter_result_warnings(design: ExperimentDesign) -> Iterator[str]:
    ood_slides = [
        f"{slide.name} ({slide.group})" for slide, summary in design.included_slides if summary.mostly_unfamiliar
    ]
    if ood_slides:
        yield (
            "These slides are mostly out-of-distribution (unlike the training data), and are included in the "
            f"analysis: {format_name_list(ood_slides)}."
        )
    if other_stain_slides := [slide.name for slide, summary in design.included_slides if summary.model_stain_warning]:
        yield (
            "These slides appear to have another stain than the model was made for, and are included in the "
            f"analysis: {format_name_list(other_stain_slides)}."
        )
    if ood_region_slides := [slide.name for slide, summary in design.included_slides if summary.has_ood_regions]:
        yield (
            "The regions of these slides come from tissue results that are mostly out-of-distribution: "
            f"{format_name_list(ood_region_slides)}. Inspect their class maps."
        )
    omitted_count = sum(
        summary.unfamiliar_cells or 0 for _, summary in design.included_slides if summary.format_version == 1
    )
    if omitted_count:
        yield (
            f"These counts come from an earlier histozoo version, which omitted {omitted_count:,} out-of-distribution "
            "cells. That can cause a spurious effect. Run infer again before you publish."
        )
    elif any(summary.format_version == 2 for _, summary in design.included_slides):
        yield (
            "These results come from an earlier histozoo version without calibration, so they depend on the "
            "illumination, the exposure and the size of the field. Run the slides again before you publish."
        )
    correction_counts = Counter[str]()
    for slide, summary in design.included_slides:
        correction_counts[slide.group] += sum(summary.corrections.values())
    if correction_counts.total():
        details = ", ".join(f"{correction_counts[group]:,} in {group}" for group in design.groups)
        yield (
            f"The results include manual corrections: {details}. Correct all groups in the same way, blinded to the "
            "group."
        )
    mpps_by_group: dict[str, set[str]] = defaultdict(set)
    names_by_fingerprint: dict[str, list[str]] = defaultdict(list)
    for slide, summary in design.included_slides:
        mpps_by_group[slide.group].add(f"{summary.mpp:.2g}" if summary.mpp else "unknown")
        fingerprint = summary.run.slide_fingerprint if summary.run else slide.name
        names_by_fingerprint[fingerprint].append(slide.name)
    if len(set(map(frozenset, mpps_by_group.values()))) > 1:
        details = "; ".join(f"{group}: {format_name_list(sorted(mpps))}" for group, mpps in mpps_by_group.items())
        yield (
            f"The groups were scanned at different \u00b5m/px ({details}). A difference between them may be caused by "
            "the scanners."
        )
    duplicates = [" = ".join(names) for names in names_by_fingerprint.values() if len(names) > 1]
    if duplicates:
        yield (
            f"These slides are the same image, and each copy is counted: {format_name_list(duplicates)}. "
            "Remove the copies from the sample sheet."
        )
    without_dab = [slide.name for slide, summary in design.included_slides if summary.dab_cells is None]
    if 0 < len(without_dab) < len(design.included_slides):
        yield (
            "These slides were not recognised as H-DAB, and are excluded from DAB measures: "
            f"{format_name_list(without_dab)}. If they are H-DAB, run all slides again with --stain-vectors."
        )
