"""The canonical orientation of an image, in which a network gives a rotated or flipped copy the same cells."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class Orientation(NamedTuple):
    """One of the 8 rotations and flips of the square."""

    flips_rows: bool = False
    flips_columns: bool = False
    transposes: bool = False

    @classmethod
    def from_pixels(cls, pixels: NDArray[np.uint8], ignored_mask: NDArray[np.bool_]) -> Self:
        """Return the orientation that moves the centre of mass of the optical density into one fixed octant.

        Illumination and exposure add a constant to the optical density, which has no first moment. Neither have
        the pixels in `ignored_mask`, so that pen ink or a scale bar does not change the orientation.
        """
        density = -np.log(pixels[..., 1] + np.float32(4))
        if not ignored_mask.all():
            density[ignored_mask] = density[~ignored_mask].mean()
        profiles = density.mean(axis=1, dtype=np.float64), density.mean(axis=0, dtype=np.float64)
        y_moment, x_moment = (np.mean(profile * np.linspace(-1, 1, len(profile))).round(8) for profile in profiles)
        return cls(bool(y_moment < 0), bool(x_moment < 0), bool(abs(y_moment) > abs(x_moment)))

    def apply[Value: np.generic](self, pixels: NDArray[Value]) -> NDArray[Value]:
        """Return a view of `[H, W, C]` `pixels` in this orientation."""
        flipped_pixels = pixels[self._slices]
        return flipped_pixels.swapaxes(0, 1) if self.transposes else flipped_pixels

    def revert[Value: np.generic](self, maps: NDArray[Value]) -> NDArray[Value]:
        """Return a view of `[C, H, W]` `maps`, which were computed in this orientation, in the original one."""
        flipped_maps = maps.swapaxes(1, 2) if self.transposes else maps
        rows, columns = self._slices
        return flipped_maps[:, rows, columns]

    @property
    def _slices(self) -> tuple[slice, slice]:
        return slice(None, None, -1 if self.flips_rows else 1), slice(None, None, -1 if self.flips_columns else 1)


STORED_ORIENTATION = Orientation()
