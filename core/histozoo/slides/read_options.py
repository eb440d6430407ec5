"""Options for reading an image, which come from the user and from a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

from histozoo.utils.errors import UsageError

if TYPE_CHECKING:
    from histozoo.slides.calibration_record import CalibrationRecord
    from histozoo.utils.geometry import RGB, Fluorescence, IccPolicy, Modality, PatchSpec, Size

MAX_CHANNEL_COUNT = 3
MAX_TILE_SIZE = 320

type Channels = str | int | Sequence[str | int]
type Plane = int | str


@dataclass(frozen=True)
class ReadOptions:
    channels: tuple[str, ...] = ()
    plane: int | Literal["max"] | None = None
    bits: int | None = None
    modality: Modality | None = None
    white_point: RGB | None = None
    intensity_range: tuple[float, ...] = ()
    """The low and high limit: one pair for all channels, or a pair for each channel."""
    stain_vectors: tuple[float, ...] = ()
    icc_profile: IccPolicy = "srgb"
    patch: PatchSpec | None = None
    """The model's patch specification, if the image is read for a model."""
    cached_calibration: CalibrationRecord | None = None
    """The estimates from when the image was last opened, which a cluster worker reuses."""
    should_detect_modality: bool = False
    """Whether the pixels of plain 8-bit images are also inspected to detect fluorescence."""

    @classmethod
    def parse(
        cls,
        channels: Channels | None,
        plane: Plane | None,
        bits: int | None,
        modality: str | None = None,
        white_point: Sequence[float] | None = None,
        intensity_range: Sequence[float] | None = None,
    ) -> Self:
        if channels is None:
            channels = []
        elif isinstance(channels, str | int):
            channels = str(channels).split(",")
        names = tuple(str(name).strip() for name in channels)
        if len(names) > MAX_CHANNEL_COUNT or not all(names):
            raise UsageError(
                "--channels takes one to three names or numbers, such as DAPI,NeuN or 1,3. The other channels are "
                "measured in each cell too."
            )
        z_plane = _parse_plane(plane)
        if bits is not None and not 8 <= bits <= 16:
            raise UsageError("--bits must be from 8 to 16.")
        options = cls(
            names,
            z_plane,
            bits,
            _parse_modality(modality),
            _parse_white_point(white_point),
            _parse_intensity_range(intensity_range),
        )
        if (names or options.intensity_range) and (options.modality == "brightfield" or options.white_point):
            raise UsageError(
                "--channels and --intensity-range are for fluorescence, so they cannot be combined with "
                "--white-point or --modality brightfield."
            )
        return options

    def apply_patch_spec(self, patch: PatchSpec) -> Self:
        return replace(self, icc_profile=patch.icc_profile, patch=patch)

    def with_modality_detection(self, is_enabled: bool = True) -> Self:
        return replace(self, should_detect_modality=is_enabled)

    @property
    def fluorescence(self) -> Fluorescence | None:
        """The model's fluorescence channels."""
        return self.patch.fluorescence if self.patch else None

    @property
    def training_ranges(self) -> Fluorescence | None:
        """The model's fluorescence channels, if their intensity ranges come from its training images."""
        return self.fluorescence if self.fluorescence and not self.fluorescence.is_per_image else None

    @property
    def model_modality(self) -> Modality | None:
        return self.patch.modality if self.patch else None

    @property
    def is_quantitative(self) -> bool:
        return bool(self.patch and self.patch.is_quantitative)

    def is_tile(self, size: Size) -> bool:
        """Return whether an image of `size` is about one patch, too small to estimate its white point or exposure."""
        if self.patch is None or self.is_quantitative:
            return False
        return max(size) <= min(2 * max(self.patch.native_size), MAX_TILE_SIZE)

    @property
    def settings(self) -> dict[str, str | int]:
        """The options that the user set and that affect a result."""
        number_lists = {name: getattr(self, name) or () for name in ("white_point", "intensity_range", "stain_vectors")}
        settings = {
            "channels": ",".join(self.channels),
            "plane": self.plane,
            "bits": self.bits,
            "modality": self.modality,
        }
        settings |= {name: ",".join(f"{value:g}" for value in values) for name, values in number_lists.items()}
        return {name: value for name, value in settings.items() if value}


def _parse_plane(plane: Plane | None) -> int | Literal["max"] | None:
    if plane is None:
        return None
    text = str(plane).strip().lower()
    if text == "max":
        return "max"
    if not (text.isdecimal() and int(text)):
        raise UsageError("--plane takes the number of a z-plane, counted from 1, or max.")
    return int(text)


def _parse_modality(modality: str | None) -> Modality | None:
    match modality and modality.strip().lower():
        case None:
            return None
        case "brightfield":
            return "brightfield"
        case "fluorescence":
            return "fluorescence"
    raise UsageError("--modality takes brightfield or fluorescence.")


def _parse_white_point(values: Sequence[float] | None) -> RGB | None:
    if values is None:
        return None
    if len(values) != 3 or not all(1 <= value <= 255 for value in values):
        raise UsageError("--white-point takes red, green and blue from 1 to 255, such as 240,235,220.")
    red, green, blue = map(float, values)
    return red, green, blue


def _parse_intensity_range(values: Sequence[float] | None) -> tuple[float, ...]:
    if values is None:
        return ()
    has_valid_length = len(values) in range(2, 2 * MAX_CHANNEL_COUNT + 1, 2)
    if not has_valid_length or not all(
        -math.inf < low < high < math.inf for low, high in zip(values[::2], values[1::2], strict=True)
    ):
        raise UsageError(
            "--intensity-range takes a low and a higher value, such as 100,3000, or such a pair for each channel."
        )
    return tuple(map(float, values))
