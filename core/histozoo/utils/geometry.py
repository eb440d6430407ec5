"""The specification of a model's patches, and their size in an image's pixels."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, computed_field, model_validator

from histozoo.utils.errors import HistozooError
from histozoo.utils.limits import MAX_PATCH_SIZE_PX

MPP_TOLERANCE = 0.03  # below this relative difference in scale, resampling would alter texture more than it corrects
MAX_UPSAMPLING_FACTOR = 4

Size = tuple[int, int]  # height, width
IccPolicy = Literal["srgb", "ignored"]
Modality = Literal["brightfield", "fluorescence"]
RGB = tuple[float, float, float]
IntensityLevel = Annotated[float, Field(ge=1, le=255)]


class Channel(BaseModel):
    """A fluorescence channel, with the raw values of its background (`dark`) and of a strong signal (`bright`)."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: str
    dark: float
    bright: float

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.bright <= self.dark:
            raise ValueError("bright must be greater than dark")
        return self


class Fluorescence(BaseModel):
    """The channels of an image or of a model's training images, with their intensity ranges."""

    model_config = ConfigDict(frozen=True)

    channels: tuple[Channel, ...] = Field(min_length=1, max_length=3)
    bits: int | None = Field(None, ge=1, le=16)
    """The bit depth of the values. None for 16-bit files whose metadata has no bit depth."""

    is_per_image: bool = Field(False, exclude_if=lambda value: not value)
    """True if each channel of each image is scaled by its own intensity range. The ranges here are then ignored."""

    @classmethod
    def from_names(cls, names: list[str]) -> Self:
        return cls(channels=tuple(Channel(name=name, dark=0, bright=1) for name in names), is_per_image=True)

    @property
    def names(self) -> list[str]:
        return [channel.name for channel in self.channels]

    def to_bit_depth(self, bits: int | None) -> Fluorescence:
        """Rescale the ranges to `bits`. A 16-bit file of unknown bit depth is assumed to come from the same camera."""
        bit_depths = {bits, self.bits}
        is_same_camera = None in bit_depths and 8 not in bit_depths
        ratio = 1 if is_same_camera else (2 ** (bits or 16) - 1) / (2 ** (self.bits or 16) - 1)
        channels = tuple(
            Channel(name=channel.name, dark=channel.dark * ratio, bright=channel.bright * ratio)
            for channel in self.channels
        )
        return Fluorescence(channels=channels, bits=bits)


class PatchSpec(BaseModel):
    """The input patches of a model, and how they are extracted from an image."""

    model_config = ConfigDict(frozen=True)

    channels: Literal[3, 4] = 3
    """The fourth channel is the mask of the cell that the patch is centred on."""
    height: int = Field(ge=1, le=MAX_PATCH_SIZE_PX)
    width: int = Field(ge=1, le=MAX_PATCH_SIZE_PX)
    mpp: float | None = Field(None, gt=0, allow_inf_nan=False)
    """Micrometres per pixel along the patch's vertical axis, if known."""
    source_size: Size | None = None
    """The height and width of the training images, if each was resized to one patch."""
    whole_image: bool = False
    """True if an image of any size is resized to one patch. Only slides are then tiled."""
    surroundings: Literal["kept", "white"] = "kept"
    """The pixels outside the cell's contour in a cell model's input. They are white for a model trained on crops."""
    kernel: Literal["lanczos3", "box", "bilinear"] = "lanczos3"
    """With `bilinear`, patches are cut as in WSInfer: at full resolution, and with no tolerance of pixel size."""
    padding: Literal["reflect"] = "reflect"
    icc_profile: IccPolicy = "srgb"
    """Whether the colours of an image with an embedded profile are converted to sRGB first."""
    fluorescence: Fluorescence | None = Field(None, exclude_if=lambda value: value is None)
    """None for a model of brightfield images."""
    calibrated: bool = Field(False, exclude_if=lambda value: not value)
    """Whether images are corrected for illumination or exposure. False in formats 1 and 2 and in wrapped networks."""
    white_point: tuple[IntensityLevel, IntensityLevel, IntensityLevel] | None = Field(
        None, exclude_if=lambda value: value is None
    )
    """The white point of the brightfield training images, to which other images are white-balanced."""
    is_untrained: bool = Field(False, exclude_if=lambda value: not value)
    """True for `detect` and for an extractor without a model, which have no training images and take any modality."""
    is_quantitative: bool = Field(False, exclude_if=lambda value: not value)
    """True for `measure-stain`, whose float32 input is exactly white-balanced or raw, and is never upsampled."""
    measures_vacuoles: bool = Field(False, exclude_if=lambda value: not value)
    """True if the tissue mask is to have the holes inside the tissue, but no gap that is open to the background."""

    @property
    def modality(self) -> Modality | None:
        if self.is_untrained:
            return None
        return "fluorescence" if self.fluorescence else "brightfield"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def field_um(self) -> tuple[float, float] | None:
        """The height and width of the tissue that one patch covers, in um."""
        if self.mpp is None:
            return None
        height = self.height * self.mpp
        return round(height, 3), round(height * self.native_size[1] / self.native_size[0], 3)

    @property
    def size(self) -> Size:
        return self.height, self.width

    @property
    def native_size(self) -> Size:
        """The height and width in image pixels of one patch when no pixel size applies."""
        return self.source_size or self.size

    def compute_field_size(self, name: object, mpp: float | None, native: bool = False) -> tuple[float, float]:
        """Return the height and width of one patch in the pixels of an image at `mpp`. `name` is for error messages."""
        is_too_coarse = self.is_quantitative and (mpp is None or mpp > (self.mpp or 0))
        if native or is_too_coarse or (mpp is None and self.mpp is None):
            return self.native_size
        if mpp is None:
            raise HistozooError(
                f"{name} states no pixel size, and the model works at {self.mpp:.4g} um/px. "
                "Give the image's um/px with --mpp. In predict, infer and embed, --native uses its pixels as they are."
            )
        if self.mpp is None:
            raise HistozooError(
                f"{name} is at {mpp:.4g} um/px, but the model has no pixel size. Train or wrap the model "
                "again with --mpp. In predict, infer and embed, --native uses the pixels as they are."
            )
        ratio = self.height * self.mpp / mpp / self.native_size[0]
        if ratio * MAX_UPSAMPLING_FACTOR < 1:
            raise HistozooError(
                f"{name} is at {mpp:.4g} um/px, too coarse for a model that works at {self.mpp:.4g}. "
                "If that pixel size is wrong, give the right one with --mpp. In predict, infer and embed, --native "
                "uses the pixels as they are."
            )
        if is_same_scale(ratio, 1) and self.kernel != "bilinear":
            return self.native_size
        return self.native_size[0] * ratio, self.native_size[1] * ratio


def is_same_scale(first: float, second: float) -> bool:
    """Return whether two scales differ by at most `MPP_TOLERANCE`, in which case pixels are not resampled."""
    return abs(first / second - 1) <= MPP_TOLERANCE + 1e-9
