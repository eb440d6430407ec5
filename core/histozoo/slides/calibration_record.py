"""The calibration of an image, in the form that results store."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from histozoo.utils.geometry import RGB, Modality
from histozoo.utils.orientation import Orientation

type Source = Literal["option", "metadata", "model", "estimated", "default"]
type Hue = Literal["brown", "pink"]


class CalibrationRecord(BaseModel):
    """Each field is a column of `summary.csv`. The pixel size and its source are in the slide's metadata instead."""

    model_config = ConfigDict(frozen=True)

    modality: Modality
    modality_source: Source
    channels: tuple[str, ...] | None = None
    """The names of the measured channels."""
    nuclear_channel: str | None = None
    nuclear_channel_source: Source | None = None
    intensity_range: tuple[float, ...] | None = None
    """The background level and the level of a strong signal, for each of `channels` in order."""
    intensity_range_source: Source | None = None
    white_point: RGB | None = None
    white_point_source: Source | None = None
    valid_fraction: float | None = None
    """The fraction of the image that is not an eyepiece's rim, ink, a scale bar or a gap in a mosaic."""
    valid_fraction_source: Source | None = None
    stain: Literal["H-DAB", "other"] | None = None
    stain_source: Source | None = None
    stain_vectors: tuple[float, ...] | None = None
    """The red, green and blue components of haematoxylin and then of DAB, or of another counterstain and stain."""
    stain_vectors_source: Source | None = None
    cell_diameter_px: float | None = None
    cell_diameter_um: float | None = None
    cell_diameter_source: Source | None = None
    orientation: Orientation | None = None
    """In which the cell detector sees the image. It is not a column, since no orientation is better than another."""
    hue: Hue | None = Field(None, exclude_if=lambda hue: hue is None)
    """Estimated only for a model whose card names a stain, to warn about another one. It is not a column."""

    def replace_diameter(self, diameter_px: float, mpp: float | None, source: str) -> Self:
        diameters = {"cell_diameter_px": round(diameter_px, 2), "cell_diameter_um": mpp and round(diameter_px * mpp, 2)}
        return self.model_copy(update=diameters | {"cell_diameter_source": source})

    def to_columns(self) -> dict[str, object]:
        return {name: _format_value(value) for name, value in self if name not in ("orientation", "hue")}


def _format_value(value: object) -> object:
    if isinstance(value, tuple):
        return ", ".join(f"{item:g}" if isinstance(item, float) else item for item in value)
    return value
