"""A directory for each class, with or without patient directories above or below it."""

import re
from collections.abc import Iterable
from pathlib import Path

from histozoo.datasets.dataset import FEATURE_SUFFIX, Dataset, Sample
from histozoo.datasets.grouping import find_directory_patients, parse_patient
from histozoo.slides.discovery import MASK_WORDS, find_files_below, find_images_below
from histozoo.tables import table
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.names import canonicalize_names, get_name_key

SPLIT_NAME = re.compile(
    r"(train(ing)?|val|valid(ation)?|test(ing)?|eval(uation)?|hold[-_ ]?out)([-_ ]?(set|data|images|[ab\d]))?"
)
NON_CLASS_NAME = re.compile(f"images?|imgs?|{MASK_WORDS}")
# Every patient may have images in these, so they must not be treated as groups.
NON_GROUP_NAME = re.compile(r"images?|imgs?|masks?|tiles|patches|[\d.]+ ?x")


def find_slides(directory: Path, names: Iterable[str] = ()) -> list[Path]:
    """Return the images below `directory`, or its feature files if there are no images or `names` has such a file."""
    images = [] if any(name.lower().endswith(FEATURE_SUFFIX) for name in names) else find_images_below(directory)
    return images or find_files_below(directory, (FEATURE_SUFFIX,))


def check_is_not_split(root: Path, images: list[Path]) -> None:
    """Reject a train/test split, whose test images would be trained on. A lone "test" may be a class name."""
    splits = {
        directory
        for image in images
        for directory in image.relative_to(root).parents[:-1]
        if SPLIT_NAME.fullmatch(get_name_key(directory.name))
    }
    names = sorted({directory.name for directory in splits})
    if len(names) > 1:
        training_directory = root / min(
            splits, key=lambda directory: (not directory.name.lower().startswith("train"), directory)
        )
        raise HistozooError(
            f"{root} is already split into the directories {' and '.join(names)}, which are neither classes nor "
            f"patients. Train on one part, such as {training_directory}, and score the model on another with "
            "`evaluate --model`."
        )


def has_class_directories(root: Path, images: list[Path]) -> bool:
    """Return whether `images` are in two or more directories whose names may be classes."""
    names = (
        next((name for name in image.relative_to(root).parent.parts if not parse_patient(name)), "") for image in images
    )
    return len({get_name_key(name) for name in names if name and not NON_CLASS_NAME.fullmatch(get_name_key(name))}) > 1


def read_class_directories(root: Path, images: list[Path], find_patients: bool) -> Dataset:
    directories = {path: path.relative_to(root).parent.parts for path in images if path.parent != root}
    if not directories:
        tables = find_files_below(root, table.EXTENSIONS)
        hint = f" If {tables[0]} has the labels, give that file." if tables else ""
        raise HistozooError(
            f"{root} holds no class directory with images, and no slide with annotations beside it.{hint}"
        )
    if all(len(parts) > 1 and parse_patient(parts[0]) for parts in directories.values()):
        directories = {path: (parts[1], parts[0]) for path, parts in directories.items()}
    subdirectories = {
        path: [name for name in map(get_name_key, parts[1:]) if not NON_GROUP_NAME.fullmatch(name)]
        for path, parts in directories.items()
    }
    groups = {path: names[0] for path, names in subdirectories.items() if find_patients and names}
    groups |= find_directory_patients(list(groups)) if groups else {}
    ungrouped_paths = [str(path) for path in directories if path not in groups]
    if groups and ungrouped_paths:
        raise HistozooError(
            "Some images are in patient directories, but these are not. Move them, or specify the groups "
            f"with --group PATTERN or --group none:{format_bullets(ungrouped_paths, 3)}"
        )
    unlabelled_count = len(images) - len(directories)
    canonical_names = canonicalize_names(parts[0] for parts in directories.values())
    return Dataset(
        [Sample(path, canonical_names[parts[0]], group=groups.get(path)) for path, parts in directories.items()],
        "patient folders" if groups else None,
        [f"{unlabelled_count} images are not in a class directory and are left out."] if unlabelled_count else [],
    )


def check_class_names(root: Path, dataset: Dataset) -> None:
    classes = sorted({str(sample.label) for sample in dataset.samples})
    directories = sorted({name for sample in dataset.samples for name in sample.path.relative_to(root).parent.parts})
    invalid_names = [name for name in classes if NON_CLASS_NAME.fullmatch(get_name_key(name))]
    invalid_names = invalid_names or [name for name in directories if get_name_key(name) in ("mask", "masks")]
    if invalid_names:
        raise HistozooError(
            f"In {root}, the directory '{invalid_names[0]}' is not a class. To train on masks, give each the name of "
            "its image, and save it as a PNG or TIFF with 0 for the background and a number or a colour for each "
            "object or class."
        )
    if all(map(parse_patient, classes)):
        raise HistozooError(
            f"The directories of {root}, such as '{classes[0]}', look like patients and not like classes. Put a "
            "directory for each class into them, or give a table of images and labels."
        )
