"""SVS, OME-TIFF, NDPI and generic TIFF. tifffile finds the pyramid and decodes its stored tiles."""

import logging
import math
import re
import struct
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from histozoo.slides.formats import jpeg, openslide
from histozoo.slides.formats import tiff_metadata as metadata
from histozoo.slides.formats.pixels import to_rgb
from histozoo.slides.formats.validation import (
    SeriesInfo,
    check_dtype,
    check_is_not_probability_map,
    describe_stack,
    find_scene_indices,
    raise_truncated,
    raise_unsupported_contents,
)
from histozoo.slides.raw_image import RawImage, RawLevel
from histozoo.slides.scenes import get_main_file, select_scene
from histozoo.slides.slide import Slide, TileDecodeError

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
ROWS_PER_RAW_STRIP = 64
# These codecs convert YCbCr to RGB themselves.
COLOUR_CODECS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.APERIO_JP2000_YCBC)
STACK_AXES = "ZIQ"  # z-planes, or a sequence of pages without metadata
OME_SEARCH_BYTES = 4096
DESCRIPTION_TAG = 270

# histozoo reports damaged files itself, once and with a remedy.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def count_scenes(path: Path) -> int:
    """Count the scenes of an OME-TIFF. Other TIFFs are not parsed, which would be slow for many small files."""
    with path.open("rb") as file:
        header_bytes = file.read(OME_SEARCH_BYTES)
        file.seek(max(path.stat().st_size - OME_SEARCH_BYTES, 0))
        if ".ome." not in path.name.lower() and b"OME" not in header_bytes + file.read():
            return 1
    with tifffile.TiffFile(path) as tiff:
        return len(_list_scenes(tiff, path))


def open_tiff(path: Path) -> RawImage | Slide:
    with ExitStack() as stack:
        tiff = stack.enter_context(tifffile.TiffFile(get_main_file(path)))
        if len(tiff.pages) and _needs_openslide(tiff, path):
            return openslide.open_with_openslide(path)
        _check_complete(tiff, path)
        series = select_scene(path, _list_scenes(tiff, path))
        _check_contents(series, path)
        page = series.keyframe
        ome_pixels = metadata.find_ome_pixels(tiff, series)
        keyence_note = metadata.read_keyence_note(tiff)
        is_palette = page.photometric == PHOTOMETRIC.PALETTE
        sizes = dict(zip(series.axes, series.shape, strict=True))
        is_colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        is_interleaved = not is_colour and page.samplesperpixel > 1 and not _has_alpha(page)
        channel_count = page.samplesperpixel if is_interleaved else sizes.get("C", 1)
        ndpi_dye = page.is_ndpi and (page.ndpi_tags or {}).get("Fluorescence")
        channels = [] if ome_pixels is None else ome_pixels.findall("{*}Channel")
        is_fluorescence = bool(
            ndpi_dye or any(map(metadata.is_fluorescent, channels)) or (keyence_note and keyence_note.is_fluorescence)
        )
        # In ImageJ a palette only sets the display colour of the measured values.
        is_display_palette = is_palette and (
            is_fluorescence or channel_count > 1 or (tiff.is_imagej and _is_palette_ramp(page))
        )
        should_apply_palette = is_palette and not is_display_palette
        mpp, mpp_source = metadata.read_mpp(tiff, page, ome_pixels, keyence_note)
        return RawImage(
            path=path,
            levels=[
                _make_level(level, path, should_apply_palette, is_interleaved) for level in _list_levels(tiff, series)
            ],
            stored_bits=8 if should_apply_palette else 8 * series.dtype.itemsize,
            significant_bits=metadata.read_significant_bits(page, ome_pixels),
            channel_names=[str(ndpi_dye)] if ndpi_dye else metadata.read_channel_names(tiff, ome_pixels, channel_count),
            is_colour=is_colour or should_apply_palette,
            is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
            is_interleaved=is_interleaved,
            z_count=math.prod(sizes.get(axis, 1) for axis in STACK_AXES),
            is_fluorescence=is_fluorescence,
            mpp=mpp,
            mpp_source=mpp_source,
            magnification=metadata.read_magnification(tiff, page, keyence_note),
            icc_profile=page.iccprofile,
            close=stack.pop_all().close,
        )


def _has_alpha(page: tifffile.TiffPage) -> bool:
    return page.samplesperpixel == 2 and page.extrasamples[:1] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))


def _is_palette_ramp(page: tifffile.TiffPage) -> bool:
    """Return whether the palette rises monotonically from black to one colour."""
    colours = np.asarray(page.colormap, int)
    return not colours[:, 0].any() and bool((np.diff(colours) >= 0).all())


def _needs_openslide(tiff: tifffile.TiffFile, path: Path) -> bool:
    """Return whether the tiles overlap, or have offsets or padding that only the vendor's metadata describes."""
    page = tiff.pages.first
    if page.is_svs or page.is_ome or page.is_ndpi:
        return False
    if page.is_philips or page.is_scn or page.is_bif:
        return True
    has_vendor_data = "XMP" in page.tags or page.software.startswith("MedScan")
    return has_vendor_data and page.is_tiled and openslide.detect_vendor(path) not in (None, "generic-tiff")


def _list_scenes(tiff: tifffile.TiffFile, path: Path) -> list[tifffile.TiffPageSeries]:
    series_infos = []
    for series in tiff.series:
        pixel_count = series.keyframe.imagelength * series.keyframe.imagewidth
        ome_pixels = metadata.find_ome_pixels(tiff, series)
        has_mpp = ome_pixels is not None and "PhysicalSizeX" in ome_pixels.attrib
        series_infos.append(SeriesInfo(series.name or "", pixel_count, has_mpp))
    scene_indices = find_scene_indices(series_infos, path)
    if not tiff.is_ome:
        return [tiff.series[max(scene_indices, key=lambda index: series_infos[index].pixel_count)]]
    # Each file of a multi-file OME-TIFF also describes the scenes in the other files.
    scenes = [tiff.series[index] for index in scene_indices]
    return [scene for scene in scenes if scene.keyframe.parent is tiff] or scenes


def _list_levels(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> list[tifffile.TiffPageSeries]:
    """Return the pyramid of `series`.

    In a generic TIFF, tifffile treats any smaller page as a level. Only pages that are marked as levels are kept.
    """
    base_level, *reduced_levels = series.levels
    is_aperio = metadata.read_description(series.keyframe).startswith("Aperio ")
    if is_aperio:
        # Converters omit the thumbnail, and tifffile then misnames the levels. Label and macro images are never tiled.
        reduced_levels += [
            other
            for other in tiff.series
            if other is not series and other.keyframe.is_tiled and _is_downsampled_copy(other, base_level)
        ]
        reduced_levels.sort(key=lambda level: -level.keyframe.imagewidth)
    is_generic = not is_aperio and series.kind in ("generic", "shaped", "uniform")
    if is_generic:
        reduced_levels = [level for level in reduced_levels if level.keyframe.is_reduced or level.keyframe.is_subifd]
    return [base_level, *reduced_levels]


def _is_downsampled_copy(candidate: tifffile.TiffPageSeries, full_series: tifffile.TiffPageSeries) -> bool:
    """Return whether `candidate` is smaller than `full_series`, has its aspect ratio, and is not a label or macro."""
    page = candidate.keyframe
    scale = candidate.keyframe.imagewidth / full_series.keyframe.imagewidth
    has_same_aspect = scale < 1 and abs(page.imagelength - scale * full_series.keyframe.imagelength) <= 2
    return has_same_aspect and not re.search("label|macro", page.description, re.IGNORECASE)


def _check_complete(tiff: tifffile.TiffFile, path: Path) -> None:
    file = tiff.filehandle
    end_offsets = [0]
    if len(tiff.pages) and tiff.pages.next_page_offset is not None:
        # tifffile stops silently at a page beyond the end of the file, so check the last page's next-page offset.
        file.seek(tiff.pages.next_page_offset)
        end_offsets += struct.unpack(tiff.tiff.offsetformat, file.read(tiff.tiff.offsetsize))
        levels = [level for series in tiff.series for level in series.levels]
        pages = [page for level in levels for page in level.pages if page is not None]
        end_offsets += [int(np.add(page.dataoffsets, page.databytecounts).max(initial=0)) for page in pages]
        end_offsets += [offset for level in levels for offset in level.keyframe.subifds or ()]
    if not len(tiff.pages) or max(end_offsets) > file.size or _has_truncated_description(tiff):
        raise_truncated(path)


def _has_truncated_description(tiff: tifffile.TiffFile) -> bool:
    """Return whether tifffile dropped a truncated description tag, and with it the scenes and the pixel size.

    The OME-XML description is the last thing in its file.
    """
    layout = tiff.tiff
    file = tiff.filehandle
    page = tiff.pages.first
    file.seek(page.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
    tag_codes = [struct.unpack_from(f"{tiff.byteorder}H", file.read(layout.tagsize))[0] for _ in range(tag_count)]
    return DESCRIPTION_TAG in tag_codes and DESCRIPTION_TAG not in page.tags


def _check_contents(series: tifffile.TiffPageSeries, path: Path) -> None:
    page = series.keyframe
    sizes = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if size > 1 and axis not in "YXS"}
    is_jpeg_colour = page.photometric == PHOTOMETRIC.YCBCR and page.compression in COLOUR_CODECS
    stack_axes = set(sizes) - {"C"}
    if len(stack_axes) > 1 or not stack_axes <= set(STACK_AXES) or page.imagedepth > 1:
        named_sizes = {tifffile.TIFF.AXES_NAMES.get(axis, axis): size for axis, size in sizes.items()}
        raise_unsupported_contents(path, describe_stack(named_sizes))
    check_dtype(path, series.dtype)
    check_is_not_probability_map(path, series.name, series.dtype)
    if any(series_page is None or series_page.parent is not page.parent for series_page in series.pages):
        raise_unsupported_contents(path, "only a part of an image that is spread over several files")
    is_rgb = page.samplesperpixel in (3, 4) and (page.photometric == PHOTOMETRIC.RGB or is_jpeg_colour)
    if not (is_rgb or page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.PALETTE)):
        description = f"{page.samplesperpixel} samples per pixel of the type {PHOTOMETRIC(page.photometric).name}"
        raise_unsupported_contents(path, description)


def _make_level(
    series: tifffile.TiffPageSeries, path: Path, should_apply_palette: bool, is_interleaved: bool
) -> RawLevel:
    keyframe = series.keyframe
    file = keyframe.parent.filehandle
    file.set_lock(True)
    size = keyframe.imagelength, keyframe.imagewidth
    if keyframe.is_tiled:
        tile_size = keyframe.tilelength, keyframe.tilewidth
    else:
        tile_size = keyframe.rowsperstrip, keyframe.imagewidth
    # ImageJ and others store an uncompressed image as a single strip, from which any rows can be read separately.
    is_raw = (
        not keyframe.is_tiled and keyframe.rowsperstrip >= size[0] and keyframe.is_final and keyframe.shaped[0] == 1
    )
    if is_raw:
        tile_size = min(ROWS_PER_RAW_STRIP, size[0]), size[1]
    tile_row_count = -(-size[0] // tile_size[0])
    tile_column_count = -(-size[1] // tile_size[1])
    pages = list(series.pages)
    sizes = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if size > 1 and axis not in "YXS"}
    if is_interleaved:
        sizes.pop("C", None)
    decode_segment = keyframe.decode
    jpeg_header = keyframe.jpegheader
    is_ycbcr_jpeg = keyframe.photometric == PHOTOMETRIC.YCBCR and keyframe.shaped[-1] == 3
    palette = keyframe.colormap if should_apply_palette else None
    unused_sample_count = 0 if is_interleaved else keyframe.extrasamples.count(EXTRASAMPLE.UNSPECIFIED)

    def read_bytes(offset: int, byte_count: int) -> bytes:
        with file.lock:
            file.seek(offset)
            return file.read(byte_count)

    def decode_plane(page_index: int, segment_index: int) -> np.ndarray | None:
        # Beyond 4 GB, ImageJ writes the header of only the first page, and the others follow its data.
        page = pages[0 if is_raw and len(pages) == 1 else page_index]
        assert page is not None
        if is_raw:
            stored_dtype = series.dtype.newbyteorder(keyframe.parent.byteorder)
            row_shape = keyframe.shaped[3:]
            row_bytes = math.prod(row_shape) * stored_dtype.itemsize
            top = segment_index * tile_size[0]
            start = page.dataoffsets[0] + (page_index * keyframe.nbytes if len(pages) == 1 else 0)
            data = read_bytes(start + top * row_bytes, min(tile_size[0], size[0] - top) * row_bytes)
            return np.frombuffer(data, stored_dtype).reshape(1, -1, *row_shape)
        if not (page.dataoffsets[segment_index] and page.databytecounts[segment_index]):
            return None
        data = read_bytes(page.dataoffsets[segment_index], page.databytecounts[segment_index])
        if keyframe.compression == COMPRESSION.JPEG:
            stream = jpeg.assemble_stream(data, page.jpegtables, jpeg_header)
            pixels = jpeg.decode_strictly(stream, should_return_pixels=is_ycbcr_jpeg)
            if pixels is not None:
                return pixels[None]
        return decode_segment(data, segment_index, jpegtables=page.jpegtables, jpegheader=jpeg_header)[0]

    def decode(row: int, column: int, z_index: int, channel: int) -> np.ndarray | None:
        page_index = 0
        for axis, axis_size in sizes.items():
            page_index = page_index * axis_size + (channel if axis == "C" else z_index)
        try:
            # Samples are either interleaved, or stored as separate planes of tiles.
            planes = [
                decode_plane(page_index, (plane_index * tile_row_count + row) * tile_column_count + column)
                for plane_index in range(keyframe.shaped[0])
            ]
        except (RuntimeError, ValueError, IndexError) as error:
            raise TileDecodeError.from_position(path, row * tile_size[0], column * tile_size[1], error) from None
        scanned_planes = [plane[0] for plane in planes if plane is not None]
        if len(scanned_planes) < len(planes):
            return None
        samples = scanned_planes[0] if len(scanned_planes) == 1 else np.concatenate(scanned_planes, axis=2)
        if palette is not None:
            return to_rgb(palette.T[samples[..., 0]], 2**16 - 1 if palette.max() > 255 else 255)
        samples = samples[..., : samples.shape[2] - unused_sample_count]
        return to_rgb(samples, 2**keyframe.bitspersample - 1) if keyframe.bitspersample < 8 else samples

    return RawLevel(size, tile_size, decode)
