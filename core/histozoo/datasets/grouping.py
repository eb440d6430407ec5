"""Inferring patients from directory, file and column names, and checking that no split separates a patient's images."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from histozoo.datasets.dataset import Dataset
from histozoo.slides.scenes import get_main_file
from histozoo.tables.table import PATIENT_WORDS, separate_words
from histozoo.utils.errors import HistozooError, UsageError, format_bullets
from histozoo.utils.names import canonicalize_names, get_name_key

PATIENT_WORD_PATTERN = "|".join(PATIENT_WORDS)
PATIENT_NAME = re.compile(
    rf"(?<![a-z])({PATIENT_WORD_PATTERN})[-_ .#]*(?:id|no|nr)?[-_ .#]*([a-z]{{0,3}}\d+(?:-\d+)*|(?<=[-_ ])[a-z]$)"
)
# Numbered directories whose names show that they are not patients.
NON_PATIENT_NAME = re.compile(
    r"(batch|day|week|run|plate|group|fold|set|part|cohort|round|scan|dose|grade|class)\w?[-_ ]*\d*.*|\d+x|x\d+|"
    r"(19|20)\d\d([-_.]?\d\d){0,2}"
)
PATIENT_COLUMN = re.compile(rf"\b({PATIENT_WORD_PATTERN}|pid|mrn)s?\b")
NON_PATIENT_COLUMN = re.compile(r"\b(age|sex|gender|weight|status|type|strain|species|notes?|comments?|outcome|date)\b")

PatientCandidates = dict[str, Mapping[Path, str]]
"""Possible sources of patient IDs, each by its description, with the ID of each image that has one."""


def parse_patient(name: str) -> str | None:
    """Return the patient ID in a `name` such as "Rat 3" or "patient_07_HE"."""
    match = PATIENT_NAME.search(get_name_key(re.sub(r"(?<=[a-z])(?=[A-Z]$)", " ", name)))
    return match and f"{match[1]}{match[2]}"


def is_patient_column(column_name: str) -> bool:
    words = separate_words(column_name)
    return bool(PATIENT_COLUMN.search(words) and not NON_PATIENT_COLUMN.search(words))


def list_directory_parts(paths: Sequence[Path]) -> dict[Path, tuple[str, ...]]:
    """Return the directory names of each of `paths`, below their common ancestor."""
    try:
        common_depth = len(Path(os.path.commonpath([path.absolute().parent for path in paths])).parts)
    except ValueError:  # they lie on several drives
        common_depth = 0
    return {path: path.absolute().parent.parts[common_depth:] for path in paths}


def find_directory_patients(paths: Sequence[Path]) -> dict[Path, str]:
    """Return the patient of each image that is in a directory named after one."""
    patients = {
        path: next(filter(None, map(parse_patient, parts)), None) for path, parts in list_directory_parts(paths).items()
    }
    return {path: patient for path, patient in patients.items() if patient}


def find_directory_candidates(paths: Sequence[Path]) -> PatientCandidates:
    """Return each image's patient directory as a relative path: animals may be numbered from 1 in each directory."""
    patients = {}
    for path, parts in list_directory_parts(paths).items():
        if depths := [depth for depth, name in enumerate(parts, start=1) if parse_patient(name)]:
            patients[path] = "/".join(parts[: depths[0]])
    return {"the patient folders": patients}


def infer_patients(dataset: Dataset) -> tuple[Dataset, PatientCandidates]:
    """Group by the patients in the directory names, or else in the slides' file names, if every image has one."""
    paths = [sample.path for sample in dataset.samples]
    candidates: PatientCandidates = {"the patient folders": find_directory_patients(paths)}
    if dataset.is_annotated:
        file_patients = {path: parse_patient(path.stem) for path in paths}
        candidates["the patients in the file names"] = {
            path: patient for path, patient in file_patients.items() if patient
        }
    for source, patients in candidates.items():
        if patients.keys() >= set(paths):
            return assign_groups(dataset, patients, source), {}
    if dataset.is_annotated:
        levels = defaultdict[int, dict[Path, str]](dict)
        for path, directories in list_directory_parts(paths).items():
            for depth, name in enumerate(map(get_name_key, directories)):
                if re.search(rf"\d|^({PATIENT_WORD_PATTERN})[-_ ]", name) and not NON_PATIENT_NAME.fullmatch(name):
                    levels[depth][path] = "/".join(directories[: depth + 1])
        candidates |= {f"the folders of level {depth + 1}": by_path for depth, by_path in levels.items()}
    return dataset, candidates


def check_patient_leakage(dataset: Dataset, candidates: PatientCandidates) -> None:
    for source, patients in candidates.items():
        groups: dict[str, object] = {}
        for sample in dataset.samples:
            patient = patients.get(sample.path)
            group = sample.group or sample.path
            if patient and groups.setdefault(get_name_key(patient), group) != group:
                raise HistozooError(
                    f"'{patient}', in {source}, looks like a patient, and its images would be on both sides of a "
                    "split. Specify the patients: --group with a column name, --group folder, or --samples "
                    "with a sample sheet. If each image is from another patient, give --group file."
                )


def assign_groups(dataset: Dataset, groups: Mapping[Path, str], grouping: str) -> Dataset:
    """Assign `groups` to the samples. An image that `groups` lacks keeps its current group."""
    samples = [replace(sample, group=groups.get(sample.path, sample.group)) for sample in dataset.samples]
    if missing_names := [sample.path.name for sample in samples if sample.group is None]:
        raise HistozooError(
            f"The sample sheet gives no patient for {len(missing_names)} images:{format_bullets(missing_names, 5)}"
        )
    unlisted_names = [sample.path.name for sample in samples if sample.path not in groups]
    warnings = list(dataset.warnings)
    if unlisted_names:
        warnings.append(
            "The sample sheet gives no patient for these, "
            f"so they keep their own groups:{format_bullets(unlisted_names, 5)}"
        )
    return replace(dataset, samples=samples, grouping=grouping, warnings=warnings)


def apply_group_option(dataset: Dataset, group: str) -> tuple[Dataset, PatientCandidates]:
    """Group by `group`: "file", "folder", or a regular expression for the file names or else their directories."""
    paths = [sample.path for sample in dataset.samples]
    directories = list_directory_parts(paths)
    if group.lower() == "file":
        files = {path: "/".join([*parts, get_main_file(path).name]) for path, parts in directories.items()}
        return assign_groups(dataset, files, "each file"), {}
    if group.lower() == "folder":
        parent_names = {path: get_name_key(path.absolute().parent.name) for path in paths}
        return assign_groups(dataset, parent_names, "each folder"), {}
    try:
        pattern = re.compile(group)
    except re.error as error:
        raise UsageError(f"--group '{group}' is neither a column nor a regular expression: {error}.") from None
    relative_paths = {path: "/".join([*parts, path.name]) for path, parts in directories.items()}
    matches = {path: pattern.search(path.name) or pattern.search(relative_paths[path]) for path in paths}
    if unmatched_names := [path.name for path, match in matches.items() if not match]:
        raise HistozooError(
            f"--group '{group}' is not a column of a table. As a pattern it must match every file name or its "
            f"directories, and misses {len(unmatched_names)}:{format_bullets(unmatched_names, 3)}"
        )
    patients = {path: "/".join(match.groups("") or [match[0]]) for path, match in matches.items() if match}
    canonical_names = canonicalize_names(patients.values())
    grouped_dataset = assign_groups(
        dataset, {path: canonical_names[name] for path, name in patients.items()}, "a pattern in the file names"
    )
    return grouped_dataset, find_directory_candidates(paths)
