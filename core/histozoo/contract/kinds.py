"""The tensor layouts of a patch and of its features."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """The tensor layout of a batch of features.

    Feature names refer to axis 1 of a vector or an image, and to the last axis of a set or a sequence.
    """

    VECTOR = "vector"  # [N, features]
    SET = "set"  # [N, members, features]; the members are unordered
    SEQUENCE = "sequence"  # [N, steps, features]
    IMAGE = "image"  # [N, channels, height, width]


class PatchShape(NamedTuple):
    """The shape of one patch: raw 0-255 RGB, and for segmented cells the cell mask as a fourth channel."""

    channels: int
    height: int
    width: int


class DenseLayout(NamedTuple):
    """The geometry of a dense extractor's feature maps, in input pixels."""

    strides: tuple[int, ...]
    """The stride of each map, in ascending order. Each stride divides the last one."""
    margin: int
    """The context that a position needs on each side. Windows overlap by twice this distance."""
    size: int = 512
    """The width of a window without its margins: 128, 256, 512 or 1024."""

    @property
    def window_size(self) -> int:
        """The width of a window with its margins, rounded up to a multiple of the last stride."""
        width = self.size + 2 * self.margin
        return width + -width % self.strides[-1]
