"""Vendor metadata of TIFF files: pixel size, magnification, bit depth and channels."""

import re
import struct
from html import unescape
from typing import NamedTuple
from xml.etree.ElementTree import Element, fromstring

import tifffile
from tifffile import RESUNIT

from histozoo.slides.formats.pixels import convert_resolution_to_mpp
from histozoo.slides.slide import Magnification

# Casefolding turns the micro sign into the Greek letter. ImageJ writes it as an escape.
MICROMETRES_BY_UNIT_PATTERN = {
    r"nm|nanomet(er|re)s?": 1e-3,
    "(u|\u03bc|\\\\u00b5|\\\\u03bc)m|microns?|micromet(er|re)s?": 1.0,
    r"mm|millimet(er|re)s?": 1e3,
    r"cm|centimet(er|re)s?": 1e4,
    r"in|inch(es)?": 25400.0,
    r"m|met(er|re)s?": 1e6,
}
MICROMETRES_BY_RESOLUTION_UNIT = {
    RESUNIT.INCH: 25400,
    RESUNIT.CENTIMETER: 1e4,
    RESUNIT.MILLIMETER: 1e3,
    RESUNIT.MICROMETER: 1,
}
# tifffile parses this description only while the Software tag is unchanged, and only if it is well-formed XML.
METASERIES_PROPERTY = re.compile(r'<prop id="spatial-calibration-(\w+)"[^<>]*? value="([^"]*)"')
UIC_NAMES = {"state": "SpatialCalibration", "x": "XCalibration", "y": "YCalibration", "units": "CalibrationUnits"}

KEYENCE_SIGNATURE = b"KmsFile"
MAX_KEYENCE_NOTE_BYTES = 2**20


class KeyenceNote(NamedTuple):
    """The maker note of Keyence's BZ microscopes, which their TIFF files have instead of a valid resolution tag."""

    mpp: float | None
    magnification: float | None
    is_fluorescence: bool


def read_keyence_note(tiff: tifffile.TiffFile) -> KeyenceNote | None:
    page = tiff.pages.first
    exif = page.tags.valueof("ExifTag")
    note = exif.get("MakerNote") if isinstance(exif, dict) else None
    if not (isinstance(note, bytes) and note.startswith(KEYENCE_SIGNATURE)):
        return None
    if b"<Calibration" not in note:  # the note only points to its XML, which is at the end of the file
        tiff.filehandle.seek(max(tiff.filehandle.size - MAX_KEYENCE_NOTE_BYTES, 0))
        note = tiff.filehandle.read()

    def parse_integer(pattern: bytes) -> int:
        match = re.search(pattern + rb"\b[^>]*>(-?\d+)<", note, re.DOTALL)
        return int(match[1]) if match else 0

    # Nanometres per pixel, as the bits of a double. They refer to the camera's image, which may be saved smaller.
    (nanometres,) = struct.unpack("<d", struct.pack("<q", parse_integer(b"<Calibration")))
    original_width, saved_width = (parse_integer(b"<%bImageSize.*?<Width" % name) for name in (b"Original", b"Saving"))
    reduction = original_width / saved_width if original_width and saved_width == page.imagewidth else 1
    return KeyenceNote(
        nanometres / 1000 * reduction or None,
        parse_integer(b"<Magnification") / 100 / reduction or None,
        bool(re.search(rb"<Observation\b[^>]*>Fluorescence<", note)),
    )


def read_description(page: tifffile.TiffPage) -> str:
    """Return the description of `page` in any encoding. tifffile returns nothing for one that it cannot decode."""
    tag_value = page.tags.valueof("ImageDescription")
    return tag_value.decode("latin-1") if isinstance(tag_value, bytes) else page.description


def read_aperio_number(page: tifffile.TiffPage, name: str) -> float | None:
    header = read_description(page)
    match = header.startswith("Aperio") and re.search(rf"\|\s*{name}\s*=\s*(\d*[.,]?\d+)", header)
    return float(match[1].replace(",", ".")) if match else None


def find_ome_pixels(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> Element | None:
    """Return the OME-XML `Pixels` element of `series`. Scenes of equal size have the same order in both lists."""
    if series.kind != "ome":
        return None
    size = series.keyframe.imagelength, series.keyframe.imagewidth
    same_size_series = [
        other for other in tiff.series if (other.keyframe.imagelength, other.keyframe.imagewidth) == size
    ]
    rank = next(index for index, other in enumerate(same_size_series) if other is series)
    elements = fromstring(tiff.ome_metadata or "").findall("{*}Image/{*}Pixels")
    same_size_elements = [
        element for element in elements if (element.get("SizeY"), element.get("SizeX")) == tuple(map(str, size))
    ]
    return same_size_elements[rank] if rank < len(same_size_elements) else None


def read_significant_bits(page: tifffile.TiffPage, ome_element: Element | None) -> int:
    if ome_element is not None and "SignificantBits" in ome_element.attrib:
        return int(ome_element.attrib["SignificantBits"])
    max_value = page.tags.valueof("MaxSampleValue", 0)
    bits_by_max_value = {2**bits - 1: bits for bits in range(9, 16)}
    return bits_by_max_value.get(max(max_value) if isinstance(max_value, tuple) else max_value, page.bitspersample)


def read_channel_names(tiff: tifffile.TiffFile, ome_element: Element | None, channel_count: int) -> list[str]:
    names = []
    if ome_element is not None:
        names = [channel.get("Name") or channel.get("Fluor", "") for channel in ome_element.findall("{*}Channel")]
    elif channel_count > 1:
        labels = (tiff.imagej_metadata or {}).get("Labels")
        if isinstance(labels, list):
            # Bio-Formats labels each plane with its indices in the stack.
            names = ["" if re.match(r"[czt]:\d", label) else label.strip() for label in labels[:channel_count]]
    return names if len(names) == channel_count else [""] * channel_count


def is_fluorescent(channel: Element) -> bool:
    methods = f"{channel.get('ContrastMethod')} {channel.get('IlluminationType')}".lower()
    return "fluorescence" in methods or (
        channel.get("SamplesPerPixel") != "3" and "EmissionWavelength" in channel.attrib
    )


def read_mpp(
    tiff: tifffile.TiffFile, page: tifffile.TiffPage, ome_element: Element | None, note: KeyenceNote | None
) -> tuple[tuple[float, float] | None, str]:
    if mpp := read_aperio_number(page, "MPP"):
        return (mpp, mpp), "Aperio header"
    if ome_element is not None and ome_element.get("PhysicalSizeX") and ome_element.get("PhysicalSizeY"):
        mpp_y, mpp_x = (
            float(ome_element.attrib[name]) * _parse_unit_um(ome_element.get(f"{name}Unit", "um"))
            for name in ("PhysicalSizeY", "PhysicalSizeX")
        )
        return (mpp_y, mpp_x) if mpp_x else None, "OME-XML"
    if note and note.mpp:
        return (note.mpp, note.mpp), "Keyence maker note"
    if metamorph_mpp := _read_metamorph_mpp(tiff):
        return metamorph_mpp, "MetaMorph calibration"
    x_resolution, y_resolution = page.resolution
    if imagej_unit := (tiff.imagej_metadata or {}).get("unit"):
        unit_um = _parse_unit_um(str(imagej_unit))
        if 0 < unit_um <= 1 and x_resolution and y_resolution:  # no printer's resolution has such a unit
            return (unit_um / y_resolution, unit_um / x_resolution), "resolution tag"
    else:
        unit_um = MICROMETRES_BY_RESOLUTION_UNIT.get(RESUNIT(page.resolutionunit), 0)
    return convert_resolution_to_mpp(x_resolution, y_resolution, unit_um) if unit_um else None, "resolution tag"


def _read_metamorph_mpp(tiff: tifffile.TiffFile) -> tuple[float, float] | None:
    """Read the calibration from the UIC tags or from MetaSeries' XML, unless it is switched off."""
    fields = dict(METASERIES_PROPERTY.findall(read_description(tiff.pages.first)))
    if not fields:
        uic_fields = tiff.pages.first.tags.valueof("UIC1tag")
        fields = {key: uic_fields.get(name) for key, name in UIC_NAMES.items()} if isinstance(uic_fields, dict) else {}
    if fields.get("state") in ("off", 0):
        return None
    unit_um = _parse_unit_um(unescape(str(fields.get("units"))))
    try:
        mpp_y, mpp_x = (unit_um * float(str(fields.get(axis)).replace(",", ".")) for axis in "yx")
    except ValueError:
        return None
    return (mpp_y, mpp_x) if mpp_y > 0 and mpp_x > 0 else None


def read_magnification(
    tiff: tifffile.TiffFile, page: tifffile.TiffPage, note: KeyenceNote | None
) -> Magnification | None:
    power = read_aperio_number(page, "AppMag") or (page.is_ndpi and (page.ndpi_tags or {}).get("Magnification"))
    if power:
        return Magnification.from_scanner(power)
    objectives = fromstring(tiff.ome_metadata or "<OME/>").findall("{*}Instrument/{*}Objective")
    if len(objectives) == 1:
        return Magnification.from_microscope(objectives[0].get("NominalMagnification"), page.samplesperpixel >= 3)
    return Magnification.from_microscope(note and note.magnification, is_colour=False)


def _parse_unit_um(unit: str) -> float:
    """Return the length of `unit` in micrometres, or 0 if it is unknown."""
    for pattern, unit_um in MICROMETRES_BY_UNIT_PATTERN.items():
        if re.fullmatch(pattern, unit.strip().casefold()):
            return unit_um
    return 0
