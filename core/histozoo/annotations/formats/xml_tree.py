"""An XML tree whose vertices are stored as arrays. As elements they take ten times the size of the file."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from xml.etree.ElementTree import Element, iterparse

import numpy as np

from histozoo.annotations.annotation_file import BLANK_BYTES, AnnotationFile, FormatMismatchError
from histozoo.utils.errors import HistozooError

HEAD_BYTES = 1024

type VertexFormat = tuple[tuple[str, ...], Callable[[Element], Sequence[float]]]
"""The tags of a vertex, and a function that reads its x, its y and its sort index."""


class XmlTree:
    def __init__(self, file: AnnotationFile, vertices: Mapping[str, VertexFormat | None]) -> None:
        """`vertices` has an entry for each tag that the root may have."""
        file.check_size(file.path.stat().st_size)
        self._vertex_values = defaultdict[Element, array[float]](lambda: array("d"))
        with file.path.open("rb") as content:
            head = content.read(HEAD_BYTES).lstrip(BLANK_BYTES)
            if head and not head.startswith(b"<"):
                raise HistozooError(file.describe_unknown_format())
            content.seek(0)
            events = iterparse(content, ("start", "end"))
            try:
                self.root: Element = next(events)[1]
            except ValueError, LookupError:  # a declared encoding that Expat lacks, such as Shift JIS
                raise HistozooError(file.describe_unsupported_encoding()) from None
            if self.root.tag not in vertices:
                raise FormatMismatchError
            vertex_format = vertices[self.root.tag]
            parents = [self.root]
            for event, element in events:
                if event == "start":
                    parents.append(element)
                    continue
                parents.pop()
                if vertex_format and element.tag in vertex_format[0]:
                    self._vertex_values[parents[-1]].extend(vertex_format[1](element))
                    parents[-1].remove(element)

    def get_points(self, element: Element) -> np.ndarray:
        """Return x and y of the vertices below `element`, `[N, 2]`, sorted by their index."""
        values = [self._vertex_values.get(descendant, ()) for descendant in element.iter()]
        vertices = np.concatenate(values).reshape(-1, 3)
        return vertices[np.argsort(vertices[:, 2], kind="stable"), :2]
