"""The part of a slide that a result covers, which is stored with it so that counting frames can be sampled there."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from histozoo.results.directories import AREA_FILE_NAME
from histozoo.slides.calibration.tissue_mask import TissueMask
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import Size


class AnalysedArea(NamedTuple):
    tissue: TissueMask
    regions: Mapping[str, BaseGeometry]
    searched_area: BaseGeometry | None
    """Where another program searched for cells, if its file says so."""

    def write(self, directory: Path) -> None:
        searched_area = self.searched_area or shapely.Polygon()
        shapes = shapely.GeometryCollection([searched_area, *self.regions.values()])
        np.savez_compressed(
            directory / AREA_FILE_NAME,
            coverage=self.tissue.coverage,
            downsample=np.array(self.tissue.downsample),
            names=np.array(list(self.regions), str),
            shapes=np.frombuffer(shapes.wkb, np.uint8),
        )

    @classmethod
    def read(cls, directory: Path, size: Size) -> Self:
        try:
            with np.load(directory / AREA_FILE_NAME) as arrays:
                tissue = TissueMask(arrays["coverage"], tuple(arrays["downsample"].tolist()), size)
                searched_area, *regions = shapely.get_parts(shapely.from_wkb(arrays["shapes"].tobytes()))
                return cls(tissue, dict(zip(arrays["names"].tolist(), regions, strict=True)), searched_area or None)
        except OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error:
            raise HistozooError(
                f"{directory} does not record which area was analysed, because it is from an earlier histozoo or "
                f"lacks the file {AREA_FILE_NAME}. Repeat the command that wrote it, with --overwrite."
            ) from None
