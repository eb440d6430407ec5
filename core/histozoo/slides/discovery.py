"""Discovery of slides in directories, and normalisation of their names."""

import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from histozoo.slides.channel_sets.detection import find_channel_sets, list_channel_files
from histozoo.slides.channel_sets.names import COMPOSITE_WORDS
from histozoo.slides.formats import dicom, ngff
from histozoo.slides.formats.registry import FORMATS, IMAGE_EXTENSIONS, UNSUPPORTED_EXTENSIONS, detect_format
from histozoo.slides.formats.validation import ASSOCIATED_IMAGE_WORDS
from histozoo.slides.scenes import SCENE_NAME_PATTERN, ChannelSetName, get_main_file, make_scene_paths
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.files import StrPath
from histozoo.utils.memory_paths import MemoryPath, to_path
from histozoo.utils.names import get_name_key

EXTENSION_PATTERN = re.compile(f"(?<=.)({'|'.join(map(re.escape, [*IMAGE_EXTENSIONS, '.ome']))})+$", re.IGNORECASE)
# What Cellpose, Fiji, QuPath and datasets append to an image's name, or use as a directory name, for its mask.
MASK_WORDS = "masks?|outlines?|labels?|seg|segmentations?|annotations?|anno|gt|ground[-_ ]?truth|overlays?"
MASK_NAME_PATTERN = re.compile(rf"(.+?)([-_. ]+(cp|output|flows|dp|{MASK_WORDS}))+")
UNSUPPORTED_PHOTO_EXTENSIONS = (
    *(".gif", ".heic", ".heif", ".avif", ".jxl", ".jxr", ".j2k", ".jpx", ".jfif", ".jpe", ".psd", ".tga"),
    *(".pgm", ".ppm", ".dng", ".cr2", ".cr3", ".nef", ".arw"),
)
MULTI_SCENE_EXTENSIONS = tuple(
    extension for image_format in FORMATS if image_format.count_scenes for extension in image_format.extensions
)
RESULT_STORE_NAMES = ("probabilities.ome.zarr", "labels.ome.zarr")
RESULT_IMAGE_NAMES = (
    "overview.png",
    "intensities.png",
    "deciding-tiles.png",
    "top-tiles.png",
    "probabilities.ome.tif",
    *RESULT_STORE_NAMES,
)
RESULT_PLOT_NAME = "treatments.png"
STUDY_DIRECTORY_NAME = "histozoo-study"

logger = logging.getLogger(__name__)


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Return the files in `paths` and the images below the directories in it, without duplicates, in a fixed order."""
    images_by_absolute_path: dict[Path, Path] = {}
    paths = list(paths)
    explicit_files = {path for path in paths if not isinstance(path, MemoryPath)}
    for path in paths:
        images = find_images_below(path) if path.is_dir() else scenes_in(path)
        if not images:
            extensions = ", ".join(
                extension for extension in IMAGE_EXTENSIONS if extension not in UNSUPPORTED_EXTENSIONS
            )
            raise HistozooError(f"{path} contains no images. The supported file types are {extensions}.")
        for image in images:
            images_by_absolute_path.setdefault(image.absolute(), image)
    if images_by_absolute_path and not any(map(_is_available, images_by_absolute_path)):
        raise HistozooError(f"{next(iter(images_by_absolute_path.values()))} does not exist. Check the path.")
    secondary_files = dicom.find_secondary_files(
        path for path in images_by_absolute_path.values() if path.suffix.lower() == ".dcm"
    )
    images = [path for path in images_by_absolute_path.values() if path not in secondary_files]
    return _merge_channel_files(images, [path for path in images if path in explicit_files])


def _is_available(image: Path) -> bool:
    return isinstance(image, MemoryPath) or get_main_file(image).exists()


def _merge_channel_files(paths: list[Path], candidates: list[Path]) -> list[Path]:
    """Replace the `candidates` that are channels of one image by that image, at the index of the first channel."""
    channel_sets = find_channel_sets(candidates)
    if image_names := list(dict.fromkeys(map(str, channel_sets.values()))):
        logger.info(
            "Each of these is read as one image, with a file for each channel:%s", format_bullets(image_names, 3)
        )
    return list(dict.fromkeys(channel_sets.get(path, path) for path in paths))


def find_images_below(directory: Path) -> list[Path]:
    """Return one path for each slide in `directory`, and for each scene of a multi-scene file or store."""
    paths = find_files_below(directory, IMAGE_EXTENSIONS + UNSUPPORTED_PHOTO_EXTENSIONS)
    if unsupported_paths := [str(path) for path in paths if path.name.lower().endswith(UNSUPPORTED_PHOTO_EXTENSIONS)]:
        logger.warning(
            "These files have unsupported formats and are skipped. Save them as TIFF or PNG to use them:%s",
            format_bullets(unsupported_paths, len(unsupported_paths)),
        )
        paths = [path for path in paths if not path.name.lower().endswith(UNSUPPORTED_PHOTO_EXTENSIONS)]
    secondary_files = dicom.find_secondary_files(path for path in paths if path.suffix.lower() == ".dcm")
    excluded_paths = secondary_files | _find_sidecar_images(paths)
    files = [path for path in paths if path not in excluded_paths]
    masks = _find_masks(files, directory)
    files = [path for path in files if path not in masks]
    images = _merge_channel_files(files, files)
    if channel_sets := set(images) - set(files):
        # These files are named after a channel set, not after one of its files.
        if composites := _find_composites(images, channel_sets):
            logger.info(
                "These files are composites of channel files and are skipped:%s",
                format_bullets(sorted(map(str, composites)), 3),
            )
        masks |= _find_masks(images, directory) - composites
        excluded_paths = masks | _find_sidecar_images(images) | composites
    if masks:
        logger.info(
            "These files are masks of other images and are skipped:%s", format_bullets(sorted(map(str, masks)), 3)
        )
    return [scene for path in images if path not in excluded_paths for scene in scenes_in(path)]


def find_files_below(directory: Path, extensions: tuple[str, ...]) -> list[Path]:
    """Return the sorted files and Zarr stores below `directory` that have one of `extensions`.

    Hidden files, study directories and the images among histozoo's results are skipped. A directory that several
    symbolic links lead to is visited once.
    """
    paths: list[Path] = []
    visited_directories = set()
    for root, subdirectories, files in os.walk(directory, followlinks=True, onerror=_raise_listing_error):
        real_path = os.path.realpath(root)
        if real_path in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        if root.lower().endswith(".zarr") or not set(ngff.METADATA_FILE_NAMES).isdisjoint(files):
            if ".zarr" in extensions:
                paths.append(Path(root))
            subdirectories.clear()
            continue
        result_names = _list_result_names(subdirectories, files)
        subdirectories[:] = sorted(
            name for name in subdirectories if not is_hidden(name) and name not in (*result_names, STUDY_DIRECTORY_NAME)
        )
        names = [name for name in files if not is_hidden(name) and name not in result_names]
        paths += [Path(root, name) for name in names if name.lower().endswith(extensions)]
    return sorted(paths)


def _list_result_names(subdirectories: list[str], files: list[str]) -> list[str]:
    """Return the names of the images that histozoo writes into a directory with these entries."""
    names: list[str] = []
    if RESULT_STORE_NAMES[0] in subdirectories or "summary.json" in files:
        names += RESULT_IMAGE_NAMES
    if "contact-sheet.html" in files or "animals.csv" in files:
        names.append(RESULT_PLOT_NAME)
    if "statistics.csv" in files and "by-slide.csv" in files:
        names.append("figures")
    if "sampling.json" in files and "frames.csv" in files:  # counting frames, with their points
        names += [name for name in files if "frame" in name.lower()]
    return names


def get_display_path(slide: Path) -> Path:
    """Return the path by which users know `slide`: the store for a scene of a Zarr store, else `slide` itself."""
    return slide.parent if slide.name.isdigit() and slide.parent.suffix.lower() == ".zarr" else slide


def list_aliases(slide: Path) -> list[Path]:
    """Return the paths by which tables and annotation files may refer to `slide`, including its channel files."""
    return [get_display_path(slide), *list_channel_files(slide)]


def strip_extensions(name: str) -> str:
    """Return `name` without its image extensions.

    Other dots stay, as in TCGA's names. A scene such as `brain.czi#2` becomes `brain-2`.
    """
    if channel_set := ChannelSetName.parse(name):
        name = channel_set.common_name
    scene_match = SCENE_NAME_PATTERN.fullmatch(name)
    if scene_match and scene_match[1].lower().endswith(MULTI_SCENE_EXTENSIONS):
        return f"{strip_extensions(scene_match[1])}-{scene_match[2]}"
    return EXTENSION_PATTERN.sub("", name)


def make_image_key(name: str) -> str:
    """Return the key by which a name in a table matches a file: `name` without directory, extensions or case."""
    return get_name_key(strip_extensions(re.sub(r"(?i)\.h5$", "", PureWindowsPath(name).name)))


def make_slide_key(slide: Path) -> str:
    return make_image_key(get_display_path(slide).name)


def get_slide_keys(slide: Path) -> list[str]:
    """Return the key of `slide`, followed by the keys of its channel files, which also identify it."""
    return list(dict.fromkeys(make_image_key(alias.name) for alias in list_aliases(slide)))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def scenes_in(path: StrPath) -> list[Path]:
    """List the slides in a file: its scenes if it has several, and otherwise the file itself.

    Parameters
    ----------
    path : path
        An image file, or a Zarr store.

    Returns
    -------
    list of paths
        Paths such as `brain.czi#1` and `brain.czi#2`, which `open_slide` and the commands accept.

    Examples
    --------
    >>> [scene.name for scene in histozoo.scenes_in("slide.tif")]
    ['slide.tif']
    """
    path = to_path(path)
    with suppress(Exception):  # the error is reported when the file is opened
        if path.is_dir():
            scenes = ngff.list_scenes(path)
            if len(scenes) > 1:
                return scenes
        if path.suffix.lower() in MULTI_SCENE_EXTENSIONS:
            count_scenes = detect_format(path).count_scenes
            if count_scenes:
                return make_scene_paths(path, count_scenes(path))
    return [path]


def _find_sidecar_images(paths: list[Path]) -> set[Path]:
    """Return the label and macro images named after a slide in the same directory, and VMS slides' JPEG parts."""
    image_keys = {(path.parent, strip_extensions(path.name).casefold()) for path in paths}
    hamamatsu_keys = {(path.parent, path.stem.casefold()) for path in paths if path.suffix.lower() in (".vms", ".vmu")}
    sidecar_pattern = re.compile(rf"(.+?)[-_. ]+({ASSOCIATED_IMAGE_WORDS})\d*")

    def is_sidecar(path: Path) -> bool:
        name = strip_extensions(path.name).casefold()
        if path.suffix.lower() == ".jpg" and (path.parent, re.sub(r"\(\d+,\d+\)$", "", name)) in hamamatsu_keys:
            return True
        match = sidecar_pattern.fullmatch(name)
        return match is not None and (path.parent, strip_extensions(match[1])) in image_keys

    return set(filter(is_sidecar, paths))


def _find_composites(paths: list[Path], channel_sets: set[Path]) -> set[Path]:
    """Return files such as s1_merge.tif next to the channel set s1, whose cells would otherwise be counted twice."""
    channel_set_keys = {(path.parent, strip_extensions(path.name).casefold()) for path in channel_sets}
    composite_pattern = re.compile(rf"(.+?)[-_. ]+({COMPOSITE_WORDS})")
    matches = {path: composite_pattern.fullmatch(strip_extensions(path.name).casefold()) for path in paths}
    return {path for path, match in matches.items() if match and (path.parent, match[1]) in channel_set_keys}


def _find_masks(paths: list[Path], root: Path) -> set[Path]:
    """Return the masks: files with an image's name plus a mask suffix, or with its name in a nearby mask directory."""

    def find_mask_directory_parent(path: Path) -> Path | None:
        for directory in path.relative_to(root).parents[:-1]:
            if re.fullmatch(MASK_WORDS, directory.name.lower()):
                return root / directory.parent
        return None

    names = {path: get_name_key(strip_extensions(path.name)) for path in paths}
    mask_parents = {path: find_mask_directory_parent(path) for path in paths}
    sibling_keys = {(path.parent, name) for path, name in names.items()}
    ancestor_keys = set[tuple[Path, str]]()
    if any(mask_parents.values()):
        ancestor_keys = {
            (directory, names[path]) for path in paths if not mask_parents[path] for directory in path.parents
        }

    def is_mask(path: Path) -> bool:
        match = MASK_NAME_PATTERN.fullmatch(names[path])
        image_name = strip_extensions(match[1]) if match else None
        if (path.parent, image_name) in sibling_keys:
            return True
        return not ancestor_keys.isdisjoint((mask_parents[path], name) for name in (names[path], image_name))

    return set(filter(is_mask, paths))


def _raise_listing_error(error: OSError) -> None:
    raise HistozooError(f"Cannot list the directory {error.filename}: {error.strerror}.")
