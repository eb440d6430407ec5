"""The stains that `measure-stain` knows, and the description of one in a model card and in results."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from histozoo.slides.colour.stain_vectors import DEFAULT_STAIN_VECTORS

STAIN_CLASSES = "positive", "negative"
ANY_CHANNEL = "fluorescence"  # the name of the stain in an image whose only channel has no name
HAEMATOXYLIN, _, DAB = DEFAULT_STAIN_VECTORS


class StainSpec(BaseModel):
    """What a pixel model measures. Its second output is the measured value of each pixel."""

    model_config = ConfigDict(frozen=True)

    name: str
    """A preset, or a fluorescence channel."""
    kind: Literal["dye", "unstained", "fluorescence"]
    """A pixel is positive above the threshold, or for `unstained` below it."""
    threshold: float
    vectors: tuple[float, ...] | None = None
    """For a dye, the red, green and blue optical densities of the counterstain, followed by those of the dye."""
    third_vector: tuple[float, ...] | None = None
    """A further stain to separate. If None, the third vector is orthogonal to the other two."""
    vectors_source: Literal["default", "option", "estimated"] = "default"

    @property
    def label(self) -> str:
        return f"channel {self.name}" if self.kind == "fluorescence" else self.name

    @property
    def quantity(self) -> str:
        return "intensity" if self.kind == "fluorescence" else "optical density"

    @property
    def mean_column(self) -> str:
        return "mean_intensity" if self.kind == "fluorescence" else "mean_od"

    @property
    def criterion(self) -> str:
        """The condition for a positive pixel, in words."""
        return f"{self.quantity} {'below' if self.kind == 'unstained' else 'above'} {self.threshold:g}"


STAIN_PRESETS = (
    # The threshold is QuPath's for weak staining.
    StainSpec(name="dab", kind="dye", threshold=0.2, vectors=(*HAEMATOXYLIN, *DAB)),
    # Picric acid and Sirius red, measured in liver. Without the third vector, dark nuclei would count as collagen.
    StainSpec(
        name="sirius-red",
        kind="dye",
        threshold=0.1,
        vectors=(0.2, 0.35, 0.915, 0.15, 0.77, 0.62),
        third_vector=HAEMATOXYLIN,
    ),
    # The next two have the vectors of Landini's Colour Deconvolution for ImageJ (Bioinformatics 37:1485, 2021).
    StainSpec(name="trichrome", kind="dye", threshold=0.25, vectors=(0.1, 0.737, 0.668, 0.8, 0.591, 0.105)),
    StainSpec(name="pas", kind="dye", threshold=0.3, vectors=(0.644, 0.717, 0.267, 0.175, 0.972, 0.155)),
    StainSpec(name="fat", kind="unstained", threshold=0.08),
)
STAIN_ALIASES = {
    "hdab": "dab",
    "sirius": "sirius-red",
    "picrosirius": "sirius-red",
    "picrosiriusred": "sirius-red",
    "psr": "sirius-red",
    "masson": "trichrome",
    "massontrichrome": "trichrome",
    "vacuoles": "fat",
    "unstained": "fat",
}


def find_stain_preset(name: str) -> StainSpec | None:
    """Return the preset that `name` refers to, in any case and with any separators."""
    presets = {preset.name: preset for preset in STAIN_PRESETS}
    key = "".join(filter(str.isalnum, name.casefold()))
    keys = {preset_name.replace("-", ""): preset_name for preset_name in presets} | STAIN_ALIASES
    return presets.get(keys.get(key, ""))
