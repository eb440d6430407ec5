"""The image that a LabelMe, COCO or Pascal VOC file states that it was drawn on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath

import shapely

from histozoo.annotations.annotation_file import AnnotationFile
from histozoo.annotations.formats.masks import has_same_aspect
from histozoo.annotations.shapes import Drawn
from histozoo.slides.discovery import get_display_path, strip_extensions
from histozoo.utils.errors import HistozooError
from histozoo.utils.names import get_name_key


def get_image_key(name: str) -> str:
    """Reduce a path from any operating system to its file name, without extension or letter case."""
    return get_name_key(strip_extensions(PureWindowsPath(name).name))


@dataclass(frozen=True)
class SourceImage:
    name: str
    width: float
    """0 if the file states none."""
    height: float

    def scale_annotations(self, file: AnnotationFile, annotations: Iterable[Drawn]) -> Iterator[Drawn]:
        """Convert to the pixels of `file.image`, of which the source may be a resized copy with the same name."""
        size = (self.height, self.width)
        if not (min(size) > 0 and file.image_metadata) or file.image_metadata.size == size:
            return iter(annotations)
        height, width = file.image_metadata.size
        has_same_name = get_image_key(self.name) == get_image_key(get_display_path(file.image_metadata.path).name)
        if not (has_same_name and has_same_aspect(size, file.image_metadata.size)):
            raise HistozooError(
                f"{file.path} was drawn on '{self.name}' of {self.width:g} x {self.height:g} px, "
                f"but {file.image_metadata.path} is {width} x {height} px. "
                "Annotate that image, or a resized copy with the same name and aspect ratio."
            )
        factors = (width / self.width, height / self.height)
        return (
            replace(annotation, geometry=shapely.transform(annotation.geometry, lambda xy: xy * factors))
            for annotation in annotations
        )
