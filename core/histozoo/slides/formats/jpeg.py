"""Detection of corrupt JPEG data, which Pillow and imagecodecs silently fill with grey."""

import re

import simplejpeg

from histozoo.slides.slide import Pixels

START_MARKER = b"\xff\xd8"
END_MARKER = b"\xff\xd9"
# libjpeg's warnings about lost data. Cameras leave a few extraneous bytes in valid files.
DATA_LOSS_PATTERN = re.compile(r"[Pp]remature end|bad (Huffman|arithmetic) code|instead of RST|\d{3,} extraneous bytes")


def decode_strictly(stream: bytes, *, should_return_pixels: bool = True) -> Pixels | None:
    """Decode `stream`, and raise ValueError if data is missing.

    Return the RGB pixels if `should_return_pixels` is set and simplejpeg supports this kind of JPEG, else None.
    """
    try:
        if should_return_pixels:
            return simplejpeg.decode_jpeg(stream, strict=True)
        simplejpeg.decode_jpeg(stream, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        if DATA_LOSS_PATTERN.search(str(error)):
            raise
    return None


def assemble_stream(segment: bytes, tables: bytes | None, header: bytes | None) -> bytes:
    """Return a complete JPEG stream for a TIFF `segment`, adding the shared `tables` or, in NDPI, `header`."""
    if header:
        return header + re.sub(rb"\xff[\xd0-\xd9]\Z", b"", segment) + END_MARKER
    return tables.removesuffix(END_MARKER) + segment.removeprefix(START_MARKER) if tables else segment
