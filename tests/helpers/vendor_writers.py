"""Writers of small slides in the scanner vendors' formats, as described at https://openslide.org/formats/.

Each takes uint8 RGB pixels whose height and width are multiples of 256 (at least 512), stores them at two levels
with a label or macro image, and returns the path to open. `skipped_tile` is the (row, column) of an unscanned tile.
"""

import base64
import io
import re
import struct
from itertools import product

import numpy as np
import tifffile
import zarr
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid

TILE_SIZE = 256
MAGNIFICATION = 20
LABEL_COLOUR = (0, 255, 0)
LABEL_IMAGE = np.full((64, 96, 3), LABEL_COLOUR, np.uint8)
# The (x, y) of the scanned area in the formats that have a larger canvas.
OFFSET = (3 * TILE_SIZE, 2 * TILE_SIZE)
LOSSLESS_TILES = {"tile": (TILE_SIZE, TILE_SIZE), "compression": "zlib", "photometric": "rgb", "metadata": None}


def downsample_by_two(pixels):
    return np.asarray(Image.fromarray(pixels).reduce(2))


def encode_image(pixels, image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_jpeg(pixels, **options):
    return encode_image(pixels, "JPEG", quality=98, subsampling=0, **options)


def split_into_tiles(pixels):
    """Return the tiles by (row, column), in row-major order. Edge tiles are padded with white."""
    height, width, _ = pixels.shape
    padded = np.pad(pixels, ((0, -height % TILE_SIZE), (0, -width % TILE_SIZE), (0, 0)), constant_values=255)
    corners = product(range(0, height, TILE_SIZE), range(0, width, TILE_SIZE))
    return {(y // TILE_SIZE, x // TILE_SIZE): padded[y : y + TILE_SIZE, x : x + TILE_SIZE] for y, x in corners}


def blank_tile(pixels, tile):
    """Return a copy of `pixels` with `tile` white, from which a scanner that skipped it builds the coarser levels."""
    pixels = pixels.copy()
    if tile is not None:
        y, x = tile[0] * TILE_SIZE, tile[1] * TILE_SIZE
        pixels[y : y + TILE_SIZE, x : x + TILE_SIZE] = 255
    return pixels


def pad_to_canvas(pixels):
    return np.pad(pixels, ((OFFSET[1], TILE_SIZE), (OFFSET[0], TILE_SIZE), (0, 0)), constant_values=255)


def pack_int32s(*values):
    return struct.pack(f"<{len(values)}i", *values)


def write_mrxs(output_directory, pixels, mpp, skipped_tile=None):
    """Write a 3DHISTECH MIRAX slide with `pixels` at `OFFSET`."""
    canvas = pad_to_canvas(blank_tile(pixels, skipped_tile))
    row_count, column_count = canvas.shape[0] // TILE_SIZE, canvas.shape[1] // TILE_SIZE
    scanned_tiles = {
        (row + OFFSET[1] // TILE_SIZE, column + OFFSET[0] // TILE_SIZE)
        for row, column in split_into_tiles(pixels)
        if (row, column) != skipped_tile
    }
    data = bytearray()

    def append_blob(blob):
        data.extend(blob)
        return len(data) - len(blob), len(blob), 0  # offset, length and index of the data file

    # A record is a list of items. A tile's item starts with the index of its first tile in the base level.
    records = []
    for step, level in ((1, canvas), (2, downsample_by_two(canvas))):
        tiles = split_into_tiles(level)
        level_tiles = sorted({(row // step, column // step) for row, column in scanned_tiles})
        records.append(
            [
                ((row * column_count + column) * step, *append_blob(encode_image(tiles[row, column], "PNG")))
                for row, column in level_tiles
            ]
        )
    # With the camera positions, unscanned tiles are transparent at the coarser level too.
    positions = b"".join(
        struct.pack("<Bii", (row, column) in scanned_tiles, column * TILE_SIZE, row * TILE_SIZE)
        for row, column in split_into_tiles(canvas)
    )
    records += [
        [(0, 0, *append_blob(blob))] for blob in (encode_jpeg(LABEL_IMAGE), encode_jpeg(LABEL_IMAGE), positions)
    ]

    # The index points to two tables, for levels and for other records. These point to an empty page before each record.
    slide_id = "0123456789abcdef" * 2
    header = f"01.02{slide_id}".encode()
    tables_offset = len(header) + 8
    tables = b""
    pages = b""
    for items in records:
        page_offset = tables_offset + 4 * len(records) + len(pages)
        tables += pack_int32s(page_offset)
        pages += pack_int32s(0, page_offset + 8, len(items), 0) + b"".join(pack_int32s(*item) for item in items)

    levels = "".join(
        f"""
        [LAYER_0_LEVEL_{level}_SECTION]
        IMAGE_CONCAT_FACTOR={level}
        IMAGE_FORMAT=PNG
        IMAGE_FILL_COLOR_BGR={0xFFFFFF}
        DIGITIZER_WIDTH={TILE_SIZE}
        DIGITIZER_HEIGHT={TILE_SIZE}
        OVERLAP_X=0
        OVERLAP_Y=0
        MICROMETER_PER_PIXEL_X={mpp * 2**level}
        MICROMETER_PER_PIXEL_Y={mpp * 2**level}"""
        for level in (0, 1)
    )
    settings = f"""[GENERAL]
        SLIDE_VERSION=01.03
        SLIDE_ID={slide_id}
        IMAGENUMBER_X={column_count}
        IMAGENUMBER_Y={row_count}
        OBJECTIVE_MAGNIFICATION={MAGNIFICATION}
        CameraImageDivisionsPerSide=1
        [HIERARCHICAL]
        INDEXFILE=Index.dat
        HIER_COUNT=1
        HIER_0_NAME=Slide zoom level
        HIER_0_COUNT=2
        HIER_0_VAL_0_SECTION=LAYER_0_LEVEL_0_SECTION
        HIER_0_VAL_1_SECTION=LAYER_0_LEVEL_1_SECTION
        NONHIER_COUNT=2
        NONHIER_0_NAME=Scan data layer
        NONHIER_0_COUNT=2
        NONHIER_0_VAL_0=ScanDataLayer_SlideThumbnail
        NONHIER_0_VAL_0_SECTION=MACRO
        NONHIER_0_VAL_1=ScanDataLayer_SlideBarcode
        NONHIER_0_VAL_1_SECTION=LABEL
        NONHIER_1_NAME=VIMSLIDE_POSITION_BUFFER
        NONHIER_1_COUNT=1
        [MACRO]
        THUMBNAIL_IMAGE_TYPE=JPEG
        [LABEL]
        BARCODE_IMAGE_TYPE=JPEG
        [DATAFILE]
        FILE_COUNT=1
        FILE_0=Data0000.dat{levels}"""
    data_directory = output_directory / "mirax"
    data_directory.mkdir()
    (data_directory / "Slidedat.ini").write_text("".join(f"{line.strip()}\n" for line in settings.splitlines()))
    (data_directory / "Index.dat").write_bytes(header + pack_int32s(tables_offset, tables_offset + 8) + tables + pages)
    (data_directory / "Data0000.dat").write_bytes(data)
    path = output_directory / "mirax.mrxs"
    path.write_bytes(encode_jpeg(canvas[::8, ::8]))
    return path


def write_leica(output_directory, pixels, mpp):
    """Write a Leica SCN slide with `pixels` at `OFFSET`."""
    # Coordinates are in integer nanometres. An integer pixel size avoids rounding errors in the bounds.
    nm_per_px = round(mpp * 1000)
    levels = [pixels, downsample_by_two(pixels)]

    def format_size(image, scale=1):
        return f'sizeX="{image.shape[1] * scale}" sizeY="{image.shape[0] * scale}"'

    def format_image(images, first_page, view_pixels, x, y):
        pages = "".join(
            f'<dimension {format_size(image)} r="{index}" ifd="{first_page + index}"/>'
            for index, image in enumerate(images)
        )
        return f"""<image name="image{first_page}"><pixels {format_size(images[0])}>{pages}</pixels>
            <view {format_size(view_pixels, nm_per_px)} offsetX="{x * nm_per_px}" offsetY="{y * nm_per_px}"/>
            <scanSettings><objectiveSettings><objective>{MAGNIFICATION}</objective></objectiveSettings>
            <illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>
            </scanSettings></image>"""

    # The macro image comes first. It differs from a scan only in that its view covers the entire canvas.
    canvas = pad_to_canvas(pixels)
    macro = format_image([LABEL_IMAGE], 0, canvas, 0, 0)
    scan = format_image(levels, 1, pixels, *OFFSET)
    description = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
        <collection {format_size(canvas, nm_per_px)}>{macro}{scan}
        </collection></scn>"""
    path = output_directory / "leica.scn"
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiff.write(LABEL_IMAGE, description=description, **LOSSLESS_TILES)
        for level_index, level in enumerate(levels):
            pixels_per_cm = 1e4 / mpp / 2**level_index
            tiff.write(level, resolution=(pixels_per_cm,) * 2, resolutionunit="CENTIMETER", **LOSSLESS_TILES)
    return path


def write_philips(output_directory, pixels, mpp, skipped_tile=None):
    """Write a Philips TIFF, whose pixel size and label image are stored only in its XML description."""

    def format_data_object(object_type, **attributes):
        body = "".join(f'<Attribute Name="{name}">{value}</Attribute>' for name, value in attributes.items())
        return f'<DataObject ObjectType="{object_type}">{body}</DataObject>'

    spacings = [f'"{millimetres}" "{millimetres}"' for millimetres in (mpp / 1000, mpp / 500)]
    levels = "".join(format_data_object("PixelDataRepresentation", DICOM_PIXEL_SPACING=spacing) for spacing in spacings)
    scan = format_data_object(
        "DPScannedImage",
        PIM_DP_IMAGE_TYPE="WSI",
        DICOM_PIXEL_SPACING=spacings[0],
        PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE=f"<Array>{levels}</Array>",
    )
    label = format_data_object(
        "DPScannedImage",
        PIM_DP_IMAGE_TYPE="LABELIMAGE",
        PIM_DP_IMAGE_DATA=base64.b64encode(encode_jpeg(LABEL_IMAGE)).decode(),
    )
    description = format_data_object("DPUfsImport", PIM_DP_SCANNED_IMAGES=f"<Array>{scan}{label}</Array>")
    options = {"software": "Philips DP v1.0", **LOSSLESS_TILES}
    path = output_directory / "philips.tiff"
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiles = (None if grid_index == skipped_tile else tile for grid_index, tile in split_into_tiles(pixels).items())
        tiff.write(tiles, shape=pixels.shape, dtype=np.uint8, description=description, **options)
        # The stored size of a coarser level includes its padding to whole tiles.
        coarse_level = downsample_by_two(blank_tile(pixels, skipped_tile))
        coarse_level = np.pad(
            coarse_level, ((0, -coarse_level.shape[0] % TILE_SIZE), (0, -coarse_level.shape[1] % TILE_SIZE), (0, 0))
        )
        tiff.write(coarse_level, subfiletype=1, description=f"level=1 mag={MAGNIFICATION / 2:g}", **options)
        tiff.write(LABEL_IMAGE, description="Macro", photometric="rgb", metadata=None)
    return path


def write_ventana(output_directory, pixels, mpp):
    """Write a Ventana BIF. Its tiles overlap, so read as a plain TIFF it is larger and has repeated pixels."""
    # With an overlap of half a tile, complete tiles cover every multiple of the tile size exactly.
    step = TILE_SIZE // 2
    row_count = pixels.shape[0] // step - 1
    column_count = pixels.shape[1] // step - 1
    ys, xs = (
        np.add.outer(np.arange(count) * step, np.arange(TILE_SIZE)).ravel() for count in (row_count, column_count)
    )
    stored_pixels = pixels[ys][:, xs]

    def get_tile_number(row, column):
        """Return the tile's 1-based number in the stage's serpentine order, which starts at the bottom left."""
        row_from_bottom = row_count - 1 - row
        return 1 + row_from_bottom * column_count + (column_count - 1 - column if row_from_bottom % 2 else column)

    joints = "".join(
        f'<TileJointInfo FlagJoined="1" Confidence="100" Direction="{direction}" '
        f'Tile1="{get_tile_number(row, column)}" Tile2="{get_tile_number(row - up, column + right)}" '
        f'OverlapX="{right * step}" OverlapY="{up * step}"/>'
        for direction, up, right in (("RIGHT", 0, 1), ("UP", 1, 0))
        for row, column in product(range(up, row_count), range(column_count - right))
    )
    stitching = f"""<EncodeInfo Ver="2"><SlideStitchInfo>
        <ImageInfo AOIScanned="1" Width="{TILE_SIZE}" Height="{TILE_SIZE}"
        NumRows="{row_count}" NumCols="{column_count}" Pos-X="0" Pos-Y="0">{joints}</ImageInfo></SlideStitchInfo>
        <AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>"""
    scanner = f'<Metadata><iScan Magnification="{MAGNIFICATION}" ScanRes="{mpp}" Z-layers="1"/></Metadata>'

    def make_xmp_tags(text):
        return [(700, "B", len(text), text.encode(), False)]

    path = output_directory / "ventana.bif"
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiff.write(
            LABEL_IMAGE, description="Label Image", extratags=make_xmp_tags(scanner), photometric="rgb", metadata=None
        )
        tiff.write(
            stored_pixels,
            description=f"level=0 mag={MAGNIFICATION}",
            extratags=make_xmp_tags(stitching),
            **LOSSLESS_TILES,
        )
        tiff.write(downsample_by_two(stored_pixels), description=f"level=1 mag={MAGNIFICATION / 2:g}", **LOSSLESS_TILES)
    return path


def make_dicom_dataset(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def write_dicom(output_directory, pixels, mpp):
    """Write a DICOM VL Whole Slide Microscopy series to a new subdirectory."""
    study_uid = uid.generate_uid()
    series_uid = uid.generate_uid()
    series_directory = output_directory / "dicom"
    series_directory.mkdir()
    for name, image_type, image, image_mpp in (
        ("level-0", ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"], pixels, mpp),
        ("level-1", ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"], downsample_by_two(pixels), 2 * mpp),
        ("label", ["ORIGINAL", "PRIMARY", "LABEL", "NONE"], LABEL_IMAGE, 250),
    ):
        frames = np.stack([image] if name == "label" else list(split_into_tiles(image).values()))
        measures = make_dicom_dataset(PixelSpacing=[f"{image_mpp / 1000:.8g}"] * 2)
        instance = make_dicom_dataset(
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
            StudyInstanceUID=study_uid,
            SeriesInstanceUID=series_uid,
            Modality="SM",
            ImageType=image_type,
            DimensionOrganizationType="TILED_FULL",
            TotalPixelMatrixRows=image.shape[0],
            TotalPixelMatrixColumns=image.shape[1],
            TotalPixelMatrixFocalPlanes=1,
            SharedFunctionalGroupsSequence=[make_dicom_dataset(PixelMeasuresSequence=[measures])],
            OpticalPathSequence=[make_dicom_dataset(OpticalPathIdentifier="1", ObjectiveLensPower=MAGNIFICATION)],
        )
        instance.file_meta = FileMetaDataset()
        instance.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        instance.set_pixel_data(frames, "RGB", 8)
        instance.NumberOfFrames = len(frames)
        instance.save_as(series_directory / f"{name}.dcm", enforce_file_format=True)
    return series_directory / "level-0.dcm"


def write_ndpi(output_directory, pixels, mpp, offset=None):
    """Write a Hamamatsu NDPI: a classic TIFF with 64-bit offsets, in which each page is a single JPEG."""
    ascii_type = 2
    short_type = 3
    long_type = 4
    rational_type = 5
    signed_long_type = 9
    float_type = 11
    formats = {
        ascii_type: "B",
        short_type: "H",
        long_type: "I",
        rational_type: "I",
        signed_long_type: "i",
        float_type: "f",
    }
    content = bytearray(b"II*\0" + bytes(8))
    link_offset = 4

    def append_blob(blob):
        content.extend(bytes(len(content) % 2) + blob)  # TIFF requires even offsets.
        return len(content) - len(blob)

    # A magnification of -1 identifies the macro image.
    pages = [
        (pixels, MAGNIFICATION, mpp),
        (downsample_by_two(pixels), MAGNIFICATION / 2, 2 * mpp),
        (LABEL_IMAGE, -1, 250),
    ]
    for image, magnification, image_mpp in pages:
        height, width, _ = image.shape
        # Restart markers divide a level into tiles of 128 x 8 pixels. The widths of both levels are multiples of 128.
        stream = encode_jpeg(image, restart_marker_blocks=16 if magnification > 0 else 0)
        resolution = (rational_type, [round(1e7 / image_mpp), 1000])
        tags = {
            256: (long_type, [width]),
            257: (long_type, [height]),
            258: (short_type, [8, 8, 8]),
            259: (short_type, [7]),  # JPEG
            262: (short_type, [6]),  # YCbCr
            271: (ascii_type, b"Hamamatsu\0"),
            272: (ascii_type, b"NanoZoomer\0"),
            273: (long_type, [append_blob(stream)]),
            277: (short_type, [3]),
            278: (long_type, [height]),
            279: (long_type, [len(stream)]),
            282: resolution,
            283: resolution,
            296: (short_type, [3]),
            305: (ascii_type, b"NDP.scan\0"),
            530: (short_type, [1, 1]),  # No chroma subsampling
            65420: (long_type, [1]),  # Identifies NDPI
            65421: (float_type, [magnification]),
            65424: (signed_long_type, [0]),  # Focal plane
        }
        if offset:  # nanometres from the centre of the glass slide
            tags = dict(
                sorted((tags | {65422: (signed_long_type, offset[:1]), 65423: (signed_long_type, offset[1:])}).items())
            )
        if magnification > 0:
            scan_offset = stream.index(b"\xff\xda") + 2
            first_mcu_offset = scan_offset + int.from_bytes(stream[scan_offset : scan_offset + 2], "big")
            restarts = re.compile(rb"\xff[\xd0-\xd7]").finditer(stream, first_mcu_offset)
            tags[65426] = (long_type, [first_mcu_offset, *(marker.end() for marker in restarts)])  # McuStarts
        directory = struct.pack("<H", len(tags))
        for code, (value_type, values) in tags.items():
            blob = struct.pack(f"<{len(values)}{formats[value_type]}", *values)
            count = 1 if value_type == rational_type else len(values)
            value_or_offset = blob if len(blob) <= 4 else pack_int32s(append_blob(blob))
            directory += struct.pack("<HHI4s", code, value_type, count, value_or_offset)
        # After the tags come the link to the next page and the high 32 bits of each tag's value.
        directory_offset = append_blob(directory + bytes(8 + 4 * len(tags)))
        struct.pack_into("<Q", content, link_offset, directory_offset)
        link_offset = directory_offset + len(directory)
    path = output_directory / "hamamatsu.ndpi"
    path.write_bytes(content)
    return path


def write_zarr(path, planes, version="0.4", mpp=0.5, labels=None, name="", axes="cyx"):
    """Write an OME-Zarr store with two levels. `axes` names the dimensions of `planes`."""
    axis_types = {"c": {"type": "channel"}, "z": {"type": "space"}}
    spatial_axis = {"type": "space", **({"unit": "nanometer"} if mpp else {})}
    datasets = [
        {
            "path": str(level),
            "coordinateTransformations": [
                {"type": "scale", "scale": [1.0] * (len(axes) - 2) + [(mpp or 1e-3) * 1000 * 2**level] * 2}
            ],
        }
        for level in (0, 1)
    ]
    multiscale = {
        "name": name,
        "axes": [{"name": axis, **axis_types.get(axis, spatial_axis)} for axis in axes],
        "datasets": datasets,
    }
    metadata = {"multiscales": [multiscale]}
    if labels:
        metadata["omero"] = {"channels": [{"label": label} for label in labels]}
    is_zarr_v3 = version == "0.5"
    attributes = {"ome": {"version": version, **metadata}} if is_zarr_v3 else metadata
    group = zarr.create_group(path, zarr_format=3 if is_zarr_v3 else 2, attributes=attributes)
    leading_shape = (1,) * (len(axes) - 2)
    for level in (0, 1):
        data = planes[..., :: 2**level, :: 2**level]
        group.create_array(
            str(level),
            data=data,
            chunks=(*leading_shape, 96, 96),
            shards=(*leading_shape, 192, 192) if is_zarr_v3 else None,
        )
    return path


def write_svs(path, levels, mpp, compression="zlib", **options):
    """Write an Aperio SVS with `levels`, and a thumbnail after the first level."""
    description = f"Aperio Image Library v12.0.0\n{levels[0].shape[1]}x{levels[0].shape[0]} |MPP = {mpp}"
    level_options = LOSSLESS_TILES | {"compression": compression, "description": description}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(levels[0], **level_options, **options)
        tiff.write(levels[-1][::4, ::4], description=description, photometric="rgb", metadata=None)
        for level in levels[1:]:
            tiff.write(level, **level_options)
    return path
