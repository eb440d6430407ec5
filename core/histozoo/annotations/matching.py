"""Matching annotation files and masks to their images."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

from histozoo.annotations.formats.registry import EXTENSIONS, MASK, read_image_keys
from histozoo.slides.discovery import (
    MASK_NAME_PATTERN,
    MASK_WORDS,
    get_slide_keys,
    is_hidden,
    make_image_key,
    strip_extensions,
)
from histozoo.slides.formats.registry import IMAGE_EXTENSIONS
from histozoo.utils.files import StrPath
from histozoo.utils.names import get_name_key

# What exports add to an image's name, such as ".svs - Image0" or "_annotations".
EXPORT_WORDS = (
    "annotations?|objects|regions|rois?|labels?|classification|segmentations?|masks?|cells|detections|points"
    "|roi[-_ ]?set|cell[-_ ]?counter|results|measurements|marks|markers|counts|anno|seg|gt|ground[-_ ]?truth"
)
EXPORT_SUFFIX = re.compile(
    f"({'|'.join(map(re.escape, IMAGE_EXTENSIONS))})(\\b|_).*|([-_. ]+(cp|fiji|qupath|napari|{EXPORT_WORDS}))+$"
)
EXPORT_PREFIX = re.compile("^(cell[-_ ]?counter|roi[-_ ]?set|results|masks?)( of)?[-_. ]+")
GENERIC_NAME = re.compile(f"{EXPORT_WORDS}|fiji|qupath|napari")
ANNOTATION_DIRECTORY = re.compile(f"{EXPORT_WORDS}|geojson|xml|roi[-_ ]?sets|csv")
MAX_MTIME_RESOLUTION_NS = 2 * 10**9  # FAT's; changes within this interval can leave a directory's mtime unchanged


class AnnotationIndex:
    """Images by key, to match files to them. Look-ups take constant time: thousands can share a directory or a key.

    A file matches by its name, or else by the image names in its content, or else, if it has a generic name, by its
    directory. With `root`, which contains all files and images, it matches only images near it; without, any image.
    """

    def __init__(
        self,
        images: Iterable[Path],
        root: Path | None = None,
        get_keys: Callable[[Path], Iterable[str]] = get_slide_keys,
    ) -> None:
        self._root = root
        self._by_key = defaultdict[str, list[Path]](list)
        self._by_directory = defaultdict[tuple[Path, str | None], list[Path]](list)
        self._by_ancestor = defaultdict[tuple[Path | None, str, str | None], list[Path]](list)
        for image in images:
            directory = image.parent
            ancestors = image.parents if root else ()
            self._by_directory[directory, None].append(image)
            for key in get_keys(image):
                self._by_key[key].append(image)
                self._by_directory[directory, key].append(image)
                for ancestor in ancestors:
                    self._by_ancestor[ancestor, key, directory.name].append(image)
                    self._by_ancestor[ancestor, key, None].append(image)

    @classmethod
    def from_files(cls, paths: Iterable[Path]) -> AnnotationIndex:
        """Index the image files among `paths`, each by its file name alone. No file is opened."""
        images = (path for path in paths if path.name.lower().endswith(IMAGE_EXTENSIONS))
        return cls(images, get_keys=lambda image: [_get_file_key(image.name)])

    def get_images(self, key: str) -> list[Path]:
        return self._by_key.get(key, [])

    def find_images(self, file: Path) -> list[Path]:
        """Return all images that `file` may belong to. The caller decides whether several are an error."""
        if images := self.match_name(file):
            return images
        if matches := self.match_content(file):
            return list(dict.fromkeys(image for images in matches for image in images))
        return self._match_only_sibling(file)

    def find_unique_image(self, file: Path) -> Path | None:
        """Return the first match of `file` that is exactly one image. `file` may be in the index, as a mask is."""
        for images in self._iter_single_key_matches(file):
            other_images = [image for image in images if image != file]
            if len(other_images) == 1:
                return other_images[0]
        return None

    def match_name(self, file: Path) -> list[Path]:
        """Return the images that `file` is named after, for the first of its keys that any image has."""
        key = next((key for key in list_name_keys(file) if key in self._by_key), None)
        return [] if key is None else self._find_nearby_images(file, key)

    def match_content(self, file: Path) -> list[list[Path]]:
        """Return the images for each name in the content of `file`: those near it, or else below its directory."""
        return [
            self._find_nearby_images(file, key) or self._by_ancestor.get((file.parent, key, None), [])
            for key in sorted(read_image_keys(file))
        ]

    def match_sidecar_name(self, file: Path) -> list[Path]:
        """Like `match_name`, but match a generic zip by its directory's name, since Fiji names every set RoiSet.zip."""
        if file.suffix.lower() == ".zip" and has_generic_name(file):
            return self.get_images(make_image_key(file.parent.name))
        return self.match_name(file)

    def _iter_single_key_matches(self, file: Path) -> Iterator[list[Path]]:
        yield from map(self.get_images, list_name_keys(file))
        content_matches = self.match_content(file)
        if len(content_matches) == 1:
            yield content_matches[0]
        yield self._match_only_sibling(file)

    def _match_only_sibling(self, file: Path) -> list[Path]:
        siblings = (image for image in self._by_directory.get((file.parent, None), []) if image != file)
        images = list(islice(siblings, 2))
        return images if len(images) == 1 and has_generic_name(file) else []

    def _find_nearby_images(self, file: Path, key: str) -> list[Path]:
        """Return the images with `key` beside `file`, or else below the parent of its annotation directory."""
        if self._root is None:
            return self.get_images(key)
        if siblings := self._by_directory.get((file.parent, key)):
            return siblings
        directories = (self._root / directory for directory in file.relative_to(self._root).parents)
        ancestor = next(
            (path.parent for path in directories if ANNOTATION_DIRECTORY.fullmatch(path.name.lower())), None
        )
        in_same_subdirectory = self._by_ancestor.get((ancestor, key, file.parent.name))
        return in_same_subdirectory or self._by_ancestor.get((ancestor, key, None), [])


def list_name_keys(file: Path) -> tuple[str, ...]:
    """Return the image keys that `file` may be named after: its stem, then without export suffixes, then prefixes."""
    name = file.name.lower()
    extension = next((extension for extension in EXTENSIONS if name.endswith(extension)), "")
    stem = strip_extensions(name.removesuffix(extension))
    without_suffix = EXPORT_SUFFIX.sub("", stem)
    without_prefix = EXPORT_PREFIX.sub("", without_suffix)
    return tuple(map(_get_file_key, (stem, without_suffix, without_prefix)))


def has_generic_name(file: Path) -> bool:
    """Return whether `file` has a program's default name, such as RoiSet.zip, which identifies no image."""
    return bool(GENERIC_NAME.fullmatch(list_name_keys(file)[-1]))


def find_annotated_image(path: StrPath, images: Sequence[StrPath] = ()) -> Path | None:
    """Find the image that an annotation file is named after, as a viewer does when it opens the file.

    This accepts more names than `train`: any word may follow the image's name, and the longest such name is chosen.

    Parameters
    ----------
    path : path
        Such as `a.geojson`, `CellCounter_a.xml` or `a_second_rater.csv` for `a.tif`.
    images : list of paths
        Candidates in addition to the images beside `path`. Among images of the same name, the first is chosen.

    Returns
    -------
    path or None
        None if the file is named after none of the images.

    Examples
    --------
    >>> histozoo.find_annotated_image("slide_annotations.geojson").name
    'slide.tif'
    """
    file = Path(path)
    paths = [*map(Path, images), *sorted(file.parent.iterdir())]
    candidates = [image for image in paths if image.suffix.lower() in IMAGE_EXTENSIONS]
    matches = _match_name_prefix(file, candidates) or AnnotationIndex.from_files(candidates).match_name(file)
    return matches[0] if matches else None


def image_of_mask(path: StrPath) -> Path | None:
    """Find the image that a label image or class mask belongs to, by the rules that `train` follows.

    Parameters
    ----------
    path : path
        Such as `a_mask.png` beside `a.tif`, or `labels/a.tif` with `images/a.tif`.

    Returns
    -------
    path or None
        None if neither the name of the file nor its directory identifies it as a mask.

    Examples
    --------
    >>> print(histozoo.image_of_mask("slide.tif"))
    None
    """
    file = Path(path).absolute()
    if not (file.name.lower().endswith(MASK.extensions) and file.is_file()):
        return None
    key = _get_file_key(file.name)
    candidates = list[Path]()
    if match := MASK_NAME_PATTERN.fullmatch(key):
        key = strip_extensions(match[1])
        candidates += file.parent.iterdir()
    if _is_in_mask_directory(file):
        candidates += [image for pattern in ("*", "*/*") for image in file.parent.parent.glob(pattern)]
        candidates = [image for image in candidates if not _is_in_mask_directory(image)]
    images = AnnotationIndex.from_files(candidates).get_images(key)
    return min((image for image in images if image != file), default=None)


def find_sibling_image(file: Path) -> Path | None:
    """Return the image in the directory of `file` that it belongs to, if exactly one matches."""
    absolute_file = file.absolute()
    directory = absolute_file.parent
    mtime_ns = directory.stat().st_mtime_ns
    image = _index_directory(directory, mtime_ns).find_unique_image(absolute_file)
    if not image and abs(time.time_ns() - mtime_ns) < MAX_MTIME_RESOLUTION_NS:
        image = _index_directory.__wrapped__(directory, mtime_ns).find_unique_image(absolute_file)
    return file.with_name(image.name) if image else None


@lru_cache(8)
def _index_directory(directory: Path, mtime_ns: int) -> AnnotationIndex:
    """Index `directory` once for all its files. `mtime_ns` is part of the cache key, so a change invalidates it."""
    return AnnotationIndex.from_files(path for path in directory.iterdir() if not is_hidden(path.name))


def _match_name_prefix(file: Path, images: Iterable[Path]) -> list[Path]:
    """Return the images whose stem begins the name of `file` and is followed by a dot or a word, longest first."""
    stems = {image: image.stem.removesuffix(".ome") for image in images}
    matches = [
        image
        for image, stem in stems.items()
        if re.match(rf"(CellCounter_)?{re.escape(stem)}(\.|[-_ ]+[a-zA-Z]{{3}})", file.name)
    ]
    return sorted(matches, key=lambda image: -len(stems[image]))


def _get_file_key(name: str) -> str:
    return get_name_key(strip_extensions(name))


def _is_in_mask_directory(path: Path) -> bool:
    return bool(re.fullmatch(MASK_WORDS, path.parent.name.lower()))
