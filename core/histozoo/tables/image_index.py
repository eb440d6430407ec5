"""Matching the image names in a table with image paths."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path, PurePath, PureWindowsPath

from histozoo.slides.discovery import get_slide_keys, make_image_key, make_slide_key
from histozoo.slides.scenes import get_main_file
from histozoo.utils.errors import HistozooError
from histozoo.utils.names import get_name_key


class ImageIndex:
    """Finds the images that a name in a table may refer to."""

    def __init__(self, images: Iterable[Path]) -> None:
        # Keyed by a name and any number of its nearest parent directories, since thousands can share a name.
        self._by_key: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self._directory_keys = set[str]()
        self._keys_by_number = defaultdict[str, set[str]](set)
        for image in images:
            directory_keys = _list_directory_keys(image.absolute())
            self._directory_keys.update(directory_keys)
            # The name of a file stands for all its scenes.
            for key in {*get_slide_keys(image), make_slide_key(get_main_file(image))}:
                if key.isdecimal():
                    self._keys_by_number[key.lstrip("0")].add(key)
                for depth in range(len(directory_keys) + 1):
                    self._by_key[key, *directory_keys[:depth]].append(image)

    def find(self, name: str) -> list[Path]:
        """Return the images that match `name` and its directories. A foreign path's unknown parents are ignored."""
        typed_path = PureWindowsPath(name)
        directory_keys = _list_directory_keys(typed_path)
        if typed_path.anchor and not Path(name).exists():
            directory_keys = list(takewhile(self._directory_keys.__contains__, directory_keys))
        matches = list(self._by_key.get((make_image_key(name), *directory_keys), []))
        if not matches and name.isdecimal():
            return self._find_by_number(name)
        return [image for image in matches if get_name_key(image.name) == get_name_key(typed_path.name)] or matches

    def _find_by_number(self, digits: str) -> list[Path]:
        """Spreadsheets drop the leading zeros of a number, so 1 also stands for 001.jpg."""
        images = [self._by_key[key,] for key in sorted(self._keys_by_number.get(digits.lstrip("0"), ()))]
        if len(images) > 1:
            raise HistozooError(
                f"The number {digits} in the table fits both {images[0][0]} and {images[1][0]}. Write the file's whole "
                f"name there, such as {images[0][0].name}."
            )
        return list(images[0]) if images else []


def _list_directory_keys(path: PurePath) -> list[str]:
    """Return the name key of each parent directory of `path`, nearest first."""
    return [get_name_key(parent.name) for parent in path.parents if parent.name not in ("", "..")]
