"""The registry of image formats. A new format needs a module, an entry here and a sample in `samples.zip`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from histozoo.slides.formats import (
    channel_files,
    dicom,
    leica,
    ngff,
    nikon,
    olympus,
    openslide,
    photo,
    pixels,
    tiff,
    zeiss,
)
from histozoo.slides.raw_image import RawImage
from histozoo.slides.scenes import get_main_file, select_scene
from histozoo.slides.slide import Slide
from histozoo.utils.errors import HistozooError

HEADER_BYTE_COUNT = 256
SAMPLES_ARCHIVE = Path(__file__).with_name("samples.zip")


@dataclass(frozen=True)
class ImageFormat:
    name: str
    extensions: tuple[str, ...]
    """The extensions by which files of this format are discovered in a directory."""
    is_match: Callable[[Path, bytes], bool]
    """Takes a path and the file's first bytes, and returns whether the file has this format."""
    open: Callable[[Path], RawImage | Slide]
    """Opens a file. It returns a `Slide` if the format's library provides only rendered RGB."""
    samples: Mapping[str, str] = field(default_factory=dict)
    """The files in `samples.zip` on which `doctor` tests the reader, by description."""
    is_single_file: bool = False
    count_scenes: Callable[[Path], int] | None = None


def _raise_unsupported_format(path: Path) -> NoReturn:
    raise HistozooError(f"{path} is in a format that histozoo does not read. Export it as OME-TIFF, as QuPath can.")


# These are discovered like the supported formats, so that no slide is skipped silently.
UNSUPPORTED_EXTENSIONS = (
    *(".oib", ".oif", ".oir", ".isyntax", ".i2syntax", ".lsm", ".zvi", ".lof", ".xlef", ".ktf"),
    *(".ims", ".dv", ".stk", ".ics", ".im3", ".kfb", ".sdpc"),
)

# The first match opens a file: DICOM and VSI files may also be TIFFs, and an MRXS file is a JPEG of its preview.
FORMATS = (
    ImageFormat(
        "Not read",
        UNSUPPORTED_EXTENSIONS,
        lambda path, _: path.suffix.lower() in UNSUPPORTED_EXTENSIONS,
        _raise_unsupported_format,
    ),
    ImageFormat(
        "OME-Zarr",
        (".zarr",),
        lambda path, _: path.is_dir(),
        ngff.open_zarr,
        {"OME-Zarr 0.4": "v0.4.ome.zarr", "OME-Zarr 0.5": "v0.5.ome.zarr"},
    ),
    ImageFormat("DICOM", (".dcm",), dicom.is_dicom, dicom.open_dicom, {"DICOM": "dicom/level-0.dcm"}),
    ImageFormat(
        "Olympus VSI",
        (".vsi",),
        lambda path, _: path.suffix.lower() == ".vsi",
        olympus.open_vsi,
        count_scenes=olympus.count_scenes,
    ),
    ImageFormat(
        "TIFF",
        (".svs", ".ndpi", ".tif", ".tiff", ".btf", ".tf8", ".qptiff", ".scn", ".bif"),
        lambda _, header_bytes: header_bytes.startswith(tiff.SIGNATURES),
        tiff.open_tiff,
        {
            "Aperio SVS, JPEG": "jpeg.svs",
            "Aperio SVS, JPEG 2000": "jpeg2000.svs",
            "OME-TIFF": "sample.ome.tif",
            "TIFF": "plain.tif",
            "Hamamatsu NDPI": "hamamatsu.ndpi",
            "Philips TIFF": "philips.tiff",
            "Ventana BIF": "ventana.bif",
            "Leica SCN": "leica.scn",
        },
        is_single_file=True,
        count_scenes=tiff.count_scenes,
    ),
    ImageFormat(
        "Hamamatsu NDPI set", (".ndpis",), lambda path, _: path.suffix.lower() == ".ndpis", channel_files.open_ndpis
    ),
    ImageFormat(
        "Zeiss CZI",
        (".czi",),
        lambda _, header_bytes: header_bytes.startswith(zeiss.SIGNATURE),
        zeiss.open_czi,
        {"Zeiss CZI": "zeiss.czi"},
        is_single_file=True,
        count_scenes=zeiss.count_scenes,
    ),
    ImageFormat(
        "Nikon ND2",
        (".nd2",),
        nikon.is_nd2,
        nikon.open_nd2,
        {"Nikon ND2": "nikon.nd2"},
        is_single_file=True,
        count_scenes=nikon.count_scenes,
    ),
    ImageFormat(
        "Leica LIF",
        (".lif",),
        lambda _, header_bytes: bool(leica.SIGNATURE.match(header_bytes)),
        leica.open_lif,
        {"Leica LIF": "leica.lif"},
        is_single_file=True,
        count_scenes=leica.count_scenes,
    ),
    ImageFormat(
        "MRXS", (".mrxs",), lambda path, _: path.suffix.lower() == ".mrxs", openslide.open_mrxs, {"MRXS": "mirax.mrxs"}
    ),
    ImageFormat(
        "Photos",
        (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".jp2"),
        lambda _, header_bytes: bool(photo.SIGNATURE.match(header_bytes)),
        photo.open_photo,
        {"PNG": "photo.png", "JPEG": "photo.jpg", "BMP": "photo.bmp", "WebP": "photo.webp", "JPEG 2000": "photo.jp2"},
        is_single_file=True,
    ),
    ImageFormat(
        "Other scanners",
        (".vms", ".vmu"),
        lambda path, _: bool(openslide.detect_vendor(path)),
        openslide.open_with_openslide,
    ),
)
IMAGE_EXTENSIONS = tuple(extension for image_format in FORMATS for extension in image_format.extensions)


def detect_format(path: Path) -> ImageFormat:
    header_bytes = b""
    if not path.is_dir():
        with path.open("rb") as file:
            header_bytes = file.read(HEADER_BYTE_COUNT)
    for image_format in FORMATS:
        if image_format.is_match(path, header_bytes):
            return image_format
    raise HistozooError(
        f"{path} is truncated, or is not an image that histozoo reads. `histozoo doctor` lists the formats."
    )


def open_file(path: Path) -> RawImage:
    """Open a file, or one of its scenes, with the reader of its format."""
    file = get_main_file(path)
    try:
        image_format = detect_format(file)
        image = image_format.open(path if image_format.count_scenes else select_scene(path, [file]))
        raw_image = RawImage.from_slide(image) if isinstance(image, Slide) else image
        return pixels.normalize_float_image(raw_image) if raw_image.stored_bits > 16 else raw_image
    except FileNotFoundError:
        cause = "lacks some of its files. Copy it again" if file.exists() else "does not exist. Check the path"
        raise HistozooError(f"{file} {cause}.") from None
    except PermissionError:
        raise HistozooError(f"{file} cannot be read. Check its permissions.") from None
    except HistozooError, ImportError:
        raise
    except Exception as error:  # a library may raise anything on a damaged file
        raise HistozooError(f"{path} is truncated or damaged ({error}). Copy the file again.") from None
