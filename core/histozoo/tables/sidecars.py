"""Matching sidecar files (masks, regions and cells), given as one file or as a directory, with slides."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from histozoo.annotations.formats.registry import (
    EXTENSIONS,
    MASK,
    OVERLAY,
    TABLE,
    UNSUPPORTED_EXTENSIONS,
    detect_format,
    read_image_keys,
)
from histozoo.annotations.matching import AnnotationIndex, list_name_keys
from histozoo.annotations.reading import is_blank
from histozoo.slides.discovery import find_files_below, list_aliases, make_image_key, make_slide_key
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.memory_paths import MemoryPath

CELL_EXTENSIONS = (*EXTENSIONS, *MASK.extensions)
# A table is matched by its file name only, since results have a column of slides too.
SELF_DESCRIBING_EXTENSIONS = tuple(extension for extension in EXTENSIONS if extension not in TABLE.extensions)


class SidecarIndex:
    """A single file applies to every slide. In a directory, each file is named after its slide.

    For a slide with no such file, the fallbacks are, in order: a file whose content names it, such as COCO; a file with
    one of `fallback_extensions`; its overlay; and a file in an unsupported format, whose reader says what to export.
    """

    def __init__(
        self,
        flag: str,
        path: Path,
        extensions: tuple[str, ...],
        slides: Sequence[Path],
        fallback_extensions: tuple[str, ...] = (),
    ) -> None:
        self._fallback_extensions = fallback_extensions
        self._flag = flag
        self._path = path
        self._by_key = defaultdict[tuple[str, str | None], list[Path]](list)
        self._by_content = defaultdict[str, list[Path]](list)
        if not (path.exists() or isinstance(path, MemoryPath)):
            raise HistozooError(f"{path}, given with {flag}, does not exist. Check the path.")
        self._slide_counts_by_key = Counter(map(make_slide_key, slides))
        slide_paths = {alias.absolute() for slide in slides for alias in list_aliases(slide)}
        index = AnnotationIndex(slides)
        if isinstance(path, MemoryPath):
            inputs_by_name = {} if _is_single_input(path) else path.value
            for name, slide_input in inputs_by_name.items():
                if images := index.get_images(make_image_key(name)) or index.match_name(slide_input):
                    self._by_key[make_slide_key(images[-1]), None].append(slide_input)
            return
        for file in find_files_below(path, extensions + fallback_extensions) if path.is_dir() else [path]:
            if path.is_dir() and (
                is_blank(file) or (file.name.lower().endswith(EXTENSIONS) and not detect_format(file))
            ):
                continue
            images = index.match_sidecar_name(file) if path.is_dir() else index.match_name(file)
            if images and file.absolute() not in slide_paths:
                key = make_slide_key(images[-1])
                self._by_key[key, None].append(file)
                self._by_key[key, file.parent.name].append(file)
            elif path.is_dir() and file.name.lower().endswith(SELF_DESCRIBING_EXTENSIONS):
                for key in {make_slide_key(images[-1]) for images in index.match_content(file) if images}:
                    self._by_content[key].append(file)
        if path.is_file() and self._by_key and len(self._slide_counts_by_key) > 1:
            raise HistozooError(
                f"{path} is named after one of the slides, and would apply to all {len(slides)}. Give {flag} a "
                "directory with a file for each slide, or rename the file if it is meant for all."
            )

    @classmethod
    def from_detections(cls, path: Path, slides: Sequence[Path]) -> SidecarIndex:
        """Index cell files. Unlike regions, cells belong to one slide, unless the file names each one's, as in COCO."""
        if len(slides) > 1 and _is_single_input(path) and len(read_image_keys(path)) < 2:
            raise UsageError(
                f"{path} holds the cells of one slide. Give --detections a directory, with a file for each."
            )
        return cls("--detections", path, CELL_EXTENSIONS, slides, TABLE.extensions)

    def find_file(self, slide: Path) -> Path:
        if _is_single_input(self._path):
            return self._path
        key = make_slide_key(slide)
        files = self._by_key.get(
            (key, slide.absolute().parent.name if self._slide_counts_by_key[key] > 1 else None), []
        )
        unsupported_files = [file for file in files if file.name.lower().endswith(UNSUPPORTED_EXTENSIONS)]
        files = [file for file in files if file not in unsupported_files]
        preferred_files = [file for file in files if not file.name.lower().endswith(self._fallback_extensions)]
        files = preferred_files or self._find_by_content(slide) or files
        if not files and slide.resolve().is_relative_to(self._path.resolve()):
            files = [file for file in list_aliases(slide) if detect_format(file) is OVERLAY]
        files = files or unsupported_files[:1]
        if len(files) != 1:
            description = f"both {files[0].name} and {files[1].name}" if files else "no file"
            raise HistozooError(
                f"{self._path}, given with {self._flag}, holds {description} for {slide}. It needs one with the "
                "slide's name; for slides of the same name, in a directory that is named like the slide's."
            )
        return files[0]

    def _find_by_content(self, slide: Path) -> list[Path]:
        """Find the files that name `slide`. If slides share the name, a file's directory must match the slide's."""
        key = make_slide_key(slide)
        files = self._by_content.get(key, [])
        if self._slide_counts_by_key[key] > 1:
            return [file for file in files if file.parent.name == slide.absolute().parent.name]
        return files


def _is_single_input(path: Path) -> bool:
    """Return whether `path` is one file or one object in memory, as opposed to a collection with one for each slide."""
    return not isinstance(path.value, dict) if isinstance(path, MemoryPath) else path.is_file()


def compute_file_digest(path: Path) -> str:
    if isinstance(path, MemoryPath):
        return path.digest
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def exclude_sidecars(slides: Sequence[Path], sidecar_path: Path) -> list[Path]:
    """Return `slides` without the images that are sidecars in `sidecar_path`, such as masks."""
    resolved_path = sidecar_path.resolve()
    if sidecar_path.is_file():
        return [slide for slide in slides if slide.resolve() != resolved_path] or list(slides)
    contained_slides = {slide for slide in slides if slide.resolve().is_relative_to(resolved_path)}
    if len(contained_slides) < len(slides):
        return [slide for slide in slides if slide not in contained_slides]
    keys = {make_slide_key(slide) for slide in slides}
    return [slide for slide in slides if keys.isdisjoint(set(list_name_keys(slide)[:2]) - {make_slide_key(slide)})]
